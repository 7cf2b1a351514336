"""The draws over which a prediction mixes: those of one prior, or of several that are averaged."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.compiling import jit
from numpyro_ino.distributions import normal_mixtures
from numpyro_ino.distributions.contrast import Contrast
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.joint import sample_jointly
from numpyro_ino.distributions.normal_mixtures import Marginals
from numpyro_ino.distributions.query import Draw, Query, Task
from numpyro_ino.distributions.transforms import Transform
from numpyro_ino.precision import array_module, is_concrete, to_numpy
from numpyro_ino.pytree import Pytree


class Mixture(Pytree):
    """Queries for the same outputs. Each has a weight, which its draws share equally.

    Attributes:
        inside: False at nodes that lie outside the domain, such as land; None if none does.
        observed: The values that densities count, `(count, *shape, channels)`; None for all.
        one_transform: Whether all the queries have the same.
    """

    queries: tuple[Query, ...]
    inside: Array | None = None
    observed: Array | None = None
    one_transform: bool = eqx.field(static=True, default=True)

    @classmethod
    def of(cls, queries: Iterable[Query], inside: Any = None, observed: Any = None) -> "Mixture":
        queries = tuple(queries)
        first, *others = transforms = to_numpy([query.transform for query in queries])
        same = not others or (
            is_concrete(transforms) and all(eqx.tree_equal(first, x) for x in others)
        )
        known = queries[0].repeated if queries[0].known is None else queries[0].known
        if known is not None and queries[0].noisy:  # those have no density
            observed = array_module(known).isnan(known) & (
                True if inside is None else inside[..., None]
            )
        return cls(queries, inside, observed, bool(same))

    def contrast(self, weights: Array) -> "Mixture":
        """That of some weighted sums of the functions, `(k, functions)`."""
        return Mixture.of((Contrast.of_query(x, weights) for x in self.queries), self.inside)

    @property
    def first(self) -> Query:
        """The one that gives the shapes."""
        return self.queries[0]

    @property
    def weights(self) -> np.ndarray:
        """That of each draw, one query after another."""
        return np.concatenate([np.full(x.draws, x.weight / x.draws) for x in self.queries])

    def chunks(self, task: Task, **options: Any) -> Iterator[tuple]:
        """As `Query.chunks`, with a result for each of the queries."""
        each = (query.chunks(task, held=len(self.weights), **options) for query in self.queries)
        return zip(*each, strict=True)

    def joined(self, task: Task, **options: Any) -> Any:
        """`task`'s results for all the draws and all the functions, `(draws, functions, ...)`."""
        return _join([_join(parts, 0) for parts in self.chunks(task, **options)], 1)

    def marginals(self) -> Iterator[tuple[tuple[Array, Array], ...]]:
        """By chunk, each query's means and variances `(draws, functions, *shape, channels)`."""
        return self.chunks(_marginals, joint=False, width=2)

    def moments(self, marginals: Marginals | None = None) -> Iterator[tuple[Array, Array, Array]]:
        """The outputs' mean, variance and standard deviation, a few functions at a time."""
        transforms = tuple(query.transform for query in self.queries)
        return normal_mixtures.moments(self.weights, marginals or self.marginals(), transforms)

    def intervals(self, marginals: Marginals, prob: float) -> Iterator[tuple[Array, ...]]:
        """The ends of the central interval that holds `prob`, a few functions at a time."""
        transforms = to_numpy(tuple(query.transform for query in self.queries))
        if not self.one_transform:
            return normal_mixtures.mixed_intervals(self.weights, marginals, transforms, prob)
        parts = normal_mixtures.intervals(self.weights, marginals, prob)
        return (tuple(map(transforms[0], ends)) for ends in parts)

    def log_densities(self, values: Any) -> Array:
        """Each draw's, `(draws, functions, k)`, of `values` `(functions, *shape, channels, k)`."""
        masked = self.inside is not None or self.observed is not None
        # Leaving nodes out takes whole matrices, of a column for each node.
        width = max(values.shape[-1], masked * self.first.domain.size)
        options = {"by_function": (values, self.observed), "shared": self.inside}
        return self.joined(_log_prob, joint=True, width=width, **options)

    def sample(self, key: Array, count: int, joint: bool) -> Array:
        """Outputs, `(count, functions, *shape, channels)`. The draws take turns.

        Args:
            joint: Whether one operator acts on all the inputs, where they are new ones.
        """
        sample = partial(_sample_query, joint=joint)
        if len(self.queries) == 1:
            return sample(self.first, key, count)
        *keys, choose = jax.random.split(key, len(self.queries) + 1)
        weights = np.array([query.weight for query in self.queries])
        sizes = np.ceil(weights * count).astype(int) + 1
        samples = jnp.concatenate([*map(sample, self.queries, keys, sizes.tolist())])
        return samples[_by_weight(choose, weights, np.cumsum(sizes) - sizes, count)]


@jit(static_argnums=3)
def _by_weight(key: Array, weights: Array, starts: Array, count: int) -> Array:
    """`count` rows in random order, of which each block that `starts` has a share by its weight."""
    offset, shuffle = jax.random.split(key)
    points = (jnp.arange(count) + jax.random.uniform(offset)) / count
    block = jnp.searchsorted(jnp.cumsum(weights)[:-1], points)
    rows = starts[block] + jnp.arange(count) - jnp.searchsorted(block, block)
    return jax.random.permutation(shuffle, rows)


def _join(parts: Sequence[Any], axis: int) -> Any:
    return jax.tree.map(lambda *x: array_module(x).concatenate(x, axis), *parts)


def _marginals(gaussian: Gaussian, *_: Any) -> tuple[Array, Array]:
    return gaussian.mean, gaussian.variance


def _log_prob(
    gaussian: Gaussian, transform: Transform, _: Array, by_function: tuple, inside: Array | None
) -> Array:
    """It is −∞ for a function that the transform cannot produce."""
    outputs, observed = jnp.moveaxis(by_function[0], -1, 0), by_function[1]
    mask = inside if observed is None else observed
    possible = jnp.isfinite(transform.inverse(outputs))
    values = transform.inverse(jnp.where(possible, outputs, transform(jnp.zeros(outputs.shape))))
    slopes = jnp.where(possible, transform.log_slope(values), np.inf)
    jacobian = jnp.where(gaussian.counted(mask), slopes, 0).reshape(*outputs.shape[:2], -1).sum(2)
    return gaussian.log_prob(jnp.moveaxis(values, 0, -1), mask) - jacobian.T


def _sample_query(query: Query, key: Array, count: int, joint: bool) -> Array:
    if joint and isinstance(query, Contrast):
        return query.summed(_sample_query(query.base, key, count, joint))
    draws, order, keys = _plan_samples(key, count, query.draws, query.shape[0])
    each = max(math.ceil(count / len(draws)), 1)
    if joint and query.one_operator and query.shape[0] > 1:
        parts: Any = [query.map_draws(_sample_jointly, draws, (keys, np.zeros(each)))]
    else:
        options = {"by_function": keys, "shared": np.zeros(each), "draws": draws}
        parts = query.chunks(_sample, joint=True, width=each, **options)
    return to_numpy(query.transform)(to_numpy(_in_order(list(parts), order)))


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


def _sample_jointly(draw: Draw, number: Array, arguments: tuple[Array, Array]) -> Array:
    return sample_jointly(draw, jax.random.fold_in(arguments[0][0], number), arguments[1])


def _sample(gaussian: Gaussian, _: Transform, draw: Array, keys: Array, columns: Array) -> Array:
    return gaussian.sample(jax.vmap(jax.random.fold_in, (0, None))(keys, draw), len(columns))
