"""The layers on meshes, against worked values, brute force, grids and finite operators."""

import jax
import jax.numpy as jnp
import mesh_reference as reference
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mesh_reference import ring, square
from numpy.testing import assert_allclose
from scipy.spatial import ConvexHull, Delaunay

import numpyro_ino as ino

MESH = square(4, fixed=np.arange(16) < 3)
F = np.random.default_rng(0).normal(size=(3, 16, 2))
INPUTS = np.einsum("ixc,jyc->ixjy", F, F) / 2
V = np.array([[1.0, 0.5], [0.5, 2.0]])
KEY = jax.random.key(0)
LOCAL = ino.LocalConv(0.3, 0.5, 2.5, 2.0)
DEEP = (
    LOCAL + ino.GraphConv([0.1, 0.4], V, absorbing=True) + (ino.Coordinates() >> ino.Linear(0.3))
    >> ino.Erf()
    >> ino.MaternIntegral(0.4, 1.5) + ino.GraphConv(0.2) + ino.MaternPool(0.5, 0.5) + LOCAL
)


def close(actual, expected, tolerance=1e-9):
    assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def outputs(c, mesh=MESH):
    return c * mesh.free[:, None, None] * mesh.free


def test_worked_values():
    points = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0.3, 0.6)])
    mesh, (x, y) = ino.Mesh(points, [(0, 1, 4), (1, 2, 4), (2, 3, 4), (3, 0, 4)]), points.T
    graph = ino.GraphConv([0, 0.5], [1, 2]) >> ino.Erf() >> ino.Linear()
    for kernel, expected in (
        (ino.MaternIntegral(0.8, 1.5), [0.06593196, -0.15918589, -0.15918589]),
        (graph, [0.34615138, -0.49382263, -0.46313971]),
    ):
        c = kernel.covariance(f := np.array([1 + x, x * y - 0.5]), f, mesh)
        assert_allclose([c[1, 0, 1, 0], c[0, 1, 1, 0], c[0, 0, 1, 1]], expected, atol=1e-8)


def test_two_layers_of_every_kind_against_brute_force():
    weights = reference.elements(MESH)[1]

    def pool(c, *matern):
        return np.einsum("x,y,xy,ixjy->ij", weights, weights, reference.matern(MESH, *matern), c)

    def graph(c, radii, mixing, free=None):
        h = np.array([reference.heat(MESH, r, free) for r in radii])
        return np.einsum("ab,azx,bwy,ixjy->izjw", mixing, h, h, c, optimize=True)

    def local(c):
        return 2 * np.einsum("zxwy,ixjy->izjw", reference.local_filter(MESH, 0.3, 0.5, np.inf), c)

    smooth = ino.LocalConv(0.3, 0.5, np.inf, 2.0)
    first = smooth + ino.GraphConv([0.1, 0.4], V, absorbing=True) + (ino.Bias(0.3) >> smooth)
    integral = ino.MaternIntegral(0.4, 1.5, 3.0, 0.7, 0.5)
    last = integral + ino.GraphConv(0.2) + ino.MaternPool(0.5, 0.5) + smooth
    hidden = local(INPUTS + 0.3) + graph(INPUTS, [0.1, 0.4], V, MESH.free)
    hidden = reference.erf(hidden)
    k = reference.matern(MESH, 0.4, 1.5, MESH.free)
    expected = graph(hidden, [0.2], np.eye(1)) + local(hidden)
    expected += pool(hidden, 0.5, 0.5)[:, None, :, None]
    expected += 3 * np.einsum("ij,zw->izjw", pool(hidden, 0.7, 0.5), k)
    close((first >> ino.Erf() >> last).covariance(F, F, MESH), outputs(expected), 1e-7)
    twice = np.einsum("ij,zw->izjw", pool(INPUTS, 0.7, 0.5), 3 * k)
    twice = np.einsum("ij,zw->izjw", pool(twice, 0.7, 0.5), 3 * k)
    close((integral >> integral).covariance(F, F, MESH), twice)


def _solids():
    rng = np.random.default_rng(0)
    ball, cube = rng.normal(size=(40, 3)), rng.random((30, 3))
    ball /= 2 * np.linalg.norm(ball, axis=1, keepdims=True)
    line = np.sort(rng.random(30))
    return {
        "line": (ino.Mesh(line, np.c_[:29, 1:30]), 3e-4),
        "plane": (square(7), 5e-3),
        "surface": (ino.Mesh(ball, ConvexHull(ball).simplices), 5e-2),
        "volume": (ino.Mesh(cube, Delaunay(cube).simplices), 5e-2),
    }


