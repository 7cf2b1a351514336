"""The exact solver for any kernel: a Cholesky factor of the whole covariance."""

from dataclasses import dataclass, replace
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.grid import Grid
from numpyro_ino.kernels.entries import obstacles
from numpyro_ino.kernels.gram import CrossGram, Gram
from numpyro_ino.memory import require_memory
from numpyro_ino.solvers.base import (
    ENTRY_WORK,
    Data,
    Demands,
    Factor,
    HeldOut,
    Solver,
    held_out_from_precision,
)
from numpyro_ino.solvers.covariances import Covariance, PointCovariance
from numpyro_ino.solvers.density import LOG_2PI, Blocks, log_density
from numpyro_ino.solvers.layouts import Whole
from numpyro_ino.solvers.linalg import Algebra, diagonals, is_regular, plus_diagonal


@dataclass(frozen=True)
class Dense(Solver):
    """Exact for every kernel and noise, at (functions × points)³ work.

    Examples:
        >>> Dense().exact  # for InfiniteNO(..., solver=Dense())
        True
    """

    name: ClassVar[str] = "dense"

    def check(self, gram: Gram, demands: Demands) -> None:
        structure, order = gram.structure(), gram.count * gram.grid.size
        way_out = "Use fewer functions or points, "
        if not structure.stationary:
            way_out += "" if obstacles(gram.kernel) else 'solver="inducing", '
            way_out += (
                f"or a kernel without {structure.cause} on the inputs, which allows the spectral "
                "solver."
            )
        else:
            way_out += "or the spectral solver, which needs noise that does not vary in space."
        require_memory(
            8 * ((1 + 2 * demands.channel_groups) * order**2 + 8 * gram.count * gram.pair_entries),
            f"The dense solver on {gram.count} functions of {gram.grid.size} points",
            way_out,
        )

    def log_prob(self, gram: Gram, data: Data) -> Array:
        return kept_log_density(self.algebra, *_system(gram, data))

    def colour(self, gram: Gram, noise: Array, white: Array) -> Array:
        matrix, diagonal, columns = _as_block(*_system(gram, Data(white, noise)))
        draws = self.algebra.root(plus_diagonal(matrix, diagonal)) @ columns
        return gram.grid.spread(draws.reshape(white.shape)[:, gram.grid.free])

    def factorise(self, gram: Gram, data: Data) -> "DenseFactor":
        matrix, diagonal, residuals = _as_block(*_system(gram, data))
        factor = self.algebra.cholesky(plus_diagonal(matrix, diagonal))
        kept = observations(gram.grid, data)[2]
        return DenseFactor(self.algebra, factor, self.algebra.solve(factor, residuals), kept)

    def work(self, gram: Gram, missing: int | None) -> float:
        entries = gram.count**2 * max(gram.pair_entries, gram.grid.size**2)
        return ENTRY_WORK * entries + (gram.count * gram.grid.size) ** 3 / 3

    def factor_bytes(self, gram: Gram, missing: int | None) -> int:
        return 8 * (gram.count * gram.grid.size) ** 2

    def entries_per_prediction(
        self, gram: Gram, grid: Grid, missing: int | None, joint: bool
    ) -> int:
        copies = 1 if grid == gram.grid else 3  # interpolating by FFTs is complex, and pads
        cross = gram.count * max(gram.pair_entries, copies * gram.grid.size * grid.size)
        return max(cross, joint * grid.size**2)


def observations(grid: Grid, data: Data) -> tuple[Array, Array, Array]:
    """For each value: its noise's variance, its residuals, and whether it is an observation."""
    shape = data.residuals.shape[:-1]
    kept = grid.free if data.observed is None else grid.free & data.observed
    noise, kept = (
        jnp.broadcast_to(x, shape).ravel() for x in (data.noise_variance * grid.noise_factor, kept)
    )
    return noise, data.residuals.reshape(len(kept), -1), kept


