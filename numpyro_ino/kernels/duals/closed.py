"""Dual activations that have an elementary closed form."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.kernels.duals.elementary import arcsin, cosine, inverse_std, secant


def _relu_slopes(v1: Array, v2: Array, c: Array) -> tuple[Array, Array]:
    """The derivatives of `relu` in c and in `_relu_scale`."""
    r1, r2 = inverse_std(v1), inverse_std(v2)
    rho = c * (r1 * r2)
    # The slopes vary as sqrt(1 - |rho|), which would turn a rounding error of 1e-16 into 1e-8.
    # Snapping to ±1 changes the value by less than eps. Two zero variances count as perfectly
    # correlated, which is the limit along the diagonal.
    edge = 1 - float(jnp.finfo(rho.dtype).eps) ** 0.8
    rho = jnp.where((rho > edge) | (r1 + r2 == 0), 1, jnp.where(rho < -edge, -1, rho))
    return 0.25 + arcsin(rho) * (0.5 / math.pi), cosine(rho)


def _relu_scale(v1: Array, v2: Array) -> Array:
    return (v1 * inverse_std(v1)) * (v2 * inverse_std(v2)) * (0.5 / math.pi)


@jax.custom_jvp
def relu(v1: Array, v2: Array, c: Array) -> Array:
    """The dual of max(x, 0)."""
    along, across = _relu_slopes(v1, v2, c)
    return along * c + across * _relu_scale(v1, v2)


@relu.defjvp
def _relu_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    along, across = _relu_slopes(*primals)
    scale, d_scale = jax.jvp(_relu_scale, primals[:2], tangents[:2])
    return along * primals[2] + across * scale, along * tangents[2] + across * d_scale


def leaky_relu(v1: Array, v2: Array, c: Array, slope: float | Array) -> Array:
    """The dual of the function that is x above 0 and `slope` x below."""
    return slope * c + (1 - slope) ** 2 * relu(v1, v2, c)


@jax.custom_jvp
def erf(v1: Array, v2: Array, c: Array) -> Array:
    """The dual of the error function."""
    return (2 / math.pi) * arcsin(c * (jax.lax.rsqrt(0.5 + v1) * jax.lax.rsqrt(0.5 + v2)))


@erf.defjvp
def _erf_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """With one common factor, the gradient stores a third as many arrays."""
    (v1, v2, c), (dv1, dv2, dc) = primals, tangents
    scale = jax.lax.rsqrt(0.5 + v1) * jax.lax.rsqrt(0.5 + v2)
    rho = c * scale
    slope = (2 / math.pi) * scale * inverse_std((1 - rho) * (1 + rho))
    return erf(*primals), slope * (dc - c * (dv1 / (1 + 2 * v1) + dv2 / (1 + 2 * v2)))


def gelu(v1: Array, v2: Array, c: Array) -> Array:
    """The dual of x Φ(x), where Φ is the standard normal distribution function."""
    r1, r2 = jax.lax.rsqrt(1.0 + v1), jax.lax.rsqrt(1.0 + v2)
    rho = c * (r1 * r2)
    even = c * arcsin(rho) + (v1 * r1) * (v2 * r2) * cosine(rho) + (r1 * r2) * rho**2 * secant(rho)
    return 0.25 * c + even * (0.5 / math.pi)


def matern(squares: Array, nu: float) -> Array:
    """The Matérn correlation at these squared distances v1 + v2 − 2c, for ν of 1.5, 2.5 or ∞."""
    if nu == math.inf:
        return jnp.exp(-squares / 2)
    near = squares < 1e-11  # where the root has no derivative, and a parabola is exact
    r = jnp.sqrt(2 * nu * jnp.where(near, 1, squares))
    far = (1 + r + (nu == 2.5) * r**2 / 3) * jnp.exp(-r)
    return jnp.where(near, 1 - nu / (nu - 1) * squares / 2, far)


def sin(v1: Array, v2: Array, c: Array) -> Array:
    """The dual of the sine: exp(-(v1 + v2) / 2) sinh(c)."""
    mean = 0.5 * (v1 + v2)
    # Only rounding, at a huge variance, can make an exponent positive.
    cosh = jnp.exp(jnp.minimum(c - mean, 1)) + jnp.exp(jnp.minimum(-c - mean, 1))
    return 0.5 * cosh * jnp.tanh(c)
