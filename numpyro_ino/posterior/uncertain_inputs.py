"""How the outputs vary when new inputs are known only in part: with gaps, or on a coarser grid."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.memory import at_once, require_memory
from numpyro_ino.posterior.new_runs import NewRuns
from numpyro_ino.precision import array_module, is_concrete
from numpyro_ino.preprocessing.stages import ProcessStage
from numpyro_ino.preprocessing.units import StandardUnits, Units


def output_spread(runs: NewRuns, predictor: Ensemble, units: Units) -> Any:
    """A square root of the covariance that the inputs' errors give to the outputs.

    Each column is how the mean of the first draw moves when one of `runs.errors` is added.

    Returns:
        `(n, *units.domain.shape, channels, k)`, before any transform; None if there are no errors.
    """
    if not (runs.is_uncertain and isinstance(units, StandardUnits)):
        return None
    draw = predictor.select(slice(1))
    count, examples = len(runs.functions), runs.training.example_count
    shape = (count, *units.domain.shape, draw.outputs.shape[-1], examples)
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
        means = ProcessStage(draw, units)(moved.reshape(-1, *moved.shape[2:]), scalars)
        means = means.reshape(len(moved), examples + 1, *shape[1:-1])
        changes = (means[:, 1:] - means[:, :1]) / np.sqrt(examples)
        return array_module(changes).moveaxis(changes, 1, -1)

    if is_concrete((runs.functions, runs.scalars, runs.gaps, draw)):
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
