"""Choosing among the candidates by their errors on held-out functions."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numpyro_ino.device import Workers
from numpyro_ino.domains.grid import Grid
from numpyro_ino.memory import TooLargeError
from numpyro_ino.solvers import Inducing, Solver
from numpyro_ino.solvers.base import UnsuitableSolverError
from numpyro_ino.surrogate import budget
from numpyro_ino.surrogate.candidates import Candidate
from numpyro_ino.surrogate.dataset import Dataset
from numpyro_ino.surrogate.hyperpriors import hidden_layer
from numpyro_ino.surrogate.lookahead import Lookahead
from numpyro_ino.surrogate.progress import Progress
from numpyro_ino.surrogate.scores import errors_of_the_mean, score, to_average
from numpyro_ino.surrogate.search import Search, search_again, search_for_mode
from numpyro_ino.surrogate.trial import Trial
from numpyro_ino.surrogate.tuning import tuned


class Selection(NamedTuple):
    """The `best` search, and the `partners` to average with it.

    Attributes:
        others: All the searches but the best, in the order of their scores.
        scores: Those that were compared, by name.
    """

    best: Search
    partners: list[Search]
    others: list[Search]
    scores: dict[str, float]


def select_candidates(
    candidates: list[Candidate], data: Dataset, solver: str | Solver, seed: int, progress: Progress
) -> Selection:
    """Search each candidate that is worth trying, in turn, and compare their held-out errors."""
    first = _first_trial(candidates[0], data, solver, seed, progress)
    if len(candidates) == 1:
        return Selection(search_for_mode(first, progress), [], [], {})
    with Workers(2) as workers:
        return _compare(first, candidates[1:], Lookahead(workers, progress), progress)


def _compare(
    first: Trial, others: list[Candidate], lookahead: Lookahead, progress: Progress
) -> Selection:
    data, leader = first.data, first.candidate.name
    if lookahead.start(first):
        lookahead.start(worth_trying(others[0], first, {leader: np.inf}))
    searches = {leader: lookahead.search(first)}
    errors = {leader: searches[leader].errors()}
    for candidate, following in itertools.zip_longest(others, others[1:]):
        best, scores = searches[leader], {name: score(x, data) for name, x in errors.items()}
        trial, to_beat = worth_trying(candidate, best.trial, scores), scores[leader]
        if isinstance(trial, str):
            progress.say(f"Skipped the {candidate.name} prior, as {trial}.")
            continue
        if lookahead.start(trial) and following:
            lookahead.start(worth_trying(following, best.trial, scores))
        search = lookahead.search(trial)
        if candidate.tunable and _tuning_could_win(search, to_beat):
            search = tuned(search, progress)
        searches[candidate.name] = search
        errors[candidate.name] = _screened_errors(search, to_beat)
        own = score(errors[candidate.name], data)
        if own < to_beat < budget.SCREENING_GAIN * own:
            errors[leader] = best.errors()
        if own < candidate.limits.margin * score(errors[leader], data):
            leader = candidate.name

    scores = {
        name: score(x, data) for name, x in (errors | {"mean": errors_of_the_mean(data)}).items()
    }
    listed = ", ".join(f"{name} {value:.3g}" for name, value in scores.items())
    progress.say(f"Kept the {leader} prior. Held-out error over the outputs' spread: {listed}.")
    averaged = () if data.earlier else _to_average(leader, errors, data, progress)
    partners = [searches[name] for name in averaged]
    rest = [searches[name] for name in sorted(errors, key=scores.__getitem__) if name != leader]
    return Selection(searches[leader], partners, rest, scores)


def adopt(selection: Selection, best: Search, progress: Progress) -> Selection:
    """`selection` on the data of a new `best`. Its partners stay if they still help."""
    data, leader = best.trial.data, best.trial.candidate.name
    partners = (x for x in selection.partners if x.trial.candidate.name != leader)
    searches = [best, *(search_if_affordable(x, data, progress) for x in partners)]
    named = {x.trial.candidate.name: x for x in searches if isinstance(x, Search)}
    errors = {name: search.quick_errors() for name, search in named.items()}
    averaged = _to_average(leader, errors, data, progress)
    if selection.partners and not averaged:
        progress.say("Predictions are no longer averaged.")
    scores = selection.scores | {name: score(x, data) for name, x in errors.items()}
    return Selection(best, [named[name] for name in averaged], selection.others, scores)


def search_if_affordable(
    search: Search, data: Dataset, progress: Progress, insist: bool = False
) -> Search | str:
    """As `search_again`; or unless `insist`, why the job on `data` is not worth its time."""
    if not insist:
        try:
            trial = search.trial.on(data)
        except UnsuitableSolverError:
            return "the solver cannot take them"
        except TooLargeError:
            return "the job would not fit in memory"
        if trial.work > budget.WORK_FOR_SYMMETRY * trial.candidate.limits.most_work:
            return "the job would be too large"
    return search_again(search, data, progress)


def _to_average(
    leader: str, errors: dict[str, np.ndarray], data: Dataset, progress: Progress
) -> tuple[str, ...]:
    if averaged := to_average(leader, errors, data):
        together = score(np.mean([errors[name] for name in (leader, *averaged)], axis=0), data)
        progress.say(
            f"Predictions average it with the {' and the '.join(averaged)} prior. "
            f"Together they score {together:.3g}."
        )
    return averaged


def worth_trying(candidate: Candidate, best: Trial, scores: dict[str, float]) -> Trial | str:
    """A candidate's trial against the `best`, given the `scores` so far; or why there is none."""
    limits, leader, job = candidate.limits, best.candidate, best.job
    best_score = scores[leader.name]
    way_in = f'. prior="{candidate.name}" asks for it'
    crosses = best.data.source.crosses or not best.data.grid.ndim  # which leaves few candidates
    if best_score < limits.needless_below and not crosses:
        return f"the {leader.name} prior's error is already below {limits.needless_below:g}{way_in}"
    try:
        trial = Trial.of(candidate, best.data, job.requested, job.seed)
    except UnsuitableSolverError:
        return f"the {getattr(job.requested, 'name', job.requested)} solver cannot evaluate it"
    except TooLargeError:
        return "it would not fit in memory"
    stand_in = scores.get(limits.stand_in or "", 0)
    if trial.plan.without_nuts and stand_in > limits.hopeless * best_score:
        return f"it would be slow, and the {limits.stand_in} prior is far behind{way_in}"
    covariance = trial.job.covariance
    too_large = trial.work > limits.most_work
    if isinstance(covariance.domain, Grid):  # on a mesh, no solver of theirs forms points² values
        too_large |= covariance.domain.size > limits.most_points
        too_large |= covariance.pair_size > limits.most_pair_size
    return f"the job is too large{way_in}" if too_large and not crosses else trial


