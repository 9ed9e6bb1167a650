"""Writing a .qem from any source. `graph` tells a whole conversion."""
