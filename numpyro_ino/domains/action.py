"""How the elements of a group move the nodes of a domain, and the functions on it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from numpyro_ino.domains.axis import Axis
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.domains.mesh.action import MovedNodes, Steps, keeps_laplacian, permutation
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.domains.symmetry import Element, Group, Symmetry, element_of
from numpyro_ino.precision import array_module


class MovedGrid(NamedTuple):
    """Output points that a symmetry's `element` has moved to those of `domain`."""

    element: Element
    domain: Grid

    def restore(self, values: Any, position: int) -> Any:
        """Put the axis `position`, which runs over the nodes of `domain`, in the outputs' order."""
        before, after = values.shape[:position], values.shape[position + 1 :]
        values = values.reshape(*before, *self.domain.shape, *after)
        return reorder(self.element, values, self.domain.ndim, position).reshape(
            *before, -1, *after
        )

    def along(self, axis: int) -> tuple[int, np.ndarray]:
        """The outputs' axis that has moved to this one of `domain`, and its coordinates there."""
        own, flipped = self.element.inverse.steps(self.domain.ndim)[axis]
        return own, self.domain.coordinates[axis][:: -1 if flipped else 1]


class Action(ABC):
    """That on one domain. Functions are `(n, *shape, ...)`."""

    @staticmethod
    def on(domain: Domain, walls: tuple[int, ...] = ()) -> "Action":
        """`walls` are as in `Group`."""
        return (
            MeshAction(domain) if isinstance(domain, Mesh) else GridAction(as_grid(domain), walls)
        )

    @property
    @abstractmethod
    def axes(self) -> int:
        """How many a symmetry can name."""

    @property
    @abstractmethod
    def closed(self) -> Domain:
        """The domain, with any further nodes that the images of its own need."""

    @abstractmethod
    def check(self, group: Group) -> None:
        """Raise unless the domain has these symmetries."""

    @abstractmethod
    def apply(self, element: Element, functions: Any) -> Any:
        """`functions` on the domain, moved by `element`, without its signs."""

    @abstractmethod
    def move(self, element: Element, functions: Any, grid: Any, /) -> tuple[Any, Domain]:
        """As `apply`, for `functions` on other nodes; and the nodes on which the result lies."""

    @abstractmethod
    def moved(self, element: Element, domain: Any) -> MovedGrid | MovedNodes:
        """Where to evaluate a function, and how to `restore` it moved and on `domain`."""

    @abstractmethod
    def sources(self, element: Element) -> np.ndarray:
        """For each node, the flat index in `closed` from which `element` takes its value."""

    @abstractmethod
    def keeps_layers(self, group: Group) -> bool:
        """Whether layers that favour no direction see an input and its images alike."""

    def keeps_operators(self, group: Group) -> bool:
        """Whether the group leaves the domain's Laplacian and weights unchanged."""
        return True

    def lopsided(self, group: Group) -> tuple[int, ...]:
        """The mirrored axes that have a point on their first Dirichlet wall alone."""
        return ()

    def without_walls(self, inputs: Any) -> Any:
        """`inputs` with the first point of each axis in `walls` treated as the far wall is."""
        return inputs

    def _check_axes(self, symmetry: Symmetry, domain: Domain) -> None:
        if max((*np.ravel(symmetry.flip), *(symmetry.swap or ())), default=-1) >= self.axes:
            have = f"Its axes count from 0 to {self.axes - 1}" if self.axes else "Give signs alone"
            raise ValueError(f"{symmetry} names an axis that {domain} lacks. {have}.")


