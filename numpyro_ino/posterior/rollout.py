"""Applying a one-step operator to its own outputs."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.checks import check_channels
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.process import Process
from numpyro_ino.distributions.query import Query
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.matrices import safe_sqrt
from numpyro_ino.memory import require_memory, require_memory_for_draws, split_evenly
from numpyro_ino.precision import array_module, is_concrete, to_numpy
from numpyro_ino.predictors.base import Predictor, Request
from numpyro_ino.preprocessing.input_gaps import InputGaps
from numpyro_ino.preprocessing.layout import Layout
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers.factor import PathFactor
from numpyro_ino.solvers.paths import Path, advance

# The paths that advance together hold about this many bytes.
_TILE_BYTES = 2**25
# Without noise, this share of its variance stays, to keep a path's covariance regular.
_TRACE_OF_NOISE = 1e-4


class _Operator(Pytree):
    """One `component` of a `predictor` whose leaves are ready, as a map from states to a query."""

    predictor: Predictor
    gaps: InputGaps | None
    component: int = eqx.field(static=True)
    domain: Domain = eqx.field(static=True)
    input_domain: Domain = eqx.field(static=True)

    @property
    def ensemble(self) -> Ensemble:
        return self.predictor.leaves()[self.component].ensemble

    def __call__(self, states: Array, parameters: Any) -> Query:
        if self.gaps is not None:
            states = self.gaps.with_outside(states, self.input_domain, self.domain)
        request = Request(states, parameters, self.domain, self.domain)
        return self.predictor.components(request)[self.component].on_nodes()


def check_can_roll_out(layout: Layout, has_functions: bool) -> None:
    """Raise unless the outputs of a surrogate can be its inputs."""
    if not has_functions:
        raise ValueError(
            "A rollout starts from functions, and needs a surrogate whose outputs can be its "
            "inputs, not one of parameters alone. Fit pairs of consecutive states."
        )
    if layout.source.crosses:
        raise ValueError(
            "A rollout feeds outputs back as inputs, but these lie on different domains: "
            f"{layout.domain} and {layout.source.given}. "
            "Fit pairs of consecutive states on one grid."
        )


def roll_out(
    predictor: Predictor,
    layout: Layout,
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

    The components take turns, by their weights, so that any few paths show them all.

    Args:
        path_scale: `path_scale(steps)` is the factor on each channel's random steps.
        errors: `(n, k, *domain.shape, channels)`, if the states are uncertain. Each path adds one.
    """
    check_channels("initial", states.shape[-1], layout.out_channels or 1)
    require_memory_for_draws(count, (steps, *states.shape))
    ready, domain = predictor.with_leaves(lambda leaf: leaf.ready(), earlier=True), layout.domain
    request = Request(states[:1], jax.tree.map(lambda x: x[:1], parameters), domain, domain)
    weights = np.array([part.weight for part in ready.components(request)])
    turns = np.argsort((np.arange(count) + 0.5) / weights[:, None], None, "stable")[:count] // count
    keys = jax.random.split(key, len(weights)) if len(weights) > 1 else [key]
    parts = [
        _roll_out_one(
            _Operator(ready, layout.gaps, int(k), domain, layout.source.given),
            *(states, parameters, steps, keys[k], int(np.sum(turns == k))),
            *(include_noise, path_scale, errors),
        )
        for k in np.unique(turns)
    ]
    paths = array_module(parts).concatenate(parts)[np.argsort(np.argsort(turns, kind="stable"))]
    if is_concrete(paths) and not np.isfinite(paths).all():
        raise FloatingPointError(
            "A path left the range of floating-point numbers: the learnt operator is unstable from "
            "these states. Take fewer steps, or train on states like those that the paths reach."
        )
    if (inside := layout.inside(domain)) is not None:
        paths = array_module(paths).where(inside[..., None], paths, np.nan)
    return paths


