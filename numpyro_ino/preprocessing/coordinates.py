"""The grids of functions that come as xarray's DataArrays, read from their coordinates."""

import re
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import xarray

from numpyro_ino.checks import output_domain
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.labels.axes import as_numbers, axis_positions, is_longitude, matching_order

# A dimension with such a name holds the functions, the channels or an axis, wherever it stands.
_RUN_NAMES = "(function|run|sample|member|reali[sz]ation|case|station|subject|site|pair)s?"
_CHANNEL_NAMES = "(channel|component|variable)s?"
_SPACE_NAMES = "[xyz]|lat(itude)?|lon(gitude)?|depth|height|level|wavelength|frequency"


def read_domains(inputs: Any, outputs: Any, grid: Any, input_grid: Any) -> tuple[Any, ...]:
    """Fill in the grids that `fit` was not given; `grid` is then `...`. Their boundaries are open.

    Returns:
        The inputs and the outputs, with the functions along their first dimension; the outputs'
        domain; the `InputDomain`; and which of `"inputs"` and `"outputs"` had their grid read.
    """
    named_apart, from_coordinates, read = False, grid is ... or grid is None, set()
    if grid is ...:
        if not isinstance(outputs, xarray.DataArray):
            raise TypeError(
                "fit needs the outputs' grid: pass a Grid or a Mesh, or grid=None if they are "
                "scalars, or give the outputs as an xarray DataArray with coordinates."
            )
        outputs, grid = _with_grid("outputs", outputs, inputs, ())
        read.add("outputs")
    if from_coordinates and input_grid is None and isinstance(inputs, xarray.DataArray):
        space = outputs.dims[1 : grid.ndim + 1] if grid else ()
        inputs, input_grid = _with_grid("inputs", inputs, outputs, space)
        read.add("inputs")
        if input_grid is None:
            raise ValueError("inputs holds one scalar for each run. Pass it as parameters=.")
        named_apart = inputs.dims[1 : input_grid.ndim + 1] != space
    domain = output_domain(grid, input_grid, inputs is not None)
    source = InputDomain.of(None if inputs is None else input_grid, domain)
    return inputs, outputs, domain, replace(source, crosses=source.crosses or named_apart), read


def _with_grid(
    name: str, functions: xarray.DataArray, partner: Any, order: tuple
) -> tuple[Any, Grid | None]:
    """The functions with their runs first, and their grid; None if they are scalars.

    If their axes are those in `order`, they take that order.
    """
    run = _run_dimension(name, functions, partner)
    rest = [dim for dim in functions.dims if dim != run]
    space = [dim for dim in rest if _is_axis(functions, dim)]
    space = list(order) if set(order) == set(space) else space
    unclear = rest and not space and not re.fullmatch(_CHANNEL_NAMES, str(rest[0]))
    if unclear or len(rest) > len(space) + 1:
        lacking = [dim for dim in rest if dim not in space]
        raise ValueError(
            f"The grid of {name} cannot be read: {run!r} seems to count the functions, and "
            f"{lacking} have no numeric coordinates. Assign coordinates to each axis and put the "
            "functions' dimension first; or pass the grid, which is None for scalars."
        )
    axes = [_positions(functions, dim, partner if order else None) for dim in space]
    grid = Grid.from_coordinates(*axes, boundary="open") if space else None
    return functions.transpose(run, *space, ...), grid


def _run_dimension(name: str, functions: xarray.DataArray, partner: Any) -> Hashable:
    """The one named like runs; or the only one that the partner has too; or else the first."""
    possible = [x for x in functions.dims if not re.fullmatch(_SPACE_NAMES, str(x), re.IGNORECASE)]
    named = [x for x in possible if re.fullmatch(_RUN_NAMES, str(x), re.IGNORECASE)]
    shared = [x for x in possible if x in getattr(partner, "dims", ())]
    for choice in (named, shared, possible):
        if len(choice) == 1:
            return choice[0]
    if functions.dims[0] not in possible:
        raise ValueError(
            f"It is unclear which of the dimensions {functions.dims} of {name} counts the "
            "functions. Transpose it so that this one comes first."
        )
    return functions.dims[0]


def _is_axis(functions: xarray.DataArray, dim: Hashable) -> bool:
    numeric = dim in functions.indexes and as_numbers(functions[dim]) is not None
    return numeric and not re.fullmatch(_CHANNEL_NAMES, str(dim))


def _positions(functions: xarray.DataArray, dim: Hashable, partner: Any) -> np.ndarray:
    """The points of an axis, ascending. Those of the `partner` stand in if they are the same."""
    own, shared = functions[dim], dim in getattr(partner, "indexes", ())
    if shared and matching_order(own, partner[dim], is_longitude(own, str(dim))) is not None:
        own = partner[dim]
    return axis_positions(own, str(dim))[1]
