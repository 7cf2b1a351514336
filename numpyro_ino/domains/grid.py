"""The uniform grid on which input and output functions are sampled."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from scipy import sparse

from numpyro_ino.compiling import jit
from numpyro_ino.domains import between_points
from numpyro_ino.domains.axis import Axis, outer_product
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.coordinates import axis_from_coordinates
from numpyro_ino.domains.products import weighted_average
from numpyro_ino.domains.resampling import (
    cells_from_start,
    interpolate,
    resample_axis,
    split_factor,
)
from numpyro_ino.domains.spectral.torus import Torus


class Grid(Domain):
    """A uniform grid with any number of axes. Each argument is one value, or one per axis.

    Args:
        shape: The number of points.
        length: The length of the domain. Lengthscales and radii are in the same units.
        origin: The coordinate at which the domain starts.
        boundary: `"periodic"`, `"open"` (no condition), or the condition that the outputs meet:
            `"dirichlet"` (a fixed value) or `"neumann"` (zero slope). `"padded"` sets no condition
            and takes the inputs to be zero outside: it suits `LocalConv`, but is not spectral.
            `"causal"` is time. An operator with `CausalConv` makes its axis so, and then predicts
            records of any length that have the same step.
        points: `"left"` (x = origin + jL/m), `"center"` (cell centres) or `"both"` (both ends).

    Examples:
        >>> Grid(4, length=1.0).coordinates
        (array([0.  , 0.25, 0.5 , 0.75]),)
        >>> Grid((32, 17), boundary=("periodic", "dirichlet"), points=("left", "both")).shape
        (32, 17)
    """

    __slots__ = ("_axes",)

    def __init__(
        self,
        shape: int | Sequence[int],
        length: float | Sequence[float] = 2 * math.pi,
        *,
        origin: float | Sequence[float] = 0,
        boundary: str | Sequence[str] = "periodic",
        points: str | Sequence[str] = "left",
    ) -> None:
        ndim = np.size(shape)
        if ndim == 0:
            raise ValueError("A grid needs at least one axis, as in Grid(128).")
        self._axes = tuple(
            map(
                Axis,
                _per_axis("shape", shape, ndim, operator.index),
                _per_axis("length", length, ndim, float),
                _per_axis("origin", origin, ndim, float),
                _per_axis("boundary", boundary, ndim, str),
                _per_axis("points", points, ndim, str),
            )
        )

    @classmethod
    def from_coordinates(
        cls,
        *axes: ArrayLike,
        boundary: str | Sequence[str] = "periodic",
        points: str | Sequence[str | None] | None = None,
    ) -> "Grid":
        """Build the grid through evenly spaced coordinates, one increasing vector per axis.

        By default `points` is `"center"` where the first coordinate is half a step, and otherwise
        `"left"` on periodic axes and `"both"` on the others. Pass `points="both"` for a periodic
        axis whose last point repeats the first.

        Examples:
            >>> Grid.from_coordinates(np.linspace(0, 1, 5), boundary="dirichlet")
            Grid(5, length=1.0, boundary='dirichlet', points='both')
        """
        if not axes:
            raise ValueError("Give one vector of coordinates per axis: from_coordinates(x, y).")
        boundaries = _per_axis("boundary", boundary, len(axes), str)
        kinds = _per_axis("points", points, len(axes), lambda kind: kind and str(kind))
        return cls.from_axes(list(map(axis_from_coordinates, axes, boundaries, kinds)))

    @classmethod
    def from_axes(cls, axes: Sequence[Axis]) -> "Grid":
        """Join single axes, such as those in another grid's `axes`."""
        grid = cls.__new__(cls)
        grid._axes = tuple(axes)
        return grid

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self._axes

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def length(self) -> tuple[float, ...]:
        return tuple(axis.length for axis in self.axes)

    @property
    def origin(self) -> tuple[float, ...]:
        return tuple(axis.origin for axis in self.axes)

    @property
    def boundary(self) -> tuple[str, ...]:
        return tuple(axis.boundary for axis in self.axes)

    @property
    def points(self) -> tuple[str, ...]:
        return tuple(axis.points for axis in self.axes)

    @property
    def coordinates(self) -> tuple[np.ndarray, ...]:
        """One vector of coordinates per axis."""
        return tuple(axis.coordinates for axis in self.axes)

    @property
    def axis_coordinates(self) -> tuple[np.ndarray, ...]:
        return self.coordinates

    @property
    def nodes(self) -> np.ndarray:
        return np.stack(np.meshgrid(*self.coordinates, indexing="ij"), -1).reshape(self.size, -1)

    @property
    def weights(self) -> np.ndarray:
        return outer_product(axis.weights for axis in self.axes)

    @property
    def free(self) -> np.ndarray:
        """False on Dirichlet walls and at a repeated end point, which densities leave out."""
        return np.asarray(outer_product(axis.free for axis in self.axes) > 0)

    @property
    def noise_factor(self) -> np.ndarray:
        """The multiple of the noise variance at each point: it differs from 1 on walls only."""
        return outer_product(axis.noise_factor for axis in self.axes)

    @property
    def bounded_axes(self) -> list[bool]:
        return [axis.walled for axis in self.axes]

    @property
    def fixed_axes(self) -> list[bool]:
        return [axis.boundary == "dirichlet" for axis in self.axes]

    @property
    def is_causal(self) -> bool:
        return "causal" in self.boundary

    def covers(self, other: Domain) -> bool:
        alike = isinstance(other, Grid) and self.ndim == other.ndim
        return alike and all(map(Axis.covers, self.axes, as_grid(other).axes))

    def continues(self, other: Domain) -> bool:
        if not (isinstance(other, Grid) and self.ndim == other.ndim and self.is_causal):
            return False
        axes = zip(self.axes, other.axes, strict=True)
        return all(a.continues(b) if a.is_causal else a == b for a, b in axes)

    def same_points(self, other: Domain) -> bool:
        return (
            isinstance(other, Grid)
            and (self.shape, self.boundary) == (other.shape, other.boundary)
            and all(
                np.abs(axis.coordinates - x).max() < 1e-9 * axis.spacing
                for axis, x in zip(self.axes, other.coordinates, strict=True)
            )
        )

    def refinement(self, other: Domain) -> tuple[int, ...]:
        return tuple(map(split_factor, self.axes, as_grid(other).axes))

    def interpolate(self, functions: Any, target: Domain) -> Any:
        return (
            functions
            if self.same_nodes(target)
            else _interpolate(functions, self, target, resample_axis)
        )

    def interpolate_linearly(self, functions: Any, target: Domain) -> Any:
        return _interpolate(functions, self, target, between_points.linearly)

    def interpolation_error(self, functions: Array, target: Domain) -> Array:
        pairs, total = list(zip(self.axes, as_grid(target).axes, strict=True)), jnp.zeros(())
        for along in range(self.ndim):
            squares = between_points.error_variance(functions, along + 1, *pairs[along])
            for k in set(range(self.ndim)) - {along}:
                squares = between_points.linearly(squares, k + 1, *pairs[k])
            total += squares
        return total

    def same_nodes(self, other: Domain) -> bool:
        alike = isinstance(other, Grid) and self.ndim == other.ndim
        return alike and all(map(np.array_equal, self.coordinates, as_grid(other).coordinates))

    def differences(self, functions: np.ndarray) -> list[np.ndarray]:
        return [np.diff(functions, axis=k + 1) for k, size in enumerate(self.shape) if size > 1]

    def bending_energy(self) -> sparse.csr_array:
        def curvature(axis: Axis) -> sparse.spmatrix:
            identity = sparse.eye(axis.size, format="csr")
            steps = identity[np.roll(np.arange(axis.size), -1)] - identity
            steps = steps if axis.boundary == "periodic" else steps[:-1]
            return steps.T @ steps

        laplacian = reduce(sparse.kronsum, map(curvature, self.axes[::-1]))
        return sparse.csr_array(laplacian @ laplacian)

    def shape_hint(self, name: str, shape: tuple[int, ...]) -> str:
        other = " If they lie on another grid, pass it as input_grid=." * (name == "inputs")
        return "Give the grid one entry per axis of a function, in the same order." + other

    def squared_gradient(self, functions: Array) -> Array:
        squares = jnp.zeros_like(functions)
        for position, axis in enumerate(self.axes, start=1):
            circle = axis.extend(functions, position, 1)
            steps = sum((jnp.roll(circle, side, position) - circle) ** 2 for side in (1, -1))
            index = np.arange(axis.size) % axis.circle_size
            squares += jnp.take(steps, index, position) / (axis.spacing / max(self.length)) ** 2
        return squares

    def local_average(self, functions: Array, share: float) -> Array:
        for position, axis in enumerate(self.axes, start=1):
            distance = np.arange(axis.size) * axis.spacing / axis.length
            if axis.boundary == "periodic":
                distance = np.minimum(distance, 1 - distance)
            functions = weighted_average(
                np.exp(-0.5 * (distance / share) ** 2), functions, position
            )
        return functions

    def padded(self) -> "Grid":
        """The same points with no walls: beyond its ends a layer sees zeros, not a mirror image."""
        return Grid.from_axes([replace(a, boundary="padded") if a.walled else a for a in self.axes])

    def opened(self) -> "Grid":
        """The same points, with an open axis in place of each causal one."""
        return Grid.from_axes(
            [replace(a, boundary="open") if a.is_causal else a for a in self.axes]
        )

    @property
    def torus(self) -> Torus:
        """The periodic domain on which layers act: twice as long on axes with walls."""
        return Torus(
            shape=tuple(axis.circle_size for axis in self.axes),
            period=tuple(axis.period for axis in self.axes),
            start=tuple(float(axis.coordinates[0]) for axis in self.axes),
            shift=tuple(axis.shift for axis in self.axes),
            even=tuple(axis.walled for axis in self.axes),
            dirichlet=tuple(axis.boundary == "dirichlet" for axis in self.axes),
        )

    def extend(self, inputs: Array) -> Array:
        """Put inputs `(n, *shape, c)` on the torus. Each walled axis doubles the channels."""
        for position, axis in enumerate(self.axes, start=1):
            parities = (1, -1) if axis.walled else (1,)
            inputs = jnp.concatenate([axis.extend(inputs, position, p) for p in parities], -1)
        return inputs

    def place_on_torus(self, inputs: Array, source: "Grid", torus: Torus) -> Array:
        """As `extend`, for `inputs` on the grid `source` and a refinement `torus` of this one's."""
        axes = list(source.axes)
        for k, (given, axis) in enumerate(zip(source.axes, self.axes, strict=True)):
            if axis.is_padded:
                axes[k] = axis
            elif given.boundary == "open" and given != axis:
                # Its walls lie half a cell out, and so move with the resolution: adopt these.
                wall, size = axis.coordinates[0] - axis.spacing / 2, torus.shape[k] // 2
                axes[k] = Axis(size, axis.period / 2, wall, axis.boundary, "center")
            inputs = resample_axis(inputs, k + 1, given, axes[k])
        values = Grid.from_axes(axes).extend(inputs)
        for position, (axis, x) in enumerate(zip(axes, torus.coordinates, strict=True), start=1):
            values = interpolate(values, position, cells_from_start(axis, x))
        return values

    def fold(self, values: Array, first: int) -> Array:
        """Turn functions on the torus, whose axes start at `first`, into outputs on the grid."""
        for position, axis in enumerate(self.axes, start=first):
            values = axis.fold(values, position)
        return values

    @property
    def _sources(self) -> np.ndarray:
        repeats = (np.arange(axis.size) % axis.circle_size for axis in self.axes)
        return np.asarray(super()._sources[np.ix_(*repeats)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self.axes == other.axes

    def __hash__(self) -> int:
        return hash(self.axes)

    def __repr__(self) -> str:
        def show(values: tuple) -> str:
            return repr(values[0] if len(set(values)) == 1 else values)

        if not self.axes:
            return "grid=None"
        defaults = {"length": 2 * math.pi, "origin": 0, "boundary": "periodic", "points": "left"}
        options = [
            f", {name}={show(getattr(self, name))}"
            for name, default in defaults.items()
            if set(getattr(self, name)) != {default}
        ]
        return f"Grid({self.shape if self.ndim > 1 else self.size}{''.join(options)})"


# The domain of scalars, for which users write `grid=None`: no axes, and so one node.
SCALARS = Grid.from_axes(())


def as_grid(domain: Domain) -> Grid:
    """`domain`, for code that needs its axes or its torus."""
    if not isinstance(domain, Grid):
        raise TypeError(f"This needs a uniform Grid, not {type(domain).__name__}.")
    return domain


def in_time(domain: Domain, axes: Iterable[int] = (0,)) -> Grid:
    """The same points, with these `axes` causal. It refuses those that cannot be time."""
    if not isinstance(domain, Grid):
        raise ValueError(
            "A causal operator needs an evenly spaced time axis, and a Mesh has none. Interpolate "
            "uneven samples to a Grid; leave missing ones as NaN."
        )
    own = list(domain.axes)
    for k in axes:
        if k >= len(own):
            raise ValueError(f"Time is to be axis {k}, but {domain} has {len(own)} axes.")
        if own[k].boundary == "periodic":
            raise ValueError(
                f"Axis {k} of {domain} is periodic, so it has no past and no future, and cannot be "
                'the time of a causal operator. Give it boundary="open".'
            )
        own[k] = replace(own[k], boundary="causal")
    return Grid.from_axes(own)


@jit(static_argnums=(1, 2, 3))
def _interpolate(functions: Array, grid: Grid, target: Grid, along_axis: Callable) -> Array:
    for position, (axis, new) in enumerate(zip(grid.axes, target.axes, strict=True), start=1):
        functions = along_axis(functions, position, axis, new)
    return functions


def _per_axis(name: str, value: Any, ndim: int, convert: Callable[[Any], Any]) -> list[Any]:
    values = [value] * ndim if np.ndim(value) == 0 else list(value)
    if len(values) != ndim:
        raise ValueError(
            f"{name} has {len(values)} entries, but the grid has {ndim} axes. "
            "Give one value, or one per axis."
        )
    try:
        return [convert(entry) for entry in values]
    except (TypeError, ValueError):
        wanted = "whole numbers of points" if name == "shape" else "plain numbers"
        raise TypeError(
            f"A grid's {name} takes {wanted}, not {value!r}. "
            "To build a grid from its coordinates, use Grid.from_coordinates."
        ) from None
