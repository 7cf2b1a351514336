"""Building, on spare cores, the recipes that are likely to be proposed."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from threading import Lock
from typing import Generic, NamedTuple, TypeVar

from numpyro_ino.surrogate.budget import Budget
from numpyro_ino.surrogate.recipes import Builder, Recipe
from numpyro_ino.workers import Workers

T = TypeVar("T")


class Tab(Budget):
    """Stands in for a proposal's budget, which is not known until its turn comes."""

    def __init__(self, left: float) -> None:
        """At most so much will be `left`."""
        super().__init__(left)
        self._budget, self._lock = Budget(left), Lock()
        self._entries: list[Callable[[Budget], None]] = []

    def spend(self, work: float, reserve: float = 0) -> None:
        self._enter(partial(Budget.spend, work=work, reserve=reserve))

    def promise(self, error: float, evidence: str) -> None:
        self._enter(partial(Budget.promise, error=error, evidence=evidence))

    def settle(self, budget: Budget) -> None:
        """Charge all so far to the real `budget`, which may raise; and all that is to come."""
        with self._lock:
            for entry in self._entries:
                entry(budget)
            self._budget = budget

    def _enter(self, entry: Callable[[Budget], None]) -> None:
        with self._lock:
            self._entries.append(entry)
            entry(self._budget)


class _Task(NamedTuple):
    builder: Builder
    tab: Tab
    future: Future


@dataclass
class Lookahead(Generic[T]):
    """Gives just what `build` would in turn, but for the rounding that BLAS's threads change.

    Each task has a builder of its own, and leaves no trace unless its recipe is proposed. So only
    recipes that start from nothing can be expected.
    """

    build: Callable[[Builder, Recipe, Budget], T]
    builder: Builder
    pool: Workers
    _tasks: dict[Recipe, _Task] = field(default_factory=dict)

    def expect(self, recipes: Mapping[Recipe, float]) -> None:
        """Work on just these, in their order. Each comes with the most work that it may take."""
        for recipe in self._tasks.keys() - recipes.keys():
            self.pool.stop(self._tasks.pop(recipe).future)
        for recipe in (x for x in recipes if x not in self._tasks):
            builder, tab = self.builder.afresh(), Tab(recipes[recipe])
            future = self.pool.submit(self.build, builder, recipe, tab)
            self._tasks[recipe] = _Task(builder, tab, future)

    def take(self, recipe: Recipe, budget: Budget) -> T:
        """`build`, whether or not the `recipe` was expected."""
        if (task := self._tasks.pop(recipe, None)) is None:
            return self.build(self.builder, recipe, budget)
        try:
            task.tab.settle(budget)
            result: T = task.future.result()
        finally:
            self.pool.stop(task.future)
        self.builder.adopt(task.builder)
        return result
