"""Further stages: a local operator that reads the prediction so far, and corrects it.

It learns from held-out predictions, which err as those for new inputs will. But each of them has
seen all the other runs, so a stage's own held-out error can mislead. It is judged on runs that no
stage has seen.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_ino.domains.grid import Grid
from numpyro_ino.preprocessing.gaps import complete_outputs
from numpyro_ino.solvers import Solver
from numpyro_ino.surrogate import budget
from numpyro_ino.surrogate.candidates import Local, Stationary
from numpyro_ino.surrogate.catalogue import corrector_for
from numpyro_ino.surrogate.dataset import Dataset, Earlier
from numpyro_ino.surrogate.networks import train_networks
from numpyro_ino.surrogate.options import AUTO, Options
from numpyro_ino.surrogate.progress import Progress
from numpyro_ino.surrogate.scores import clearly_better, score
from numpyro_ino.surrogate.search import Search, search_for_mode
from numpyro_ino.surrogate.selection import Selection, select_candidates
from numpyro_ino.surrogate.trial import Trial
from numpyro_ino.surrogate.tuning import tuned

# It gives the stage after a chain, if there is to be one; and whether yet another may follow.
NextStage = Callable[[list[Search], Progress], tuple[Search | None, bool]]


def check_stages(options: Options, data: Dataset) -> None:
    """Raise if several stages are asked for, and the data cannot have them."""
    if options.thorough and options.stages != AUTO and not isinstance(data.grid, Grid):
        raise ValueError(
            'effort="thorough" trains finite operators, which need a Grid. Pass effort="normal".'
        )
    if options.stages not in (AUTO, 1) and not _on_one_grid(data):
        remedy = 'effort="normal" and stages=1' if options.thorough else "stages=1"
        raise ValueError(
            "A later stage reads the input and the prediction side by side, so it needs input "
            f"functions on the outputs' domain. Pass {remedy}."
        )


def add_stages(selection: Selection, options: Options, progress: Progress) -> Selection:
    """As many stages as are asked for, or as pay. The last is the result's best search."""
    first = selection.best
    if isinstance(options.stages, str):
        chain = _chain(first, budget.MOST_STAGES, _next_if_it_pays, progress)
        if options.thorough and (search := _networks_if_they_pay(first, chain[-1], progress)):
            chain = [search]
    else:
        if options.thorough:
            data = _after_networks(first, progress)
            first = _corrector(first, data, options.chooses, progress)
        chain = _chain(first, options.stages - options.thorough, _next, progress)
    if chain == [selection.best]:
        return selection
    names = ["finite operators"] * bool(chain[0].trial.data.earlier)
    names += [f"the {search.trial.candidate.name} prior" for search in chain]
    progress.say(
        f"Predictions have {len(names)} stages: {', then '.join(names)}. Each corrects the one "
        "before, and the hyperparameters are the last one's."
    )
    return Selection(chain[-1], [], [], selection.scores)


def _chain(first: Search, most: int, next_stage: NextStage, progress: Progress) -> list[Search]:
    """Up to `most` stages. Each is found with the quick solver, and kept with the full one."""
    chain, goes_on = [first], True
    while goes_on and len(chain) < most:
        search, goes_on = next_stage(chain, progress)
        if search:
            chain.append(search.on(_following(chain[-1], None)))
    return chain


def _networks_if_they_pay(first: Search, rival: Search, progress: Progress) -> Search | None:
    """The corrector of trained finite operators, if it predicts clearly better than `rival`."""
    data = first.trial.data
    if not (_on_one_grid(data) and isinstance(data.grid, Grid)):
        progress.say("Trained no finite operators: they need inputs and outputs on one Grid.")
        return None
    data, before = _after_networks(first, progress), rival.quick_errors()
    after, search = _earlier_errors(data), None
    if score(after, data) < budget.CORRECTOR_GAIN * score(before, data):
        search = _corrector(first, data, True, progress)
        after = search.quick_errors()
    pays = search is not None and clearly_better(after, before, data)
    progress.say(
        f"{'Kept' if pays else 'Dropped'} the finite operators: the held-out error is "
        f"{score(after, data):.3g}, against {score(before, data):.3g}."
    )
    return search if pays else None


def _after_networks(first: Search, progress: Progress) -> Dataset:
    """The data for the stage after finite operators, which are trained here."""
    trial = first.trial
    data = replace(trial.data, earlier=train_networks(trial.data, trial.job.seed, progress))
    progress.say(
        "Trained finite operators on folds of the runs. On the runs that each had not seen, the "
        f"error is {score(_earlier_errors(data), data):.3g}. An infinite operator corrects them."
    )
    return data


