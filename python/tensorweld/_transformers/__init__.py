"""The fast path of Transformers' decoders and encoders: their traces, guards and caches."""
