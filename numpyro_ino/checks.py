"""Checks on users' arrays, shared by every entry point. Traced values are checked by shape only."""

import sys
import warnings
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas

from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import SCALARS
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.precision import array_module, is_concrete, to_numpy

_INTERMEDIARIES = ("numpyro_ino.", "numpyro.", "jax.", "equinox.", "contextlib", "functools")


def as_floats(name: str, values: Any) -> Any:
    """Convert to JAX's working precision. Concrete values stay in NumPy, where checks see them."""
    dtype = jnp.result_type(float)
    if not is_concrete(values):
        return jnp.asarray(values, dtype)
    if isinstance(values, Mapping):
        raise TypeError(
            f"{name} is a {type(values).__name__}, but must be one array. Pick a variable; join "
            "several as channels, as to_dataarray('channel') does; for scalars, use a DataFrame."
        )
    if isinstance(values, list | tuple | np.ma.MaskedArray):
        values = jax.tree.map(_masked_to_nan, values)
    try:
        array = np.asarray(values)
        if values is None or array.dtype.kind in "cSUMm":
            raise TypeError
        return _without_na(array).astype(dtype)
    except (TypeError, ValueError):
        _check_columns(name, values)
        kind = getattr(values, "dtype", type(values).__name__)
        raise TypeError(
            f"{name} must be a rectangular array of real numbers, but is {kind}. Give every "
            "function the same shape, and real and imaginary parts as two channels."
        ) from None


def _without_na(array: np.ndarray) -> np.ndarray:
    """pandas's nullable types mark a gap with an object of their own."""
    return np.where(pandas.isna(array), np.nan, array) if array.dtype == object else array


def _check_columns(name: str, values: Any) -> None:
    """Name the first entry of a table that is no number."""
    if not isinstance(values, pandas.DataFrame | pandas.Series):
        return
    for label, column in pandas.DataFrame(values).items():
        text = pandas.to_numeric(column, errors="coerce").isna() | (column.dtype.kind in "Mm")
        if (text := text & column.notna()).any():
            raise ValueError(
                f"The column {label!r} of {name} holds {column[text].iloc[0]!r} in the row "
                f"{column.index[text][0]}, which is no number. If that column labels the runs, "
                f"pass {name}.set_index({label!r}). Mark a missing value with NaN."
            ) from None


def _masked_to_nan(values: Any) -> Any:
    masked = isinstance(values, np.ma.MaskedArray) and values.dtype.kind in "biuf"
    return np.ma.filled(values.astype(float), np.nan) if masked else values


def check_domain(domain: Any, name: str = "grid") -> None:
    """Raise TypeError unless the argument `name` is a domain."""
    if not isinstance(domain, Domain):
        raise TypeError(
            f"{name} must be a Grid or a Mesh, not {type(domain).__name__}. Use "
            "Grid(shape, length=...), Grid.from_coordinates(x) or Mesh(points, cells)."
        )


def output_domain(grid: Any, input_grid: Any, has_inputs: bool = True) -> Domain:
    """The domain that the argument `grid` names, after checking it and `input_grid`."""
    if input_grid is not None:
        check_domain(getattr(input_grid, "given", input_grid), "input_grid")
    elif grid is None and has_inputs:
        raise TypeError(
            "grid=None means that the outputs are scalars, so the input functions need a grid of "
            "their own. Pass input_grid=Grid(...)."
        )
    check_domain(domain := SCALARS if grid is None else grid)
    return domain


def check_finite(name: str, values: Any, remedy: str = "Remove or repair them.") -> None:
    """Raise ValueError, with the first place and the `remedy`, at a NaN or an infinity."""
    if is_concrete(values) and not (finite := np.isfinite(values)).all():
        first = tuple(map(int, np.argwhere(~finite)[0])) if finite.ndim else ()
        raise ValueError(
            f"{name} has {np.sum(~finite)} NaN or infinite values, the first at {first}. {remedy}"
        )


def with_channel_axis(name: str, values: Any, domain: Domain) -> Any:
    """Check that `values` are functions on `domain`, and return them as `(n, *domain.shape, c)`."""
    check_domain(domain)
    values = as_floats(name, values)
    shape, ndim = values.shape, domain.ndim
    if shape[1 : ndim + 1] == domain.shape and len(shape) <= ndim + 2:
        if 0 in shape:
            raise ValueError(f"{name} has shape {shape}, which is empty. Pass some functions.")
        return values if len(shape) == ndim + 2 else values[..., None]
    if shape[2:] == domain.shape:
        remedy = f"It looks channels-first: pass np.moveaxis({name}, 1, -1)."
    elif shape == domain.shape:
        remedy = f"Functions go along the first axis: for a single one, pass {name}[None]."
    elif shape[:ndim] == domain.shape:
        remedy = transposed_hint(name, domain) + f" For one with channels, pass {name}[None]."
    elif shape[::-1][1 : ndim + 1] == domain.shape:
        remedy = f"Its axes seem to be in reverse order: pass {name}.T."
    else:
        remedy = domain.shape_hint(name, shape)
    points = "".join(f", {size}" for size in domain.shape)
    raise ValueError(
        f"{name} has shape {shape}, but {domain} needs (n{points}) or (n{points}, channels). "
        + remedy
    )


def transposed_hint(name: str, domain: Domain) -> str:
    """The remedy for functions on `domain` that lie along the last axis of an argument."""
    moved = f"{name}.T" if domain.ndim == 1 else f"np.moveaxis({name}, -1, 0)"
    return f"If its functions lie along the last axis, pass {moved}."


