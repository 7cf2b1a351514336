"""Forms for single entries of a covariance, between chosen (function, point) sites.

One spatial layer on the inputs makes each entry an inner product of two sites' patches. From there
on each site counts as a function on a torus of one point, which is all that pointwise layers need.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.grid import Torus
from numpyro_ino.grid.axis import along
from numpyro_ino.kernels.forms import Form, Lags
from numpyro_ino.kernels.pairs import Pairs


@dataclass(frozen=True)
class Sites:
    """Points of some functions `(n, *torus.shape, channels)`. `index` is 1 + ndim vectors."""

    torus: Torus
    functions: Array
    index: tuple[Array, ...]

    @cached_property
    def centres(self) -> Array:
        """`(channels, sites)`."""
        return self.functions[self.index].T

    @cached_property
    def patches(self) -> Array:
        """f(z − a) for every lag a: `(channels, *torus.shape, sites)`."""
        lags = np.indices((*self.torus.shape, 1), sparse=True)
        shifted = zip(self.index[1:], lags, self.torus.shape, strict=False)
        values = self.functions[self.index[0], *((z - a) % size for z, a, size in shifted)]
        return jnp.moveaxis(values, -1, 0)

    def of_function(self, function: np.ndarray) -> "Sites":
        """The same points of one other function, `(*torus.shape, channels)`."""
        return Sites(self.torus, jnp.asarray(function[None]), (0 * self.index[0], *self.index[1:]))


@dataclass(frozen=True)
class SiteTorus(Torus):
    """The torus of one point, which remembers where the sites are."""

    sites: Sites = field(compare=False)


@dataclass(frozen=True)
class Patches(Form):
    """The inputs' own covariance, with a weight `(channels,)` for each channel."""

    sites: Sites
    weights: Array

    @classmethod
    def of(cls, sites: Sites, pairs: Pairs) -> "Patches":
        torus, channels = sites.torus, sites.functions.shape[-1]
        point = SiteTorus(**vars(torus) | {"shape": (1,) * torus.ndim}, sites=sites)
        return cls(point, pairs, sites, jnp.full(channels, 1 / channels))

    def scaled(self, factor: Array | float) -> "Patches":
        return replace(self, weights=factor * self.weights)

    def filtered(
        self, covariances: Sequence[Callable[[Array], Array]], variance: Array | float
    ) -> "Products":
        """After a convolution whose filter has these covariances between lags, one per axis.

        Each is a function that multiplies an array's first axis by that covariance.
        """
        left = patches = self.sites.patches
        for position, covariance in enumerate(covariances, start=1):
            left = jnp.moveaxis(covariance(jnp.moveaxis(left, position, 0)), 0, position)
        left = left * along(variance * self.weights, 0, left.ndim)
        return Products(self.torus, self.pairs, left, patches)

    def settled(self) -> Lags:
        centres = self.sites.centres
        return Products(self.torus, self.pairs, self.weights[:, None] * centres, centres).settled()

    def __add__(self, other: Form) -> Form:
        return self.settled() + other


@dataclass(frozen=True)
class Products(Form):
    """Inner products of `left` and `right`, whose last axes run over sites."""

    left: Array
    right: Array

    def scaled(self, factor: Array | float) -> "Products":
        return replace(self, left=factor * self.left)

    def settled(self) -> Lags:
        left, right = (side.reshape(-1, side.shape[-1]) for side in (self.left, self.right))
        values = self.pairs.combine(lambda a, b: jnp.einsum("t...,t...->...", a, b), left, right)
        return Lags(self.torus, self.pairs, values[(None,) * self.torus.ndim])

    def __add__(self, other: Form) -> Form:
        if isinstance(other, Products) and other.right is self.right:
            return replace(self, left=self.left + other.left)  # one matrix product serves both
        return self.settled() + other
