"""Mixtures of normal distributions, whose components and `weights` lie along the first axis."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri
from jax.scipy.stats import norm

from numpyro_ino.compiling import jit
from numpyro_ino.linalg.matrices import safe_sqrt

_MOST_STEPS = 100


@jit
def moments(weights: Array, means: Array, variances: Array) -> tuple[Array, Array, Array]:
    """The mixture's mean, variance and standard deviation."""
    mean = jnp.tensordot(weights, means, 1)
    variance = jnp.tensordot(weights, variances + (means - mean) ** 2, 1)
    return mean, variance, safe_sqrt(variance)


@jit
def interval(weights: Array, means: Array, variances: Array, prob: float) -> tuple[Array, Array]:
    """The ends of the central interval that holds `prob` of the mixture."""
    tail, stds = (1 - prob) / 2, safe_sqrt(variances)
    return _quantile(weights, means, stds, tail), -_quantile(weights, -means, stds, tail)


def _quantile(weights: Array, means: Array, stds: Array, prob: float) -> Array:
    """Newton's method, which bisects when it would leave the components' own quantiles' range."""
    if len(means) == 1:
        return means[0] + ndtri(prob) * stds[0]
    (centre, _, spread), limits = moments(weights, means, stds**2), jnp.finfo(means.dtype)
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
