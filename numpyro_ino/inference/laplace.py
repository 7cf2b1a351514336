"""Laplace's approximation, corrected and checked by Pareto-smoothed importance sampling."""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial

import numpy as np
from scipy.special import logsumexp

from numpyro_ino.inference.modes import Mode, Point, newton_mode
from numpyro_ino.inference.potential import Potential

# With fewer draws, ArviZ has too short a tail to estimate k̂ from.
_FEWEST_DRAWS = 30
# Fewer draws than this are resampled from more proposals: repeats would fill the tail in `az.loo`.
_FEW_DRAWS = 60
# The widths are measured so many standard deviations from the mode.
_PROBE = 2.0
# One that is within this share of the curvature's is not measured again.
_AS_A_NORMAL = 0.1
# A probe that lies so many nats below the mode leads to another. That is followed so many times.
_CLEARLY_LOWER, _MOST_MOVES = 1.0, 3


def laplace_draws(
    potential: Potential,
    mode: Mode,
    count: int,
    rng: np.random.Generator,
    track: Callable[[Iterable], Iterable],
    plenty: bool = False,
) -> tuple[np.ndarray, np.ndarray, float]:
    """Draw from the Gaussian at the mode, and resample by smoothed importance.

    Along each of its axes it takes the posterior's own width on either side, as the split normal of
    Geweke (1989) does. It is widened a little more, as any further skew makes weights erratic.

    Args:
        plenty: Whether to resample from four times as many proposals, which halves k̂'s own error.

    Returns:
        At least `count` positions, `(draws, size)`; their energies; and the Pareto k̂.
    """
    count = max(count, _FEWEST_DRAWS)
    proposals = 4 * count if plenty or count < _FEW_DRAWS else count
    normals = rng.normal(size=(proposals, potential.size))
    mode, (below, above) = _with_widths(potential, mode)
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


def _with_widths(potential: Potential, mode: Mode) -> tuple[Mode, np.ndarray]:
    """The widths `(2, size)` below and above `mode`; or a heavier mode that a probe finds."""
    for _ in range(_MOST_MOVES):
        widths = []
        sides = potential.each(partial(_width, potential, mode), [*-mode.root.T, *mode.root.T])
        with closing(sides):
            for width, lowest in sides:
                if lowest.energy < mode.energy - _CLEARLY_LOWER:
                    other = newton_mode(potential, Mode(*lowest[:2], mode.root))
                    if other.log_mass > mode.log_mass:
                        break
                widths.append(width)
            else:
                return mode, np.reshape(widths, (2, -1))
        mode = other
    return mode, np.ones((2, potential.size))


def _width(potential: Potential, mode: Mode, direction: np.ndarray) -> tuple[float, Point]:
    """The standard deviation, in steps of `direction`, of a normal whose energy rises as fast.

    It also gives the lowest point that it probed.
    """
    width, probes = 1.0, []
    for _ in range(2):
        position = mode.position + _PROBE * width * direction
        probes.append(Point(position, energy := potential.energy(position)))
        change = np.clip(_PROBE / np.sqrt(2 * max(energy - mode.energy, 1e-6)), 0.25, 4)
        # The whole step would overshoot where the energy rises faster than a parabola.
        width *= change**0.75
        if abs(change - 1) < _AS_A_NORMAL:
            break
    return width, min(probes, key=lambda x: x.energy)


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
