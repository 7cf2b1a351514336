"""Applying a one-step operator to its own outputs."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.checks import check_channels
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.stacks import merge_channel_sets
from numpyro_ino.inference.calibration import Calibration
from numpyro_ino.linalg.matrices import safe_sqrt
from numpyro_ino.memory import require_memory, require_memory_for_draws, split_evenly
from numpyro_ino.posterior.to_user import ToUser
from numpyro_ino.precision import array_module, is_concrete, to_numpy
from numpyro_ino.preprocessing.units import StandardUnits, Units
from numpyro_ino.solvers.paths import Path, advance

# The paths that advance together hold about this many bytes.
_TILE_BYTES = 2**25
# Without noise, this share of its variance stays, to keep a path's covariance regular.
_TRACE_OF_NOISE = 1e-4


def check_can_roll_out(units: Units, initial: Any) -> None:
    """Raise unless the outputs of a surrogate with these `units` can be its inputs."""
    if initial is None or (isinstance(units, StandardUnits) and units.inputs is None):
        raise ValueError(
            "A rollout starts from functions, and needs a surrogate whose outputs can be its "
            "inputs, not one of parameters alone. Fit pairs of consecutive states."
        )
    if units.crosses:
        raise ValueError(
            "A rollout feeds outputs back as inputs, but these lie on different domains: "
            f"{units.domain} and {units.input_domain}. Fit pairs of consecutive states on one grid."
        )


def roll_out(
    ensemble: Ensemble,
    units: Units,
    calibration: Calibration | None,
    states: Any,
    parameters: Any,
    steps: int,
    key: Array,
    count: int,
    include_noise: bool,
    path_scale: Callable[[int], np.ndarray] | None = None,
    errors: Any = None,
) -> Array:
    """Paths `(count, n, steps, *domain.shape, channels)` from complete `states`.

    Args:
        path_scale: `path_scale(steps)` is the factor on each channel's random steps.
        errors: `(n, k, *domain.shape, channels)`, if the states are uncertain. Each path adds one.
    """
    own, domain = ensemble.abstract_process, units.domain
    check_channels("initial", states.shape[-1], ensemble.outputs.shape[-1])
    if own.loc.shape[0] > 1 or (include_noise and own.noise.shape[0] > 1):
        raise ValueError(
            "loc or noise varied by function in training, so it is unknown along a path. If it is "
            "the noise, pass include_noise=False."
        )

    empty = jax.eval_shape(partial(_empty_paths, steps=steps), ensemble, 0)
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(empty))
    require_memory(
        6 * size,
        f"A path of {steps} steps on {domain.size} points",
        'Take fewer steps, or fit with a stationary prior, such as prior="stationary".',
    )
    require_memory_for_draws(count, (steps, *states.shape))
    scale = np.ones(states.shape[-1]) if path_scale is None else path_scale(steps)
    draws = min(len(ensemble), count)
    each = math.ceil(count / draws) * len(states)
    tiles, tile = split_evenly(each, min(_TILE_BYTES // size, 256))
    index = (np.arange(tiles * tile) % len(states)).reshape(tiles, tile)
    starts = jax.tree.map(lambda x: x[index], (states, parameters))
    to_user = ToUser(units.outputs, calibration, units.unlearnt_spread)
    options = draws, steps, include_noise, bool((scale > 1).any())
    paths = to_numpy(
        _paths(ensemble, units, to_user, (*starts, index), errors, key, scale, *options)
    )
    paths = paths.reshape(draws, -1, *paths.shape[3:])[:, :each]
    paths = paths.reshape(draws, -1, len(states), *paths.shape[2:]).swapaxes(0, 1)
    paths = paths.reshape(-1, *paths.shape[2:])[:count]
    if is_concrete(paths) and not np.isfinite(paths).all():
        raise FloatingPointError(
            "A path left the range of floating-point numbers: the learnt operator is unstable from "
            "these states. Take fewer steps, or train on states like those that the paths reach."
        )
    if (inside := units.inside(domain)) is not None:
        paths = array_module(paths).where(inside[..., None], paths, np.nan)
    return paths


def _empty_paths(ensemble: Ensemble, draw: Array, steps: int) -> Path:
    process, factors = ensemble.member(draw)
    return process.map_sets(partial(Path.empty, steps=steps), factors)


@partial(jax.jit, static_argnums=(7, 8, 9, 10))
def _paths(
    ensemble: Ensemble,
    units: Units,
    to_user: ToUser,
    starts: tuple[Array, Array | None, Array],
    errors: Array | None,
    key: Array,
    scale: Array,
    draws: int,
    steps: int,
    include_noise: bool,
    widened: bool,
) -> Array:
    """`(draws, tiles, tile, steps, *domain.shape, channels)`, from tiles of `starts`.

    Those are the states, their parameters, and their rows in `errors`.

    A `scale` above 1 would also steepen the random part of the operator, and can make it unstable.
    So a `widened` path takes its random steps from a guide, which is the same path unscaled.
    """
    domain = units.domain

    def as_inputs(states: Array, parameters: Any) -> Array:
        if units.gaps is not None:
            states = units.gaps.with_outside(states, units.input_domain, domain)
        return units.as_channels(states, parameters)

    def one_draw(draw: Array, keys: Array) -> Array:
        process, factors = ensemble.member(draw)
        process = process if include_noise else replace(process, residual=None)
        sets = process.channel_sets
        noise = process.noise[:1] ** 2 * (1 if include_noise else _TRACE_OF_NOISE)
        noise_by_set = jnp.moveaxis(jnp.broadcast_to(noise, (*noise.shape[:-1], sets)), -1, 0)

        moving = ~domain.fixed[..., None]

        def with_prior_mean(by_set: Array, inputs: Array) -> Array:
            return merge_channel_sets(by_set) * moving + process.mean(inputs, process.loc)

        def mean_step(states: Array, parameters: Any) -> Array:
            inputs = as_inputs(states, parameters)
            by_set = process.map_sets(lambda c, x: x.posterior_update(c, inputs).mean, factors)
            return units.outputs.restore(with_prior_mean(by_set, inputs))

        def one_step(parameters: Any, carry: tuple, step: tuple) -> tuple:
            (paths, guides, states), (number, key) = carry, step
            inputs = as_inputs(guides, parameters)
            normals = jax.random.normal(key, (sets, *states.shape[:-1], states.shape[-1] // sets))

            def one_set(covariance: CovarianceOperator, item: tuple) -> tuple:
                paths, factor, noise, normals = item
                return advance(paths, covariance, factor, number, inputs, noise, normals)

            paths, (mean, variance, deviation) = process.map_sets(
                one_set, (paths, factors, noise_by_set, normals)
            )
            mean, variance = with_prior_mean(mean, inputs), jnp.moveaxis(variance, 0, -1)
            deviation = merge_channel_sets(deviation)
            if process.missing:  # A path takes the training gaps as known. What they add is white.
                whole = process.map_sets(
                    lambda c, x: x.predict(c, inputs, c.domain, domain, False).variance, factors
                )
                added = jnp.maximum(jnp.moveaxis(whole, 0, -1) - variance, 0)
                white = jax.random.normal(jax.random.fold_in(key, 2), states.shape)
                variance, deviation = variance + added, deviation + safe_sqrt(added) * white
            gaussian = to_user(Gaussian(domain, mean, variance, noise, jnp.ones(()), None))
            deviation = gaussian.output_scale * deviation * moving
            centre = mean_step(states, parameters) if widened else gaussian.mean
            if to_user.unlearnt_spread is not None:
                unlearnt = jax.random.normal(jax.random.fold_in(key, 1), states.shape)
                centre += to_user.unlearnt_spread * unlearnt
            states = units.transform(centre + scale * deviation)
            guides = units.transform(gaussian.mean + deviation) if widened else states
            return (paths, guides, states), states

        def one_tile(tile: tuple) -> Array:
            (states, parameters, rows), key = tile
            if errors is not None:
                choose, flip = jax.random.split(jax.random.fold_in(key, steps))
                error = errors[rows, jax.random.randint(choose, rows.shape, 0, errors.shape[1])]
                signs = jax.random.rademacher(flip, (len(rows), *[1] * (error.ndim - 1)))
                states += signs * error
            empty = process.map_sets(partial(Path.empty, steps=steps), factors)
            paths = jax.tree.map(lambda x: jnp.repeat(x[:, None], len(states), 1), empty)
            schedule = jnp.arange(steps), jax.random.split(key, steps)
            step = partial(one_step, parameters)
            visited: Array = jax.lax.scan(step, (paths, states, states), schedule)[1]
            return visited.swapaxes(0, 1)

        return jax.lax.map(one_tile, (starts, keys))

    choose, key = jax.random.split(key)
    chosen = jax.random.permutation(choose, len(ensemble))[:draws]
    keys = jax.random.split(key, (draws, len(starts[0])))
    return jax.lax.map(lambda pair: one_draw(*pair), (chosen, keys))
