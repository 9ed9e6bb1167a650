"""Pictures of a scan."""
