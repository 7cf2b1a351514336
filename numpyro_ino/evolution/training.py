"""Fitting an equation's weights to runs, by stochastic Levenberg-Marquardt steps.

They minimise the mean of the runs' relative errors. With under a thousand weights the
Gauss-Newton matrix is cheap to factorise, and a few random projections of each batch estimate it.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy import linalg

from numpyro_ino.evolution.equation import Equation
from numpyro_ino.evolution.runs import Objective, Runs, at_once

# The default number of rounds, and the updates in each. Each start is given the first few.
ROUNDS, _UPDATES, _HEAT = 14, 32, 2
# An update takes about so many values, and at least so many projections of their Jacobian.
_VALUES, _PROJECTIONS = 4096, 8
# It keeps this share of the Gauss-Newton matrix, which is factorised once in so many updates.
_MEMORY, _REFACTORISING = 0.96, 4
# A step goes this share of the way, with momentum, and moves the outputs by at most this share of
# their error.
_RATE, _MOMENTUM, _TRUST = 0.5, 0.8, 0.2
# A step is taken back if it raises the error of the next batch by the first of these factors; and a
# round, if it ends above the best by the second, on so many batches.
_STEP_SETBACK, _ROUND_SETBACK, _CHECKED = 1.1, 1.5, 8
# The damping is a share of the matrix's mean eigenvalue. It falls from the first of these to the
# least that single precision allows, by this factor after each step that helps.
_FIRST_DAMPING, _LEAST_DAMPING, _AFTER_SUCCESS = 0.1, 1e-8, 0.87
# The weights have a normal prior of this scale about their start. Without it, noise would carry
# those that the runs hardly tell to where new inputs blow up.
_PRIOR_SCALE = 0.3


class Round(NamedTuple):
    """The weights' `position` after a round, and their mean `error` on the training runs."""

    position: np.ndarray
    error: float


def train(
    objective: Objective, runs: Runs, starts: list[np.ndarray], rounds: int, seed: int
) -> Iterator[Round]:
    """Yield the best state after each round. The `starts` race at first, and one goes on."""
    each = [_descend(objective, runs, x, rounds, (seed, k)) for k, x in enumerate(starts)]
    for states in islice(zip(*each, strict=True), _HEAT):
        yield states[winner := np.argmin([x.error for x in states])]
    yield from each[winner]


def training_work(equation: Equation, rounds: int) -> float:
    """The floating-point operations of `train`, from two starts."""
    size, projections = _batch(equation)
    update = size * (5 + 2 * projections) * equation.work + equation.size**3 / 3 / _REFACTORISING
    return (rounds + _HEAT) * _UPDATES * update


def _descend(
    objective: Objective, runs: Runs, start: np.ndarray, rounds: int, seed: tuple[int, int]
) -> Iterator[Round]:
    rng, (size, projections) = np.random.default_rng(seed), _batch(objective.equation)
    total, curvature = rounds * _UPDATES, _Curvature(len(start))
    order = np.tile(np.arange(len(runs)), (total * size // len(runs) + 1, 1))
    batches = rng.permuted(order, axis=1).ravel()[: total * size].reshape(total, size)
    position = trial = start
    values = np.count_nonzero(runs.importance)
    best, momentum, damping, floor = Round(start, np.inf), 0 * start, _FIRST_DAMPING, _LEAST_DAMPING
    for number, batch in enumerate((runs[rows] for rows in batches), start=1):
        probes = rng.choice([-1.0, 1.0], (size, projections, *batch.outputs.shape[1:]))
        errors, rows = objective.linearised(trial, batch, probes)
        before, after = objective.errors(position, batch).mean(), errors.mean()
        if after <= _STEP_SETBACK * before and np.isfinite(rows).all():
            position, damping = trial, max(damping * _AFTER_SUCCESS ** (after < before), floor)
            gradient, sketch = _without_outliers(rows)
            decay = after / (values * _PRIOR_SCALE**2)
            gradient += decay * (position - start)
            curvature.add(sketch, damping, decay)
            momentum = _MOMENTUM * momentum + (1 - _MOMENTUM) * gradient
            step, change = curvature.solve(momentum)
            rate = min(_RATE, _TRUST * np.sqrt(after / max(change, 1e-300)))
            trial = position - step * rate * min(1, number / 20, 2 * (1 - number / total))
        else:
            trial, momentum, damping = position, 0 * momentum, min(2 * damping, 1)
        if number % _UPDATES:
            continue
        # Steps that each look harmless can drift to where the equation is chaotic.
        error = float(np.mean([objective.errors(position, runs[x]) for x in batches[:_CHECKED]]))
        if error < best.error:
            best = Round(position, error)
        elif not error < _ROUND_SETBACK * best.error:
            position = trial = best.position
            momentum, damping = 0 * momentum, (floor := min(10 * damping, _FIRST_DAMPING))
        yield best


def _batch(equation: Equation) -> tuple[int, int]:
    """How many runs an update takes, and how many projections of each."""
    runs = int(np.clip(_VALUES // (equation.grid.size * equation.channels), 2, 16))
    runs -= runs % min(at_once(equation), runs)  # a remainder would be compiled separately
    return runs, -(-_PROJECTIONS // runs)


def _without_outliers(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean gradient and the sketch. A run that nearly blows up must not swamp the others."""
    norms = np.maximum(np.linalg.norm(rows, axis=(1, 2), keepdims=True), 1e-300)
    rows = rows * np.minimum(1, 3 * np.median(norms) / norms)
    return rows[:, 0].mean(0), np.concatenate(rows[:, 1:])


class _Curvature:
    """A running mean of the Gauss-Newton matrix. It shuns NumPy's BLAS, whose threads spin."""

    def __init__(self, size: int) -> None:
        self._matrix, self._count, self._waiting = np.zeros((size, size)), 0, list[np.ndarray]()

    def add(self, sketch: np.ndarray, damping: float, decay: float) -> None:
        self._count, self._latest = self._count + 1, sketch
        self._waiting.append(sketch)
        if self._count < 2 * _REFACTORISING or not self._count % _REFACTORISING:
            share = (1 - _MEMORY ** len(self._waiting)) / (1 - _MEMORY**self._count)
            rows, self._waiting = np.concatenate(self._waiting), []
            latest = linalg.blas.dgemm(1 / len(rows), rows.T, rows.T, trans_b=True).T
            self._matrix += share * (latest - self._matrix)
            ridge = max(damping * np.trace(self._matrix) / len(self._matrix), decay)
            self._factor = linalg.cho_factor(self._matrix + ridge * np.eye(len(self._matrix)))

    def solve(self, gradient: np.ndarray) -> tuple[np.ndarray, float]:
        """The damped step; and its curvature, on the latest runs if that is the larger."""
        step = linalg.cho_solve(self._factor, gradient, check_finite=False)
        whole, latest = (np.einsum("ij,j", x, step) for x in (self._matrix, self._latest))
        return step, max(step @ whole, np.mean(latest**2))
