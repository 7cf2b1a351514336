"""`Signals`, feedback, and `fit` on records in time."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pandas as pd
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

import numpyro_ino as ino
from numpyro_ino.preprocessing import records
from numpyro_ino.preprocessing.failed_runs import Pairs
from numpyro_ino.surrogate.signals import best_filter

POLES, GAINS, INNOVATION = [1, -1.5, 0.7], [0.5, 0.3], 0.1
QUIET = {"progress": False}


def time(points):
    return ino.Grid(points, length=0.1 * points, boundary="open")


def ringing(runs, points, seed, poles=POLES):
    """A linear system whose noise enters its state: the inputs, the outputs and their mean."""
    f, noise = np.random.default_rng(seed).normal(size=(2, runs, points))
    mean = signal.lfilter(GAINS, poles, f)
    return f, mean + signal.lfilter([INNOVATION], poles, noise), mean


def by_hand(data, **memory):
    """A fixed linear prior, so that nothing but the loop is tested."""
    signals = ino.Signals(data, **memory)
    kernel = ino.CausalConv(0.5, 0.01, 0.5, 100.0, lags=3) + ino.Bias(1e-4)
    noise = INNOVATION / signals.scaling.outputs.scale.ravel()[0]

    def prior(inputs, grid, lags, feedback, noise=None, fixed=noise, **options):
        return ino.priors.from_kernel(kernel, inputs, grid, noise=fixed, **options)

    model = ino.priors.model(prior, signals.data, **signals.options)
    return signals.restore(ino.Posterior.from_samples(model, {}, calibrate=False))


@cache
def loop():
    f, noise = np.random.default_rng(0).normal(size=(2, 24, 60)) * (np.arange(60) > 0)
    u = signal.lfilter(GAINS, POLES, f) + signal.lfilter([INNOVATION], POLES, noise)
    data = ino.TrainingData.from_arrays(f, u, time(60), causal=True)
    return by_hand(data, lags=3, feedback=3), f, u


def test_a_loop_has_the_mean_and_the_variance_of_the_system():
    (posterior, *_), (f, _, mean) = loop(), ringing(3, 150, 2)
    prediction = posterior.predict(f)
    assert prediction.relative_error(mean).max() < 0.04
    impulse = signal.lfilter([INNOVATION], POLES, np.eye(150)[0])
    ratio = np.asarray(prediction.variance) / np.cumsum(impulse**2)
    assert 0.9 < ratio.mean() < 1.15
    samples = np.asarray(prediction.sample(jax.random.key(0), (400,)))
    assert 0.9 < np.mean(samples.var(0) / prediction.variance) < 1.1
    response = signal.lfilter(GAINS, POLES, np.eye(12)[0]) / 0.1
    effects = posterior.effects(np.zeros(12))
    assert np.all(np.abs(effects.mean[:, 0] - response) < 4 * effects.std[:, 0])
    assert not np.triu(effects.mean, 1).any()


def test_known_outputs_start_a_forecast():
    (posterior, *_), (f, u, _) = loop(), ringing(40, 30, 3)
    known = np.where(np.arange(30) < 20, u, np.nan)
    forecast = posterior.predict(f, known=known)
    np.testing.assert_allclose(forecast.mean[:, :20], u[:, :20], atol=1e-12)
    assert not np.any(forecast.std[:, :20])
    expected = 1.5 * u[:, 19] - 0.7 * u[:, 18] + 0.5 * f[:, 20] + 0.3 * f[:, 19]
    np.testing.assert_allclose(forecast.mean[:, 20], expected, atol=0.06)
    np.testing.assert_allclose(forecast.std[:, 20], INNOVATION, rtol=0.05)
    assert np.isfinite(forecast.log_prob(u)).all()


def test_held_out_runs_are_predicted_without_their_own_outputs():
    posterior, f, u = loop()
    held_out = posterior.cross_validate()
    rest = replace(posterior.predictor.training, present=np.arange(24) >= 3)
    refitted = replace(posterior, predictor=posterior.predictor.given(rest)).predict(f[:3])
    np.testing.assert_allclose(held_out.mean[:3], refitted.mean, atol=1e-7)
    lower, upper = ino.calibrate(posterior).cross_validate().interval()
    assert 0.88 < np.mean((lower <= u) & (u <= upper)) < 0.95


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(1, 38), st.integers(0, 100))
def test_a_later_input_changes_no_earlier_mean_or_band(cut, seed):
    posterior, rng = calibrated_loop(), np.random.default_rng(seed)
    f = np.where(rng.random((2, 40)) < 0.15, np.nan, rng.normal(size=40))
    f[1, :cut], f[1, cut:] = f[0, :cut], 1.3 * f[1, cut:][::-1]
    prediction = posterior.predict(f)
    for values in (prediction.mean, *prediction.interval()):
        np.testing.assert_allclose(values[0, :cut], values[1, :cut], atol=1e-12)


@cache
def calibrated_loop():
    return ino.calibrate(loop()[0])


@pytest.mark.slow
def test_a_loop_is_saved_updated_and_differentiated(tmp_path):
    posterior, (f, u, _) = calibrated_loop(), ringing(2, 60, 4)
    posterior.save(tmp_path / "loop.nc")
    ours, theirs = (x.predict(f[:, :40]) for x in (posterior, ino.load(tmp_path / "loop.nc")))
    np.testing.assert_allclose(ours.interval(), theirs.interval(), rtol=1e-12)
    assert posterior.update(f, u).cross_validate().mean.shape == (26, 60)
    slopes = jax.jit(jax.grad(lambda x: posterior.predict(x).mean[5]))(f[0, :8])
    np.testing.assert_allclose(
        slopes[:6], signal.lfilter(GAINS, POLES, np.eye(6)[5][::-1])[::-1], atol=0.03
    )


def test_a_loop_that_runs_away_raises():
    f, u, _ = ringing(12, 20, 5, poles=[1, -1.1])
    posterior = by_hand(
        ino.TrainingData.from_arrays(f, u, time(20), causal=True), lags=3, feedback=3
    )
    assert np.isfinite(posterior.predict(f).mean).all()
    with pytest.raises(FloatingPointError, match="runs away"):
        posterior.predict(ringing(1, 400, 6)[0]).interval()


def test_an_unknown_start_widens_the_first_bands():
    f, u, _ = (x[:, 50:] for x in ringing(230, 110, 7))
    posterior = by_hand(
        ino.TrainingData.from_arrays(f[:30], u[:30], time(60), causal=True), lags=3, feedback=3
    )
    lower, upper = posterior.predict(f[30:]).interval()
    inside = (lower <= u[30:]) & (u[30:] <= upper)
    assert 0.82 < inside[:, :5].mean() < 0.96
    assert 0.85 < inside[:, 30:].mean() < 0.95
    assert np.mean((upper - lower)[:, 0]) > 3 * np.mean((upper - lower)[:, -1])


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(64, 3000), st.integers(1, 3))
def test_windows_cover_a_record_and_each_value_counts_once(length, count):
    f, u, _ = (x[..., None] for x in ringing(count, length, length))
    steps = records.window_steps(count, length)
    pairs = Pairs(records.in_windows(f, steps), None, records.in_windows(u, steps))
    counted = pairs.outputs[~records.repeated(pairs)]
    np.testing.assert_array_equal(np.sort(counted.ravel()), np.sort(u.ravel()))


def test_no_value_is_learnt_from_a_gap_that_is_fed_back():
    f, u, _ = (x[..., None] for x in ringing(2, 40, 8))
    u[0, 10] = np.nan
    counted = records.instructive(Pairs(f, None, u), 5, 3)[..., 0]
    assert np.flatnonzero(~counted[0]).tolist() == [0, 1, 2, 3, 4, 10, 11, 12, 13]
    assert counted[1, 5:].all()


def test_a_filter_shows_whether_the_future_helps():
    f, u, _ = ringing(20, 100, 9)
    past, both = (
        best_filter(ino.TrainingData.from_arrays(f, x, time(100)))
        for x in (u, u + np.roll(f, -2, 1))
    )
    assert past.error < 0.2
    assert (past.future_helps, both.future_helps) == (False, True)


def test_scalar_outputs_are_a_record_only_beside_named_channels():
    values, times = np.random.default_rng(0).normal(size=(80, 3)), {"time": np.arange(80.0)}
    outputs = xarray.DataArray(values.sum(1), times)
    for labels, expected in ((list("abc"), True), ([400.0, 410.0, 420.0], False)):
        inputs = xarray.DataArray(values, times | {"band": labels})
        assert ino.TrainingData.from_arrays(inputs, outputs).grid.is_causal == expected


@pytest.mark.slow
def test_one_record_in_a_series_predicts_a_later_one():
    f, u, _ = (x[0] for x in ringing(1, 1500, 10))
    days = pd.date_range("2001-01-01", periods=1500)
    u[np.random.default_rng(0).random(1500) < 0.05] = np.nan
    f, u = pd.Series(f, days), pd.Series(u, days, name="flow")
    posterior = ino.fit(f[:1000], u[:1000], prior="causal_filter", method="map", **QUIET)
    table = posterior.predict(f[1000:][::-1]).to_xarray().sortby("time").to_pandas()
    assert table.index.equals(days[1000:])
    truth = u[1030:].dropna()
    assert np.linalg.norm(table["mean"][truth.index] - truth) < 0.16 * np.linalg.norm(truth)
    assert (
        0.82 < truth.between(table["lower"][truth.index], table["upper"][truth.index]).mean() < 0.97
    )
    held_out = posterior.cross_validate()
    assert held_out.mean.shape == (1000,)
    assert held_out.relative_error(u[:1000]) < 0.17
    assert posterior.update(f[1000:], u[1000:]).predict(f).mean.shape == (1500,)
    with pytest.raises(ValueError, match="even time axis"):
        posterior.predict(f[::2])
    with pytest.raises(ValueError, match="another step"):
        posterior.predict(np.zeros(50), grid=time(50))


@pytest.mark.slow
def test_fit_finds_feedback_in_hysteresis():
    f, u, grid = ino.datasets.hysteresis(40, 200, seed=3)
    posterior = ino.fit(f[:20], u[:20], grid, **QUIET)
    errors = posterior.decisions.set_index("name")["error"]
    assert posterior.prior == "feedback"
    assert errors["feedback"] < errors["causal_filter"] / 4
    f, u, grid = ino.datasets.hysteresis(20, 300, seed=4)
    lower, upper = posterior.predict(f, grid=grid).interval()
    assert 0.85 < np.mean((lower <= u) & (u <= upper)) < 0.96
    assert posterior.rollout(f[0, :200], 2, key=jax.random.key(0), count=3).shape == (3, 2, 200)


@pytest.mark.slow
def test_several_positive_signals_with_gaps_and_a_parameter():
    rng = np.random.default_rng(11)
    f, gain = rng.normal(size=(40, 80, 2)), rng.uniform(0.5, 1.5, 40)
    first = signal.lfilter([0.2], [1, -0.8], f[..., 0] * gain[:, None])
    u = np.exp(np.stack([first, signal.lfilter([0.3], [1, -0.6], first + f[..., 1])], -1))
    u *= np.exp(0.01 * rng.normal(size=u.shape))
    seen = np.where(rng.random(u.shape) < 0.03, np.nan, u)[:30]
    options = {"parameters": gain[:30], "causal": True, "transform": "log", "effort": "quick"}
    posterior = ino.fit(f[:30], seen, time(80), **options, **QUIET)
    prediction = posterior.predict(f[30:], parameters=gain[30:])
    assert prediction.relative_error(u[30:]).mean() < 0.04
    known = np.where(np.arange(80)[:, None] < 50, u[30:], np.nan)
    forecast = posterior.predict(f[30:], parameters=gain[30:], known=known)
    np.testing.assert_allclose(forecast.mean[:, :50], u[30:, :50], rtol=1e-9)


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        (ino.Grid(30), {"causal": True}, "periodic"),
        (ino.Mesh(np.arange(30.0) ** 2), {"causal": True}, "evenly spaced"),
        (time(30), {"causal": "yes"}, "causal must be"),
        (time(30), {"causal": True, "prior": "stationary"}, "reads later inputs"),
        (time(30), {"causal": True, "stages": 2}, "no stages"),
        (time(30), {"causal": False, "prior": "causal"}, "forbids"),
    ],
)
def test_what_cannot_be_causal_is_refused(grid, options, message):
    f, u, _ = ringing(6, 30, 12)
    with pytest.raises(ValueError, match=message):
        ino.fit(f, u, grid, **options, **QUIET)


def test_the_simulator_is_causal_and_yields():
    f, u, _ = ino.datasets.hysteresis(3, 120, noise=0)
    np.testing.assert_array_equal(ino.datasets.hysteresis(2, 50, noise=0)[1], u[:2, :50])
    f, u, grid = ino.datasets.hysteresis(1, 200, force=1e-5, noise=0)
    system = [(2 * np.pi) ** 2], [1, 0.2 * np.pi, (2 * np.pi) ** 2]
    linear = signal.lsim(system, f[0], grid.coordinates[0])[1]
    np.testing.assert_allclose(u[0], linear, atol=1e-3 * np.abs(linear).max())
    large = ino.datasets.hysteresis(1, 200, force=1.0, noise=0)[1]
    assert np.linalg.norm(large - 1e5 * u) > 0.3 * np.linalg.norm(large)
