"""The covariance of outputs on a grid, which is read off the layers' torus."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance import outputs
from numpyro_ino.covariance.forms import Form, Lags
from numpyro_ino.covariance.layers import Index, LayerOperator
from numpyro_ino.covariance.operator import ENTRY_WORK, LOOKUP_WORK, CovarianceOperator, Route
from numpyro_ino.covariance.pairs import Diagonal, Matched, Pairs, Rectangle, Triangle
from numpyro_ino.covariance.patches import Locations
from numpyro_ino.covariance.structure import Deviation
from numpyro_ino.covariance.tiles import map_tiles, spread, tile_size
from numpyro_ino.domains.action import MovedGrid
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import as_grid
from numpyro_ino.domains.space import Space
from numpyro_ino.domains.spectral.modes import FourierModes
from numpyro_ino.domains.spectral.torus import Torus, as_torus
from numpyro_ino.linalg.packing import PackedMatrices
from numpyro_ino.memory import split_evenly


class GridOperator(LayerOperator):
    """A `LayerOperator` whose `domain` is a `Grid`."""

    @property
    def torus(self) -> Torus:
        """`space`, for spectral code."""
        return as_torus(self.space)

    @property
    def _refined_space(self) -> Space:
        return self.grid.torus.refined(self.refinement or (1,) * self.domain.ndim)

    @property
    def entry_size(self) -> tuple[int, int]:
        images = 2 ** sum(axis.walled for axis in self.grid.axes)
        return images, self.grid.torus.size * self.inputs.shape[-1] * images

    def between(self, form: Form, rows: Domain, columns: Domain) -> Array:
        return outputs.between(form, as_grid(rows), as_grid(columns))

    def variance(self, form: Form, domain: Domain) -> Array:
        return outputs.at_points(form, as_grid(domain))

    def matched(self, form: Form, rows: MovedGrid, columns: MovedGrid) -> Array:
        return outputs.matched(form, rows, columns)

    def form_of(self, residual: Deviation) -> Form:
        return Lags(self.torus, Diagonal(1), residual.lags(self.torus))

    def entries_at(self, rows: Index, columns: Index | None = None) -> Array:
        count = len(rows[0])
        signs, images = zip(*self._images(columns or rows), strict=True)
        before = () if columns is None else (next(self._images(rows))[1],)
        pairs = Rectangle(slice(count), slice(count * len(before), None))
        values = self._at(*before, *images)(pairs)
        values = jnp.broadcast_to(values, (count, len(signs) * len(images[0][0])))
        return sum(map(jnp.multiply, signs, jnp.split(values, len(signs), 1)), jnp.zeros(()))

    def matched_entries_at(self, rows: Index, columns: Index | None = None) -> Array:
        count = len(rows[0])
        signs, images = zip(*self._images(columns or rows), strict=True)
        before = () if columns is None else (next(self._images(rows))[1],)
        evaluate = self._at(*before, *images)
        parts = [slice(k * count, (k + 1) * count) for k in range(len(before) + len(signs))]
        terms = (evaluate(Matched(parts[0], part))[0] for part in parts[len(before) :])
        return sum(map(jnp.multiply, signs, terms), jnp.zeros(count))

    def by_mode(self, form: Form, modes: FourierModes) -> Array:
        """A stationary `form` at the grid's own lags, by mode: `(modes, parts, *tile)`."""
        torus = replace(self.grid.torus, even=form.torus.even)
        torus = replace(torus, highest=tuple(np.abs(modes.frequency).max(0).tolist()))
        return modes.blocks(torus.analyse(self._at_own_lags(form)), torus)

    def packed(self, read: Callable[[Form], Array], tiles: Array | np.ndarray) -> PackedMatrices:
        """`read(form)`, `(count, parts, *tile)`, for every pair in some of `packed_tiles`."""
        evaluate = self.evaluator(self.place(self.inputs, self.inputs_on))

        def tile(rows: Array) -> Array:
            return read(evaluate(Triangle(self.count, rows)))

        return PackedMatrices(map_tiles(tile, tiles))

    def entries_by_lag(self, index: Index) -> Array:
        """`entries_at`, for any stationary kernel: from a table of every pair at every lag."""
        tiles, torus = packed_tiles(self), replace(self.grid.torus, even=self.torus.even)

        def flat(form: Form) -> Array:
            values = spread(self._at_own_lags(form), tiles.shape[1], self.count + 1)
            return values.reshape(-1, 1, *values.shape[-2:])

        table, (function, *points) = self.packed(flat, tiles), index
        lower = function[:, None] >= function
        pair = jnp.maximum(function[:, None], function), jnp.minimum(function[:, None], function)
        choices = []
        for axis, waves, even, x in zip(
            self.grid.axes, torus.harmonics, torus.even, points, strict=True
        ):
            terms = [(1.0, jnp.where(lower, 1, -1) * (x[:, None] - x))]
            terms += [(axis.parity, x[:, None] - axis.mirror(x))] * axis.walled
            if axis.walled and not even:
                terms = [(sign / 2, side * lag) for sign, lag in terms for side in (1, -1)]
            stored = jnp.asarray(waves.lag_index)
            choices.append([(sign, stored[lag % waves.size]) for sign, lag in terms])
        total = jnp.zeros(())
        for choice in itertools.product(*choices):
            signs, lags = zip(*choice, strict=True)
            lag = jnp.ravel_multi_index(lags, torus.lag_shape, "clip")
            total += math.prod(signs) * table.lower_entries(lag, *pair)
        return total

    def route_by_lag(self, count: int) -> Route | None:
        """That of `entries_by_lag` for so many rows, if the kernel allows it."""
        if not (self.structure.stationary and self.domain.ndim):
            return None
        table, lookups = self.count**2 * self.pair_size / 2, self.entry_size[0] * count**2
        work = ENTRY_WORK * table + LOOKUP_WORK * lookups
        return Route(work, 2 * (table + lookups), lambda x: self.entries_by_lag(self.locate(x)))

    def _routes(self, count: int) -> Iterator[Route]:
        yield from LayerOperator._routes(self, count)
        if route := self.route_by_lag(count):
            yield route

    def _at_own_lags(self, form: Form) -> Array:
        assert isinstance(form, Lags)
        torus, values = replace(self.grid.torus, even=form.torus.even), form.at_every_lag()
        for k, factor in enumerate(self.refinement or ()):
            lags = factor * np.arange(torus.lag_shape[k])
            values = jnp.take(values, form.torus.harmonics[k].lag_index[lags], k)
        return values

    def _at(self, *indices: Index) -> Callable[[Pairs], Array]:
        index = tuple(map(jnp.concatenate, zip(*indices, strict=True)))
        functions = self.grid.extend(jnp.asarray(self.inputs))
        return self._at_locations(Locations(self.grid.torus, functions, index))

    def _images(self, rows: Index) -> Iterator[tuple[int, Index]]:
        """The rows' locations on the torus, and then their mirror images, each with its sign."""
        function, *points = rows
        choices = [
            [(1, x % axis.circle_size)] + [(axis.parity, axis.mirror(x))] * axis.walled
            for axis, x in zip(self.grid.axes, points, strict=True)
        ]
        for choice in itertools.product(*choices):
            signs, index = zip(*choice, strict=True)
            yield math.prod(signs), (function, *index)


def on_grid(covariance: CovarianceOperator) -> GridOperator:
    """The innermost operator, for code that is only reached on a grid."""
    assert isinstance(covariance.plain, GridOperator)
    return covariance.plain


def packed_tiles(covariance: CovarianceOperator, devices: int = 1) -> np.ndarray:
    """The rows of `PackedMatrices` in each tile, `(tiles, rows)`: as many for each device."""
    count = covariance.count
    total = math.ceil(count / 2 / devices)
    # Several tiles are computed twice for a derivative, and then smaller ones do better.
    most = tile_size() // (covariance.terms * covariance.pair_size * (count + 1))
    tiles, rows = split_evenly(total, most if most >= total else int(0.3 * most))
    return np.minimum(np.arange(devices * tiles * rows), count - 1).reshape(-1, rows)
