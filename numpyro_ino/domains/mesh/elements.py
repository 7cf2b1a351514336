"""Finite elements of the first and second order, split into simplices on their own nodes.

An element's nodes divide its regular form into their Delaunay polytopes, each of which is then cut
from its first node. Both steps treat a face by its own nodes alone, so neighbours agree on it.
"""

import itertools
import re
from functools import cache

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial import ConvexHull, Delaunay

_TRIANGLE = [(0, 0), (1, 0), (0.5, 0.75**0.5)]
_SQUARE = [(0, 0), (1, 0), (1, 1), (0, 1)]
# The corners of each shape in meshio's order, with edges of length 1.
_CORNERS: dict[str, list] = {
    "line": [(0,), (1,)],
    "triangle": _TRIANGLE,
    "quad": _SQUARE,
    "tetra": [*((*x, 0) for x in _TRIANGLE), (0.5, 12**-0.5, (2 / 3) ** 0.5)],
    "pyramid": [*((*x, 0) for x in _SQUARE), (0.5, 0.5, 0.5**0.5)],
    "wedge": [(*x, z) for z in (0, 1) for x in _TRIANGLE],
    "hexahedron": [(*x, z) for z in (0, 1) for x in _SQUARE],
}
# The numbers of nodes: the corners; with the middles of the edges; with those of the squares too.
_NODES = {
    "line": (2, 3),
    "triangle": (3, 6),
    "quad": (4, 8, 9),
    "tetra": (4, 10),
    "pyramid": (5, 13, 14),
    "wedge": (6, 15, 18),
    "hexahedron": (8, 20, 27),
}
_OTHER_NAMES = {"curve": "line", "quadrilateral": "quad", "tetrahedron": "tetra"}
# The order of an element's further nodes differs between formats, and is read from so many cells.
_SAMPLE = 100


