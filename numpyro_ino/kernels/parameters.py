"""Validation and printing of the layers' hyperparameters."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.checks import as_floats
from numpyro_ino.domains.space import Nodes, Space
from numpyro_ino.precision import is_concrete

Scalar: TypeAlias = float | Array
PerAxis: TypeAlias = float | Sequence[float] | np.ndarray | Array

_RANGES: dict[str, Callable[[Any], Any]] = {
    "positive and finite": lambda x: (x > 0) & (x < np.inf),
    "positive": lambda x: x > 0,
    "zero or more, and finite": lambda x: (x >= 0) & (x < np.inf),
    "finite": lambda x: abs(x) < np.inf,
}


def parameter(name: str, value: Any, allowed: str, *, vector_over: str | None = None) -> Any:
    """Return `value` as a float or an array, after checking its shape and its range.

    A traced value outside the range becomes NaN, which gives the outputs a density of zero.
    """
    array = as_floats(name, value)
    if array.ndim > (vector_over is not None) or array.size == 0:
        wanted = f"one number, or one per {vector_over}" if vector_over else "one number"
        raise ValueError(
            f"{name} must be {wanted}, but has shape {array.shape}. For a batch of kernels, "
            "use jax.vmap."
        )
    if not is_concrete(array):
        return jnp.where(_RANGES[allowed](array), array, np.nan)
    array = np.asarray(value, dtype=float)
    if not _RANGES[allowed](array).all():
        raise ValueError(
            f"{name} must be {allowed}, not {show(array)}. If it is inferred, give it a prior on "
            "that range, such as LogNormal."
        )
    return array[()]  # a scalar stays NumPy's, which Equinox counts as an array


def check_variance(value: Scalar) -> Any:
    return parameter("variance", value, "zero or more, and finite")


def check_lengthscale(value: PerAxis, name: str = "lengthscale") -> Any:
    return parameter(name, value, "positive and finite", vector_over="axis")


def check_nu(value: PerAxis, name: str = "nu") -> Any:
    return parameter(name, value, "positive", vector_over="axis")


def check_axes(owner: Any, name: str, value: Any, space: Space) -> None:
    """Raise ValueError unless the `owner`'s `value` is one number, or one for each of the axes."""
    shape, ndim = np.shape(value), space.ndim
    if shape and isinstance(space, Nodes):
        raise ValueError(
            f"{owner}: {name} has shape {shape}, but a mesh has no axes. Give one number. To "
            "stretch one direction, scale that coordinate of the mesh's points."
        )
    if shape not in ((), (ndim,)):
        raise ValueError(
            f"{owner}: {name} has shape {shape}, but the grid has {ndim} axes. A vector means one "
            "value per axis; for a batch of kernels, use jax.vmap."
        )


def function(name: str, fn: Any, signature: str) -> Any:
    """Return `fn` as a pytree, so that a kernel that holds it can pass through `jit`."""
    if not callable(fn):
        raise TypeError(f"{name} takes a function {signature}, not {fn!r}.")
    leaves = jax.tree.leaves(fn)
    return jax.tree_util.Partial(fn) if any(map(callable, leaves)) else fn


def on_axis(value: Any, axis: int) -> Any:
    return value[axis] if np.ndim(value) else value


def show_call(layer: Any) -> str:
    """The call that builds `layer`, without the arguments that have their defaults."""
    arguments, skipped = [], False
    for name, entry in inspect.signature(type(layer).__init__).parameters.items():
        if name == "self" or entry.kind != entry.POSITIONAL_OR_KEYWORD:
            continue
        text = show(getattr(layer, name))
        default = float(entry.default) if entry.default == 1 else entry.default
        if default is not entry.empty and text == show(default):
            skipped = True
        else:
            arguments.append(f"{name}={text}" if skipped else text)
    return f"{type(layer).__name__}({', '.join(arguments)})"


def show(value: Any) -> str:
    if callable(value):
        value = getattr(value, "func", value)
        return getattr(value, "__name__", type(value).__name__)
    if not is_concrete(value):
        return "<traced>"
    return repr(np.asarray(value).tolist())
