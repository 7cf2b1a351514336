"""Prediction and cross-validation in the Kronecker solver's eigenbasis."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, keep_only, plus_diagonal
from numpyro_ino.solvers.factor import Basis, Factor, LowRankUpdate, Moments
from numpyro_ino.solvers.kronecker.eigenbasis import Eigenbasis, Pattern
from numpyro_ino.solvers.leaving_out import by_group, whiten_blocks
from numpyro_ino.solvers.predictive import PointCovariance
from numpyro_ino.solvers.problem import Observations


class Explained(NamedTuple):
    """What the data say of `count` functions at k points, whose `loadings` N are `(m, k)`.

    Their mean is Nᵀ weights, and their covariance the prior's plus Nᵀ (cores − diag(taken)) N.

    Attributes:
        weights, taken: `(count, m, channels)` and `(count, m)`.
        added: The diagonal of Nᵀ cores N, `(count, k)`; None without gaps.
        cores: `(count, m, m)`; None without gaps, or unless it was asked for.
    """

    weights: Array
    taken: Array
    added: Array | None = None
    cores: Array | None = None

    def variance_change(self, loadings: Array) -> Array:
        """`(count, k)`."""
        return (0 if self.added is None else self.added) - self.taken @ loadings**2

    def covariance_change(self, loadings: Array) -> Array:
        """`(count, k, k)`."""
        if self.cores is None:
            return -loadings.T @ (self.taken[..., None] * loadings)
        return loadings.T @ plus_diagonal(self.cores, -self.taken) @ loadings


class KroneckerFactor(Factor):
    """The eigenbasis, and the data in it.

    Attributes:
        whitened: The data's whitened coordinates, `(channels, n, m)`.
        synthesis: W⁻¹, which takes a function's coordinates to its values.
        among_nodes: A, with the dropped nodes.
    """

    eigenbasis: Eigenbasis
    whitened: Array
    synthesis: Array
    among_nodes: Array

    @classmethod
    def of(
        cls, backend: Backend, pattern: Pattern, g: Array, a: Array, b: Array, values: Array
    ) -> "KroneckerFactor":
        """From the matrices G, A and B, and `values` `(channels, n, m)`."""
        basis = Eigenbasis.of(backend, pattern, g, a, b)
        return cls(basis, basis.whiten(values), keep_only(b, pattern.nodes) @ basis.analysis.T, a)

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
        filled = self._filled() + basis.fill_gaps(columns[basis.pattern.gaps])
        return jnp.moveaxis(filled, 0, -1).reshape(normals.shape)

    def predict(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Moments:
        cross = covariance.cross(inputs, input_domain, domain)
        levels, among_nodes = cross.kronecker_factors()
        loadings = self.loadings(among_nodes)
        explained, prior = self.explain(levels, loadings, joint), cross.prior_variance()
        matrices = cross.prior_matrices() if joint else None
        return self._moments(domain, explained, loadings, prior, matrices)

    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        """The blocks are the eigenvectors. Gaps count as known, at their conditional mean."""
        cross = covariance.cross(inputs, covariance.domain, covariance.domain)
        levels, among_nodes = cross.kronecker_factors()
        weights, features = self.weights_and_features(levels)
        mean = (self.loadings(among_nodes).T @ weights).reshape(
            len(inputs), *cross.domain.shape, -1
        )
        features = (features * self.eigenbasis.spectrum).mT[..., None]
        return LowRankUpdate(mean, features, jnp.ones(covariance.count))

    def basis(self, covariance: CovarianceOperator) -> Basis:
        basis, among_nodes = self.eigenbasis, self.among_nodes
        # A dropped node follows the others, by its regression on them under the prior.
        typical = basis.typical_level
        prior = (typical * among_nodes + covariance.residual_matrix()) * basis.pattern.nodes
        regression = prior @ basis.analysis.T / (typical * basis.spectrum + 1)
        synthesis = jnp.where(basis.pattern.nodes[:, None], self.synthesis, regression)
        return KroneckerBasis(covariance.domain, basis, synthesis)

    def loadings(self, among_nodes: Array) -> Array:
        """By eigenvector, the columns `(m, k)` of A for some points."""
        basis = self.eigenbasis
        return basis.analysis @ (among_nodes * basis.pattern.nodes[:, None])

    def weights_and_features(self, levels: Array) -> tuple[Array, Array]:
        """For new functions with the columns `levels` `(n, count)` of G.

        Returns:
            `Explained.weights`; and features. The whitened covariance of the new function j at the
            point x with the training values is features[j, a, s] · loadings[s, x].
        """
        basis = self.eigenbasis
        features = (levels.T @ basis.functions)[..., None] / jnp.sqrt(basis.variances)
        return jnp.einsum("jas,cas->jsc", features, self.whitened), features

    def explain(self, levels: Array, loadings: Array, joint: bool) -> Explained:
        """For new functions with the columns `levels` `(n, count)` of G."""
        weights, features = self.weights_and_features(levels)
        explained = Explained(weights, jnp.sum(features**2, 1))
        if not self.eigenbasis.has_gaps:
            return explained
        roots = self._through_gaps(features)
        added = jax.lax.map(lambda root: jnp.sum((root @ loadings) ** 2, 0), roots)
        return explained._replace(added=added, cores=roots.mT @ roots if joint else None)

    def explain_left_out(
        self, loadings: Array, groups: Array | None, joint: bool
    ) -> tuple[Array | None, Explained]:
        """`loo`, and `explain` for each training function without its group.

        With P the group's block of K⁻¹, and C its rows of K⁻¹ times the covariance with the
        function, the mean moves by −Cᵀ P⁻¹ K⁻¹r and the covariance gains Cᵀ P⁻¹ C.
        """
        basis = self.eigenbasis
        if groups is not None and basis.has_gaps:
            return None, self._refactorised(loadings, groups, joint)
        vectors, levels, present = basis.functions, basis.levels[:, None], basis.present
        rotated = self.whitened / jnp.sqrt(basis.variances)
        alpha, weights = (jnp.moveaxis(vectors @ x, 0, -1) for x in (rotated, levels * rotated))
        precision, cross, taken = (vectors**2 @ (levels**k / basis.variances) for k in range(3))
        if basis.has_gaps:
            whole = Explained(weights, taken)
            return self._left_out_with_gaps(whole, alpha, precision, cross, loadings, joint)
        if groups is None:
            precision += ~present[:, None]
            errors = alpha / precision[..., None]
            constant = 2 * jnp.log(basis.pivots).sum() - jnp.log(precision).sum(1)
            constant += basis.pattern.nodes.sum() * LOG_2PI
            log_prob = -0.5 * (jnp.sum(alpha * errors, (1, 2)) + alpha.shape[-1] * constant)
            weights -= cross[..., None] * errors
            return log_prob, Explained(weights, taken - cross**2 / precision)

        def by_eigenvector(item: tuple[Array, Array]) -> tuple[Array, Array]:
            scaled, together = vectors / item[0], groups[:, None] == groups
            precision = plus_diagonal(scaled @ vectors.T * together, ~present * 1.0)
            cross = (scaled * basis.levels) @ vectors.T * together
            gains = jnp.linalg.solve(precision, cross)
            return gains.T @ item[1], jnp.sum(gains * cross, 0)

        moved, lost = jax.lax.map(by_eigenvector, (basis.variances.T, alpha.swapaxes(0, 1)))
        return None, Explained(weights - moved.swapaxes(0, 1), taken - lost.T)

    def _leave_out(
        self,
        covariance: CovarianceOperator,
        observations: Observations,
        groups: Array | None,
        joint: bool,
    ) -> tuple[Array | None, Moments]:
        domain, among_nodes = covariance.domain, self.among_nodes
        loadings, levels = self.loadings(among_nodes), self.eigenbasis.own_levels[:, None]
        log_prob, explained = self.explain_left_out(loadings, groups, joint)
        prior = levels * diagonals(among_nodes) + covariance.residual_variance(domain).ravel()
        matrices = levels[..., None] * among_nodes + covariance.residual_matrix() if joint else None
        return log_prob, self._moments(domain, explained, loadings, prior, matrices)

    def _moments(
        self,
        domain: Domain,
        explained: Explained,
        loadings: Array,
        prior: Array,
        matrices: Array | None,
    ) -> Moments:
        """From the `prior` variance; and, for a joint covariance, the prior's `matrices`."""
        shape, random = (len(prior), *domain.shape), ~domain.fixed
        mean = (loadings.T @ explained.weights).reshape(*shape, -1)
        variance = prior.reshape(shape) + explained.variance_change(loadings).reshape(shape)
        moments = Moments(mean * random[..., None], jnp.maximum(variance, 0) * random)
        if matrices is None:
            return moments
        matrices += explained.covariance_change(loadings)
        predictive = PointCovariance(domain, self.eigenbasis.backend, matrices, prior.max())
        return moments._replace(covariance=predictive)

    def _filled(self) -> Array:
        """The values `(channels, n, m)`, with the gaps at their conditional mean."""
        basis = self.eigenbasis
        return basis.functions @ (self.whitened * jnp.sqrt(basis.variances)) @ self.synthesis.T

    def _through_gaps(self, features: Array) -> Array:
        """A root `(count, gaps, m)` of the covariance that the gaps add, by eigenvector.

        The mean is linear in their values, and inherits their uncertainty.
        """
        weights = self.eigenbasis.at_gaps(features).swapaxes(0, 1)
        whitened = self.eigenbasis.whiten_gaps(weights.reshape(len(weights), -1))
        return whitened.reshape(weights.shape).swapaxes(0, 1)

    def _left_out_with_gaps(
        self,
        whole: Explained,
        alpha: Array,
        precision: Array,
        cross: Array,
        loadings: Array,
        joint: bool,
    ) -> tuple[Array, Explained]:
        """P and C are those for complete data, `(n, m)` by eigenvector, less a term from the gaps.

        `whole` is from all the functions, and `alpha` is K⁻¹r by eigenvector, `(n, m, channels)`.
        """
        basis, (nodes, gaps, real, _) = self.eigenbasis, self.eigenbasis.pattern
        backend, analysis = basis.backend, basis.analysis
        kept = nodes & basis.present[:, None] & (jnp.zeros(cross.shape).at[gaps].add(real) == 0)

        def one(i: Array) -> tuple:
            features = (basis.functions[i] * basis.levels)[:, None] / jnp.sqrt(basis.variances)
            root = self._through_gaps(features[None])[0]
            shared = basis.whiten_gaps(basis.gaps_against(i))
            own = analysis.T @ (precision[i][:, None] * analysis) - shared.T @ shared
            log_prob, factor, errors = whiten_blocks(
                backend, own[None], (analysis.T @ alpha[i])[None], kept[i][None]
            )
            rows = (analysis.T * cross[i] - shared.T @ root) * kept[i][:, None]
            gains = backend.solve(factor, rows[None])[0]
            core = root.T @ root + gains.T @ gains
            added = jnp.sum(loadings * (core @ loadings), 0)
            return log_prob[0], gains.T @ errors[0], added, core if joint else None

        log_prob, moved, added, cores = jax.lax.map(one, jnp.arange(len(kept)))
        return log_prob, Explained(whole.weights - moved, whole.taken, added, cores)

    def _refactorised(self, loadings: Array, groups: Array, joint: bool) -> Explained:
        """Factorise G and the gaps again without each group."""
        levels, values = self.eigenbasis.between_functions(), self._filled()

        def without(group: Array) -> Callable[[Array], Explained]:
            basis = self.eigenbasis.without(group)
            rest = replace(self, eigenbasis=basis, whitened=basis.whiten(values))
            return lambda i: rest.explain(levels[:, i, None], loadings, joint)

        return by_group(groups, without)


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
