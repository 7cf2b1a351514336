"""Seams, hanging nodes, stretched cells and clouds, and repeated eigenvalues."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.spatial
from hypothesis import given
from hypothesis import strategies as st
from mesh_reference import lattice, on_walls, simplices, square
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import numpyro_ino as ino
from numpyro_ino.domains.mesh import laplacian
from numpyro_ino.io.encoding import decode, encode

L = np.linspace
GRADED = np.r_[0, np.geomspace(1e-3, 1, 20)]


def two_blocks(dimension, gap=0.0, left=4, right=4):
    """The unit box, cut at x = 0.5, with so many nodes across each side."""
    a, first = simplices(L(0, 0.5, 3), *[L(0, 1, left)] * (dimension - 1))
    b, second = simplices(L(0.5 + gap, 1, 3), *[L(0, 1, right)] * (dimension - 1))
    return np.r_[a, b], np.r_[first, second + len(a)]


def polar(radii, count, *heights):
    r, angle, *z = lattice(radii, L(0, 2 * np.pi, count, endpoint=False), *heights).T
    return np.column_stack([r * np.cos(angle), r * np.sin(angle), *z])


def annulus(radii, count):
    cells = simplices(radii, range(count + 1))[1]
    return ino.Mesh(polar(radii, count), cells // (count + 1) * count + cells % (count + 1) % count)


@pytest.mark.parametrize("dimension", [1, 2, 3])
@pytest.mark.parametrize("gap", [0, 1e-16, -6e-8, 5e-7])
@pytest.mark.parametrize("unit", [1e-6, 1e4])
def test_a_seam_is_refused_with_a_remedy_that_works(dimension, gap, unit):
    points, cells = two_blocks(dimension, gap)
    with pytest.raises(ValueError, match="repeat another's coordinates") as refusal:
        ino.Mesh(unit * points, cells)
    names = {"np": np, "scipy": scipy, "points": unit * points}
    exec(re.search("`(.*)`", str(refusal.value))[1], names)
    mesh = ino.Mesh(unit * points[names["kept"]], names["new"][cells], fixed="boundary")
    assert_array_equal(mesh.fixed, on_walls(mesh.points / unit))


@pytest.mark.parametrize("dimension", [1, 2, 3])
@pytest.mark.parametrize("right", [4, 7])
def test_a_thin_gap_stays_open(dimension, right):
    points, cells = two_blocks(dimension, 1e-5, right=right)
    mesh = ino.Mesh(points, cells, fixed="boundary")
    assert_array_equal(mesh.cells, cells)
    assert_array_equal(mesh.fixed, on_walls(points) | (abs(points[:, 0] - 0.5) < 1e-3))


@pytest.mark.parametrize("dimension", [2, 3])
@pytest.mark.parametrize(("left", "right"), [(3, 5), (2, 7), (3, 4)])
@pytest.mark.parametrize("dtype", [float, np.float32])
def test_hanging_nodes_join_their_cells(dimension, left, right, dtype):
    points, cells = two_blocks(dimension, 0, left, right)
    points, new = np.unique(points.round(12), axis=0, return_inverse=True)
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0][:dimension]
    mesh = ino.Mesh((points @ turn).astype(dtype), new.ravel()[cells], fixed="boundary")
    assert_array_equal(mesh.fixed, on_walls(points))
    assert_allclose(mesh.volume, 1, rtol=1e-5)
    assert mesh.padded().eigenpairs().values[1] > 1
    assert_allclose(mesh.cells_to_nodes(np.ones((1, len(cells)))), 1, rtol=1e-5)
    if dimension == 2:
        assert_allclose((mesh.stiffness @ points)[mesh.free], 0, atol=1e-5)


def test_a_segment_that_ends_on_another():
    tee = ino.Mesh([(0, 0), (2, 0), (1, 0), (1, 1)], [(0, 1), (2, 3)], fixed="boundary")
    assert_allclose(tee.weights, [0.5, 0.5, 1.5, 0.5])
    assert tee.free.tolist() == [False, False, True, False]


def test_folds_and_overlaps_are_refused():
    with pytest.raises(ValueError, match="inner corner"):
        ino.Mesh([(2, 0), (0.5, 0.5), (0, 2), (0, 0)], [(0, 1, 2), (0, 2, 3)])
    with pytest.raises(ValueError, match="overlap"):
        ino.Mesh(*two_blocks(2, -0.02, right=5), fixed="boundary")


@pytest.mark.parametrize("cloud", [False, True])
@pytest.mark.parametrize("dimension", [2, 3])
def test_points_beside_a_thin_channel_are_outside(cloud, dimension):
    points, cells = simplices(L(0, 10, 11), *[L(0, 0.1, 6)] * (dimension - 1))
    mesh = ino.Mesh(points, None if cloud else cells)
    targets = lattice(
        [0.1, 5.2, 10], [-0.07, 0, 0.05, 0.101, 0.17, 0.5], *[[0.03]] * (dimension - 2)
    )
    assert_array_equal(mesh.stencil(ino.Mesh(targets)).outside, abs(targets[:, 1] - 0.05) > 0.1)


@given(st.integers(0, 1000), st.booleans())
def test_interpolation_in_stretched_cells(seed, cloud):
    points, cells = simplices(L(0, 1, 3), np.r_[0, np.geomspace(1e-5, 1, 80)])
    targets = np.random.default_rng(seed).random((20, 2)) ** [1, 6]
    found = ino.Mesh(points, None if cloud else cells).interpolate(points.T, ino.Mesh(targets))
    assert_allclose(found, targets.T, atol=1e-8)


def test_a_finer_mesh_may_bulge_past_thin_cells_on_a_curved_wall():
    radii = 2 - GRADED[::2]
    coarse, fine = annulus(radii, 16), annulus(radii, 50)
    assert coarse.covers(fine)
    assert_allclose(coarse.interpolate(coarse.points.T, fine), fine.points.T, atol=0.04)
    assert coarse.stencil(ino.Mesh(polar([2.25], 50))).outside.all()


@pytest.mark.parametrize("shape", [(25, 3), (25,), (25, 1), (3, 24), (3, 2, 25)])
def test_interpolation_refuses_other_shapes(shape):
    remedy = r"functions\.T" if shape[0] == 25 else "one value for each node"
    for target in (square(5), square(4)):
        with pytest.raises(ValueError, match=remedy):
            square(5).interpolate(np.ones(shape), target)
    assert square(5).interpolate(np.ones((25, 1, 2)), square(4)).shape == (25, 1, 2)


SQUARE, T = lattice(L(0, 1, 21), L(0, 1, 21)), L(0, 1, 300)
CLOUDS = {
    "lattice": (SQUARE, 2, 1),
    "tiny": (lattice(range(3), range(3)), 2, 4),
    "graded": (lattice(L(0, 1, 15), GRADED), 2, 1),
    "two rows": (lattice([0, 1], L(0, 1, 50)), 2, 1),
    "squashed": (square(15).points * [1, 1e-3], 2, 1e-3),
    "corner": (SQUARE[(SQUARE <= 0.5).any(1)], 2, 0.75),
    "boundary layer": (polar(1 + GRADED, 32), 2, 3 * np.pi),
    "sheets": (lattice(range(0, 40, 5), range(6), range(6)), 3, 875),
    "columns": (lattice(range(3), range(3), L(0, 1, 30)), 3, 4),
    "plate": (lattice(range(10), range(10), [0, 0.1, 0.2]), 3, 16.2),
    "tube": (polar([1], 30, L(0, 2, 10)), 2, 4 * np.pi),
    "rings": (polar([1], 100, L(0, 2, 5)), 2, 4 * np.pi),
    "rough plane": (np.c_[SQUARE, np.random.default_rng(0).normal(0, 1e-3, 441)], 2, 1),
    "spiral": ((1 + 3 * T[:, None]) * np.c_[np.cos(20 * T), np.sin(20 * T)], 1, 50.1),
    "two circles": (np.r_[polar([1], 50), polar([1], 50) + 3], 1, 4 * np.pi),
    "coarse circle": (polar([1], 16), 1, 2 * np.pi),
}


@pytest.mark.parametrize("kind", CLOUDS)
def test_a_cloud_has_the_size_of_its_region_however_it_is_turned(kind):
    points, dimension, volume = CLOUDS[kind]
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0][: points.shape[1]]
    for cloud in (ino.Mesh(points), ino.Mesh(points @ turn)):
        assert cloud.dimension == dimension
        assert_allclose(cloud.volume, volume, rtol=0.01)
        assert np.sum(cloud.eigenpairs().values == 0) == 1 + (kind == "two circles")


def test_a_lattice_has_the_five_point_laplacian():
    cloud, inner = ino.Mesh(SQUARE), ~on_walls(SQUARE)
    assert_allclose(cloud.weights[inner], 0.05**2)
    assert_allclose((cloud.stiffness @ SQUARE**2)[inner], -2 * 0.05**2)


def test_a_few_points_and_points_that_repeat():
    assert ino.Mesh(np.random.default_rng(0).random((8, 2))).weights.min() > 0
    with pytest.raises(ValueError, match="node 2 is at node 1"):
        ino.Mesh([0, 0.3, 0.1 + 0.2, 1])


def _graphs():
    children, ring = np.arange(1, 511), np.roll(np.eye(10), 1, axis=0)
    return {
        "tree": sparse.coo_array((np.ones(510), (children, (children - 1) // 2)), (511, 511)),
        "star": sparse.coo_array((np.ones(510), (children, 0 * children)), (511, 511)),
        "rings": sparse.block_diag([sparse.csr_array(ring)] * 40),
    }


@pytest.mark.parametrize("kind", _graphs())
@pytest.mark.parametrize("count", [30, 56, 100])
def test_every_copy_of_an_eigenvalue_is_found(monkeypatch, kind, count):
    own = ino.Mesh.from_graph(_graphs()[kind] + _graphs()[kind].T).geometry.laplacian
    dense = laplacian.lowest_eigenpairs(own, count)
    monkeypatch.setattr(laplacian, "DENSE_NODES", 10)
    few = laplacian.lowest_eigenpairs(own, count)
    assert_allclose(few.values, dense.values, atol=1e-10)
    assert_allclose(few.vectors @ few.vectors.T, dense.vectors @ dense.vectors.T, atol=1e-8)


def test_a_saved_cloud_keeps_the_rules_that_it_was_fitted_under():
    old = ino.load(Path(__file__).parent / "files" / "format_2_lattice.nc").grid
    new = ino.Mesh(old.points)
    assert old.volume > 1.2 > new.volume
    assert old.same_points(new)
    assert old != new
    for cloud in (old, new):
        assert decode(encode(cloud, "grid", arrays := {}), arrays) == cloud
        assert pickle.loads(pickle.dumps(cloud)) == cloud


def test_the_tip_of_a_sliver_does_not_hang_on_the_cell_beyond():
    points = [(0, 0), (1, 0), (0.5, 1), (0.5, -1e-7)]
    assert len(ino.Mesh(points, [(0, 1, 2), (0, 3, 1)]).cells) == 2


def test_a_cloud_whose_axes_have_wildly_different_units_is_refused():
    points = simplices(L(0, 86400, 5), L(0, 0.01, 4))[0]
    with pytest.raises(ValueError, match="Rescale"):
        ino.Mesh(points)
    assert ino.Mesh(points / np.ptp(points, axis=0)).volume == pytest.approx(1)
