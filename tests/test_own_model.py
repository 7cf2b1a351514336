"""A user's own model: means by draw, transformed outputs, calibration, Optax and SVI."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.distributions import transforms
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta, AutoLaplaceApproximation, AutoNormal
from problems import GRID, NEW, F, U, close, joint, kernel, model, smooth_pairs
from scipy import optimize, special, stats

import numpyro_ino as ino
from numpyro_ino.distributions.transforms import CURVES, Affine, Warp

REGION, NEW_REGION = np.array([0, 1, 1, 0, 1, 0]), np.array([1, 0, 1])
SAMPLES = {
    "slope": np.array([0.2, -0.5, 1.0]),
    "effect": np.array([[0.0, 1.0], [2.0, -1.0], [0.5, 0.5]]),
    "noise": np.array([0.2, 0.3, 0.5]),
}


def mean_of(s, f=NEW, region=NEW_REGION):
    return s["slope"] * f + s["effect"][region, None]


def regional(f, region, u=None):
    s = {"slope": numpyro.sample("slope", dist.Normal())}
    with numpyro.plate("region", 2):
        s["effect"] = numpyro.sample("effect", dist.Normal())
    noise = numpyro.sample("noise", dist.LogNormal())
    operator = ino.InfiniteNO(kernel(), f, GRID, noise=noise, loc=mean_of(s, f, region))
    numpyro.sample("u", operator, obs=u)


@pytest.fixture(scope="module")
def posterior():
    return ino.Posterior.from_samples(regional, SAMPLES, F, REGION, U, calibrate=False)


def test_means_and_noise_by_draw_give_the_mixture_of_each_draws_own(posterior):
    means, blocks = [], []
    for s in (dict(zip(SAMPLES, x, strict=True)) for x in zip(*SAMPLES.values(), strict=True)):
        mean, covariance = joint(kernel(), F, U - mean_of(s, F, REGION), NEW, s["noise"])
        means.append(mean.reshape(3, 8) + mean_of(s))
        own = np.einsum("iaib->iab", covariance.reshape(3, 8, 3, 8))
        blocks.append(own + 3 * s["noise"] ** 2 * np.eye(8))  # twice the noise
    means, variances = np.array(means), np.einsum("diaa->dia", blocks)
    prediction = posterior.predict(NEW, loc=mean_of, noise=lambda s: 2 * np.abs(s["noise"]))
    close((prediction.mean, prediction.variance), (means.mean(0), variances.mean(0) + means.var(0)))
    upper = prediction.interval(0.8)[1]
    close(stats.norm.cdf(upper, means, np.sqrt(variances)).mean(0), np.full((3, 8), 0.9))
    densities = [
        [stats.multivariate_normal.logpdf(*x) for x in zip(U[:3], mean, block, strict=True)]
        for mean, block in zip(means, blocks, strict=True)
    ]
    close(prediction.log_prob(U[:3]), special.logsumexp(densities, 0) - np.log(3))


def test_a_mean_by_draw_can_be_differentiated_and_can_update(posterior):
    def total(f):
        return posterior.predict(f, loc=lambda s: mean_of(s, f)).mean.sum()

    slope = jax.jit(jax.grad(total))(NEW).sum()
    close(slope, (total(NEW + 1e-5) - total(NEW - 1e-5)) / 2e-5, 1e-6)
    first = ino.Posterior.from_samples(regional, SAMPLES, F[:4], REGION[:4], U[:4], calibrate=False)
    updated = first.update(F[4:], U[4:], loc=lambda s: mean_of(s, F[4:], REGION[4:]))
    close(*(each.predict(NEW, loc=mean_of).mean for each in (updated, posterior)))
    with pytest.raises(KeyError, match=r"no site 'slop', only .*'slope'"):
        posterior.predict(NEW, loc=lambda s: s["slop"])
    with pytest.raises(ValueError, match=r"pass loc\[:, None\]"):
        posterior.predict(NEW, loc=lambda s: s["effect"][NEW_REGION])


def test_draws_that_share_a_process_may_differ_in_a_new_mean():
    def unused(f, u):
        numpyro.sample("new", dist.Normal())
        numpyro.sample("u", ino.InfiniteNO(kernel(), f, GRID, noise=0.3), obs=u)

    posterior = ino.Posterior.from_samples(
        unused, {"new": np.array([-9.0, 9.0])}, F, U, calibrate=False
    )
    plain, shifted = (posterior.predict(NEW, loc=x) for x in (None, lambda s: s["new"]))
    close((shifted.mean, shifted.variance), (plain.mean, plain.variance + 81))
    assert np.sum(shifted.sample(jax.random.key(0), (4,))[:, 0, 0] > 0) == 2


def transformed(steps, u, noise=0.3):
    def model(u):
        operator = ino.InfiniteNO(kernel(), F, GRID, noise=noise)
        numpyro.sample("u", dist.TransformedDistribution(operator, steps), obs=u)

    return ino.Posterior.from_samples(model, {}, u, calibrate=False)


def test_positive_outputs_are_log_normal(tmp_path):
    transformed(transforms.ExpTransform(), np.exp(U)).save(tmp_path / "positive.nc")
    posterior = ino.load(tmp_path / "positive.nc")
    mean, covariance = joint(kernel(), F, U, NEW[:1], 0.3)
    each = stats.lognorm(np.diag(covariance) ** 0.5, scale=np.exp(mean))
    prediction = posterior.predict(NEW[0])
    close((prediction.mean, prediction.std), (each.mean(), each.std()))
    close(prediction.interval(0.9), each.interval(0.9))
    density = stats.multivariate_normal.logpdf(U[0], mean, covariance) - U[0].sum()
    close(prediction.log_prob(np.exp(U[0])), density)
    assert prediction.log_prob(U[0]) == -np.inf
    rows, projected = F[:2], prediction.project(F[:2])
    expected = np.outer(each.mean(), each.mean()) * np.expm1(covariance)
    close(projected.mean, rows @ each.mean())
    close(projected.covariance_matrix, rows @ expected @ rows.T)
    samples = prediction.sample(jax.random.key(0), (500,))
    assert stats.kstest(each.cdf(samples)[:, 0], "uniform").pvalue > 0.01

    plain = transformed(transforms.IdentityTransform(), U)
    close(
        posterior.idata.log_likelihood["u"].values,
        plain.idata.log_likelihood["u"].values - U.sum(1),
    )
    close(posterior.idata.observed_data["u"].values, np.exp(U))
    first = [x.rollout(NEW, 1, key=jax.random.key(0), count=2) for x in (posterior, plain)]
    close(first[0], np.exp(first[1]))
    more = posterior.update(NEW, np.exp(NEW)), plain.update(NEW, NEW)
    close(more[0].predict(F).interval()[0], np.exp(more[1].predict(F).interval()[0]))
    with pytest.raises(ValueError, match="transform cannot produce"):
        posterior.update(NEW, NEW)


def test_a_chain_of_transforms_is_numpyros(rng):
    steps = [
        transforms.AffineTransform(0.3, rng.uniform(1, 2, 8)),
        transforms.SigmoidTransform(),
        transforms.AffineTransform(-1.0, 100.0),
    ]
    chain = transforms.ComposeTransform(steps)
    prediction = transformed(steps, chain(U)).predict(NEW[0])
    mean, covariance = joint(kernel(), F, U, NEW[:1], 0.3)
    expected = dist.TransformedDistribution(dist.MultivariateNormal(mean, covariance), steps)
    close(prediction.log_prob(chain(U)), expected.log_prob(chain(U)))
    samples = np.asarray(chain(rng.multivariate_normal(mean, covariance, 200_000)))
    close((prediction.mean, prediction.std), (samples.mean(0), samples.std(0)), 0.01)
    close(prediction.project(F[:2]).covariance_matrix, np.cov(F[:2] @ samples.T), 0.02)


@given(st.sampled_from(list(CURVES)), st.floats(-3, 3), st.floats(0.1, 3))
def test_every_curve_has_its_inverse_and_its_slope(curve, x, scale):
    warp = Warp(Affine(0.5, scale), curve, Affine(-2.0, 1 / scale))
    assert np.isclose(warp.inverse(warp(x)), x, atol=1e-7)
    assert np.isclose(np.exp(warp.log_slope(x)), (warp(x + 1e-5) - warp(x - 1e-5)) / 2e-5, 1e-4)


def test_values_that_a_transform_cannot_produce_are_refused():
    with pytest.raises(ValueError, match="0 under Exp"), numpyro.validation_enabled(False):
        transformed(transforms.ExpTransform(), U)


def test_calibration_mends_a_model_that_is_far_too_unsure():
    f, u, grid = smooth_pairs(140)

    def wide(f, u):
        numpyro.sample("u", ino.InfiniteNO(kernel(), f, grid, noise=1e-3), obs=u)

    options = {"calibrate": True, "groups": np.arange(40) // 2}
    posterior = ino.Posterior.from_samples(wide, {}, f[:40], u[:40], **options)
    bands = (posterior.predict(f[40:], calibrate=x).interval(0.9) for x in (False, True))
    before, after = (np.mean((low < u[40:]) & (u[40:] < high)) for low, high in bands)
    assert abs(after - 0.9) < 0.06 < abs(before - 0.9)
    assert posterior.calibration.noise_scale == 1  # the model fixed it


def energy(params):
    return -ino.InfiniteNO(params["kernel"], F, GRID, noise=params["noise"]).log_prob(U + 3 * F)


@pytest.mark.parametrize("optimiser", [optax.adam(0.2), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_optax_trains_a_kernel_to_the_optimum(optimiser):
    params = {"kernel": ino.MaternConv(0.1, np.inf, 1.0) + ino.Bias(0.0), "noise": 5.0}
    assert len(jax.tree.leaves(eqx.filter(params["kernel"], eqx.is_array))) == 4
    optimiser = ino.keep_positive(optimiser)

    def step(_, carry):
        value, gradient = jax.value_and_grad(energy)(carry[0])
        extra = {"value": value, "grad": gradient, "value_fn": energy}
        updates, state = optimiser.update(gradient, carry[1], carry[0], **extra)
        return optax.apply_updates(carry[0], updates), state

    params = jax.tree.map(lambda x: jnp.asarray(x, float), params)
    params, _ = jax.lax.fori_loop(0, 200, step, (params, optimiser.init(params)))
    lengthscale, nu, variance, bias, noise = jax.tree.leaves(params)
    assert (nu, bias) == (np.inf, 0)

    @jax.jit
    def by_logarithms(x):
        layers = ino.MaternConv(jnp.exp(x[0]), np.inf, jnp.exp(x[1]))
        return energy({"kernel": layers, "noise": jnp.exp(x[2])})

    best = optimize.minimize(by_logarithms, np.log([0.1, 1, 5]), method="Nelder-Mead").fun
    assert by_logarithms(np.log([lengthscale, variance, noise])) < best + 0.02


@pytest.mark.slow
def test_svi_leads_to_a_posterior():
    def with_param(f, u):
        slope = numpyro.param("slope", 0.0)
        noise = numpyro.sample("noise", dist.LogNormal(-1.0, 1.0))
        operator = ino.InfiniteNO(kernel(), f, GRID, noise=noise, loc=slope * f)
        numpyro.sample("u", operator, obs=u)

    svi = SVI(with_param, AutoNormal(with_param), optax.adam(0.1), Trace_ELBO())
    result = svi.run(jax.random.key(0), 150, F, U + 5 * F, progress_bar=False)
    posterior = ino.Posterior.from_svi(svi, result, F, U + 5 * F, num_samples=20, calibrate=False)
    assert (posterior.method, len(posterior)) == ("svi", 20)
    assert np.all(np.abs(posterior.samples["slope"] - 5) < 0.5)
    close(posterior.predict(NEW, loc=lambda s: s["slope"] * NEW).mean, 5 * NEW, 0.15)

    point = SVI(model, AutoDelta(model), optax.adam(0.1), Trace_ELBO())
    params = point.get_params(point.init(jax.random.key(0), F, U))
    samples = ino.Posterior.from_svi(point, params, F, U, calibrate=False).samples
    close(samples["noise"], params["noise_auto_loc"][None])


@pytest.mark.slow
def test_a_laplace_guide_gives_draws_with_the_posteriors_spread():
    def with_mean(f, u):
        loc = numpyro.sample("loc", dist.Normal())
        numpyro.sample("u", ino.InfiniteNO(kernel(), f, GRID, noise=0.5, loc=loc), obs=u)

    svi = SVI(with_mean, AutoLaplaceApproximation(with_mean), optax.adam(0.1), Trace_ELBO())
    result = svi.run(jax.random.key(0), 200, F, U, progress_bar=False)
    draws = ino.Posterior.from_svi(svi, result, F, U, num_samples=400, calibrate=False).samples[
        "loc"
    ]
    covariance = kernel().covariance(F, F, GRID).reshape(U.size, -1) + 0.25 * np.eye(U.size)
    close(draws.std(), (1 + np.linalg.inv(covariance).sum()) ** -0.5, 0.12)


def test_fit_trains_many_parameters_with_adam(monkeypatch):
    """Of 120 input channels, only the first matters."""
    monkeypatch.setattr("numpyro_ino.inference.search._ADAM_STEPS", 100)
    f, u, grid = smooth_pairs(30, 6)
    f = np.concatenate([f[..., None], np.random.default_rng(1).normal(size=(30, 6, 119))], -1)

    def prior():
        return ino.Scale(numpyro.param("weights", np.ones(120))) >> ino.FourierConv(3, 1.0)

    posterior = ino.fit(f, u, grid, prior=prior, method="map", calibrate=False, progress=False)
    weights = np.abs(posterior.samples["weights"][0])
    assert weights[0] > 3 * np.sort(weights)[-2]
    assert posterior.scores["custom"] < 0.4


def test_a_large_step_leaves_every_positive_hyperparameter_positive():
    layers = [ino.GraphConv([0.1, 0.2]), ino.LocalConv(0.1, 0.1, 1.5), ino.Residual(0.1, 1.5)]
    layers += [ino.MaternIntegral(0.1, 1.5, 1.0, 0.2, 2.5)]
    optimiser = ino.keep_positive(optax.sgd(5.0))
    updates, _ = optimiser.update(
        jax.tree.map(np.ones_like, layers), optimiser.init(layers), layers
    )
    assert all(np.all(x > 0) for x in jax.tree.leaves(optax.apply_updates(layers, updates)))
