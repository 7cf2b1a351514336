"""`fit` on data like measurements: masks, coordinates, averages, and bands that hold jointly."""

import jax
import numpy as np
import pandas
import pytest
import xarray
from problems import close
from scipy.stats import norm

import numpyro_ino as ino
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.predictors.bands import Bands
from numpyro_ino.predictors.calibration import HeldOut, fit_calibration
from numpyro_ino.preprocessing.folds import Folds
from numpyro_ino.solvers.predictive import PointCovariance

KEY, N = jax.random.key(0), 30
LATITUDE, LONGITUDE = np.array([20.0, 10.0, 0.0]), np.arange(4) * 5.0
LAND = np.arange(12).reshape(3, 4) < 2


def sea(count=N + 60):
    """Fields that keep 0.8 of their anomaly, and gain an offset of their own."""
    rng = np.random.default_rng(0)
    before = rng.normal(size=(count, 3, 4))
    after = (
        0.8 * before + 0.3 * rng.normal(size=(count, 1, 1)) + 0.05 * rng.normal(size=before.shape)
    )
    months = pandas.date_range("2000", periods=count, freq="MS")
    coordinates = {"month": months, "latitude": LATITUDE, "longitude": LONGITUDE}
    return (
        xarray.DataArray(np.where(LAND, np.nan, x + LATITUDE[:, None]), coordinates, name="sst")
        for x in (before, after)
    )


BEFORE, AFTER = sea()


@pytest.fixture(scope="module")
def posterior():
    """Two priors, averaged whatever their scores."""
    options = {"method": "map", "progress": False}
    return ino.average(
        *(ino.fit(BEFORE[:N], AFTER[:N], prior=x, **options) for x in ("filter", "linear"))
    )


def dataset(inputs, outputs, grid=..., **options):
    return ino.TrainingData.from_arrays(inputs, outputs, grid, **options)


@pytest.mark.slow
def test_it_finds_the_slope_and_covers_values_and_averages(posterior):
    assert set(posterior.scores) == {"filter", "mean"}
    assert posterior.scores[posterior.prior] < 0.5 < 0.9 < posterior.scores["mean"]
    assert abs(posterior.samples["slope"][0] - 0.8) < 0.05
    prediction, truth = posterior.predict(BEFORE[N:]), AFTER[N:].values
    lower, upper = prediction.interval(0.9)
    assert 0.8 < ((lower <= truth) & (truth <= upper))[:, ~LAND].mean() < 0.98
    averages = prediction.project(np.full((1, 3, 4), 0.1))
    assert 0.22 < np.sqrt(averages.variance).mean() < 0.42
    quiet = posterior.predict(BEFORE[N:], include_noise=False)
    assert np.nanmean(quiet.std) < 0.5 * np.nanmean(prediction.std)


@pytest.mark.slow
def test_land_is_nan_and_is_skipped(posterior):
    prediction, truth = posterior.predict(BEFORE[N:]), AFTER[N:].values
    samples = np.asarray(prediction.sample(KEY, (300,)))
    for values in (prediction.mean, prediction.std, *prediction.interval(), samples[0]):
        assert (np.isnan(values) == LAND).all()
    close(np.nanmean(samples.std(0)), np.nanmean(prediction.std), 0.03)
    at_sea = prediction.project(np.eye(12)[~LAND.ravel()].reshape(-1, 3, 4))
    close(prediction.log_prob(truth), at_sea.log_prob(truth[:, ~LAND]), 1e-6)
    reversed_runs = AFTER[N:][::-1].fillna(1e3)
    close(*(prediction.relative_error(x) for x in (truth, reversed_runs)))


