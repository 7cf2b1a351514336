"""The covariance of an operator B that is averaged over a group: A[f] = mean of g B[g⁻¹ f].

It is a double mean of B's covariance, over an element for the rows and one for the columns. Where
B's prior treats all elements alike, the mean over the rows is enough.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.forms import Form, Full, Lags
from numpyro_ino.covariance.operator import (
    CovarianceOperator,
    CrossCovariance,
    map_tiles,
    spread,
    tile_size,
)
from numpyro_ino.covariance.outputs import Moved, between, matched
from numpyro_ino.covariance.pairs import Matched, Rectangle, Triangle
from numpyro_ino.covariance.structure import Separability, Structure
from numpyro_ino.domains.action import Action, first_points_on_walls
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.domains.spectral.modes import FourierModes
from numpyro_ino.domains.spectral.orbits import Orbits
from numpyro_ino.domains.symmetry import Element, Group
from numpyro_ino.linalg.packing import PackedMatrices, pack_blocks


class EquivariantOperator(CovarianceOperator):
    """`kernel` is B's. The residual is each function's own, and is not averaged.

    Attributes:
        invariant: Whether B's prior is unchanged by the group, on a grid that is too.
        channel: The output channel whose signs it takes, if those differ between channels.
    """

    group: Group = eqx.field(static=True, kw_only=True)
    invariant: bool = eqx.field(static=True, kw_only=True)
    channel: Array | None = eqx.field(default=None, kw_only=True)

    @property
    def structure(self) -> Structure:
        self.on_outputs.check(self.group)
        self.on_inputs.check(self.group)
        self.group.check_channels("inputs", self.inputs.shape[-1])
        return replace(super().structure, separability=Separability.GENERAL, group=self.group)

    @property
    def on_outputs(self) -> Action:
        return Action.on(self.domain, self.group.walls)

    @property
    def on_inputs(self) -> Action:
        return Action.on(self.inputs_on, self.group.input_walls)

    @property
    def column_elements(self) -> tuple[Element, ...]:
        """The elements over which the columns are averaged: all, or the identity alone."""
        grid, refinement = self.on_inputs.grid, self.refinement or (1,) * self.domain.ndim
        lopsided = set(first_points_on_walls(self.group, grid)) - set(self.group.input_walls)
        uneven = refinement and any(refinement[a] != refinement[b] for a, b in self.group.swaps)
        return self.group.elements[: 1 if self.invariant and not (lopsided or uneven) else None]

    @property
    def terms(self) -> int:
        return self.group.order * len(self.column_elements)

    @property
    def weights(self) -> tuple[Any, Any]:
        """Each element's sign over their number, for the rows and for the columns."""
        table, count = self.group.output_signs, len(self.column_elements)
        signs = table[0] if self.channel is None else jnp.asarray(table)[self.channel]
        return signs / len(signs), signs[:count] / count

    def for_channel_set(self, index: Array) -> "EquivariantOperator":
        return self if len(self.group.output_signs) == 1 else replace(self, channel=index)

    def diagonal(self) -> Array:
        return self._map_functions(lambda own: own.prior_variance())

    def matrix(self, others: Array | None = None) -> Array:
        rows = self._copies(self.inputs, self.group.elements)
        columns = self._copies(self.inputs if others is None else others, self.column_elements)
        sources, closed = self._sources, self.on_outputs.closed_grid

        def term(h: Array, g: Array) -> Array:
            values = self._plain(rows[h]).matrix_on(closed, columns[g])
            return values[:, sources[h]][..., sources[g]]

        values = self._mean(term)
        if self.residual is None or others is not None:
            return values
        return values + jnp.eye(self.count)[:, None, :, None] * self.residual_matrix()[:, None]

    def cross(self, inputs: Array, input_domain: Domain, domain: Domain) -> "EquivariantCross":
        return EquivariantCross(self, inputs, as_grid(input_domain), self._like_own(domain))

    def entries(self, rows: Array, columns: Array | None = None) -> Array:
        columns = rows if columns is None else columns
        values = self._mean_of_entries(CovarianceOperator.entries_at, rows, columns)
        return values + self._residual_entries(rows[:, None], columns)

    def diagonal_entries(self, rows: Array) -> Array:
        values = self._mean_of_entries(CovarianceOperator.matched_entries_at, rows, rows)
        return jnp.maximum(values + self._residual_entries(rows, rows), 0)

    def magnitudes(self, rows: Array) -> Array:
        """B's own variance, of which the mean over the group may cancel nearly all."""
        return self._plain(self.inputs).diagonal_entries(rows) / self.group.order

    def orbit_blocks(self, orbits: Orbits, padding: Array) -> PackedMatrices:
        """Where B is stationary, the covariance of each block of `orbits`, of order n·size.

        Args:
            padding: The variance to give the coordinates that are padding.
        """
        count, order = self.count, self.group.order
        evaluate = self._plain(self.inputs)._evaluator(self._features(self.placed_copies()))
        own = self.residual_by_orbit(orbits) + padding * _diagonal_matrices(orbits.padding * 1.0)

        def tile(rows: Array) -> Array:
            offsets = np.repeat(count * np.arange(order), len(rows))
            forms = [
                evaluate(Triangle(count, jnp.tile(rows, order), offsets, g * count))
                for g in range(len(self.column_elements))
            ]
            blocks = self.by_orbit(forms, orbits, order * len(rows), count + 1)
            blocks = blocks.reshape(*own.shape, len(rows), count + 1)
            functions = jnp.arange(count)
            same = Triangle(count, rows).combine(jnp.equal, functions, functions)
            return pack_blocks(blocks + own[..., None, None] * same, rows)

        return PackedMatrices(map_tiles(tile, self.block_tiles()))

    def orbit_diagonals(self, orbits: Orbits) -> Array:
        """Each function's covariance with itself in each block, `(n, blocks, size, size)`."""
        return self._map_functions(lambda own: own.prior_orbit_blocks(orbits))

    def residual_by_orbit(self, orbits: Orbits) -> Array:
        """The residual's covariance in each block, `(blocks, size, size)`; or zeros."""
        variances = self.residual_by_mode(orbits.by_coordinate).reshape(orbits.index.shape)
        return _diagonal_matrices(variances * ~orbits.padding)

    def by_orbit(self, forms: list[Form], orbits: Orbits, *tile: int) -> Array:
        """The double mean for each pair of functions, `(blocks, size, size, pairs)`.

        Args:
            forms: One for each of `column_elements`, whose `tile` has the pairs for each element.
        """
        by_row, by_column = self.weights
        terms = []
        for form in forms:
            parts = spread(self._by_mode(form, orbits.by_coordinate), *tile)
            parts = parts.reshape(*parts.shape[:2], len(by_row), -1)
            terms.append(orbits.covariances(parts, by_row))
        if len(terms) == 1:
            return terms[0]
        return jnp.einsum("g,gocb,goabi->oaci", by_column, orbits.actions, jnp.stack(terms))

    def placed_copies(self, inputs: Array | None = None, grid: Grid | None = None) -> Array:
        """g⁻¹ f on the torus, for each element and then each of these inputs; or of its own."""
        if inputs is None or grid in (None, self.inputs_on):
            copies = self._copies(self.inputs if inputs is None else inputs, self.group.elements)
            return self._place(jnp.concatenate(copies), self.inputs_on)
        assert grid is not None
        moved = (
            self.on_inputs.move(g.inverse, inputs * self._signs(g), grid)
            for g in self.group.elements
        )
        return jnp.concatenate([self._place(*each) for each in moved])

    def _copies(self, inputs: Array, elements: tuple[Element, ...]) -> Array:
        """g⁻¹ f for each of the `elements`, along a new first axis."""
        inputs = self.on_inputs.without_walls(jnp.asarray(inputs))
        return jnp.stack(
            [self.on_inputs.apply(g.inverse, inputs) * self._signs(g) for g in elements]
        )

    def _signs(self, element: Element) -> Array:
        return jnp.asarray(self.group.input_signs(element, self.inputs.shape[-1]), float)

    def _plain(self, inputs: Array) -> CovarianceOperator:
        """B's covariance on some inputs."""
        return CovarianceOperator(
            self.kernel, inputs, self.domain, self.refinement, None, self.input_domain
        )

    @property
    def _sources(self) -> Array:
        return jnp.asarray(np.stack([self.on_outputs.sources(g) for g in self.group.elements]))

    def _mean(self, term: Any) -> Array:
        """The weighted sum of `term(h, g)`. Only one is held at a time, for derivatives too."""
        weights = jnp.outer(*self.weights)
        pairs = np.indices(weights.shape).reshape(2, -1)

        def add(total: Array, item: tuple) -> tuple[Array, None]:
            return total + item[0] * jax.checkpoint(term, prevent_cse=False)(*item[1:]), None

        shape = jax.eval_shape(term, *pairs[:, 0])
        return jax.lax.scan(add, jnp.zeros(shape.shape, shape.dtype), (weights.ravel(), *pairs))[0]

    def _mean_of_entries(self, read: Any, rows: Array, columns: Array) -> Array:
        copies, closed = self._copies(self.inputs, self.group.elements), self.on_outputs.closed_grid
        plain = self._plain(jnp.concatenate(copies))

        def moved(flat: Array, g: Array) -> tuple[Array, ...]:
            function, node = jnp.divmod(flat, self.domain.size)
            return g * self.count + function, *jnp.unravel_index(
                self._sources[g, node], closed.shape
            )

        return self._mean(lambda h, g: read(plain, moved(rows, h), moved(columns, g)))

    def _residual_entries(self, rows: Array, columns: Array) -> Array | float:
        if self.residual is None:
            return 0.0
        (i, x), (j, y) = (jnp.divmod(flat, self.domain.size) for flat in (rows, columns))
        return (i == j) * self.residual_matrix()[x, y]

    def _map_functions(self, read: Any) -> Array:
        def one(inputs: Array) -> Array:
            return read(
                self.with_inputs(inputs[None]).cross(inputs[None], self.inputs_on, self.domain)
            )[0]

        batch = max(1, tile_size() // (self.pair_size * self.terms))
        return jax.lax.map(one, jnp.asarray(self.inputs), batch_size=batch)


class EquivariantCross(CrossCovariance):
    """That of new functions, whose grids need not have the symmetries."""

    def __init__(
        self, training: EquivariantOperator, inputs: Array, input_grid: Grid, grid: Grid
    ) -> None:
        self.domain, self.count, self._averaged = grid, len(inputs), training
        both = [training.placed_copies(), training.placed_copies(jnp.asarray(inputs), input_grid)]
        evaluate = training._plain(inputs)._evaluator(training._features(jnp.concatenate(both)))
        first, order = len(both[0]), training.group.order
        new = [first + g * self.count + np.arange(self.count) for g in range(order)]
        new = new[: len(training.column_elements)]
        self._crosses = [evaluate(Rectangle(slice(first), slice(x[0], x[-1] + 1))) for x in new]
        self._diagonals = [evaluate(Matched(slice(first, None), np.tile(x, order))) for x in new]

    @property
    def images(self) -> list[Moved]:
        """For each element, where B is evaluated to give outputs on `domain`."""
        action, elements = self._averaged.on_outputs, self._averaged.group.elements
        return [Moved(g, action.image(g, self.domain)) for g in elements]

    def matrix(self) -> Array:
        training = self._averaged
        (by_row, by_column), closed = training.weights, training.on_outputs.closed_grid
        total = jnp.zeros(())
        for form, image, weight in zip(self._crosses, self.images, by_column, strict=False):
            values = spread(
                between(form, closed, image.grid), len(by_row) * training.count, self.count
            )
            values = values.reshape(closed.size, -1, len(by_row), training.count, self.count)
            values = values[training._sources, :, np.arange(len(by_row))[:, None]]
            total += weight * image.restore(jnp.tensordot(by_row, values, 1), 1)
        return total.transpose(2, 0, 3, 1)

    def orbit_blocks(self, orbits: Orbits) -> Array:
        """On the training grid, `(blocks, n·size, count, size)`."""
        training = self._averaged
        values = training.by_orbit(
            self._crosses, orbits, training.group.order * training.count, self.count
        )
        values = values.reshape(*values.shape[:3], training.count, self.count)
        return values.transpose(0, 3, 1, 4, 2).reshape(len(orbits), -1, self.count, orbits.size)

    def alias_blocks(self, orbits: Orbits, waves: FourierModes) -> Array:
        """Against the `waves` that alias onto each coordinate, in each of `images` that counts.

        Returns:
            `(blocks, n·size, count, images·size·aliases)`.
        """
        training, terms = self._averaged, []
        by_row, by_column = training.weights
        for form, weight in zip(self._crosses, by_column, strict=True):
            parts = waves.blocks(form.spectrum(), form.torus)
            parts = spread(parts, len(by_row) * training.count, self.count)
            shape = orbits.index.size, -1, parts.shape[1], len(by_row), training.count, self.count
            terms.append(
                weight * orbits.covariances(jnp.moveaxis(parts.reshape(shape), 1, -1), by_row)
            )
        values = jnp.einsum("goabijq->oiajgbq", jnp.stack(terms))
        return values.reshape(len(orbits), training.count * orbits.size, self.count, -1)

    def prior_matrices(self) -> Array:
        total = self._averaged.residual_matrix(self.domain)[..., None, None]
        for weight, form, rows, columns in self._own_terms():
            values = between(form, rows.grid, columns.grid)
            total += weight * columns.restore(rows.restore(values, 0), 1)
        return self._by_function(total)

    def prior_variance(self) -> Array:
        total = self._averaged.residual_variance(self.domain)[..., None, None]
        for weight, form, rows, columns in self._own_terms():
            total += weight * matched(form, rows, columns)
        return jnp.maximum(self._by_function(total), 0)

    def prior_orbit_blocks(self, orbits: Orbits) -> Array:
        """Each new function's covariance in each block, `(count, blocks, size, size)`."""
        training = self._averaged
        values = training.by_orbit(self._diagonals, orbits, 1, training.group.order * self.count)
        return jnp.moveaxis(values, -1, 0) + training.residual_by_orbit(orbits)

    def _own_terms(self) -> Iterator[tuple[Array, Form, Moved, Moved]]:
        """Each term of the double mean for the new functions' covariance with themselves."""
        (by_row, by_column), images = self._averaged.weights, self.images
        for form, columns, weight in zip(self._diagonals, images, by_column, strict=False):
            form = form if isinstance(form, Lags) else form.full()
            values = spread(form.values, 1, len(images) * self.count)
            for h, part in enumerate(jnp.split(values, len(images), -1)):
                kind = Lags if isinstance(form, Lags) else Full
                yield weight * by_row[h], kind(form.torus, form.pairs, part), images[h], columns


def _diagonal_matrices(diagonals: Any) -> Array:
    return diagonals[..., None] * jnp.eye(diagonals.shape[-1])
