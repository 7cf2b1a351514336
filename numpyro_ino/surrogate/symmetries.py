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
from numpyro_ino.domains.action import Action, alike, first_points_on_walls
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.domains.symmetry import Element, Group, Symmetry
from numpyro_ino.inference.thinning import evenly
from numpyro_ino.surrogate import budget
from numpyro_ino.surrogate.dataset import Dataset
from numpyro_ino.surrogate.progress import Progress
from numpyro_ino.surrogate.scores import clearly_above, clearly_better, error_by_function, score
from numpyro_ino.surrogate.search import Search
from numpyro_ino.surrogate.selection import Selection, adopt, search_if_affordable

# A true symmetry changes how the data are standardised, which can raise the held-out error a
# little. A false one multiplies it by more than this, and adds more than this share of the spread.
_HARMFUL_FACTOR, _HARMFUL_SHARE = 1.5, 0.02


class ImageTest:
    """The errors of a surrogate on some of its runs: held out, and moved by a symmetry.

    It holds the surrogate's factors, which may be gigabytes: let it go before conditioning again.
    """

    def __init__(self, search: Search) -> None:
        self.data, self._stage = search.trial.data, search.as_stage(search.quick_solver)
        errors = search.quick_errors()
        seen = np.flatnonzero(np.isfinite(errors).reshape(len(errors), -1).any(1))
        self._rows = seen[evenly(len(seen), budget.IMAGES_TESTED)]
        self._held_out = errors[self._rows]

    def real_form(self, symmetry: Symmetry) -> Symmetry | None:
        """`symmetry` with the outputs' signs that make it real and of use, if there are any."""
        first = self._predictions(symmetry, budget.IMAGES_AT_ONCE)
        truth = self._truth[: len(first)]
        agreement = np.nansum((first * truth).reshape(-1, first.shape[-1]), 0)
        signs = np.where(agreement < 0, -1, 1)
        own, moved = self._sizes(self._held_out[: len(first)], truth - signs * first)
        if not moved.mean() < budget.HOPELESS_IMAGES * own.mean():
            return None
        errors = self._truth - signs * self._predictions(symmetry)
        held_out = self._as_informed(symmetry)
        own, moved, averaged = self._sizes(held_out, errors, (held_out + errors) / 2)
        if clearly_above(moved, own, budget.CONTRADICTION) or not averaged.mean() < own.mean():
            return None
        return replace(symmetry, outputs=_as_signs(signs))

    def mispredicts(self, symmetry: Symmetry) -> bool:
        """Whether the errors on the images exceed the held-out ones by more than luck."""
        errors = self._truth - np.array(symmetry.outputs) * self._predictions(symmetry)
        own, moved = self._sizes(self._as_informed(symmetry), errors)
        return clearly_above(moved, own, budget.CONTRADICTION)

    @property
    def _truth(self) -> np.ndarray:
        return np.asarray(self.data.outputs[self._rows] + 0 * self._held_out)

    def _sizes(self, *errors: np.ndarray) -> list[np.ndarray]:
        return [error_by_function(x, self.data) for x in errors]

    def _walls(self, symmetry: Symmetry) -> tuple[int, ...]:
        """The axes on which an image lacks its first point: the grid has no far wall to give it."""
        return first_points_on_walls(Group((symmetry,)), as_grid(self.data.read_on))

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
        element, blind = _element(symmetry), Action.on(data.read_on, walls or self._walls(symmetry))
        for start in range(0, len(rows), budget.IMAGES_AT_ONCE):
            batch = np.resize(rows[start:], min(budget.IMAGES_AT_ONCE, len(self._rows)))
            functions = scalars = None
            if data.inputs is not None:
                functions = Action.on(data.read_on).apply(element, data.inputs[batch])
                functions = blind.without_walls(functions) * np.array(symmetry.inputs)
            if data.parameters is not None:
                scalars = data.parameters[batch]
            with np.errstate(over="ignore"):
                parts.append(data.transform(self._stage(functions, scalars)))
        return np.asarray(
            Action.on(data.grid).apply(element.inverse, np.concatenate(parts)[: len(rows)])
        )


def find_symmetries(selection: Selection, progress: Progress) -> Selection:
    """The same priors with the symmetries that the data have, if those predict clearly better."""
    best, data = selection.best, selection.best.trial.data
    if not isinstance(data.grid, Grid):
        return selection
    masked = data.input_gaps is not None and data.input_gaps.inside is not None
    too_few = len(data.outputs) < budget.FEWEST_FOR_SYMMETRY
    if data.inputs is None or data.source.crosses or not data.grid.ndim or masked or too_few:
        return selection
    group = _real_group(ImageTest(best), progress)
    if not group.symmetries:
        progress.say("Found no symmetry among mirrors, exchanges of axes and signs.")
        return selection
    found = " and ".join(map(repr, group.symmetries))
    search = search_if_affordable(best, data.with_symmetries(group.symmetries), progress)
    if isinstance(search, str):
        progress.say(f"Found {found}, but used none, as {search}.")
        return selection
    before, after = best.quick_errors(), search.quick_errors()
    scores = f"the held-out error is {score(after, data):.3g}, against {score(before, data):.3g}"
    if not clearly_better(after, before, data):
        progress.say(f"Tried {found}, and kept none: {scores}.")
        return selection
    progress.say(f"Kept {found}: {scores}.")
    return adopt(selection, search, progress)


