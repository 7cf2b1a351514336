"""Files with one array of outputs and at most one of inputs, whose axes have no names."""

import math
from dataclasses import dataclass, replace

import numpy as np

from numpyro_ino.io.readers.arrays import DataFile, StoredArray
from numpyro_ino.io.readers.fields import CHANNEL, FUNCTION, Contents, Field, Request, StoredAxis
from numpyro_ino.io.readers.layouts import pdebench
from numpyro_ino.io.readers.layouts.shapes import Roles, channels_first, channels_last


@dataclass(frozen=True)
class Pair:
    """The names of a source's arrays, and what it implies for the grid."""

    inputs: str | None
    outputs: str
    boundary: str = "periodic"
    points: str | None = None


PAIRS = (
    Pair("nu", "tensor", "dirichlet", "center"),  # PDEBench, Darcy
    Pair(None, "tensor", "periodic", "center"),  # PDEBench, 1-D
    Pair("a", "u"),  # The FNO paper, Burgers and Navier–Stokes
    Pair("coeff", "sol", "dirichlet", "both"),  # The FNO paper, Darcy
    Pair("inputs", "outputs"),
    Pair("x", "y"),  # Also neuraloperator
)


def pair(file: DataFile, request: Request) -> Contents | None:
    names = find_pair(file, request)
    if names is None:
        return None
    source = None if names.inputs is None else file.numbers(names.inputs)
    target = file.numbers(names.outputs)
    x, y = None if source is None else source.shape, target.shape
    if names.outputs == "tensor" and pdebench.has_stray_axis(file, y, request.ndim):
        # An axis of one entry adds no channel, wherever it stands.
        stray = int(x is not None and x[0] == 1 and x[1] == y[1])
        first, last = _roles(file, request, names, x and x[stray:], y[1:])
        first, last = (CHANNEL,) * stray + first, (CHANNEL, *last)
    else:
        first, last = _roles(file, request, names, x, y)
    outputs = Field(target, last)
    shape = [outputs.size(role) for role in last if isinstance(role, int)]
    axes = [StoredAxis(size, names.boundary, names.points) for size in shape]
    inputs = () if source is None else (Field(source, first),)
    return Contents(inputs, (outputs,), pdebench.with_coordinates(file, axes), keep_channel=True)


def find_pair(file: DataFile, request: Request) -> Pair | None:
    """Return the names to read: those requested, completed by the first pair that the file has."""
    if len(request.inputs) > 1 or len(request.outputs) > 1:
        raise ValueError(
            f"The arrays of {file.path} do not name their axes, so several cannot be joined. "
            "Give one name each as `inputs` and `outputs`, and stack the results."
        )
    inputs, outputs = next(iter(request.inputs), None), next(iter(request.outputs), None)
    for name in request.inputs + request.outputs:
        file.numbers(name)

    def complete(names: Pair) -> bool:
        return names.outputs in file.arrays and (names.inputs or names.outputs) in file.arrays

    known = list(PAIRS)
    if outputs is None and "x" in file.arrays and "y" in file.arrays:
        if _are_coordinates(file):
            known.remove(Pair("x", "y"))
        elif inputs is None and next(filter(complete, known)) == Pair("inputs", "outputs"):
            raise ValueError(
                f"{file.path} has two pairs of arrays. {file.summary()} "
                "Name the one to read with `inputs=` and `outputs=`."
            )
    if "u" in file.arrays and _has_time_last(file, None, file.arrays["u"].shape, "u"):
        known.append(Pair(None, "u"))  # The FNO paper, Navier–Stokes without its initial states
    named = [names for names in known if outputs in (None, names.outputs)]
    found = next(filter(complete, (replace(n, inputs=inputs or n.inputs) for n in named)), None)
    if found is None and outputs is not None:
        # Other names in a known file, such as a second solution, lie on that file's grid.
        return replace(next(filter(complete, PAIRS), PAIRS[-1]), inputs=inputs, outputs=outputs)
    return found


