"""A coarse mesh on some of a mesh's nodes, and the interpolation from it to all of them.

Distances run along the edges, in units of the local edge length. So the coarse nodes follow the
mesh's own density, and nothing is interpolated across a hole or from another part.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra
from scipy.special import softmax

from numpyro_ino.domains.mesh.cells import for_csgraph, outer_facets
from numpyro_ino.domains.mesh.geometry import Geometry
from numpyro_ino.domains.mesh.laplacian import Laplacian
from numpyro_ino.domains.mesh.mesh import Mesh

# A node of the boundary, and a corner, are chosen as if they were so many times further away.
_BOUNDARY, _CORNER = 1.5, 4.0
# The mean direction to a node's neighbours is longer than these on a boundary, and at a corner.
_ONE_SIDED, _POINTED = 0.4, 0.68
# Interpolation reaches this many times the furthest that any node is from a coarse one.
_REACH = 2.5
_NEWTON_STEPS = 30


class Coarsening(NamedTuple):
    """A coarse mesh, and the sparse matrix P that interpolates from it.

    Attributes:
        mesh: It has the stiffness Pᵀ A P and the weights Pᵀ w, and no cells.
        nodes: The index of each of its nodes in the fine mesh.
        sources, shares: `(m, k)`, the columns and entries of P. Each row is a weighted mean.
    """

    mesh: Mesh
    nodes: np.ndarray
    sources: np.ndarray
    shares: np.ndarray


@lru_cache(maxsize=8)
def coarsen(mesh: Mesh, count: int) -> Coarsening:
    """Keep `count` nodes. Which ones does not depend on how the nodes are numbered."""
    order = _canonical_order(mesh)
    rank, coordinates = np.argsort(order), mesh.geometry.coordinates[order]
    edges = np.sort(rank[mesh.geometry.edges], axis=0)
    by_node = np.lexsort(edges[::-1])
    graph = _scaled_graph(edges[:, by_node], mesh.geometry.edge_lengths[by_node], mesh.size)
    nodes, furthest = _spread_out(graph, _priorities(mesh)[order], count)
    if np.isinf(furthest):
        raise ValueError(
            f"{mesh} has more disconnected parts than the {count} nodes of its coarse level. Raise "
            "the inducing solver's coarse_nodes, or drop the isolated nodes."
        )
    most = min(4 * (mesh.dimension or 2), count)
    sources, closeness = _nearest(graph, nodes, _REACH * furthest, most)
    shares = _reproducing_lines(closeness, coordinates[nodes[sources]] - coordinates[:, None])
    nodes, sources, shares = order[nodes], sources[rank], shares[rank]

    rows = np.repeat(np.arange(mesh.size), most)
    matrix = sparse.csr_array((shares.ravel(), (rows, sources.ravel())), (mesh.size, count))
    matrix.eliminate_zeros()
    stiffness = matrix.T @ mesh.stiffness @ matrix
    given = Laplacian(
        sparse.csr_array((stiffness + stiffness.T) / 2), matrix.T @ mesh.weights, mesh.dimension
    )
    geometry = Geometry.of(mesh.points[nodes], None, given)
    return Coarsening(Mesh.from_geometry(geometry, mesh.fixed[nodes], None), nodes, sources, shares)


def _canonical_order(mesh: Mesh) -> np.ndarray:
    """By position; or on a graph by a hash of each node's surroundings, which few nodes share."""
    if not mesh.is_graph:
        return np.lexsort(mesh.points.T)
    first, second = np.c_[mesh.geometry.edges, mesh.geometry.edges[::-1]]
    lengths = np.tile(mesh.geometry.edge_lengths, 2).view(np.uint64)
    labels, kinds = mesh.free.astype(np.uint64), 0
    while kinds < (kinds := len(np.unique(labels))):
        messages = (labels[second] ^ lengths) * np.uint64(0x9E3779B97F4A7C15)
        labels = labels * np.uint64(3)
        np.add.at(labels, first, messages ^ (messages >> np.uint64(29)))
    return np.argsort(labels, kind="stable")


