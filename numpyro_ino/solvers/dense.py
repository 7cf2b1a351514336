"""The exact solver for any kernel: a Cholesky factor of the whole covariance."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator, CrossCovariance
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, is_positive_definite, plus_diagonal
from numpyro_ino.solvers.base import ENTRY_WORK, Cost, Solver
from numpyro_ino.solvers.factor import Factor, LowRankUpdate, Moments
from numpyro_ino.solvers.leaving_out import from_free_nodes, whiten_blocks
from numpyro_ino.solvers.predictive import PointCovariance
from numpyro_ino.solvers.problem import NoiseStructure, Observations


@dataclass(frozen=True)
class Dense(Solver):
    """Exact for every kernel and noise, at (functions × points)³ work.

    Examples:
        >>> Dense().exact  # for InfiniteNO(..., solver=Dense())
        True
    """

    name: ClassVar[str] = "dense"

    def cost(self, covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Cost:
        structure, order, count = covariance.structure, covariance.size, covariance.count
        remedy = "Use fewer functions or points, "
        if structure.stationary:
            remedy += "or the spectral solver, which needs noise that does not vary in space."
        else:
            remedy += 'solver="inducing", ' * (structure.without_entries is None)
            remedy += (
                f"or a kernel without {structure.cause} on the inputs, which allows the spectral "
                "solver."
            )
        entries = covariance.terms * count**2 * max(covariance.pair_size, covariance.domain.size**2)
        matrices = (min(covariance.terms, 3) + 2 * noise_structure.channel_sets) * order**2
        peak = 8 * (matrices + 8 * count * covariance.pair_size)
        stored = 8 * order * (order + (noise_structure.missing or 0))
        return Cost(ENTRY_WORK * entries + order**3 / 3, peak, stored, remedy)

    def log_prob(self, covariance: CovarianceOperator, observations: Observations) -> Array:
        return LinearSystem.of(covariance, observations).log_density(self.backend)

    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array:
        system = LinearSystem.of(covariance, Observations(normals, noise_variance))
        domain = covariance.domain
        draws = self.backend.root(system.noisy_matrix[None]) @ system.residuals
        return domain.spread(draws.reshape(normals.shape)[:, domain.free])

    def factorise(self, covariance: CovarianceOperator, observations: Observations) -> Factor:
        matrix, columns = covariance.matrix().reshape(covariance.size, -1), None
        if observations.missing:
            columns = matrix[:, _gaps(covariance.domain, observations)[0]]
        system = LinearSystem.from_matrix(matrix, covariance.domain, observations)
        factor = self.backend.cholesky(system.noisy_matrix[None])
        whitened = self.backend.solve(factor, system.residuals[None])[0]
        return CholeskyFactor(self.backend, whitened, system.kept, factor, columns)


class LinearSystem(NamedTuple):
    """A whole covariance with its data. Rows that do not count are independent padding.

    Attributes:
        matrix: `(size, size)`, without the noise.
        noise_variance, kept: `(size,)`.
        residuals: `(size, channels)`.
    """

    matrix: Array
    noise_variance: Array
    residuals: Array
    kept: Array

    @classmethod
    def of(cls, covariance: CovarianceOperator, observations: Observations) -> "LinearSystem":
        """That of all the outputs."""
        matrix = covariance.matrix().reshape(covariance.size, -1)
        return cls.from_matrix(matrix, covariance.domain, observations)

    @classmethod
    def from_matrix(
        cls, matrix: Array, domain: Domain, observations: Observations
    ) -> "LinearSystem":
        """`of`, given the covariance `(size, size)`."""
        system = cls(matrix, *observations.flatten(domain))
        unmasked = observations.observed is None and observations.present is None
        complete = unmasked and domain.free.all()
        return system if complete else system.padded()

    def padded(self) -> "LinearSystem":
        """Make the rows that are not `kept` independent, with a variance like the others'."""
        matrix, noise, residuals, kept = self
        typical = jax.lax.stop_gradient(jnp.mean(diagonals(matrix) + noise))
        matrix = jnp.where(kept[:, None] & kept, matrix, 0)
        return LinearSystem(
            matrix, jnp.where(kept, noise, typical), residuals * kept[:, None], kept
        )

    @property
    def noisy_matrix(self) -> Array:
        """K + noise."""
        return plus_diagonal(self.matrix, self.noise_variance)

    def log_density(self, backend: Backend) -> Array:
        """That of the residuals in the rows that are `kept`."""
        matrix, noise, residuals, kept = self
        value = backend.log_density(matrix[None], noise, residuals[None], jnp.ones(1))
        padding = jnp.sum(~kept * (jnp.log(jnp.where(kept, 1, noise)) + LOG_2PI))
        return value + residuals.shape[-1] * padding / 2


