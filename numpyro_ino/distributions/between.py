"""The covariance between the functions of one prediction, at one draw of the hyperparameters.

It is laid out as in `Factor.between`, but that a function's values are its nodes times its
channels. Calibration rescales each value, and keeps the model's correlation between functions.
"""

import math
from collections.abc import Callable
from itertools import combinations
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.query import Draw
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.matrices import plus_diagonal, reciprocal, safe_sqrt
from numpyro_ino.memory import at_once, require_memory, split_evenly
from numpyro_ino.solvers import Factor

# The functions that are evaluated together hold up to this many values in any one array.
_ENTRIES, _BYTES_PER_ENTRY = 2**25, 48


def shared_covariance(draw: Draw, joint: bool) -> tuple[Gaussian, Array]:
    """Each function's own prediction, and the covariance of their operator and residuals."""
    query = draw.query
    if joint or query.known is not None:
        gaussian = draw.of_model() if query.rescaled else draw.before_known(True)
        total = _of_process(draw, query.domain, True) * _pairs(_scale(gaussian), True)
        if query.known is not None:
            conditional = draw.given_known(gaussian)
            gaussian, total = conditional.gaussian, conditional.between(total)
        total = total if joint else jnp.einsum("ixjx->ijx", total)
        if not query.rescaled:
            return gaussian, total
        result = draw.gaussian(joint)
        return result, total * _pairs(_factor(result, gaussian.own_variance), joint)
    gaussian, at_nodes = draw.gaussian(False), draw.before_interpolation(False)
    total = _of_process(draw, at_nodes.domain, False) * _pairs(_scale(at_nodes), False)
    if query.interpolation is None:
        return gaussian, total
    count, source = len(total), at_nodes.domain
    stacked = total.reshape(count**2, *at_nodes.mean.shape[1:]), at_nodes.own_variance
    total, variance = (source.interpolate_linearly(x, query.domain) for x in stacked)
    return gaussian, total.reshape(count, count, -1) * _pairs(_factor(gaussian, variance), False)


def output_moments(draw: Draw, joint: bool) -> tuple[Array, Array]:
    """The outputs' mean `(count, size)` and their whole covariance, after the transform."""
    gaussian, total = shared_covariance(draw, joint)
    count, transform, alone = len(total), draw.query.transform, np.eye(len(total), dtype=bool)
    if joint:
        own = plus_diagonal(gaussian.matrices(), gaussian.white_variance.reshape(count, -1))
        total = jnp.where(alone[:, None, :, None], own[:, :, None], total)
    else:
        total = jnp.where(alone[..., None], gaussian.variance.reshape(count, -1), total)
    values = gaussian.mean, gaussian.variance
    mean = transform.moments(*values)[0].reshape(count, -1)
    return mean, transform.covariance(*values, total, lambda x: _pairs(x, joint))


def sum_over_pairs(
    draw: Draw, joint: bool, add: Callable[[Any, Draw, Array, Array], Any], start: Any
) -> Any:
    """Fold `add(total, some, rows, shares)` over sets of functions that are small enough.

    Each set is `some`, a `Draw` of these `rows`. Over all the sets, the `shares` `(rows, rows)` of
    any two functions add up to 1.
    """
    query, process, _ = draw
    count, size, covariance = query.shape[0], math.prod(query.shape[1:]), process.covariance
    whole = joint or query.known is not None
    elsewhere = query.interpolation is None and not query.domain.same_nodes(process.domain)
    each = query.entries(whole)
    pair = max(covariance.terms * covariance.pair_size, size**2 if whole or elsewhere else size)
    require_memory(
        _BYTES_PER_ENTRY * max(2 * each, 4 * pair),
        f"The covariance between two functions of {query.domain.size} points",
        "Predict on a coarser grid.",
    )
    room = at_once(_ENTRIES, _BYTES_PER_ENTRY)
    most = max(min(room // each, math.isqrt(room // pair)), 2)
    if count <= most:
        return add(start, draw, jnp.arange(count), jnp.ones((count, count)))
    tiles, tile = split_evenly(count, most // 2)
    sets = np.arange(tiles * tile).reshape(tiles, tile)[np.array([*combinations(range(tiles), 2)])]
    within = np.kron(np.eye(2), np.ones((tile, tile))) > 0

    def step(total: Any, rows: Array) -> tuple[Any, None]:
        shares = jnp.where(within, 1 / (tiles - 1), 1) * jnp.outer(rows < count, rows < count)
        rows = jnp.minimum(rows, count - 1)
        return add(total, draw.select(rows), rows, shares), None

    return jax.lax.scan(jax.checkpoint(step), start, sets.reshape(len(sets), -1))[0]


def _of_process(draw: Draw, domain: Domain, joint: bool) -> Array:
    query, process = draw.query, draw.predicting
    channels, count = process.channels(), query.shape[0]
    seen = channels.domain(domain)

    def between(covariance: CovarianceOperator, factor: Factor) -> Array:
        return factor.between(covariance, query.inputs, query.input_domain, seen, joint)

    stacked = process.map_sets(between, draw.factors)
    if joint:
        return channels.matrices(stacked)
    total = channels.variance(stacked.reshape(len(stacked), count, count, *seen.shape))
    return jnp.broadcast_to(total, (*total.shape[:-1], channels.count)).reshape(count, count, -1)


def _factor(gaussian: Gaussian, variance: Array) -> Array:
    """That which takes a standard deviation of this `variance` to `gaussian`'s, `(count, size)`."""
    return safe_sqrt(gaussian.own_variance * reciprocal(variance)).reshape(len(variance), -1)


def _scale(gaussian: Gaussian) -> Array:
    scale = gaussian.output_scale * ~gaussian.domain.fixed[..., None]
    return jnp.broadcast_to(scale, gaussian.mean.shape).reshape(len(gaussian.mean), -1)


def _pairs(values: Array, joint: bool) -> Array:
    """The products of `values` `(count, size)`, laid out as a covariance."""
    return values[:, :, None, None] * values if joint else values[:, None] * values
