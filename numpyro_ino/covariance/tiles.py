"""Evaluating a covariance a few pairs of functions at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.device import default_device
from numpyro_ino.memory import at_once

# Values per tile. On a CPU a tile's arrays should stay in cache; an accelerator wants them large.
TILE_ENTRIES = {"cpu": 800_000}
ACCELERATOR_TILE_ENTRIES = 64_000_000
# About a dozen of a tile's arrays are alive at a time.
_BYTES_PER_ENTRY = 100


def tile_size() -> int:
    """How many values of a covariance to pass through the layers at a time."""
    preferred = TILE_ENTRIES.get(default_device().platform, ACCELERATOR_TILE_ENTRIES)
    return at_once(preferred, _BYTES_PER_ENTRY)


def map_tiles(tile: Callable[[Array], Array], rows: np.ndarray | Array) -> Array:
    """Stack the tiles. Derivatives recompute each one, so that only the stack is ever whole."""
    if len(rows) == 1:
        return tile(jnp.asarray(rows[0]))[None]
    return jax.lax.map(jax.checkpoint(tile, prevent_cse=False), jnp.asarray(rows))


def weighted_sum(term: Callable[[Array, Array], Array], weights: Array) -> Array:
    """Σ weights[h, g] · term(h, g). Only one term is held at a time, for derivatives too."""
    pairs = np.indices(weights.shape).reshape(2, -1)
    if weights.size == 1:
        return weights[0, 0] * term(*pairs[:, 0])

    def add(total: Array, item: tuple) -> tuple[Array, None]:
        return total + item[0] * jax.checkpoint(term, prevent_cse=False)(*item[1:]), None

    shape = jax.eval_shape(term, *pairs[:, 0])
    return jax.lax.scan(add, jnp.zeros(shape.shape, shape.dtype), (weights.ravel(), *pairs))[0]


def spread(values: Array, rows: int, columns: int) -> Array:
    """Broadcast the last two axes to a whole tile."""
    return jnp.broadcast_to(values, (*values.shape[:-2], rows, columns))


def by_function(values: Array, count: int) -> Array:
    """`(count, ...)`, from `values` whose tile has each function with itself."""
    return jnp.moveaxis(spread(values, 1, count)[..., 0, :], -1, 0)


def by_pair(values: Array, rows: int, columns: int) -> Array:
    """`(rows, nodes, columns, nodes)`, from `values` `(nodes, nodes, *tile)`."""
    return spread(values, rows, columns).transpose(2, 0, 3, 1)


def at_each_node(values: Array, count: int) -> Array:
    """`(count, count, nodes)`, from `values` `(*domain.shape, *tile)`."""
    return jnp.moveaxis(spread(values, count, count).reshape(-1, count, count), 0, -1)
