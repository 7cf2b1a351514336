"""Linear algebra by callbacks to LAPACK, which overwrite XLA's own buffers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from numpyro_ino.linalg.backend import Backend, GradientParts
from numpyro_ino.linalg.lapack import routines
from numpyro_ino.linalg.lapack.threads import in_chunks
from numpyro_ino.linalg.matrices import adjoint, log_density_from_factors
from numpyro_ino.linalg.packing import Layout


@dataclass(frozen=True)
class LapackBackend(Backend):
    """On a CPU this is faster than JAX's own route, has `potri`, and cannot deadlock on batches."""

    gradient_memory: ClassVar[float] = 1.3

    def _factorise(self, matrices: Array) -> Array:
        return jnp.tril(_overwrite(routines.factorise, matrices))

    def _invert(self, factors: Array) -> Array:
        lower = _overwrite(routines.invert, factors)
        return jnp.where(jnp.tri(lower.shape[-1], dtype=bool), lower, adjoint(lower))

    def solve(self, factors: Array, columns: Array, transpose: bool = False) -> Array:
        return jax.lax.custom_linear_solve(
            lambda x: (factors.mT if transpose else factors) @ x,
            columns.astype(factors.dtype),
            lambda _, b: _direct_solve(factors, b, transpose),
            lambda _, b: _direct_solve(factors, b, not transpose),
        )

    def _density(
        self, layout: Layout, weights: Array, stored: Array, diagonal: Array, residuals: Array
    ) -> Array:
        results = [stored, residuals[..., 0].real, residuals]
        work = partial(_host_value, layout)
        _, pivots, whitened = on_host(work, results, stored, diagonal, residuals, reuse=True)
        return log_density_from_factors(weights, pivots, whitened)

    def _gradient_parts(
        self, layout: Layout, weights: Array, stored: Array, diagonal: Array, residuals: Array
    ) -> GradientParts:
        vectors = residuals[..., 0].real
        results = [stored, vectors, residuals, residuals, vectors]
        work = partial(_host_gradients, layout)
        parts = on_host(work, results, stored, diagonal, residuals, weights, reuse=True)
        return GradientParts(*parts)


def on_host(work: Callable[..., None], results: Any, *arrays: Array, reuse: bool = False) -> Any:
    """Run `work(*results, *arrays)` on NumPy views. With `reuse`, the first of each are one."""

    def callback(_: object, outputs: tuple, *inputs: Any) -> None:
        work(*map(np.asarray, (*outputs, *inputs)))

    shapes = tuple(jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results)
    aliases = {0: 0} if reuse else None
    call = buffer_callback(callback, shapes, vmap_method="sequential", input_output_aliases=aliases)
    return call(*arrays)


def _overwrite(routine: Callable[[np.ndarray], None], matrices: Array) -> Array:
    def work(stack: np.ndarray, _: np.ndarray) -> None:
        in_chunks(lambda chunk: routine(stack[chunk]), *stack.shape)

    return on_host(work, [matrices], matrices, reuse=True)[0]


def _direct_solve(factors: Array, columns: Array, transpose: bool) -> Array:
    def work(stack: np.ndarray, _: np.ndarray, lower: np.ndarray) -> None:
        operation = b"T" if transpose else b"N"
        in_chunks(lambda at: routines.solve(lower[at], stack[at], operation), *stack.shape)

    return on_host(work, [columns], columns, factors, reuse=True)[0]


def _host_value(
    layout: Layout, stored: np.ndarray, pivots: np.ndarray, whitened: np.ndarray, *given: np.ndarray
) -> None:
    _, diagonal, residuals = given
    work = partial(_whiten, layout, stored, pivots, whitened, diagonal, residuals)
    in_chunks(work, len(pivots), pivots.shape[1], pivots.shape[1])


def _host_gradients(
    layout: Layout,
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
        matrices = _whiten(layout, stored, pivots, whitened, diagonal, residuals, chunk)
        alpha[chunk] = whitened[chunk].conj()
        routines.solve(matrices, alpha[chunk], b"T")
        np.conjugate(alpha[chunk], out=alpha[chunk])
        routines.invert(matrices)
        routines.subtract_outer(matrices, alpha.shape[-1], alpha[chunk])
        scales = -0.5 * weights[chunk]
        trace[chunk] = scales[:, None] * _diagonal_view(matrices).real
        layout.pack_lower(matrices, scales, stored, chunk)

    in_chunks(work, len(pivots), pivots.shape[1], pivots.shape[1])


def _whiten(
    layout: Layout,
    stored: np.ndarray,
    pivots: np.ndarray,
    whitened: np.ndarray,
    diagonal: np.ndarray,
    residuals: np.ndarray,
    chunk: slice,
) -> np.ndarray:
    """Fill `pivots` and `whitened` for some layout, and return their factors."""
    matrices = layout.unpack_lower(stored, chunk)
    view = _diagonal_view(matrices)
    view[...] = view.real + diagonal[chunk]
    routines.factorise(matrices)
    pivots[chunk] = view.real
    whitened[chunk] = residuals[chunk]
    routines.solve(matrices, whitened[chunk])
    return matrices


def _diagonal_view(matrices: np.ndarray) -> np.ndarray:
    return np.einsum("kii->ki", matrices)
