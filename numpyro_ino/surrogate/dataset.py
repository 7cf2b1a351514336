"""The arrays given to `fit`: checked, and standardised."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas

from numpyro_ino.distributions.transforms import Affine, Transform, Warp
from numpyro_ino.domains.action import Action, first_points_on_walls
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import as_grid
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.domains.symmetry import Group, Symmetry
from numpyro_ino.labels import Names
from numpyro_ino.preprocessing.few_runs import for_few_examples
from numpyro_ino.preprocessing.gaps import complete_outputs
from numpyro_ino.preprocessing.input_gaps import InputGaps
from numpyro_ino.preprocessing.similarity import (
    as_groups,
    find_trajectories,
    first_copies,
    held_out_groups,
    stretches,
    varying_channels,
)
from numpyro_ino.preprocessing.training_data import TrainingData, check_learnable
from numpyro_ino.preprocessing.units import Stage

# Under the logarithm, a wall that is not positive gets this share of the outputs' size as a scale.
_WALL_SCALE = 1e-12
# One that varies gets at least this many times its spread, so that its band is nearly symmetric.
_WALL_SPREADS = 30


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
        run_labels: The user's own for the runs that were kept, if there are any.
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
    run_labels: pandas.Index | None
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
        screen: bool = True,
    ) -> "Dataset":
        """From the arguments of `fit`. `say` takes a note of each change.

        It aligns labels, checks shapes, screens for failed runs and false boundaries, drops runs
        without outputs, fills gaps, and groups the runs whose inputs repeat.
        """
        given = TrainingData.of(inputs, outputs, grid, input_grid, parameters, noise, groups)
        if screen:
            given = given.screened(say)
        else:
            check_learnable(given.pairs.outputs, given.grid)
        (inputs, parameters, outputs), grid, source = given.pairs, given.grid, given.source
        observed, input_gaps = np.isfinite(outputs), None
        kept = observed[:, grid.free].any((1, 2))
        if inputs is not None:
            inputs, input_gaps = _completed(inputs, source, observed, kept, grid, say)
        if not kept.all():
            say(f"Left out {np.sum(~kept)} functions whose outputs are all missing.")
        outputs, observed = outputs[kept], observed[kept]
        inputs, parameters, noise, groups = (
            x if x is None or len(x) < len(kept) else np.asarray(x)[kept]
            for x in (inputs, parameters, given.noise, given.groups)
        )
        if groups is None and not source.crosses and np.shape(inputs) == outputs.shape:
            groups = _consecutive(inputs, outputs, say)
        return cls(
            inputs,
            parameters,
            complete_outputs(np.nan_to_num(outputs), observed, grid),
            observed,
            noise,
            _groups(groups, say, inputs, parameters),
            grid,
            source,
            input_gaps,
            given.out_channels,
            given.names,
            None if given.labels is None else given.labels[kept],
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
            least = np.maximum(_WALL_SCALE * scale.max(), _WALL_SPREADS * self._spread_on_walls)
            scale = np.where(fixed, np.maximum(walls, least), scale)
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
    def wall_spread(self) -> np.ndarray | None:
        """The standard deviation of a new run's `modelled` values at the fixed nodes, if any."""
        if not (spread := self._spread_on_walls).any():
            return None
        return spread / np.exp(self.transform.log_slope(0 * spread))

    @cached_property
    def _spread_on_walls(self) -> np.ndarray:
        """That of the outputs, `(1, *grid.shape, channels)`. It is 0 at all other nodes."""
        spread, fixed, count = np.zeros_like(self.outputs[:1]), self.grid.fixed, len(self.outputs)
        if fixed.any():
            walls = self.images(self.outputs, "outputs")[:, fixed]
            seen = np.maximum(self.observed[:, fixed].mean((0, 1)), 1 / count)  # gaps hold the mean
            own = for_few_examples(count, count) * np.sqrt(walls.var(0) / seen)
            rounding = 8 * np.finfo(float).eps * np.abs(self.outputs).max()
            spread[:, fixed] = np.where(np.ptp(walls, axis=0) > rounding, own, 0)
        return spread

    @property
    def _positive_outputs(self) -> np.ndarray:
        """Walls and filled gaps need not be positive, and are raised to the least real value."""
        least = np.where(self.counted, self.outputs, np.inf).min(tuple(range(self.grid.ndim + 1)))
        return np.maximum(self.outputs, least)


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
    if filled is not None:
        say(f"Filled {filled.sum()} missing values of the inputs by interpolation.")
    return np.asarray(given.interpolate(inputs, source.read_on(grid))), gaps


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
