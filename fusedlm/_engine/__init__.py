"""Decoding: whole steps in C, over a KV cache that grows in segments. This package knows nothing of transformers."""
