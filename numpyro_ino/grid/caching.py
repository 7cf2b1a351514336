"""A cache for NumPy tables that are handed to JAX."""

from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import TypeVar

import jax

T = TypeVar("T")


def cache_per_precision(build: Callable[..., T]) -> Callable[..., T]:
    """Keep one result for float32 and one for float64.

    JAX remembers the type that it gave each NumPy array, and fails on meeting the same array under
    the other precision.
    """

    @lru_cache(maxsize=64)
    def cached(x64: bool, *arguments: Hashable) -> T:
        return build(*arguments)

    return wraps(build)(lambda *arguments: cached(jax.enable_x64.value, *arguments))