@dataclass(frozen=True)
class MeshAction(Action):
    """Mirrors about the middle of the bounding box, whose axes are those of the points."""

    mesh: Mesh

    @property
    def axes(self) -> int:
        return self.mesh.points.shape[1]

    @property
    def closed(self) -> Mesh:
        return self.mesh

    def check(self, group: Group) -> None:
        for each in group.symmetries:
            self._check_axes(each, self.mesh)
            nodes = permutation(self.mesh, self._steps(element_of(each)))
            if nodes is None or (self.mesh.free[nodes] != self.mesh.free).any():
                which = "nodes" if nodes is None else "fixed nodes"
                raise ValueError(
                    f"{each} does not map the {which} of {self.mesh} onto themselves. A mirror is "
                    "about the middle of the bounding box. Leave it out, or mirror half of a mesh "
                    "to make a symmetric one."
                )
        if len({self._steps(g) for g in group.elements}) > len(
            {self.sources(g).tobytes() for g in group.elements}
        ):
            raise ValueError(
                f"{self.mesh} is flat, and {list(group.symmetries)} mirror it in its own line or "
                "plane, which moves no node. Leave that axis out."
            )

    def apply(self, element: Element, functions: Any) -> Any:
        return functions if functions.shape[1] == 1 else functions[:, self.sources(element)]

    def move(self, element: Element, functions: Any, mesh: Mesh) -> tuple[Any, Domain]:
        return self.apply(element, mesh.interpolate(functions, self.mesh)), self.mesh

    def moved(self, element: Element, domain: Mesh) -> MovedNodes:
        stencil = self.mesh.stencil(domain)
        return MovedNodes(self.mesh, stencil._replace(nodes=self.sources(element)[stencil.nodes]))

    def sources(self, element: Element) -> np.ndarray:
        return np.array(permutation(self.mesh, self._steps(element)))

    def keeps_layers(self, group: Group) -> bool:
        return self.keeps_operators(group)

    def keeps_operators(self, group: Group) -> bool:
        return all(keeps_laplacian(self.mesh, self._steps(g)) for g in group.elements)

    def _steps(self, element: Element) -> Steps:
        return tuple(element.steps(self.axes))


@dataclass(frozen=True)
class GridAction(Action):
    """Mirrors about the middle of `grid`."""

    grid: Grid
    walls: tuple[int, ...] = ()

    @property
    def axes(self) -> int:
        return self.grid.ndim

    def check(self, group: Group) -> None:
        axes = self.grid.axes
        for each in group.symmetries if axes else ():
            self._check_axes(each, self.grid)
            if each.swap and not alike(*(axes[k] for k in each.swap)):
                raise ValueError(
                    f"{each} exchanges unlike axes of {self.grid}. They need the same number and "
                    "kind of points, length and boundary."
                )

    def apply(self, element: Element, functions: Any) -> Any:
        return self.move(element, functions, self.grid)[0]

    def move(self, element: Element, functions: Any, grid: Grid) -> tuple[Any, Grid]:
        functions = reorder(element, functions, grid.ndim)
        axes = list(self._image(element.inverse, grid).axes)
        for k, (source, flipped) in enumerate(element.steps(grid.ndim)):
            if flipped and (k in self.walls or starts_on_its_mirror(axes[k])):
                functions = array_module(functions).roll(functions, 1, k + 1)
                origin = axes[k].origin - axes[k].spacing
                axes[k] = _placed(grid.axes[source], origin, self.grid.axes[k])
        return functions, Grid.from_axes(axes)

    def moved(self, element: Element, domain: Grid) -> MovedGrid:
        return MovedGrid(element, self._image(element, domain))

    def keeps_layers(self, group: Group) -> bool:
        return set(self.lopsided(group)) <= set(self.walls)

    def lopsided(self, group: Group) -> tuple[int, ...]:
        axes = (k for k, x in enumerate(self.grid.axes) if x.walled and starts_on_its_mirror(x))
        return tuple(filter(group.flips, axes))

    def _image(self, element: Element, grid: Grid) -> Grid:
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
    def closed(self) -> Grid:
        """The grid with the far wall of each padded axis in `walls`: it has every node's image."""
        return Grid.from_axes(
            [
                replace(x, size=x.size + 1, points="both") if k in self.walls and x.is_padded else x
                for k, x in enumerate(self.grid.axes)
            ]
        )

    def sources(self, element: Element) -> np.ndarray:
        closed = self.closed
        index = np.arange(closed.size).reshape(1, *closed.shape)
        return GridAction(closed).apply(element, index)[0][*map(slice, self.grid.shape)].ravel()

    def without_walls(self, inputs: Any) -> Any:
        for k in self.walls:
            axis, xp = self.grid.axes[k], array_module(inputs)
            inputs = xp.take(inputs, np.maximum(np.arange(axis.size), 1), k + 1)
            if axis.is_padded:
                inputs = inputs * (np.arange(axis.size) > 0).reshape(
                    -1, *[1] * (inputs.ndim - k - 2)
                )
        return inputs


def averaged(operator: Callable[[Any], Any], group: Group, domain: Domain, inputs: Any) -> Any:
    """The mean of g operator(g⁻¹ f) over `group`, for functions `(n, *domain.shape, channels)`."""
    action, xp = Action.on(domain), array_module(inputs)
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


def _placed(axis: Axis, origin: float, known: Axis) -> Axis:
    """`axis` at a new `origin`, with no rounding error if that makes it the `known` one."""
    same = alike(axis, known) and abs(origin - known.origin) < 1e-9 * axis.spacing
    return known if same else replace(axis, origin=float(origin))
