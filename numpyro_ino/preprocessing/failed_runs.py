"""Recognising what a failed run leaves behind: fill values, wild values, and zeros.

Each rule looks for something that a simulator's honest extremes do not do, so that shocks, heavy
tails and runs at rest pass.
"""

import warnings
from collections.abc import Iterator

import numpy as np

from numpyro_ino.checks import warn
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.mesh.mesh import Mesh

# What simulators, loggers and netCDF write in place of a value.
_FILL_VALUES = (-999.9, -999, 999, -9999, 9999, -99999, 99999, -32767, -32768, 1e20, 1e30, 9.969e36)
# A run is wild if it lies this many times further from the median run than any ordinary one does.
_WILD_RATIO = 30
# Fewer runs than this do not show what is ordinary.
_FEWEST_RUNS = 5
# What more than this share of the runs do is ordinary.
_RARE = 0.2
_MOST_NAMED = 10


def warn_of_failed_runs(
    outputs: np.ndarray, inputs: np.ndarray | None, domain: Domain, first: int = 0
) -> None:
    """Warn of runs whose values look like the marks of a failure.

    Args:
        outputs: `(n, *domain.shape, channels)`, with NaN where a value is missing.
        inputs: `(n, ..., channels)`. An extreme input excuses an extreme output.
        first: Only the runs from this one on are judged, and they are numbered from 0.
    """
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of all-NaN slices
        found = [("outputs", *each) for each in _suspect_outputs(outputs, inputs, domain)]
        if inputs is not None:
            found += [("inputs", *each) for each in _suspect_inputs(inputs, outputs)]
    named = np.arange(len(outputs)) < first
    for side, runs, reason in found:
        if not (new := np.flatnonzero(runs & ~named) - first).size:
            continue
        named |= runs
        listed = ", ".join(map(str, new[:_MOST_NAMED])) + ", ..." * (len(new) > _MOST_NAMED)
        remedy = "mark those values missing with NaN"
        remedy += f", as in outputs[{new[0]}] = np.nan for a whole run"
        if side == "inputs":
            remedy = f"mark the run missing with outputs[{new[0]}] = np.nan, or leave it out"
        warn(
            f"The {side} of run{'s' * (len(new) > 1)} {listed} {reason}, as a failed run's might. "
            f"They are used as they are, and can spoil every prediction. If they are not real, "
            f"{remedy}."
        )


def _suspect_outputs(
    outputs: np.ndarray, inputs: np.ndarray | None, domain: Domain
) -> Iterator[tuple[np.ndarray, str]]:
    """Which runs break each rule, and the rule in words."""
    for channel in np.moveaxis(outputs, -1, 0):
        values = channel[:, domain.free]
        yield from _fill_values(values)
        if len(values) < _FEWEST_RUNS:
            continue
        yield _wild(values) & ~_extreme(inputs), "hold values far beyond those of any other run"
        yield _flat(values) & ~_at_rest(inputs), "are one value throughout, unlike any other run's"
        yield _dropped(channel, domain), "fall to exactly 0 amid other values"


def _suspect_inputs(inputs: np.ndarray, outputs: np.ndarray) -> Iterator[tuple[np.ndarray, str]]:
    for values in np.moveaxis(inputs.reshape(len(inputs), -1, inputs.shape[-1]), -1, 0):
        yield from _fill_values(values)
        if len(values) >= _FEWEST_RUNS:
            yield (
                _wild(values) & ~_extreme(outputs),
                "hold values far beyond those of any other run",
            )


def _fill_values(values: np.ndarray) -> Iterator[tuple[np.ndarray, str]]:
    """Runs `(n, points)` that hold a common fill value, well outside the range of the rest."""
    marks = {fill: np.abs(values - fill) <= 1e-4 * abs(fill) for fill in _FILL_VALUES}
    rest = np.where(np.any(list(marks.values()), axis=0), np.nan, values)
    low, high = np.nanmin(rest), np.nanmax(rest)
    for fill, marked in marks.items():
        if marked.any() and max(low - fill, fill - high) > (high - low) / 2 > 0:
            yield marked.any(1), f"hold the common fill value {fill:g}"


