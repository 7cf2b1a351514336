"""Dual activations that have an elementary closed form."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.kernels.duals.elementary import arcsin, cosine, inverse_std


def _relu_slopes(v1: Array, v2: Array, c: Array) -> tuple[Array, Array]:
    """The derivatives of `relu` in c and in sqrt(v1 v2)."""
    r1, r2 = inverse_std(v1), inverse_std(v2)
    # Two zero variances count as perfectly correlated: the limit along the diagonal.
    rho = c * (r1 * r2) + (r1 + r2 == 0).astype(r1.dtype)
    # The slopes vary as sqrt(1 - |rho|), which would turn a rounding error of 1e-16 into 1e-8.
    # Snapping to ±1 changes the value by eps^1.2 at most.
    edge = 1 - float(jnp.finfo(rho.dtype).eps) ** 0.8
    rho = jnp.where(rho > edge, 1, jnp.where(rho < -edge, -1, rho))
    return 0.25 + arcsin(rho) * (0.5 / math.pi), cosine(rho) * (0.5 / math.pi)


def _std_product(v1: Array, v2: Array) -> Array:
    return (v1 * inverse_std(v1)) * (v2 * inverse_std(v2))


@jax.custom_jvp
def relu(v1: Array, v2: Array, c: Array) -> Array:
    """The dual of max(x, 0)."""
    along, across = _relu_slopes(v1, v2, c)
    return along * c + across * _std_product(v1, v2)


@relu.defjvp
def _relu_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    along, across = _relu_slopes(*primals)
    scale, d_scale = jax.jvp(_std_product, primals[:2], tangents[:2])
    return along * primals[2] + across * scale, along * tangents[2] + across * d_scale


def erf(v1: Array, v2: Array, c: Array) -> Array:
    """The dual of the error function."""
    return (2 / math.pi) * arcsin(c * (jax.lax.rsqrt(0.5 + v1) * jax.lax.rsqrt(0.5 + v2)))
