"""Our own networks, and their weight files."""
