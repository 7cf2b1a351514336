"""Trigonometric interpolation between grids on one domain."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.grid.axis import Axis
from numpyro_ino.grid.grid import Grid
from numpyro_ino.grid.torus import Torus

# Distances below this many cells are rounding.
_SNAP = 1e-5


def snap(cells: np.ndarray) -> np.ndarray:
    return np.where(np.abs(cells - np.round(cells)) < _SNAP, np.round(cells), cells)


def interpolation(size: int, cells: np.ndarray) -> np.ndarray:
    """The matrix that takes `size` samples round a circle to their interpolant at `cells`."""
    cells = snap(cells)
    phases = np.exp(-2j * np.pi * np.outer(cells, np.arange(size // 2 + 1)) / size)
    matrix = np.fft.irfft(phases, size)
    return np.where((cells % 1 == 0)[:, None], np.round(matrix), matrix)


def multiply(matrix: np.ndarray, values: Array, position: int) -> Array:
    """Apply `matrix` along one axis of `values`."""
    if len(matrix) == matrix.shape[1] and np.array_equal(matrix, np.eye(len(matrix))):
        return values
    product = jnp.tensordot(matrix.astype(values.dtype), values, (1, position))
    return jnp.moveaxis(product, 0, position)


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
        values = _interpolate(values, position, axis, x)
    return values


def _resample_axis(functions: Array, position: int, axis: Axis, new: Axis) -> Array:
    if axis == new or functions.shape[position] == 1:
        return functions
    if axis.boundary == "periodic":
        return _interpolate(axis.extend(functions, position, 1), position, axis, new.coordinates)
    from scipy.interpolate import CubicSpline

    if axis.size == new.size and np.array_equal(axis.coordinates, new.coordinates):
        return functions
    cells = snap((new.coordinates - axis.coordinates[0]) / axis.spacing)
    matrix = CubicSpline(np.arange(axis.size), np.eye(axis.size))(cells)
    return multiply(
        np.where((cells % 1 == 0)[:, None], matrix.round(9), matrix), functions, position
    )


def _interpolate(circle: Array, position: int, axis: Axis, coordinates: np.ndarray) -> Array:
    cells = snap((coordinates - axis.coordinates[0]) / axis.spacing)
    if np.array_equal(cells, np.arange(axis.circle_size)):
        return circle
    return multiply(interpolation(axis.circle_size, cells), circle, position)
