"""Pytrees whose leaves have a first axis of draws, or of channel sets."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.compiling import jit
from numpyro_ino.linalg.packing import is_packed
from numpyro_ino.precision import to_numpy


def length(stacked: Any) -> int:
    """The number of items."""
    leaves = jax.tree.leaves(stacked, is_leaf=is_packed)
    return max(len(x) for x in leaves if not is_packed(x))


def stack_of_one(tree: Any) -> Any:
    """Packed factors go without the axis, as XLA would copy them to add it or take it off."""
    return _map(lambda x: x[None], tree)


def pick(stacked: Any, index: Array | int) -> Any:
    """One item. A leaf of length 1 is shared by all."""
    return _map(lambda x: jnp.asarray(x)[index if len(x) > 1 else 0], stacked)


def select(stacked: Any, index: Any) -> Any:
    """Some items, as a stack. Concrete ones are picked on the host."""
    return _map(lambda x: to_numpy(x)[index] if len(x) > 1 else x, stacked)


def join(items: Iterable[Any], count: int) -> Any:
    """Join `count` concrete stacks of one. Each is written into place on the device as it comes."""
    stacked = None
    for index, item in enumerate(items):
        stacked = _repeat(item, count) if stacked is None else _store(stacked, item, index)
    return stacked


@jit(static_argnums=1)
def _repeat(item: Any, count: int) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), pick(item, 0))


@jit(donate_argnums=0)
def _store(stacked: Any, item: Any, index: Array) -> Any:
    write = partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
    return jax.tree.map(write, stacked, pick(item, 0))


def map_channel_sets(fn: Callable[[Any], Any], stacked: Any) -> Any:
    """`vmap`, which computes once what the sets share, but with no copies for a single set."""
    return jax.vmap(fn)(stacked) if length(stacked) > 1 else stack_of_one(fn(pick(stacked, 0)))


def map_in_turn(fn: Callable[[Any], Any], stacked: Any) -> Any:
    """`lax.map`, but with no loop and no copies for a single item."""
    return (jax.lax.map if length(stacked) > 1 else map_channel_sets)(fn, stacked)


def _map(fn: Callable[[Any], Any], tree: Any) -> Any:
    return jax.tree.map(lambda x: x if is_packed(x) else fn(x), tree, is_leaf=is_packed)
