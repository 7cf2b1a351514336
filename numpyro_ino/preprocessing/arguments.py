"""The arguments of `fit` as arrays: aligned by their labels, checked, and screened."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas

from numpyro_ino.checks import as_inputs, as_outputs, as_parameters, check_counts
from numpyro_ino.distributions.arguments import as_noise
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid, as_grid, in_time
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.labels import Names
from numpyro_ino.labels.dimensions import stacked
from numpyro_ino.labels.groups import as_group_labels
from numpyro_ino.labels.records import as_one_run
from numpyro_ino.labels.runs import Runs, is_default, paired
from numpyro_ino.preprocessing import records
from numpyro_ino.preprocessing.boundaries import as_the_data_show
from numpyro_ino.preprocessing.coordinates import read_domains
from numpyro_ino.preprocessing.failed_runs import Pairs, check_runs, without_fill_values
from numpyro_ino.preprocessing.folds import as_labels
from numpyro_ino.preprocessing.similarity import varying_channels


@dataclass(frozen=True)
class Arguments:
    """Every run that was given, in the outputs' order.

    Attributes:
        pairs: With the inputs on `source.given`.
        noise: The known standard deviation, with the outputs' axes.
        groups, order: `(n,)`, the user's labels as numbers from 0.
        group_labels: `(n,)`, the groups as the user named them.
        labels: The runs' own, if they have any.
        out_channels: None if the outputs came without a channel axis.
    """

    pairs: Pairs
    noise: np.ndarray | None
    groups: np.ndarray | None
    order: np.ndarray | None
    group_labels: np.ndarray | None
    labels: pandas.Index | None
    grid: Domain
    source: InputDomain
    out_channels: int | None
    names: Names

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
        order: Any,
        causal: bool | None,
    ) -> "Arguments":
        """One record along a line is taken for signals, unless `causal` is False."""
        if inputs is None and parameters is None:
            raise ValueError("There is nothing to predict from: give inputs, parameters or both.")
        inputs, outputs = stacked("inputs", inputs), stacked("outputs", outputs)
        if (
            inputs is not None
            and causal is not False
            and _is_one_record(inputs, outputs, grid, causal)
        ):
            inputs, outputs = as_one_run(inputs), as_one_run(outputs)
        inputs, outputs, grid, source, read = read_domains(inputs, outputs, grid, input_grid)
        names = Names.of(inputs, outputs, parameters, grid, source.given, read)
        alone = np.shape(outputs)[:2] == (1, grid.size) and grid.ndim == 1 and inputs is not None
        alone = alone and isinstance(grid, Grid) and grid.boundary[0] != "periodic"
        if causal or (causal is None and alone and not source.crosses):
            check_signals(grid, source, inputs is not None)
            names, source = names.at_times(), InputDomain(grid := in_time(grid))
        elif isinstance(grid, Grid) and grid.is_causal:
            source = source.following(grid, grid := grid.opened())

        # Shapes come first, as transposed data would also have the wrong labels for their runs.
        outputs = names.outputs.read("outputs", outputs, grid)
        shape = np.shape(outputs.values)
        values, observed = (names.outputs.to_grid(x, 1) for x in as_outputs(outputs.values, grid))
        inputs = names.inputs.read("inputs", inputs, source.given)
        if inputs.values is not None:
            functions = as_inputs("inputs", inputs.values, source.given, gaps=True)
            inputs = Runs(names.inputs.to_grid(functions, 1), inputs.labels)
        given, labels = paired(
            outputs=outputs,
            inputs=inputs,
            parameters=names.read_parameters(parameters),
            noise=names.outputs.read_broadcast("noise", noise, grid),
            groups=Runs.of_vector(groups),
            order=Runs.of_vector(order),
        )
        inputs, count = given["inputs"], len(values)
        if inputs is not None:
            check_counts(len(inputs), count)
        if parameters is not None:
            parameters = np.asarray(as_parameters(given["parameters"], count, None)[0])
        if noise is not None:
            noise = as_noise(names.outputs.to_grid(given["noise"]), shape, grid, ~observed)
        return cls(
            Pairs(inputs, parameters, np.where(observed, values, np.nan)),
            noise,
            as_labels("groups", given["groups"], count),
            as_labels("order", given["order"], count),
            None if groups is None else np.array(as_group_labels(given["groups"]), object),
            None if labels is None or is_default(labels) else labels,
            grid,
            source,
            shape[-1] if len(shape) > grid.ndim + 1 else None,
            names,
        )

    def in_windows(self, screen: bool, say: Callable[[str], None]) -> "Arguments":
        """A few records as overlapping windows. No rule for failed runs suits those."""
        inputs, parameters, outputs = self.pairs
        assert inputs is not None
        if screen:
            inputs = without_fill_values("inputs", inputs, say)
            outputs = without_fill_values("outputs", outputs, say)
        steps = records.window_steps(len(outputs), self.grid.size)
        say(f"Each record is held out in {len(steps)} stretches.")
        grid, noise = records.with_length(as_grid(self.grid), steps.shape[1]), self.noise
        if noise is not None and max(noise.shape[:2]) > 1:
            noise = records.in_windows(noise * np.ones((len(outputs), 1, 1)), steps)
        pairs = Pairs._make(records.in_windows(x, steps) for x in (inputs, parameters, outputs))
        check_learnable(pairs.outputs, grid)
        unused: Any = dict.fromkeys(("groups", "order", "group_labels", "labels"))
        names, source = self.names.moved(self.grid, grid), InputDomain(grid)
        return replace(
            self, pairs=pairs, noise=noise, grid=grid, source=source, names=names, **unused
        )

    def screened(self, say: Callable[[str], None]) -> "Arguments":
        """With gaps for fill values, and the boundary that the outputs have. `say` is told of both.

        Raises:
            ValueError: If a run blew up or is blank.
        """
        inputs, parameters, outputs = self.pairs
        outputs = without_fill_values("outputs", outputs, say)
        inputs = inputs if inputs is None else without_fill_values("inputs", inputs, say)
        check_runs(pairs := Pairs(inputs, parameters, outputs), self.grid, labels=self.labels)
        check_learnable(outputs, self.grid)
        kept = np.isfinite(outputs[:, self.grid.free]).any((1, 2))
        grid = as_the_data_show(self.grid, outputs[kept], say)
        return replace(self, pairs=pairs, grid=grid, source=self.source.following(self.grid, grid))


def check_signals(grid: Domain, source: InputDomain, has_inputs: bool) -> None:
    """Refuse data that are not signals on one even axis of time."""
    in_time(grid)
    if grid.ndim != 1 or not has_inputs or not grid.same_nodes(source.given):
        raise ValueError(
            "Signals need input and output functions at the same times, on a Grid of one axis. "
            "Give several as channels. For a field in space and time, use CausalConv(axis=)."
        )


def _is_one_record(inputs: Any, outputs: Any, grid: Any, causal: bool | None) -> bool:
    """Whether `outputs` lack an axis of runs. A table is one record only if that is asked for."""
    shape = np.shape(outputs)
    if grid is ...:
        if causal:
            return len(shape) == 1 or isinstance(outputs, pandas.DataFrame)
        return len(shape) == 1 and not _are_functions(inputs, outputs)
    if not (isinstance(grid, Grid) and shape[:1] == grid.shape):
        return False
    return len(shape) == 1 or (bool(causal) and len(shape) == 2 and shape[1] != shape[0])


def _are_functions(inputs: Any, outputs: Any) -> bool:
    """Whether the inputs have an axis with numbers or dates, which the scalar outputs lack."""
    if isinstance(inputs, pandas.DataFrame):
        axes = [inputs.columns]
    else:
        own = getattr(outputs, "dims", ())
        axes = [x for dim, x in getattr(inputs, "indexes", {}).items() if dim not in own]
    names = ("string", "categorical")
    return np.ndim(inputs) > 2 or any(x.inferred_type not in names for x in axes)


def check_learnable(outputs: np.ndarray, grid: Domain) -> None:
    """Refuse outputs, with NaN at gaps, that are too few or do not vary."""
    values = outputs[:, grid.free]
    values = values[np.isfinite(values).any((1, 2))]
    if len(values) < 2:
        raise ValueError(
            f"fit needs at least two training functions with outputs, but has {len(values)}: it "
            "sets its error bars by holding some out. For one function, use InfiniteNO.condition. "
            'For one long record in time, give its Grid boundary="open".'
        )
    if not (seen := np.isfinite(values).any((0, 1))).all():
        raise ValueError(f"Output channel {seen.argmin()} is NaN throughout. Leave it out.")
    highest = np.nan_to_num(np.fmax.reduce(values))
    if not varying_channels(np.where(np.isfinite(values), values, highest)).any():
        raise ValueError(
            "The outputs are constant: every function has the same values, so there is no operator "
            "to learn. Check that the right array was passed, with the functions along axis 0."
        )
