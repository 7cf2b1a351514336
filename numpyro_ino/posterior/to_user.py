"""The last step of a prediction: calibration, and the user's units."""

from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp

from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.inference.calibration import Calibration
from numpyro_ino.linalg.matrices import safe_sqrt
from numpyro_ino.preprocessing.units import Affine


class ToUser(eqx.Module):
    """Maps the `Gaussian` that the process predicts to the one that the user sees."""

    outputs: Affine
    calibration: Calibration | None

    def __call__(self, gaussian: Gaussian) -> Gaussian:
        domain, scale = gaussian.domain, self.outputs.scale
        mean = self.outputs.restore(gaussian.mean)
        if self.calibration is not None:
            latent = gaussian.latent_variance
            noise = gaussian.noise_variance * domain.noise_factor[..., None]
            shapes = self.outputs.normalise_by_channel(mean)
            wanted, own = self.calibration.variance(shapes, latent, noise, domain), latent + noise
            scale = scale * safe_sqrt(jnp.where(own > 0, wanted / jnp.where(own > 0, own, 1), 1))
        return replace(gaussian, mean=mean, output_scale=scale)
