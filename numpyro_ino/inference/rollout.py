"""Applying a one-step operator to its own outputs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.checks import check_channels, is_concrete
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.query import as_batch
from numpyro_ino.distributions.stacks import map_groups, merge_groups
from numpyro_ino.grid.resampling import resample
from numpyro_ino.inference.calibration import Calibration
from numpyro_ino.inference.units import ToUser, Units, as_parameters
from numpyro_ino.memory import require_memory, require_memory_for_draws, split_evenly
from numpyro_ino.solvers.paths import Path, advance

# The paths that advance together hold about this many bytes.
_TILE_BYTES = 2**25
# Without noise, this share of its variance stays, to keep a path's covariance regular.
_TRACE_OF_NOISE = 1e-4


def roll_out(
    ensemble: Ensemble,
    units: Units | None,
    calibration: Calibration | None,
    initial: Any,
    parameters: Any,
    steps: int,
    key: Array,
    count: int,
    include_noise: bool,
    path_scale: Callable[[int], np.ndarray] | None = None,
) -> Array:
    """`Posterior.rollout`. `path_scale(steps)` is the factor on each channel's random steps."""
    own = ensemble.outline
    grid = own.grid if units is None else units.grid
    if units is not None and units.inputs is None:
        raise ValueError(
            "The surrogate was fitted to parameters alone, so its outputs cannot be its inputs. "
            "For a rollout, fit pairs of consecutive states."
        )
    given = grid if units is None else units.grid_of(np.shape(initial), grid)
    states, single = as_batch(initial, given)
    states = resample(states, given, grid)
    check_channels("initial", states.shape[-1], ensemble.outputs.shape[-1])
    inputs = states if units is None else units.standard_inputs(states, parameters, grid)[0]
    check_channels("initial", inputs.shape[-1], own.inputs.shape[-1])
    if own.loc.shape[0] > 1 or (include_noise and own.noise.shape[0] > 1):
        raise ValueError(
            "loc or noise varied by function in training, so it is unknown along a path. If it is "
            "the noise, pass include_noise=False."
        )
    if units is not None and units.parameters is not None:
        parameters = as_parameters(parameters, len(states), units.parameters.scale.shape[-1])[0]

    empty = jax.eval_shape(partial(_empty_paths, steps=steps), ensemble, jnp.array(0))
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(empty))
    require_memory(
        6 * size,
        f"A path of {steps} steps on {grid.size} points",
        'Take fewer steps, or fit with a stationary prior, such as prior="stationary".',
    )
    require_memory_for_draws(count, (steps, *states.shape))
    scale = np.ones(states.shape[-1]) if path_scale is None else path_scale(steps)
    choose, key = jax.random.split(key)
    draws = jax.random.permutation(choose, len(ensemble))[:count]
    each = math.ceil(count / len(draws)) * len(states)
    tiles, tile = split_evenly(each, min(_TILE_BYTES // size, 256))
    index = (np.arange(tiles * tile) % len(states)).reshape(tiles, tile)
    starts = jax.tree.map(lambda x: x[index], (states, parameters))
    keys = jax.random.split(key, (len(draws), tiles))
    paths = _paths(ensemble, units, calibration, draws, starts, keys, scale, steps, include_noise)
    paths = paths.reshape(len(draws), -1, *paths.shape[3:])[:, :each]
    paths = paths.reshape(len(draws), -1, len(states), *paths.shape[2:]).swapaxes(0, 1)
    paths = paths.reshape(-1, *paths.shape[2:])[:count]
    if is_concrete(paths) and not np.isfinite(paths).all():
        raise FloatingPointError(
            "A path left the range of floating-point numbers: the learnt operator is unstable from "
            "these states. Take fewer steps, or train on states like those that the paths reach."
        )
    paths = paths if own.out_channels else paths[..., 0]
    return paths[:, 0] if single else paths


def _empty_paths(ensemble: Ensemble, draw: Array, steps: int) -> Path:
    process, factors = ensemble.member(draw)
    return map_groups(lambda factor: Path.empty(process.gram, factor, steps), factors)


@partial(jax.jit, static_argnums=(7, 8))
def _paths(
    ensemble: Ensemble,
    units: Units | None,
    calibration: Calibration | None,
    draws: Array,
    starts: tuple[Array, Array | None],
    keys: Array,
    scale: Array,
    steps: int,
    include_noise: bool,
) -> Array:
    """`(draws, tiles, tile, steps, *grid.shape, channels)`."""

    def one_draw(draw: Array, keys: Array) -> Array:
        process, factors = ensemble.member(draw)
        grid = process.grid if units is None else units.grid
        noise = process.noise[:1] ** 2 * (1 if include_noise else _TRACE_OF_NOISE)
        noises = jnp.moveaxis(
            jnp.broadcast_to(noise, (*noise.shape[:-1], process.channel_groups)), -1, 0
        )

        def one_step(parameters: Any, carry: tuple, step: tuple) -> tuple:
            (paths, states), (number, key) = carry, step
            inputs = states if units is None else units.standard_inputs(states, parameters, grid)[0]
            white = jax.random.normal(
                key,
                (
                    process.channel_groups,
                    *states.shape[:-1],
                    states.shape[-1] // process.channel_groups,
                ),
            )

            def one_group(group: tuple) -> tuple:
                return advance(group[0], process.gram, group[1], number, inputs, *group[2:])

            paths, (mean, variance, deviation) = map_groups(
                one_group, (paths, factors, noises, white)
            )
            off_walls = (grid.noise_factor > 0)[..., None]
            mean, deviation = merge_groups(mean) * off_walls + process.loc, deviation * off_walls
            variance = jnp.moveaxis(variance, 0, -1)
            gaussian = Gaussian(grid, mean, variance, noise, jnp.ones(()), None)
            if units is not None:
                gaussian = ToUser(units.outputs, calibration)(gaussian)
            states = gaussian.mean + scale * gaussian.stretch * merge_groups(deviation)
            return (paths, states), states

        def one_tile(tile: tuple) -> Array:
            (states, parameters), key = tile
            empty = map_groups(lambda factor: Path.empty(process.gram, factor, steps), factors)
            paths = jax.tree.map(lambda x: jnp.repeat(x[:, None], len(states), 1), empty)
            schedule = jnp.arange(steps), jax.random.split(key, steps)
            return jax.lax.scan(partial(one_step, parameters), (paths, states), schedule)[
                1
            ].swapaxes(0, 1)

        return jax.lax.map(one_tile, (starts, keys))

    return jax.lax.map(lambda pair: one_draw(*pair), (draws, keys))
