"""Forms for single entries of a covariance. A location is one function at one point.

One convolution of the inputs makes each entry an inner product of the patches round two locations.
From there on each location counts as a function on a space of one point, which is all that
pointwise layers need.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.forms import Form, Lags
from numpyro_ino.covariance.pairs import Pairs
from numpyro_ino.domains.axis import along
from numpyro_ino.domains.space import Space
from numpyro_ino.linalg.matrices import inner_products


@dataclass(frozen=True)
class Locations:
    """Points of some functions `(n, *space.shape, channels)`. `index` is 1 + ndim vectors."""

    space: Space
    functions: Array
    index: tuple[Array, ...]

    @property
    def centres(self) -> Array:
        """`(channels, locations)`."""
        return self.functions[self.index].T

    @cached_property
    def patches(self) -> Array:
        """On a torus, f(z − a) for every lag a: `(channels, *space.shape, locations)`."""
        lags = np.indices((*self.space.shape, 1), sparse=True)
        shifted = zip(self.index[1:], lags, self.space.shape, strict=False)
        values = self.functions[self.index[0], *((z - a) % size for z, a, size in shifted)]
        return jnp.moveaxis(values, -1, 0)

    def in_function(self, function: np.ndarray | Array) -> "Locations":
        """The same points, with one `function` `(*space.shape, channels)` in place of each."""
        shape = (len(self.functions), *function.shape)
        return replace(self, functions=jnp.broadcast_to(function, shape))


@dataclass(frozen=True)
class Point(Space):
    """The space of one point, which remembers the locations."""

    locations: Locations = field(compare=False)


def space_around(space: Space) -> Space:
    """That on which the functions live, even where single entries are evaluated."""
    return space.locations.space if isinstance(space, Point) else space


@dataclass(frozen=True)
class Patches(Form):
    """The inputs' own covariance, with a weight `(channels,)` for each channel."""

    locations: Locations
    weights: Array

    @classmethod
    def of(cls, locations: Locations, pairs: Pairs) -> "Patches":
        point, channels = (
            Point((1,) * locations.space.ndim, locations),
            locations.functions.shape[-1],
        )
        return cls(point, pairs, locations, jnp.full(channels, 1 / channels))

    def scaled(self, factor: Array | float) -> "Patches":
        return replace(self, weights=factor * self.weights)

    def plus_alike(self, other: Form) -> Form:
        assert isinstance(other, Patches)
        return replace(self, weights=self.weights + other.weights)

    def through(
        self, covariances: Sequence[Callable[[Array], Array]], variance: Array | float
    ) -> Callable[[Form], "Products"]:
        """The map of a convolution whose filter has these covariances between lags, one per axis.

        Each is a function that multiplies an array's first axis by that covariance. The patches are
        filtered once, for all the pairs that are then mapped.
        """
        left = patches = self.locations.patches
        for position, covariance in enumerate(covariances, start=1):
            left = jnp.moveaxis(covariance(jnp.moveaxis(left, position, 0)), 0, position)

        def step(form: Form) -> Products:
            assert isinstance(form, Patches)
            weights = along(variance * form.weights, 0, left.ndim)
            return Products(form.space, form.pairs, left * weights, patches)

        return step

    def materialize(self) -> Lags:
        centres = self.locations.centres
        return Products(
            self.space, self.pairs, self.weights[:, None] * centres, centres
        ).materialize()

    def __add__(self, other: Form) -> Form:
        if not isinstance(other, Patches):
            return self.materialize() + other
        functions = jnp.concatenate([self.locations.functions, other.locations.functions], -1)
        weights = jnp.concatenate([self.weights, other.weights])
        return replace(
            self, locations=replace(self.locations, functions=functions), weights=weights
        )


@dataclass(frozen=True)
class Products(Form):
    """Inner products of `left` and `right`, whose last axes run over locations."""

    left: Array
    right: Array

    def scaled(self, factor: Array | float) -> "Products":
        return replace(self, left=factor * self.left)

    def materialize(self) -> Lags:
        left, right = (side.reshape(-1, side.shape[-1]) for side in (self.left, self.right))
        values = self.pairs.combine(_summed_products, left, right)
        return Lags(self.space, self.pairs, values[(None,) * self.space.ndim])

    def __add__(self, other: Form) -> Form:
        if isinstance(other, Products) and other.right is self.right:
            return replace(self, left=self.left + other.left)  # one matrix product serves both
        return self.materialize() + other


def _summed_products(left: Array, right: Array) -> Array:
    """Over the first axis of two arrays `(terms, rows, columns)`, which broadcast."""
    if left.shape[2] == right.shape[1] == 1:
        return inner_products(left[:, :, 0], right[:, 0])
    return jnp.einsum("t...,t...->...", left, right)
