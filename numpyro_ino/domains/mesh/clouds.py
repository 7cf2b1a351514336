"""Cells for a point cloud, which may sample a curve, a surface or a volume.

A saved cloud holds only its points. To change these cells, give it a new tag in `io/encoding.py`.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial import ConvexHull, Delaunay, KDTree

from numpyro_ino.domains.mesh.cells import for_csgraph, longest_edges, volumes
from numpyro_ino.domains.mesh.dimension import NEIGHBOURS, dimension_of, even_frame

# A shear this small decides the diagonals of a lattice's boxes, and all in the same way.
_SHEAR = 1e-5
# The cells on the far side of a point may be so many times smaller than one that is kept.
_GROWTH = 2.5
# A sliver has less than this share of the volume of the largest cell at each of its corners.
_SLIVER = 1e-3
# On a surface, a point's neighbours are sought among so many of the nearest, as few as will do.
_SEARCHES = 32, 128, 512, 4096
_PAIRS_AT_ONCE = 2**20


class Cover(NamedTuple):
    """Simplices `(cells, corners)` that cover a region once, if each counts with its share."""

    cells: np.ndarray
    shares: np.ndarray | float = 1.0


def cover(points: np.ndarray) -> Cover:
    """Cover the region that the distinct `points` sample. They span all their coordinates."""
    size = len(points)
    if size < 2:
        return Cover(np.zeros((1, 1), int))
    # Ties among neighbours are broken by position, so that the nodes' order makes no difference.
    order = np.lexsort(points.T)
    if points.shape[1] == 1:
        return Cover(np.c_[order[:-1], order[1:]])
    points = points[order] - points[order].mean(0)
    even = even_frame(points)
    if (dimension := dimension_of(even)) == 1:
        return Cover(order[curve(points)])
    cells, shares = _solid(even) if dimension == points.shape[1] else _surface(points)
    if (alone := np.bincount(cells.ravel(), minlength=size) == 0).any():
        raise ValueError(
            f"{alone.sum()} points of the cloud cannot be joined to the others, the first being "
            f"node {order[alone].min()}. Drop points that stray or nearly repeat, or give cells."
        )
    return Cover(order[cells], shares)


def curve(points: np.ndarray) -> np.ndarray:
    """The shortest segments that join the points, and one more between ends that nearly meet."""
    size = len(points)
    distances, near = KDTree(points).query(points, min(3 * NEIGHBOURS, size))
    lengths = sparse.csr_array(
        (distances.ravel(), (np.repeat(np.arange(size), near.shape[1]), near.ravel())), (size, size)
    )
    tree = minimum_spanning_tree(for_csgraph(lengths)).tocoo()
    segments = np.c_[tree.row, tree.col]
    ends = np.flatnonzero(np.bincount(segments.ravel()) == 1)
    if size < NEIGHBOURS:
        return segments
    gaps, other = (x[:, 1] for x in KDTree(points[ends]).query(points[ends], 2))
    closing = (other[other] == np.arange(len(ends))) & (gaps <= 2 * tree.data.max())
    segments = np.r_[segments, np.c_[ends, ends[other]][closing]]
    return np.unique(np.sort(segments), axis=0)


def _solid(points: np.ndarray) -> Cover:
    """Delaunay's cells, for points that fill a part of their plane or space."""
    cells = Delaunay(points - _SHEAR * points.sum(1, keepdims=True)).simplices
    return Cover(cells[_inside(points, cells)])


