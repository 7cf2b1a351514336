"""Inference for any NumPyro model: modes, NUTS, Laplace's method, and checks on held-out data."""
