"""`fit`, from arrays to a surrogate. The problems are tiny: accuracy targets are benchmarks."""

import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st
from problems import close, smooth_pairs

import numpyro_ino as ino
from numpyro_ino.predictors import calibration
from numpyro_ino.preprocessing.bandwidth import bandwidth
from numpyro_ino.preprocessing.folds import Folds

F, U, GRID = smooth_pairs(60)
N = 24
KEY = jax.random.key(0)


def quick_prior():
    variance = numpyro.sample("variance", dist.LogNormal(-2.0, 1.0))
    return ino.FourierConv(2, variance) + ino.Bias(0.5) >> ino.Erf() >> ino.Linear(10.0)


def fit(f=F[:N], u=U[:N], grid=GRID, **options):
    return ino.fit(
        f, u, grid, **{"method": "map", "prior": quick_prior, "progress": False} | options
    )


def error(prediction, truth):
    return np.std(prediction.mean - truth) / np.std(truth)


def coverage(prediction, truth):
    lower, upper = prediction.interval(0.9)
    return np.mean((lower <= truth) & (truth <= upper))


@pytest.fixture(scope="module")
def fitted():
    return fit(prior="stationary")


def test_the_default_prior_learns_and_knows_its_error(fitted):
    prediction = fitted.predict(F[N:])
    assert error(prediction, U[N:]) < 0.05
    assert 0.75 < coverage(prediction, U[N:]) < 0.99
    held_out = np.mean(
        np.linalg.norm(prediction.mean - U[N:], axis=1) / np.linalg.norm(U[N:], axis=1)
    )
    assert 0.4 < fitted.summary().loc["loo_error", "mean"] / held_out < 2.5
    close(prediction.relative_error(U[N:]).mean(), held_out)
    for truth, message in ((U[:3], "has shape"), (0 * U[N:], "no relative error")):
        with pytest.raises(ValueError, match=message):
            prediction.relative_error(truth)
    raw = fitted.predict(F[N:], calibrate=False)
    close(raw.mean, prediction.mean)
    assert np.ptp(raw.std, axis=1).max() < 1e-9 < np.ptp(prediction.std, axis=1).min()


def test_units_change_nothing_else_even_when_jax_is_in_float32(fitted):
    with jax.enable_x64(False):
        other = fit(
            1e6 * F[:N] - 3e6, 1e-6 * U[:N] + 1, ino.Grid(12, length=300.0), prior="stationary"
        )
        prediction = other.predict(1e6 * F[N:] - 3e6)
        mean, std = prediction.mean, prediction.std
        likelihood = other.idata.log_likelihood["outputs"].values
        assert not jax.config.jax_enable_x64
        with pytest.raises(RuntimeError, match="enable_x64"):
            jax.jit(lambda f: other.predict(f).mean)(F[0].astype(np.float32))
    expected = fitted.predict(F[N:])
    close(1e6 * (mean - 1), expected.mean, 1e-4)
    close(1e6 * std, expected.std, 1e-2)
    close(likelihood + 12 * np.log(1e-6), fitted.idata.log_likelihood["outputs"].values, 1e-2)


def test_it_predicts_on_other_grids_and_is_updated_and_rolled_out(fitted):
    f, _, fine = smooth_pairs(60, 24)
    truth = np.roll(f, 2, 1) + 0.1 * np.roll(f, -4, 1) ** 2
    assert error(fitted.predict(f[N:], grid=fine), truth[N:]) < 0.05
    before, after = (p.predict(F[50:]) for p in (fitted, fitted.update(F[N:50], U[N:50])))
    assert error(after, U[50:]) < 0.7 * error(before, U[50:])
    first = fitted.rollout(F[50], 1, key=KEY, count=2000)[:, 0]
    close(first.std(0), before.std[0], 0.1)
    assert (np.abs(first.mean(0) - before.mean[0]) < 0.15 * before.std[0]).all()


