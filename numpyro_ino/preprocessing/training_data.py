"""Training runs, checked and ready for a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import EllipsisType
from typing import Any

import numpy as np
import pandas
from jax.typing import ArrayLike

from numpyro_ino.domains.action import Action
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.domains.symmetry import Group, Symmetry
from numpyro_ino.labels.groups import Label
from numpyro_ino.precision import in_float64
from numpyro_ino.preprocessing import records
from numpyro_ino.preprocessing.arguments import Arguments, check_learnable, check_signals
from numpyro_ino.preprocessing.failed_runs import Pairs
from numpyro_ino.preprocessing.folds import FOLDS, Folds
from numpyro_ino.preprocessing.gaps import completed
from numpyro_ino.preprocessing.input_gaps import InputGaps
from numpyro_ino.preprocessing.layout import Layout
from numpyro_ino.preprocessing.similarity import first_copies, held_out_groups, varying_channels


@dataclass(frozen=True, eq=False, repr=False)
class TrainingData:
    """Runs as `fit` works on them. Build it with `from_arrays`.

    `Standardisation`, `Logarithm` and `Stage` each derive new data from it, and `priors.model`
    makes a NumPyro model of it.

    Attributes:
        inputs: `(n, *shape, channels)`, with no gaps, on the outputs' grid unless they have a
            domain of their own; or None.
        parameters: `(n, p)`, or None.
        values: The outputs, `(n, *grid.shape, channels)`, with their gaps interpolated.
        observed: False at those gaps.
        noise: Its standard deviation, if it is known. It broadcasts against `values`.
        symmetries: Those that the operator is taken to have.
        slope_unit: As the priors take it, once the outputs have been scaled point by point.
        notes: What was changed on the way.
        groups: Each run's label, if there were any: what a prior's `groups` takes.

    Examples:
        >>> import numpyro_ino as ino
        >>> TrainingData.from_arrays(*ino.datasets.burgers(24, points=16)).outputs.shape
        (24, 16)
    """

    inputs: np.ndarray | None
    parameters: np.ndarray | None
    values: np.ndarray
    observed: np.ndarray
    noise: np.ndarray | None
    layout: Layout
    folds: Folds
    run_labels: pandas.Index | None = None
    symmetries: tuple[Symmetry, ...] = ()
    slope_unit: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    groups: tuple[Label, ...] | None = None

    @classmethod
    @in_float64
    def from_arrays(
        cls,
        inputs: ArrayLike | None,
        outputs: ArrayLike,
        grid: Domain | EllipsisType | None = ...,
        *,
        parameters: ArrayLike | None = None,
        noise: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        order: ArrayLike | None = None,
        input_grid: Domain | None = None,
        symmetries: Sequence[Symmetry] = (),
        screen: bool = True,
        causal: bool | str = "auto",
    ) -> "TrainingData":
        """From the arguments that `fit` takes under these names.

        It aligns labels, screens for failed runs and false boundaries, drops runs without outputs,
        fills gaps, and groups the runs whose inputs repeat. It does not test the `symmetries`.
        Fewer than four signals are cut into overlapping windows, which are then the runs.
        """
        notes: list[str] = []
        if not (isinstance(causal, bool | np.bool_) or causal == "auto"):
            raise ValueError(f'causal must be True, False or "auto", not {causal!r}.')
        details = parameters, noise, groups, order, None if causal == "auto" else bool(causal)
        given = Arguments.of(inputs, outputs, grid, input_grid, *details)
        whole = None
        if given.grid.is_causal and (count := len(given.pairs.outputs)) < FOLDS:
            whole = Layout(given.grid, given.source, given.out_channels, given.names), count
            given = given.in_windows(screen, notes.append)
        elif screen:
            given = given.screened(notes.append)
        else:
            check_learnable(given.pairs.outputs, given.grid)
        (functions, scalars, values), domain, source = given.pairs, given.grid, given.source
        observed, gaps = np.isfinite(values), None
        kept = observed[:, domain.free].any((1, 2)) | (whole is not None)
        if functions is not None:
            functions, gaps = _completed(functions, source, observed, kept, domain, notes.append)
        if not kept.all():
            notes.append(f"Left out {np.sum(~kept)} functions whose outputs are all missing.")

        def of_kept(array: Any) -> Any:
            return array if array is None or len(array) < len(kept) else array[kept]

        pairs = Pairs(*map(of_kept, (functions, scalars, values)))
        _check_inputs_differ(pairs, groups)
        folds = Folds.of(pairs, of_kept(given.groups), of_kept(given.order), notes.append)
        if folds.count < 2:
            raise ValueError("groups needs at least two labels, so that one can be held out.")
        data = cls(
            pairs.inputs,
            pairs.parameters,
            completed(np.nan_to_num(pairs.outputs), observed[kept], domain),
            observed[kept],
            of_kept(given.noise),
            Layout(domain, source, given.out_channels, given.names, gaps, True, whole),
            folds,
            of_kept(given.labels),
            notes=tuple(notes),
            groups=None if given.group_labels is None else tuple(of_kept(given.group_labels)),
        )
        return data.with_symmetries(tuple(symmetries))

    @property
    def grid(self) -> Domain:
        """That of the outputs."""
        return self.layout.domain

    @property
    def outputs(self) -> np.ndarray:
        """`values` with NaN at the gaps, and an axis of channels only if they came with one."""
        outputs = np.where(self.observed, self.values, np.nan)
        return outputs if self.layout.out_channels else outputs[..., 0]

    @property
    def counted(self) -> np.ndarray:
        """Which `values` are observed, and not set by the boundary."""
        return np.asarray(self.observed & self.grid.free[..., None])

    @cached_property
    def scored(self) -> np.ndarray:
        """Those `counted` values that no other run has too, as windows of one record do."""
        if not (self.on_one_domain and self.grid.ndim == 1 and isinstance(self.grid, Grid)):
            return self.counted
        if self.grid.boundary == ("periodic",):
            return self.counted
        return np.asarray(self.counted & ~records.repeated(self.pairs)[..., None])

    @property
    def pairs(self) -> Pairs:
        """The runs, with NaN at the gaps."""
        return Pairs(self.inputs, self.parameters, np.where(self.observed, self.values, np.nan))

    @property
    def varying(self) -> np.ndarray:
        """Which output channels differ between functions."""
        return varying_channels(self.values[:, self.grid.free])

    @property
    def on_one_domain(self) -> bool:
        """Whether there are input functions, and they lie where the outputs do."""
        return self.inputs is not None and bool(self.grid.ndim) and not self.layout.source.crosses

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return "\n".join([f"TrainingData of {len(self)} runs on {self.grid}.", *self.notes])

    def in_time(self) -> "TrainingData":
        """The same runs as signals, so that a surrogate of them takes records of any length."""
        if self.grid.is_causal:
            return self
        check_signals(self.grid, self.layout.source, self.inputs is not None)
        return replace(self, layout=self.layout.in_time())

    def with_symmetries(self, symmetries: tuple[Symmetry, ...]) -> "TrainingData":
        """With these symmetries. Runs that are images of one another are held out together."""
        if not symmetries:
            return self
        group = Group(symmetries)
        Action.on(self.grid).check(group)
        Action.on(self.layout.read_on).check(group)
        group.check_channels("inputs", 0 if self.inputs is None else self.inputs.shape[-1])
        group.check_channels("outputs", self.values.shape[-1])
        data = replace(self, symmetries=symmetries)
        if self.inputs is None:
            return data
        arrays = [data.images(self.inputs, "inputs")]
        if self.parameters is not None:
            arrays.append(np.tile(self.parameters, (group.order, 1)))
        copies = first_copies(*arrays).reshape(-1, len(self)) % len(self)
        groups = held_out_groups(self.folds.groups, copies.min(0))
        return replace(data, folds=replace(self.folds, groups=groups))

    def images(self, functions: np.ndarray, side: str) -> np.ndarray:
        """`"inputs"` or `"outputs"` moved by each element of the group, one after another."""
        domain = self.layout.read_on if side == "inputs" else self.grid
        return images(functions, domain, self.symmetries, side)


def images(functions: Any, domain: Domain, symmetries: tuple[Symmetry, ...], side: str) -> Any:
    """As `TrainingData.images`, on any `domain`."""
    if not symmetries:
        return functions * 1
    action, elements = Action.on(domain), Group(symmetries).elements
    return np.concatenate([action.apply(g, functions) * getattr(g, side) for g in elements])


def _check_inputs_differ(pairs: Pairs, groups: Any) -> None:
    if groups is None and not first_copies(*(x for x in pairs[:2] if x is not None)).any():
        raise ValueError(
            "Every function has the same inputs, so nothing can be learnt of other ones. If "
            "the runs differ in scalars, pass those as parameters=."
        )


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
    if outside := np.sum(~inside) * (not grid.is_causal):
        where = "input and output" if shared else "input"
        say(f"{outside} points are NaN in every {where}, and lie outside the domain.")
    gaps = InputGaps.of(inputs[kept], inside if outside else None, given)
    dropped = ~kept.reshape(-1, *[1] * (inputs.ndim - 1)) & np.isnan(inputs)
    inputs, filled = gaps.fill(np.where(dropped, gaps.typical, inputs), given, given)
    if filled is not None:
        how = "with the last value before each" if gaps.causal else "by interpolation"
        say(f"Filled {filled.sum()} missing values of the inputs {how}.")
    return np.asarray(given.interpolate(inputs, source.read_on(grid))), gaps
