"""The back end for any device: plain JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.linalg.backend import Backend, GradientParts
from numpyro_ino.linalg.matrices import diagonals, log_density_from_factors, plus_diagonal
from numpyro_ino.linalg.packing import Folded, Layout, folded
from numpyro_ino.memory import split_evenly

# Whole blocks take up to 20 times their packed memory, so this many parts of them take turns.
# A part has at least so many entries, which keeps a device busy.
_PARTS, _LEAST_ENTRIES = 8, 2**16


@dataclass(frozen=True)
class JaxBackend(Backend):
    """XLA's own batched routines. Programs that use it hold no callback, and can be exported."""

    gradient_memory: ClassVar[float] = 5

    def _factorise(self, matrices: Array) -> Array:
        return jax.lax.linalg.cholesky(matrices, symmetrize_input=False)

    def _invert(self, factors: Array) -> Array:
        identity = jnp.broadcast_to(jnp.eye(factors.shape[-1], dtype=factors.dtype), factors.shape)
        return self.solve_adjoint(factors, self.solve(factors, identity))

    def solve(self, factors: Array, columns: Array, transpose: bool = False) -> Array:
        return jax.lax.linalg.triangular_solve(
            factors, columns, left_side=True, lower=True, transpose_a=transpose
        )

    def solve_adjoint(self, factors: Array, columns: Array) -> Array:
        return jax.lax.linalg.triangular_solve(
            factors, columns, left_side=True, lower=True, transpose_a=True, conjugate_a=True
        )

    def _density(
        self, layout: Layout, weights: Array, stored: Array, diagonal: Array, residuals: Array
    ) -> Array:
        def whiten(layout: Layout, _: Array, stored: Array, diagonal: Array, r: Array) -> tuple:
            factors = self.cholesky(plus_diagonal(layout.unpack(stored), diagonal))
            return stored, diagonals(factors), self.solve(factors, r)

        _, pivots, whitened = _in_parts(whiten, layout, weights, stored, diagonal, residuals)
        return log_density_from_factors(weights, pivots, whitened)

    def _gradient_parts(
        self, layout: Layout, weights: Array, stored: Array, diagonal: Array, residuals: Array
    ) -> GradientParts:
        general = partial(Backend._gradient_parts, self)
        return GradientParts(*_in_parts(general, layout, weights, stored, diagonal, residuals))


@dataclass(frozen=True)
class SerialBackend(JaxBackend):
    """XLA's routines on one matrix at a time. On a CPU, two batched ones at once can deadlock."""

    def _factorise(self, matrices: Array) -> Array:
        return _in_turn(partial(JaxBackend._factorise, self), matrices)

    def solve(self, factors: Array, columns: Array, transpose: bool = False) -> Array:
        def solved(transposed: bool, _: Any, right: Array) -> Array:
            return _in_turn(partial(JaxBackend.solve, self, transpose=transposed), factors, right)

        return jax.lax.custom_linear_solve(
            lambda x: (factors.mT if transpose else factors) @ x,
            columns.astype(factors.dtype),
            partial(solved, transpose),
            partial(solved, not transpose),
        )

    def solve_adjoint(self, factors: Array, columns: Array) -> Array:
        return Backend.solve_adjoint(self, factors, columns)


def _in_turn(routine: Callable[..., Array], *stacks: Array) -> Array:
    def each(*stacks: Array) -> Array:
        if len(stacks[0]) == 1:
            return routine(*stacks)
        return jax.lax.map(lambda x: routine(*x), stacks)

    return jax.custom_batching.sequential_vmap(each)(*stacks)


@dataclass(frozen=True)
class ScalarBackend(JaxBackend):
    """For matrices of order 1, which need no routine."""

    def cholesky(self, matrices: Array) -> Array:
        return jnp.sqrt(matrices.real)

    def inverse(self, factors: Array) -> Array:
        return 1 / factors**2

    def solve(self, factors: Array, columns: Array, transpose: bool = False) -> Array:
        return columns / factors

    solve_adjoint = solve

    def root(self, matrices: Array, scale: Array | None = None) -> Array:
        return jnp.sqrt(jnp.maximum(matrices.real, jnp.finfo(matrices.dtype).tiny ** 0.5))


def _in_parts(
    fn: Callable[..., tuple], layout: Layout, weights: Array, stored: Array, *others: Array
) -> tuple:
    """`fn` on a few blocks at a time. Its first result overwrites `stored`."""
    count, size = others[0].shape
    parts, step = split_evenly(count, max(-(-count // _PARTS), _LEAST_ENTRIES // size**2))
    if parts == 1 or not isinstance(layout, Folded):
        return fn(layout, weights, stored, *others)
    part_layout = folded((len(stored), step, *stored.shape[2:]))

    def at(start: Any, stored: Array) -> tuple:
        given = zip((weights, stored, *others), (0, 1, 0, 0), strict=True)
        return fn(part_layout, *(jax.lax.dynamic_slice_in_dim(x, start, step, k) for x, k in given))

    def advance(part: Array, results: tuple) -> tuple:
        start = jnp.minimum(part * step, count - step)
        fresh = start + jnp.arange(step) >= part * step  # the last part may overlap the one before

        def write(whole: Array, new: Array, axis: int) -> Array:
            old = jax.lax.dynamic_slice_in_dim(whole, start, step, axis)
            new = jnp.where(fresh.reshape(-1, *[1] * (new.ndim - axis - 1)), new, old)
            return jax.lax.dynamic_update_slice_in_dim(whole, new, start, axis)

        return tuple(map(write, results, at(start, results[0]), (1, 0, 0, 0, 0)))

    shapes = jax.eval_shape(at, 0, stored)[1:]
    empty = (jnp.zeros((count, *x.shape[1:]), x.dtype) for x in shapes)
    return jax.lax.fori_loop(0, parts, advance, (stored, *empty))
