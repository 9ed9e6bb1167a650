"""Checked chunks from a file, resident chunks, and what can be computed from them."""
