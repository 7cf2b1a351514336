"""`warm_nuts` where the curvature at the mode is a poor guide."""

import pickle

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.diagnostics import effective_sample_size
from scipy import stats

import numpyro_ino as ino
from numpyro_ino.inference.skew import Skew

Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SIGMA = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def schools():
    """Its mode, in these coordinates, is at a scale far above the posterior's bulk."""
    scale = numpyro.sample("scale", dist.HalfCauchy(5.0))
    with numpyro.plate("school", 8):
        effect = numpyro.deterministic("effect", scale * numpyro.sample("z", dist.Normal()))
        numpyro.sample("y", dist.Normal(effect, SIGMA), obs=Y)


def wall():
    """The scale has a plateau below the measurements' own noise, and a wall above it."""
    scale = numpyro.sample("scale", dist.LogUniform(1e-4, 10.0))
    numpyro.factor("y", -200 * scale**2)


SCALES = np.geomspace(1e-4, 300, 4000)
LOG_DENSITIES = {
    schools: stats.halfcauchy.logpdf(SCALES, scale=5)
    + np.log(SCALES)
    + stats.norm.logpdf(Y, 0, np.hypot(SCALES[:, None], SIGMA)).sum(1),
    wall: -200 * SCALES**2,
}


@pytest.mark.parametrize("model", [schools, wall])
@pytest.mark.slow(after=1)
def test_a_scale_that_may_be_zero_matches_quadrature_and_mixes(model):
    options = {"num_chains": 2, "chain_method": "vectorized", "progress_bar": False}
    mcmc = numpyro.infer.MCMC(ino.warm_nuts(model), num_warmup=50, num_samples=1500, **options)
    mcmc.run(jax.random.key(0))
    samples, fields = mcmc.get_samples(True), mcmc.get_extra_fields(True)
    cdf = np.cumsum(np.exp(LOG_DENSITIES[model] - LOG_DENSITIES[model].max()))
    ranks = np.interp(samples["scale"], SCALES, cdf / cdf[-1])
    assert stats.kstest(ranks.ravel(), "uniform").statistic < 0.06
    assert fields["num_steps"].sum() / effective_sample_size(ranks) < 40
    steps = np.asarray(fields["adapt_state.step_size"])[:, -1]
    assert steps.max() / steps.min() < 1.2
    assert ("effect" in samples) == (model is schools)


@given(st.floats(-5, 5), st.floats(0.1, 3), st.floats(-1.5, 1.5))
def test_a_skew_has_its_inverse_and_its_derivatives(y, width, strength):
    skew = Skew(0.3, width, strength)
    (x, slope, bend), above, below = (skew(np.float64(y + h)) for h in (0, 1e-5, -1e-5))
    assert np.isclose(skew.inverse(x)[0], y, atol=1e-9)
    assert np.allclose(np.subtract(above, below)[:2] / 2e-5, (slope, bend), atol=1e-5)


def located(y):
    mean = numpyro.sample("mean", dist.Normal(0, 10).expand([4]).to_event(1))
    numpyro.sample("y", dist.Normal(mean).to_event(1), obs=y)


@pytest.mark.slow
def test_a_normal_posterior_takes_long_steps_in_the_data_of_each_run():
    sampler = ino.warm_nuts(located, np.zeros(4), starts=1)
    assert sampler.tuning.target_accept_prob == 0.8
    mcmc = numpyro.infer.MCMC(sampler, num_warmup=10, num_samples=1000, progress_bar=False)
    for y in (0.0, 3.0):
        mcmc.run(jax.random.key(0), np.full(4, y))
        draws, fields = mcmc.get_samples()["mean"], mcmc.get_extra_fields()
        assert np.allclose([draws.mean(), draws.std()], [y, 1], atol=0.08)
        assert fields["num_steps"].mean() < 4
        assert fields["accept_prob"].mean() > 0.78
    copy = pickle.loads(pickle.dumps(mcmc))
    assert np.array_equal(copy.get_samples()["mean"], draws)

    start = copy.sampler.init(jax.random.key(1), 10, {"mean": np.ones(4)}, (np.zeros(4),), {})
    assert np.isclose(start.potential_energy, -4 * stats.norm.logpdf(1, 0, [1, 10]).sum())
    assert np.allclose(start.z_grad["mean"], 1.01)
    with pytest.raises(RuntimeError, match="not finite at a chain's start"):
        mcmc.run(jax.random.key(0), np.zeros(4), init_params={"mean": np.full(4, 1e200)})


def test_a_target_that_is_given_is_kept():
    tuning = ino.warm_nuts(located, np.zeros(4), starts=1, target_accept_prob=0.98).tuning
    assert tuning.target_accept_prob == 0.98
    assert tuning.step_size < 0.7