def test_nuts_and_laplace_find_the_noise(rng):
    noisy = 50 * (U[:N] + 0.2 * rng.normal(size=(N, 12)))
    nuts, laplace = fit(u=noisy, method="nuts"), fit(u=noisy, method="laplace")
    assert (nuts.method, laplace.method) == ("nuts", "laplace")
    assert nuts.summary()["r_hat"].max() <= 1.02
    assert abs(nuts.samples["noise"].mean() / 10 - 1) < 0.2
    assert laplace.pareto_k < 0.7
    for name in ("noise", "variance"):
        a, b = np.log(nuts.samples[name]), np.log(laplace.samples[name])
        assert abs(a.mean() - b.mean()) < 0.5 * a.std()
        assert 0.7 < b.std() / a.std() < 1.4


def test_progress_is_shown_only_if_asked(capsys):
    fit()
    assert not capsys.readouterr().err
    notes = fit(progress=True).notes
    shown = capsys.readouterr().err
    assert notes
    assert all(
        text in shown for text in ("custom: error", "starts", "gradients", "Calibrating", *notes)
    )
    assert "100% of the budget is left. Trying custom › " in shown
    assert "\x1b[A" not in shown  # which would move up from a second bar


def test_unconverged_chains_raise_an_error_that_carries_the_surrogate(rng):
    with (
        pytest.warns(UserWarning, match="hardly better"),
        pytest.raises(ino.ConvergenceError, match="effective draws") as caught,
    ):
        fit(u=100 + rng.normal(size=(N, 12)), method="nuts", num_samples=20, max_samples=20)
    posterior = caught.value.posterior
    assert posterior.idata.posterior["noise"].shape == (2, 20)
    assert abs(posterior.predict(F[N:]).mean.mean() - 100) < 1


@pytest.mark.slow
def test_channels_gaps_duplicates_and_other_input_grids(rng):
    f, _, fine = smooth_pairs(60, 24)
    f = np.stack([f, 0 * f + 7], -1)
    u = np.stack([U, 1e3 * F, 0 * U + 5], -1)
    rows = [0, 0, *range(N)]
    gappy = np.where(rng.random((N + 2, 12, 1)) < 0.1, np.nan, u[rows])
    posterior = fit(xarray.DataArray(f[rows]), gappy.tolist(), input_grid=fine)
    mean = posterior.predict(f[N:]).mean
    assert (np.std(mean - u[N:], (0, 1)) <= 0.1 * np.std(u[N:], (0, 1)) + 1e-6).all()
    assert np.isnan(posterior.idata.observed_data["outputs"]).sum() == np.isnan(gappy).sum()


def test_many_gaps_and_many_functions_take_cheaper_routes(rng):
    f, u, _ = smooth_pairs(100)
    noisy, observed = u + 0.2 * rng.normal(size=u.shape), rng.random(u.shape) > 0.3

    def model():
        noise = numpyro.sample("noise", dist.LogNormal())
        operator = ino.InfiniteNO(quick_prior(), f, GRID, noise=noise, observed=observed)
        numpyro.sample("u", operator, obs=noisy)

    posterior = ino.infer(model, method="map", budget=1, calibrate=False, progress=False)
    assert "one draw (map)." in repr(posterior)
    assert "cheaper route" in repr(posterior)
    assert "32 of the 100 functions" in repr(posterior)
    assert abs(posterior.samples["noise"][0] / 0.2 - 1) < 0.25


@pytest.mark.slow
def test_walls_hold_their_shared_value_and_known_noise_is_kept():
    f, u, grid = ino.datasets.poisson(30, points=9)
    posterior = fit(f[:N], u[:N] + 300, grid, noise=1e-3, prior="stationary")
    prediction = posterior.predict(f[N:])
    assert error(prediction, u[N:] + 300) < 0.05
    close(prediction.sample(KEY)[:, [0, -1]], np.full((6, 2), 300.0), 1e-14)
    assert "noise" not in posterior.samples
    quiet = posterior.predict(f[N:], include_noise=False)
    close((prediction.variance - quiet.variance)[:, 1:-1], np.full((6, 7), 1e-6), 1e-6)


