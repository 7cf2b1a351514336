"""Samples in which one operator acts on all the inputs.

The model's own are exact. Those of a calibrated or interpolated prediction mix each function's
independent samples, so that at each point the functions have the model's correlation.
"""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.covariance.tiles import tile_size
from numpyro_ino.distributions.between import shared_covariance, sum_over_pairs
from numpyro_ino.distributions.query import Draw
from numpyro_ino.distributions.stacks import map_in_turn
from numpyro_ino.domains.base import Domain
from numpyro_ino.kernels.residual import summed
from numpyro_ino.linalg.matrices import diagonals, reciprocal, safe_sqrt, symmetric_root
from numpyro_ino.memory import split_evenly
from numpyro_ino.solvers import Factor
from numpyro_ino.solvers.factor import PathFactor, require_joint_memory
from numpyro_ino.solvers.paths import draw_together

# Points whose correlations differ by less than this share a root, as all do if they are stationary.
_SAME = 1e-9


def sample_jointly(draw: Draw, key: Array, columns: Array) -> Array:
    """As many as there are `columns`, before the transform: `(*query.shape, columns)`."""
    return (_mixed if draw.query.rescaled else _exact)(draw, key, len(columns))


def _exact(draw: Draw, key: Array, count: int) -> Array:
    query, keys = draw.query, jax.random.split(key, 3)
    functions, known = query.shape[0], query.known is not None
    require_joint_memory(24 * functions * query.entries(known), functions)
    gaussian = draw.before_known(known)
    scale, random = gaussian.output_scale[..., None], ~query.domain.fixed[..., None, None]
    white, smooth = gaussian.sample_further(jax.random.split(keys[0], functions), count)
    smooth += scale * random * _of_process(draw, keys[1], count)
    noise = safe_sqrt(gaussian.noise_variance * query.domain.noise_factor[..., None])
    white += scale * noise[..., None] * _white(query.domain, keys[2], smooth.shape)
    if not known:
        return gaussian.mean[..., None] + smooth + white
    conditional = draw.given_known(gaussian)
    keeps_white = np.repeat(query.domain.fixed.ravel() | query.noisy, query.shape[-1])[:, None]
    smooth, white = (x.reshape(functions, -1, count) for x in (smooth, white))
    deviations = conditional.deviations(smooth, white, keeps_white)
    return conditional.gaussian.mean[..., None] + deviations.reshape(*query.shape, count)


def _of_process(draw: Draw, key: Array, count: int) -> Array:
    """The deviations of the operator and the residuals: in blocks if it can, or all at once."""
    query, process = draw.query, draw.predicting
    channels, backend, functions = process.channels(), process.solver.backend, query.shape[0]
    domain, columns = channels.domain(query.domain), channels.per_set * count
    key, further = jax.random.split(key)
    keys = jax.random.split(key, channels.sets)

    def at_once(covariance: CovarianceOperator, item: tuple[Factor, Array]) -> Array:
        new = query.inputs, query.input_domain, domain
        return item[0].draw_between(backend, covariance, *new, item[1], columns, channels.sets)

    def in_blocks(covariance: CovarianceOperator, item: tuple[PathFactor, Array]) -> Array:
        return draw_together(backend, covariance, item[0], query.inputs, item[1], columns)

    as_trained = query.domain.same_nodes(process.domain) and process.refinement is None
    as_trained = as_trained and query.input_domain.same_nodes(process.covariance.inputs_on)
    if not (as_trained and draw.factors.draws_in_blocks):
        return channels.merge(process.map_sets(at_once, (draw.factors, keys)))
    factors = draw.process.for_paths(draw.factors)
    draws = channels.merge(process.map_sets(in_blocks, (factors, keys)))
    own = summed(
        x for x in (process.residual.terms if process.residual else ()) if x.groups is None
    )
    if own is None:
        return draws
    nodes = query.domain
    require_joint_memory(32 * nodes.size**2, functions)
    plain = replace(process, residual=own, channel_covariance=None)
    root = backend.root(plain.covariance.residual_matrix()[None])[0]
    residuals = root @ jax.random.normal(further, (functions, nodes.size, channels.count * count))
    return draws + nodes.spread(residuals[:, nodes.free.ravel()]).reshape(draws.shape)


