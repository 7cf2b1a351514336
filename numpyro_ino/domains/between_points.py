"""Between the points of a grid's axis: linear interpolation, and the error of the smooth one."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.domains.axis import Axis, along
from numpyro_ino.domains.resampling import cells_from_start, snap

# Differences of these orders show what a function holds near the highest frequency. Between walls
# a higher order would see too little of the ends.
_PERIODIC_ORDER, _WALLED_ORDER = 32, 8


def linearly(functions: Array, position: int, axis: Axis, new: Axis) -> Array:
    """Interpolate along the axis `position`, with the end's own value beyond an end."""
    if functions.shape[position] == 1:
        return functions
    cells = snap(cells_from_start(axis, new.coordinates))
    cells = cells if axis.boundary == "periodic" else np.clip(cells, 0, axis.size - 1)
    share = along(cells % 1, position, functions.ndim)
    size = axis.cells if axis.boundary == "periodic" else axis.size
    below, above = (
        jnp.take(functions, x(cells).astype(int) % size, position) for x in (np.floor, np.ceil)
    )
    return below + share * (above - below)


def error_variance(functions: Array, position: int, axis: Axis, new: Axis) -> Array:
    """Estimate the squared error of `resample_axis` at the points of `new`, from differences.

    One term is what a random walk with the functions' finest detail would miss. The other, between
    walls, is the error of a cubic spline through a quartic.
    """
    cells = snap(cells_from_start(axis, new.coordinates))
    within = cells % 1 * (1 - cells % 1)

    def term(order: int, factor: np.ndarray) -> Array:
        squares = _differences(functions, position, axis, order) ** 2
        return along(factor, position, functions.ndim) * linearly(squares, position, axis, new)

    periodic = axis.boundary == "periodic"
    order = max(_PERIODIC_ORDER if periodic else min(_WALLED_ORDER, axis.size - 1), 1)
    # The differences of a walk with steps of variance 1 have this variance.
    total = term(order, within / math.comb(2 * order - 2, order - 1))
    if periodic:
        return total
    order, from_end = max(min(4, axis.size - 1), 1), np.minimum(cells, axis.size - 1 - cells)
    at_ends = np.prod([from_end - k for k in range(order)], axis=0)
    return total + term(
        order, (np.where(from_end < 1, at_ends, within**2) / math.factorial(order)) ** 2
    )


def _differences(functions: Array, position: int, axis: Axis, order: int) -> Array:
    """Central differences at every point. Near a wall they are the nearest that can be taken."""
    if axis.boundary != "periodic":
        steps = jnp.diff(functions, order, position) if axis.size > 1 else 0 * functions
        nearest = np.clip(np.arange(axis.size) - order // 2, 0, steps.shape[position] - 1)
        return jnp.take(steps, nearest, position)
    gains = (2 * np.sin(np.pi * np.fft.rfftfreq(axis.cells))) ** order
    spectrum = jnp.fft.rfft(axis.extend(functions, position, 1), axis=position)
    return jnp.fft.irfft(spectrum * along(gains, position, functions.ndim), axis.cells, position)