def test_scalars_alone_give_a_field(rng):
    scalars, x = rng.uniform(1, 2, (40, 2)), GRID.coordinates[0]
    u = scalars[:, :1] * np.sin(2 * np.pi * x + scalars[:, 1:])
    posterior = fit(None, u[:30], parameters=scalars[:30], prior="position")
    assert error(posterior.predict(parameters=scalars[30:]), u[30:]) < 0.02
    assert posterior.predict(parameters=scalars[0]).mean.shape == (12,)
    assert posterior.idata.posterior["weights"].dims == ("chain", "draw", "input_channel")
    with pytest.raises(ValueError, match="pass parameters="):
        posterior.predict()
    with pytest.raises(ValueError, match="consecutive states"):
        posterior.rollout(u[0], 2, key=KEY, count=1, parameters=scalars[0])


def test_a_rollout_starts_on_either_grid():
    f, _, fine = smooth_pairs(60, 24)
    posterior = fit(f[:N], input_grid=fine)
    close(*(posterior.rollout(start[N], 2, key=KEY, count=1) for start in (f, F)), 1e-8)


@pytest.mark.slow
def test_a_local_operator_gets_the_local_prior(rng):
    grid = ino.Grid(12, boundary="dirichlet", points="both")
    f = rng.normal(size=(24, 12))
    u = np.sin(2 * f) * grid.free
    posterior = fit(
        f[:16],
        u[:16],
        grid,
        prior=["stationary", "local"],
        solver=ino.Inducing(100, 150),
        groups=np.arange(16) // 2,
    )
    assert (posterior.prior, posterior.solver.exact) == ("local", False)
    assert set(posterior.scores) == {"stationary", "local", "mean"}
    prediction = posterior.predict(f[16:])
    assert error(prediction, u[16:]) < 0.5
    assert np.abs(prediction.sample(KEY)[:, [0, -1]]).max() < 1e-12
    assert np.abs(posterior.rollout(f[16], 2, key=KEY, count=2)[..., [0, -1]]).max() < 1e-12


def test_an_edited_prior_is_not_mistaken_for_the_old_one():
    names = ["first"]

    def prior():
        return ino.Linear(sum(numpyro.sample(name, dist.LogNormal()) for name in names))

    options = {"prior": prior, "noise": 2.0, "calibrate": False}
    assert set(fit(F[:3], F[:3], **options).samples) == {"first"}
    names.append("second")
    assert set(fit(F[:3], F[:3], **options).samples) == {"first", "second"}


def test_groups_are_held_out_together():
    twins = np.repeat(np.arange(12), 2)
    f = F[twins] + 3e-3 * (np.arange(24) % 2)[:, None]  # too far apart to count as repeats

    def fixed():
        return ino.FourierConv(2, 0.1) + ino.Bias(0.5) >> ino.Erf() >> ino.Linear(10.0)

    apart, together = (fit(f, U[twins], prior=fixed, noise=0.001, groups=g) for g in (None, twins))
    assert together.scores["custom"] > 5 * apart.scores["custom"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"f": F[:1], "u": U[:1]}, "at least two"),
        ({"u": np.ones((N, 12), int)}, "constant"),
        ({"f": np.ones((N, 12))}, "same inputs"),
        ({"u": U[:5]}, "24 input functions but 5"),
        ({"u": U[:N] * np.inf}, "NaN, not with an infinity"),
        ({"u": U[:N] * np.nan}, "at least two"),
        ({"f": F[:N] * np.nan}, "Inputs must be complete"),
        ({"f": None}, "nothing to predict from"),
        ({"parameters": np.ones((3, 2))}, "a row for each function"),
        ({"groups": [0, 1]}, "one label per function"),
        ({"method": "vi"}, "method must be"),
        ({"prior": ino.Linear()}, "lambda: kernel"),
        ({"prior": "smooth"}, "stationary"),
        ({"f": None, "parameters": F[:N, :2], "prior": "deep"}, "needs input functions"),
        ({"prior": "deep", "solver": "inducing"}, "cannot evaluate"),
        ({"prior": "layered"}, "stages=2"),
        ({"prior": []}, "or a list of those"),
        ({"order": ["May", "June"] * 12}, "holds text"),
        ({"noise": -1}, "standard deviation"),
        ({"input_grid": ino.Grid(12)}, "not on the domain"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**options)


