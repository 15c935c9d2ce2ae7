"""A step's time and memory on a device that need not be at hand."""
