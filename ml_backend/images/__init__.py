"""Fetch, decode and crop the images that tasks refer to."""
