"""Stored arrays whose axes have a meaning."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from numpyro_ino.io.readers.formats import DataFile, StoredArray

RUN, TIME, CHANNEL = "run", "time", "channel"
# What an axis counts: one of the above, or the points along the grid's axis of that number.
Role = str | int
Roles = tuple[Role, ...]
# The positions wanted along each role: the runs, the times, and then the grid's axes.
Wanted = dict[Role, np.ndarray]
# The arrays of the inputs, and those of the outputs.
Sides = Sequence[Sequence[StoredArray]]

NAME_THE_AXES = (
    "Name the arrays' axes in order with `axes=`, from run, time, x, y, z and channel: one string "
    'for all, or a pair for the inputs and the outputs, as axes=("run x", "run time x channel").'
)


@dataclass(frozen=True)
class Request:
    """The arguments of `read` that bear on the meaning of a file."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    axes: str | Sequence[str] | None
    ndim: int | None
    function_axis: str | None
    time_axis: int | str | None
    times_given: bool


@dataclass(frozen=True)
class Field:
    """An array, and the role of each of its axes. It is constant along the roles that it lacks."""

    array: StoredArray
    roles: Roles

    def take(self, file: DataFile, wanted: Wanted) -> np.ndarray:
        """Read the wanted values, `(runs, times, *points, channels)`."""
        selection: list[range | list[int]] = []
        for role, size in zip(self.roles, self.array.shape, strict=True):
            at = np.unique(wanted.get(role, np.arange(size)))
            step = max(np.gcd.reduce(at - at[0]), 1)
            selection.append(at.tolist() if role == TIME else range(at[0], at[-1] + 1, step))
        values = file.fetch(self.array, selection)
        for axis, (role, part) in enumerate(zip(self.roles, selection, strict=True)):
            if role in wanted and not np.array_equal(part, wanted[role]):
                values = values.take(np.searchsorted(part, wanted[role]), axis)
        present = [self.roles.index(role) for role in wanted if role in self.roles]
        shape = [len(part) if role in self.roles else 1 for role, part in wanted.items()]
        values = np.moveaxis(values, present, range(len(present))).reshape(*shape, -1)
        return np.broadcast_to(values, (*map(len, wanted.values()), values.shape[-1]))


@dataclass(frozen=True)
class StoredAxis:
    """What a file or its source says of one axis of the grid; None where they do not say.

    `coordinates` has shape `(size,)`, or `(runs, size)` if each run has its own.
    """

    name: str
    coordinates: StoredArray | None
    boundary: str | None
    points: str | None = None


# The inputs, the outputs and the grid. Without inputs, those are the outputs at an earlier time.
Contents = tuple[list[Field], list[Field], list[StoredAxis]]


def sizes(fields: Iterable[Field]) -> dict[Role, int]:
    return {role: n for f in fields for role, n in zip(f.roles, f.array.shape, strict=True)}


def grid_roles(roles: Iterable[Role]) -> list[int]:
    return sorted(role for role in roles if isinstance(role, int))


def agree(fields: Iterable[Field], shape: Sequence[int] = ()) -> bool:
    """Whether each axis has a role, and each role one size, which on the grid is `shape`."""
    found: dict[Role, int] = dict(enumerate(shape))
    return all(
        len(field.roles) == len(field.array.shape)
        and all(
            role == CHANNEL or (field.roles.count(role) == 1 and found.setdefault(role, n) == n)
            for role, n in zip(field.roles, field.array.shape, strict=True)
        )
        for field in fields
    )


def fit_roles(
    sides: Sides, roles: Sequence[Roles], shape: Sequence[int] = ()
) -> list[list[Field]] | None:
    """Give the inputs and the outputs these two sets of roles, or return None if they misfit."""
    fields = [[Field(a, own) for a in side] for side, own in zip(sides, roles, strict=True)]
    return fields if agree(fields[0] + fields[1], shape) else None


def parse_axes(text: str) -> Roles:
    """Turn `"run x time"` into roles. An unknown word stays as it is."""
    return tuple({"x": 0, "y": 1, "z": 2}.get(w, w) for w in text.replace(",", " ").split())


def named_fields(file: DataFile, axes: str | Sequence[str], sides: Sides) -> list[list[Field]]:
    """Return the inputs' and the outputs' fields, with the axes that the user names."""
    roles = [parse_axes(str(text)) for text in ([axes] * 2 if isinstance(axes, str) else axes)]
    if len(roles) == 2 and (fields := fit_roles(sides, roles)):
        needed = [{*field.roles} - {TIME, CHANNEL} for field in fields[0] + fields[1]]
        if (grid := grid_roles(needed[0])) and all(own == {RUN, *grid} for own in needed):
            return fields
    raise file.refusal(
        f"axes={axes!r} does not give the arrays the same runs and the same grid. {NAME_THE_AXES}"
    )


def may_be_channels(size: int, shape: Sequence[int]) -> bool:
    """Whether an axis is so short beside the others that the user must say what it counts."""
    return size < max(shape) and (size <= 4 or (size < 8 and 3 * size <= max(shape)))
