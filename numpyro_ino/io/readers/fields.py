"""Stored arrays whose axes have a meaning, and what a layout finds in a file."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from numpyro_ino.io.readers.arrays import StoredArray

FUNCTION, TIME, CHANNEL = "function", "time", "channel"
# What an axis counts: one of the above, or the points along the grid's axis of that number.
Role = str | int


@dataclass(frozen=True)
class Request:
    """The arguments of `read` that bear on the meaning of a file."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    ndim: int | None
    function_axis: str | None
    time_axis: int | str | None
    times_given: bool


@dataclass(frozen=True)
class Field:
    """An array, and the role of each of its axes. It is constant along the roles that it lacks."""

    array: StoredArray
    roles: tuple[Role, ...]

    def size(self, role: Role) -> int:
        return self.array.shape[self.roles.index(role)] if role in self.roles else 1

    def take(self, functions: range, times: list[int], points: Sequence[range]) -> np.ndarray:
        """Return the selected values, `(functions, times, *points, channels)`.

        `times` increases, and each range of `points` may run either way.
        """
        wanted: dict[Role, range | list[int]] = {FUNCTION: functions, TIME: times}
        wanted.update(enumerate(points))
        index: list[slice | list[int]] = []
        backward = []
        for axis, (role, size) in enumerate(zip(self.roles, self.array.shape, strict=True)):
            part = wanted[role] if role in wanted and size > 1 else range(size)
            if isinstance(part, range) and part.step < 0:
                part = part[::-1]
                backward.append(axis)
            index.append(
                slice(part[0], part[-1] + 1, part.step) if isinstance(part, range) else part
            )
        values = np.flip(self.array.take(tuple(index)), tuple(backward))
        present = [self.roles.index(role) for role in wanted if role in self.roles]
        values = np.moveaxis(values, present, range(len(present)))
        sizes = [len(part) if self.size(role) > 1 else 1 for role, part in wanted.items()]
        values = values.reshape(*sizes, -1)
        return np.broadcast_to(values, (*map(len, wanted.values()), values.shape[-1]))


@dataclass(frozen=True)
class StoredAxis:
    """What a file says of one axis of the grid.

    Attributes:
        boundary, points: As in `Grid`. Without `points`, the coordinates decide.
        coordinates: Of shape `(size,)`, or `(functions, size)` if each function has its own.
        name: The coordinates' name, for messages.
    """

    size: int
    boundary: str = "periodic"
    points: str | None = None
    coordinates: StoredArray | None = None
    name: str = ""


@dataclass(frozen=True)
class Contents:
    """The fields to read, whose channels are joined in order, and the axes of their grid.

    Attributes:
        inputs: If there are none, the inputs are the outputs at an earlier time.
        keep_channel: Whether a stored last axis of one channel stays in the result.
        caveat: A warning about the boundaries, for those who do not give them.
    """

    inputs: tuple[Field, ...]
    outputs: tuple[Field, ...]
    axes: tuple[StoredAxis, ...]
    keep_channel: bool = False
    caveat: str = ""


def extent(fields: Sequence[Field], role: Role) -> int:
    """Return the number of functions, times or points that some fields have between them."""
    return max((field.size(role) for field in fields), default=1)


def has_time(fields: Sequence[Field]) -> bool:
    return any(TIME in field.roles for field in fields)


def take(
    fields: Sequence[Field], functions: range, times: list[int], points: Sequence[range]
) -> np.ndarray:
    """Return the fields side by side, `(functions, times, *points, channels)`."""
    stored, order = np.unique(times, return_inverse=True)
    parts = [field.take(functions, stored.tolist(), points) for field in fields]
    values = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
    return values if stored.tolist() == times else values[:, order]
