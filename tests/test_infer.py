"""`infer`, against a posterior that is known in closed form."""

import pickle
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from problems import GRID, NEW, F, U, close, kernel, smooth_pairs

import numpyro_ino as ino
from numpyro_ino.inference import laplace, search, shortcuts
from numpyro_ino.inference.modes import carried_on, descend


def with_a_mean(f, u, noise=0.5):
    loc = numpyro.sample("loc", dist.Normal())
    numpyro.sample("u", ino.InfiniteNO(kernel(), f, GRID, loc=loc, noise=noise), obs=u)


MODEL = jax.tree_util.Partial(with_a_mean, F, U + 1)


def exact(noise=0.5):
    covariance = kernel().covariance(F, F, GRID).reshape(U.size, -1) + noise**2 * np.eye(U.size)
    weights = np.linalg.inv(covariance).sum(0)
    return weights @ (U + 1).ravel() / (1 + weights.sum()), (1 + weights.sum()) ** -0.5


@pytest.mark.parametrize(("method", "chains"), [("nuts", 2), ("nuts", 1), ("laplace", 1)])
def test_it_finds_the_posterior(method, chains):
    posterior = ino.infer(MODEL, method=method, num_chains=chains, num_samples=200, progress=False)
    (mean, std), draws = exact(), posterior.samples["loc"]
    assert (posterior.method, posterior.idata.posterior.sizes["chain"]) == (method, chains)
    assert len(draws) >= 200 * chains
    assert abs(draws.mean() - mean) < 0.3 * std
    close(draws.std(), std, 0.2)
    assert posterior.calibration is not None


def test_a_slow_model_is_searched_on_a_part_of_the_data_and_ends_exact(monkeypatch):
    monkeypatch.setattr(search, "_SLOW", 0)
    monkeypatch.setattr(shortcuts, "_FEWEST_FUNCTIONS", 2)
    followed, follow = [], search.newton_mode
    monkeypatch.setattr(search, "newton_mode", lambda *x: followed.append(x[1]) or follow(*x))
    posterior = ino.infer(MODEL, method="laplace", num_samples=400, calibrate=False, progress=False)
    (mean, std), draws = exact(), posterior.samples["loc"]
    assert abs(followed[0].position[0] - mean) > 0.01 * std  # the part has another mode
    assert abs(draws.mean() - mean) < 0.2 * std
    close(draws.std(), std, 0.15)
    assert not any("Hyperparameters come" in note for note in posterior.notes)


def test_laplace_moves_to_a_heavier_mode_that_its_probes_find():
    def model():
        x = numpyro.sample("x", dist.Normal(0, 1))
        numpyro.factor("well", 30 * jnp.exp(-(((x - 2.6) / 0.5) ** 2) / 2))
        numpyro.sample("u", ino.InfiniteNO(kernel(), F, GRID, noise=0.3), obs=U)

    options = {"init_params": {"x": 0.0}, "calibrate": False, "progress": False}
    assert abs(ino.infer(model, method="map", **options).samples["x"][0]) < 0.1
    posterior = ino.infer(model, method="laplace", **options)
    x = np.linspace(-5, 5, 2001)
    weights = np.exp(30 * np.exp(-(((x - 2.6) / 0.5) ** 2) / 2) - x**2 / 2)
    assert abs(posterior.samples["x"].mean() - np.average(x, weights=weights)) < 0.03
    assert posterior.pareto_k < 0.7


def test_a_doubtful_k_is_estimated_again_from_more_draws_before_nuts_is_run(monkeypatch):
    monkeypatch.setattr(sys.modules["numpyro_ino.posterior.infer"], "_QUICK_FOR_NUTS", 0)
    sizes, smooth = [], laplace.smooth_importance

    def doubtful_at_first(ratios):
        sizes.append(len(ratios))
        return smooth(ratios)[0], 0.9 if len(sizes) == 1 else 0.4

    monkeypatch.setattr(laplace, "smooth_importance", doubtful_at_first)
    posterior = ino.infer(MODEL, method="auto", num_samples=100, calibrate=False, progress=False)
    assert (posterior.method, posterior.pareto_k, len(posterior)) == ("laplace", 0.4, 100)
    assert sizes == [100, 400]


