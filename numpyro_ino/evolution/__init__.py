"""A finite operator that learns the right-hand side of an evolution equation."""
