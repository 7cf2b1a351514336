"""Prediction and cross-validation from the spectral solver's blocks."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator, CrossCovariance
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.spectral.aliases import aliases_of
from numpyro_ino.domains.spectral.modes import FourierModes, fourier_modes
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.block_factors import BlockFactors
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, is_positive_definite, squared
from numpyro_ino.linalg.packing import PackedMatrices
from numpyro_ino.solvers.factor import Basis, Factor, LowRankUpdate, Moments
from numpyro_ino.solvers.leaving_out import from_free_nodes, predict_by_group
from numpyro_ino.solvers.predictive import PointCovariance
from numpyro_ino.solvers.problem import Observations
from numpyro_ino.solvers.spectral.gaps import Gaps
from numpyro_ino.solvers.spectral.predictive import FourierBasis, ModalCovariance


def analyse(modes: FourierModes, functions: Array) -> Array:
    """`(modes, n, channels)` from `(n, *grid.shape, channels)`."""
    return modes.analyse(jnp.moveaxis(functions, 0, -2))


def synthesise(modes: FourierModes, coefficients: Array) -> Array:
    """The inverse of `analyse`."""
    return jnp.moveaxis(modes.synthesise(coefficients), -2, 0)


class SpectralFactor(Factor):
    """Each mode's L, and L⁻¹r, `(modes, n, channels)`, with the gaps filled."""

    backend: Backend = eqx.field(static=True)
    modes: FourierModes = eqx.field(static=True)
    factors: BlockFactors
    whitened: Array
    gaps: Gaps | None

    @classmethod
    def of(
        cls,
        backend: Backend,
        modes: FourierModes,
        blocks: PackedMatrices,
        observations: Observations,
        packed: bool = False,
    ) -> "SpectralFactor":
        """From the covariance's `blocks` at these `modes`. If `packed`, it overwrites them."""
        factors = BlockFactors.of(backend, blocks, observations.noise_by_function, packed)
        residuals, gaps = observations.residuals, None

        def whiten(residuals: Array) -> Array:
            return factors.solve(analyse(modes, residuals))

        if observations.missing:
            gaps = Gaps.of(backend, modes.grid, factors.inverse(), observations)
            for _ in range(3):  # the later rounds repair the explicit inverse's rounding errors
                alpha = synthesise(modes, factors.solve_adjoint(whiten(residuals)))
                residuals = gaps.fill(residuals, alpha)
        return cls(backend, modes, factors, whiten(residuals), gaps)

    def is_positive_definite(self) -> Array:
        regular = is_positive_definite(self.factors.pivots)
        return regular if self.gaps is None else regular & jnp.isfinite(self.gaps.log_volume())

    def impute(self, normals: Array) -> Array:
        """The residuals with the gaps drawn given the rest, from normal values of their shape."""
        assert self.gaps is not None
        return self.gaps.perturb(self._filled(), normals)

    def _filled(self) -> Array:
        """The residuals with the gaps at their conditional mean."""
        return synthesise(self.modes, self.factors.multiply(self.whitened))

    def predict(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Moments:
        cross, modes = covariance.cross(inputs, input_domain, domain), self.modes
        same = domain == covariance.grid and covariance.refinement is None
        on_grid = self._on_own_grid if same else self._on_other_grid
        mean, variance, predictive, features = on_grid(covariance, cross, joint)
        if self.gaps is not None:
            # The mean is linear in the values that fill the gaps, and inherits their uncertainty.
            weights = self.factors.solve_adjoint(features)
            if same:
                weights = self.gaps.against_points(modes.lags(weights))
            else:
                weights = weights.reshape(*weights.shape[:2], -1, cross.count)
                weights = self.gaps.against_aliases(
                    aliases_of(modes, covariance.torus, domain), weights
                )
            extra = self.gaps.whiten(weights)
            variance += jnp.sum(extra**2, axis=0).reshape(variance.shape)
            if predictive is not None:
                predictive = predictive.as_points()
                matrices = predictive.matrices + jnp.einsum("kjx,kjy->jxy", extra, extra)
                predictive = PointCovariance(domain, self.backend, matrices, predictive.scale)
        return Moments(mean, jnp.maximum(variance, 0), predictive)

    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        """The blocks are the grid's modes. Gaps count as known, at their conditional mean."""
        mean, features = self._mean_and_features(
            covariance.cross(inputs, covariance.grid, covariance.grid)
        )
        features = jnp.moveaxis(self._on_all_modes(features), -1, 0)[..., None]
        return LowRankUpdate(mean, features, jnp.ones(covariance.count))

    def basis(self, covariance: CovarianceOperator) -> Basis:
        return FourierBasis(covariance.domain)

    def _mean_and_features(self, cross: CrossCovariance) -> tuple[Array, Array]:
        features = self.factors.solve(cross.blocks(self.modes))
        mean = jnp.einsum("sij,sic->sjc", features.conj(), self.whitened)
        return synthesise(self.modes, mean), features

    def _on_all_modes(self, values: Array, beyond: Array | float = 0) -> Array:
        """Continue `values` `(modes, ...)` beyond the band."""
        every = fourier_modes(self.modes.grid)
        if len(every) == len(self.modes):
            return values
        inside = every.within(tuple(np.abs(self.modes.frequency).max(0)))
        full = jnp.broadcast_to(beyond, (len(every), *values.shape[1:])).astype(values.dtype)
        return full.at[np.flatnonzero(inside)].set(values)

    def _on_own_grid(
        self, covariance: CovarianceOperator, cross: CrossCovariance, joint: bool
    ) -> tuple:
        every, (mean, features) = fourier_modes(covariance.grid), self._mean_and_features(cross)
        taken = self._on_all_modes(squared(features).sum(1))
        variances = jnp.maximum(cross.prior_mode_variances(every) - taken, 0)
        variance = jnp.moveaxis(every.pointwise_variance(variances), -1, 0)
        predictive = ModalCovariance(covariance.grid, self.backend, variances) if joint else None
        return mean, variance, predictive, features

    def _on_other_grid(
        self, covariance: CovarianceOperator, cross: CrossCovariance, joint: bool
    ) -> tuple:
        """A training mode correlates with each of the finer frequencies that alias onto it."""
        aliases, count = aliases_of(self.modes, covariance.torus, cross.domain), cross.count
        blocks = cross.blocks(aliases.waves)
        blocks = blocks.reshape(len(self.modes), -1, covariance.count, count).swapaxes(1, 2)
        flat = self.factors.solve(blocks.reshape(*blocks.shape[:2], -1))
        features = flat.reshape(blocks.shape)
        mean = aliases.evaluate(jnp.einsum("siqj,sic->sqjc", features, self.whitened.conj()))
        prior = cross.prior_variance()
        variance = prior - jnp.moveaxis(aliases.evaluate_square(features.swapaxes(1, 2)), -1, 0)
        predictive = None
        if joint:
            table, weight = aliases.table(), self.modes.multiplicity
            products = jnp.einsum("siqj,sirj->sqrj", features, features.conj())
            taken = jnp.einsum("s,sqx,sqrj,sry->jxy", weight, table, products, table.conj()).real
            matrices = cross.prior_matrices() - taken
            predictive = PointCovariance(cross.domain, self.backend, matrices, prior.max())
        return jnp.moveaxis(mean, -2, 0), variance, predictive, flat

    def _leave_out(
        self,
        covariance: CovarianceOperator,
        observations: Observations,
        groups: Array | None,
        joint: bool,
    ) -> tuple[Array | None, Moments]:
        backend, every = self.backend, fourier_modes(covariance.grid)
        if self.gaps is not None and groups is not None:
            blocks = covariance.blocks(every)

            def without(group: Array) -> SpectralFactor:
                return self.of(backend, every, blocks, observations.without(group))

            return None, predict_by_group(covariance, groups, joint, without)
        alpha = self.factors.solve_adjoint(self.whitened)
        if self.gaps is not None:
            log_prob, errors, variance, matrices = self.gaps.leave_out(
                self.factors.inverse(), alpha, observations, joint
            )
            mean = self._filled().reshape(errors.shape) - errors
            return log_prob, from_free_nodes(covariance.grid, backend, mean, variance, matrices)

        def leave_out(factors: Array, columns: Array) -> Array:
            """The variances and then the residuals, along the last axis."""
            precision = backend.inverse(factors)
            if groups is None:
                variances = 1 / diagonals(precision)[..., None]
                return jnp.concatenate([variances, columns * variances], -1)
            together = backend.cholesky(precision * (groups[:, None] == groups))
            residuals = backend.solve_adjoint(together, backend.solve(together, columns))
            return jnp.concatenate([diagonals(backend.inverse(together))[..., None], residuals], -1)

        both = self.factors.map(leave_out, alpha)
        variances, errors = both[..., 0].real, both[..., 1:]
        noise, outputs = observations.noise_variance.ravel(), analyse(every, observations.residuals)
        if len(self.modes) < len(every):
            variances = self._on_all_modes(variances, covariance.block_diagonals(every) + noise)
            errors = self._on_all_modes(errors, outputs)
        terms = squared(errors) / variances[..., None] + jnp.log(variances)[..., None] + LOG_2PI
        log_prob = alpha.shape[-1] * every.log_jacobian - every.multiplicity @ terms.sum(-1) / 2
        variances = jnp.maximum(variances - noise, 0) * observations.is_present
        return log_prob, Moments(
            synthesise(every, outputs - errors),
            jnp.moveaxis(every.pointwise_variance(variances), -1, 0),
            ModalCovariance(covariance.grid, backend, variances) if joint else None,
        )
