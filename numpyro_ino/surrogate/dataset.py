"""The arrays given to `fit`: checked, and standardised."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xarray

from numpyro_ino.checks import (
    as_floats,
    as_inputs,
    as_outputs,
    check_counts,
)
from numpyro_ino.distributions.arguments import as_noise
from numpyro_ino.distributions.transforms import Affine, Transform, Warp
from numpyro_ino.domains.action import Action, first_points_on_walls
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import as_grid
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.domains.symmetry import Group, Symmetry
from numpyro_ino.labels import Labels, align_parameters, parameter_names
from numpyro_ino.preprocessing.coordinates import read_domains
from numpyro_ino.preprocessing.failed_runs import warn_of_failed_runs
from numpyro_ino.preprocessing.gaps import InputGaps, complete_outputs
from numpyro_ino.preprocessing.screening import as_the_data_show, warn_of_contradictions
from numpyro_ino.preprocessing.similarity import (
    as_groups,
    find_trajectories,
    first_copies,
    held_out_groups,
    stretches,
    varying_channels,
)
from numpyro_ino.preprocessing.units import Names, Stage, as_parameters

# Under the logarithm, a wall that is not positive gets this share of the outputs' size as a scale.
_WALL_SCALE = 1e-12


class Earlier(NamedTuple):
    """The `stage` before this one, and its `held_out` prediction of the `modelled` values."""

    stage: Stage
    held_out: np.ndarray


@dataclass(frozen=True)
class Dataset:
    """Training pairs in the user's units. Functions are `(n, *grid.shape, channels)`.

    Attributes:
        inputs: Complete, and on `read_on`.
        outputs: With their gaps interpolated. `observed` is false at those.
        noise: The known standard deviation, with the outputs' axes.
        groups: `(n,)`, labels from 0 of functions that are held out together.
        symmetries: Those that the operator is taken to have.
        logarithmic: Whether the process models the outputs' logarithm.
    """

    inputs: np.ndarray | None
    parameters: np.ndarray | None
    outputs: np.ndarray
    observed: np.ndarray
    noise: np.ndarray | None
    groups: np.ndarray | None
    grid: Domain
    source: InputDomain
    input_gaps: InputGaps | None
    out_channels: int | None
    names: Names
    symmetries: tuple[Symmetry, ...] = ()
    logarithmic: bool = False
    earlier: Earlier | None = None

    @classmethod
    def of(
        cls,
        inputs: Any,
        outputs: Any,
        grid: Any,
        input_grid: Domain | None,
        parameters: Any,
        noise: Any,
        groups: Any,
        say: Callable[[str], None],
    ) -> "Dataset":
        """From the arguments of `fit`. `say` takes a note of each change.

        It aligns named dimensions, checks shapes, drops runs without outputs, fills gaps, warns
        of failed runs, and groups the runs whose inputs repeat.
        """
        if inputs is None and parameters is None:
            raise ValueError("There is nothing to predict from: give inputs, parameters or both.")
        inputs, outputs, grid, source, read = read_domains(inputs, outputs, grid, input_grid)
        names = _names(inputs, outputs, parameters, grid, source.given, read)
        inputs, parameters, noise, groups = (
            names.outputs.in_run_order(x, outputs) for x in (inputs, parameters, noise, groups)
        )
        outputs = as_floats("outputs", names.outputs.align("outputs", outputs))
        values, observed = as_outputs(outputs, grid)
        count, shape = len(values), np.shape(outputs)
        if inputs is not None:
            inputs = as_inputs(
                "inputs", names.inputs.align("inputs", inputs), source.given, gaps=True
            )
            check_counts(len(inputs), count)
        if parameters is not None:
            parameters = align_parameters(parameters, names.parameters)
            parameters = np.asarray(as_parameters(parameters, count, None)[0])
        if noise is not None:
            noise = np.asarray(
                as_noise(names.outputs.broadcast("noise", noise), shape, grid, ~observed)
            )
        groups = as_groups(groups, count)
        declared, grid = grid, as_the_data_show(grid, values, observed, say)
        source = InputDomain(grid) if source.given == declared and not source.crosses else source

        kept, input_gaps = observed[:, grid.free].any((1, 2)), None
        _check_learnable(values[kept], observed[kept], grid)
        if inputs is not None:
            inputs, input_gaps = _completed(inputs, source, observed, kept, grid, say)
        joined = _joined(inputs, parameters, source.read_on(grid))
        warn_of_failed_runs(np.where(observed, values, np.nan), joined, grid)
        if not kept.all():
            say(f"Left out {np.sum(~kept)} functions whose outputs are all missing.")
        inputs, parameters, values, observed, noise, groups = (
            x if x is None or len(x) < count else np.asarray(x)[kept]
            for x in (inputs, parameters, values, observed, noise, groups)
        )
        values = complete_outputs(values, observed, grid)
        warn_of_contradictions(values, grid)
        if groups is None and not source.crosses and np.shape(inputs) == values.shape:
            groups = _consecutive(inputs, np.where(observed, values, np.nan), say)
        groups = _groups(groups, say, inputs, parameters)
        channels = shape[-1] if len(shape) > grid.ndim + 1 else None
        return cls(
            inputs,
            parameters,
            values,
            observed,
            noise,
            groups,
            grid,
            source,
            input_gaps,
            channels,
            names,
        )

    @property
    def read_on(self) -> Domain:
        """The grid on which the layers read the inputs."""
        return self.source.read_on(self.grid)

    @property
    def counted(self) -> np.ndarray:
        """Which outputs are observed, and not set by the boundary."""
        return np.asarray(self.observed & self.grid.free[..., None])

    @property
    def labels(self) -> np.ndarray:
        """`groups`, or one for each function."""
        return np.arange(len(self.outputs)) if self.groups is None else self.groups

    @property
    def varying(self) -> np.ndarray:
        """Which output channels differ between functions."""
        return varying_channels(self.outputs[:, self.grid.free])

    @property
    def group(self) -> Group | None:
        """That of `symmetries`, for the channels that the process reads."""
        if not self.symmetries:
            return None
        plain = Group(self.symmetries)
        return Group(
            self.symmetries,
            walls=first_points_on_walls(plain, as_grid(self.grid)),
            input_walls=first_points_on_walls(plain, as_grid(self.read_on)),
            predictions=self.outputs.shape[-1] if self.earlier else 0,
            parameters=0 if self.parameters is None else self.parameters.shape[-1],
        )

    def check_symmetries(self, symmetries: tuple[Symmetry, ...]) -> None:
        """Raise unless the grids, the channels and the transform allow them."""
        if not symmetries:
            return
        group = Group(symmetries)
        Action.on(self.grid).check(group)
        Action.on(self.read_on).check(group)
        group.check_channels("inputs", 0 if self.inputs is None else self.inputs.shape[-1])
        group.check_channels("outputs", self.outputs.shape[-1])
        if self.logarithmic and group.output_signs.min() < 0:
            raise ValueError(
                "A symmetry changes the outputs' sign, so they have no logarithm. Pass "
                "transform=None."
            )

    def with_symmetries(self, symmetries: tuple[Symmetry, ...]) -> "Dataset":
        """With these symmetries. Runs that are images of one another are held out together."""
        data, count = replace(self, symmetries=symmetries), len(self.outputs)
        if self.inputs is None:
            return data
        arrays, groups = [data.images(self.inputs, "inputs")], self.groups
        if self.parameters is not None:
            arrays.append(np.tile(self.parameters, (len(arrays[0]) // count, 1)))
        copies = first_copies(*arrays).reshape(-1, count) % count
        return replace(data, groups=held_out_groups(groups, copies.min(0)))

    def images(self, functions: np.ndarray, side: str) -> np.ndarray:
        """`"inputs"` or `"outputs"` moved by each element of the group, one after another."""
        if not self.symmetries:
            return functions * 1
        action = Action.on(self.read_on if side == "inputs" else self.grid)
        elements = Group(self.symmetries).elements
        return np.concatenate([action.apply(g, functions) * getattr(g, side) for g in elements])

    def select(self, runs: np.ndarray) -> "Dataset":
        """Some of the runs, by a mask, for a first stage."""
        names = "inputs", "parameters", "outputs", "observed", "noise", "groups"
        arrays = {name: getattr(self, name) for name in names}
        by_run = {k: x[runs] for k, x in arrays.items() if x is not None and len(x) == len(runs)}
        return replace(self, **by_run)

    @cached_property
    def transform(self) -> Transform:
        """The map from `modelled` to `outputs`.

        Towards a Dirichlet wall a logarithm would fall without end. So there it is that of the
        outputs over their geometric mean at each point, which the wall's own value continues.
        """
        if not self.logarithmic:
            return Transform()
        shared = (1 + k for k, fixed in enumerate(self.grid.fixed_axes) if not fixed)
        logarithms = np.log(self.images(self._positive_outputs, "outputs"))
        scale = np.exp(logarithms.mean((0, *shared), keepdims=True))
        offset, ones = 0 * scale, np.ones((1,) * scale.ndim)
        if (fixed := self.grid.fixed[..., None]).any():
            walls = self.images(self.outputs, "outputs").mean(0, keepdims=True)
            scale = np.where(fixed, np.maximum(walls, _WALL_SCALE * scale.max()), scale)
            offset = np.where(fixed, walls - scale, 0)
        return Warp(Affine(0 * ones, ones), "exp", Affine(offset, scale))

    @cached_property
    def modelled(self) -> np.ndarray:
        """The values that the process describes: the outputs, or their logarithm."""
        if not self.logarithmic:
            return self.outputs
        values = self.transform.inverse(self._positive_outputs)
        return np.where(self.grid.fixed[..., None], 0, values)

    @property
    def _positive_outputs(self) -> np.ndarray:
        """Walls and filled gaps need not be positive, and are raised to the least real value."""
        least = np.where(self.counted, self.outputs, np.inf).min(tuple(range(self.grid.ndim + 1)))
        return np.maximum(self.outputs, least)


def _names(
    inputs: Any, outputs: Any, parameters: Any, grid: Domain, input_grid: Domain, read: set[str]
) -> Names:
    """The data's own names. Where inputs and outputs share axes, they take the outputs' order."""
    of_outputs = Labels.of("outputs", outputs, grid, inputs, "outputs" in read)
    if isinstance(parameters, xarray.DataArray) and of_outputs.run in parameters.dims:
        parameters = parameters.transpose(of_outputs.run, ...)
    axes = Labels(of_outputs.run, of_outputs.dims[: grid.ndim], of_outputs.coordinates[: grid.ndim])
    if (
        axes.dims
        and input_grid.ndim == grid.ndim
        and {axes.run, *axes.dims} <= set(getattr(inputs, "dims", ()))
    ):
        inputs = axes.align("inputs", inputs).transpose(axes.run, *axes.dims, ...)
    of_inputs = Labels.of("inputs", inputs, input_grid, outputs, "inputs" in read)
    runs = set(of_inputs.runs(inputs)), set(of_outputs.runs(outputs))
    same_runs = not all(runs) or runs[0] == runs[1]
    return Names(of_inputs, of_outputs, parameter_names(parameters), same_runs)


def _completed(
    inputs: np.ndarray,
    source: InputDomain,
    observed: np.ndarray,
    kept: Any,
    grid: Domain,
    say: Callable[[str], None],
) -> tuple[np.ndarray, InputGaps]:
    """The inputs with their gaps filled, where the layers read them; and how to do that again."""
    given, inside = source.given, np.isfinite(inputs).any((0, -1))
    shared = not source.crosses and grid.same_points(given)
    inside = inside | observed.any((0, -1)) if shared else inside
    if outside := np.sum(~inside):
        where = "input and output" if shared else "input"
        say(f"{outside} points are NaN in every {where}, and lie outside the domain.")
    gaps = InputGaps.of(inputs[kept], inside if outside else None, given)
    dropped = ~kept.reshape(-1, *[1] * (inputs.ndim - 1)) & np.isnan(inputs)
    inputs, filled = gaps.fill(np.where(dropped, gaps.typical, inputs), given, given)
    if filled:
        say(f"Filled {filled} missing values of the inputs by interpolation.")
    return np.asarray(given.interpolate(inputs, source.read_on(grid))), gaps


def _joined(inputs: np.ndarray | None, parameters: np.ndarray | None, grid: Domain) -> np.ndarray:
    """The input functions, with the parameters as further channels."""
    if parameters is None:
        return np.asarray(inputs)
    constant = parameters[:, *[None] * grid.ndim] * np.ones((*grid.shape, 1))
    return constant if inputs is None else np.concatenate([inputs, constant], -1)


def _check_learnable(values: np.ndarray, observed: np.ndarray, grid: Domain) -> None:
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


def _consecutive(inputs: Any, outputs: np.ndarray, say: Callable[[str], None]) -> np.ndarray | None:
    """Groups for pairs that are steps in time, whose neighbours would predict them too well."""
    trajectories = find_trajectories(inputs, outputs)
    if 2 * len(trajectories) > len(inputs) + 1:
        return None
    labels = stretches(trajectories)
    say(
        f"The pairs are consecutive steps in time, and are held out in {len(set(labels))} "
        "stretches. Pass groups= to choose others."
    )
    return labels


def _groups(groups: Any, say: Callable[[str], None], *inputs: Any) -> np.ndarray | None:
    """The user's groups, and those of repeated inputs, which would predict one another."""
    copies = first_copies(*(x for x in inputs if x is not None))
    if groups is None and not copies.any():
        raise ValueError(
            "Every function has the same inputs, so nothing can be learnt of other ones. If "
            "the runs differ in scalars, pass those as parameters=."
        )
    groups = as_groups(groups, len(copies))  # of which some may have been left out
    if repeats := np.sum(copies != np.arange(len(copies))):
        say(f"{repeats} of the {len(copies)} inputs repeat others, and are held out with them.")
    return held_out_groups(groups, copies)
