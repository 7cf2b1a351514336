"""The last step of a prediction: widening or narrowing its bands."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.domains.grid import as_grid
from numpyro_ino.domains.spectral.modes import fourier_modes
from numpyro_ino.linalg.matrices import reciprocal, safe_sqrt
from numpyro_ino.predictors.calibration import Calibration
from numpyro_ino.predictors.error_patterns import spectrum_by_mode
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers.blocks.covariance import BlockCovariance
from numpyro_ino.solvers.blocks.fourier import Modes
from numpyro_ino.solvers.components.factor import LearntCovariance


class Bands(Pytree):
    """Changes the variance of a `Gaussian` that has the outputs' units, short of any transform.

    Attributes:
        unlearnt_spread: The standard deviation of what the process cannot learn, at fixed nodes and
            at those that no run has: `(1, *domain.shape, channels)`, or None for none.
    """

    calibration: Calibration | None
    unlearnt_spread: Array | None = None

    def __call__(self, gaussian: Gaussian, widening: Array | None) -> Gaussian:
        if self.calibration is not None:
            gaussian = _calibrated(gaussian, self.calibration, 1 if widening is None else widening)
        walls = None if self.unlearnt_spread is None else self.unlearnt_spread**2
        return replace(gaussian, unlearnt_variance=walls)


def _calibrated(gaussian: Gaussian, calibration: Calibration, widening: Array | int) -> Gaussian:
    domain, scale = gaussian.domain, gaussian.output_scale
    gaussian = replace(gaussian, output_scale=jnp.ones((1,) * gaussian.mean.ndim))
    noise = gaussian.noise_variance * domain.noise_factor[..., None]
    own = (latent := widening * gaussian.latent_variance) + noise
    latent, noise = calibration.variances(gaussian.mean, latent, noise, domain)
    # That the model's own bands were too wide is known only for inputs like the training ones.
    latent += (1 - 1 / widening) * jnp.maximum(own - latent - noise, 0)
    if gaussian.predictive is not None and calibration.spectrum is not None:
        white = calibration.white * noise
        gaussian = with_spectrum(gaussian, calibration.spectrum, white, latent + noise)
    if isinstance(gaussian.predictive, LearntCovariance):
        gaussian = _with_room_to_rescale(gaussian, latent + noise)
    factor = gaussian.with_own_variance(latent + noise).output_scale
    return replace(gaussian, output_scale=scale * factor)


def _with_room_to_rescale(gaussian: Gaussian, total: Array) -> Gaussian:
    """Rescaling to this `total` turns the components away from the errors, unless it is uniform.

    So as large a share of the variance as it turns them by is made independent between points.
    """
    own, axes = gaussian.own_variance, tuple(range(1, gaussian.mean.ndim))
    factors = safe_sqrt(total * reciprocal(own))
    mean, square = (jnp.mean(x, axes, keepdims=True, where=own > 0) for x in (factors, factors**2))
    white = jnp.maximum(square / mean**2 - 1, 0) * gaussian.latent_variance
    return replace(gaussian, noise_variance=gaussian.noise_variance + white)


def with_spectrum(gaussian: Gaussian, spectrum: Array, noise: Array, total: Array) -> Gaussian:
    """A stationary process of this `spectrum` plus white `noise`, as a share of `total`."""
    assert gaussian.predictive is not None
    if gaussian.is_coupled:  # the spectrum knows nothing of the correlation between channels
        return gaussian
    grid = as_grid(gaussian.domain).opened()
    modes, by_mode = fourier_modes(grid), spectrum_by_mode(spectrum, grid)
    by_mode /= jnp.average(by_mode, 0, modes.multiplicity)
    shares = (noise / jnp.where(total > 0, total, 1))[:, grid.free].mean(1)  # `(count, channels)`
    variances = by_mode[:, None] * (1 - shares)
    backend, blocks = gaussian.predictive.backend, jnp.moveaxis(variances, -1, 0)[..., None, None]
    return replace(
        gaussian,
        latent_variance=jnp.moveaxis(modes.pointwise_variance(variances), -2, 0),
        noise_variance=jnp.expand_dims(shares, range(1, grid.ndim + 1)),
        predictive=BlockCovariance(
            grid, backend, Modes(grid, backend), blocks, jnp.ones(len(blocks))
        ),
    )
