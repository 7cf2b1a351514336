"""The forms in which a covariance c_ij(x, y) passes from layer to layer, for a tile of pairs."""

import math
from dataclasses import dataclass, replace
from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.nodes import NodeCovariance
from numpyro_ino.covariance.pairs import Diagonal, Pairs
from numpyro_ino.domains.axis import along
from numpyro_ino.domains.space import Space
from numpyro_ino.domains.spectral.torus import Torus, as_torus

# Up to this many terms, a sum of products fuses into its consumer and beats a matrix product.
_MOST_FUSED_TERMS = 8


@dataclass(frozen=True)
class Form:
    """The covariance between the functions of each of `pairs`, at the points of `space`."""

    space: Space
    pairs: Pairs

    @property
    def torus(self) -> Torus:
        """`space`, for a layer that needs shifts."""
        return as_torus(self.space)

    def scaled(self, factor: Array | float) -> "Form":
        """This covariance times `factor`."""
        raise NotImplementedError

    def plus_alike(self, other: "Form") -> "Form":
        """The sum with a form that has come through the same layers, which is of the same kind."""
        return self + other

    def spectrum(self) -> Array:
        """`torus.analyse` of the covariance averaged over positions: P(s) times `torus.size`."""
        raise NotImplementedError

    def pooled(self, gains: Array) -> Array:
        """The sum of `spectrum` times `gains`, `(rows, columns)`."""
        return jnp.tensordot(gains, self.spectrum(), self.torus.ndim)

    def integrated(self, weight: NodeCovariance) -> Array:
        """On a mesh, Σ w(x) w(y) weight(x, y) c(x, y), `(rows, columns)`."""
        nodes = weight.mesh.weights
        both = np.outer(nodes, nodes) * weight.matrix()
        return jnp.tensordot(both, self.full().at_every_point(), 2)

    def entries(self, x: Array, y: Array) -> Array:
        """On a mesh, c between the nodes `x[k]` and `y[k]`, `(len(x), rows, columns)`."""
        return self.full().at_every_point()[x, y]

    def full(self) -> "Full":
        """This covariance between every two points."""
        raise NotImplementedError

    def materialize(self) -> "Form":
        """Evaluate any deferred inner products."""
        return self

    def __add__(self, other: "Form") -> "Form":
        return replace(self.full(), values=self.full().values + other.full().values)


@dataclass(frozen=True)
class Lags(Form):
    """A stationary covariance. `values` broadcasts against `(*torus.lag_shape, rows, columns)`."""

    values: Array

    def scaled(self, factor: Array | float) -> "Lags":
        return replace(self, values=factor * self.values)

    @property
    def is_constant(self) -> bool:
        return self.values.size == math.prod(self.values.shape[-2:])

    def at_every_lag(self) -> Array:
        return jnp.broadcast_to(self.values, self.torus.lag_shape + self.values.shape[-2:])

    def spectrum(self) -> Array:
        return self.torus.analyse(self.at_every_lag())

    def pooled(self, gains: Array) -> Array:
        if not self.is_constant:
            return super().pooled(gains)
        level, correlation = Lags.factors(self)  # a constant, whose one spectrum serves every pair
        return level * Form.pooled(Lags(self.torus, self.pairs, correlation), gains)

    def integrated(self, weight: NodeCovariance) -> Array:
        return self.values[0] * weight.integral()

    def entries(self, x: Array, y: Array) -> Array:
        return self.values

    def full(self) -> "Full":
        ndim = self.space.ndim
        if self.is_constant:
            return Full(self.space, self.pairs, self.values[(None,) * ndim])
        points = np.indices(self.torus.shape * 2, sparse=True)
        index = tuple(
            axis.lag_index[(x - y) % axis.size]
            for axis, x, y in zip(self.torus.harmonics, points, points[ndim:], strict=False)
        )
        return Full(self.torus, self.pairs, self.at_every_lag()[index])

    def __add__(self, other: Form) -> Form:
        if isinstance(other := other.materialize(), Lags):
            return Lags(self.space, self.pairs, self.values + other.values)
        return super().__add__(other)

    def factors(self) -> tuple[Array, Array]:
        """For a covariance that is constant or separable: the levels, and the correlation."""
        ones = jnp.ones((1,) * self.values.ndim)
        return self.values.reshape(self.values.shape[-2:]), ones


