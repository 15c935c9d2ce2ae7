"""FX graphs to IR text, and the C library's edits back to FX."""
