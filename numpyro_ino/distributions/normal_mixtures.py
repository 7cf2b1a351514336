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

# By chunk of functions: each query's means and variances, `(draws, functions, ...)`.
Marginals = Iterable[tuple[tuple[Array, Array], ...]]
Transforms = tuple[Transform, ...]


def moments(weights: Any, marginals: Marginals, transforms: Transforms) -> Iterator[tuple]:
    """The mean, variance and standard deviation, after each query's transform."""
    return _by_tile(_MOMENTS, weights, marginals, transforms)


def intervals(weights: Any, marginals: Marginals, prob: float) -> Iterator[tuple]:
    """The ends of the central interval that holds `prob`, before any transform."""
    return _by_tile(_INTERVAL, weights, marginals, prob)


def mixed_intervals(
    weights: Any, marginals: Marginals, transforms: Transforms, prob: float
) -> Iterator[tuple]:
    """As `intervals`, after transforms that differ between the queries."""
    return _by_tile(_MIXED_INTERVAL, weights, marginals, (transforms, prob))


def _by_tile(program: Program, weights: Any, marginals: Marginals, option: Any) -> Iterator[tuple]:
    """Tiles have one size, so that one program serves any number of functions."""
    for parts in marginals:
        count, size = parts[0][0].shape[1], sum(means.size for means, _ in parts)
        run = program.for_work(_WORK_PER_VALUE * size)
        tile = count if is_tracing() else max(1, _TILE_ENTRIES * count // size)
        for start in range(0, count, tile):
            rows = np.minimum(start + np.arange(tile), count - 1)
            some = [(means[:, rows], variances[:, rows]) for means, variances in parts]
            yield tuple(x[: count - start] for x in to_numpy(run(weights, some, option)))


def _stacked(parts: Iterable[tuple[Array, Array]]) -> tuple[Array, Array]:
    means, variances = zip(*parts, strict=True)
    return jnp.concatenate(means), jnp.concatenate(variances)


def _transformed_moments(weights: Array, parts: list, transforms: Transforms) -> tuple:
    return _moments(
        weights, *_stacked(t.moments(*x) for t, x in zip(transforms, parts, strict=True))
    )


def _moments(weights: Array, means: Array, variances: Array) -> tuple[Array, Array, Array]:
    mean = jnp.tensordot(weights, means, 1)
    variance = jnp.tensordot(weights, variances + (means - mean) ** 2, 1)
    return mean, variance, safe_sqrt(variance)


def _interval(weights: Array, parts: list, prob: float) -> tuple[Array, Array]:
    means, variances = _stacked(parts)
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


def _mixed_interval(weights: Array, parts: list, option: tuple) -> tuple[Array, Array]:
    transforms, prob = option
    queries = [(t, means, safe_sqrt(x)) for t, (means, x) in zip(transforms, parts, strict=True)]
    lower, upper = (_mixed_quantile(weights, queries, (1 + k * prob) / 2) for k in (-1, 1))
    return lower, upper


def _mixed_quantile(weights: Array, queries: list, prob: float) -> Array:
    """Bisection between the components' own quantiles. Each query is (transform, means, stds)."""

    def excess(outputs: Array, queries: list) -> Array:
        below = []
        for transform, means, stds in queries:
            possible, median = jnp.isfinite(transform.inverse(outputs)), transform(means)
            usable = possible & (stds > 0)
            values = transform.inverse(jnp.where(usable, outputs, median))
            scores = (values - means) / jnp.where(usable, stds, 1)
            below.append(jnp.where(usable, norm.cdf(scores), outputs >= median))
        return jnp.tensordot(weights, jnp.concatenate(below), 1) - prob

    def halve(_: int, ends: tuple) -> tuple:
        middle = (ends[0] + ends[1]) / 2
        short = excess(middle, fixed) < 0
        return jnp.where(short, middle, ends[0]), jnp.where(short, ends[1], middle)

    own = jnp.concatenate([t(means + ndtri(prob) * stds) for t, means, stds in queries])
    fixed, ends = jax.lax.stop_gradient((queries, (own.min(0), own.max(0))))
    x = jax.lax.fori_loop(0, _MOST_STEPS, halve, ends)[1]
    # As in `_quantile`. Where the components have no spread, it moves as they do.
    slope = jax.lax.stop_gradient(jax.grad(lambda x: excess(x, fixed).sum())(x))
    implicit = -excess(x, queries) / jnp.where(slope > 0, slope, 1)
    change = jnp.where(slope > 0, implicit, jnp.tensordot(weights, own, 1))
    return x + (change - jax.lax.stop_gradient(change))


_MOMENTS, _INTERVAL = Program(_transformed_moments), Program(_interval)
_MIXED_INTERVAL = Program(_mixed_interval)
