"""Linear interpolation from the nodes of a mesh or a cloud to other points."""

from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from numpyro_ino.domains.mesh.cells import Simplices, outer_facets, rounding
from numpyro_ino.precision import array_module

# The cells with the nearest centres are searched first, and all that are near where none holds it.
_CANDIDATES = 8
_POINTS_AT_ONCE = 4096
# How far the domain reaches beyond its cells, in cells. A cloud need have no points on its walls.
_REACH, _CLOUD_REACH = 0.5, 2.0
# A node is a corner, not part of a bend, if a tangent space there is this far from their mean.
_CORNER = 0.65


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


def in_cells(points: np.ndarray, cells: np.ndarray, targets: np.ndarray, cloud: bool) -> Stencil:
    """Barycentric weights in the cell that holds each target, or in the nearest one.

    A target is outside if it is beyond every cell by more than a share of that cell's own size in
    that direction, and by more than a curved boundary could bulge. A `cloud` extrapolates.
    """
    simplices, share = Simplices(points, cells), _CLOUD_REACH if cloud else _REACH
    count = min(_CANDIDATES, len(cells))
    near = KDTree(simplices.centres).query(targets, np.arange(1, count + 1))[1]
    rows = np.arange(len(targets)).repeat(count)
    weights = simplices.locate(near.ravel(), targets[rows])[0]
    gaps = simplices.distances(near.ravel(), _clipped(weights), targets[rows])
    best = _least(rows, gaps)
    chosen, weights = near.ravel()[best], _clipped(weights[best])
    outside = gaps[best] > 1e-9 * simplices.heights[chosen].min(1)
    if not outside.any():
        return Stencil(cells[chosen], weights, outside)

    thickness = np.zeros(len(points))
    np.maximum.at(thickness, cells, simplices.heights.min(1, keepdims=True))
    reach = np.maximum(share * thickness, _bulges(points, cells))[cells].max(1) + rounding(points)

    def search(part: np.ndarray, margins: np.ndarray, last: bool) -> None:
        tried, rows = simplices.near(targets[part], margins)
        rows = part[rows]
        shares, off = simplices.locate(tried, targets[rows])
        close = (np.minimum(shares, 0).sum(1) >= -share) & (off <= reach[tried])
        found, gaps = _nearest_point(simplices, tried, shares, targets[rows])
        outside[rows[close | ((gaps <= reach[tried]) & (last or not cloud))]] = False
        if cloud:  # The least extrapolation comes before any nearest point.
            found[close] = shares[close]
            gaps = np.where(
                close, -1 / (np.abs(shares).sum(1) + off / simplices.radii[tried]), gaps
            )
        best = _least(rows, gaps)
        chosen[rows[best]], weights[rows[best]] = tried[best], found[best]

    widest = np.maximum(reach, (1 + share) * simplices.radii)
    for margins in (simplices.radii / 4, widest):
        pending = np.flatnonzero(outside)
        for start in range(0, len(pending), _POINTS_AT_ONCE):
            search(pending[start : start + _POINTS_AT_ONCE], margins, margins is widest)
    return Stencil(cells[chosen], weights, outside)


def _clipped(shares: np.ndarray) -> np.ndarray:
    shares = np.where(shares > 1e-9, shares, 0)
    return shares / shares.sum(-1, keepdims=True)


def _least(rows: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each distinct one of `rows`, where it has its lowest score."""
    order = np.lexsort((scores, rows))
    return order[np.unique(rows[order], return_index=True)[1]]


def _nearest_point(
    simplices: Simplices, cells: np.ndarray, shares: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The weights of a point of each cell that is about the nearest to its target, and the gap."""
    found = _clipped(shares)
    gaps = simplices.distances(cells, found, targets)
    # Clipping slides a point along a thin cell. Projecting it on one face after another does not.
    slid = np.flatnonzero(gaps > _REACH * simplices.heights[cells].min(1))
    shares, slopes = shares[slid], simplices.slopes[cells[slid]]
    for _ in range(shares.shape[1] - 1):
        lowest = np.arange(len(slid)), shares.argmin(1)
        normal = slopes[lowest] * (shares[lowest] < -1e-9)[:, None]
        rates = np.vecdot(slopes, normal[:, None]) / (np.vecdot(normal, normal)[:, None] + 1e-300)
        shares, slopes = (
            shares - rates * shares[lowest][:, None],
            slopes - rates[..., None] * normal[:, None],
        )
    found[slid] = _clipped(shares)
    return found, simplices.distances(cells, found, targets)


def _bulges(points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """At each node, twice how far a smooth boundary or surface would leave its flat pieces."""
    skins = [outer_facets(cells)] + [cells] * (cells.shape[1] <= points.shape[1])
    bulges = np.zeros(len(points))
    for skin in (x for x in skins if x.shape[1] > 1):
        corners = points[skin]
        edges = corners[:, 1:] - corners[:, :1]
        tangents = (np.linalg.pinv(edges) @ edges)[:, None]
        means, kinks = np.zeros((len(points), *tangents.shape[2:])), np.zeros(len(points))
        np.add.at(means, skin, tangents / np.bincount(skin.ravel())[skin][..., None, None])
        np.maximum.at(kinks, skin, np.linalg.matrix_norm(tangents - means[skin]))
        spokes = corners[:, None] - corners[:, :, None]
        rises = np.linalg.norm(spokes - spokes @ means[skin], axis=-1).max(-1)
        np.maximum.at(bulges, skin, np.where(kinks[skin] < _CORNER, rises / 2, 0))
    return bulges
