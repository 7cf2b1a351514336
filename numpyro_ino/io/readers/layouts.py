"""The layouts of known sources, and the usual one of other arrays whose axes have no names."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import h5py
import numpy as np

from numpyro_ino.io.readers.fields import (
    CHANNEL,
    NAME_THE_AXES,
    RUN,
    TIME,
    Contents,
    Field,
    Request,
    Role,
    Roles,
    Sides,
    StoredAxis,
    agree,
    fit_roles,
    grid_roles,
    may_be_channels,
    named_fields,
    parse_axes,
)
from numpyro_ino.io.readers.formats import DataFile, Selection, StoredArray


class Layout(NamedTuple):
    """The names of a source's arrays, their axes as for `read`, and what it says of the grid.

    A `*` stands for the axes that have coordinates. Without `output_axes` they are the usual ones.
    """

    inputs: str
    outputs: str
    input_axes: str = ""
    output_axes: str = ""
    boundary: str | None = None
    points: str | None = None
    format: str | None = None


# The first that fits a file reads it.
LAYOUTS = (
    # PDEBench: Darcy, 1-D, by run (whose diffusion-reaction stores y first), compressible flow
    Layout("nu", "tensor", "run x y", "run channel x y", "dirichlet", "center"),
    Layout("", "tensor", "", "run time x", "periodic", "center"),
    Layout("", "data", "", "run time * channel", "open", "center", "runs"),
    Layout("", "data", "", "run time y x channel", "open", "center", "runs"),
    Layout("", "density pressure Vx Vy Vz", "", "run time x y z", None, "center"),
    Layout("", "density pressure Vx Vy", "", "run time x y", None, "center"),
    Layout("", "density pressure Vx", "", "run time x", None, "center"),
    # The FNO paper: Burgers, Darcy, and Navier–Stokes with and without its initial states
    Layout("a", "u", "run x", "run x", "periodic", "left", "matlab"),
    Layout("coeff", "sol", "run x y", "run x y", "dirichlet", "both"),
    Layout("a", "u", "run x y", "run x y time", "periodic", "left", "matlab"),
    Layout("", "u", "", "run x y time", "periodic", "left", "matlab"),
    # The user's own, and neuraloperator's
    Layout("inputs", "outputs"),
    Layout("x", "y"),
    Layout("a", "u", "run x", "run x"),
)
_WELL_GROUPS = ("t0_fields", "t1_fields", "t2_fields")


def unnamed_contents(file: DataFile, request: Request) -> Contents:
    """Return the contents of a file whose axes have no names."""
    if request.function_axis is not None:
        raise file.refusal(f"`function_axis` is for netCDF's dimensions. {NAME_THE_AXES}")
    if file.hdf5 and request.axes is None and any(group in file.hdf5 for group in _WELL_GROUPS):
        return _well(file, file.hdf5, request)
    file = _join_runs(file)
    coordinates = filter(None, (file.get(f"{axis}-coordinate") for axis in "xyz"))
    shape = [size for array in coordinates for size in array.shape[-1:] if size > 1]

    layout = next((row for row in LAYOUTS if _is_source(file, row, shape)), Layout("", ""))
    outputs = request.outputs or tuple(layout.outputs.split())
    inputs = request.inputs or layout.inputs.split() * (outputs == (layout.outputs,))
    if not request.outputs and (not outputs or (layout.inputs == "x" and _is_meshgrid(file))):
        raise file.refusal("Name the arrays with `inputs=` and `outputs=`.")
    sides = [file[name] for name in inputs], [file[name] for name in outputs]
    if request.axes is not None:
        fields = named_fields(file, request.axes, sides)
    else:
        listed = layout.output_axes and request.time_axis is None
        known = fit_roles(sides, _roles(layout, shape), shape) if listed else None
        fields = known or _usual_fields(file, request, sides, shape)
    names = [f"{'xyz'[k : k + 1]}-coordinate" for k in grid_roles(fields[1][0].roles)]
    axes = [StoredAxis(name, file.get(name), layout.boundary, layout.points) for name in names]
    return fields[0], fields[1], axes


def _roles(layout: Layout, shape: Sequence[int]) -> list[Roles]:
    texts = layout.input_axes or layout.output_axes, layout.output_axes
    return [parse_axes(text.replace("*", " ".join("xyz"[: len(shape)]))) for text in texts]


def _is_source(file: DataFile, layout: Layout, shape: Sequence[int]) -> bool:
    """Whether a file has the format, the names and the shapes of a layout."""
    names = layout.inputs.split(), layout.outputs.split()
    if layout.format not in (None, file.format) or not all(map(file.get, names[0] + names[1])):
        return False
    sides = [[file[name] for name in side] for side in names]
    if layout.output_axes.endswith(TIME):  # That grid is square.
        shape = sides[1][0].shape[1:2] * 2
    return not layout.output_axes or bool(fit_roles(sides, _roles(layout, shape), shape))


def _is_meshgrid(file: DataFile) -> bool:
    """Whether `x` and `y` may hold the coordinates of the functions in another array."""
    own = [size for size in file["x"].shape if size > 1]
    shapes = (array.shape[1:] for name, array in file.arrays() if name not in ("x", "y"))
    return any(len(shape) >= len(own) and set(shape) >= set(own) for shape in shapes)


def _usual_fields(
    file: DataFile, request: Request, sides: Sides, shape: Sequence[int]
) -> list[list[Field]]:
    """Read `(run[, time], *points[, channel])`, or PyTorch's `(run[, channel][, time], *points)`.

    Only the outputs may have times. Shapes that could mean two things are refused.
    """
    y, pytorch = sides[1][0].shape, file.format == "pytorch"
    at = _time_position(file, request, sides, decided=bool(request.ndim or shape))
    state = y if at is None else y[:at] + y[at + 1 :]
    fewest = min([*(array.shape for array in sides[0]), state], key=len)[1:]
    ndim = request.ndim or len(shape) or _count_axes(file, fewest)
    if pytorch and len(fewest) > ndim and may_be_channels(fewest[-1], fewest):
        raise file.refusal(f"Its channels seem to come last, unlike PyTorch's. {NAME_THE_AXES}")

    grid = tuple(range(ndim))
    plain: list[Roles] = [(RUN, *grid), (RUN, CHANNEL, *grid) if pytorch else (RUN, *grid, CHANNEL)]
    places = at or 1, at or 1 + pytorch
    with_time = [(*roles[:k], TIME, *roles[k:]) for roles, k in zip(plain, places, strict=True)]
    timed, untimed = (
        next(filter(None, (fit_roles(sides, pair, shape) for pair in product(plain, forms))), None)
        for forms in (with_time, plain if at is None else [])
    )
    if timed and untimed:
        channels = CHANNEL in untimed[0][0].roles
        if request.times_given or (pytorch and not channels and y[1] >= 8):
            return timed
        if not (request.ndim or channels):
            raise file.refusal(
                "The outputs may hold times or channels. Give `time_axis=1` for the one, or "
                f"`ndim={ndim}` for the other."
            )
    if not (fields := untimed or timed):
        raise file.refusal(
            f"The arrays do not hold the same runs on one grid with ndim={ndim}. Outputs without "
            f"times need `inputs=`, and channels on both sides need `ndim`. {NAME_THE_AXES}"
        )
    return fields


def _time_position(file: DataFile, request: Request, sides: Sides, decided: bool) -> int | None:
    """Return the outputs' axis of times if they must have one, or else None."""
    y, at, t = sides[1][0].shape, request.time_axis, file.get("t")
    if at is not None:
        if not (isinstance(at, int | np.integer) and 0 < abs(at) < len(y)):
            raise file.refusal("`time_axis` must be the position of a later axis of the outputs.")
        return at % len(y)
    if sides[0]:
        return None
    last = len(y) > 2 and y[1] != y[-1] and (y[1] == y[2] or (t and math.prod(t.shape) == y[-1]))
    if last and not decided:
        raise file.refusal("Its times may come last: give `time_axis=-1`, or `time_axis=1`.")
    return 1