def _first_trial(
    candidate: Candidate, data: Dataset, solver: str | Solver, seed: int, progress: Progress
) -> Trial:
    trial = Trial.of(candidate, data, solver, seed)
    if candidate.builds_on is None:
        return trial
    base = search_for_mode(Trial.of(candidate.builds_on, data, "auto", seed), progress)
    return trial.holding(hidden_layer(base.sites))


def _tuning_could_win(search: Search, to_beat: float) -> bool:
    data, reach = search.trial.data, budget.TUNING_GAIN * to_beat
    if score(search.quick_errors(), data) < reach:
        return True
    return score(_screened_errors(search, to_beat), data) < reach


def _screened_errors(search: Search, to_beat: float) -> np.ndarray:
    """The held-out errors, from fewer inducing points wherever those settle the comparison."""
    data, solver, errors = search.trial.data, search.trial.plan.solver, search.quick_errors()
    own, needed = score(errors, data), search.trial.candidate.limits.margin * to_beat
    if own < needed or budget.SCREENING_GAIN * to_beat < own < np.inf:
        return errors
    if isinstance(solver, Inducing) and solver.count > 3 * budget.SCREENING_POINTS:
        # Twice the points cost a third of what all do. The rest gain no more than these did.
        errors = search.errors(replace(solver, count=2 * budget.SCREENING_POINTS))
        if (doubled := score(errors, data)) < needed or doubled**2 / own > to_beat:
            return errors
    return search.errors()
