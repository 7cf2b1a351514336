"""Computing in float64 without changing JAX's global setting."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import jax
import numpy as np

from numpyro_ino.checks import is_concrete

Function = TypeVar("Function", bound=Callable[..., Any])


def in_float64(fn: Function) -> Function:
    """Run `fn` in float64. If JAX is set to float32, its arrays come back as NumPy arrays."""

    @wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            return fn(*args, **kwargs)
        if not is_concrete((args, kwargs)):
            raise RuntimeError(
                "A Posterior computes in float64, so using it under jit or grad, or inside a "
                "NumPyro model, needs the global setting. Call numpyro.enable_x64() at the start "
                "of the program."
            )
        with jax.enable_x64(True):
            return to_numpy(fn(*args, **kwargs))

    return cast(Function, wrapper)


def to_numpy(tree: Any) -> Any:
    def convert(leaf: Any) -> Any:
        return np.asarray(leaf) if isinstance(leaf, jax.Array) and is_concrete(leaf) else leaf

    return jax.tree.map(convert, tree)
