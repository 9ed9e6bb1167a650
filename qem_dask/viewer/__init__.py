"""Looking at a scan: a picture of it, and the viewer."""
