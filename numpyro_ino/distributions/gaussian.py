"""What one draw of the hyperparameters predicts for a few new functions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.domains.base import Domain
from numpyro_ino.solvers.predictive import PredictiveCovariance


@dataclass(frozen=True)
class Gaussian:
    """mean + output_scale · (process + noise), independently for each function and channel.

    Every array broadcasts against `mean`, `(count, *domain.shape, channels)`, and has its axes.

    Attributes:
        latent_variance: The process's variance.
        noise_variance: Before `domain.noise_factor`.
        predictive: The process's, stacked over channel sets; None unless asked for.
    """

    domain: Domain
    mean: Array
    latent_variance: Array
    noise_variance: Array
    output_scale: Array
    predictive: PredictiveCovariance | None

    @property
    def variance(self) -> Array:
        total = self.latent_variance + self.noise_variance * self.domain.noise_factor[..., None]
        return jnp.broadcast_to(self.output_scale**2 * total, self.mean.shape)

    def log_prob(self, values: Array, inside: Array | None = None) -> Array:
        """`(count, columns)`, for `values` `(*mean.shape, columns)` at the nodes `inside`."""
        free = (self.domain.free & (True if inside is None else inside))[..., None]
        output_scale = jnp.broadcast_to(jnp.where(free, self.output_scale, 1), self.mean.shape)
        residuals = (
            jnp.where(free[..., None], values - self.mean[..., None], 0) / output_scale[..., None]
        )

        def score(each: PredictiveCovariance, residuals: Array, noise_variance: Array) -> Array:
            if inside is None:
                return each.log_prob(residuals, noise_variance)
            return each.as_points().marginal_log_prob(residuals, noise_variance, inside)

        standard = self._by_channel(score, residuals).sum(0)
        return standard - jnp.log(output_scale).reshape(len(output_scale), -1).sum(1, keepdims=True)

    def sample(self, normals: Array) -> Array:
        """Draws from standard normal values, both `(*mean.shape, columns)`."""
        draws = self._by_channel(lambda each, *given: each.sample(*given), normals)
        return self.mean[..., None] + self.output_scale[..., None] * jnp.moveaxis(draws, 0, -2)

    def project(self, matrix: Array) -> tuple[Array, Array]:
        """The mean `(count, k)` and covariance under `matrix` `(k, *mean.shape[1:])`."""
        functionals = self.output_scale[..., None] * jnp.moveaxis(matrix, 0, -1)
        covariance = self._by_channel(lambda each, *given: each.project(*given), functionals)
        return jnp.einsum("j...,k...->jk", self.mean, matrix), covariance.sum(0)

    def _by_channel(self, fn: Callable[[Any, Array, Array], Array], values: Array) -> Array:
        """Stack `fn(covariance, values, noise)` over channels, sharing what they have in common."""
        predictive, noise = self.predictive, jnp.moveaxis(self.noise_variance, -1, 0)
        shared = len(jax.tree.leaves(predictive)[0]) == 1
        if shared:
            predictive = jax.tree.map(lambda x: x[0], predictive)
        axes = (None if shared else 0, values.ndim - 2, None if len(noise) == 1 else 0)
        return jax.vmap(fn, axes)(predictive, values, noise[0] if len(noise) == 1 else noise)