@dataclass(frozen=True)
class Separable(Lags):
    """`values` is `correlation` `(*torus.lag_shape, 1, 1)` times `level` `(rows, columns)`."""

    level: Array
    correlation: Array

    def scaled(self, factor: Array | float) -> "Separable":
        return replace(self, values=factor * self.values, level=factor * self.level)

    def plus_alike(self, other: Form) -> Form:
        assert isinstance(other, Separable)
        return replace(self, values=self.values + other.values, level=self.level + other.level)

    def factors(self) -> tuple[Array, Array]:
        return self.level, self.correlation


@dataclass(frozen=True)
class NodeSeparable(Form):
    """On a mesh: `correlation` between the nodes, times `level` `(rows, columns)`."""

    level: Array
    correlation: NodeCovariance

    def scaled(self, factor: Array | float) -> "NodeSeparable":
        return replace(self, level=factor * self.level)

    def plus_alike(self, other: Form) -> Form:
        assert isinstance(other, NodeSeparable)
        return replace(self, level=self.level + other.level)

    def integrated(self, weight: NodeCovariance) -> Array:
        return self.level * weight.integral_against(self.correlation)

    def entries(self, x: Array, y: Array) -> Array:
        return self.correlation.entries(x, y)[:, None, None] * self.level

    def full(self) -> "Full":
        return Full(self.space, self.pairs, self.correlation.matrix()[..., None, None] * self.level)


@dataclass(frozen=True)
class Full(Form):
    """Any covariance. `values` broadcasts against `(*space.shape, *space.shape, rows, columns)`."""

    values: Array

    def scaled(self, factor: Array | float) -> "Full":
        return replace(self, values=factor * self.values)

    def at_every_point(self) -> Array:
        return jnp.broadcast_to(self.values, self.space.shape * 2 + self.values.shape[-2:])

    def spectrum(self) -> Array:
        torus, ndim = self.torus, self.torus.ndim
        index = np.indices(torus.lag_shape + torus.shape, sparse=True)
        y = index[ndim:]
        x = ((lag + at) % size for lag, at, size in zip(index, y, torus.shape, strict=False))
        return torus.analyse(self.at_every_point()[*x, *y].mean(range(ndim, 2 * ndim)))

    def full(self) -> "Full":
        return self


