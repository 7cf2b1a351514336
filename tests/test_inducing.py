"""Single entries of a covariance, and the inducing solver against the dense one."""

import itertools

import jax
import numpy as np
import pytest
from problems import GRID, F, close
from scipy.stats import multivariate_normal

import numpyro_ino as ino

GRIDS = {
    "periodic": ino.Grid((4, 3), length=(2.0, 3.0)),
    "walls": ino.Grid((4, 3), 3.0, boundary=("dirichlet", "neumann"), points="both"),
    "padded": ino.Grid(6, 3.0, boundary="padded"),
}


def local(radius=0.5):
    return ino.LocalConv(radius, 0.4, np.inf) + ino.Bias(0.1) >> ino.Erf() >> ino.Linear()


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("name", GRIDS)
def test_entries_are_those_of_the_covariance(name, rng):
    grid = GRIDS[name]
    f = rng.normal(size=(2, *grid.shape, 2))
    spatial = ino.LocalConv(0.5, 0.4, np.inf) + ino.FourierConv(
        2 if grid.ndim == 1 else (2, 1), 0.1
    )
    first = (
        (ino.Scale([1.0, 0.3]) >> spatial) + ino.Linear(0.5) + (ino.Coordinates() >> ino.Linear())
    )
    kernel = first >> ino.ReLU() >> ino.Linear(2.0) + ino.Bias(0.1)
    expected = np.reshape(kernel.covariance(f, f, grid), (2 * grid.size, -1))
    rows, columns = rng.permutation(len(expected))[:7], rng.permutation(len(expected))[:5]

    @jax.jit
    def some():
        prior = kernel.operator(f, grid)
        return prior.entries(rows, columns), prior.entries(rows), prior.diagonal_entries(rows)

    close(some(), (expected[rows][:, columns], expected[rows][:, rows], np.diag(expected)[rows]))


@pytest.mark.slow(after=2)
@pytest.mark.parametrize("invariant", [True, False])
@pytest.mark.parametrize("boundary", ["dirichlet", "padded", "periodic"])
def test_entries_against_some_rows_are_the_dense_ones_under_a_group(boundary, invariant, rng):
    grid, f = ino.Grid(5, boundary=boundary, points="center"), rng.normal(size=(3, 5))
    first = ino.LocalConv(0.3, 0.2, 1.5) + ino.Bias(0.3)
    first = first if invariant else first + (ino.Coordinates() >> ino.Linear())
    group = [ino.Symmetry(flip=0), ino.Symmetry(inputs=-1, outputs=-1)]
    kernel = (first >> ino.Erf() >> ino.Linear()).equivariant(*group)
    expected = np.reshape(kernel.covariance(f, f, grid), (15, 15))
    rows, columns, at = rng.permutation(15)[:6], rng.permutation(15)[:9], np.array([7, 0, 3])
    found = jax.jit(lambda x: x.entries_against(rows, columns)(at))(
        kernel.operator(f[..., None], grid)
    )
    close(found, (expected[rows][:, columns[at]], np.diag(expected)[columns[at]]))


def test_a_padded_axis_is_a_longer_periodic_one_with_zeros(rng):
    f = rng.normal(size=(2, 6))
    longer = local().covariance(*[np.pad(f, ((0, 0), (0, 3)))] * 2, ino.Grid(9, 4.5))
    close(local().covariance(f, f, GRIDS["padded"]), longer[:, :6, :, :6])


@pytest.mark.parametrize("name", ["walls", "padded"])
@pytest.mark.slow(after=1)
def test_with_every_point_it_equals_the_dense_solver(name, rng):
    grid = GRIDS[name]
    f, u = rng.normal(size=(2, 5, *grid.shape))
    observed = rng.random(u[:3].shape) > 0.2

    def results(solver):
        def operator(radius):
            return ino.InfiniteNO(
                local(radius), f[:3], grid, noise=0.2, observed=observed, solver=solver
            )

        conditioned = operator(0.5).condition(u[:3])
        prediction = conditioned.predict(f[3:])
        density = jax.value_and_grad(lambda radius: operator(radius).log_prob(u[:3]))(0.5)
        return (
            density,
            conditioned.loo(),
            prediction.mean,
            prediction.std,
            prediction.log_prob(u[3:]),
        )

    close(*(jax.jit(results, static_argnums=0)(s) for s in ("inducing", "dense")), 1e-7)


@pytest.mark.slow
def test_a_padded_operator_predicts_on_a_grid_with_walls(rng):
    walls = ino.Grid(6, 3.0, boundary="dirichlet")
    f, u = rng.normal(size=(2, 3, 6))
    for solver in ("dense", "inducing"):
        conditioned = ino.InfiniteNO(
            local(), f, GRIDS["padded"], noise=0.2, solver=solver
        ).condition(u)
        own, walled = (conditioned.predict(f[:1], grid=grid) for grid in (None, walls))
        close((walled.mean, walled.std), (own.mean * walls.free, own.std * walls.free))


@pytest.mark.slow
def test_it_converges_on_the_dense_solver_as_points_are_added(rng):
    grid = ino.Grid(16)
    f = np.cumsum(rng.normal(size=(25, 16)), 1) / 4
    u = np.tanh(f) + np.roll(f, 1, 1) / 2

    def mean(solver):
        operator = ino.InfiniteNO(local(0.3), f[:20], grid, noise=0.05, solver=solver)
        return operator.condition(u[:20]).predict(f[20:]).mean

    exact = mean("dense")
    few, many = (np.std(mean(ino.Inducing(count)) - exact) / np.std(exact) for count in (10, 160))
    assert many < min(few / 3, 0.02)


def test_log_prob_is_the_density_of_a_subset_of_the_observed_values(rng):
    grid, (f, u) = GRIDS["padded"], rng.normal(size=(2, 2, 6))
    observed = np.arange(12).reshape(2, 6) % 3 > 0
    covariance = np.reshape(local().covariance(f, f, grid), (12, 12)) + 0.04 * np.eye(12)
    densities = [
        multivariate_normal(cov=covariance[np.ix_(at, at)]).logpdf(u.flat[list(at)])
        for at in itertools.combinations(np.flatnonzero(observed), 5)
    ]
    solver = ino.Inducing(subset=5)
    operator = ino.InfiniteNO(local(), f, grid, noise=0.2, observed=observed, solver=solver)
    assert np.isclose(densities, operator.log_prob(u), rtol=1e-10, atol=0).sum() == 1


def test_a_second_spatial_layer_is_refused_by_name():
    with pytest.raises(ValueError, match=r"cannot evaluate FourierConv\(2\)"):
        ino.InfiniteNO(local() >> ino.FourierConv(2), F, GRID, solver="inducing")


def test_a_symmetry_that_cancels_most_of_the_variance_leaves_it_regular(rng):
    f, odd = rng.normal(size=(12, 8)), ino.Symmetry(inputs=-1, outputs=-1)
    kernel = (ino.Linear(1e-2) + ino.Bias(1e7)).equivariant(odd)
    operator = ino.InfiniteNO(kernel, f, ino.Grid(8), noise=1e-2, solver=ino.Inducing(40))
    np.testing.assert_allclose(
        operator.condition(f / 10).predict(f[:2]).mean, f[:2] / 10, atol=2e-3
    )