def _corrector(first: Search, data: Dataset, chooses: bool, progress: Progress) -> Search:
    """A prior on what the finite operators leave: the better of two, or that of `first`."""
    trial = first.trial
    candidates = [Stationary(), Local()] if chooses else [trial.candidate]
    return select_candidates(candidates, data, trial.job.requested, trial.job.seed, progress).best


def _earlier_errors(data: Dataset) -> np.ndarray:
    assert data.earlier is not None
    errors = data.outputs - data.transform(data.earlier.held_out)
    return np.where(data.counted, errors, np.nan)


def _on_one_grid(data: Dataset) -> bool:
    return data.inputs is not None and bool(data.grid.ndim) and not data.source.crosses


def _following(search: Search, solver: Solver | None) -> Dataset:
    """The data for the stage after `search`, which conditions with the plan's solver or this."""
    data, held_out = search.trial.data, search.validation(solver).mean
    # At walls and gaps nothing was predicted, and the run's own values must not show there.
    free: Any = held_out[:, data.grid.free]
    standard = np.asarray(data.grid.spread(free))
    values = search.trial.units.outputs.restore(standard)
    values = complete_outputs(values, data.observed | ~data.grid.free[..., None], data.grid)
    return replace(data, earlier=Earlier(search.as_stage(solver, factorised=False), values))


def _trial_after(search: Search) -> Trial:
    trial, data = search.trial, _following(search, search.quick_solver)
    return Trial.of(corrector_for(data), data, "auto", trial.job.seed)


def _next(chain: list[Search], progress: Progress) -> tuple[Search, bool]:
    return tuned(search_for_mode(_trial_after(chain[-1]), progress), progress), True


def _next_if_it_pays(chain: list[Search], progress: Progress) -> tuple[Search | None, bool]:
    last, data = chain[-1], chain[0].trial.data
    if not _on_one_grid(data) or len(data.outputs) < budget.FEWEST_FOR_STAGES:
        return None, False
    if score(last.quick_errors(), data) < budget.STAGES_NEEDLESS_BELOW:
        return None, False
    name = f"stage {len(chain) + 1}"
    trial = _trial_after(last)
    if trial.work > budget.MOST_STAGE_WORK:
        progress.say(
            f"Skipped {name}, as the job is too large. stages={len(chain) + 1} asks for it."
        )
        return None, False
    search = tuned(search_for_mode(trial, progress), progress)
    before, after, judged = last.quick_errors(), search.quick_errors(), "held-out functions"
    if score(after, data) < budget.STAGE_WORTH_JUDGING * score(before, data):
        before, after = _on_unseen([*chain, search])
        judged = f"{len(before)} functions that no stage had seen"
    pays = clearly_better(after, before, data, budget.STAGE_MARGIN, budget.STAGE_ERRORS)
    progress.say(
        f"{'Kept' if pays else 'Dropped'} {name}: on {judged} the error is "
        f"{score(after, data):.3g}, against {score(before, data):.3g}."
    )
    if not pays:
        return None, False
    return search, score(after, data) < budget.STAGE_WORTH_FOLLOWING * score(before, data)


def _on_unseen(chain: list[Search]) -> list[np.ndarray]:
    """The errors of the last two stages, with all of `chain` conditioned on other runs."""
    data = chain[0].trial.data
    folds = data.labels % budget.FOLDS
    errors: list[list[np.ndarray]] = []
    for fold in np.unique(folds):
        searches = [chain[0].on(data.select(folds != fold))]
        for search in chain[1:]:
            searches.append(search.on(_following(searches[-1], searches[-1].quick_solver)))
        unseen = folds == fold
        scalars = None if data.parameters is None else data.parameters[unseen]
        truth = np.where(data.counted, data.outputs, np.nan)[unseen]
        stages = [(x.trial.data.transform, x.as_stage(x.quick_solver)) for x in searches[-2:]]
        functions = np.asarray(data.inputs)[unseen]
        errors.append([truth - to_user(stage(functions, scalars)) for to_user, stage in stages])
        before, after = (np.concatenate(x) for x in zip(*errors, strict=True))
        plain = clearly_better(after, before, data, budget.STAGE_MARGIN, budget.PLAIN_ERRORS)
        if len(before) >= budget.ENOUGH_UNSEEN / (2 if plain else 1):
            break
    return [before, after]
