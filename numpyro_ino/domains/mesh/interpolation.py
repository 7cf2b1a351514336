"""Linear interpolation from the nodes of a mesh or a cloud to other points."""

from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from numpyro_ino.domains.mesh.cells import longest_edges
from numpyro_ino.precision import array_module

# The cells with the nearest centres are searched first, and more where none holds the point.
_CANDIDATES = 8, 96
_POINTS_AT_ONCE = 4096
# A finer mesh of a curved domain reaches beyond a coarser one, by less than this share of a cell.
_REACH = 0.5


class Stencil(NamedTuple):
    """For each of some points, a weighted sum of the values at a few nodes.

    Attributes:
        nodes, weights: `(points, k)`.
        outside: `(points,)`, true where a point is too far from the domain to have a value.
    """

    nodes: np.ndarray
    weights: np.ndarray
    outside: np.ndarray

    def __call__(self, values: Any, axis: int) -> Any:
        """Replace this `axis` of `values`, which runs over the nodes, by one over the points."""
        xp, after = array_module(values), (1,) * (values.ndim - axis - 1)
        terms = zip(self.nodes.T, self.weights.T.astype(xp.result_type(values, 0.0)), strict=True)
        return sum(xp.take(values, nodes, axis) * x.reshape(-1, *after) for nodes, x in terms)


def in_cells(points: np.ndarray, cells: np.ndarray, targets: np.ndarray) -> Stencil:
    """Barycentric weights in the cell that holds each target, or in the nearest one."""
    corners = points[cells]
    tree, sizes = KDTree(corners.mean(1)), longest_edges(corners)
    inverses = np.linalg.pinv(corners[:, 1:] - corners[:, :1])
    chosen, distance = np.zeros(len(targets), int), np.zeros(len(targets))
    weights, pending = np.zeros((len(targets), cells.shape[1])), np.arange(len(targets))
    for count in _CANDIDATES:
        for rows in np.array_split(pending, 1 + len(pending) // _POINTS_AT_ONCE):
            near = tree.query(targets[rows], np.arange(1, 1 + min(count, len(cells))))[1]
            offsets = targets[rows, None] - corners[near, 0]
            shares = np.einsum("tnd,tndk->tnk", offsets, inverses[near])
            shares = np.concatenate([1 - shares.sum(-1, keepdims=True), shares], -1)
            shares = np.where(shares > 1e-9, shares, 0)
            shares /= shares.sum(-1, keepdims=True)
            found = np.einsum("tnk,tnkd->tnd", shares, corners[near])
            gaps = np.linalg.norm(found - targets[rows, None], axis=-1)
            best = np.arange(len(rows)), gaps.argmin(1)
            chosen[rows], weights[rows], distance[rows] = near[best], shares[best], gaps[best]
        pending = np.flatnonzero((distance > 1e-6 * sizes[chosen]) & (weights == 0).any(1))
    return Stencil(cells[chosen], weights, distance > _REACH * sizes[chosen])


def in_cloud(points: np.ndarray, dimension: int, targets: np.ndarray) -> Stencil:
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
