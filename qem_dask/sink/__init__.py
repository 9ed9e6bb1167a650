"""Ordering, hashing, writing, journalling and publishing a new file."""
