"""Predictions whose covariance has one small block for each block of a basis."""

import jax.numpy as jnp
from jax import Array

from numpyro_ino.linalg import for_order
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, plus_diagonal, squared
from numpyro_ino.solvers.blocks.basis import Basis
from numpyro_ino.solvers.predictive import PointCovariance, PredictiveCovariance, varies_in_space


class BlockCovariance(PredictiveCovariance):
    """`blocks` is `(blocks, count, size, size)`; `scale` is the prior's largest variance.

    Noise that is uniform in space must be white in the `basis`.
    """

    basis: Basis
    blocks: Array
    scale: Array

    def as_points(self) -> PointCovariance:
        matrices = self.basis.matrices(self.blocks)
        return PointCovariance(self.domain, self.backend, matrices, self.scale)

    def log_prob(self, residuals: Array, noise_variance: Array) -> Array:
        if varies_in_space(noise_variance.shape):
            return self.as_points().log_prob(residuals, noise_variance)
        basis, factors = self.basis, self._factors(noise_variance)
        whitened = for_order(basis.size, self.backend).solve(
            factors, self._flat(basis.by_function(residuals))
        )
        terms = squared(whitened) + 2 * jnp.log(diagonals(factors))[..., None] + LOG_2PI
        terms = terms.reshape(*self.blocks.shape[:3], -1) * ~basis.padding[:, None, :, None]
        return basis.log_jacobian - jnp.tensordot(basis.weights / 2, terms.sum(2), 1)

    def sample(self, normals: Array, noise_variance: Array) -> Array:
        if varies_in_space(noise_variance.shape):
            return self.as_points().sample(normals, noise_variance)
        standard = self.basis.white(normals)
        draws = self._factors(noise_variance) @ self._flat(standard)
        return self.basis.synthesise(draws.reshape(standard.shape))

    def project(self, functionals: Array, noise_variance: Array) -> Array:
        if varies_in_space(noise_variance.shape):
            return self.as_points().project(functionals, noise_variance)
        domain, basis = self.domain, self.basis
        # `analyse` weighs each free point by 1 / noise_factor, which a measurement does not.
        weights = domain.spread(domain.collect(functionals)) * domain.noise_factor[..., None]
        coordinates = basis.by_function(weights)
        right = self._noisy(noise_variance) @ coordinates * basis.weights[:, None, None, None]
        left = jnp.broadcast_to(coordinates.conj(), right.shape)
        return jnp.einsum("bjsk,bjsl->jkl", left, right).real

    def _noisy(self, noise_variance: Array) -> Array:
        padding = self.scale * self.basis.padding[:, None]
        return plus_diagonal(self.blocks, noise_variance.reshape(-1, 1) + padding)

    def _factors(self, noise_variance: Array) -> Array:
        backend = for_order(self.basis.size, self.backend)
        return backend.root(self._flat(self._noisy(noise_variance)), self.scale)

    def _flat(self, values: Array) -> Array:
        """One stack over the blocks and the functions."""
        values = values.reshape(len(values), -1, self.basis.size, values.shape[-1])
        shape = (*self.blocks.shape[:3], values.shape[-1])
        return jnp.broadcast_to(values, shape).reshape(-1, *shape[2:])
