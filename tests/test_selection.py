"""Comparing held-out errors, and tuning the local prior by them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numpyro_ino as ino
from numpyro_ino.surrogate import budget, candidates
from numpyro_ino.surrogate.dataset import Dataset
from numpyro_ino.surrogate.progress import Progress
from numpyro_ino.surrogate.scores import clearly_better
from numpyro_ino.surrogate.search import Search, search_for_mode
from numpyro_ino.surrogate.trial import Trial
from numpyro_ino.surrogate.tuning import tuned

F = np.random.default_rng(0).normal(size=(160, 8))
U = np.tanh(F + np.roll(F, 1, 1))


def dataset(count):
    return Dataset.of(F[:count], U[:count], ino.Grid(8), None, None, None, None, print)


@given(st.floats(1, 1e6))
def test_one_hard_function_does_not_hide_a_gain_on_all(hardness):
    errors = np.random.default_rng(1).normal(size=(50, 8, 1))
    errors[0] *= hardness
    errors[1] = 0
    assert clearly_better(0.6 * errors, errors, dataset(50))
    assert not clearly_better(errors, errors, dataset(50))


def test_luck_is_seldom_taken_for_a_gain(rng):
    data, sizes = dataset(50), rng.lognormal(0, 2, (50, 1, 1))
    pairs = sizes * rng.normal(size=(400, 2, 50, 8, 1))
    assert np.mean([clearly_better(*pair, data) for pair in pairs]) < 0.05


@pytest.mark.slow
def test_tuning_mends_a_poor_hidden_layer_but_needs_enough_functions():
    def error(search):
        return np.std(search.as_stage()(F[60:, :, None], None)[..., 0] - U[60:])

    progress = Progress(False)
    trial = Trial.of(candidates.Local(), dataset(60), ino.Inducing(100, 100), 0)
    best = search_for_mode(trial, progress)
    start = best.ends[0]._replace(position=0 * best.ends[0].position)
    search = Search(trial, best.potential, [start], best.outputs)
    assert error(tuned(search, progress)) < 0.5 * error(search)
    assert "hidden layer by held-out error" in progress.notes[-1]
    few = search.on(dataset(budget.FEWEST_FOR_TUNING - 1))
    assert tuned(few, progress) is few
