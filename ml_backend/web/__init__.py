"""The HTTP server: Label Studio's protocol, the API and the pages."""
