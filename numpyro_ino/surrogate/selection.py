"""Choosing among the candidates by their errors on held-out functions."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numpyro_ino.memory import TooLargeError
from numpyro_ino.solvers import Inducing, Solver
from numpyro_ino.solvers.base import UnsuitableSolverError
from numpyro_ino.surrogate import budget
from numpyro_ino.surrogate.candidates import Candidate
from numpyro_ino.surrogate.dataset import Dataset
from numpyro_ino.surrogate.hyperpriors import ANGLE_SUFFIX
from numpyro_ino.surrogate.progress import Progress
from numpyro_ino.surrogate.scores import errors_of_the_mean, score, to_average
from numpyro_ino.surrogate.search import Search, search_for_mode
from numpyro_ino.surrogate.trial import Trial


class Selection(NamedTuple):
    """The `best` search, the `partners` to average with it, and any `scores` that were compared."""

    best: Search
    partners: list[Search]
    scores: dict[str, float]


def select_candidates(
    candidates: list[Candidate], data: Dataset, solver: str | Solver, seed: int, progress: Progress
) -> Selection:
    """Search each candidate that is worth trying, in turn, and compare their held-out errors."""
    first, *others = candidates
    leader = first.name
    searches = {
        leader: search_for_mode(_first_trial(first, data, solver, seed, progress), progress)
    }
    if not others:
        return Selection(searches[leader], [], {})

    errors = {leader: searches[leader].errors()}
    for candidate in others:
        best, to_beat = searches[leader], score(errors[leader], data)
        trial = worth_trying(candidate, best.trial, to_beat)
        if isinstance(trial, str):
            progress.say(f"Skipped the {candidate.name} prior, as {trial}.")
            continue
        trial = trial.holding(_inherited(best)) if candidate.inherits else trial
        searches[candidate.name] = search = search_for_mode(trial, progress)
        errors[candidate.name] = _screened_errors(search, to_beat)
        own = score(errors[candidate.name], data)
        if _is_screened(best.trial) and own < to_beat < budget.SCREENING_GAIN * own:
            errors[leader] = best.errors()
        if own < candidate.limits.margin * score(errors[leader], data):
            leader = candidate.name

    scores = {
        name: score(x, data) for name, x in (errors | {"mean": errors_of_the_mean(data)}).items()
    }
    listed = ", ".join(f"{name} {value:.3g}" for name, value in scores.items())
    progress.say(f"Kept the {leader} prior. Held-out error over the outputs' spread: {listed}.")
    if averaged := to_average(leader, errors, data):
        together = score(np.mean([errors[name] for name in (leader, *averaged)], axis=0), data)
        progress.say(
            f"Predictions average it with the {' and the '.join(averaged)} prior. "
            f"Together they score {together:.3g}."
        )
    return Selection(searches[leader], [searches[name] for name in averaged], scores)


def worth_trying(candidate: Candidate, best: Trial, best_score: float) -> Trial | str:
    """The trial of a candidate against the `best` so far; or why there is none."""
    limits, leader, job = candidate.limits, best.candidate, best.job
    way_in = f'. prior="{candidate.name}" asks for it'
    crosses = best.data.source.crosses or not best.data.grid.ndim  # which leaves few candidates
    if best_score < limits.needless_below and not crosses:
        return f"the {leader.name} prior's error is already below {limits.needless_below:g}{way_in}"
    if (base := candidate.builds_on) and base != leader:
        return f"it builds on the {base.name} prior, and the {leader.name} one is ahead{way_in}"
    try:
        trial = Trial.of(candidate, best.data, job.requested, job.seed)
    except UnsuitableSolverError:
        return f"the {getattr(job.requested, 'name', job.requested)} solver cannot evaluate it"
    except TooLargeError:
        return "it would not fit in memory"
    covariance = trial.job.covariance
    too_large = (
        trial.plan.solver.cost(covariance, trial.job.noise_structure).work > limits.most_work
        or covariance.domain.size > limits.most_points
        or covariance.pair_size > limits.most_pair_size
        or covariance.count**2 * covariance.pair_size > limits.most_entries
    )
    return f"the job is too large{way_in}" if too_large and not crosses else trial


def _first_trial(
    candidate: Candidate, data: Dataset, solver: str | Solver, seed: int, progress: Progress
) -> Trial:
    trial = Trial.of(candidate, data, solver, seed)
    if not (candidate.inherits and candidate.builds_on):
        return trial
    base = search_for_mode(Trial.of(candidate.builds_on, data, "auto", seed), progress)
    return trial.holding(_inherited(base))


def _inherited(search: Search) -> dict[str, np.ndarray]:
    """The sites of the hidden layer: all but the outputs' scale and the noise."""
    own = ("scale" + ANGLE_SUFFIX, "noise" + ANGLE_SUFFIX)
    return {name: value for name, value in search.sites.items() if name not in own}


def _is_screened(trial: Trial) -> bool:
    inducing = isinstance(trial.plan.solver, Inducing)
    return inducing and trial.job.covariance.size > budget.SCREENING_POINTS


def _screened_errors(search: Search, to_beat: float) -> np.ndarray:
    """The held-out errors, from fewer inducing points wherever those settle the comparison."""
    solver = search.trial.plan.solver
    if isinstance(solver, Inducing) and _is_screened(search.trial):
        errors = search.errors(replace(solver, count=min(solver.count, budget.SCREENING_POINTS)))
        own = score(errors, search.trial.data)
        wins = own < search.trial.candidate.limits.margin * to_beat
        if wins or budget.SCREENING_GAIN * to_beat < own < np.inf:
            return errors
    return search.errors()
