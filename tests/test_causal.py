"""`CausalConv` and its solvers, against sums over the lags that are written out."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import gammaln, kve
from scipy.stats import multivariate_normal

import numpyro_ino as ino
from numpyro_ino.inference.compressed import Summed
from numpyro_ino.inference.models import Bound
from numpyro_ino.inference.search import Problem
from numpyro_ino.kernels import matern

STEP = 0.25


def time(points, start=0.0):
    return ino.Grid.from_coordinates(start + STEP * np.arange(points), boundary="open")


def bessel_matern(distance, lengthscale, nu):
    if nu == np.inf:
        return np.exp(-0.5 * (distance / lengthscale) ** 2)
    z = np.maximum(np.sqrt(2 * nu) * distance / lengthscale, 1e-6)
    values = np.exp((1 - nu) * np.log(2) - gammaln(nu) + nu * np.log(z) - z) * kve(nu, z)
    return np.where(distance > 0, values, 1)


def filtered(c, memory, lengthscale, nu, variance=1.0):
    """The layer's formula, for a covariance `(n, m, n, m)`."""
    lags = STEP * np.arange(points := c.shape[1])
    window = (1 - np.exp(-STEP / memory)) * np.exp(-lags / memory)
    weights = np.outer(window, window) * bessel_matern(abs(lags[:, None] - lags), lengthscale, nu)
    shifts = np.array([np.eye(points, k=-a) for a in range(points)])
    return variance * np.einsum("ab,axz,izjw,byw->ixjy", weights, shifts, c, shifts, optimize=True)


def erf(c):
    scale = np.sqrt(0.5 + np.einsum("ixix->ix", c))
    return 2 / np.pi * np.arcsin(c / np.multiply.outer(scale, scale))


def of_inputs(f, weights=1.0):
    return np.einsum("ixc,jyc->ixjy", f * weights, f * weights) / f.shape[-1]


CONV, OTHER = ino.CausalConv(0.7, 0.4, 1.3, 2.0), ino.CausalConv(0.2, 0.9, np.inf)
SCALE = np.array([1.5, 0.5])
KERNELS = {
    "linear": (
        (ino.Scale(SCALE) >> CONV) + OTHER + ino.Linear(0.1) + ino.Bias(0.3),
        lambda f: (
            filtered(of_inputs(f, SCALE), 0.7, 0.4, 1.3, 2.0)
            + filtered(of_inputs(f), 0.2, 0.9, np.inf)
            + 0.1 * of_inputs(f)
            + 0.3
        ),
    ),
    "shallow": (
        (CONV + ino.Bias(0.1) >> ino.Erf() >> ino.Linear()) + OTHER,
        lambda f: (
            erf(filtered(of_inputs(f), 0.7, 0.4, 1.3, 2.0) + 0.1)
            + filtered(of_inputs(f), 0.2, 0.9, np.inf)
        ),
    ),
    "deep": (
        CONV + ino.Bias(0.1) >> ino.Erf() >> OTHER,
        lambda f: filtered(erf(filtered(of_inputs(f), 0.7, 0.4, 1.3, 2.0) + 0.1), 0.2, 0.9, np.inf),
    ),
}
RNG = np.random.default_rng(0)
F, U = RNG.normal(size=(6, 14, 2)), RNG.normal(size=(4, 9))
TRAIN = F[:4, :9]


