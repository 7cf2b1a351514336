"""The interface of every predictor: what it is asked, what it answers, and what it has learnt."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from numpyro_ino.domains.base import Domain
from numpyro_ino.predictors.component import Component
from numpyro_ino.preprocessing.failed_runs import Pairs
from numpyro_ino.preprocessing.folds import Folds
from numpyro_ino.pytree import Pytree


@dataclass(frozen=True)
class Request:
    """Runs whose outputs are wanted.

    Attributes:
        functions: `(count, *on.shape, channels)`, with no gaps; or None.
        scalars: `(count, p)`, or None.
        domain: That of the outputs.
        rows: If the runs are training runs that are being held out, their indices.
    """

    functions: Any
    scalars: Any
    on: Domain
    domain: Domain
    rows: np.ndarray | None = None


@dataclass(frozen=True)
class Training:
    """Runs to condition on, in a predictor's own units.

    Attributes:
        functions, scalars: As in `Request`. The functions lie on `on`.
        outputs: `(n, *domain.shape, channels)`. Densities count those that are `observed`.
        folds: How the runs are held out, which a stage needs to know.
        present: `(n,)`, false for runs that are held out; None if none is.
        loc, noise, scale: `(draws, runs, ...)`, those of any runs that the predictor has not had.
        groups: The labels of those runs, if they were given any.
    """

    functions: Any
    scalars: Any
    outputs: np.ndarray
    observed: np.ndarray
    on: Domain
    domain: Domain
    folds: Folds | None = None
    present: np.ndarray | None = None
    loc: Any = None
    noise: Any = None
    scale: Any = None
    groups: Any = None

    @property
    def pairs(self) -> Pairs:
        """The runs, with NaN at the gaps."""
        shown = self.observed | ~self.domain.free[..., None]
        return Pairs(self.functions, self.scalars, np.where(shown, self.outputs, np.nan))

    def request(self, rows: np.ndarray | None = None, held_out: bool = True) -> Request:
        """For the outputs of these runs, or of all."""
        rows = np.arange(len(self.outputs)) if rows is None else rows
        functions, scalars = (x if x is None else x[rows] for x in (self.functions, self.scalars))
        return Request(functions, scalars, self.on, self.domain, rows if held_out else None)


class Predictor(Pytree):
    """Conditioned operators and the maps round them, as a tree whose leaves are the operators."""

    @abstractmethod
    def components(self, request: Request) -> list[Component]:
        """The parts of the mixture that it predicts. Nothing costly is computed for them yet."""

    @abstractmethod
    def given(self, training: Training) -> Self:
        """The same hyperparameters, conditioned on `training`: its own runs, and then any more."""

    @property
    @abstractmethod
    def training(self) -> Training:
        """The runs that it is conditioned on."""

    @abstractmethod
    def with_leaves(self, change: Callable[[Any], Any], earlier: bool = False) -> Self:
        """After `change` on each leaf that it mixes over; if `earlier`, on earlier stages' too."""

    def must_refit(self, folds: Folds) -> bool:
        """Whether to hold out by conditioning again, as the closed form would see too much."""
        return folds.by_fold or folds.order is not None

    def leaves(self, earlier: bool = False) -> list[Any]:
        """Those that `with_leaves` would change."""
        found: list[Any] = []

        def note(leaf: Any) -> Any:
            found.append(leaf)
            return leaf

        self.with_leaves(note, earlier)
        return found


class Wrapper(Predictor):
    """A predictor round another. By default it changes nothing."""

    inner: Predictor

    def given(self, training: Training) -> Self:
        return replace(self, inner=self.inner.given(training))

    @property
    def training(self) -> Training:
        return self.inner.training

    def with_leaves(self, change: Callable[[Any], Any], earlier: bool = False) -> Self:
        return replace(self, inner=self.inner.with_leaves(change, earlier))

    def must_refit(self, folds: Folds) -> bool:
        return self.inner.must_refit(folds)
