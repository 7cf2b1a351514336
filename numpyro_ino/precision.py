"""Computing in float64 without changing JAX's global setting, and on the host where possible."""

from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.dtypes import prng_key

from numpyro_ino.interrupts import Function, interruptible

T = TypeVar("T")


def is_concrete(tree: Any) -> bool:
    """Whether no leaf is being traced by `jit`, `grad` or the like."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def array_module(*arrays: Any) -> Any:
    """NumPy for concrete arrays, where JAX would compile a program for each operation; else JAX."""
    return np if is_concrete(arrays) else jnp


def require_float64(what: str) -> None:
    """Raise RuntimeError if JAX is set to float32. `what` names the thing that needs float64."""
    if not jax.enable_x64.value:
        raise RuntimeError(
            f"{what} needs float64, but JAX is set to float32, whose rounding errors exceed a "
            "small noise. Call numpyro.enable_x64() at the start of the program."
        )


def in_float64(fn: Function) -> Function:
    """Run `fn` in float64. If JAX is set to float32, its arrays come back as NumPy arrays."""

    @wraps(fn)
    @interruptible
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            return fn(*args, **kwargs)
        if not is_concrete((args, kwargs)):
            require_float64("Under jit or grad, or inside a NumPyro model, this package")
        with jax.enable_x64(True):
            return to_numpy(fn(*args, **kwargs))

    return cast(Function, wrapper)


def to_numpy(tree: Any) -> Any:
    """The same tree with its concrete JAX arrays as NumPy ones. On a CPU nothing is copied.

    An array that is split among devices stays there.
    """

    def convert(leaf: Any) -> Any:
        array = isinstance(leaf, jax.Array) and is_concrete(leaf) and leaf.is_fully_replicated
        return np.asarray(leaf) if array and not jnp.issubdtype(leaf.dtype, prng_key) else leaf

    return jax.tree.map(convert, tree)


def cache_per_precision(build: Callable[..., T]) -> Callable[..., T]:
    """Cache NumPy tables that are handed to JAX: one for float32, and one for float64.

    JAX remembers the type that it gave each NumPy array, and fails on meeting the same array under
    the other precision.
    """

    @lru_cache(maxsize=64)
    def cached(x64: bool, *arguments: Hashable) -> T:
        return build(*arguments)

    return wraps(build)(lambda *arguments: cached(jax.enable_x64.value, *arguments))
