"""What one draw of the hyperparameters predicts for a few new functions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.matrices import diagonals, safe_sqrt
from numpyro_ino.solvers.predictive import PredictiveCovariance


@dataclass(frozen=True)
class Gaussian:
    """mean + output_scale · (process + noise), independently for each function and channel.

    Every array broadcasts against `mean`, `(count, *domain.shape, channels)`, and has its axes.

    Attributes:
        latent_variance: The process's variance.
        noise_variance: Before `domain.noise_factor`.
        predictive: The process's, stacked over channel sets; None unless asked for.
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

    @property
    def variance(self) -> Array:
        total = self.latent_variance + self.noise_variance * self.domain.noise_factor[..., None]
        total = self.output_scale**2 * total
        total += 0 if self.unlearnt_variance is None else self.unlearnt_variance
        total += 0 if self.columns is None else jnp.sum(self.columns**2, -1)
        return jnp.broadcast_to(total, self.mean.shape)

    def log_prob(self, values: Array, inside: Array | None = None) -> Array:
        """`(count, columns)`, for `values` `(*mean.shape, columns)`, of those that are `inside`.

        That is a mask of the nodes, `domain.shape`, or of the values, `mean.shape`.
        """
        free = self.counted(inside)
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

        def normals(shape: tuple[int, ...], stream: int = 0) -> Array:
            own = jax.vmap(jax.random.fold_in, (0, None))(keys, stream) if stream else keys
            return jax.vmap(partial(jax.random.normal, shape=(*shape, count)))(own)

        event = self.mean.shape[1:]
        draws = self._by_channel(lambda each, *given: each.sample(*given), normals(event))
        draws = self.mean[..., None] + self.output_scale[..., None] * jnp.moveaxis(draws, 0, -2)
        if self.unlearnt_variance is not None:
            draws += safe_sqrt(self.unlearnt_variance)[..., None] * normals(event, 1)
        if self.columns is not None:
            weights = normals(self.columns.shape[-1:], 2)
            draws += jnp.einsum("j...k,jks->j...s", self.columns, weights)
        return draws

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
        axes = (None if shared else 0, values.ndim - 2, None if len(noise) == 1 else 0)
        return jax.vmap(fn, axes)(predictive, values, noise[0] if len(noise) == 1 else noise)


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
