"""The interface to linear algebra, with the derivative of each operation.

Matrices come in stacks, `(count, n, n)`. They are Hermitian, and K = L Lᴴ with L lower triangular.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial, reduce
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.linalg.matrices import adjoint, diagonals, log_density_from_factors, plus_diagonal
from numpyro_ino.linalg.packing import Layout, PackedMatrices, layout_of

# A log density, and its derivatives in the stored matrices, the diagonal and the residuals.
DensityAndGradients = tuple[Array, tuple[Array, Array, Array]]


class GradientParts(NamedTuple):
    """What each matrix adds to a log density and its derivatives.

    Attributes:
        stored, diagonal: The derivatives in the stored matrices, and in their diagonals.
        pivots, whitened, alpha: The diagonals of L, L⁻¹r and K⁻¹r.
    """

    stored: Array
    pivots: Array
    whitened: Array
    alpha: Array
    diagonal: Array

    def assemble(self, weights: Array) -> DensityAndGradients:
        gradients = self.stored, self.diagonal, -weights[:, None, None] * self.alpha
        return log_density_from_factors(weights, self.pivots, self.whitened), gradients


@dataclass(frozen=True)
class Backend(ABC):
    """A route to Cholesky factors and what follows from them. A subclass gives three operations.

    Attributes:
        gradient_memory: The peak memory of `log_density`'s gradient, over that of packed matrices.
    """

    gradient_memory: ClassVar[float] = 20

    @abstractmethod
    def _factorise(self, matrices: Array) -> Array:
        """`cholesky`, with no derivative."""

    @abstractmethod
    def _invert(self, factors: Array) -> Array:
        """`inverse`, with no derivative."""

    @abstractmethod
    def solve(self, factors: Array, columns: Array, transpose: bool = False) -> Array:
        """L⁻¹, or L⁻ᵀ, times `columns` `(count, n, c)`: SciPy's `solve_triangular`."""

    def cholesky(self, matrices: Array) -> Array:
        """The factors L. A matrix that is not positive definite gives NaN."""
        return _cholesky(self, matrices)

    def solve_adjoint(self, factors: Array, columns: Array) -> Array:
        """L⁻ᴴ times `columns`."""
        return self.solve(factors, columns.conj(), transpose=True).conj()

    def inverse(self, factors: Array) -> Array:
        """K⁻¹, from the factors L."""
        return _inverse(self, factors)

    def root(self, matrices: Array, scale: Array | None = None) -> Array:
        """Cholesky factors of semi-definite matrices, with the least jitter that makes them exist.

        `scale` is the size of the entries from which the matrices were computed, if that is larger.
        """
        fixed, limits = jax.lax.stop_gradient(matrices), jnp.finfo(matrices.dtype)
        scale = diagonals(fixed).max() if scale is None else jax.lax.stop_gradient(scale)
        scale = jnp.maximum(scale, limits.tiny**0.25)

        def fails(jitter: Array) -> Array:
            pivots = diagonals(self.cholesky(plus_diagonal(fixed, jitter)))
            return ~jnp.isfinite(pivots).all() & (jitter < scale)

        jitter = jax.lax.while_loop(fails, lambda jitter: 10 * jitter, 16 * limits.eps * scale)
        return self.cholesky(plus_diagonal(matrices, 2 * jitter))

    def log_density(
        self, matrices: Array | PackedMatrices, diagonal: Array, residuals: Array, weights: Array
    ) -> Array:
        """Σ weight · log N(residuals; 0, matrix + diagonal), over the matrices and channels.

        Its derivative, ½ tr((ααᴴ − K⁻¹) dK) with α = K⁻¹r, costs one inverse of each matrix.

        Args:
            diagonal: It broadcasts against `(count, n)`.
            residuals: `(count, n, channels)`, complex if the matrices are.
            weights: `(count,)`, how many times each matrix counts. They have no derivative.

        Returns:
            A scalar, which is −inf if a matrix is singular.
        """
        layout, stored = layout_of(matrices)
        diagonal = jnp.broadcast_to(diagonal, residuals.shape[:2])
        return _log_density(self, layout, weights, stored, diagonal, residuals)

    def _density(
        self, layout: Layout, weights: Array, stored: Array, diagonal: Array, residuals: Array
    ) -> Array:
        factors = self.cholesky(plus_diagonal(layout.unpack(stored), diagonal))
        return log_density_from_factors(weights, diagonals(factors), self.solve(factors, residuals))

    def _gradient_parts(
        self, layout: Layout, weights: Array, stored: Array, diagonal: Array, residuals: Array
    ) -> GradientParts:
        size, channels = residuals.shape[1:]
        factors = self.cholesky(plus_diagonal(layout.unpack(stored), diagonal))
        # One solve serves the inverse and the residuals: on a CPU, JAX can deadlock on two at once.
        identity = jnp.broadcast_to(jnp.eye(size, dtype=factors.dtype), factors.shape)
        halfway = self.solve(factors, jnp.concatenate([identity, residuals], -1))
        inverse, alpha = jnp.split(self.solve_adjoint(factors, halfway), [size], -1)
        outer = alpha * adjoint(alpha) if channels == 1 else alpha @ adjoint(alpha)
        gradient = weights[:, None, None] / 2 * (outer - channels * inverse)
        return GradientParts(
            layout.pack(gradient),
            diagonals(factors),
            halfway[..., size:],
            alpha,
            diagonals(gradient),
        )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _cholesky(backend: Backend, matrices: Array) -> Array:
    return backend._factorise(matrices)


@_cholesky.defjvp
def _cholesky_jvp(backend: Backend, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    factors = _cholesky(backend, *primals)
    inner = backend.solve(factors, adjoint(backend.solve(factors, tangents[0])))
    size = inner.shape[-1]
    lower = jnp.tri(size, dtype=inner.dtype) - jnp.eye(size, dtype=inner.dtype) / 2
    return factors, factors @ (inner * lower)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _inverse(backend: Backend, factors: Array) -> Array:
    return backend._invert(factors)


@_inverse.defjvp
def _inverse_jvp(backend: Backend, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    inverse = _inverse(backend, *primals)
    half = backend.solve_adjoint(primals[0], adjoint(tangents[0]) @ inverse)
    return inverse, -half - adjoint(half)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _log_density(backend: Backend, layout: Layout, *arrays: Array) -> Array:
    return backend._density(layout, *arrays)


@_log_density.defjvp
def _log_density_jvp(backend: Backend, layout: Layout, primals: tuple, tangents: tuple) -> tuple:
    value, gradients = _density_and_gradients(backend, layout, *primals)
    pairs = zip(gradients, tangents[1:], strict=True)
    return value, reduce(jnp.add, (jnp.sum((slope.conj() * step).real) for slope, step in pairs))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _density_and_gradients(backend: Backend, layout: Layout, *arrays: Array) -> DensityAndGradients:
    return backend._gradient_parts(layout, *arrays).assemble(arrays[0])


@_density_and_gradients.defjvp
def _second_order(backend: Backend, layout: Layout, primals: tuple, tangents: tuple) -> tuple:
    """A back end's own shortcut has no derivative, but the general formula has."""

    def general(*arrays: Array) -> DensityAndGradients:
        return Backend._gradient_parts(backend, layout, *arrays).assemble(arrays[0])

    return jax.jvp(general, primals, tangents)