@pytest.mark.parametrize("kind", _solids())
def test_elements_and_the_error_of_local_conv(kind):
    (mesh, tolerance), nodes = _solids()[kind], slice(None, None, 5)
    stiffness, weights = reference.elements(mesh)
    close(mesh.stiffness.toarray(), stiffness, 1e-7)
    close(mesh.weights, weights)
    f = np.cos(4 * mesh.points @ np.random.default_rng(1).normal(size=(mesh.points.shape[1], 2))).T
    filters = reference.local_filter(mesh, 0.3, 0.3, 1.5, nodes)
    actual = ino.LocalConv(0.3, 0.3, 1.5).covariance(f, f, mesh)[:, nodes][..., nodes]
    close(actual, np.einsum("zxwy,ix,jy->izjw", filters, f, f), tolerance)


def test_radius_zero_is_linear():
    for layer in (ino.LocalConv(0, 0.1, 0.5, 2.0), ino.GraphConv(0, 2.0)):
        close(layer.covariance(F, F, MESH), outputs(2 * INPUTS))


@settings(max_examples=2)
@given(st.permutations(range(16)))
def test_renumbering_the_nodes_changes_nothing(order):
    order = np.array(order)
    other = ino.Mesh(MESH.points[order], np.argsort(order)[MESH.cells], fixed=MESH.fixed[order])
    expected = DEEP.covariance(F, F, MESH)[:, order][..., order]
    close(DEEP.covariance(F[:, order], F[:, order], other), expected)


def test_covariances_converge_under_refinement():
    kernel = LOCAL + ino.GraphConv(0.2) + ino.MaternIntegral(0.4, 1.5) >> ino.Erf() >> ino.Linear()
    at_corners = []
    for side in (5, 9, 17):
        mesh = square(side)
        f, corners = np.cos(mesh.points @ [[2, 1], [1, -3]]).T, [0, side - 1, side**2 - 1]
        at_corners.append(kernel.covariance(f, f, mesh)[:, corners][..., corners])
    coarse, fine = np.abs(np.diff(at_corners, axis=0)).max((1, 2, 3, 4))
    assert fine < coarse / 2.5 < 0.05


def test_a_ring_approaches_the_periodic_grid():
    pooled = ino.MaternPool(0.8, 1.5) + ino.GraphConv([0, 0.5], V) + ino.MaternIntegral(0.8, 1.5)
    kernel, errors = pooled >> ino.Erf() >> ino.GraphConv(0.3), []
    for count in (32, 96):
        grid = ino.Grid(count)
        f = np.cos(np.outer([1, 2], grid.coordinates[0]) + 1) / 4
        options = {"residual": ino.Residual(0.5, 1.5, 0.5), "solver": "dense"}
        ours, theirs = (ino.InfiniteNO(kernel, f, x, **options) for x in (ring(count), grid))
        difference = jax.jit(lambda a, b: a.matrix() - b.matrix())(
            ours.process.covariance, theirs.process.covariance
        )
        errors.append(np.abs(difference).max())
    assert errors[1] < errors[0] / 6 < 0.01, errors


def test_local_conv_inside_a_line_is_the_grids():
    grid, kernel = ino.Grid(60, length=6.0), ino.LocalConv(0.25, 0.3, 1.5)
    f, inner = np.cos(np.outer([1, 3], grid.coordinates[0])), slice(15, 45)
    ours, theirs = (kernel.covariance(f, f, x) for x in (ino.Mesh(grid.coordinates[0]), grid))
    close(ours[:, inner][..., inner], theirs[:, inner][..., inner], 3e-4)


@pytest.mark.parametrize("absorbing", [False, True])
def test_graph_conv_between_dirichlet_walls_is_a_sum_of_waves(absorbing):
    grid, f = ino.Grid(9, np.pi, boundary="dirichlet", points="both"), F[:, :9, 0]
    x, waves = grid.coordinates[0], np.arange(9)
    bases = np.sin(np.outer(x, waves[1:-1])), np.cos(np.outer(x, waves))
    gains = np.exp(-0.08 * waves**2)
    odd = (bases[0] * gains[1:-1]) @ np.linalg.pinv(bases[0])
    even = odd if absorbing else (bases[1] * gains) @ np.linalg.inv(bases[1])
    # Folding at a Dirichlet wall keeps the odd extension. A last MaternPool sees the even one too.
    layer = ino.GraphConv(0.4, absorbing=absorbing)
    close(layer.covariance(f, f, grid), np.multiply.outer(f @ odd.T, f @ odd.T))
    mean = (layer >> ino.MaternPool(1e3, np.inf)).covariance(f, f, None, input_grid=grid)
    close(mean, 2 * np.outer(*[f @ even.T @ grid.weights] * 2))


def test_graph_conv_keeps_a_grids_stationarity():
    grid, f = ino.Grid((4, 3), boundary=("periodic", "open")), F[:, :12].reshape(3, 4, 3, 2)
    hidden, last = ino.MaternConv(1.0, 1.5) >> ino.Erf(), ino.GraphConv([0.2, 0.9], V)
    assert ino.InfiniteNO(hidden >> last, f, grid).solver.name == "spectral"
    in_full = hidden >> ino.Linear() + (ino.Coordinates() >> ino.Linear(0)) >> last
    close((hidden >> last).covariance(f, f, grid), in_full.covariance(f, f, grid))


