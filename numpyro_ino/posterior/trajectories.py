"""Calibrating rollouts on held-out trajectories.

Bands that hold for one step need not hold for several. The dynamics keep some errors and damp
others, and a surrogate's real errors tend to be of the kind that lasts. So where the training pairs
join up into trajectories, these are held out and rolled out, and the paths are rescaled to fit.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import stdtrit

from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.inference.thinning import affordable
from numpyro_ino.preprocessing.similarity import find_trajectories
from numpyro_ino.preprocessing.units import Units

# Held-out rollouts take at most this many steps, from this many states, with this many paths each.
LONGEST_HORIZON, _MOST_STARTS, _PATHS = 16, 60, 32
# With fewer trajectories than this, long ones are cut into pieces. Fewer pieces tell nothing.
_ENOUGH_TRAJECTORIES, _FEWEST_PIECES = 10, 4
_FOLDS = 8
# Held-out 90% bands are made to cover this many standard errors more than that, up to a limit: the
# prior was fitted to the same trajectories, and bands that are too narrow do the more harm.
_CAUTION, _LARGEST_MARGIN = 1.5, 0.05

# Called as roll(ensemble, units, initial, parameters, steps, count), to give paths as `rollout`.
Roll = Callable[[Ensemble, Units, np.ndarray, np.ndarray | None, int, int], np.ndarray]


def path_scale(ensemble: Ensemble, units: Units, horizon: int, roll: Roll) -> np.ndarray:
    """The factor on each channel's random steps that makes the bands hold over `horizon` steps.

    They are made to hold both over all the steps together and at the last one.

    Args:
        ensemble: One draw, with all the training pairs.

    Returns:
        `(channels,)`; ones if the pairs form no trajectories.
    """
    inputs, scalars = units.restore_inputs(np.asarray(ensemble.processes.inputs[0]))
    outputs = units.restore_outputs(np.asarray(ensemble.outputs[0]))
    outputs = np.where(ensemble.observed, outputs, np.nan)
    channels = outputs.shape[-1]
    whole = find_trajectories(*(_with_scalars(x, scalars) for x in (inputs, outputs)))
    longest = max(map(len, whole))
    steps = min(horizon, longest)
    if len(whole) < _FEWEST_PIECES:  # they cannot be held out whole
        steps = min(steps, max(longest // _FOLDS, 2))
        whole = [piece for each in whole for piece in _pieces(each, steps)]
    cut = len(whole) < _ENOUGH_TRAJECTORIES
    pieces = [_pieces(each, steps)[: None if cut else 1] for each in whole]
    usable = [k for k, own in enumerate(pieces) if len(own[0]) == steps]
    if longest < 2 or len(usable) < _FEWEST_PIECES:
        return np.ones(channels)

    folds = [
        usable[k::_FOLDS] for k in range(min(_FOLDS, len(usable), max(affordable(ensemble), 2)))
    ]
    hidden = [np.concatenate([whole[k] for k in fold]) for fold in folds]
    tested = [[x for k in fold for x in pieces[k] if len(x) == steps] for fold in folds]
    # All folds get the same shapes, and so share one compiled program.
    kept = len(inputs) - max(map(len, hidden))
    starts = min(max(map(len, tested)), -(-_MOST_STARTS // len(folds)))
    scores = []
    for out, own in zip(hidden, tested, strict=True):
        rows = np.resize(own, (starts, steps))
        seen = np.setdiff1d(np.arange(len(inputs)), out)[:kept]
        rest = ensemble.with_functions(seen), units.with_functions(seen)
        first = rows[:, 0]
        paths = roll(
            *rest, inputs[first], None if scalars is None else scalars[first], steps, _PATHS
        )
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
