"""The few Fourier multipliers from which every filter of an `EvolutionNO` is summed.

Files hold the weights on these, so they must never change.
"""

import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from numpyro_ino.domains.grid import Grid

# So many bumps in log |k| cover the grid's frequencies, each this wide beside their spacing.
_BUMPS, _BUMP_WIDTH = 6, 0.8
# A derivative's gain levels off at this multiple of the typical one, or steps must be tiny.
_STEEPEST = 8
# By the number of axes, how many waves along each make up a function of position.
_WAVES = {1: 17, 2: 9, 3: 5}


class Filters(NamedTuple):
    """Stacks of multipliers, each `(count, *frequencies)` as `rfftn` lays those out on the torus.

    Attributes:
        general: The identity, the mean, derivatives, the gradient of the inverse Laplacian, and
            bumps that are even or odd.
        damping: Powers of |k|, which get positive weights.
        linear: Growth, advection and dispersion.
        coupling: What joins two channels into waves.
    """

    general: Any
    damping: Any
    linear: Any
    coupling: Any

    @classmethod
    def on(cls, grid: Grid, typical: Any) -> "Filters":
        """With frequencies in units of the `typical` one, which may be traced."""
        waves, size = frequencies(grid)
        q, moving = size / typical, size > 0
        directions = waves / np.where(moving, size, 1)
        # The highest wave along an axis has no sine, so no odd filter can act on it.
        highest = [np.isclose(abs(k), m / 2) for k, m in zip(*_counts(grid), strict=True)]
        odd = 1j * directions * ~np.array(highest)
        # Between walls an odd filter would break the mirror image, which only products may.
        along = [x for x, axis in zip(odd, grid.axes, strict=True) if not axis.walled]
        pairs = list(itertools.combinations_with_replacement(directions, 2))[1:]
        bumps, one, inverse = _bumps(size), np.ones(size.shape), moving / jnp.where(moving, q, 1)
        slope = q / jnp.sqrt(1 + (q / _STEEPEST) ** 2)
        general = [one, ~moving, *bumps, *(a * b for a, b in pairs)]
        general += [sign * x for sign in odd for x in (slope, inverse, *bumps)]
        linear = [one, ~moving, q**2 / (1 + (q / 4) ** 4), *(0.3 * bumps)]
        linear += [sign * x for sign in along for x in (q, 0.1 * q**3, *(0.3 * bumps))]
        damping = [*((q * x) ** 2 for x in directions), q**3, q**4]
        coupling = [one, 0.3 * q**2, *(sign * q for sign in along)]
        return cls(*(jnp.stack(x) for x in (general, damping, linear, coupling)))


def advection(number: int) -> int:
    """Where `Filters.linear` has the derivative along the axis of this `number` without walls."""
    return 3 + _BUMPS + number * (2 + _BUMPS)


def frequencies(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """The wave vectors `(ndim, *frequencies)` and their lengths, over the lowest frequency."""
    counts, period = _counts(grid)[0], np.array(grid.torus.period)
    waves = (counts.T * (period.max() / period)).T
    return waves, np.linalg.norm(waves, axis=0)


def position_waves(grid: Grid) -> list[np.ndarray]:
    """For each axis, the `(points, waves)` from which a smooth function of position is summed."""
    order, tables = np.arange(_WAVES[grid.ndim]), []
    for axis in grid.axes:
        angle = 2 * np.pi * (np.arange(axis.size)[:, None] + axis.shift) / axis.circle_size
        periodic = np.cos((order + 1) // 2 * angle - order % 2 * np.pi / 2)
        tables.append(np.cos(order * angle) if axis.walled else periodic)
    return tables


def _counts(grid: Grid) -> tuple[np.ndarray, tuple[int, ...]]:
    """How often each wave goes round each axis of the torus; and the torus's shape."""
    *first, last = shape = grid.torus.shape
    each = [*(np.fft.fftfreq(m, 1 / m) for m in first), np.fft.rfftfreq(last, 1 / last)]
    return np.stack(np.meshgrid(*each, indexing="ij")), shape


def _bumps(size: np.ndarray) -> np.ndarray:
    """They add up to 1, but leave out the mean."""
    place = (_BUMPS - 1) * np.log(np.maximum(size, 1)) / np.log(max(size.max(), 2))
    bumps = np.exp(-0.5 * (np.subtract.outer(np.arange(_BUMPS), place) / _BUMP_WIDTH) ** 2)
    return bumps / bumps.sum(0) * (size > 0)