@pytest.mark.parametrize("domain", [MESH, ino.Grid(16, 1.0, boundary="dirichlet")], ids=str)
def test_single_entries_are_those_of_the_matrix(domain):
    first = LOCAL + ino.GraphConv([0.1, 0.4], V, absorbing=True) + (ino.Bias(0.3) >> LOCAL)
    kernel = first + (ino.Coordinates() >> ino.GraphConv(0.1)) >> ino.Erf() >> ino.Linear()
    covariance = kernel.operator(F, domain, residual=ino.Residual(0.3, 1.5))
    rows, columns = np.arange(0, 48, 2), np.arange(1, 48, 3)
    matrix, entries, diagonal = jax.jit(
        lambda x: (x.matrix().reshape(48, 48), x.entries(rows, columns), x.diagonal())
    )(covariance)
    close(entries, matrix[rows][:, columns])
    close(diagonal.ravel(), np.diag(matrix))


def test_a_mesh_with_few_eigenpairs_still_diffuses_exactly():
    layer = ino.GraphConv([0, 0.03, 0.2, 2.0], absorbing=True)
    few, every = (square(8, fixed="boundary", eigenpairs=k) for k in (6, None))
    f = np.random.default_rng(0).normal(size=(2, 64))
    close(layer.covariance(f, f, few), layer.covariance(f, f, every), 1e-7)
    variance = ino.InfiniteNO(ino.Linear(0), f, few, residual=ino.Residual(0.3, 1.5)).variance
    close(np.average(variance[0], weights=few.weights), 1)


def test_eigenpairs_are_never_split():
    assert [
        len(ino.Mesh(ring(20).points, ring(20).cells, eigenpairs=k).eigenpairs().values) % 2
        for k in (3, 4, 5)
    ] == [1, 1, 1]


@pytest.mark.parametrize("mesh", [MESH, square(4, eigenpairs=4)], ids=["all", "few"])
def test_derivatives_against_differences(mesh):
    direction = np.random.default_rng(1).normal(size=INPUTS.shape)

    def value(x):
        layers = ino.LocalConv(*x[:3]) + ino.GraphConv(x[3:5]) + ino.MaternIntegral(*x[5:7])
        return jnp.sum(direction * layers.covariance(f := jnp.sin(x[7] * F), f, mesh))

    x = np.array([0.3, 0.2, 1.2, 0.1, 0.3, 0.5, 0.8, 1.1])
    both = jax.jit(jax.value_and_grad(value))
    expected = [(both(x + step)[0] - both(x - step)[0]) / 2e-5 for step in 1e-5 * np.eye(8)]
    assert_allclose(both(x)[1], expected, rtol=1e-5)


@pytest.mark.slow
def test_wide_twins_agree_with_the_limit():
    def sample(key):
        return ino.FiniteNO(DEEP, MESH, 8, in_channels=2, out_channels=40, key=key)(F)

    draws = np.asarray(jax.jit(lambda keys: jax.lax.map(sample, keys))(jax.random.split(KEY, 300)))
    estimate = np.einsum("kixc,kjyc->ixjy", draws, draws, optimize=True) / (300 * 40)
    expected = DEEP.covariance(F, F, MESH)
    assert np.linalg.norm(estimate - expected) < 0.05 * np.linalg.norm(expected)


def test_crossing_between_a_mesh_and_a_grid():
    grid, kernel = ino.Grid(6), ino.MaternIntegral(0.8, 1.5)
    weights, ones = reference.elements(MESH)[1], np.ones((1, 6))
    level = np.einsum("x,y,xy,ixjy->ij", weights, weights, reference.matern(MESH, 0.8, 1.5), INPUTS)
    close(kernel.covariance(F, F, None, input_grid=MESH), level)
    on_grid = kernel.covariance(ones, ones, grid)[0, :, 0]
    expected = np.einsum("ij,zw->izjw", level, on_grid / on_grid[0, 0])
    close(kernel.covariance(F, F, grid, input_grid=MESH), expected)
    expected = on_grid[0, 0] * reference.matern(MESH, 0.8, 1.5, MESH.free)
    close(kernel.covariance(ones, ones, MESH, input_grid=grid)[0, :, 0], expected)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (ino.FourierConv(2), "LocalConv or GraphConv"),
        (ino.MaternConv(0.1, 1.5), "MaternIntegral or MaternPool"),
        (ino.LocalConv(0.1, 0.1, 1.5), "a graph has none"),
        (ino.Coordinates() >> ino.Linear(), "no position"),
        (ino.MaternPool([0.1, 0.2], 1.5), "no axes"),
        (ino.Linear().equivariant(ino.Symmetry(flip=0)), "Give signs alone"),
    ],
)
def test_layers_that_a_graph_refuses(kernel, message):
    with pytest.raises(ValueError, match=message):
        ino.InfiniteNO(kernel, F, ino.Mesh.from_graph(np.ones((16, 16))))
