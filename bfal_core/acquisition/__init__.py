"""Choosing what to ask: candidates, the value of each, random probes, and when to stop."""
