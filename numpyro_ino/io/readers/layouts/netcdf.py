"""netCDF variables, whose dimensions are matched by name, in whatever order they are stored."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from numpyro_ino.io.readers.arrays import DataFile, StoredArray
from numpyro_ino.io.readers.fields import (
    CHANNEL,
    FUNCTION,
    TIME,
    Contents,
    Field,
    Request,
    Role,
    StoredAxis,
)
from numpyro_ino.io.readers.layouts.pairs import PAIRS
from numpyro_ino.io.readers.layouts.shapes import is_short

_SPACE, _UNKNOWN = "space", "unknown"
# The names of dimensions, their CF standard names, and their CF axes.
_NAMES = {
    FUNCTION: "(n_?)?(sample|function|run|member|reali[sz]ation|case|sim|simulation|example|pair"
    "|experiment|instance|batch|ensemble|ensemble_member|trajectory)(s|_id)?|n|number",
    TIME: "t|times?|valid_time|time_counter|(time_?)?steps?",
    CHANNEL: "c|((in|out)(put)?_)?(channel|component|variable|field|feature)s?|species",
    _SPACE: "[xyz]|(grid_)?(lat|lon|latitude|longitude)|lev|level|depth|height|(point|space)s?",
}


def variables(file: DataFile, request: Request) -> Contents | None:
    if file.format != "netcdf":
        return None
    names = _variable_names(file, request)
    if names is None:
        return None
    inputs, outputs = ([file.numbers(name) for name in side] for side in names)
    sizes = {
        name: size
        for array in inputs + outputs
        for name, size in zip(array.dimensions, array.shape, strict=True)
    }
    coordinates = {name: _coordinate(file, names[1][0], name) for name in sizes}
    kinds = {name: _kind(name, coordinates[name]) for name in sizes}
    roles = _roles(file, request, inputs, outputs, sizes, kinds)
    axes = [_axis(n, sizes[n], coordinates[n]) for n in sizes if isinstance(roles[n], int)]
    sources, targets = (
        tuple(Field(array, tuple(roles[name] for name in array.dimensions)) for array in side)
        for side in (inputs, outputs)
    )
    return Contents(sources, targets, tuple(axes))


def _variable_names(
    file: DataFile, request: Request
) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """Return the names of the inputs and outputs: as requested, a known pair, or the only field."""
    auxiliary = {
        name
        for array in file.arrays.values()
        for key in ("bounds", "coordinates")
        for name in str(array.attributes.get(key, "")).split()
    }
    data = [
        name
        for name, array in file.arrays.items()
        if array.real and len(array.shape) > 1 and name not in auxiliary
    ]
    known = [(pair.inputs, pair.outputs) for pair in PAIRS] + [("input", "output")]
    for inputs, outputs in known:
        first = request.inputs or ((inputs,) if inputs in data else ())
        if outputs in data and request.outputs in ((), (outputs,)) and (first or not inputs):
            return first, (outputs,)
    others = tuple(name for name in data if name not in request.inputs)
    if request.outputs or len(others) == 1:
        return request.inputs, request.outputs or others
    return None


def _coordinate(file: DataFile, variable: str, dimension: str) -> StoredArray | None:
    """Return a dimension's coordinates, from the variable's group or the nearest above it."""
    groups = variable.split("/")[:-1]
    for depth in range(len(groups), -1, -1):
        array = file.arrays.get("/".join([*groups[:depth], dimension]))
        if array is not None and array.dimensions[:1] == (dimension,):
            return array if len(array.shape) == 1 or not array.real else None
    return None


def _kind(name: str, coordinate: StoredArray | None) -> str:
    """Return what a dimension counts, as far as its name and its coordinates say."""
    attributes = {} if coordinate is None else coordinate.attributes
    for word in (attributes.get("axis", ""), attributes.get("standard_name", ""), name):
        for kind, pattern in _NAMES.items():
            if re.fullmatch(pattern, str(word).lower()):
                return kind
    units = str(attributes.get("units", ""))
    return TIME if " since " in units else _SPACE if units.startswith("degree") else _UNKNOWN


def _roles(
    file: DataFile,
    request: Request,
    inputs: list[StoredArray],
    outputs: list[StoredArray],
    sizes: Mapping[str, int],
    kinds: dict[str, str],
) -> dict[str, Role]:
    """Return the role of each dimension. The grid's axes keep the order of the first variable."""
    arrays = inputs + outputs

    def refuse(cause: str) -> ValueError:
        held = " and ".join(dict.fromkeys(str(array.dimensions) for array in arrays))
        return ValueError(f"In {file.path}, the variables have dimensions {held}. {cause}")

    for option, kind in (("function_axis", FUNCTION), ("time_axis", TIME)):
        if (name := getattr(request, option)) is not None:
            if name not in kinds:
                raise refuse(f"`{option}` must name one of them, not {name!r}.")
            kinds = {n: _UNKNOWN if k == kind else k for n, k in kinds.items()} | {name: kind}
    shared = [name for name in sizes if all(name in array.dimensions for array in arrays)]
    function = _function_dimension(arrays, shared, sizes, kinds, paired=bool(inputs))
    if function is None:
        if not inputs and TIME in kinds.values() and _UNKNOWN not in kinds.values():
            raise refuse(
                "That is one record, with no dimension of runs. Name the variable as both "
                "`inputs` and `outputs` to read every time, and pair `inputs[:-1]` with "
                "`outputs[1:]`."
            )
        raise refuse("Name the one that counts the functions with `function_axis=`.")

    # A dimension of one entry, such as a single level, adds no channel.
    rest = [name for name in sizes if name != function and sizes[name] > 1]
    times = [name for name in rest if kinds[name] == TIME]
    if len(times) > 1 or any(kinds[name] == FUNCTION for name in rest):
        raise refuse("Two of them count functions, or times. Select from one or stack them first.")
    others = [name for name in rest if kinds[name] in (_SPACE, _UNKNOWN)]
    space = [name for name in others if name in shared]
    if inputs and set(times) & set(shared) and (not others or request.ndim == len(space) + 1):
        space, times = [name for name in rest if name in space + times], []  # Functions of time.
    apart = [name for name in others if name not in shared]
    if not space or any(kinds[name] == _SPACE for name in apart):
        raise refuse("They share no grid. Interpolate them onto the same named dimensions first.")

    # An unknown dimension may hold channels if it is short, and must if some variable lacks it.
    lengths = [sizes[name] for name in space]
    short = [name for name in others if kinds[name] == _UNKNOWN and is_short(sizes[name], lengths)]
    certain = [name for name in space if name not in short]
    if request.ndim == len(certain):
        space = certain
    elif request.ndim is None and certain != space:
        raise refuse(
            f"{short} may hold channels or points. Give `ndim={len(certain)}` for channels, or "
            f"`ndim={len(space)}` for points."
        )
    elif request.ndim is None and (long := [name for name in apart if name not in short]):
        raise refuse(
            f"Not all have {long[0]!r}. Give `ndim={len(space)}` if it holds channels, or "
            f"`time_axis={long[0]!r}` if it holds times."
        )
    if not inputs and not times:
        raise refuse("Name the inputs with `inputs=`, or the dimension of times with `time_axis=`.")
    roles: dict[str, Role] = dict.fromkeys(sizes, CHANNEL)
    roles.update(dict.fromkeys(times, TIME) | {function: FUNCTION})
    roles.update({name: axis for axis, name in enumerate(space)})
    return roles


