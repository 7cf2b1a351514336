"""The held-out predictions of a record's windows, as one prediction of the record."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_ino.compiling import jit
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.query import Query, Task
from numpyro_ino.domains.base import Domain
from numpyro_ino.precision import to_numpy
from numpyro_ino.solvers.recurrent.factor import PathCovariance


class Joined(Query):
    """Each step has the mean and the variance of one window. The steps are taken as independent.

    Of the inherited fields, `inputs` only has the number of records.

    Attributes:
        base: The query of the windows.
        sources: `(records, m)`, the flat index of each step among the windows' steps.
    """

    one_operator = False

    base: Any = None
    sources: Any = None

    @classmethod
    def of_windows(cls, base: Query, sources: np.ndarray, domain: Domain) -> "Joined":
        shapes: Any = base.ensemble, np.zeros((*sources.shape, 0)), None, None, domain, domain
        own: Any = {"weight": base.weight, "transform": base.transform, "single": len(sources) == 1}
        return cls(*shapes, **own | {"base": base, "sources": sources})

    @property
    def draws(self) -> int:
        return self.base.draws

    def chunks(
        self,
        task: Task,
        *,
        joint: bool,
        width: int,
        by_function: Any = None,
        shared: Any = None,
        draws: Any = None,
        held: int | None = None,
    ) -> Iterator[Any]:
        draws = np.arange(self.draws) if draws is None else np.asarray(draws)
        parts = zip(*self.base.chunks(_marginals, joint=False, width=2, draws=draws), strict=True)
        flat = (np.concatenate(x, 1).reshape(len(draws), -1, self.shape[-1]) for x in parts)
        unused: Any = dict.fromkeys(("ensemble", "base", "sources"))
        light, backend = replace(self, **unused, weight=1.0), self.ensemble.processes.solver.backend
        moments = [x[:, self.sources] for x in flat]
        yield to_numpy(_answer(task, backend, light, moments, draws, by_function, shared))


def _marginals(gaussian: Gaussian, *_: Any) -> tuple:
    return gaussian.mean, gaussian.variance


@jit(static_argnums=(0, 1))
def _answer(task: Task, backend: Any, query: Query, moments: list, draws: Any, *given: Any) -> Any:
    def one(item: tuple) -> Any:
        (mean, variance), number = item
        none = PathCovariance(query.domain, backend, jnp.zeros((1, *mean.shape[:2], 1)))
        gaussian = Gaussian(query.domain, mean, 0 * mean, variance, jnp.ones((1, 1, 1)), none)
        return task(gaussian, query.transform, number, *given)

    return jax.lax.map(one, (moments, draws))