def _mixed(draw: Draw, key: Array, count: int) -> Array:
    """Each function's error is a shared part, mixed with the others', and a part of its own.

    The model says how large each is. The shared one is smooth, as far as the errors are.
    """
    query, (keys, white) = draw.query, jax.random.split(key)
    functions, size = query.shape[0], math.prod(query.shape[1:])
    require_joint_memory(32 * functions**2 * size, functions)
    tiles, tile = split_evenly(functions, max(tile_size() // query.entries(True), 8))
    rows = np.minimum(np.arange(tiles * tile), functions - 1).reshape(tiles, tile)
    parts = map_in_turn(
        lambda x: _independent(draw.select(x[0]), x[1], count),
        (rows, jax.random.split(keys, rows.shape)),
    )
    centre, variance, smooth_share, smooth = (
        x.reshape(-1, *x.shape[2:])[:functions] for x in parts
    )

    def add(total: Array, some: Draw, rows: Array, shares: Array) -> Array:
        return total.at[rows[:, None], rows].add(
            shares[..., None] * shared_covariance(some, False)[1]
        )

    covariance = sum_over_pairs(draw, False, add, jnp.zeros((functions, functions, size)))
    own = jnp.einsum("iix->ix", covariance).reshape(query.shape)
    shared = jnp.clip(own * reciprocal(variance), 0, 1)
    both = jnp.minimum(shared, smooth_share)

    def blend(part: Array, whole: Array, smooth: Array, white: Array) -> Array:
        share = jnp.clip(part * reciprocal(whole), 0, 1)[..., None]
        return safe_sqrt(share) * smooth + safe_sqrt(1 - share) * white

    fields = (jnp.split(x, 2, -1) for x in (smooth, _white(query.domain, white, smooth.shape)))
    first, second = zip(*fields, strict=True)
    errors = safe_sqrt(shared)[..., None] * _correlate(covariance, blend(both, shared, *first))
    errors += safe_sqrt(1 - shared)[..., None] * blend(smooth_share - both, 1 - shared, *second)
    return centre + safe_sqrt(variance)[..., None] * errors


def _independent(draw: Draw, keys: Array, count: int) -> tuple[Array, ...]:
    """The mean with any further terms; the variance; its smooth share; and two sets of samples.

    Those are of the smooth part, with a variance of 1.
    """
    gaussian = draw.gaussian(True)
    centre = gaussian.mean[..., None] + jnp.zeros(count) + sum(gaussian.sample_further(keys, count))
    zero = jnp.zeros((1,) * gaussian.mean.ndim)
    smooth = replace(gaussian, mean=0 * gaussian.mean, noise_variance=zero, columns=None)
    smooth = replace(smooth, unlearnt_variance=None)
    share = smooth.own_variance * reciprocal(gaussian.own_variance)
    samples = replace(smooth, output_scale=reciprocal(safe_sqrt(smooth.latent_variance)))
    return centre, gaussian.own_variance, share, samples.sample(keys, 2 * count)


def _correlate(covariance: Array, fields: Array) -> Array:
    """At each value, mix the functions' `fields` by the symmetric root of their correlation."""
    functions, channels = len(fields), fields.shape[-2]

    def root_of(correlation: Array) -> Array:
        root = symmetric_root(correlation)
        return root * reciprocal(safe_sqrt(jnp.sum(root**2, 1, keepdims=True)))

    def step(before: tuple[Array, Array], item: tuple[Array, Array]) -> tuple[tuple, Array]:
        inverse = reciprocal(safe_sqrt(diagonals(item[0])))
        correlation = jnp.clip(item[0] * jnp.outer(inverse, inverse), -1, 1)
        same = jnp.abs(correlation - before[0]).max() < _SAME
        after = jax.lax.cond(same, lambda: before, lambda: (correlation, root_of(correlation)))
        return after, after[1] @ item[1]

    order = np.arange(covariance.shape[-1]).reshape(-1, channels).T.ravel()  # a channel at a time
    values = fields.reshape(functions, len(order), -1).swapaxes(0, 1)[order]
    start = (jnp.eye(functions),) * 2
    mixed = jax.lax.scan(step, start, (jnp.moveaxis(covariance, -1, 0)[order], values))[1]
    return mixed[np.argsort(order)].swapaxes(0, 1).reshape(fields.shape)


def _white(domain: Domain, key: Array, shape: tuple[int, ...]) -> Array:
    """Standard normal values of this `shape`, which follow the boundary."""
    free = (shape[0], int(domain.free.sum()), math.prod(shape[-2:]))
    return domain.spread(jax.random.normal(key, free)).reshape(shape)
