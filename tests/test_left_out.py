"""Leaving functions out, and ignoring those that are not present, against brute force."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mesh_reference import square
from problems import close
from scipy.stats import multivariate_normal

import numpyro_ino as ino
from numpyro_ino.solvers.paths import Path, advance

N = 5
GROUPS, PRESENT = np.array([3, 0, 3, 1, 3]), np.array([True, True, False, True, True])
LINE, ENDS = ino.Grid(6, 2.0), ino.Grid(6, 2.0, points="both")
WALLS = ino.Grid((4, 3), 3.0, boundary=("dirichlet", "neumann"), points="both")
MESH = square(4, eigenpairs=4, fixed=np.arange(16) < 2)
STATIONARY = ino.FourierConv(2, 0.2) + ino.Bias(0.1) >> ino.Erf() >> ino.Linear()
ODD = STATIONARY.equivariant(ino.Symmetry(flip=0, inputs=-1, outputs=-1))
INTEGRAL = ino.MaternIntegral(0.4, 0.5, 3.0)
LOCAL = ino.LocalConv(0.3, 0.5, 2.5) >> ino.Erf() >> ino.Linear()
RESIDUAL = ino.Residual(0.3, 0.5, 0.2)
# The solver, the kernel, the domain, the residual and the share of the values that is missing.
CASES = {
    "spectral, many gaps": ("spectral", STATIONARY, WALLS, RESIDUAL, 0.4),
    "truncated, gaps": ("kronecker", INTEGRAL, MESH, RESIDUAL, 0.05),
    "dense, gaps": ("dense", STATIONARY, ENDS, RESIDUAL, 0.2),
    "dense": ("dense", STATIONARY, WALLS, None, 0),
    "dense, symmetric": ("dense", ODD, LINE, None, 0.2),
    "spectral": ("spectral", STATIONARY, WALLS, RESIDUAL, 0),
    "spectral, few gaps": ("spectral", STATIONARY, ino.Grid(12, points="both"), None, 0.01),
    "band": (ino.Spectral(band=1), STATIONARY, ENDS, RESIDUAL, 0),
    "orbits": ("spectral", ODD, LINE, RESIDUAL, 0),
    "orbits, band": (ino.Spectral(band=1), ODD, LINE, None, 0),
    "kronecker": ("kronecker", INTEGRAL, ENDS, None, 0),
    "kronecker, dropped node": ("kronecker", INTEGRAL, LINE, RESIDUAL, 1e-9),
    "kronecker, gaps": ("kronecker", INTEGRAL, WALLS, RESIDUAL, 0.2),
    "truncated": ("kronecker", INTEGRAL, MESH, None, 0),
    "inducing": (ino.Inducing(8), LOCAL, ENDS, None, 0.2),
    "inducing, residual": (ino.Inducing(8), LOCAL, LINE, RESIDUAL, 0.2),
    "coarse": (ino.Inducing(12, coarse_nodes=9), LOCAL, MESH, RESIDUAL, 0.1),
}
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def problem(case, rows=slice(None), noise=0.2):
    """A process on some `rows` of the functions, and its outputs."""
    solver, kernel, domain, residual, share = CASES[case]
    rng = np.random.default_rng(0)
    f, u = rng.normal(size=(N, *domain.shape)), rng.normal(size=(N, *domain.shape, 2))
    observed = rng.random((N, domain.size)) >= share
    if share:
        observed[:, 4] = False  # a node that nobody sees
    if share > 1e-3:
        observed[:, 3] = ~PRESENT
    observed = observed.reshape(*f.shape, 1)[rows] if share else None
    options = {"observed": observed, "residual": residual, "solver": solver, "out_channels": 2}
    return ino.InfiniteNO(kernel, f[rows], domain, noise=noise, **options).process, u[rows]


def arrays(process, moments):
    """The mean, the variance, and the covariance between the free nodes, for each channel set."""
    free = np.flatnonzero(process.domain.free)
    matrices = jax.vmap(lambda x: x.as_points().matrices)(moments.covariance)
    return moments.mean, moments.variance, matrices[:, :, free][..., free]


@jit
def left_out(process, u, groups):
    return arrays(process, process.left_out(process.factorise(u), u, groups, joint=True))


@jit
def refitted(process, u, present):
    """The predictions at the training inputs, given the functions that are `present`."""
    domain, factors = process.domain, replace(process, present=present).factorise(u)
    predict = lambda covariance, x: x.predict(covariance, process.inputs, domain, domain, True)  # noqa: E731
    return arrays(process, process.map_sets(predict, factors))


def by_numpy(process, u):
    """As `refitted`, for the inducing solver: a linear model on its features, with its noise."""

    @jit
    def parts(process):
        factor = jax.tree.map(lambda x: x[0], process.factorise(u))
        covariance, rows = process.covariance, jnp.arange(process.covariance.size)
        features = factor.inducing.features(covariance, rows)[0]
        return features, factor.noise_variance, covariance.matrix(), covariance.residual_matrix()

    features, noise, prior, residual = map(np.asarray, parts(process))
    free, low_rank = process.domain.free, features.T @ features
    whole = low_rank + np.kron(np.eye(N), residual) + np.diag(noise)

    def given(present):
        at = np.flatnonzero(process.observed[..., 0] & free & present[:, None])
        gains = np.linalg.solve(whole[at][:, at], low_rank[at])
        taken = (low_rank[:, at] @ gains).reshape(prior.shape)
        matrices = np.einsum("ixiy->ixy", prior - taken)
        mean = (gains.T @ u.reshape(-1, 2)[at]).reshape(u.shape)
        return mean[None], np.einsum("ixx->ix", matrices)[None], matrices[:, free][None, ..., free]

    return given


def check(process, u, given, groups):
    actual, labels = left_out(process, u, groups), np.arange(N) if groups is None else groups
    assert all(np.isfinite(x).all() for x in actual)
    for i in np.flatnonzero(process.present):
        expected = given(process.present & (labels != labels[i]))
        close([x[:, i] for x in actual], [x[:, i] for x in expected], 1e-7)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("case", [x for x in CASES if x != "coarse"])
def test_left_out_is_the_prediction_from_the_other_groups(case):
    process, u = problem(case)
    process = replace(process, present=PRESENT)
    given = by_numpy(process, u) if "inducing" in case else partial(refitted, process, u)
    for groups in (None, GROUPS):
        check(process, u, given, groups)


@pytest.mark.slow
def test_the_dense_solver_need_not_know_the_number_of_gaps():
    process, u = problem("dense, gaps")
    unknown = replace(process, missing=None, scattered=None, kept=None)
    close(left_out(unknown, u, GROUPS), left_out(process, u, GROUPS))


@pytest.mark.slow
def test_the_coarse_level_leaves_out_groups_of_one_as_it_does_functions():
    process, u = problem("coarse")
    close(left_out(process, u, np.arange(N)[::-1]), left_out(process, u, None), 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["spectral, many gaps", "kronecker, gaps", "dense, gaps"])
def test_each_channel_set_is_left_out_with_its_own_noise(case):
    process, u = problem(case, noise=np.array([0.1, 0.3]))
    process = replace(process, present=np.ones(N, bool))
    check(process, u, partial(refitted, process, u), GROUPS)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("case", ["inducing", *(x for x in CASES if x != "inducing")])
def test_functions_that_are_not_present_have_no_effect(case):
    @jit
    def answers(process, u):
        covariance, domain, new = process.covariance, process.domain, process.inputs[:1] / 2
        factor = jax.tree.map(lambda x: x[0], process.factorise(u))
        start = Path.start(covariance, factor, 1, jnp.zeros((factor.gap_count, 2)))
        paths = jax.tree.map(lambda x: x[None], start)
        step = advance(
            paths, covariance, factor, 0, new, jnp.full(1, 0.04), u[:1].reshape(1, -1, 2)
        )[1]
        return factor.predict(covariance, new, domain, domain, False), step[:2]

    process, u = problem(case)
    u[~PRESENT] = np.nan
    close(answers(replace(process, present=PRESENT), u), answers(*problem(case, PRESENT)), 1e-7)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("case", ["truncated, gaps", "spectral, few gaps", "dense, gaps"])
def test_a_mask_for_each_function_gives_loo(case):
    process, u = problem(case)
    kept = process.observed[..., 0] & process.domain.free

    @jit
    def run(process):
        factors = process.factorise(u)
        moments = jax.tree.map(lambda x: x[0], process.left_out(factors, u, joint=True))
        each, errors = moments.covariance, u - moments.mean
        scores = each.marginal_log_prob(errors, jnp.full((1, 1), 0.04), kept).sum(1)
        return process.loo(factors, u), scores, errors, each.as_points().matrices

    loo, scores, errors, matrices = run(process)
    expected = [
        multivariate_normal(cov=x[at][:, at] + 0.04 * np.eye(at.sum())).logpdf(e[at].T).sum()
        for x, e, at in zip(np.asarray(matrices), np.asarray(errors), kept, strict=True)
    ]
    close([loo, scores], [np.array(expected)] * 2)


@pytest.mark.parametrize(
    ("solver", "kernel", "domain", "exact"),
    [
        (ino.Spectral(band=2), STATIONARY, LINE, False),
        (ino.Spectral(band=3), STATIONARY, LINE, True),
        (ino.Spectral(band=2), ODD, LINE, False),
        ("auto", INTEGRAL, MESH, False),
        ("kronecker", INTEGRAL, MESH, False),
        ("auto", INTEGRAL, square(4), True),
    ],
)
def test_a_solver_that_truncates_says_so(solver, kernel, domain, exact):
    prior = ino.InfiniteNO(kernel, np.ones((2, domain.size)), domain, noise=0.1, solver=solver)
    assert prior.solver.exact is exact
    sentence = prior.solver.describe(prior.process.covariance)
    assert ("is exact" if exact else "is approximate") in sentence
