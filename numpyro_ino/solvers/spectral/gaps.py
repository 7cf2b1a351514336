"""Missing values under the spectral solver.

With Λ the precision on the complete grid, the k missing values given the rest are Gaussian with
precision Λₘₘ. The density of the rest is the complete one with the gaps at their conditional mean,
times (2π)^(k/2) |Λₘₘ|^(−½).
"""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.spectral.aliases import Aliases
from numpyro_ino.domains.spectral.modes import fourier_modes
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, keep_only, squared
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers.factor import HeldOut, held_out_from_precision
from numpyro_ino.solvers.problem import Observations


class Gaps(Pytree):
    """The missing values, each divided by its point's `noise_factor`.

    Attributes:
        index: The function and the point of each gap: 1 + ndim vectors `(k,)`.
        real: `(k,)`, false for padding, in a channel set that misses fewer values than another.
        factor: `(1, k, k)`, the Cholesky factor of their precision.
    """

    backend: Backend = eqx.field(static=True)
    grid: Grid = eqx.field(static=True)
    observed: Array
    index: tuple[Array, ...]
    real: Array
    factor: Array

    @classmethod
    def of(
        cls, backend: Backend, grid: Grid, precision: Array, observations: Observations
    ) -> "Gaps":
        """From the precision of each mode, `(modes, n, n)`."""
        assert observations.observed is not None
        modes, absent = fourier_modes(grid), ~observations.observed & grid.free
        index = jnp.nonzero(absent, size=observations.missing)
        real = jnp.arange(len(index[0])) < absent.sum()
        rows = tuple(entry[:, None] for entry in index)
        matrix = modes.covariance_at(modes.lags(precision), rows[1:], index[1:], rows[0], index[0])
        factor = backend.cholesky(keep_only(matrix, real)[None])
        return cls(backend, grid, observations.observed, index, real, factor)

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
        return (
            fourier_modes(self.grid).covariance_at(lags, gaps[1:], points, gaps[0]).swapaxes(1, 2)
        )

    def against_aliases(self, aliases: Aliases, weights: Array) -> Array:
        """`(k, count, new points)`, from `weights` `(modes, n, aliases, count)`."""
        gaps = np.arange(len(self.real))
        spikes = jnp.zeros((*self.grid.shape, len(gaps)))
        spikes = spikes.at[*self.index[1:], gaps].set(self._noise_factor)
        waves = aliases.modes.analyse(spikes).conj()  # each mode's value at each gap
        values = aliases.evaluate(
            (waves[..., None, None] * weights[:, self.index[0]]).swapaxes(1, 2)
        )
        return jnp.moveaxis(values.reshape(-1, *values.shape[-2:]), 0, -1)

    def whiten(self, values: Array) -> Array:
        """L⁻¹ times `values` `(k, ...)`."""
        columns = values.reshape(len(values), -1) * self.real[:, None]
        return self.backend.solve(self.factor, columns[None]).reshape(values.shape)

    def fill(self, residuals: Array, alpha: Array) -> Array:
        """Move the gaps to their conditional mean. `alpha` is K⁻¹r times `noise_factor`."""
        step = self.backend.solve_adjoint(self.factor, self.whiten(self.at_gaps(alpha))[None])[0]
        return residuals.at[self.index].add(-step * self._noise_factor[:, None])

    def perturb(self, residuals: Array, normals: Array) -> Array:
        """From gaps at their conditional mean to a draw, given normal values like `residuals`."""
        columns = self.at_gaps(normals) * self.real[:, None]
        step = self.backend.solve_adjoint(self.factor, columns[None])[0]
        return residuals.at[self.index].add(step * self._noise_factor[:, None])

    def held_out(self, precision: Array, alpha: Array) -> HeldOut:
        """Leave each function out, given each mode's K⁻¹ `(modes, n, n)` and K⁻¹r `(modes, n, c)`.

        Each takes a factorisation among the gaps or among its own points, whichever are fewer.
        """
        if len(self.real) < self.grid.size:
            return self._held_out_among_gaps(precision, alpha)
        return self._held_out_among_points(precision, alpha)

    def _held_out_among_gaps(self, precision: Array, alpha: Array) -> HeldOut:
        """Predict each function as if the others were complete, and then correct for their gaps.

        Without function f, the others' gaps m have the precision Λₘₘ − Λₘf Λff⁻¹ Λfₘ. Their mean
        moves, and the prediction, which is linear in them, moves too and inherits their variance.
        """
        grid, modes, channels = self.grid, fourier_modes(self.grid), alpha.shape[-1]
        measure = (grid.free / np.maximum(grid.noise_factor, 1)).ravel()
        among_gaps = self.factor[0] @ self.factor[0].T

        def one(i: Array) -> HeldOut:
            column, variances = precision[:, :, i], 1 / precision[:, i, i, None].real
            coefficients = variances * alpha[:, i]
            terms = squared(coefficients) / variances + jnp.log(variances) + LOG_2PI
            log_prob = channels * modes.log_jacobian - modes.multiplicity @ terms.sum(1) / 2
            residuals = modes.synthesise(coefficients).reshape(grid.size, channels)

            both = self.against_points(modes.lags(jnp.stack([column, variances * column], -1)))
            coupling, weights = both[:, 0] * measure, both[:, 1]
            real = self.real & (self.index[0] != i)
            matrix = keep_only(among_gaps - coupling @ weights.T, real)
            others = replace(self, real=real, factor=self.backend.cholesky(matrix[None]))
            weights, step = others.whiten(weights), others.whiten(coupling @ residuals)
            variance = modes.pointwise_variance(variances[:, 0]).ravel() + jnp.sum(weights**2, 0)
            volume = channels * (self.log_volume() - others.log_volume())
            kept = self.observed[i] & grid.free
            return HeldOut(
                log_prob + volume - jnp.sum(step**2) / 2,
                (residuals + weights.T @ step).reshape(*grid.shape, channels) * kept[..., None],
                variance.reshape(grid.shape) * kept,
            )

        return jax.lax.map(one, jnp.arange(alpha.shape[1]))

    def _held_out_among_points(self, precision: Array, alpha: Array) -> HeldOut:
        grid, modes = self.grid, fourier_modes(self.grid)
        lags, alpha = modes.lags(precision), jnp.moveaxis(modes.synthesise(alpha), -2, 0)
        points = np.indices(grid.shape).reshape(grid.ndim, -1)
        scale = 1 / np.maximum(grid.noise_factor, 1).reshape(-1, 1)

        def one(i: Array) -> HeldOut:
            shared = self.whiten(self.against_points(lags[..., i, None])[:, 0])
            own = modes.covariance_at(lags[..., i, i], (*points[..., None],), (*points,))
            return held_out_from_precision(
                self.backend,
                ((own - shared.T @ shared) * scale * scale.T)[None],
                alpha[i].reshape(1, grid.size, -1) * scale,
                (self.observed[i] & grid.free).reshape(1, -1),
            )

        log_prob, residuals, variance = jax.lax.map(one, jnp.arange(len(alpha)))
        return HeldOut(
            log_prob[:, 0], residuals.reshape(alpha.shape), variance.reshape(alpha.shape[:-1])
        )
