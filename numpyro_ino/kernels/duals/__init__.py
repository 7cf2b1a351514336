"""Dual activations: E[φ(a) φ(b)] for centred Gaussians with variances v1, v2 and covariance c.

The arguments broadcast, and keep their precision. Each dual is positive semi-definite, and has two
finite derivatives at zero variance and at correlations of ±1, or just beyond through rounding.

>>> float(relu(2.0, 2.0, 2.0))
1.0
"""

from numpyro_ino.kernels.duals.closed import erf, gelu, leaky_relu, matern, relu, sin
from numpyro_ino.kernels.duals.hermite import (
    hermite_coefficients,
    hermite_series,
    high_coefficients,
    series_error,
)
from numpyro_ino.kernels.duals.mixtures import (
    elu,
    elu_derivative,
    sigmoid,
    sigmoid_derivative,
    tanh,
    tanh_derivative,
)

__all__ = [
    "elu",
    "elu_derivative",
    "erf",
    "gelu",
    "hermite_coefficients",
    "hermite_series",
    "high_coefficients",
    "leaky_relu",
    "matern",
    "relu",
    "series_error",
    "sigmoid",
    "sigmoid_derivative",
    "sin",
    "tanh",
    "tanh_derivative",
]
