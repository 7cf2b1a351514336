"""The arrays given to `fit`: checked, and standardised."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray

from numpyro_ino.checks import (
    as_floats,
    as_inputs,
    as_outputs,
    check_counts,
    check_domain,
)
from numpyro_ino.distributions.arguments import as_noise
from numpyro_ino.domains.grid import Grid
from numpyro_ino.labels import Labels, align_parameters, parameter_names
from numpyro_ino.preprocessing.failed_runs import warn_of_failed_runs
from numpyro_ino.preprocessing.screening import interpolate_gaps, warn_of_contradictions, with_seams
from numpyro_ino.preprocessing.similarity import first_copies, held_out_groups, varying_channels
from numpyro_ino.preprocessing.units import Affine, Names, StandardUnits, as_parameters

# A constant output is given this share of its size as its spread, and so bands of next to nothing.
_CONSTANT_SPREAD = 1e-9


@dataclass(frozen=True)
class Dataset:
    """Training pairs in the user's units. Functions are `(n, *grid.shape, channels)`.

    Attributes:
        inputs: Interpolated to `grid`, from `input_grid`.
        outputs: With their gaps interpolated. `observed` is false at those.
        noise: The known standard deviation, with the outputs' axes.
        groups: `(n,)`, labels from 0 of functions that are held out together.
    """

    inputs: np.ndarray | None
    parameters: np.ndarray | None
    outputs: np.ndarray
    observed: np.ndarray
    noise: np.ndarray | None
    groups: np.ndarray | None
    grid: Grid
    input_grid: Grid
    out_channels: int | None
    names: Names

    @classmethod
    def of(
        cls,
        inputs: Any,
        outputs: Any,
        grid: Grid,
        input_grid: Grid | None,
        parameters: Any,
        noise: Any,
        groups: Any,
        say: Callable[[str], None],
    ) -> "Dataset":
        """From the arguments of `fit`. `say` takes a note of each change.

        It aligns named dimensions, checks shapes, drops runs without outputs, interpolates gaps,
        warns of failed runs, and groups the runs whose inputs repeat.
        """
        check_domain(grid)
        if inputs is None and parameters is None:
            raise ValueError("There is nothing to predict from: give inputs, parameters or both.")
        names = _names(inputs, outputs, parameters, grid, input_grid or grid)
        inputs, parameters, noise, groups = (
            names.outputs.in_run_order(x, outputs) for x in (inputs, parameters, noise, groups)
        )
        inputs, outputs = (
            names.inputs.align("inputs", inputs),
            names.outputs.align("outputs", outputs),
        )
        parameters = align_parameters(parameters, names.parameters)
        noise = names.outputs.broadcast("noise", noise)
        outputs = as_floats("outputs", outputs)
        values, observed = as_outputs(outputs, grid)
        count, shape = len(values), np.shape(outputs)
        if inputs is not None:
            inputs = as_inputs("inputs", inputs, input_grid or grid)
            check_counts(len(inputs), count)
        if parameters is not None:
            parameters = np.asarray(as_parameters(parameters, count, None)[0])
        if noise is not None:
            noise = np.asarray(as_noise(noise, shape, grid))
        if groups is not None and np.shape(groups) != (count,):
            raise ValueError(
                f"groups has shape {np.shape(groups)}, not ({count},): give one label per function."
            )
        grid = with_seams(grid, values, observed)
        if input_grid is not None:
            grid.check_same_domain(input_grid)
            if inputs is not None:
                inputs = np.asarray(input_grid.interpolate(inputs, grid))

        kept = observed[:, grid.free].any((1, 2))
        warn_of_failed_runs(
            np.where(observed, values, np.nan), _joined(inputs, parameters, grid), grid
        )
        if not kept.all():
            say(f"Left out {np.sum(~kept)} functions whose outputs are all missing.")
        inputs, parameters, values, observed, noise, groups = (
            x if x is None or len(x) < count else np.asarray(x)[kept]
            for x in (inputs, parameters, values, observed, noise, groups)
        )
        _check_learnable(values, observed, grid)
        values = interpolate_gaps(values, observed, grid)
        warn_of_contradictions(values, grid)
        labels = _groups(groups, say, inputs, parameters)
        channels = shape[-1] if len(shape) > grid.ndim + 1 else None
        return cls(
            inputs,
            parameters,
            values,
            observed,
            noise,
            labels,
            grid,
            input_grid or grid,
            channels,
            names,
        )

    @property
    def varying(self) -> np.ndarray:
        """Which output channels differ between functions."""
        return varying_channels(self.outputs[:, self.grid.free])

    def units(self, local: bool) -> StandardUnits:
        """How to standardise the data, for a local prior or for one that is not.

        Along a periodic axis one number is subtracted, which keeps shifts a symmetry. Between walls
        each point has its own mean, so that what is left meets the boundary condition. A local
        prior sees no boundary condition: its outputs shrink towards Dirichlet walls by their scale.
        """
        grid = self.grid
        walls = [axis.walled for axis in grid.axes]
        fixed = [axis.boundary == "dirichlet" for axis in grid.axes]
        nowhere = [False] * grid.ndim
        if local:
            outputs = _affine(self.outputs, fixed, fixed, _CONSTANT_SPREAD)
        else:
            own_offset = [wall or self.inputs is None for wall in walls]
            outputs = _affine(self.outputs, own_offset, nowhere, _CONSTANT_SPREAD)
        inputs = parameters = None
        if self.inputs is not None:
            inputs = _affine(self.inputs, nowhere if local else walls, nowhere)
        if self.parameters is not None:
            parameters = _affine(self.parameters, [], [])
        if (on_wall := grid.noise_factor == 0).any():
            offset = np.where(on_wall[..., None], self.outputs.mean(0), outputs.offset)
            outputs = Affine(offset, outputs.scale)
        return StandardUnits(outputs, grid, self.names, inputs, parameters, self.input_grid)


def _names(inputs: Any, outputs: Any, parameters: Any, grid: Grid, input_grid: Grid) -> Names:
    """The data's own names. Where inputs and outputs share axes, they take the outputs' order."""
    check_domain(input_grid)
    of_outputs = Labels.of("outputs", outputs, grid, inputs)
    if isinstance(parameters, xarray.DataArray) and of_outputs.run in parameters.dims:
        parameters = parameters.transpose(of_outputs.run, ...)
    axes = Labels(of_outputs.run, of_outputs.dims[: grid.ndim], of_outputs.coordinates[: grid.ndim])
    if axes.dims and {axes.run, *axes.dims} <= set(getattr(inputs, "dims", ())):
        inputs = axes.align("inputs", inputs).transpose(axes.run, *axes.dims, ...)
    of_inputs = Labels.of("inputs", inputs, input_grid, outputs)
    return Names(of_inputs, of_outputs, parameter_names(parameters))


def _joined(inputs: np.ndarray | None, parameters: np.ndarray | None, grid: Grid) -> np.ndarray:
    """The input functions, with the parameters as further channels."""
    if parameters is None:
        return np.asarray(inputs)
    constant = parameters[:, *[None] * grid.ndim] * np.ones((*grid.shape, 1))
    return constant if inputs is None else np.concatenate([inputs, constant], -1)


def _check_learnable(values: np.ndarray, observed: np.ndarray, grid: Grid) -> None:
    if len(values) < 2:
        raise ValueError(
            f"fit needs at least two training functions with outputs, but has {len(values)}: it "
            "sets its error bars by holding some out. For one function, use InfiniteNO.condition."
        )
    values, observed = values[:, grid.free], observed[:, grid.free]
    if not (seen := observed.any((0, 1))).all():
        raise ValueError(f"Output channel {seen.argmin()} is NaN throughout. Leave it out.")
    highest = np.where(observed, values, -np.inf).max(0)
    if not varying_channels(
        np.where(observed, values, np.where(observed.any(0), highest, 0))
    ).any():
        raise ValueError(
            "The outputs are constant: every function has the same values, so there is no operator "
            "to learn. Check that the right array was passed, with the functions along axis 0."
        )


def _affine(
    values: np.ndarray, own_offset: list[bool], own_scale: list[bool], constant_spread: float = 1
) -> Affine:
    """Standardise each channel. The flags say along which axes each point has its own number.

    A constant channel is scaled by `constant_spread` times its size.
    """

    def mean(array: np.ndarray, own: list[bool]) -> np.ndarray:
        return array.mean((0, *(1 + k for k, flag in enumerate(own) if not flag)), keepdims=True)

    shared = [False] * len(own_offset)
    varying = varying_channels(values)
    offset = mean(values, own_offset)
    if not varying.all() and np.ptp(values[0][..., ~varying]) and len(own_offset):
        offset = np.where(varying, offset, values[:1])
    size = np.abs(values).max(tuple(range(values.ndim - 1)))
    size = np.where(size > 0, size, size.max() or 1)
    squares = ((values - offset) / size) ** 2
    spread = np.maximum(np.sqrt(mean(squares, own_scale)), np.sqrt(mean(squares, shared)) / 100)
    return Affine(offset, size * np.where(varying, spread, constant_spread))


def _groups(groups: Any, say: Callable[[str], None], *inputs: Any) -> np.ndarray | None:
    """The user's groups, and those of repeated inputs, which would predict one another."""
    copies = first_copies(*(x for x in inputs if x is not None))
    if groups is None and not copies.any():
        raise ValueError(
            "Every function has the same inputs, so nothing can be learnt of other ones. If "
            "the runs differ in scalars, pass those as parameters=."
        )
    if groups is not None and len(np.unique(groups)) == 1:
        raise ValueError("groups needs at least two labels, so that one can be held out.")
    if repeats := np.sum(copies != np.arange(len(copies))):
        say(f"{repeats} of the {len(copies)} inputs repeat others, and are held out with them.")
    return held_out_groups(groups, copies)
