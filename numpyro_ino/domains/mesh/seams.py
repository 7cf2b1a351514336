"""Where cells meet without sharing their nodes: repeated nodes, hanging nodes, and the boundary."""

import itertools
from collections import defaultdict

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from numpyro_ino.domains.mesh.cells import (
    Simplices,
    facets_of,
    flattened,
    for_csgraph,
    outer_facets,
    pairs,
    rounding,
)

# A gap is due to rounding only if it is also below this share of the cell beside it; or in a cloud,
# whose points may fall close together by chance, below the second share of the local spacing.
_OF_A_CELL, _OF_A_SPACING = 1e-2, 1e-8
# A hanging node lies on an earlier cut if a barycentric coordinate is this close to 0.
_ON_A_CUT = 1e-3


def parts(size: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each of `size` nodes, the lowest one that these links join it to."""
    links = sparse.csr_array((np.ones(first.size), (first.ravel(), second.ravel())), (size, size))
    labels = connected_components(for_csgraph(links), directed=False)[1]
    return np.unique(labels, return_index=True)[1][labels]


def first_copies(points: np.ndarray, cells: np.ndarray | None) -> np.ndarray:
    """For each node, the first that has its position, up to rounding."""
    distinct, first, inverse = np.unique(points, axis=0, return_index=True, return_inverse=True)
    inverse, tree = inverse.ravel(), KDTree(distinct)
    if cells is None:
        radii = _OF_A_SPACING * tree.query(distinct, [min(10, len(distinct))])[0][:, 0]
    else:
        radii = np.full(len(distinct), np.inf)
        for ends in map(np.array, itertools.combinations(inverse[cells].T, 2)):
            lengths = np.linalg.norm(np.subtract(*distinct[ends]), axis=1)
            np.minimum.at(radii, ends.T, _OF_A_CELL * np.where(lengths, lengths, np.inf)[:, None])
    radii = np.minimum(radii, rounding(points))
    close = np.flatnonzero(tree.query(distinct, [2])[0][:, 0] <= radii)
    rows, others = pairs(tree.query_ball_point(distinct[close], radii[close]))
    mutual = np.linalg.norm(distinct[close[rows]] - distinct[others], axis=1) <= radii[others]
    return parts(len(points), first[close[rows[mutual]]], first[others[mutual]])[first[inverse]]


def split_at_hanging_nodes(points: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Make each node that lies on a cell's side a corner of it.

    Returns the new cells, and the row of `cells` that each is a part of.
    """
    outer = np.unique(outer_facets(cells))
    # A side that a node hangs on is itself unmatched, unless it is a segment.
    hosts = np.flatnonzero((np.isin(cells, outer).sum(1) > 1) | (cells.shape[1] == 2))
    rows, targets, shares = _touching(points, cells[hosts], points[outer])
    corners = np.count_nonzero(shares, axis=1)
    hanging = (corners > 1) & (corners <= flattened(points).shape[1] + (cells.shape[1] == 2))
    guests, cells_at = defaultdict(list), defaultdict(set)
    involved = np.isin(cells, np.r_[outer[targets[hanging]], cells[hosts[rows[hanging]]].ravel()])
    for row, node in zip(np.nonzero(involved)[0].tolist(), cells[involved].tolist(), strict=True):
        cells_at[node].add(row)
    for row, node, at in zip(
        hosts[rows[hanging]], outer[targets[hanging]], shares[hanging], strict=True
    ):
        # If the side and the node make a cell, however thin, they are joined already.
        if not set.intersection(*(cells_at[k] for k in (node, *cells[row][at > 0]))):
            guests[row].append((node, at))
    # Neighbours split the face between them alike, as both take its nodes in ascending order.
    pieces = {row: _split(cells[row], sorted(x, key=lambda x: x[0])) for row, x in guests.items()}
    counts = np.ones(len(cells), int)
    counts[list(pieces)] = [len(x) for x in pieces.values()]
    owners, ends = np.arange(len(cells)).repeat(counts), counts.cumsum()
    result = cells[owners]
    for row, own in pieces.items():
        result[ends[row] - len(own) : ends[row]] = own
    return result, owners


def boundary_facets(points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """The facets with no cell beyond them. Two cells may meet in a face that they split unalike."""
    facets, numbers = facets_of(cells)
    owners, opposite = np.nonzero(np.bincount(numbers.ravel())[numbers] == 1)
    facets, hosts = facets[owners, opposite], np.unique(owners)
    rows, targets, shares = _touching(points, cells[hosts], points[facets].mean(1))
    corners = np.count_nonzero(shares, axis=1)
    if (within := corners > flattened(points).shape[1]).any():
        raise ValueError(
            f"Parts of the mesh overlap near node {facets[targets[within][0], 0]}, so its boundary "
            "is unclear. Make their nodes match where they meet, or pass a mask as fixed."
        )
    inner = targets[(hosts[rows] != owners[targets]) & (corners > 1)]
    return np.delete(facets, inner, axis=0)


def _touching(
    points: np.ndarray, cells: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs of a cell and a target in or on it, with barycentric coordinates less rounding."""
    simplices, tolerance = Simplices(points, cells), rounding(points)
    slack = np.minimum(tolerance / simplices.heights, _OF_A_CELL)
    rows, found = simplices.near(targets, _OF_A_CELL * simplices.radii)
    shares, off = simplices.locate(rows, targets[found])
    on = (shares >= -slack[rows]).all(1) & (off <= (slack * simplices.heights).max(1)[rows])
    shares = np.where(shares > slack[rows], shares, 0)[on]
    return rows[on], found[on], shares / shares.sum(1, keepdims=True)


def _split(cell: np.ndarray, guests: list[tuple[int, np.ndarray]]) -> list[np.ndarray]:
    """The parts of `cell` that have these nodes, at these barycentric coordinates, as corners."""
    done, pending = [], [(cell, [node for node, _ in guests], np.array([x for _, x in guests]))]
    while pending:
        cell, nodes, shares = pending.pop()
        if not nodes:
            done.append(cell)
            continue
        for k in np.flatnonzero(shares[0] > _ON_A_CUT):
            ratios = shares[1:, k] / shares[0, k]
            moved = shares[1:] - np.outer(ratios, shares[0])
            moved[:, k] = ratios
            within = (moved > -_ON_A_CUT).all(1)
            part = np.where(np.arange(len(cell)) == k, nodes[0], cell)
            pending.append((part, list(itertools.compress(nodes[1:], within)), moved[within]))
    return done
