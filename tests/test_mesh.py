"""`Mesh` as a domain: its kinds, its files, interpolation on it, and bad input."""

import pickle

import meshio
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mesh_reference import ring, square
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import numpyro_ino as ino
from numpyro_ino.domains.mesh import laplacian

MESH = square(5)
POINTS, CELLS = MESH.points, MESH.cells
F = np.random.default_rng(0).normal(size=(2, 25))
KERNEL = ino.LocalConv(0.3, 0.3, 1.5) + ino.MaternIntegral(0.4, 1.5) + ino.GraphConv(0.2)


def eigenvalues(mesh, count):
    return mesh.eigenpairs().values[:count]


def test_the_squares_eigenvalues_with_and_without_a_fixed_boundary():
    assert_allclose(eigenvalues(square(21), 4) / np.pi**2, [0, 1, 1, 2], rtol=0.01)
    assert_allclose(eigenvalues(square(21, fixed="boundary"), 3) / np.pi**2, [2, 5, 5], rtol=0.02)


def test_sparse_eigenpairs_are_the_dense_ones(monkeypatch):
    own = ring(90).geometry.laplacian
    dense = laplacian.lowest_eigenpairs(own, 90)
    monkeypatch.setattr(laplacian, "DENSE_NODES", 10)
    few = laplacian.lowest_eigenpairs(own, 10)
    assert len(few.values) in (9, 11)
    kept = dense.vectors[:, : len(few.values)]
    assert_allclose(few.vectors @ few.vectors.T, kept @ kept.T, atol=1e-9)


def _clouds():
    rng = np.random.default_rng(0)
    angles, ball = 2 * np.pi * (np.arange(200) + rng.random(200)) / 200, rng.normal(size=(600, 3))
    box = np.stack(np.meshgrid(*[np.linspace(0, np.pi, 7)] * 3), -1).reshape(-1, 3)
    return {
        "axis": (np.r_[0, np.pi * rng.random(98), np.pi], 1, np.pi, 1),
        "curve": (np.c_[np.cos(angles), np.sin(angles)], 1, 2 * np.pi, 1),
        "plane": (np.pi * square(20).points, 2, np.pi**2, 1),
        "sphere": (ball / np.linalg.norm(ball, axis=1, keepdims=True), 2, 4 * np.pi, 2),
        "lattice": (box, 3, np.pi**3, 1),
    }


@pytest.mark.parametrize("kind", _clouds())
def test_a_cloud_finds_its_dimension_in_any_order(kind):
    points, dimension, volume, lowest = _clouds()[kind]
    cloud, order = ino.Mesh(points), np.random.default_rng(1).permutation(len(points))
    assert cloud.dimension == dimension
    assert_allclose([cloud.volume, eigenvalues(cloud, 2)[1]], [volume, lowest], rtol=0.15)
    assert_allclose(ino.Mesh(points[order]).weights, cloud.weights[order])


def test_a_graph_dense_or_sparse():
    adjacency = np.eye(6, k=1) + np.eye(6, k=-1)
    graph = ino.Mesh.from_graph(adjacency)
    assert graph == ino.Mesh.from_graph(sparse.coo_matrix(adjacency + np.eye(6)))
    assert_allclose(eigenvalues(graph, 6), 2 - 2 * np.cos(np.pi * np.arange(6) / 6), atol=1e-12)
    assert (graph.dimension, graph.volume, graph.geometry.extent) == (0, 6, 5)


@given(st.integers(0, 1000), st.booleans())
def test_interpolation_reproduces_linear_functions(seed, cloud):
    rng, source = np.random.default_rng(seed), ino.Mesh(POINTS) if cloud else MESH
    target, slope = ino.Mesh(rng.random((1 + seed % 7, 2))), rng.normal(size=(2, 3))
    values = source.interpolate((1 + POINTS @ slope).T, target)
    assert_allclose(values, (1 + target.points @ slope).T, atol=1e-7)


def test_points_outside_are_refused():
    with pytest.raises(ValueError, match=r"1 of its nodes lie outside, the first at \[2.0, 0.5\]"):
        MESH.interpolate(F, ino.Mesh([(0.5, 0.5), (2, 0.5)]))
    assert MESH.covers(square(9))
    assert not MESH.covers(ino.Mesh(POINTS[:5]))


def test_meshes_that_are_stored_differently_give_the_same_covariance():
    expected = KERNEL.covariance(F, F, MESH)
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    for other in (
        ino.Mesh(np.c_[POINTS, np.full(25, 7.0)], CELLS[:, ::-1].astype(float)),
        ino.Mesh((np.c_[POINTS, np.zeros(25)] @ turn).astype(np.float32), np.r_[CELLS, CELLS[:3]]),
    ):
        assert other.coordinates.shape == (25, 2)
        assert_allclose(KERNEL.covariance(F, F, other), expected, atol=1e-5)
    assert pickle.loads(pickle.dumps(MESH)) == MESH


