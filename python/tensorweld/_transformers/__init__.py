"""The fast path of a Transformers decoder: its trace, its guards and its cache."""
