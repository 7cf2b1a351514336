"""Training finite operators on folds of the runs, as a first stage for `effort="thorough"`."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from numpyro_ino.checks import as_channels
from numpyro_ino.domains.grid import as_grid
from numpyro_ino.domains.symmetry import Group
from numpyro_ino.inference.progress import Progress
from numpyro_ino.posterior.composing import Stage
from numpyro_ino.precision import to_numpy
from numpyro_ino.predictors.base import Request
from numpyro_ino.predictors.corrected import Earlier
from numpyro_ino.predictors.networks import Architecture, Networks
from numpyro_ino.preprocessing.gaps import has_mean_shape
from numpyro_ino.preprocessing.scaling import Scaling, keeping_shifts
from numpyro_ino.preprocessing.training_data import TrainingData

# One operator is trained for each of so many folds. Depth pays more than width for the same time.
NETWORKS, WIDTH, DEPTH = 5, 24, 6
# A step takes up to so many functions, or fewer if they have more than so many points in all.
_BATCH, _BATCH_POINTS = 10, 2048
# Each trains for so many epochs, or until it has passed so many points: 10 µs each, on one core.
EPOCHS, _POINTS = 600, 16_000_000
_LEARNING_RATE, _WEIGHT_DECAY, _WARM_UP = 1e-2, 0.1, 0.05
# One call of the compiled program takes so many steps, and can be interrupted only after them.
_STEPS_AT_ONCE = 25


class Examples(NamedTuple):
    """The runs and their images under the symmetries, standardised. `counted` is 0 at gaps."""

    inputs: Any
    outputs: Any
    counted: Any


class NetworkStage(Stage):
    """A `Stage` that follows finite operators, which it trains."""

    def __init__(self, data: TrainingData, seed: int, progress: Progress) -> None:
        networks, held_out = train_networks(data, seed, progress)
        self._follow(data, networks, Earlier(held_out, None))


def train_networks(
    data: TrainingData, seed: int, progress: Progress
) -> tuple[Networks, np.ndarray]:
    """One operator for each fold of the runs, trained on the other folds.

    Returns:
        Their mean; and each run's prediction by the operator that never saw it.
    """
    scaling, order = Scaling.of(data, keeping_shifts(data)), Group(data.symmetries).order
    functions, scalars, grid = np.asarray(data.inputs), data.parameters, as_grid(data.grid)
    examples = Examples(
        as_channels(
            *scaling.standard_inputs(
                data.images(functions, "inputs"),
                None if scalars is None else np.tile(scalars, (order, 1)),
            ),
            grid,
        ),
        scaling.outputs.standardise(data.images(data.values, "outputs")),
        np.abs(data.images(data.counted, "outputs")),
    )
    channels = examples.inputs.shape[-1], examples.outputs.shape[-1]
    walled = any(grid.bounded_axes)
    positional = walled or has_mean_shape(functions) or has_mean_shape(data.values)
    architecture = Architecture(grid, *channels, WIDTH, DEPTH, positional)
    folds = data.folds.labels % NETWORKS
    unseen = [folds == fold for fold in np.unique(folds)]
    rows = [np.flatnonzero(np.tile(~each, order)) for each in unseen]
    with jax.enable_x64(False):  # which halves the time
        batches = _batches(rows, len(folds), grid.torus.size, seed)
        weights = _train(architecture, examples, batches, seed, progress)

    networks = Networks(weights, scaling, architecture, data.symmetries)
    held_out = np.empty(data.values.shape)
    for k, runs in enumerate(unseen):
        alone = replace(networks, weights=tuple(x[k : k + 1] for x in weights))
        own = None if scalars is None else scalars[runs]
        held_out[runs] = alone(Request(functions[runs], own, grid, grid))
    return networks, held_out


def _batches(rows: list[np.ndarray], runs: int, points: int, seed: int) -> np.ndarray:
    """`(calls, steps at once, operators, batch)`: examples from each operator's `rows`."""
    size = int(np.clip(_BATCH_POINTS // points, 1, _BATCH))
    count = min(EPOCHS * runs, _POINTS // points)
    calls, rng = -(-count // (size * _STEPS_AT_ONCE)), np.random.default_rng(seed)
    count = calls * _STEPS_AT_ONCE * size
    shuffled = [rng.permuted(np.tile(x, (count // len(x) + 1, 1)), axis=1) for x in rows]
    return np.stack([x.ravel()[:count].reshape(calls, -1, size) for x in shuffled], 2)


def _train(
    architecture: Architecture,
    examples: Examples,
    batches: np.ndarray,
    seed: int,
    progress: Progress,
) -> tuple[np.ndarray, ...]:
    """The leaves of the trained operators, stacked."""
    calls, at_once, count, _ = batches.shape
    examples = Examples(*(jnp.asarray(x, jnp.float32) for x in examples))
    state = _start(jax.random.split(jax.random.key(seed), count), architecture, calls * at_once)
    for batch in progress.tracker(f"Training {count} finite operators")(batches):
        state = jax.block_until_ready(_steps(state, examples, batch, calls * at_once))
    return tuple(to_numpy(jax.tree.leaves(state[0])))


def _optimiser(steps: int) -> optax.GradientTransformation:
    rate = optax.warmup_cosine_decay_schedule(0, _LEARNING_RATE, int(_WARM_UP * steps), steps)
    adam = optax.adamw(rate, b2=0.99, weight_decay=_WEIGHT_DECAY)
    return optax.chain(optax.clip_by_global_norm(1), adam)


@partial(jax.jit, static_argnums=(1, 2))
def _start(keys: Array, architecture: Architecture, steps: int) -> Any:
    operators = jax.vmap(architecture.draw)(keys)
    return operators, jax.vmap(_optimiser(steps).init)(operators)


@partial(jax.jit, static_argnums=3)
def _steps(state: Any, examples: Examples, batches: Array, steps: int) -> Any:
    def step(own: Any, rows: Array) -> tuple[Any, None]:
        operator, memory = own
        gradient = jax.grad(_loss)(operator, Examples(*(x[rows] for x in examples)))
        change, memory = _optimiser(steps).update(gradient, memory, operator)
        return (optax.apply_updates(operator, change), memory), None

    return jax.lax.map(lambda x: jax.lax.scan(step, *x)[0], (state, batches.swapaxes(0, 1)))


def _loss(operator: Any, batch: Examples) -> Array:
    """The mean of the functions' root mean square errors, which is what `fit` scores."""
    squares = batch.counted * (operator(batch.inputs) - batch.outputs) ** 2
    return jnp.sqrt(squares.reshape(len(squares), -1).mean(1) + 1e-12).mean()