@dataclass(frozen=True)
class Features(Form):
    """Σ over channels of weight·f_i(x) f_j(y): the inputs' own covariance.

    Attributes:
        values: `(channels, *torus.shape, functions)`.
        weights: `(channels,)`.
        left, right: `(terms, channels, *coefficients, functions)`. Their products sum to the
            spectrum.
    """

    values: Array
    weights: Array
    left: Array
    right: Array

    @classmethod
    def of(cls, functions: Array, torus: Torus, pairs: Pairs) -> "Features":
        """The mean over the channels of `functions` `(n, *torus.shape, channels)`."""
        values = jnp.swapaxes(functions, 0, -1)
        left = right = values[None]
        for axis in range(torus.ndim):
            left = _wave_terms(left, torus, axis, turn=False)
            right = _wave_terms(right, torus, axis, turn=True)
        weights = jnp.full(len(values), 1 / len(values), values.dtype)
        return cls(torus, pairs, values, weights, left, right)

    def scaled(self, factor: Array | float) -> "Features":
        return replace(self, weights=factor * self.weights)

    def plus_alike(self, other: Form) -> Form:
        assert isinstance(other, Features)
        return replace(self, weights=self.weights + other.weights)

    def spectrum(self) -> Array:
        left, right = (side.reshape(-1, *side.shape[2:]) for side in (self.left, self.right))
        return self._inner(jnp.tile(self.weights, len(self.left)), left, right)

    def pooled(self, gains: Array) -> Array:
        """One matrix product, with no spectrum for each pair."""
        left = self.left * (along(self.weights, 0, gains.ndim + 1) * gains)[..., None]
        left, right = (side.reshape(-1, side.shape[-1]) for side in (left, self.right))
        return self.pairs.combine(partial(jnp.einsum, "t...,t...->..."), left, right)

    def full(self) -> Full:
        spare = (1,) * self.torus.ndim
        channels, *shape, count = self.values.shape
        left = self.values.reshape(channels, *shape, *spare, count)
        right = self.values.reshape(channels, *spare, *shape, count)
        return Full(self.torus, self.pairs, self._inner(self.weights, left, right))

    def __add__(self, other: Form) -> Form:
        if not isinstance(other, Features):
            return super().__add__(other)
        return replace(
            self,
            values=jnp.concatenate([self.values, other.values]),
            weights=jnp.concatenate([self.weights, other.weights]),
            left=jnp.concatenate([self.left, other.left], axis=1),
            right=jnp.concatenate([self.right, other.right], axis=1),
        )

    def _inner(self, weights: Array, left: Array, right: Array) -> Array:
        def inner(a: Array, b: Array) -> Array:
            if len(a) <= _MOST_FUSED_TERMS:
                return reduce(jnp.add, (a[term] * b[term] for term in range(len(a))))
            return jnp.einsum("t...,t...->...", a, b)

        return self.pairs.combine(inner, left * along(weights, 0, left.ndim), right)


def level_of(form: Form) -> Array:
    """For a covariance that is constant or separable, its factor for each pair of functions."""
    assert isinstance(form, Lags | NodeSeparable)
    return form.factors()[0] if isinstance(form, Lags) else form.level


def correlation_of(form: Form) -> Form:
    """The other factor of `level_of`, as a tile of one pair."""
    if isinstance(form, NodeSeparable):
        return replace(form, pairs=Diagonal(1), level=jnp.ones((1, 1)))
    assert isinstance(form, Lags)
    return Lags(form.space, Diagonal(1), form.factors()[1])


def split_tile(form: Form, parts: int, axis: int) -> list[Form]:
    """Equal `parts` of the tile's rows or columns: the `axis` −2 or −1. Their `pairs` are stale."""

    def split(values: Array) -> list[Array]:
        return jnp.split(values, parts, axis) if values.shape[axis] > 1 else [values] * parts

    if isinstance(form, NodeSeparable):
        return [replace(form, level=x) for x in split(form.level)]
    if isinstance(form, Lags):
        return [Lags(form.space, form.pairs, x) for x in split(form.values)]
    return [Full(form.space, form.pairs, x) for x in split(form.full().values)]


def _wave_terms(terms: Array, torus: Torus, axis: int, turn: bool) -> Array:
    """Transform one axis of `terms` `(terms, channels, *points, functions)`.

    With C and S a function's cosine and sine sums, a pair's cosine coefficient is C·C + S·S and its
    sine coefficient S·C − C·S. So the right-hand factors `turn` from (C, S) to (−S, C) for sines.
    """
    waves, position = torus.harmonics[axis], axis + 2
    spectrum = jnp.take(jnp.fft.rfft(terms, axis=position, norm="ortho"), waves.frequency, position)
    phase = np.exp(-2j * np.pi * waves.frequency * torus.shift[axis] / waves.size)
    phase = phase * np.where(waves.sine & turn, -1j, 1)
    spectrum = spectrum * along(phase.astype(spectrum.dtype), position, spectrum.ndim)
    if torus.even[axis]:
        # Each channel is even or odd about the wall, so one of C and S is zero.
        return spectrum.real - spectrum.imag
    return jnp.concatenate([spectrum.real, -spectrum.imag])
