"""The elementary geometry of points and simplices."""

import itertools
import math

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

# Points lie in a plane if they leave it by less than this share of their extent, as float32 does.
_FLAT_POINTS = 1e-6
# Two copies of a point differ by less than this share of its size in single precision, and by less
# than the second share in text of six digits.
_ROUNDING, _SIX_DIGITS = 2.0**-20, 2e-5


class Simplices:
    """Cells, with what it takes to find points in them.

    Attributes:
        corners: `(cells, corners, d)`.
        slopes: The gradient of each barycentric coordinate, `(cells, corners, d)`.
        heights: Of each corner over the opposite facet, `(cells, corners)`.
        centres, radii: Balls that hold the cells.
    """

    def __init__(self, points: np.ndarray, cells: np.ndarray) -> None:
        self.corners = points[cells]
        slopes = np.linalg.pinv(self.corners[:, 1:] - self.corners[:, :1]).mT
        self.slopes = np.concatenate([-slopes.sum(1, keepdims=True), slopes], axis=1)
        self.heights = 1 / np.linalg.norm(self.slopes, axis=-1)
        self.centres = self.corners.mean(1)
        self.radii = np.linalg.norm(self.corners - self.centres[:, None], axis=-1).max(1)

    def near(
        self, targets: np.ndarray, margin: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The pairs of a cell and a target that is within the `margin` of the cell's ball."""
        return pairs(KDTree(targets).query_ball_point(self.centres, self.radii + margin))

    def locate(self, cells: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each target's barycentric coordinates in its cell, and how far off its plane it is."""
        shares = np.vecdot(self.slopes[cells], (targets - self.corners[cells, 0])[:, None])
        shares[:, 0] += 1
        return shares, self.distances(cells, shares, targets)

    def distances(self, cells: np.ndarray, shares: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """From each target to the point of its cell with these barycentric coordinates."""
        offsets = self.corners[cells] - targets[:, None]
        return np.linalg.norm(np.einsum("tk,tkd->td", shares, offsets), axis=-1)


def pairs(lists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each entry of some `lists` of indices, its list's number and itself."""
    entries = np.fromiter(itertools.chain.from_iterable(lists), int)
    return np.arange(len(lists)).repeat(np.fromiter(map(len, lists), int)), entries


def rounding(points: np.ndarray) -> float:
    """How far apart rounding may have put two copies of a point."""
    size, single = np.abs(points).max(), (points == points.astype(np.float32)).all()
    # Text may be read into single precision. Round numbers, which need fewer digits, are exact.
    sample = points[:: 1 + len(points) // 100].ravel()
    four, six = ([float(f"{x:.{digits}g}") for x in sample] for digits in (4, 6))
    cut = 2 * np.not_equal(four, six).sum() > np.count_nonzero(sample)
    if cut and np.allclose(six, sample, rtol=2.0**-24, atol=0):
        return _SIX_DIGITS * float(size)
    # Coordinates that are far from the origin are stored with the digits that they need.
    return _ROUNDING * float(size if single else min(size, 10 * np.ptp(points, axis=0).max()))


def flattened(points: np.ndarray) -> np.ndarray:
    """The coordinates of `points` in their own line or plane, if they lie in one."""
    if not points.size:
        return points
    ranges = np.ptp(points, axis=0)
    points = points[:, ranges >= _FLAT_POINTS * ranges.max()]
    centred = points - points.mean(0)
    _, sizes, axes = np.linalg.svd(centred, full_matrices=False)
    spanned = sizes >= _FLAT_POINTS * sizes[0]
    return points if spanned.sum() == points.shape[1] else centred @ axes[spanned].T


def in_own_frames(corners: np.ndarray) -> np.ndarray:
    """Each cell's edges from its first corner, as columns, in a frame that spans the cell."""
    return np.asarray(np.linalg.qr((corners[:, 1:] - corners[:, :1]).mT, mode="r"))


def volumes(corners: np.ndarray) -> np.ndarray:
    """The length, area or volume of each cell of `corners`, `(cells, corners, d)`."""
    heights = np.abs(np.diagonal(in_own_frames(corners), axis1=1, axis2=2))
    return heights.prod(1) / math.factorial(corners.shape[1] - 1)


def longest_edges(corners: np.ndarray) -> np.ndarray:
    pairs = itertools.combinations(corners.swapaxes(0, 1), 2)
    return np.max([np.linalg.norm(a - b, axis=1) for a, b in pairs], axis=0)


def facets_of(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The facet opposite each corner `(cells, corners, corners - 1)`, and a number for each.

    Equal facets have equal numbers.
    """
    facets = np.sort([np.delete(cells, k, axis=1) for k in range(cells.shape[1])]).swapaxes(0, 1)
    numbers = np.zeros(cells.size, np.int64)
    for column in facets.reshape(cells.size, -1).T:
        numbers = np.unique(numbers * (cells.max() + 1) + column, return_inverse=True)[1]
    return facets, numbers.reshape(cells.shape)


def outer_facets(cells: np.ndarray) -> np.ndarray:
    """The ends, edges or faces that belong to one cell only, `(facets, corners - 1)`."""
    facets, numbers = facets_of(cells)
    return facets[np.bincount(numbers.ravel())[numbers] == 1]


def for_csgraph(matrix: sparse.csr_array) -> sparse.csr_array:
    """`matrix` with 32-bit indices, the only ones that `csgraph` takes before SciPy 1.17."""
    indices = (x.astype(np.int32) for x in (matrix.indices, matrix.indptr))
    return sparse.csr_array((matrix.data, *indices), matrix.shape)
