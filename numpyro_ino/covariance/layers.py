"""The covariance of a kernel's layers, which pass it on tile by tile."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.expansions import Expansion
from numpyro_ino.covariance.forms import Features, Form, Lags, correlation_of, level_of
from numpyro_ino.covariance.operator import CovarianceOperator, CrossCovariance, Given
from numpyro_ino.covariance.pairs import Diagonal, Matched, Pairs, Rectangle
from numpyro_ino.covariance.patches import Locations, Patches
from numpyro_ino.covariance.structure import Deviation, Layers, Separability, Structure
from numpyro_ino.covariance.tiles import (
    at_each_node,
    by_function,
    by_pair,
    map_tiles,
    spread,
    tile_size,
    weighted_sum,
)
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.domains.space import Nodes, Space
from numpyro_ino.domains.spectral.torus import Torus, as_torus
from numpyro_ino.memory import split_evenly

# Some outputs: a vector of functions, and one of points for each axis.
Index = tuple[Array, ...]


class LayerOperator(CovarianceOperator):
    """The inputs may lie on any domain. A subclass reads the outputs, on a grid or on a mesh."""

    given: Given

    @property
    @abstractmethod
    def _refined_space(self) -> Space:
        """`space`, before the kernel's structure is known."""

    @abstractmethod
    def between(self, form: Form, rows: Domain, columns: Domain) -> Array:
        """The outputs' covariance between the nodes of two domains, `(rows, columns, *tile)`."""

    @abstractmethod
    def variance(self, form: Form, domain: Domain) -> Array:
        """The diagonal of `between`, `(*domain.shape, *tile)`."""

    @abstractmethod
    def matched(self, form: Form, rows: Any, columns: Any) -> Array:
        """As `variance`, between two of an action's `moved` copies of each node."""

    @abstractmethod
    def form_of(self, residual: Deviation) -> Form:
        """A residual's covariance, as a tile of one pair."""

    @abstractmethod
    def entries_at(self, rows: Index, columns: Index | None = None) -> Array:
        """`entries`, for an index into each axis."""

    @abstractmethod
    def matched_entries_at(self, rows: Index, columns: Index | None = None) -> Array:
        """The diagonal of `entries_at`."""

    @abstractmethod
    def _at(self, *indices: Index) -> Callable[[Pairs], Array]:
        """The covariance for any pairs of these locations in `space`, which are taken in turn."""

    def _images(self, rows: Index) -> Iterator[tuple[int, Index]]:
        """The locations in `space` whose sum gives these outputs, each with its sign."""
        yield 1, rows

    def like_own(self, domain: Domain) -> Domain:
        """`domain`, with the boundary that the layers see: a padded grid has no mirror images."""
        if not isinstance(self.given.domain, Grid):
            return domain
        axes = zip(as_grid(domain).axes, self.grid.boundary, strict=True)
        return Grid.from_axes([replace(axis, boundary=boundary) for axis, boundary in axes])

    @property
    def plain(self) -> Self:
        return self

    def changed(self, **given: Any) -> Self:
        return replace(self, given=replace(self.given, **given))

    def for_channel_set(self, index: Array) -> Self:
        kernel = self.given.kernel
        return self.changed(kernel=kernel.for_channel(index)) if kernel.own_channels else self

    @property
    def structure(self) -> Structure:
        space = self._from_inputs(self._refined_space)
        return checked_structure(self.given.kernel, self.inputs.shape[-1], space, self.domain)

    @property
    def pair_size(self) -> int:
        structure, spaces = self.structure, (self.input_space, self.space)
        general = structure.separability is Separability.GENERAL
        if structure.costly or (general and not structure.stationary):
            return max(space.size for space in spaces) ** 2
        return max(math.prod(space.lag_shape) for space in spaces)

    @property
    def space(self) -> Space:
        """Where the last layers are evaluated."""
        return self._as_symmetric_as_known(self._refined_space)

    @property
    def input_space(self) -> Space:
        """Where the first layers are evaluated."""
        return self._as_symmetric_as_known(self._from_inputs(self.space))

    def diagonal(self) -> Array:
        return self.map_diagonal(lambda form: self.variance(form, self.domain))

    def matrix(self, others: Array | None = None, on: Domain | None = None) -> Array:
        """It may be `on` other nodes of the same domain."""
        inputs = self.inputs if others is None else jnp.concatenate([self.inputs, others])
        first, domain = 0 if others is None else self.count, on or self.domain
        width, evaluate = len(inputs) - first, self.evaluator(self.place(inputs, self.inputs_on))

        def tile(rows: Array) -> Array:
            form = evaluate(Rectangle(rows, slice(first, None)))
            return by_pair(self.between(form, domain, domain), len(rows), width)

        most = tile_size() // (max(self.pair_size, domain.size**2) * width)
        rows = max(d for d in range(1, max(most, 1) + 1) if self.count % d == 0)
        values = map_tiles(tile, np.arange(self.count).reshape(-1, rows))
        return values.reshape(self.count, domain.size, width, domain.size)

    def matrix_of(self, form: Form, rows: Domain, columns: Domain | None = None) -> Array:
        """`between`, for a tile of one pair. By default the `columns` are the `rows`."""
        return self.between(form, self.like_own(rows), self.like_own(columns or rows))[..., 0, 0]

    def cross(self, inputs: Array, input_domain: Domain, domain: Domain) -> "LayerCross":
        return LayerCross(self, inputs, input_domain, domain)

    def entries(self, rows: Array, columns: Array | None = None) -> Array:
        return self.entries_at(self.locate(rows), None if columns is None else self.locate(columns))

    def diagonal_entries(self, rows: Array) -> Array:
        return jnp.maximum(self.matched_entries_at(self.locate(rows)), 0)

    def entries_against(
        self, rows: Array, columns: Array
    ) -> Callable[[Array], tuple[Array, Array]]:
        return self.sums_against([self.locate(rows)], [self.locate(columns)], np.ones((1, 1)))

    def sums_against(
        self, rows: Sequence[Index], columns: Sequence[Index], weights: Any
    ) -> Callable[[Array], tuple[Array, Array]]:
        """`entries_against`, for sums over some copies of the `rows` and of the `columns`.

        The first layers see each location once, however many terms and calls follow.

        Args:
            columns: Their first copies correspond to those of the `rows`.
            weights: `(copies of the rows, copies of the columns)`.
        """
        lefts = [next(self._images(x))[1] for x in rows]
        signs, rights = zip(*(image for x in columns for image in self._images(x)), strict=True)
        evaluate, images = self._at(*lefts, *rights), len(rights) // len(columns)
        weights = jnp.repeat(weights, images, 1) * np.array(signs)
        height, width = len(rows[0][0]), len(columns[0][0])

        def row(copy: Array) -> Array | slice:
            return slice(height) if len(rows) == 1 else copy * height + jnp.arange(height)

        def column(copy: Array, at: Array) -> Array:
            return len(rows) * height + copy * width + at

        def own(h: Array, g: Array) -> Array:
            sides = (column(copy, jnp.arange(width)) for copy in (h * images, g))
            return jnp.broadcast_to(evaluate(Matched(*sides))[0], width)

        def against(at: Array) -> tuple[Array, Array]:
            def term(h: Array, g: Array) -> Array:
                return spread(evaluate(Rectangle(row(h), column(g, at))), height, len(at))

            return weighted_sum(term, weights), variance[at]

        variance = jnp.maximum(weighted_sum(own, weights), 0)
        return against

    def separable_factors(self, columns: int | None = None) -> tuple[Array, Form]:
        """G may have only its first `columns`."""
        count, columns = self.count, columns or self.count
        evaluate = self.evaluator(self.place(self.inputs, self.inputs_on))

        def levels(rows: Array) -> Array:
            return spread(level_of(evaluate(Rectangle(rows, slice(columns)))), len(rows), columns)

        tiles, size = split_evenly(count, tile_size() // (self.pair_size * columns))
        rows = np.minimum(np.arange(tiles * size), count - 1).reshape(tiles, size)
        correlation = correlation_of(evaluate(Diagonal(count)))
        return map_tiles(levels, rows).reshape(-1, columns)[:count], correlation

    def place(self, inputs: Array, domain: Domain) -> Array:
        """`inputs` on `domain`, at the points of `input_space`."""
        own, space = self.inputs_on, self.input_space
        if not isinstance(space, Torus):
            return domain.interpolate(jnp.asarray(inputs), own)
        return as_grid(own).place_on_torus(jnp.asarray(inputs), as_grid(domain), space)

    def evaluator(self, placed: Array) -> Callable[[Pairs], Form]:
        """The outputs' covariance for any pairs of these inputs, which come from `place`."""
        diagonal = inputs_form(placed, self.input_space, Diagonal(len(placed)))
        through_layers = self.given.kernel.bind(diagonal)
        return lambda pairs: through_layers(replace(diagonal, pairs=pairs))

    def locate(self, rows: Array) -> Index:
        """From flat indices."""
        return tuple(jnp.unravel_index(rows, (self.count, *self.domain.shape)))

    def map_diagonal(self, read: Callable[[Form], Array]) -> Array:
        """Stack the variances that `read` takes from each function's covariance with itself."""

        def one(inputs: Array) -> Array:
            evaluate = self.evaluator(self.place(inputs[None], self.inputs_on))
            return read(evaluate(Diagonal(1)))[..., 0, 0]

        batch = max(1, tile_size() // self.pair_size)
        return jnp.maximum(jax.lax.map(one, self.inputs, batch_size=batch), 0)

    def _at_locations(self, locations: Locations) -> Callable[[Pairs], Array]:
        """The covariance for any pairs of these `locations`."""
        patches = Patches.of(locations, Diagonal(len(locations.index[0])))
        through_layers = self.given.kernel.bind(patches)

        def evaluate(pairs: Pairs) -> Array:
            form = through_layers(replace(patches, pairs=pairs)).materialize()
            assert isinstance(form, Lags)
            return form.values[(0,) * form.space.ndim]

        return evaluate

    def _as_symmetric_as_known(self, space: Space) -> Space:
        lopsided = isinstance(space, Torus) and not self.structure.symmetric
        return replace(as_torus(space), even=(False,) * space.ndim) if lopsided else space

    def _from_inputs(self, space: Space) -> Space:
        """The space on which the layers start, if they end on this one."""
        if self.given.input_domain is None:
            return space
        return replace(space_of(self.given.input_domain), target=space)


class LayerCross(CrossCovariance):
    """That of a `LayerOperator`.

    Attributes:
        form, own: The tiles of the training functions with the new ones, and of each of those with
            itself.
    """

    def __init__(
        self, training: LayerOperator, inputs: Array, input_domain: Domain, domain: Domain
    ) -> None:
        self.domain, self.count, self._training = training.like_own(domain), len(inputs), training
        both = (
            training.place(training.inputs, training.inputs_on),
            training.place(inputs, input_domain),
        )
        self._evaluate, new = training.evaluator(jnp.concatenate(both)), slice(training.count, None)
        self.form = self._evaluate(Rectangle(slice(training.count), new))
        self.own = self._evaluate(Diagonal(self.count, training.count))
        self._among = Rectangle(new, new)

    def matrix(self) -> Array:
        values = self._training.between(self.form, self._training.domain, self.domain)
        return by_pair(values, self._training.count, self.count)

    def prior_between(self, joint: bool) -> Array:
        form, domain, count = self._evaluate(self._among), self.domain, self.count
        if joint:
            return by_pair(self._training.between(form, domain, domain), count, count)
        return at_each_node(self._training.variance(form, domain), count)

    def prior_matrices(self) -> Array:
        return by_function(self._training.between(self.own, self.domain, self.domain), self.count)

    def prior_variance(self) -> Array:
        return by_function(self._training.variance(self.own, self.domain), self.count)

    def separable_factors(self) -> tuple[Array, Form]:
        levels = spread(level_of(self.form), self._training.count, self.count)
        return levels, correlation_of(self.form)

    def own_levels(self) -> Array:
        """The diagonal of `prior_levels`."""
        return spread(level_of(self.own), 1, self.count)[0]

    def prior_levels(self) -> Array:
        return spread(level_of(self._evaluate(self._among)), self.count, self.count)


def space_of(domain: Domain) -> Space:
    """Where layers act on the functions of `domain`."""
    return Nodes.of(domain) if isinstance(domain, Mesh) else as_grid(domain).torus


def inputs_form(functions: Array, space: Space, pairs: Pairs) -> Form:
    """The covariance of `functions` `(n, *space.shape, channels)`: the mean over channels."""
    if isinstance(space, Torus):
        return Features.of(functions, space, pairs)
    return Expansion.of(functions, space, pairs)


def checked_structure(kernel: Layers, channels: int, space: Space, domain: Domain) -> Structure:
    """The structure of `kernel` from inputs on `space` to outputs on `domain`, if it is valid."""
    structure = kernel.output_structure(channels, space)
    if isinstance(domain, Grid) and "dirichlet" in domain.boundary and kernel.ends_in_pool:
        raise ValueError(
            f"{kernel} has a last branch that MaternPool makes constant in space, and between "
            "Dirichlet walls a constant is zero. End that branch with MaternIntegral."
        )
    return structure
