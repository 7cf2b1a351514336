"""What meshes with the same nodes and cells have in common, computed once and when needed."""

import hashlib
import itertools
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from scipy import sparse

from numpyro_ino.domains.mesh import clouds, first_clouds, interpolation, laplacian
from numpyro_ino.domains.mesh.cells import flattened, for_csgraph
from numpyro_ino.domains.mesh.interpolation import Stencil
from numpyro_ino.domains.mesh.laplacian import DENSE_NODES, Eigenpairs, Laplacian

_KNOWN: "WeakValueDictionary[tuple[str, bool], Geometry]" = WeakValueDictionary()


class Geometry:
    """Checked points and cells. Build it with `of`, so that equal geometries are one object.

    Attributes:
        given: The Laplacian, where it does not follow from the points and cells, as for a graph.
        digest: A hash of all three.
        first_rules: Whether it is from a file with the tag "Mesh", and differs under that tag's
            rules: `first_clouds.py`, and eigenpairs that are not verified.
    """

    def __init__(
        self,
        points: np.ndarray,
        cells: np.ndarray | None,
        given: Laplacian | None,
        digest: str,
        first_rules: bool,
    ) -> None:
        self.points, self.cells, self.given, self.digest = points, cells, given, digest
        self.first_rules = first_rules
        self._eigenpairs: dict[tuple, Eigenpairs] = {}
        for array in (points, cells):
            if array is not None:
                array.flags.writeable = False

    @classmethod
    def of(
        cls,
        points: np.ndarray,
        cells: np.ndarray | None = None,
        given: Laplacian | None = None,
        first_rules: bool = False,
    ) -> "Geometry":
        arrays: list[Any] = [points, () if cells is None else cells]
        if given is not None:
            given.stiffness.sum_duplicates()
            entries = given.stiffness.tocoo()
            arrays += [entries.row, entries.col, entries.data, given.weights, given.dimension]
        hashed = hashlib.sha256()
        for array in arrays:
            hashed.update(repr(np.shape(array)).encode() + np.asarray(array, "<f8").tobytes())
        digest = hashed.hexdigest()
        if first_rules and len(points) <= DENSE_NODES:
            first_rules = cells is None and given is None and flattened(points).shape[1] > 1
        return _KNOWN.setdefault(
            (digest, first_rules), cls(points, cells, given, digest, first_rules)
        )

    @classmethod
    def of_graph(cls, stiffness: sparse.csr_array, first_rules: bool = False) -> "Geometry":
        size = stiffness.shape[0]
        return cls.of(
            np.zeros((size, 0)), None, Laplacian(stiffness, np.ones(size), 0), first_rules
        )

    def __reduce__(self) -> tuple:
        return Geometry.of, (self.points, self.cells, self.given, self.first_rules)

    @cached_property
    def coordinates(self) -> np.ndarray:
        return flattened(self.points)

    @cached_property
    def cover(self) -> clouds.Cover:
        """The cells, or those that are found for a cloud."""
        return clouds.cover(self.coordinates) if self.cells is None else clouds.Cover(self.cells)

    @cached_property
    def laplacian(self) -> Laplacian:
        if self.given is not None:
            return self.given
        if len(self.points) == 1:
            return Laplacian(sparse.csr_array((1, 1)), np.ones(1), 0)
        if self.cells is None and self.first_rules:
            return first_clouds.of_cloud(self.coordinates)
        return laplacian.of_cells(self.coordinates, *self.cover)

    @cached_property
    def edges(self) -> np.ndarray:
        """The pairs of neighbours, each once, `(2, edges)`."""
        if self.given is not None or (self.cells is None and self.first_rules):
            return np.array(sparse.triu(self.laplacian.stiffness, 1).nonzero(), np.int64)
        pairs = itertools.combinations(np.sort(self.cover.cells).T, 2)
        return np.unique(np.concatenate([np.zeros((2, 0), int), *pairs], axis=1), axis=1)

    @cached_property
    def edge_lengths(self) -> np.ndarray:
        """On a graph, the distance at which an edge's weight is that of a second difference."""
        if not self.points.size:
            return np.abs(sparse.triu(self.laplacian.stiffness, 1).data) ** -0.5
        return np.linalg.norm(np.subtract(*self.points[self.edges]), axis=1)

    @cached_property
    def extent(self) -> float:
        """The longest side of the bounding box; or about the longest shortest path of a graph."""
        if self.points.size:
            return float(np.ptp(self.coordinates, axis=0).max()) or 1.0
        size = len(self.points)
        lengths = sparse.csr_array((self.edge_lengths, tuple(self.edges)), (size, size))
        # Two sweeps to the furthest node, from a start that does not depend on their order.
        start = np.abs(self.laplacian.stiffness) @ self.laplacian.stiffness.diagonal()
        distances = np.where(start > 0, start, np.inf)
        for _ in range(2):
            node = np.argmax(np.where(np.isfinite(distances), distances, -1))
            distances = sparse.csgraph.dijkstra(for_csgraph(lengths), False, node)
        return float(distances[np.isfinite(distances)].max()) or 1.0

    def eigenpairs(self, free: np.ndarray, count: int) -> Eigenpairs:
        """The lowest `count` of the functions that vanish outside the mask `free`."""
        key = free.tobytes(), min(count, int(free.sum()))
        if key not in self._eigenpairs:
            pairs = laplacian.lowest_eigenpairs(
                self.laplacian.among(free), count, not self.first_rules
            )
            vectors = np.zeros((len(free), len(pairs.values)))
            vectors[free] = pairs.vectors
            self._eigenpairs[key] = pairs._replace(vectors=vectors)
        return self._eigenpairs[key]

    def stencil(self, targets: np.ndarray) -> Stencil:
        """Interpolation to `targets`. Coordinates that one side lacks count as the other's."""
        points, shared = self.points, min(self.points.shape[1], targets.shape[1])
        if not np.ptp(points[:, shared:], axis=0).any():
            points = points[:, :shared]
        if not np.ptp(targets[:, shared:], axis=0).any():
            targets = targets[:, :shared]
        width = max(points.shape[1], targets.shape[1])
        points, targets = (np.pad(x, ((0, 0), (0, width - x.shape[1]))) for x in (points, targets))
        if len(points) == 1:
            nodes = np.zeros((len(targets), 1), int)
            return Stencil(nodes, nodes + 1.0, (targets != points).any(1))
        cloud = self.cells is None and self.coordinates.shape[1] > 1
        if cloud and self.first_rules:
            return first_clouds.stencil(points, self.laplacian.dimension, targets)
        cells = np.unique(np.sort(self.cover.cells), axis=0) if cloud else self.cover.cells
        return interpolation.in_cells(points, cells, targets, cloud)
