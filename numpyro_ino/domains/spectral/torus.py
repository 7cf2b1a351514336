"""The periodic domain on which layers act, and the transforms of stationary covariances on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.domains.axis import outer_product
from numpyro_ino.domains.space import Space
from numpyro_ino.domains.spectral.harmonics import Harmonics, harmonics, low_harmonics


@dataclass(frozen=True)
class Torus(Space):
    """A periodic grid. Every tuple has one entry per axis.

    Attributes:
        start: The coordinate of the first point.
        shift: The distance from the domain's edge to the first point, in cells.
        even: Whether covariances are known to be even in the lag, as they are between walls.
        dirichlet: Whether the outputs are fixed at the walls.
        highest: If given, the frequencies above these need not be analysed.
    """

    period: tuple[float, ...]
    start: tuple[float, ...]
    shift: tuple[float, ...]
    even: tuple[bool, ...]
    dirichlet: tuple[bool, ...]
    highest: tuple[int, ...] | None = None

    @property
    def volume(self) -> float:
        return math.prod(self.period)

    @property
    def turns(self) -> tuple[int, ...]:
        """How many cells make one turn of `Coordinates`."""
        return self.shape

    @property
    def coordinates(self) -> tuple[np.ndarray, ...]:
        return tuple(
            start + np.arange(size) * period / size
            for start, size, period in zip(self.start, self.shape, self.period, strict=True)
        )

    @property
    def points(self) -> np.ndarray:
        return np.stack(np.meshgrid(*self.coordinates, indexing="ij"), -1).reshape(self.size, -1)

    @property
    def cell_volumes(self) -> np.ndarray:
        return np.full(self.size, self.volume / self.size)

    @property
    def harmonics(self) -> tuple[Harmonics, ...]:
        if self.highest is not None:
            return tuple(map(low_harmonics, self.shape, self.even, self.highest))
        return tuple(map(harmonics, self.shape, self.even))

    @property
    def lag_shape(self) -> tuple[int, ...]:
        """The shape in which a function of the lag is stored."""
        return tuple(axis.lag_count for axis in self.harmonics)

    @property
    def cosines(self) -> np.ndarray:
        """1 for the coefficients that belong to cosines on every axis, and 0 for the rest."""
        return outer_product(~axis.sine for axis in self.harmonics)

    @property
    def weights(self) -> np.ndarray:
        """Each coefficient's weight in `synthesise`."""
        return outer_product(axis.weight for axis in self.harmonics)

    def refined(self, factors: Sequence[int]) -> "Torus":
        """The torus with each cell split, keeping every point."""
        return replace(
            self,
            shape=tuple(size * r for size, r in zip(self.shape, factors, strict=True)),
            shift=tuple(shift * r for shift, r in zip(self.shift, factors, strict=True)),
        )

    def cells(self, axis: int, coordinates: np.ndarray) -> np.ndarray:
        """How far `coordinates` lie from the domain's edge, in cells."""
        spacing = self.period[axis] / self.shape[axis]
        return (coordinates - self.start[axis]) / spacing + self.shift[axis]

    def analyse(self, lags: Array) -> Array:
        """Cosine and sine coefficients of `lags`, whose first axes are `lag_shape`."""
        for position, axis in enumerate(self.harmonics):
            lags = axis.analyse(lags, position)
        return lags

    def synthesise(self, coefficients: Array, gains: Array | None = None) -> Array:
        """The inverse of `analyse`, after multiplying each coefficient by its gain."""
        if gains is not None:
            coefficients = coefficients * gains[..., None, None]
        for position, axis in enumerate(self.harmonics):
            coefficients = axis.synthesise(coefficients, position)
        return coefficients

    def separable(self, factors: Sequence[Array]) -> Array:
        """Spread one vector per axis, indexed by frequency 0…size//2, over the coefficients."""
        product = jnp.ones(())
        for factor, axis in zip(factors, self.harmonics, strict=True):
            product = product[..., None] * factor[axis.frequency]
        return product


def as_torus(space: Space) -> Torus:
    """`space`, for a layer that needs shifts."""
    if not isinstance(space, Torus):
        raise TypeError(
            "This layer needs a uniform Grid. On a Mesh, use LocalConv, GraphConv, MaternIntegral "
            "or MaternPool."
        )
    return space
