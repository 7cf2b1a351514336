"""Fitting positive outputs by their logarithm."""

from dataclasses import replace

import numpy as np

from numpyro_ino.surrogate import budget
from numpyro_ino.surrogate.dataset import Dataset
from numpyro_ino.surrogate.progress import Progress
from numpyro_ino.surrogate.scores import clearly_better, score
from numpyro_ino.surrogate.search import search_again
from numpyro_ino.surrogate.selection import Selection, adopt


def logarithmic(data: Dataset) -> Dataset:
    """`data`, to be fitted by the outputs' logarithm. It raises if they cannot be."""
    if obstacle := _obstacle(data):
        raise ValueError(f'transform="log" cannot be used: {obstacle}, or pass transform=None.')
    return replace(data, logarithmic=True)


def try_logarithm(selection: Selection, progress: Progress) -> Selection:
    """The same priors on the logarithm, if that predicts clearly better in the user's units."""
    best, data = selection.best, selection.best.trial.data
    if _obstacle(data) or np.log(_counted(data)).std() < budget.LEAST_LOG_SPREAD:
        return selection
    search = search_again(best, logarithmic(data), progress)
    before, after = best.quick_errors(), search.quick_errors()
    scores = f"the held-out error is {score(after, data):.3g}, against {score(before, data):.3g}"
    if not clearly_better(after, before, data, budget.LOG_MARGIN):
        progress.say(f"Did not fit the outputs' logarithm: {scores}.")
        return selection
    progress.say(f"Fitted the outputs' logarithm: {scores}.")
    return adopt(selection, search, progress)


def _obstacle(data: Dataset) -> str | None:
    if data.noise is not None:
        return "noise is given in the outputs' units. Leave it out"
    if (least := _counted(data).min()) <= 0:
        return f"the outputs hold {least:g}. Mark values that are not real with NaN"
    return None


def _counted(data: Dataset) -> np.ndarray:
    return np.asarray(data.outputs[data.counted])
