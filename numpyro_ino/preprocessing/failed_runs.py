"""Recognising what a failed run leaves behind: fill values, wild values, and blanks.

Each rule looks for something that a simulator's honest extremes do not do, so that shocks, heavy
tails and runs at rest pass.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas

from numpyro_ino.checks import warn
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.labels.axes import preview
from numpyro_ino.preprocessing.fill_values import find_fill_values, find_sentinels

# A run is wild if it lies this many times further from the median run than any ordinary one does.
_WILD_RATIO = 30
# Among fewer runs than this, or if wild runs are not rare, it takes this ratio.
_FEWEST_RUNS, _BLOWN_UP_RATIO = 5, 1000
# An honest output may grow as this power of its input, or the input as that of its output.
_STEEPEST_POWER, _MOST_EXCUSED = 4, 1e6
# What at most this share of the runs do is rare.
_RARE = 0.2

KEEP_THEM = "If the values are real, pass screen=False."


class Pairs(NamedTuple):
    """Runs in the user's units, with NaN at gaps. Functions are `(n, *shape, channels)`."""

    inputs: np.ndarray | None
    parameters: np.ndarray | None
    outputs: np.ndarray


def without_fill_values(
    name: str, functions: np.ndarray, say: Callable[[str], None], known: np.ndarray | None = None
) -> np.ndarray:
    """The argument `name` with NaN in place of each fill value, such as -9999.

    Args:
        known: Earlier functions, whose values are all real.
    """
    found = find_fill_values(functions, known)
    rest = np.where(found, np.nan, functions)
    # A huge positive input may be meant, as a rigid material's stiffness is.
    signs = (-1, 1) if name == "outputs" else (-1,)
    found |= find_sentinels(rest if known is None else np.r_[rest, known], signs)[: len(rest)]
    if not found.any():
        return functions
    runs = np.flatnonzero(found.reshape(len(found), -1).any(1))
    say(
        f"Took {found.sum()} values of the {name} as missing, in runs {preview(runs)}: they are "
        f"fill values, such as {functions[found][0]:g}. {KEEP_THEM}"
    )
    return np.where(found, np.nan, functions)


def check_runs(
    pairs: Pairs, domain: Domain, first: int = 0, labels: pandas.Index | None = None
) -> None:
    """Refuse runs that blew up or are blank, and warn of weaker signs of a failure.

    Args:
        first: Only the runs from this one on are judged, and they are numbered from 0.
        labels: The user's own for those runs, if there are any.
    """
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of all-NaN slices
        failures = list(_failures(pairs, domain))
        zeros = np.any([_dropped(x, domain) for x in np.moveaxis(pairs.outputs, -1, 0)], axis=0)

    def named(runs: np.ndarray) -> str:
        names = "" if labels is None else f" (labelled {preview(labels[runs])})"
        return f"run{'s' * (len(runs) > 1)} {preview(runs)[1:-1]}{names}"

    for side, failed, reason in failures:
        if (runs := np.flatnonzero(failed[first:])).size:
            raise ValueError(
                f"The {side} of {named(runs)} {reason}, as a failed run's do. {KEEP_THEM} If not, "
                f"leave such runs out, or mark them missing, as in outputs[{runs[0]}] = np.nan."
            )
    if len(zeros) >= _FEWEST_RUNS and (runs := np.flatnonzero(zeros[first:])).size:
        warn(
            f"The outputs of {named(runs)} fall to exactly 0 amid other values, as a failed run's "
            "might. They are used as they are. If they are not real, mark them with np.nan."
        )


def _failures(pairs: Pairs, domain: Domain) -> Iterator[tuple[str, np.ndarray, str]]:
    """For each rule: the side that it looks at, which runs break it, and the rule in words."""
    wild = "hold values far beyond those of any other run"
    kept = np.isfinite(pairs.outputs[:, domain.free]).any((1, 2))
    inputs, parameters = (_channels(x, kept) for x in (pairs.inputs, pairs.parameters))
    outputs = _channels(pairs.outputs[:, domain.free], kept)
    for values in parameters:
        yield "parameters", _is_fill_value(values), "hold a fill value, such as -9999"
    at_rest = _at_rest(inputs)
    for values in outputs:
        flat = _flat(values)
        idle = at_rest | _switched_off(parameters, flat) | _approached(parameters, values, flat)
        yield "outputs", flat & ~idle, "are one value throughout, unlike any other run's"
        yield "outputs", _wild(values, inputs + parameters), wild
    for values in inputs:
        yield "inputs", _wild(values, outputs), wild


def _channels(values: np.ndarray | None, kept: np.ndarray) -> list[np.ndarray]:
    """Each channel as `(n, points)`, with NaN in the runs that are not `kept`."""
    if values is None:
        return []
    values = np.where(kept[:, None, None], values.reshape(len(kept), -1, values.shape[-1]), np.nan)
    return list(np.moveaxis(values, -1, 0))


