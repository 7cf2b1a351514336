"""Queries for the training functions themselves, each predicted without its own group."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.compiling import Program, jit
from numpyro_ino.distributions.ensemble import Ensemble, all_positive_definite
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.process import singular_error
from numpyro_ino.distributions.query import Query, Task
from numpyro_ino.distributions.stacks import pick
from numpyro_ino.memory import require_memory
from numpyro_ino.precision import array_module, to_numpy


class LeftOut(Query):
    """In closed form, from each draw's one factorisation. All functions form one chunk.

    Attributes:
        together: `(n,)` labels from 0, or None if each function is left out alone.
    """

    one_operator = False

    together: Any = None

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
        require_memory(
            24 * math.prod(self.shape) * max(width, 2 * len(draws)),
            f"Holding out {self.shape[0]} functions of {self.domain.size} points",
            "Use fewer draws, as posterior.thin(4) has, or ask for fewer samples at a time.",
        )
        unused: Any = dict.fromkeys(("ensemble", "inputs", "together", "by_draw"))
        light = replace(self, **unused, weight=1.0)
        left_out, results = _LEFT_OUT.for_work(2 * self.ensemble.select(draws[:1]).work), []
        for draw in draws:
            member = self.ensemble.select(slice(draw, draw + 1))
            member = member.with_factors() if member.factors is None else member
            parts, regular = left_out(member, self.together, joint)
            if not regular:
                raise singular_error(member.processes)
            results.append(to_numpy(_finish(task, light, parts, draw, by_function, shared)))
        yield jax.tree.map(lambda *x: array_module(x).stack(x), *results)


class Folded(Query):
    """By conditioning again for each fold. All functions form one chunk.

    The inherited fields are those of the first fold, but `inputs` has all the functions.

    Attributes:
        folds, rows: A query for each fold, and the indices of its functions.
    """

    one_operator = False

    folds: tuple[Query, ...] = ()
    rows: tuple[np.ndarray, ...] = ()

    @classmethod
    def joining(cls, folds: tuple[Query, ...], rows: tuple[np.ndarray, ...]) -> "Folded":
        inputs = _in_order([query.inputs for query in folds], rows, 0)
        return cls(**vars(folds[0]) | {"inputs": inputs}, folds=folds, rows=rows)

    @property
    def noise_variance(self) -> np.ndarray:
        return _in_order([query.noise_variance for query in self.folds], self.rows, 0)

    def chunks(self, task: Task, *, by_function: Any = None, **options: Any) -> Iterator[Any]:
        parts: list[Any] = []
        for query, rows in zip(self.folds, self.rows, strict=True):
            own = jax.tree.map(lambda x, rows=rows: x[rows], by_function)
            parts += query.chunks(task, by_function=own, **options)
        yield jax.tree.map(lambda *x: _in_order(x, self.rows, 1), *parts)


def _in_order(parts: Any, rows: tuple[np.ndarray, ...], axis: int) -> Any:
    xp = array_module(parts)
    return xp.take(xp.concatenate(parts, axis), np.argsort(np.concatenate(rows)), axis)


def _left_out(member: Ensemble, groups: Array | None, joint: bool) -> tuple[tuple, Array]:
    """One draw's moments, prior mean, noise and units; and whether it could be factorised."""
    process, factors = member.member(0)
    moments = process.merged(process.left_out(factors, pick(member.outputs, 0), groups, joint))
    parts = moments, process.mean(process.inputs, process.loc), process.noise**2, process.units
    return parts, all_positive_definite(factors)


_LEFT_OUT = Program(_left_out, static_argnums=2)


@jit(static_argnums=0)
def _finish(task: Task, query: Query, parts: tuple, *arguments: Any) -> Any:
    """This is a program of its own, so that the solver's serves every task and calibration."""
    (change, variance, covariance), prior_mean, noise, units = parts
    noise = (
        noise if query.noise is None else query.noise[:, arguments[0] % query.noise.shape[1]] ** 2
    )
    # A process on a padded domain does not know which nodes are fixed.
    moving = jnp.asarray(~query.domain.fixed[None, ..., None], float)
    mean = prior_mean + moving * change
    mean, scale = (mean, moving) if units is None else (units.restore(mean), units.scale * moving)
    gaussian = query.for_user(Gaussian(query.domain, mean, variance, noise, scale, covariance))
    return task(gaussian, query.transform, *arguments)