def _scaled_graph(edges: np.ndarray, lengths: np.ndarray, size: int) -> sparse.csr_array:
    """Each edge's length over the mean of those at its ends, in both directions."""
    ends, lengths = np.c_[edges, edges[::-1]], np.tile(lengths, 2)
    degrees = np.maximum(np.bincount(ends[0], minlength=size), 1)
    local = np.bincount(ends[0], lengths, size) / degrees
    return for_csgraph(sparse.csr_array((lengths / local[ends].mean(0), tuple(ends)), (size, size)))


def _priorities(mesh: Mesh) -> np.ndarray:
    """How much each node's distance counts: more on the boundary, and beside the free nodes."""
    first, second = np.c_[mesh.geometry.edges, mesh.geometry.edges[::-1]]
    steps = mesh.coordinates[second] - mesh.coordinates[first]
    directions = np.zeros(mesh.coordinates.shape)
    np.add.at(directions, first, steps / np.tile(mesh.geometry.edge_lengths, 2)[:, None])
    degrees = np.bincount(first, minlength=mesh.size)
    exposure = np.linalg.norm(directions, axis=1) / np.maximum(degrees, 1)
    outer = exposure > _ONE_SIDED
    if mesh.cells is not None:
        outer = np.isin(np.arange(mesh.size), outer_facets(mesh.cells))
    free_neighbours = np.bincount(first, mesh.free[second], mesh.size)
    corner = (outer & (exposure > _POINTED)) | (mesh.fixed & (free_neighbours == degrees))
    return np.select(
        [corner, outer | (mesh.fixed & (free_neighbours > 0))], [_CORNER, _BOUNDARY], 1
    )


def _spread_out(
    graph: sparse.csr_array, priorities: np.ndarray, count: int
) -> tuple[np.ndarray, float]:
    """Take the furthest node each time. Also returns the distance of the furthest that is left."""
    nodes, distances = np.zeros(count, int), np.full(len(priorities), np.inf)
    for k in range(count):
        scores = priorities * np.minimum(distances, np.finfo(np.float32).max)
        nodes[k] = scores.argmax()
        distances = np.minimum(distances, dijkstra(graph, indices=nodes[k], limit=distances.max()))
    return nodes, distances.max()


def _nearest(
    graph: sparse.csr_array, nodes: np.ndarray, reach: float, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each node the `most` nearest of `nodes`, and weights that fall to 0 at the next one."""
    size = graph.shape[0]
    sources, distances = np.zeros((size, most + 1), int), np.full((size, most + 1), reach)
    for k, node in enumerate(nodes):
        found = dijkstra(graph, indices=node, limit=reach)
        near = np.flatnonzero(found < reach)
        near = near[found[near] < distances[near].max(1)]
        slots = distances[near].argmax(1)
        sources[near, slots], distances[near, slots] = k, found[near]
    order = np.argsort(distances, kind="stable")
    sources, distances = (np.take_along_axis(x, order, 1) for x in (sources, distances))
    # The limit lies a little beyond the next node, in case all are equally far.
    own, limits = distances[:, :-1], np.minimum(1.05 * distances[:, -1:], reach)
    closeness = np.where(own[:, :1] > 0, (limits / np.maximum(own, 1e-9) - 1) ** 2, own == 0)
    return np.where(closeness > 0, sources[:, :-1], sources[:, :1]), closeness


def _reproducing_lines(closeness: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The weights nearest to `closeness` in entropy under which the `offsets` `(m, k, d)` cancel.

    They are never negative. A node outside the hull of its sources gets the nearest point's value.
    """
    with np.errstate(divide="ignore"):
        logits = np.log(closeness)
    scales = np.linalg.norm(offsets, axis=-1, keepdims=True).max(1, keepdims=True)
    offsets, pending = offsets / np.where(scales > 0, scales, 1), np.arange(len(logits))
    for _ in range(_NEWTON_STEPS):
        shares, local = softmax(logits[pending], 1)[:, None], offsets[pending]
        error = shares @ local
        size = np.linalg.norm(error, axis=-1, keepdims=True)
        # Damping by the error's size bounds each step, and vanishes at the solution.
        curvature = (local - error).mT * shares @ (local - error)
        curvature += (size / 3 + 1e-14) * np.eye(offsets.shape[-1])
        logits[pending] -= (local @ np.linalg.solve(curvature, error.mT))[..., 0]
        pending = pending[size.ravel() > 1e-7]
    return softmax(logits, 1)
