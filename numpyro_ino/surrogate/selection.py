"""Choosing among the candidates by their errors on held-out functions."""

from dataclasses import replace

import numpy as np

from numpyro_ino.memory import TooLargeError
from numpyro_ino.solvers import Inducing, Solver
from numpyro_ino.solvers.base import UnsuitableSolverError
from numpyro_ino.surrogate import budget
from numpyro_ino.surrogate.candidates import Candidate
from numpyro_ino.surrogate.dataset import Dataset
from numpyro_ino.surrogate.hyperpriors import ANGLE_SUFFIX
from numpyro_ino.surrogate.progress import Progress
from numpyro_ino.surrogate.search import Search, search_for_mode
from numpyro_ino.surrogate.trial import Trial


def select_candidate(
    candidates: list[Candidate], data: Dataset, solver: str | Solver, seed: int, progress: Progress
) -> tuple[Search, dict[str, float]]:
    """Search each candidate that is worth trying, in turn.

    Returns:
        The search of the one that predicts best, and each one's score if there was a choice.
    """
    first, *others = candidates
    best = search_for_mode(_first_trial(first, data, solver, seed, progress), progress)
    if not others:
        return best, {}

    scores = {first.name: best.score()}
    for candidate in others:
        leader = best.trial.candidate.name
        trial = worth_trying(candidate, best.trial, scores[leader])
        if isinstance(trial, str):
            progress.say(f"Skipped the {candidate.name} prior, as {trial}.")
            continue
        trial = trial.holding(_inherited(best)) if candidate.inherits else trial
        search = search_for_mode(trial, progress)
        scores[candidate.name] = score = _screened_score(search, scores[leader])
        if _is_screened(best.trial) and 1 < scores[leader] / score < budget.SCREENING_GAIN:
            scores[leader] = best.score()
        if score < budget.MARGIN * scores[leader]:
            best = search
    listed = ", ".join(f"{name} {score:.3g}" for name, score in scores.items())
    kept = best.trial.candidate.name
    progress.say(f"Kept the {kept} prior. Held-out error over the outputs' spread: {listed}.")
    return best, scores


def worth_trying(candidate: Candidate, best: Trial, score: float) -> Trial | str:
    """The trial of a candidate against the `best` so far, which has this `score`; or why not."""
    limits, leader, job = candidate.limits, best.candidate, best.job
    way_in = f'. prior="{candidate.name}" asks for it'
    if score < limits.needless_below:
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
        or covariance.pair_size > limits.most_pair_size
        or covariance.count**2 * covariance.pair_size > limits.most_entries
    )
    return f"the job is too large{way_in}" if too_large else trial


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


def _screened_score(search: Search, to_beat: float) -> float:
    """The score, from fewer inducing points wherever those settle the comparison."""
    solver = search.trial.plan.solver
    if isinstance(solver, Inducing) and _is_screened(search.trial):
        score = search.score(replace(solver, count=min(solver.count, budget.SCREENING_POINTS)))
        if score < budget.MARGIN * to_beat or budget.SCREENING_GAIN * to_beat < score < np.inf:
            return score
    return search.score()
