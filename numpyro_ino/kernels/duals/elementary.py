"""Square roots and the arcsine: fast, and twice differentiable at the ends of their domains."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

# (arcsin(x) / x - 1) / x² as a polynomial in x² on [0, 1/2], highest power first: the interpolant
# at 18 Chebyshev nodes, from `mpmath.chebyfit` with 50 digits.
_ARCSIN = (
    0.6629475548369097,
    -2.277990489441633,
    3.7316474816315224,
    -3.7415993002001366,
    2.573508064401593,
    -1.258681300394588,
    0.46581061083892006,
    -0.1174784139555458,
    0.033823977477227554,
    0.0058919623838489124,
    0.011985559032731258,
    0.013929824301362788,
    0.017354730668996843,
    0.022372086303686842,
    0.030381946078023858,
    0.04464285712358516,
    0.07500000000008983,
    0.1666666666666666,
)


def horner(coefficients: Sequence[float], x: Array) -> Array:
    """A polynomial, highest power first. Unlike `jnp.polyval`, it fuses with its neighbours."""
    total = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def inverse_std(variance: Array) -> Array:
    """1 / sqrt(variance), or 0 for a variance so small that the derivatives would overflow."""
    zero = variance < math.sqrt(jnp.finfo(jnp.result_type(variance, float)).tiny)
    # Ending on rsqrt, which XLA deems costly, keeps the selection out of the callers' large loops.
    return jax.lax.rsqrt(jnp.where(zero, jnp.inf, variance))


@jax.custom_jvp
def cosine(sine: Array) -> Array:
    """sqrt(1 - sine²). At ±1 and beyond it is 0, and so are its derivatives."""
    square = (1 - sine) * (1 + sine)
    return jnp.sqrt(jnp.where(square < 0, 0, square))


@jax.custom_jvp
def arcsin(sine: Array) -> Array:
    """The arcsine, to rounding error. At ±1 and beyond it is ±π/2, with derivatives 0."""
    size, other = jnp.abs(sine), cosine(sine)
    x = jnp.where(size < other, size, other)
    square = x * x
    # Two independent chains, which the processor overlaps.
    odd, even = (horner(_ARCSIN[start::2], square * square) for start in (0, 1))
    angle = x + x * square * (odd * square + even)
    angle = jnp.where(size < other, angle, math.pi / 2 - angle)
    return jnp.where(sine < 0, -angle, angle)


def secant(sine: Array) -> Array:
    """1 / sqrt(1 - sine²). At ±1 and beyond it is 0, and so are its derivatives."""
    root = cosine(sine)
    return 1 / jnp.where(root == 0, jnp.inf, root)


@jax.custom_jvp
def arcsin_integral(sine: Array) -> Array:
    """The integral of `arcsin` from 0, written so that nothing cancels near 0."""
    return sine * (arcsin(sine) - sine / jnp.maximum(1 + cosine(sine), jnp.abs(sine)))


cosine.defjvps(lambda tangent, _, sine: -sine * secant(sine) * tangent)
arcsin.defjvps(lambda tangent, _, sine: secant(sine) * tangent)
arcsin_integral.defjvps(lambda tangent, _, sine: arcsin(sine) * tangent)
