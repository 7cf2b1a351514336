"""Maps from the values that a process models to the user's outputs, point by point.

Each takes arrays that end in the axes `(count, *domain.shape, channels)`.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.matrices import diagonals, reciprocal, safe_sqrt
from numpyro_ino.precision import array_module, to_numpy
from numpyro_ino.pytree import Pytree

# Expectations under a standard normal use the trapezoidal rule, which converges geometrically.
_NODES = np.linspace(-8, 8, 129)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()
_LARGEST_EXPONENT = 300
# The terms of Mehler's series for a covariance, each with its normalised Hermite polynomial.
_TERMS = 24
_HERMITE = np.polynomial.hermite_e.hermevander(_NODES, _TERMS)[:, 1:] / np.sqrt(
    [float(math.factorial(k + 1)) for k in range(_TERMS)]
)

Pairs = Callable[[Array], Array]


class Affine(Pytree):
    """value = offset + scale · standard. Both have the values' axes, and broadcast."""

    offset: Any
    scale: Any

    @classmethod
    def identity(cls, domain: Domain) -> "Affine":
        ones = np.ones((1,) * (domain.ndim + 2))
        return cls(0 * ones, ones)

    def standardise(self, values: Any) -> Any:
        return (values - self.offset) / self.scale

    def restore(self, standard: Any) -> Any:
        return self.offset + self.scale * standard

    def after(self, inner: "Affine") -> "Affine":
        """The map that restores by `inner`, and then by this one."""
        return Affine(self.restore(inner.offset), self.scale * inner.scale)

    def on(self, domain: Domain, target: Domain) -> "Affine":
        """The map for functions on `target`, if this one is for those on `domain`.

        Its scale stays above the least of this one's.
        """
        if domain == target:
            return self
        offset, scale = to_numpy([domain.interpolate(x, target) for x in (self.offset, self.scale)])
        least = self.scale.min(tuple(range(self.scale.ndim - 1)))
        return Affine(offset, array_module(scale).maximum(scale, least))


class Transform(Pytree):
    """The identity. A subclass is any increasing map."""

    def __call__(self, values: Any) -> Any:
        return values

    def inverse(self, outputs: Any) -> Any:
        """The process's values; not finite where `outputs` lie outside the map's range."""
        return outputs

    def log_slope(self, values: Any) -> Any:
        """The logarithm of the map's derivative."""
        return array_module(values).zeros_like(values)

    def moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """The outputs' mean and variance, if the values are normal with these."""
        return mean, variance

    def project(self, gaussian: Gaussian, matrix: Array) -> tuple[Array, Array]:
        """As `Gaussian.project`, of the outputs."""
        return gaussian.project(matrix)

    def covariance(self, mean: Array, variance: Array, between: Array, pairs: Pairs) -> Array:
        """The covariance between some pairs of the outputs, from that `between` their values.

        Args:
            pairs: From a number for each value, `(count, size)`, their products for those pairs.
        """
        return between

    def projection_width(self, rows: int, size: int) -> int:
        """How many arrays of an output's `size` it takes to project on this many `rows`."""
        return rows

    def on(self, domain: Domain, target: Domain) -> "Transform":
        """The map for functions on `target`, if this one is for those on `domain`."""
        return self


class Curve(NamedTuple):
    """An increasing function. Each part is called as `part(numpy or jax.numpy, values)`."""

    forward: Callable
    inverse: Callable
    log_slope: Callable


CURVES = {
    "linear": Curve(lambda xp, x: x, lambda xp, y: y, lambda xp, x: xp.zeros_like(x)),
    "exp": Curve(lambda xp, x: xp.exp(x), lambda xp, y: xp.log(y), lambda xp, x: x),
    "softplus": Curve(
        lambda xp, x: xp.logaddexp(0, x),
        lambda xp, y: y + xp.log(-xp.expm1(-y)),
        lambda xp, x: -xp.logaddexp(0, -x),
    ),
    "sigmoid": Curve(
        lambda xp, x: xp.exp(-xp.logaddexp(0, -x)),
        lambda xp, y: xp.log(y) - xp.log1p(-y),
        lambda xp, x: -xp.logaddexp(0, x) - xp.logaddexp(0, -x),
    ),
}


def _from_table(table: Any) -> Curve:
    """Through the knots of a `Warp.table`."""
    values, outputs, log_slopes = table[0]
    return Curve(
        lambda xp, x: xp.interp(x, values, outputs),
        lambda xp, y: xp.interp(y, outputs, values, np.nan, np.nan),
        lambda xp, x: xp.interp(x, values, log_slopes),
    )


