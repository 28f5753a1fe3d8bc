"""Our own products and attention, for the H100 and H200."""
