"""A learnt step as the mean, with errors that come from runs on which it was not trained."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from threading import Semaphore
from typing import Any

import equinox as eqx
import jax
import numpy as np

from numpyro_ino.checks import check_count
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.domains.symmetry import Symmetry
from numpyro_ino.evolution.committee import Committee, Member
from numpyro_ino.evolution.operator import STEPS, EvolutionNO
from numpyro_ino.evolution.training import ROUNDS, training_work
from numpyro_ino.posterior.composing import Stage, checked_data
from numpyro_ino.precision import in_float64
from numpyro_ino.predictors.corrected import Earlier
from numpyro_ino.preprocessing.gaps import has_mean_shape
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.progress import Progress
from numpyro_ino.workers import lanes, side_by_side

# There are so many operators. The first is watched on so many runs.
FOLDS, _WATCHED = 3, 32
# Each is compared with itself after this share of its rounds.
_EARLIER = 0.65


class Evolution(Stage):
    """Trains an `EvolutionNO` without each third of the runs, and makes a weighted mean of them.

    Args:
        data: With inputs and outputs on one `Grid`. The first or the last of the inputs' channels
            evolve, whichever are more like the outputs. A record is held out forward in time.
        steps, rounds, seed, progress: As in `EvolutionNO` and its `fit`.
        watch: Called after each of the first operator's rounds with its error on the runs that it
            does not see, over the outputs' spread. It may raise, to give up.

    Attributes:
        data: Its inputs also have, as further channels, each run's prediction by the operator that
            has not seen it. Its outputs are the errors of those, over each run's spread.
        agreement: The correlation between two operators' errors. Only that part can be learnt.

    Examples:
        >>> step = Evolution(data)  # doctest: +SKIP
        >>> step.restore(infer(priors.model(priors.remainder, step.data)))  # doctest: +SKIP
    """

    @in_float64
    def __init__(
        self,
        data: TrainingData,
        *,
        steps: int = STEPS,
        rounds: int = ROUNDS,
        seed: int = 0,
        progress: bool = True,
        watch: Callable[[float], None] = lambda _: None,
    ) -> None:
        if reason := why_no_evolution(checked_data(data)):
            raise ValueError(f"Evolution cannot take these data, as {reason}. Use a Stage.")
        splits, rounds = _splits(data), check_count("rounds", rounds)
        seed = len(splits) * check_count("seed", seed, 0)

        def trained(number: int) -> Member:
            (present, unseen), states = splits[number], []
            runs: Any = (*(x[present] for x in _arrays(data)), rounds, seed + number)
            each = untrained(data, steps, seed + number).training(*runs)
            for _ in range(rounds):
                with spare_cores if number else nullcontext():
                    states.append(next(each))
                if not number:
                    watch(_error(states[-1], data, unseen[:_WATCHED]))
                count()
            return states[-1], _before(states)

        # The first has a core to itself, as it may show that the others are not needed.
        total, spare_cores = len(splits) * rounds, Semaphore(lanes() - 1)
        status = Progress(progress).status(f"Learning the step: {{n}} of {total} rounds")
        with status as count, side_by_side(len(splits)) as pool:
            others = [pool.submit(trained, number) for number in range(1, len(splits))]
            try:
                first = trained(0)
            finally:
                spare_cores.release(len(splits))
            members = [first, *(other.result() for other in others)]
        self._set(data, members)

    @property
    def operators(self) -> tuple[EvolutionNO, ...]:
        """The trained ones, before any averaging over symmetries."""
        return tuple(final for final, _ in self._members)

    @in_float64
    def with_symmetries(self, symmetries: tuple[Symmetry, ...]) -> "Evolution":
        """The same weights, averaged over other symmetries."""
        other = copy.copy(self)
        other._set(self.given.with_symmetries(symmetries), self._members)
        return other

    def _set(self, data: TrainingData, members: list[Member]) -> None:
        self._members, unseen = members, [rows for _, rows in _splits(data)]
        committee, (mean, spread, self.agreement) = Committee.of(
            members, unseen, _arrays(data), data.symmetries
        )
        self._follow(data, committee, Earlier(mean, spread), None)


def why_no_evolution(data: TrainingData) -> str | None:
    """Why the outputs cannot be the inputs at a later time, if they cannot."""
    if not (data.on_one_domain and isinstance(data.grid, Grid) and 1 <= data.grid.ndim <= 3):
        return "it needs inputs and outputs on one Grid of up to three axes"
    if np.asarray(data.inputs).shape[-1] < data.values.shape[-1]:
        return "the inputs have fewer channels than the outputs"
    return None


def untrained(data: TrainingData, steps: int, seed: int = 0) -> EvolutionNO:
    """An operator of the form that suits `data`."""
    grid, channels = as_grid(data.grid), data.values.shape[-1]
    forcing = np.asarray(data.inputs).shape[-1] - channels
    return EvolutionNO(
        grid,
        channels,
        key=jax.random.key(seed),
        forcing=forcing,
        state=max((0, forcing), key=lambda first: _likeness(data, first)),
        parameters=_scalars(data).shape[1],
        positional=any(grid.bounded_axes) or has_mean_shape(data.values),
        steps=steps,
    )


def evolution_work(data: TrainingData, steps: int, rounds: int) -> float:
    """The floating-point operations that `Evolution` takes."""
    return len(_splits(data)) * training_work(untrained(data, steps).equation, rounds)


def _likeness(data: TrainingData, first: int) -> float:
    """How alike the outputs are to as many channels of the inputs, from the `first` on: 0 to 1.

    It compares their distributions at each frequency, which a shift or a mixing leaves alike.
    """
    states = np.asarray(data.inputs)[..., first : first + data.values.shape[-1]]
    axes = range(1, data.grid.ndim + 1)
    a, b = (np.abs(np.fft.rfftn(x, axes=axes)) for x in (states, data.values))
    a, b = (x.reshape(-1, x.shape[-1]) for x in (a, b))
    return float(np.mean(2 * np.sum(a * b, 0) / np.maximum(np.sum(a**2 + b**2, 0), 1e-300)))


def _error(operator: EvolutionNO, data: TrainingData, rows: np.ndarray) -> float:
    """The median of the runs' errors, in which one that is unlike the others hardly counts."""
    errors = operator.mean(np.asarray(data.inputs)[rows], _scalars(data)[rows]) - data.values[rows]
    variance = data.values.var(0)[data.grid.free].mean(0)
    squares = errors**2 / np.where(data.varying, variance, np.inf)
    by_run = squares.mean(tuple(range(1, squares.ndim)), where=data.counted[rows])
    return float(np.median(np.sqrt(by_run)))


def _before(states: list[EvolutionNO]) -> EvolutionNO:
    """One from before the last rounds. If those gained nothing, one from before the last gain."""
    earlier = states[int(_EARLIER * len(states)) :: -1]
    return next((x for x in earlier if not eqx.tree_equal(x, states[-1])), states[0])


def _arrays(data: TrainingData) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    return np.asarray(data.inputs), _scalars(data), data.values, data.counted


def _scalars(data: TrainingData) -> np.ndarray:
    return np.zeros((len(data), 0)) if data.parameters is None else data.parameters


def _splits(data: TrainingData) -> list[tuple[np.ndarray, np.ndarray]]:
    """As `Folds.splits`, but fewer."""
    if data.folds.order is not None:
        return data.folds.splits()
    folds = data.folds.labels % FOLDS
    return [(folds != k, np.flatnonzero(folds == k)) for k in np.unique(folds)]