def _count_axes(file: DataFile, shape: Sequence[int]) -> int:
    """Return how many axes of one function belong to its grid, if that is beyond doubt."""
    if len(shape) < 2:
        return 1
    first = may_be_channels(shape[0], shape) and (shape[0] <= 4 or len(shape) > 2)
    if first if file.format == "pytorch" else shape[-1] == 1:
        return len(shape) - 1
    if first or may_be_channels(shape[-1], shape):
        hint = "" if first else f", or `ndim={len(shape) - 1}` for channels"
        raise file.refusal(
            f"A short axis may hold points or channels. Give `ndim={len(shape)}` for points{hint}. "
            + NAME_THE_AXES
        )
    return len(shape)


def _join_runs(file: DataFile) -> DataFile:
    """Present PDEBench's groups `0000`, `0001`, … as single arrays, with a first axis of runs."""
    runs = sorted(filter(str.isdecimal, file.hdf5 or ()), key=int)
    if not (runs and file.get(f"{runs[0]}/data")):
        return file
    members = {"data": "data"} | {f"{axis}-coordinate": f"grid/{axis}" for axis in "xyz"}

    def get(name: str) -> StoredArray | None:
        if not (first := file.get(f"{runs[0]}/{members.get(name)}")):
            return None

        def member(run: int) -> StoredArray:
            array = file.get(path := f"{runs[run]}/{members[name]}")
            if array is None or array.shape != first.shape:
                raise file.refusal(f"{path!r} is absent, or not {first.shape}. Lower `count`.")
            return array

        def fetch(selection: Selection) -> np.ndarray:
            return np.stack([member(run).fetch(selection[1:]) for run in selection[0]])

        shape, chunks = (len(runs), *first.shape), (1, *first.chunks)
        return replace(first, shape=shape, fetch=fetch, chunks=chunks)

    return replace(file, format="runs", get=get, names=members.keys)


