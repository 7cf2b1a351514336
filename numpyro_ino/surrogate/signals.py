"""When `fit` tries causal operators, and how far back they read."""

from typing import NamedTuple

import numpy as np

from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.posterior.posterior import Posterior
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.surrogate import judge
from numpyro_ino.surrogate.rules import RULES

# Ridge regression takes up to so many values for each weight, and these penalties.
_VALUES_PER_WEIGHT, _PENALTIES = 40, 10.0 ** np.arange(-9, 1)


class Filter(NamedTuple):
    """The best ridge regression on past inputs: its `lags`, and its held-out `error`."""

    lags: int
    error: float


def why_not_signals(data: TrainingData) -> str | None:
    """Why the runs cannot be taken for signals in time, if they cannot."""
    line = isinstance(data.grid, Grid) and data.grid.ndim == 1
    if not (line and data.on_one_domain and data.grid.same_nodes(data.layout.source.given)):
        return "it needs inputs and outputs on one Grid of one axis"
    if as_grid(data.grid).boundary[0] not in ("open", "padded", "causal"):
        return "the axis is periodic, or has a boundary condition"
    return (
        "some points lie outside the domain" if data.layout.inside(data.grid) is not None else None
    )


def longest_lags(data: TrainingData) -> int:
    """The most that a filter may have."""
    assert data.inputs is not None
    most = 2 ** int(np.log2(max(RULES.most_filter_weights // data.inputs.shape[-1], 1)))
    return min(max(most, RULES.fewest_lags), data.grid.size)


def best_filter(data: TrainingData) -> Filter:
    """It takes a moment. Its lags are the fewest that err about as little as any."""
    assert data.inputs is not None
    most, channels, (runs, times) = (
        longest_lags(data),
        data.inputs.shape[-1],
        np.nonzero(data.scored.any(-1)),
    )
    some = np.random.default_rng(0).permutation(len(runs))[: _VALUES_PER_WEIGHT * most * channels]
    runs, times, back = runs[some, None], times[some, None], np.arange(most)
    inputs = data.inputs / np.maximum(data.inputs.std((0, 1)), 1e-300)
    past = inputs[runs, np.maximum(times - back, 0)] * (back <= times)[..., None]
    design = np.c_[np.ones(len(past)), past.reshape(len(past), -1)]
    outputs, labels = data.values[runs[:, 0], times[:, 0]], data.folds.groups[runs[:, 0]]
    first = 2 * labels <= labels.max()
    halves = [(design[x], outputs[x], design[x].T @ design[x]) for x in (first, ~first)]

    def error(lags: int) -> float:
        width, squares = 1 + lags * channels, np.zeros((len(_PENALTIES), outputs.shape[1]))
        for (x, y, gram), (new, truth, _) in (halves, halves[::-1]):
            values, vectors = np.linalg.eigh(gram[:width, :width])
            projected = vectors.T @ (x[:, :width].T @ y)
            weights = vectors @ (projected / (values + len(x) * _PENALTIES[:, None])[..., None])
            squares += np.sum((new[:, :width] @ weights - truth) ** 2, 1)
        return float(
            np.sqrt(np.mean(squares.min(0)[data.varying] / len(design) / judge.variance(data)))
        )

    sizes = sorted({min(RULES.fewest_lags * 2**k, most) for k in range(most.bit_length())})
    errors = np.array([error(lags) for lags in sizes])
    return Filter(sizes[np.argmax(errors <= RULES.enough_lags * errors.min())], errors.min())


def has_outgrown(posterior: Posterior, lags: int) -> bool:
    """Whether a filter of the inputs still has much of its window beyond so many `lags`."""
    names = [name for name in ("memory", "hidden_memory") if name in posterior.samples]
    longest = max(posterior.samples[name].mean() for name in names)
    return bool(RULES.memories * longest > lags * as_grid(posterior.grid).axes[0].spacing)
