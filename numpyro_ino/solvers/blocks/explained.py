"""What the data say of some functions, in coordinates; and the moments at the nodes that follow."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator, CrossCovariance
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.solvers.blocks.basis import Basis, View, Waves, squares
from numpyro_ino.solvers.blocks.covariance import BlockCovariance
from numpyro_ino.solvers.factor import Moments
from numpyro_ino.solvers.predictive import PointCovariance


class Change(NamedTuple):
    """As `Moments`, but its `variance` and any `matrices` are still to be added to a prior's."""

    mean: Array
    variance: Array
    matrices: Array | None

    def added_to(
        self, domain: Domain, backend: Backend, variance: Array, matrices: Array | None
    ) -> Moments:
        """Given the prior's `variance`; and its `matrices`, if the change has any."""
        random, total = ~domain.fixed, variance + self.variance
        moments = Moments(self.mean * random[..., None], jnp.maximum(total, 0) * random)
        if self.matrices is None or matrices is None:
            return moments
        scale = jnp.maximum(jnp.abs(variance).max(), total.max())
        whole = PointCovariance(domain, backend, self.matrices + matrices, scale)
        return moments._replace(covariance=whole)


class Explained(NamedTuple):
    """The mean of each function's coefficients, and how their covariance differs from the prior's.

    Attributes:
        mean: `(blocks, count, waves, channels)`.
        features: `(blocks, rank, count, waves)`, whose `squares` are taken off.
        blocks: `(blocks, count, waves, waves)`, which are added.
        columns: `(blocks, count, waves, k)`, a root of what gaps add. It ties the blocks together.
    """

    mean: Array
    features: Array | None = None
    blocks: Array | None = None
    columns: Array | None = None

    @property
    def change(self) -> Array:
        """`blocks`, less the squares of the `features`."""
        taken = 0 if self.features is None else squares(self.features)
        return jnp.asarray((0 if self.blocks is None else self.blocks) - taken)

    def at(self, waves: Waves, joint: bool) -> Change:
        """At the nodes; if `joint`, also between them."""
        variance = jnp.zeros(()) if self.blocks is None else waves.variance(self.blocks)
        variance -= 0 if self.features is None else waves.explained(self.features)
        matrices = waves.matrices(self.change) if joint else None
        if self.columns is not None:
            columns = waves.values(self.columns)
            variance += jnp.sum(columns**2, -1)
            columns = columns.reshape(len(columns), waves.domain.size, -1)
            matrices = None if matrices is None else matrices + columns @ columns.mT
        return Change(waves.values(self.mean), variance, matrices)

    def between(self, waves: Waves, joint: bool) -> Array:
        """The change in `Factor.between`, from `features`."""
        assert self.features is not None
        change = -waves.between(self.features, self.features, joint)
        if self.columns is None:
            return change
        columns = waves.values(self.columns).reshape(len(change), waves.domain.size, -1)
        return change + jnp.einsum("ixk,jyk->ixjy" if joint else "ixk,jxk->ijx", columns, columns)

    def moments(
        self,
        basis: Basis,
        view: View,
        covariance: CovarianceOperator,
        cross: CrossCovariance,
        domain: Domain,
        joint: bool,
    ) -> Moments:
        """Those of the functions in `view`, with the residual. `domain` may fix more nodes."""
        if view.prior is not None and self.columns is None:
            prior = view.prior + basis.complete.noise(covariance, jnp.zeros(1))[0][:, None]
            blocks = prior + basis.on_all_blocks(self.change.real)
            return in_blocks(basis, basis.values(self.mean), blocks, prior.max(), joint)
        variance = cross.prior_variance() + covariance.residual_variance(domain)
        matrices = cross.prior_matrices() + covariance.residual_matrix(domain) if joint else None
        return self.at(view.waves, joint).added_to(domain, basis.backend, variance, matrices)


def with_prior(
    change: Array,
    covariance: CovarianceOperator,
    cross: CrossCovariance,
    domain: Domain,
    joint: bool,
) -> Array:
    """`Factor.between`, from its `change`. `domain` may fix more nodes than the layers know of."""
    total = cross.prior_between(joint) + covariance.residuals_between(cross.count, domain, joint)
    random = ~domain.fixed.ravel()
    return (total + change) * random * (random[:, None, None] if joint else 1)


def in_blocks(basis: Basis, mean: Array, blocks: Array, scale: Array, joint: bool) -> Moments:
    """From a `mean` at the nodes, and the covariance in `basis.complete`."""
    basis = basis.complete
    blocks = jnp.maximum(blocks, 0) if basis.size == 1 else blocks
    whole = BlockCovariance(basis.domain, basis.backend, basis, blocks, scale)
    return Moments(mean, jnp.maximum(basis.variance(blocks), 0), whole if joint else None)