def test_names_and_a_descending_axis_go_in_and_come_out(posterior):
    assert posterior.grid == ino.Grid((3, 4), (20, 15), boundary="open", points="both")
    shuffled = BEFORE[N:].sortby("latitude").transpose("longitude", "month", "latitude")
    prediction = posterior.predict(shuffled)
    result = prediction.to_xarray()
    xarray.testing.assert_allclose(result["mean"], AFTER[N:], atol=1.5)
    assert (
        np.nanmin(result["upper"] - result["mean"])
        > 0
        > np.nanmax(result["lower"] - result["mean"])
    )
    ax = ino.plot.prediction(prediction, AFTER[N:])[0]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("longitude", "latitude")
    assert ax.collections[0].get_coordinates()[0, 0, 1] > 20  # the first row is the northern one
    finer = ino.Grid((5, 4), (20, 15), boundary="open", points="both")
    labels = posterior.layout.names.outputs.moved(posterior.grid, finer).axes(finer, None)
    close(labels["latitude"].values, np.array([20, 15, 10, 5, 0]))


@pytest.mark.slow
def test_an_average_is_saved_updated_and_rolled_out(posterior, tmp_path):
    posterior.save(tmp_path / "sea.nc")
    loaded = ino.load(tmp_path / "sea.nc")
    assert {loaded.prior, *loaded.averaged} == {"filter", "linear"}
    xarray.testing.assert_identical(
        *(p.predict(BEFORE[N:]).to_xarray() for p in (loaded, posterior))
    )
    updated = loaded.update(BEFORE[N:], AFTER[N:])
    assert [len(x.training.outputs) for x in updated.predictor.leaves()] == [N + 60] * 2
    paths, one_step = (
        posterior.rollout(BEFORE[N], 1, key=KEY, count=400)[:, 0],
        loaded.predict(BEFORE[N:]),
    )
    assert np.isnan(paths[:, LAND]).all()
    assert np.nanmax(np.abs(paths.mean(0) - one_step.mean[0]) / one_step.std[0]) < 0.25


def test_gaps_in_inputs_are_filled_and_those_in_outputs_alone_are_predicted(posterior):
    before, after = BEFORE.values.copy(), AFTER.values.copy()
    before[3, 1, 1] = after[:, 2, 2] = np.nan
    data = dataset(before, after, posterior.grid)
    assert (data.layout.gaps.inside == ~LAND).all()
    assert abs(data.inputs[3, 1, 1, 0] - 10) < 3
    assert "Filled 1 missing" in data.notes[1]
    assert np.isfinite(posterior.predict(before[:60]).mean[:, ~LAND]).all()


def test_grids_are_read_from_coordinates_or_the_ambiguity_is_named():
    curves = AFTER.isel(latitude=2)
    assert dataset(BEFORE, curves.T).layout.source.crosses
    assert dataset(BEFORE, curves[:, 0]).grid.shape == ()
    assert not dataset(BEFORE.transpose("longitude", ...), AFTER).layout.source.crosses
    with pytest.raises(ValueError, match="no numeric coordinates"):
        dataset(BEFORE, AFTER.drop_vars(["latitude", "longitude"]))
    with pytest.raises(TypeError, match="needs the outputs' grid"):
        dataset(BEFORE, AFTER.values)
    with pytest.raises(ValueError, match="no MaternIntegral"):
        ino.fit(BEFORE, curves, prior="stationary", progress=False)


def test_labelled_data_as_people_have_them(rng):
    both = xarray.concat([AFTER, -AFTER], pandas.Index(["a", "b"], name="variable"))
    data = dataset(BEFORE.transpose("month", "longitude", ...), both.transpose(..., "variable"))
    assert (data.layout.gaps.inside == ~LAND).all()
    assert data.layout.names.outputs.axes(data.grid, 2)["variable"].tolist() == ["a", "b"]
    assert dataset(BEFORE, AFTER[:, 2]).layout.names.inputs.dims == ("latitude", "longitude")

    def daily(start, frequency="D"):
        days = pandas.date_range(start, periods=8, freq=frequency)
        return xarray.DataArray(rng.normal(size=(8, 8)), {"run": np.arange(8), "day": days})

    data = dataset(daily("2000-01-01"), daily("2000-06-01", "MS"))
    assert data.layout.source.crosses
    assert data.layout.names.outputs.run == "run"
    table = xarray.DataArray(pandas.DataFrame(rng.normal(size=(9, 3)), columns=[3.0, 2.0, 1.0]))
    assert dataset(table, table**2).layout.names.outputs.coordinates == ((3, 2, 1),)


