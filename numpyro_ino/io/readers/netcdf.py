"""netCDF variables, whose dimensions are matched by name, in whatever order they are stored."""

import re
from itertools import chain

from numpyro_ino.io.readers.fields import (
    CHANNEL,
    RUN,
    TIME,
    Contents,
    Field,
    Request,
    Role,
    Sides,
    StoredAxis,
    may_be_channels,
    named_fields,
)
from numpyro_ino.io.readers.formats import DataFile, StoredArray
from numpyro_ino.io.readers.layouts import LAYOUTS

_EARTH, _SPACE, _UNKNOWN = "earth", "space", "unknown"
# The usual names of dimensions, their CF standard names, and their CF axes.
_KINDS = {
    RUN: "(n_?)?(sample|function|run|member|reali[sz]ation|case|sim|simulation|example|pair"
    "|experiment|instance|batch|ensemble|ensemble_member|trajectory)(s|_id)?|n|number",
    TIME: "t|times?|valid_time|time_counter|(time_?)?steps?",
    CHANNEL: "c|((in|out)(put)?_)?(channel|component|variable|field|feature)s?|species",
    _EARTH: "(grid_)?(lat|lon|latitude|longitude)|p?lev|level|depth|height",
    _SPACE: "[xyz]|(point|space)s?",
}


def named_contents(file: DataFile, request: Request) -> Contents:
    """Return the contents of a netCDF file."""
    names = _variable_names(file, request)
    sides = [[file[name] for name in side] for side in names]
    dimensions = dict.fromkeys(chain(*(array.dimensions for array in chain(*sides))))
    coordinates = {name: _coordinate(file, names[1][0], name) for name in dimensions}
    kinds = {name: _kind(name, coordinates[name]) for name in dimensions}
    if request.axes is None:
        roles = _roles(file, request, sides, kinds)
    else:
        fields = chain(*named_fields(file, request.axes, sides))
        pairs = {pair for f in fields for pair in zip(f.array.dimensions, f.roles, strict=True)}
        unique = [role for _, role in pairs if role != CHANNEL]
        if len(roles := dict(pairs)) < len(pairs) or len(set(unique)) < len(unique):
            raise file.refusal("In `axes`, a dimension needs the same name in every variable.")
    inputs, outputs = (
        [Field(array, tuple(roles[name] for name in array.dimensions)) for array in side]
        for side in sides
    )
    # A record or a region merely ends. Of any other axis the file does not say.
    axes = [
        StoredAxis(name, coordinates[name], "open" if kinds[name] in (TIME, _EARTH) else None)
        for _, name in sorted((role, name) for name, role in roles.items() if isinstance(role, int))
    ]
    return inputs, outputs, axes


