"""Calibrating rollouts on held-out trajectories.

Bands that hold for one step need not hold for several. The dynamics keep some errors and damp
others, and a surrogate's real errors tend to be of the kind that lasts. So where the training pairs
join up into trajectories, these are held out and rolled out, and the paths are rescaled to fit.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import stdtrit

from numpyro_ino.predictors.base import Predictor
from numpyro_ino.preprocessing.folds import FOLDS, Folds
from numpyro_ino.preprocessing.similarity import find_trajectories

# Held-out rollouts take at most this many steps, from this many states, with this many paths each.
LONGEST_HORIZON, _MOST_STARTS, _PATHS = 16, 60, 32
# With fewer trajectories than this, long ones are cut into pieces.
_ENOUGH_TRAJECTORIES = 10
# Held-out 90% bands are made to cover this many standard errors more than that, up to a limit: the
# prior was fitted to the same trajectories, and bands that are too narrow do the more harm.
_CAUTION, _LARGEST_MARGIN = 1.5, 0.05

# Called as roll(predictor, initial, parameters, steps, count), to give paths as `rollout` does.
Roll = Callable[[Predictor, np.ndarray, np.ndarray | None, int, int], np.ndarray]


def path_scale(predictor: Predictor, folds: Folds, horizon: int, roll: Roll) -> np.ndarray | None:
    """The factor on each channel's random steps that makes the bands hold over `horizon` steps.

    They are made to hold both over all the steps together and at the last one.

    Returns:
        `(channels,)`; None if the pairs form too few trajectories to tell.
    """
    training = replace(predictor.training, folds=folds)
    inputs, scalars = training.functions, training.scalars
    outputs = np.where(training.observed, training.outputs, np.nan)
    whole = find_trajectories(*(_with_scalars(x, scalars) for x in (inputs, outputs)))
    longest = max(map(len, whole))
    steps = min(horizon, longest)
    if len(whole) < FOLDS:  # they cannot be held out whole
        steps = min(steps, max(longest // (2 * FOLDS), 2))
        whole = [piece for each in whole for piece in _pieces(each, steps)]
    cut = len(whole) < _ENOUGH_TRAJECTORIES
    pieces = [_pieces(each, steps)[: None if cut else 1] for each in whole]
    usable = [k for k, own in enumerate(pieces) if len(own[0]) == steps]
    if longest < 2 or len(usable) < FOLDS:
        return None

    chosen = [usable[k :: 2 * FOLDS] for k in range(min(2 * FOLDS, len(usable)))]
    tested = [[x for k in fold for x in pieces[k] if len(x) == steps] for fold in chosen]
    # All folds get the same shapes, and so share one compiled program.
    starts, scores = min(max(map(len, tested)), -(-_MOST_STARTS // len(chosen))), []
    for fold, own in zip(chosen, tested, strict=True):
        rows = np.resize(own, (starts, steps))
        present = ~np.isin(np.arange(len(inputs)), np.concatenate([whole[k] for k in fold]))
        rest, first = (
            predictor.given(replace(training, present=present)),
            training.request(rows[:, 0]),
        )
        paths = roll(rest, first.functions, first.scalars, steps, _PATHS)
        paths = np.reshape(paths, (_PATHS, *outputs[rows].shape))
        with np.errstate(all="ignore"):
            score = np.abs(outputs[rows] - paths.mean(0)) / paths.std(0, ddof=1)
        scores.append(score[: len(own)])
    by_channel = np.moveaxis(np.concatenate(scores), -1, 0)
    return np.array([max(_factor(x), _factor(x[:, -1])) for x in by_channel])


def _with_scalars(functions: np.ndarray, scalars: np.ndarray | None) -> np.ndarray:
    """The functions, with the scalars as further channels."""
    if scalars is None:
        return functions
    constant = scalars[:, *[None] * (functions.ndim - 2)] * np.ones_like(functions[..., :1])
    return np.concatenate([functions, constant], -1)


def _factor(scores: np.ndarray) -> float:
    """What makes bands cover errors `(starts, ...)` that are in the paths' standard deviations."""
    scores = scores.reshape(len(scores), -1)
    seen = np.isfinite(scores)
    if not scores[seen].any():
        return 1.0
    inside = scores <= np.quantile(scores[seen], 0.9)
    error = np.linalg.norm(np.sum((inside - 0.9) * seen, 1)) / seen.sum()
    # If the bands were right, the scores would follow Student's law.
    expected = stdtrit(_PATHS - 1, 0.95) * np.sqrt(1 + 1 / _PATHS)
    factor = np.quantile(scores[seen], 0.9 + min(_CAUTION * error, _LARGEST_MARGIN)) / expected
    return float(max(factor, np.sqrt(factor)))  # for the same reason, narrow only halfway


def _pieces(trajectory: np.ndarray, steps: int) -> list[np.ndarray]:
    return np.split(trajectory, range(steps, len(trajectory), steps))
