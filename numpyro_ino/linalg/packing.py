"""How a stack of Hermitian matrices is stored: whole, or with the lower triangles packed.

A layout's `pack` is the transpose of `unpack`: it turns a derivative in the matrices into one in
the stored values. `unpack_lower` and `pack_lower` do the same for LAPACK, on NumPy views.
"""

from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.precision import cache_per_precision
from numpyro_ino.pytree import Pytree


class PackedMatrices(Pytree):
    """The lower triangles of `count` Hermitian matrices of order n, each folded into a rectangle.

    Row r of the rectangle holds the entries (r, 0) … (r, r), and then row n − 1 − r backwards.

    Attributes:
        array: `(tiles, count, parts, rows, n + 1)`. The rectangle's rows are split into tiles, and
            the parts are real and imaginary, or just real.
    """

    array: Array

    def unpack(self) -> Array:
        """The whole matrices, `(count, n, n)`."""
        return folded(self.array.shape).unpack(self.array)

    def lower_entries(self, matrix: Array, row: Array, column: Array) -> Array:
        """The real parts at these indices, which broadcast. No `column` exceeds its `row`."""
        _, count, parts, rows, width = self.array.shape
        short = 2 * row < width - 1
        tile, line = jnp.divmod(jnp.where(short, row, width - 2 - row), rows)
        place = line * width + jnp.where(short, column, width - 1 - column)
        return self.array.ravel()[(tile * count + matrix) * parts * rows * width + place]


def pack_blocks(blocks: Array, rows: Array) -> Array:
    """One tile of `PackedMatrices` of order n·size, from one of order n whose entries are blocks.

    Args:
        blocks: `(count, size, size, rows, n + 1)`, for these `rows` of the smaller rectangle.
    """
    count, size, _, _, columns = blocks.shape
    order = (columns - 1) * size

    def by_row(values: Array) -> Array:
        return values.transpose(0, 3, 1, 4, 2).reshape(count, 1, -1, columns * size)

    short, long = by_row(blocks), by_row(blocks[:, ::-1, ::-1])
    row = (size * rows[:, None] + np.arange(size)).reshape(-1, 1)
    return jnp.where(np.arange(order + 1) <= row, short[..., : order + 1], long[..., size - 1 :])


def is_packed(node: object) -> bool:
    """Whether this is one `PackedMatrices`, and not a stack of them."""
    return isinstance(node, PackedMatrices) and node.array.ndim == 5


@dataclass(frozen=True)
class Whole:
    """Real matrices as they are, `(count, n, n)`. A derivative is kept in the lower triangles."""

    def unpack(self, stored: Array) -> Array:
        return stored

    def pack(self, matrices: Array) -> Array:
        return 2 * jnp.tril(matrices, -1) + matrices * jnp.eye(matrices.shape[-1])

    def unpack_lower(self, stored: np.ndarray, chunk: slice) -> np.ndarray:
        return stored[chunk]

    def pack_lower(
        self, matrices: np.ndarray, scales: np.ndarray, stored: np.ndarray, chunk: slice
    ) -> None:
        for matrix, scale in zip(matrices, scales, strict=True):
            for index, row in enumerate(matrix):
                row[:index] *= 2 * scale
                row[index] *= scale
                row[index + 1 :] = 0


@dataclass(frozen=True, eq=False)
class Folded:
    """The layout of `PackedMatrices` whose array has this `shape`."""

    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.shape[-1] - 1

    @cached_property
    def _entries(self) -> np.ndarray:
        """The flat index in a matrix of each stored pair, `(tiles, rows, n + 1)`."""
        tiles, _, _, rows, _ = self.shape
        row = np.minimum(np.arange(tiles * rows), self.size - 1).reshape(tiles, rows)
        row, column = row[..., None], np.arange(self.size + 1)
        i = np.where(column <= row, row, self.size - 1 - row)
        j = np.where(column <= row, column, self.size - column)
        return i * self.size + j

    @cached_property
    def _places(self) -> np.ndarray:
        """The flat index in `_entries` at which each entry or its mirror image is first stored."""
        entries, first = np.unique(self._entries, return_index=True)
        places = np.zeros((self.size, self.size), np.int32)
        places.flat[entries] = first
        return np.maximum(places, places.T)

    @cached_property
    def _weights(self) -> np.ndarray:
        """How often each stored value counts in a matrix, `(tiles, parts, rows, n + 1)`."""
        counts = np.bincount(self._places.ravel(), minlength=self._entries.size)
        counts = counts.reshape(self._entries.shape)
        return np.stack([counts, 2 * (counts == 2)][: self.shape[2]], axis=1).astype(np.float32)

    def unpack(self, stored: Array) -> Array:
        parts = jnp.moveaxis(stored, 0, 2).reshape(*self.shape[1:3], -1)
        if self.shape[2] == 1:
            return parts[:, 0][:, self._places]  # one index would be a large constant to compile
        side = np.sign(np.subtract.outer(*[np.arange(self.size)] * 2)).astype(stored.dtype)
        matrices = jax.lax.complex(parts[:, 0], parts[:, 1])[:, self._places]
        return jax.lax.complex(matrices.real, matrices.imag * side)

    def fold(self, matrices: Array) -> Array:
        """The lower triangles as they are stored."""
        values = matrices.reshape(len(matrices), -1)[:, self._entries]
        parts = jnp.stack([values.real, values.imag][: self.shape[2]], axis=2)
        return jnp.moveaxis(parts, 1, 0)

    def pack(self, matrices: Array) -> Array:
        return self.fold(matrices) * self._weights[:, None]

    @cached_property
    def _scatter(self) -> np.ndarray:
        parts = self.shape[2]
        return self._entries[:, None] * parts + np.arange(parts)[:, None, None]

    def unpack_lower(self, stored: np.ndarray, chunk: slice) -> np.ndarray:
        """Above the diagonal, the results hold values of no meaning."""
        parts, rows = self.shape[2], min(self.shape[3], self.size)
        tiles = -(-self.size // (2 * rows))  # any further rows and tiles are padding
        rectangles = stored[:tiles, chunk, :, :rows].transpose(2, 1, 0, 3, 4)
        matrices = np.empty((rectangles.shape[1], self.size, self.size, parts), stored.dtype)
        for part, values in enumerate(rectangles):
            top, bottom = matrices[:, :, :, part], matrices[:, ::-1, :, part]
            for half, source in ((top, values[..., :-1]), (bottom, values[..., :0:-1])):
                half[:, : tiles * rows].reshape(source.shape)[...] = source
        return matrices.view(np.result_type(stored, 1j if self.shape[2] == 2 else 1))[..., 0]

    def pack_lower(
        self, matrices: np.ndarray, scales: np.ndarray, stored: np.ndarray, chunk: slice
    ) -> None:
        flat = matrices.view(stored.dtype).reshape(len(matrices), -1)
        values = flat.take(self._scatter, axis=1, mode="clip")
        values *= scales.reshape(-1, 1, 1, 1, 1)
        np.multiply(values.swapaxes(0, 1), self._weights[:, None], out=stored[:, chunk])


folded = cache_per_precision(Folded)
Layout = Whole | Folded


def layout_of(matrices: Array | PackedMatrices) -> tuple[Layout, Array]:
    """How `matrices` are stored, and the stored array."""
    if isinstance(matrices, PackedMatrices):
        return folded(matrices.array.shape), matrices.array
    return Whole(), matrices