def _surface(points: np.ndarray) -> Cover:
    """Each point's own fan of Delaunay triangles in its tangent plane.

    Neighbouring fans may disagree, as on a rectangle's diagonal. A triangle counts by its angle at
    the fan's centre, which covers the surface once whether they do or not.
    """
    tree, pending, fans = KDTree(points), np.arange(len(points)), []
    for search in _SEARCHES:
        count, unsettled = min(search, len(points) - 1), []
        for rows in np.array_split(pending, 1 + len(pending) * count // _PAIRS_AT_ONCE):
            distances, near = tree.query(points[rows], np.arange(2, count + 2))
            offsets = points[near] - points[rows, None]
            planes, gaps = _tangent_planes(offsets, distances)
            settled = (distances[:, -1] > 3 * gaps) | (search == _SEARCHES[-1])
            # Inversion turns a point's Delaunay neighbours into the corners of a convex hull.
            inverted = offsets @ planes.mT * (distances[:, :1] / distances**2)[..., None]
            for row, others, images in zip(
                *(x[settled] for x in (rows, near, inverted)), strict=True
            ):
                sides = ConvexHull(np.r_[images, [(0, 0)]], qhull_options="QJ").simplices
                sides = sides[(sides < count).all(1)]
                # Along a curved rim, three neighbours make a lid that stands across the surface.
                spans = np.abs(np.linalg.det(images[sides]))
                sides = sides[spans > 0.05 * np.linalg.norm(images[sides], axis=-1).prod(1)]
                fans.append(np.c_[np.full(len(sides), row), others[sides]])
            unsettled.append(rows[~settled])
        pending = np.concatenate(unsettled)
    cells = np.concatenate(fans)
    cells = cells[_inside(points, cells)]
    first, second = (points[cells[:, k]] - points[cells[:, 0]] for k in (1, 2))
    angles = np.arctan2(np.linalg.norm(np.cross(first, second), axis=1), np.vecdot(first, second))
    return Cover(cells, angles / np.pi)


def _tangent_planes(offsets: np.ndarray, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal axes `(points, 2, 3)`, and how far the nearest point off the first axis is."""
    directions, rows = offsets / distances[..., None], np.arange(len(offsets))
    across = np.abs(np.vecdot(directions, directions[:, :1])) < 0.7
    first = across.argmax(1)
    # Where the nearest points are all in one row, their spread shows its bend, not the surface.
    spanning = np.stack([directions[:, 0], directions[rows, first]], axis=1)
    planes = np.where(
        first[:, None, None] < NEIGHBOURS // 2,
        np.linalg.svd(offsets[:, :NEIGHBOURS], full_matrices=False).Vh[:, :2],
        np.linalg.svd(spanning, full_matrices=False).Vh,
    )
    return planes, np.where(across.any(1), distances[rows, first], np.inf)


def _inside(points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Mask the Delaunay `cells` that are no slivers and span no hole. Each point keeps one.

    A cell spans a hole if its circumscribed ball, which is empty, is larger than its corners'
    neighbourhoods, and none of them has like room on its far side, as it has in stretched cells.
    A short cell whose ball lies beyond the convex hull of a solid cloud spans none.
    """
    tree, corners = KDTree(points), points[cells]
    edges, sizes = corners[:, 1:] - corners[:, :1], volumes(corners)
    to_centre = np.vecdot(np.linalg.pinv(edges), np.vecdot(edges, edges)[:, None] / 2)
    radii = np.linalg.norm(to_centre, axis=1)
    reach = tree.query(points, [min(NEIGHBOURS, len(points))])[0][:, 0]
    kept = radii <= reach[cells].max(1)
    large = np.flatnonzero(~kept)
    behind = corners[large] - (corners[large, :1] + to_centre[large, None])
    kept[large] = (tree.query(corners[large] + behind / _GROWTH)[1] == cells[large]).any(1)
    if cells.shape[1] > points.shape[1]:
        short = np.flatnonzero(~kept & (longest_edges(corners) <= 2 * reach[cells].max(1)))
        kept[short] = _beyond_hull(points, corners[short, 0] + to_centre[short])

    def best(scores: np.ndarray) -> np.ndarray:
        """The highest score of any cell at each corner."""
        highest = np.zeros(len(points))
        np.maximum.at(highest, cells, scores[:, None])
        return highest[cells]

    kept &= sizes > _SLIVER * best(sizes * kept).min(1)
    kept &= sizes > 1e-9 * best(sizes).min(1)
    roundness = sizes / radii ** (cells.shape[1] - 1)
    alone = best(kept * 1.0) == 0
    return kept | (alone & (roundness[:, None] == best(roundness))).any(1)


def _beyond_hull(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Mask the `targets` outside the convex hull of `points`.

    `Delaunay.find_simplex` would search all the cells of a lattice for each target.
    """
    beyond = np.zeros(len(targets), bool)
    for plane in np.unique(ConvexHull(points).equations, axis=0):
        beyond |= targets @ plane[:-1] + plane[-1] > 0
    return beyond
