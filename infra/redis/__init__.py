"""The connection to Redis, the names of its keys, and the scripts that change them."""
