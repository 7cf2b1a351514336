"""How inputs lie among the training ones: which repeat another, and which are far outside."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist

from numpyro_ino.checks import warn
from numpyro_ino.domains.base import Domain

_FLOAT32 = float(np.finfo(np.float32).eps)
# Inputs closer than this share of their spread are one input, saved twice.
_REPEAT_DISTANCE = 1e-3
# So many runs show the usual distance between inputs. Neighbours are sought along so many axes.
_SAMPLED_RUNS, _TREE_AXES = 200, 8
# An output is another pair's input if they differ by less than this share of its own step.
_SAME_STATE = 1e-2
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
    first, rng = np.arange(len(arrays[0])), np.random.default_rng(0)
    channels = [
        _in_tolerances(channel.reshape(len(first), -1), rng)
        for values in arrays
        for channel in np.moveaxis(values, -1, 0)[varying_channels(values)]
    ]
    if not channels:
        return 0 * first
    # No distance grows in a projection, so a tree of the projections finds every copy.
    bases = (np.linalg.qr(rng.normal(size=(x.shape[1], _TREE_AXES)))[0] for x in channels)
    tree = KDTree(np.hstack([x @ basis for x, basis in zip(channels, bases, strict=True)]))
    radius = math.sqrt(len(channels))
    crowded = tree.query(tree.data, [2], distance_upper_bound=radius)[0][:, 0] <= radius
    # Each run joins a first copy, never a later one, so that a fine sweep forms no long chain.
    for run in np.flatnonzero(crowded):
        if first[run] == run:
            near = np.array(tree.query_ball_point(tree.data[run], radius))
            near = near[(near > run) & (first[near] == near)]
            same = [np.linalg.norm(x[near] - x[run], axis=1) <= 1 for x in channels]
            first[near[np.all(same, axis=0)]] = run
    return first


def _in_tolerances(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One channel `(n, points)`, scaled so that copies of a run lie within a distance of 1."""
    rows = (rows - rows.mean(0)) / np.abs(rows).max() / math.sqrt(rows.shape[1])
    some = rng.permutation(len(rows))[:_SAMPLED_RUNS]
    distances = pdist(rows[np.union1d(some, np.abs(rows).max(1).argmax())])
    # Wild values would inflate a mean. Where most runs are alike, nothing else is left.
    typical = np.median(distances[distances**2 > 1e-6 * _FLOAT32 * distances.max() ** 2])
    return rows / np.clip(_FLOAT32, _REPEAT_DISTANCE * typical, 30 * _REPEAT_DISTANCE * typical)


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
    successor = _successors(before, after)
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


def _successors(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """For each row of `after`, the other row of `before` that it repeats, or -1."""
    reach = _SAME_STATE * np.sqrt(np.nansum((after - before) ** 2, 1))
    shuffled = np.random.default_rng(0).permutation(before.shape[1])
    unusable = np.isnan(after).sum(0) + len(after) * (np.ptp(before, axis=0) == 0)
    columns = shuffled[np.argsort(unusable[shuffled], kind="stable")[:_TREE_AXES]]
    tree, successors = KDTree(before[:, columns]), np.full(len(before), -1)
    for run, (state, radius) in enumerate(zip(after, reach, strict=True)):
        near = np.arange(len(before))
        if np.isfinite(state[columns]).all():
            near = np.array(tree.query_ball_point(state[columns], radius, return_sorted=True), int)
        near = near[near != run]
        distances = np.sqrt(np.nansum((before[near] - state) ** 2, 1))
        if near.size and distances.min() < radius:
            successors[run] = near[distances.argmin()]
    return successors


def held_out_groups(groups: np.ndarray | None, copies: np.ndarray) -> np.ndarray:
    """Labels from 0 of the runs to hold out together.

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
    return labels


def squared_distance(inputs: Any, training: np.ndarray, centre: np.ndarray) -> Any:
    """That of each of `inputs` from `centre`, over that of the furthest of `training`.

    Both are `(count, *shape, channels)`. Each channel counts relative to its own spread.
    """
    varying = varying_channels(training)

    def squares(functions: Any) -> Any:
        return ((functions - centre) ** 2).reshape(len(functions), -1, len(varying)).mean(1)

    weights = varying / np.where(varying, (own := squares(training)).mean(0), 1)
    return squares(inputs) @ (weights / ((own @ weights).max() or 1))


@dataclass(frozen=True)
class InputRange:
    """How far the training inputs reach from their mean, in size and in roughness.

    Attributes:
        centre: The mean input, `(*grid.shape, channels)`; or in time, `(channels,)`.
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
        centre = inputs.mean(tuple(range(1 + domain.ndim * domain.is_causal)))
        reach = _size_and_roughness(inputs - centre, domain).max(0)
        least = _ROUNDING * np.maximum(reach[0], 1)
        return cls(centre, np.maximum(reach, least), len(inputs), domain)

    def distance(self, inputs: np.ndarray) -> np.ndarray:
        """`(n_new,)`, in units of the furthest training input's distance. NaN does not count."""
        sizes = _size_and_roughness(inputs - self.centre, self.domain)
        return np.fmax.reduce(sizes / self.reach, (1, 2))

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
