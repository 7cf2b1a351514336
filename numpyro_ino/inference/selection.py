"""Choosing among the default priors by their errors on held-out functions."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from numpyro_ino.inference.dataset import Dataset
from numpyro_ino.inference.priors import CANDIDATES
from numpyro_ino.inference.progress import Progress
from numpyro_ino.inference.trial import Trial
from numpyro_ino.kernels import Kernel
from numpyro_ino.memory import TooLargeError
from numpyro_ino.solvers import Inducing, Solver


@dataclass(frozen=True)
class _Rules:
    """When a prior is tried unasked, and how.

    Attributes:
        starts: Of the search for its mode.
        most_work: Of one factorisation.
        most_entries: Of its covariance on the torus, for one pair of functions and for all.
        accurate: An error, as a share of the outputs' spread, below which it cannot pay off.
        builds_on: The prior that must be in the lead.
        barred: The solvers that cannot evaluate it.
    """

    starts: int = 1
    most_work: float = np.inf
    most_entries: tuple[float, float] = (np.inf, np.inf)
    accurate: float = 0.0
    builds_on: str | None = None
    barred: tuple[str, ...] = ()


_RULES = {
    "custom": _Rules(starts=4),
    "stationary": _Rules(starts=3),
    "position": _Rules(most_work=3e11),
    "local": _Rules(
        most_work=1e13, most_entries=(2**27, np.inf), accurate=1e-3, barred=("spectral",)
    ),
    "layered": _Rules(
        most_work=8e11,
        most_entries=(2**16, 2e8),
        accurate=0.05,
        builds_on="local",
        barred=("spectral", "inducing"),
    ),
    "deep": _Rules(most_work=2e10, accurate=0.1, builds_on="stationary", barred=("inducing",)),
}
# A later, more elaborate candidate must cut the error to this share of the best so far.
_MARGIN = 0.98
# The inducing solver is first scored with fewer sites, and with all only where that could matter:
# they have cut the error by up to this factor.
_SCREENING_SITES, _CLOSE = 800, 1.4


def select_prior(
    data: Dataset,
    prior: str | Callable[[], Kernel] | None,
    solver: str | Solver,
    seed: int,
    progress: Progress,
) -> tuple[Trial, dict[str, float]]:
    """The trial that predicts best, and each one's score if there was a choice to make."""
    _check_prior(prior, data)
    best = Trial(data, prior or ("position" if data.inputs is None else "stationary"), solver, seed)
    if prior == "layered":
        base = Trial(data, "local", "auto", seed)
        _search(base, progress)
        best = Trial(data, "layered", solver, seed, base)
    if prior is None and data.inputs is None:
        progress.say("Used the position prior, the only one for scalars alone.")
    if prior is not None or data.inputs is None:
        _search(best, progress)
        return best, {}

    scores = {best.name: _score(best, progress)}
    for name in CANDIDATES[1:]:
        trial = _worth_trying(name, best, scores[best.name], solver)
        if isinstance(trial, str):
            progress.say(f"Skipped the {name} prior, as {trial}.")
            continue
        scores[name] = _score(trial, progress, scores[best.name])
        if best.name == "local" and 1 < scores[best.name] / scores[name] < _CLOSE:
            scores[best.name] = best.score()
        if scores[name] < _MARGIN * scores[best.name]:
            best = trial
    listed = ", ".join(f"{name} {score:.3g}" for name, score in scores.items())
    progress.say(f"Kept the {best.name} prior. Held-out error over the outputs' spread: {listed}.")
    return best, scores


def _check_prior(prior: object, data: Dataset) -> None:
    if not (prior is None or callable(prior) or (isinstance(prior, str) and prior in CANDIDATES)):
        hint = " For a fixed kernel, pass prior=lambda: kernel." * isinstance(prior, Kernel)
        raise ValueError(
            f"prior must be one of {list(CANDIDATES)}, or a function of no arguments that returns "
            f"a kernel, not {prior!r}.{hint}"
        )
    if prior == "deep" and data.inputs is None:
        raise ValueError('The deep prior needs input functions. For scalars, use prior="position".')


def _search(trial: Trial, progress: Progress) -> None:
    trial.search(_RULES[trial.name].starts, progress.tracker(f"{trial.name} prior, starts"))


def _score(trial: Trial, progress: Progress, to_beat: float | None = None) -> float:
    _search(trial, progress)
    solver = trial.plan.solver
    if to_beat and isinstance(solver, Inducing) and trial.outputs[..., 0].size > _SCREENING_SITES:
        score = trial.score(replace(solver, count=min(solver.count, _SCREENING_SITES)))
        if score < _MARGIN * to_beat or _CLOSE * to_beat < score < np.inf:
            return score
    return trial.score()


def _worth_trying(name: str, best: Trial, score: float, solver: str | Solver) -> Trial | str:
    """The trial of a candidate, or why there is none."""
    rules, requested = _RULES[name], solver if isinstance(solver, str) else solver.name
    way_in = f'. prior="{name}" asks for it'
    if requested in rules.barred:
        return f"the {requested} solver cannot evaluate it"
    if score < rules.accurate:
        return f"the {best.name} prior's error is already below {rules.accurate:g}{way_in}"
    if rules.builds_on not in (None, best.name):
        return f"it builds on the {rules.builds_on} prior, and the {best.name} one is ahead{way_in}"
    try:
        trial = Trial(best.data, name, solver, best.seed, best if name == "layered" else None)
    except TooLargeError:
        return "it would not fit in memory"
    gram = trial.gram
    entries = gram.pair_entries, gram.count**2 * gram.pair_entries
    work = trial.plan.solver.work(gram, trial.missing)
    if work > rules.most_work or np.greater(entries, rules.most_entries).any():
        return f"the job is too large{way_in}"
    return trial
