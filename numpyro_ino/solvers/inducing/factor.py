"""Prediction and cross-validation through the inducing points."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, keep_only, plus_diagonal
from numpyro_ino.memory import require_memory
from numpyro_ino.solvers.factor import Factor, HeldOut, LowRankUpdate, Moments
from numpyro_ino.solvers.inducing.points import InducingPoints
from numpyro_ino.solvers.predictive import PointCovariance

# Smaller matrix products lose more speed than symmetry saves.
_LEAST_BLOCK = 256


class LeftOut(NamedTuple):
    """Each function's prediction from the others, at every node, whether observed or not.

    Attributes:
        log_prob: `(n,)`, over its observed values.
        mean: `(n, m, channels)`.
        variance: `(n, m)`, with the noise.
    """

    log_prob: Array
    mean: Array
    variance: Array


class InducingFactor(Factor):
    """A linear model on the features: its weights' precision's factor, and their whitened mean.

    `residuals`, `noise_variance` and `kept` have an entry for each training value. `typical` is
    the mean variance that the inducing points leave unexplained.
    """

    inducing: InducingPoints
    factor: Array
    whitened: Array
    residuals: Array
    noise_variance: Array
    kept: Array
    typical: Array

    def is_positive_definite(self) -> Array:
        return jnp.isfinite(diagonals(self.factor)).all()

    def predict(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Moments:
        """The operator acts on the training grid: other inputs and outputs are interpolated."""
        training, count, backend = covariance.domain, len(inputs), self.inducing.backend
        covariance, at = _with_new(covariance, input_domain.interpolate(inputs, training))
        cross, prior = self.inducing.cross(covariance, at)
        features, unexplained = self.inducing.whiten(cross, prior)
        uncertain = backend.solve(self.factor, features[None])[0]
        # By way of these weights, a program that needs only the mean skips both large solves.
        weights = backend.solve(self.factor, self.whitened[None], transpose=True)
        weights = backend.solve(self.inducing.root, weights, transpose=True)[0]

        def interpolated(values: Array) -> Array:
            """`(count, *domain.shape, k)` from `(count, training.size, k)`; 0 at fixed nodes."""
            values = training.interpolate(values.reshape(count, *training.shape, -1), domain)
            return values * ~domain.fixed[..., None]

        mean = interpolated(cross.T @ (weights * self.inducing.real[:, None]))
        if not joint and training.same_nodes(domain):
            own = interpolated(unexplained + jnp.sum(uncertain**2, 0))[..., 0]
            return Moments(mean, own + covariance.residual_variance(training) * ~domain.fixed)
        prior = jax.vmap(covariance.entries)(at.reshape(count, -1))
        sides = (side.reshape(-1, count, training.size) for side in (uncertain, features))
        added, taken = (jnp.einsum("kjx,kjy->jxy", side, side) for side in sides)
        matrices = prior + added - taken
        if not joint:
            weights = interpolated(jnp.tile(jnp.eye(training.size), (count, 1, 1)))
            return Moments(mean, jnp.maximum(jnp.sum(weights * interpolated(matrices), -1), 0))
        for _ in range(2):
            matrices = interpolated(matrices).reshape(count, domain.size, -1).mT
        variance = jnp.maximum(diagonals(matrices), 0).reshape(count, *domain.shape)
        return Moments(mean, variance, PointCovariance(domain, backend, matrices, prior.max()))

    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        features = self.inducing.features(*_with_new(covariance, inputs))[0]
        uncertain = self.inducing.backend.solve(self.factor, features[None])[0]
        mean = (uncertain.T @ self.whitened).reshape(*inputs.shape[:-1], -1)
        both = jnp.concatenate([features, uncertain]).reshape(
            1, -1, len(inputs), covariance.domain.size
        )
        return LowRankUpdate(
            mean, jnp.moveaxis(both, 2, 0), jnp.repeat(jnp.array([1.0, -1.0]), len(features))
        )

    def held_out(self, covariance: CovarianceOperator, groups: Array | None = None) -> HeldOut:
        """It leaves out single functions only. The variances are those that `predict` gives."""
        assert groups is None
        shape, (log_prob, mean, variance) = covariance.inputs.shape[:-1], self.left_out(covariance)
        residuals = (self.residuals - mean.reshape(self.residuals.shape)) * self.kept[:, None]
        return HeldOut(
            log_prob, residuals.reshape(*shape, -1), (variance.ravel() * self.kept).reshape(shape)
        )

    def left_out(self, covariance: CovarianceOperator) -> LeftOut:
        """Take each function's values out of the posterior.

        Let C be the covariance of its fitted values, D that of its noise and residual, and e its
        errors. The mean moves by −C (D − C)⁻¹ e, and C gains C (D − C)⁻¹ C.
        """
        backend, size = self.inducing.backend, covariance.domain.size
        require_memory(
            32 * size**2,
            f"Leaving out a function of {size} points with the inducing solver",
            "Use a coarser grid, or a stationary kernel.",
        )
        residual = covariance.residual_matrix()

        def one(_: None, at: Array, features: Array, unexplained: Array) -> tuple[None, LeftOut]:
            features = backend.solve(self.factor, features[None])[0]
            kept, noise = self.kept[at], self.noise_variance[at]
            fitted, among = features.T @ self.whitened, gram(features)
            own = plus_diagonal(residual, noise)
            root = backend.cholesky(keep_only(own - among, kept)[None])
            columns = jnp.concatenate([among, self.residuals[at] - fitted], 1) * kept[:, None]
            gains, errors = jnp.split(backend.solve(root, columns[None])[0], [size], 1)
            # The held-out errors have the covariance D (D − C)⁻¹ D.
            pivots = jnp.where(kept, noise, 1)
            if covariance.residual is not None:
                pivots = diagonals(backend.cholesky(keep_only(own, kept)[None]))[0] ** 2
            constant = 2 * jnp.log(pivots / diagonals(root)).sum() + kept.sum() * LOG_2PI
            log_prob = -0.5 * (jnp.sum(errors**2) + errors.shape[1] * constant)
            # Training counted half of a value's own unexplained variance, and half of the typical.
            variance = diagonals(own) + (unexplained - self.typical) / 2
            variance += diagonals(among) + jnp.sum(gains**2, 0)
            return None, LeftOut(log_prob, fitted - gains.T @ errors, variance)

        rows = np.arange(covariance.size).reshape(covariance.count, size)
        return self.inducing.scan(covariance, one, None, rows)[1]


def gram(columns: Array) -> Array:
    """Xᵀ X. Of a large one only the blocks on one side of the diagonal are computed."""
    if (half := columns.shape[1] // 2) < _LEAST_BLOCK:
        return columns.T @ columns
    first, second = jnp.split(columns, [half], 1)
    corner = first.T @ second
    return jnp.block([[gram(first), corner], [corner.T, gram(second)]])


def _with_new(covariance: CovarianceOperator, inputs: Array) -> tuple[CovarianceOperator, Array]:
    """The covariance among the training and new functions, and the rows of the new ones."""
    both, size = jnp.concatenate([covariance.inputs, inputs]), covariance.domain.size
    return covariance.with_inputs(both), jnp.arange(covariance.count * size, len(both) * size)