class WhiteningFactor(Factor):
    """Any factorisation (K + noise)⁻¹ = Wᵀ W of a `LinearSystem`. A subclass gives `whiten`.

    Attributes:
        whitened: W times the residuals, `(size, channels)`.
        kept: As in the system.
    """

    backend: Backend = eqx.field(static=True)
    whitened: Array
    kept: Array

    @abstractmethod
    def whiten(self, columns: Array, transpose: bool = False) -> Array:
        """W, or Wᵀ, times `columns` `(size, c)`."""

    def precision(self) -> Array:
        """Wᵀ W."""
        return self.whiten(self.whiten(jnp.eye(len(self.kept))), transpose=True)

    def is_positive_definite(self) -> Array:
        return jnp.isfinite(self.whitened).all()

    def predict(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Moments:
        cross = covariance.cross(inputs, input_domain, domain)
        mean, features = self._mean_and_features(cross)
        prior, random = cross.prior_variance(), ~domain.fixed
        variance = jnp.maximum(prior - jnp.sum(features**2, 0).reshape(prior.shape), 0)
        moments = Moments(mean * random[..., None], variance * random)
        if not joint:
            return moments
        features = features.reshape(-1, len(inputs), domain.size)
        matrices = cross.prior_matrices() - jnp.einsum("ijx,ijy->jxy", features, features)
        return moments._replace(
            covariance=PointCovariance(domain, self.backend, matrices, prior.max())
        )

    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        domain = covariance.domain
        mean, features = self._mean_and_features(
            covariance.cross(inputs, covariance.inputs_on, domain)
        )
        by_input = jnp.moveaxis(features.reshape(1, len(features), len(inputs), -1), 2, 0)
        return LowRankUpdate(mean, by_input, jnp.ones(len(features)))

    def _leave_out(
        self,
        covariance: CovarianceOperator,
        observations: Observations,
        groups: Array | None,
        joint: bool,
    ) -> tuple[Array | None, Moments]:
        """A group's errors have as their precision its block of K⁻¹."""
        backend, domain, count = self.backend, covariance.domain, covariance.count
        size, (noise, residuals, kept) = domain.size, observations.flatten(domain)
        precision = self.precision().reshape(count, size, count, size)
        own = np.arange(count), slice(None), np.arange(count)
        if groups is None:
            labels, blocks = jnp.arange(count), precision[own]
        else:
            labels, together = jnp.asarray(groups), (groups[:, None] == groups)[:, None, :, None]
            blocks = (precision * together).reshape(1, len(kept), -1)
        counted = kept.reshape(blocks.shape[:2])
        alpha = self.whiten(self.whitened, transpose=True).reshape(*counted.shape, -1)
        log_prob, factors, whitened = whiten_blocks(backend, blocks, alpha, counted)
        errors = backend.solve_adjoint(factors, whitened).reshape(residuals.shape)
        blocks = backend.inverse(factors) * (counted[:, None] & counted[..., None])
        matrices = blocks if groups is None else blocks.reshape(precision.shape)[own]
        noise, mean = (noise * kept).reshape(count, size), (residuals - errors) * kept[:, None]
        variance, matrices = diagonals(matrices) - noise, plus_diagonal(matrices, -noise)

        if observations.observed is not None and observations.missing != 0:
            # A gap is its regression on all the values, and so inherits its own group's errors.
            at, real = _gaps(domain, observations)
            function, node = jnp.divmod(at, size)
            prior = self._gap_columns(covariance, at) * real
            features = self.whiten(prior * kept[:, None])
            slopes = self.whiten(features, transpose=True)
            slopes *= jnp.repeat(labels, size)[:, None] == labels[function]
            shared = (blocks @ slopes.reshape(*counted.shape, -1)).reshape(slopes.shape)
            mean = mean.at[at].add(features.T @ self.whitened - slopes.T @ errors)
            change = jnp.sum(slopes * shared - features**2, 0)
            variance = variance.at[function, node].add(diagonals(prior[at]) + change)
            if joint:
                among = prior[at] * real[:, None] - features.T @ features + slopes.T @ shared
                among *= function[:, None] == function
                shared = shared.reshape(count, size, -1)[function, :, np.arange(len(at))]
                matrices = matrices.at[function[:, None], node[:, None], node].add(among)
                matrices = matrices.at[function, node].add(shared).at[function, :, node].add(shared)
        mean = mean.reshape(count, size, -1)
        return log_prob, from_free_nodes(
            domain, backend, mean, variance, matrices if joint else None
        )

    def _gap_columns(self, covariance: CovarianceOperator, at: Array) -> Array:
        """K's columns `(size, k)` at the gaps."""
        return covariance.matrix().reshape(covariance.size, -1)[:, at]

    def _mean_and_features(self, cross: CrossCovariance) -> tuple[Array, Array]:
        features = self.whiten(cross.matrix().reshape(len(self.kept), -1) * self.kept[:, None])
        mean = features.T @ self.whitened
        return mean.reshape(cross.count, *cross.domain.shape, -1), features


class CholeskyFactor(WhiteningFactor):
    """W = L⁻¹, where `factor` is L, `(1, size, size)`.

    `gap_columns` spares `left_out` a pass through the layers, where the number of gaps is known.
    """

    factor: Array
    gap_columns: Array | None = None

    def whiten(self, columns: Array, transpose: bool = False) -> Array:
        return self.backend.solve(self.factor, columns[None], transpose)[0]

    def precision(self) -> Array:
        return self.backend.inverse(self.factor)[0]

    def is_positive_definite(self) -> Array:
        return is_positive_definite(diagonals(self.factor))

    def _gap_columns(self, covariance: CovarianceOperator, at: Array) -> Array:
        stored = self.gap_columns
        return WhiteningFactor._gap_columns(self, covariance, at) if stored is None else stored


def _gaps(domain: Domain, observations: Observations) -> tuple[Array, Array]:
    """The rows of the gaps, and which of those are not padding."""
    gaps = observations.gaps(domain).ravel()
    at = jnp.nonzero(gaps, size=observations.missing or len(gaps))[0]
    return at, jnp.arange(len(at)) < gaps.sum()
