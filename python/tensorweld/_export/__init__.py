"""Writing a model's step as a file."""
