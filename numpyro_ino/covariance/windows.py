"""Single entries of a causal covariance. A window is the inputs' past at one time.

Windows are `(channels, lags, count)`, from the present backwards. A filter of the inputs makes each
entry an inner product of two windows, and pointwise layers need nothing else.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.forms import Form, Lags
from numpyro_ino.covariance.pairs import Diagonal, Matched, Pairs, Rectangle
from numpyro_ino.domains.space import Space

_POINT = Space((1,))


@dataclass(frozen=True)
class Windows(Form):
    """The inputs' own covariance, with a weight `(channels,)` for each channel.

    Attributes:
        products: Called as `products(layer, weights)`: the tile after that causal layer, or with
            None that of the present values.
    """

    weights: Array
    products: Callable[[Any, Array], Array]

    def scaled(self, factor: Array | float) -> "Windows":
        return replace(self, weights=factor * self.weights)

    def through(self, layer: Any) -> Lags:
        return Lags(self.space, self.pairs, self.products(layer, self.weights)[None])

    def materialize(self) -> Lags:
        return self.through(None)

    def __add__(self, other: Form) -> Form:
        if isinstance(other, Windows):
            return replace(self, weights=self.weights + other.weights)
        return self.materialize() + other


class Filtered(NamedTuple):
    """Some windows, with all that a kernel's filters need of them alone.

    Attributes:
        weighted: By the `id` of each layer, or of None: the windows times its weights' covariance.
        squares: Likewise, each window's inner product with itself, `(channels, count)`.
    """

    windows: Array
    weighted: dict[int, Array]
    squares: dict[int, Array]


class OnWindows:
    """A causal `kernel` as a function of two windows that have so many `lags` of this `step`."""

    def __init__(self, kernel: Any, step: float, lags: int) -> None:
        self._kernel, self.lags = kernel, lags
        self._matrices = {
            id(x): x.between_lags(step, x.lag_count(lags)) for x in kernel.causal_layers
        }
        self._matrices[id(None)] = jnp.ones((1, 1))

    def filtered(self, windows: Array) -> Filtered:
        """They may have fewer lags, before which they are zero."""
        windows = jnp.pad(windows, ((0, 0), (0, self.lags - windows.shape[1]), (0, 0)))
        weighted = {k: x @ windows[:, : len(x)] for k, x in self._matrices.items()}
        squares = {k: jnp.sum(x * windows[:, : x.shape[1]], 1) for k, x in weighted.items()}
        return Filtered(windows, weighted, squares)

    def between(self, rows: Filtered, columns: Filtered) -> Array:
        """The covariance `(rows, columns)`."""
        count = rows.windows.shape[-1]
        pairs = Rectangle(slice(count), slice(count, None))
        values = self._evaluate(rows, columns, pairs, partial(jnp.einsum, "cai,caj->ij"))
        return jnp.broadcast_to(values, (count, columns.windows.shape[-1]))

    def matched(self, rows: Filtered, columns: Filtered) -> Array:
        """The diagonal of `between`."""
        count = rows.windows.shape[-1]
        pairs = Matched(slice(count), slice(count, None))
        values = self._evaluate(rows, columns, pairs, lambda a, b: jnp.sum(a * b, (0, 1))[None])
        return jnp.broadcast_to(values[0], count)

    def _evaluate(self, rows: Filtered, columns: Filtered, pairs: Pairs, inner: Callable) -> Array:
        def own(layer: Any, weights: Array) -> Array:
            return jnp.concatenate([weights @ x.squares[id(layer)] for x in (rows, columns)])[None]

        def products(layer: Any, weights: Array) -> Array:
            left = rows.weighted[id(layer)]
            return inner(left, weights[:, None, None] * columns.windows[:, : left.shape[1]])

        channels, _, count = rows.windows.shape
        weights, every = jnp.full(channels, 1 / channels), count + columns.windows.shape[-1]
        through_layers = self._kernel.bind(Windows(_POINT, Diagonal(every), weights, own))
        return through_layers(Windows(_POINT, pairs, weights, products)).materialize().values[0]


def windows_at(values: Array, times: Array, places: Array, stride: int, lags: int) -> Array:
    """The windows that end at some `places` of flat `values` `(size, channels)`.

    Args:
        times: How many steps each place lies after the start of its record.
        stride: How many places one step takes.
    """
    back = jnp.arange(lags)[:, None]
    past = values.T[:, jnp.maximum(places - stride * back, 0)]
    return jnp.where(back <= times, past, 0)