def test_the_worked_values():
    x = 2 * np.pi * np.arange(8) / 8
    f = np.stack([1 + np.cos(x), 0.5 + np.sin(x) + 0.5 * np.cos(2 * x) + 0.25 * np.cos(4 * x)])
    grid, layer = ino.Grid.from_coordinates(x, boundary="open"), ino.CausalConv(1.5, 0.8, 1.5)
    for kernel, expected in (
        (layer, [0.25960955, 0.47588059, 0.11232379]),
        (layer + ino.Bias(0.1) >> ino.Erf() >> layer, [0.04565411, 0.06938082, 0.07683932]),
    ):
        c = kernel.covariance(f, f, grid)
        np.testing.assert_allclose(
            [c[1, 0, 1, 0], c[0, 1, 1, 0], c[0, 5, 1, 3]], expected, atol=1e-8
        )


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.floats(-2.5, 3.5), st.floats(-4, 6))
def test_the_matern_correlation_equals_the_bessel_function(log_nu, log_lengthscale):
    distances, nu, lengthscale = np.arange(40.0), np.exp(log_nu), np.exp(log_lengthscale)
    expected = bessel_matern(distances, lengthscale, nu)
    np.testing.assert_allclose(matern.correlation(distances, lengthscale, nu), expected, atol=1e-11)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(
    ("name", "solver", "points"),
    [
        ("linear", "weights", 14),
        ("linear", "weights", 5),
        ("shallow", "inducing", 14),
        ("deep", "dense", 14),
        ("deep", "inducing", 9),
    ],
)
def test_each_solver_equals_a_dense_computation_on_a_record_of_any_length(name, solver, points):
    kernel, reference = KERNELS[name]
    seen, whole = np.random.default_rng(1).random(U.shape) > 0.2, reference(F)
    among = whole[:4, :9, :4, :9][seen][:, seen] + 0.09 * np.eye(seen.sum())
    cross = whole[4:, :points, :4, :9].reshape(-1, 4, 9)[:, seen]
    posterior = whole[4:, :points, 4:, :points].reshape(2 * points, -1)
    posterior = posterior - cross @ np.linalg.solve(among, cross.T)

    prior = ino.InfiniteNO(kernel, TRAIN, time(9), noise=0.3, observed=seen, solver=solver)
    expected = multivariate_normal(cov=among).logpdf(U[seen])
    np.testing.assert_allclose(prior.log_prob(U), expected, rtol=1e-10)
    prediction = prior.condition(U).predict(F[4:, :points], grid=time(points, start=7.0))
    mean = (cross @ np.linalg.solve(among, U[seen])).reshape(2, -1)
    variance = np.diag(posterior).reshape(2, -1) + 0.09
    np.testing.assert_allclose(prediction.mean, mean, atol=1e-8)
    np.testing.assert_allclose(prediction.variance, variance, atol=1e-8)
    difference = variance.sum(0) - 2 * np.diag(posterior, points)
    np.testing.assert_allclose(prediction.contrast([1, -1]).variance, difference, atol=1e-8)


def test_the_weights_solver_is_chosen_and_agrees_with_the_dense_one():
    noise = np.random.default_rng(2).uniform(0.1, 0.5, U.shape)

    def density(values, solver, noise):
        kernel = ino.CausalConv(*values[:3]) + ino.Bias(0.2)
        return ino.InfiniteNO(kernel, TRAIN, time(9), noise=values[3] * noise, solver=solver)

    values = jnp.array([0.7, 0.4, 1.3, 0.8])
    ours, theirs = (density(values, x, noise) for x in ("auto", "dense"))
    assert ours.solver == ino.Weights()
    np.testing.assert_allclose(ours.condition(U).loo(), theirs.condition(U).loo(), rtol=1e-8)
    for each in (noise, 0.3):
        slopes = (
            jax.jit(jax.grad(lambda x, s=s, e=each: density(x, s, e).log_prob(U)))(values)
            for s in ("weights", "dense")
        )
        np.testing.assert_allclose(*slopes, rtol=1e-7)
    root = np.asarray(ours.process.sample(np.eye(36).reshape(4, 9, 1, 36))).reshape(36, 36)
    expected = filtered(of_inputs(TRAIN), 0.7, 0.4, 1.3).reshape(36, 36) + 0.2
    expected += np.diag(0.64 * noise.ravel() ** 2)
    np.testing.assert_allclose(root @ root.T, expected, atol=1e-10)


