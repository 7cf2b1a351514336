"""A surrogate's predictions between its training nodes."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import close
from scipy.interpolate import CubicSpline

import numpyro_ino as ino

N, KEY, QUIET = 30, jax.random.key(0), {"method": "map", "progress": False}
WEIGHTS = np.random.default_rng(0).normal(size=(N + 100, 3))


def walls(size):
    return ino.Grid(size, 1.0, boundary="dirichlet", points="both")


def square(size, **options):
    points = np.mgrid[:size, :size].reshape(2, -1).T / (size - 1)
    corners = np.arange(size**2).reshape(size, size)[:-1, :-1].reshape(-1, 1)
    cells = np.r_[corners + np.array([0, size, size + 1]), corners + np.array([0, size + 1, 1])]
    return ino.Mesh(points, cells, **options)


def waves(points):
    """Functions that are 2 on the boundary of the unit interval or square."""
    return 2 + WEIGHTS @ np.sin(np.pi * np.arange(1, 4)[:, None, None] * points).prod(-1) / 4


def coverage(prediction, truth, nodes=slice(None)):
    lower, upper = prediction.interval(0.9)
    return np.mean(((lower <= truth) & (truth <= upper))[:, nodes])


@pytest.fixture(scope="module")
def on_mesh():
    mesh = square(7, fixed="boundary")
    u = waves(mesh.points)
    return ino.fit(u[:N] - 2, u[:N], mesh, prior="linear", **QUIET)


@pytest.mark.slow
def test_a_finer_grid_gets_the_interpolated_mean_and_honest_bands():
    coarse, fine = walls(9), walls(33)
    u, truth = waves(coarse.nodes), waves(fine.nodes)[N:]
    posterior = ino.fit(u[:N] - 2, u[:N], coarse, prior="linear", **QUIET)
    own, prediction = posterior.predict(u[N:] - 2), posterior.predict(truth - 2, grid=fine)
    close(prediction.mean, CubicSpline(*coarse.coordinates, own.mean, 1)(*fine.coordinates))
    close(prediction.std[:, ::4], own.std)
    assert coverage(prediction, truth, np.arange(33) % 4 > 0) > 0.85
    assert np.mean(prediction.std**2) < 25 * np.mean((prediction.mean - truth) ** 2)
    close(prediction.project(np.eye(33)).variance[:, 1:-1], prediction.variance[:, 1:-1], 1e-6)
    samples = prediction.sample(KEY)
    close(samples[:, [0, -1]], np.full((100, 2), 2.0), 1e-12)
    assert np.median(prediction.log_prob(truth)) > 0.5 * np.median(prediction.log_prob(samples)) > 0


@pytest.mark.slow
def test_cell_centres_get_the_interpolated_mean_and_honest_bands(on_mesh):
    mesh = on_mesh.grid
    inputs, centres = waves(mesh.points)[N:] - 2, ino.Mesh(mesh.points[mesh.cells].mean(1))
    prediction, truth = on_mesh.predict(inputs, grid=centres), waves(centres.points)[N:]
    close(prediction.mean, np.asarray(on_mesh.predict(inputs).mean)[:, mesh.cells].mean(2))
    assert coverage(prediction, truth) > 0.85
    assert np.mean(prediction.std**2) < 9 * np.mean((prediction.mean - truth) ** 2)
    close(prediction.sample(KEY, (400,))[:, 0].std(0), prediction.std[0], 0.2)


def test_fixed_nodes_keep_their_value_on_another_mesh_and_as_probes(on_mesh):
    mesh, fine = on_mesh.grid, square(10, fixed="boundary")
    finer = on_mesh.predict(waves(fine.points)[N:] - 2, grid=fine)
    probes = on_mesh.predict(waves(mesh.points)[N:] - 2, grid=ino.Mesh(mesh.points[mesh.fixed]))
    for values in (finer.mean[:, fine.fixed], probes.mean):
        close(values, np.full(values.shape, 2.0), 1e-12)
    assert max(finer.std[:, fine.fixed].max(), probes.std.max()) < 1e-12


def test_as_many_probes_as_nodes_do_not_move_the_inputs(on_mesh, rng):
    mesh = on_mesh.grid
    inputs, order = waves(mesh.points)[N:] - 2, rng.permutation(mesh.size)
    expected = np.asarray(on_mesh.predict(inputs).mean)[:, order]
    close(on_mesh.predict(inputs, grid=ino.Mesh(mesh.points[order])).mean, expected)
    renumbered = ino.Mesh(mesh.points[order], np.argsort(order)[mesh.cells])
    with pytest.raises(ValueError, match="input_grid="):
        on_mesh.predict(inputs, grid=renumbered)
    close(on_mesh.predict(inputs[:, order], grid=renumbered, input_grid=renumbered).mean, expected)


@settings(max_examples=8)
@given(st.integers(0, 1000), st.sampled_from(["periodic", "dirichlet"]))
def test_the_error_of_interpolating_a_random_walk_is_estimated_within_a_third(seed, boundary):
    steps = np.random.default_rng(seed).normal(size=(200, 128))
    walks = np.pad(np.cumsum(steps - steps.mean(1, keepdims=True), 1), ((0, 0), (1, 0)))[..., None]
    coarse, fine = (ino.Grid(m, 1.0, boundary=boundary, points="both") for m in (33, 129))
    errors = coarse.interpolate(walks[:, ::4], fine) - walks
    estimate = coarse.interpolation_error(walks[:, ::4], fine)
    assert 0.75 < np.sqrt(estimate[:, 4:-4].mean() / np.mean(errors[:, 4:-4] ** 2)) < 1.33
    assert not np.any(estimate[:, ::4])


def test_a_splines_error_on_a_quartic_is_exact_away_from_the_ends():
    coarse, fine = walls(33), walls(129)
    quartic, truth = (x.nodes[None] ** 4 for x in (coarse, fine))
    errors = (coarse.interpolate(quartic, fine) - truth)[:, 48:-48]
    close(np.sqrt(coarse.interpolation_error(quartic, fine))[:, 48:-48], np.abs(errors), 1e-3)
