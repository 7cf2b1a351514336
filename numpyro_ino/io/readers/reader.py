"""From a file to inputs, outputs and a grid."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from numpyro_ino.checks import check_count
from numpyro_ino.domains import Grid
from numpyro_ino.io.readers.fields import RUN, TIME, Field, Request, Wanted, grid_roles, sizes
from numpyro_ino.io.readers.formats import DataFile, open_file
from numpyro_ino.io.readers.grids import strided_axis, whole_axis
from numpyro_ino.io.readers.layouts import unnamed_contents
from numpyro_ino.io.readers.netcdf import named_contents


def read(
    path: str | os.PathLike[str],
    *,
    count: int | None = None,
    stride: int | Sequence[int] = 1,
    times: Sequence[int] | None = None,
    inputs: str | Sequence[str] | None = None,
    outputs: str | Sequence[str] | None = None,
    axes: str | Sequence[str] | None = None,
    ndim: int | None = None,
    time_axis: int | str | None = None,
    function_axis: str | None = None,
    length: float | Sequence[float] | None = None,
    boundary: str | Sequence[str] | None = None,
    points: str | Sequence[str] | None = None,
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Read `(inputs, outputs, grid)` from an HDF5, MATLAB, netCDF, PyTorch or `.npz` file.

    These layouts need no names. For any other, name the arrays and their `axes`. Where an array has
    times, the first is mapped to the last.

    - PDEBench in one dimension: `tensor` `(n, times, m)`, periodic, on the centres `x-coordinate`.
      Its Darcy flow: `nu` → `tensor` `(n, 1, m, m)`, between Dirichlet walls. Its files by run:
      `0000/data` `(times, *shape, channels)` and so on, open, on `0000/grid`. Its compressible
      flows: `density`, `pressure`, `Vx`, … as channels, with no boundary given.
    - The FNO paper's `.mat` files. Burgers: `a` → `u`, periodic. Darcy: `coeff` → `sol`, with both
      Dirichlet walls. Navier–Stokes: `u` `(n, m, m, times)`, from `a` if there is one, periodic.
    - The Well: the components of each field that varies in time are channels, and fields that vary
      by run only are further inputs. `boundary_conditions` make an axis periodic or open.
    - neuraloperator's `.pt`: `x` → `y`, as `(n[, channels][, times], *shape)`.
    - netCDF, but not CDF-5: any of these pairs of names, or the only variable. `sample`, `run` or
      `member` count the runs (or else each time is one), `time`, `t` or `step` the times, and
      `channel` the channels. Axes are sorted. Longitudes round the globe are periodic; other
      longitudes, latitudes, levels and times are open. Packed integers are unpacked, and fill
      values and those outside the valid range become NaN.
    - Your own: `x` → `y`, or `inputs` → `outputs`, as `(n[, times], *shape[, channels])`. Only the
      outputs may have times. Arrays `x` and `y` that may be coordinates are not taken as data.

    Args:
        path: The file. Its suffix gives its format.
        count: Read only the first `count` runs.
        stride: Keep every `stride`-th point; one value, or one per axis. It must divide the number
            of cells, but on an open axis. An even one over cell centres cannot keep walls.
        times: Indices into the axis of times; by default the first and the last. The first is the
            input, unless `inputs` names an array without times. The others are the outputs, which
            have the channels of each time in turn.
        inputs, outputs: The arrays' names; several give channels. `outputs` alone may name
            `(runs, times, *points)`.
        axes: The arrays' axes in order, from `run`, `time`, `x`, `y`, `z` and `channel`. One string
            serves all arrays, and a pair the inputs and the outputs.
        ndim: The number of axes of the grid, if an axis may hold channels or points.
        time_axis: The outputs' axis of times, as in `-1`, or its name in netCDF.
        function_axis: The netCDF dimension that counts the runs, if its name does not say so.
        length, boundary, points: As in `Grid`, for the file's points before any stride. `boundary`
            is required unless the file or its source gives it. Without coordinates, the length is
            1 and the points are `"left"`.

    Returns:
        The inputs and the outputs in float64, each of shape `(n, *grid.shape)` or with a last axis
        of channels, and their grid. Values that the file marks as missing or invalid are NaN.

    Examples:
        `read("1D_Burgers_Sols_Nu0.001.hdf5", count=100, stride=8, times=[0, 100, 200])` gives
        inputs `(100, 128)` and outputs `(100, 128, 2)`.

        `read("wave.mat", outputs="p", axes="x time run", boundary="neumann")` maps each run's first
        state to its last.
    """
    path = Path(path).expanduser()
    ndim = None if ndim is None else check_count("ndim", ndim)
    if axes is not None and (time_axis, function_axis) != (None, None):
        raise ValueError("`axes` names every axis. Leave out `time_axis` and `function_axis`.")
    names = _names(inputs), _names(outputs)
    request = Request(*names, axes, ndim, function_axis, time_axis, times is not None)
    with open_file(path) as file:
        contents = named_contents if file.format == "netcdf" else unnamed_contents
        sources, targets, stored = contents(file, request)
        size = sizes(sources + targets)
        if ndim not in (None, len(stored)):
            raise file.refusal(f"Its grid has {len(stored)} axes. Drop `ndim`, or give `axes`.")
        held = size.get(RUN, 1)
        if (count := held if count is None else check_count("count", count)) > held:
            raise ValueError(f"`count` is {count}, but {path} holds {held} functions.")
        # A layout's own array of inputs gives way when `times` alone asks for another.
        if times is not None and TIME in size and TIME not in sizes(sources) and not inputs:
            sources = []
        before, after = _split_times(times, sources, targets)

        given = {"stride": stride, "length": length, "boundary": boundary, "points": points}
        options = [_per_axis(name, value, len(stored)) for name, value in given.items()]
        grid, wanted = [], Wanted({RUN: np.arange(count), TIME: before})
        for role, known, step, *chosen in zip(grid_roles(size), stored, *options, strict=True):
            axis, order = whole_axis(file, known, size[role], count, *chosen)
            axis, part = strided_axis(axis, check_count("stride", step), keep_walls=bool(chosen[1]))
            grid.append(axis)
            wanted[role] = order[part]
        last = _functions(file, targets, wanted | {TIME: after}, may_be_blank=False)
        at_rest = TIME in sizes(sources or targets)  # as a first state often is
        return _functions(file, sources or targets, wanted, at_rest), last, Grid.from_axes(grid)


