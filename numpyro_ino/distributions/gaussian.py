"""What one draw of the hyperparameters predicts for a few new functions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from numpyro_ino.distributions.channels import Independent, Together
from numpyro_ino.domains.base import Domain, WithChannels
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import diagonals, reciprocal, safe_sqrt
from numpyro_ino.solvers.predictive import PointCovariance, PredictiveCovariance


@dataclass(frozen=True)
class Gaussian:
    """mean + output_scale · (process + noise), for each function alone.

    Every array broadcasts against `mean`, `(count, *domain.shape, channels)`, and has its axes.

    Attributes:
        latent_variance: The process's variance.
        noise_variance: Before `domain.noise_factor`.
        predictive: The process's, stacked over channel sets; None unless asked for. Where channels
            are correlated it is one, whose domain is `WithChannels`.
        unlearnt_variance: That of a further term, independent between nodes. It is for the
            nodes that densities leave out, and they ignore it.
        columns: `(*mean.shape, k)`. A further term is their sum with standard normal weights.
    """

    domain: Domain
    mean: Array
    latent_variance: Array
    noise_variance: Array
    output_scale: Array
    predictive: PredictiveCovariance | None
    unlearnt_variance: Array | None = None
    columns: Array | None = None

    @classmethod
    def of_matrices(
        cls,
        domain: Domain,
        backend: Backend,
        mean: Array,
        matrices: Array,
        noise: Array,
        unit: Array,
    ) -> "Gaussian":
        """From the arrays that `matrices` and `white_variance` give.

        Args:
            unit: Of `mean`'s shape: the standard deviations from which those were computed.
        """
        inverse, whole = reciprocal(unit), WithChannels(domain, mean.shape[-1])
        flat = inverse.reshape(len(mean), -1)
        matrices = flat[:, :, None] * matrices * flat[:, None]
        predictive = PointCovariance(cast(Domain, whole), backend, matrices[None], jnp.ones(1))
        random = ~domain.fixed[..., None]
        latent = jnp.maximum(diagonals(matrices), 0).reshape(mean.shape)
        white = noise * inverse**2 * reciprocal(jnp.asarray(whole.noise_factor))
        walls = (latent * unit**2 + noise) * ~random
        return cls(
            domain, mean, latent * random, white, jnp.where(unit > 0, unit, 0), predictive, walls
        )

    @property
    def is_coupled(self) -> bool:
        """Whether `predictive` has the covariance between channels."""
        return self.predictive is not None and isinstance(self.predictive.domain, WithChannels)

    @property
    def white_variance(self) -> Array:
        """The part of `variance` that is independent between values."""
        noise = self.output_scale**2 * self.noise_variance * self.domain.noise_factor[..., None]
        noise += 0 if self.unlearnt_variance is None else self.unlearnt_variance
        return jnp.broadcast_to(noise, self.mean.shape)

    @property
    def own_variance(self) -> Array:
        """That of the process and the noise."""
        total = self.latent_variance + self.noise_variance * self.domain.noise_factor[..., None]
        return jnp.broadcast_to(self.output_scale**2 * total, self.mean.shape)

    def with_own_variance(self, variance: Array) -> "Gaussian":
        """The same correlations with this `own_variance`, wherever there is any."""
        own = self.own_variance
        factor = safe_sqrt(jnp.where(own > 0, variance * reciprocal(own), 1))
        return replace(self, output_scale=self.output_scale * factor)

    def matrices(self) -> Array:
        """Between each function's values, `(count, size, size)`, without the `white_variance`."""
        matrices = jax.vmap(lambda each: each.as_points().matrices)(self.predictive)
        count, channels = len(self.mean), self.mean.shape[-1]
        layout = Together(channels) if self.is_coupled else Independent(channels, len(matrices))
        scale = self.output_scale * ~self.domain.fixed[..., None]
        scale = jnp.broadcast_to(scale, self.mean.shape).reshape(count, -1)
        total = (
            scale[:, :, None] * layout.matrices(matrices[:, :, :, None])[:, :, 0] * scale[:, None]
        )
        if self.columns is None:
            return total
        columns = self.columns.reshape(*scale.shape, -1)
        return total + columns @ columns.mT

    @property
    def variance(self) -> Array:
        total = self.own_variance
        total += 0 if self.unlearnt_variance is None else self.unlearnt_variance
        total += 0 if self.columns is None else jnp.sum(self.columns**2, -1)
        return jnp.broadcast_to(total, self.mean.shape)

    def log_prob(self, values: Array, inside: Array | None = None) -> Array:
        """`(count, columns)`, for `values` `(*mean.shape, columns)`, of those that are `inside`.

        That is a mask of the nodes, `domain.shape`, or of the values, `mean.shape`.
        """
        free = self.counted(inside)
        if self.is_coupled:
            free = inside = jnp.broadcast_to(free, self.mean.shape)
        output_scale = jnp.broadcast_to(jnp.where(free, self.output_scale, 1), self.mean.shape)

        def score(each: PredictiveCovariance, residuals: Array, noise_variance: Array) -> Array:
            if inside is None:
                return each.log_prob(residuals, noise_variance)
            if inside.ndim == self.domain.ndim:
                return each.marginal_log_prob(residuals, noise_variance, inside)
            return each.marginal_log_prob(residuals[..., 1:], noise_variance, residuals[..., 0] > 0)

        def standard(deviations: Array) -> Array:
            residuals = jnp.where(free[..., None], deviations, 0) / output_scale[..., None]
            if inside is not None and inside.ndim > self.domain.ndim:  # each channel takes its own
                residuals = jnp.concatenate([free[..., None], residuals], -1)
            return self._by_channel(score, residuals).sum(0)

        deviations = jnp.where(free[..., None], values - self.mean[..., None], 0)
        total = standard(deviations)
        if (columns := self.columns) is not None:
            widen = jax.checkpoint(partial(_low_rank_correction, standard))
            total += jax.lax.cond(columns.any(), widen, lambda *_: 0 * total, columns, deviations)
        return total - jnp.log(output_scale).reshape(len(output_scale), -1).sum(1, keepdims=True)

    def counted(self, inside: Array | None) -> Array:
        """Which values `log_prob` counts. It broadcasts against `mean`."""
        free: Any = self.domain.free[..., None]
        if inside is None:
            return free
        return free & (inside[..., None] if inside.ndim == self.domain.ndim else inside)

    def sample(self, keys: Array, count: int) -> Array:
        """Draws `(*mean.shape, count)`, from a key for each function."""
        normals = _normals(keys, (*self.mean.shape[1:], count), 0)
        draws = self._by_channel(lambda each, *given: each.sample(*given), normals)
        draws = draws[0] if self.is_coupled else jnp.moveaxis(draws, 0, -2)
        draws = self.mean[..., None] + self.output_scale[..., None] * draws
        return sum(self.sample_further(keys, count), draws)

    def sample_further(self, keys: Array, count: int) -> tuple[Array, Array]:
        """As `sample`, of the terms of `unlearnt_variance` and of `columns`."""
        unlearnt = smooth = jnp.zeros(())
        if self.unlearnt_variance is not None:
            normals = _normals(keys, (*self.mean.shape[1:], count), 1)
            unlearnt = safe_sqrt(self.unlearnt_variance)[..., None] * normals
        if self.columns is not None:
            weights = _normals(keys, (self.columns.shape[-1], count), 2)
            smooth = jnp.einsum("j...k,jks->j...s", self.columns, weights)
        return unlearnt, smooth

    def project(self, matrix: Array) -> tuple[Array, Array]:
        """The mean `(count, k)` and covariance under `matrix` `(k, *mean.shape[1:])`."""
        functionals = self.output_scale[..., None] * jnp.moveaxis(matrix, 0, -1)
        covariance = self._by_channel(lambda each, *given: each.project(*given), functionals).sum(0)
        rows, count = matrix.reshape(len(matrix), -1), len(self.mean)
        if self.unlearnt_variance is not None:
            walls = jnp.broadcast_to(self.unlearnt_variance, self.mean.shape).reshape(count, 1, -1)
            covariance += (rows * walls) @ rows.T
        if self.columns is not None:
            seen = rows @ self.columns.reshape(count, rows.shape[1], -1)
            covariance += seen @ seen.mT
        return jnp.einsum("j...,k...->jk", self.mean, matrix), covariance

    def _by_channel(self, fn: Callable[[Any, Array, Array], Array], values: Array) -> Array:
        """Stack `fn(covariance, values, noise)` over channels, sharing what they have in common."""
        predictive, noise = self.predictive, jnp.moveaxis(self.noise_variance, -1, 0)
        shared = len(jax.tree.leaves(predictive)[0]) == 1
        if shared:
            predictive = jax.tree.map(lambda x: x[0], predictive)
        if self.is_coupled:
            return fn(predictive, values, self.noise_variance)[None]
        axes = (None if shared else 0, values.ndim - 2, None if len(noise) == 1 else 0)
        return jax.vmap(fn, axes)(predictive, values, noise[0] if len(noise) == 1 else noise)


def _normals(keys: Array, shape: tuple[int, ...], stream: int) -> Array:
    own = jax.vmap(jax.random.fold_in, (0, None))(keys, stream) if stream else keys
    return jax.vmap(partial(jax.random.normal, shape=shape))(own)


def _low_rank_correction(
    log_prob: Callable[[Array], Array], columns: Array, values: Array
) -> Array:
    """What a centred normal's `log_prob` of `values` gains when its covariance K gains U Uᵀ.

    This is Woodbury's identity, with `columns` for U. The density's gradient at U is −K⁻¹U.
    """
    solved = -jax.grad(lambda x: log_prob(x).sum())(columns)
    columns, solved, values = (
        x.reshape(len(x), -1, x.shape[-1]) for x in (columns, solved, values)
    )
    root = jnp.linalg.cholesky(jnp.eye(columns.shape[-1]) + solved.mT @ columns)
    whitened = solve_triangular(root, solved.mT @ values, lower=True)
    return jnp.sum(whitened**2, 1) / 2 - jnp.log(diagonals(root)).sum(1, keepdims=True)
