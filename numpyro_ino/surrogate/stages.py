"""Further stages: a local operator that reads the prediction so far, and corrects it.

It learns from held-out predictions, which err as those for new inputs will. But each of them has
seen all the other runs, so a stage's own held-out error can flatter. It is judged on runs that no
stage has seen.
"""

from dataclasses import replace

import numpy as np

from numpyro_ino.preprocessing.gaps import complete_outputs
from numpyro_ino.solvers import Solver
from numpyro_ino.surrogate import budget
from numpyro_ino.surrogate.candidates import Local
from numpyro_ino.surrogate.dataset import Dataset, Earlier
from numpyro_ino.surrogate.options import AUTO
from numpyro_ino.surrogate.progress import Progress
from numpyro_ino.surrogate.scores import clearly_better, score
from numpyro_ino.surrogate.search import Search, search_for_mode
from numpyro_ino.surrogate.selection import Selection
from numpyro_ino.surrogate.trial import Trial


def check_stages(stages: int | str, data: Dataset) -> None:
    """Raise if several `stages` are asked for, and the data cannot have them."""
    if stages not in (AUTO, 1) and not _on_one_grid(data):
        raise ValueError(
            "A later stage reads the input and the prediction side by side, so it needs input "
            "functions on the outputs' domain. Pass stages=1."
        )


def add_stages(selection: Selection, stages: int | str, progress: Progress) -> Selection:
    """So many `stages` in all, or as many as pay. The last is the result's best search."""
    chain = [selection.best]
    while len(chain) < (budget.MOST_STAGES if isinstance(stages, str) else stages):
        search = _next_if_it_pays(chain, progress) if stages == AUTO else _next(chain[-1], progress)
        if search is None:
            break
        chain.append(search.on(_following(chain[-1], None)))
    if len(chain) == 1:
        return selection
    progress.say(
        f"Predictions have {len(chain)} stages: the {chain[0].trial.candidate.name} prior at its "
        "mode, and then the local prior, which reads the prediction so far and corrects it. The "
        "hyperparameters are the last stage's."
    )
    return Selection(chain[-1], [], [], selection.scores)


def _on_one_grid(data: Dataset) -> bool:
    return data.inputs is not None and bool(data.grid.ndim) and not data.source.crosses


def _following(search: Search, solver: Solver | None) -> Dataset:
    """The data for the stage after `search`, which conditions with the plan's solver or this."""
    data, held_out = search.trial.data, search.validation(solver).mean
    # At walls and gaps nothing was predicted, and the run's own values must not show there.
    standard = np.asarray(data.grid.spread(held_out[:, data.grid.free]))
    values = search.trial.units.outputs.restore(standard)
    values = complete_outputs(values, data.observed | ~data.grid.free[..., None], data.grid)
    return replace(data, earlier=Earlier(search.as_stage(solver, factorised=False), values))


def _trial_after(search: Search) -> Trial:
    return Trial.of(Local(), _following(search, search.quick_solver), "auto", search.trial.job.seed)


def _next(search: Search, progress: Progress) -> Search:
    return search_for_mode(_trial_after(search), progress)


def _next_if_it_pays(chain: list[Search], progress: Progress) -> Search | None:
    last, data = chain[-1], chain[0].trial.data
    if not _on_one_grid(data) or len(data.outputs) < budget.FEWEST_FOR_STAGES:
        return None
    if score(last.quick_errors(), data) < budget.STAGES_NEEDLESS_BELOW:
        return None
    name = f"stage {len(chain) + 1}"
    trial = _trial_after(last)
    if trial.work > budget.MOST_STAGE_WORK:
        progress.say(
            f"Skipped {name}, as the job is too large. stages={len(chain) + 1} asks for it."
        )
        return None
    search = search_for_mode(trial, progress)
    before, after, judged = last.quick_errors(), search.quick_errors(), "held-out functions"
    if clearly_better(after, before, data, budget.STAGE_MARGIN):
        before, after = _on_unseen([*chain, search])
        judged = f"{len(before)} functions that no stage had seen"
    pays = clearly_better(after, before, data, budget.STAGE_MARGIN)
    progress.say(
        f"{'Kept' if pays else 'Dropped'} {name}: on {judged} the error is "
        f"{score(after, data):.3g}, against {score(before, data):.3g}."
    )
    return search if pays else None


def _on_unseen(chain: list[Search]) -> list[np.ndarray]:
    """The errors of the last two stages, with all of `chain` conditioned on other runs."""
    data = chain[0].trial.data
    folds = (np.arange(len(data.outputs)) if data.groups is None else data.groups) % budget.FOLDS
    errors: list[list[np.ndarray]] = []
    for fold in np.unique(folds):
        searches = [chain[0].on(data.select(folds != fold))]
        for search in chain[1:]:
            searches.append(search.on(_following(searches[-1], searches[-1].quick_solver)))
        unseen = folds == fold
        scalars = None if data.parameters is None else data.parameters[unseen]
        counted = (data.observed & data.grid.free[..., None])[unseen]
        truth = np.where(counted, data.outputs[unseen], np.nan)
        stages = [(x.trial.data.transform, x.as_stage(x.quick_solver)) for x in searches[-2:]]
        functions = np.asarray(data.inputs)[unseen]
        errors.append([truth - to_user(stage(functions, scalars)) for to_user, stage in stages])
        if sum(len(x) for x, _ in errors) >= budget.ENOUGH_UNSEEN:
            break
    return [np.concatenate(x) for x in zip(*errors, strict=True)]
