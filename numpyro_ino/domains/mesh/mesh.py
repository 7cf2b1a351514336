"""The unstructured domain on which input and output functions are sampled."""

import itertools
import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from scipy import sparse

from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.mesh.between_nodes import convex, error_variance
from numpyro_ino.domains.mesh.cells import volumes
from numpyro_ino.domains.mesh.checks import check_distinct, checked_cells, checked_points
from numpyro_ino.domains.mesh.files import read_mesh
from numpyro_ino.domains.mesh.geometry import Geometry
from numpyro_ino.domains.mesh.interpolation import Stencil
from numpyro_ino.domains.mesh.laplacian import DENSE_NODES, Eigenpairs, graph_stiffness
from numpyro_ino.domains.mesh.seams import boundary_facets, split_at_hanging_nodes

# So many eigenpairs of a large mesh are kept by default: 50,000 nodes take about 20 s.
FEW_EIGENPAIRS = 200


class Mesh(Domain):
    """Nodes joined by cells, a point cloud, or a graph. It goes wherever a `Grid` goes.

    Functions on it are `(n, m)` or `(n, m, channels)`, with one value for each node, in the order
    of `points`. It may have several disconnected parts.

    Coinciding or unused nodes, and flat or folded cells, are refused. A gap stays open if it is
    wider than a hundredth of a cell. In a cloud, a hole under four spacings across is filled, and
    two parallel curves become a strip.

    Args:
        points: `(m, d)` with d up to 3; or `(m,)` for an uneven axis, in any order.
        cells: Indices into `points`, counted from 0: `(cells, 2)` for segments, `(cells, 3)` for
            triangles in the plane or on a surface, or `(cells, 4)` for tetrahedra. A cell with a
            hanging node on its side is split there. Without cells the points are a cloud, whose
            `dimension` is estimated from how they lie.
        fixed: A mask `(m,)`, or `"boundary"`: the nodes where every output equals its prior mean.
        eigenpairs: How many of the Laplacian's to keep for Matérn layers. By default it is all of
            them on up to 2,500 nodes, and otherwise 200.

    Attributes:
        file_nodes: From `from_file`, the index in the file of each node.

    Examples:
        >>> corners = [(0, 0), (1, 0), (1, 1), (0, 1), (0.5, 0.5)]
        >>> mesh = Mesh(corners, [(0, 1, 4), (1, 2, 4), (2, 3, 4), (3, 0, 4)], fixed="boundary")
        >>> mesh
        Mesh(5 nodes, 4 triangles, 4 fixed)
        >>> float(mesh.weights.sum().round(9))
        1.0
    """

    file_nodes: np.ndarray | None = None
    # By the number of cells as the user counts them, the one that each of `cells` is a part of.
    _owners: dict[int, np.ndarray]

    def __init__(
        self,
        points: ArrayLike,
        cells: ArrayLike | None = None,
        *,
        fixed: ArrayLike | str | None = None,
        eigenpairs: int | None = None,
    ) -> None:
        points = checked_points(points)
        if cells is None:
            check_distinct(points, None)
            self._set(Geometry.of(points), fixed, eigenpairs)
            return
        given, distinct = checked_cells(cells, points)
        cells, owners = split_at_hanging_nodes(points, given[distinct])
        self._set(Geometry.of(points, cells), fixed, eigenpairs)
        self._owners = {len(given): distinct[owners]}

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike,
        *,
        fixed: ArrayLike | str | Sequence[str] | None = None,
        eigenpairs: int | None = None,
        file_format: str | None = None,
        drop_unused: bool = False,
        merge: bool = False,
    ) -> "Mesh":
        """Read whatever meshio reads, such as Gmsh, VTK, XDMF, Abaqus, STL, OBJ and PLY files.

        It keeps the cells of the highest dimension, of the first or second order, and splits them
        into simplices on their own nodes. Nodes that separate cells or blocks repeat are merged.
        `values[:, mesh.file_nodes]` turns values at the file's nodes into values on the mesh.

        Args:
            fixed: Also the name of a Gmsh physical group or an Abaqus set, or a list of names.
            file_format: meshio's name for the format, if the file's ending does not tell.
            drop_unused: Whether to drop the nodes that no cell uses, such as the centre of an arc.
            merge: Whether nodes that repeat within one connected part are a seam, and no crack.

        Examples:
            >>> mesh = Mesh.from_file("plate.msh", fixed=["inlet", "wall"])  # doctest: +SKIP
        """
        file = read_mesh(path, file_format, drop_unused, merge)
        mesh = cls(file.points, file.cells, eigenpairs=eigenpairs)
        if fixed is not None and np.asarray(fixed).dtype.kind == "U":
            if not (isinstance(fixed, str) and fixed == "boundary"):
                fixed = file.mask(np.ravel(fixed).tolist())
            elif (
                fixed in file.groups
                and (file.mask([fixed]) != _as_mask(fixed, mesh.geometry)).any()
            ):
                raise ValueError(
                    'The file has a group "boundary" that is not the whole boundary. Pass '
                    'fixed=["boundary"] for the group; or for the whole, read it without fixed and '
                    'use Mesh(mesh.points, mesh.cells, fixed="boundary").'
                )
        mesh._free, mesh.file_nodes = ~_as_mask(fixed, mesh.geometry), file.kept
        mesh._owners = {n: x[own] for own in mesh._owners.values() for n, x in file.owners.items()}
        return mesh

    @classmethod
    def from_graph(
        cls, adjacency: Any, *, fixed: ArrayLike | None = None, eigenpairs: int | None = None
    ) -> "Mesh":
        """An undirected graph, from the weights of its edges: `(m, m)`, dense or sparse.

        Each node has the weight 1 and no position. With edges of weight 1, lengthscales and radii
        count edges.

        Examples:
            >>> Mesh.from_graph(np.ones((3, 3)))
            Mesh(3 nodes, 3 edges)
        """
        return cls.from_geometry(Geometry.of_graph(graph_stiffness(adjacency)), fixed, eigenpairs)

    @classmethod
    def from_geometry(cls, geometry: Geometry, fixed: Any, eigenpairs: int | None) -> "Mesh":
        """A mesh with the nodes and cells of another's `geometry`."""
        mesh = cls.__new__(cls)
        mesh._set(geometry, fixed, eigenpairs)
        return mesh

    def _set(self, geometry: Geometry, fixed: Any, eigenpairs: int | None) -> None:
        whole = isinstance(eigenpairs, int | np.integer) and not isinstance(eigenpairs, bool)
        if eigenpairs is not None and not (whole and eigenpairs > 0):
            raise ValueError(f"eigenpairs must be a positive whole number, not {eigenpairs!r}.")
        self.geometry, size = geometry, len(geometry.points)
        default = size if size <= DENSE_NODES else FEW_EIGENPAIRS
        self.eigenpair_count = min(int(eigenpairs or default), size)
        self._free, self._owners = ~_as_mask(fixed, geometry), {}

    @property
    def points(self) -> np.ndarray:
        """As they were given, `(m, d)`. A graph's are `(m, 0)`."""
        return self.geometry.points

    nodes = points

    @property
    def coordinates(self) -> np.ndarray:
        """`points` in the mesh's own line or plane, if it is flat."""
        return self.geometry.coordinates

    @property
    def cells(self) -> np.ndarray | None:
        """The distinct simplices, as they were given or split; None for a cloud or a graph."""
        return self.geometry.cells

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.points),)

    @property
    def axis_names(self) -> list[str]:
        return ["node"]

    @property
    def dimension(self) -> int:
        """1 for a curve, 2 for a surface, 3 for a volume, and 0 for a graph."""
        return self.geometry.laplacian.dimension if self.cells is None else self.cells.shape[1] - 1

    @property
    def weights(self) -> np.ndarray:
        return self.geometry.laplacian.weights.copy()

    @property
    def stiffness(self) -> sparse.csr_array:
        """The sparse matrix A of the Laplacian diag(weights)⁻¹ A. It ignores `fixed`."""
        return self.geometry.laplacian.stiffness.copy()

    @property
    def free(self) -> np.ndarray:
        return self._free.copy()

    @property
    def bounded_axes(self) -> list[bool]:
        return [True]

    @property
    def fixed_axes(self) -> list[bool]:
        return [not self._free.all()]

    @property
    def volume(self) -> float:
        """The sum of the weights."""
        return float(self.weights.sum())

    @property
    def is_graph(self) -> bool:
        return not self.points.size

    @property
    def is_truncated(self) -> bool:
        """Whether it keeps only some of its eigenpairs."""
        return self.eigenpair_count < self.size

    def eigenpairs(self) -> Eigenpairs:
        """Those of the Laplacian that it keeps. The vectors vanish on fixed nodes."""
        return self.geometry.eigenpairs(self._free, self.eigenpair_count)

    def padded(self) -> "Mesh":
        """The same mesh with no fixed node."""
        return Mesh.from_geometry(self.geometry, None, self.eigenpair_count)

    def cells_to_nodes(self, values: ArrayLike) -> np.ndarray:
        """Average `(n, cells[, channels])` over the cells round each node, by their volumes.

        The cells are those that were given, or `cells`. A file's are in its own order, with or
        without those of lower dimensions.

        Examples:
            >>> Mesh([0.0, 1.0, 4.0], [(0, 1), (1, 2)]).cells_to_nodes([[4.0, 8.0]])
            array([[4., 7., 8.]])
        """
        array, cells = np.asarray(values, float), self.cells
        owners = self._cell_owners
        if cells is None or array.ndim < 2 or array.shape[1] not in owners:
            counts = " or ".join(map(str, sorted(owners))) or "no"
            raise ValueError(
                f"values has shape {array.shape}, but must be (n, cells) or (n, cells, channels), "
                f"and {self} has {counts} cells."
            )
        shares = volumes(self.points[cells])[:, None] / cells.shape[1] / self.weights[cells]
        entries = cells.ravel(), owners[array.shape[1]].repeat(cells.shape[1])
        matrix = sparse.csr_array((shares.ravel(), entries), (self.size, array.shape[1]))
        return np.apply_along_axis(matrix.dot, 1, array)

    @property
    def _cell_owners(self) -> dict[int, np.ndarray]:
        own = {} if self.cells is None else {len(self.cells): np.arange(len(self.cells))}
        return own | self._owners

    def shape_hint(self, name: str, shape: tuple[int, ...]) -> str:
        if shape[:1] == self.shape:
            return f"Functions go along the first axis: pass {name}[None] for one, or {name}.T."
        remedies = []
        if self.file_nodes is not None and shape[1:2] > (max(self.file_nodes[-1], self.size),):
            remedies.append(f"If it has all of the file's nodes, pass {name}[:, mesh.file_nodes].")
        if self._cell_owners.keys() & shape[1:]:
            remedies.append(
                "If it holds a value for each cell, and not for each node, pass "
                f"mesh.cells_to_nodes({name}), or make a Mesh of the cells' centres."
            )
        return " ".join(remedies) or "Give one value for each node, in the order of its points."

    def same_nodes(self, other: Domain) -> bool:
        if not isinstance(other, Mesh) or self.is_graph or other.is_graph:
            return isinstance(other, Mesh) and self.geometry.digest == other.geometry.digest
        return np.array_equal(self.points, other.points)

    def same_points(self, other: Domain) -> bool:
        same = isinstance(other, Mesh) and self.geometry.digest == other.geometry.digest
        return same and np.array_equal(self.free, other.free)

    def covers(self, other: Domain) -> bool:
        if self.same_nodes(other):
            return True
        both = isinstance(other, Mesh) and not (self.is_graph or other.is_graph)
        if not (both and isinstance(other, Mesh) and self.dimension == other.dimension):
            return False
        return not (self.stencil(other).outside.any() or other.stencil(self).outside.any())

    def check_same_domain(self, other: Any) -> None:
        """Raise unless `other` has its nodes within this mesh. It need not fill it."""
        if self.same_nodes(other):
            return
        if not isinstance(other, Mesh) or other.is_graph or self.is_graph:
            remedy = "Leave grid out" if self.is_graph else "Pass Mesh(points) for other points"
            raise ValueError(f"{other} is not on the domain of {self}. {remedy}.")
        if (outside := self.stencil(other).outside).any():
            raise ValueError(
                f"{other} is not on the domain of {self}: {outside.sum()} of its nodes lie "
                f"outside, the first at {other.points[outside.argmax()].tolist()}. Check their "
                "units, or leave those out."
            )

    def stencil(self, target: "Mesh") -> Stencil:
        """Linear interpolation from these nodes to those of `target`."""
        if self.same_nodes(target):
            nodes = np.arange(self.size)[:, None]
            return Stencil(nodes, np.ones(nodes.shape), np.zeros(self.size, bool))
        return _stencil(self.geometry, target.geometry)

    def interpolate(self, functions: Any, target: Domain) -> Any:
        """Evaluate `functions` `(n, nodes, ...)` at the nodes of `target`, linearly."""
        shape = np.shape(functions)
        if shape[1:2] not in (self.shape, (1,)) or shape == (self.size, 1) != (1, 1):
            raise ValueError(
                f"functions has shape {shape}, but {self} needs (n, {self.size}) or "
                f"(n, {self.size}, channels). {self.shape_hint('functions', shape)}"
            )
        if shape[1] != self.size or self.same_nodes(target):
            return functions
        self.check_same_domain(target)
        assert isinstance(target, Mesh)
        return self.stencil(target)(functions, 1)

    def interpolate_linearly(self, functions: Any, target: Domain) -> Any:
        assert isinstance(target, Mesh)
        return functions if functions.shape[1] == 1 else convex(self.stencil(target))(functions, 1)

    def interpolation_error(self, functions: Array, target: Domain) -> Array:
        assert isinstance(target, Mesh)
        if self.same_nodes(target):
            return jnp.zeros_like(functions)
        return error_variance(functions, self.geometry, self.stencil(target))

    def differences(self, functions: np.ndarray) -> list[np.ndarray]:
        first, second = self.geometry.edges
        return [functions[:, first] - functions[:, second]] * bool(len(first))

    def bending_energy(self) -> sparse.csr_array:
        stiffness, weights, _ = self.geometry.laplacian
        energy = stiffness @ sparse.diags_array(1 / weights) @ stiffness
        return sparse.csr_array(energy / (np.median(energy.diagonal()) or 1))

    def squared_gradient(self, functions: Array) -> Array:
        geometry = self.geometry
        (first, second), lengths = geometry.edges.copy(), geometry.edge_lengths / geometry.extent
        squares = ((functions[:, first] - functions[:, second]) / lengths[:, None]) ** 2
        totals = jnp.zeros_like(functions).at[:, first].add(squares).at[:, second].add(squares)
        degrees = np.maximum(np.bincount(geometry.edges.ravel(), minlength=self.size), 1)
        return 2 * max(self.dimension, 1) * totals / degrees[:, None]

    def local_average(self, functions: Array, share: float) -> Array:
        """Spread the values over a lattice and back, at a cost that is linear in the nodes."""
        if self.is_graph:
            return functions
        scaled = self.coordinates - self.coordinates.min(0)
        cells, within = np.divmod(scaled / (3**0.5 * share * self.geometry.extent), 1)
        corners = np.array(list(itertools.product((0, 1), repeat=scaled.shape[1])))[:, None]
        shares = np.where(corners, within, 1 - within).prod(-1)[..., None]
        lattice = (cells + corners).reshape(-1, scaled.shape[1])
        sites = np.unique(lattice, axis=0, return_inverse=True)[1].reshape(len(corners), -1)
        masses = np.bincount(sites.ravel(), (shares[..., 0] * self.weights).ravel()) + 1e-300
        totals = jnp.zeros((len(functions), len(masses), functions.shape[-1]))
        for at, part in zip(sites, shares, strict=True):
            totals = totals.at[:, at].add(functions * (part * (self.weights / masses[at])[:, None]))
        return sum((totals[:, at] * x for at, x in zip(sites, shares, strict=True)), jnp.zeros(()))

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Mesh) and self.eigenpair_count == other.eigenpair_count
        return (
            same
            and isinstance(other, Mesh)
            and self.geometry is other.geometry
            and self.same_points(other)
        )

    def __hash__(self) -> int:
        return hash(self.geometry.digest)

    def __repr__(self) -> str:
        parts = [f"{self.size} nodes"]
        if self.cells is not None:
            kind = ("segments", "triangles", "tetrahedra")[self.dimension - 1]
            parts.append(f"{len(self.cells)} {kind}")
        elif self.is_graph:
            parts.append(f"{self.geometry.edges.shape[1]} edges")
        if fixed := int(np.sum(~self._free)):
            parts.append(f"{fixed} fixed")
        return f"Mesh({', '.join(parts)})"


