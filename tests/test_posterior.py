"""`warm_nuts`, and what a `Posterior` does with a user's model."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC
from problems import GRID, NEW, F, U, close, joint, kernel, matches_normal, model
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, norm

import numpyro_ino as ino
from numpyro_ino.inference.laplace import smooth_importance

KEY = jax.random.key(0)
SAMPLES = {"variance": np.array([0.3, 3.0]), "noise": np.array([0.1, 0.4])}


@pytest.fixture(scope="module")
def posterior():
    return ino.Posterior.from_samples(model, SAMPLES, F, U, calibrate=False)


def test_warm_nuts_samples_a_badly_scaled_gaussian_at_once():
    root = np.array([[1e-3, 0], [5.0, 1.0]])

    def narrow():
        x = jnp.stack([numpyro.sample(name, dist.Normal(0, 100)) for name in "ba"])
        numpyro.factor("fit", dist.MultivariateNormal(jnp.ones(2), scale_tril=root).log_prob(x))

    mcmc = MCMC(
        ino.warm_nuts(narrow),
        num_warmup=50,
        num_samples=500,
        num_chains=2,
        progress_bar=False,
        chain_method="vectorized",
    )
    mcmc.run(KEY)
    draws = np.stack([mcmc.get_samples()[name] for name in "ba"], -1)
    np.testing.assert_allclose(np.cov(np.linalg.solve(root, (draws - 1).T)), np.eye(2), atol=0.3)
    assert mcmc.get_extra_fields()["num_steps"].mean() < 8


@pytest.mark.slow
def test_a_short_warm_up_gives_every_chain_about_the_same_step_size():
    sampler = ino.warm_nuts(lambda: numpyro.sample("x", dist.Gamma(3.0).expand([5])))
    options = {"num_chains": 20, "chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(sampler, num_warmup=50, num_samples=50, **options)
    mcmc.run(KEY)
    steps = mcmc.last_state.adapt_state.step_size
    assert steps.max() < 2 * steps.min()
    assert not mcmc.get_extra_fields()["diverging"].any()


def test_warm_nuts_warns_of_a_rival_optimum():
    def two_wells():
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal(0, 2)) ** 2, 0.1), obs=4.0)

    with pytest.warns(UserWarning, match="rival optimum"):
        ino.warm_nuts(two_wells)


@pytest.mark.slow
def test_nuts_matches_quadrature_and_feeds_arviz():
    u = np.asarray(ino.InfiniteNO(kernel(2.0), F, GRID, noise=0.2).sample(KEY))
    mcmc = MCMC(
        ino.warm_nuts(model, F, u),
        num_warmup=50,
        num_samples=200,
        num_chains=2,
        progress_bar=False,
        chain_method="sequential",
    )
    mcmc.run(KEY, F, u)
    posterior = ino.Posterior.from_mcmc(mcmc, F, u, calibrate=False)
    logs = np.stack(np.meshgrid(np.linspace(-3, 4, 25), np.linspace(-4, 0, 25)), -1).reshape(-1, 2)
    density = jax.lax.map(
        lambda x: ino.InfiniteNO(kernel(x[0]), F, GRID, noise=x[1]).log_prob(u), np.exp(logs)
    )
    weights = jax.nn.softmax(density + norm.logpdf(logs, [0, -1]).sum(1))
    draws = np.log([posterior.samples["variance"], posterior.samples["noise"]])
    assert (np.abs(draws.mean(1) - weights @ logs) < 0.3 * draws.std(1)).all()

    assert {"diverging", "energy", "lp", "n_steps"} <= set(posterior.idata.sample_stats.data_vars)
    table = posterior.summary()
    assert table["r_hat"].max() < 1.1
    loo = az.loo(posterior.idata)
    elpd = loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo
    likelihood = posterior.idata.log_likelihood["u"].values.reshape(400, 6)
    np.testing.assert_allclose(elpd, np.sum(np.log(400) - logsumexp(-likelihood, 0)), atol=1)


def test_predictions_mix_over_the_draws(posterior, rng):
    parts = [joint(kernel(v), F, U, NEW[:1], s) for v, s in zip(*SAMPLES.values(), strict=True)]
    means, covariances = map(np.array, zip(*parts, strict=True))
    prediction, stds = posterior.predict(NEW[0]), np.sqrt(np.diagonal(covariances, 0, 1, 2))
    covariance = covariances.mean(0) + np.cov(means.T, bias=True)
    close((prediction.mean, prediction.variance), (means.mean(0), np.diag(covariance)))
    for bound, share in zip(prediction.interval(0.9), (0.05, 0.95), strict=True):
        close(norm.cdf(bound, means, stds).mean(0), np.full(8, share), 1e-6)
    densities = [multivariate_normal(*part).logpdf(U[0]) for part in parts]
    close(prediction.log_prob(U[0]), logsumexp(densities) - np.log(2))
    draws = prediction.sample(KEY, (20_000,))
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.1 * covariance.max())
    row = rng.normal(size=8)
    expected = norm.pdf(0.3, means @ row, np.sqrt(covariances @ row @ row + 0.01)).mean()
    close(prediction.project(row[None], 0.1).log_prob(np.array([0.3])), np.log(expected))
    close(posterior.thin(1).predict(NEW[0]).mean, means[1])


def test_log_likelihood_is_each_draws_loo(posterior):
    expected = ino.InfiniteNO(kernel(3.0), F, GRID, noise=0.4).condition(U).loo()
    assert posterior.idata.log_likelihood["u"].dims == ("chain", "draw", "function")
    close(posterior.idata.log_likelihood["u"].values[0, 1], expected)


def test_loo_error_is_that_of_predicting_each_function_from_the_others(posterior):
    def held_out(i):
        f, u = np.delete(F, i, 0), np.delete(U, i, 0)
        draws = zip(*SAMPLES.values(), strict=True)
        return np.mean([joint(kernel(v), f, u, F[i : i + 1], s)[0] for v, s in draws], 0)

    errors = np.linalg.norm(U - list(map(held_out, range(6))), axis=1) / np.linalg.norm(U, axis=1)
    close(posterior.summary().loc["loo_error", "mean"], errors.mean())


@pytest.mark.slow
def test_predict_has_gradients_under_jit_and_reuses_its_factors(monkeypatch):
    fresh = ino.Posterior.from_samples(model, SAMPLES, F, U, calibrate=False)

    def density(f):
        return fresh.predict(f).project(np.eye(8)[:2], 0.1).log_prob(np.ones(2))

    both = jax.jit(jax.value_and_grad(density))
    up, down = (both(NEW[0] + h * NEW[1])[0] for h in (1e-5, -1e-5))
    expected, gradient = both(NEW[0])
    np.testing.assert_allclose(gradient @ NEW[1], (up - down) / 2e-5, rtol=1e-5)

    def factorise(*_):
        raise AssertionError("The data were factorised again.")

    # The factors were first needed under jit. With no program left to reuse, they still serve.
    monkeypatch.setattr(ino.Spectral, "factorise", factorise)
    jax.clear_caches()
    close(jax.jit(lambda f: density(f))(NEW[0]), expected)


def test_update_equals_conditioning_on_everything(posterior):
    first = ino.Posterior.from_samples(model, SAMPLES, F[:4], U[:4], calibrate=False)
    updated, whole = (
        first.update(F[4], U[4]).update(F[5:], U[5:]).predict(NEW),
        posterior.predict(NEW),
    )
    close((updated.mean, updated.std), (whole.mean, whole.std))
    unseen = posterior.update(NEW[:1], np.full((1, 8), np.nan)).predict(NEW)
    close((unseen.mean, unseen.std), (whole.mean, whole.std), 1e-7)


@pytest.mark.parametrize("solver", ["spectral", "dense", "inducing"])
@pytest.mark.slow(after=1)
def test_each_step_of_a_path_is_drawn_given_the_earlier_ones(solver):
    def fixed(f, u):
        numpyro.sample("u", ino.InfiniteNO(kernel(), f, GRID, noise=0.1, solver=solver), obs=u)

    posterior = ino.Posterior.from_samples(fixed, {}, F, U, calibrate=False)
    paths = np.asarray(posterior.rollout(NEW[:1], 3, key=KEY, count=3000))
    assert paths.shape == (3000, 1, 3, 8)

    @jax.jit
    @jax.vmap
    def whitened(path):
        f, u = jnp.concatenate([F, NEW[:1], path[:2]]), jnp.concatenate([U, path])
        covariance = kernel().covariance(f, f, GRID).reshape(72, 72) + 0.01 * jnp.eye(72)
        return jnp.linalg.solve(jnp.linalg.cholesky(covariance), u.ravel())[48:]

    assert matches_normal(whitened(paths[:, 0]), np.zeros(24), np.eye(24))


@pytest.mark.slow
def test_a_latent_operator_has_the_prior_and_predicts():
    def counts(f, y=None):
        rate = ino.sample_operator("log_rate", kernel(), f, GRID)
        numpyro.sample("y", dist.Poisson(jnp.exp(rate)).to_event(2), obs=y)

    draws = numpyro.infer.Predictive(counts, num_samples=4000, parallel=True)(KEY, F[:2])
    covariance = np.reshape(kernel().covariance(F[:2], F[:2], GRID), (16, 16))
    assert matches_normal(draws["log_rate"], np.zeros(16), covariance)
    white = {"log_rate_white": draws["log_rate_white"][:5]}
    posterior = ino.Posterior.from_samples(counts, white, F[:2], draws["y"][0], calibrate=False)
    close(posterior.predict(F[:2]).mean, draws["log_rate"][:5].mean(0), 1e-3)


def test_replay_refuses_what_it_cannot_predict_from():
    def scaled(f, u):
        weight = numpyro.sample("variance", dist.LogNormal())
        for name in "uv":
            numpyro.sample(name, ino.InfiniteNO(kernel(), weight * f, GRID, noise=0.1), obs=u)

    for arguments, options, message in [
        ((scaled, SAMPLES, F, U), {}, "site="),
        ((model, SAMPLES, F), {}, "Pass the observations"),
        ((model, {"noise": 0.1}, F, U), {}, "first axis of draws"),
    ]:
        with pytest.raises(ValueError, match=message):
            ino.Posterior.from_samples(*arguments, **options)


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_importance_smoothing_finds_a_pareto_tail(shape, rng):
    ratios = shape * rng.exponential(size=20_000)
    weights, estimate = smooth_importance(ratios)
    assert abs(estimate - shape) < 0.25
    body = ratios < np.quantile(ratios, 0.95)
    assert np.ptp((weights - ratios)[body]) < 1e-9 < 0.05 < np.ptp((weights - ratios)[~body])
    close(logsumexp(weights) + 1, 1.0)
