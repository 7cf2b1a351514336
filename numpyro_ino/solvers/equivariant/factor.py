"""Prediction and cross-validation from the blocks of orbits."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.equivariant import EquivariantCross
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.spectral.aliases import aliases_of
from numpyro_ino.domains.spectral.orbits import Orbits
from numpyro_ino.domains.spectral.torus import Torus
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.block_factors import BlockFactors
from numpyro_ino.linalg.jax_backend import JaxBackend
from numpyro_ino.linalg.matrices import is_positive_definite, plus_diagonal
from numpyro_ino.solvers.equivariant import predictive
from numpyro_ino.solvers.equivariant.predictive import as_equivariant
from numpyro_ino.solvers.factor import Basis, Factor, LowRankUpdate, Moments
from numpyro_ino.solvers.predictive import PointCovariance
from numpyro_ino.solvers.problem import Observations


def analyse(orbits: Orbits, functions: Array) -> Array:
    """`(blocks, n·size, channels)` from `(n, *grid.shape, channels)`."""
    return predictive.by_function(orbits, functions).reshape(len(orbits), -1, functions.shape[-1])


def synthesise(orbits: Orbits, coordinates: Array) -> Array:
    """The inverse of `analyse`."""
    coordinates = coordinates.reshape(len(orbits), -1, orbits.size, coordinates.shape[-1])
    return jnp.moveaxis(orbits.synthesise(coordinates.swapaxes(1, 2)), -2, 0)


class OrbitFactor(Factor):
    """The L of each block within the band, and L⁻¹r, `(blocks, n·size, channels)`."""

    backend: Backend = eqx.field(static=True)
    orbits: Orbits = eqx.field(static=True)
    factors: BlockFactors
    whitened: Array

    def is_positive_definite(self) -> Array:
        return is_positive_definite(self.factors.pivots)

    def predict(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Moments:
        cross, orbits = as_equivariant(covariance).cross(inputs, input_domain, domain), self.orbits
        if domain != covariance.domain or covariance.refinement is not None:
            return self._on_other_grid(cross, covariance.torus, covariance.terms, joint)
        mean, features = self._mean_and_features(cross)
        prior = cross.prior_orbit_blocks(orbits).swapaxes(0, 1)
        blocks = prior - self._on_all_blocks(_squares(features))
        whole = predictive.OrbitCovariance(domain, self.backend, orbits, blocks, prior.max())
        return Moments(
            mean, predictive.pointwise_variance(orbits, blocks), whole if joint else None
        )

    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        cross = as_equivariant(covariance).cross(inputs, covariance.grid, covariance.grid)
        mean, features = self._mean_and_features(cross)
        features = jnp.moveaxis(self._on_all_blocks(features), 2, 0)
        return LowRankUpdate(mean, features, jnp.ones(features.shape[2]))

    def basis(self, covariance: CovarianceOperator) -> Basis:
        return predictive.OrbitBasis(covariance.domain, self.orbits)

    def _leave_out(
        self,
        covariance: CovarianceOperator,
        observations: Observations,
        groups: Array | None,
        joint: bool,
    ) -> tuple[Array | None, Moments]:
        backend, orbits, count = self.backend, self.orbits, covariance.count
        size, small = orbits.size, JaxBackend()

        def own_blocks(matrices: Array) -> Array:
            matrices = matrices.reshape(-1, count, size, count, size)
            return jnp.einsum("oiaib->oiab", matrices)

        def leave_out(factors: Array, columns: Array) -> Array:
            """Each function's covariance and then its residuals, along the last axis."""
            precision = backend.inverse(factors)
            if groups is None:
                covariances = small.inverse(small.cholesky(own_blocks(precision)))
                residuals = covariances @ columns.reshape(len(columns), count, size, -1)
                return jnp.concatenate([covariances, residuals], -1)
            labels = jnp.repeat(groups, size)
            together = backend.cholesky(precision * (labels[:, None] == labels))
            residuals = backend.solve_adjoint(together, backend.solve(together, columns))
            residuals = residuals.reshape(len(columns), count, size, -1)
            return jnp.concatenate([own_blocks(backend.inverse(together)), residuals], -1)

        both = self.factors.map(leave_out, self.factors.solve_adjoint(self.whitened))
        noise = observations.noise_variance.reshape(-1, 1)
        outputs = predictive.by_function(orbits, observations.residuals)
        if len(beyond := orbits.beyond_band):
            prior = as_equivariant(covariance).orbit_diagonals(beyond).swapaxes(0, 1)
            prior = plus_diagonal(prior, noise + beyond.padding[:, None])
            both = jnp.concatenate([both, jnp.concatenate([prior, outputs[len(both) :]], -1)])
        covariances, errors = both[..., :size], both[..., size:]
        log_prob = predictive.log_density(orbits, small.cholesky(covariances), errors).sum(1)
        real = ~orbits.padding[:, None] & observations.is_present[:, None]
        real = real[..., None] & real[..., None, :]
        blocks, scale = plus_diagonal(covariances, -noise) * real, jnp.max(covariances * real)
        whole = predictive.OrbitCovariance(covariance.domain, backend, orbits, blocks, scale)
        return log_prob, Moments(
            synthesise(orbits, outputs - errors),
            predictive.pointwise_variance(orbits, blocks),
            whole if joint else None,
        )

    def _whiten(self, cross: Array) -> tuple[Array, Array]:
        """From `(blocks, n·size, count, waves)`: the mean of each wave, and L⁻¹ times `cross`."""
        features = self.factors.solve(cross.reshape(*cross.shape[:2], -1)).reshape(cross.shape)
        return jnp.einsum("oijw,oic->ojwc", features, self.whitened), features

    def _mean_and_features(self, cross: EquivariantCross) -> tuple[Array, Array]:
        mean, features = self._whiten(cross.orbit_blocks(self.orbits.within_band))
        return synthesise(self.orbits.within_band, mean), features

    def _on_all_blocks(self, values: Array) -> Array:
        """Continue `values` `(blocks, ...)` with zeros beyond the band."""
        return jnp.pad(values, [(0, len(self.orbits.beyond_band))] + [(0, 0)] * (values.ndim - 1))

    def _on_other_grid(
        self, cross: EquivariantCross, torus: Torus, terms: int, joint: bool
    ) -> Moments:
        """A block correlates with each of the finer waves that alias onto its frequencies."""
        orbits, grid = self.orbits.within_band, cross.domain
        images = cross.images[: terms // len(cross.images)]
        each = [(x, predictive.alias_waves(orbits, torus, x.grid)) for x in images]

        def waves(block: Array) -> Array:
            return jnp.concatenate([image.restore(own(block), 1) for image, own in each])

        aliases = aliases_of(orbits.by_coordinate, torus, grid)
        mean, features = self._whiten(cross.alias_blocks(orbits, aliases.waves))
        mean = predictive.sum_over_blocks(lambda x, wave: wave.T @ x, waves, mean)
        prior, taken = cross.prior_variance(), _squares(features)
        variance = prior - predictive.variance_at_points(waves, taken).reshape(prior.shape)
        random, whole = np.asarray(~grid.fixed), None
        if joint:
            matrices = cross.prior_matrices() - predictive.matrices_at_points(waves, taken)
            whole = PointCovariance(grid, self.backend, matrices, prior.max())
        mean = mean.reshape(*prior.shape, -1) * random[..., None]
        return Moments(mean, jnp.maximum(variance, 0) * random, whole)


def _squares(features: Array) -> Array:
    """What the data take off each new function's covariance, `(blocks, count, waves, waves)`."""
    return jnp.einsum("oija,oijb->ojab", features, features)
