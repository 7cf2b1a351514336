"""The covariance over space of each of a few predicted functions.

Values are `(count, *domain.shape, columns)`. `noise_variance` has the axes of
`(count, *domain.shape)`, against which it broadcasts.
"""

from abc import abstractmethod

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, keep_only, plus_diagonal
from numpyro_ino.pytree import Pytree


class PredictiveCovariance(Pytree):
    """The covariance of each of `count` functions, to which each method adds the noise."""

    domain: Domain = eqx.field(static=True)
    backend: Backend = eqx.field(static=True)

    @abstractmethod
    def log_prob(self, residuals: Array, noise_variance: Array) -> Array:
        """`(count, columns)`."""

    @abstractmethod
    def sample(self, normals: Array, noise_variance: Array) -> Array:
        """Turn standard normal values into draws."""

    @abstractmethod
    def project(self, functionals: Array, noise_variance: Array) -> Array:
        """The covariance `(count, k, k)` of k linear measurements."""

    @abstractmethod
    def as_points(self) -> "PointCovariance":
        """The same covariance, as whole matrices."""

    def marginal_log_prob(self, residuals: Array, noise_variance: Array, kept: Array) -> Array:
        """As `log_prob`, of the nodes `kept` alone: `domain.shape` or `(count, *domain.shape)`."""
        return self.as_points().marginal_log_prob(residuals, noise_variance, kept)


class PointCovariance(PredictiveCovariance):
    """`matrices` is `(count, domain.size, domain.size)`; `scale` the prior's largest variance."""

    matrices: Array
    scale: Array

    def as_points(self) -> "PointCovariance":
        return self

    def _noisy(self, noise_variance: Array) -> Array:
        """The covariance among the free points."""
        free, count = np.flatnonzero(self.domain.free), len(self.matrices)
        noise_variance = jnp.broadcast_to(
            noise_variance * self.domain.noise_factor, (count, *self.domain.shape)
        )
        return plus_diagonal(
            self.matrices[:, free][:, :, free], noise_variance.reshape(count, -1)[:, free]
        )

    def log_prob(self, residuals: Array, noise_variance: Array) -> Array:
        factors = self.backend.root(self._noisy(noise_variance), self.scale)
        whitened = self.backend.solve(factors, residuals[:, self.domain.free])
        constant = 2 * jnp.log(diagonals(factors)) + LOG_2PI
        return -0.5 * jnp.sum(whitened**2 + constant[..., None], axis=1)

    def marginal_log_prob(self, residuals: Array, noise_variance: Array, kept: Array) -> Array:
        kept = kept[..., self.domain.free]
        scale = jax.lax.stop_gradient(jnp.maximum(self.scale, noise_variance.max()))
        factors = self.backend.root(scale * keep_only(self._noisy(noise_variance) / scale, kept))
        residuals = jnp.where(kept[..., None], residuals[:, self.domain.free], 0)
        whitened = self.backend.solve(factors, residuals)
        constant = kept * (2 * jnp.log(diagonals(factors)) + LOG_2PI)
        return -0.5 * jnp.sum(whitened**2 + constant[..., None], axis=1)

    def sample(self, normals: Array, noise_variance: Array) -> Array:
        factors = self.backend.root(self._noisy(noise_variance), self.scale)
        return self.domain.spread(factors @ normals[:, self.domain.free])

    def project(self, functionals: Array, noise_variance: Array) -> Array:
        folded = self.domain.collect(functionals)
        return folded.mT @ self._noisy(noise_variance) @ folded


def varies_in_space(noise_shape: tuple[int, ...]) -> bool:
    """Whether noise of this shape, against `(count, *domain.shape)`, differs between nodes."""
    return max(noise_shape[1:], default=1) > 1
