"""A covariance that is a sum of products of features, and banks of filters that make such sums.

A random filter that is a combination of a few fixed ones, with coefficients of covariance M, maps a
covariance c to Σ M_ab F_a c F_bᵀ. On the inputs that is an inner product of filtered functions.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.forms import Features, Form, Full, Lags, level_of
from numpyro_ino.covariance.nodes import NodeCovariance
from numpyro_ino.covariance.pairs import Diagonal, Pairs
from numpyro_ino.covariance.patches import Locations, Patches, Point, Products
from numpyro_ino.covariance.structure import CovarianceMap
from numpyro_ino.domains.axis import along
from numpyro_ino.domains.space import Space

_inner = partial(jnp.einsum, "t...,t...->...")


@dataclass(frozen=True)
class Expansion(Form):
    """Σ over terms of weight · left_i(x) · right_j(y).

    Attributes:
        weights: `(terms,)`.
        left, right: `(terms, space.size, functions)`.
    """

    weights: Array
    left: Array
    right: Array

    @classmethod
    def of(cls, functions: Array, space: Space, pairs: Pairs) -> "Expansion":
        """The mean over the channels of `functions` `(n, *space.shape, channels)`."""
        values = functions.reshape(len(functions), space.size, -1).T
        return cls(space, pairs, jnp.full(len(values), 1 / len(values)), values, values)

    @property
    def is_symmetric(self) -> bool:
        """Whether both sides have the same features, as the inputs' own covariance does."""
        return self.left is self.right

    def scaled(self, factor: Array | float) -> "Expansion":
        return replace(self, weights=factor * self.weights)

    def plus_alike(self, other: Form) -> Form:
        assert isinstance(other, Expansion)
        return replace(self, weights=self.weights + other.weights)

    def entries(self, x: Array, y: Array) -> Array:
        left = self.left * along(self.weights, 0, 3)
        return self.pairs.combine(_inner, left[:, x], self.right[:, y])

    def full(self) -> Full:
        left = self.left * along(self.weights, 0, 3)
        values = self.pairs.combine(_inner, left[:, :, None], self.right[:, None])
        return Full(self.space, self.pairs, values.reshape(self.space.shape * 2 + values.shape[2:]))

    def spectrum(self) -> Array:
        return self.full().spectrum()

    def integrated(self, weight: NodeCovariance) -> Array:
        nodes, total = weight.mesh.weights[:, None], jnp.zeros(())
        lefts = weight.factors(nodes * self.left)
        rights = lefts if self.is_symmetric else weight.factors(nodes * self.right)
        for (scale, left), (_, right) in zip(lefts, rights, strict=True):
            left = left * scale * along(self.weights, 0, 3)
            total += self.pairs.combine(
                _inner, *(x.reshape(-1, x.shape[-1]) for x in (left, right))
            )
        return total

    def __add__(self, other: Form) -> Form:
        if not isinstance(other, Expansion):
            return super().__add__(other)
        weights = jnp.concatenate([self.weights, other.weights])
        left = right = jnp.concatenate([self.right, other.right])
        if not (self.is_symmetric and other.is_symmetric):
            left = jnp.concatenate([self.left, other.left])
        return Expansion(self.space, self.pairs, weights, left, right)


class FilterBank(ABC):
    """Some linear maps of the functions on a space."""

    @abstractmethod
    def __call__(self, values: Array) -> Array:
        """Each filter's output, `(filters, size, count)`, for `values` `(size, count)`."""

    def at(self, functions: Array, rows: Array, nodes: Array) -> Array:
        """The outputs for `functions[rows]` at `nodes`, `(filters, channels, locations)`.

        Args:
            functions: `(n, size, channels)`.
        """
        outputs = self(jnp.moveaxis(functions, 1, 0).reshape(functions.shape[1], -1))
        return outputs.reshape(*outputs.shape[:2], len(functions), -1)[:, nodes, rows].mT


def through_filters(bank: FilterBank, mixing: Array, diagonal: Form) -> CovarianceMap:
    """The map of a random filter, whose coefficients in `bank` have the covariance `mixing`."""
    space, pairs = diagonal.space, diagonal.pairs
    if isinstance(diagonal, Lags) and diagonal.is_constant:
        unit = through_filters(bank, mixing, ones := _ones(space, pairs))(ones)
        return lambda form: _times(replace(unit, pairs=form.pairs), form)
    if isinstance(diagonal, Patches):
        left, right = _at_locations(bank, mixing, diagonal.locations)
        return lambda form: Products(space, form.pairs, left * _weights(form)[:, None], right)
    if isinstance(diagonal, Features):
        values = diagonal.values.reshape(len(diagonal.weights), space.size, -1)
        diagonal = Expansion(space, pairs, diagonal.weights, values, values)
    if isinstance(diagonal, Expansion) and diagonal.is_symmetric:
        channels, size, count = diagonal.left.shape
        right = bank(jnp.moveaxis(diagonal.left, 1, 0).reshape(size, -1))
        left = jnp.tensordot(mixing, right, 1)
        sides = (x.reshape(-1, size, channels, count).swapaxes(1, 2) for x in (left, right))
        left, right = (x.reshape(-1, size, count) for x in sides)
        return lambda form: Expansion(
            space, form.pairs, jnp.tile(_weights(form), len(mixing)), left, right
        )
    return _in_full(bank, mixing, space)


def _weights(form: Form) -> Array:
    assert isinstance(form, Features | Expansion | Patches)
    return form.weights


def _ones(space: Space, pairs: Pairs) -> Form:
    """The covariance of inputs that are 1 everywhere."""
    assert isinstance(pairs, Diagonal)
    if not isinstance(space, Point):
        return Expansion.of(jnp.ones((pairs.count, space.size, 1)), space, pairs)
    locations = space.locations
    ones, (rows, *points) = jnp.ones((1, *locations.space.shape, 1)), locations.index
    return Patches.of(Locations(locations.space, ones, (0 * rows, *points)), pairs)


def _times(unit: Form, constant: Form) -> Form:
    level = level_of(constant)
    if level.size == 1:
        return unit.scaled(level[0, 0])
    return (unit.materialize() if isinstance(unit, Products) else unit.full()).scaled(level)


def _at_locations(bank: FilterBank, mixing: Array, locations: Locations) -> tuple[Array, Array]:
    rows, *points = locations.index
    functions = locations.functions.reshape(len(locations.functions), locations.space.size, -1)
    right = bank.at(functions, rows, jnp.ravel_multi_index(points, locations.space.shape, "clip"))
    return jnp.tensordot(mixing, right, 1), right


def _in_full(bank: FilterBank, mixing: Array, space: Space) -> CovarianceMap:
    right = bank(jnp.eye(space.size))
    left = jnp.tensordot(mixing, right, 1)

    def convolve(form: Form) -> Full:
        values = form.full().at_every_point()
        flat = values.reshape(space.size, space.size, -1)

        @partial(jax.checkpoint, prevent_cse=False)
        def term(first: Array, second: Array) -> Array:
            return jnp.einsum("wy,zyp->zwp", second, jnp.tensordot(first, flat, 1))

        total, _ = jax.lax.scan(lambda x, pair: (x + term(*pair), None), 0 * flat, (left, right))
        return Full(space, form.pairs, total.reshape(values.shape))

    return convolve
