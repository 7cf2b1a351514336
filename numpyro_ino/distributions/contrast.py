"""Weighted sums of the functions of a prediction, as a query of their own."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.distributions.between import output_moments, sum_over_pairs
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.query import Draw, Query, Task
from numpyro_ino.distributions.transforms import Transform
from numpyro_ino.linalg.matrices import diagonals, reciprocal, safe_sqrt
from numpyro_ino.memory import require_memory
from numpyro_ino.precision import array_module


class Contrast(Query):
    """At each draw, a Gaussian with the sums' two moments. All the sums form one chunk.

    Of the inherited fields, `inputs` only has their number.

    Attributes:
        base: The query whose outputs are summed.
        weights: `(k, n)`.
    """

    base: Any = None
    weights: Any = None

    @classmethod
    def of_query(cls, query: Query, weights: Array) -> "Contrast":
        if isinstance(query, Contrast):
            query, weights = query.base, weights @ query.weights
        inputs = np.zeros((len(weights), *query.input_domain.shape, 0), query.inputs.dtype)
        shapes: Any = query.ensemble, inputs, None, None, query.domain, query.input_domain
        own: Any = {"weight": query.weight, "base": query, "weights": weights}
        return cls(*shapes, **own)

    @property
    def draws(self) -> int:
        return self.base.draws

    def chunks(
        self,
        task: Task,
        *,
        joint: bool,
        width: int,
        by_function: Any = None,
        shared: Any = None,
        draws: Any = None,
        held: int | None = None,
    ) -> Iterator[Any]:
        size = math.prod(self.shape[1:])
        require_memory(
            48 * len(self.weights) * size * max(width * (held or self.draws), joint * size),
            f"{len(self.weights)} contrasts of {self.domain.size} points" + " jointly" * joint,
            "Ask for fewer at a time.",
        )
        arguments = self.weights, by_function, shared
        yield self.base.map_draws(_answer, draws, arguments, task=task, joint=joint)

    def summed(self, samples: Array) -> Array:
        """From the `base`'s outputs, `(count, n, ...)`."""
        xp = array_module(self.weights, samples)
        return xp.einsum("kn,sn...->sk...", self.weights, samples)


def _answer(draw: Draw, number: Array, arguments: tuple, task: Task, joint: bool) -> Any:
    weights, by_function, shared = arguments
    return task(
        _gaussian(draw, jnp.asarray(weights), joint), Transform(), number, by_function, shared
    )


def _gaussian(draw: Draw, weights: Array, joint: bool) -> Gaussian:
    query, shape = draw.query, (len(weights), *draw.query.shape[1:])
    size, backend = math.prod(shape[1:]), draw.process.solver.backend
    whole = joint and not query.rescaled

    def add(totals: tuple, some: Draw, rows: Array, shares: Array) -> tuple:
        (mean, covariance), own = output_moments(some, whole), weights[:, rows]
        terms = "ki,kj,ij,ixjy->kxy" if whole else "ki,kj,ij,ijx->kx"
        summed = jnp.einsum(terms, own, own, shares, covariance)
        return totals[0] + own * diagonals(shares) @ mean, totals[1] + summed

    start = jnp.zeros((len(weights), size)), jnp.zeros((len(weights), *[size] * (1 + whole)))
    mean, total = sum_over_pairs(draw, whole, add, start)
    variance = jnp.maximum(diagonals(total) if whole else total, 0).reshape(shape)
    mean, zero = mean.reshape(shape), jnp.zeros((1,) * len(shape))
    if not joint:
        return Gaussian(query.domain, mean, variance, zero, zero + 1, None)
    matrices, noise = (total, zero) if whole else _in_the_errors_shape(draw, weights, variance)
    return Gaussian.of_matrices(query.domain, backend, mean, matrices, noise, safe_sqrt(variance))


def _in_the_errors_shape(draw: Draw, weights: Array, variance: Array) -> tuple[Array, Array]:
    """The smooth and the white part of a `variance`, with the functions' own calibrated shapes."""

    def add(totals: tuple, row: Array) -> tuple[tuple, None]:
        gaussian = draw.select(row[None]).gaussian(True)
        slope = jnp.exp(draw.query.transform.log_slope(gaussian.mean))
        smooth = jnp.outer(slope, slope) * gaussian.matrices()[0]
        parts = smooth, (slope**2 * gaussian.white_variance)[0]
        squares = partial(jnp.tensordot, weights[:, row] ** 2, axes=0)
        return tuple(x + squares(y) for x, y in zip(totals, parts, strict=True)), None

    count, size = len(weights), variance[0].size
    start = jnp.zeros((count, size, size)), jnp.zeros(variance.shape)
    smooth, white = jax.lax.scan(add, start, jnp.arange(weights.shape[1]))[0]
    white = jnp.minimum(white, variance)
    factor = safe_sqrt((variance - white).reshape(count, -1) * reciprocal(diagonals(smooth)))
    return factor[:, :, None] * smooth * factor[:, None], white
