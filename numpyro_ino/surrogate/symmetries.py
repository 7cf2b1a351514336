"""Finding the symmetries that the data have, and giving them to the chosen prior.

A surrogate that knows of no symmetry predicts the images of its training runs. If a symmetry is
real, those are as good as new runs, and it errs on them as it does on runs that it holds out.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from numpyro_ino.checks import warn
from numpyro_ino.domains.action import Action
from numpyro_ino.domains.symmetry import Group, Symmetry, element_of
from numpyro_ino.predictors.base import Request
from numpyro_ino.predictors.corrected import predicted
from numpyro_ino.predictors.thinning import evenly
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.progress import Progress
from numpyro_ino.surrogate.judge import by_function, clearly_below
from numpyro_ino.surrogate.rules import RULES
from numpyro_ino.surrogate.selection import Candidate

# So many runs' images are predicted, so many at a time: a power of two, as tiles are.
_TESTED, _AT_ONCE = 120, 16
# Held-out errors are not independent, so it takes this many standard errors to contradict one.
_CONTRADICTION = 3
# A true symmetry changes how the data are standardised, which can raise the held-out error a
# little. A false one multiplies it by more than this, and adds more than this share of the spread.
_HARMFUL_FACTOR, _HARMFUL_SHARE = 1.5, 0.02


class ImageTest:
    """The errors of a surrogate on some of its runs: held out, and moved by a symmetry."""

    def __init__(self, candidate: Candidate, data: TrainingData) -> None:
        self.data, self._predictor = data, candidate.posterior.predictor
        self._rows = evenly(len(data), _TESTED)
        self._held_out = candidate.errors[self._rows]

    def real_form(self, symmetry: Symmetry) -> Symmetry | None:
        """`symmetry` with the outputs' signs that make it real and of use, if there are any."""
        first = self._predictions(symmetry, _AT_ONCE)
        truth = self._truth[: len(first)]
        agreement = np.nansum((first * truth).reshape(-1, first.shape[-1]), 0)
        signs = np.where(agreement < 0, -1, 1)
        own, moved = self._sizes(self._held_out[: len(first)], truth - signs * first)
        if not moved.mean() < RULES.reach * own.mean():
            return None
        errors = self._truth - signs * self._predictions(symmetry)
        held_out = self._as_informed(symmetry)
        own, moved, averaged = self._sizes(held_out, errors, (held_out + errors) / 2)
        if clearly_below(own, moved, _CONTRADICTION) or not averaged.mean() < own.mean():
            return None
        return replace(symmetry, outputs=_as_signs(signs))

    def mispredicts(self, symmetry: Symmetry) -> bool:
        """Whether the errors on the images exceed the held-out ones by more than luck."""
        errors = self._truth - np.array(symmetry.outputs) * self._predictions(symmetry)
        own, moved = self._sizes(self._as_informed(symmetry), errors)
        return clearly_below(own, moved, _CONTRADICTION)

    @property
    def _truth(self) -> np.ndarray:
        return np.asarray(self.data.values[self._rows] + 0 * self._held_out)

    def _sizes(self, *errors: np.ndarray) -> list[np.ndarray]:
        return [by_function(x, self.data) for x in errors]

    def _walls(self, symmetry: Symmetry) -> tuple[int, ...]:
        """The axes on which an image lacks its first point: the grid has no far wall to give it."""
        return Action.on(self.data.layout.read_on).lopsided(Group((symmetry,)))

    def _as_informed(self, symmetry: Symmetry) -> np.ndarray:
        """The held-out errors, as they would be without the inputs that an image lacks."""
        if not (walls := self._walls(symmetry)):
            return self._held_out
        return self._held_out + self._unmoved - self._predictions(Symmetry(), walls=walls)

    @cached_property
    def _unmoved(self) -> np.ndarray:
        """The predictions for the runs themselves."""
        return self._predictions(Symmetry())

    def _predictions(
        self, symmetry: Symmetry, count: int | None = None, walls: tuple[int, ...] = ()
    ) -> np.ndarray:
        """g⁻¹ of the prediction for g f, for the first `count` runs, without the outputs' signs."""
        data, rows, parts = self.data, self._rows[:count], []
        element, blind = (
            element_of(symmetry),
            Action.on(data.layout.read_on, walls or self._walls(symmetry)),
        )
        for start in range(0, len(rows), _AT_ONCE):
            batch = np.resize(rows[start:], min(_AT_ONCE, len(self._rows)))
            functions = scalars = None
            if data.inputs is not None:
                functions = Action.on(data.layout.read_on).apply(element, data.inputs[batch])
                functions = blind.without_walls(functions) * np.array(symmetry.inputs)
            if data.parameters is not None:
                scalars = data.parameters[batch]
            request = Request(functions, scalars, data.layout.read_on, data.grid)
            parts.append(predicted(self._predictor, request).mean)
        return np.asarray(
            Action.on(data.grid).apply(element.inverse, np.concatenate(parts)[: len(rows)])
        )