def as_inputs(name: str, values: Any, domain: Domain, gaps: bool = False) -> Any:
    """Input functions `(n, *domain.shape, channels)`, which are finite, or if `gaps` may be NaN."""
    values = with_channel_axis(name, values, domain)
    checked = np.where(np.isnan(values), 0, values) if gaps and is_concrete(values) else values
    check_finite(name, checked, "Inputs must be complete: fill the gaps, or drop those functions.")
    return values


def read_inputs(name: str, values: Any, source: InputDomain, outputs: Domain) -> Any:
    """As `as_inputs`, moved from the domain that they come on to where the layers read them."""
    return source.given.interpolate(as_inputs(name, values, source.given), source.read_on(outputs))


def as_parameters(values: Any, count: int | None, width: int | None) -> tuple[Any, bool]:
    """Scalars as `(n, p)`, and whether they came as one row. `count` is n, and `width` p."""
    values = as_floats("parameters", values)
    check_finite("parameters", values)
    given = values.shape
    alone = values.ndim == 0 or (values.ndim == 1 and width not in (None, 1))
    if values.ndim < 2:
        values = values.reshape((1, -1) if alone else (-1, 1))
    if alone and count:
        values = values * np.ones((count, 1))
    if values.shape != (count or len(values), width or values.shape[1]) or not values.size:
        raise ValueError(
            f"parameters has shape {given}, but must be ({count or 'n'}, {width or 'p'}): a row "
            "for each function, and a column for each scalar."
        )
    return values, alone


def as_channels(functions: Any, scalars: Any, domain: Domain) -> Any:
    """`functions`, and then `scalars` `(n, p)` as constant channels. Either may be None."""
    if scalars is None:
        return functions
    constants = scalars[:, *[None] * domain.ndim] * np.ones((*domain.shape, 1))
    parts = to_numpy([constants] if functions is None else [functions, constants])
    return array_module(parts).concatenate(parts, -1)


def split_channels(channels: np.ndarray, parameters: int) -> tuple[Any, Any]:
    """The inverse of `as_channels`, given the number of `parameters`."""
    functions, constants = np.split(channels, [channels.shape[-1] - parameters], -1)
    scalars = constants.reshape(len(channels), channels[0, ..., 0].size, parameters)[:, 0]
    return functions if functions.size else None, scalars if parameters else None


def read_channels(
    inputs: Any, parameters: Any, source: InputDomain, outputs: Domain
) -> tuple[Any, int]:
    """All that the layers read, `(n, *shape, channels)`, and how many channels are parameters."""
    if inputs is None and parameters is None:
        raise ValueError("There is nothing to predict from: give inputs, parameters or both.")
    functions = None if inputs is None else read_inputs("inputs", inputs, source, outputs)
    if parameters is None:
        return functions, 0
    scalars, _ = as_parameters(parameters, None if functions is None else len(functions), None)
    return as_channels(functions, scalars, source.read_on(outputs)), scalars.shape[1]


def check_given(inputs: Any, parameters: Any, has_inputs: bool, has_parameters: bool) -> None:
    """Refuse new runs that lack `inputs` or `parameters`, or have one that training lacked."""
    for name, given, own in (
        ("inputs", inputs, has_inputs),
        ("parameters", parameters, has_parameters),
    ):
        if given is None and own:
            raise ValueError(f"The operator was fitted with {name}, so pass {name}= here too.")
        if given is not None and not own:
            raise ValueError(f"The operator was fitted without {name}, so leave {name}=None.")


def as_outputs(outputs: Any, domain: Domain) -> tuple[np.ndarray, np.ndarray]:
    """Outputs with a channel axis and 0 for NaN, and where they were not NaN."""
    values = with_channel_axis("outputs", outputs, domain)
    observed = ~np.isnan(values)
    values = np.where(observed, values, 0)
    check_finite("outputs", values, "Mark a missing value with NaN, not with an infinity.")
    return values, observed


def check_counts(inputs: int, outputs: int) -> None:
    """Raise ValueError unless there are as many input functions as output functions."""
    if inputs != outputs:
        raise ValueError(
            f"There are {inputs} input functions but {outputs} output functions. Give one output "
            "for each input, in the same order."
        )


def check_count(name: str, value: Any, least: int = 1, hint: str = "") -> int:
    """`value` as an int, if it is a whole number of at least `least`; else ValueError."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(
            f"{name} must be a fixed whole number, at least {least}, not {value!r}.{hint}"
        )
    return int(value)


def check_channels(name: str, channels: int, expected: int, hint: str = "") -> None:
    """Raise ValueError unless the argument `name` has the `expected` number of channels."""
    if channels != expected:
        raise ValueError(
            f"{name} has {channels} channels, but the functions it is set against have "
            f"{expected}. Give both the same channels, in the last axis.{hint}"
        )


def check_probability(prob: Any) -> None:
    """Raise ValueError unless `prob` can be that of an interval."""
    if is_concrete(prob) and not (np.ndim(prob) == 0 and 0 < prob < 1):
        raise ValueError(f"prob must be one number between 0 and 1, such as 0.9, not {prob}.")


def check_key(key: Any) -> None:
    typed = eqx.is_array(key) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    raw = eqx.is_array(key) and key.dtype == np.uint32 and key.ndim > 0
    if not (typed or raw):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.")
    if key.ndim > raw:
        raise ValueError(
            f"key must be one key, but has shape {key.shape}. For many operators, use jax.vmap."
        )


def warn(message: str) -> None:
    """Warn at the line, outside this package, from which it was called."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_INTERMEDIARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
