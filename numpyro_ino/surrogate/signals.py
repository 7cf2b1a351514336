"""The move of `fit` that tries causal operators, and the sign by which it decides to."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numpyro_ino import priors
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.surrogate import judge
from numpyro_ino.surrogate.recipes import Choice, Recipe
from numpyro_ino.surrogate.rules import RULES
from numpyro_ino.surrogate.selection import Candidate, Proposal, Selection

# Ridge regression takes up to so many values for each weight, and tries these penalties.
_VALUES_PER_WEIGHT, _PENALTIES = 20, 10.0 ** np.arange(-9, 1)


class Filter(NamedTuple):
    """The best ridge regression on past inputs: its `lags`, and its held-out `error`.

    Attributes:
        future_helps: Whether it does better when it also reads some later inputs.
    """

    lags: int
    error: float
    future_helps: bool


def the_past(selection: Selection) -> Iterator[Proposal]:
    """A linear filter; an operator with feedback; if that leaves much, one of the past alone."""
    options, data = selection.options, selection.data
    if not options.causal or ((reason := _why_not_signals(data)) and not options.named):
        return
    if reason:
        raise ValueError(f"A causal prior cannot take these data, as {reason}.")
    linear, most = best_filter(data), _most_lags(data)
    selection.future_helps = linear.future_helps
    far = selection.tried and linear.error > RULES.modest_gain * selection.best.score
    if far and not options.named:
        yield Proposal("causal", None, f"a linear filter of the past errs by {linear.error:.3g}")
        return
    if priors.causal_filter in options.causal:
        yield _proposal(selection, Choice(priors.causal_filter, lags=min(2 * linear.lags, most)))
    if priors.causal not in options.causal:
        return
    few = min(RULES.fewest_lags, most)
    # A loop remembers for itself. Without one, what is nonlinear may reach back further.
    fed_back = Choice(priors.causal, lags=few, feedback=few)
    alone = Choice(priors.causal, lags=min(RULES.more_lags * linear.lags, most))
    for choice in (fed_back, alone) if selection.tried else (alone, fed_back):
        if choice is alone and "feedback" in selection.tried and _explains(selection):
            yield Proposal("causal", None, "little but white noise is left")
            continue
        yield (plain := _proposal(selection, choice))
        assert plain.recipe is not None
        if not (plain.recipe.logarithm or selection.why_no_logarithm()):
            # It wins a tie: no signal is then negative, and small ones get small bands.
            recipe = replace(plain.recipe, logarithm=True)
            yield Proposal(
                f"{choice.name}, logarithm", recipe, safer=selection.best.recipe == plain.recipe
            )
    yield from _longer_memories(selection, most)


def why_signals_suffice(selection: Selection) -> str | None:
    """Why no operator that reads the future can be expected to win."""
    best, data = selection.best, selection.data
    if not best.recipe.is_causal:
        return None
    others = [x.errors for x in selection.tried.values() if not x.recipe.is_causal]
    if all(judge.is_far_ahead(best.errors, errors, data) for errors in others):
        return "a causal operator is far ahead"
    return None if selection.future_helps else "later inputs do not help a filter"


def best_filter(data: TrainingData) -> Filter:
    """It takes a moment. Its lags are the fewest that err about as little as any."""
    assert data.inputs is not None
    most, channels, ahead = _most_lags(data), data.inputs.shape[-1], RULES.fewest_lags
    places = np.argwhere(data.scored.any(-1))
    count = _VALUES_PER_WEIGHT * RULES.most_filter_weights
    runs, times = np.random.default_rng(0).permutation(places)[:count].T
    read = times[:, None] - np.arange(-ahead, most)
    inputs = data.inputs / np.maximum(data.inputs.std((0, 1)), 1e-300)
    inside = (read >= 0) & (read < data.grid.size)
    design = inputs[runs[:, None], read * inside] * inside[..., None]
    design = np.c_[design.reshape(len(runs), -1), np.ones(len(runs))]
    outputs, labels = data.values[runs, times][:, data.varying], data.folds.groups[runs]
    first = 2 * labels <= labels.max()
    halves = [(design[x], outputs[x], design[x].T @ design[x]) for x in (first, ~first)]

    def error(lags: int, later: int = 0) -> float:
        own = np.r_[(ahead - later) * channels : (ahead + lags) * channels, -1]
        squares = np.zeros((len(_PENALTIES), outputs.shape[1]))
        for (x, y, gram), (new, truth, _) in (halves, halves[::-1]):
            values, vectors = np.linalg.eigh(gram[own][:, own])
            shrunk = values + max(len(x), 1) * _PENALTIES[:, None]
            weights = vectors @ (vectors.T @ (x.T @ y)[own] / shrunk[..., None])
            squares += np.sum((new[:, own] @ weights - truth) ** 2, 1)
        return float(np.sqrt(np.mean(squares.min(0) / len(design) / judge.variance(data))))

    sizes = sorted({min(RULES.fewest_lags * 2**k, most) for k in range(most.bit_length())})
    errors = np.array([error(lags) for lags in sizes])
    lags = sizes[best := int(np.argmax(errors <= RULES.enough_lags * errors.min()))]
    return Filter(lags, errors.min(), RULES.close * error(lags, ahead) < errors[best])


def _why_not_signals(data: TrainingData) -> str | None:
    line = isinstance(data.grid, Grid) and data.grid.ndim == 1
    if not (line and data.on_one_domain and data.grid.same_nodes(data.layout.source.given)):
        return "it needs inputs and outputs on one Grid of one axis"
    if as_grid(data.grid).boundary[0] not in ("open", "padded", "causal"):
        return "the axis is periodic, or has a boundary condition"
    return None if data.layout.inside(data.grid) is None else "some points lie outside the domain"


def _most_lags(data: TrainingData) -> int:
    assert data.inputs is not None
    most = 2 ** int(np.log2(max(RULES.most_filter_weights // data.inputs.shape[-1], 1)))
    return min(max(most, RULES.fewest_lags), data.grid.size)


def _proposal(selection: Selection, choice: Choice) -> Proposal:
    """With the transform that has been asked for, or has done best so far."""
    logarithm = selection.best.recipe.logarithm if selection.tried else False
    recipe = Recipe((choice,), logarithm=logarithm or selection.options.transform == "log")
    return Proposal(choice.name, recipe, essential=not selection.tried)


def _explains(selection: Selection) -> bool:
    """Whether the best operator leaves little but white noise, in which no long memory can hide."""
    best = selection.best
    return best.score**2 - judge.white_noise(best.errors, selection.data) ** 2 < RULES.explained**2


def _longer_memories(selection: Selection, most: int) -> Iterator[Proposal]:
    """More lags for the best operator, for as long as its memory outgrows them and that pays."""
    while selection.options.effort != "quick" and not _explains(selection):
        recipe = selection.best.recipe
        if not (recipe.is_causal and recipe.lead.lags < most and _has_outgrown(selection.best)):
            return
        longer = replace(recipe.lead, lags=min(RULES.more_lags * recipe.lead.lags, most))
        yield Proposal(f"{longer.name}, with {longer.lags} lags", replace(recipe, first=(longer,)))
        if not selection.kept:
            return


def _has_outgrown(candidate: Candidate) -> bool:
    """Whether a filter of the inputs still has much of its window beyond its lags."""
    samples, step = candidate.posterior.samples, as_grid(candidate.posterior.grid).axes[0].spacing
    memories = (
        x for name, x in samples.items() if name.endswith("memory") and "feedback" not in name
    )
    return bool(RULES.memories * max(map(np.mean, memories)) > candidate.recipe.lead.lags * step)
