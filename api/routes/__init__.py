"""inkmill's own HTTP routes, a file for each resource."""
