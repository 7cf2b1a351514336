"""Setting a local prior's hidden layer by held-out error, in place of the likelihood.

The likelihood takes every error to be Gaussian and of one size. Where a few values, as at a front,
hold most of the error, it fits the many easy ones instead.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.distributions.process import Process
from numpyro_ino.inference.adam import descend_with_adam
from numpyro_ino.inference.models import Bound
from numpyro_ino.inference.potential import Potential
from numpyro_ino.inference.search import Problem
from numpyro_ino.inference.shortcuts import Scored, without_symmetries
from numpyro_ino.linalg.matrices import plus_diagonal
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.priors.hyperpriors import hidden_layer
from numpyro_ino.progress import Progress
from numpyro_ino.pytree import Pytree
from numpyro_ino.surrogate.budget import Budget
from numpyro_ino.surrogate.rules import RULES

# Adam takes so many steps. Each predicts some values from so many others, of different functions.
_STEPS, _SEEN, _HIDDEN = 100, 1000, 600


class HeldOutError(Pytree):
    """The log density of errors of one unknown size, at the `hidden` values given the `seen` ones.

    Both are rows of the covariance.
    """

    seen: Any
    hidden: Any

    def __call__(self, process: Process, outputs: Array) -> Array:
        process, seen, hidden = without_symmetries(process), self.seen, self.hidden
        left = (outputs - process.mean(process.inputs, process.loc)).reshape(-1, outputs.shape[-1])
        noise = jnp.broadcast_to(jnp.mean(process.noise**2, -1), outputs.shape[:-1]).ravel()
        entries = process.covariance.entries(jnp.concatenate([seen, hidden]), seen)
        among, cross = jnp.split(entries, [len(seen)])
        weights = jax.scipy.linalg.solve(
            plus_diagonal(among, noise[seen]), left[seen], assume_a="pos"
        )
        squares = (left[hidden] - cross @ weights) ** 2
        return -squares.size / 2 * jnp.log(squares.mean())


def can_tune(data: TrainingData) -> bool:
    """Whether there are enough groups. With fewer, tuning would flatter the held-out error."""
    return _complete_rows(data)[1].max(initial=0) + 1 >= RULES.fewest_for_tuning


def tuned_layer(
    model: Callable[[], None],
    data: TrainingData,
    seed: int,
    budget: Budget,
    progress: Progress,
) -> dict[str, np.ndarray]:
    """The latent sites of the hidden layer of a `model` of `data`, by Adam from their median."""
    problem = Problem.of(Bound.of(model, (), {}).with_free_params(), None, seed)
    work = _SEEN * (_SEEN + _HIDDEN) * (_SEEN + problem.replay.process.covariance.entry_size[1])
    budget.spend(3 * _STEPS * work)
    batches, track = _batches(problem, data, work), progress.tracker("Tuning on held-out error")
    position = descend_with_adam(batches, np.zeros(problem.latents.size), _STEPS, track)
    return hidden_layer(problem.latents.unravel(position))


def _complete_rows(data: TrainingData) -> tuple[np.ndarray, np.ndarray]:
    """The covariance's rows that have every channel, and each one's group, counted from 0."""
    rows = np.flatnonzero(data.counted.all(-1))
    return rows, np.unique(data.folds.groups[rows // data.grid.size], return_inverse=True)[1]


def _batches(problem: Problem, data: TrainingData, work: float) -> Iterator[Potential]:
    """Each hides a new third of the groups, and takes some values of those and of the rest."""
    model, rng = jax.device_put(problem.bound.model), np.random.default_rng(problem.seed)
    rows, labels = _complete_rows(data)
    counts = np.minimum([_SEEN, _HIDDEN], len(rows) // 3)
    while True:
        hidden = (rng.permutation(labels.max() + 1) % 3 == 0)[labels]
        sides = zip((rows[~hidden], rows[hidden]), counts, strict=True)
        score = HeldOutError(*(np.resize(rng.permutation(side), count) for side, count in sides))
        yield replace(problem.exact, model=Scored(model, score, problem.replay.site), work=work)
