"""What meshes with the same nodes and cells have in common, computed once and when needed."""

import hashlib
import itertools
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from scipy import sparse

from numpyro_ino.domains.mesh import clouds, interpolation, laplacian
from numpyro_ino.domains.mesh.cells import flattened
from numpyro_ino.domains.mesh.interpolation import Stencil
from numpyro_ino.domains.mesh.laplacian import Eigenpairs, Laplacian

_KNOWN: "WeakValueDictionary[str, Geometry]" = WeakValueDictionary()


class Geometry:
    """Checked points and cells. Build it with `of`, so that equal geometries are one object.

    Attributes:
        given: The Laplacian, where it does not follow from the points and cells, as for a graph.
        digest: A hash of all three.
    """

    def __init__(
        self, points: np.ndarray, cells: np.ndarray | None, given: Laplacian | None, digest: str
    ) -> None:
        self.points, self.cells, self.given, self.digest = points, cells, given, digest
        self._eigenpairs: dict[tuple, Eigenpairs] = {}
        for array in (points, cells):
            if array is not None:
                array.flags.writeable = False

    @classmethod
    def of(
        cls, points: np.ndarray, cells: np.ndarray | None = None, given: Laplacian | None = None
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
        return _KNOWN.setdefault(digest, cls(points, cells, given, digest))

    @classmethod
    def of_graph(cls, stiffness: sparse.csr_array) -> "Geometry":
        size = stiffness.shape[0]
        return cls.of(np.zeros((size, 0)), None, Laplacian(stiffness, np.ones(size), 0))

    def __reduce__(self) -> tuple:
        return Geometry.of, (self.points, self.cells, self.given)

    @cached_property
    def coordinates(self) -> np.ndarray:
        return flattened(self.points)

    @cached_property
    def laplacian(self) -> Laplacian:
        if self.given is not None:
            return self.given
        if self.cells is None:
            return clouds.of_cloud(self.coordinates)
        return laplacian.of_cells(self.coordinates, self.cells)

    @cached_property
    def edges(self) -> np.ndarray:
        """The pairs of neighbours, each once, `(2, edges)`."""
        if self.cells is None:
            return np.array(sparse.triu(self.laplacian.stiffness, 1).nonzero(), np.int64)
        pairs = np.concatenate(list(itertools.combinations(np.sort(self.cells).T, 2)), axis=1)
        return np.unique(pairs, axis=1)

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
            distances = sparse.csgraph.dijkstra(lengths, False, node)
        return float(distances[np.isfinite(distances)].max()) or 1.0

    def eigenpairs(self, free: np.ndarray, count: int) -> Eigenpairs:
        """The lowest `count` of the functions that vanish outside the mask `free`."""
        key = free.tobytes(), min(count, int(free.sum()))
        if key not in self._eigenpairs:
            pairs = laplacian.lowest_eigenpairs(self.laplacian.among(free), count)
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
        if self.cells is not None:
            return interpolation.in_cells(points, self.cells, targets)
        if self.coordinates.shape[1] == 1 and len(points) > 1:
            order = np.argsort(self.coordinates[:, 0])
            return interpolation.in_cells(points, np.c_[order[:-1], order[1:]], targets)
        return interpolation.in_cloud(points, self.laplacian.dimension, targets)
