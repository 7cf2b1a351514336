"""Predicting, holding out and drawing with the covariance K ⊗ S, where S is learnt.

With K = L Lᵀ, the rows of W = L⁻¹Y are independent draws from S, which is estimated by WᵀW / n. The
mean does not depend on S. So leaving a group out takes its rows from W, and is exact for both.
"""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain, WithChannels
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import (
    diagonals,
    is_positive_definite,
    keep_only,
    plus_diagonal,
    reciprocal,
    safe_sqrt,
)
from numpyro_ino.solvers.factor import (
    Factor,
    LowRankUpdate,
    Moments,
    PathBasis,
    require_joint_memory,
)
from numpyro_ino.solvers.low_rank import DenseColumns, LowRankCovariance
from numpyro_ino.solvers.problem import Observations

MOST_COMPONENTS = 128
# A point at which no training output varies keeps this share of the mean variance.
_LEAST_VARIANCE = 1e-4
# The shares of the variance that may be made independent between points.
_WHITE_SHARES = np.logspace(-6, 0, 25)


class Job(NamedTuple):
    """G `(n, n)`, the nugget `(n,)`, and the values at the free nodes with their mask, `(n, m)`."""

    levels: Array
    nugget: Array
    values: Array
    kept: Array
    present: Array

    @classmethod
    def of(cls, covariance: CovarianceOperator, observations: Observations) -> "Job":
        free, count = covariance.domain.free, covariance.count
        _, values, kept = observations.flatten(covariance.domain)
        values, kept = (x.reshape(count, -1)[:, free.ravel()] for x in (values, kept))
        # XLA would take seconds to sum a constant mask while it compiles.
        kept = jax.lax.optimization_barrier(kept)
        levels = covariance.plain.separable_factors()[0]
        nugget = nugget_of(covariance, observations.noise_variance)
        return cls(levels, nugget, values, kept, observations.is_present)


class LearntCovariance(LowRankCovariance):
    """One whose columns may span the errors almost exactly, as no kernel's would."""


