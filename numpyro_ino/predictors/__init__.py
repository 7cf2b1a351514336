"""Conditioned operators, and the wrappers that compose them. `base.py` has the interface."""