def kept_log_density(
    algebra: Algebra, matrix: Array, noise: Array, residuals: Array, kept: Array | None
) -> Array:
    """The log density of the `kept` rows of `residuals`, under `matrix` plus `noise`."""
    block = _as_block(matrix, noise, residuals, kept)
    value = log_density(Blocks(Whole(), algebra), jnp.ones(1), *block)
    if kept is None:
        return value
    padding = jnp.sum(~kept * (jnp.log(jnp.where(kept, 1, block[1])) + LOG_2PI))
    return value + residuals.shape[-1] * padding / 2


def _as_block(
    matrix: Array, noise: Array, residuals: Array, kept: Array | None
) -> tuple[Array, Array, Array]:
    """Rows that are not `kept` become independent padding, with a variance like the others'."""
    if kept is not None:
        typical = jax.lax.stop_gradient(jnp.mean(diagonals(matrix) + noise))
        matrix = jnp.where(kept[:, None] & kept, matrix, 0)
        noise, residuals = jnp.where(kept, noise, typical), residuals * kept[:, None]
    return matrix[None], noise, residuals[None]


def _system(gram: Gram, data: Data) -> tuple[Array, Array, Array, Array | None]:
    noise, residuals, kept = observations(gram.grid, data)
    complete = data.observed is None and gram.grid.free.all()
    return gram.matrix().reshape(len(kept), -1), noise, residuals, None if complete else kept


class DenseFactor(Factor):
    """`factor` is L, `(1, nm, nm)`, and `whitened` is L⁻¹r, `(1, nm, channels)`."""

    algebra: Algebra = eqx.field(static=True)
    factor: Array
    whitened: Array
    kept: Array

    def is_regular(self) -> Array:
        return is_regular(diagonals(self.factor))

    def predict(
        self, gram: Gram, inputs: Array, input_grid: Grid, grid: Grid, joint: bool
    ) -> tuple[Array, Array, Covariance | None]:
        # Where the operator is padded it has no mirror images, whatever walls the new grid has.
        axes = [replace(a, boundary=b) for a, b in zip(grid.axes, gram.grid.boundary, strict=True)]
        cross, count = gram.against(inputs, input_grid, Grid.from_axes(axes)), len(inputs)
        mean, explained = self._explained(cross)
        prior, off_walls = cross.own_variance(), grid.noise_factor > 0
        variance = jnp.maximum(prior - jnp.sum(explained**2, 0).reshape(prior.shape), 0)
        mean, variance = mean * off_walls[..., None], variance * off_walls
        if not joint:
            return mean, variance, None
        explained = explained.reshape(-1, count, grid.size)
        matrices = cross.own_matrix() - jnp.einsum("ijx,ijy->jxy", explained, explained)
        return mean, variance, PointCovariance(grid, self.algebra, matrices, prior.max())

    def explain(self, gram: Gram, inputs: Array) -> tuple[Array, Array, Array]:
        mean, explained = self._explained(gram.against(inputs, gram.grid, gram.grid))
        features = explained.reshape(1, len(explained), len(inputs), -1)
        return mean, jnp.moveaxis(features, 2, 0), jnp.ones(len(explained))

    def _explained(self, cross: CrossGram) -> tuple[Array, Array]:
        columns = cross.matrix().reshape(1, len(self.kept), -1) * self.kept[:, None]
        explained = self.algebra.solve(self.factor, columns)[0]
        mean = explained.T @ self.whitened[0]
        return mean.reshape(cross.count, *cross.grid.shape, -1), explained

    def held_out(self, gram: Gram, groups: Array | None = None) -> HeldOut:
        count, size, shape = gram.count, gram.grid.size, gram.inputs.shape[:-1]
        precision = self.algebra.inverse(self.factor).reshape(count, size, count, size)
        alpha = self.algebra.solve_adjoint(self.factor, self.whitened).reshape(count, size, -1)
        own = precision[np.arange(count), :, np.arange(count)]
        result = held_out_from_precision(self.algebra, own, alpha, self.kept.reshape(count, size))
        log_prob = result.log_prob
        if groups is not None:
            together = (groups[:, None] == groups)[:, None, :, None]
            result = held_out_from_precision(
                self.algebra,
                (precision * together).reshape(self.factor.shape),
                alpha.reshape(self.whitened.shape),
                self.kept[None],
            )
        return HeldOut(
            log_prob, result.residuals.reshape(*shape, -1), result.variance.reshape(shape)
        )
