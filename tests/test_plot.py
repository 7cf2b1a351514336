"""The plots draw the numbers that they claim to."""

import jax
import numpy as np
import pytest
from matplotlib import pyplot
from problems import GRID, NEW, F, U, close, kernel, matches_normal, model
from scipy.stats import norm

import numpyro_ino as ino


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def posterior():
    return ino.Posterior.from_samples(model, {"variance": [9.0], "noise": [0.1]}, F, U)


def test_a_line_has_the_mean_the_band_and_the_truth(posterior):
    prediction, given = posterior.predict(NEW), pyplot.subplots()[1]
    ax = ino.plot.prediction(prediction, U[:3], index=1, ax=given)
    assert ax is given
    close([line.get_ydata() for line in ax.lines], [prediction.mean[1], U[1]])
    close(
        ax.collections[0].get_paths()[0].vertices[:, 1].max(), prediction.interval(0.9)[1][1].max()
    )
    with pytest.raises(ValueError, match="out of range"):
        ino.plot.prediction(prediction, index=3)
    with pytest.raises(ValueError, match="truth has shape"):
        ino.plot.prediction(prediction, U)


def test_calibration_counts_a_missed_wall_but_not_an_exact_one():
    grid = ino.Grid(8, boundary="dirichlet", points="both")
    prediction = ino.InfiniteNO(kernel(), F, grid, noise=0.1).condition(U * grid.free).predict(NEW)
    for wall, share in (0, 1), (1, 6 / 8):
        ax = ino.plot.calibration(prediction, prediction.mean + wall * ~grid.free)
        close(ax.lines[0].get_ydata(), np.full(11, share))


def test_maps_put_the_first_axis_across(rng):
    grid, (f, u) = ino.Grid((4, 3), boundary="open"), rng.normal(size=(2, 3, 4, 3))
    prediction = ino.InfiniteNO(ino.FourierConv(1), f, grid, noise=0.1).condition(u).predict(f[0])
    axes = ino.plot.prediction(prediction, u[0])
    close(np.asarray(axes[1].collections[0].get_array()), prediction.mean.T)
    assert len(ino.plot.prior_draws(ino.FourierConv(1), f, grid, count=2)) == 2


def test_prior_draws_have_the_priors_covariance():
    lines = ino.plot.prior_draws(kernel(), F[0], GRID, count=1000).lines
    covariance = np.reshape(kernel().covariance(F[:1], F[:1], GRID), (8, 8))
    assert len(lines) == 1000
    assert matches_normal([line.get_ydata() for line in lines], np.zeros(8), covariance)


def test_honest_bands_lie_on_the_diagonal_and_narrow_ones_below_it(posterior):
    prediction = posterior.predict(np.tile(NEW, (100, 1)))
    errors = prediction.sample(jax.random.key(0), joint=False) - prediction.mean
    for factor in (1, 2):
        line = ino.plot.calibration(prediction, prediction.mean + factor * errors).lines[0]
        stated, covered = line.get_data()
        expected = 2 * norm.cdf(norm.ppf((1 + stated) / 2) / factor) - 1
        np.testing.assert_allclose(covered, expected, atol=0.06)


def test_the_spectrum_is_the_layers_gain(posterior):
    line = ino.plot.spectrum(posterior).lines[0]
    close(line.get_data(), (np.arange(5) / 2, np.full(5, 4.0)))
