"""Differentiable linear algebra on stacks of positive definite matrices, `(count, n, n)`.

On a CPU each operation goes to LAPACK directly. That is faster than JAX's own route, has `potri`,
and cannot deadlock on independent batches. Each has a twin in plain JAX for other devices.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from numpyro_ino.solvers import lapack
from numpyro_ino.solvers.interrupts import stop_if_interrupted, watch_for_interrupts
from numpyro_ino.solvers.threads import in_chunks


def on_host(work: Callable[..., None], results: Any, *arrays: Array, reuse: bool = False) -> Any:
    """Run `work(*results, *arrays)` on NumPy views. With `reuse`, the first of each are one."""

    def callback(_: object, outputs: tuple, *inputs: Any) -> None:
        watch_for_interrupts()  # Jupyter puts the default handler back for each cell
        work(*map(np.asarray, (*outputs, *inputs)))
        stop_if_interrupted()

    watch_for_interrupts()
    shapes = tuple(jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results)
    aliases = {0: 0} if reuse else None
    call = buffer_callback(callback, shapes, vmap_method="sequential", input_output_aliases=aliases)
    return call(*arrays)


def adjoint(matrices: Array) -> Array:
    return jnp.conj(jnp.swapaxes(matrices, -1, -2))


def diagonals(matrices: Array) -> Array:
    return jnp.diagonal(matrices, axis1=-2, axis2=-1).real


def plus_diagonal(matrices: Array, diagonal: Array) -> Array:
    return matrices + jnp.where(jnp.eye(matrices.shape[-1], dtype=bool), diagonal[..., None], 0)


def squared(values: Array) -> Array:
    return values.real**2 + values.imag**2 if jnp.iscomplexobj(values) else values**2


def is_regular(pivots: Array) -> Array:
    """Whether Cholesky factors with these diagonals exist, and not just by luck of rounding."""
    return pivots.min() ** 2 > 4 * jnp.finfo(pivots.dtype).eps * pivots.max() ** 2


@dataclass(frozen=True)
class Algebra:
    """The operations, by one of the two routes.

    Attributes:
        lapack: Whether to call LAPACK directly when the default device is a CPU.
    """

    lapack: bool = True

    @property
    def direct(self) -> bool:
        return self.lapack and jax.default_backend() == "cpu"

    def cholesky(self, matrices: Array) -> Array:
        """The lower factors L. A matrix that is not positive definite gives NaN."""
        return _cholesky(self, matrices)

    def solve(self, factors: Array, columns: Array, transpose: bool = False) -> Array:
        """L⁻¹ or L⁻ᵀ times `columns` `(count, n, c)`."""
        if not self.direct:
            return jax.lax.linalg.triangular_solve(
                factors, columns, left_side=True, lower=True, transpose_a=transpose
            )
        return jax.lax.custom_linear_solve(
            lambda x: (factors.mT if transpose else factors) @ x,
            columns.astype(factors.dtype),
            lambda _, b: _direct_solve(factors, b, transpose),
            lambda _, b: _direct_solve(factors, b, not transpose),
        )

    def solve_adjoint(self, factors: Array, columns: Array) -> Array:
        """L⁻ᴴ times `columns`."""
        if not self.direct:
            return jax.lax.linalg.triangular_solve(
                factors, columns, left_side=True, lower=True, transpose_a=True, conjugate_a=True
            )
        return self.solve(factors, columns.conj(), transpose=True).conj()

    def inverse(self, factors: Array) -> Array:
        """(L Lᴴ)⁻¹."""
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


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _cholesky(algebra: Algebra, matrices: Array) -> Array:
    if not algebra.direct:
        return jax.lax.linalg.cholesky(matrices, symmetrize_input=False)
    return jnp.tril(_overwrite(lapack.factorise, matrices))


@_cholesky.defjvp
def _cholesky_jvp(algebra: Algebra, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    factors = _cholesky(algebra, *primals)
    inner = algebra.solve(factors, adjoint(algebra.solve(factors, tangents[0])))
    size = inner.shape[-1]
    lower = jnp.tri(size, dtype=inner.dtype) - jnp.eye(size, dtype=inner.dtype) / 2
    return factors, factors @ (inner * lower)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _inverse(algebra: Algebra, factors: Array) -> Array:
    if not algebra.direct:
        identity = jnp.broadcast_to(jnp.eye(factors.shape[-1], dtype=factors.dtype), factors.shape)
        return algebra.solve_adjoint(factors, algebra.solve(factors, identity))
    lower = _overwrite(lapack.invert, factors)
    return jnp.where(jnp.tri(lower.shape[-1], dtype=bool), lower, adjoint(lower))


@_inverse.defjvp
def _inverse_jvp(algebra: Algebra, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    inverse = _inverse(algebra, *primals)
    half = algebra.solve_adjoint(primals[0], adjoint(tangents[0]) @ inverse)
    return inverse, -half - adjoint(half)


def _overwrite(routine: Callable[[np.ndarray], None], matrices: Array) -> Array:
    def work(stack: np.ndarray, _: np.ndarray) -> None:
        in_chunks(lambda chunk: routine(stack[chunk]), *stack.shape)

    return on_host(work, [matrices], matrices, reuse=True)[0]


def _direct_solve(factors: Array, columns: Array, transpose: bool) -> Array:
    def work(stack: np.ndarray, _: np.ndarray, lower: np.ndarray) -> None:
        operation = b"T" if transpose else b"N"
        in_chunks(lambda at: lapack.solve(lower[at], stack[at], operation), *stack.shape)

    return on_host(work, [columns], columns, factors, reuse=True)[0]
