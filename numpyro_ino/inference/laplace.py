"""Laplace's approximation, corrected and checked by Pareto-smoothed importance sampling."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from scipy.special import logsumexp

from numpyro_ino.inference.modes import Mode
from numpyro_ino.inference.potential import Potential

# With fewer draws, ArviZ has too short a tail to estimate k̂ from.
_FEWEST_DRAWS = 30
# Fewer draws than this are resampled from more proposals: repeats would fill the tail in `az.loo`.
_FEW_DRAWS = 60
# The widths are measured so many standard deviations from the mode.
_PROBE = 2.0
# One that is within this share of the curvature's is not measured again.
_AS_A_NORMAL = 0.1


def laplace_draws(
    potential: Potential,
    mode: Mode,
    count: int,
    rng: np.random.Generator,
    track: Callable[[Iterable], Iterable],
) -> tuple[np.ndarray, np.ndarray, float]:
    """Draw from the Gaussian at the mode, and resample by smoothed importance.

    Along each of its axes it takes the posterior's own width on either side, as the split normal of
    Geweke (1989) does. It is widened a little more, as any further skew makes weights erratic.

    Returns:
        At least `count` positions, `(draws, size)`; their energies; and the Pareto k̂.
    """
    count = max(count, _FEWEST_DRAWS)
    normals = rng.normal(size=(count if count >= _FEW_DRAWS else 4 * count, potential.size))
    measured = potential.each(partial(_width, potential, mode), [*-mode.root.T, *mode.root.T])
    below, above = np.reshape(list(measured), (2, -1))
    widths = np.where(normals < 0, below, above) * (1 + 0.4 / np.sqrt(potential.size))
    positions = mode.position + (normals * widths) @ mode.root.T
    each = zip(track(positions), potential.each(potential.energy, positions), strict=True)
    energies = np.array([energy for _, energy in each])
    log_ratios = np.sum(normals**2 / 2 + np.log(widths), 1) - energies
    if not np.isfinite(log_ratios).any():
        raise ValueError(
            "The log density is not finite at any of Laplace's draws: the posterior is far from "
            'Gaussian. Use method="nuts" or "map".'
        )
    log_weights, pareto_k = smooth_importance(np.maximum(log_ratios - log_ratios.max(), -700))
    totals = np.cumsum(np.exp(log_weights))
    chosen = np.searchsorted(totals, totals[-1] * (np.arange(count) + rng.random()) / count)
    chosen = rng.permutation(chosen)
    return positions[chosen], energies[chosen], pareto_k


def _width(potential: Potential, mode: Mode, direction: np.ndarray) -> float:
    """The standard deviation, in steps of `direction`, of a normal whose energy rises as fast."""
    width = 1.0
    for _ in range(2):
        rise = potential.energy(mode.position + _PROBE * width * direction) - mode.energy
        change = np.clip(_PROBE / np.sqrt(2 * max(rise, 1e-6)), 0.25, 4)
        # The whole step would overshoot where the energy rises faster than a parabola.
        width *= change**0.75
        if abs(change - 1) < _AS_A_NORMAL:
            break
    return width


def smooth_importance(log_ratios: np.ndarray) -> tuple[np.ndarray, float]:
    """Pareto-smoothed log weights, and the shape k̂ of their tail."""
    import arviz

    if arviz.__version__.startswith("0."):
        log_weights, pareto_k = arviz.psislw(log_ratios)
    else:
        from arviz_stats.base import array_stats

        # This one takes log likelihoods, whose reciprocals are the ratios.
        log_weights, pareto_k = array_stats.psislw(-log_ratios)
    if not np.isfinite([*log_weights, pareto_k]).all():  # a few draws hold all the weight
        return log_ratios - logsumexp(log_ratios), np.inf
    return np.asarray(log_weights), float(pareto_k)
