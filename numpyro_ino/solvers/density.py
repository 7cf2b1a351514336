"""The log density of independent Gaussian blocks, with its derivative ½ tr((ααᴴ − K⁻¹) dK)."""

import math
from dataclasses import dataclass
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.solvers import lapack
from numpyro_ino.solvers.layouts import Layout
from numpyro_ino.solvers.linalg import (
    Algebra,
    adjoint,
    diagonals,
    is_regular,
    on_host,
    plus_diagonal,
    squared,
)
from numpyro_ino.solvers.threads import in_chunks

LOG_2PI = math.log(2 * math.pi)


@dataclass(frozen=True, eq=False)
class Blocks:
    """How a stack of covariances is stored and factorised."""

    layout: Layout
    algebra: Algebra


def total(weights: Array | np.ndarray, pivots: Array, whitened: Array) -> Array:
    """The log density from the factors' diagonals and L⁻¹r: −inf if a block is singular."""
    _, size, channels = whitened.shape
    constant = channels * (2 * jnp.log(pivots).sum(1) + size * LOG_2PI)
    value = -0.5 * jnp.sum(weights * (squared(whitened).sum((1, 2)) + constant))
    return jnp.where(is_regular(pivots), value, -jnp.inf)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def log_density(
    blocks: Blocks, weights: Array, stored: Array, diagonal: Array, residuals: Array
) -> Array:
    """The weighted sum of log N(residuals; 0, matrix + diagonal) over blocks and channels.

    Args:
        weights: `(count,)`, how many times each block counts. They have no derivative.
        stored: The matrices, in `blocks.layout`.
        diagonal: `(n,)`.
        residuals: `(count, n, channels)`, complex if the matrices are.
    """
    if not blocks.algebra.direct:
        factors = blocks.algebra.cholesky(plus_diagonal(blocks.layout.unpack(stored), diagonal))
        return total(weights, diagonals(factors), blocks.algebra.solve(factors, residuals))
    results = [stored, residuals[..., 0].real, residuals]
    work = partial(_host_value, blocks)
    return total(weights, *on_host(work, results, stored, diagonal, residuals, reuse=True)[1:])


@log_density.defjvp
def _log_density_jvp(blocks: Blocks, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value, gradients = _value_and_gradients(blocks, *primals)
    pairs = zip(gradients, tangents[1:], strict=True)
    return value, reduce(jnp.add, (jnp.sum((slope.conj() * step).real) for slope, step in pairs))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _value_and_gradients(
    blocks: Blocks, weights: Array, stored: Array, diagonal: Array, residuals: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    if not blocks.algebra.direct:
        return _portable(blocks, weights, stored, diagonal, residuals)
    vectors = residuals[..., 0].real
    results = [stored, vectors, residuals, residuals, vectors]
    work = partial(_host_gradients, blocks)
    gradient, pivots, whitened, alpha, trace = on_host(
        work, results, stored, diagonal, residuals, weights, reuse=True
    )
    gradients = (gradient, trace.sum(0), -weights[:, None, None] * alpha)
    return total(weights, pivots, whitened), gradients


@_value_and_gradients.defjvp
def _second_order(blocks: Blocks, primals: tuple, tangents: tuple) -> tuple:
    return jax.jvp(partial(_portable, blocks), primals, tangents)


def _portable(
    blocks: Blocks, weights: Array, stored: Array, diagonal: Array, residuals: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    algebra, counts = blocks.algebra, weights[:, None, None]
    factors = algebra.cholesky(plus_diagonal(blocks.layout.unpack(stored), diagonal))
    # One solve serves the inverse and the residuals: JAX's CPU backend can deadlock on two at once.
    size, channels = residuals.shape[1:]
    identity = jnp.broadcast_to(jnp.eye(size, dtype=factors.dtype), factors.shape)
    halfway = algebra.solve(factors, jnp.concatenate([identity, residuals], -1))
    inverse, alpha = jnp.split(algebra.solve_adjoint(factors, halfway), [size], -1)
    outer = alpha * adjoint(alpha) if channels == 1 else alpha @ adjoint(alpha)
    gradient = counts / 2 * (outer - channels * inverse)
    gradients = (blocks.layout.pack(gradient), diagonals(gradient).sum(0), -counts * alpha)
    return total(weights, diagonals(factors), halfway[..., size:]), gradients


def _host_value(
    blocks: Blocks, stored: np.ndarray, pivots: np.ndarray, whitened: np.ndarray, *given: np.ndarray
) -> None:
    _, diagonal, residuals = given
    work = partial(_whiten, blocks, stored, pivots, whitened, diagonal, residuals)
    in_chunks(work, len(pivots), len(diagonal), len(diagonal))


def _host_gradients(
    blocks: Blocks,
    stored: np.ndarray,
    pivots: np.ndarray,
    whitened: np.ndarray,
    alpha: np.ndarray,
    trace: np.ndarray,
    _: np.ndarray,
    diagonal: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Overwrite `stored` with the gradient, a few blocks at a time so that they stay in cache."""

    def work(chunk: slice) -> None:
        matrices = _whiten(blocks, stored, pivots, whitened, diagonal, residuals, chunk)
        alpha[chunk] = whitened[chunk].conj()
        lapack.solve(matrices, alpha[chunk], b"T")
        np.conjugate(alpha[chunk], out=alpha[chunk])
        lapack.invert(matrices)
        lapack.subtract_outer(matrices, alpha.shape[-1], alpha[chunk])
        scales = -0.5 * weights[chunk]
        trace[chunk] = scales[:, None] * _diagonal_view(matrices).real
        blocks.layout.pack_lower(matrices, scales, stored, chunk)

    in_chunks(work, len(pivots), len(diagonal), len(diagonal))


def _whiten(
    blocks: Blocks,
    stored: np.ndarray,
    pivots: np.ndarray,
    whitened: np.ndarray,
    diagonal: np.ndarray,
    residuals: np.ndarray,
    chunk: slice,
) -> np.ndarray:
    """Fill `pivots` and `whitened` for some blocks, and return their factors."""
    matrices = blocks.layout.unpack_lower(stored, chunk)
    view = _diagonal_view(matrices)
    view[...] = view.real + diagonal
    lapack.factorise(matrices)
    pivots[chunk] = view.real
    whitened[chunk] = residuals[chunk]
    lapack.solve(matrices, whitened[chunk])
    return matrices


def _diagonal_view(matrices: np.ndarray) -> np.ndarray:
    return np.einsum("kii->ki", matrices)