@given(st.floats(-6, 6), st.floats(-1e3, 1e3), st.booleans())
def test_standardised_data_do_not_depend_on_units(exponent, shift, local):
    grid = ino.Grid(12, boundary="open")
    one, other = (ino.TrainingData.from_arrays(F, u, grid) for u in (U, 10**exponent * (U + shift)))
    prior = "local" if local else "stationary"
    close(*(ino.Standardisation(data, prior).data.outputs for data in (one, other)), 1e-9)


def test_the_band_ends_with_the_energy_unless_there_is_noise(rng):
    waves = np.cos(2 * np.pi * np.outer([1, 6], np.arange(32)) / 32)
    clean = (rng.normal(size=(20, 2)) @ waves)[..., None]
    assert bandwidth(clean, ino.Grid(32), 1e-4, 1e-3) == (6,)
    assert bandwidth(clean + 3e-3 * rng.normal(size=clean.shape), ino.Grid(32), 1e-4, 1e-3) is None


def test_calibration_recovers_a_known_rescaling(rng):
    grid = ino.Grid(64)
    mean = np.sin(3 * grid.coordinates[0] + rng.uniform(0, 6, (400, 1)))[..., None]
    slopes = np.gradient(mean, axis=1) ** 2
    variance = 9 * (0.3 + 0.7 * slopes / slopes.mean(1, keepdims=True))
    errors = np.sqrt(variance) * rng.normal(size=mean.shape)
    found = calibration.fit_calibration(
        calibration.HeldOut(mean, errors, 1 + 0 * mean, 0 * mean), grid, Folds(np.arange(400)), True
    )
    ratios = found.variance(mean, 1 + 0 * mean, 0 * mean, grid) / variance
    assert np.quantile(np.abs(np.log(ratios)), 0.9) < 0.2


@pytest.mark.slow
def test_real_burgers_data(real_data):
    x, y = real_data("burgers_16")
    posterior = fit(x[:100], y[:100, -1], ino.Grid(16, length=1.0), prior="stationary")
    errors = np.linalg.norm(posterior.predict(x[100:200]).mean - y[100:200, -1], axis=1)
    assert np.mean(errors / np.linalg.norm(y[100:200, -1], axis=1)) < 0.001


@pytest.mark.parametrize(("site", "mirror", "warns"), [(0, np.pi, False), (1, 0, True)])
def test_a_mirrored_angle_is_no_rival_optimum_but_a_second_well_is(
    site, mirror, warns, monkeypatch, rng
):
    def two_wells():
        variance = numpyro.sample("root", dist.Normal(0, 0.3)) ** 2
        return ino.FourierConv(2, variance) + ino.Bias(0.5) >> ino.Erf() >> ino.Linear(10.0)

    def either_side(potential, _):
        start = np.array([0.7, 0.3])  # the noise's angle, and the root
        return [start, np.where(np.arange(2) == site, mirror - start, start)]

    monkeypatch.setattr("numpyro_ino.inference.search.starting_points", either_side)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(u=U[:N] + 0.3 * rng.normal(size=U[:N].shape), prior=two_wells)
    assert any("rival optimum" in str(each.message) for each in caught) == warns
