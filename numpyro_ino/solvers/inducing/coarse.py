"""The inducing solver on a large mesh: it solves on a coarse one, and interpolates."""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.mesh.coarsening import Coarsening, coarsen
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.domains.mesh.tables import constant
from numpyro_ino.linalg.matrices import diagonals, plus_diagonal, safe_sqrt
from numpyro_ino.precision import cache_per_precision
from numpyro_ino.solvers.dense import Nodes
from numpyro_ino.solvers.factor import Factor, LowRankUpdate, Moments, PathBasis
from numpyro_ino.solvers.inducing.factor import InducingFactor
from numpyro_ino.solvers.low_rank import LowRankCovariance, SparseColumns
from numpyro_ino.solvers.problem import Observations

# Averages gather so many nodes at a time, which is several times faster than scattering them.
_SEGMENT = 32


class Level(NamedTuple):
    """The coarse level of `fine`, with `size` nodes."""

    fine: Mesh
    size: int

    @property
    def coarsening(self) -> Coarsening:
        return coarsen(self.fine, self.size)

    @property
    def prolongation(self) -> SparseColumns:
        """P, `(m, size)`."""
        _, _, sources, shares = self.coarsening
        return SparseColumns(constant(sources.astype(np.int32)), constant(shares.copy()), self.size)

    def average(self, inputs: Array) -> Array:
        """`inputs` `(n, m, channels)` averaged round each coarse node, which keeps integrals."""
        columns = jnp.moveaxis(inputs, 1, 0).reshape(self.fine.size, -1)
        owners, members, shares = map(constant, _averaging(self))
        sums = jax.lax.map(lambda x: x[1] @ columns[x[0]], (members, shares), batch_size=_SEGMENT)
        means = jax.ops.segment_sum(sums, owners, self.size, indices_are_sorted=True)
        return jnp.moveaxis(means.reshape(self.size, len(inputs), -1), 0, 1)

    def sample(self, values: Array) -> Array:
        """`values` `(n, m, ...)` at the coarse nodes. A second axis of length 1 stays."""
        return values if values.shape[1] == 1 else values[:, self.coarsening.nodes.copy()]

    def covariance(self, fine: CovarianceOperator) -> CovarianceOperator:
        """The same kernel on the coarse mesh."""
        return fine.changed(inputs=self.average(fine.inputs), domain=self.coarsening.mesh)

    def observations(self, fine: Observations) -> Observations:
        """Those at the coarse nodes."""
        return jax.tree.map(self.sample, replace(fine, missing=None, scattered=None, kept=None))