def test_a_smooth_filter_of_smooth_exact_data_has_a_true_gradient():
    steps, rng = np.linspace(0, 1, 60), np.random.default_rng(0)
    inputs = rng.normal(size=(20, 6)) @ np.cos(np.pi * np.arange(6)[:, None] * steps)
    outputs, grid = np.cumsum(inputs, 1) / 30, ino.Grid(60, 1.0, boundary="open")

    @jax.jit
    def density(values):
        kernel = ino.CausalConv(*jnp.exp(values[:4]), lags=60) + ino.Bias()
        return ino.InfiniteNO(kernel, inputs + values[4], grid, noise=1e-3).log_prob(outputs)

    values = np.r_[np.log([0.5, 0.6, 4.0, 10.0]), 0]
    shifts = np.diag([1e-3] * 4 + [1e-4])
    slopes = [(density(values + x) - density(values - x)) / (2 * x.sum()) for x in shifts]
    np.testing.assert_allclose(jax.grad(density)(values), slopes, rtol=0.02)


def test_a_budget_changes_no_density_of_a_filter_with_gaps_and_two_noises():
    outputs = np.stack([U, U[::-1] + 1], -1)
    observed = np.abs(outputs) < 1.5

    def model():
        memory, noise = numpyro.sample("both", dist.LogNormal().expand([2]).to_event(1))
        kernel, noise = ino.CausalConv(memory, 0.4, 1.3), noise * np.array([1, 2])
        options = {"noise": noise, "observed": observed, "out_channels": 2, "solver": "weights"}
        numpyro.sample("u", ino.InfiniteNO(kernel, TRAIN, time(9), **options), obs=outputs)

    exact = Problem.of(Bound.of(model, (), {}), None, 0)
    cheap = exact.within(1.0)
    assert isinstance(cheap.potential.model.score, Summed)
    position = np.array([0.3, -1.0])
    for ours, theirs in zip(cheap.potential(position), exact.potential(position), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)


@pytest.mark.slow
def test_a_residual_a_sign_and_the_position_join_a_causal_kernel():
    kernel, reference = KERNELS["shallow"]
    residual = bessel_matern(STEP * abs(np.subtract.outer(*[np.arange(9)] * 2)), 0.6, 2.5)
    both = reference(np.concatenate([TRAIN, -TRAIN]))
    odd = (both[:4, :, :4] - both[:4, :, 4:]).reshape(36, 36) / 2
    expected = multivariate_normal(cov=odd + 0.4 * np.kron(np.eye(4), residual) + 0.09 * np.eye(36))
    kernel = kernel.equivariant(ino.Symmetry(inputs=-1, outputs=-1))
    for solver in ("dense", "inducing"):
        terms = {"noise": 0.3, "residual": ino.Residual(0.6, 2.5, 0.4), "solver": solver}
        prior = ino.InfiniteNO(kernel, TRAIN, time(9), **terms)
        np.testing.assert_allclose(prior.log_prob(U), expected.logpdf(U.ravel()), rtol=1e-10)
        mean = prior.condition(U).predict(np.stack([F[4, :9], -F[4, :9]])).mean
        np.testing.assert_allclose(mean[0], -mean[1], atol=1e-9)
    position = ino.Coordinates() >> ino.Linear()
    angles = np.pi * (np.arange(9) + 0.5) / 9
    expected = filtered(of_inputs(TRAIN), 0.2, 0.9, np.inf)
    expected += np.cos(angles[:, None] - angles)[:, None] / 2
    np.testing.assert_allclose(
        (OTHER + position).covariance(TRAIN, TRAIN, time(9)), expected, atol=1e-12
    )


def test_time_may_be_any_axis_of_a_grid():
    f = np.random.default_rng(3).normal(size=(2, 3, 6, 1))
    grid = ino.Grid((3, 6), (1.0, 6 * STEP), boundary=("periodic", "open"))
    expected = filtered(of_inputs(f.reshape(6, 6, 1)), 0.7, 0.4, 1.3).reshape(36, 36)
    kernel, u = ino.CausalConv(0.7, 0.4, 1.3, axis=1), f[..., 0] ** 2
    np.testing.assert_allclose(kernel.covariance(f, f, grid).reshape(36, 36), expected, atol=1e-12)
    density = multivariate_normal(cov=expected + 0.09 * np.eye(36)).logpdf(u.ravel())
    np.testing.assert_allclose(ino.InfiniteNO(kernel, f, grid, noise=0.3).log_prob(u), density)


