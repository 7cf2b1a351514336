"""What `fit` tries. A move proposes recipes from the best one so far, and sees each verdict."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import replace

import numpy as np

from numpyro_ino import priors
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.inference.shortcuts import SAMPLING_WORK
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.solvers import Inducing, Spectral
from numpyro_ino.surrogate import judge, symmetries
from numpyro_ino.surrogate.budget import Budget
from numpyro_ino.surrogate.evolution import is_slow, outweighs_the_step, why_no_step
from numpyro_ino.surrogate.options import AUTO, Options
from numpyro_ino.surrogate.recipes import Builder, Choice, Recipe
from numpyro_ino.surrogate.rules import RULES
from numpyro_ino.surrogate.selection import Candidate, Proposal, Selection, forget_factors
from numpyro_ino.surrogate.signals import the_past, why_signals_suffice
from numpyro_ino.surrogate.tuning import can_tune
from numpyro_ino.workers import Workers, lanes, side_by_side

Move = Callable[[Selection], Iterator[Proposal]]

# For a prior that may be slow: the quicker one whose error says whether it can win.
_RELATIVES = {"linear": "filter", "pooled": "filter", "integral": "pooled", "local": "graph"}
# The error below which a prior is needless, where that is not `RULES.solved`.
_ENOUGH = dict.fromkeys(("stationary", "position"), RULES.exact)
_ENOUGH |= dict.fromkeys(("residual", "filter", "linear", "pooled"), RULES.explained)


def first_prior(selection: Selection) -> Iterator[Proposal]:
    """The user's first, or else the quickest."""
    return _each_prior(selection, range(len(selection.options.priors))[:1])


def first_priors(selection: Selection) -> Iterator[Proposal]:
    """The others that the step must beat."""
    return _each_prior(selection, range(1, _first_count(selection)))


def evolution(selection: Selection) -> Iterator[Proposal]:
    """A trained `EvolutionNO` as the mean. Then a richer prior for what it leaves."""
    options, best = selection.options, selection.best
    if not options.may_evolve:
        return
    if reason := _why_no_step(selection):
        yield Proposal("evolution", None, reason)
        return
    first = best.recipe.lead if options.named else Choice(priors.remainder)
    # It is slow, so it must promise a gain; but white noise hides any, and blurs what it promises.
    noise = min(judge.white_noise(best.errors, selection.data), best.score)
    rival = np.hypot(
        RULES.modest_gain * noise, np.sqrt(best.score**2 - noise**2) / RULES.modest_gain
    )
    yield Proposal("evolution", Recipe((first,), evolves=True), rival=rival)
    if options.named or "evolution" not in selection.tried:
        return
    richer = Choice(options.priors[_first_count(selection) - 1])
    name, agreement = f"evolution, then {richer.name}", selection.builder.steps[()].agreement
    if agreement < RULES.shared_errors:
        yield Proposal(name, None, "the operators of the step err in different ways")
    else:
        yield Proposal(
            name, Recipe((richer,), evolves=True), f"errors correlate by {agreement:.2f}"
        )


def other_priors(selection: Selection) -> Iterator[Proposal]:
    """The rest of the defaults."""
    return _each_prior(selection, range(_first_count(selection), len(selection.options.priors)))


def _each_prior(selection: Selection, indices: range) -> Iterator[Proposal]:
    """Each prior alone. A local one may then be tuned."""
    for index in indices:
        last = yield from _with_more_points(selection, proposal := _alone(selection, index))
        if (tuned := _tuned(selection, proposal)) and _within(RULES.modest_gain, last, selection):
            yield from _with_more_points(selection, tuned)


def _with_more_points(selection: Selection, proposal: Proposal) -> Generator[Proposal, None, str]:
    """The `proposal`; and again with all its inducing points, if it nearly won. The last's name."""
    yield proposal
    name, recipe = proposal.name, proposal.recipe
    near = _within(RULES.reach, name, selection) and not selection.kept
    if recipe and near and _is_screened(name, selection):
        yield Proposal(
            name := f"{name}, with all its points", replace(recipe, screening=False, trial=False)
        )
    return name


def _alone(selection: Selection, index: int) -> Proposal:
    options, prior = selection.options, selection.options.priors[index]
    name, essential = prior.__name__, not index or options.named
    if selection.tried and not essential and (reason := _why_needless(name, selection)):
        return Proposal(name, None, reason)
    recipe = Recipe((Choice(prior),), logarithm=options.transform == "log", trial=not essential)
    return Proposal(name, recipe, essential=essential)


def _tuned(selection: Selection, proposal: Proposal) -> Proposal | None:
    recipe, allowed = proposal.recipe, not selection.options.named and can_tune(selection.data)
    if not (allowed and recipe and recipe.lead.prior is priors.local):
        return None
    return Proposal(
        "local, tuned", Recipe((Choice(priors.local, tuned=True),), logarithm=recipe.logarithm)
    )