class CoarseFactor(Factor):
    """The factor on the coarse mesh, and how to interpolate from it.

    Attributes:
        prolongation: P, without the coarse nodes that no function has observed.
        error: `(m,)`, the variance of the interpolation's error on the training outputs.
    """

    draws_in_blocks = False

    level: Level = eqx.field(static=True)
    coarse: InducingFactor
    prolongation: SparseColumns
    error: Array

    @classmethod
    def of(cls, level: Level, coarse: InducingFactor, observations: Observations) -> "CoarseFactor":
        """Compare the training outputs with their own interpolation."""
        residuals, noise = observations.residuals, observations.noise_variance
        kept = observations.flatten(level.fine)[2].reshape(len(residuals), -1)
        kept = jax.lax.optimization_barrier(kept)  # or the compiler evaluates it, slowly
        known, at_coarse = level.sample(kept) | level.coarsening.mesh.fixed, level.sample(residuals)
        plain = level.prolongation
        seen = plain.entries * known.any(0)[plain.indices]
        share = seen.sum(1)
        reduced = replace(plain, entries=seen)
        usable = kept & (_interpolate(reduced, ~known * 1.0) == 0) & (share > 0)
        guesses = _interpolate(reduced, at_coarse)

        def total(values: Array) -> Array:
            return jnp.sum(usable * values.mean(-1), 0)

        # An unobserved coarse node may be a wall where the outputs vanish, or a mask beyond which
        # they go on. The training outputs choose a gain between the two.
        power, share = total(guesses**2), jnp.where(share > 0, share, 1)
        gain = total(guesses * residuals) / jnp.where(power > 0, power, 1)
        gain = jnp.clip(jnp.where(power > 0, gain, jnp.inf), 1, 1 / share)[:, None]
        entries = jnp.where((kept.any(0) & seen.any(1))[:, None], gain * seen, plain.entries)
        prolongation = replace(plain, entries=entries * level.fine.free[:, None])

        coarse_noise = jnp.broadcast_to(level.sample(noise), known.shape) * level.sample(kept)
        expected = noise + _interpolate(replace(plain, entries=entries**2), coarse_noise)
        excess = total((residuals - gain * guesses) ** 2 - expected[..., None])
        counts = usable.sum(0)
        typical = excess.sum() / jnp.maximum(counts.sum(), 1)
        error = jnp.where(counts > 0, excess / jnp.maximum(counts, 1), typical)
        error = (jnp.maximum(error, 0) * level.fine.free).at[level.coarsening.nodes.copy()].set(0)
        return cls(level, coarse, prolongation, error)

    def is_positive_definite(self) -> Array:
        return self.coarse.is_positive_definite()

    def predict(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Moments:
        level, mesh = self.level, self.level.coarsening.mesh
        inputs = level.average(input_domain.interpolate(inputs, level.fine))
        coarse = self.coarse.predict(level.covariance(covariance), inputs, mesh, mesh, joint)
        return self._interpolated(coarse, domain)

    def between(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Array:
        """What `predict` has beyond the interpolated covariance is independent between values."""
        level, mesh, count = self.level, self.level.coarsening.mesh, len(inputs)
        averages = level.average(input_domain.interpolate(inputs, level.fine))
        matrix = self.coarse.between(level.covariance(covariance), averages, mesh, mesh, joint)
        if not joint:
            return self._at_each_node(matrix, domain)
        for _ in range(2):
            matrix = _interpolate(self._onto(domain)[0], matrix).transpose(2, 3, 0, 1)
        matrix = matrix.reshape(count * domain.size, -1)
        variance = self.predict(covariance, inputs, input_domain, domain, False).variance.ravel()
        matrix = plus_diagonal(matrix, jnp.maximum(variance - diagonals(matrix), 0))
        return matrix.reshape((count, domain.size) * 2)

    def _at_each_node(self, coarse: Array, domain: Domain) -> Array:
        """`between`, from that on the coarse mesh. As in `predict`, deviations are interpolated."""
        (columns, error), count = self._onto(domain), len(coarse)
        positive = replace(columns, entries=jnp.abs(columns.entries))
        matrix = _interpolate(positive, coarse.reshape(count**2, -1)).reshape(count, count, -1)
        wanted = _interpolate(columns, safe_sqrt(jnp.einsum("iix->ix", coarse)))
        own = safe_sqrt(jnp.einsum("iix->ix", matrix))
        factor = wanted / jnp.where(own > 0, own, 1)
        return factor[:, None] * factor * matrix + jnp.eye(count)[..., None] * error

    def _leave_out(
        self,
        covariance: CovarianceOperator,
        observations: Observations,
        groups: Array | None,
        joint: bool,
    ) -> tuple[Array | None, Moments]:
        """The density is of the coarse nodes. `prolongation` and `error` are not learnt again."""
        level = self.level
        log_prob, coarse = self.coarse._leave_out(
            level.covariance(covariance), level.observations(observations), groups, joint
        )
        return log_prob, self._interpolated(coarse, level.fine)

    def _interpolated(self, coarse: Moments, domain: Domain) -> Moments:
        """Standard deviations are interpolated, like means, and the interpolation's error added.

        What that gives beyond the interpolated covariance is independent between nodes.
        """
        columns, error = self._onto(domain)
        variance = _interpolate(columns, safe_sqrt(coarse.variance)) ** 2 + error
        moments = Moments(_interpolate(columns, coarse.mean), variance)
        if coarse.covariance is None:
            return moments
        points = coarse.covariance.as_points()
        diagonal = jnp.maximum(variance - jax.lax.map(columns.variance, points.matrices), 0)
        parts = columns, points.matrices, diagonal, variance.sum(1), points.scale
        return moments._replace(covariance=LowRankCovariance(domain, points.backend, *parts))

    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        level = self.level
        update = self.coarse.posterior_update(level.covariance(covariance), level.average(inputs))
        return update._replace(mean=_interpolate(self.prolongation, update.mean))

    def path_basis(self, covariance: CovarianceOperator) -> PathBasis:
        return CoarseBasis(self)

    def _onto(self, domain: Domain) -> tuple[SparseColumns, Array]:
        """`prolongation` and `error`, at the nodes of any mesh within the fine one."""
        assert isinstance(domain, Mesh)
        stencil, own = self.level.fine.stencil(domain), self.prolongation
        nodes, weights = constant(stencil.nodes.copy()), stencil.weights * domain.free[:, None]
        entries = (weights[..., None] * own.entries[nodes]).reshape(domain.size, -1)
        columns = SparseColumns(own.indices[nodes].reshape(entries.shape), entries, own.rank)
        return columns, jnp.sum(np.abs(weights) * self.error[nodes], 1)


class CoarseBasis(PathBasis):
    """The coarse nodes. A path's deviations, and its noise, are drawn there and interpolated."""

    factor: CoarseFactor

    @property
    def _coarse(self) -> PathBasis:
        return Nodes(self.factor.level.coarsening.mesh, self.factor.coarse.inducing.backend)

    def prior(self, covariance: CovarianceOperator, last: Array) -> Array:
        return self._coarse.prior(self.factor.level.covariance(covariance), last)

    def noise(self, covariance: CovarianceOperator, variance: Array) -> tuple[Array, Array]:
        level = self.factor.level
        at_coarse = level.sample(jnp.reshape(variance, (1, -1)))
        return self._coarse.noise(level.covariance(covariance), at_coarse)

    def standard_normal(self, normals: Array) -> Array:
        return self.factor.level.sample(normals[None])

    def at_nodes(self, covariances: Array, coordinates: Array) -> tuple[Array, Array]:
        variance, values = self._coarse.at_nodes(covariances, coordinates)
        columns = self.factor.prolongation
        deviation = columns.times(safe_sqrt(variance)[:, None])[:, 0]
        return deviation**2 + self.factor.error, columns.times(values)


@cache_per_precision
def _averaging(level: Level) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows of diag(Pᵀw)⁻¹ Pᵀ diag(w) in segments: each one's row, columns and entries."""
    mesh, _, sources, shares = level.coarsening
    node, slot = np.nonzero(shares)
    order = np.argsort(sources[node, slot], kind="stable")
    node, slot = node[order], slot[order]
    owner = sources[node, slot]
    counts = np.bincount(owner)
    padding = -counts % _SEGMENT
    owners = np.repeat(np.arange(level.size), (counts + padding) // _SEGMENT)
    at = np.arange(len(node)) + (np.cumsum(padding) - padding)[owner]
    members, entries = np.zeros((len(owners), _SEGMENT), int), np.zeros((len(owners), _SEGMENT))
    members.flat[at] = node
    entries.flat[at] = shares[node, slot] * level.fine.weights[node] / mesh.weights[owner]
    return owners, members, entries


def _interpolate(columns: SparseColumns, values: Array) -> Array:
    """`(n, m, ...)`, from `values` `(n, coarse nodes, ...)`."""
    result = columns.times(jnp.moveaxis(values, 1, 0).reshape(columns.rank, -1))
    return jnp.moveaxis(result.reshape(-1, len(values), *values.shape[2:]), 0, 1)
