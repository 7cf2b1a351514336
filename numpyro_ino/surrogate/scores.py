"""Scoring held-out errors, and choosing the candidates to average."""

import itertools

import numpy as np

from numpyro_ino.surrogate import budget
from numpyro_ino.surrogate.dataset import Dataset


def error_by_function(errors: np.ndarray, data: Dataset) -> np.ndarray:
    """Each function's root mean square error, over the outputs' spread, from the user's units."""
    seen = data.observed.any((0, -1)) & data.grid.free
    variance = data.outputs.var(0)[seen].mean(0)[data.varying]
    squares = (errors[..., data.varying] ** 2 / variance).reshape(len(errors), -1)
    return np.sqrt(np.nanmean(squares[np.isfinite(squares).any(1)], axis=1))


def score(errors: np.ndarray, data: Dataset) -> float:
    """The mean of `error_by_function`; infinite if the predictions failed."""
    each = error_by_function(errors, data)
    return float(each.mean()) if each.size and np.isfinite(each).all() else np.inf


def clearly_above(
    errors: np.ndarray, others: np.ndarray, by: float = budget.STANDARD_ERRORS
) -> bool:
    """Whether the functions' `errors` exceed their `others` by more than luck: a paired test."""
    excess = errors - others
    return bool(excess.mean() > by * excess.std() / np.sqrt(len(excess) - 1))


def clearly_better(
    errors: np.ndarray,
    before: np.ndarray,
    data: Dataset,
    margin: float = 1,
    by: float = budget.STANDARD_ERRORS,
) -> bool:
    """Whether `errors` score below `margin` times those `before`, and `by` standard errors.

    Each function's gain is relative to its own errors. In absolute terms, one hard function that
    gains much would raise the standard error as fast as the mean, and hide a gain on all the rest.
    """
    if not score(errors, data) < margin * score(before, data):
        return False
    old, new = (error_by_function(x, data) for x in (before, errors))
    both = np.maximum(old + new, np.finfo(float).tiny)
    return clearly_above(old / both, new / both, by)


def errors_of_the_mean(data: Dataset) -> np.ndarray:
    """Those of predicting each function by the mean of the ones outside its group."""
    others = data.labels[:, None] != data.labels
    means = np.tensordot(others / others.sum(1, keepdims=True), data.outputs, 1)
    return np.where(data.counted, data.outputs - means, np.nan)


def to_average(best: str, errors: dict[str, np.ndarray], data: Dataset) -> tuple[str, ...]:
    """The candidates to average with the `best`, given each one's held-out `errors`.

    Of those that come close to it, it is the largest set that errs in different ways, and whose
    average is about as good as any. Noise can make a real loss look small, so the average must
    not be clearly worse either.
    """
    own = {name: score(x, data) for name, x in errors.items()}
    if own[best] < budget.AVERAGING_NEEDLESS_BELOW:
        return ()
    others = [name for name in errors if name != best and own[name] <= budget.CLOSE * own[best]]
    each = {}
    for size in range(budget.MOST_AVERAGED):
        for names in itertools.combinations(others, size):
            members = [errors[name] for name in (best, *names)]
            pairs = itertools.combinations(members, 2)
            if all(_correlation(*pair) < budget.SAME_ERRORS for pair in pairs):
                each[names] = error_by_function(np.mean(members, axis=0), data)
    least = min(each.values(), key=np.mean)
    good = [
        names
        for names, x in each.items()
        if x.mean() <= budget.AS_GOOD * least.mean() and not clearly_above(x, least)
    ]
    return min(good, key=lambda names: (-len(names), each[names].mean()))


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    return np.nansum(first * second) / np.sqrt(np.nansum(first**2) * np.nansum(second**2))