class ComponentFactor(Factor):
    """Each node with gaps has a factorisation of its own, after the one that the others share.

    Attributes:
        roots, rows: L for each of those, `(patterns, n, n)`; and its functions, `(patterns, n)`.
        pattern: `(m,)`, that of each free node.
        whitened: W, of the outputs with their gaps at the posterior mean.
        rotation: `(n, rank)`, the principal directions of W's rows.
        share: That of each node's variance which the components have. The rest is white.
        counts: `(m,)`, how many functions each node has.
    """

    draws_in_blocks: ClassVar[bool] = False

    backend: Backend = eqx.field(static=True)
    roots: Array
    rows: Array
    pattern: Array
    whitened: Array
    rotation: Array
    share: Array
    counts: Array

    @classmethod
    def of(cls, backend: Backend, job: Job, gaps: int) -> "ComponentFactor":
        """For a `job` with up to so many `gaps` at nodes that some function has."""
        levels, nugget, values, kept, present = job
        matrix, counts, size = plus_diagonal(levels, nugget), kept.sum(0), values.shape[1]
        gappy = (counts > 0) & (counts < present.sum())
        (nodes,) = jnp.nonzero(gappy, size=min(gaps, size), fill_value=size)
        rows = jnp.concatenate([present[None], kept.at[:, nodes].get(mode="clip").T])
        roots = backend.cholesky(keep_only(matrix, rows))
        if gaps:
            own = values.at[:, nodes].get(mode="clip").T[..., None]
            filled = (
                matrix @ backend.solve_adjoint(roots[1:], backend.solve(roots[1:], own))[..., 0].T
            )
            values = jnp.where(kept, values, values.at[:, nodes].set(filled, mode="drop"))
        whitened = backend.solve(roots[:1], (values * present[:, None])[None])[0]
        rotation, share = _components(jax.lax.stop_gradient(whitened), present)
        pattern = jnp.cumsum(gappy) * gappy
        return cls(backend, roots, rows, pattern, whitened, rotation, share, counts)

    @property
    def variances(self) -> Array:
        """The diagonal of S, `(m,)`."""
        return _floored(jnp.sum(self.whitened**2, 0), self.counts)

    @property
    def columns(self) -> Array:
        """`(m, rank)`. S is their outer product, plus a diagonal."""
        return (
            self.whitened.T
            @ self.rotation
            * safe_sqrt(self.share * reciprocal(self.counts))[:, None]
        )

    def is_positive_definite(self) -> Array:
        return is_positive_definite(jnp.where(self.rows, diagonals(self.roots), self.roots.max()))

    def predict(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Moments:
        cross = covariance.plain.cross(inputs, input_domain, covariance.plain.domain)
        white, view = self._white(cross.separable_factors()[0]), _View(covariance.domain, domain)
        left = jnp.maximum(cross.own_levels() - jnp.sum(white**2, 1), 0) + _residual_variance(
            covariance
        )
        columns, variances = self.columns, self._by_node(left) * self.variances
        smooth = left[0, :, None] * jnp.sum(columns**2, 1)
        columns, diagonal = view.smoothly(columns.T).T, view.linearly(variances - smooth)
        cores = left[0, :, None, None] * jnp.eye(columns.shape[1]) if joint else None
        variance = left[0, :, None] * jnp.sum(columns**2, 1) + diagonal
        mean = view.smoothly(white[0].T @ self.whitened)
        return self._moments(domain, mean, variance, columns, cores, diagonal)

    def between(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Array:
        levels, view = (
            self._among(covariance, inputs, input_domain),
            _View(covariance.domain, domain),
        )
        count, columns = len(inputs), self.columns
        smooth = levels[0, ..., None] * jnp.sum(columns**2, 1)
        diagonal = (self._by_node(levels) * self.variances - smooth).reshape(count**2, -1)
        columns, diagonal = (
            view.smoothly(columns.T),
            view.linearly(diagonal).reshape(count, count, -1),
        )
        if not joint:
            return levels[0, ..., None] * jnp.sum(columns**2, 0) + diagonal
        matrices = plus_diagonal(levels[0, ..., None, None] * (columns.T @ columns), diagonal)
        return matrices.swapaxes(1, 2)

    def draw_between(
        self,
        backend: Backend,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        key: Array,
        columns: int,
        sets: int,
    ) -> Array:
        count, view = len(inputs), _View(covariance.domain, domain)
        values = count * (count * len(self.roots) + domain.size * columns)
        require_joint_memory(32 * sets * values, count)
        levels, (first, second, third) = (
            self._among(covariance, inputs, input_domain),
            jax.random.split(key, 3),
        )
        smooth, white = view.smoothly(self.columns.T), view.linearly(self._white_variances[None])
        scores = jax.random.normal(first, (count, columns, len(smooth)))
        fields = scores @ smooth + safe_sqrt(white) * jax.random.normal(
            second, (count, columns, domain.size)
        )
        draws = jnp.tensordot(backend.root(levels[:1])[0], fields, 1)
        if len(self.roots) > 1:  # what the gaps add, which is independent between nodes
            extra = self._by_node(backend.root(levels - levels[0], jnp.abs(levels).max()))
            normals = jax.random.normal(third, (count, columns, len(self.counts)))
            extra = jnp.einsum("ijx,jcx->icx", extra * safe_sqrt(self.variances), normals)
            draws += view.linearly(extra.reshape(count * columns, -1)).reshape(draws.shape)
        return domain.spread(draws.swapaxes(1, 2)[:, domain.free.ravel()])

    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        """It takes the gaps as known."""
        plain, domain = covariance.plain, covariance.domain
        levels = plain.cross(inputs, plain.inputs_on, plain.domain).separable_factors()[0]
        white, blocks = self._white(levels)[0].T, sum(self.columns.shape)
        features = jnp.broadcast_to(white[:, None, :, None], (len(white), blocks, len(levels), 1))
        mean = domain.spread((white @ self.whitened)[..., None])
        return LowRankUpdate(mean, features, jnp.ones(len(levels)))

    def path_basis(self, covariance: CovarianceOperator) -> PathBasis:
        return ComponentBasis(covariance.domain, self.columns, self._white_variances)

    def _leave_out(
        self,
        covariance: CovarianceOperator,
        observations: Observations,
        groups: Array | None,
        joint: bool,
    ) -> tuple[Array | None, Moments]:
        """At a function's gaps, the mean has seen the rest of its group."""
        backend, domain, present = self.backend, covariance.domain, self.rows[0]
        together = (
            jnp.eye(len(present), dtype=bool) if groups is None else groups[:, None] == groups
        )
        together = together & present
        blocks = backend.cholesky(keep_only(backend.inverse(self.roots) * together, self.rows))
        alpha = backend.solve_adjoint(self.roots[:1], self.whitened[None])[0]
        scores = self._solve_by_node(blocks, alpha, False)
        errors = self._solve_by_node(blocks, scores, True)

        noise = jnp.mean(
            observations.noise_variance.reshape(len(observations.noise_variance), -1), 1
        )
        left = jnp.maximum(diagonals(backend.inverse(blocks)) - noise, 0)
        left = jnp.where(self.rows, left, left[0])
        counts = self.counts - together @ (self._by_node(self.rows) * (self.counts > 0) * 1.0)
        squares = jnp.sum(self.whitened**2, 0) - together @ scores**2
        variance = self._by_node(left) * _floored(jnp.maximum(squares, 0), counts)

        # Each score is a combination of W's rows, which its group's covariance then lacks.
        lost = backend.solve(
            blocks[:1], backend.solve_adjoint(self.roots[:1], self.rotation[None])
        )[0]
        gain = left[0] * present.sum() / jnp.maximum(present.sum() - together.sum(1), 1)
        identity, columns = jnp.eye(lost.shape[1]), self.columns
        cores = gain[:, None, None] * (
            identity - jnp.tensordot(together, lost[:, None] * lost[..., None], 1)
        )
        smooth = gain[:, None] * (jnp.sum(columns**2, 1) - together @ (lost @ columns.T) ** 2)

        view, values = _View(domain, domain), self.roots[0] @ self.whitened
        parts = view.smoothly(values - errors), view.linearly(variance), view.smoothly(columns.T).T
        moments = self._moments(domain, *parts, cores, view.linearly(variance - smooth))
        assert moments.covariance is not None
        kept = observations.flatten(domain)[2].reshape(-1, *domain.shape)
        log_prob = moments.covariance.marginal_log_prob(
            observations.residuals - moments.mean, observations.noise_variance, kept
        )
        return log_prob[:, 0], moments if joint else moments._replace(covariance=None)

    @property
    def _white_variances(self) -> Array:
        return jnp.maximum(self.variances - jnp.sum(self.columns**2, 1), 0)

    def _white(self, levels: Array) -> Array:
        """L⁻¹ times `levels` `(n, count)`, for each pattern."""
        return self.backend.solve(self.roots, levels * self.rows[..., None])

    def _among(self, covariance: CovarianceOperator, inputs: Array, input_domain: Domain) -> Array:
        """What is left of G among new functions, with their residuals, for each pattern."""
        cross = covariance.plain.cross(inputs, input_domain, covariance.plain.domain)
        white = self._white(cross.separable_factors()[0])
        residual = _residual_variance(covariance) * jnp.eye(len(inputs))
        return cross.prior_levels() + residual - white.mT @ white

    def _by_node(self, stacked: Array) -> Array:
        """From a first axis of patterns to a last one that broadcasts against the nodes."""
        return jnp.moveaxis(stacked[self.pattern] if len(stacked) > 1 else stacked, 0, -1)

    def _solve_by_node(self, roots: Array, values: Array, transpose: bool) -> Array:
        """Each column of `values` `(n, m)`, by the one of the `roots` that its node has."""
        solved = self.backend.solve(roots[:1], values[None], transpose)[0]
        if len(roots) == 1:
            return solved
        (nodes,) = jnp.nonzero(self.pattern, size=len(roots) - 1, fill_value=len(self.pattern))
        own = values.at[:, nodes].get(mode="clip").T * self.rows[1:]
        own = self.backend.solve(roots[1:], own[..., None], transpose)[..., 0]
        return solved.at[:, nodes].set(own.T, mode="drop")

    def _moments(
        self, domain: Any, mean: Array, variance: Array, columns: Array, cores: Any, diagonal: Array
    ) -> Moments:
        """From flat arrays. The covariance is None if the `cores` are."""
        shape, variance = (len(mean), *domain.shape), jnp.maximum(variance, 0)
        parts = DenseColumns(columns), cores, jnp.maximum(diagonal, 0), variance.sum(1)
        scale = jnp.zeros(()) if cores is None else jnp.abs(cores).max()
        predictive = (
            None if cores is None else LearntCovariance(domain, self.backend, *parts, scale)
        )
        return Moments(mean.reshape(*shape, 1), variance.reshape(shape), predictive)


class ComponentBasis(PathBasis):
    """A block for each of the `columns`, and one for the `white` part of each free node."""

    domain: Domain = eqx.field(static=True)
    columns: Array
    white: Array

    @property
    def normals_per_value(self) -> int:
        return 2

    def prior(self, covariance: CovarianceOperator, last: Array) -> Array:
        plain = covariance.plain
        cross = plain.cross(plain.inputs[last][None], plain.inputs_on, plain.domain)
        return jnp.tile(cross.separable_factors()[0], (sum(self.columns.shape), 1, 1))

    def noise(self, covariance: CovarianceOperator, variance: Array) -> tuple[Array, Array]:
        return jnp.reshape(_residual_variance(covariance), (1, 1, 1)), jnp.mean(variance)

    def standard_normal(self, normals: Array) -> Array:
        return normals[: sum(self.columns.shape), None]

    def at_nodes(self, covariances: Array, coordinates: Array) -> tuple[Array, Array]:
        scores, white = jnp.split(coordinates[:, 0], [self.columns.shape[1]])
        values = self.columns @ scores + safe_sqrt(self.white)[:, None] * white
        variance = jnp.maximum(covariances[0, 0, 0], 0) * (jnp.sum(self.columns**2, 1) + self.white)
        both = self.domain.spread(jnp.concatenate([variance[:, None], values], 1)[None])[0]
        return both[..., 0], both[..., 1:]


class _View(NamedTuple):
    """From the free nodes of the training domain, `(k, free)`, to all those of a `target`."""

    source: Any
    target: Any

    def smoothly(self, values: Array) -> Array:
        return self._moved(values, "interpolate")

    def linearly(self, values: Array) -> Array:
        return self._moved(values, "interpolate_linearly")

    def _moved(self, values: Array, method: str) -> Array:
        source, target = (x.domain if isinstance(x, WithChannels) else x for x in self)
        functions = self.source.spread(values[..., None]).reshape(len(values), *source.shape, -1)
        if not source.same_nodes(target):
            functions = getattr(source, method)(functions, target)
        return functions.reshape(len(values), -1) * ~self.target.fixed.ravel()


def nugget_of(covariance: CovarianceOperator, noise_variance: Array) -> Array:
    """The variance that each function has of its own, `(n,)` or `(1,)`."""
    return noise_variance.reshape(len(noise_variance), -1).mean(1) + _residual_variance(covariance)


def _residual_variance(covariance: CovarianceOperator) -> Array:
    terms = covariance.residual.terms if covariance.residual else ()
    return sum((term.variance for term in terms), jnp.zeros(()))


def _floored(squares: Array, counts: Array) -> Array:
    """Variances from the sums of so many `squares`. A node with none gets the largest."""
    variances = squares * reciprocal(counts)
    typical = jnp.sum(variances, -1, keepdims=True) / jnp.maximum(
        jnp.sum(counts > 0, -1, keepdims=True), 1
    )
    own = jnp.maximum(variances, _LEAST_VARIANCE * typical)
    return jnp.where(counts > 0, own, own.max(-1, keepdims=True))


def _components(whitened: Array, present: Array) -> tuple[Array, Array]:
    """The leading principal directions of the rows; and the share of the variance that they keep.

    That share is the one under which each row is likeliest, given the covariance of the others.
    """
    squares, count = jnp.sum(whitened**2, 0), present.sum()
    standard = whitened * safe_sqrt(
        reciprocal(jnp.maximum(squares, _LEAST_VARIANCE * squares.mean()))
    )
    values, vectors = jnp.linalg.eigh(standard @ standard.T)
    values, white = jnp.maximum(values, 0), _WHITE_SHARES[:, None]
    spectrum = (1 - white) * count / jnp.maximum(count - 1, 1) * values + white
    distances, left = (x / spectrum @ vectors.T**2 for x in (values, white))
    determinant = jnp.log(spectrum / white).sum(1) + jnp.sum(squares > 0) * np.log(_WHITE_SHARES)
    scores = (
        jnp.sum(count * distances / left + jnp.log(left), 1, where=present) + count * determinant
    )
    rank = min(*whitened.shape, MOST_COMPONENTS)
    return vectors[:, -rank:], 1 - jnp.asarray(_WHITE_SHARES)[scores.argmin()]
