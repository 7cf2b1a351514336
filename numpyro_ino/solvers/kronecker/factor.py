"""Prediction and cross-validation in the Kronecker solver's eigenbasis."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator, CrossCovariance
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, keep_only
from numpyro_ino.solvers.factor import (
    Basis,
    Factor,
    HeldOut,
    LowRankUpdate,
    Moments,
    held_out_from_precision,
)
from numpyro_ino.solvers.kronecker.eigenbasis import Eigenbasis, Pattern
from numpyro_ino.solvers.predictive import PointCovariance


class KroneckerFactor(Factor):
    """The eigenbasis, and the data in it.

    Attributes:
        whitened: The data's whitened coordinates, `(channels, n, m)`.
        synthesis: W⁻¹, which takes a function's coordinates to its values.
    """

    eigenbasis: Eigenbasis
    whitened: Array
    synthesis: Array

    @classmethod
    def of(
        cls, backend: Backend, pattern: Pattern, g: Array, a: Array, b: Array, values: Array
    ) -> "KroneckerFactor":
        """From the matrices G, A and B, and `values` `(channels, n, m)`."""
        basis = Eigenbasis.of(backend, pattern, g, a, b)
        return cls(basis, basis.whiten(values), keep_only(b, pattern.nodes) @ basis.analysis.T)

    @property
    def rotation(self) -> Array:
        """The orthogonal matrix W L, where B = L Lᵀ."""
        basis = self.eigenbasis
        return basis.analysis @ basis.backend.cholesky((self.synthesis @ self.synthesis.T)[None])[0]

    def is_positive_definite(self) -> Array:
        return self.eigenbasis.is_positive_definite()

    def colour(self, normals: Array) -> Array:
        """Draws from the prior, from standard normal values `(count, n, m)`."""
        basis = self.eigenbasis
        # A symmetric root in each factor, which does not depend on the choice of eigenvectors.
        coordinates = basis.functions.T @ normals @ self.rotation.T * jnp.sqrt(basis.variances)
        return basis.functions @ coordinates @ self.synthesis.T

    def impute(self, normals: Array) -> Array:
        """The residuals with the gaps drawn given the rest, from normal values of their shape."""
        basis, columns = self.eigenbasis, normals.reshape(*self.whitened.shape[1:], -1)
        filled = basis.functions @ (self.whitened * jnp.sqrt(basis.variances)) @ self.synthesis.T
        filled += basis.fill_gaps(columns[basis.pattern.gaps])
        return jnp.moveaxis(filled, 0, -1).reshape(normals.shape)

    def predict(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Moments:
        basis, cross = self.eigenbasis, covariance.cross(inputs, input_domain, domain)
        mean, features, nodes = self._mean_and_features(cross)
        taken = jnp.sum(features**2, 1)  # from each coordinate, `(count, m)`
        prior, random = cross.prior_variance(), ~domain.fixed
        variance = prior.reshape(len(inputs), -1) - taken @ nodes**2
        through_gaps = self.through_gaps(features) @ nodes
        variance = jnp.maximum(variance + jnp.sum(through_gaps**2, 1), 0).reshape(prior.shape)
        moments = Moments(mean * random[..., None], variance * random)
        if not joint:
            return moments
        matrices = cross.prior_matrices() - nodes.T @ (taken[..., None] * nodes)
        matrices += through_gaps.mT @ through_gaps
        predictive = PointCovariance(domain, basis.backend, matrices, prior.max())
        return moments._replace(covariance=predictive)

    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        """The blocks are the eigenvectors. Gaps count as known, at their conditional mean."""
        cross = covariance.cross(inputs, covariance.domain, covariance.domain)
        mean, features, _ = self._mean_and_features(cross)
        features = (features * self.eigenbasis.spectrum).mT[..., None]
        return LowRankUpdate(mean, features, jnp.ones(covariance.count))

    def basis(self, covariance: CovarianceOperator) -> Basis:
        basis, (levels, among_nodes) = self.eigenbasis, covariance.kronecker_factors()
        # A dropped node follows the others, by its regression on them under the prior.
        typical = diagonals(levels).mean()
        prior = (typical * among_nodes + covariance.residual_matrix()) * basis.pattern.nodes
        regression = prior @ basis.analysis.T / (typical * basis.spectrum + 1)
        synthesis = jnp.where(basis.pattern.nodes[:, None], self.synthesis, regression)
        return KroneckerBasis(covariance.domain, basis, synthesis)

    def held_out(self, covariance: CovarianceOperator, groups: Array | None = None) -> HeldOut:
        """With `groups`, gaps count as known, at their conditional mean."""
        shape = covariance.count, *covariance.domain.shape
        log_prob, residuals, variance = self.held_out_along(None, groups)
        return HeldOut(log_prob, residuals.reshape(*shape, -1), variance.reshape(shape))

    def held_out_along(self, view: Array | None, groups: Array | None) -> HeldOut:
        """`held_out`, for the products of `view` `(k, m)` with each function; or for its values."""
        if self.eigenbasis.has_gaps and groups is None:
            return self._held_out_with_gaps(view)
        return self._held_out_by_coordinate(view, groups)

    def mean_and_features(self, levels: Array, among_nodes: Array) -> tuple[Array, Array, Array]:
        """For new values whose covariance with the training ones is `levels` ⊗ `among_nodes`.

        Returns:
            Their mean `(count, k, channels)`, and two factors of that covariance once whitened. It
            is features[j, a, s] · nodes[s, x], for the new function j at the node x.
        """
        basis = self.eigenbasis
        features = (levels.T @ basis.functions)[..., None] / jnp.sqrt(basis.variances)
        nodes = basis.analysis @ (among_nodes * basis.pattern.nodes[:, None])
        return nodes.T @ jnp.einsum("jas,cas->jsc", features, self.whitened), features, nodes

    def through_gaps(self, features: Array) -> Array:
        """A root `(count, gaps, m)` of the covariance that the gaps add, by eigenvector.

        The mean is linear in their values, and inherits their uncertainty.
        """
        basis = self.eigenbasis
        if not basis.has_gaps:
            return jnp.zeros((len(features), 0, features.shape[-1]))
        weights = basis.at_gaps(features).swapaxes(0, 1)
        whitened = basis.whiten_gaps(weights.reshape(len(weights), -1))
        return whitened.reshape(weights.shape).swapaxes(0, 1)

    def _mean_and_features(self, cross: CrossCovariance) -> tuple[Array, Array, Array]:
        mean, features, nodes = self.mean_and_features(*cross.kronecker_factors())
        return mean.reshape(cross.count, *cross.domain.shape, -1), features, nodes

    def _held_out_by_coordinate(self, view: Array | None, groups: Array | None) -> HeldOut:
        basis, nodes = self.eigenbasis, self.eigenbasis.pattern.nodes
        alpha = basis.functions @ (self.whitened / jnp.sqrt(basis.variances))
        variances = 1 / (basis.functions**2 @ (1 / basis.variances))
        errors = alpha * variances
        constant = jnp.log(variances).sum(1) + 2 * jnp.log(basis.pivots).sum()
        constant += nodes.sum() * LOG_2PI
        log_prob = -0.5 * (jnp.sum(alpha * errors, (0, 2)) + len(alpha) * constant)
        if groups is not None:

            def by_group(item: tuple[Array, Array]) -> tuple[Array, Array]:
                precision = (basis.functions / item[0]) @ basis.functions.T
                together = jnp.linalg.inv(precision * (groups[:, None] == groups))
                return diagonals(together), together @ item[1]

            variances, errors = (x.T for x in jax.lax.map(by_group, (basis.variances.T, alpha.T)))
        synthesis = self.synthesis * nodes[:, None]
        synthesis = synthesis if view is None else view @ synthesis
        return HeldOut(log_prob, synthesis @ errors.transpose(1, 2, 0), variances @ synthesis.T**2)

    def _held_out_with_gaps(self, view: Array | None) -> HeldOut:
        """Each function's block of K⁻¹ is that for complete data, less a term from the gaps."""
        basis, (nodes, gaps, real, _) = self.eigenbasis, self.eigenbasis.pattern
        alpha = jnp.moveaxis(basis.whiten_adjoint(self.whitened), 0, -1)
        kept = nodes & (jnp.zeros(basis.variances.shape).at[gaps].add(real) == 0)

        def one(item: tuple) -> HeldOut:
            precisions, function, alpha, kept = item
            through_gaps = basis.whiten_gaps(basis.gaps_against(function))
            complete = basis.analysis.T @ (precisions[:, None] * basis.analysis)
            precision = complete - through_gaps.T @ through_gaps
            return held_out_from_precision(
                basis.backend, precision[None], alpha[None], kept[None], view
            )

        precisions = basis.functions**2 @ (1 / basis.variances)
        result = jax.lax.map(one, (precisions, jnp.arange(len(alpha)), alpha, kept))
        return HeldOut(*(x[:, 0] for x in result))