def _deviations(values: np.ndarray) -> np.ndarray:
    """Each run's largest distance from the median run, for `values` `(n, points)`."""
    return np.nan_to_num(np.nanmax(np.abs(values - np.nanmedian(values, 0)), 1))


def _wild(values: np.ndarray) -> np.ndarray:
    """The few runs above a wide gap in the sorted deviations. A heavy tail leaves no such gap."""
    deviations = _deviations(values)
    top = np.sort(deviations)[-max(round(_RARE * len(values)), 1) - 1 :]
    gaps = np.flatnonzero((top[1:] > _WILD_RATIO * top[:-1]) & (top[:-1] > 0))
    return deviations > (top[gaps[0]] if gaps.size else np.inf)


def _extreme(functions: np.ndarray | None) -> np.ndarray:
    """Runs that stand out on the other side of the pair too, but by no absurd factor."""
    if functions is None:
        return np.array(False)
    extreme = np.zeros(len(functions), bool)
    for channel in np.moveaxis(functions, -1, 0):
        deviations = _deviations(channel.reshape(len(channel), -1))
        ordinary = np.quantile(deviations, 1 - _RARE)
        extreme |= (2 * ordinary < deviations) & (deviations < 1e6 * ordinary)
    return extreme


def _flat(values: np.ndarray) -> np.ndarray:
    """Rare runs that are constant in space, at a level at which the others do not linger."""
    ranges = np.nanmax(values, 1) - np.nanmin(values, 1)
    flat = (ranges == 0) & (np.isfinite(values).sum(1) > 3)
    others = ranges[ranges > 0]
    if not 0 < flat.sum() <= max(_RARE * len(values), 1) or not others.size:
        return np.zeros(len(values), bool)
    lingers = np.isin(values[~flat], np.nanmax(values[flat], 1)).mean() > _RARE
    return flat & (not lingers) & (others.min() > 1e-4 * np.median(others))


def _at_rest(inputs: np.ndarray | None) -> np.ndarray:
    """Runs with an input function that is constant in space, where most are not."""
    if inputs is None:
        return np.array(False)
    flat = np.ptp(inputs.reshape(len(inputs), -1, inputs.shape[-1]), axis=1) == 0
    return (flat & (flat.mean(0) < 0.5)).any(1)


def _dropped(channel: np.ndarray, domain: Domain) -> np.ndarray:
    """Runs with a lone zero that breaks a smooth function, in data that seldom repeat a value."""
    zeros = (channel == 0) & domain.free
    with_zeros = zeros.reshape(len(zeros), -1).any(1)
    seen = channel[:, domain.free][np.isfinite(channel[:, domain.free])]
    rare = 0 < with_zeros.sum() <= max(_RARE * len(channel), 1)
    if not rare or len(np.unique(seen)) < 0.9 * seen.size:
        return np.zeros(len(channel), bool)
    for before, after in _surroundings(channel, domain):
        zeros &= (before * after > 0) & (np.abs(before - after) < np.abs(before + after) / 2)
    return zeros.reshape(len(zeros), -1).any(1)


def _surroundings(channel: np.ndarray, domain: Domain) -> Iterator[tuple[np.ndarray, ...]]:
    """Each node's two neighbours along each axis; on a mesh, its least and its greatest."""
    if not isinstance(domain, Mesh):
        for position in 1 + np.flatnonzero(np.array(domain.shape) > 3):
            yield tuple(np.roll(channel, side, position) for side in (1, -1))
        return
    own, other = np.c_[domain.geometry.edges, domain.geometry.edges[::-1]]
    least, greatest = np.full((2, *channel.T.shape), np.nan)
    np.fmin.at(least, own, channel.T[other])
    np.fmax.at(greatest, own, channel.T[other])
    yield least.T, greatest.T
