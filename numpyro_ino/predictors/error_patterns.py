"""What a prior may miss in held-out errors: where they are large, and how they correlate.

Both take scores: errors over their predicted deviation, `(n, *domain.shape, channels)`, with NaN
where nothing was observed.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.compiling import jit
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.spectral.modes import fourier_modes
from numpyro_ino.linalg.matrices import squared
from numpyro_ino.preprocessing.gaps import interpolate_gaps

# Fewer functions than this show neither pattern.
FEWEST_FUNCTIONS = 10
# The windows over which the size of errors may be averaged, as shares of the domain's extent.
_WINDOWS = (1e-6, 1 / 100, 1 / 40, 1 / 15, 1 / 6)
_FOLDS = 5
# A dependence on position is believed if it predicts other functions' errors better, by so many
# standard errors.
_EVIDENCE = 2
# No position's band shrinks below this share of the typical one, whatever few functions show.
_LEAST_SIZE = 0.01
# A frequency keeps this share of its power, even where white noise seems to explain all of it.
_LEAST_POWER = 0.02


def variance_by_position(scores: np.ndarray, domain: Domain) -> np.ndarray | None:
    """A factor on the variance, `(1, *domain.shape, channels)`; None if it is 1 throughout.

    It is the square of the scores' mean size near each position, which heavy tails disturb less
    than a mean square. The window is chosen by cross-validation over functions.
    """
    if len(scores) < FEWEST_FUNCTIONS or not domain.ndim:
        return None
    seen, sizes, axes = (
        np.isfinite(scores),
        np.nan_to_num(np.abs(scores)),
        tuple(range(scores.ndim - 1)),
    )
    sizes = sizes / np.maximum(sizes.sum(axes) / np.maximum(seen.sum(axes), 1), 1e-300)
    folds = np.arange(len(scores)) % _FOLDS
    training = np.arange(_FOLDS + 1)[:, None] != folds  # the last row has every function
    totals = np.concatenate([np.tensordot(training * 1.0, x, 1) for x in (sizes, seen)])
    sums, counts = np.split(np.asarray(_averages(totals, domain)), 2, axis=1)
    # A position that few functions have is drawn towards the typical size.
    means = np.maximum((sums + _LEAST_SIZE) / (counts + _LEAST_SIZE), _LEAST_SIZE)

    # The gain in Laplace's log density, by window, function and channel.
    others = means[:, folds]
    gains = (seen * (sizes - sizes / others - np.log(others))).sum(tuple(k + 1 for k in axes[1:]))
    best, channels = gains.mean(1).argmax(0), np.arange(scores.shape[-1])
    gains = gains[best, :, channels]
    believed = gains.mean(1) > _EVIDENCE * gains.std(1) / np.sqrt(len(scores))
    chosen = np.moveaxis(means[best, -1, ..., channels], 0, -1)
    return np.where(believed, chosen**2, 1)[None] if believed.any() else None


@jit(static_argnums=1)
def _averages(functions: Array, domain: Domain) -> Array:
    return jnp.stack([domain.local_average(functions, window) for window in _WINDOWS])


def error_spectrum(scores: np.ndarray, noise_share: np.ndarray, grid: Domain) -> tuple[Any, Any]:
    """The spectrum of a stationary process that correlates as the scores do, apart from the noise.

    Args:
        noise_share: `(channels,)`, the share of the scores' variance that the model calls noise.

    Returns:
        Its variance at each size of frequency, `(*frequencies, channels)`; and the share of the
        model's noise that is really white. Both are None with too few functions or no modes.
    """
    if len(scores) < FEWEST_FUNCTIONS or not isinstance(grid, Grid):
        return None, None
    if not grid.ndim or "padded" in grid.boundary:
        return None, None
    seen, grid = np.isfinite(scores), grid.opened()
    if not seen.reshape(-1, scores.shape[-1]).any(0).all():
        return None, None
    # Zeros in scattered gaps would pass for noise. Nodes that no function has count for nothing.
    scores = interpolate_gaps(np.where(seen, scores, 0), seen, grid) * seen.any(0)
    power = np.asarray(_power(scores, grid))
    white = np.minimum(noise_share, np.quantile(power, 0.25, axis=0))
    power = np.maximum(power - white, _LEAST_POWER * power)

    sizes = tuple(np.abs(fourier_modes(grid).frequency).T)
    totals = np.zeros((*(size.max() + 1 for size in sizes), power.shape[-1]))
    counts = np.zeros_like(totals)
    np.add.at(totals, sizes, power)
    np.add.at(counts, sizes, 1)
    return totals / np.maximum(counts, 1), white / np.maximum(noise_share, 1e-300)


@jit(static_argnums=1)
def _power(scores: Array, grid: Grid) -> Array:
    """The variance `(modes, channels)` of a process whose correlation the scores have.

    Near a wall a stationary process has another variance, which depends on its spectrum. So the
    scores are given that variance and analysed again, until the two agree.
    """
    modes, scores = fourier_modes(grid), jnp.moveaxis(scores, 0, -2)

    def again(_: int, power: Array) -> Array:
        deviation = jnp.sqrt(modes.pointwise_variance(power))[..., None, :]
        power = squared(modes.analyse(scores * deviation)).mean(1)
        power += 1e-12 * power.max(0) + 1e-100
        return power / jnp.average(power, 0, modes.multiplicity)

    rounds = 10 if any(axis.walled for axis in grid.axes) else 1
    return jax.lax.fori_loop(0, rounds, again, jnp.ones((len(modes), scores.shape[-1])))


def spectrum_by_mode(spectrum: Array, grid: Grid) -> Array:
    """An `error_spectrum` at the modes of `grid`, `(modes, channels)`.

    Beyond the frequencies that it holds it falls off as their fourth power.
    """
    sizes = np.abs(fourier_modes(grid).frequency)
    held = np.minimum(sizes, np.array(spectrum.shape[:-1]) - 1)
    decay = np.prod(((held + 1) / (sizes + 1)) ** 4, axis=1)
    return jnp.asarray(spectrum)[*held.T] * decay[:, None]
