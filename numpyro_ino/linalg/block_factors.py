"""The factors of a stack of blocks. Cholesky's are whole or, if that would be large, packed."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import diagonals, is_positive_definite, own_blocks, plus_diagonal
from numpyro_ino.linalg.packing import PackedMatrices, folded
from numpyro_ino.memory import at_once, split_evenly
from numpyro_ino.pytree import Pytree

# Whole blocks are worked on in chunks of this many entries, which bounds the temporary arrays.
CHUNK_ENTRIES = 2**22
_BYTES_PER_ENTRY = 100


class Columns(NamedTuple):
    """A stack of matrices of this `order`. `take(first, c)` computes their next c columns."""

    order: int
    take: Callable[[Array, int], Array]


class BlockFactors(Pytree):
    """An L for each block K = L Lᴴ of order n. Columns are `(count, n, c)`."""

    @abstractmethod
    def is_positive_definite(self) -> Array:
        """Whether the factorisation succeeded."""

    @abstractmethod
    def solve(self, columns: Array) -> Array:
        """L⁻¹ times `columns`."""

    @abstractmethod
    def solve_adjoint(self, columns: Array) -> Array:
        """L⁻ᴴ times `columns`."""

    @abstractmethod
    def multiply(self, columns: Array) -> Array:
        """L times `columns`."""

    @abstractmethod
    def map_inverse(self, fn: Callable[..., Any], *arrays: Array, size: int | None = None) -> Any:
        """Join `fn(K⁻¹, *arrays)` over chunks of the blocks, which are every first axis.

        Args:
            size: If given, `fn` gets only the `own_blocks` of this order.
        """

    def inverse(self) -> Array:
        """Each K⁻¹, whole."""
        return self.map_inverse(lambda inverse: inverse)

    def inverse_by_columns(self) -> Array | Columns:
        """`inverse`, or a way to its columns if that saves memory."""
        return self.inverse()


class CholeskyFactors(BlockFactors):
    """Lower triangular ones.

    Attributes:
        values: `(count, n, n)` or packed. That is half the size, but is unpacked for each use.
        pivots: The diagonals, `(count, n)`.
    """

    backend: Backend = eqx.field(static=True)
    values: Array | PackedMatrices
    pivots: Array

    @classmethod
    def of(
        cls,
        backend: Backend,
        matrices: Array | PackedMatrices,
        diagonal: Array,
        packed: bool = False,
    ) -> "CholeskyFactors":
        """Factorise `matrices` plus a `diagonal`. If `packed`, the factors overwrite them."""
        if not isinstance(matrices, PackedMatrices):
            factors = backend.cholesky(plus_diagonal(matrices, diagonal))
            return cls(backend, factors, diagonals(factors))
        stored = matrices.array
        count, size = stored.shape[1], stored.shape[-1] - 1
        diagonal = jnp.broadcast_to(diagonal, (count, size))

        def factorise(part: Array, diagonal: Array) -> Array:
            return backend.cholesky(plus_diagonal(folded(part.shape).unpack(part), diagonal))

        if not packed:
            factors = by_chunk(lambda at: factorise(stored[:, at], diagonal[at]), count, size)
            return cls(backend, factors, diagonals(factors))

        def overwrite(stored: Array, start: Array | int, length: int) -> tuple[Array, Array]:
            part = jax.lax.dynamic_slice_in_dim(stored, start, length, 1)
            factors = factorise(part, jax.lax.dynamic_slice_in_dim(diagonal, start, length))
            part = folded(part.shape).fold(factors)
            return jax.lax.dynamic_update_slice_in_dim(stored, part, start, 1), diagonals(factors)

        step = _chunks(count, size)[1]
        starts, rest = step * jnp.arange(count // step), count % step
        stored, pivots = jax.lax.scan(lambda x, start: overwrite(x, start, step), stored, starts)
        pivots = pivots.reshape(-1, size)
        if rest:
            stored, last = overwrite(stored, count - rest, rest)
            pivots = jnp.concatenate([pivots, last])
        return cls(backend, PackedMatrices(stored), pivots)

    def is_positive_definite(self) -> Array:
        return is_positive_definite(self.pivots)

    def solve(self, columns: Array) -> Array:
        return self._apply(self.backend.solve, columns)

    def solve_adjoint(self, columns: Array) -> Array:
        return self._apply(self.backend.solve_adjoint, columns)

    def multiply(self, columns: Array) -> Array:
        return self._apply(jnp.matmul, columns)

    def map_inverse(self, fn: Callable[..., Any], *arrays: Array, size: int | None = None) -> Any:
        def one(factors: Array, *arrays: Array) -> Any:
            inverse = self.backend.inverse(factors)
            return fn(inverse if size is None else own_blocks(inverse, size), *arrays)

        return self._map(one, *arrays)

    def _map(self, fn: Callable[..., Any], *arrays: Array) -> Any:
        def one(chunk: Any) -> Any:
            if not isinstance(self.values, PackedMatrices):
                return fn(self.values[chunk], *(x[chunk] for x in arrays))
            part = self.values.array[:, chunk]
            return fn(jnp.tril(folded(part.shape).unpack(part)), *(x[chunk] for x in arrays))

        return by_chunk(one, *self.pivots.shape)

    def _apply(self, fn: Callable[..., Array], *arrays: Array) -> Array:
        packed = isinstance(self.values, PackedMatrices)
        return self._map(fn, *arrays) if packed else fn(self.values, *arrays)


def _chunks(count: int, size: int) -> tuple[int, int]:
    return split_evenly(count, at_once(CHUNK_ENTRIES, _BYTES_PER_ENTRY) // size**2)


def by_chunk(fn: Callable[[Any], Any], count: int, size: int) -> Any:
    """Join `fn(index)` over chunks of `count` blocks of order `size`. The last may overlap.

    Derivatives compute each chunk again.
    """
    chunks, step = _chunks(count, size)
    if chunks == 1:
        return fn(slice(None))
    again = jax.checkpoint(fn, prevent_cse=False)

    def fill(chunk: Array, results: Any) -> Any:
        start = jnp.minimum(chunk * step, count - step)
        return jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0),
            results,
            again(start + jnp.arange(step)),
        )

    one = jax.eval_shape(fn, jnp.arange(step))
    empty = jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), one)
    return jax.lax.fori_loop(0, chunks, fill, empty)
