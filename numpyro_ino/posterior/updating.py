"""Checking further training runs, and joining them to the old ones."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas

from numpyro_ino.checks import as_outputs, check_channels, check_counts
from numpyro_ino.distributions.arguments import (
    Details,
    as_loc,
    as_noise,
    as_scale,
    check_takes_scale,
    for_each_draw,
    require_own,
)
from numpyro_ino.distributions.new_inputs import as_batch
from numpyro_ino.distributions.query import Query
from numpyro_ino.kernels.residual import Residuals
from numpyro_ino.labels.axes import preview
from numpyro_ino.labels.records import like_training
from numpyro_ino.posterior.new_runs import NewRuns, TrainingInputs
from numpyro_ino.predictors.base import Predictor, Training
from numpyro_ino.preprocessing import records
from numpyro_ino.preprocessing.failed_runs import Pairs, check_runs, without_fill_values
from numpyro_ino.preprocessing.folds import Folds, as_labels

# A value that was constant may move by this share of its size, as text keeps about six digits, and
# by this many of the standard deviations that the surrogate allows it.
_ROUNDING, _FURTHEST = 1e-5, 10


def in_windows(training: TrainingInputs, inputs: Any, outputs: Any, parameters: Any) -> tuple:
    """New signals as runs of the training length. Those that are such runs stay as they are."""
    assert training.examples is not None
    layout, size, channels = (
        training.layout,
        training.layout.domain.size,
        training.examples.shape[-1],
    )
    inputs = like_training(inputs, layout.names.inputs)
    own = layout.for_record(inputs, None, channels)
    if own.domain == layout.domain and own.names == layout.names:
        return inputs, outputs, parameters
    if (length := own.domain.size) < size:
        raise ValueError(
            f"The new record has {length} steps, but the training runs have {size}. Extend it to "
            "that length, with NaN for the outputs."
        )
    arrays = []
    for name, given, labels in (
        ("inputs", inputs, own.names.inputs),
        ("outputs", outputs, own.names.outputs),
    ):
        values = labels.read(name, like_training(given, labels), own.domain).values
        arrays.append(labels.to_grid(as_batch(values, own.domain, None, True, name)[0], 1))
    steps = records.covering(length, size, -(-2 * (length - size) // size) + 1)
    functions, values = (records.in_windows(x, steps) for x in arrays)
    if parameters is not None and np.ndim(parameters) == 2:
        parameters = pandas.DataFrame(parameters).iloc[
            np.repeat(range(len(parameters)), len(steps))
        ]
        parameters = parameters.reset_index(drop=True)
    names = layout.names
    assert functions is not None
    assert values is not None
    functions = names.inputs.to_user(
        functions if functions.shape[-1] > 1 or len(names.inputs.dims) > 1 else functions[..., 0]
    )
    return (
        functions,
        names.outputs.to_user(values if layout.out_channels else values[..., 0]),
        parameters,
    )


def new_outputs(outputs: Any, runs: NewRuns) -> np.ndarray:
    """The outputs of these `runs`, `(n, *domain.shape, channels)` with NaN at gaps."""
    layout = runs.training.layout
    values, observed = as_outputs(outputs[None] if runs.single else outputs, layout.domain)
    check_channels("outputs", values.shape[-1], layout.out_channels or 1)
    check_counts(len(runs.scalars if runs.functions is None else runs.functions), len(values))
    return np.where(observed, values, np.nan)


def screened(
    outputs: np.ndarray, runs: NewRuns, old: Training, say: Callable[[str], None]
) -> np.ndarray:
    """New `outputs` without fill values. It refuses failed runs, judged by the `old` ones."""
    known = np.where(old.observed, old.outputs, np.nan)
    outputs = without_fill_values("outputs", outputs, say, known)
    both = _joined(Pairs(old.functions, old.scalars, known), runs, outputs)
    check_runs(both, old.domain, len(known), runs.labels)
    return outputs


def check_still_constant(outputs: np.ndarray, predictor: Predictor, old: Training) -> None:
    """Refuse new `outputs` that vary where the surrogate predicts a constant, and cannot learn."""
    part = predictor.components(old.request(np.arange(1)))[0]
    if part.units is None:
        return
    known, domain, space = old.outputs, old.domain, tuple(range(1, outputs.ndim - 1))
    slope = np.exp(part.transform.log_slope(np.nan_to_num(part.transform.inverse(known[:1]))))
    rounding = _ROUNDING * np.abs(known).max((0, *space))
    squares = np.nan_to_num(outputs - known[:1]) ** 2
    constant = (np.ptp(known, axis=0) <= rounding) & old.observed.any(0)
    unit = slope * part.units.scale
    if (moved := constant & (squares > rounding**2 + (_FURTHEST * unit) ** 2)).any():
        run, *_, channel = np.argwhere(moved)[0]
        raise ValueError(
            f"Output channel {channel} was the same in every training run, at points where new run "
            f"{run} differs. An update infers nothing again, so call fit with all the runs."
        )
    if domain.fixed.any():
        spread = slope * (0 if part.unlearnt_spread is None else part.unlearnt_spread)
        allowed = rounding**2 + _FURTHEST**2 * np.mean(spread[:, domain.fixed] ** 2, 1)
        if (moved := squares[:, domain.fixed].mean(1) > allowed).any():
            raise ValueError(
                f"The outputs of new run {moved.any(1).argmax()} differ on the walls or fixed "
                "nodes from the values that the training runs share. An update infers nothing "
                "again, so call fit with all the runs."
            )


def check_one_loc(loc: Any, predictor: Predictor) -> None:
    """Refuse a `loc` that depends on the draws, if several operators have draws of their own."""
    if callable(loc) and len(predictor.leaves(earlier=True)) > 1:
        raise ValueError(
            "The members of this posterior have different draws, so update cannot take loc as a "
            "function of them. Update each member, and combine them again."
        )


def check_inputs_suffice(query: Query) -> None:
    """Refuse runs whose filled inputs leave their outputs less certain than the bands allow."""
    if query.columns is None:
        return
    parts = replace(query, columns=None).chunks(_variance, joint=False, width=1, draws=np.arange(1))
    allowed = np.concatenate([x[0] for x in parts])
    added, allowed = (x.reshape(len(x), -1).sum(1) for x in (np.square(query.columns), allowed))
    if (runs := np.flatnonzero(added > allowed)).size:
        raise ValueError(
            f"The inputs of new runs {preview(runs)} have gaps or fill values. The error of "
            "filling those exceeds the surrogate's own, and an update would learn it as true. "
            "Leave those runs out, or call fit with all the runs, which allows for it."
        )


def _variance(gaussian: Any, *_: Any) -> Any:
    return gaussian.variance


def with_more_runs(
    old: Training, runs: NewRuns, outputs: np.ndarray, predictor: Predictor, details: Details
) -> Training:
    """`old`, and then `runs` with their `outputs` and their `details`."""
    layout, observed = runs.training.layout, np.isfinite(outputs)
    loc, noise, scale, groups, *_ = details
    for process in (leaf.ensemble.abstract_process for leaf in predictor.leaves(earlier=True)):
        require_own("loc", loc, process.own_loc, "update")
        require_own("noise", noise, process.noise, "update")
        check_takes_scale(scale, process.units, "update")
    domain, inside = layout.domain, layout.inside(layout.domain)
    shape = outputs.shape if layout.out_channels else outputs.shape[:-1]
    counted = observed & (domain.free if inside is None else domain.free & inside)[..., None]
    functions, scalars, values = _joined(
        Pairs(old.functions, old.scalars, old.outputs), runs, outputs
    )
    return Training(
        *(functions, scalars, values, np.concatenate([old.observed, counted]), old.on, domain),
        loc=for_each_draw(lambda x: as_loc(x, shape, domain), loc),
        noise=for_each_draw(lambda x: as_noise(x, shape, domain, ~observed), noise),
        scale=for_each_draw(lambda x: as_scale(x, shape, domain), scale),
        groups=[groups] if groups is not None and runs.single and not np.ndim(groups) else groups,
    )


def more_folds(folds: Folds, training: Training, residual: Residuals | None) -> Folds:
    """The `folds` for the further runs of `training`.

    If the groups of a `residual` were held out together, a run that joins one is held out with it.
    """
    groups, added = training.groups, len(training.outputs) - len(folds.groups)
    if groups is None or residual is None or not residual.shared:
        return folds.extended(training.pairs, as_labels("groups", groups, added, False))
    before, new = residual.shared[0].groups[0], residual.read_groups(groups, added)[0][:, 0]
    fold_of = dict(zip(before.tolist(), folds.groups.tolist(), strict=True))
    if any(fold_of.get(x, fold) != fold for x, fold in zip(before, folds.groups, strict=True)):
        return folds.extended(training.pairs)
    last = int(folds.groups.max())
    joined = [fold_of.setdefault(x, last + 1 + len(fold_of)) for x in new.tolist()]
    return folds.extended(training.pairs, np.array(joined) - last - 1)


def _joined(old: Pairs, runs: NewRuns, outputs: np.ndarray) -> Pairs:
    parts: Any = zip(old, (runs.interpolated(), runs.scalars, outputs), strict=True)
    return Pairs._make(x if x is None else np.concatenate([x, new]) for x, new in parts)
