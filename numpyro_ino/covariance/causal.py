"""The covariance of a kernel with causal layers, on the points of a grid."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.forms import Form
from numpyro_ino.covariance.layers import Index, LayerOperator
from numpyro_ino.covariance.operator import CovarianceOperator, Route
from numpyro_ino.covariance.pairs import Diagonal, Pairs, Rectangle
from numpyro_ino.covariance.structure import Deviation, Structure
from numpyro_ino.covariance.tiles import tile_size
from numpyro_ino.covariance.windows import OnWindows, windows_at
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import as_grid
from numpyro_ino.domains.resampling import resample_axis
from numpyro_ino.domains.space import Space
from numpyro_ino.domains.timeline import Timeline
from numpyro_ino.memory import require_memory, split_evenly


@dataclass(frozen=True)
class _Residual(Form):
    """A residual's covariance, which is evaluated at whatever points it is asked for."""

    residual: Deviation


class CausalOperator(LayerOperator):
    """Its `refinement` makes room for longer records, and not for finer ones.

    Where the only filters act on the inputs, along one axis, an entry takes two `windows`. Any
    other is read off the whole matrix.
    """

    @property
    def _refined_space(self) -> Space:
        return Timeline.of(self.grid, self.refinement)

    @property
    def structure(self) -> Structure:
        return replace(self._own_structure, without_entries=None)

    @property
    def has_windows(self) -> bool:
        axes = {layer.axis for layer in self.given.kernel.causal_layers}
        return len(axes) == 1 and self._own_structure.without_entries is None

    @property
    def axis(self) -> int:
        """That of time, if it `has_windows`."""
        return self.given.kernel.causal_layers[0].axis

    @property
    def lags(self) -> int:
        """The most that any layer has on these records."""
        return max(x.lag_count(self.grid.shape[x.axis]) for x in self.given.kernel.causal_layers)

    @property
    def entry_size(self) -> tuple[int, int]:
        layers, points = self.given.kernel.causal_layers, self.grid.shape[self.axis]
        return 1, self.inputs.shape[-1] * sum(x.lag_count(points) for x in layers)

    def on_windows(self, lags: int | None = None) -> OnWindows:
        """The kernel as a function of windows, by default of its own `lags`."""
        return OnWindows(self.given.kernel, self.grid.axes[self.axis].spacing, lags or self.lags)

    def windows(self, index: Index, lags: int | None = None) -> Array:
        """The inputs' past at some outputs, `(channels, lags, count)`."""
        *shape, channels = self.inputs.shape
        places = jnp.ravel_multi_index(index, shape, "clip")
        flat, stride = jnp.reshape(self.inputs, (-1, channels)), math.prod(shape[self.axis + 2 :])
        return windows_at(flat, index[self.axis + 1], places, stride, lags or self.lags)

    def is_random(self, index: Index) -> Any:
        """False at the outputs that a wall of another axis fixes."""
        return ~jnp.asarray(self.grid.fixed)[index[1:]] if self.grid.fixed.any() else True

    def place(self, inputs: Array, domain: Domain) -> Array:
        """Zeros after the end of a record change nothing before it."""
        values, sizes = jnp.asarray(inputs), self._refined_space.shape
        for k, (given, own) in enumerate(zip(as_grid(domain).axes, self.grid.axes, strict=True)):
            values = values if own.continues(given) else resample_axis(values, k + 1, given, own)
        room = ((0, size - had) for size, had in zip(sizes, values.shape[1:], strict=False))
        return jnp.pad(values, [(0, 0), *room, (0, 0)])

    def between(self, form: Form, rows: Domain, columns: Domain) -> Array:
        if isinstance(form, _Residual):
            values = form.residual.between_points(as_grid(rows), as_grid(columns))[..., None, None]
        else:
            values, axes = form.full().at_every_point(), as_grid(rows).axes + as_grid(columns).axes
            for k, (own, new) in enumerate(zip(self.grid.axes * 2, axes, strict=True)):
                along = new if own.continues(new) else own
                values = jax.lax.slice_in_dim(values, 0, along.size, axis=k)
                values = resample_axis(values, k, along, new)
            values = values.reshape(rows.size, columns.size, *values.shape[-2:])
        return values * np.outer(~rows.fixed, ~columns.fixed)[..., None, None]

    def variance(self, form: Form, domain: Domain) -> Array:
        if isinstance(form, _Residual):
            return (sum(x.variance for x in form.residual.terms) * ~domain.fixed)[..., None, None]
        values = jnp.einsum("xx...->x...", self.between(form, domain, domain))
        return values.reshape(*domain.shape, *values.shape[-2:])

    def matched(self, form: Form, rows: Any, columns: Any) -> Array:
        return self.variance(form, rows.domain)  # a symmetry changes only signs

    def form_of(self, residual: Deviation) -> Form:
        return _Residual(self.space, Diagonal(1), residual)

    def diagonal(self) -> Array:
        if not self.has_windows:
            return LayerOperator.diagonal(self)
        tiles, size = split_evenly(self.size, tile_size() // self.entry_size[1])
        rows = np.minimum(np.arange(tiles * size), self.size - 1).reshape(tiles, size)
        values = jax.lax.map(jax.checkpoint(self.diagonal_entries), rows)
        return values.ravel()[: self.size].reshape(self.inputs.shape[:-1])

    def entries_at(self, rows: Index, columns: Index | None = None) -> Array:
        if not self.has_windows:
            whole, others = self._whole(), columns or rows
            return whole[*(x[:, None] for x in rows), *others]
        values = self._on_pairs(rows, columns, OnWindows.between)
        return (values.T * self.is_random(rows)).T * self.is_random(columns or rows)

    def matched_entries_at(self, rows: Index, columns: Index | None = None) -> Array:
        if not self.has_windows:
            return self.diagonal()[rows] if columns is None else self._whole()[*rows, *columns]
        return self._on_pairs(rows, columns, OnWindows.matched) * self.is_random(rows)

    def _at(self, *indices: Index) -> Callable[[Pairs], Array]:
        index = tuple(map(jnp.concatenate, zip(*indices, strict=True)))

        def evaluate(pairs: Pairs) -> Array:
            rows, columns = (
                tuple(side(x).ravel() for x in index) for side in (pairs.left, pairs.right)
            )
            if isinstance(pairs, Rectangle):
                return self.entries_at(rows, columns)
            return self.matched_entries_at(rows, columns)[None]

        return evaluate

    def _routes(self, count: int) -> Iterator[Route]:
        whole, *others = LayerOperator._routes(self, count)
        yield from [whole, *others * self.has_windows]

    @property
    def _own_structure(self) -> Structure:
        return self.given.kernel.output_structure(self.inputs.shape[-1], self._refined_space)

    def _on_pairs(self, rows: Index, columns: Index | None, read: Callable) -> Array:
        kernel = self.on_windows()
        first = kernel.filtered(self.windows(rows))
        second = first if columns is None else kernel.filtered(self.windows(columns))
        return read(kernel, first, second)

    def _whole(self) -> Array:
        require_memory(
            24 * self.size**2 + 200 * self.count * self.pair_size,
            f"A causal filter of a hidden layer, on {self.size:,} values,",
            "Let every CausalConv act on the inputs, which takes memory in proportion to them.",
        )
        return self.matrix().reshape(self.inputs.shape[:-1] * 2)


def in_windows(covariance: CovarianceOperator) -> CausalOperator:
    """The innermost operator, for code that is only reached where it `has_windows`."""
    assert isinstance(covariance.plain, CausalOperator)
    return covariance.plain
