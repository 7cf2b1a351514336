"""Surrogates of several stages, and the filters of the networks that older files hold."""

import jax
import numpy as np
import pytest
from problems import close

import numpyro_ino as ino
from numpyro_ino.predictors.networks import MultiscaleFilter, gaussian_filters

N, KEY, GRID = 40, jax.random.key(0), ino.Grid(8)
F = np.random.default_rng(0).normal(size=(80, 8))
# A global part, which suits the stationary prior, and a local one, which does not.
U = 2 * np.roll(F, 4, 1) + np.sin(2 * F)


def fit(u=U, **options):
    return ino.fit(F[:N], u[:N], GRID, **{"method": "map", "progress": False} | options)


def error(posterior, rows=slice(N, None)):
    return np.std(posterior.predict(F[rows]).mean - U[rows]) / np.std(U[rows])


@pytest.fixture(scope="module")
def single():
    return fit(prior="stationary")


@pytest.fixture(scope="module")
def staged():
    return fit(prior="stationary", stages=2)


def test_a_stage_predicts_better_with_honest_bands(staged, single):
    assert staged.prior == "local"
    assert staged.decisions["kept"].sum() > 1
    assert error(staged) < 0.7 * error(single)
    lower, upper = staged.predict(F[N:]).interval(0.9)
    assert 0.8 < np.mean((lower < U[N:]) & (U[N:] < upper)) < 0.99


@pytest.mark.slow
def test_gradients_pass_through_every_stage(staged, rng):
    direction, step = rng.normal(size=8), 1e-4

    def upper(f):
        prediction = staged.predict(f)
        return (prediction.mean + prediction.std).sum()

    difference = (upper(F[N] + step * direction) - upper(F[N] - step * direction)) / (2 * step)
    close(jax.grad(upper)(F[N]) @ direction, difference, 1e-4)


def test_stages_are_rolled_out_updated_and_saved(staged, tmp_path):
    prediction = staged.predict(F[N:])
    first = staged.rollout(F[N], 2, key=KEY, count=500)[:, 0]
    assert (np.abs(first.mean(0) - prediction.mean[0]) < 0.25 * prediction.std[0]).all()
    close(first.std(0), prediction.std[0], 0.2)
    updated = staged.update(F[N:], U[N:])
    assert error(updated) < 0.8 * error(staged)
    updated.save(tmp_path / "staged.nc")
    loaded, expected = ino.load(tmp_path / "staged.nc").predict(F[N:]), updated.predict(F[N:])
    close((loaded.mean, loaded.std), (expected.mean, expected.std), 1e-6)


def test_a_multiscale_filter_is_a_sum_of_gaussians_and_their_derivatives(rng):
    filters, lags = gaussian_filters((64,)), np.fft.fftfreq(64, 1 / 64)
    gaussian = np.exp(-((lags / 4) ** 2) / 2)  # the fourth width
    values, one = rng.normal(size=(1, 64, 1)), np.ones((1, 1))
    for order, shape in enumerate([1, -lags, lags**2 - 16]):
        found = MultiscaleFilter(one, np.eye(len(filters))[[9 + order]], one)(values).ravel()
        expected = sum(w * np.roll(values.ravel(), k) for k, w in enumerate(shape * gaussian))
        close(found / found.std(), expected / expected.std(), 1e-6)


def test_stages_need_inputs_on_the_outputs_domain():
    with pytest.raises(ValueError, match="Pass stages=1"):
        ino.fit(F, U[:, 0], None, input_grid=GRID, stages=2)
