"""Predicting each training run from the runs outside its group."""

from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_ino.distributions.held_out import Folded
from numpyro_ino.distributions.mixture import Mixture
from numpyro_ino.distributions.query import Query
from numpyro_ino.memory import kept_bytes
from numpyro_ino.predictors.base import Predictor, Training
from numpyro_ino.predictors.component import Component
from numpyro_ino.preprocessing.folds import Folds

# Held-out errors hardly differ between draws, so calibration and scores take this many.
FEW_DRAWS = 4


def cross_validate(predictor: Predictor, folds: Folds, inside: Any = None) -> Mixture:
    """In closed form if that is exact, and otherwise by conditioning again for each fold."""
    training = replace(predictor.training, folds=folds)
    refit = predictor.must_refit(folds)
    queries = _by_fold(predictor, training, folds) if refit else left_out(predictor, training)
    # A process on a padded domain takes the walls for gaps.
    whole = all(x.ensemble.processes.observed is None for x in queries)
    return Mixture.of(queries, inside, None if whole else training.observed)


def left_out(predictor: Predictor, training: Training) -> list[Query]:
    """The closed form: each leaf forgets a group, and all that is round the leaves stays."""
    assert training.folds is not None
    return [x.left_out(training.folds.shared) for x in predictor.components(training.request())]


def with_few_draws(predictor: Predictor) -> Predictor:
    """The same predictor at `FEW_DRAWS` of its draws. It shares their factors."""
    return predictor.with_leaves(lambda leaf: leaf.ready(FEW_DRAWS))


def _by_fold(predictor: Predictor, training: Training, folds: Folds) -> list[Query]:
    splits, each = folds.splits(), []
    for present, rows in splits:
        rest = predictor.given(replace(training, present=present))
        parts = rest.components(training.request(rows))
        each.append([_affordable(part, len(splits)).on_nodes(rows) for part in parts])
    indices = tuple(rows for _, rows in splits)
    return [Folded.joining(queries, indices) for queries in zip(*each, strict=True)]


def _affordable(part: Component, copies: int) -> Component:
    """`part` without its factors, if so many `copies` of them would take too much memory."""
    size = (
        copies * len(part.ensemble) * np.float64(part.ensemble.abstract_process.cost.factor_bytes)
    )
    if size <= kept_bytes():
        return part
    bare = replace(part.ensemble, factors=None)
    return replace(part, factorise=lambda: bare)
