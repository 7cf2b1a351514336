"""The Laplacian of a point cloud, which may sample a curve, a surface or a volume."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial import Delaunay, KDTree

from numpyro_ino.domains.mesh import laplacian
from numpyro_ino.domains.mesh.cells import longest_edges, volumes
from numpyro_ino.domains.mesh.laplacian import Laplacian

# A point's neighbourhood, from which the dimension and the local spacing are read.
_NEIGHBOURS = 10
# A direction counts if typical neighbourhoods spread along it by this share of their widest spread.
_SPREAD = 0.3
# A cell may span this many times the radius of its corners' neighbourhoods.
_LONGEST_CELL = 2


def of_cloud(points: np.ndarray) -> Laplacian:
    """That of the curve, the surface or the volume which the distinct `points` sample."""
    if len(points) < 2:
        return Laplacian(sparse.csr_array((1, 1)), np.ones(1), 0)
    # Ties among neighbours are broken by position, so that the nodes' order makes no difference.
    order = np.lexsort(points.T)
    points, back = points[order], np.argsort(order)
    distances, near = KDTree(points).query(points, min(_NEIGHBOURS, len(points)))
    spreads = np.linalg.svd(points[near] - points[near].mean(1, keepdims=True), compute_uv=False)
    dimension = np.sum(np.median(spreads / spreads[:, :1], axis=0) > _SPREAD)
    if points.shape[1] == 1:
        own = laplacian.of_cells(points, np.c_[: len(points) - 1, 1 : len(points)])
    elif dimension == 1 or len(points) < _NEIGHBOURS:
        own = laplacian.of_cells(points, _curve(points))
    elif dimension == 2:
        own = _of_surface(points)
    else:
        own = laplacian.of_cells(points, _tetrahedra(points, distances[:, -1]))
    return Laplacian(own.stiffness[back][:, back], own.weights[back], own.dimension)


def _curve(points: np.ndarray) -> np.ndarray:
    """The shortest segments that join the points, and one more between ends that nearly meet."""
    size = len(points)
    distances, near = KDTree(points).query(points, min(3 * _NEIGHBOURS, size))
    lengths = sparse.csr_array(
        (distances.ravel(), (np.repeat(np.arange(size), near.shape[1]), near.ravel())), (size, size)
    )
    tree = minimum_spanning_tree(lengths).tocoo()
    segments = np.c_[tree.row, tree.col]
    ends = np.flatnonzero(np.bincount(segments.ravel()) == 1)
    if size < _NEIGHBOURS:
        return segments
    gaps, other = (x[:, 1] for x in KDTree(points[ends]).query(points[ends], 2))
    closing = (other[other] == np.arange(len(ends))) & (gaps <= _LONGEST_CELL * tree.data.max())
    segments = np.r_[segments, np.c_[ends, ends[other]][closing]]
    return np.unique(np.sort(segments), axis=0)


def _of_surface(points: np.ndarray) -> Laplacian:
    """Sharp and Crane's Laplacian, from a triangulation round each point."""
    import robust_laplacian

    in_space = np.pad(points, ((0, 0), (0, 3 - points.shape[1])))
    neighbours = min(3 * _NEIGHBOURS // 2, len(points) - 1)
    stiffness, mass = robust_laplacian.point_cloud_laplacian(in_space, n_neighbors=neighbours)
    return Laplacian(sparse.csr_array(stiffness), mass.diagonal(), 2)


def _tetrahedra(points: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Delaunay's, without the slivers and those that bridge a hole; but each point keeps one."""
    cells = Delaunay(points).simplices
    longest = longest_edges(points[cells])
    quality = volumes(points[cells]) / longest**3
    good = (quality > 1e-4) & (longest <= _LONGEST_CELL * radii[cells].max(1))
    best = np.zeros(len(points))
    np.maximum.at(best, cells, quality[:, None])
    alone = ~np.isin(cells, cells[good])
    return cells[good | (alone & (quality[:, None] == best[cells])).any(1)]
