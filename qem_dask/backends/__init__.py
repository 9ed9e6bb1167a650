"""Decoding and encoding on a GPU or a CPU. Every backend writes the same bytes."""
