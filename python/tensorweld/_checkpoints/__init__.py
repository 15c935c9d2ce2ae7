"""Loading checkpoints into Transformers' models."""
