"""The dual of any activation, as a series in the correlation ρ (Mehler's formula).

The first terms are summed one by one. At a large variance an activation looks like a jump or a
kink at 0, whose series falls only as a power of the degree n. Those later terms vary slowly with
log n, so their sum is an integral over n, which a Gauss rule gives from a few degrees up to 1e11.
Every term is a product of two coefficients and a power of ρ, so the dual is positive semi-definite.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr

Elementwise = Callable[[Array], Array]

_SHIFT_ORDER = 16  # Taylor terms that carry coefficients half a step of the lattice
# The integral over degrees has so many nodes, and ends where sqrt(n) has grown by this factor.
_HIGH_DEGREES, _REACH = 40, 3e4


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


@functools.cache
def _high_quadrature(terms: int) -> tuple[np.ndarray, np.ndarray]:
    """Even degrees n that stand for all from `terms` up, and the weights of their coefficients.

    The weights are `(3, 2, degrees, nodes)`: for the lattice's anchor and its two neighbours, and
    for the degrees n and n + 1. Each includes the root of the number of degrees that it stands for.
    """
    step, z, _ = _quadrature(terms)
    x, masses = np.polynomial.legendre.leggauss(_HIGH_DEGREES)
    half = (1 - _REACH**-0.25) / 2
    t = 1 - half * (1 + x)
    # A sum over every other degree from `terms` is half the integral from `terms` - 1.
    n = (terms - 1) / t**8
    counts = 4 * n / t * half * masses
    # At a high degree, He(z) exp(-z²/4) is a wave of frequency sqrt(n + 1/2).
    frequency = np.sqrt(n + np.array([[0.5], [1.5]]))[..., None]
    z = z * np.exp(step * np.array([1, 0, -1])).reshape(3, 1, 1, 1)
    waves = np.cos(frequency * z - np.array([0, np.pi / 2]).reshape(2, 1, 1))
    # Each wave fades out before it is too fast for the lattice.
    window = ndtr(15 - 4 * step * frequency * np.abs(z)) * np.exp(-z * z / 4)
    amplitude = np.sqrt(counts[:, None] / frequency) * (2 * np.pi**3) ** -0.25
    return 2 * np.round(n / 2), step * np.abs(z) * amplitude * window * waves


def _on_lattice(fn: Elementwise, terms: int, v: Array) -> tuple[Array, Array, Array]:
    """fn(0); fn - fn(0) at the nodes of the lattice's anchor nearest v; and log(std / anchor)."""
    step, z, _ = _quadrature(terms)
    log_std = jnp.log(_std(v))
    dtype = log_std.dtype
    anchor = step * jnp.round(jax.lax.stop_gradient(log_std) / step)
    centre = fn(jnp.zeros(1, dtype))[0].astype(dtype)
    values = fn(jnp.exp(anchor)[..., None] * z.astype(dtype)).astype(dtype) - centre
    return centre, values, (log_std - anchor)[..., None]


def hermite_coefficients(fn: Elementwise, terms: int, v: Array) -> Array:
    """E[fn(sqrt(v) z) Heₙ(z)] / sqrt(n!) for standard normal z and n < terms: `(terms, *v.shape)`.

    The arguments of `fn` lie on one geometric lattice, whatever the variance, which enters through
    the weights alone. So the result is smooth in v, with correct derivatives, wherever `fn` has
    kinks. A kink at 0 costs no accuracy, and one elsewhere about 1e-5.
    """
    weights = _quadrature(terms)[2]
    centre, values, shift = _on_lattice(fn, terms, v)
    dtype = values.dtype
    at_anchor = jnp.matmul(values, weights.T.astype(dtype), precision="highest")

    # From the anchor to v, by the Taylor series of dhₙ/dlog(std) = n hₙ + sqrt((n+1)(n+2)) hₙ₊₂.
    n = jnp.arange(len(weights), dtype=dtype)

    def taylor(h: Array, order: Array) -> tuple[Array, None]:
        # What wraps around in `roll` stays among the spare coefficients.
        slope = n * h + jnp.sqrt((n + 1) * (n + 2)) * jnp.roll(h, -2, axis=-1)
        return at_anchor + shift / order * slope, None

    h, _ = jax.lax.scan(taylor, at_anchor, jnp.arange(_SHIFT_ORDER, 0, -1, dtype=dtype))
    return jnp.moveaxis(h[..., :terms], -1, 0).at[0].add(centre)


def high_coefficients(fn: Elementwise, terms: int, v: Array) -> Array:
    """The coefficients that stand for all degrees from an even `terms` up: `(2 k, *v.shape)`."""
    _, values, shift = _on_lattice(fn, terms, v)
    weights = _high_quadrature(terms)[1].reshape(3, 2 * _HIGH_DEGREES, -1).astype(values.dtype)
    # A quadratic B-spline between anchors keeps them smooth in v.
    t = shift / _quadrature(terms)[0]
    shares = jnp.concatenate([(0.5 - t) ** 2 / 2, 0.75 - t**2, (0.5 + t) ** 2 / 2], -1)
    return jnp.einsum("...ak,...a->k...", jnp.tensordot(values, weights, (-1, -1)), shares)


def series_error(fn: Elementwise, terms: int, v: Array, coefficients: Array) -> Array:
    """The relative error of E[fn(a)²] from all the `coefficients`; NaN if `fn` is not finite.

    Where `fn` all but vanishes at this variance, it is relative to a tenth of its usual size.
    """

    def square(x: Array) -> Array:
        return fn(x).astype(x.dtype) ** 2

    total = hermite_coefficients(square, terms, v)[0]
    # A function that grows too fast has weight beyond the lattice's last nodes.
    last = _quadrature(terms)[1][-1]
    beyond = square(_std(v)[..., None] * np.array([-last, last])).sum(-1) * np.exp(-(last**2) / 2)
    floor = square(jnp.linspace(-2, 2, 8)).mean() / 100 + jnp.finfo(total.dtype).tiny
    return (jnp.abs(total - jnp.sum(coefficients**2, 0)) + beyond) / (total + floor)


def hermite_series(h1: Array, h2: Array, v1: Array, v2: Array, c: Array) -> Array:
    """The dual from the coefficients at v1 and v2, whose trailing axes broadcast with c.

    Each side holds its `hermite_coefficients`, and then its `high_coefficients`.
    """
    rho, terms = c * ((1 / _std(v1)) * (1 / _std(v2))), len(h1) - 2 * _HIGH_DEGREES
    # The margin leaves the derivatives at ±1 intact.
    rho = jnp.clip(rho, -1.001, 1.001)
    total = _power_series(h1[:terms], h2[:terms], rho)
    # The highest powers would magnify the rounding of a correlation that is ±1.
    edge = 1 - float(jnp.finfo(rho.dtype).eps) ** 0.8
    log_size = jnp.log(jnp.where(jnp.abs(rho) > edge, 1, jnp.maximum(jnp.abs(rho), 1e-3)))

    @jax.checkpoint
    def add(total: Array, item: tuple[Array, Array, Array]) -> tuple[Array, None]:
        degree, left, right = item
        products = left[0] * right[0] + rho * (left[1] * right[1])
        return total + products * jnp.exp(degree * log_size), None

    pairs = (h[terms:].reshape(2, _HIGH_DEGREES, *h.shape[1:]).swapaxes(0, 1) for h in (h1, h2))
    return jax.lax.scan(add, total, (_high_quadrature(terms)[0].astype(total.dtype), *pairs))[0]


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
