"""Code that runs in the local Label Studio's process, where bfal's dependencies are absent."""
