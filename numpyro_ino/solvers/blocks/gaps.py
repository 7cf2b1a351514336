"""Missing values, round any factors of the complete covariance.

With Λ the precision of complete outputs, the k missing values given the rest are Gaussian with the
precision M = Λₘₘ. The density of the rest is the complete one with the gaps at their conditional
mean, times (2π)^(k/2) |M|^(−½). A predicted mean is linear in the gaps, and so varies with them.
"""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.block_factors import BlockFactors, Columns
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, keep_only
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers.blocks.basis import Basis, Spikes

# The later rounds of filling repair the rounding errors of the explicit inverse in M.
_ROUNDS = 3


class Missing(NamedTuple):
    """The `function` and the flat `node` of each gap, `(k,)` each, in order.

    `real` is false for padding, in a channel set that misses fewer values than another.
    """

    function: Array
    node: Array
    real: Array

    @classmethod
    def of(cls, absent: Array, most: int | None) -> "Missing | None":
        """From a mask `(n, ...)` that has at `most` so many; None if that is 0."""
        if not most:
            return None
        last = len(absent) - 1, 0
        function, node = jnp.nonzero(absent.reshape(len(absent), -1), size=most, fill_value=last)
        return cls(function, node, jnp.arange(most) < absent.sum())


class Gaps(Pytree):
    """The missing values given the rest. `factor` is the Cholesky factor L of M, `(1, k, k)`."""

    backend: Backend = eqx.field(static=True)
    missing: Missing
    spikes: Spikes
    factor: Array

    @classmethod
    def of(cls, basis: Basis, precision: Array | Columns, missing: Missing) -> "Gaps":
        """From the blocks of Λ."""
        function, node, real = missing
        matrix = keep_only(basis.between_values(precision, function, node), real)
        spikes = Spikes.at(basis, function, node)
        return cls(basis.backend, missing, spikes, basis.backend.cholesky(matrix[None]))

    def with_precision(self, matrix: Array, kept: Array) -> "Gaps":
        """Those that are `kept`, `(k,)`, with another M."""
        missing = self.missing._replace(real=self.missing.real & kept)
        factor = self.backend.cholesky(keep_only(matrix, missing.real)[None])
        return replace(self, missing=missing, factor=factor)

    def log_volume(self) -> Array:
        """What integrating over the gaps adds to one channel's log density."""
        return jnp.sum((LOG_2PI / 2 - jnp.log(diagonals(self.factor)[0])) * self.missing.real)

    def whiten(self, values: Array) -> Array:
        """L⁻¹ times `values` `(k, ...)`."""
        if jnp.iscomplexobj(values):
            parts = self.whiten(jnp.stack([values.real, values.imag], 1))
            return parts[:, 0] + 1j * parts[:, 1]
        columns = values.reshape(len(values), -1) * self.missing.real[:, None]
        return self.backend.solve(self.factor, columns[None]).reshape(values.shape)

    def influence(self, weights: Array) -> Array:
        """A root `(blocks, targets, k)` of the covariance that the gaps give to some means.

        Args:
            weights: `spikes.against` the means' regression weights, `(k, blocks, targets)`.
        """
        return jnp.moveaxis(self.whiten(weights.conj()), 0, -1)

    def deviations(self, basis: Basis, count: int, normals: Array) -> Array:
        """`count` functions that are L⁻ᵀ times `normals` `(k, c)` at the gaps, and otherwise 0."""
        function, node, real = self.missing
        steps = self.backend.solve_adjoint(self.factor, (normals * real[:, None])[None])[0]
        values = jnp.zeros((count, basis.domain.size, normals.shape[1]))
        return values.at[function, node].add(steps).reshape(count, *basis.domain.shape, -1)

    def filled(self, basis: Basis, factors: BlockFactors, coordinates: Array) -> Array:
        """The `coordinates` of some outputs, with the gaps moved to their conditional mean."""
        count = coordinates.shape[1] // basis.size
        for _ in range(_ROUNDS):
            alpha = self.spikes.against(factors.solve_adjoint(factors.solve(coordinates))).real
            pull = self.whiten(jnp.einsum("b,kbc->kc", basis.weights, alpha))
            coordinates -= basis.analyse(self.deviations(basis, count, pull))
        return coordinates
