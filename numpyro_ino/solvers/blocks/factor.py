"""Predicting, holding out and rolling out, from any factors of the blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.block_factors import BlockFactors
from numpyro_ino.solvers.blocks.basis import Basis
from numpyro_ino.solvers.blocks.explained import Explained, with_prior
from numpyro_ino.solvers.blocks.gaps import Gaps, Missing
from numpyro_ino.solvers.blocks.held_out import HeldOut, Reader
from numpyro_ino.solvers.factor import Factor, LowRankUpdate, Moments


class BlockFactor(Factor):
    """Each block's L, and L⁻¹r, `(blocks, rows, channels)`, with any gaps filled.

    A subclass gives `_leave_out`, by reading what `held_out` says of its targets.
    """

    basis: Basis
    factors: BlockFactors
    whitened: Array
    gaps: Gaps | None

    @classmethod
    def of(
        cls, basis: Basis, factors: BlockFactors, residuals: Array, missing: Missing | None
    ) -> Self:
        """From the `factors` of the complete covariance, and `residuals` at the nodes."""
        coordinates, gaps = basis.analyse(residuals), None
        if missing is not None:
            gaps = Gaps.of(basis, factors.inverse_by_columns(), missing)
            coordinates = gaps.filled(basis, factors, coordinates)
        return cls(basis, factors, factors.solve(coordinates), gaps)

    def is_positive_definite(self) -> Array:
        regular = self.factors.is_positive_definite()
        return regular if self.gaps is None else regular & jnp.isfinite(self.gaps.log_volume())

    def explain(self, between: Array) -> Explained:
        """For new functions, given `View.between`."""
        flat = self.factors.solve(between.reshape(*between.shape[:2], -1))
        shape = (*flat.shape[:2], *between.shape[2:])
        mean = jnp.einsum("bija,bic->bjac", flat.reshape(shape).conj(), self.whitened)
        if self.gaps is None:
            return Explained(mean, flat.reshape(shape))
        columns = self.gaps.influence(self.gaps.spikes.against(self.factors.solve_adjoint(flat)))
        return Explained(mean, flat.reshape(shape), columns=columns.reshape(*mean.shape[:3], -1))

    def predict(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Moments:
        cross = covariance.cross(inputs, input_domain, domain)
        view = self.basis.view(covariance, cross)
        return self.explain(view.between).moments(
            self.basis, view, covariance, cross, domain, joint
        )

    def between(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Array:
        cross = covariance.cross(inputs, input_domain, domain)
        view = self.basis.view(covariance, cross)
        change = self.explain(view.between).between(view.waves, joint)
        return with_prior(change, covariance, cross, domain, joint)

    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        cross = covariance.cross(inputs, covariance.inputs_on, covariance.domain)
        view = self.basis.view(covariance, cross)
        mean, features, *_ = self.explain(view.between)
        assert features is not None
        features = jnp.moveaxis(self.basis.own_features(features), 2, 0)
        return LowRankUpdate(view.waves.values(mean), features, jnp.ones(features.shape[2]))

    def path_basis(self, covariance: CovarianceOperator) -> Basis:
        return self.basis.complete

    @property
    def gap_count(self) -> int:
        return 0 if self.gaps is None else len(self.gaps.missing.real)

    def gap_shift(self, normals: Array) -> Array | None:
        if self.gaps is None:
            return None
        deviations = self.gaps.deviations(self.basis, self._count, normals)
        return self.factors.solve(self.basis.analyse(deviations))

    def impute(self, normals: Array) -> Array:
        """The residuals with the gaps drawn given the rest, from normal values of their shape."""
        assert self.gaps is not None
        function, node, _ = self.gaps.missing
        at_gaps = normals.reshape(len(normals), -1, normals.shape[-1])[function, node]
        filled = self.basis.synthesise(self.factors.multiply(self.whitened))
        return filled + self.gaps.deviations(self.basis, len(normals), at_gaps)

    def held_out(self, present: Array, groups: Array | None) -> HeldOut:
        """The ways to leave out `groups`."""
        alpha = self.factors.solve_adjoint(self.whitened)
        return HeldOut(self.basis, self._targets(), alpha, present, groups)

    def read_held_out(
        self, present: Array, kept: Array, groups: Array | None, read: Reader
    ) -> tuple[Array | None, Any]:
        """`loo`; and `read`, of what the other groups say of each function's targets.

        With gaps, each group takes a factorisation among those. Where they are many, a function
        alone takes one among its own nodes instead.

        Args:
            present, kept: The functions `(n,)` and the values `(n, m)` that count.
        """
        held_out = self.held_out(present, groups)
        if self.gaps is None:
            log_prob, explained = held_out.complete(self.map_slopes)
            return log_prob, read(explained)
        if groups is None and self.gap_count >= max(kept.shape[1], self.whitened.shape[1]):
            precision, slopes = self.map_slopes(lambda *both: both)
            return held_out.among_nodes(precision, slopes, self.gaps, kept, read)
        return held_out.among_gaps(self.map_slopes, self.gaps, read)

    def map_slopes(self, fn: Callable[..., Any], *arrays: Array, size: int | None = None) -> Any:
        """As `BlockFactors.map_inverse`, but that `fn` gets the targets' C after K⁻¹."""
        return self.factors.map_inverse(partial(_without_slopes, fn), *arrays, size=size)

    def _targets(self) -> Explained:
        """What all the data say of the targets. Here those are the noisy coordinates."""
        filled, size = self.factors.multiply(self.whitened), self.basis.size
        mean = filled.reshape(len(filled), -1, size, filled.shape[-1])
        return Explained(mean, blocks=jnp.zeros((*mean.shape[:3], size)))

    @property
    def _count(self) -> int:
        return self.whitened.shape[1] // self.basis.size


def _without_slopes(fn: Callable[..., Any], precision: Array, *arrays: Array) -> Any:
    return fn(precision, None, *arrays)
