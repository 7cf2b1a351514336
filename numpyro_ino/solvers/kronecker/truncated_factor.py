"""Prediction, cross-validation and rollouts on a truncated mesh: a small factor and a remainder."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.mesh.interpolation import Stencil
from numpyro_ino.domains.mesh.laplacian import DENSE_NODES
from numpyro_ino.domains.mesh.mesh import Mesh, as_mesh
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, is_positive_definite, plus_diagonal
from numpyro_ino.solvers.blocks.explained import Change, Explained, with_prior
from numpyro_ino.solvers.blocks.held_out import Removal
from numpyro_ino.solvers.factor import Factor, LowRankUpdate, Moments, PathBasis
from numpyro_ino.solvers.kronecker.eigenvectors import Loadings
from numpyro_ino.solvers.kronecker.factor import KroneckerFactor, by_function
from numpyro_ino.solvers.kronecker.subspace import Spectrum, Subspace
from numpyro_ino.solvers.low_rank import DenseColumns, LowRankCovariance
from numpyro_ino.solvers.predictive import PointCovariance
from numpyro_ino.solvers.problem import Observations


class _View(NamedTuple):
    """How the points of `domain` see the subspace. A covariance there lies in U = [Φ, E].

    Attributes:
        columns: U at the points, `(points, rank + size)`.
        directions: The small factor's loadings in U.
    """

    domain: Mesh
    columns: Array
    directions: Loadings

    @property
    def loadings(self) -> Loadings:
        """The small factor's at the points."""
        return Loadings(self.domain, self.directions.table @ self.columns.T)

    def read(self, explained: Explained, joint: bool) -> Change:
        """The variance at the points, and the rest in U."""
        variance = explained.at(self.loadings, False).variance
        return explained.at(self.directions, joint)._replace(variance=variance)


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
        cross = covariance.cross(inputs, input_domain, domain)
        levels, view = cross.separable_factors()[0], self._view(as_mesh(domain))
        small = view.read(self.small.explain(levels[None, ..., None]), joint)
        outside, white = self._outside(self.correlation.nugget * levels)
        own, taken = diagonals(cross.prior_levels()), jnp.sum(white**2, 1)
        return self._moments(covariance, view, own, small, outside, taken)

    def between(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Array:
        cross, subspace = covariance.cross(inputs, input_domain, domain), self.subspace
        levels, view = cross.separable_factors()[0], self._view(as_mesh(domain))
        small = self.small.explain(levels[None, ..., None]).between(view.loadings, joint)
        white = self._outside(self.correlation.nugget * levels)[1]
        among, within = white @ white.T, view.columns[:, subspace.rank :]
        nodes, stencil = subspace.nodes[None] * 1.0, subspace.mesh.stencil(view.domain)
        if joint:
            outside = _interpolated_white(nodes, stencil)[0] - within @ within.T
            taken = among[:, None, :, None] * outside[:, None]
        else:
            kept = stencil._replace(weights=stencil.weights**2)(nodes, 1)
            taken = among[..., None] * (kept - jnp.sum(within**2, 1))
        return with_prior(small - taken, covariance, cross, domain, joint)

    @property
    def whitened(self) -> Array:
        """L⁻¹r in the blocks of `TruncatedBasis`, `(blocks, n, channels)`."""
        channels, count, size = self.remainder.shape
        columns = self.remainder.transpose(1, 2, 0).reshape(1, count, -1)
        outside = self.small.basis.backend.solve(self.root, columns).reshape(count, size, channels)
        return jnp.concatenate([self.small.whitened, outside.swapaxes(0, 1)])

    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        """The blocks are those of `TruncatedBasis`."""
        mesh, view = self.subspace.mesh, self._view(self.subspace.mesh)
        levels = covariance.cross(inputs, covariance.inputs_on, mesh).separable_factors()[0]
        weights, features, *_ = self.small.explain(levels[None, ..., None])
        assert features is not None
        outside, white = self._outside(self.correlation.nugget * levels)
        small = jnp.moveaxis(self.small.basis.own_features(features), 2, 0)
        white = white[:, None] * self.subspace.nodes[:, None] / jnp.sqrt(self.white)
        mean = jnp.moveaxis(self._mean(view.directions.values(weights), outside), 0, -1)
        features = jnp.concatenate([small, white[..., None]], 1)
        return LowRankUpdate(mean, features, jnp.ones(covariance.count))

    def path_basis(self, covariance: CovarianceOperator) -> PathBasis:
        subspace, a, basis = self.subspace, self.correlation, self.small.basis
        spectrum = jnp.append(basis.spectrum, jnp.full(subspace.mesh.size, a.nugget / self.white))
        columns = subspace.columns()
        return TruncatedBasis(self, spectrum, columns, columns @ basis.synthesis)

    def _leave_out(
        self,
        covariance: CovarianceOperator,
        observations: Observations,
        groups: Array | None,
        joint: bool,
    ) -> tuple[Array | None, Moments]:
        """The remainder is one more block, whose channels are the nodes."""
        subspace, backend, present = (
            self.subspace,
            self.small.basis.backend,
            observations.is_present,
        )
        view, kept = (
            self._view(subspace.mesh),
            subspace.kept(by_function(observations, subspace.mesh)[1]),
        )
        log_prob, small = self.small.read_held_out(
            present, kept & present[:, None], groups, lambda x: view.read(x, joint)
        )
        precision, (channels, count, _) = backend.inverse(self.root), self.remainder.shape
        alpha = precision @ self.remainder.swapaxes(0, 1).reshape(count, -1)
        together = jnp.eye(count) if groups is None else groups[:, None] == groups
        errors, variance, _, whitened = Removal.of(backend, precision * together, None, alpha, 1)
        if log_prob is not None:
            constant = channels * subspace.remainder_size * (LOG_2PI + jnp.log(variance.ravel()))
            log_prob -= 0.5 * (jnp.sum(whitened[0] ** 2, 1) + constant)
        levels = self.small.own_levels[:, 0, 0]
        outside = self.remainder - errors.reshape(count, channels, -1).swapaxes(0, 1)
        taken = jnp.maximum(self.correlation.nugget * levels + self.white - variance.ravel(), 0)
        return log_prob, self._moments(covariance, view, levels, small, outside, taken)

    def _view(self, domain: Mesh) -> _View:
        subspace, mesh, a = self.subspace, self.subspace.mesh, self.correlation
        columns = jnp.concatenate([subspace.functions, subspace.columns()], 1)
        columns = columns if mesh.same_nodes(domain) else mesh.stencil(domain)(columns, 0)
        among = [subspace.smooth * a.variances, a.nugget * jnp.eye(len(subspace.smooth))]
        directions = self.small.basis.loadings(jnp.concatenate(among, 1), Grid(columns.shape[1]))
        return _View(domain, columns, directions)

    def _outside(self, cross: Array) -> tuple[Array, Array]:
        """The remainder's mean `(channels, count, m)` and (L⁻¹cross)ᵀ, from `(n, count)`."""
        backend = self.small.basis.backend
        white = backend.solve(self.root, cross[None])
        return backend.solve_adjoint(self.root, white)[0].T @ self.remainder, white[0].T

    def _mean(self, small: Array, outside: Array) -> Array:
        """On the training mesh, `(channels, count, m)`, from the `small` factor's in U."""
        subspace = self.subspace
        smooth, within = jnp.split(jnp.moveaxis(small, -1, 0), [subspace.rank], -1)
        return smooth @ subspace.functions.T + subspace.join(within, outside)

    def _moments(
        self,
        covariance: CovarianceOperator,
        view: _View,
        levels: Array,
        small: Change,
        outside: Array,
        taken: Array,
    ) -> Moments:
        """Join the two parts, for functions whose prior is each of `levels` `(count,)` times A.

        `outside` is the remainder's mean, and `taken` `(count,)` what its variance has lost.
        """
        subspace, correlation, (domain, columns, _) = self.subspace, self.correlation, view
        mesh, backend, rank = subspace.mesh, self.small.basis.backend, subspace.rank
        residual = Spectrum.of_residual(covariance, rank)
        smooth = levels[:, None] * correlation.variances + residual.variances
        nugget = levels[:, None] * correlation.nugget + residual.nugget
        # The remainder's share is taken from every node, and given back within the subspace.
        diagonal = jnp.maximum(nugget - taken[:, None] * subspace.nodes, 0) * mesh.free
        prior = jnp.concatenate([smooth, jnp.tile(taken[:, None], len(subspace.smooth))], 1)

        stencil, same = mesh.stencil(domain), mesh.same_nodes(domain)
        independent = stencil._replace(weights=stencil.weights**2)(diagonal, 1)
        mean = self._mean(small.mean, outside)
        mean = mean if same else stencil(mean, 2)
        variance = prior @ columns.T**2 + small.variance + independent
        variance = jnp.maximum(variance, 0) * domain.free
        moments = Moments(jnp.moveaxis(mean * domain.free, 0, -1), variance)
        if small.matrices is None:
            return moments

        cores = plus_diagonal(small.matrices, prior)
        scale = jnp.max(smooth.sum(1) / mesh.volume + nugget[:, 0])
        if not same and domain.size <= DENSE_NODES:
            matrices = columns @ cores @ columns.T + _interpolated_white(diagonal, stencil)
            return moments._replace(covariance=PointCovariance(domain, backend, matrices, scale))
        # In these units the cores are variances, whatever the mesh's volume.
        units = jnp.ones(len(prior.T)).at[:rank].set(mesh.volume**0.5)
        parts = DenseColumns(columns * units), cores / jnp.outer(units, units), independent
        predictive = LowRankCovariance(domain, backend, *parts, variance.sum(1), scale)
        return moments._replace(covariance=predictive)


class TruncatedBasis(PathBasis):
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

    @property
    def domain(self) -> Mesh:
        return self.factor.subspace.mesh

    def prior(self, covariance: CovarianceOperator, last: Array) -> Array:
        inputs = covariance.inputs[last][None]
        cross = covariance.cross(inputs, covariance.inputs_on, self.domain)
        return self.spectrum[:, None, None] * cross.separable_factors()[0]

    def noise(self, covariance: CovarianceOperator, variance: Array) -> tuple[Array, Array]:
        subspace, analysis = self.factor.subspace, self.factor.small.basis.analysis

        def by_block(spectrum: Spectrum) -> Array:
            small = jnp.sum(analysis @ subspace.restrict(spectrum) * analysis, 1)
            white = jnp.full(self.domain.size, spectrum.nugget / self.factor.white)
            return jnp.append(small, white)[:, None]

        residual = Spectrum.of_residual(covariance, subspace.rank)
        noise = Spectrum(jnp.zeros(subspace.rank), jnp.mean(variance))
        return by_block(residual)[..., None], by_block(noise)

    def standard_normal(self, normals: Array) -> Array:
        small = self.factor.small.basis.white((self.columns.T @ normals)[None])[:, 0]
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
