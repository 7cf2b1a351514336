"""Mixtures of normal distributions, whose components and `weights` lie along the first axis."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from jax.scipy.stats import norm

from numpyro_ino.compiling import Program, is_tracing
from numpyro_ino.distributions.transforms import Transform
from numpyro_ino.linalg.matrices import safe_sqrt
from numpyro_ino.precision import to_numpy

_MOST_STEPS = 100
_TILE_ENTRIES, _WORK_PER_VALUE = 2**13, 5000

# The components' means and variances by chunk, each `(draws, functions, ...)`.
Marginals = Iterable[tuple[Array, Array]]


def moments(weights: Any, marginals: Marginals, transform: Transform) -> Iterator[tuple]:
    """The mean, variance and standard deviation after `transform`, a few functions at a time."""
    return _by_tile(_MOMENTS, weights, marginals, transform)


def intervals(weights: Any, marginals: Marginals, prob: float) -> Iterator[tuple]:
    """The ends of the central interval that holds `prob`, a few functions at a time."""
    return _by_tile(_INTERVAL, weights, marginals, prob)


def _by_tile(program: Program, weights: Any, marginals: Marginals, option: Any) -> Iterator[tuple]:
    """Tiles have one size, so that one program serves any number of functions."""
    for means, variances in marginals:
        count, run = means.shape[1], program.for_work(_WORK_PER_VALUE * means.size)
        tile = count if is_tracing() else max(1, _TILE_ENTRIES * count // means.size)
        for start in range(0, count, tile):
            rows = np.minimum(start + np.arange(tile), count - 1)
            results = to_numpy(run(weights, means[:, rows], variances[:, rows], option))
            yield tuple(x[: count - start] for x in results)


def _transformed_moments(
    weights: Array, means: Array, variances: Array, transform: Transform
) -> tuple:
    return _moments(weights, *transform.moments(means, variances))


def _moments(weights: Array, means: Array, variances: Array) -> tuple[Array, Array, Array]:
    mean = jnp.tensordot(weights, means, 1)
    variance = jnp.tensordot(weights, variances + (means - mean) ** 2, 1)
    return mean, variance, safe_sqrt(variance)


def _interval(weights: Array, means: Array, variances: Array, prob: float) -> tuple[Array, Array]:
    tail, stds = (1 - prob) / 2, safe_sqrt(variances)
    return _quantile(weights, means, stds, tail), -_quantile(weights, -means, stds, tail)


def _quantile(weights: Array, means: Array, stds: Array, prob: float) -> Array:
    """Newton's method, which bisects when it would leave the components' own quantiles' range."""
    if len(means) == 1:
        return means[0] + ndtri(prob) * stds[0]
    (centre, _, spread), limits = _moments(weights, means, stds**2), jnp.finfo(means.dtype)
    unit = jnp.where(spread > 0, spread, 1)
    standard = ((means - centre) / unit, jnp.maximum(stds / unit, limits.eps))
    fixed = jax.lax.stop_gradient(standard)

    def excess(x: Array, means: Array, stds: Array) -> Array:
        return jnp.tensordot(weights, norm.cdf(x, means, stds), 1) - prob

    def slope(x: Array) -> Array:
        return jnp.maximum(jnp.tensordot(weights, norm.pdf(x, *fixed), 1), limits.eps)

    def step(state: tuple) -> tuple:
        x, low, high, _, count = state
        error = excess(x, *fixed)
        low, high = jnp.where(error < 0, x, low), jnp.where(error < 0, high, x)
        new = x - error / slope(x)
        new = jnp.where((low <= new) & (new <= high), new, (low + high) / 2)
        return new, low, high, jnp.abs(new - x).max(), count + 1

    own = fixed[0] + jax.lax.stop_gradient(ndtri(prob)) * fixed[1]
    start = (own.mean(0), own.min(0), own.max(0), jnp.array(jnp.inf, means.dtype), 0)
    x, *_ = jax.lax.while_loop(
        lambda state: (state[3] > limits.eps**0.6) & (state[4] < _MOST_STEPS), step, start
    )
    # A step of length zero, which carries the derivative by the implicit function theorem.
    error = excess(x, *standard)
    return centre + spread * (x - (error - jax.lax.stop_gradient(error)) / slope(x))


_MOMENTS, _INTERVAL = Program(_transformed_moments), Program(_interval)