def as_mesh(domain: Domain) -> Mesh:
    """`domain`, for code that is only reached on a mesh."""
    assert isinstance(domain, Mesh)
    return domain


@lru_cache(maxsize=16)
def _stencil(source: Geometry, target: Geometry) -> Stencil:
    return source.stencil(target.points)


def _as_mask(fixed: Any, geometry: Geometry) -> np.ndarray:
    size = len(geometry.points)
    if fixed is None:
        return np.zeros(size, bool)
    if isinstance(fixed, str) and fixed == "boundary":
        mask = np.isin(np.arange(size), _boundary(geometry))
    elif np.shape(fixed) == (size,) and np.isin(fixed, (0, 1)).all():
        mask = np.array(fixed, bool)
    else:
        raise ValueError(
            f'fixed must be "boundary", or a mask with true or false for each of the {size} nodes. '
            f"For a list of nodes, pass np.isin(np.arange({size}), nodes)."
        )
    if mask.all():
        raise ValueError("Every node is fixed, so no output is left to predict. Free some.")
    return mask


def _boundary(geometry: Geometry) -> np.ndarray:
    if geometry.cells is None and geometry.coordinates.shape[1] == 1:
        return np.array([geometry.coordinates.argmin(), geometry.coordinates.argmax()])
    if geometry.cells is None:
        raise ValueError(
            'fixed="boundary" needs cells: a point cloud or a graph has no boundary to find. Pass '
            "a mask of the fixed nodes."
        )
    if not len(facets := boundary_facets(geometry.points, geometry.cells)):
        raise ValueError(
            "The mesh is closed, and has no boundary. Leave fixed out, or pass a mask."
        )
    return facets
