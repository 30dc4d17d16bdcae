"""Comparing many fits: `select` and `sweep`."""
