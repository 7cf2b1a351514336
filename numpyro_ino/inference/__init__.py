"""Warm starts, `fit`, and the `Posterior` that both lead to."""
