"""Interpolation along one axis of a grid."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.domains.axis import Axis, along
from numpyro_ino.domains.products import is_small, multiply, sum_waves

# Distances below this many cells are rounding.
_SNAP = 1e-5
# A value's weight in a cubic spline falls by 2 − √3 with each cell: to 1e-18 in half this many.
_SPLINE_WIDTH = 64


def snap(cells: np.ndarray) -> np.ndarray:
    """Round the positions that lie within rounding of a whole number of cells."""
    return np.where(np.abs(cells - np.round(cells)) < _SNAP, np.round(cells), cells)


def split_factor(axis: Axis, new: Axis) -> int:
    """How many times to split the cells of `axis` so that it is as fine as `new`.

    In time it is how many times as long the axis must be.
    """
    if axis.continues(new):
        return math.ceil(new.size / axis.size)
    return 1 if axis.is_padded else math.ceil(axis.spacing / new.spacing - _SNAP)


def interpolation(size: int, cells: np.ndarray) -> np.ndarray:
    """The matrix that takes `size` samples round a circle to their interpolant at `cells`."""
    cells = snap(cells)
    phases = np.exp(-2j * np.pi * np.outer(cells, np.arange(size // 2 + 1)) / size)
    matrix = np.fft.irfft(phases, size)
    return np.where((cells % 1 == 0)[:, None], np.round(matrix), matrix)


def interpolate(circle: Array, position: int, cells: np.ndarray) -> Array:
    """Interpolate samples round a circle at `cells`, whose axes replace the axis `position`.

    `cells` is an evenly spaced vector, or a matrix whose rows are shifts of one.
    """
    size, snapped = circle.shape[position], snap(cells)
    if np.array_equal(snapped, np.arange(size)):
        return circle
    whole, after = snapped % 1 == 0, circle.shape[position + 1 :]
    if is_small(size * cells.size):
        values = multiply(interpolation(size, cells.ravel()), circle, position)
        return values.reshape(circle.shape[:position] + cells.shape + after)
    samples = jnp.take(circle, snapped.astype(int) % size, position)
    if whole.all():
        return samples
    rows, frequency = np.atleast_2d(cells), np.arange(size // 2 + 1)
    shifts = np.exp(2j * np.pi * np.outer(rows[:, 0] - rows[0, 0], frequency) / size)
    shifts *= np.where(2 * frequency % size == 0, 1, 2) / size
    spectrum = jnp.expand_dims(jnp.fft.rfft(circle, axis=position), position)
    spectrum *= shifts.reshape(shifts.shape + (1,) * len(after)).astype(spectrum.dtype)
    values = sum_waves(spectrum, position + 1, 0, rows[0] / size).real.reshape(samples.shape)
    return jnp.where(whole.reshape(whole.shape + (1,) * len(after)), samples, values)


def resample_axis(functions: Array, position: int, axis: Axis, new: Axis) -> Array:
    """Evaluate `functions`, whose axis `position` lies on `axis`, at the points of `new`.

    Between walls it uses cubic splines, as a function's mirror image would give it a kink. Two
    records in time are laid side by side from their starts.
    """
    if axis == new or functions.shape[position] == 1:
        return functions
    if axis.continues(new) or new.continues(axis):
        if new.size > axis.size:
            raise ValueError(
                f"A loc, noise or scale that varies in time is known for {axis.size} steps, but "
                f"the new record has {new.size}. Pass its own to predict."
            )
        return jax.lax.slice_in_dim(functions, 0, new.size, axis=position)
    if axis.boundary == "periodic":
        circle = axis.extend(functions, position, 1)
        return interpolate(circle, position, cells_from_start(axis, new.coordinates))
    if axis.size == new.size and np.array_equal(axis.coordinates, new.coordinates):
        return functions
    return _spline(functions, position, snap(cells_from_start(axis, new.coordinates)))


def _spline(functions: Array, position: int, cells: np.ndarray) -> Array:
    """The cubic spline through the values along axis `position`, at `cells`."""
    from scipy.interpolate import CubicSpline

    size = functions.shape[position]
    width = min(size, _SPLINE_WIDTH)
    # The spline through a comb of ones, `width` apart, is the weight of its nearest tooth.
    combs = np.arange(size)[:, None] % width == np.arange(width)
    weights = CubicSpline(np.arange(size), combs * 1.0)(cells)
    weights = np.where((cells % 1 == 0)[:, None], weights.round(9), weights)
    first = np.clip(cells.astype(int) - width // 2, 0, size - width)[:, None]
    teeth = first + (np.arange(width) - first) % width
    if size == width or is_small(size * len(cells)):
        matrix = np.zeros((len(cells), size))
        np.put_along_axis(matrix, teeth, weights, 1)
        return multiply(matrix, functions, position)

    def add_comb(total: Array, comb: tuple[Array, Array]) -> tuple[Array, None]:
        index, weight = comb
        return total + jnp.take(functions, index, position) * along(
            weight, position, total.ndim
        ), None

    start = jnp.zeros_like(jnp.take(functions, teeth[:, 0], position))
    return jax.lax.scan(add_comb, start, (teeth.T, weights.T.astype(start.dtype)))[0]


def cells_from_start(axis: Axis, coordinates: np.ndarray) -> np.ndarray:
    """How many cells `coordinates` lie beyond the first point of `axis`."""
    return (coordinates - axis.coordinates[0]) / axis.spacing