def why_no_search(data: TrainingData) -> str | None:
    """Why these data cannot be searched for symmetries, if they cannot."""
    if not data.on_one_domain:
        return "the search needs inputs and outputs on one domain"
    if data.layout.inside(data.grid) is not None:
        return "some points lie outside the domain"
    if len(data) < RULES.fewest_for_symmetry:
        return f"there are fewer than {RULES.fewest_for_symmetry} runs"
    return None


def search(candidate: Candidate, data: TrainingData, progress: Progress) -> tuple[Symmetry, ...]:
    """Symmetries that generate all those which pass the test of images."""
    test, group = ImageTest(candidate, data), Group(())
    for symmetry in progress.tracker("Symmetries")(list(_possible(data))):
        if not _holds(group, symmetry, data) and (real := test.real_form(symmetry)):
            with suppress(ValueError):  # it contradicts the others, or on a flat mesh repeats them
                Action.on(data.grid).check(larger := Group((*group.symmetries, real)))
                group = larger
    return group.symmetries


def doubted(
    stated: tuple[Symmetry, ...], candidate: Candidate, data: TrainingData
) -> list[Symmetry]:
    """Those of the `stated` symmetries whose images are mispredicted."""
    if len(data) < RULES.fewest_for_symmetry:
        return []
    return list(filter(ImageTest(candidate, data).mispredicts, stated))


def check_not_harmful(
    doubted: list[Symmetry], plain: Candidate, symmetric: Candidate, data: TrainingData
) -> None:
    """Refuse symmetries whose images were mispredicted, if they also spoil the runs themselves.

    If they do not, the images lie where there are no runs, and the data can say nothing of them.
    """
    if not doubted:
        return
    names, before, after = " and ".join(map(repr, doubted)), plain.score, symmetric.score
    own, imposed = (by_function(x.errors, data) for x in (plain, symmetric))
    worse = clearly_below(own, imposed, _CONTRADICTION)
    if worse and after > max(_HARMFUL_FACTOR * before, before + _HARMFUL_SHARE):
        raise ValueError(
            f"The data contradict {names}: the held-out error rises from {before:.3g} to "
            f"{after:.3g} of the outputs' spread. Check the axes and the signs, which change "
            'about zero, or pass symmetries="auto".'
        )
    warn(
        f"The data cannot confirm {names}, as they hold no runs like its images. Predictions for "
        "such inputs rest on your word. To test it, add a few such runs."
    )


def _possible(data: TrainingData) -> Iterator[Symmetry]:
    """The domain's symmetries, the simplest first, with the inputs' signs but not yet the outputs'.

    A mirror turns one component of a vector, and a change of sign all channels: so the inputs'
    signs are all alike, or all but one.
    """
    assert data.inputs is not None
    action, channels = Action.on(data.grid), data.inputs.shape[-1]
    axes = range(action.axes)
    swaps = [None, *itertools.combinations(axes, 2)]
    flips = [x for k in range(len(axes) + 1) for x in itertools.combinations(axes, k)]
    rows = [np.ones(channels), *(1 - 2 * np.eye(channels))]
    signs = dict.fromkeys(_as_signs(side * row) for row in rows for side in (1, -1))
    moves = sorted(itertools.product(swaps, flips), key=lambda x: bool(x[0]) + len(x[1]))
    for (swap, flip), inputs in itertools.product(moves, signs):
        if swap or flip or inputs != 1:
            symmetry = Symmetry(flip=flip, swap=swap, inputs=inputs)
            try:
                action.check(Group((symmetry,)))
            except ValueError:
                continue
            yield symmetry


def _as_signs(signs: np.ndarray) -> int | tuple[int, ...]:
    return int(signs[0]) if (signs == signs[0]).all() else tuple(map(int, signs))


def _holds(group: Group, symmetry: Symmetry, data: TrainingData) -> bool:
    """Whether an element of `group` moves the inputs as `symmetry` does."""
    own, ndim = element_of(symmetry), Action.on(data.grid).axes
    return any(
        g.steps(ndim) == own.steps(ndim) and np.all(np.equal(g.inputs, own.inputs))
        for g in group.elements
    )