@pytest.mark.slow
def test_wide_finite_operators_have_the_covariance_and_the_tangent_kernel():
    kernel, f, grid = KERNELS["deep"][0], TRAIN[:2], time(9)

    def draw(key, **options):
        return ino.FiniteNO(kernel, grid, 300, in_channels=2, key=key, **options)

    keys = jax.random.split(jax.random.key(0), 20)
    outputs = np.concatenate(jax.vmap(lambda key: draw(key, out_channels=200)(f))(keys), -1)
    expected = KERNELS["deep"][1](f)
    sampled = np.einsum("ixs,jys->ixjy", outputs, outputs) / outputs.shape[-1]
    assert np.abs(sampled - expected).max() < 0.08 * expected.max()

    def tangent(key):
        slopes = jax.tree.leaves(jax.jacrev(lambda x: x(f))(draw(key, parameterization="ntk")))
        flat = jnp.concatenate([x.reshape(18, -1) for x in slopes], 1)
        return flat @ flat.T

    expected = kernel.tangent().covariance(f, f, grid).reshape(18, 18)
    assert np.abs(jax.lax.map(tangent, keys).mean(0) - expected).max() < 0.05 * expected.max()
    shallow = KERNELS["shallow"][0].tangent()
    ours, theirs = (
        ino.InfiniteNO(shallow, TRAIN, grid, noise=0.3, solver=x).log_prob(U)
        for x in ("inducing", "dense")
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-10)


def test_a_long_record_drops_only_the_lags_that_do_not_count():
    f = np.random.default_rng(4).normal(size=(1, 20_000))
    u = np.convolve(f[0], np.exp(-np.arange(60) / 2))[None, :20_000]
    cut, longer = (
        ino.InfiniteNO(ino.CausalConv(0.5, 1.0, 1.5, 9.0, lags=lags), f, time(20_000), noise=0.1)
        for lags in (None, 200)
    )
    assert cut.kernel.lags == 64
    np.testing.assert_allclose(cut.log_prob(u), longer.log_prob(u), rtol=1e-8)
    assert cut.condition(u).predict(f).relative_error(u) < 1e-3


@pytest.mark.slow
def test_nuts_recovers_the_memory():
    f, grid = np.random.default_rng(5).normal(size=(6, 60)), time(60)
    u = ino.InfiniteNO(ino.CausalConv(1.0, 0.3, 1.5, 20.0), f, grid, noise=0.01)
    u = u.sample(jax.random.key(0))

    def model():
        names = ("memory", "lengthscale", "nu")
        values = [numpyro.sample(x, dist.LogNormal(-0.5, 1.0)) for x in names]
        numpyro.sample(
            "u", ino.InfiniteNO(ino.CausalConv(*values, 20.0), f, grid, noise=0.01), obs=u
        )

    posterior = ino.infer(model, progress=False)
    assert abs(np.median(posterior.samples["memory"]) - 1) < 0.25
    assert posterior.predict(np.ones((1, 150))).mean.shape == (1, 150)


@pytest.mark.parametrize(
    ("kernel", "grid", "message"),
    [
        (CONV, ino.Grid(9), "periodic"),
        (CONV, ino.Mesh(np.arange(9.0) ** 2), "evenly spaced time axis"),
        (CONV + ino.MaternConv(1.0, 1.5), time(9), "MaternConv.* reads the future"),
        (ino.CausalConv(1.0, 1.0, 1.5, axis=1), time(9), "axis 1"),
        (CONV.equivariant(ino.Symmetry(flip=0)), time(9), "change signs"),
    ],
)
def test_what_cannot_be_time_is_refused(kernel, grid, message):
    with pytest.raises(ValueError, match=message):
        ino.InfiniteNO(kernel, TRAIN, grid, noise=0.1)