def _names(names: str | Sequence[str] | None) -> tuple[str, ...]:
    return () if names is None else (names,) if isinstance(names, str) else tuple(names)


def _per_axis(name: str, value: Any, ndim: int) -> list[Any]:
    values = list(value) if np.ndim(value) else [value] * ndim
    if len(values) != ndim:
        raise ValueError(f"`{name}` must be one value, or one for each of {ndim} axes: {value!r}.")
    return values


def _split_times(
    times: Sequence[int] | None, sources: Sequence[Field], targets: Sequence[Field]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the times of the inputs and of the outputs; `[0]` for those that have none."""
    first, last = (TIME in sizes(side) for side in (sources or targets, targets))
    available, none = sizes([*sources, *targets]).get(TIME, 0), np.array([0])
    if not available and (times is not None or not sources):
        raise ValueError("The arrays have no axis of times. Name `inputs=`, and leave `times` out.")
    if not available:
        return none, none
    if not last and times is None:
        raise ValueError(f"Only the inputs have times, {available} of them. Choose with `times`.")
    chosen = np.atleast_1d(([0, -1] if first else [-1]) if times is None else times)
    integers = chosen.ndim == 1 and chosen.size > 0 and chosen.dtype.kind in "iu"
    if not integers or not all(-available <= time < available for time in chosen.tolist()):
        raise ValueError(
            f"`times` must be integer indices into the file's {available} times, not {times!r}."
        )
    chosen = chosen.astype(int) % available
    if not (first and last):
        return (chosen, none) if first else (none, chosen)
    if min(len(chosen), available) < 2:
        raise ValueError(
            f"An input and an output need two times, but {len(chosen)} of the file's {available} "
            "were chosen. Give more `times`, or name an array of `inputs`."
        )
    return chosen[:1], chosen[1:]


def _functions(
    file: DataFile, fields: Sequence[Field], wanted: Wanted, may_be_blank: bool
) -> np.ndarray:
    """Read fields as `(runs, *points)`, with a last axis if times and channels make several."""
    values = np.concatenate([field.take(file, wanted) for field in fields], axis=-1, dtype=float)
    if not may_be_blank and _ends_blank(file, fields, wanted, values):
        raise ValueError(
            f"{file.path} looks incomplete: it ends in runs that are {fields[0].array.blank:g} "
            "everywhere, as HDF5 gives for rows that were never written. Lower `count`, choose "
            "earlier `times`, or if the values are real, save them with numpy.savez."
        )
    values = np.moveaxis(values, 1, -2).reshape(len(values), *values.shape[2:-1], -1)
    return np.ascontiguousarray(values if values.shape[-1] > 1 else values[..., 0])


def _ends_blank(
    file: DataFile, fields: Sequence[Field], wanted: Wanted, values: np.ndarray
) -> bool:
    """Whether the last run read and the file's last both hold nothing but HDF5's fill value."""
    array, size, latest = fields[0].array, sizes(fields), wanted[TIME].argmax()
    chunks = dict(zip(fields[0].roles, array.chunks, strict=False))
    if chunks.get(RUN, 1) == chunks.get(TIME, 1) == 1 or (values[-1, latest] != array.blank).any():
        return False
    # Space is set aside at the first write, so an array that is blank throughout was written so.
    if TIME not in size and (values == array.blank).all():
        return False
    last = wanted | {RUN: np.array([size.get(RUN, 1) - 1]), TIME: wanted[TIME][[latest]]}
    return all((field.take(file, last) == array.blank).all() for field in fields)
