"""The .qem container: envelope, header and metadata."""
