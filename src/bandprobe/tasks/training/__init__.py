"""One resumable training loop, and its recipes."""
