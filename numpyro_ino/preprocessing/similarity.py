"""How inputs lie among the training ones: which repeat another, and which are far outside."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from numpyro_ino.checks import warn
from numpyro_ino.domains.base import Domain

_FLOAT32 = float(np.finfo(np.float32).eps)
# Inputs closer than this share of their spread are one input, saved twice.
_REPEAT_DISTANCE = 1e-3
# An output is another pair's input if they differ by less than this share of its own step.
_SAME_STATE = 1e-2
# Pairs that join up are held out in at least this many stretches.
_FEWEST_STRETCHES = 8
# A channel that was constant may differ by this share of its size: text keeps about six digits.
_ROUNDING = 1e-5
# A new input is warned of at this many times the furthest training input's distance.
FAR = 2.0
# Fewer training inputs do not show how far ordinary ones reach.
_FEWEST_INPUTS = 5


def varying_channels(values: np.ndarray) -> np.ndarray:
    """For each channel of `(n, ..., channels)`, whether the functions differ beyond rounding.

    One function that was saved both in float64 and in float32 does not differ from itself.
    """
    values = values.reshape(len(values), -1, values.shape[-1])
    low, high, size = values.min(0), values.max(0), np.abs(values).max((0, 1))
    with np.errstate(over="ignore"):
        rounded = [x.astype(np.float32) for x in (low, high)]
    two_types = ((low == rounded[1]) | (high == rounded[0])) & (rounded[0] == rounded[1])
    two_types &= ((values == low) | (values == high)).all(0)
    return ((high - low > 8 * np.finfo(float).eps * size) & ~two_types).any(0)


def first_copies(*arrays: np.ndarray) -> np.ndarray:
    """For each run, the first one whose `arrays`, each `(n, ..., channels)`, are all the same."""
    same = np.ones((len(arrays[0]),) * 2, bool)
    for values in arrays:
        for channel in np.moveaxis(values, -1, 0)[varying_channels(values)]:
            size = np.abs(channel).max()
            rows = (channel - channel.mean(0)).reshape(len(channel), -1) / size
            products = rows @ rows.T / rows.shape[1]
            squares = np.add.outer(*[np.diag(products)] * 2) - 2 * products
            # Wild values would inflate a mean. Where most runs are alike, nothing else is left.
            typical = np.sqrt(np.median(squares[squares > _FLOAT32 * squares.max() * 1e-6]))
            tolerance = np.clip(
                _FLOAT32, _REPEAT_DISTANCE * typical, 30 * _REPEAT_DISTANCE * typical
            )
            same &= squares <= tolerance**2
    # Each run joins a first copy, never a later one, so that a fine sweep forms no long chain.
    first = np.arange(len(same))
    for run in range(len(same)):
        first[run] = np.argmax(same[run] & (first == np.arange(len(same))))
    return first


def find_trajectories(inputs: np.ndarray, outputs: np.ndarray) -> list[np.ndarray]:
    """Join pairs whose output is the next one's input. NaN in `outputs` matches anything.

    Returns:
        The indices of each trajectory's pairs, in order. Every pair is in exactly one.
    """
    spread = inputs.std(tuple(range(inputs.ndim - 1)))
    before, after = (
        ((x - inputs.mean(0)) / np.where(spread > 0, spread, 1)).reshape(len(x), -1)
        for x in (inputs, outputs)
    )
    seen, after = np.isfinite(after), np.nan_to_num(after)
    squares = np.sum(after**2, 1)[:, None] - 2 * after @ before.T + seen @ before.T**2
    own_step = np.diag(squares).copy()
    np.fill_diagonal(squares, np.inf)
    successor = np.where(squares.min(1) < _SAME_STATE**2 * own_step, squares.argmin(1), -1)
    found, taken = [], np.zeros(len(inputs), bool)
    for pair in np.argsort(np.isin(np.arange(len(inputs)), successor), kind="stable"):
        trajectory = []
        while pair >= 0 and not taken[pair]:
            taken[pair] = True
            trajectory.append(pair)
            pair = successor[pair]
        if trajectory:
            found.append(np.array(trajectory))
    return found


def stretches(trajectories: list[np.ndarray]) -> np.ndarray:
    """A label for each pair: that of its trajectory, or if those are few, of a stretch of it."""
    labels = np.empty(count := sum(map(len, trajectories)), int)
    longest = math.ceil(count / _FEWEST_STRETCHES)
    for each in trajectories:
        for stretch in np.array_split(each, math.ceil(len(each) / longest)):
            labels[stretch] = stretch[0]
    return labels


def as_groups(groups: Any, count: int) -> np.ndarray | None:
    """The user's labels of `count` functions, as numbers from 0."""
    if groups is None:
        return None
    if np.shape(groups) != (count,):
        raise ValueError(
            f"groups has shape {np.shape(groups)}, not ({count},): give one label per function."
        )
    labels = np.unique(groups, return_inverse=True)[1]
    if not labels.any():
        raise ValueError("groups needs at least two labels, so that one can be held out.")
    return labels


