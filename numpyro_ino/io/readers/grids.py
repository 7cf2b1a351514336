"""The grid of a file's points, and of those that a stride keeps."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_ino.checks import check_count
from numpyro_ino.domains import Grid
from numpyro_ino.domains.axis import Axis
from numpyro_ino.io.readers.fields import StoredAxis


def whole_grid(
    stored: Sequence[StoredAxis], count: int, length: Any, boundary: Any, points: Any
) -> tuple[Grid, list[range]]:
    """Return the grid of all the points, and the order in which each stored axis runs along it.

    `length`, `boundary` and `points` are those of `read`, and `count` the functions to be read.
    """
    given = {"length": length, "boundary": boundary, "points": points}
    options = [_per_axis(name, value, len(stored)) for name, value in given.items()]
    axes, orders = [], []
    for axis, length, boundary, points in zip(stored, *options, strict=True):
        boundary = boundary or axis.boundary
        # An open axis merely ends at its last points, which says nothing of a period or of walls.
        if (axis.boundary, axis.points) != ("open", "both") or boundary == "open":
            points = points or axis.points
        x = _coordinates(axis, count, required=length is None)
        direction = -1 if x is not None and (np.diff(x) < 0).all() else 1
        if x is None or length is not None:
            length = 1.0 if length is None else length
            grid = Grid(axis.size, length, boundary=boundary, points=points or "left")
        else:
            try:
                grid = Grid.from_coordinates(x[::direction], boundary=boundary, points=points)
            except ValueError as error:
                raise ValueError(
                    f"{axis.name!r} makes no grid. {error} Or give `length`, to take the points "
                    "as evenly spaced."
                ) from error
        axes.append(grid.axes[0])
        orders.append(range(axis.size)[::direction])
    return Grid.from_axes(axes), orders


def strided_grid(grid: Grid, stride: Any, keep_walls: bool) -> tuple[Grid, list[slice]]:
    """Return the grid of the points that a stride keeps, and the slices that pick them."""
    axes, slices = [], []
    for position, step in enumerate(_per_axis("stride", stride, grid.ndim, "integer")):
        step = check_count("stride", step, 1)
        axis, start = _strided_axis(grid.axes[position], position, step)
        if axis.boundary != grid.boundary[position]:
            problem = f"A stride of {step} leaves cell centres unevenly placed between the walls"
            remedy = 'Use an odd stride, or pass boundary="open".'
            if keep_walls:
                raise ValueError(f"{problem}. {remedy}")
            warnings.warn(f'{problem}, so the grid is "open". {remedy}', stacklevel=3)
        axes.append(axis)
        slices.append(slice(start, None, step))
    return Grid.from_axes(axes), slices


def _per_axis(name: str, value: Any, ndim: int, kind: str = "value") -> list[Any]:
    values = list(value) if np.ndim(value) else [value] * ndim
    if len(values) != ndim:
        raise ValueError(f"`{name}` must be one {kind} or {ndim}, one per axis, not {value!r}.")
    return values


def _coordinates(axis: StoredAxis, count: int, required: bool) -> np.ndarray | None:
    """Return the axis's coordinates, `(size,)`. Faulty ones raise if they are `required`."""
    array = axis.coordinates
    if array is None:
        return None
    if not array.real or array.shape[-1:] != (axis.size,) or len(array.shape) > 2:
        fault = f"should hold {axis.size} numbers, one for each point, but has shape {array.shape}"
    else:
        rows = np.atleast_2d(array.take((slice(count),) * (len(array.shape) - 1)))
        if np.allclose(rows, rows[0], rtol=1e-6, atol=0, equal_nan=True):
            return rows[0]
        fault = "differs from one function to the next, so they share no grid"
    if required:
        raise ValueError(f"{axis.name!r} {fault}. Give `length` to do without it.")
    return None


def _strided_axis(axis: Axis, position: int, step: int) -> tuple[Axis, int]:
    """Return the axis of every `step`-th point, and the first point that it keeps."""
    if step == 1:
        return axis, 0
    cells = axis.size - (axis.points == "both")
    half_cell = axis.spacing / 2
    if cells % step and axis.boundary == "open" and step < axis.size:
        # No wall or period holds the far end in place, so the axis ends at the last point kept.
        steps = (axis.size - 1) // step
        first = axis.origin + half_cell * (axis.points == "center")
        return Axis(steps + 1, steps * step * axis.spacing, first, "open", "both"), 0
    if cells % step or step == cells:
        fitting = [s for s in range(1, min(cells, 10_000)) if cells % s == 0]
        raise ValueError(
            f"A stride of {step} does not fit axis {position}, whose {axis.size} points make "
            f"{cells} cells. The strides that fit are {fitting}."
        )
    axis = replace(axis, size=axis.size - cells + cells // step)
    if axis.points != "center":
        return axis, 0
    if axis.boundary == "periodic":
        return replace(axis, origin=axis.origin + half_cell, points="left"), 0
    # An odd stride keeps the middle of each group of cells; an even one has no middle.
    if step % 2 == 0:
        axis = replace(axis, origin=axis.origin - half_cell, boundary="open")
    return axis, (step - 1) // 2