def test_gaps_leave_a_sharp_mean_and_the_spread_as_they_are(rng):
    u = 10.0 * (np.arange(12) == 5) + 0.1 * rng.normal(size=(40, 12))
    u[:4, 5] = np.nan
    noise = np.where(np.isnan(u), np.nan, 0.1)
    data = dataset(rng.normal(size=u.shape), u, ino.Grid(12), noise=noise)
    assert data.values[:, 5].std() < 0.15
    assert (data.noise == 0.1).all()


def test_consecutive_steps_are_held_out_forward_in_time_or_by_trajectory(rng):
    states, grid = np.cumsum(rng.normal(size=(33, 6)), 0), ino.Grid(6)
    shuffled = rng.permutation(32)
    folds = dataset(states[:-1][shuffled], states[1:][shuffled], grid).folds
    assert (folds.labels == shuffled // 8).all()
    for present, rows in folds.splits()[1:]:
        assert sorted(shuffled[present]) == list(range(shuffled[rows].min()))
    several = states[:32].reshape(8, 4, 6)
    folds = dataset(several[:, :-1].reshape(-1, 6), several[:, 1:].reshape(-1, 6), grid).folds
    assert folds.order is None
    assert folds.labels.tolist() == np.repeat(np.arange(8), 3).tolist()
    assert dataset(states[:-1:2], states[1::2], grid).folds.shared is None


def test_a_curve_gives_scalars(rng):
    grid, f = ino.Grid(8, 1.0, boundary="open"), rng.normal(size=(50, 8))
    y = 5 + f @ np.linspace(0, 1, 8) + 0.1 * rng.normal(size=50)
    options = {"input_grid": grid, "prior": "linear", "method": "map", "progress": False}
    prediction = ino.fit(f[:N], y[:N], None, **options).predict(f[N:])
    assert prediction.mean.shape == (20,)
    assert np.std(prediction.mean - y[N:]) < 0.2
    assert 0.07 < prediction.std.mean() < 0.2


@pytest.mark.parametrize("boundary", ["periodic", "open"])
def test_calibration_holds_at_each_position_and_for_functionals(boundary, rng):
    """The model expects white errors of one size. They are correlated, and grow along the axis."""
    grid = ino.Grid(24, 1.0, boundary=boundary, points="center")
    (x,), ones = grid.coordinates, np.ones((300, 24, 1))
    correlation = np.exp(-(np.sin(np.pi * (x[:, None] - x)) ** 2) / 0.3) + 0.05 * np.eye(24)
    covariance = np.outer(0.1 + x, 0.1 + x) * correlation
    errors = rng.multivariate_normal(np.zeros(24), covariance, 300)[..., None]
    calibration = fit_calibration(
        HeldOut(0 * ones, errors, ones, 0 * ones), grid, Folds(np.arange(len(ones))), True
    )

    @jax.jit
    def deviations(functionals):
        white = PointCovariance(grid, ino.Dense().backend, np.eye(24)[None, None], np.ones(1))
        own = Gaussian(grid, 0 * ones[:1], ones[:1], 0 * ones[:1], ones[:1], white)
        calibrated = Bands(calibration)(own, None)
        return jax.numpy.diag(calibrated.project(functionals[..., None])[1][0]) ** 0.5

    functionals = np.array([*np.eye(24)[[0, 11, 23]], x > 0, x < 0.5, np.cos(2 * np.pi * x)])
    truth = np.sqrt(np.diag(functionals @ covariance @ functionals.T))
    coverage = 2 * norm.cdf(norm.ppf(0.95) * deviations(functionals) / truth) - 1
    assert (np.abs(coverage - 0.9) < 0.07).all(), coverage


def test_errors_of_one_size_get_no_factor_by_position(rng):
    ones = np.ones((60, 24, 1))
    errors = rng.standard_t(4, ones.shape)
    assert (
        fit_calibration(
            HeldOut(0 * ones, errors, ones, 0 * ones),
            ino.Grid(24),
            Folds(np.arange(len(ones))),
            True,
        ).position
        is None
    )