def logarithm(selection: Selection) -> Iterator[Proposal]:
    """The same operator, on the logarithm of the outputs."""
    if selection.options.transform != AUTO or selection.best.recipe.logarithm:
        return
    recipe = replace(selection.best_plain.recipe, logarithm=True)
    if reason := selection.why_no_logarithm():
        yield Proposal("logarithm", None, reason)
    elif _step_has_won(selection):
        yield Proposal("logarithm", None, "the step is far ahead")
    elif all(x.recipe != recipe for x in selection.tried.values()):
        yield Proposal("logarithm", recipe)


def found_symmetries(selection: Selection) -> Iterator[Proposal]:
    """Those whose images the best operator predicts as well as it does held-out runs."""
    if selection.options.symmetries != AUTO or selection.best.recipe.is_causal:
        return
    if reason := symmetries.why_no_search(selection.data):
        yield Proposal("symmetries", None, reason)
        return
    best = selection.best
    if best.score < RULES.exact:
        yield Proposal("symmetries", None, f"the error is already below {RULES.exact:g}")
        return
    if best.recipe.evolves and outweighs_the_step(best.posterior.cost, selection.data):
        yield Proposal("symmetries", None, "they would take more work than the step did")
        return
    found = symmetries.search(best, selection.data, selection.builder.progress)
    forget_factors(best.posterior)
    if not found:
        yield Proposal("symmetries", None, "no mirror, exchange of axes or sign fits the runs")
        return
    # Priors gain unequally from them, so the runner-up may overtake one that gains nothing. It gets
    # them in any case if it lost only a tie.
    others = (
        x for x in selection.by_prior().values() if x.recipe.lead.name != best.recipe.lead.name
    )
    near = [x for x in others if x.score < RULES.reach * best.score and not best.recipe.evolves]
    runner_up = sorted(near, key=lambda x: x.score)[:1]

    def proposal(plain: Candidate, count: int) -> Proposal:
        first, screening = plain.recipe.first, plain.recipe.screening
        recipe = replace(best.recipe, first=first, screening=screening, symmetries=found[:count])
        detail = " and ".join(map(repr, recipe.symmetries))
        detail += f", with {recipe.lead.name}" * (plain is not best)
        return Proposal("symmetries" + ", again" * (selection.best is not best), recipe, detail)

    yield proposal(best, len(found))
    for other in runner_up:
        if selection.best is best or other.score < best.score:
            yield proposal(other, len(found))
    # One that does harm must not take the simpler ones too.
    for count in range(len(found) - 1, 0, -1):
        if selection.best is best:
            yield proposal(best, count)


def stated_symmetries(selection: Selection) -> Iterator[Proposal]:
    """The user's, for the best prior that can take them. A plainly false one is refused."""
    if isinstance(stated := selection.options.symmetries, str) or not stated:
        return
    best = selection.best
    doubted = symmetries.doubted(stated, best, selection.data)
    forget_factors(best.posterior)
    others = sorted((x for x in selection.tried.values() if x is not best), key=lambda x: x.score)
    for index, plain in enumerate([best, *others, best]):
        logarithm = best.recipe.logarithm and not plain.recipe.evolves
        recipe = replace(plain.recipe, logarithm=logarithm, symmetries=stated)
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
    explained = not selection.options.named and selection.best.score < RULES.explained
    if explained or _step_has_won(selection):
        return
    alone, screening = selection.by_prior(), selection.best.recipe.screening
    least = min(x.score for x in alone.values())
    for name, other in sorted(alone.items(), key=lambda item: item[1].score):
        first = selection.best.recipe.first
        alike = (
            judge.correlation(other.errors, alone.get(x.name, selection.best).errors) for x in first
        )
        new = name not in [x.name for x in first] and max(alike) < RULES.same
        if new and len(first) < RULES.most_averaged and other.score < RULES.close * least:
            screening = screening and other.recipe.screening
            recipe = replace(
                selection.best.recipe, first=(*first, other.recipe.lead), screening=screening
            )
            yield Proposal(f"average with {name}", recipe, safer=True)


def stated_stages(selection: Selection) -> Iterator[Proposal]:
    """As many as the user asked for."""
    if isinstance(wanted := selection.options.stages, str):
        return
    for count in range(2 + selection.best.recipe.evolves, wanted + 1):
        recipe = _corrected(selection.best.recipe, selection.data)
        yield Proposal(f"stage {count}", recipe, asked=True, essential=True)


