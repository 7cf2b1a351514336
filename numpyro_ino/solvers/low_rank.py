"""A predictive covariance that is of low rank plus a diagonal, at a linear cost."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, plus_diagonal
from numpyro_ino.memory import require_memory
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers.predictive import PointCovariance, PredictiveCovariance

# The diagonal is at least so many rounding errors of the trace.
_JITTER = 100


class Columns(Pytree):
    """A matrix U of shape `(m, rank)`."""

    @abstractmethod
    def times(self, coefficients: Array) -> Array:
        """U times `coefficients` `(rank, c)`."""

    @abstractmethod
    def transpose_times(self, values: Array) -> Array:
        """Uᵀ times `values` `(m, c)`."""

    @abstractmethod
    def gram(self, weights: Array) -> Array:
        """Uᵀ diag(weights) U."""


class DenseColumns(Columns):
    matrix: Array

    def times(self, coefficients: Array) -> Array:
        return self.matrix @ coefficients

    def transpose_times(self, values: Array) -> Array:
        return self.matrix.T @ values

    def gram(self, weights: Array) -> Array:
        return self.matrix.T @ (weights[:, None] * self.matrix)


class SparseColumns(Columns):
    """Each row has a few `entries` at its `indices`, both `(m, k)`. Repeated ones add up."""

    indices: Array
    entries: Array
    rank: int = eqx.field(static=True)

    def times(self, coefficients: Array) -> Array:
        terms = zip(self.indices.T, self.entries.T, strict=True)
        return sum((x[:, None] * coefficients[at] for at, x in terms), jnp.zeros(()))

    def transpose_times(self, values: Array) -> Array:
        total = jnp.zeros((self.rank, values.shape[1]))
        for at, x in zip(self.indices.T, self.entries.T, strict=True):
            total = total.at[at].add(x[:, None] * values)
        return total

    def gram(self, weights: Array) -> Array:
        products = (weights[:, None] * self.entries)[..., None] * self.entries[:, None]
        return jnp.zeros((self.rank, self.rank)).at[self._pairs].add(products)

    def variance(self, core: Array) -> Array:
        """The diagonal of U·core·Uᵀ."""
        return jnp.einsum("xa,xab,xb->x", self.entries, core[self._pairs], self.entries)

    @property
    def _pairs(self) -> tuple[Array, Array]:
        return self.indices[..., None], self.indices[:, None]


class _Factors(NamedTuple):
    """For D + S Sᵀ with S = U·root: D, its inverse on the nodes that count, and 0 elsewhere.

    `inner` is the Cholesky factor of I + Sᵀ D⁻¹ S, `(1, rank, rank)`.
    """

    diagonal: Array
    precision: Array
    root: Array
    inner: Array


class LowRankCovariance(PredictiveCovariance):
    """U·core·Uᵀ + diag(diagonal) for each function.

    Attributes:
        cores: `(count, rank, rank)`, each semi-definite.
        diagonal: `(count, m)`.
        traces: `(count,)`, the sum of each function's variances.
        scale: The prior's largest variance.
    """

    columns: Columns
    cores: Array
    diagonal: Array
    traces: Array
    scale: Array

    def as_points(self) -> PointCovariance:
        require_memory(
            32 * len(self.cores) * self.domain.size**2,
            f"The covariance between all {self.domain.size} nodes",
            "Predict on fewer points.",
        )
        smooth = jax.vmap(lambda x: self.columns.times(self.columns.times(x).T))(self.cores)
        matrices = plus_diagonal(smooth, self.diagonal)
        return PointCovariance(self.domain, self.backend, matrices, self.scale)

    def log_prob(self, residuals: Array, noise_variance: Array) -> Array:
        return self.marginal_log_prob(residuals, noise_variance, jnp.asarray(self.domain.free))

    def marginal_log_prob(self, residuals: Array, noise_variance: Array, kept: Array) -> Array:
        kept = kept & self.domain.free
        residuals = jnp.where(kept[..., None], residuals, 0)

        def one(factors: _Factors, residuals: Array) -> Array:
            diagonal, precision, root, inner = factors
            projected = root.T @ self.columns.transpose_times(precision[:, None] * residuals)
            best = self.backend.solve_adjoint(inner, self.backend.solve(inner, projected[None]))[0]
            # A sum of squares, where Woodbury's difference would cancel.
            misfit = precision @ (residuals - self.columns.times(root @ best)) ** 2
            constant = jnp.sum(jnp.log(diagonal) + LOG_2PI, where=precision > 0)
            constant += 2 * jnp.log(diagonals(inner)).sum()
            return -0.5 * (misfit + jnp.sum(best**2, 0) + constant)

        return self._by_function(one, residuals, noise_variance, kept)

    def sample(self, normals: Array, noise_variance: Array) -> Array:
        """With V = D^(−½) S, a root of I + V Vᵀ is I + V (I + inner)⁻¹ Vᵀ."""
        free = jnp.asarray(self.domain.free)

        def one(factors: _Factors, normals: Array) -> Array:
            diagonal, precision, root, inner = factors
            projected = self.columns.transpose_times(jnp.sqrt(precision)[:, None] * normals)
            steps = self.backend.solve(inner + jnp.eye(len(root)), (root.T @ projected)[None])[0]
            draws = jnp.sqrt(diagonal)[:, None] * normals + self.columns.times(root @ steps)
            return draws[self.domain.free.ravel()]

        return self.domain.spread(self._by_function(one, normals, noise_variance, free))

    def project(self, functionals: Array, noise_variance: Array) -> Array:
        folded = self.domain.collect(functionals)
        functionals = jnp.zeros((len(folded), self.domain.size, folded.shape[-1]))
        functionals = functionals.at[:, self.domain.free.ravel()].set(folded)
        reduced = jax.vmap(self.columns.transpose_times)(functionals)
        white = functionals.mT @ (self._noisy(noise_variance)[..., None] * functionals)
        return reduced.mT @ self.cores @ reduced + white

    def _noisy(self, noise_variance: Array) -> Array:
        """`diagonal` with the noise."""
        return self.diagonal + self._flat(noise_variance * self.domain.noise_factor)

    def _flat(self, values: Array) -> Array:
        """`(count, m)`, from what broadcasts against `(count, *domain.shape)`."""
        count = len(self.cores)
        return jnp.broadcast_to(values, (count, *self.domain.shape)).reshape(count, -1)

    def _by_function(
        self, fn: Callable[[_Factors, Array], Array], values: Array, noise: Array, kept: Array
    ) -> Array:
        """Stack `fn(factors, values)`, with one function's factors in memory at a time."""
        limits = jnp.finfo(self.cores.dtype)
        floor = _JITTER * limits.eps * (self.traces + self.scale) + limits.tiny**0.25

        def one(item: tuple[Array, ...]) -> Array:
            core, diagonal, values, kept = item
            root, precision = self.backend.root(core[None], self.scale)[0], kept / diagonal
            inner = root.T @ self.columns.gram(precision) @ root + jnp.eye(len(root))
            factors = _Factors(diagonal, precision, root, self.backend.cholesky(inner[None]))
            return fn(factors, values)

        diagonal = jnp.maximum(self._noisy(noise), jax.lax.stop_gradient(floor)[:, None])
        values = values.reshape(len(values), self.domain.size, -1)
        values = jnp.broadcast_to(values, (len(diagonal), *values.shape[1:]))
        return jax.lax.map(one, (self.cores, diagonal, values, self._flat(kept)))