def _roles(
    file: DataFile, request: Request, names: Pair, x: tuple[int, ...] | None, y: tuple[int, ...]
) -> tuple[Roles, Roles]:
    """Return the roles of the axes of inputs of shape `x`, and of outputs of shape `y`."""
    ndim, time_axis = request.ndim, request.time_axis
    if time_axis is not None:
        inside = isinstance(time_axis, int | np.integer) and 0 < abs(time_axis) < len(y)
        if not inside:
            raise ValueError(
                f"`time_axis` must be the position of an axis of the outputs {y}, other than the "
                f"first, not {time_axis!r}."
            )
        time_axis = int(time_axis) % len(y)
    elif _has_time_last(file, x, y, names.outputs, ndim):
        time_axis, ndim = len(y) - 1, ndim or len(y) - 2
    elif x is None and (names.outputs == "tensor" or _times_stored(file) == y[1] != y[-1]):
        time_axis = 1
    elif x is not None and (roles := _channels_first(file, request, x, y)):
        return roles
    # Coordinates for every axis, or Darcy's square, leave no doubt that a short axis has points.
    plain = (y[0], *y[2:]) if x is None else x
    if ndim is None and (x is None or len(y) == len(x) or y[1] == 1):
        darcy = names.boundary == "dirichlet" and len(plain) == 3
        if darcy or pdebench.coordinate_sizes(file) == plain[1:]:
            ndim = len(plain) - 1
    return channels_last(x, y, ndim, time_axis, request.times_given)


def _channels_first(
    file: DataFile, request: Request, x: tuple[int, ...], y: tuple[int, ...]
) -> tuple[Roles, Roles] | None:
    """PyTorch puts channels first. Elsewhere only a second axis of one entry is taken for them."""
    if file.format != "pytorch" and (request.ndim or x != y or x[1] != 1):
        return None
    roles = channels_first(x, y, request.ndim, request.times_given)
    only_outputs = roles and CHANNEL not in roles[0] and roles[1][:2] == (FUNCTION, CHANNEL)
    if only_outputs and request.ndim is None and y[1] > 1:
        raise ValueError(
            f"The second axis of outputs of shape {y} may hold times or channels. "
            f"Give `time_axis=1` for the one, or `ndim={len(x) - 1}` for the other."
        )
    return roles


def _times_stored(file: DataFile) -> int | None:
    return math.prod(file.arrays["t"].shape) if "t" in file.arrays else None


def _has_time_last(
    file: DataFile,
    x: tuple[int, ...] | None,
    y: tuple[int, ...],
    name: str,
    ndim: int | None = None,
) -> bool:
    """Whether outputs of shape `y` are laid out as the FNO paper's Navier–Stokes, (n, s, s, T)."""
    times = _times_stored(file)
    if x is None and len(y) > 2 and times == y[-1] != y[1]:
        return True
    if name != "u" or len(y) != 4 or ndim not in (None, 2):
        return False
    if x is None:
        return y[1] == y[2] and not times == y[1] != y[3]
    # Without `t`, a short last axis outside MATLAB is a vector field's, and so says `ndim`.
    vector = ndim is not None or (file.format != "matlab" and y[3] <= 3)
    return x == y[:3] and (times == y[3] or not vector)


def _are_coordinates(file: DataFile) -> bool:
    """Whether `x` and `y` hold the positions of points, and other arrays the data."""
    x, y = file.arrays["x"], file.arrays["y"]
    others = [array.shape for name, array in file.arrays.items() if name not in ("x", "y")]
    if not (others and x.real and y.real):
        return False
    if _is_vector(x.shape) and _is_vector(y.shape):
        return not all(map(_is_vector, others))
    if x.shape != y.shape or len(x.shape) < 2:
        return False
    if any(x.shape in (shape[1:], shape[2:], shape[1:-1]) for shape in others):
        return True
    along_x, along_y = _varying_axes(x), _varying_axes(y)
    return len(along_x) == len(along_y) == 1 and along_x != along_y


def _is_vector(shape: tuple[int, ...]) -> bool:
    return sum(size > 1 for size in shape) <= 1


def _varying_axes(array: StoredArray) -> list[int]:
    corner = array.take((slice(4),) * len(array.shape))
    return [axis for axis in range(corner.ndim) if np.diff(corner, axis=axis).any()]
