"""Checks on the points and cells that users give."""

from typing import Any

import numpy as np

from numpyro_ino.domains.mesh.cells import (
    facets_of,
    flattened,
    longest_edges,
    outer_facets,
    volumes,
)
from numpyro_ino.domains.mesh.seams import first_copies

CELL_NAMES = {1: "segment", 2: "triangle", 3: "tetrahedron"}
# A cell is flat if its volume is below this share of the cube on its longest edge.
_FLAT_CELL = 1e-12
# Thin cells on a curved wall may fold over a little: up to this share of the mesh's volume.
_FOLDED = 1e-3


def checked_points(points: Any) -> np.ndarray:
    """Finite points, `(m, d)`."""
    try:
        array: np.ndarray = np.ma.filled(np.ma.asarray(points, float), np.nan)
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
    return array + 0.0  # which turns -0.0 into 0.0


def check_distinct(points: np.ndarray, cells: np.ndarray | None) -> None:
    """Raise if two nodes coincide, even if only up to rounding."""
    first = first_copies(points, cells)
    if (later := np.flatnonzero(first != np.arange(len(points)))).size:
        gap = np.linalg.norm(points - points[first], axis=1).max()
        raise ValueError(
            f"{len(later)} nodes repeat another's coordinates, exactly or up to rounding: node "
            f"{later[0]} is at node {first[later[0]]}. Merge them with `kept, new = np.unique([min("
            f"x) for x in scipy.spatial.KDTree(points).query_ball_point(points, {2 * gap:.2g})], "
            "return_inverse=True)`, and pass points[kept], new[cells] and values[:, kept]. If they "
            "are the two sides of a crack, move them apart by a fiftieth of a cell."
        )
    if len(np.unique(flattened(points), axis=0)) < len(points) > 1:
        raise ValueError(
            "Some nodes differ only along an axis a million times shorter than the longest. "
            "Rescale the coordinates to like ranges, as in points / np.ptp(points, axis=0)."
        )


def checked_cells(cells: Any, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Simplices `(cells, corners)` that have some volume and use every point.

    Also returns the rows that do not repeat an earlier one.
    """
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
    check_distinct(points, cells)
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
    _check_folds(cells[first], flattened(points))
    return cells, first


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
            "seem to be quadrilaterals. Use Mesh.from_file, or split convex ones into triangles: "
            "np.r_[cells[:, :3], cells[:, [0, 2, 3]]]."
        )
    if corners - 1 > dimensions:
        raise ValueError(
            f"The points lie on a line, so cells of {corners} nodes have no area. Give segments, "
            "or leave cells out."
        )


def _check_folds(cells: np.ndarray, points: np.ndarray) -> None:
    """Raise if neighbouring cells lie on the same side of the facet between them."""
    if cells.shape[1] != points.shape[1] + 1:
        return
    facets, numbers = facets_of(cells)
    signed = np.linalg.det(points[facets] - points[cells][:, :, None])
    whole = np.bincount(numbers.ravel(), np.abs(signed).ravel())
    shared = np.bincount(numbers.ravel()) > 1
    above = np.bincount(numbers.ravel(), signed.ravel() > 0)
    folded = (shared & (above != 1))[numbers] & (2 * np.abs(signed) <= whole[numbers] * (1 + 1e-9))
    if np.abs(signed[folded.any(1), 0]).sum() > _FOLDED * np.abs(signed[:, 0]).sum():
        raise ValueError(
            "Some cells fold over their neighbours, the first having the nodes "
            f"{cells[folded.any(1).argmax()].tolist()}, so a region would count twice. Check the "
            "order of each cell's corners, and split a concave quadrilateral at its inner corner."
        )
