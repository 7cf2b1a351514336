"""The one score of held-out errors, and the one test between two of them."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas

from numpyro_ino.posterior.posterior import Posterior
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.surrogate.rules import RULES


def held_out_errors(posterior: Posterior, data: TrainingData) -> np.ndarray:
    """Those of `cross_validate`, shaped as `data.values`, with NaN where nothing counts."""
    by_run = replace(posterior, layout=replace(posterior.layout, records=None))
    mean = data.layout.names.outputs.to_grid(np.asarray(by_run.cross_validate().mean))
    errors = data.values - mean.reshape(data.values.shape)
    return np.where(
        data.scored, np.nan_to_num(errors, nan=np.inf, posinf=np.inf, neginf=np.inf), np.nan
    )


def errors_of_the_mean(data: TrainingData) -> np.ndarray:
    """Those of predicting each function by the mean of the ones that are not held out with it."""
    labels, means = data.folds.labels, np.zeros_like(data.values)
    if data.folds.order is None:
        sums, sizes = np.zeros_like(data.values), np.bincount(labels)[labels]
        np.add.at(sums, labels, data.values)
        means = ((sums.sum(0) - sums[labels]).T / (len(data) - sizes)).T
    else:
        for present, rows in data.folds.splits():
            means[rows] = data.values[present].mean(0)
    return np.where(data.scored, data.values - means, np.nan)


def variance(data: TrainingData) -> np.ndarray:
    """That of each varying channel of the outputs, between the functions."""
    seen = data.observed.any((0, -1)) & data.grid.free
    return data.values.var(0)[seen].mean(0)[data.varying]


def by_function(errors: np.ndarray, data: TrainingData) -> np.ndarray:
    """Each function's root mean square error, over the outputs' spread."""
    with np.errstate(over="ignore"):
        squares = (errors[..., data.varying] ** 2 / variance(data)).reshape(len(errors), -1)
        return np.sqrt(np.nansum(squares, 1) / np.maximum(np.sum(~np.isnan(squares), 1), 1))


def score(errors: np.ndarray, data: TrainingData) -> float:
    """The mean of `by_function`; infinite if the predictions failed."""
    return float(by_function(errors, data).mean())


def white_noise(errors: np.ndarray, data: TrainingData) -> float:
    """The `score` of the part of some errors on a grid that is independent between points."""
    # Of white noise, a second difference has six times the variance. Of a smooth error, far less.
    axis, rough = 1 + int(np.argmax(data.grid.shape)), np.full(errors.shape, np.nan)
    with np.errstate(invalid="ignore"):
        np.moveaxis(rough, axis, 0)[1:-1] = np.moveaxis(np.diff(errors, 2, axis), axis, 0)
    return score(rough / np.sqrt(6), data)


def is_far_ahead(ours: np.ndarray, theirs: np.ndarray, data: TrainingData) -> bool:
    """Whether held-out errors are far below others, apart from white noise, which both have."""
    noise, own, other = (
        white_noise(ours, data) ** 2,
        score(ours, data) ** 2,
        score(theirs, data) ** 2,
    )
    return other - noise > RULES.reach**2 * (own - noise)


def clearly_below(first: np.ndarray, second: np.ndarray, by: float, groups: Any = None) -> bool:
    """Whether errors `by_function` are lower than the `second` ones, `by` so many standard errors.

    It is a paired t-test on the signed ranks of the differences. On the differences themselves, one
    hard function would raise the standard error as fast as the mean, and hide a gain on the rest.
    """
    gains = _differences(second, first, groups)
    ranks = np.sign(gains) * pandas.Series(np.abs(gains)).rank().to_numpy()
    return bool(first.mean() < second.mean() and ranks.mean() > by * _standard_error(ranks))


def standard_error(first: np.ndarray, second: np.ndarray, groups: Any = None) -> float:
    """That of the difference between the means of two sets of errors `by_function`."""
    return _standard_error(_differences(first, second, groups))


def _differences(first: np.ndarray, second: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Their mean in each of the `groups`, which are independent."""
    differences = np.minimum(first, 1e100) - np.minimum(second, 1e100)
    return differences if groups is None else np.bincount(groups, differences) / np.bincount(groups)


def _standard_error(values: np.ndarray) -> float:
    return float(values.std() / np.sqrt(max(len(values) - 1, 1)))


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """That of two sets of held-out errors, about zero."""
    return float(np.nansum(first * second) / np.sqrt(np.nansum(first**2) * np.nansum(second**2)))
