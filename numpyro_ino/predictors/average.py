"""A mixture of predictors."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from numpyro_ino.predictors.base import Predictor, Request, Training
from numpyro_ino.predictors.component import Component
from numpyro_ino.preprocessing.folds import Folds


class Average(Predictor):
    """Its `members` have the same training runs, and equal weights."""

    members: tuple[Predictor, ...]

    def components(self, request: Request) -> list[Component]:
        parts = (part for member in self.members for part in member.components(request))
        return [replace(part, weight=part.weight / len(self.members)) for part in parts]

    @property
    def training(self) -> Training:
        return self.members[0].training

    def given(self, training: Training) -> Self:
        return replace(self, members=tuple(member.given(training) for member in self.members))

    def with_leaves(self, change: Callable[[Any], Any], earlier: bool = False) -> Self:
        return replace(self, members=tuple(x.with_leaves(change, earlier) for x in self.members))

    def must_refit(self, folds: Folds) -> bool:
        return any(member.must_refit(folds) for member in self.members)
