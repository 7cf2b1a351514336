"""The Laplacian and the interpolation of a cloud in a file with the tag "Mesh".

Such a file holds only the points, and its hyperparameters were fitted under these rules. So they
must not change, though they misjudge lattices. New clouds go through `clouds.py`.
"""

import numpy as np
from scipy import sparse
from scipy.spatial import Delaunay, KDTree

from numpyro_ino.domains.mesh import laplacian
from numpyro_ino.domains.mesh.cells import longest_edges, volumes
from numpyro_ino.domains.mesh.clouds import curve
from numpyro_ino.domains.mesh.interpolation import Stencil
from numpyro_ino.domains.mesh.laplacian import Laplacian

# A point's neighbourhood, from which the dimension and the local spacing are read.
_NEIGHBOURS = 10
# A direction counts if typical neighbourhoods spread along it by this share of their widest spread.
_SPREAD = 0.3
# A cell may span this many times the radius of its corners' neighbourhoods.
_LONGEST_CELL = 2


def of_cloud(points: np.ndarray) -> Laplacian:
    """That of the curve, the surface or the volume which the distinct `points` sample."""
    # Ties among neighbours are broken by position, so that the nodes' order makes no difference.
    order = np.lexsort(points.T)
    points, back = points[order], np.argsort(order)
    distances, near = KDTree(points).query(points, min(_NEIGHBOURS, len(points)))
    spreads = np.linalg.svd(points[near] - points[near].mean(1, keepdims=True), compute_uv=False)
    dimension = np.sum(np.median(spreads / spreads[:, :1], axis=0) > _SPREAD)
    if points.shape[1] == 1:
        own = laplacian.of_cells(points, np.c_[: len(points) - 1, 1 : len(points)])
    elif dimension == 1 or len(points) < _NEIGHBOURS:
        own = laplacian.of_cells(points, curve(points))
    elif dimension == 2:
        own = _of_surface(points)
    else:
        own = laplacian.of_cells(points, _tetrahedra(points, distances[:, -1]))
    return Laplacian(own.stiffness[back][:, back], own.weights[back], own.dimension)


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


def stencil(points: np.ndarray, dimension: int, targets: np.ndarray) -> Stencil:
    """The value of a linear function that is fitted to the nearest points, the nearer the more."""
    tree, count = KDTree(points), min(2 + 4 * max(dimension - 1, 0), len(points))
    distances, near = tree.query(targets, np.arange(1, count + 1))
    reach = tree.query(points[near[:, 0]], [min(count + 1, len(points))])[0]
    closeness = 1 / (distances**2 + (1e-9 * reach) ** 2 + np.finfo(float).tiny ** 0.5)
    closeness /= closeness.sum(1, keepdims=True)
    centres, roots = np.einsum("tk,tkd->td", closeness, points[near]), np.sqrt(closeness)
    # Across a curve or a surface the points hardly spread, and say nothing of the slope.
    slopes = np.linalg.pinv(roots[..., None] * (points[near] - centres[:, None]), rtol=0.1)
    weights = closeness + roots * np.einsum("td,tdk->tk", targets - centres, slopes)
    return Stencil(near, weights, distances[:, 0] > reach[:, 0])