def _roll_out_one(
    operator: _Operator,
    states: Any,
    parameters: Any,
    steps: int,
    key: Array,
    count: int,
    include_noise: bool,
    path_scale: Callable[[int], np.ndarray] | None,
    errors: Any,
) -> Array:
    ensemble, domain = operator.ensemble, operator.domain
    own = ensemble.abstract_process
    if any(
        x.shape[0] > 1 for x in jax.tree.leaves((own.loc, own.units, [own.noise] * include_noise))
    ):
        raise ValueError(
            "loc, scale or noise varied by function in training, so it is unknown along a path. If "
            "it is the noise, pass include_noise=False."
        )
    empty = jax.eval_shape(partial(_one_path, steps=steps), ensemble, key)
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(empty))
    require_memory(
        6 * size,
        f"A path of {steps} steps on {domain.size} points",
        'Take fewer steps, or fit with a stationary prior, such as prior="stationary".',
    )
    scale = np.ones(states.shape[-1]) if path_scale is None else path_scale(steps)
    draws = min(len(ensemble), count)
    each = math.ceil(count / draws) * len(states)
    tiles, tile = split_evenly(each, min(_TILE_BYTES // size, 256))
    index = (np.arange(tiles * tile) % len(states)).reshape(tiles, tile)
    starts = jax.tree.map(lambda x: x[index], (states, parameters))
    options = draws, steps, include_noise, bool((scale > 1).any())
    paths = to_numpy(_paths(operator, (*starts, index), errors, key, scale, *options))
    paths = paths.reshape(draws, -1, *paths.shape[3:])[:, :each]
    paths = paths.reshape(draws, -1, len(states), *paths.shape[2:]).swapaxes(0, 1)
    return paths.reshape(-1, *paths.shape[2:])[:count]


def _one_path(ensemble: Ensemble, key: Array, steps: int) -> Path:
    process, factors = ensemble.member(0)
    return _start_paths(process, process.for_paths(factors), key, 1, steps)


def _start_paths(process: Process, factors: PathFactor, key: Array, count: int, steps: int) -> Path:
    """For each channel set, a stack of `count` paths."""
    channels = process.channels()

    def one_set(covariance: CovarianceOperator, item: tuple[PathFactor, Array]) -> Path:
        normals = jax.random.normal(item[1], (count, item[0].gap_count, channels.per_set))
        return jax.vmap(partial(Path.start, covariance, item[0], steps))(normals)

    return process.map_sets(one_set, (factors, jax.random.split(key, channels.sets)))


@partial(jax.jit, static_argnums=(5, 6, 7, 8))
def _paths(
    operator: _Operator,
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
    domain, ensemble = operator.domain, operator.ensemble

    def one_draw(draw: Array, keys: Array) -> Array:
        process, factors = ensemble.member(draw)
        for_paths, channels = process.for_paths(factors), process.channels()
        if process.residual and not include_noise:
            process = process.with_residual(process.residual.without_noise(by_group=False))
        share = 1 if include_noise else _TRACE_OF_NOISE
        noise = process.noise[:1] ** 2 * share
        noise_by_set = replace(process, noise=process.noise[:1]).noise_by_set(channels) * share
        moving, seen = ~domain.fixed[..., None], channels.domain(domain)

        def with_prior_mean(by_set: Array, inputs: Array) -> Array:
            change = channels.merge(by_set)[..., 0] * moving
            return process.restore(change + process.mean(inputs, process.loc))

        def mean_step(states: Array, parameters: Any) -> Array:
            inputs = (query := operator(states, parameters)).inputs
            by_set = process.map_sets(lambda c, x: x.posterior_update(c, inputs).mean, factors)
            mean = with_prior_mean(by_set, inputs)
            return mean if query.units is None else query.units.restore(mean)

        def one_step(parameters: Any, carry: tuple, step: tuple) -> tuple:
            (paths, guides, states), (number, key) = carry, step
            inputs = (query := operator(guides, parameters)).inputs

            def one_set(covariance: CovarianceOperator, item: tuple) -> tuple:
                paths, factor, for_paths, noise, key = item
                values = seen.size * for_paths.path_basis(covariance).normals_per_value
                normals = jax.random.normal(key, (len(states), values, channels.per_set))
                paths, parts = advance(paths, covariance, for_paths, number, inputs, noise, normals)
                if not process.missing:
                    return paths, parts
                whole = factor.predict(covariance, inputs, domain, seen, False).variance
                return paths, (parts[0], whole, parts[2])

            keys = jax.random.split(jax.random.fold_in(key, 0), channels.sets)
            paths, (mean, variance, deviation) = process.map_sets(
                one_set, (paths, factors, for_paths, noise_by_set, keys)
            )
            mean, variance = with_prior_mean(mean, inputs), channels.variance(variance)
            deviation = channels.merge(deviation)[..., 0]
            if query.noise_gain is not None:  # which the path's own noise lacks
                added = (query.noise_gain - 1) * noise * domain.noise_factor[..., None]
                deviation += safe_sqrt(added) * jax.random.normal(
                    jax.random.fold_in(key, 3), states.shape
                )
            unit = jnp.ones(()) if process.units is None else process.units.scale
            gaussian = query.for_user(Gaussian(domain, mean, variance, noise, unit, None))
            deviation = gaussian.output_scale * deviation * moving
            centre = mean_step(states, parameters) if widened else gaussian.mean
            if gaussian.unlearnt_variance is not None:
                unlearnt = jax.random.normal(jax.random.fold_in(key, 1), states.shape)
                centre += jnp.sqrt(gaussian.unlearnt_variance) * unlearnt
            states = query.transform(centre + scale * deviation)
            guides = query.transform(gaussian.mean + deviation) if widened else states
            return (paths, guides, states), states

        def one_tile(tile: tuple) -> Array:
            (states, parameters, rows), key = tile
            if errors is not None:
                choose, flip = jax.random.split(jax.random.fold_in(key, steps))
                error = errors[rows, jax.random.randint(choose, rows.shape, 0, errors.shape[1])]
                signs = jax.random.rademacher(flip, (len(rows), *[1] * (error.ndim - 1)))
                states += signs * error
            start = jax.random.fold_in(key, steps + 1)
            paths = _start_paths(process, for_paths, start, len(states), steps)
            schedule = jnp.arange(steps), jax.random.split(key, steps)
            step = partial(one_step, parameters)
            visited: Array = jax.lax.scan(step, (paths, states, states), schedule)[1]
            return visited.swapaxes(0, 1)

        return jax.lax.map(one_tile, (starts, keys))

    choose, key = jax.random.split(key)
    chosen = jax.random.permutation(choose, len(ensemble))[:draws]
    keys = jax.random.split(key, (draws, len(starts[0])))
    return jax.lax.map(lambda pair: one_draw(*pair), (chosen, keys))
