"""The exact solver for stationary covariances: one n × n block for each frequency."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.grid import Grid
from numpyro_ino.grid.aliases import aliases_of
from numpyro_ino.grid.modes import Modes, modes_of
from numpyro_ino.kernels.gram import CrossGram, Gram
from numpyro_ino.memory import require_memory
from numpyro_ino.solvers.base import Data, Factor, HeldOut, Solver
from numpyro_ino.solvers.covariances import (
    Covariance,
    ModalCovariance,
    PointCovariance,
    varies_in_space,
)
from numpyro_ino.solvers.density import LOG_2PI, Blocks, log_density
from numpyro_ino.solvers.gaps import Gaps
from numpyro_ino.solvers.layouts import Whole, folded
from numpyro_ino.solvers.linalg import Algebra, diagonals, is_regular, plus_diagonal, squared


@dataclass(frozen=True)
class Spectral(Solver):
    """Exact for stationary kernels, at points × functions³ work.

    Attributes:
        band: The highest frequency that `log_prob` counts: one, or one per axis. It is then the
            exact density of those frequencies alone. Conditioning and drawing use them all.
    """

    name: ClassVar[str] = "spectral"
    band: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.band is not None:
            band = tuple(map(operator.index, np.ravel(self.band)))
            if min(band) < 1:
                raise ValueError(
                    f"band must be at least 1, not {self.band}. Use None for no limit."
                )
            object.__setattr__(self, "band", band)

    def obstacle(self, gram: Gram, noise_shape: tuple[int, ...], missing: int | None) -> str | None:
        """Why this solver cannot do the job, if it cannot."""
        structure = gram.structure()
        if not structure.stationary:
            return (
                f"it needs a stationary kernel, and {structure.cause} keeps this one from being "
                "so. Start every branch with FourierConv, MaternConv, MaternIntegral or Bias, and "
                "leave out KernelIntegral"
            )
        if varies_in_space(noise_shape):
            return "noise varies in space. Give one value, or one per function or channel"
        if missing is None:
            return (
                "observed is traced, so that the number of missing values is unknown. Compute it "
                "with NumPy, or outside the model"
            )
        return None

    def check(self, gram: Gram, noise_shape: tuple[int, ...], missing: int | None) -> None:
        if obstacle := self.obstacle(gram, noise_shape, missing):
            raise ValueError(
                f'The spectral solver cannot be used: {obstacle}, or use solver="dense".'
            )
        if self.band is not None and (missing or np.size(self.band) not in (1, gram.grid.ndim)):
            raise ValueError(
                "band takes one frequency, or one per axis, and needs outputs with no missing "
                "values. Leave it out to use every frequency."
            )
        packed = 4 * gram.count**2 * self._counted(gram.grid).multiplicity.sum()
        blocks = packed * (20 if missing or not self.algebra.direct else 1.3)
        require_memory(
            blocks + 8 * (6 * (missing or 0) ** 2 + 12 * gram.count * gram.pair_entries),
            f"The spectral solver on {gram.count} functions of {gram.grid.size} points"
            + (f" with {missing} missing values" if missing else ""),
            "Use fewer functions or points, or only low frequencies: solver=Spectral(band=...).",
        )

    def _counted(self, grid: Grid) -> Modes:
        modes = modes_of(grid)
        if self.band is None:
            return modes
        return modes.select((np.abs(modes.frequency) <= self.band).all(axis=1))

    def log_prob(self, gram: Gram, data: Data) -> Array:
        modes = self._counted(gram.grid)
        constant = gram.count * data.residuals.shape[-1] * modes.log_jacobian
        if data.missing:
            factor = self.factorise(gram, data)
            assert factor.gaps is not None
            blocks = Blocks(Whole(), modes.multiplicity, self.algebra)
            complete = blocks.total(diagonals(factor.factors), factor.whitened)
            value = constant + complete + data.residuals.shape[-1] * factor.gaps.log_volume()
            return jnp.where(factor.is_regular(), value, -jnp.inf)
        stored = gram.blocks(modes)
        blocks = Blocks(folded(stored.shape), modes.multiplicity, self.algebra)
        noise = jnp.broadcast_to(data.noise.reshape(-1), gram.count)
        return constant + log_density(blocks, stored, noise, _analyse(modes, data.residuals))

    def colour(self, gram: Gram, noise: Array, white: Array) -> Array:
        modes = modes_of(gram.grid)
        factors = self.algebra.root(_matrices(gram, noise))
        return _synthesise(modes, factors @ modes.white(jnp.moveaxis(white, 0, -2)))

    def factorise(self, gram: Gram, data: Data) -> "SpectralFactor":
        algebra, modes = self.algebra, modes_of(gram.grid)
        factors = algebra.cholesky(_matrices(gram, data.noise))

        def whiten(residuals: Array) -> Array:
            return algebra.solve(factors, _analyse(modes, residuals))

        if not data.missing:
            return SpectralFactor(algebra, factors, whiten(data.residuals), None)
        gaps = Gaps.of(algebra, gram.grid, algebra.inverse(factors), data)
        residuals = data.residuals
        for _ in range(3):  # the later rounds repair the rounding errors of the explicit inverse
            alpha = _synthesise(modes, algebra.solve_adjoint(factors, whiten(residuals)))
            residuals = gaps.fill(residuals, alpha)
        return SpectralFactor(algebra, factors, whiten(residuals), gaps)

    def factor_bytes(self, gram: Gram, missing: int | None) -> int:
        return 8 * (gram.count**2 * gram.grid.size + (missing or 0) ** 2)

    def entries_per_prediction(
        self, gram: Gram, grid: Grid, missing: int | None, joint: bool
    ) -> int:
        rows = missing or 0
        if grid != gram.grid and missing:
            rows = gram.count * gram.grid.size
        if joint and (missing or grid != gram.grid):
            rows = max(rows, 2**grid.ndim * grid.size)
        return max(gram.count * gram.pair_entries, rows * grid.size)


def _matrices(gram: Gram, noise: Array) -> Array:
    stored = gram.blocks(modes_of(gram.grid))
    return plus_diagonal(folded(stored.shape).unpack(stored), noise.reshape(-1))


def _analyse(modes: Modes, functions: Array) -> Array:
    return modes.analyse(jnp.moveaxis(functions, 0, -2))


def _synthesise(modes: Modes, coefficients: Array) -> Array:
    return jnp.moveaxis(modes.synthesise(coefficients), -2, 0)


def _joined(parts: Array) -> Array:
    return parts[:, 0] + 1j * parts[:, 1] if parts.shape[1] == 2 else parts[:, 0]


class SpectralFactor(Factor):
    """Each block's L, `(modes, n, n)`, and L⁻¹r, `(modes, n, channels)`, with the gaps filled."""

    algebra: Algebra = eqx.field(static=True)
    factors: Array
    whitened: Array
    gaps: Gaps | None

    def is_regular(self) -> Array:
        regular = is_regular(diagonals(self.factors))
        return regular if self.gaps is None else regular & jnp.isfinite(self.gaps.log_volume())

    def predict(
        self, gram: Gram, inputs: Array, input_grid: Grid, grid: Grid, joint: bool
    ) -> tuple[Array, Array, Covariance | None]:
        cross, modes = gram.against(inputs, input_grid, grid), modes_of(gram.grid)
        same = grid == gram.grid and gram.refinement is None
        mean, variance, covariance, explained = (
            self._on_own_grid if same else self._on_other_grid
        )(gram, cross, joint)
        if self.gaps is not None:
            # The mean is linear in the values that fill the gaps, and inherits their uncertainty.
            weights = self.algebra.solve_adjoint(self.factors, explained)
            if same:
                weights = self.gaps.against_points(modes.lags(weights))
            else:
                table = aliases_of(gram.grid, gram.torus, grid).table()
                weights = weights.reshape(*weights.shape[:2], -1, cross.count)
                weights = modes.synthesise(jnp.einsum("siqj,sqy->sijy", weights, table))
                weights = self.gaps.at_gaps(jnp.moveaxis(weights, -3, 0))
            extra = self.gaps.whiten(weights)
            variance += jnp.sum(extra**2, axis=0).reshape(variance.shape)
            if covariance is not None:
                if isinstance(covariance, ModalCovariance):
                    covariance = covariance.as_points()
                matrices = covariance.matrices + jnp.einsum("kjx,kjy->jxy", extra, extra)
                covariance = PointCovariance(grid, self.algebra, matrices, covariance.scale)
        return mean, jnp.maximum(variance, 0), covariance

    def _on_own_grid(self, gram: Gram, cross: CrossGram, joint: bool) -> tuple:
        modes = modes_of(gram.grid)
        explained = self.algebra.solve(self.factors, _joined(cross.blocks(modes)))
        mean = _synthesise(modes, jnp.einsum("sij,sic->sjc", explained.conj(), self.whitened))
        variances = jnp.maximum(cross.own_blocks(modes) - squared(explained).sum(1), 0)
        variance = jnp.moveaxis(modes.pointwise_variance(variances), -1, 0)
        covariance = ModalCovariance(gram.grid, self.algebra, variances) if joint else None
        return mean, variance, covariance, explained

    def _on_other_grid(self, gram: Gram, cross: CrossGram, joint: bool) -> tuple:
        """A training mode correlates with each of the finer frequencies that alias onto it."""
        aliases, count = aliases_of(gram.grid, gram.torus, cross.grid), cross.count
        blocks = _joined(cross.blocks(aliases.waves)).reshape(
            len(self.factors), -1, gram.count, count
        )
        blocks = blocks.swapaxes(1, 2)
        flat = self.algebra.solve(self.factors, blocks.reshape(*blocks.shape[:2], -1))
        explained = flat.reshape(blocks.shape)
        mean = aliases.evaluate(jnp.einsum("siqj,sic->sqjc", explained, self.whitened.conj()))
        products = jnp.einsum("siqj,sirj->sqrj", explained, explained.conj())
        prior = cross.own_variance()
        variance = prior - jnp.moveaxis(aliases.evaluate_square(products), -1, 0)
        covariance = None
        if joint:
            table, weight = aliases.table(), modes_of(gram.grid).multiplicity
            taken = jnp.einsum("s,sqx,sqrj,sry->jxy", weight, table, products, table.conj()).real
            matrices = cross.own_matrix() - taken
            covariance = PointCovariance(cross.grid, self.algebra, matrices, prior.max())
        return jnp.moveaxis(mean, -2, 0), variance, covariance, flat

    def held_out(self, gram: Gram, groups: Array | None = None) -> HeldOut:
        algebra, modes = self.algebra, modes_of(gram.grid)
        precision = algebra.inverse(self.factors)
        alpha = algebra.solve_adjoint(self.factors, self.whitened)
        if self.gaps is not None and groups is None:
            return self.gaps.held_out(modes.lags(precision), _synthesise(modes, alpha))
        variances = 1 / diagonals(precision)
        residuals = alpha * variances[..., None]
        terms = (squared(alpha) * variances[..., None] + jnp.log(variances)[..., None]) + LOG_2PI
        log_prob = alpha.shape[-1] * modes.log_jacobian - modes.multiplicity @ terms.sum(-1) / 2
        if groups is not None:
            together = algebra.cholesky(precision * (groups[:, None] == groups))
            residuals = algebra.solve_adjoint(together, algebra.solve(together, alpha))
            variances = diagonals(algebra.inverse(together))
        variance = jnp.moveaxis(modes.pointwise_variance(variances), -1, 0)
        return HeldOut(log_prob, _synthesise(modes, residuals), variance)
