"""What `fit` tries. A move proposes recipes from the best one so far, and sees each verdict."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from numpyro_ino import priors
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.inference.shortcuts import SAMPLING_WORK
from numpyro_ino.preprocessing.logarithm import why_no_logarithm
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.solvers import Inducing, Spectral
from numpyro_ino.surrogate import judge, symmetries
from numpyro_ino.surrogate.options import AUTO
from numpyro_ino.surrogate.recipes import Choice, Recipe
from numpyro_ino.surrogate.rules import RULES
from numpyro_ino.surrogate.selection import Candidate, Proposal, Selection, forget_factors
from numpyro_ino.surrogate.tuning import can_tune

Move = Callable[[Selection], Iterator[Proposal]]

# For a prior that may be slow: the quicker one whose error says whether it can win.
_RELATIVES = {"linear": "filter", "pooled": "filter", "local": "graph"}


def each_prior(selection: Selection) -> Iterator[Proposal]:
    """Each prior alone. A local one may be given more inducing points, and then be tuned."""
    options = selection.options
    for index, prior in enumerate(options.priors):
        name, recipe = (
            prior.__name__,
            Recipe((Choice(prior),), logarithm=options.transform == "log"),
        )
        if index and not options.named and (reason := _why_needless(name, selection)):
            yield Proposal(name, None, reason)
            continue
        yield Proposal(name, recipe, essential=not index or options.named)
        if (
            _within(RULES.reach, name, selection)
            and not selection.kept
            and _is_screened(name, selection)
        ):
            yield Proposal(
                name := f"{name}, with all its points", recipe := replace(recipe, screening=False)
            )
        tunable = prior is priors.local and not options.named and can_tune(selection.data)
        if tunable and _within(RULES.modest_gain, name, selection):
            yield Proposal("local, tuned", replace(recipe, first=(Choice(prior, tuned=True),)))


def logarithm(selection: Selection) -> Iterator[Proposal]:
    """The same operator, on the logarithm of the outputs."""
    options, data = selection.options, selection.data
    if options.transform != AUTO:
        return
    stated = () if isinstance(options.symmetries, str) else options.symmetries
    if reason := why_no_logarithm(replace(data, symmetries=stated)):
        yield Proposal("logarithm", None, reason.partition(". ")[0])
    elif np.log(data.values[data.counted]).std() < RULES.least_log_spread:
        yield Proposal("logarithm", None, "the outputs vary too little for it to matter")
    else:
        yield Proposal("logarithm", replace(selection.best.recipe, logarithm=True))


def found_symmetries(selection: Selection) -> Iterator[Proposal]:
    """Those whose images the best operator predicts as well as it does held-out runs."""
    if selection.options.symmetries != AUTO:
        return
    if reason := symmetries.why_no_search(selection.data):
        yield Proposal("symmetries", None, reason)
        return
    best = selection.best
    found = symmetries.search(best, selection.data, selection.builder.progress)
    forget_factors(best.posterior)
    if not found:
        yield Proposal("symmetries", None, "no mirror, exchange of axes or sign fits the runs")
    for count in range(len(found), 0, -1):  # one that does harm must not take the simpler ones too
        recipe = replace(best.recipe, symmetries=found[:count])
        yield Proposal("symmetries", recipe, " and ".join(map(repr, recipe.symmetries)))
        if selection.kept:
            return


def stated_symmetries(selection: Selection) -> Iterator[Proposal]:
    """The user's, for the best prior that can take them. A plainly false one is refused."""
    if isinstance(stated := selection.options.symmetries, str) or not stated:
        return
    best = selection.best
    doubted = symmetries.doubted(stated, best, selection.data)
    forget_factors(best.posterior)
    others = sorted((x for x in selection.tried.values() if x is not best), key=lambda x: x.score)
    for index, plain in enumerate([best, *others, best]):
        recipe = replace(plain.recipe, logarithm=best.recipe.logarithm, symmetries=stated)
        yield Proposal(
            "symmetries", recipe, asked=True, essential=not others or index > len(others)
        )
        if selection.kept:
            symmetries.check_not_harmful(doubted, plain, selection.best, selection.data)
            return


def averages(selection: Selection) -> Iterator[Proposal]:
    """The best operator, averaged with the other priors that came closest to it.

    Which of those scored best is partly luck, so here the test is turned round.
    """
    if not selection.options.named and selection.best.score < RULES.explained:
        return
    alone, screening = selection.by_prior(), selection.best.recipe.screening
    least = min(x.score for x in alone.values())
    for name, other in sorted(alone.items(), key=lambda item: item[1].score):
        first = selection.best.recipe.first
        alike = (judge.correlation(other.errors, alone[x.name].errors) for x in first)
        new = name not in [x.name for x in first] and max(alike) < RULES.same
        if new and len(first) < RULES.most_averaged and other.score < RULES.close * least:
            screening = screening and other.recipe.screening
            recipe = replace(
                selection.best.recipe, first=(*first, other.recipe.lead), screening=screening
            )
            yield Proposal(f"average with {name}", recipe, safer=True)


