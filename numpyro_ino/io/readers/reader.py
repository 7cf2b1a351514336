"""From a file to inputs, outputs and a grid."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from numpyro_ino.checks import check_count
from numpyro_ino.domains import Grid
from numpyro_ino.io.readers.blanks import check_blanks
from numpyro_ino.io.readers.fields import (
    CHANNEL,
    FUNCTION,
    TIME,
    Field,
    Request,
    extent,
    has_time,
    take,
)
from numpyro_ino.io.readers.formats import open_file
from numpyro_ino.io.readers.grids import strided_grid, whole_grid
from numpyro_ino.io.readers.layouts import find_contents


def read(
    path: str | os.PathLike[str],
    *,
    count: int | None = None,
    stride: int | Sequence[int] = 1,
    times: Sequence[int] | None = None,
    inputs: str | Sequence[str] | None = None,
    outputs: str | Sequence[str] | None = None,
    ndim: int | None = None,
    time_axis: int | str | None = None,
    function_axis: str | None = None,
    length: float | Sequence[float] | None = None,
    boundary: str | Sequence[str] | None = None,
    points: str | Sequence[str] | None = None,
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Read `(inputs, outputs, grid)` from an HDF5, MATLAB, netCDF, PyTorch or `.npz` file.

    The layouts of PDEBench, The Well, neuraloperator and the FNO paper are recognised, and so are
    arrays named `x` and `y`, or `inputs` and `outputs`. A file that could mean two things raises
    a `ValueError` that names the option which decides.

    Args:
        path: The file.
        count: Read only the first `count` functions.
        stride: Keep every `stride`-th point; one value, or one per axis.
        times: Indices into the axis of times; by default the first and the last. The first is the
            input, unless `inputs` names an array without times. The others are the outputs, which
            have the channels of each time in turn.
        inputs, outputs: The arrays' names. `outputs` alone may name `(n, times, *shape)`. In
            netCDF, The Well and PDEBench's compressible flows, a list of names gives channels.
        ndim: The number of axes of the grid, if the arrays' shapes leave that in doubt.
        time_axis: The outputs' axis of times, as in `-1`, or its name in netCDF.
        function_axis: The netCDF dimension that counts the functions, if its name does not say so.
        length, boundary, points: As in `Grid`, for the file's points before any stride. Unless
            they or the layout differ, the grid is periodic, of length 1, with `"left"` points.

    Returns:
        The inputs and the outputs in float64, each of shape `(n, *grid.shape)` or with a last axis
        of channels, and their grid. Values that the file marks as missing are NaN.

    Examples:
        `read("1D_Burgers_Sols_Nu0.001.hdf5", count=100, stride=8, times=[0, 100, 200])` gives
        inputs `(100, 128)` and outputs `(100, 128, 2)`.
    """
    path = Path(path).expanduser()
    ndim = None if ndim is None else check_count("ndim", ndim, 1)
    request = Request(
        _names(inputs), _names(outputs), ndim, function_axis, time_axis, times is not None
    )
    with open_file(path) as file:
        contents = find_contents(file, request)
        sources, targets = contents.inputs, contents.outputs
        held = extent(sources + targets, FUNCTION)
        if count is not None and check_count("count", count, 1) > held:
            raise ValueError(f"`count` is {count}, but {path} holds {held} functions.")
        functions = range(count or held)

        if contents.caveat and boundary is None:
            warnings.warn(contents.caveat, stacklevel=2)
        grid, orders = whole_grid(contents.axes, len(functions), length, boundary, points)
        grid, slices = strided_grid(grid, stride, keep_walls=boundary is not None)
        kept = [order[part] for order, part in zip(orders, slices, strict=True)]

        # A layout's own array of inputs gives way when `times` alone asks for another.
        if has_time(targets) and request.times_given and not (request.inputs or has_time(sources)):
            sources = ()
        before, after = _split_times(times, sources, targets)
        if sources:
            first = take(sources, functions, before, kept)
            last = take(targets, functions, after, kept)
        else:  # One pass over the file gives both.
            first, last = np.split(take(targets, functions, before + after, kept), [1], axis=1)
        check_blanks("outputs", targets, last[:, np.argmax(after)], max(after), kept)
        if sources and not has_time(sources):
            check_blanks("inputs", sources, first[:, 0], 0, kept)
    return (
        _as_channels(first, sources or targets, contents.keep_channel),
        _as_channels(last, targets, contents.keep_channel),
        grid,
    )


def _names(names: str | Sequence[str] | None) -> tuple[str, ...]:
    return () if names is None else (names,) if isinstance(names, str) else tuple(names)


def _split_times(
    times: Sequence[int] | None, sources: Sequence[Field], targets: Sequence[Field]
) -> tuple[list[int], list[int]]:
    """Return the times of the inputs and of the outputs; `[0]` for those that have none."""
    available = extent([*sources, *targets], TIME)
    if not has_time(targets):
        if has_time(sources) and times is None:
            raise ValueError(
                f"The inputs have {available} times, and the outputs none. Choose the inputs' "
                "with `times`, as in times=[0]."
            )
        if times is not None and not has_time(sources):
            raise ValueError(
                f"Outputs of shape {targets[0].array.shape} have no axis of times. "
                "Leave `times` out."
            )
        return ([0] if times is None else _indices(times, available)), [0]
    if sources and not has_time(sources):
        return [0], _indices([-1] if times is None else times, available)
    chosen = [0, -1] if times is None else times
    if min(np.size(chosen), available) < 2:
        raise ValueError(
            f"An input and an output need two times, but {np.size(chosen)} of the file's "
            f"{available} were chosen. Give more `times`, or name an array of `inputs`."
        )
    first, *rest = _indices(chosen, available)
    return [first], rest


def _indices(times: Sequence[int], available: int) -> list[int]:
    chosen = np.atleast_1d(times)
    integers = chosen.ndim == 1 and chosen.size > 0 and chosen.dtype.kind in "iu"
    if not integers or not all(-available <= time < available for time in chosen.tolist()):
        raise ValueError(
            f"`times` must be integer indices into the file's {available} times, not {times!r}."
        )
    return [time % available for time in chosen.tolist()]


def _as_channels(values: np.ndarray, fields: Sequence[Field], keep_channel: bool) -> np.ndarray:
    """Turn `(n, times, *shape, channels)` into `(n, *shape[, times × channels])`."""
    values = np.array(np.moveaxis(values, 1, -2), order="C")
    values = values.reshape(*values.shape[:-2], -1)
    keep = values.shape[-1] > 1 or (keep_channel and fields[0].roles[-1] == CHANNEL)
    return values if keep else values[..., 0]
