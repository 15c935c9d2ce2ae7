"""Rewriting FX graphs for any device, and checking the rewrites."""
