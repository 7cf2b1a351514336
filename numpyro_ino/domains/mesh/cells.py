"""Checks on the points and cells that users give, and the cells' elementary geometry."""

import itertools
import math
from typing import Any

import numpy as np

CELL_NAMES = {1: "segment", 2: "triangle", 3: "tetrahedron"}
# A cell is flat if its volume is below this share of the cube on its longest edge.
_FLAT_CELL = 1e-12
# Points lie in a plane if they leave it by less than this share of their extent, as float32 does.
_FLAT_POINTS = 1e-6


def checked_points(points: Any) -> np.ndarray:
    """Finite, distinct points, `(m, d)`."""
    try:
        array: np.ndarray = np.ma.filled(np.ma.asarray(points, float), np.nan).copy()
    except (TypeError, ValueError):
        raise TypeError("points must be a rectangular array of numbers, (m, d).") from None
    array = array[:, None] if array.ndim == 1 else array
    if array.ndim != 2 or not array.size or array.shape[1] > 3:
        transposed = array.ndim == 2 and 0 < len(array) <= 3 < array.shape[1]
        remedy = "Pass points.T." if transposed else "For nodes in no space, use Mesh.from_graph."
        raise ValueError(
            f"points has shape {array.shape}, but must be (m, d) with d from 1 to 3, or (m,). "
            + remedy
        )
    if not (finite := np.isfinite(array).all(1)).all():
        raise ValueError(
            f"{np.sum(~finite)} points have NaN or infinite coordinates, the first at node "
            f"{finite.argmin()}. Repair them, or remove those nodes with their cells and values."
        )
    array += 0.0  # which turns -0.0 into 0.0
    _, first, inverse = np.unique(array, axis=0, return_index=True, return_inverse=True)
    if len(first) < len(array):
        later = np.argmax(first[inverse] != np.arange(len(array)))
        raise ValueError(
            f"{len(array) - len(first)} nodes repeat another's coordinates: node {later} is at "
            f"node {first[inverse[later]]}. Merge them with `points, kept, new = np.unique(points, "
            "axis=0, return_index=True, return_inverse=True)`, and pass new[cells] and "
            "values[:, kept]. If they are the two sides of a crack, move them slightly apart."
        )
    return array


def checked_cells(cells: Any, points: np.ndarray) -> np.ndarray:
    """Distinct simplices `(cells, corners)`, which have some volume and use every point."""
    cells, size = _as_indices(cells), len(points)
    if cells.min() == 1 and cells.max() == size:
        raise ValueError(
            f"cells counts the nodes from 1 to {size}, as MATLAB and Fortran do. Pass cells - 1."
        )
    if cells.min() < 0 or cells.max() >= size:
        wrong = cells.min() if cells.min() < 0 else cells.max()
        raise ValueError(
            f"cells has the index {wrong}, which is out of range for {size} points. Give indices "
            "into points, counted from 0. If it pads rows of mixed cell types, split those cells "
            "into triangles or tetrahedra."
        )
    if unused := sorted(set(range(size)) - set(np.unique(cells).tolist())):
        raise ValueError(
            f"{len(unused)} nodes are unused by any cell, the first being node {unused[0]}. Drop "
            "them with `kept, new = np.unique(cells, return_inverse=True)`, and pass points[kept], "
            "new.reshape(cells.shape) and values[:, kept]. Mesh.from_file has drop_unused=True."
        )
    first = np.sort(np.unique(np.sort(cells), axis=0, return_index=True)[1])
    _check_kind(cells[first], flattened(points).shape[1])
    dimension, corners = cells.shape[1] - 1, points[cells]
    flat = volumes(corners) <= _FLAT_CELL * longest_edges(corners) ** dimension
    if flat.any():
        measure = {1: "length", 2: "area", 3: "volume"}[dimension]
        raise ValueError(
            f"{flat.sum()} cells have no {measure}, the first being the {CELL_NAMES[dimension]} "
            f"{flat.argmax()}, with the nodes {cells[flat.argmax()].tolist()}. Remove those cells."
        )
    return cells[first]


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


def outer_facets(cells: np.ndarray) -> np.ndarray:
    """The ends, edges or faces that belong to one cell only, `(facets, corners - 1)`."""
    facets = np.concatenate([np.delete(cells, k, axis=1) for k in range(cells.shape[1])])
    distinct, counts = np.unique(np.sort(facets), axis=0, return_counts=True)
    return distinct[counts == 1]


def _as_indices(cells: Any) -> np.ndarray:
    try:
        array = np.asarray(cells, float)
    except (TypeError, ValueError):
        raise ValueError(
            "cells must be one array, with cells of one type: its rows differ in length, or are "
            "no numbers. Of mixed cell types, keep those of the highest dimension and split "
            "quadrilaterals into triangles, as Mesh.from_file does."
        ) from None
    if array.ndim != 2 or not array.size or array.shape[1] - 1 not in CELL_NAMES:
        transposed = array.ndim == 2 and len(array) - 1 in CELL_NAMES
        raise ValueError(
            f"cells has shape {array.shape}, but must be (cells, 2), (cells, 3) or (cells, 4), for "
            "segments, triangles or tetrahedra. "
            + ("Pass cells.T." if transposed else "Split other cells, or leave cells out.")
        )
    if not (np.isfinite(array) & (array == np.round(array))).all():
        raise ValueError("cells must hold whole numbers: each corner's index into points.")
    return array.astype(np.int64)


def _check_kind(cells: np.ndarray, dimensions: int) -> None:
    count, corners = cells.shape
    share_no_face = corners == 4 and count > 2 and len(outer_facets(cells)) == 4 * count
    if corners == 4 and (dimensions == 2 or share_no_face):
        raise ValueError(
            "cells of four nodes are tetrahedra, but these have no volume or share no face, and so "
            "seem to be quadrilaterals. Split each into two triangles: "
            "np.r_[cells[:, :3], cells[:, [0, 2, 3]]]."
        )
    if corners - 1 > dimensions:
        raise ValueError(
            f"The points lie on a line, so cells of {corners} nodes have no area. Give segments, "
            "or leave cells out."
        )
