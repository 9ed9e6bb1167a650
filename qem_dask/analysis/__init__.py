"""Reading a scan and computing from it, lazily or in memory."""
