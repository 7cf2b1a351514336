"""The solvers on meshes, against a Gaussian process in NumPy."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mesh_reference import square
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.stats import multivariate_normal

import numpyro_ino as ino
from numpyro_ino.domains.mesh.coarsening import coarsen
from numpyro_ino.kernels.windows import HermiteWindows
from numpyro_ino.solvers import Observations
from numpyro_ino.solvers.inducing.coarse import Level
from numpyro_ino.solvers.kronecker import truncated_factor
from numpyro_ino.solvers.paths import Path, advance

N, M, NOISE = 4, 25, 0.04
RNG = np.random.default_rng(0)
F, U = RNG.normal(size=(N + 1, M, 1)), RNG.normal(size=(N + 1, M, 2))
FREE = square(5, eigenpairs=6)
FIXED = square(5, eigenpairs=6, fixed=np.arange(M) < 5)
INSIDE = square(5, fixed="boundary").free
OTHER = ino.Mesh(RNG.uniform(0.05, 0.95, (7, 2)))
RESIDUAL = ino.Residual(0.3, 0.5, 0.2)
INTEGRAL = ino.MaternIntegral(0.4, 0.5, 30.0)
POOL = ino.MaternPool(0.4, 1.5, 30.0) >> ino.Linear()
LOCAL = ino.LocalConv(0.2, 0.3, 2.5) + ino.GraphConv([0, 0.3]) >> ino.Erf() >> ino.Linear()
ALL = np.ones((N, M), bool)
GAPS = ~np.isin(np.arange(N * M), [6, 31, 12, 88]).reshape(N, M) & (np.arange(M) < 22)
# These programs run once, on tiny arrays.
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def close(actual, expected, tolerance=1e-8):
    assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def observations(mesh, observed, noise=NOISE):
    kept = observed & mesh.free
    gaps = int((~kept & kept.any(0)).sum())
    return Observations(
        jnp.asarray(U[:N] * kept[..., None]),
        jnp.ones((1, 1)) * noise,
        observed,
        (~kept).sum().item(),
        gaps,
    )


def prior(kernel, mesh, residual, inputs=F):
    """The covariance of all the functions, `(n·m, n·m)`."""
    matrix = jit(lambda: kernel.operator(inputs, mesh, None, residual).matrix())()
    return np.asarray(matrix).reshape(len(inputs) * mesh.size, -1)


def conditional(matrix, kept, function, values=U):
    """The mean and covariance of one function, given the values that are `kept` `(N, m)`."""
    size, rows = kept.shape[1], np.flatnonzero(kept)
    own = np.arange(size) + function * size
    cross = matrix[np.ix_(rows, own)]
    gains = np.linalg.solve(matrix[np.ix_(rows, rows)] + NOISE * np.eye(len(rows)), cross)
    return gains.T @ values[:N][kept], matrix[np.ix_(own, own)] - cross.T @ gains


def density(values, covariance):
    noisy = covariance + NOISE * np.eye(len(covariance))
    return multivariate_normal(cov=noisy).logpdf(values.T)


def joint_answers(moments, values, kept):
    each, noise = moments.covariance, jnp.full((1, 1), NOISE)
    identity = jnp.eye(len(values))[None]
    return (
        moments.mean[0],
        moments.variance[0],
        each.marginal_log_prob(values[None], noise, kept)[0],
        each.sample(identity, noise)[0],
        each.project(identity, noise)[0],
    )


def check_joint(answers, mean, covariance, values, kept, free, tolerance=1e-8):
    noisy = covariance + NOISE * np.diag(free)
    expected = mean, np.diag(covariance), density(values[kept], covariance[kept][:, kept])
    for actual, wanted in zip(answers, expected, strict=False):
        close(actual, wanted, tolerance)
    close(answers[3] @ answers[3].T, noisy, tolerance)
    close(answers[4], noisy, tolerance)


CASES = {
    "fixed nodes": (ino.Kronecker(), INTEGRAL, FIXED, None, ALL),
    "an unobserved boundary": (ino.Kronecker(), INTEGRAL, FREE, RESIDUAL, ALL & INSIDE),
    "gaps": (ino.Kronecker(), INTEGRAL, FIXED, RESIDUAL, GAPS),
    "a constant, on few nodes": (ino.Kronecker(), POOL, FREE, RESIDUAL, ALL & (np.arange(M) < 4)),
    "every eigenpair": (ino.Kronecker(), INTEGRAL, square(5, fixed="boundary"), RESIDUAL, GAPS),
    "inducing": (ino.Inducing(), LOCAL, FIXED, RESIDUAL, GAPS),
}


@pytest.mark.slow(after=2)
@pytest.mark.parametrize("case", CASES)
def test_density_predictions_and_loo(case):
    solver, kernel, mesh, residual, observed = CASES[case]
    tolerance, kept, scored = 1e-6 if case == "inducing" else 1e-8, observed & mesh.free, INSIDE

    @jit
    def run(kernel):
        covariance, data = (
            kernel.operator(F[:N], mesh, None, residual),
            observations(mesh, observed),
        )
        factor = solver.factorise(covariance, data)
        here = factor.predict(covariance, F[N:], mesh, mesh, True)
        there = factor.predict(covariance, F[N:], mesh, OTHER, True)
        return (
            solver.log_prob(covariance, data),
            joint_answers(here, U[N], scored),
            (there.mean[0], there.variance[0], there.covariance.as_points().matrices[0]),
            factor.loo(covariance, data),
        )

    (log_prob, here, there, loo), matrix = run(kernel), prior(kernel, mesh, residual)
    rows = np.flatnonzero(kept)
    close(log_prob, density(U[:N][kept], matrix[rows][:, rows]).sum(), tolerance)
    mean, covariance = conditional(matrix, kept, N)
    check_joint(here, mean, covariance, U[N], scored, mesh.free, tolerance)
    stencil = mesh.stencil(OTHER)(np.eye(M), 0)
    moved = stencil @ covariance @ stencil.T
    for actual, expected in zip(there, (stencil @ mean, np.diag(moved), moved), strict=True):
        close(actual, expected, tolerance)
    for i, own in enumerate(kept):
        mean, covariance = conditional(matrix, kept & (np.arange(N) != i)[:, None], i)
        close(loo[i], density((U[i] - mean)[own], covariance[own][:, own]).sum(), tolerance)


def test_the_truncated_gradient_is_the_dense_one():
    def gradient(solver):
        def log_prob(kernel, residual, noise, scale):
            data = observations(FIXED, GAPS, noise)
            data = replace(data, residuals=scale * data.residuals)
            return solver.log_prob(kernel.operator(F[:N], FIXED, None, residual), data)

        arguments = jax.tree.map(float, (INTEGRAL, RESIDUAL, NOISE, 1))
        return jax.tree.leaves(jit(jax.grad(log_prob, (0, 1, 2, 3)))(*arguments))

    assert_allclose(gradient(ino.Kronecker()), gradient(ino.Dense()), rtol=1e-7)


def test_truncated_samples_and_imputations():
    solver, identity = ino.Kronecker(), np.eye(N * M).reshape(N, M, -1)
    matrix = prior(INTEGRAL, FIXED, RESIDUAL)[: N * M, : N * M]
    noisy = matrix + NOISE * np.diag(np.tile(FIXED.free, N))

    @jit
    def run(kernel):
        covariance = kernel.operator(F[:N], FIXED, None, RESIDUAL)
        factor = solver.factorise(covariance, observations(FIXED, GAPS))
        normals = jnp.pad(identity, ((0, 0), (0, 0), (1, 0)))[..., None].repeat(2, -1)
        filled = jax.vmap(factor.impute, 2)(normals)[..., 0].reshape(N * M + 1, -1)
        return solver.sample(covariance, jnp.full((1, 1), NOISE), identity), filled

    root, filled = run(INTEGRAL)
    close(np.einsum("ixk,jyk->ixjy", root, root).reshape(N * M, -1), noisy)
    kept = GAPS & FIXED.free
    rows, gaps = np.flatnonzero(kept), np.flatnonzero(~kept & kept.any(0))
    gains = np.linalg.solve(noisy[rows][:, rows], noisy[rows][:, gaps])
    close(filled[0, rows], U[:N, :, 0][kept])
    close(filled[0, gaps], gains.T @ U[:N, :, 0][kept])
    steps = (filled[1:] - filled[0])[:, gaps]
    close(steps.T @ steps, noisy[gaps][:, gaps] - noisy[gaps][:, rows] @ gains)


def path_root(solver, covariance, data, inputs):
    """The deviations of a path through `inputs`, for each unit vector of normal values."""
    steps, size = inputs.shape[:2]
    factor = solver.factorise(covariance, data)
    start = Path.start(covariance, factor, 2, jnp.zeros((factor.gap_count, 2)))
    paths = jax.tree.map(lambda x: x[None].repeat(steps * size, 0), start)

    def step(paths, item):
        k, new, normals = item
        new, noise = new[None].repeat(len(normals), 0), jnp.full(1, NOISE)
        return advance(paths, covariance, factor, k, new, noise, normals[..., None].repeat(2, -1))

    normals = jnp.eye(steps * size).reshape(-1, steps, size).swapaxes(0, 1)
    mean, variance, deviation = jax.lax.scan(step, paths, (jnp.arange(steps), inputs, normals))[1]
    return mean[:, 0], variance[:, 0], deviation[..., 0].mT.reshape(steps * size, -1)


def test_a_truncated_path_has_the_joint_posterior():
    inputs = np.concatenate([F, F[N:] / 2 + F[:1]])
    covariance = INTEGRAL.operator(F[:N], FIXED, None, RESIDUAL)
    data, matrix = observations(FIXED, ALL), prior(INTEGRAL, FIXED, RESIDUAL, inputs)
    mean, variance, root = jit(lambda x: path_root(ino.Kronecker(), x, data, inputs[N:]))(
        covariance
    )
    rows, new = np.flatnonzero(ALL & FIXED.free), slice(N * M, None)
    gains = np.linalg.solve(matrix[rows][:, rows] + NOISE * np.eye(len(rows)), matrix[rows, new])
    expected = matrix[new, new] - matrix[new, rows] @ gains
    close(mean.reshape(-1, 2), gains.T @ U[:N].reshape(-1, 2)[rows])
    close(variance.ravel(), np.diag(expected), 0.01)  # the residual's share is approximate
    close(root @ root.T, expected + NOISE * np.diag(np.tile(FIXED.free, 2)), 1e-7)


def test_a_large_other_mesh_keeps_the_exact_variances(monkeypatch):
    monkeypatch.setattr(truncated_factor, "DENSE_NODES", 1)

    @jit
    def run(covariance):
        factor = ino.Kronecker().factorise(covariance, observations(FIXED, ALL))
        return factor.predict(covariance, F[N:], FIXED, OTHER, True).covariance.as_points().matrices

    stencil = FIXED.stencil(OTHER)(np.eye(M), 0)
    covariance = conditional(prior(INTEGRAL, FIXED, None), ALL & FIXED.free, N)[1]
    close(
        np.diag(run(INTEGRAL.operator(F[:N], FIXED))[0]), np.diag(stencil @ covariance @ stencil.T)
    )


def test_noise_that_varies_takes_whole_matrices_or_is_refused():
    noise = np.linspace(0.1, 0.3, M)
    ours, dense = (
        ino.InfiniteNO(INTEGRAL, F[:N], FREE, noise=noise, solver=x) for x in ("auto", "dense")
    )
    assert ours.solver.name == "kronecker"
    close(ours.log_prob(U[:N, :, 0]), dense.log_prob(U[:N, :, 0]))
    large, inputs = ino.Mesh(np.linspace(0, 1, 300_000)), np.ones((2, 300_000))
    assert ino.InfiniteNO(INTEGRAL, inputs, large, noise=0.1).process.cost.density_bytes < 4e9
    with pytest.raises(MemoryError, match="Noise that varies between nodes"):
        ino.InfiniteNO(INTEGRAL, inputs, large, noise=1 + large.points[:, 0])


def test_windows_agree_whether_or_not_locations_share_their_node():
    rows, nodes = RNG.integers(N, size=150), RNG.integers(20, size=150) ** 2 % M

    def total(radius, count):
        features = HermiteWindows(FREE, radius).at(U, rows[:count], nodes[:count])
        return jnp.sum(jnp.sin(features[..., :60]))

    slope = jit(jax.value_and_grad(total), static_argnums=1)
    close(np.array(slope(0.2, 150)), np.array(slope(0.2, 60)))


def prolongation(coarsening):
    _, nodes, sources, shares = coarsening
    return np.einsum("xk,xkc->xc", shares, sources[..., None] == np.arange(len(nodes)))


def test_coarsening_reproduces_lines_whatever_the_numbering():
    mesh = square(20, fixed=np.arange(400) == 210)
    ours, order = coarsen(mesh, 60), RNG.permutation(400)
    matrix = prolongation(ours)
    assert matrix.min() >= 0
    assert {0, 19, 210, 380, 399} <= set(ours.nodes)
    close(matrix[ours.nodes], np.eye(60))
    close(matrix @ ours.mesh.points, mesh.points, 0.01)
    assert np.median(np.abs(matrix @ ours.mesh.points - mesh.points)) < 1e-9
    close(ours.mesh.volume, 1)
    assert_allclose(ours.mesh.padded().eigenpairs().values[1:3], np.pi**2, rtol=0.1)
    shuffled = ino.Mesh(mesh.points[order], np.argsort(order)[mesh.cells], fixed=mesh.fixed[order])
    close(prolongation(coarsen(shuffled, 60)), matrix[order])


def test_coarsening_a_graph_keeps_its_parts_apart():
    part = sparse.random_array((40, 40), density=0.1, rng=0) + sparse.eye_array(40, k=1)
    adjacency = sparse.block_diag([part + part.T, (part + part.T)[:30, :30]]).toarray()
    ours, order = coarsen(ino.Mesh.from_graph(adjacency), 12), RNG.permutation(70)
    close(prolongation(ours) @ (ours.nodes < 40), np.arange(70) < 40)
    shuffled = coarsen(ino.Mesh.from_graph(adjacency[order][:, order]), 12)
    assert_array_equal(order[shuffled.nodes], ours.nodes)
    with pytest.raises(ValueError, match="more disconnected parts"):
        coarsen(ino.Mesh.from_graph(adjacency), 1)


@pytest.mark.slow
def test_the_coarse_level_conditions_on_its_nodes_and_interpolates():
    solver, kernel, level = ino.Inducing(coarse_nodes=12), LOCAL, Level(FIXED, 12)
    mesh, nodes = level.coarsening[:2]
    observed = ALL.copy()
    observed[1, nodes[mesh.free][0]] = observed[2, np.setdiff1d(np.arange(5, M), nodes)[0]] = False
    covariance = kernel.operator(F[:N], FIXED, None, RESIDUAL)
    assert "at 12 of the 25 nodes" in solver.describe(covariance)

    @jit
    def run(covariance):
        data = observations(FIXED, observed)
        factor = solver.factorise(covariance, data)
        here = factor.predict(covariance, F[N:], FIXED, FIXED, True)
        return (
            solver.log_prob(covariance, data),
            joint_answers(here, U[N], INSIDE),
            factor.predict(covariance, F[N:], FIXED, OTHER, False).mean[0],
            factor.left_out(covariance, data, None, False),
            factor.error,
        )

    log_prob, here, there, left_out, error = run(covariance)
    matrix = prolongation(level.coarsening)
    inputs = matrix.T * FIXED.weights @ F / mesh.weights[:, None]
    coarse, kept = prior(kernel, mesh, RESIDUAL, inputs), (observed & FIXED.free)[:, nodes]
    rows, values, matrix = np.flatnonzero(kept), U[:, nodes], matrix * FIXED.free[:, None]
    close(log_prob, density(values[:N][kept], coarse[rows][:, rows]).sum(), 1e-6)

    def interpolated(mean, covariance):
        variance = (matrix @ np.sqrt(np.diag(covariance))) ** 2 + error
        covariance = matrix @ covariance @ matrix.T
        return matrix @ mean, covariance + np.diag(variance - np.diag(covariance))

    mean, covariance = interpolated(*conditional(coarse, kept, N, values))
    check_joint(here, mean, covariance, U[N], INSIDE, FIXED.free, 1e-6)
    close(there, FIXED.stencil(OTHER)(mean, 0), 1e-6)
    assert not error[nodes].any()
    assert error.max() > 0.5
    for i in range(N):
        others = kept & (np.arange(N) != i)[:, None]
        mean, covariance = interpolated(*conditional(coarse, others, i, values))
        close(left_out.mean[i], mean, 1e-6)
        close(left_out.variance[i], np.diag(covariance), 1e-6)


def test_the_training_outputs_tell_a_wall_from_a_mask():
    mesh = square(12)
    x, observed = mesh.points[:, 0], np.tile(mesh.points[:, 0] > 0, (2, 1))
    covariance = ino.Linear().operator(np.ones((2, mesh.size, 1)), mesh)

    @jit
    def error(values):
        data = Observations((values * observed)[..., None], jnp.full((1, 1), 1e-12), observed)
        return ino.Inducing(10, coarse_nodes=30).factorise(covariance, data).error[observed[0]]

    assert error(x).max() < 1e-3
    assert error(np.ones_like(x)).max() < 1e-12