@dataclass(frozen=True)
class KroneckerBasis(Basis):
    """Each eigenvector is a block of one coordinate. `synthesis` takes them to all the nodes."""

    eigenbasis: Eigenbasis
    synthesis: Array

    def prior(self, covariance: CovarianceOperator, last: Array) -> Array:
        cross = covariance.cross(covariance.inputs[last][None], self.domain, self.domain)
        return self.eigenbasis.spectrum[:, None, None] * cross.kronecker_factors()[0]

    def noise(self, covariance: CovarianceOperator, variance: Array) -> tuple[Array, Array]:
        """The two parts of W B Wᵀ = I. Their sum is diagonal, so their diagonals are all of it."""
        analysis = self.eigenbasis.analysis * self.eigenbasis.pattern.nodes
        residual = jnp.sum(analysis @ covariance.residual_matrix() * analysis, 1)
        white = (
            analysis**2
            @ jnp.broadcast_to(variance * self.domain.noise_factor, (1, *self.domain.shape)).ravel()
        )
        # An eigenvector of a repeated eigenvalue may lie partly on dropped nodes.
        share = jnp.maximum(1 - self.eigenbasis.analysis**2 @ ~self.eigenbasis.pattern.nodes, 1e-6)
        return (residual / share)[:, None, None], (white / share)[:, None]

    def standard_normal(self, normals: Array) -> Array:
        return normals.reshape(self.domain.size, 1, -1)

    def at_nodes(self, covariances: Array, coordinates: Array) -> tuple[Array, Array]:
        variance = self.synthesis**2 @ jnp.maximum(covariances[:, 0, 0], 0)
        shape = self.domain.shape
        return variance.reshape(shape), (self.synthesis @ coordinates[:, 0]).reshape(*shape, -1)
