"""Question formats: composing each, its cost, and reading its answers."""
