"""ArviZ's groups, and the checks that read them."""

import pickle

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray
from problems import GRID, NEW, F, U, close, joint, kernel, matches_normal
from scipy import stats

import numpyro_ino as ino

OLD = az.__version__.startswith("0.")
DAYS = np.datetime64("2020-01-01", "ns") + np.arange(8) * np.timedelta64(1, "D")
NAMES = {
    "dims": {"u": ["station", "day"]},
    "coords": {"station": list("abcdef"), "day": DAYS, "region": ["east", "west"]},
}


def model(u, solver="auto"):
    with numpyro.plate("region", 2):
        effect = numpyro.sample("effect", dist.Normal(3.0, 0.01))
    noise = numpyro.sample("noise", dist.Uniform(0.5, 0.501))
    options = {"noise": noise, "loc": effect[0], "observed": np.isfinite(u), "solver": solver}
    numpyro.sample("u", ino.InfiniteNO(kernel(), F, GRID, **options), obs=np.nan_to_num(u))


def at(noise, u=U, **options):
    samples = {"noise": np.asarray(noise), "effect": np.zeros((len(noise), 2))}
    with numpyro.validation_enabled(False):
        return ino.Posterior.from_samples(model, samples, u, calibrate=False, **options)


def left_out(i, noise):
    return joint(kernel(), np.delete(F, i, 0), np.delete(U, i, 0), F[i][None], noise)


@pytest.fixture(scope="module")
def posterior():
    return at(np.full(600, 0.5), **NAMES)


def test_replicates_follow_each_function_given_the_others(posterior):
    replicates = posterior.idata.posterior_predictive["u"]
    assert replicates.dims == ("chain", "draw", "station", "day")
    assert matches_normal(replicates.sel(station="c").values[0], *left_out(2, 0.5))


def test_prior_samples_follow_the_prior(posterior):
    idata = posterior.idata
    assert abs(idata.prior["effect"].sel(region="west").mean() - 3) < 0.01
    covariance = np.reshape(kernel().covariance(F, F, GRID), (48, 48)) + 0.25 * np.eye(48)
    assert matches_normal(idata.prior_predictive["u"].values[0], np.full(48, 3), covariance)


def test_the_pit_is_that_of_the_draws_weighted_without_each_function():
    pit, noises = at([0.8, 1.0]).loo_pit(), (0.8, 1.0)
    for i in range(len(F)):
        each = [left_out(i, noise) for noise in noises]
        weights = [1 / stats.multivariate_normal.pdf(U[i], *x) for x in each]
        below = [stats.norm.cdf(U[i], mean, np.diag(c) ** 0.5) for mean, c in each]
        close(pit[i].values, np.average(below, 0, weights))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("solver", ["auto", "inducing"])
@pytest.mark.slow(after=1)
def test_arvizs_own_checks_run_with_a_gap_and_agree(solver):
    u = np.where(np.arange(48).reshape(6, 8) == 3, np.nan, U)
    posterior = at(np.linspace(0.9, 1.0, 300), u, model_kwargs={"solver": solver})
    idata, exact = posterior.idata, posterior.loo_pit()
    assert (
        np.isnan(exact.values).sum() == np.isnan(idata.posterior_predictive["u"][0, 0]).sum() == 1
    )
    if OLD:
        az.plot_ppc(idata, num_pp_samples=3)
        az.plot_ppc(idata, group="prior", num_pp_samples=3)
        sampled = az.loo_pit(posterior.pit_idata, y="u")
    else:
        az.plot_ppc_dist(idata, num_samples=3)
        az.plot_ppc_dist(idata, group="prior_predictive", num_samples=3)
        sampled = az.loo_pit(posterior.pit_idata)["u"]
    plt.close("all")
    assert np.nanmax(np.abs(np.asarray(sampled) - exact.values)) < 0.15


def test_names_and_groups_survive_a_file_and_a_pickle(posterior, tmp_path):
    posterior = posterior.thin(3)
    posterior.save(path := tmp_path / "named.nc")
    for other in (ino.load(path), pickle.loads(pickle.dumps(posterior))):
        for group in ("posterior", "prior", "observed_data", "log_likelihood"):
            xarray.testing.assert_equal(other.idata[group], posterior.idata[group])
        assert np.array_equal(other.predict(NEW).to_xarray()["day"], DAYS)
    with xarray.open_datatree(path, engine="h5netcdf") as plain:
        for group in ("observed_data", "log_likelihood"):
            xarray.testing.assert_equal(plain[group]["u"], posterior.idata[group]["u"])
    posterior.save(path, log_likelihood=False)
    with xarray.open_datatree(path, engine="h5netcdf") as plain:
        assert "log_likelihood" not in plain


@pytest.mark.parametrize("name", ["x", "function"])
def test_a_site_may_have_the_name_of_an_axis(name):
    def named(u):
        numpyro.sample(name, ino.InfiniteNO(kernel(), F, GRID, noise=0.5), obs=u)

    observed = ino.Posterior.from_samples(named, {}, U, calibrate=False).idata.observed_data[name]
    assert f"{name}_dim" in observed.dims
    close(observed.values, U)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"dims": {"v": ["a"]}}, "names the site 'v'"),
        ({"dims": {"u": ["a"]}}, "list of 2 different names"),
        ({"coords": {"region": [1, 2, 3]}}, "'region' has length 2 in site 'effect', but 3"),
    ],
)
def test_names_that_do_not_fit_are_refused(names, message):
    with pytest.raises(ValueError, match=message):
        at([0.5], **names)
