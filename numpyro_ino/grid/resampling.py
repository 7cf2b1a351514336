"""Trigonometric interpolation between grids on one domain."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.grid.axis import Axis, along
from numpyro_ino.grid.grid import Grid
from numpyro_ino.grid.products import is_small, multiply, sum_waves
from numpyro_ino.grid.torus import Torus

# Distances below this many cells are rounding.
_SNAP = 1e-5
# A value's weight in a cubic spline falls by 2 − √3 with each cell: to 1e-18 in half this many.
_SPLINE_WIDTH = 64


def snap(cells: np.ndarray) -> np.ndarray:
    return np.where(np.abs(cells - np.round(cells)) < _SNAP, np.round(cells), cells)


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


def check_same_domain(grid: Grid, other: Grid) -> None:
    def same(axis: Axis, new: Axis) -> bool:
        # An open axis has no ends to speak of, and a periodic one may start anywhere.
        loose = axis.boundary in ("open", "padded")
        slack = max(axis.spacing, new.spacing) if loose else 1e-6 * axis.length
        return (
            (axis.boundary == new.boundary or (axis.boundary == "padded" and new.walled))
            and abs(axis.length - new.length) <= slack
            and (axis.boundary == "periodic" or abs(axis.origin - new.origin) <= slack)
        )

    if not isinstance(other, Grid):
        raise TypeError(f"grid must be a Grid, not {type(other).__name__}.")
    if grid.ndim != other.ndim or not all(map(same, grid.axes, other.axes)):
        raise ValueError(
            f"{other} is not on the domain of {grid}. Give both the same length, origin and "
            "boundary; only the number and kind of points may differ."
        )


def same_points(grid: Grid, other: Grid) -> bool:
    """Whether two grids have the same boundaries and coordinates, however those are described."""
    return (
        isinstance(other, Grid)
        and (grid.shape, grid.boundary) == (other.shape, other.boundary)
        and all(
            np.abs(axis.coordinates - x).max() < 1e-9 * axis.spacing
            for axis, x in zip(grid.axes, other.coordinates, strict=True)
        )
    )


def refinement(grid: Grid, other: Grid) -> tuple[int, ...]:
    """How many times to split each axis's cells so that `grid` is as fine as `other`."""
    return tuple(
        1 if axis.boundary == "padded" else math.ceil(axis.spacing / new.spacing - _SNAP)
        for axis, new in zip(grid.axes, other.axes, strict=True)
    )


def resample(functions: Array, grid: Grid, target: Grid) -> Array:
    """Evaluate `functions` `(n, *grid.shape, ...)` at the points of `target`.

    Between walls it uses cubic splines, as a function's mirror image would give it a kink. An axis
    of length 1, which broadcasts, stays as it is.
    """
    for position, (axis, new) in enumerate(zip(grid.axes, target.axes, strict=True), start=1):
        functions = _resample_axis(functions, position, axis, new)
    return functions


def place_on_torus(inputs: Array, grid: Grid, home: Grid, torus: Torus) -> Array:
    """Extend `inputs` `(n, *grid.shape, c)` and interpolate them to `home`'s refined torus."""
    axes = list(grid.axes)
    for index, (axis, own) in enumerate(zip(grid.axes, home.axes, strict=True)):
        if own.boundary == "padded":
            inputs, axes[index] = _resample_axis(inputs, index + 1, axis, own), own
        elif axis.boundary == "open" and axis != own:
            # Its walls lie half a cell out, and so move with the resolution: adopt those of home.
            wall = own.coordinates[0] - own.spacing / 2
            size = torus.shape[index] // 2
            axes[index] = replace(
                own, size=size, length=own.period / 2, origin=wall, points="center"
            )
            inputs = _resample_axis(inputs, index + 1, axis, axes[index])
    values = Grid.from_axes(axes).extend(inputs)
    for position, (axis, x) in enumerate(zip(axes, torus.coordinates, strict=True), start=1):
        values = interpolate(values, position, _cells(axis, x))
    return values


def _resample_axis(functions: Array, position: int, axis: Axis, new: Axis) -> Array:
    if axis == new or functions.shape[position] == 1:
        return functions
    if axis.boundary == "periodic":
        circle = axis.extend(functions, position, 1)
        return interpolate(circle, position, _cells(axis, new.coordinates))
    if axis.size == new.size and np.array_equal(axis.coordinates, new.coordinates):
        return functions
    return _spline(functions, position, snap(_cells(axis, new.coordinates)))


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


def _cells(axis: Axis, coordinates: np.ndarray) -> np.ndarray:
    """How many cells `coordinates` lie beyond the first point of `axis`."""
    return (coordinates - axis.coordinates[0]) / axis.spacing
