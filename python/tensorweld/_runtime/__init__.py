"""Running FX graphs on the C library's engines."""
