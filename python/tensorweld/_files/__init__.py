"""Checkpoints' folders, tokenizers and exported models, without PyTorch."""