def test_disconnected_parts_do_not_mix():
    both = ino.Mesh(np.r_[POINTS, POINTS + 5], np.r_[CELLS, CELLS + 25])
    kernel, f = ino.GraphConv(0.5) + ino.MaternIntegral(0.4, 1.5), np.c_[F, 0 * F]
    c = kernel.covariance(f, f, both)
    assert_allclose(c[:, :25, :, :25], kernel.covariance(F, F, MESH), atol=1e-10)
    assert_allclose(c[:, :25, :, 25:], 0, atol=1e-10)


def test_a_file_with_mixed_cells_and_an_unused_node(tmp_path):
    points = np.array([(9, 9, 0), (0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 0), (2, 0, 0)], float)
    cells = [("line", [(1, 2)]), ("quad", [(1, 2, 3, 4)]), ("triangle", [(2, 5, 3)])]
    meshio.write_points_cells(path := tmp_path / "plate.vtu", points, cells)
    with pytest.raises(ValueError, match="drop_unused"):
        ino.Mesh.from_file(path)
    mesh = ino.Mesh.from_file(path, drop_unused=True)
    assert_array_equal(mesh.points, points[mesh.file_nodes])
    assert (len(mesh.cells), round(mesh.volume, 9)) == (3, 1.5)
    with pytest.raises(ValueError, match="file_nodes"):
        ino.InfiniteNO(KERNEL, np.ones((2, 6)), mesh)
    path.write_text("no mesh")
    with pytest.raises(ValueError, match="cannot read"):
        ino.Mesh.from_file(path)


def test_values_for_each_cell():
    with pytest.raises(ValueError, match="cells_to_nodes"):
        ino.InfiniteNO(KERNEL, values := np.random.default_rng(0).random((2, len(CELLS))), MESH)
    areas = np.abs(np.linalg.det(POINTS[CELLS[:, 1:]] - POINTS[CELLS[:, :1]])) / 2
    assert_allclose(MESH.cells_to_nodes(values) @ MESH.weights, values @ areas)


QUADS = np.array([(0, 1, 6, 5), (1, 2, 7, 6), (2, 3, 8, 7), (3, 4, 9, 8)])
CURVED = np.c_[POINTS, POINTS[:, 0] ** 2 * POINTS[:, 1]][:10]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((POINTS, CELLS + 1), {}, "cells - 1"),
        ((POINTS, CELLS * 2), {}, "out of range"),
        ((POINTS, CELLS + 0.5), {}, "whole numbers"),
        ((POINTS, CELLS.T), {}, "cells.T"),
        ((POINTS.T, CELLS), {}, "points.T"),
        ((POINTS, np.r_[CELLS, [(0, 1, 2)]]), {}, "no area, the first being the triangle 32"),
        ((POINTS, np.r_[CELLS, [(0, 0, 7)]]), {}, "no area"),
        ((np.r_[POINTS, POINTS[3:4]],), {}, "node 25 is at node 3"),
        ((np.r_[POINTS, [(3, 3)]], CELLS), {}, "unused by any cell, the first being node 25"),
        ((np.where(POINTS == 1, np.nan, POINTS), CELLS), {}, "NaN"),
        ((POINTS, [*CELLS.tolist(), [0, 1, 6, 5]]), {}, "mixed cell types"),
        ((POINTS[:10], QUADS), {}, "quadrilaterals"),
        ((CURVED, QUADS), {}, "quadrilaterals"),
        ((POINTS, CELLS), {"fixed": [0, 3]}, "np.isin"),
        ((POINTS, CELLS), {"fixed": np.ones(25)}, "Every node"),
        ((POINTS,), {"fixed": "boundary"}, "needs cells"),
        ((ring(5).points, ring(5).cells), {"fixed": "boundary"}, "closed"),
        ((POINTS, CELLS), {"eigenpairs": 0}, "positive whole number"),
    ],
)
def test_bad_meshes(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        ino.Mesh(*arguments, **options)


@pytest.mark.parametrize(
    ("adjacency", "message"),
    [(np.ones((3, 2)), "square"), (-np.ones((2, 2)), "negative"), (np.eye(3, k=1), "symmetric")],
)
def test_bad_graphs(adjacency, message):
    with pytest.raises(ValueError, match=message):
        ino.Mesh.from_graph(adjacency)