def held_out_groups(groups: np.ndarray | None, copies: np.ndarray) -> np.ndarray | None:
    """Labels from 0 of the runs to hold out together, or None if each is held out alone.

    Args:
        groups: The user's labels, `(n,)`.
        copies: From `first_copies`. Groups that share an input merge, unless that would leave
            under half of them, as when all trajectories start from rest.
    """
    labels = np.unique(copies if groups is None else groups, return_inverse=True)[1]
    count = labels.max() + 1
    links = coo_array((np.ones(len(labels)), (labels, labels[copies])), (count, count))
    remaining, merged = connected_components(links, directed=False)
    if remaining >= max(count / 2, 2):
        labels = merged[labels].astype(int)
    return None if labels.max() + 1 == len(labels) else labels


@dataclass(frozen=True)
class InputRange:
    """How far the training inputs reach from their mean, in size and in roughness.

    Attributes:
        centre: The mean input, `(*grid.shape, channels)`.
        reach: `(2, channels)`, the largest root mean square of the deviation and of its steps.
        count: The number of training inputs.
    """

    centre: np.ndarray
    reach: np.ndarray
    count: int
    domain: Domain

    @classmethod
    def of(cls, inputs: np.ndarray, domain: Domain) -> "InputRange":
        """From the process's inputs, `(n, *grid.shape, channels)`."""
        centre = inputs.mean(0)
        reach = _size_and_roughness(inputs - centre, domain).max(0)
        least = _ROUNDING * np.maximum(reach[0], 1)
        return cls(centre, np.maximum(reach, least), len(inputs), domain)

    def distance(self, inputs: np.ndarray) -> np.ndarray:
        """`(n_new,)`, in units of the furthest training input's distance."""
        return (_size_and_roughness(inputs - self.centre, self.domain) / self.reach).max((1, 2))

    def warn_if_far(self, inputs: np.ndarray) -> None:
        distances = self.distance(inputs)
        if self.count >= _FEWEST_INPUTS and (far := np.sum(distances > FAR)):
            warn(
                f"{far} of {len(inputs)} new inputs lie far outside the training ones: input "
                f"{distances.argmax()} is {distances.max():.3g} times as far from their mean as "
                "the furthest of them. The predictions extrapolate, and their bands may be much "
                "too narrow. Check the units, or add runs like these. posterior.input_distance "
                "gives each input's distance."
            )


def _size_and_roughness(deviations: np.ndarray, domain: Domain) -> np.ndarray:
    """`(n, 2, channels)`: the root mean square of the functions, and of their steps."""
    space = tuple(range(1, deviations.ndim - 1))
    steps = domain.differences(deviations)
    size = np.mean(deviations**2, space)
    return np.sqrt(np.stack([size, sum((np.mean(x**2, space) for x in steps), 0 * size)], 1))
