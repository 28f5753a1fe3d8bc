"""Jobs, and all that happens to them in Redis."""
