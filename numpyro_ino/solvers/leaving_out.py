"""What the factors share in predicting their own functions from the others."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.solvers.factor import Moments
from numpyro_ino.solvers.predictive import PointCovariance


def from_free_nodes(
    domain: Domain, backend: Backend, mean: Array, variance: Array, matrices: Array | None
) -> Moments:
    """From `(n, m, channels)`, `(n, m)` and any `(n, m, m)`, which hold at the free nodes."""

    def spread(values: Array) -> Array:
        values = values.reshape(len(values), *domain.shape, -1)
        return values if domain.free.all() else domain.spread(values[:, domain.free])

    moments = Moments(spread(mean), spread(jnp.maximum(variance, 0))[..., 0])
    if matrices is None:
        return moments
    for _ in range(2):
        matrices = spread(matrices).reshape(matrices.shape).mT
    return moments._replace(covariance=PointCovariance(domain, backend, matrices, variance.max()))


def for_each(chosen: Array, step: Callable[[Array, Any], Any], start: Any) -> Any:
    """Fold `step(index, state)` over the indices at which the traced mask `chosen` is true."""
    indices = jnp.nonzero(chosen, size=len(chosen))[0]
    return jax.lax.fori_loop(0, chosen.sum(), lambda k, state: step(indices[k], state), start)


def by_group(groups: Array, without: Callable[[Array], Callable[[Array], Any]]) -> Any:
    """Join `without(group)(i)` over the functions, calling `without` once for each mask `(n,)`.

    Each result's leaves have a first axis of length 1. Of a scalar, the largest is kept.
    """
    groups = jnp.asarray(groups)

    def next_group(state: tuple[Array, Any]) -> tuple[Array, Any]:
        done, results = state
        group = groups == groups[jnp.argmin(done)]
        one = without(group)

        def store(i: Array, results: Any) -> Any:
            return jax.tree.map(lambda x, y: x.at[i].set(y), results, one(i))

        return done | group, for_each(group, store, results)

    none = jnp.zeros(len(groups), bool)
    shapes = jax.eval_shape(lambda: without(none)(jnp.array(0)))
    start = jax.tree.map(lambda x: jnp.zeros((len(groups), *x.shape), x.dtype), shapes)
    results = jax.lax.while_loop(lambda state: ~state[0].all(), next_group, (none, start))[1]
    return jax.tree.map(lambda x: x[:, 0] if x.ndim > 1 else x.max(), results)
