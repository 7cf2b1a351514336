"""Predictions whose covariance is diagonal in the Fourier modes."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.spectral.modes import FourierModes, fourier_modes
from numpyro_ino.linalg.matrices import LOG_2PI, safe_sqrt, squared
from numpyro_ino.solvers.factor import Basis
from numpyro_ino.solvers.predictive import PointCovariance, PredictiveCovariance, varies_in_space


class ModalCovariance(PredictiveCovariance):
    """A stationary covariance: `variances` is `(modes, count)`."""

    variances: Array

    @property
    def modes(self) -> FourierModes:
        return fourier_modes(self.domain)

    def as_points(self) -> PointCovariance:
        modes, index = self.modes, np.indices(self.domain.shape).reshape(self.domain.ndim, -1)
        matrices = modes.covariance_at(modes.lags(self.variances), (*index[..., None],), (*index,))
        return PointCovariance(
            self.domain, self.backend, jnp.moveaxis(matrices, -1, 0), matrices.max()
        )

    def _noisy(self, noise_variance: Array) -> Array:
        return (self.variances + noise_variance.reshape(-1))[..., None]

    def log_prob(self, residuals: Array, noise_variance: Array) -> Array:
        if varies_in_space(noise_variance.shape):
            return self.as_points().log_prob(residuals, noise_variance)
        modes, variances = self.modes, self._noisy(noise_variance)
        variances = jnp.maximum(variances, jnp.finfo(variances.dtype).tiny ** 0.5)
        power = squared(modes.analyse(jnp.moveaxis(residuals, 0, -2)))
        terms = power / variances + jnp.log(variances) + LOG_2PI
        return modes.log_jacobian - jnp.tensordot(modes.multiplicity / 2, terms, 1)

    def sample(self, normals: Array, noise_variance: Array) -> Array:
        if varies_in_space(noise_variance.shape):
            return self.as_points().sample(normals, noise_variance)
        modes = self.modes
        coefficients = modes.standard_normal(jnp.moveaxis(normals, 0, -2)) * safe_sqrt(
            self._noisy(noise_variance)
        )
        return jnp.moveaxis(modes.synthesise(coefficients), -2, 0)

    def project(self, functionals: Array, noise_variance: Array) -> Array:
        if varies_in_space(noise_variance.shape):
            return self.as_points().project(functionals, noise_variance)
        domain, modes = self.domain, self.modes
        # `analyse` weighs each free point by 1 / noise_factor, which a measurement does not.
        weights = domain.spread(domain.collect(functionals)) * domain.noise_factor[..., None]
        coefficients = modes.analyse(jnp.moveaxis(weights, 0, -2))
        variances = self._noisy(noise_variance)[..., 0] * modes.multiplicity[:, None]
        coefficients = jnp.broadcast_to(coefficients, (*variances.shape, weights.shape[-1]))
        return jnp.einsum("sj,sja,sjb->jab", variances, coefficients, coefficients.conj()).real


@dataclass(frozen=True)
class FourierBasis(Basis):
    """Each Fourier mode is a block of one coordinate."""

    def prior(self, covariance: CovarianceOperator, last: Array) -> Array:
        cross = covariance.cross(covariance.inputs[last][None], self.domain, self.domain)
        return cross.blocks(fourier_modes(self.domain))

    def noise(self, covariance: CovarianceOperator, variance: Array) -> tuple[Array, Array]:
        residual = covariance.residual_by_mode(fourier_modes(self.domain))
        return residual[:, None, None], variance.ravel()

    def standard_normal(self, normals: Array) -> Array:
        return fourier_modes(self.domain).standard_normal(normals)[:, None]

    def at_nodes(self, covariances: Array, coordinates: Array) -> tuple[Array, Array]:
        modes = fourier_modes(self.domain)
        variances = jnp.maximum(covariances[:, 0, 0].real, 0)
        return modes.pointwise_variance(variances), modes.synthesise(coordinates[:, 0])
