"""The covariance of an operator B that is averaged over a group: A[f] = mean of g B[g⁻¹ f].

It is a double mean of B's covariance, over an element for the rows and one for the columns. Where
B's prior treats all elements alike, the mean over the rows is enough.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.forms import Form, correlation_of, level_of, split_tile
from numpyro_ino.covariance.grid import GridOperator, on_grid
from numpyro_ino.covariance.layers import Index, LayerOperator
from numpyro_ino.covariance.operator import CrossCovariance, Route, Wrapper
from numpyro_ino.covariance.pairs import Matched, Rectangle
from numpyro_ino.covariance.structure import Structure
from numpyro_ino.covariance.tiles import (
    at_each_node,
    by_function,
    by_pair,
    spread,
    tile_size,
    weighted_sum,
)
from numpyro_ino.domains.action import Action
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.symmetry import Element, Group


class Averaged(Wrapper):
    """`inner` is the `LayerOperator` of B.

    Attributes:
        invariant: Whether B's prior is unchanged by the group, on a domain that is too.
        isotropic: Likewise for its layers that integrate, whatever the others are.
        channel: The output channel whose signs it takes, if those differ between channels.
    """

    group: Group = eqx.field(static=True)
    invariant: bool = eqx.field(static=True)
    isotropic: bool = eqx.field(static=True)
    channel: Array | None = None

    @property
    def structure(self) -> Structure:
        self.on_outputs.check(self.group)
        self.on_inputs.check(self.group)
        self.group.check_channels("inputs", self.inputs.shape[-1])
        return replace(self.inner.structure, group=self.group)

    @property
    def on_outputs(self) -> Action:
        return Action.on(self.domain, self.group.walls)

    @property
    def on_inputs(self) -> Action:
        return Action.on(self.inputs_on, self.group.input_walls)

    @property
    def column_elements(self) -> tuple[Element, ...]:
        """The elements over which the columns are averaged: all, or the identity alone."""
        refinement = self.refinement or (1,) * self.domain.ndim
        uneven = len(refinement) > 1 and any(
            refinement[a] != refinement[b] for a, b in self.group.swaps
        )
        alike = self.on_inputs.keeps_layers(self.group) and self.on_outputs.keeps_operators(
            self.group
        )
        return self.group.elements[: 1 if self.invariant and alike and not uneven else None]

    @property
    def terms(self) -> int:
        return self.group.order * len(self.column_elements)

    @property
    def weights(self) -> tuple[Any, Any]:
        """Each element's sign over their number, for the rows and for the columns."""
        table, count = self.group.output_signs, len(self.column_elements)
        signs = table[0] if self.channel is None else jnp.asarray(table)[self.channel]
        return signs / len(signs), signs[:count] / count

    @property
    def sources(self) -> np.ndarray:
        """`Action.sources` for each element, `(order, m)`."""
        return np.stack([self.on_outputs.sources(g) for g in self.group.elements])

    @property
    def images(self) -> np.ndarray:
        return np.stack(list({x.tobytes(): x for x in self.sources}.values()))

    def for_channel_set(self, index: Array) -> Self:
        channel = None if len(self.group.output_signs) == 1 else index
        return replace(self, inner=self.inner.for_channel_set(index), channel=channel)

    def why_not_separable(self) -> str | None:
        if len(self.images) == 1:
            return None
        if self.on_outputs.closed != self.domain:
            return "a mirror takes the grid's first points to a wall where it has none"
        if not self.on_outputs.keeps_operators(self.group):
            return "a mirror keeps the mesh's nodes, but not its cells"
        if not self.isotropic:
            return "a symmetry exchanges axes on which an integral has values of its own"
        return None

    def diagonal(self) -> Array:
        return self.map_functions(lambda own: own.prior_variance())

    def matrix(self, others: Array | None = None) -> Array:
        rows = self._copies(self.inputs, self.group.elements)
        columns = self._copies(self.inputs if others is None else others, self.column_elements)
        sources, closed = jnp.asarray(self.sources), self.on_outputs.closed

        def term(h: Array, g: Array) -> Array:
            values = self.plain.with_inputs(rows[h]).matrix(columns[g], closed)
            return values[:, sources[h]][..., sources[g]]

        return self._mean(term)

    def cross(self, inputs: Array, input_domain: Domain, domain: Domain) -> "AveragedCross":
        return AveragedCross(self, inputs, input_domain, self.plain.like_own(domain))

    def entries(self, rows: Array, columns: Array | None = None) -> Array:
        plain, others = self._on_copies, rows if columns is None else columns
        return self._mean(
            lambda h, g: plain.entries_at(self._moved(rows, h), self._moved(others, g))
        )

    def diagonal_entries(self, rows: Array) -> Array:
        read = self._on_copies.matched_entries_at
        return jnp.maximum(
            self._mean(lambda h, g: read(self._moved(rows, h), self._moved(rows, g))), 0
        )

    def magnitudes(self, rows: Array) -> Array:
        """B's own variance, of which the mean over the group may cancel nearly all."""
        return self.inner.diagonal_entries(rows) / self.group.order

    def entries_against(
        self, rows: Array, columns: Array
    ) -> Callable[[Array], tuple[Array, Array]]:
        """It is symmetric, so the rows may have the fewer terms. The columns need them all."""
        by_column, by_row = self.weights
        left = [self._moved(rows, g) for g in range(len(by_row))]
        right = [self._moved(columns, g) for g in range(len(by_column))]
        return self._on_copies.sums_against(left, right, jnp.outer(by_row, by_column))

    def separable_factors(self) -> tuple[Array, Form]:
        columns = len(self.column_elements)
        levels, correlation = self._on_copies.separable_factors(columns * self.count)
        return self.by_image(jnp.split(levels, columns, 1)), correlation

    def by_image(self, levels: list[Array]) -> Array:
        """G between the `images`, from B's for each of `column_elements`, `(order·n, count)`.

        As the group leaves A unchanged, a term depends on its two elements only through how one
        moves the nodes relative to the other.
        """

        def relative(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
            return np.array([[hash(np.argsort(b)[a].tobytes()) for b in columns] for a in rows])

        sources, images = self.sources, self.images
        same = relative(images, images)[..., None, None] == relative(
            sources, sources[: len(levels)]
        )
        terms = jnp.stack(levels).reshape(len(levels), len(sources), -1, levels[0].shape[1])
        values = jnp.einsum("pqhg,ghij->ipjq", same * jnp.outer(*self.weights), terms)
        return values.reshape(-1, values.shape[2] * len(images))

    def placed_copies(self, inputs: Array | None = None, domain: Domain | None = None) -> Array:
        """g⁻¹ f through `place`, for each element and then each of these inputs; or of its own."""
        if inputs is None or domain in (None, self.inputs_on):
            copies = self._copies(self.inputs if inputs is None else inputs, self.group.elements)
            return self.plain.place(jnp.concatenate(copies), self.inputs_on)
        assert domain is not None
        moved = (
            self.on_inputs.move(g.inverse, inputs * self._signs(g), domain)
            for g in self.group.elements
        )
        return jnp.concatenate([self.plain.place(*each) for each in moved])

    def map_functions(self, read: Callable[["AveragedCross"], Array]) -> Array:
        """Stack what `read` takes from each function's covariance with itself."""

        def one(inputs: Array) -> Array:
            alone = self.with_inputs(inputs[None])
            return read(alone.cross(inputs[None], self.inputs_on, self.domain))[0]

        batch = max(1, tile_size() // (self.pair_size * self.terms))
        return jax.lax.map(one, jnp.asarray(self.inputs), batch_size=batch)

    def _routes(self, count: int) -> Iterator[Route]:
        yield from Wrapper._routes(self, count)
        order, by_row = self.group.order, self.weights[0]

        def by_lag(rows: Array) -> Array:
            moved = zip(*(self._moved(rows, g) for g in range(order)), strict=True)
            values = on_grid(self._on_copies).entries_by_lag(tuple(map(jnp.concatenate, moved)))
            return jnp.einsum("h,g,higj->ij", by_row, by_row, values.reshape((order, count) * 2))

        if isinstance(self.plain, GridOperator) and (route := self.plain.route_by_lag(count)):
            yield Route(order**2 * route.work, order**2 * route.values, by_lag)

    @property
    def _on_copies(self) -> LayerOperator:
        """B's covariance on g⁻¹ f, for each element and then each input."""
        return self.plain.with_inputs(
            jnp.concatenate(self._copies(self.inputs, self.group.elements))
        )

    def _copies(self, inputs: Array, elements: tuple[Element, ...]) -> Array:
        """g⁻¹ f for each of the `elements`, along a new first axis."""
        inputs = self.on_inputs.without_walls(jnp.asarray(inputs))
        return jnp.stack(
            [self.on_inputs.apply(g.inverse, inputs) * self._signs(g) for g in elements]
        )

    def _signs(self, element: Element) -> Array:
        return jnp.asarray(self.group.input_signs(element, self.inputs.shape[-1]), float)

    def _moved(self, rows: Array, element: Array | int) -> Index:
        """Where `_on_copies` has that element's term of these flat `rows`."""
        function, node = jnp.divmod(rows, self.domain.size)
        source = jnp.asarray(self.sources)[element, node]
        return element * self.count + function, *jnp.unravel_index(
            source, self.on_outputs.closed.shape
        )

    def _mean(self, term: Callable[[Array, Array], Array]) -> Array:
        return weighted_sum(term, jnp.outer(*self.weights))


class AveragedCross(CrossCovariance):
    """That of new functions, whose nodes need not have the symmetries.

    Attributes:
        forms, own: For each of `column_elements`, B's tile of every copy of the training functions
            with that copy of the new ones; and of every copy of each new one with that copy of it.
    """

    def __init__(
        self, training: Averaged, inputs: Array, input_domain: Domain, domain: Domain
    ) -> None:
        self.domain, self.count, self._training = domain, len(inputs), training
        both = [training.placed_copies(), training.placed_copies(jnp.asarray(inputs), input_domain)]
        self._evaluate = evaluate = training.plain.evaluator(jnp.concatenate(both))
        first, order = len(both[0]), training.group.order
        starts = first + self.count * np.arange(len(training.column_elements))
        new, copies = slice(first, None), [slice(x, x + self.count) for x in starts.tolist()]
        self.forms = [evaluate(Rectangle(slice(first), x)) for x in copies]
        self.own = [evaluate(Matched(new, np.tile(np.r_[x], order))) for x in copies]
        self._among = [Rectangle(new, x) for x in copies]

    @property
    def moved(self) -> list[Any]:
        """For each element, where B is evaluated to give outputs on `domain`."""
        training = self._training
        return [training.on_outputs.moved(g, self.domain) for g in training.group.elements]

    def matrix(self) -> Array:
        training = self._training
        (by_row, by_column), closed = training.weights, training.on_outputs.closed
        total, order = jnp.zeros(()), len(by_row)
        for form, columns, weight in zip(self.forms, self.moved, by_column, strict=False):
            values = training.plain.between(form, closed, columns.domain)
            values = spread(values, order * training.count, self.count)
            values = values.reshape(closed.size, -1, order, training.count, self.count)
            values = values[training.sources, :, np.arange(order)[:, None]]
            total += weight * columns.restore(jnp.tensordot(by_row, values, 1), 1)
        return total.transpose(2, 0, 3, 1)

    def prior_between(self, joint: bool) -> Array:
        tiles = [self._evaluate(pairs) for pairs in self._among]
        if joint:
            return by_pair(self._sum(tiles, -2, self._between), self.count, self.count)
        return at_each_node(self._sum(tiles, -2, self._training.plain.matched), self.count)

    def prior_matrices(self) -> Array:
        return by_function(self._sum(self.own, -1, self._between), self.count)

    def prior_variance(self) -> Array:
        total = self._sum(self.own, -1, self._training.plain.matched)
        return jnp.maximum(by_function(total, self.count), 0)

    def separable_factors(self) -> tuple[Array, Form]:
        return self._by_image(self.forms, self._training.count), correlation_of(self.forms[0])

    def prior_levels(self) -> Array:
        return self._by_image([self._evaluate(pairs) for pairs in self._among], self.count)

    def _by_image(self, forms: list[Form], functions: int) -> Array:
        rows = self._training.group.order * functions
        return self._training.by_image([spread(level_of(x), rows, self.count) for x in forms])

    def _between(self, form: Form, rows: Any, columns: Any) -> Array:
        values = self._training.plain.between(form, rows.domain, columns.domain)
        return columns.restore(rows.restore(values, 0), 1)

    def _sum(self, forms: list[Form], axis: int, read: Callable[[Form, Any, Any], Array]) -> Array:
        """The double mean of `read`, for tiles that have each element's pairs along this `axis`."""
        (by_row, by_column), moved, total = self._training.weights, self.moved, jnp.zeros(())
        for form, columns, weight in zip(forms, moved, by_column, strict=False):
            for h, part in enumerate(split_tile(form, len(moved), axis)):
                total += weight * by_row[h] * read(part, moved[h], columns)
        return total
