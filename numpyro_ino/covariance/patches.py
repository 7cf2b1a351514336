"""Forms for single entries of a covariance. A location is one function at one point.

One convolution of the inputs makes each entry an inner product of the patches round two locations.
From there on each location counts as a function on a torus of one point, which is all that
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
from numpyro_ino.domains.spectral.torus import Torus


@dataclass(frozen=True)
class Locations:
    """Points of some functions `(n, *torus.shape, channels)`. `index` is 1 + ndim vectors."""

    torus: Torus
    functions: Array
    index: tuple[Array, ...]

    @cached_property
    def centres(self) -> Array:
        """`(channels, locations)`."""
        return self.functions[self.index].T

    @cached_property
    def patches(self) -> Array:
        """f(z − a) for every lag a: `(channels, *torus.shape, locations)`."""
        lags = np.indices((*self.torus.shape, 1), sparse=True)
        shifted = zip(self.index[1:], lags, self.torus.shape, strict=False)
        values = self.functions[self.index[0], *((z - a) % size for z, a, size in shifted)]
        return jnp.moveaxis(values, -1, 0)

    def in_function(self, function: np.ndarray) -> "Locations":
        """The same points, with one `function` `(*torus.shape, channels)` in place of each."""
        shape = (len(self.functions), *function.shape)
        return replace(self, functions=jnp.broadcast_to(function, shape))


@dataclass(frozen=True)
class PointTorus(Torus):
    """The torus of one point, which remembers the locations."""

    locations: Locations = field(compare=False)


@dataclass(frozen=True)
class Patches(Form):
    """The inputs' own covariance, with a weight `(channels,)` for each channel."""

    locations: Locations
    weights: Array

    @classmethod
    def of(cls, locations: Locations, pairs: Pairs) -> "Patches":
        torus, channels = locations.torus, locations.functions.shape[-1]
        point = PointTorus(
            (1,) * torus.ndim, torus.period, torus.start, torus.shift, torus.even, locations
        )
        return cls(point, pairs, locations, jnp.full(channels, 1 / channels))

    def scaled(self, factor: Array | float) -> "Patches":
        return replace(self, weights=factor * self.weights)

    def filtered(
        self, covariances: Sequence[Callable[[Array], Array]], variance: Array | float
    ) -> "Products":
        """After a convolution whose filter has these covariances between lags, one per axis.

        Each is a function that multiplies an array's first axis by that covariance.
        """
        left = patches = self.locations.patches
        for position, covariance in enumerate(covariances, start=1):
            left = jnp.moveaxis(covariance(jnp.moveaxis(left, position, 0)), 0, position)
        left = left * along(variance * self.weights, 0, left.ndim)
        return Products(self.torus, self.pairs, left, patches)

    def materialize(self) -> Lags:
        centres = self.locations.centres
        return Products(
            self.torus, self.pairs, self.weights[:, None] * centres, centres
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
        values = self.pairs.combine(lambda a, b: jnp.einsum("t...,t...->...", a, b), left, right)
        return Lags(self.torus, self.pairs, values[(None,) * self.torus.ndim])

    def __add__(self, other: Form) -> Form:
        if isinstance(other, Products) and other.right is self.right:
            return replace(self, left=self.left + other.left)  # one matrix product serves both
        return self.materialize() + other
