"""Differentiable linear algebra on stacks of positive definite matrices, by two routes."""

from numpyro_ino.device import on_cpu
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.jax_backend import JaxBackend
from numpyro_ino.linalg.lapack.backend import LapackBackend


def default_backend(lapack: bool = True) -> Backend:
    """LAPACK if it is allowed and the default device is a CPU, and otherwise plain JAX."""
    return LapackBackend() if lapack and on_cpu() else JaxBackend()