def _is_fill_value(parameter: np.ndarray) -> np.ndarray:
    """A sweep over orders of magnitude may end at 1e20, so a fill value must be far beyond that."""
    found = find_fill_values(parameter)[:, 0]
    logarithms, rest = np.log(np.abs(parameter[:, 0])), parameter[~found]
    if not (found.any() and np.nanmin(rest * parameter[found][0]) > 0):
        return found
    low, high = np.nanmin(logarithms[~found]), np.nanmax(logarithms[~found])
    return found & (logarithms - high > (high - low) / 2)


def _deviations(values: np.ndarray) -> np.ndarray:
    """Each run's largest distance from the median run, for `values` `(n, points)`."""
    return np.nan_to_num(np.nanmax(np.abs(values - np.nanmedian(values, 0)), 1))


def _wild(values: np.ndarray, other_side: list[np.ndarray]) -> np.ndarray:
    """The runs above a wide gap in the sorted deviations. A heavy tail leaves no such gap.

    A run that also stands out on the `other_side` of the pair is excused, up to a power of that.
    """
    deviations = _deviations(values)
    ranked = np.sort(deviations[np.isfinite(values).any(1)])
    above = np.arange(len(ranked) - 1, 0, -1)  # how many runs lie above each gap
    rare = (above <= max(round(_RARE * len(ranked)), 1)) & (len(ranked) >= _FEWEST_RUNS)
    ratio = np.where(rare, _WILD_RATIO, np.where(2 * above < len(ranked), _BLOWN_UP_RATIO, np.inf))
    # Runs that differ by rounding alone set no scale.
    real = ranked[:-1] > 1e-9 * np.nanmedian(np.nanmax(np.abs(values), 1))
    if not (gaps := np.flatnonzero((ranked[1:] > ratio * ranked[:-1]) & real)).size:
        return np.zeros(len(values), bool)
    excess, ordinary = np.ones(len(values)), deviations <= ranked[gaps[0]]
    for other in map(_deviations, other_side):
        excess = np.fmax(excess, other / np.quantile(other[ordinary], 1 - _RARE))
    allowed = np.minimum(_WILD_RATIO * excess**_STEEPEST_POWER, _MOST_EXCUSED)
    return deviations > allowed * ranked[gaps[0]]


def _flat(values: np.ndarray) -> np.ndarray:
    """A minority of runs that are constant in space, at a level where the others do not linger."""
    ranges = np.nanmax(values, 1) - np.nanmin(values, 1)
    flat = (ranges == 0) & (np.isfinite(values).sum(1) > 3)
    others = ranges[ranges > 0]
    if not 0 < flat.sum() < len(others) or len(others) < _FEWEST_RUNS - 1:
        return np.zeros(len(values), bool)
    lingers = np.isin(values[~flat], np.nanmax(values[flat], 1)).mean() > _RARE
    return flat & (not lingers) & (others.min() > 1e-4 * np.median(others))


def _at_rest(inputs: list[np.ndarray]) -> np.ndarray:
    """Runs with an input that is constant in space where most are not, at a level like theirs."""
    at_rest = np.array(False)
    for values in inputs:
        low, high = np.nanmin(values, 1), np.nanmax(values, 1)
        if 0 < (flat := low == high).mean() < 0.5:
            least, most = np.nanmin(low[~flat]), np.nanmax(high[~flat])
            usual = np.maximum(least - low, high - most) <= _RARE * (most - least)
            at_rest = at_rest | (flat & usual)
    return at_rest


def _switched_off(parameters: list[np.ndarray], flat: np.ndarray) -> np.ndarray:
    """Runs in which a parameter, such as an amplitude, is 0, if all such runs are `flat`."""
    zeros = [values[:, 0] == 0 for values in parameters]
    return np.any([np.zeros_like(flat), *(x for x in zeros if flat[x].all())], axis=0)


def _approached(parameters: list[np.ndarray], values: np.ndarray, flat: np.ndarray) -> np.ndarray:
    """`flat` runs beyond a threshold: the run with the nearest parameters is nearly flat too."""
    approached, others = np.zeros_like(flat), ~flat & np.isfinite(values).any(1)
    if parameters and flat.any():
        ranks = pandas.DataFrame(np.hstack(parameters)).rank().to_numpy()
        for run in np.flatnonzero(flat):
            sizes = np.nanmax(np.abs(values[others] - np.nanmax(values[run])), 1)
            nearest = sizes[np.linalg.norm(ranks[others] - ranks[run], axis=1).argmin()]
            approached[run] = nearest <= min(np.quantile(sizes, _RARE), np.median(sizes) / 2)
    return approached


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
