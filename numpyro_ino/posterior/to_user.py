"""The last step of a prediction: calibration, and the user's units."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.transforms import Affine
from numpyro_ino.domains.grid import as_grid
from numpyro_ino.domains.spectral.modes import fourier_modes
from numpyro_ino.inference.calibration import Calibration
from numpyro_ino.inference.error_patterns import spectrum_by_mode
from numpyro_ino.linalg.matrices import safe_sqrt
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers.spectral.predictive import ModalCovariance


class ToUser(Pytree):
    """Maps the `Gaussian` that the process predicts to the one that the user sees.

    Attributes:
        unlearnt_spread: As in `Units`.
    """

    outputs: Affine
    calibration: Calibration | None
    unlearnt_spread: Array | None = None

    def __call__(self, gaussian: Gaussian) -> Gaussian:
        walls = None if self.unlearnt_spread is None else self.unlearnt_spread**2
        return replace(self._restore(gaussian), unlearnt_variance=walls)

    def _restore(self, gaussian: Gaussian) -> Gaussian:
        domain, calibration = gaussian.domain, self.calibration
        mean = self.outputs.restore(gaussian.mean)
        if calibration is None:
            return replace(gaussian, mean=mean, output_scale=self.outputs.scale)
        noise = gaussian.noise_variance * domain.noise_factor[..., None]
        profiles = self.outputs.normalise_by_channel(mean)
        latent, noise = calibration.variances(profiles, gaussian.latent_variance, noise, domain)
        if gaussian.predictive is not None and calibration.spectrum is not None:
            gaussian = with_spectrum(
                gaussian, calibration.spectrum, calibration.white * noise, latent + noise
            )
        factor = with_variance(gaussian, latent + noise).output_scale
        return replace(gaussian, mean=mean, output_scale=self.outputs.scale * factor)


def with_variance(gaussian: Gaussian, variance: Array) -> Gaussian:
    """The same correlations with this `variance`, wherever there is any."""
    own = gaussian.variance
    factor = safe_sqrt(jnp.where(own > 0, variance / jnp.where(own > 0, own, 1), 1))
    return replace(gaussian, output_scale=gaussian.output_scale * factor)


def with_spectrum(gaussian: Gaussian, spectrum: Array, noise: Array, total: Array) -> Gaussian:
    """A stationary process of this `spectrum` plus white `noise`, as a share of `total`."""
    assert gaussian.predictive is not None
    grid = as_grid(gaussian.domain)
    modes, by_mode = fourier_modes(grid), spectrum_by_mode(spectrum, grid)
    by_mode /= jnp.average(by_mode, 0, modes.multiplicity)
    shares = (noise / jnp.where(total > 0, total, 1))[:, grid.free].mean(1)  # `(count, channels)`
    variances = by_mode[:, None] * (1 - shares)
    return replace(
        gaussian,
        latent_variance=jnp.moveaxis(modes.pointwise_variance(variances), -2, 0),
        noise_variance=jnp.expand_dims(shares, range(1, grid.ndim + 1)),
        predictive=ModalCovariance(
            grid, gaussian.predictive.backend, jnp.moveaxis(variances, -1, 0)
        ),
    )
