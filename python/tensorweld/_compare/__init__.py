"""Comparing quantisation schemes on a model: their size, accuracy and speed."""