def impose_symmetries(
    selection: Selection, symmetries: tuple[Symmetry, ...], progress: Progress
) -> Selection:
    """The best prior that can take the user's `symmetries`. ValueError if any is plainly false."""
    data, doubted = selection.best.trial.data, []
    if len(data.outputs) >= budget.FEWEST_FOR_SYMMETRY:
        doubted = list(filter(ImageTest(selection.best).mispredicts, symmetries))
    symmetric, only = data.with_symmetries(symmetries), not selection.others
    for search in (selection.best, *selection.others):
        result = search_if_affordable(search, symmetric, progress, insist=only)
        if not isinstance(result, str):
            if doubted:
                _judge(doubted, search, result)
            name = search.trial.candidate.name
            progress.say(f"Gave the {name} prior {' and '.join(map(repr, symmetries))}.")
            return adopt(selection, result, progress)
    raise ValueError(
        f"No prior could take the symmetries, as {result}. Name one with prior=, or use fewer."
    )


def _real_group(test: ImageTest, progress: Progress) -> Group:
    """The group of the symmetries that pass `test`."""
    group = Group(())
    for symmetry in progress.tracker("Symmetries")(list(_possible(test.data))):
        if not _holds(group, symmetry, test.data) and (real := test.real_form(symmetry)):
            with suppress(ValueError):  # its signs contradict those of the others
                group = Group((*group.symmetries, real))
    return group


def _judge(doubted: list[Symmetry], plain: Search, symmetric: Search) -> None:
    """Refuse symmetries whose images were mispredicted, if they also spoil the runs themselves.

    If they do not, the images lie where there are no runs, and the data can say nothing of them.
    """
    data, names = plain.trial.data, " and ".join(map(repr, doubted))
    before, after = plain.quick_errors(), symmetric.quick_errors()
    worse = clearly_better(before, after, data, 1 / _HARMFUL_FACTOR, budget.CONTRADICTION)
    if worse and score(after, data) > score(before, data) + _HARMFUL_SHARE:
        raise ValueError(
            f"The data contradict {names}: the held-out error rises from {score(before, data):.3g} "
            f"to {score(after, data):.3g} of the outputs' spread. Check the axes and the signs, "
            'which change about zero, or pass symmetries="auto".'
        )
    warn(
        f"The data cannot confirm {names}, as they hold no runs like its images. Predictions for "
        "such inputs rest on your word. To test it, add a few such runs."
    )


def _possible(data: Dataset) -> Iterator[Symmetry]:
    """The grid's symmetries, the simplest first, with the inputs' signs but not yet the outputs'.

    A mirror turns one component of a vector, and a change of sign all channels: so the inputs'
    signs are all alike, or all but one.
    """
    assert data.inputs is not None
    axes, channels = as_grid(data.grid).axes, data.inputs.shape[-1]
    pairs = itertools.combinations(range(len(axes)), 2)
    swaps = [None, *(pair for pair in pairs if alike(*(axes[k] for k in pair)))]
    flips = [x for k in range(len(axes) + 1) for x in itertools.combinations(range(len(axes)), k)]
    rows = [np.ones(channels), *(1 - 2 * np.eye(channels))]
    signs = dict.fromkeys(_as_signs(side * row) for row in rows for side in (1, -1))
    moves = sorted(itertools.product(swaps, flips), key=lambda x: bool(x[0]) + len(x[1]))
    for (swap, flip), inputs in itertools.product(moves, signs):
        if swap or flip or inputs != 1:
            yield Symmetry(flip=flip, swap=swap, inputs=inputs)


def _as_signs(signs: np.ndarray) -> int | tuple[int, ...]:
    return int(signs[0]) if (signs == signs[0]).all() else tuple(map(int, signs))


def _element(symmetry: Symmetry) -> Element:
    return Group((symmetry,)).elements[:2][-1]


def _holds(group: Group, symmetry: Symmetry, data: Dataset) -> bool:
    """Whether an element of `group` moves the inputs as `symmetry` does."""
    own, ndim = _element(symmetry), data.grid.ndim
    return any(
        g.steps(ndim) == own.steps(ndim) and np.all(np.equal(g.inputs, own.inputs))
        for g in group.elements
    )