def split(
    points: np.ndarray, blocks: list[tuple[str, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """The simplices of meshio's `blocks` of one dimension, and the cell that each is a part of."""
    points = np.pad(points, ((0, 0), (0, 3 - points.shape[1])))
    polytopes, start = [], 0
    for kind, cells in blocks:
        shape, owners = _shape(kind, cells.shape[1]), start + np.arange(len(cells))
        cells, start = _in_order(shape, points, cells), start + len(cells)
        polytopes += [(cells, owners, faces) for faces in _polytopes(shape, cells.shape[1])]
    solid = len(_CORNERS[shape][0]) == 3
    # Nodes are ranked along a skew direction, so that a thin cell's top and bottom are cut alike.
    # A concave face must be cut from its inner corner, so such corners come first.
    ranks = (points @ np.sqrt([2, 3, 5])).argsort().argsort()
    for cells, _, faces in polytopes:
        for quads in (cells[:, face] for face in faces if solid and len(face) == 4):
            inner = quads[_inner_corners(points[quads])]
            ranks[inner] = ranks[inner] % len(points) - len(points)
    found = []
    for cells, owners, faces in polytopes:
        nodes = cells[:, np.unique(np.concatenate(faces))]
        apex = nodes[np.arange(len(nodes)), ranks[nodes].argmin(1), None]
        for face in (cells[:, face] for face in faces):
            pieces = [face]
            if face.shape[1] == 4:
                first = ranks[face] if solid else ~_inner_corners(points[face])
                turned = np.take_along_axis(face, (first.argmin(1)[:, None] + np.arange(4)) % 4, 1)
                pieces = [turned[:, :3], turned[:, [0, 2, 3]]]
            away = (face != apex).all(1) | (not solid)
            found += [np.c_[owners, apex[:, :solid], piece][away] for piece in pieces]
    table = np.concatenate(found)
    table = table[table[:, 0].argsort(kind="stable")]
    # A collapsed cell, such as a wedge that is stored as a hexahedron, repeats some nodes.
    table = table[np.diff(np.sort(table[:, 1:])).all(1)]
    return table[:, 1:], table[:, 0]


def _shape(kind: str, nodes: int) -> str:
    shape = re.sub(r"vtk_lagrange_|\d", "", kind.lower())
    shape = (_OTHER_NAMES | {"polygon": {3: "triangle", 4: "quad"}.get(nodes, "")}).get(
        shape, shape
    )
    if nodes not in _NODES.get(shape, ()):
        raise ValueError(
            f"The file has cells of the type {kind} with {nodes} nodes, and a Mesh takes those of "
            f"the first or second order among {', '.join(_NODES)}. Export it with such cells, or "
            "take its nodes as a point cloud: Mesh(meshio.read(path).points)."
        )
    return shape


@cache
def _node_weights(shape: str, count: int) -> np.ndarray:
    """Each node as a mean of corners, `(count, corners)`."""
    corners = np.array(_CORNERS[shape], float)
    groups = []
    # Corners, edges, squares and the cube are the groups of 2ᵏ corners with a diameter of √k.
    for k in range(4):
        for group in itertools.combinations(range(len(corners)), 2**k):
            own = corners[list(group)]
            squares = np.sum((own - own[:, None]) ** 2, axis=-1)
            if np.allclose(squares.max(1), k) and np.allclose(squares.mean(1), k / 2):
                groups.append(np.isin(range(len(corners)), group) / 2**k)
    return np.array(groups[:count])


def _in_order(shape: str, points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """`cells` with their nodes in the order of `_node_weights`, as their positions show it."""
    weights, sample = (
        _node_weights(shape, cells.shape[1]),
        points[cells[:: 1 + len(cells) // _SAMPLE]],
    )
    count = weights.shape[1]
    if shape == "line" and cells.shape[1] == 3:  # Abaqus puts the middle node between the ends.
        middle = np.sum((sample - sample.mean(1, keepdims=True)) ** 2, axis=(0, 2)).argmin()
        return cells[:, [*np.delete(range(3), middle), middle]]
    expected = weights[count:] @ sample[:, :count]
    costs = np.sum((expected[:, :, None] - sample[:, None, count:]) ** 2, axis=(0, 3))
    return cells[:, np.r_[:count, count + linear_sum_assignment(costs)[1]]]


@cache
def _polytopes(shape: str, count: int) -> list[list[np.ndarray]]:
    """The faces of each Delaunay polytope, as cycles of nodes. A polygon is its own only face."""
    nodes = _node_weights(shape, count) @ np.array(_CORNERS[shape], float)
    if shape == "line":
        return [[np.array(x)] for x in itertools.pairwise(nodes[:, 0].argsort())]

    def merged(simplices: np.ndarray, planes: np.ndarray) -> list[np.ndarray]:
        labels = np.unique(planes.round(6) + 0.0, axis=0, return_inverse=True)[1].ravel()
        return [np.unique(simplices[labels == k]) for k in range(labels.max() + 1)]

    def cycle(face: np.ndarray) -> np.ndarray:
        flat = nodes[face] - nodes[face].mean(0)
        x, y = (flat if nodes.shape[1] == 2 else flat @ np.linalg.svd(flat).Vh[:2].T).T
        order = np.arctan2(y, x).argsort()
        return face[np.roll(order, -order.argmin())]

    whole = [np.arange(count)]
    if count > len(_CORNERS[shape]):
        triangulation = Delaunay(nodes)
        whole = merged(triangulation.simplices, triangulation.equations)
    if nodes.shape[1] == 2:
        return [[cycle(x)] for x in whole]
    hulls = [(x, ConvexHull(nodes[x])) for x in whole]
    return [[cycle(x[y]) for y in merged(hull.simplices, hull.equations)] for x, hull in hulls]


def _inner_corners(quads: np.ndarray) -> np.ndarray:
    """Mask the corners of `quads` `(count, 4, 3)` whose angle is 180° or more."""
    normals = np.cross(quads[:, 2] - quads[:, 0], quads[:, 3] - quads[:, 1])[:, None]
    turns = np.cross(np.roll(quads, -1, 1) - quads, np.roll(quads, 1, 1) - quads)
    return np.vecdot(turns, normals) < 1e-4 * np.vecdot(normals, normals)
