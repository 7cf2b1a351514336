"""Which runs are held out together, and which runs predict them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas

from numpyro_ino.preprocessing.failed_runs import Pairs
from numpyro_ino.preprocessing.similarity import find_trajectories, first_copies, held_out_groups

# Where holding out means conditioning again, the groups form so many folds; a record, so many
# stretches. Up to `FEW_GROUPS`, each group is a fold of its own.
FOLDS, FEW_GROUPS = 4, 12


@dataclass(frozen=True, eq=False)
class Folds:
    """One assignment, which every held-out error of a posterior shares.

    Attributes:
        groups: `(n,)` labels from 0 of the runs that are held out together.
        order: `(n,)`, each run's rank in time, if the runs form a record.
        by_fold: Whether to condition again for each fold even where there is a closed form.
    """

    groups: np.ndarray
    order: np.ndarray | None = None
    by_fold: bool = False

    @classmethod
    def of(
        cls,
        pairs: Pairs,
        groups: np.ndarray | None = None,
        order: np.ndarray | None = None,
        say: Callable[[str], None] = lambda _: None,
    ) -> "Folds":
        """From the user's `groups` and `order`, as numbers, and from what the runs show.

        Runs with the same inputs join one group. Steps in time are held out by trajectory; or if
        there are fewer trajectories than folds, they form a record.

        Args:
            pairs: With complete inputs, which are steps only if they have the outputs' shape.
        """
        inputs, parameters, outputs = pairs
        told = groups is not None or order is not None
        if not told and inputs is not None and inputs.shape == outputs.shape:
            groups, order = _of_steps(find_trajectories(inputs, outputs), say)
        copies = first_copies(*(x for x in (inputs, parameters) if x is not None))
        if not copies.any():  # then a copy is all that there is to predict from
            copies = np.arange(len(copies))
        if repeats := np.sum(copies != np.arange(len(copies))):
            say(f"{repeats} of the {len(copies)} inputs repeat others, and are held out with them.")
        return cls(held_out_groups(groups, copies), order)

    @property
    def labels(self) -> np.ndarray:
        """`groups`; or in a record, the stretches of time into which those fall."""
        if self.order is None:
            return self.groups
        times = (np.bincount(self.groups, self.order) / np.bincount(self.groups))[self.groups]
        earlier = np.searchsorted(np.sort(times), times)
        stretches = np.unique(earlier * FOLDS // len(times), return_inverse=True)[1]
        if not stretches.any():  # most runs share the last time
            stretches = np.unique(times, return_inverse=True)[1]
        return stretches if stretches.any() else self.groups

    @property
    def count(self) -> int:
        """The number of different `labels`."""
        return int(self.labels.max()) + 1

    @property
    def shared(self) -> np.ndarray | None:
        """`labels`, or None if every run has its own."""
        return None if self.count == len(self.groups) else self.labels

    def splits(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each fold, the runs that predict it, as a mask, and its own runs, as indices.

        A stretch of a record is predicted from the earlier ones. The first, which has none, is
        predicted from the later ones.
        """
        folds = self.labels if self.count <= FEW_GROUPS else self.labels % FOLDS
        return [
            (folds < fold if self.order is not None and fold else folds != fold, own)
            for fold in range(folds.max() + 1)
            for own in [np.flatnonzero(folds == fold)]
        ]

    def extended(self, pairs: Pairs, groups: np.ndarray | None = None) -> "Folds":
        """For `pairs` that have further runs, which are later than the others.

        Those form new `groups`, by default one each. Steps in time then join their trajectory.
        """
        (inputs, _, outputs), old = pairs, len(self.groups)
        added = np.arange(len(outputs) - old)
        order = None if self.order is None else np.r_[self.order, self.order.max() + 1 + added]
        labels = np.r_[self.groups, self.groups.max() + 1 + (added if groups is None else groups)]
        told = groups is not None or order is not None
        if not told and inputs is not None and inputs.shape == outputs.shape:
            for runs in find_trajectories(inputs, outputs):
                labels[runs[runs >= old]] = labels[runs.min()]
        return Folds.of(pairs, labels, order)


def as_labels(name: str, values: Any, count: int, whole: bool = True) -> np.ndarray | None:
    """The argument `groups` or `order` for `count` runs, as numbers from 0 in the labels' order.

    Args:
        whole: Whether these are all the runs, and not further ones.
    """
    if values is None:
        return None
    if np.shape(values) != (count,):
        raise ValueError(
            f"{name} has shape {np.shape(values)}, not ({count},): give one label per function."
        )
    values = np.asarray(values)
    sortable = values if values.dtype.kind in "Mm" else values.astype(object)
    labels, _ = pandas.factorize(sortable, sort=True)
    if labels.min() < 0:
        raise ValueError(f"{name} has no label for run {labels.argmin()}. Give it one.")
    if whole and not labels.any():
        raise ValueError(f"{name} needs at least two labels, so that one can be held out.")
    if name == "order" and pandas.api.types.infer_dtype(values) == "string":
        raise ValueError(
            "order holds text, whose alphabetical order need not be that in time. Pass numbers, or "
            "dates from pandas.to_datetime."
        )
    return labels


def _of_steps(trajectories: list[np.ndarray], say: Callable[[str], None]) -> tuple[Any, Any]:
    """The groups and the order of pairs that join up into these `trajectories`; or None."""
    runs = np.concatenate(trajectories)
    if 2 * len(trajectories) > len(runs) + 1:
        return None, None
    steps = "The pairs are consecutive steps in time, and are held out"
    if len(trajectories) < FOLDS:
        say(f"{steps} forward in time. Pass groups= or order= to choose otherwise.")
        return None, np.argsort(runs)
    say(f"{steps} as {len(trajectories)} trajectories. Pass groups= to choose others.")
    labels = np.repeat(np.arange(len(trajectories)), list(map(len, trajectories)))
    return labels[np.argsort(runs)], None
