"""Checking a .qem: its checksums, and every count against its source."""
