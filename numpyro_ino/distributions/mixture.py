"""The draws over which a prediction mixes: those of one prior, or of several that are averaged."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.compiling import jit
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.query import Query, Task
from numpyro_ino.distributions.transforms import Transform
from numpyro_ino.precision import array_module
from numpyro_ino.pytree import Pytree


class Mixture(Pytree):
    """Queries for the same outputs. Each has the same weight, which its draws share equally.

    Attributes:
        inside: False at nodes that lie outside the domain, such as land; None if none does.
        transform: What maps the draws' Gaussian values to the outputs.
    """

    queries: tuple[Query, ...]
    inside: Array | None = None
    transform: Transform = Transform()

    @property
    def first(self) -> Query:
        """The one that gives the shapes."""
        return self.queries[0]

    @property
    def weights(self) -> np.ndarray:
        """That of each draw, one query after another."""
        counts = np.array([query.draws for query in self.queries])
        return np.repeat(1 / counts, counts) / len(counts)

    def chunks(self, task: Task, **options: Any) -> Iterator[Any]:
        """As `Query.chunks`, with the draws of all the queries."""
        each = (query.chunks(task, held=len(self.weights), **options) for query in self.queries)
        for parts in zip(*each, strict=True):
            yield jax.tree.map(lambda *x: array_module(x).concatenate(x), *parts)

    def marginals(self) -> Iterator[tuple[Array, Array]]:
        """The Gaussians' means and variances by chunk, `(draws, functions, *shape, channels)`."""
        return self.chunks(_marginals, joint=False, width=2)

    def sample(self, key: Array, count: int) -> Array:
        """Gaussian values, `(count, functions, *shape, channels)`. The draws take turns."""
        if len(self.queries) == 1:
            return _sample_query(self.first, key, count)
        *keys, shuffle = jax.random.split(key, len(self.queries) + 1)
        share = math.ceil(count / len(keys))
        samples = jnp.concatenate([*map(_sample_query, self.queries, keys, [share] * len(keys))])
        return jax.random.permutation(shuffle, samples)[:count]


def _marginals(gaussian: Gaussian, *_: Any) -> tuple[Array, Array]:
    return gaussian.mean, gaussian.variance


def _sample_query(query: Query, key: Array, count: int) -> Array:
    draws, order, keys = _plan_samples(key, count, query.draws, query.shape[0])
    each = max(math.ceil(count / len(draws)), 1)
    parts = query.chunks(
        _sample, joint=True, width=each, by_function=keys, shared=np.zeros(each), draws=draws
    )
    return _in_order(list(parts), order)


@jit(static_argnums=(1, 2, 3))
def _plan_samples(key: Array, count: int, available: int, functions: int) -> tuple[Array, ...]:
    """The draws to sample from, the order of their samples, and each function's key."""
    choose, noise, shuffle = jax.random.split(key, 3)
    draws = jax.random.permutation(choose, available)[: max(count, 1)]
    order = jax.random.permutation(shuffle, len(draws) * max(math.ceil(count / len(draws)), 1))
    return draws, order[:count], jax.random.split(noise, functions)


@jit
def _in_order(parts: list[Array], order: Array) -> Array:
    samples = [jnp.moveaxis(x, -1, 0).reshape(-1, *x.shape[1:-1])[order] for x in parts]
    return jnp.concatenate(samples, 1)


def _sample(gaussian: Gaussian, draw: Array, keys: Array, columns: Array) -> Array:
    return gaussian.sample(jax.vmap(jax.random.fold_in, (0, None))(keys, draw), len(columns))
