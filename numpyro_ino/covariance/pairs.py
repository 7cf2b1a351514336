"""Tiles of function pairs.

A per-function array has the functions in its last axis, and a per-pair array has a rectangle of
pairs in its last two. Every tile gets from one to the other by broadcasting, as XLA's gathers are
several times slower.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Combiner = Callable[[Array, Array], Array]


class Pairs(ABC):
    """A rectangle of pairs (i, j) of functions."""

    @abstractmethod
    def combine(self, fn: Combiner, left: Array, right: Array) -> Array:
        """`fn(left[..., i], right[..., j])` for each pair (i, j). `fn` must broadcast."""

    def left(self, values: Array) -> Array:
        return self.combine(lambda first, _: first, values, values)

    def right(self, values: Array) -> Array:
        return self.combine(lambda _, other: other, values, values)


@dataclass(frozen=True)
class Diagonal(Pairs):
    """Each of `count` functions, from `first` on, with itself: one row."""

    count: int
    first: int = 0

    def combine(self, fn: Combiner, left: Array, right: Array) -> Array:
        return fn(left[..., None, self.first :], right[..., None, self.first :])


@dataclass(frozen=True)
class Matched(Pairs):
    """The k-th function of `first` with the k-th of `second`: one row."""

    first: slice | Array
    second: slice | Array | np.ndarray

    def combine(self, fn: Combiner, left: Array, right: Array) -> Array:
        return fn(left[..., None, self.first], right[..., None, self.second])


@dataclass(frozen=True)
class Rectangle(Pairs):
    """Every function of `rows` with every function of `columns`."""

    rows: Array | slice
    columns: Array | slice

    def combine(self, fn: Combiner, left: Array, right: Array) -> Array:
        return fn(_as_rows(left, self.rows), right[..., None, self.columns])


@dataclass(frozen=True)
class Triangle(Pairs):
    """Some rows of the pairs i ≥ j of `count` functions, folded as in `PackedMatrices`.

    Where the functions come in several copies, the offsets say at which each row's copy starts, and
    at which the columns'.
    """

    count: int
    rows: Array
    row_offsets: np.ndarray | int = 0
    column_offset: int = 0

    def combine(self, fn: Combiner, left: Array, right: Array) -> Array:
        right = right[..., self.column_offset : self.column_offset + self.count]
        forwards = jnp.concatenate([right, right[..., :1]], axis=-1)[..., None, :]
        short = fn(_as_rows(left, self.row_offsets + self.rows), forwards)
        last = self.row_offsets + self.count - 1
        long = fn(_as_rows(left, last - self.rows), forwards[..., ::-1])
        return jnp.where(np.arange(self.count + 1) <= self.rows[:, None], short, long)


def _as_rows(values: Array, rows: Array | slice) -> Array:
    """`values[..., rows, None]`."""
    if isinstance(rows, slice) or len(rows) > 1:
        return values[..., rows, None]
    # XLA turns a gather of one row into a slice whose name can clash with the loop's own, and
    # JAX 0.10 then fails to compile.
    return jax.lax.dynamic_slice_in_dim(values, rows[0], 1, -1)[..., None]
