"""`InfiniteNO` as a NumPyro distribution, its predictions, and what it says of bad input."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, log_likelihood
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.util import log_density
from problems import GRID, NEW, F, U, close, joint, kernel, matches_normal, model
from scipy.stats import multivariate_normal, norm

import numpyro_ino as ino

KEY = jax.random.key(0)
WALLS = ino.Grid((4, 3), boundary=("dirichlet", "neumann"), points="both")


def prior(variance=1.0, **options):
    return ino.InfiniteNO(kernel(variance), F, GRID, **{"noise": 0.1} | options)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(
    ("grid", "solver"), [(GRID, "spectral"), (WALLS, "spectral"), (WALLS, "dense")]
)
def test_draws_have_the_covariance_and_meet_the_walls(grid, solver, rng):
    f, layers = (
        rng.normal(size=(2, *grid.shape)),
        ino.FourierConv(1, 0.1) >> ino.ReLU() >> ino.Linear(),
    )
    noise = np.array([0.1, 0.5]).reshape(2, *[1] * grid.ndim)
    operator = ino.InfiniteNO(layers, f, grid, noise=noise, loc=2.0, solver=solver)
    covariance = np.reshape(layers.covariance(f, f, grid), (f.size, -1))
    covariance = covariance + np.diag((noise**2 * grid.noise_factor).ravel())
    assert matches_normal(operator.sample(KEY, (20_000,)), operator.mean, covariance)
    close(operator.variance.ravel(), np.diag(covariance))
    assert (operator.mean == 2).all()


def test_draws_are_reparameterised_and_finite_without_noise():
    def energy(scale):
        repeated = ino.InfiniteNO(kernel() >> ino.Linear(scale), F[[0, 0, 1]], GRID)
        return jnp.sum(repeated.sample(KEY) ** 2)

    value, slope = jax.value_and_grad(energy)(2.0)
    assert 0 < value < np.inf
    np.testing.assert_allclose(slope, value / 2, rtol=1e-5)


def test_channels_with_their_own_noise_and_gaps_are_independent(rng):
    u, noise, observed = (
        rng.normal(size=(6, 8, 2)),
        np.array([0.1, 0.3]),
        rng.random((6, 8, 2)) > 0.1,
    )
    both = prior(noise=noise, observed=observed, out_channels=2)
    covariance, expected = np.reshape(kernel().covariance(F, F, GRID), (48, 48)), 0
    for values, kept, deviation in zip(
        u.reshape(48, 2).T, observed.reshape(48, 2).T, noise, strict=True
    ):
        marginal = (covariance + deviation**2 * np.eye(48))[np.ix_(kept, kept)]
        expected += multivariate_normal(cov=marginal).logpdf(values[kept])
    close(both.log_prob(u), expected)


def test_it_is_a_pytree_under_jit_vmap_and_scan():
    variances = np.array([0.5, 2.0])
    expected = np.array([prior(v).log_prob(U) for v in variances])
    close(jax.jit(lambda operator: operator.log_prob(U))(prior(0.5)), expected[0])
    close(jax.vmap(lambda v: prior(v).log_prob(U))(variances), expected)
    close(jax.vmap(prior)(variances).log_prob(U), expected)

    def scanned():
        scan(lambda _, v: (None, numpyro.sample("u", prior(v), obs=U)), None, variances)

    close(log_density(scanned, (), {}, {})[0], expected.sum())


@pytest.mark.slow
def test_predictive_log_likelihood_svi_and_vectorised_chains():
    draws = Predictive(model, num_samples=3)(KEY, F)
    assert draws.pop("u").shape == (3, 6, 8)
    expected = [
        prior(v, noise=s).log_prob(U)
        for v, s in zip(draws["variance"], draws["noise"], strict=True)
    ]
    close(log_likelihood(model, draws, F, U)["u"], np.array(expected))
    svi = SVI(model, AutoNormal(model), numpyro.optim.Adam(0.1), Trace_ELBO())
    fitted = svi.run(KEY, 100, F, U, progress_bar=False).params
    assert 0.6 < svi.guide.median(fitted)["noise"] < 1.3  # the outputs are white noise
    options = {"num_chains": 2, "chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(NUTS(model), num_warmup=30, num_samples=30, **options)
    mcmc.run(KEY, F, U)
    assert 0.6 < np.median(mcmc.get_samples()["noise"]) < 1.3


@pytest.mark.parametrize("activation", [ino.ReLU(), ino.Erf()], ids=repr)
def test_degenerate_inputs_give_finite_gradients(activation):
    f = np.stack([0 * F[0], 1 + 0 * F[0], F[0], F[0], -F[0], F[1]])

    def density(variance, f):
        layers = ino.FourierConv(2, variance) >> activation >> ino.Linear()
        return ino.InfiniteNO(layers, f, GRID, noise=0.1).log_prob(U)

    results = jax.jit(jax.value_and_grad(density, (0, 1)))(1.0, f)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(results))


@given(st.permutations(range(6)), st.integers(0, 7))
def test_the_density_ignores_the_functions_order_and_a_common_shift(order, shift):
    f, u = (np.roll(x[order], shift, 1) for x in (F, U))
    close(ino.InfiniteNO(kernel(), f, GRID, noise=0.1).log_prob(u), prior().log_prob(U))


@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, np.float32, np.int64, np.bool_, jnp.asarray]
)
def test_any_kind_of_array_is_accepted(convert):
    f, u = (F > 0) * 1.0, (U > 0) * 1.0
    actual, expected = (
        ino.InfiniteNO(kernel(), c(f), GRID, noise=0.1).log_prob(c(u)) for c in (convert, np.array)
    )
    close(actual, expected)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("solver", ["spectral", "dense"])
def test_a_prediction_is_the_conditional_gaussian(solver, rng):
    prediction = prior(solver=solver).condition(U).predict(NEW[0])
    mean, covariance = joint(kernel(), F, U, NEW[:1], 0.1)
    assert (prediction.batch_shape, prediction.event_shape) == ((), (8,))
    close(prediction.interval(0.8), norm(mean, np.sqrt(np.diag(covariance))).interval(0.8))
    assert matches_normal(prediction.sample(KEY, (20_000,)), mean, covariance)
    matrix = rng.normal(size=(3, 8))
    sensors = prediction.project(matrix, 0.2)
    close(sensors.mean, matrix @ mean)
    close(sensors.covariance_matrix, matrix @ covariance @ matrix.T + 0.04 * np.eye(3))


def test_a_prediction_does_not_depend_on_its_batch_or_on_chunks(monkeypatch):
    conditioned = prior().condition(U)
    alone, together = conditioned.predict(NEW[1]), conditioned.predict(NEW * [[1e3], [1], [0]])
    close((together.mean[1], together.std[1]), (alone.mean, alone.std))
    expected = conditioned.predict(NEW).mean
    monkeypatch.setattr(ino.distributions.query, "_CHUNK_ENTRIES", 40)
    close(conditioned.predict(NEW).mean, expected)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("solver", ["spectral", ino.Spectral(band=2)], ids=repr)
def test_loo_equals_conditioning_without_the_function(solver, monkeypatch):
    monkeypatch.setattr(ino.linalg.block_factors, "CHUNK_ENTRIES", 80)
    jax.clear_caches()
    rest = ino.InfiniteNO(kernel(), F[1:], GRID, noise=0.1, solver=solver).condition(U[1:])
    close(prior(solver=solver).condition(U).loo()[0], rest.predict(F[0]).log_prob(U[0]))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: ino.InfiniteNO(kernel(), np.ones((6, 2, 8)), GRID), "channels-first"),
        (lambda: ino.InfiniteNO(kernel(), F[:, :7], GRID), r"needs \(n, 8\)"),
        (lambda: ino.InfiniteNO(kernel(), F * np.inf, GRID), "inputs has 48 NaN or infinite"),
        (lambda: ino.InfiniteNO(ino.FourierConv(5), F, GRID), "more modes"),
        (lambda: ino.InfiniteNO(kernel() >> ino.ReLU(), F, GRID), r"Linear\(\)"),
        (lambda: ino.InfiniteNO(ino.Linear(), F, GRID, solver="spectral"), r"Linear\(\) keeps"),
        (
            lambda: ino.InfiniteNO(ino.Linear(), np.ones((10**4, 512)), ino.Grid(512)),
            "GB.*inducing",
        ),
        (lambda: ino.InfiniteNO(kernel(), F[[0] * 6], GRID).log_prob(U), "singular.*noise"),
        (lambda: ino.InfiniteNO(kernel(), F[[0] * 6], GRID).condition(U), "singular.*noise"),
        (lambda: prior().log_prob(U * np.nan), "observed="),
        (lambda: prior().log_prob(U[:5]), "one output function for each"),
        (lambda: prior(noise=-1), "standard deviation"),
        (lambda: prior(noise=np.ones(6)), r"noise\[:, None\]"),
        (lambda: prior(solver="fast"), "must be one of"),
        (lambda: prior(noise=np.ones((6, 1))).condition(U).predict(NEW), "Pass noise="),
        (lambda: prior().condition(U).predict(NEW, grid=ino.Grid(8)), "not on the domain"),
        (lambda: prior().condition(U).predict(NEW).interval(90), "between 0 and 1"),
        (lambda: prior().expand((6,)).log_prob(U), "plate"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_importing_changes_nothing():
    script = """
import os, jax
before = dict(os.environ), dict(jax.config.values)
import numpyro_ino as ino
assert before == (dict(os.environ), dict(jax.config.values))
assert not jax._src.xla_bridge.backends_are_initialized()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_float32_is_refused():
    operator = prior()
    conditioned = operator.condition(U)
    for action in (
        prior,
        lambda: operator.log_prob(U),
        lambda: operator.sample(KEY),
        lambda: conditioned.predict(NEW),
        conditioned.loo,
        lambda: ino.sample_operator("u", kernel(), F, GRID),
        lambda: ino.gradient_flow(kernel(), F, U, GRID),
        lambda: ino.warm_nuts(model, F, U),
    ):
        with jax.enable_x64(False), pytest.raises(RuntimeError, match=r"numpyro\.enable_x64"):
            action()


def test_a_traced_hyperparameter_out_of_range_has_no_density():
    density = jax.jit(lambda variance: prior(variance, noise=1.0).log_prob(U))
    assert density(-1e-3) == -np.inf < density(1e-3)
