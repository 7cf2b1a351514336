"""Checks on users' arrays, shared by every entry point. Traced values are checked by shape only."""

import warnings
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.grid import Grid


def is_concrete(tree: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def as_floats(name: str, values: Any) -> Any:
    """Convert to JAX's working precision. Concrete values stay in NumPy, where checks see them."""
    dtype = jnp.result_type(float)
    if not is_concrete(values):
        return jnp.asarray(values, dtype)
    if isinstance(values, list | tuple | np.ma.MaskedArray):
        values = jax.tree.map(_masked_to_nan, values)
    try:
        array = np.asarray(values)
        if values is None or array.dtype.kind in "cSUMm":
            raise TypeError
        return array.astype(dtype)
    except (TypeError, ValueError):
        kind = getattr(values, "dtype", type(values).__name__)
        raise TypeError(
            f"{name} must be a rectangular array of real numbers, but is {kind}. Give every "
            "function the same shape, and real and imaginary parts as two channels."
        ) from None


def _masked_to_nan(values: Any) -> Any:
    masked = isinstance(values, np.ma.MaskedArray) and values.dtype.kind in "biuf"
    return np.ma.filled(values.astype(float), np.nan) if masked else values


def check_grid(grid: Any) -> None:
    if not isinstance(grid, Grid):
        raise TypeError(
            f"grid must be a Grid, not {type(grid).__name__}. Use Grid(shape, length=...) or "
            "Grid.from_coordinates(x)."
        )


def check_finite(name: str, values: Any, remedy: str = "Remove or repair them.") -> None:
    if is_concrete(values) and not (finite := np.isfinite(values)).all():
        first = tuple(map(int, np.argwhere(~finite)[0])) if finite.ndim else ()
        raise ValueError(
            f"{name} has {np.sum(~finite)} NaN or infinite values, the first at {first}. {remedy}"
        )


def with_channel_axis(name: str, values: Any, grid: Grid) -> Any:
    """Check that `values` are functions on `grid`, and return them as `(n, *grid.shape, c)`."""
    check_grid(grid)
    values = as_floats(name, values)
    shape, ndim = values.shape, grid.ndim
    if shape[1 : ndim + 1] == grid.shape and len(shape) <= ndim + 2:
        if 0 in shape:
            raise ValueError(f"{name} has shape {shape}, which is empty. Pass some functions.")
        return values if len(shape) == ndim + 2 else values[..., None]
    if shape[2:] == grid.shape:
        remedy = f"It looks channels-first: pass np.moveaxis({name}, 1, -1)."
    elif shape[:ndim] == grid.shape:
        remedy = f"Functions go along the first axis: for a single one, pass {name}[None]."
    else:
        remedy = "Give the grid one entry per axis of a function, in the same order."
    points = ", ".join(map(str, grid.shape))
    raise ValueError(
        f"{name} has shape {shape}, but {grid} needs (n, {points}) or (n, {points}, channels). "
        + remedy
    )


def as_inputs(name: str, values: Any, grid: Grid) -> Array:
    """Finite input functions, `(n, *grid.shape, channels)`."""
    values = with_channel_axis(name, values, grid)
    check_finite(name, values, "Inputs must be complete: fill the gaps, or drop those functions.")
    return values


def check_count(name: str, value: Any, least: int = 1, hint: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(
            f"{name} must be a fixed whole number, at least {least}, not {value!r}.{hint}"
        )
    return int(value)


def check_channels(name: str, channels: int, expected: int) -> None:
    if channels != expected:
        raise ValueError(
            f"{name} has {channels} channels, but the functions it is set against have "
            f"{expected}. Give both the same channels, in the last axis."
        )


def check_precision() -> None:
    if jnp.result_type(float) != np.float64:
        _warn_of_float32()


@cache
def _warn_of_float32() -> None:
    warnings.warn(
        "JAX computes in float32, which is too coarse for these covariances unless the noise is "
        "large. Call numpyro.enable_x64() at the start of the program.",
        stacklevel=4,
    )
