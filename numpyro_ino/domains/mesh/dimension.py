"""Whether a point cloud samples a curve, a surface or a volume."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial import ConvexHull, KDTree

from numpyro_ino.domains.mesh.cells import for_csgraph

# A point's neighbourhood, from which its dimension and the local spacing are read.
NEIGHBOURS = 10
# A direction counts if a neighbourhood spreads along it by this share of its widest spread.
_SPREAD = 0.3
# So many points are searched for layers.
_SAMPLE = 200
# The cosines of two cones round a layer's normal: the one that is searched, and the one in which
# the nearest point of a parallel layer lies. A layer that merely bends enters at the first's rim.
_WIDE, _NARROW = 0.7, 0.9
# Up to so many points may lie too far apart to show that they follow a curve or a surface.
_FEW = 100


def dimension_of(points: np.ndarray) -> int:
    """The typical number of directions in which a point has neighbours, or parallel layers.

    The nodes of stretched cells look like many curves or sheets that lie side by side.
    """
    size, most = points.shape
    if size < NEIGHBOURS:
        return most if _has_flat_wall(points) else 1
    near, spreads, axes = _neighbourhoods(points)
    local = np.sum(spreads > _SPREAD, axis=1)
    dimension = int(np.sum(np.median(spreads, axis=0) > _SPREAD))
    # In a thin wall of several layers, the nearest point lies across the others' spread.
    steps = np.abs(np.vecdot(axes, (points[near[:, 1]] - points)[:, None]))
    across = np.linalg.norm(steps * (spreads <= _SPREAD), axis=1)
    thin = across > _NARROW * np.linalg.norm(steps, axis=1)
    if thin.mean() > 0.5:
        dimension += 1
    if dimension == most:
        hollow = size <= _FEW and len(ConvexHull(points).vertices) == size
        return most - hollow
    rows = np.arange(size).repeat(NEIGHBOURS)
    lengths = np.linalg.norm(points[near.ravel()] - points[rows], axis=1)
    links = for_csgraph(sparse.csr_array((lengths, (rows, near.ravel()))))
    count, pieces = connected_components(links, directed=False)
    # One curve without forks, or one sheet, is no stack however it is folded.
    forks = np.bincount(np.ravel(minimum_spanning_tree(links).nonzero())).max() > 2
    if count == 1 and (not forks if dimension == 1 else np.mean(local > dimension) < 0.02):
        return dimension
    sample = np.random.default_rng(0).permutation(size)[:_SAMPLE]
    found = [
        _with_layers(points - points[k], axes[k, : local[k]], pieces != pieces[k]) for k in sample
    ]
    return max(dimension, int(np.median(found)))


def even_frame(points: np.ndarray) -> np.ndarray:
    """The centred `points`, stretched to equal spreads if they are a squashed mesh's nodes.

    Such nodes lie on flat walls, which tells them from noise about a line or a plane.
    """
    whitened, sizes, _ = np.linalg.svd(points, full_matrices=False)
    if len(points) < NEIGHBOURS or sizes[-1] > _SPREAD * sizes[0]:
        return points
    before, after = (np.median(_neighbourhoods(x)[1][:, -1]) for x in (points, whitened))
    return (
        whitened if after > max(before, _SPREAD) and _has_flat_wall(whitened, _NARROW) else points
    )


def _neighbourhoods(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each point's nearest, their spreads over the widest, and the axes of those spreads."""
    near = KDTree(points).query(points, NEIGHBOURS)[1]
    centred = points[near] - points[near].mean(1, keepdims=True)
    _, spreads, axes = np.linalg.svd(centred, full_matrices=False)
    return near, spreads / spreads[:, :1], axes


def _with_layers(offsets: np.ndarray, axes: np.ndarray, apart: np.ndarray) -> int:
    """The number of `axes` at the origin, with one more for each stack of layers that it is in.

    A stack has three layers; or two, if the other is `apart` from the origin's own.
    """

    def next_layer(start: np.ndarray, towards: np.ndarray) -> int | None:
        """`towards` is a unit vector, or a projection on the space in which to look."""
        distances, rises = np.linalg.norm(offsets - start, axis=1), (offsets - start) @ towards
        rises = rises if towards.ndim == 1 else np.linalg.norm(rises, axis=1)
        cosines = rises / np.where(distances > 0, distances, np.inf)
        nearest = int(np.where(cosines > _WIDE, distances, np.inf).argmin())
        return nearest if cosines[nearest] > _NARROW else None

    origin = np.zeros(offsets.shape[1])
    while len(axes) < len(origin):
        across = np.eye(len(origin)) - axes.T @ axes
        if (layer := next_layer(origin, across)) is None:
            break
        normal = offsets[layer] @ across / np.linalg.norm(offsets[layer] @ across)
        thirds = next_layer(origin, -normal), next_layer(offsets[layer], normal)
        if not apart[layer] and thirds == (None, None):
            break
        axes = np.r_[axes, [normal]]
    return len(axes)


def _has_flat_wall(points: np.ndarray, cosine: float = 0.0) -> bool:
    """Whether some side of the convex hull holds more points than it takes to span it.

    Its normal must have at least this `cosine` with the last axis.
    """
    planes = ConvexHull(points).equations
    planes = planes[np.abs(planes[:, -2]) >= cosine]
    tolerance = 1e-6 * np.ptp(points, axis=0).max()
    heights = (points @ plane[:-1] + plane[-1] for plane in planes[:: 1 + len(planes) // _SAMPLE])
    return any(np.sum(x > -tolerance) > points.shape[1] for x in heights)
