"""From arrays to a calibrated surrogate in one call."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import EllipsisType
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from numpyro_ino import priors
from numpyro_ino.allocator import reusing_memory
from numpyro_ino.checks import check_count, warn
from numpyro_ino.compiling import quick_tracing
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.symmetry import Symmetry
from numpyro_ino.inference.sampler import Sampler
from numpyro_ino.kernels import Kernel
from numpyro_ino.posterior import composing
from numpyro_ino.posterior.infer import ConvergenceError, check_method
from numpyro_ino.posterior.posterior import Posterior
from numpyro_ino.precision import in_float64
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.progress import Progress
from numpyro_ino.solvers import Solver
from numpyro_ino.surrogate import judge
from numpyro_ino.surrogate.budget import Budget
from numpyro_ino.surrogate.moves import select
from numpyro_ino.surrogate.options import Options, names_causal
from numpyro_ino.surrogate.recipes import Builder, Recipe
from numpyro_ino.surrogate.rules import RULES
from numpyro_ino.surrogate.selection import Selection

# A held-out error above this share of the outputs' spread is little better than their mean's. It
# takes this many functions to tell.
_POOR_SCORE, _ENOUGH_FUNCTIONS = 0.9, 10

NamedPrior = str | Callable[[], Kernel]


@in_float64
@quick_tracing()
@reusing_memory()
def fit(
    inputs: ArrayLike | None,
    outputs: ArrayLike,
    grid: Domain | EllipsisType | None = ...,
    *,
    method: str | None = None,
    prior: NamedPrior | Sequence[NamedPrior] | None = None,
    symmetries: Sequence[Symmetry] | str | EllipsisType | None = ...,
    stages: int | str | EllipsisType = ...,
    transform: str | EllipsisType | None = ...,
    causal: bool | str = "auto",
    effort: str = "normal",
    parameters: ArrayLike | None = None,
    noise: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    order: ArrayLike | None = None,
    input_grid: Domain | None = None,
    screen: bool = True,
    calibrate: bool = True,
    solver: str | Solver = "auto",
    num_warmup: int = 40,
    num_samples: int = 150,
    num_chains: int = 2,
    target_accept_prob: float | None = None,
    max_samples: int = Sampler.max_samples,
    progress: bool = True,
    seed: int = 0,
) -> Posterior:
    """Fit a surrogate of the operator from `inputs` to `outputs`.

    It standardises the data, chooses a prior, infers its hyperparameters in float64, and calibrates
    the bands on held-out functions. `Posterior.decisions` records all that it tried.

    Args:
        inputs: `(n, *grid.shape[, channels])`, or None to predict from `parameters` alone. Gaps,
            marked with NaN, are filled.
        outputs: `(n, *grid.shape[, channels])`. NaN marks a missing value. A point that is NaN in
            every input and output, such as land, lies outside the domain.
        grid: The outputs' `Grid` or `Mesh`, or None if they are scalars. If it is left out, it is
            read from the coordinates of a DataArray, with open boundaries.
        method: As in `infer`. By default it is `"auto"`: NUTS, or on a large job Laplace where
            Pareto's k̂ allows. A quick fit takes the mode, and so does the prior `"causal"`.
        prior: By default the one that predicts held-out functions best, averaged with others where
            that does better. Or a name in `priors`, such as `"metric"` or `"local"`. Or a
            function of no arguments that samples hyperparameters and returns a kernel, for
            standardised data in the grid's units. Or a list of those, among which it chooses.
        symmetries: A list of `Symmetry` that the operator has, or None. `"auto"` keeps those that
            held-out functions confirm, and `Posterior.symmetries` lists them.
        stages: How many operators predict in turn, each correcting the one before. `"auto"` makes
            a trained `EvolutionNO` the first, where that predicts held-out functions better.
        transform: `"log"` to model positive outputs by their logarithm, or None. `"auto"` does if
            that predicts better. These three are `"auto"` by default; but with a `prior`, or in a
            quick fit, they add nothing unless they are given.
        causal: True for signals in time, along a line: no prediction then depends on a later input.
            `"auto"` tries the causal priors, with and without feedback, wherever a filter of the
            past predicts about as well as the rest; False never does. One long record, `(m,)` or
            `(1, m[, channels])`, is a signal, and is held out in stretches.
        effort: `"quick"` tries up to three priors, stops at the mode, and adds nothing unasked.
            `"thorough"` has four times the budget. It trains the `EvolutionNO` twice as long, with
            twice the steps, and tries it with a `prior` too.
        parameters: `(n, p)` scalars on which the outputs also depend. A table may have categories.
        noise: Its standard deviation in the outputs' units, if known. It broadcasts against them.
        groups: `(n,)` labels. Functions that share one, such as the steps of a trajectory, are
            held out together. It also tries a residual that they share, as a subject's visits do,
            which `predict(groups=)` then brings to that subject's next one.
        order: `(n,)`, each run's time, if the runs form a record. Held-out errors then look
            forward. Pairs in which one's output is the next one's input need none.
        input_grid: That of the inputs, if it is not `grid`. It may lie on another domain.
        screen: Whether to take fill values such as -9999 as gaps, refuse runs that blew up or are
            blank, and correct a boundary that the outputs contradict. False keeps all as it is.
        calibrate: Whether to rescale the bands by the errors on held-out functions.
        solver: As in `InfiniteNO`, but `"auto"` may be approximate, and then says so.
        num_warmup, num_samples, num_chains, target_accept_prob, max_samples: As in `infer`.
        progress: Whether to show a progress bar and notes.

    Returns:
        The surrogate, which predicts in the user's units.

    Raises:
        ConvergenceError: If NUTS reaches `max_samples` first. It carries the surrogate.

    Examples:
        >>> import numpyro_ino as ino
        >>> f, u, grid = ino.datasets.burgers(24, points=16)
        >>> posterior = fit(f[:20], u[:20], grid, method="map", prior="stationary", progress=False)
        >>> posterior.predict(f[20:]).std.shape
        (4, 16)
    """
    # 1. Check the arguments and the data.
    asked, method = method, check_method(method or ("map" if effort == "quick" else "auto"))
    sampler = Sampler(num_warmup, num_samples, num_chains, target_accept_prob, max_samples)
    log = Progress(progress)
    data = TrainingData.from_arrays(
        *(inputs, outputs, grid),
        parameters=parameters,
        noise=noise,
        groups=groups,
        order=order,
        input_grid=input_grid,
        screen=screen,
        causal=True if causal == "auto" and names_causal(prior) else causal,
    )
    options = Options.of(data, prior, symmetries, stages, transform, effort, solver, causal)
    names = ", ".join(x.__name__ for x in options.priors or options.causal)
    log.show(f"Fitting {len(data)} runs. Priors: {names}.")
    for note in data.notes:
        log.say(note)

    # 2. Keep each proposal that predicts held-out functions clearly better than the best so far.
    builder = Builder(data, solver, check_count("seed", seed, 0), log, effort)
    budget = Budget(RULES.budget * (RULES.thorough if effort == "thorough" else 1))
    whole = budget.left
    with log.bar(lambda: budget.left / whole):
        selection = select(builder, options, budget)

        # 3. Build the winner in full, draw its hyperparameters, and calibrate its bands.
        log.say(_describe(selection.best.recipe, selection.best.score))
        posterior = _in_full(selection, vars(sampler) | {"method": method}, asked is not None)
        if calibrate:
            with log.status("Calibrating on held-out functions"):
                posterior = composing.calibrate(posterior)
    posterior = _with_report(posterior, selection)
    if builder.failure:
        raise ConvergenceError(builder.failure, posterior)
    return posterior


def _in_full(selection: Selection, sampling: dict[str, Any], asked: bool) -> Posterior:
    """The winner, with its hyperparameters drawn by `sampling`.

    The prior `causal` is inferred one step ahead, which does not promise that whole runs gain. So
    it stays at its mode, unless a method was `asked` for.
    """
    builder, best = selection.builder, selection.best
    if best.recipe.lead.prior is not priors.causal:
        return builder.build(best.recipe, Budget(), sampling)
    if not asked:
        builder.progress.say('The hyperparameters stay at their mode. method="nuts" asks for NUTS.')
    if not asked and selection.options.effort == "quick":
        return best.posterior
    posterior = builder.build(best.recipe, Budget(), sampling if asked else {"method": "map"})
    error = judge.score(judge.held_out_errors(posterior, selection.data), selection.data)
    if error < (np.inf if asked else best.score):
        return posterior
    if asked:
        builder.progress.say("The loop runs away at some draws, so it stays at its mode.")
    builder.failure = None
    return best.posterior


def _describe(recipe: Recipe, score: float) -> str:
    first = " and ".join(choice.name + ", tuned," * choice.tuned for choice in recipe.first)
    kind = "the average of the priors " if len(recipe.first) > 1 else "the prior "
    parts = ["a learnt step, corrected by " * recipe.evolves + kind + first.rstrip(",")]
    parts += [f"corrected by the prior {choice.name}" for choice in recipe.stages]
    parts += [f"from {recipe.lead.lags} lags of the inputs"] * recipe.is_causal
    parts += ["with a residual for each group"] * recipe.by_group
    parts += ["on the outputs' logarithm"] * recipe.logarithm
    parts += [f"with {' and '.join(map(repr, recipe.symmetries))}"] * bool(recipe.symmetries)
    return f"Kept {', '.join(parts)}. Its held-out error is {score:.3g} of the outputs' spread."


def _with_report(posterior: Posterior, selection: Selection) -> Posterior:
    """With the decisions, the scores and the notes. It warns if nothing predicts well."""
    data, best = selection.data, selection.best
    if best.score > _POOR_SCORE and len(data) >= _ENOUGH_FUNCTIONS:
        warn(
            "The surrogate predicts held-out functions hardly better than their mean does. Check "
            "that inputs and outputs are in the same order and that no input or parameter is "
            "missing; or add functions."
        )
    alone = (
        x
        for x in selection.tried.values()
        if len(x.recipe.first) == 1
        and not (x.recipe.stages or x.recipe.by_group or x.recipe.evolves)
    )
    scores: dict[str, float] = {}
    for candidate in alone:
        name = candidate.recipe.lead.name
        scores[name] = min(candidate.score, scores.get(name, candidate.score))
    return replace(
        posterior,
        scores=scores | {"mean": judge.score(judge.errors_of_the_mean(data), data)},
        notes=tuple(dict.fromkeys((*selection.builder.progress.notes, *posterior.notes))),
        _decisions=tuple(map(tuple, selection.decisions)),
    )
