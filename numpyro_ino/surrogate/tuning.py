"""Setting a local prior's hidden layer by held-out error, in place of the likelihood.

The likelihood takes every error to be Gaussian and of one size. Where a few values, as at a front,
hold most of the error, it fits the many easy ones instead.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from numpyro_ino.inference.adam import descend_with_adam
from numpyro_ino.inference.potential import Potential
from numpyro_ino.linalg.matrices import plus_diagonal
from numpyro_ino.pytree import Pytree
from numpyro_ino.surrogate import budget
from numpyro_ino.surrogate.dataset import Dataset
from numpyro_ino.surrogate.hyperpriors import hidden_layer
from numpyro_ino.surrogate.model import Model
from numpyro_ino.surrogate.progress import Progress
from numpyro_ino.surrogate.scores import score
from numpyro_ino.surrogate.search import Search, search_for_mode


class HeldOutError(Pytree):
    """A model that scores the prediction of the `hidden` values from the `seen` ones.

    Both are rows of the covariance. The score is the log density of errors of one unknown size.
    """

    model: Model
    seen: Any
    hidden: Any

    def __call__(self) -> None:
        process = replace(self.model.process, **self.model.hyperprior())
        outputs, seen, hidden = self.model.outputs, self.seen, self.hidden
        left = (outputs - process.mean(process.inputs, process.loc)).reshape(-1, outputs.shape[-1])
        noise = jnp.broadcast_to(jnp.mean(process.noise**2, -1), outputs.shape[:-1]).ravel()
        entries = process.covariance.entries(jnp.concatenate([seen, hidden]), seen)
        among, cross = jnp.split(entries, [len(seen)])
        weights = jax.scipy.linalg.solve(
            plus_diagonal(among, noise[seen]), left[seen], assume_a="pos"
        )
        squares = (left[hidden] - cross @ weights) ** 2
        numpyro.factor("error", -squares.size / 2 * jnp.log(squares.mean()))


def tuned(search: Search, progress: Progress) -> Search:
    """`search` with its hidden layer held at the least held-out error, if that predicts better."""
    trial, steps = search.trial, budget.TUNING_STEPS
    if _complete_rows(trial.data)[1].max(initial=0) + 1 < budget.FEWEST_FOR_TUNING:
        return search
    name = trial.candidate.name
    track = progress.tracker(f"{name} prior, held-out error")
    position = descend_with_adam(_batches(search), search.ends[0].position, steps, track)
    sites = search.potential.latents.unravel(position)
    result = search_for_mode(trial.holding(hidden_layer(sites)), progress, sites)
    before, after = (score(x.quick_errors(), trial.data) for x in (search, result))
    if not after < budget.TUNING_MARGIN * before:
        return search
    progress.say(
        f"Set the {name} prior's hidden layer by held-out error, which is {after:.3g}, against "
        f"{before:.3g} at the likelihood's mode. Only its other hyperparameters are inferred."
    )
    return result


def _complete_rows(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The covariance's rows that have every channel, and each one's group, counted from 0."""
    rows = np.flatnonzero(data.observed.all(-1) & data.grid.free)
    return rows, np.unique(data.labels[rows // data.grid.size], return_inverse=True)[1]


def _batches(search: Search) -> Iterator[Potential]:
    """Each hides a new third of the functions, and takes some values of those and of the rest."""
    trial = search.trial
    model, rng = jax.device_put(trial.model), np.random.default_rng(trial.job.seed)
    rows, labels = _complete_rows(trial.data)
    counts = np.minimum([budget.TUNING_SEEN, budget.TUNING_HIDDEN], len(rows) // 3)
    while True:
        hidden = (rng.permutation(labels.max() + 1) % 3 == 0)[labels]
        sides = zip((rows[~hidden], rows[hidden]), counts, strict=True)
        parts = (np.resize(rng.permutation(side), count) for side, count in sides)
        yield replace(search.potential, model=HeldOutError(model, *parts))
