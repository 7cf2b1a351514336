"""The sampler behind `fit` and `infer`, on posteriors that are known."""

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray
from scipy import stats

from numpyro_ino.inference.convergence import poor_mixing
from numpyro_ino.inference.modes import centre_of_mass, descend_from_each, starting_points
from numpyro_ino.inference.potential import Potential, Programs
from numpyro_ino.inference.sampler import USUAL_GRADIENTS, Sampler

PROGRAMS = Programs()
ROOT = np.linalg.cholesky(0.05 * np.eye(8) + 0.95) * np.geomspace(1e-3, 1, 8)[:, None]


def flat(size):
    return numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (size,)))


def correlated():
    numpyro.factor("density", -jnp.sum((np.linalg.inv(ROOT) @ (flat(8) - 1)) ** 2) / 2)


def funnel():
    x = flat(3)
    numpyro.factor("density", dist.Normal(0, jnp.exp(x[0])).log_prob(x[1:]).sum() - x[0] ** 2 / 2)


def edge():
    x = flat(2)
    numpyro.factor("density", jnp.where(x[0] < 0.5, -x @ x / 2, jnp.nan))


def run(model, seed=0, values=lambda x: {"x": x}, **options):
    potential = Potential.of(jax.tree_util.Partial(model), 0, PROGRAMS)
    mode, _ = centre_of_mass(potential, descend_from_each(potential, starting_points(potential, 2)))
    return Sampler(**options).run(potential, mode, np.random.default_rng(seed), values)


def assert_converged(chains):
    assert chains.failure is None
    draws = xarray.Dataset({"x": (("chain", "draw", "k"), chains.positions)})
    assert arviz.rhat(draws)["x"].max() <= 1.02
    assert arviz.ess(draws)["x"].min() >= 100
    assert chains.stats["diverging"].mean() <= 0.005


def test_a_correlated_normal_converges_cheaply_and_by_its_seed():
    seen = []

    def values(x):
        seen.append(x)
        return {"x": x, "nu": np.full(len(x), np.inf), "fixed": np.ones((len(x), 2, 2))}

    assert_converged(chains := run(correlated, values=values))
    z = (chains.positions - 1) @ np.linalg.inv(ROOT).T
    assert stats.kstest(z.ravel(), "norm").statistic < 0.04
    assert np.allclose(chains.stats["lp"], -np.sum(z**2, -1) / 2)
    assert chains.stats["n_steps"].sum() < USUAL_GRADIENTS / 2
    assert {x.shape for x in chains.stats.values()} == {z.shape[:2]}
    assert sum(map(len, seen)) == chains.stats["tree_depth"].size
    assert np.array_equal(run(correlated).positions, chains.positions)


def test_chains_are_extended_and_fail_at_too_small_a_limit():
    short, long = (run(correlated, num_samples=10, max_samples=most) for most in (20, 1000))
    assert "in 20 draws" in short.failure
    assert "fewer than 100 effective draws for x (" in short.failure
    assert "max_samples" in short.failure
    assert_converged(long)
    assert np.array_equal(long.positions[:, :20], short.positions)
    assert run(correlated, num_samples=3, max_samples=1).positions.shape == (2, 3, 8)


def test_a_single_chain_converges():
    chains = run(correlated, num_chains=1)
    assert chains.failure is None
    assert len(chains.positions) == 1


@pytest.mark.slow
def test_a_funnel_gets_smaller_steps():
    chains = run(funnel, target_accept_prob=0.5, num_samples=1000)
    assert_converged(chains)
    assert chains.stats["acceptance_rate"].mean() > 0.7
    assert stats.kstest(chains.positions[..., 0].ravel(), "norm").statistic < 0.1


@pytest.mark.slow
def test_divergences_that_no_step_avoids_end_in_failure():
    chains = run(edge, num_samples=50, max_samples=100)
    assert "diverged" in chains.failure
    assert chains.positions.shape[1] <= 100


def test_wells_drifts_and_stuck_chains_are_found_out():
    x = np.random.default_rng(0).normal(size=(2, 500, 1))
    assert poor_mixing(x, {"a": x}) is None
    apart = x + np.array([0, 20])[:, None, None]
    assert "R-hat is above 1.02 for b (1.8" in poor_mixing(x, {"a": x, "b": apart})
    assert "R-hat" in poor_mixing(x, {"a": x * np.array([1, 3])[:, None, None]})
    assert "R-hat" in poor_mixing(x[:1], {"a": apart.reshape(1, -1)[:, 1:]})
    assert "never moved" in poor_mixing(0 * x, {"a": 0 * x})


@pytest.mark.parametrize(
    "option",
    [
        {"num_warmup": -1},
        {"num_samples": 0},
        {"num_chains": 1.5},
        {"max_samples": None},
        {"target_accept_prob": 1},
        {"target_accept_prob": "high"},
    ],
)
def test_a_bad_setting_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Sampler(**option)
