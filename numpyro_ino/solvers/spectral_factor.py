"""Prediction and cross-validation from the spectral solver's blocks."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.grid import Grid
from numpyro_ino.grid.aliases import aliases_of
from numpyro_ino.grid.modes import Modes, modes_of
from numpyro_ino.kernels.gram import CrossGram, Gram
from numpyro_ino.solvers.base import Data, Factor, HeldOut
from numpyro_ino.solvers.block_factors import BlockFactors
from numpyro_ino.solvers.covariances import Covariance, ModalCovariance, PointCovariance
from numpyro_ino.solvers.density import LOG_2PI
from numpyro_ino.solvers.gaps import Gaps
from numpyro_ino.solvers.linalg import Algebra, diagonals, is_regular, squared


def analyse(modes: Modes, functions: Array) -> Array:
    """`(modes, n, channels)` from `(n, *grid.shape, channels)`."""
    return modes.analyse(jnp.moveaxis(functions, 0, -2))


def synthesise(modes: Modes, coefficients: Array) -> Array:
    """The inverse of `analyse`."""
    return jnp.moveaxis(modes.synthesise(coefficients), -2, 0)


def _joined(parts: Array) -> Array:
    return parts[:, 0] + 1j * parts[:, 1] if parts.shape[1] == 2 else parts[:, 0]


class SpectralFactor(Factor):
    """Each mode's L, and L⁻¹r, `(modes, n, channels)`, with the gaps filled.

    `data` is kept only where `modes` are not all of the grid's.
    """

    algebra: Algebra = eqx.field(static=True)
    modes: Modes = eqx.field(static=True)
    factors: BlockFactors
    whitened: Array
    gaps: Gaps | None
    data: Data | None

    def is_regular(self) -> Array:
        regular = is_regular(self.factors.pivots)
        return regular if self.gaps is None else regular & jnp.isfinite(self.gaps.log_volume())

    def completed(self, white: Array) -> Array:
        """The residuals with the gaps drawn given the rest, from normal values of their shape."""
        assert self.gaps is not None
        filled = synthesise(self.modes, self.factors.multiply(self.whitened))
        return self.gaps.perturb(filled, white)

    def predict(
        self, gram: Gram, inputs: Array, input_grid: Grid, grid: Grid, joint: bool
    ) -> tuple[Array, Array, Covariance | None]:
        cross, modes = gram.against(inputs, input_grid, grid), self.modes
        same = grid == gram.grid and gram.refinement is None
        on_grid = self._on_own_grid if same else self._on_other_grid
        mean, variance, covariance, explained = on_grid(gram, cross, joint)
        if self.gaps is not None:
            # The mean is linear in the values that fill the gaps, and inherits their uncertainty.
            weights = self.factors.solve_adjoint(explained)
            if same:
                weights = self.gaps.against_points(modes.lags(weights))
            else:
                weights = weights.reshape(*weights.shape[:2], -1, cross.count)
                weights = self.gaps.against_aliases(aliases_of(modes, gram.torus, grid), weights)
            extra = self.gaps.whiten(weights)
            variance += jnp.sum(extra**2, axis=0).reshape(variance.shape)
            if covariance is not None:
                if isinstance(covariance, ModalCovariance):
                    covariance = covariance.as_points()
                matrices = covariance.matrices + jnp.einsum("kjx,kjy->jxy", extra, extra)
                covariance = PointCovariance(grid, self.algebra, matrices, covariance.scale)
        return mean, jnp.maximum(variance, 0), covariance

    def explain(self, gram: Gram, inputs: Array) -> tuple[Array, Array, Array]:
        """The blocks are the grid's modes. Gaps count as known, at their conditional mean."""
        mean, explained = self._explained(gram.against(inputs, gram.grid, gram.grid))
        features = jnp.moveaxis(self._on_all_modes(explained), -1, 0)[..., None]
        return mean, features, jnp.ones(gram.count)

    def prior_blocks(self, gram: Gram, last: Array) -> Array:
        cross = gram.against(gram.inputs[last][None], gram.grid, gram.grid)
        return _joined(cross.blocks(modes_of(gram.grid)))

    def _explained(self, cross: CrossGram) -> tuple[Array, Array]:
        explained = self.factors.solve(_joined(cross.blocks(self.modes)))
        mean = jnp.einsum("sij,sic->sjc", explained.conj(), self.whitened)
        return synthesise(self.modes, mean), explained

    def _on_all_modes(self, values: Array, beyond: Array | float = 0) -> Array:
        """Continue `values` `(modes, ...)` beyond the band."""
        if self.data is None:
            return values
        every = modes_of(self.modes.grid)
        inside = every.within(tuple(np.abs(self.modes.frequency).max(0)))
        full = jnp.broadcast_to(beyond, (len(every), *values.shape[1:])).astype(values.dtype)
        return full.at[np.flatnonzero(inside)].set(values)

    def _on_own_grid(self, gram: Gram, cross: CrossGram, joint: bool) -> tuple:
        every, (mean, explained) = modes_of(gram.grid), self._explained(cross)
        taken = self._on_all_modes(squared(explained).sum(1))
        variances = jnp.maximum(cross.own_blocks(every) - taken, 0)
        variance = jnp.moveaxis(every.pointwise_variance(variances), -1, 0)
        covariance = ModalCovariance(gram.grid, self.algebra, variances) if joint else None
        return mean, variance, covariance, explained

    def _on_other_grid(self, gram: Gram, cross: CrossGram, joint: bool) -> tuple:
        """A training mode correlates with each of the finer frequencies that alias onto it."""
        aliases, count = aliases_of(self.modes, gram.torus, cross.grid), cross.count
        blocks = _joined(cross.blocks(aliases.waves))
        blocks = blocks.reshape(len(self.modes), -1, gram.count, count).swapaxes(1, 2)
        flat = self.factors.solve(blocks.reshape(*blocks.shape[:2], -1))
        explained = flat.reshape(blocks.shape)
        mean = aliases.evaluate(jnp.einsum("siqj,sic->sqjc", explained, self.whitened.conj()))
        prior = cross.own_variance()
        variance = prior - jnp.moveaxis(aliases.evaluate_square(explained.swapaxes(1, 2)), -1, 0)
        covariance = None
        if joint:
            table, weight = aliases.table(), self.modes.multiplicity
            products = jnp.einsum("siqj,sirj->sqrj", explained, explained.conj())
            taken = jnp.einsum("s,sqx,sqrj,sry->jxy", weight, table, products, table.conj()).real
            matrices = cross.own_matrix() - taken
            covariance = PointCovariance(cross.grid, self.algebra, matrices, prior.max())
        return jnp.moveaxis(mean, -2, 0), variance, covariance, flat

    def held_out(self, gram: Gram, groups: Array | None = None) -> HeldOut:
        """With `groups`, gaps count as known, at their conditional mean."""
        algebra, every = self.algebra, modes_of(gram.grid)
        alpha = self.factors.solve_adjoint(self.whitened)
        if self.gaps is not None and groups is None:
            return self.gaps.held_out(self.factors.inverse(), alpha)

        def leave_out(factors: Array, columns: Array) -> Array:
            """The variances and then the residuals, along the last axis."""
            precision = algebra.inverse(factors)
            if groups is None:
                variances = 1 / diagonals(precision)[..., None]
                return jnp.concatenate([variances, columns * variances], -1)
            together = algebra.cholesky(precision * (groups[:, None] == groups))
            residuals = algebra.solve_adjoint(together, algebra.solve(together, columns))
            return jnp.concatenate([diagonals(algebra.inverse(together))[..., None], residuals], -1)

        both = self.factors.map(leave_out, alpha)
        variances, residuals = both[..., 0].real, both[..., 1:]
        if self.data is not None:
            prior = gram.modal_variance(every) + self.data.noise_variance.ravel()
            variances = self._on_all_modes(variances, prior)
            residuals = self._on_all_modes(residuals, analyse(every, self.data.residuals))
        terms = squared(residuals) / variances[..., None] + jnp.log(variances)[..., None] + LOG_2PI
        log_prob = alpha.shape[-1] * every.log_jacobian - every.multiplicity @ terms.sum(-1) / 2
        variance = jnp.moveaxis(every.pointwise_variance(variances), -1, 0)
        return HeldOut(log_prob, synthesise(every, residuals), variance)
