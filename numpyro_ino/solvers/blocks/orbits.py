"""The basis of a stationary covariance that is averaged over a group.

The frequencies that the symmetries map to one another share a real block. Each output counts once,
so the density is that of the n functions.
"""

from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.averaged import Averaged, AveragedCross
from numpyro_ino.covariance.forms import Form
from numpyro_ino.covariance.grid import on_grid
from numpyro_ino.covariance.operator import CovarianceOperator, CrossCovariance
from numpyro_ino.covariance.pairs import Triangle
from numpyro_ino.covariance.tiles import map_tiles, spread
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.domains.spectral.aliases import aliases_of
from numpyro_ino.domains.spectral.modes import FourierModes
from numpyro_ino.domains.spectral.orbits import Orbits, orbits_of
from numpyro_ino.domains.spectral.torus import Torus
from numpyro_ino.domains.symmetry import Group
from numpyro_ino.linalg.packing import PackedMatrices, pack_blocks
from numpyro_ino.solvers.blocks.basis import View, Waves
from numpyro_ino.solvers.blocks.fourier import Finish, FourierBasis


class ModeOrbits(FourierBasis):
    """A block for each orbit of frequencies under `group`."""

    group: Group = eqx.field(static=True, kw_only=True)

    @property
    def orbits(self) -> Orbits:
        every = orbits_of(as_grid(self.domain), self.group, self.band)
        return every if self.beyond else every.within_band

    @property
    def modes(self) -> FourierModes:
        return self.orbits.by_coordinate

    @property
    def size(self) -> int:
        return self.orbits.size

    @property
    def weights(self) -> np.ndarray:
        return np.ones(len(self.orbits))

    @property
    def padding(self) -> np.ndarray:
        return self.orbits.padding

    def analyse(self, functions: Array) -> Array:
        coordinates = self.orbits.analyse(jnp.moveaxis(functions, 0, -2)).swapaxes(1, 2)
        return coordinates.reshape(len(coordinates), -1, functions.shape[-1])

    def values(self, coordinates: Array) -> Array:
        return jnp.moveaxis(self.orbits.synthesise(coordinates.swapaxes(1, 2)), -2, 0)

    def variance(self, covariances: Array) -> Array:
        return self._waves.variance(covariances)

    def matrices(self, covariances: Array) -> Array:
        return self._waves.matrices(covariances)

    def packed(
        self, covariance: CovarianceOperator, tiles: Array, finish: Finish
    ) -> PackedMatrices:
        averaged, count, order = _averaged(covariance), covariance.count, self.group.order
        evaluate = averaged.plain.evaluator(averaged.placed_copies())

        def tile(rows: Array) -> Array:
            offsets = np.repeat(count * np.arange(order), len(rows))
            forms = [
                evaluate(Triangle(count, jnp.tile(rows, order), offsets, g * count))
                for g in range(len(averaged.column_elements))
            ]
            blocks = self._by_orbit(averaged, forms, order * len(rows), count + 1)
            return finish(pack_blocks(blocks.reshape(*blocks.shape[:3], len(rows), -1), rows))

        return PackedMatrices(map_tiles(tile, tiles))

    def own(self, covariance: CovarianceOperator) -> Array:
        averaged = _averaged(covariance)
        each = averaged.map_functions(lambda x: self._prior(averaged, x).swapaxes(0, 1))
        return each.swapaxes(0, 1)

    def view(self, covariance: CovarianceOperator, cross: CrossCovariance) -> View:
        assert isinstance(cross, AveragedCross)
        averaged, rows = _averaged(covariance), covariance.count * self.size
        if not self._on_own_grid(covariance, cross):
            return self._on_other_grid(covariance, cross)
        values = self._by_orbit(
            averaged, cross.forms, self.group.order * averaged.count, cross.count
        )
        values = values.reshape(*values.shape[:3], averaged.count, cross.count)
        between = values.transpose(0, 3, 1, 4, 2).reshape(-1, rows, cross.count, self.size)
        for term, groups, new in covariance.shared:
            if new is not None:
                shared = self.shared(covariance, term, groups[:, None] == new)
                between += shared.reshape(between.shape)
        complete = self.complete
        assert isinstance(complete, ModeOrbits)
        return View(between, self, complete._prior(averaged, cross))

    def _on_other_grid(self, covariance: CovarianceOperator, cross: AveragedCross) -> View:
        """A block correlates with each finer wave that aliases onto it, in each image."""
        averaged = _averaged(covariance)
        orbits, torus, (by_row, by_column) = self.orbits, on_grid(averaged).torus, averaged.weights
        waves, terms = aliases_of(self.modes, torus, as_grid(cross.domain)).waves, list[Array]()
        for form, weight in zip(cross.forms, by_column, strict=True):
            parts = waves.blocks(form.spectrum(), form.torus)
            parts = spread(parts, len(by_row) * averaged.count, cross.count)
            if not terms:  # no symmetry averages a residual, so it joins the identity's term
                shared = self._shared_with_new(covariance, waves) / (by_row[0] * weight)
                parts = parts.at[:, :1, : averaged.count].add(shared)
            shape = orbits.index.size, -1, parts.shape[1], len(by_row), averaged.count, cross.count
            terms.append(
                weight * orbits.covariances(jnp.moveaxis(parts.reshape(shape), 1, -1), by_row)
            )
        between = jnp.einsum("goabijq->oiajgbq", jnp.stack(terms))
        each = [(x, _alias_waves(orbits, torus, x.domain)) for x in cross.moved[: len(terms)]]

        def of_block(block: Array) -> Array:
            return jnp.concatenate([moved.restore(own(block), 1) for moved, own in each])

        between = between.reshape(len(orbits), averaged.count * self.size, cross.count, -1)
        return View(between, _WavesByBlock(cross.domain, of_block))

    def _prior(self, averaged: Averaged, cross: AveragedCross) -> Array:
        values = self._by_orbit(averaged, cross.own, 1, self.group.order * cross.count)
        return jnp.moveaxis(values, -1, 1)

    def _by_orbit(self, averaged: Averaged, forms: Sequence[Form], *tile: int) -> Array:
        """The double mean for each pair of functions, `(blocks, size, size, pairs)`.

        Args:
            forms: One for each of `column_elements`, whose `tile` has the pairs for each element.
        """
        (by_row, by_column), orbits, terms = averaged.weights, self.orbits, []
        for form in forms:
            parts = spread(on_grid(averaged).by_mode(form, self.modes), *tile)
            terms.append(
                orbits.covariances(parts.reshape(*parts.shape[:2], len(by_row), -1), by_row)
            )
        if len(terms) == 1:
            return terms[0]
        return jnp.einsum("g,gocb,goabi->oaci", by_column, orbits.actions, jnp.stack(terms))

    @property
    def _waves(self) -> Waves:
        grid = as_grid(self.domain)
        return _WavesByBlock(grid, _alias_waves(self.orbits, grid.torus, grid, add_up=True))