def stages(selection: Selection) -> Iterator[Proposal]:
    """A local operator that corrects the prediction so far; and if that pays, another."""
    options, data = selection.options, selection.data
    if options.stages != AUTO:
        return
    for count in range(2, RULES.most_stages + 1):
        if reason := _why_no_stage(selection):
            yield Proposal(f"stage {count}", None, reason)
            return
        yield Proposal(f"stage {count}", _corrected(selection.best.recipe, data))
        # Each stage gains less than the one before.
        if not selection.kept or selection.best.score * RULES.modest_gain > selection.rival_score:
            return


def networks(selection: Selection) -> Iterator[Proposal]:
    """Trained finite operators as the first stage, corrected by the better of two priors."""
    options, data = selection.options, selection.data
    if options.effort != "thorough":
        return
    if not (data.on_one_domain and isinstance(data.grid, Grid)):
        yield Proposal("finite operators", None, "they need inputs and outputs on one Grid")
        return
    best = selection.best.recipe
    correctors = [best.first[0].prior] if options.named else [priors.stationary, priors.local]
    for index, prior in enumerate(correctors):
        choice = Choice(prior, prior is priors.local and not options.named and can_tune(data))
        recipe, asked = (
            replace(best, first=(), stages=(choice,)),
            not index and options.stages != AUTO,
        )
        yield Proposal(
            f"finite operators, then {prior.__name__}", recipe, asked=asked, essential=not index
        )


def stated_stages(selection: Selection) -> Iterator[Proposal]:
    """As many as the user asked for."""
    if isinstance(wanted := selection.options.stages, str):
        return
    for count in range(len(selection.best.recipe.stages) + 2, wanted + 1):
        recipe = _corrected(selection.best.recipe, selection.data)
        yield Proposal(f"stage {count}", recipe, asked=True, essential=True)


def group_residuals(selection: Selection) -> Iterator[Proposal]:
    """A residual that the runs of a group share, as the visits of one subject do.

    It may rule out the best operator's solver. Unless it is then kept, it is tried with the other
    priors, the best first, until one keeps a quick solver.
    """
    name, groups, best = "group residual", selection.data.groups, selection.best
    if groups is None:
        return
    if len(set(groups)) == len(groups):
        yield Proposal(name, None, "no two runs share a group")
    elif best.score < RULES.explained:
        yield Proposal(name, None, f"the error is already below {RULES.explained:g}")
    else:
        others = sorted(selection.by_prior().values(), key=lambda x: x.score)
        plain = (replace(best.recipe, first=x.recipe.first, stages=()) for x in others)
        for index, recipe in enumerate(dict.fromkeys([best.recipe, *plain])):
            name = "group residual" + f", with {recipe.lead.name}" * bool(index)
            yield Proposal(name, replace(recipe, by_group=True), single_runs=True)
            if selection.kept or (name in selection.tried and _is_quick(selection.tried[name])):
                return


# The cheapest come first, and those that are judged on single runs last.
MOVES: tuple[Move, ...] = (
    each_prior,
    logarithm,
    found_symmetries,
    stated_symmetries,
    averages,
    stages,
    networks,
    stated_stages,
    group_residuals,
)


def _why_needless(name: str, selection: Selection) -> str | None:
    """Why a prior cannot be expected to win."""
    data, error = selection.data, selection.best.score
    unlike_the_metric, for_measurements = (
        ("stationary", "position"),
        ("residual", "filter", "linear", "pooled"),
    )
    enough = (
        RULES.explained
        if name in for_measurements
        else RULES.solved * (name not in unlike_the_metric)
    )
    if error < enough and data.grid.ndim and not data.layout.source.crosses:
        return f"the error is already below {enough:g}"
    if (relative := _RELATIVES.get(name)) in selection.tried and not _within(
        RULES.reach, relative, selection
    ):
        return f"its quicker relative, {relative}, is far behind"
    return None


def _within(factor: float, name: str, selection: Selection) -> bool:
    return name in selection.tried and selection.tried[name].score < factor * selection.best.score


def _is_screened(name: str, selection: Selection) -> bool:
    """Whether a candidate was judged with fewer inducing points than it could have."""
    solver, values = selection.tried[name].posterior.solver, selection.data.counted[..., 0].sum()
    return isinstance(solver, Inducing) and RULES.screening_points == solver.count < values


def _is_quick(candidate: Candidate) -> bool:
    return (
        isinstance(candidate.posterior.solver, Spectral) or candidate.posterior.cost < SAMPLING_WORK
    )


def _why_no_stage(selection: Selection) -> str | None:
    if not selection.data.on_one_domain:
        return "it needs input functions on the outputs' domain"
    if min(present.sum() for present, _ in selection.data.folds.splits()) < RULES.fewest_for_stages:
        return f"a fold would leave it fewer than {RULES.fewest_for_stages} runs to learn from"
    if selection.best.score < RULES.explained:
        return f"the error is already below {RULES.explained:g}"
    return None


def _corrected(recipe: Recipe, data: TrainingData) -> Recipe:
    prior = priors.graph if isinstance(data.grid, Mesh) and data.grid.is_graph else priors.local
    choice = Choice(prior, tuned=prior is priors.local and can_tune(data))
    return replace(recipe, stages=(*recipe.stages, choice))
