"""PDEBench's files by run, its compressible flows, and the coordinates beside its `tensor`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from numpyro_ino.io.readers.arrays import DataFile, Index, Refusal, StoredArray, positions
from numpyro_ino.io.readers.fields import (
    CHANNEL,
    FUNCTION,
    TIME,
    Contents,
    Field,
    Request,
    StoredAxis,
)

_COORDINATES = ("x-coordinate", "y-coordinate", "z-coordinate")
_FLOW = ("density", "pressure", "Vx", "Vy", "Vz")


def runs(file: DataFile, request: Request) -> Contents | None:
    """One group for each run: `0000/data` is (times, *points, channels), beside `0000/grid/x`."""
    names = sorted(filter(str.isdecimal, [*file.groups, *file.broken_links]), key=int)
    if not any(f"{name}/data" in file.arrays for name in names):
        return None
    if not {*request.inputs, *request.outputs} <= {"data"}:
        if not any(name.split("/")[0] in names for name in request.inputs + request.outputs):
            return None
        raise ValueError(
            f"Each group of {file.path} holds one run, and `read` joins them. Leave `inputs` and "
            "`outputs` out, and choose with `count` and `times`."
        )
    data = _stack(file, names, "data")
    stored = list(takewhile(lambda axis: f"{names[0]}/grid/{axis}" in file.arrays, "xyz"))
    coordinates = [_stack(file, names, f"grid/{axis}") for axis in stored]
    ndim = len(stored) or request.ndim or len(data.shape) - 3
    channels = len(data.shape) - 2 - ndim
    if ndim < 1 or channels not in (0, 1):
        raise ValueError(
            f"In {file.path}, a run of shape {data.shape[1:]} is not (times, *points, channels) "
            f"on its coordinates {stored}. Save the runs so, or give `ndim` if there are none."
        )
    # The diffusion-reaction generator stores y before x, which shows on a grid that is not square.
    order = list(range(ndim))
    sizes = tuple(array.shape[-1] for array in coordinates)
    if sizes != data.shape[2 : 2 + ndim] == sizes[::-1]:
        order.reverse()
    field = Field(data, (FUNCTION, TIME, *order, *[CHANNEL] * channels))
    # None of these equations is periodic, and the files do not say what holds at their walls.
    axes = [StoredAxis(field.size(axis), "open", "center") for axis in range(ndim)]
    for axis, array in enumerate(coordinates):
        axes[axis] = replace(axes[axis], coordinates=array, name=f"grid/{stored[axis]}")
    return Contents((), (field,), tuple(axes))


def compressible_flow(file: DataFile, request: Request) -> Contents | None:
    """`density`, `pressure` and the velocity's components, each (functions, times, *points)."""
    held = tuple(name for name in _FLOW if name in file.arrays)
    named = {*request.inputs, *request.outputs}
    if held[:3] != _FLOW[:3] or _COORDINATES[0] not in file.arrays or not named <= set(held):
        return None
    shape = file.numbers("density").shape
    if shape[2:] != coordinate_sizes(file) or any(file.numbers(n).shape != shape for n in held):
        raise ValueError(
            f"The fields of {file.path} are not all (functions, times, *points) on its "
            f"coordinates. {file.summary()} Save them so, with a first axis even for one run."
        )
    roles = (FUNCTION, TIME, *range(len(shape) - 2))
    inputs, outputs = (
        tuple(Field(file.arrays[name], roles) for name in names)
        for names in (request.inputs, request.outputs or held)
    )
    # Only the file's name records the boundaries, as "periodic" or as "trans" for transmissive.
    words = file.path.stem.split("_")
    boundary = "open" if "trans" in words else "periodic"
    axes = with_coordinates(file, [StoredAxis(size, boundary, "center") for size in shape[2:]])
    caveat = f"{file.path} does not record its boundaries, so they are periodic. Give `boundary`."
    recorded = "trans" in words or "periodic" in words
    return Contents(inputs, outputs, axes, caveat="" if recorded else caveat)


def coordinate_sizes(file: DataFile) -> tuple[int, ...]:
    """Return the shape of the grid that `x-coordinate` and its fellows describe."""
    names = takewhile(file.arrays.__contains__, _COORDINATES)
    sizes = [max(file.arrays[name].shape, default=1) for name in names]
    return tuple(size for size in sizes if size > 1)


def with_coordinates(file: DataFile, axes: Sequence[StoredAxis]) -> tuple[StoredAxis, ...]:
    """Return the axes with `x-coordinate` and its fellows, if the file has one for each."""
    names = _COORDINATES[: len(axes)]
    if len(names) < len(axes) or not all(name in file.arrays for name in names):
        return tuple(axes)
    return tuple(
        replace(axis, coordinates=file.arrays[name], name=name)
        for axis, name in zip(axes, names, strict=True)
    )


def has_stray_axis(file: DataFile, shape: tuple[int, ...], ndim: int | None) -> bool:
    """Whether a `tensor` starts with the axis of one entry that its generator's `pmap` leaves."""
    sizes = coordinate_sizes(file)
    axes = ndim or len(sizes)
    if axes and len(shape) == axes + 3 and shape[0] == 1 and sizes in ((), shape[3:]):
        return True
    if ndim is None and len(shape) > max(axes + 2, 3) and (sizes or shape[0] == 1):
        raise ValueError(
            f"In {file.path}, 'tensor' has shape {shape}, but its coordinates give a grid of shape "
            f"{sizes}. It must be (functions, times, *points): merge any axes in front of those, "
            "or give the grid's number of axes as `ndim`."
        )
    return False


def _stack(file: DataFile, groups: Sequence[str], name: str) -> StoredArray:
    """Return the array of that name in every group, as one with a first axis over the groups."""
    first = file.numbers(f"{groups[0]}/{name}", least_axes=1)

    def members(index: Index) -> list[StoredArray]:
        chosen = [f"{groups[position]}/{name}" for position in positions(len(groups), index[0])]
        for member in chosen:
            if member not in file.arrays or file.arrays[member].shape != first.shape:
                raise Refusal(
                    f"In {file.path}, {member!r} is missing or lacks the first run's shape "
                    f"{first.shape}. Lower `count`, or delete that run."
                )
        return [file.arrays[member] for member in chosen]

    def check(index: Index) -> None:
        for member in members(index):
            member.check(index[1:])

    def fetch(index: Index) -> np.ndarray:
        return np.stack([member.fetch(index[1:]) for member in members(index)])

    shape, chunks = (len(groups), *first.shape), (1, *first.chunks)
    return replace(first, shape=shape, fetch=fetch, check=check, chunks=chunks)
