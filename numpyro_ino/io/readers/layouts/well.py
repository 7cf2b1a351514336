"""The Well: scalar, vector and tensor fields in `t0_fields`, `t1_fields` and `t2_fields`."""

from typing import Any

import numpy as np

from numpyro_ino.io.readers.arrays import DataFile
from numpyro_ino.io.readers.fields import (
    CHANNEL,
    FUNCTION,
    TIME,
    Contents,
    Field,
    Request,
    Role,
    StoredAxis,
    extent,
)

_GROUPS = ("t0_fields", "t1_fields", "t2_fields")


def fields(file: DataFile, request: Request) -> Contents | None:
    """The outputs are the fields that vary in time. Those that only vary by run join the inputs."""
    held = [name for group in _GROUPS for name in _field_names(file, group)]
    if not held:
        return None
    dimensions = _strings(file.groups.get("dimensions", {}).get("spatial_dims", [])) or sorted(
        set(_members(file, "dimensions")) - {"time", "t"}
    )
    if not dimensions:
        raise ValueError(
            f"{file.path} has The Well's fields, but no coordinates under 'dimensions' to say "
            "which of their axes are space. Add a vector there for each axis of the grid."
        )
    coordinates = [file.numbers(f"dimensions/{name}", least_axes=1) for name in dimensions]
    shape = tuple(array.shape[-1] for array in coordinates)

    def named(names: tuple[str, ...]) -> tuple[Field, ...]:
        short = {name.split("/")[1]: name for name in held}
        return tuple(_field(file, short.get(name, name.lstrip("/")), shape) for name in names)

    inputs, outputs = named(request.inputs), named(request.outputs)
    if not outputs:
        every = named(tuple(held))
        outputs = tuple(field for field in every if TIME in field.roles)
        fixed = tuple(f for f in every if TIME not in f.roles and FUNCTION in f.roles)
        inputs = inputs or (outputs + fixed if fixed else ())
    if not outputs or not (inputs or extent(outputs, TIME) > 1):
        raise ValueError(
            f"The outputs in {file.path} do not vary in time. {file.summary()} "
            "Name the fields with `inputs=` and `outputs=`."
        )
    for role in (FUNCTION, TIME):
        if len({field.size(role) for field in inputs + outputs if role in field.roles}) > 1:
            raise ValueError(
                f"The fields of {file.path} hold different numbers of {role}s. {file.summary()} "
                "Name some that agree with `inputs=` and `outputs=`."
            )
    axes = tuple(
        StoredAxis(size, *_boundary(file, name), array, f"dimensions/{name}")
        for name, size, array in zip(dimensions, shape, coordinates, strict=True)
    )
    return Contents(inputs, outputs, axes)


def _field(file: DataFile, name: str, shape: tuple[int, ...]) -> Field:
    """Return a field with the roles that its attributes give, on a grid of that shape."""
    array, group = file.numbers(name, least_axes=0), name.split("/")[0]
    if group not in _GROUPS:
        raise ValueError(f"{name!r} is no field of {file.path}. Name one in {', '.join(_GROUPS)}.")
    varies: dict[Role, bool] = {
        FUNCTION: bool(array.attributes.get("sample_varying", True)),
        TIME: bool(array.attributes.get("time_varying", True)),
    }
    varies.update(enumerate(map(bool, array.attributes.get("dim_varying", [True] * len(shape)))))
    # An axis along which a field is constant is left out, or kept with one entry.
    rank = _GROUPS.index(group)
    for kept in ((), range(len(shape)), varies):
        stored = [role for role in varies if varies[role] or role in kept]
        roles = [role if varies[role] else CHANNEL for role in stored]
        components = len(array.shape) - len(stored)
        fits = components in (rank, min(rank, 1)) and len(varies) == 2 + len(shape)
        if fits and all(
            size == (1 if role == CHANNEL else shape[role] if isinstance(role, int) else size)
            for role, size in zip(roles, array.shape, strict=False)
        ):
            return Field(array, (*roles, *[CHANNEL] * components))
    raise ValueError(
        f"In {file.path}, {name!r} has shape {array.shape}, which is not (runs, times, *{shape}"
        f"{', components' * rank}) less the axes that its attributes call constant. Correct its "
        "`sample_varying`, `time_varying` and `dim_varying`, or name other `outputs`."
    )


def _boundary(file: DataFile, dimension: str) -> tuple[str, str | None]:
    """Return an axis's boundary and points. A wall is open, as its condition differs by field."""
    kinds = set()
    for group in file.groups:
        if group.startswith("boundary_conditions/"):
            attributes = file.groups[group]
            # A condition is named after its attributes, as in "x_periodic".
            axis, _, kind = group.split("/")[1].partition("_")
            if dimension in _strings(attributes.get("associated_dims", axis)):
                mask = file.arrays.get(f"{group}/mask")
                inner_wall = mask is not None and len(mask.shape) > 1
                kind = _strings(attributes.get("bc_type", kind))[0].lower()
                if kind == "periodic" or not inner_wall:
                    kinds.add(kind)
    return ("periodic", None) if kinds == {"periodic"} else ("open", "both")


def _field_names(file: DataFile, group: str) -> list[str]:
    listed = _strings(file.groups.get(group, {}).get("field_names", []))
    return [f"{group}/{name}" for name in listed or _members(file, group)]


def _members(file: DataFile, group: str) -> list[str]:
    return [name.removeprefix(f"{group}/") for name in file.arrays if name.startswith(f"{group}/")]


def _strings(attribute: Any) -> list[str]:
    return [s.decode() if isinstance(s, bytes) else str(s) for s in np.atleast_1d(attribute)]
