"""Signals in time: cutting a long record into windows, and which values of a run can teach.

Arrays are `(n, m, channels)`, with time along their second axis.
"""

from dataclasses import replace

import numpy as np

from numpyro_ino.domains.grid import Grid
from numpyro_ino.preprocessing.failed_runs import Pairs
from numpyro_ino.preprocessing.gaps import bridged

# Too few records are cut into about so many windows. Each starts with a share of its record, up to
# so many steps, that the window before it also has: its past.
_WINDOWS, _PAST_SHARE, _LONGEST_PAST = 16, 1 / 8, 512
SHORTEST_RECORD = 64
# Two runs overlap where so many steps in a row are the same.
_SAME_STEPS = 4
# Runs start from rest if their first outputs agree to within this share of the outputs' spread.
_AT_REST = 0.1
# Gaps among the outputs that are fed back may cost all but this share of the values.
_LEAST_KEPT = 0.25


def window_steps(records: int, length: int) -> np.ndarray:
    """The steps `(windows, m)` that each window takes from a record of this `length`."""
    if length < SHORTEST_RECORD:
        raise ValueError(
            f"A record is held out in stretches, for which it needs {SHORTEST_RECORD} steps, but "
            f"has {length}. Give at least four runs, or a longer one."
        )
    count, past = -(-_WINDOWS // records), min(int(_PAST_SHARE * length), _LONGEST_PAST)
    return covering(length, past + -(-(length - past) // count), count)


def covering(length: int, size: int, count: int) -> np.ndarray:
    """The steps of `count` evenly spaced windows of this `size`, from the first to the last."""
    return np.linspace(0, length - size, count).round().astype(int)[:, None] + np.arange(size)


def in_windows(values: np.ndarray | None, steps: np.ndarray) -> np.ndarray | None:
    """Each record's windows in turn. An array without an axis of time is repeated for them."""
    if values is None:
        return None
    if values.ndim < 3 or values.shape[1] == 1:
        return np.repeat(values, len(steps), 0)
    return values[:, steps].reshape(-1, steps.shape[1], values.shape[-1])


def with_length(grid: Grid, size: int) -> Grid:
    """A record with the same start and the same step."""
    axis = grid.axes[0]
    length = axis.spacing * (size - (axis.points == "both"))
    return grid if size == axis.size else Grid.from_axes([replace(axis, size=size, length=length)])


def repeated(pairs: Pairs) -> np.ndarray:
    """True `(n, m)` at the steps that another run also has, after a longer past.

    Windows that were cut from one record repeat each other so.
    """
    values = np.nan_to_num(np.concatenate([pairs.inputs, pairs.outputs], -1))
    count, size, channels = values.shape
    if size < 2 * _SAME_STEPS:
        return np.zeros((count, size), bool)
    weights = np.random.default_rng(0).uniform(1, 2, (_SAME_STEPS, channels))
    units = np.maximum(np.abs(values).max((0, 1)), 1e-300)
    pieces = np.lib.stride_tricks.sliding_window_view(values / units, _SAME_STEPS, 1)
    marks = sum(pieces[:, :, c, k] * weight for (k, c), weight in np.ndenumerate(weights))
    kinds, times = (
        np.unique(marks, return_inverse=True)[1].ravel(),
        np.arange(size - _SAME_STEPS + 1),
    )
    latest = np.zeros(kinds.max() + 1, int)
    np.maximum.at(latest, kinds, np.tile(times, count))
    # Where the outputs stand still or are missing, they repeat without any overlap.
    moving = np.ptp(pieces[:, :, -pairs.outputs.shape[-1] :], axis=-1).any(-1)
    found = (latest[kinds].reshape(count, -1) > times) & moving
    return np.concatenate([found[:, [0] * (_SAME_STEPS - 1)], found], 1)


def rest_state(pairs: Pairs) -> tuple[np.ndarray, np.ndarray] | None:
    """The inputs and the outputs before every run, `(channels,)` each; None if those differ."""
    inputs, _, outputs = pairs
    assert inputs is not None
    if not np.isfinite(first := outputs[:, 0]).any(0).all():
        return None
    # A second difference of white noise has six times its variance.
    rough = np.abs(np.nan_to_num(np.diff(outputs, 2, 1)))
    noise = np.median(rough, (0, 1)) / 0.675 / np.sqrt(6)
    spread = np.nanstd(outputs, (0, 1))
    if np.any(np.nanstd(first, 0) > np.clip(1.5 * noise, _AT_REST * spread, 4 * _AT_REST * spread)):
        return None
    # An input that does not rest with them was zero before, unless it never comes near that.
    spread, mean = inputs.std((0, 1)), inputs.mean((0, 1))
    otherwise = np.where(np.abs(mean) > 3 * spread, mean, 0)
    rests = (inputs[:, 0].std(0) <= _AT_REST * spread) & (otherwise != 0)
    return np.where(rests, inputs[:, 0].mean(0), otherwise), np.nanmean(first, 0)


def instructive(pairs: Pairs, warm_up: int, feedback: int) -> np.ndarray:
    """Which outputs a one-step operator is to learn from.

    Args:
        warm_up: How many steps of each run depend on an unknown past.
        feedback: How many outputs are fed back. The latest of those must have been observed.
    """
    observed = np.isfinite(pairs.outputs)
    times = np.arange(observed.shape[1])
    kept = (~repeated(pairs) & (times >= warm_up))[..., None] & observed
    if not feedback:
        return kept
    whole = observed.all(-1)
    since_gap = times - np.maximum.accumulate(np.where(whole, -feedback - 1, times), 1)
    kept = kept.all(-1)
    needed = np.quantile(since_gap[kept], 1 - _LEAST_KEPT) if kept.any() else 0
    kept &= since_gap >= np.clip(int(needed), 2, feedback + 1)
    return np.broadcast_to(kept[..., None], observed.shape)


def delayed(outputs: np.ndarray) -> np.ndarray:
    """The outputs of one step before, from 0 on. Gaps are bridged by straight lines."""
    return np.pad(bridged(outputs), ((0, 0), (1, 0), (0, 0)))[:, :-1]
