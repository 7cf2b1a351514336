"""How the outputs vary when new inputs are known only in part: with gaps, or on a coarser grid."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.memory import at_once, require_memory
from numpyro_ino.posterior.new_runs import NewRuns
from numpyro_ino.precision import array_module, is_concrete
from numpyro_ino.predictors.base import Predictor, Request


def output_spread(runs: NewRuns, predictor: Predictor, component: int) -> Any:
    """A square root of the covariance that the inputs' errors give to one `component`'s outputs.

    Each column is how the mean of its first draw moves when one of `runs.errors` is added.

    Returns:
        `(n, *domain.shape, channels, k)` on the training domain, before any transform; None if
        there are no errors.
    """
    if not runs.is_uncertain:
        return None
    domain, channels = runs.training.layout.domain, runs.training.layout.out_channels or 1
    count, examples = len(runs.functions), runs.training.example_count
    shape = (count, *domain.shape, channels, examples)
    require_memory(
        24 * np.prod(shape, dtype=float),
        f"Carrying the inputs' gaps into the bands of {count} functions",
        "Predict fewer functions at a time.",
    )

    def columns(some: NewRuns) -> Any:
        errors, xp = some.errors(), array_module(some.functions, some.gaps)
        moved = some.interpolated()[:, None] + xp.concatenate([0 * errors[:, :1], errors], 1)
        scalars = some.scalars
        if scalars is not None:
            scalars = array_module(scalars).repeat(scalars, examples + 1, 0)
        request = Request(moved.reshape(-1, *moved.shape[2:]), scalars, runs.read_on, domain)
        query = predictor.components(request)[component].on_nodes()
        parts = [x[0] for x in query.chunks(_mean, joint=False, width=1, draws=np.arange(1))]
        means = (
            array_module(parts).concatenate(parts).reshape(len(moved), examples + 1, *shape[1:-1])
        )
        changes = (means[:, 1:] - means[:, :1]) / np.sqrt(examples)
        return array_module(changes).moveaxis(changes, 1, -1)

    if is_concrete((runs.functions, runs.scalars, runs.gaps)):
        spread, rows = np.zeros(shape), np.flatnonzero(runs.uncertain_rows)
        step = at_once(len(rows), 64 * examples * runs.functions[0].size)
        with jax.core.eval_context():
            for start in range(0, len(rows), step):
                spread[rows[start : start + step]] = columns(
                    runs.select(rows[start : start + step])
                )
        return spread

    # Under `jit` nobody knows beforehand whether there are gaps. Without them this costs nothing.
    @jax.checkpoint
    def spread_if_needed(functions: jax.Array, scalars: Any) -> jax.Array:
        traced = replace(runs, functions=functions, scalars=scalars)
        needed = runs.uncertain_rows.any()
        return jax.lax.cond(needed, lambda: columns(traced), lambda: jnp.zeros(shape))

    return spread_if_needed(runs.functions, runs.scalars)


def _mean(gaussian: Gaussian, *_: Any) -> Any:
    return gaussian.mean
