"""Prediction and cross-validation through the inducing points."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, inner_products, keep_only, plus_diagonal
from numpyro_ino.memory import require_memory, split_evenly
from numpyro_ino.solvers.dense import Nodes
from numpyro_ino.solvers.factor import Factor, LowRankUpdate, Moments
from numpyro_ino.solvers.inducing.points import TILE, InducingPoints
from numpyro_ino.solvers.leaving_out import by_group, for_each, from_free_nodes
from numpyro_ino.solvers.predictive import PointCovariance
from numpyro_ino.solvers.problem import Observations

# Smaller matrix products lose more speed than symmetry saves.
_LEAST_PANEL, _MOST_PANELS = 400, 5


class InducingFactor(Factor):
    """A linear model on the features: its weights' precision's factor, and their whitened mean.

    `noise_variance` has an entry for each training value, and includes its share of the variance
    that the inducing points leave unexplained.
    """

    inducing: InducingPoints
    factor: Array
    whitened: Array
    noise_variance: Array

    @classmethod
    def of(
        cls,
        inducing: InducingPoints,
        covariance: CovarianceOperator,
        observations: Observations,
        typical: Array,
    ) -> "InducingFactor":
        """Condition on all values. The points leave a `typical` variance of each unexplained."""
        backend, count = inducing.backend, len(inducing.real)
        noise, residuals, kept = observations.flatten(covariance.domain)

        def add_tile(totals: tuple, tile: Array, features: Array, unexplained: Array) -> tuple:
            at = jnp.minimum(tile, len(kept) - 1)
            # Weighing by a value's own share alone would ignore all but the inducing points.
            variance = noise[at] + (unexplained + typical) / 2
            both = jnp.concatenate([features.T, residuals[at]], 1)
            both = whiten_noise(backend, covariance, variance, kept[at] & (tile < len(kept)), both)
            features, values = jnp.split(both, [count], 1)
            added = _lower_panels(features), features.T @ values
            return jax.tree.map(jnp.add, totals, added), variance

        by_function = covariance.count, covariance.domain.size  # which a residual ties together
        tiles, size = by_function if covariance.residual else split_evenly(len(kept), 2 * TILE)
        start = _lower_panels(jnp.zeros((0, count))), jnp.zeros((count, residuals.shape[-1]))
        (panels, projected), variance = inducing.scan(
            covariance, add_tile, start, np.arange(tiles * size).reshape(tiles, size)
        )
        factor = backend.cholesky((_symmetric(panels) + jnp.eye(count))[None])
        whitened = backend.solve(factor, projected[None])[0]
        return cls(inducing, factor, whitened, variance.ravel()[: len(kept)])

    @staticmethod
    def prediction_size(
        covariance: CovarianceOperator, domain: Domain, width: int, joint: bool
    ) -> int:
        """As `Solver.prediction_size`, where each value takes arrays of this `width`."""
        if covariance.domain.continues(domain):
            return domain.size * max(width, joint * domain.size)
        own = covariance.domain.size
        return max(own * width, domain.size * (domain.size if joint else own))

    def weights(self, whitened: Array) -> Array:
        """Those by which `InducingPoints.cross` gives the operator, for these `whitened` ones."""
        backend = self.inducing.backend
        weights = backend.solve(self.factor, whitened[None], transpose=True)
        weights = backend.solve(self.inducing.root, weights, transpose=True)[0]
        return weights * self.inducing.real[:, None]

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
        covariance, at = self.inducing.with_new(covariance, inputs, input_domain)
        training, count, backend = covariance.domain, len(inputs), self.inducing.backend
        cross, prior = self.inducing.cross(covariance, at)
        features, unexplained = self.inducing.whiten(cross, prior)
        uncertain = backend.solve(self.factor, features[None])[0]

        def interpolated(values: Array) -> Array:
            """`(count, *domain.shape, k)` from `(count, training.size, k)`; 0 at fixed nodes."""
            values = training.interpolate(values.reshape(count, *training.shape, -1), domain)
            return values * ~domain.fixed[..., None]

        # By way of these weights, a program that needs only the mean skips both large solves.
        mean = interpolated(inner_products(self.weights(self.whitened), cross).T)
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

    def between(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Array:
        covariance, at = self.inducing.with_new(covariance, inputs, input_domain)
        training, count = covariance.domain, len(inputs)
        features = self.inducing.features(covariance, at)[0]
        uncertain = self.inducing.backend.solve(self.factor, features[None])[0]
        if not joint and training.same_nodes(domain):
            prior = jax.lax.map(covariance.entries, at.reshape(count, -1).T)
            sides = (side.reshape(-1, count, training.size) for side in (uncertain, features))
            added, taken = (jnp.einsum("kix,kjx->ijx", side, side) for side in sides)
            return (jnp.moveaxis(prior, 0, -1) + added - taken) * ~domain.fixed.ravel()
        matrix = covariance.entries(at) - gram(features) + gram(uncertain)
        for _ in range(2):
            rows = training.interpolate(matrix.reshape(count, *training.shape, -1), domain)
            matrix = (rows * ~domain.fixed[..., None]).reshape(count * domain.size, -1).T
        matrix = matrix.reshape((count, domain.size) * 2)
        return matrix if joint else jnp.einsum("ixjx->ijx", matrix)

    def path_basis(self, covariance: CovarianceOperator) -> Nodes:
        return Nodes(covariance.domain, self.inducing.backend)

    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        new = self.inducing.with_new(covariance, inputs, covariance.domain)
        features = self.inducing.features(*new)[0]
        uncertain = self.inducing.backend.solve(self.factor, features[None])[0]
        mean = (uncertain.T @ self.whitened).reshape(*inputs.shape[:-1], -1)
        both = jnp.concatenate([features, uncertain]).reshape(
            1, -1, len(inputs), covariance.domain.size
        )
        return LowRankUpdate(
            mean, jnp.moveaxis(both, 2, 0), jnp.repeat(jnp.array([1.0, -1.0]), len(features))
        )

    def left_out(
        self,
        covariance: CovarianceOperator,
        observations: Observations,
        groups: Array | None,
        joint: bool,
    ) -> Moments:
        """A function that has more values than there are points is taken out of their precision."""
        if groups is None and covariance.domain.size > 2 * len(self.whitened):
            groups = jnp.arange(covariance.count)
        return self._leave_out(covariance, observations, groups, joint)[1]

    def _leave_out(
        self,
        covariance: CovarianceOperator,
        observations: Observations,
        groups: Array | None,
        joint: bool,
    ) -> tuple[Array | None, Moments]:
        """Take each function's values out of the posterior, with the same inducing points.

        Let C be the covariance of its fitted values, D that of its noise and residual, and e its
        errors. The mean moves by −C (D − C)⁻¹ e, and C gains C (D − C)⁻¹ C.
        """
        backend, size = self.inducing.backend, covariance.domain.size
        if groups is not None:
            inputs, leaving = jnp.asarray(covariance.inputs), self.leaving(covariance, observations)
            domains = covariance.inputs_on, covariance.domain

            def without(group: Array) -> Callable[[Array], Moments]:
                factor = leaving(group)
                return lambda i: factor.predict(covariance, inputs[i][None], *domains, joint)

            return None, by_group(groups, without)
        require_memory(
            32 * size**2,
            f"Leaving out a function of {size} points with the inducing solver",
            "Use a coarser grid, or a stationary kernel.",
        )
        _, residuals, counted = observations.flatten(covariance.domain)
        residual = covariance.residual_matrix()

        def one(_: None, at: Array, features: Array, unexplained: Array) -> tuple[None, tuple]:
            uncertain = backend.solve(self.factor, features[None])[0]
            kept, noise = counted[at], self.noise_variance[at]
            fitted, among = uncertain.T @ self.whitened, gram(uncertain)
            own = plus_diagonal(residual, noise)
            root = backend.cholesky(keep_only(own - among, kept)[None])
            columns = jnp.concatenate([among, residuals[at] - fitted], 1) * kept[:, None]
            gains, errors = jnp.split(backend.solve(root, columns[None])[0], [size], 1)
            # The held-out errors have the covariance D (D − C)⁻¹ D.
            pivots = jnp.where(kept, noise, 1)
            if covariance.residual is not None:
                pivots = diagonals(backend.cholesky(keep_only(own, kept)[None]))[0] ** 2
            constant = 2 * jnp.log(pivots / diagonals(root)).sum() + kept.sum() * LOG_2PI
            log_prob = -0.5 * (jnp.sum(errors**2) + errors.shape[1] * constant)
            variance = unexplained + diagonals(residual + among) + jnp.sum(gains**2, 0)
            matrix = None
            if joint:
                matrix = covariance.entries(at) - gram(features) + among + gram(gains)
            return None, (log_prob, fitted - gains.T @ errors, variance, matrix)

        rows = np.arange(covariance.size).reshape(covariance.count, size)
        log_prob, *moments = self.inducing.scan(covariance, one, None, rows)[1]
        return log_prob, from_free_nodes(covariance.domain, backend, *moments)

    def leaving(
        self, covariance: CovarianceOperator, observations: Observations
    ) -> Callable[[Array], "InducingFactor"]:
        """From a mask `(n,)`, the factor without those functions, on the same inducing points."""
        backend, size = self.inducing.backend, covariance.domain.size
        _, residuals, kept = observations.flatten(covariance.domain)
        totals = gram(self.factor[0].T), self.factor[0] @ self.whitened

        def subtract(i: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
            at = i * size + jnp.arange(size)
            both = jnp.concatenate([self.inducing.features(covariance, at)[0].T, residuals[at]], 1)
            both = whiten_noise(backend, covariance, self.noise_variance[at], kept[at], both)
            features, values = jnp.split(both, [len(self.whitened)], 1)
            return totals[0] - gram(features), totals[1] - features.T @ values

        def without(group: Array) -> "InducingFactor":
            precision, projected = for_each(group, subtract, totals)
            factor = backend.cholesky(precision[None])
            return replace(self, factor=factor, whitened=backend.solve(factor, projected[None])[0])

        return without


def whiten_noise(
    backend: Backend, covariance: CovarianceOperator, variance: Array, kept: Array, columns: Array
) -> Array:
    """W times `columns`, where WᵀW is the precision of some values given the operator.

    If there is a residual, they must be those of one function.
    """
    if covariance.residual is None:
        return (kept / jnp.sqrt(variance))[:, None] * columns
    own = keep_only(plus_diagonal(covariance.residual_matrix(), variance), kept)
    return backend.solve(backend.cholesky(own[None]), (kept[:, None] * columns)[None])[0]


def gram(columns: Array) -> Array:
    """Xᵀ X."""
    return inner_products(columns, columns)


def _lower_panels(columns: Array) -> list[Array]:
    """Xᵀ X in a few panels of rows, each only as far as the diagonal."""
    rows, count = columns.T, columns.shape[1]
    edges = np.linspace(0, count, np.clip(count // _LEAST_PANEL, 1, _MOST_PANELS) + 1).astype(int)
    return [rows[start:end] @ rows[:end].T for start, end in itertools.pairwise(edges)]


def _symmetric(panels: list[Array]) -> Array:
    """The whole matrix of some `_lower_panels`."""
    count = panels[-1].shape[1]
    lower = jnp.concatenate([jnp.pad(x, ((0, 0), (0, count - x.shape[1]))) for x in panels])
    return jnp.where(jnp.tri(count, dtype=bool), lower, lower.T)
