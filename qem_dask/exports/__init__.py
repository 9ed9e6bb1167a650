"""The other formats that a scan can be written in."""
