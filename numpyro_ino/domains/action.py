"""How the elements of a group move the points of a grid, and the functions on it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from numpyro_ino.domains.axis import Axis
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.symmetry import Element, Group
from numpyro_ino.precision import array_module


@dataclass(frozen=True)
class Action:
    """Mirrors about the middle of `grid`. Functions are `(n, *shape, ...)`.

    Attributes:
        walls: As in `Group`.
    """

    grid: Grid
    walls: tuple[int, ...] = ()

    @classmethod
    def on(cls, domain: Domain, walls: tuple[int, ...] = ()) -> "Action":
        """That on any domain that has one."""
        if not isinstance(domain, Grid):
            raise ValueError(
                f"Symmetries mirror and exchange the axes of a Grid, and {domain} has none. Leave "
                "them out, or add the runs' mirror images to the data, in one group with each."
            )
        return cls(domain, walls)

    def check(self, group: Group) -> None:
        """Raise unless the grid has these symmetries."""
        axes = self.grid.axes
        for each in group.symmetries if axes else ():
            if max((*np.ravel(each.flip), *(each.swap or ())), default=0) >= len(axes):
                raise ValueError(
                    f"{each} names an axis that {self.grid} lacks. Its axes count from 0 to "
                    f"{len(axes) - 1}."
                )
            if each.swap and not alike(*(axes[k] for k in each.swap)):
                raise ValueError(
                    f"{each} exchanges unlike axes of {self.grid}. They need the same number and "
                    "kind of points, length and boundary."
                )

    def apply(self, element: Element, functions: Any) -> Any:
        """`functions` on the grid, moved by `element`, without its signs."""
        return self.move(element, functions, self.grid)[0]

    def move(self, element: Element, functions: Any, grid: Grid) -> tuple[Any, Grid]:
        """As `apply`, for `functions` on any `grid` of the domain; and the grid that results."""
        functions = reorder(element, functions, grid.ndim)
        axes = list(self.image(element.inverse, grid).axes)
        for k, (source, flipped) in enumerate(element.steps(grid.ndim)):
            if flipped and (k in self.walls or starts_on_its_mirror(axes[k])):
                functions = array_module(functions).roll(functions, 1, k + 1)
                origin = axes[k].origin - axes[k].spacing
                axes[k] = _placed(grid.axes[source], origin, self.grid.axes[k])
        return functions, Grid.from_axes(axes)

    def image(self, element: Element, grid: Grid) -> Grid:
        """Where to evaluate a function, so that `reorder` gives it moved and on `grid`."""
        axes = list(grid.axes)
        for k, (source, flipped) in enumerate(element.steps(grid.ndim)):
            axis, own, other = grid.axes[k], self.grid.axes[k], self.grid.axes[source]
            ends = own.coordinates[[0, -1]].sum()
            ends += own.spacing * (k in self.walls or starts_on_its_mirror(own))
            shift = flipped * (ends - axis.coordinates[[0, -1]].sum())
            axes[source] = _placed(axis, axis.origin + shift + other.origin - own.origin, other)
        return Grid.from_axes(axes)

    @property
    def closed_grid(self) -> Grid:
        """The grid with the far wall of each padded axis in `walls`: it has every node's image."""
        return Grid.from_axes(
            [
                replace(x, size=x.size + 1, points="both")
                if k in self.walls and x.boundary == "padded"
                else x
                for k, x in enumerate(self.grid.axes)
            ]
        )

    def sources(self, element: Element) -> np.ndarray:
        """For each node, the flat index in `closed_grid` from which `element` takes its value."""
        closed = self.closed_grid
        index = np.arange(closed.size).reshape(1, *closed.shape)
        return Action(closed).apply(element, index)[0][*map(slice, self.grid.shape)].ravel()

    def without_walls(self, inputs: Any) -> Any:
        """`inputs` with the first point of each axis in `walls` treated as the far wall is."""
        for k in self.walls:
            axis, xp = self.grid.axes[k], array_module(inputs)
            inputs = xp.take(inputs, np.maximum(np.arange(axis.size), 1), k + 1)
            if axis.boundary == "padded":
                inputs = inputs * (np.arange(axis.size) > 0).reshape(
                    -1, *[1] * (inputs.ndim - k - 2)
                )
        return inputs


def averaged(operator: Callable[[Any], Any], group: Group, grid: Grid, inputs: Any) -> Any:
    """The mean of g operator(g⁻¹ f) over `group`, for functions `(n, *grid.shape, channels)`."""
    action, xp = Action(grid), array_module(inputs)
    copies = [action.apply(g.inverse, inputs) * np.array(g.inputs) for g in group.elements]
    outputs = operator(xp.concatenate(copies))
    parts = zip(group.elements, array_module(outputs).split(outputs, group.order), strict=True)
    return sum(action.apply(g, part) * np.array(g.outputs) for g, part in parts) / group.order


def reorder(element: Element, values: Any, ndim: int, first: int = 1) -> Any:
    """Exchange and reverse the `ndim` axes of `values` that start at `first`, as `element` does."""
    xp, steps = array_module(values), element.steps(ndim)
    values = xp.moveaxis(values, [first + k for k, _ in steps], list(range(first, first + ndim)))
    return xp.flip(values, tuple(first + k for k, (_, flipped) in enumerate(steps) if flipped))


def alike(first: Axis, second: Axis) -> bool:
    """Whether two axes differ in their origin at most, and so can be exchanged."""
    same_length = np.isclose(first.length, second.length, rtol=1e-9, atol=0)
    return (
        bool(same_length) and replace(first, origin=second.origin, length=second.length) == second
    )


def starts_on_its_mirror(axis: Axis) -> bool:
    """Whether the mirror takes the first point to the far end, where the axis has none."""
    return axis.points == "left" and axis.boundary in ("periodic", "dirichlet")


def first_points_on_walls(group: Group, grid: Grid) -> tuple[int, ...]:
    """The mirrored axes of `grid` that have a point on their first Dirichlet wall alone."""
    lopsided = (k for k, x in enumerate(grid.axes) if x.walled and starts_on_its_mirror(x))
    return tuple(filter(group.flips, lopsided))


def _placed(axis: Axis, origin: float, known: Axis) -> Axis:
    """`axis` at a new `origin`, with no rounding error if that makes it the `known` one."""
    same = alike(axis, known) and abs(origin - known.origin) < 1e-9 * axis.spacing
    return known if same else replace(axis, origin=float(origin))