def _well(file: DataFile, root: h5py.File, request: Request) -> Contents:
    """Read The Well. Fields that vary in time are outputs; those that vary by run join inputs."""

    def listed(group: str, attribute: str) -> list[str]:
        return _text(root[group].attrs.get(attribute, list(root[group]))) if group in root else []

    dimensions = [name for name in listed("dimensions", "spatial_dims") if name not in ("t", TIME)]
    coordinates = [file[f"dimensions/{name}"] for name in dimensions]
    shape = [array.shape[-1] for array in coordinates]
    held = {n: f"{group}/{n}" for group in _WELL_GROUPS for n in listed(group, "field_names")}

    def field(name: str) -> Field:
        array = file[held.get(name, name)]
        flags = [array.attributes.get(key, True) for key in ("sample_varying", "time_varying")]
        flags += list(array.attributes.get("dim_varying", [True] * len(shape)))
        varies: dict[Role, bool] = dict(zip((RUN, TIME, *range(len(shape))), flags, strict=False))
        # An axis along which a field is constant is left out, or kept with one entry.
        for kept in (varies, range(len(shape)), ()):
            roles = [role if on else CHANNEL for role, on in varies.items() if on or role in kept]
            single = all(n == 1 for r, n in zip(roles, array.shape, strict=False) if r == CHANNEL)
            found = Field(array, (*roles, *[CHANNEL] * (len(array.shape) - len(roles))))
            if shape and single and agree([found], shape):
                return found
        raise file.refusal(
            f"The shape of {name!r} does not fit its `sample_varying`, `time_varying` and "
            f"`dim_varying`, on the points under 'dimensions'. {NAME_THE_AXES}"
        )

    inputs, outputs = list(map(field, request.inputs)), list(map(field, request.outputs or held))
    if not request.outputs:
        steady = [f for f in outputs if RUN in f.roles and TIME not in f.roles]
        outputs = [f for f in outputs if TIME in f.roles]
        inputs = inputs or (outputs + steady if steady else [])
    if not (outputs and agree(inputs + outputs)):
        raise file.refusal("Name fields of the same runs and times with `inputs=` and `outputs=`.")

    boundaries: dict[str, str] = {}
    for name, condition in root.get("boundary_conditions", {}).items():
        named, _, kind = name.partition("_")  # as in "x_periodic"
        periodic = _text(condition.attrs.get("bc_type", kind))[0].lower() == "periodic"
        obstacle = "mask" in condition and condition["mask"].ndim > 1
        for axis in _text(condition.attrs.get("associated_dims", named)):
            # A wall is open, since its condition differs from one field to the next.
            if periodic or not (obstacle and axis in boundaries):
                boundaries[axis] = "periodic" if periodic else "open"
    stored = zip(dimensions, coordinates, strict=True)
    return inputs, outputs, [StoredAxis(name, x, boundaries.get(name)) for name, x in stored]


def _text(attribute: object) -> list[str]:
    return [s.decode() if isinstance(s, bytes) else str(s) for s in np.ravel(np.array(attribute))]
