"""The Laplacian of linear finite elements or of a graph, and its lowest eigenpairs."""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh, splu

from numpyro_ino.domains.mesh.cells import in_own_frames, volumes

# Up to this many nodes a dense eigendecomposition takes seconds.
DENSE_NODES = 2500
# So many more eigenvalues are found than are kept, to see where a repeated one ends.
_SPARE = 16
# Eigenvalues that differ by less than this share of the largest one found count as equal.
_EQUAL = 1e-6
# The omitted eigenvalues are stood for by so many.
_TAIL_NODES = 48


class Laplacian(NamedTuple):
    """Δ = diag(weights)⁻¹ stiffness, on cells of some `dimension`, which is 0 for a graph."""

    stiffness: sparse.csr_array
    weights: np.ndarray
    dimension: int

    @property
    def symmetric(self) -> sparse.csr_array:
        """The symmetric matrix with Δ's eigenvalues."""
        scale = sparse.diags_array(self.weights**-0.5)
        return sparse.csr_array(scale @ self.stiffness @ scale)

    def among(self, nodes: np.ndarray) -> "Laplacian":
        """That of functions which vanish outside the mask `nodes`."""
        return Laplacian(self.stiffness[nodes][:, nodes], self.weights[nodes], self.dimension)


class Eigenpairs(NamedTuple):
    """Some eigenpairs of a Laplacian, the lowest first.

    Attributes:
        values: `(k,)`.
        vectors: `(m, k)`, orthonormal under the nodes' weights.
        omitted, counts: Estimates of the other eigenvalues, and how many each stands for. Both are
            empty if there are no others.
    """

    values: np.ndarray
    vectors: np.ndarray
    omitted: np.ndarray
    counts: np.ndarray

    @property
    def complete(self) -> bool:
        return not len(self.omitted)


def of_cells(points: np.ndarray, cells: np.ndarray, shares: np.ndarray | float = 1.0) -> Laplacian:
    """Linear finite elements, with each cell's volume divided equally among its corners.

    Cells that overlap count with their `shares`.
    """
    import skfem
    from skfem.models.poisson import laplace

    (count, corners), size = cells.shape, len(points)
    kind = {2: skfem.MeshLine1, 3: skfem.MeshTri1, 4: skfem.MeshTet1}[corners]
    # Each cell is assembled apart, in its own frame, so that curves and surfaces are no exception.
    apart = np.pad(in_own_frames(points[cells]), ((0, 0), (0, 0), (1, 0))).swapaxes(0, 1)
    own = np.arange(cells.size).reshape(count, corners)
    mesh = kind(np.ascontiguousarray(apart.reshape(corners - 1, -1)), np.ascontiguousarray(own.T))
    stiffness = laplace.assemble(skfem.Basis(mesh, mesh.elem(), intorder=1))
    join = sparse.csr_array((np.ones(cells.size), (own.ravel(), cells.ravel())), (cells.size, size))
    weights = join.T @ np.repeat(shares * volumes(points[cells]) / corners, corners)
    scales = sparse.diags_array(np.repeat(shares * np.ones(count), corners))
    return Laplacian(sparse.csr_array(join.T @ scales @ stiffness @ join), weights, corners - 1)


def graph_stiffness(adjacency: Any) -> sparse.csr_array:
    """The degrees less the `adjacency`, which is checked."""
    try:
        matrix = sparse.csr_array(adjacency, dtype=float, copy=True)
    except (TypeError, ValueError):
        raise TypeError(
            "adjacency must be a square matrix, dense or sparse. For a NetworkX graph, pass "
            "networkx.to_scipy_sparse_array(graph)."
        ) from None
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        raise ValueError(
            f"adjacency has shape {matrix.shape}, but must be square, (m, m). For a list of edges, "
            "build it with scipy.sparse.coo_array((weights, edges.T), (m, m))."
        )
    if not (np.isfinite(matrix.data) & (matrix.data >= 0)).all():
        raise ValueError(
            "adjacency has negative, NaN or infinite weights. Give each edge's weight, and 0 where "
            "there is no edge: the adjacency matrix, and not the Laplacian."
        )
    if abs(matrix - matrix.T).max() > 1e-6 * matrix.max():
        raise ValueError(
            "adjacency is not symmetric, and diffusion needs an undirected graph. Pass "
            "adjacency + adjacency.T."
        )
    stiffness = sparse.csr_array(csgraph.laplacian((matrix + matrix.T) / 2))
    stiffness.eliminate_zeros()
    return stiffness


