"""The axes of a file's grid, and of the points that a stride keeps."""

from contextlib import suppress
from dataclasses import replace

import cftime
import numpy as np
import xarray

from numpyro_ino.domains import Grid
from numpyro_ino.domains.axis import Axis
from numpyro_ino.domains.coordinates import POSITION_TOLERANCE
from numpyro_ino.io.readers.fields import StoredAxis
from numpyro_ino.io.readers.formats import DataFile, StoredArray
from numpyro_ino.labels.axes import axis_positions, is_longitude


def whole_axis(
    file: DataFile,
    stored: StoredAxis,
    size: int,
    runs: int,
    length: float | None,
    boundary: str | None,
    points: str | None,
) -> tuple[Axis, np.ndarray]:
    """Return the axis of all `size` points, and the index that puts them in order along it."""
    order, x, points = np.arange(size), None, points or stored.points
    if stored.coordinates:
        try:
            order, x, circle = _positions(file, stored.coordinates, stored.name, size, runs)
            Grid.from_coordinates(x)
        except ValueError as error:
            if length is None:
                raise ValueError(
                    f"{stored.name!r} makes no grid. {error} Or give `length`, to take the points "
                    "as evenly spaced."
                ) from error
        else:
            boundary, points = boundary or (circle and "periodic"), points or circle
    if not (boundary := boundary or stored.boundary):
        raise ValueError(
            f"{file.path} does not say what holds at the ends of its grid. Give `boundary=`: "
            '"periodic", "dirichlet", "neumann", or "open" if you know of no condition.'
        )
    points = points or ("both" if boundary == "open" and stored.coordinates else None)
    if x is not None and length is None:
        return Grid.from_coordinates(x, boundary=boundary, points=points).axes[0], order
    grid = Grid(size, 1 if length is None else length, boundary=boundary, points=points or "left")
    return grid.axes[0], order


def _positions(
    file: DataFile, array: StoredArray, name: str, size: int, runs: int
) -> tuple[np.ndarray, np.ndarray, str | None]:
    """Place the coordinates on a line, in the file's own units.

    Returns:
        The index that sorts them, their positions, and their kind of `points` if they are
        longitudes that go round the globe.
    """
    if array.shape[-1:] != (size,) or len(array.shape) > 2 or size < 2:
        raise ValueError(f"It has shape {array.shape}, for {size} points.")
    selection = [*(range(min(runs, n)) for n in array.shape[:-1]), range(size)]
    rows = np.atleast_2d(file.fetch(array, selection))
    if not np.allclose(rows, rows[0], rtol=1e-6, atol=0, equal_nan=True):
        raise ValueError("It differs from one run to the next.")
    units, calendar = (str(array.attributes.get(key, "standard")) for key in ("units", "calendar"))
    labels = xarray.DataArray(rows[0], attrs={"units": units})
    order, x = axis_positions(labels, name)
    with suppress(ValueError, OverflowError):  # Only dates tell that uneven steps are months.
        days = axis_positions(cftime.num2date(x, units, calendar), name)[1]
        x = np.interp(days, days[[0, -1]], x[[0, -1]])
    step = np.ptp(x) / (size - 1)
    for points, span in (("left", np.ptp(x) + step), ("both", np.ptp(x))):
        if is_longitude(labels, name) and abs(span - 360) < POSITION_TOLERANCE * step:
            return order, x, points
    return order, x, None


def strided_axis(axis: Axis, step: int, keep_walls: bool) -> tuple[Axis, slice]:
    """Return the axis of every `step`-th point, and the slice that picks them."""
    every = slice(0, None, step)
    if step == 1:
        return axis, every
    cells, half_cell = axis.size - (axis.points == "both"), axis.spacing / 2
    if cells % step and axis.boundary == "open" and step < axis.size:
        # No wall or period holds the far end in place, so the axis ends at the last point kept.
        steps, first = (axis.size - 1) // step, float(axis.coordinates[0])
        return Axis(steps + 1, steps * step * axis.spacing, first, "open", "both"), every
    if cells % step or step == cells:
        fitting = [s for s in range(1, min(cells, 10_000)) if cells % s == 0]
        raise ValueError(
            f"A stride of {step} does not fit an axis whose {axis.size} points make {cells} "
            f"cells. The strides that fit are {fitting}."
        )
    axis = replace(axis, size=axis.size - cells + cells // step)
    if axis.points != "center":
        return axis, every
    if axis.boundary == "periodic":
        return replace(axis, origin=axis.origin + half_cell, points="left"), every
    if step % 2 == 0:  # No point lies in the middle of an even number of cells.
        if keep_walls and axis.boundary != "open":
            raise ValueError(
                f"A stride of {step} leaves cell centres unevenly placed between the walls. "
                'Use an odd stride, or pass boundary="open".'
            )
        axis = replace(axis, origin=axis.origin - half_cell, boundary="open")
    return axis, slice((step - 1) // 2, None, step)
