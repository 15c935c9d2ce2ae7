"""The `tensorweld` script."""
