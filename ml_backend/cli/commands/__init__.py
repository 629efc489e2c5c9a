"""The commands, which `main.py` registers."""
