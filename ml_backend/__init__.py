"""The Label Studio backend: images, storage, projects, the web server and the command line."""
