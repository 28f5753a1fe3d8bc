"""What every route shares: callers, signed links, limits on bodies, and streams."""
