"""The Cholesky factors of a stack of blocks, whole or, if that would be large, packed."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import diagonals, plus_diagonal
from numpyro_ino.linalg.packing import PackedMatrices, folded
from numpyro_ino.memory import at_once, split_evenly
from numpyro_ino.pytree import Pytree

# Whole blocks are worked on in chunks of this many entries, which bounds the temporary arrays.
CHUNK_ENTRIES = 2**22
_BYTES_PER_ENTRY = 100


class BlockFactors(Pytree):
    """Each block's L.

    Attributes:
        values: `(count, n, n)` or packed. That is half the size, but is unpacked for each use.
        pivots: The diagonals, `(count, n)`.
    """

    backend: Backend = eqx.field(static=True)
    values: Array | PackedMatrices
    pivots: Array

    @classmethod
    def of(
        cls, backend: Backend, matrices: PackedMatrices, diagonal: Array, packed: bool
    ) -> "BlockFactors":
        """Factorise `matrices` plus a `diagonal`. If `packed`, the factors overwrite them."""
        stored = matrices.array
        count, size = stored.shape[1], stored.shape[-1] - 1

        def factorise(part: Array) -> Array:
            return backend.cholesky(plus_diagonal(folded(part.shape).unpack(part), diagonal))

        if not packed:
            factors = _by_chunk(lambda chunk: factorise(stored[:, chunk]), count, size)
            return cls(backend, factors, diagonals(factors))

        def overwrite(stored: Array, start: Array | int, length: int) -> tuple[Array, Array]:
            part = jax.lax.dynamic_slice_in_dim(stored, start, length, 1)
            factors = factorise(part)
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

    def solve(self, columns: Array) -> Array:
        """L⁻¹ times `columns` `(count, n, c)`."""
        return self._apply(self.backend.solve, columns)

    def solve_adjoint(self, columns: Array) -> Array:
        """L⁻ᴴ times `columns`."""
        return self._apply(self.backend.solve_adjoint, columns)

    def multiply(self, columns: Array) -> Array:
        """L times `columns`."""
        return self._apply(jnp.matmul, columns)

    def inverse(self) -> Array:
        """Each (L Lᴴ)⁻¹, whole."""
        return self._apply(self.backend.inverse)

    def map(self, fn: Callable[..., Array], *arrays: Array) -> Array:
        """Join `fn(factors, *arrays)` over chunks of the blocks, which are every first axis."""

        def one(chunk: Array) -> Array:
            if not isinstance(self.values, PackedMatrices):
                return fn(self.values[chunk], *(x[chunk] for x in arrays))
            part = self.values.array[:, chunk]
            return fn(jnp.tril(folded(part.shape).unpack(part)), *(x[chunk] for x in arrays))

        packed = isinstance(self.values, PackedMatrices)
        return _by_chunk(jax.checkpoint(one) if packed else one, *self.pivots.shape)

    def _apply(self, fn: Callable[..., Array], *arrays: Array) -> Array:
        packed = isinstance(self.values, PackedMatrices)
        return self.map(fn, *arrays) if packed else fn(self.values, *arrays)


def _chunks(count: int, size: int) -> tuple[int, int]:
    return split_evenly(count, at_once(CHUNK_ENTRIES, _BYTES_PER_ENTRY) // size**2)


def _by_chunk(fn: Callable[[Array], Array], count: int, size: int) -> Array:
    """Join `fn(indices)` over chunks of `count` blocks of order `size`. The last may overlap."""
    chunks, step = _chunks(count, size)
    if chunks == 1:
        return fn(np.arange(count))  # type: ignore[arg-type]

    def fill(chunk: Array, result: Array) -> Array:
        start = jnp.minimum(chunk * step, count - step)
        return jax.lax.dynamic_update_slice_in_dim(result, fn(start + jnp.arange(step)), start, 0)

    one = jax.eval_shape(fn, jnp.arange(step))
    return jax.lax.fori_loop(0, chunks, fill, jnp.zeros((count, *one.shape[1:]), one.dtype))
