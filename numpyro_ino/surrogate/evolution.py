"""When `fit` trains an `EvolutionNO`, when it gives up on one, and when it looks no further."""

import numpy as np

from numpyro_ino.evolution.operator import STEPS
from numpyro_ino.evolution.training import ROUNDS
from numpyro_ino.posterior.evolving import (
    FOLDS,
    Evolution,
    evolution_work,
    untrained,
    why_no_evolution,
)
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.progress import Progress
from numpyro_ino.surrogate import judge
from numpyro_ino.surrogate.budget import Budget
from numpyro_ino.surrogate.rules import RULES


def why_no_step(data: TrainingData, error: float) -> str | None:
    """Why the step is not worth training, where the best operator so far has this `error`."""
    if reason := why_no_evolution(data):
        return reason
    if error < RULES.solved:
        return f"the error is already below {RULES.solved:g}"
    if data.counted.sum() < RULES.values_per_parameter * untrained(data, STEPS).equation.size:
        return f"there are fewer than {RULES.values_per_parameter} values for each of its weights"
    return None


def trained_step(
    data: TrainingData, effort: str, budget: Budget, seed: int, progress: Progress
) -> Evolution:
    """It gives up as soon as the step cannot be expected to beat `budget.rival`."""
    more = RULES.thorough if effort == "thorough" else 1
    steps, rounds = STEPS * round(more**0.5), ROUNDS * round(more**0.5)
    work = evolution_work(data, steps, rounds)
    budget.spend(0, work)

    errors: list[float] = []

    def watch(error: float) -> None:
        errors.append(error)
        budget.spend(work / rounds / FOLDS)
        if (done := len(errors)) < RULES.fewest_rounds:
            return
        # It is taken to go on falling by the power of the time that the last two rounds show.
        power = min(np.log(error / errors[-3]) / np.log(done / (done - 2)), 0)
        evidence = f"after {done} of {rounds} rounds it still errs by {error:.3g}"
        budget.promise(error * (rounds / done) ** power, evidence)

    options = {"steps": steps, "rounds": rounds, "seed": seed}
    step = Evolution(data, progress=progress.shown, watch=watch, **options)
    budget.spend(work - work / FOLDS)
    return step


def outweighs_the_step(conditioning: float, data: TrainingData) -> bool:
    """Whether the work of `conditioning` would, with symmetries, exceed that of training the step.

    Each axis may double the orbits, whose factors cost their square.
    """
    return conditioning * 4**data.grid.ndim > evolution_work(data, STEPS, ROUNDS)


def is_slow(data: TrainingData) -> bool:
    """Whether each output value stays near its input's, so that a local prior may be far ahead."""
    state, outputs = untrained(data, STEPS).state, data.values
    change = outputs - np.asarray(data.inputs)[..., state : state + outputs.shape[-1]]
    return judge.score(np.where(data.counted, change, np.nan), data) < RULES.slow_change
