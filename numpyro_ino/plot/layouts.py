"""How functions on each kind of domain are drawn: against one axis, or as coloured maps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from numpyro_ino.domains import Domain, Mesh
from numpyro_ino.domains.mesh.cells import outer_facets
from numpyro_ino.plot.arguments import row_of_axes

# Vector formats hold a map of more nodes than this as an image, and its triangles have no edges.
_MANY_NODES = 2_000


@dataclass
class Line:
    """Values against one coordinate.

    Attributes:
        order: The nodes from left to right, with -1 where the line breaks.
        joined: False for a graph, whose nodes have no line between them.
    """

    label: str
    x: np.ndarray
    order: np.ndarray
    joined: bool = True

    def arrange(self, values: np.ndarray) -> np.ndarray:
        """`values` `(..., nodes)` from left to right, with NaN at each break."""
        breaks = self.order < 0
        return (
            np.where(breaks, np.nan, values[..., self.order])
            if breaks.any()
            else values[..., self.order]
        )


class Maps(ABC):
    """Values as colours, one function to each axes."""

    def axes(self, given: Any, count: int) -> np.ndarray:
        """The `given` axes, if they suit `count` of these maps; or new ones."""
        return row_of_axes(given, count)

    def draw(
        self,
        axes: Sequence | np.ndarray,
        fields: dict[str, np.ndarray],
        cmap: str,
        limits: tuple[float, float] | None = None,
    ) -> None:
        """Draw the fields under their names, on one colour scale: by default their range."""
        low, high = limits or (np.nanmin(list(fields.values())), np.nanmax(list(fields.values())))
        for ax, (title, values) in zip(axes, fields.items(), strict=True):
            artist = self.paint(ax, values)
            artist.set(cmap=cmap, clim=(low, high))
            ax.set_title(title)
            room = {"pad": 0.12, "shrink": 0.7} if ax.name == "3d" else {}
            ax.figure.colorbar(artist, ax=ax, **room)

    @abstractmethod
    def paint(self, ax: Any, values: np.ndarray) -> Any:
        """Draw one function, label the axes, and return the artist that has the colours."""


@dataclass
class GridMaps(Maps):
    """The last axis runs across, as in xarray, unless the first is x or a longitude."""

    coordinates: dict[Any, np.ndarray]

    def paint(self, ax: Any, values: np.ndarray) -> Any:
        first, last = self.coordinates
        first_across = str(first).lower() in ("x", "lon", "longitude")
        x, y = (first, last) if first_across else (last, first)
        ax.set(xlabel=x, ylabel=y)
        return ax.pcolormesh(
            self.coordinates[x], self.coordinates[y], values.T if first_across else values
        )


@dataclass
class MeshMaps(Maps):
    """Coloured `triangles`, or without them coloured points, in a plane or in space."""

    labels: list[str]
    points: np.ndarray
    triangles: np.ndarray | None

    def axes(self, given: Any, count: int) -> np.ndarray:
        return row_of_axes(given, count, in_space=len(self.labels) == 3)

    def paint(self, ax: Any, values: np.ndarray) -> Any:
        artist = self._in_space(ax, values) if len(self.labels) == 3 else self._flat(ax, values)
        if len(self.points) > _MANY_NODES:
            artist.set_rasterized(True)
        ax.set(**dict(zip(("xlabel", "ylabel", "zlabel"), self.labels, strict=False)))
        # Wider limits leave a thin domain room for its labels, but shared axes do not allow them.
        shared = (ax.get_shared_x_axes(), ax.get_shared_y_axes())
        alone = ax.name != "3d" and all(len(each.get_siblings(ax)) == 1 for each in shared)
        ax.set_aspect("equal", adjustable="datalim" if alone else "box")
        return artist

    @property
    def _marker(self) -> dict[str, Any]:
        return {"s": np.clip(8_000 / len(self.points), 1, 25), "linewidths": 0}

    def _flat(self, ax: Any, values: np.ndarray) -> Any:
        if self.triangles is None:
            return ax.scatter(*self.points.T, c=values, **self._marker)
        gaps = np.isnan(values)[self.triangles].any(axis=1)
        return ax.tripcolor(
            *self.points.T, values, triangles=self.triangles, mask=gaps, shading="gouraud"
        )

    def _in_space(self, ax: Any, values: np.ndarray) -> Any:
        from mpl_toolkits.mplot3d.art3d import Poly3DCollection

        ax.locator_params(nbins=4)
        if self.triangles is None:
            return ax.scatter(*self.points.T, c=values, depthshade=False, **self._marker)
        # Lighting would change the colours, so it is the edges that show the shape.
        faces = Poly3DCollection(
            self.points[self.triangles],
            array=values[self.triangles].mean(axis=1),
            edgecolors=(0, 0, 0, 0.25),
            linewidths=0.2 if len(self.points) <= _MANY_NODES else 0,
            antialiased=len(self.points) <= _MANY_NODES,
        )
        ax.add_collection3d(faces)
        ax.auto_scale_xyz(*self.points.T)
        return faces


def check_drawable(domain: Domain) -> None:
    """Raise ValueError for a grid of more than two axes."""
    if domain.ndim > 2:
        raise ValueError(
            f"Functions of {domain.ndim} dimensions cannot be drawn. Plot a slice of the arrays, "
            "or write a prediction for ParaView with to_vtk."
        )


def layout_of(domain: Domain, coordinates: dict[Any, np.ndarray]) -> Line | Maps:
    """How to draw functions on `domain`. A grid's axes have these names and `coordinates`."""
    if isinstance(domain, Mesh):
        return _mesh_layout(domain)
    if domain.ndim == 2:
        return GridMaps(coordinates)
    ((label, x),) = coordinates.items()
    return Line(label, x, np.arange(domain.size))


def _mesh_layout(mesh: Mesh) -> Line | Maps:
    if mesh.is_graph:
        return Line("node", np.arange(mesh.size), np.arange(mesh.size), joined=False)
    (labels, points), cells = _positions(mesh), mesh.cells
    if len(labels) == 1:
        return Line(labels[0], points[:, 0], _left_to_right(points[:, 0], cells))
    if cells is None or mesh.dimension == 1:
        return MeshMaps(labels, points, None)
    return MeshMaps(labels, points, outer_facets(cells) if mesh.dimension == 3 else cells)


def _positions(mesh: Mesh) -> tuple[list[str], np.ndarray]:
    """The fewest coordinates that place the nodes, and their names: the user's, where they do."""
    count, extents = mesh.coordinates.shape[1], np.ptp(mesh.points, axis=0)
    (varying,) = np.nonzero(extents > 1e-6 * extents.max())
    if len(varying) == count:
        return ["xyz"[k] for k in varying], mesh.points[:, varying]
    return [f"the mesh's own axis {k + 1}" for k in range(count)], mesh.coordinates


def _left_to_right(x: np.ndarray, segments: np.ndarray | None) -> np.ndarray:
    """The order of the nodes, with -1 between two that none of the `segments` spans."""
    order = np.argsort(x, kind="stable")
    if segments is None:
        return order
    left, right = np.sort(np.argsort(order)[segments]).T
    spanning = np.cumsum(np.bincount(left, minlength=len(x)) - np.bincount(right, minlength=len(x)))
    return np.insert(order, 1 + np.flatnonzero(spanning[:-1] == 0), -1)