def _function_dimension(
    arrays: list[StoredArray],
    shared: list[str],
    sizes: Mapping[str, int],
    kinds: Mapping[str, str],
    paired: bool,
) -> str | None:
    """Return the dimension that counts the functions, or None if that is in doubt."""
    many = [name for name in shared if sizes[name] > 1]
    runs, times, unknown = (
        [name for name in many if kinds[name] == kind] for kind in (FUNCTION, TIME, _UNKNOWN)
    )
    if runs:
        return runs[0]
    if paired and times:
        # Each time is a pair, unless a dimension in front of it may count runs.
        leading = any(array.dimensions[0] in unknown for array in arrays)
        return None if leading else times[0]
    if len(unknown) == 1 and any(kinds[name] == _SPACE for name in many):
        return unknown[0]
    if single := [name for name in shared if kinds[name] == FUNCTION]:
        return single[0]
    # Where no name tells, the first axis counts the functions, as in every other format.
    first = {array.dimensions[0] for array in arrays}
    candidates = [name for name in shared if kinds[name] == _UNKNOWN or sizes[name] == 1]
    return first.pop() if len(first) == 1 and first <= set(candidates) else None


def _axis(name: str, size: int, coordinate: StoredArray | None) -> StoredAxis:
    """Return an open axis, or a periodic one for longitudes that go round the globe."""
    if coordinate is None or not coordinate.real:
        return StoredAxis(size, "open")
    labels = [name, *(coordinate.attributes.get(key) for key in ("standard_name", "units"))]
    if any(re.fullmatch("lon(gitude)?|degrees?_?e(ast)?", str(word).lower()) for word in labels):
        degrees = np.unwrap(coordinate.take(), period=360)
        coordinate = replace(coordinate, fetch=degrees.__getitem__)
        span = abs(degrees[-1] - degrees[0])
        step = span / (size - 1)
        for points, circle in (("left", span + step), ("both", span)):
            if abs(circle - 360) < 0.01 * step:
                return StoredAxis(size, "periodic", points, coordinate, name)
    return StoredAxis(size, "open", "both", coordinate, name)
