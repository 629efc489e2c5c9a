"""The log's upgrade from format 1, where an edit was weighted votes and a class its first image.

It uses the standard library alone, and nothing else of bfal.
"""