class Warp(Transform):
    """outer(curve(inner(values))), where `curve` names one of `CURVES`, or is `"table"`.

    Attributes:
        most_variance: For `"exp"`, the largest variance of the values that the outputs' mean allows
            for, by channel; or None. A log-normal's mean grows as exp(variance / 2), so that of one
            very wide band would swamp every other part of a mixture.
        table: `(1, 3, knots)`: the curve's arguments, its values, and its slopes' logarithms.
    """

    inner: Affine
    curve: str = eqx.field(static=True)
    outer: Affine
    most_variance: Any = None
    table: Any = None

    @property
    def _curve(self) -> Curve:
        return CURVES[self.curve] if self.table is None else _from_table(self.table)

    def __call__(self, values: Any) -> Any:
        xp = array_module(self, values)
        return self.outer.restore(self._curve.forward(xp, self.inner.restore(values)))

    def inverse(self, outputs: Any) -> Any:
        xp, curved = array_module(self, outputs), self.outer.standardise(outputs)
        with np.errstate(all="ignore"):
            return self.inner.standardise(self._curve.inverse(xp, curved))

    def log_slope(self, values: Any) -> Any:
        xp = array_module(self, values)
        own = self._curve.log_slope(xp, self.inner.restore(values))
        return own + xp.log(self.inner.scale * self.outer.scale)

    def moments(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        if self.curve == "exp":  # whose tail is too heavy for the quadrature
            spread = counted = self.inner.scale**2 * variance
            if self.most_variance is not None:
                spread = jnp.minimum(spread, _LARGEST_EXPONENT)
                counted = jnp.minimum(spread, self.most_variance)
            average = jnp.exp(self.inner.restore(mean) + counted / 2)
            square = (self.outer.scale * average) ** 2
            return self.outer.restore(average), square * jnp.expm1(spread)
        median, std = self(mean), safe_sqrt(variance)

        def add(sums: tuple, node: tuple) -> tuple:
            change = self(mean + std * node[0]) - median
            return (sums[0] + node[1] * change, sums[1] + node[1] * change**2), None

        (shift, square), _ = jax.lax.scan(add, (0 * median, 0 * median), (_NODES, _WEIGHTS))
        return median + shift, square - shift**2

    def project(self, gaussian: Gaussian, matrix: Array) -> tuple[Array, Array]:
        shape, count = gaussian.mean.shape, len(gaussian.mean)
        rows = matrix.reshape(len(matrix), -1)
        _, covariance = gaussian.project(jnp.eye(rows.shape[1]).reshape(-1, *shape[1:]))
        std = safe_sqrt(diagonals(covariance))
        values = gaussian.mean, std.reshape(shape) ** 2
        total = self.covariance(*values, covariance, lambda x: x[:, :, None] * x[:, None])
        return self.moments(*values)[0].reshape(count, -1) @ rows.T, rows @ total @ rows.T

    def covariance(self, mean: Array, variance: Array, between: Array, pairs: Pairs) -> Array:
        """By Mehler's series, in the correlation."""
        count, std = len(mean), safe_sqrt(variance)
        correlation = between * pairs(reciprocal(std).reshape(count, -1))
        centre, total = (x.reshape(count, -1) for x in self.moments(mean, variance))
        values = self(mean + std * _NODES.reshape(-1, *[1] * mean.ndim)).reshape(-1, *total.shape)
        terms = jnp.tensordot(_HERMITE.T * _WEIGHTS, values - centre, 1)
        # What the series leaves of each variance goes into one more term.
        summed = jnp.sum(terms**2, 0)
        terms *= safe_sqrt(jnp.minimum(total * reciprocal(summed), 1))
        terms = jnp.concatenate([terms, safe_sqrt(total - summed)[None]])

        def horner(total: Array, term: Array) -> tuple[Array, None]:
            return correlation * (total + pairs(term)), None

        return jax.lax.scan(horner, jnp.zeros_like(between), terms, reverse=True)[0]

    def projection_width(self, rows: int, size: int) -> int:
        return max(rows, size, len(_NODES))

    def on(self, domain: Domain, target: Domain) -> "Warp":
        inner, outer = (affine.on(domain, target) for affine in (self.inner, self.outer))
        return replace(self, inner=inner, outer=outer)
