"""One axis of a grid, and how its points sit on a circle.

Layers act on a circle. A periodic axis is that circle already. An axis with walls is one half of
a circle, whose other half is its mirror image. A padded axis is an arc of a circle, on the rest of
which the inputs are zero. A causal axis is time: a padded one, which may also run on for longer.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

BOUNDARIES = ("periodic", "open", "dirichlet", "neumann", "padded", "causal")
POINTS = ("left", "center", "both")
# Steps that differ by less than this share are one and the same, as rounded coordinates give it.
_SAME_STEP = 1e-3


def along(vector: np.ndarray | Array, position: int, ndim: int) -> Array:
    """Shape `vector` to broadcast along axis `position` of an array with `ndim` axes."""
    return jnp.reshape(vector, (-1,) + (1,) * (ndim - position - 1))


def outer_product(vectors: Iterable[np.ndarray]) -> np.ndarray:
    """The product of one vector along each axis; 1 if there are no axes."""
    return reduce(np.multiply.outer, vectors, np.ones(()))


@dataclass(frozen=True)
class Axis:
    """Evenly spaced points on an interval, with the condition at its ends."""

    size: int
    length: float
    origin: float
    boundary: str
    points: str

    def __post_init__(self) -> None:
        if self.boundary not in BOUNDARIES:
            raise ValueError(f"boundary must be one of {BOUNDARIES}, not {self.boundary!r}.")
        if self.points not in POINTS:
            raise ValueError(f"points must be one of {POINTS}, not {self.points!r}.")
        if not (math.isfinite(self.length) and self.length > 0):
            raise ValueError(f"A grid's length must be positive and finite, not {self.length}.")
        if not math.isfinite(self.origin):
            raise ValueError(f"A grid's origin must be finite, not {self.origin}.")
        if self.boundary == "neumann" and self.points == "left":
            raise ValueError(
                'boundary="neumann" needs points that are symmetric between the walls, and '
                'points="left" has one on the first wall only. Use boundary="open", or '
                'points="center" or "both" if that is where the values lie.'
            )
        on_wall = self.boundary == "dirichlet" and self.points != "center"
        least = 1 + (self.points == "both") + on_wall
        if self.size < least:
            raise ValueError(
                f"An axis with boundary={self.boundary!r} and points={self.points!r} needs at "
                f"least {least} points, not {self.size}."
            )

    @property
    def spacing(self) -> float:
        return self.length / (self.size - (self.points == "both"))

    @property
    def coordinates(self) -> np.ndarray:
        return self.origin + (np.arange(self.size) + (self.points == "center") / 2) * self.spacing

    @property
    def weights(self) -> np.ndarray:
        """Each point's share of the length, by the midpoint or the trapezoidal rule."""
        ends = np.isin(np.arange(self.size), (0, self.size - 1)) & (self.points == "both")
        return self.spacing * np.where(ends, 0.5, 1)

    def covers(self, other: "Axis") -> bool:
        """Whether `other` has points on the same interval, with the same boundary."""
        # An open axis has no ends to speak of, and a periodic one may start anywhere.
        loose = self.boundary == "open" or self.is_padded
        slack = max(self.spacing, other.spacing) if loose else 1e-6 * self.length
        return (
            (self.boundary == other.boundary or (self.is_padded and other.boundary != "periodic"))
            and abs(self.length - other.length) <= slack
            and (self.boundary == "periodic" or abs(self.origin - other.origin) <= slack)
        )

    def continues(self, other: "Axis") -> bool:
        """Whether this is time, and `other` is a record with the same step, of any length."""
        alike = abs(other.spacing - self.spacing) <= _SAME_STEP * self.spacing
        return self.is_causal and alike and other.boundary != "periodic"

    @property
    def is_causal(self) -> bool:
        return self.boundary == "causal"

    @property
    def is_padded(self) -> bool:
        return self.boundary in ("padded", "causal")

    @property
    def walled(self) -> bool:
        return self.boundary != "periodic" and not self.is_padded

    @property
    def shift(self) -> float:
        """The distance from the first wall to the first point, in cells."""
        return 0.5 if self.points == "center" or self.boundary == "open" else 0.0

    @property
    def cells(self) -> int:
        """The number of cells between the walls, or in one period."""
        if self.is_padded:
            return self.size + self.size // 2
        return self.size - (self.points == "both" and self.boundary != "open")

    @property
    def circle_size(self) -> int:
        return self.cells * (2 if self.walled else 1)

    @property
    def period(self) -> float:
        return self.circle_size * self.spacing

    @property
    def parity(self) -> int:
        """The sign that outputs take under reflection in a wall."""
        return -1 if self.boundary == "dirichlet" else 1

    def mirror(self, index: Any) -> Any:
        """Reflect points of the circle in the walls."""
        return (-index - round(2 * self.shift)) % self.circle_size

    @property
    def noise_factor(self) -> np.ndarray:
        """The variance of folded white noise: 0 on a Dirichlet wall, 2 on a Neumann one, else 1."""
        index = np.arange(self.size)
        return 1.0 + self.parity * (self.walled & (self.mirror(index) == index))

    @property
    def free(self) -> np.ndarray:
        """False where an output is fixed by the others or by the boundary."""
        return (self.noise_factor > 0) & (np.arange(self.size) < self.circle_size)

    @property
    def frequencies(self) -> np.ndarray:
        """The frequencies that outputs can hold: as many as there are free points."""
        if not self.walled:
            return (np.arange(self.cells) + self.cells // 2) % self.cells - self.cells // 2
        return np.arange(self.free.sum()) + (self.boundary == "dirichlet")

    def extend(self, values: Array, position: int, parity: int) -> Array:
        """Continue `values` round the circle along axis `position`, evenly or oddly."""
        index = np.arange(self.circle_size)
        if self.is_padded:
            inside = along(index < self.size, position, values.ndim)
            return jnp.take(values, np.minimum(index, self.size - 1), position) * inside
        if not self.walled:
            return jnp.take(values, index, position) if self.points == "both" else values
        mirror = self.mirror(index)
        source = np.minimum(np.minimum(index, mirror), self.size - 1)
        extended = jnp.take(values, source, position)
        if parity > 0:
            return extended
        return extended * along(np.sign(mirror - index), position, values.ndim)

    def fold(self, values: Array, position: int) -> Array:
        """Turn a function on the circle into outputs that meet the boundary condition."""
        if self.boundary == "periodic" and self.points != "both":
            return values
        index = np.arange(self.size) % self.circle_size
        near = jnp.take(values, index, position)
        if not self.walled:
            return near
        return (near + self.parity * jnp.take(values, self.mirror(index), position)) / math.sqrt(2)
