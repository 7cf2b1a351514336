"""Prediction, cross-validation and rollouts on a truncated mesh: a small factor and a remainder."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.mesh import MeshCross, as_mesh_operator
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.mesh.interpolation import Stencil
from numpyro_ino.domains.mesh.laplacian import DENSE_NODES
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, is_positive_definite, plus_diagonal
from numpyro_ino.solvers.factor import Basis, Factor, HeldOut, LowRankUpdate, Moments
from numpyro_ino.solvers.kronecker.factor import KroneckerFactor
from numpyro_ino.solvers.kronecker.subspace import Spectrum, Subspace
from numpyro_ino.solvers.low_rank import DenseColumns, LowRankCovariance
from numpyro_ino.solvers.predictive import PointCovariance


class _Conditioned(NamedTuple):
    """What the data say of `count` new functions. Their covariance lies in U = [Φ, E].

    Attributes:
        mean: `(channels, count, m)`.
        features, directions: The small factor's, `(count, n, size)` and `(size, rank + size)`.
        white: The whitened covariance with the remainder, `(count, n)`.
        levels, correlation: Their prior is each of `levels` `(count,)` times `correlation`.
    """

    mean: Array
    features: Array
    directions: Array
    white: Array
    levels: Array
    correlation: Spectrum


class TruncatedFactor(Factor):
    """The factor within the `subspace`, and the data outside it.

    Attributes:
        remainder: `(channels, n, m)`.
        root: The Cholesky factor of its covariance between functions, `(1, n, n)`.
        white: The multiple of the identity in B.
    """

    subspace: Subspace
    small: KroneckerFactor
    remainder: Array
    root: Array
    white: Array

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
        covariance, subspace = as_mesh_operator(covariance), self.subspace
        mesh, backend, rank = subspace.mesh, self.small.eigenbasis.backend, subspace.rank
        cross = covariance.cross(inputs, input_domain, domain)
        mean, features, directions, white, levels, correlation = self._condition(cross)
        residual = Spectrum.of(covariance.residual_covariance, rank)
        smooth = levels[:, None] * correlation.variances + residual.variances
        nugget = levels[:, None] * correlation.nugget + residual.nugget
        # The remainder's share is taken from every node, and given back within the subspace.
        taken = jnp.sum(white**2, 1, keepdims=True)
        diagonal = jnp.maximum(nugget - taken * subspace.nodes, 0) * mesh.free
        explained, through_gaps = jnp.sum(features**2, 1), self.small.through_gaps(features)

        stencil, same = mesh.stencil(cross.domain), mesh.same_nodes(domain)
        functions, within = subspace.functions, subspace.columns()
        independent = stencil._replace(weights=stencil.weights**2)(diagonal, 1)
        if not same:
            functions, within, mean = stencil(functions, 0), stencil(within, 0), stencil(mean, 2)
        at_nodes = functions @ directions[:, :rank].T + within @ directions[:, rank:].T
        variance = (functions**2 @ smooth.T - at_nodes**2 @ explained.T).T + independent
        variance += taken * jnp.sum(within**2, 1)
        if self.small.eigenbasis.has_gaps:
            variance += jax.lax.map(lambda x: jnp.sum((at_nodes @ x.T) ** 2, 1), through_gaps)
        variance = jnp.maximum(variance, 0) * domain.free
        moments = Moments(jnp.moveaxis(mean * domain.free, 0, -1), variance)
        if not joint:
            return moments

        columns = jnp.concatenate([functions, within], 1)
        prior = jnp.concatenate([smooth, jnp.tile(taken, len(directions))], 1)
        change = plus_diagonal(through_gaps.mT @ through_gaps, -explained)
        cores = plus_diagonal(directions.T @ change @ directions, prior)
        scale = jnp.max(smooth.sum(1) / mesh.volume + nugget[:, 0])
        if not same and domain.size <= DENSE_NODES:
            matrices = columns @ cores @ columns.T + _interpolated_white(diagonal, stencil)
            return moments._replace(covariance=PointCovariance(domain, backend, matrices, scale))
        # In these units the cores are variances, whatever the mesh's volume.
        units = jnp.ones(len(prior.T)).at[:rank].set(mesh.volume**0.5)
        parts = DenseColumns(columns * units), cores / jnp.outer(units, units), independent
        predictive = LowRankCovariance(domain, backend, *parts, variance.sum(1), scale)
        return moments._replace(covariance=predictive)

    def held_out(self, covariance: CovarianceOperator, groups: Array | None = None) -> HeldOut:
        """With `groups`, gaps count as known, at their conditional mean."""
        subspace, columns = self.subspace, self.subspace.columns()
        small = self.small.held_out_along(columns, groups)
        precision = self.small.eigenbasis.backend.inverse(self.root)[0]
        alpha, own = precision @ self.remainder, diagonals(precision)
        constant = len(alpha) * subspace.remainder_size * (LOG_2PI - jnp.log(own))
        log_prob = small.log_prob - 0.5 * (jnp.sum(alpha**2, (0, 2)) / own + constant)
        together = jnp.eye(len(own), dtype=bool) if groups is None else groups[:, None] == groups
        among = jnp.linalg.inv(precision * together)
        outside = jnp.maximum(subspace.complete * (1 - jnp.sum(columns**2, 1)), 0)
        return HeldOut(
            log_prob,
            small.residuals + jnp.moveaxis(among @ alpha, 0, -1),
            small.variance + jnp.outer(diagonals(among), outside),
        )

    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        """The blocks are those of `TruncatedBasis`. Gaps count as known, at their mean."""
        covariance = as_mesh_operator(covariance)
        mesh = covariance.mesh
        new = self._condition(covariance.cross(inputs, mesh, mesh))
        small = (new.features * self.small.eigenbasis.spectrum).mT
        white = new.white[:, None] * self.subspace.nodes[:, None] / jnp.sqrt(self.white)
        features = jnp.concatenate([small, white], 1)[..., None]
        return LowRankUpdate(jnp.moveaxis(new.mean, 0, -1), features, jnp.ones(covariance.count))

    def basis(self, covariance: CovarianceOperator) -> Basis:
        covariance, subspace = as_mesh_operator(covariance), self.subspace
        (levels, correlation), basis = covariance.separable_factors(), self.small.eigenbasis
        a = Spectrum.of_correlation(correlation, subspace.mesh)
        b = Spectrum.of(covariance.residual_covariance, subspace.rank)
        # A dropped node follows the others, by its regression on them under the prior.
        typical, columns = diagonals(levels).mean(), subspace.columns()
        prior = (subspace.smooth * (typical * a.variances + b.variances)).T
        regression = subspace.functions @ (
            prior @ basis.analysis.T / (typical * basis.spectrum + 1)
        )
        synthesis = jnp.where(subspace.nodes[:, None], columns @ self.small.synthesis, regression)
        spectrum = jnp.append(basis.spectrum, jnp.full(subspace.mesh.size, a.nugget / self.white))
        return TruncatedBasis(subspace.mesh, self, spectrum, columns, synthesis)

    def _condition(self, cross: MeshCross) -> _Conditioned:
        subspace, backend = self.subspace, self.small.eigenbasis.backend
        levels, own, correlation = cross.separable_factors()
        a = Spectrum.of_correlation(correlation, subspace.mesh)
        among = [subspace.smooth * a.variances, a.nugget * jnp.eye(len(subspace.smooth))]
        mean, features, directions = self.small.mean_and_features(levels, jnp.concatenate(among, 1))
        smooth, within = jnp.split(jnp.moveaxis(mean, -1, 0), [subspace.rank], -1)
        white = backend.solve(self.root, a.nugget * levels[None])
        outside = backend.solve_adjoint(self.root, white)[0].T @ self.remainder
        mean = smooth @ subspace.functions.T + subspace.join(within, outside)
        return _Conditioned(mean, features, directions, white[0].T, own, a)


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
