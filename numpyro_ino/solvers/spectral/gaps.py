"""Missing values under the spectral solver.

With Λ the precision on the complete grid, the k missing values given the rest are Gaussian with
precision Λₘₘ. The density of the rest is the complete one with the gaps at their conditional mean,
times (2π)^(k/2) |Λₘₘ|^(−½).
"""

from collections.abc import Callable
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
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, keep_only, plus_diagonal, squared
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers.leaving_out import whiten_blocks
from numpyro_ino.solvers.problem import Observations

# For one function, given the others: its log density; and at all m nodes its errors `(m, c)`, their
# variance `(m,)` and their covariance `(m, m)`, or None. Gaps have errors like any other value.
LeftOut = tuple[Array, Array, Array, Array | None]


class Gaps(Pytree):
    """The missing values, each divided by its point's `noise_factor`.

    Attributes:
        index: The function and the point of each gap: 1 + ndim vectors `(k,)`.
        real: `(k,)`, false for padding, in a channel set that misses fewer values than another.
        factor: `(1, k, k)`, the Cholesky factor of their precision.
    """

    backend: Backend = eqx.field(static=True)
    grid: Grid = eqx.field(static=True)
    index: tuple[Array, ...]
    real: Array
    factor: Array

    @classmethod
    def of(
        cls, backend: Backend, grid: Grid, precision: Array, observations: Observations
    ) -> "Gaps":
        """From the precision of each mode, `(modes, n, n)`."""
        modes, absent = fourier_modes(grid), observations.gaps(grid)
        index = jnp.nonzero(absent, size=observations.missing)
        real = jnp.arange(len(index[0])) < absent.sum()
        rows = tuple(entry[:, None] for entry in index)
        matrix = modes.covariance_at(modes.lags(precision), rows[1:], index[1:], rows[0], index[0])
        factor = backend.cholesky(keep_only(matrix, real)[None])
        return cls(backend, grid, index, real, factor)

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

    def leave_out(
        self, precision: Array, alpha: Array, observations: Observations, joint: bool
    ) -> LeftOut:
        """Leave each function out, given each mode's K⁻¹ `(modes, n, n)` and K⁻¹r `(modes, n, c)`.

        Each takes a factorisation among the gaps or among its own points, whichever are fewer. The
        results are stacked, and their variances are without the noise.
        """
        count = alpha.shape[1]
        noise, _, kept = observations.flatten(self.grid)
        if len(self.real) < self.grid.size:
            one = self._among_gaps(precision, alpha, joint)
        else:
            one = self._among_points(precision, alpha, kept.reshape(count, -1), joint)
        log_prob, errors, variance, matrices = jax.lax.map(one, jnp.arange(count))
        noise, present = noise.reshape(count, -1), observations.is_present[:, None]
        if matrices is not None:
            matrices = plus_diagonal(matrices, -noise) * present[..., None]
        return log_prob, errors, (variance - noise) * present, matrices

    def _among_gaps(
        self, precision: Array, alpha: Array, joint: bool
    ) -> Callable[[Array], LeftOut]:
        """Predict each function as if the others were complete, and then correct for their gaps.

        Without function f, the others' gaps m have the precision Λₘₘ − Λₘf Λff⁻¹ Λfₘ. Their mean
        moves, and the prediction, which is linear in them, moves too and inherits their variance.
        """
        grid, modes, channels = self.grid, fourier_modes(self.grid), alpha.shape[-1]
        measure = (grid.free / np.maximum(grid.noise_factor, 1)).ravel()
        among_gaps = self.factor[0] @ self.factor[0].T

        def one(i: Array) -> LeftOut:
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
            log_prob += volume - jnp.sum(step**2) / 2
            matrices = None
            if joint:
                matrices = self._between_points(modes.lags(variances[:, 0])) + weights.T @ weights
            return log_prob, residuals + weights.T @ step, variance, matrices

        return one

    def _among_points(
        self, precision: Array, alpha: Array, kept: Array, joint: bool
    ) -> Callable[[Array], LeftOut]:
        """Predict each function's `kept` values, `(n, m)`. Its gaps follow by regression."""
        backend, grid, modes = self.backend, self.grid, fourier_modes(self.grid)
        lags, alpha = modes.lags(precision), jnp.moveaxis(modes.synthesise(alpha), -2, 0)
        scale = 1 / np.maximum(grid.noise_factor, 1).reshape(-1, 1)
        among_gaps = backend.inverse(self.factor)[0]
        numbers = self.real * jnp.arange(1, len(self.real) + 1)
        numbers = jnp.zeros(alpha.shape[:-1], int).at[self.index].add(numbers).reshape(kept.shape)

        def one(i: Array) -> LeftOut:
            coupling = self.against_points(lags[..., i, None])[:, 0] * scale.T
            shared = self.whiten(coupling)
            own = self._between_points(lags[..., i, i]) * scale * scale.T - shared.T @ shared
            log_prob, root, whitened = whiten_blocks(
                backend, own[None], alpha[i].reshape(1, grid.size, -1) * scale, kept[i][None]
            )
            gap, weight = numbers[i] - 1, (numbers[i] > 0)[:, None] / scale
            rows = among_gaps[gap] * weight
            slopes = (jnp.eye(grid.size) - rows @ coupling) * kept[i]
            gains, rest = backend.solve(root, slopes.T[None])[0], rows[:, gap] * weight.T
            variance = jnp.sum(gains**2, 0) + diagonals(rest)
            matrices = gains.T @ gains + rest if joint else None
            return log_prob[0], gains.T @ whitened[0], variance, matrices

        return one

    def _between_points(self, lags: Array) -> Array:
        """`(m, m)`, from `lags` `torus.shape`."""
        points = np.indices(self.grid.shape).reshape(self.grid.ndim, -1)
        return fourier_modes(self.grid).covariance_at(lags, (*points[..., None],), (*points,))
