"""`warm_nuts` where the curvature at the mode is a poor guide, and under NumPyro's options."""

import pickle
from functools import partial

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
from numpyro_ino.inference.tuned_nuts import WarmNUTS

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
@pytest.mark.slow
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


def skewed():
    """The logarithm of `a` has a long tail and a steep side."""
    numpyro.sample("a", dist.Exponential())
    b = numpyro.sample("b", dist.Normal())
    numpyro.sample("c", dist.Normal(b, 0.5).expand([2]).to_event(1))


@pytest.fixture(scope="module")
def tuned():
    """A function that gives the kernel for some options, with a skew. The pilot runs once."""
    kernel = ino.warm_nuts(skewed, starts=1)
    assert kernel.tuning.metric.skew.strength[0]
    return partial(WarmNUTS, skewed, kernel._latents, kernel.tuning)


def run(kernel, draws=1000, fields=(), **options):
    mcmc = numpyro.infer.MCMC(
        kernel, num_warmup=50, num_samples=draws, progress_bar=False, **options
    )
    mcmc.run(jax.random.key(0), extra_fields=fields)
    samples = mcmc.get_samples()
    assert stats.kstest(samples["a"], "expon").statistic < 0.08
    assert np.isclose(np.std(samples["c"] - samples["b"][:, None]), 0.5, atol=0.05)
    return mcmc


@pytest.mark.parametrize("chains", [1, 2])
@pytest.mark.slow(after=1)
def test_states_are_in_the_models_own_coordinates(tuned, chains):
    mcmc = run(tuned(), fields=("z.a", "z_grad"), num_chains=chains, chain_method="vectorized")
    (a, b, c), fields = (np.asarray(mcmc.get_samples()[k]) for k in "abc"), mcmc.get_extra_fields()
    density = np.log(a) - a + stats.norm.logpdf(b) + stats.norm.logpdf(c, b[:, None], 0.5).sum(1)
    assert np.allclose(fields["z.a"], np.log(a))
    assert np.allclose(fields["potential_energy"], -density)
    assert np.allclose(fields["z_grad"]["a"], a - 1)
    assert np.isclose(np.ravel(mcmc.last_state.z["a"])[-1], np.log(a[-1]))


@pytest.mark.slow
def test_it_is_the_inner_kernel_of_hmc_gibbs(tuned):
    def draw_b(rng_key, gibbs_sites, hmc_sites):
        return {"b": 4 * hmc_sites["c"].sum() / 9 + jax.random.normal(rng_key) / 3}

    mcmc = run(numpyro.infer.HMCGibbs(tuned(), draw_b, ["b"]), 3000)
    assert np.isclose(mcmc.get_samples()["b"].std(), 1, atol=0.15)


@pytest.mark.parametrize("dense_mass", [[("c", "b")], False])
@pytest.mark.slow(after=1)
def test_the_mass_matrix_has_the_blocks_that_are_asked_for(tuned, dense_mass):
    masses = run(tuned(dense_mass=dense_mass)).last_state.adapt_state.inverse_mass_matrix
    expected = {("c", "b"): (3, 3), ("a",): (1,)} if dense_mass else {("a", "b", "c"): (4,)}
    assert {names: x.shape for names, x in masses.items()} == expected
    if dense_mass:
        assert np.allclose(masses["c", "b"], 1 + np.diag([0.25, 0.25, 0]), atol=0.3)


def test_an_init_strategy_sets_the_start(tuned):
    strategy = numpyro.infer.init_to_value(values={"a": 7.0, "b": 3.0, "c": np.zeros(2)})
    start = tuned(init_strategy=strategy).init(jax.random.key(0), 10, None, (), {})
    assert np.allclose([start.z["a"], start.z["b"]], [np.log(7), 3])


@pytest.mark.slow
def test_a_prior_may_be_improper():
    def improper():
        a = numpyro.sample("a", dist.ImproperUniform(dist.constraints.positive, (), ()))
        b = numpyro.sample("b", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample("c", dist.Normal(b, 0.5).expand([2]).to_event(1))
        numpyro.factor("y", -a - (b / 100) ** 2 / 2)

    assert np.isclose(run(ino.warm_nuts(improper)).get_samples()["b"].std(), 100, rtol=0.15)
