"""Prediction, cross-validation and rollouts on a truncated mesh: a small factor and a remainder."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.mesh import MeshOperator, as_mesh_operator
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.mesh.interpolation import Stencil
from numpyro_ino.domains.mesh.laplacian import DENSE_NODES
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, is_positive_definite, plus_diagonal
from numpyro_ino.solvers.factor import Basis, Factor, LowRankUpdate, Moments
from numpyro_ino.solvers.kronecker.factor import Explained, KroneckerFactor
from numpyro_ino.solvers.kronecker.subspace import Spectrum, Subspace
from numpyro_ino.solvers.low_rank import DenseColumns, LowRankCovariance
from numpyro_ino.solvers.predictive import PointCovariance
from numpyro_ino.solvers.problem import Observations


class _View(NamedTuple):
    """How the points of `domain` see the subspace. A covariance there lies in U = [Φ, E].

    Attributes:
        columns: U at the points, `(points, rank + size)`.
        directions: The small factor's loadings in U, `(size, rank + size)`.
    """

    domain: Mesh
    columns: Array
    directions: Array

    @property
    def loadings(self) -> Array:
        """The small factor's at the points, `(size, points)`."""
        return self.directions @ self.columns.T


class TruncatedFactor(Factor):
    """The factor within the `subspace`, and the data outside it.

    Attributes:
        remainder: `(channels, n, m)`.
        root: The Cholesky factor of its covariance between functions, `(1, n, n)`.
        white: The multiple of the identity in B.
        correlation: A.
    """

    subspace: Subspace
    small: KroneckerFactor
    remainder: Array
    root: Array
    white: Array
    correlation: Spectrum

    def is_positive_definite(self) -> Array:
        return self.small.is_positive_definite() & is_positive_definite(diagonals(self.root))

    def impute(self, normals: Array) -> Array:
        """The residuals with the gaps drawn given the rest, from normal values of their shape."""
        subspace = self.subspace
        at_gappy = jnp.pad(normals[:, subspace.gappy], ((0, 0), (subspace.rank, 0), (0, 0)))
        filled = jnp.moveaxis(self.small.impute(at_gappy), -1, 0)
        return jnp.moveaxis(subspace.join(filled, self.remainder), 0, -1)

    def predict(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Moments:
        """On a large other mesh, the joint covariance takes the white part as independent."""
        covariance = as_mesh_operator(covariance)
        cross = covariance.cross(inputs, input_domain, domain)
        levels, own, _ = cross.separable_factors()
        view = self._view(cross.domain)
        small = self.small.explain(levels, view.loadings, joint)
        outside, white = self._outside(self.correlation.nugget * levels)
        return self._moments(covariance, view, own, small, outside, jnp.sum(white**2, 1), joint)

    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        """The blocks are those of `TruncatedBasis`. Gaps count as known, at their mean."""
        covariance, mesh = as_mesh_operator(covariance), self.subspace.mesh
        levels = covariance.cross(inputs, mesh, mesh).separable_factors()[0]
        weights, features = self.small.weights_and_features(levels)
        outside, white = self._outside(self.correlation.nugget * levels)
        small = (features * self.small.eigenbasis.spectrum).mT
        white = white[:, None] * self.subspace.nodes[:, None] / jnp.sqrt(self.white)
        features = jnp.concatenate([small, white], 1)[..., None]
        mean = jnp.moveaxis(self._mean(self._view(mesh), weights, outside), 0, -1)
        return LowRankUpdate(mean, features, jnp.ones(covariance.count))

    def basis(self, covariance: CovarianceOperator) -> Basis:
        covariance, subspace = as_mesh_operator(covariance), self.subspace
        a, basis = self.correlation, self.small.eigenbasis
        b = Spectrum.of(covariance.residual_covariance, subspace.rank)
        # A dropped node follows the others, by its regression on them under the prior.
        typical, columns = basis.typical_level, subspace.columns()
        prior = (subspace.smooth * (typical * a.variances + b.variances)).T
        regression = subspace.functions @ (
            prior @ basis.analysis.T / (typical * basis.spectrum + 1)
        )
        synthesis = jnp.where(subspace.nodes[:, None], columns @ self.small.synthesis, regression)
        spectrum = jnp.append(basis.spectrum, jnp.full(subspace.mesh.size, a.nugget / self.white))
        return TruncatedBasis(subspace.mesh, self, spectrum, columns, synthesis)

    def _leave_out(
        self,
        covariance: CovarianceOperator,
        observations: Observations,
        groups: Array | None,
        joint: bool,
    ) -> tuple[Array | None, Moments]:
        covariance, subspace = as_mesh_operator(covariance), self.subspace
        view, basis = self._view(subspace.mesh), self.small.eigenbasis
        log_prob, small = self.small.explain_left_out(view.loadings, groups, joint)
        precision = basis.backend.inverse(self.root)[0]
        alpha, own = precision @ self.remainder, diagonals(precision)
        if groups is None:
            errors, variance = alpha / own[:, None], 1 / own
        else:
            among = jnp.linalg.inv(precision * (groups[:, None] == groups))
            errors, variance = among @ alpha, diagonals(among)
        if log_prob is not None:
            constant = len(alpha) * subspace.remainder_size * (LOG_2PI - jnp.log(own))
            log_prob -= 0.5 * (jnp.sum(alpha * errors, (0, 2)) + constant)
        levels, outside = basis.own_levels, self.remainder - errors
        taken = jnp.maximum(self.correlation.nugget * levels + self.white - variance, 0)
        return log_prob, self._moments(covariance, view, levels, small, outside, taken, joint)

    def _view(self, domain: Mesh) -> _View:
        subspace, mesh, a = self.subspace, self.subspace.mesh, self.correlation
        columns = jnp.concatenate([subspace.functions, subspace.columns()], 1)
        columns = columns if mesh.same_nodes(domain) else mesh.stencil(domain)(columns, 0)
        among = [subspace.smooth * a.variances, a.nugget * jnp.eye(len(subspace.smooth))]
        return _View(domain, columns, self.small.loadings(jnp.concatenate(among, 1)))

    def _outside(self, cross: Array) -> tuple[Array, Array]:
        """The remainder's mean `(channels, count, m)` and (L⁻¹cross)ᵀ, from `(n, count)`."""
        backend = self.small.eigenbasis.backend
        white = backend.solve(self.root, cross[None])
        return backend.solve_adjoint(self.root, white)[0].T @ self.remainder, white[0].T

    def _mean(self, view: _View, weights: Array, outside: Array) -> Array:
        """On the training mesh, `(channels, count, m)`, from the small factor's `weights`."""
        subspace = self.subspace
        smooth, within = jnp.split(
            jnp.moveaxis(weights, -1, 0) @ view.directions, [subspace.rank], -1
        )
        return smooth @ subspace.functions.T + subspace.join(within, outside)

    def _moments(
        self,
        covariance: MeshOperator,
        view: _View,
        levels: Array,
        small: Explained,
        outside: Array,
        taken: Array,
        joint: bool,
    ) -> Moments:
        """Join the two parts, for functions whose prior is each of `levels` `(count,)` times A.

        `outside` is the remainder's mean, and `taken` `(count,)` what its variance has lost.
        """
        subspace, correlation, (domain, columns, directions) = self.subspace, self.correlation, view
        mesh, backend, rank = subspace.mesh, self.small.eigenbasis.backend, subspace.rank
        residual = Spectrum.of(covariance.residual_covariance, rank)
        smooth = levels[:, None] * correlation.variances + residual.variances
        nugget = levels[:, None] * correlation.nugget + residual.nugget
        # The remainder's share is taken from every node, and given back within the subspace.
        diagonal = jnp.maximum(nugget - taken[:, None] * subspace.nodes, 0) * mesh.free
        prior = jnp.concatenate([smooth, jnp.tile(taken[:, None], len(directions))], 1)

        stencil, same = mesh.stencil(domain), mesh.same_nodes(domain)
        independent = stencil._replace(weights=stencil.weights**2)(diagonal, 1)
        mean = self._mean(view, small.weights, outside)
        mean = mean if same else stencil(mean, 2)
        variance = prior @ columns.T**2 + small.variance_change(view.loadings) + independent
        variance = jnp.maximum(variance, 0) * domain.free
        moments = Moments(jnp.moveaxis(mean * domain.free, 0, -1), variance)
        if not joint:
            return moments

        cores = plus_diagonal(small.covariance_change(directions), prior)
        scale = jnp.max(smooth.sum(1) / mesh.volume + nugget[:, 0])
        if not same and domain.size <= DENSE_NODES:
            matrices = columns @ cores @ columns.T + _interpolated_white(diagonal, stencil)
            return moments._replace(covariance=PointCovariance(domain, backend, matrices, scale))
        # In these units the cores are variances, whatever the mesh's volume.
        units = jnp.ones(len(prior.T)).at[:rank].set(mesh.volume**0.5)
        parts = DenseColumns(columns * units), cores / jnp.outer(units, units), independent
        predictive = LowRankCovariance(domain, backend, *parts, variance.sum(1), scale)
        return moments._replace(covariance=predictive)


@dataclass(frozen=True)
class TruncatedBasis(Basis):
    """A block of one coordinate for each of the small factor's eigenvectors, and for each node.

    The nodes' blocks carry the white part. They are all alike, so that projecting their values on
    the subspace's complement gives the remainder.

    Attributes:
        spectrum: A's variance in each block, in which B's is 1.
        columns, synthesis: `(m, size)`: E, and the eigenvectors at all the nodes.
    """

    factor: TruncatedFactor
    spectrum: Array
    columns: Array
    synthesis: Array

    def prior(self, covariance: CovarianceOperator, last: Array) -> Array:
        inputs = covariance.inputs[last][None]
        cross = as_mesh_operator(covariance).cross(inputs, self.domain, self.domain)
        return self.spectrum[:, None, None] * cross.separable_factors()[0]

    def noise(self, covariance: CovarianceOperator, variance: Array) -> tuple[Array, Array]:
        subspace, analysis = self.factor.subspace, self.factor.small.eigenbasis.analysis

        def by_block(spectrum: Spectrum) -> Array:
            small = jnp.sum(analysis @ subspace.restrict(spectrum) * analysis, 1)
            white = jnp.full(self.domain.size, spectrum.nugget / self.factor.white)
            return jnp.append(small, white)[:, None]

        residual = Spectrum.of(as_mesh_operator(covariance).residual_covariance, subspace.rank)
        noise = Spectrum(jnp.zeros(subspace.rank), jnp.mean(variance))
        return by_block(residual)[..., None], by_block(noise)

    def standard_normal(self, normals: Array) -> Array:
        small = self.factor.small.rotation @ (self.columns.T @ normals)
        return jnp.concatenate([small, normals])[:, None]

    def at_nodes(self, covariances: Array, coordinates: Array) -> tuple[Array, Array]:
        size, scale = self.columns.shape[1], self.factor.white
        small, white = jnp.split(jnp.maximum(covariances[:, 0, 0], 0), [size])
        outside = jnp.maximum(self.domain.free - jnp.sum(self.columns**2, 1), 0)
        variance = self.synthesis**2 @ small + scale * white * outside
        small, white = jnp.split(coordinates[:, 0], [size])
        remainder = white - self.columns @ (self.columns.T @ white)
        return variance, self.synthesis @ small + jnp.sqrt(scale) * remainder


def _interpolated_white(diagonal: Array, stencil: Stencil) -> Array:
    """The covariances `(count, points, points)` of interpolated independent values."""
    terms = list(zip(jnp.asarray(stencil.nodes.T), jnp.asarray(stencil.weights.T), strict=True))
    parts = (
        (a * diagonal[:, x])[..., None] * (b * (x[:, None] == y))
        for x, a in terms
        for y, b in terms
    )
    return sum(parts, jnp.zeros(()))
