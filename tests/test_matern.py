from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import gammaln, kv

from numpyro_ino.kernels.matern import aliased_spectrum, spectrum

PERIOD = 3.0
LENGTHSCALES = PERIOD * np.geomspace(1 / 500, 10, 9)
FREQUENCIES = np.arange(-3, 5)


@partial(jax.jit, static_argnums=0)
def correlation(size, lengthscale, nu):
    return jnp.fft.irfft(aliased_spectrum(size, PERIOD, lengthscale, nu), size, norm="forward")


@jax.jit
def both_spectra(parameters):
    return jnp.concatenate(
        [spectrum(FREQUENCIES, PERIOD, *parameters), aliased_spectrum(6, PERIOD, *parameters)]
    )


jacobian = jax.jit(jax.jacrev(both_spectra))
hessian = jax.jit(jax.hessian(both_spectra))


def periodised_matern(size, lengthscale, nu):
    """Sum the real line's Matérn correlation over its periodic images, and scale k(0) to 1."""
    reach = int(60 * lengthscale / PERIOD) + 2
    r = np.abs(np.arange(size) / size + np.arange(-reach, reach + 1)[:, None])
    r *= PERIOD / lengthscale
    if np.isinf(nu):
        images = np.exp(-(r**2) / 2)
    else:
        x = np.sqrt(2 * nu) * np.where(r > 0, r, 1)
        images = np.where(r > 0, 2 * np.exp(nu * np.log(x / 2) - gammaln(nu)) * kv(nu, x), 1)
    return images.sum(0) / images[:, 0].sum()


@pytest.mark.parametrize("size", [1, 2, 7, 64, 4001])
def test_exponential_correlation_has_its_closed_form(size):
    lags = np.arange(size) * PERIOD / size
    for scale in LENGTHSCALES:
        expected = np.cosh((PERIOD / 2 - lags) / scale) / np.cosh(PERIOD / 2 / scale)
        assert_allclose(correlation(size, scale, 0.5), expected, rtol=0, atol=1e-9)


def test_exponential_spectrum_has_its_closed_form():
    frequencies = np.array([[0, -1, 2], [40, -1000, 10**6]])
    scales = PERIOD * np.geomspace(1e-6, 1e6, 25)
    actual = jax.jit(jax.vmap(lambda scale: spectrum(frequencies, PERIOD, scale, 0.5)))(scales)
    ratio = scales[:, None, None] / PERIOD
    expected = 2 * ratio * np.tanh(0.5 / ratio) / (1 + (2 * np.pi * frequencies * ratio) ** 2)
    assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize("size", [7, 64])
@pytest.mark.parametrize("nu", [0.05, 0.25, 0.8, 1.5, 6.0, 25.0, np.inf])
def test_correlation_is_the_periodised_matern(size, nu):
    for scale in LENGTHSCALES:
        expected = periodised_matern(size, scale, nu)
        assert_allclose(correlation(size, scale, nu), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("nu", [1e6, 1e12, 1e300])
def test_huge_nu_approaches_the_squared_exponential(nu):
    for scale in LENGTHSCALES:
        huge, infinite = np.array([scale, nu]), np.array([scale, np.inf])
        close = partial(assert_allclose, rtol=0, atol=5 / nu + 1e-12)
        close(both_spectra(huge), both_spectra(infinite))
        close(scale * jacobian(huge), scale * jacobian(infinite))
        assert not np.any(jacobian(infinite)[:, 1])


@pytest.mark.parametrize("nu", [0.01, 0.25, 1.5, 40.0, np.inf])
@pytest.mark.parametrize("lengthscale", [0.006, 0.3, 4.0])
def test_derivatives_match_finite_differences(lengthscale, nu):
    point = np.array([lengthscale, nu])
    units = np.where(np.isfinite(point), point, 1)
    for function, derivative in [(both_spectra, jacobian), (jacobian, hessian)]:
        for axis, step in enumerate(1e-5 * np.diag(units)):
            difference = (function(point + step) - function(point - step)) / 2e-5
            actual = derivative(point)[..., axis] * units[axis]
            assert_allclose(actual, difference, rtol=1e-6, atol=1e-8)


def test_extreme_parameters_stay_finite_in_both_precisions():
    for scale in PERIOD * np.geomspace(1e-6, 1e6, 7):
        for nu in [1e-3, 0.5, 1e3, 1e12, np.inf]:
            double = np.array([scale, nu])
            single = double.astype(np.float32)
            assert both_spectra(single).dtype == np.float32
            assert_allclose(both_spectra(single), both_spectra(double), rtol=1e-3, atol=1e-12)
            assert np.isfinite(hessian(single)).all()
            assert np.isfinite(hessian(double)).all()


@given(log_scale=st.floats(-6, 6), log_nu=st.floats(-3, 13))
def test_refining_the_grid_keeps_the_correlation(log_scale, log_nu):
    scale, nu = PERIOD * 10**log_scale, 10**log_nu
    assert_allclose(correlation(64, scale, nu)[::32], correlation(2, scale, nu), rtol=0, atol=1e-8)


@given(log_scale=st.floats(-6, 6), log_nu=st.floats(-3, 13))
def test_aliases_only_add_variance(log_scale, log_nu):
    values = np.asarray(both_spectra(np.array([PERIOD * 10**log_scale, 10**log_nu])))
    plain, aliased = values[3:7], values[8:]
    assert np.all(plain >= 0)
    assert np.all(aliased >= plain * (1 - 1e-8) - 1e-300)
