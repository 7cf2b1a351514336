"""Small operations on stacks of matrices, `(..., n, n)`, and on variances."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

LOG_2PI = math.log(2 * math.pi)
# A row with this variance is as good as absent, in float64, and has no bearing on conditioning.
ABSENT = 1e100


def adjoint(matrices: Array) -> Array:
    """The conjugate transposes."""
    return jnp.conj(jnp.swapaxes(matrices, -1, -2))


def diagonals(matrices: Array) -> Array:
    """The real parts of the diagonals, `(..., n)`."""
    return jnp.diagonal(matrices, axis1=-2, axis2=-1).real


def own_blocks(matrices: Array, size: int) -> Array:
    """The blocks of order `size` along the diagonals, `(..., n / size, size, size)`."""
    count = matrices.shape[-1] // size
    split = matrices.reshape(*matrices.shape[:-2], count, size, count, size)
    return jnp.moveaxis(jnp.diagonal(split, axis1=-4, axis2=-2), -1, -3)


def inner_products(first: Array, second: Array) -> Array:
    """Aᵀ B. XLA's quick route on a CPU needs Aᵀ stored by rows, so it is made to copy that."""
    return jax.lax.optimization_barrier(first.T) @ second


def plus_diagonal(matrices: Array, diagonal: Array) -> Array:
    """Add `diagonal`, which broadcasts against `(..., n)`, to each matrix."""
    return matrices + jnp.where(jnp.eye(matrices.shape[-1], dtype=bool), diagonal[..., None], 0)


def keep_only(matrices: Array, kept: Array) -> Array:
    """Replace the rows and columns that are not `kept` `(..., n)` by those of the identity."""
    return plus_diagonal(jnp.where(kept[..., None] & kept[..., None, :], matrices, 0), ~kept * 1.0)


def fewest_columns(matrices: np.ndarray) -> np.ndarray:
    """`(..., n, at most n)`, whose rows have the inner products that those of `matrices` have."""
    return np.asarray(np.linalg.qr(matrices.mT, mode="r")).mT


def squared(values: Array) -> Array:
    """|values|², with a derivative at 0."""
    return values.real**2 + values.imag**2 if jnp.iscomplexobj(values) else values**2


def safe_sqrt(variance: Array | float) -> Array:
    """The square root, with derivative 0 at 0."""
    positive = variance > 0
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, variance, 1)), 0)


def is_positive_definite(pivots: Array) -> Array:
    """Whether Cholesky factors with these diagonals exist, and not just by luck of rounding."""
    limits = jnp.finfo(pivots.dtype)
    largest = pivots.max(initial=0, where=pivots < min(0.1 * ABSENT**0.5, float(limits.max)))
    return jnp.isfinite(pivots).all() & (pivots.min() ** 2 > 4 * limits.eps * largest**2)


def log_density_from_factors(weights: Array | np.ndarray, pivots: Array, whitened: Array) -> Array:
    """The log density from the factors' diagonals and L⁻¹r: −inf if a block is singular."""
    _, size, channels = whitened.shape
    constant = channels * (2 * jnp.log(pivots).sum(1) + size * LOG_2PI)
    value = -0.5 * jnp.sum(weights * (squared(whitened).sum((1, 2)) + constant))
    return jnp.where(is_positive_definite(pivots), value, -jnp.inf)


@jax.custom_jvp
def eigh(matrix: Array) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of one semi-definite matrix, differentiable at repeats."""
    values, vectors = jnp.linalg.eigh(matrix, symmetrize_input=False)
    return jnp.maximum(values, 0), vectors


@eigh.defjvp
def _eigh_jvp(primals: tuple, tangents: tuple) -> tuple:
    """Equal eigenvalues have no derivative, so a change far below any of interest splits them."""
    (matrix,), limits = primals, jnp.finfo(primals[0].dtype)
    uneven = np.random.default_rng(0).uniform(1, 2, len(matrix)).astype(matrix.dtype)
    size = jax.lax.stop_gradient(limits.eps**0.7 * jnp.trace(matrix)) + limits.tiny**0.25
    split = plus_diagonal(matrix, size * uneven)
    return jax.jvp(lambda x: tuple(jnp.linalg.eigh(x)), (split,), tangents)


@jax.custom_jvp
def symmetric_root(matrix: Array) -> Array:
    """The symmetric square root of one semi-definite matrix, differentiable at repeats."""
    values, vectors = eigh(matrix)
    return (vectors * jnp.sqrt(values)) @ vectors.T


@symmetric_root.defjvp
def _symmetric_root_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    values, vectors = eigh(primals[0])
    roots, least = jnp.sqrt(values), jnp.sqrt(jnp.finfo(values.dtype).eps * values.max())
    change = vectors.T @ tangents[0] @ vectors / jnp.maximum(roots[:, None] + roots, least)
    return (vectors * roots) @ vectors.T, vectors @ change @ vectors.T


def reciprocal(values: Array) -> Array:
    """1 / values where they are positive, and otherwise 0."""
    return jnp.where(values > 0, 1 / jnp.where(values > 0, values, 1), 0)