def lowest_eigenpairs(laplacian: Laplacian, count: int, verify: bool = True) -> Eigenpairs:
    """About `count` of them: all copies of an eigenvalue are kept, or none.

    Unless it may `verify` the result, Lanczos's method misses some copies on a large mesh.
    """
    matrix, size = laplacian.symmetric, len(laplacian.weights)
    if size <= max(DENSE_NODES, 2 * (count + _SPARE)):
        values, vectors = scipy.linalg.eigh(matrix.toarray(), driver="evd")
    else:
        values, vectors = _lanczos(matrix, count + _SPARE, verify)
    if count < size:
        found = values[: count + _SPARE]
        ends = 1 + np.flatnonzero(np.diff(found) > _EQUAL * np.abs(found).max() + _rounding(matrix))
        if not ends.size:
            return lowest_eigenpairs(laplacian, 2 * count, verify)
        count = ends[np.abs(ends - count).argmin()]
    values = np.where(values > _rounding(matrix), values, 0)
    vectors = np.ascontiguousarray(vectors[:, :count] / np.sqrt(laplacian.weights)[:, None])
    return Eigenpairs(values[:count], vectors, *_omitted(laplacian, values[: count + 1], count))


def _lanczos(matrix: sparse.csr_array, count: int, verify: bool) -> tuple[np.ndarray, np.ndarray]:
    """The lowest eigenpairs. The rest of the space is searched until it holds no lower one."""
    size, rng = matrix.shape[0], np.random.default_rng(0)
    shift = -np.median(matrix.diagonal()) / size or -1
    factor = splu((matrix - shift * sparse.eye_array(size)).tocsc())
    values, vectors = np.zeros(0), np.zeros((size, 0))

    def solve_in_the_rest(x: np.ndarray) -> np.ndarray:
        x = factor.solve(x - vectors @ (x @ vectors))
        return x - vectors @ (x @ vectors)

    def lowest(wanted: int, room: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        try:
            return eigsh(matrix, wanted, sigma=shift, OPinv=inverse, v0=rng.random(size), ncv=room)
        except ArpackError:  # many equal eigenvalues can stall it, until it has more vectors
            if room == size:
                raise
            return lowest(wanted, min(2 * (room or max(2 * wanted, 20)), size))

    inverse, wanted = LinearOperator(matrix.shape, solve_in_the_rest, dtype=float), count
    while True:
        new, basis = lowest(wanted)
        if values.size and new.min() >= (1 - _EQUAL / 2) * values[-1] - _rounding(matrix):
            return values, vectors
        order = np.argsort(np.r_[values, new])[:count]
        wanted = _SPARE if values.size else 1
        values, vectors = np.r_[values, new][order], np.c_[vectors, basis][:, order]
        if not verify:
            return values, vectors


def _rounding(matrix: sparse.csr_array) -> float:
    return 8 * np.finfo(float).eps * (matrix.diagonal().max() or 1)


def _omitted(laplacian: Laplacian, values: np.ndarray, kept: int) -> tuple[np.ndarray, np.ndarray]:
    """By Weyl's law. A graph has none, but its trace gives their mean."""
    size, dimension = len(laplacian.weights), laplacian.dimension
    if kept >= size:
        return np.zeros(0), np.zeros(0)
    if not dimension:
        mean = (laplacian.symmetric.trace() - values[:kept].sum()) / (size - kept)
        return np.array([mean]), np.array([size - kept * 1.0])
    ranks = np.geomspace(kept, size, _TAIL_NODES + 1)
    middles = (ranks[1:] + ranks[:-1]) / 2
    return values[kept] * (middles / kept) ** (2 / dimension), np.diff(ranks)
