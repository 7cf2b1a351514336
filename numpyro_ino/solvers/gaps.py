"""Missing values under the spectral solver.

With Λ the precision on the complete grid, the k missing values given the rest are Gaussian with
precision Λₘₘ. The density of the rest is the complete one with the gaps at their conditional mean,
times (2π)^(k/2) |Λₘₘ|^(−½).
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.grid import Grid
from numpyro_ino.grid.modes import modes_of
from numpyro_ino.solvers.base import Data, HeldOut, held_out_from_precision, keep_only
from numpyro_ino.solvers.density import LOG_2PI
from numpyro_ino.solvers.linalg import Algebra, diagonals


class Gaps(eqx.Module):
    """The missing values, each divided by its point's `noise_factor`.

    Attributes:
        index: The function and the point of each gap: 1 + ndim vectors `(k,)`.
        real: `(k,)`, false for padding, in a group that misses fewer values than another.
        factor: `(1, k, k)`, the Cholesky factor of their precision.
    """

    algebra: Algebra = eqx.field(static=True)
    grid: Grid = eqx.field(static=True)
    observed: Array
    index: tuple[Array, ...]
    real: Array
    factor: Array

    @classmethod
    def of(cls, algebra: Algebra, grid: Grid, precision: Array, data: Data) -> "Gaps":
        """From the precision of each mode, `(modes, n, n)`."""
        assert data.observed is not None
        modes, absent = modes_of(grid), ~data.observed & grid.free
        index = jnp.nonzero(absent, size=data.missing)
        real = jnp.arange(len(index[0])) < absent.sum()
        rows = tuple(entry[:, None] for entry in index)
        matrix = modes.covariance_at(modes.lags(precision), rows[1:], index[1:], rows[0], index[0])
        factor = algebra.cholesky(keep_only(matrix, real)[None])
        return cls(algebra, grid, data.observed, index, real, factor)

    @property
    def _noise_factor(self) -> Array:
        return jnp.where(self.real, jnp.asarray(self.grid.noise_factor)[self.index[1:]], 1)

    def log_volume(self) -> Array:
        """What integrating over the gaps adds to one channel's log density."""
        terms = LOG_2PI / 2 - jnp.log(diagonals(self.factor)[0] / self._noise_factor)
        return jnp.sum(terms * self.real)

    def at_gaps(self, values: Array) -> Array:
        """`(k, ...)`, from `(n, *grid.shape, ...)`."""
        return values[self.index]

    def against_points(self, lags: Array) -> Array:
        """`(k, count, grid.size)`, from lags `(*torus.shape, n, count)` between functions."""
        gaps = tuple(entry[:, None] for entry in self.index)
        points = tuple(np.indices(self.grid.shape).reshape(self.grid.ndim, -1))
        return modes_of(self.grid).covariance_at(lags, gaps[1:], points, gaps[0]).swapaxes(1, 2)

    def whiten(self, values: Array) -> Array:
        """L⁻¹ times `values` `(k, ...)`."""
        columns = values.reshape(len(values), -1) * self.real[:, None]
        return self.algebra.solve(self.factor, columns[None]).reshape(values.shape)

    def fill(self, residuals: Array, alpha: Array) -> Array:
        """Move the gaps to their conditional mean. `alpha` is K⁻¹r times `noise_factor`."""
        step = self.algebra.solve_adjoint(self.factor, self.whiten(self.at_gaps(alpha))[None])[0]
        return residuals.at[self.index].add(-step * self._noise_factor[:, None])

    def perturb(self, residuals: Array, white: Array) -> Array:
        """From gaps at their conditional mean to a draw, given normal values like `residuals`."""
        columns = self.at_gaps(white) * self.real[:, None]
        step = self.algebra.solve_adjoint(self.factor, columns[None])[0]
        return residuals.at[self.index].add(step * self._noise_factor[:, None])

    def held_out(self, lags: Array, alpha: Array) -> HeldOut:
        """Leave each function out, given the precision by lag and `alpha` as in `fill`."""
        grid, modes = self.grid, modes_of(self.grid)
        points = np.indices(grid.shape).reshape(grid.ndim, -1)
        scale = 1 / np.maximum(grid.noise_factor, 1).reshape(-1, 1)

        def one(i: Array) -> HeldOut:
            shared = self.whiten(self.against_points(lags[..., i, None])[:, 0])
            own = modes.covariance_at(lags[..., i, i], (*points[..., None],), (*points,))
            return held_out_from_precision(
                self.algebra,
                ((own - shared.T @ shared) * scale * scale.T)[None],
                alpha[i].reshape(1, grid.size, -1) * scale,
                (self.observed[i] & grid.free).reshape(1, -1),
            )

        log_prob, residuals, variance = jax.lax.map(one, jnp.arange(len(alpha)))
        return HeldOut(
            log_prob[:, 0], residuals.reshape(alpha.shape), variance.reshape(alpha.shape[:-1])
        )
