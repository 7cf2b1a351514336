"""Setting a local prior's hidden layer by held-out error, in place of the likelihood.

The likelihood takes every error to be Gaussian and of one size. Where a few values, as at a front,
hold most of the error, it fits the many easy ones instead.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from numpyro_ino.inference.adam import descend_with_adam
from numpyro_ino.inference.potential import Potential
from numpyro_ino.linalg.matrices import plus_diagonal
from numpyro_ino.surrogate import budget
from numpyro_ino.surrogate.hyperpriors import hidden_layer
from numpyro_ino.surrogate.model import Model
from numpyro_ino.surrogate.progress import Progress
from numpyro_ino.surrogate.scores import clearly_better
from numpyro_ino.surrogate.search import Search, search_for_mode
from numpyro_ino.surrogate.trial import Trial


class HeldOutError(eqx.Module):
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
    """`search` with its hidden layer held at the least held-out error, if that is clearly better."""
    trial, steps = search.trial, budget.TUNING_STEPS
    if len(np.unique(trial.data.labels[trial.data.observed.all(-1).any(axis=tuple(range(1, trial.data.grid.ndim + 1)))])) < budget.FEWEST_FOR_TUNING:
        return search
    tracked = progress.tracker(f"{trial.candidate.name} prior, held-out error")(range(steps))
    batches = (batch for _, batch in zip(tracked, _batches(search), strict=False))
    sites = search.potential.latents.unravel(descend_with_adam(batches, search.ends[0].position, steps))
    result = search_for_mode(trial.holding(hidden_layer(sites)), progress, sites)
    from numpyro_ino.surrogate.scores import score
    progress.say(f"TUNED {score(search.quick_errors(), trial.data)} {score(result.quick_errors(), trial.data)}")
    better = clearly_better(result.quick_errors(), search.quick_errors(), trial.data)
    return result if better else search


def _batches(search: Search) -> Iterator[Potential]:
    """Each hides a new third of the functions, and takes some values of those and of the rest."""
    trial, data = search.trial, search.trial.data
    model, rng = jax.device_put(trial.model), np.random.default_rng(trial.job.seed)
    rows = np.flatnonzero(data.observed.all(-1) & data.grid.free)
    names, labels = np.unique(data.labels[rows // data.grid.size], return_inverse=True)
    counts = np.minimum([budget.TUNING_SEEN, budget.TUNING_HIDDEN], len(rows) // 3)
    while True:
        hidden = (rng.permutation(len(names)) % 3 == 0)[labels]
        parts = (np.resize(rng.permutation(x), k) for x, k in zip((rows[~hidden], rows[hidden]), counts, strict=True))
        yield replace(search.potential, model=HeldOutError(model, *parts))
