"""The dual of any activation, as a series in the correlation (Mehler's formula).

A truncated series is the exact dual of a polynomial, so it is positive semi-definite.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Elementwise = Callable[[Array], Array]

_SHIFT_ORDER = 16  # Taylor terms that carry coefficients half a step of the lattice


def _std(v: Array) -> Array:
    """sqrt(v), with a floor so that a zero variance still has the activation's slope at 0."""
    floor = float(jnp.finfo(jnp.result_type(v, float)).eps) ** 1.5
    return jnp.sqrt(jnp.where(v < floor, floor, v))


@functools.cache
def _quadrature(terms: int) -> tuple[float, np.ndarray, np.ndarray]:
    """The trapezoid rule in log |z|: its step, its nodes z, and each polynomial's weights."""
    step = min(1 / 40, 0.3 / math.sqrt(terms))
    half = np.exp(step * np.arange(round(math.log(1e-8) / step), round(math.log(12) / step)))
    z = np.concatenate([-half, half])
    weights = [step * np.abs(z) * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)]
    weights.append(z * weights[0])
    for n in range(1, terms + 2 * _SHIFT_ORDER - 1):
        weights.append((z * weights[n] - math.sqrt(n) * weights[n - 1]) / math.sqrt(n + 1))
    return step, z, np.stack(weights)


def hermite_coefficients(fn: Elementwise, terms: int, v: Array) -> Array:
    """E[fn(sqrt(v) z) Heₙ(z)] / sqrt(n!) for standard normal z and n < terms: `(terms, *v.shape)`.

    The arguments of `fn` lie on one geometric lattice, whatever the variance, which enters through
    the weights alone. So the result is smooth in v, with correct derivatives, wherever `fn` has
    kinks. A kink at 0 costs no accuracy, and one elsewhere about 1e-5.
    """
    step, z, weights = _quadrature(terms)
    log_std = jnp.log(_std(v))
    dtype = log_std.dtype
    anchor = step * jnp.round(jax.lax.stop_gradient(log_std) / step)
    centre = fn(jnp.zeros(1, dtype))[0].astype(dtype)
    values = fn(jnp.exp(anchor)[..., None] * z.astype(dtype)).astype(dtype) - centre
    at_anchor = jnp.matmul(values, weights.T.astype(dtype), precision="highest")

    # From the anchor to v, by the Taylor series of dhₙ/dlog(std) = n hₙ + sqrt((n+1)(n+2)) hₙ₊₂.
    n = jnp.arange(len(weights), dtype=dtype)
    shift = (log_std - anchor)[..., None]

    def taylor(h: Array, order: Array) -> tuple[Array, None]:
        # What wraps around in `roll` stays among the spare coefficients.
        slope = n * h + jnp.sqrt((n + 1) * (n + 2)) * jnp.roll(h, -2, axis=-1)
        return at_anchor + shift / order * slope, None

    h, _ = jax.lax.scan(taylor, at_anchor, jnp.arange(_SHIFT_ORDER, 0, -1, dtype=dtype))
    return jnp.moveaxis(h[..., :terms], -1, 0).at[0].add(centre)


def hermite_tail(fn: Elementwise, terms: int, v: Array) -> Array:
    """The share of E[fn(a)²], at variance v, that a series of this many terms leaves out."""
    total = hermite_coefficients(lambda x: fn(x) ** 2, terms, v)[0]
    kept = jnp.sum(hermite_coefficients(fn, terms, v) ** 2, axis=0)
    return jnp.maximum(total - kept, 0) / jnp.where(total == 0, 1, total)


def hermite_series(h1: Array, h2: Array, v1: Array, v2: Array, c: Array) -> Array:
    """The dual from `hermite_coefficients` at v1 and v2, whose trailing axes broadcast with c."""
    rho = c * ((1 / _std(v1)) * (1 / _std(v2)))
    # The margin leaves the derivatives at ±1 intact.
    return _power_series(h1, h2, jnp.clip(rho, -1.001, 1.001))


def _sum_powers(h1: Array, h2: Array, rho: Array) -> Array:
    """Σₙ h1[n] h2[n] rhoⁿ, without ever holding all the products."""

    def step(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        return total * rho + pair[0] * pair[1], None

    shape = jnp.broadcast_shapes(h1.shape[1:], h2.shape[1:], rho.shape)
    zero = jnp.zeros(shape, jnp.result_type(h1, h2, rho))
    return jax.lax.scan(step, zero, (h1, h2), reverse=True, unroll=8)[0]


# With this rule, reverse mode stores no partial sums: they would take `terms` times the memory.
_power_series = jax.custom_jvp(_sum_powers)


@_power_series.defjvp
def _power_series_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    h1, h2, rho = primals
    value, tangent = jax.jvp(functools.partial(_sum_powers, rho=rho), primals[:2], tangents[:2])
    powers = jnp.arange(1, len(h1), dtype=h1.dtype).reshape(-1, *[1] * (h1.ndim - 1))
    return value, tangent + _power_series(powers * h1[1:], h2[1:], rho) * tangents[2]
