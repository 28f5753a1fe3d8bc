"""A worker that serves several models on one device."""
