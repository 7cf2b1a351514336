"""Dual activations: E[φ(a) φ(b)] for centred Gaussians with variances v1, v2 and covariance c."""

from numpyro_ino.kernels.duals.closed import erf, relu

__all__ = ["erf", "relu"]
