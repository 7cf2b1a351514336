"""A trained `EvolutionNO` as the mean, with errors from which each run's influence is taken out."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from numpyro_ino.checks import check_count
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.evolution.operator import STEPS, EvolutionNO
from numpyro_ino.evolution.training import ROUNDS, descend, training_work, without_runs
from numpyro_ino.posterior.composing import Stage, checked_data
from numpyro_ino.precision import in_float64
from numpyro_ino.predictors.corrected import Earlier
from numpyro_ino.predictors.thinning import evenly
from numpyro_ino.preprocessing.gaps import has_mean_shape
from numpyro_ino.preprocessing.training_data import TrainingData

# Each run that it trains on needs its whole Jacobian. So it takes only so many values for each
# round, but at least so many runs.
_VALUES_PER_ROUND, _FEWEST_RUNS = 3300, 4


class Evolution(Stage):
    """Trains an `EvolutionNO` as the mean, and leaves the rest to an infinite operator.

    The errors that it leaves are held-out ones. For a run that it was trained on, they follow from
    the operator linearised in its weights, which gives the fit without that run's group exactly.

    Args:
        data: With inputs and outputs on one `Grid`. Those of the inputs' channels evolve that are
            most like the outputs: the first ones, or the last.
        steps, rounds, seed, progress: As in `EvolutionNO` and its `fit`.
        watch: Called after each round with the training errors so far. It may raise, to give up.

    Attributes:
        operator: The trained one.
        data: Its inputs also have the operator's held-out predictions, as further channels. Its
            outputs are the errors of those.

    Examples:
        >>> step = Evolution(data)  # doctest: +SKIP
        >>> step.restore(infer(priors.model(priors.stationary, step.data)))  # doctest: +SKIP
    """

    operator: EvolutionNO

    @in_float64
    def __init__(
        self,
        data: TrainingData,
        *,
        steps: int = STEPS,
        rounds: int = ROUNDS,
        seed: int = 0,
        progress: bool = True,
        watch: Callable[[list[float]], None] = lambda _: None,
    ) -> None:
        if reason := why_no_evolution(checked_data(data)):
            raise ValueError(f"Evolution cannot take these data, as {reason}. Use a Stage.")
        operator, seen = untrained(data, steps, seed), _seen(data, check_count("rounds", rounds))
        given = data.inputs, _scalars(data), data.values, data.counted
        objective, runs, start = operator.prepared(*(np.asarray(x)[seen] for x in given))
        each, errors = descend(objective, runs, start, rounds, seed), []
        for trained in tqdm(each, "Learning the step", rounds, disable=not progress, leave=False):
            errors.append(trained.error)
            watch(errors)
        splits = _splits(data, seen)
        left_out = [np.flatnonzero(~present[seen]) for present, _ in splits]
        changes = without_runs(objective, runs, trained, left_out)
        self._changes = [(rows, x) for (_, rows), x in zip(splits, changes, strict=True)]
        self._trained = objective.units, trained.position
        self._settings = steps, seed
        self._set(data)

    @in_float64
    def with_symmetries(self, symmetries: tuple) -> "Evolution":
        """The same weights, averaged over other symmetries."""
        other = copy.copy(self)
        other._set(self.given.with_symmetries(symmetries))
        return other

    def _set(self, data: TrainingData) -> None:
        self.operator = operator = untrained(data, *self._settings).at(*self._trained)
        functions, scalars = np.asarray(data.inputs), _scalars(data)
        means = np.array(operator.mean(functions, scalars))
        for rows, change in self._changes:
            for k in rows:
                means[k] += _derivative(operator, change, functions[[k]], scalars[[k]])[0]
        self._follow(data, operator, Earlier(means, None))


def why_no_evolution(data: TrainingData) -> str | None:
    """Why the outputs cannot be the inputs at a later time, if they cannot."""
    if not (data.on_one_domain and isinstance(data.grid, Grid) and 1 <= data.grid.ndim <= 3):
        return "it needs inputs and outputs on one Grid of up to three axes"
    if np.shape(data.inputs)[-1] < data.values.shape[-1]:
        return "the inputs have fewer channels than the outputs"
    return None


def untrained(data: TrainingData, steps: int, seed: int = 0) -> EvolutionNO:
    """An operator of the form that suits `data`."""
    grid, channels = as_grid(data.grid), data.values.shape[-1]
    forcing = np.shape(data.inputs)[-1] - channels
    return EvolutionNO(
        grid,
        channels,
        key=jax.random.key(seed),
        forcing=forcing,
        state=max((0, forcing), key=lambda first: likeness(data, first)),
        parameters=_scalars(data).shape[1],
        symmetries=data.symmetries,
        positional=any(grid.bounded_axes) or has_mean_shape(data.values),
        steps=steps,
    )


def evolution_work(data: TrainingData, steps: int, rounds: int) -> float:
    """The floating-point operations that `Evolution` takes."""
    equation = untrained(data, steps).equation
    by_run = equation.size * (1.5 * equation.work + 4 * equation.size * data.values[0].size)
    return training_work(equation, rounds) + len(_seen(data, rounds)) * by_run


def likeness(data: TrainingData, first: int) -> float:
    """How alike the outputs are to as many channels of the inputs, from the `first` on: 0 to 1.

    It compares their distributions at each frequency, which a shift or a mixing leaves alike.
    """
    states = np.asarray(data.inputs)[..., first : first + data.values.shape[-1]]
    axes = range(1, data.grid.ndim + 1)
    a, b = (np.abs(np.fft.rfftn(x, axes=axes)) for x in (states, data.values))
    a, b = (x.reshape(-1, x.shape[-1]) for x in (a, b))
    return float(np.mean(2 * np.sum(a * b, 0) / np.maximum(np.sum(a**2 + b**2, 0), 1e-300)))


def _scalars(data: TrainingData) -> np.ndarray:
    return np.zeros((len(data), 0)) if data.parameters is None else data.parameters


def _seen(data: TrainingData, rounds: int) -> np.ndarray:
    """The runs to train on. If not all, half are the largest, where it must not extrapolate."""
    count = max(_VALUES_PER_ROUND * max(rounds, ROUNDS) // data.values[0].size, _FEWEST_RUNS)
    sizes = np.sum((data.values - data.values.mean(0)).reshape(len(data), -1) ** 2, 1)
    largest, rest = np.split(np.argsort(-sizes), [min(count // 2, len(data) - 1)])
    return np.sort(np.r_[largest, rest[evenly(len(rest), count - count // 2)]])


def _splits(data: TrainingData, seen: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """As `Folds.splits`, by single groups where it can; but only those that lack a `seen` run."""
    labels = data.folds.labels
    by_group = ((labels != k, np.flatnonzero(labels == k)) for k in range(data.folds.count))
    splits = by_group if data.folds.order is None else data.folds.splits()
    return [(present, rows) for present, rows in splits if not present[seen].all()]


@jax.jit
def _derivative(operator: EvolutionNO, change: Any, functions: Any, scalars: Any) -> Any:
    """That of its outputs along a `change` of the weights' vector."""

    def outputs(position: Any) -> Any:
        return operator.at(operator.units, position).mean(functions, scalars)

    return jax.jvp(outputs, (operator.equation.ravel(operator.weights),), (change,))[1]
