"""Scoring held-out errors, and telling which candidates the data cannot tell apart."""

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


def errors_of_the_mean(data: Dataset) -> np.ndarray:
    """Those of predicting each function by the mean of the ones outside its group."""
    groups = np.arange(len(data.outputs)) if data.groups is None else data.groups
    others = groups[:, None] != groups
    means = np.tensordot(others / others.sum(1, keepdims=True), data.outputs, 1)
    return np.where(data.observed & data.grid.free[..., None], data.outputs - means, np.nan)


def close_to(best: str, errors: dict[str, np.ndarray], data: Dataset) -> list[str]:
    """The candidates to average with the `best`, given each one's held-out `errors`.

    They are those whose difference from it could be chance, and that err in another way.
    """
    scores, chosen = {name: score(x, data) for name, x in errors.items()}, [best]
    if scores[best] < budget.AVERAGING_NEEDLESS_BELOW:
        return []
    for name in sorted(scores.keys() - {best}, key=lambda name: (scores[name], name)):
        if len(chosen) == budget.MOST_AVERAGED or scores[name] > budget.CLOSE_FACTOR * scores[best]:
            break
        gap = error_by_function(errors[name], data) - error_by_function(errors[best], data)
        by_chance = gap.mean() <= budget.CLOSE_ERRORS * gap.std() / np.sqrt(len(gap))
        if by_chance and all(
            _correlation(errors[name], errors[x]) < budget.SAME_ERRORS for x in chosen
        ):
            chosen.append(name)
    return chosen[1:]


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    return np.nansum(first * second) / np.sqrt(np.nansum(first**2) * np.nansum(second**2))