def test_other_arguments_go_to_the_model_and_it_computes_in_float64():
    with jax.enable_x64(False):
        options = {"method": "map", "calibrate": False, "progress": False}
        posterior = ino.infer(with_a_mean, F, u=U + 1, noise=0.2, **options)
        mean = posterior.predict(NEW).mean
    close(posterior.samples["loc"][0], exact(0.2)[0], 1e-3)
    operator = ino.InfiniteNO(kernel(), F, GRID, loc=posterior.samples["loc"][0], noise=0.2)
    close(mean, operator.condition(U + 1).predict(NEW).mean)


def test_it_goes_on_until_the_chains_converge_or_raises_with_the_draws():
    short = {"num_samples": 10, "calibrate": False, "progress": False}
    summary = ino.infer(MODEL, **short).summary()
    assert summary["ess_bulk"]["loc"] >= 100
    assert summary["r_hat"]["loc"] <= 1.02
    with pytest.raises(ino.ConvergenceError, match=r"loc.*max_samples") as caught:
        ino.infer(MODEL, max_samples=20, **short)
    assert len(pickle.loads(pickle.dumps(caught.value)).posterior) == 40


@pytest.mark.slow
def test_a_public_prior_hides_its_angles_and_replays_from_its_samples():
    f, u, grid = smooth_pairs(40)

    def model(f, u):
        numpyro.sample("u", ino.priors.stationary(f, grid, scale=u.std()), obs=u)

    posterior = ino.infer(model, f[:24], u[:24], method="map", progress=False)
    assert list(posterior.summary().index) == [
        "bias",
        "gain",
        "lengthscale",
        "noise",
        "nu",
        "scale",
        "loo_error",
    ]
    assert posterior.predict(f[24:]).relative_error(u[24:]).mean() < 0.05
    again = ino.Posterior.from_samples(model, posterior.samples, f[:24], u[:24])
    close(again.predict(f[24:]).std, posterior.predict(f[24:]).std, 1e-4)


@pytest.mark.slow
def test_a_latent_operator_is_sampled_and_is_not_calibrated():
    def counts(f, y):
        rate = ino.sample_operator(
            "log_rate", kernel(numpyro.sample("variance", dist.LogNormal())), f, GRID
        )
        numpyro.sample("y", dist.Poisson(jax.numpy.exp(rate)), obs=y)

    posterior = ino.infer(counts, F[:3], np.ones((3, 8), int), progress=False)
    assert posterior.calibration is None
    assert np.abs(posterior.predict(NEW).mean).max() < 1
    with pytest.raises(ValueError, match="latent"):
        posterior.cross_validate()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((MODEL,), {"method": "vi"}, "method must be"),
        ((MODEL,), {"rough": True}, "needs method"),
        ((MODEL,), {"budget": 0}, "positive"),
        ((MODEL,), {"num_chains": 0}, "num_chains"),
        ((MODEL,), {"init_params": {"zzz": 1.0}}, "init_params has 'zzz'"),
        ((MODEL,), {"site": "v"}, "site="),
        ((MODEL,), {"groups": [0, 1]}, "one label per function"),
        ((with_a_mean, F, None), {}, "Pass the observations"),
        ((lambda: numpyro.sample("x", dist.Normal()),), {}, "no InfiniteNO"),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        ino.infer(*arguments, progress=False, **options)


def test_many_draws_share_one_copy_of_the_data(monkeypatch):
    monkeypatch.setattr(ino.inference.replay, "_BATCH", 1)
    f, u = np.random.default_rng(0).normal(size=(2, 200, 64))

    def model():
        loc = numpyro.sample("loc", dist.Normal())
        numpyro.sample("u", ino.InfiniteNO(kernel(), f, ino.Grid(64), loc=loc, noise=1), obs=u)

    def peak(draws):
        tracemalloc.start()
        ino.Posterior.from_samples(model, {"loc": np.linspace(0, 1, draws)}, calibrate=False)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(2) > peak(400) - 100 * (f.nbytes + u.nbytes)


def test_a_search_that_is_still_falling_fast_is_carried_on():
    class Valley:
        """A quadratic whose directions differ a thousandfold in their width."""

        size, width, curvature = 12, np.ones(12), np.geomspace(1e3, 1e9, 12)
        work, each = 0, staticmethod(map)

        def __call__(self, position):
            return self.curvature @ position**2 / 2, self.curvature * position

    stopped = descend(Valley(), np.ones(12), steps=20)
    assert stopped.energy > 100
    assert carried_on(Valley(), stopped, 20).energy < 0.1