def _variable_names(file: DataFile, request: Request) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the names of the inputs and outputs: as requested, a known pair, or the only field."""
    arrays = dict(file.arrays())
    notes = (
        a.attributes.get(key, "") for a in arrays.values() for key in ("bounds", "coordinates")
    )
    auxiliary = " ".join(map(str, notes)).split()
    data = [name for name in arrays if len(arrays[name].shape) > 1 and name not in auxiliary]
    for inputs, outputs in [*((row.inputs, row.outputs) for row in LAYOUTS), ("input", "output")]:
        first = request.inputs or ((inputs,) if inputs in data else ())
        if first and outputs in data and request.outputs in ((), (outputs,)):
            return first, (outputs,)
    others = tuple(name for name in data if name not in request.inputs)
    if not request.outputs and len(others) != 1:
        raise file.refusal("Name the variables with `inputs=` and `outputs=`.")
    return request.inputs, request.outputs or others


def _coordinate(file: DataFile, variable: str, dimension: str) -> StoredArray | None:
    """Return a dimension's coordinates, from the variable's group or the nearest above it."""
    groups = variable.split("/")
    above = (file.get("/".join([*groups[:k], dimension])) for k in reversed(range(len(groups))))
    return next((array for array in above if array and array.dimensions == (dimension,)), None)


def _kind(name: str, coordinate: StoredArray | None) -> str:
    """Return what a dimension counts, as far as its name and its coordinates say."""
    attributes = coordinate.attributes if coordinate else {}
    words = attributes.get("axis"), attributes.get("standard_name"), name
    named = (k for word in words for k in _KINDS if re.fullmatch(_KINDS[k], str(word).lower()))
    kind, units = next(named, _UNKNOWN), str(attributes.get("units")).lower()
    if kind not in (_SPACE, _UNKNOWN):
        return kind
    vertical, angle = "positive" in attributes, re.match("degrees?_?[ne]", units)
    earth = vertical or angle or re.fullmatch(_KINDS[_EARTH], name.lower())
    return TIME if " since " in units else _EARTH if earth else kind


def _roles(
    file: DataFile, request: Request, sides: Sides, kinds: dict[str, str]
) -> dict[str, Role]:
    """Return the role of each dimension. The grid's axes keep the order of the first variable."""
    arrays, paired = list(chain(*sides)), bool(sides[0])
    sizes = dict(chain(*(zip(array.dimensions, array.shape, strict=True) for array in arrays)))
    for name, kind in ((request.function_axis, RUN), (request.time_axis, TIME)):
        if name is not None:
            if name not in kinds:
                raise file.refusal(f"{name!r} is none of the dimensions {list(sizes)}.")
            kinds = {n: _UNKNOWN if k == kind else k for n, k in kinds.items()} | {str(name): kind}
    shared = [name for name in sizes if all(name in array.dimensions for array in arrays)]

    def several(*wanted: str) -> list[str]:
        return [name for name in sizes if kinds[name] in wanted and sizes[name] > 1]

    # Without a dimension of runs, each time is a pair; or else the first dimension counts them.
    first = {array.dimensions[0] for array in arrays if array.dimensions}
    unknown = first & set(several(_UNKNOWN))
    runs = several(RUN) or (several(TIME) if paired and not unknown else [])
    runs = runs or [name for name in shared if kinds[name] == RUN]
    if not (runs or (paired and several(TIME))):
        runs = [name for name in first if name in unknown or sizes[name] == 1]
    if not (runs or paired or several(_UNKNOWN)):
        raise file.refusal(
            "It is one record, with no dimension of runs. Name the variable as both `inputs` and "
            "`outputs` to read every time, and pair `inputs[:-1]` with `outputs[1:]`."
        )
    if len(runs) != 1 or runs[0] not in shared:
        raise file.refusal("Name the one dimension that counts the runs with `function_axis=`.")

    times = [name for name in several(TIME) if name not in runs]
    others = [name for name in several(_EARTH, _SPACE, _UNKNOWN) if name not in runs]
    grid = [name for name in others if name in shared]
    if paired and set(times) & set(shared) and (not others or request.ndim == len(grid) + 1):
        grid, times = [name for name in sizes if name in grid + times], []  # Functions of time
    if not grid or any(kinds[name] != _UNKNOWN for name in others if name not in grid):
        raise file.refusal("The variables share no grid. Interpolate them onto one first.")
    lengths = [sizes[name] for name in grid]
    short = [n for n in others if kinds[n] == _UNKNOWN and may_be_channels(sizes[n], lengths)]
    long = [name for name in grid if name not in short]
    if request.ndim is None and (doubts := [n for n in others if (n in short) == (n in grid)]):
        raise file.refusal(
            f"Say what {doubts[0]!r} counts: `ndim={len(long)}` for channels, "
            f"`time_axis={doubts[0]!r}` for times, or name every dimension with `axes=`."
        )
    if len(times) > 1 or not (paired or times):
        raise file.refusal("Name the dimension of times with `time_axis=`, or the `inputs=`.")
    grid = long if request.ndim == len(long) else grid
    roles: dict[str, Role] = dict.fromkeys(sizes, CHANNEL)
    roles |= dict.fromkeys(times, TIME) | {runs[0]: RUN}
    return roles | {name: axis for axis, name in enumerate(grid)}
