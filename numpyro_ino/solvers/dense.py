"""The exact solver for any kernel: a Cholesky factor of the whole covariance."""

from dataclasses import dataclass
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.grid import Grid
from numpyro_ino.kernels.gram import Gram
from numpyro_ino.memory import require_memory
from numpyro_ino.solvers.base import Data, Factor, HeldOut, Solver, held_out_from_precision
from numpyro_ino.solvers.covariances import Covariance, PointCovariance
from numpyro_ino.solvers.density import LOG_2PI, Blocks, log_density
from numpyro_ino.solvers.layouts import Whole
from numpyro_ino.solvers.linalg import Algebra, diagonals, is_regular, plus_diagonal


@dataclass(frozen=True)
class Dense(Solver):
    """Exact for every kernel and noise, at (functions × points)³ work."""

    name: ClassVar[str] = "dense"

    def check(self, gram: Gram, noise_shape: tuple[int, ...], missing: int | None) -> None:
        structure, order = gram.structure(), gram.count * gram.grid.size
        way_out = "Use fewer functions or points, "
        if not structure.stationary:
            way_out += (
                f'solver="inducing", or a kernel without {structure.cause} on the inputs, which '
                "allows the spectral solver."
            )
        else:
            way_out += "or the spectral solver, which needs noise that does not vary in space."
        require_memory(
            8 * (3 * order**2 + 8 * gram.count * gram.pair_entries),
            f"The dense solver on {gram.count} functions of {gram.grid.size} points",
            way_out,
        )

    def log_prob(self, gram: Gram, data: Data) -> Array:
        matrix, diagonal, residuals, kept = _system(gram, data)
        blocks = Blocks(Whole(), np.ones(1), self.algebra)
        padding = jnp.sum(~kept * (jnp.log(jnp.where(kept, 1, diagonal)) + LOG_2PI))
        return log_density(blocks, matrix, diagonal, residuals) + residuals.shape[-1] * padding / 2

    def colour(self, gram: Gram, noise: Array, white: Array) -> Array:
        matrix, diagonal, columns, _ = _system(gram, Data(white, noise))
        draws = self.algebra.root(plus_diagonal(matrix, diagonal)) @ columns
        return gram.grid.spread(draws.reshape(white.shape)[:, gram.grid.free])

    def factorise(self, gram: Gram, data: Data) -> "DenseFactor":
        matrix, diagonal, residuals, kept = _system(gram, data)
        factor = self.algebra.cholesky(plus_diagonal(matrix, diagonal))
        return DenseFactor(self.algebra, factor, self.algebra.solve(factor, residuals), kept)

    def factor_bytes(self, gram: Gram, missing: int | None) -> int:
        return 8 * (gram.count * gram.grid.size) ** 2

    def entries_per_prediction(
        self, gram: Gram, grid: Grid, missing: int | None, joint: bool
    ) -> int:
        cross = gram.count * max(gram.pair_entries, gram.grid.size * grid.size)
        return max(cross, joint * grid.size**2)


def _system(gram: Gram, data: Data) -> tuple[Array, Array, Array, Array]:
    """One block: its matrix, diagonal and residuals, and which of its rows are observations.

    The other rows are independent padding, with a variance like that of the rest.
    """
    grid, shape = gram.grid, data.residuals.shape[:-1]
    kept = jnp.broadcast_to(
        grid.free if data.observed is None else grid.free & data.observed, shape
    )
    kept = kept.reshape(-1)
    matrix = gram.matrix().reshape(1, len(kept), len(kept))
    diagonal = jnp.broadcast_to(data.noise * grid.noise_factor, shape).reshape(-1)
    residuals = data.residuals.reshape(1, len(kept), -1)
    if data.observed is None and grid.free.all():
        return matrix, diagonal, residuals, kept
    typical = gram.variance().mean() + diagonal.mean()
    matrix = jnp.where(kept[:, None] & kept, matrix, 0)
    return matrix, jnp.where(kept, diagonal, typical), residuals * kept[:, None], kept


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
        cross, count = gram.against(inputs, input_grid, grid), len(inputs)
        columns = cross.matrix().reshape(1, len(self.kept), -1) * self.kept[:, None]
        explained = self.algebra.solve(self.factor, columns)[0]
        mean = (explained.T @ self.whitened[0]).reshape(count, *grid.shape, -1)
        prior = cross.own_variance()
        variance = jnp.maximum(prior - jnp.sum(explained**2, 0).reshape(prior.shape), 0)
        if not joint:
            return mean, variance, None
        explained = explained.reshape(-1, count, grid.size)
        matrices = cross.own_matrix() - jnp.einsum("ijx,ijy->jxy", explained, explained)
        return mean, variance, PointCovariance(grid, self.algebra, matrices, prior.max())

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