class _WavesByBlock(Waves):
    """`of_block(number)` is `(waves, points)`. All at once would be quadratic in the points."""

    of_block: Callable[[Array], Array] = eqx.field(static=True)

    def values(self, coordinates: Array) -> Array:
        values = self._sum(lambda x, wave: wave.T @ x, coordinates)
        return values.reshape(len(values), *self.domain.shape, -1)

    def variance(self, covariances: Array) -> Array:
        def term(covariance: Array, wave: Array) -> Array:
            # A loop, as on large jobs JAX 0.10 crashes where it fuses this sum with the product.
            rows = (covariance @ wave).swapaxes(0, 1)
            start = jnp.zeros(rows.shape[1:], rows.dtype)
            return jax.lax.scan(lambda total, x: (total + x[0] * x[1], None), start, (wave, rows))[
                0
            ]

        return self._sum(term, covariances).reshape(-1, *self.domain.shape)

    def matrices(self, covariances: Array) -> Array:
        table = jax.vmap(self.of_block)(jnp.arange(len(covariances)))
        return jnp.einsum("oax,ojay->jxy", table, covariances @ table[:, None])

    def _sum(self, term: Callable[[Array, Array], Array], blocks: Array) -> Array:
        def add(total: Array, item: tuple) -> tuple[Array, None]:
            return total + term(item[1], self.of_block(item[0])), None

        shape = jax.eval_shape(lambda: term(blocks[0], self.of_block(jnp.array(0))))
        start = jnp.zeros(shape.shape, shape.dtype)
        return jax.lax.scan(jax.checkpoint(add), start, (np.arange(len(blocks)), blocks))[0]


def _alias_waves(
    orbits: Orbits, torus: Torus, grid: Grid, add_up: bool = False
) -> Callable[[Array], Array]:
    """For a block, the waves of `torus` that alias onto each coordinate, at the points of `grid`.

    With `add_up`, there is one for each coordinate: their sum.
    """
    tables, rows = [], []
    for each in aliases_of(orbits.by_coordinate, torus, grid).axes:
        table, row = each.distinct_rows()
        tables.append(jnp.asarray(table.sum(1, keepdims=True) if add_up else table))
        rows.append(jnp.asarray(row.reshape(orbits.index.shape)))

    def waves(block: Array) -> Array:
        product = jnp.asarray(orbits.wave_phase)[block, :, None, None]
        for table, row in zip(tables, rows, strict=True):
            product = product[:, :, None, :, None] * table[row[block]][:, None, :, None]
            product = product.reshape(orbits.size, product.shape[1] * product.shape[2], -1)
        return product.real.reshape(-1, grid.size)

    return waves


def _averaged(covariance: CovarianceOperator) -> Averaged:
    assert isinstance(covariance.without_residual, Averaged)
    return covariance.without_residual