def group_residuals(selection: Selection) -> Iterator[Proposal]:
    """A residual that the runs of a group share, as the visits of one subject do.

    It may rule out the best operator's solver. Unless it is then kept, it is tried with the other
    priors, the best first, until one keeps a quick solver.
    """
    name, groups, best = "group residual", selection.data.groups, selection.best
    if groups is None or best.recipe.is_causal:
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
    first_prior,
    the_past,
    first_priors,
    evolution,
    other_priors,
    logarithm,
    found_symmetries,
    stated_symmetries,
    averages,
    stated_stages,
    group_residuals,
)


def select(builder: Builder, options: Options, budget: Budget) -> Selection:
    """Make all the moves. Spare cores work ahead, unless one proposal may keep them all busy."""
    small = len(builder.data) * builder.data.values.nbytes <= RULES.largest_in_parallel
    ahead = lanes() > 1 and small and not options.named
    with side_by_side(lanes()) if ahead else Workers(1) as pool:
        selection = Selection(builder, options, budget, pool)
        for number, move in enumerate(MOVES):
            for proposal in move(selection):
                early = ahead and number <= MOVES.index(other_priors)
                selection.expect(_slowest_first(*_likely(selection)) if early else ())
                selection.consider(proposal)
    return selection


def _likely(selection: Selection) -> Iterator[Proposal]:
    """The priors and the step that are yet to be decided, unless the best so far rules them out."""
    options, made = selection.options, {x.name for x in selection.decisions}
    for index in range(len(options.priors)):
        step = index == _first_count(selection) and options.may_evolve
        if step and "evolution" not in made and not _why_no_step(selection):
            yield Proposal("evolution", Recipe((Choice(priors.remainder),), evolves=True))
            return  # its training takes the other cores
        if (proposal := _alone(selection, index)).recipe is not None:
            each = proposal, _tuned(selection, proposal)
            yield from (x for x in each if x and x.name not in made)


def _slowest_first(*proposals: Proposal) -> list[Proposal]:
    """After the next one. The local prior would otherwise end up running alone."""
    return [*proposals[:1], *sorted(proposals[1:], key=lambda x: x.name != "local")]


def _why_no_step(selection: Selection) -> str | None:
    if not selection.tried:
        return why_no_step(selection.data, np.inf)
    return why_signals_suffice(selection) or why_no_step(selection.data, selection.best.score)


def _why_needless(name: str, selection: Selection) -> str | None:
    """Why a prior cannot be expected to win."""
    data, error = selection.data, selection.best_plain.score
    if reason := why_signals_suffice(selection):
        return reason
    if _step_has_won(selection) and not (name == "local" and is_slow(data)):
        return "the step is far ahead"
    enough = _ENOUGH.get(name, RULES.solved)
    if error < enough and data.grid.ndim and not data.layout.source.crosses:
        return f"the error is already below {enough:g}"
    if (relative := _RELATIVES.get(name)) in selection.tried and not _within(
        RULES.reach, relative, selection
    ):
        return f"its quicker relative, {relative}, is far behind"
    return None


def _first_count(selection: Selection) -> int:
    """How many priors come before the step: the user's, or up to the one that suits the grid."""
    names = [prior.__name__ for prior in selection.options.priors]
    own = "position" if any(selection.data.grid.bounded_axes) else "stationary"
    return names.index(own) + 1 if own in names and not selection.options.named else len(names)


def _step_has_won(selection: Selection) -> bool:
    best = selection.best
    return best.recipe.evolves and judge.is_far_ahead(
        best.errors, selection.best_plain.errors, selection.data
    )


def _within(factor: float, name: str, selection: Selection) -> bool:
    """Whether a candidate errs by under so many times the best one, apart from white noise."""
    if name not in selection.tried:
        return False
    data, best = selection.data, selection.best
    # A prior's own errors may be rough, but the step's are smooth.
    noise = judge.white_noise(best.errors, data) if best.recipe.evolves else 0
    own, least = (max(x.score**2 - noise**2, 0) for x in (selection.tried[name], best))
    return own < factor**2 * least


def _is_screened(name: str, selection: Selection) -> bool:
    """Whether a candidate was judged with fewer inducing points than it could have."""
    solver, values = selection.tried[name].posterior.solver, selection.data.counted[..., 0].sum()
    return isinstance(solver, Inducing) and RULES.screening_points == solver.count < values


def _is_quick(candidate: Candidate) -> bool:
    return (
        isinstance(candidate.posterior.solver, Spectral) or candidate.posterior.cost < SAMPLING_WORK
    )


def _corrected(recipe: Recipe, data: TrainingData) -> Recipe:
    prior = priors.graph if isinstance(data.grid, Mesh) and data.grid.is_graph else priors.local
    choice = Choice(prior, tuned=prior is priors.local and can_tune(data))
    return replace(recipe, stages=(*recipe.stages, choice))
