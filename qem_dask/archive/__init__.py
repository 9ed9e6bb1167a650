"""Looking after .qem files for as long as they are the only copy."""
