"""An approximate solver for kernels with one spatial layer, such as `LocalConv`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.checks import check_count
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import diagonals, keep_only, plus_diagonal
from numpyro_ino.memory import require_memory, split_evenly
from numpyro_ino.solvers.base import Cost, Solver
from numpyro_ino.solvers.dense import Dense, LinearSystem
from numpyro_ino.solvers.factor import (
    Factor,
    HeldOut,
    LowRankUpdate,
    Moments,
    held_out_from_precision,
)
from numpyro_ino.solvers.predictive import PointCovariance
from numpyro_ino.solvers.problem import NoiseStructure, Observations

# Matrix products reach their speed with about this many points at a time.
_TILE = 1024
# Jitter on the inducing values' covariance, in rounding errors of its trace.
_JITTER = 100


@dataclass(frozen=True)
class Inducing(Solver):
    """Approximate, for kernels whose only spatial layers are convolutions of the inputs.

    `log_prob` is the exact density of a fixed random subset of the observed values. Conditioning
    uses them all, through the operator's values at some random points; what those leave unexplained
    counts as noise. `loo` is exact for that approximation. Drawing from the prior uses `Dense`.

    Attributes:
        count: The number of inducing points. With as many as there are outputs, nothing is lost.
        subset: The number of values that `log_prob` counts.
        seed: Chooses both sets.

    Examples:
        >>> Inducing(count=1000, subset=500).exact  # for InfiniteNO(..., solver=Inducing(...))
        False
    """

    name: ClassVar[str] = "inducing"
    exact: ClassVar[bool] = False
    holds_out_groups: ClassVar[bool] = False
    count: int = 3000
    subset: int = 1500
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("count", self.count)
        check_count("subset", self.subset)

    def obstacle(
        self, covariance: CovarianceOperator, noise_structure: NoiseStructure
    ) -> str | None:
        if (layer := covariance.structure.without_entries) is None:
            return None
        return (
            f"it cannot evaluate {layer}, as its only spatial layers are convolutions applied "
            'straight to the inputs. Make the later layers pointwise, or use solver="auto"'
        )

    def cost(self, covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Cost:
        points, (images, width) = self._most_points(covariance), covariance.entry_size
        matrices = 6 * max(images, noise_structure.channel_sets) * points**2
        matrices += 4 * covariance.domain.size**2 if covariance.residual else 0
        return Cost(
            covariance.size * points * (3 * points + covariance.terms * images * (2 * width + 100)),
            8 * (matrices + 4 * (points + images * _TILE) * width),
            16 * min(self.count, covariance.size) ** 2,
            "Lower the solver's count and subset, or use a coarser grid.",
        )

    def describe(self, covariance: CovarianceOperator) -> str:
        return (
            "The inducing solver is approximate: predictions come from all the values, through "
            f"{min(self.count, covariance.size)} inducing points."
        )

    def _most_points(self, covariance: CovarianceOperator) -> int:
        """The order of the largest matrix."""
        return min(max(self.count, self.subset), covariance.size)

    def _choose(self, kept: Array, count: int, stream: int) -> Array:
        """Random rows, the observed ones first."""
        order = jnp.asarray(np.random.default_rng([self.seed, stream]).permutation(len(kept)))
        first = jax.lax.optimization_barrier(kept)[order]  # or the compiler searches it, slowly
        return order[jnp.nonzero(first, size=min(count, len(kept)), fill_value=-1)[0]]

    def log_prob(self, covariance: CovarianceOperator, observations: Observations) -> Array:
        noise, residuals, kept = observations.flatten(covariance.domain)
        points = self._choose(kept, self.subset, 0)
        matrix = covariance.entries(points)
        real = jnp.arange(len(points)) < kept.sum()
        return (
            LinearSystem(matrix, noise[points], residuals[points], real)
            .padded()
            .log_density(self.backend)
        )

    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array:
        dense = Dense(lapack=self.lapack)
        dense.check(covariance, NoiseStructure(noise_variance.shape))
        return dense.sample(covariance, noise_variance, normals)

    def factorise(
        self, covariance: CovarianceOperator, observations: Observations
    ) -> "InducingFactor":
        backend = self.backend
        noise, residuals, kept = observations.flatten(covariance.domain)
        points = self._choose(kept, self.count, 1)
        real = jnp.arange(len(points)) < kept.sum()
        operator = covariance.without_residual
        matrix = operator.entries(points) * (real[:, None] & real)
        limits = jnp.finfo(matrix.dtype)
        jitter = _JITTER * limits.eps * jnp.maximum(jnp.trace(matrix), limits.tiny**0.25)
        root = backend.cholesky(plus_diagonal(matrix[None], jitter))
        inducing = InducingPoints(backend, points, real, root)
        sample = self._choose(kept, _TILE // 2, 2)
        typical = jnp.mean(inducing.features(covariance, sample)[1] * kept[sample]) + jitter

        def add_tile(totals: tuple, tile: Array) -> tuple[tuple, Array]:
            at = jnp.minimum(tile, len(kept) - 1)
            features, unexplained = inducing.features(covariance, at)
            # Weighing by a value's own share alone would ignore all but the inducing points.
            variance = noise[at] + (unexplained + typical) / 2
            whiten = _whitener(backend, covariance, variance, kept[at] & (tile < len(kept)))
            features = whiten(features.T)
            precision = totals[0] + features.T @ features
            return (precision, totals[1] + features.T @ whiten(residuals[at])), variance

        by_function = covariance.count, covariance.domain.size  # which a residual ties together
        tiles, size = by_function if covariance.residual else split_evenly(len(kept), 2 * _TILE)
        start = jnp.eye(len(points)), jnp.zeros((len(points), residuals.shape[-1]))
        (precision, projected), variance = jax.lax.scan(
            add_tile, start, jnp.arange(tiles * size).reshape(tiles, size)
        )
        factor = backend.cholesky(precision[None])
        whitened = backend.solve(factor, projected[None])[0]
        variance = variance.ravel()[: len(kept)]
        return InducingFactor(inducing, factor, whitened, residuals, variance, kept, typical)

    def refinement(self, domain: Domain, *others: Domain) -> tuple[int, ...]:
        return (1,) * domain.ndim

    def prediction_size(
        self, covariance: CovarianceOperator, domain: Domain, missing: int | None, joint: bool
    ) -> int:
        points, (images, width) = self._most_points(covariance), covariance.entry_size
        matrix = domain.size * (domain.size if joint else covariance.domain.size)
        return images * max(covariance.domain.size * max(points, width), matrix)


class InducingPoints(eqx.Module):
    """The inducing points, which of them are not padding, and their covariance's factor."""

    backend: Backend = eqx.field(static=True)
    points: Array
    real: Array
    root: Array

    def features(self, covariance: CovarianceOperator, at: Array) -> tuple[Array, Array]:
        """Whitened features `(points, len(at))`, and the variance that they leave unexplained.

        Both are the operator's own, without the residual.
        """
        covariance = covariance.without_residual
        cross = covariance.entries(self.points, at) * self.real[:, None]
        features = self.backend.solve(self.root, cross[None])[0]
        return features, jnp.maximum(covariance.diagonal_entries(at) - jnp.sum(features**2, 0), 0)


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
        features, _ = self.inducing.features(covariance, at)
        uncertain = backend.solve(self.factor, features[None])[0]

        def interpolated(values: Array) -> Array:
            """`(count, *domain.shape, k)` from `(count, training.size, k)`; 0 at fixed nodes."""
            values = training.interpolate(values.reshape(count, *training.shape, -1), domain)
            return values * ~domain.fixed[..., None]

        mean = interpolated(uncertain.T @ self.whitened)
        if not joint and training.same_nodes(domain):
            variance = covariance.diagonal_entries(at) - jnp.sum(features**2 - uncertain**2, 0)
            return Moments(mean, interpolated(jnp.maximum(variance, 0))[..., 0])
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
        backend = self.inducing.backend
        shape = covariance.inputs.shape[:-1]
        require_memory(
            32 * covariance.domain.size**2,
            f"Leaving out a function of {covariance.domain.size} points with the inducing solver",
            "Use a coarser grid, or a stationary kernel.",
        )

        def one(at: Array) -> HeldOut:
            features, unexplained = self.inducing.features(covariance, at)
            features = backend.solve(self.factor, features[None])[0]
            whiten = _whitener(backend, covariance, self.noise_variance[at], self.kept[at])
            weighted = whiten(whiten(features.T), transpose=True)
            errors = self.residuals[at] - features.T @ self.whitened
            alpha = whiten(whiten(errors), transpose=True)
            precision = whiten(whiten(jnp.eye(len(at))), transpose=True) - weighted @ weighted.T
            result = held_out_from_precision(
                backend, precision[None], alpha[None], self.kept[at][None]
            )
            # Training counted half of a value's own unexplained variance, and half of the typical.
            correction = self.kept[at] * (unexplained - self.typical) / 2
            return result._replace(variance=result.variance + correction)

        assert groups is None
        result = jax.lax.map(one, jnp.arange(math.prod(shape)).reshape(covariance.count, -1))
        return HeldOut(
            result.log_prob[:, 0],
            result.residuals.reshape(*shape, -1),
            result.variance.reshape(shape),
        )


def _whitener(
    backend: Backend, covariance: CovarianceOperator, variance: Array, kept: Array
) -> Callable[..., Array]:
    """Multiplies by W or Wᵀ, where WᵀW is the precision of some values given the operator.

    If there is a residual, they must be those of one function.
    """
    if covariance.residual is None:
        return lambda columns, transpose=False: (kept / jnp.sqrt(variance))[:, None] * columns
    own = keep_only(plus_diagonal(covariance.residual_matrix(), variance), kept)
    root = backend.cholesky(own[None])
    return lambda x, transpose=False: backend.solve(root, (kept[:, None] * x)[None], transpose)[0]


def _with_new(covariance: CovarianceOperator, inputs: Array) -> tuple[CovarianceOperator, Array]:
    """The covariance among the training and new functions, and the rows of the new ones."""
    both, size = jnp.concatenate([covariance.inputs, inputs]), covariance.domain.size
    return covariance.with_inputs(both), jnp.arange(covariance.count * size, len(both) * size)
