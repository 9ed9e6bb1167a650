"""What can be read and computed from a scan, lazily or in memory."""
