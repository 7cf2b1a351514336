"""The covariance of a kernel on a set of inputs, evaluated lazily and tile by tile."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.expansions import Expansion
from numpyro_ino.covariance.forms import Features, Form, Lags, level_of
from numpyro_ino.covariance.outputs import at_points, between
from numpyro_ino.covariance.pairs import Diagonal, Matched, Pairs, Rectangle, Triangle
from numpyro_ino.covariance.patches import Locations, Patches
from numpyro_ino.covariance.structure import Deviation, Layers, Separability, Structure
from numpyro_ino.device import default_device
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.domains.space import Nodes, Space
from numpyro_ino.domains.spectral.modes import FourierModes
from numpyro_ino.domains.spectral.torus import Torus, as_torus
from numpyro_ino.linalg.packing import PackedMatrices
from numpyro_ino.memory import at_once, split_evenly
from numpyro_ino.pytree import Pytree

# Values per tile. On a CPU a tile's arrays should stay in cache; an accelerator wants them large.
TILE_ENTRIES = {"cpu": 800_000}
ACCELERATOR_TILE_ENTRIES = 64_000_000
# About a dozen of a tile's arrays are alive at a time.
_BYTES_PER_ENTRY = 100

# Some outputs: a vector of functions, and one of points for each axis.
Index = tuple[Array, ...]


def tile_size() -> int:
    """How many values of a covariance to pass through the layers at a time."""
    preferred = TILE_ENTRIES.get(default_device().platform, ACCELERATOR_TILE_ENTRIES)
    return at_once(preferred, _BYTES_PER_ENTRY)


class CovarianceOperator(Pytree):
    """The covariance K of the outputs for n input functions on m nodes. Nothing is stored.

    This is all that a solver sees of a kernel. Any operator gives its `diagonal`, its `matrix` and
    its `cross` covariance with new functions. Its `structure` says whether it also has single
    `entries`, whether it is stationary and so has `blocks`, and whether it has `kronecker_factors`.
    The inputs may lie on any domain. Outputs on a mesh have the subclass `MeshOperator`.

    Attributes:
        inputs: `(n, *domain.shape, channels)`, or on `input_domain` if there is one.
        refinement: How many times finer than `domain` the layers are evaluated, on each axis.
        residual: Each function's own deviation. K includes it, between a function and itself.
        input_domain: That of the inputs, if it is another region than that of the outputs.
    """

    kernel: Layers
    inputs: Array
    domain: Domain = eqx.field(static=True)
    refinement: tuple[int, ...] | None = eqx.field(static=True, default=None)
    residual: Deviation | None = None
    input_domain: Domain | None = eqx.field(static=True, default=None)

    @property
    def count(self) -> int:
        """The number of functions, n."""
        return self.inputs.shape[0]

    @property
    def size(self) -> int:
        """The order of K, n·m."""
        return self.count * self.domain.size

    @property
    def structure(self) -> Structure:
        """What is known of K in advance. It raises if the kernel is invalid on this domain."""
        space = self._from_inputs(self._refined_space)
        return checked_structure(self.kernel, self.inputs.shape[-1], space, self.domain)

    @property
    def pair_size(self) -> int:
        """The most values that one pair of functions takes on its way through the layers."""
        structure, spaces = self.structure, (self.input_space, self.space)
        general = structure.separability is Separability.GENERAL
        if structure.costly or (general and not structure.stationary):
            return max(space.size for space in spaces) ** 2
        return max(math.prod(space.lag_shape) for space in spaces)

    @property
    def terms(self) -> int:
        """How many pairs pass through the layers for each pair of functions."""
        return 1

    @property
    def inputs_on(self) -> Domain:
        """The domain of `inputs`."""
        return self.input_domain or self.domain

    @property
    def without_residual(self) -> "CovarianceOperator":
        """The operator's own covariance."""
        return replace(self, residual=None)

    @property
    def tangent(self) -> "CovarianceOperator":
        """The neural tangent kernel on the same inputs. It has the same structure."""
        return replace(self, kernel=self.kernel.tangent(), residual=None)

    @property
    def entry_size(self) -> tuple[int, int]:
        """The inner products that make up one of `entries`, and the length of each."""
        images = 2 ** sum(axis.walled for axis in self.grid.axes)
        return images, self.grid.torus.size * self.inputs.shape[-1] * images

    def with_inputs(self, inputs: Any) -> "CovarianceOperator":
        """The same kernel on other inputs."""
        return replace(self, inputs=inputs)

    def for_channel_set(self, index: Array) -> "CovarianceOperator":
        """That of one channel set. Only a symmetry's signs can make them differ."""
        return self

    def diagonal(self) -> Array:
        """The variance of each output, `(n, *domain.shape)`."""
        return self._map_diagonal(lambda form: at_points(form, self.grid))

    def matrix(self, others: Array | None = None) -> Array:
        """K as `(n, m, n, m)`; or its rows against the outputs for the inputs `others`."""
        return self.matrix_on(self.domain, others)

    def matrix_on(self, grid: Domain, others: Array | None) -> Array:
        """`matrix`, between the nodes of another `grid` of the same domain."""
        inputs = self.inputs if others is None else jnp.concatenate([self.inputs, others])
        first = 0 if others is None else self.count
        width, size = len(inputs) - first, grid.size
        evaluate = self._evaluator(self._features(self._place(inputs, self.inputs_on)))

        def tile(rows: Array) -> Array:
            values = self._between(evaluate(Rectangle(rows, slice(first, None))), grid)
            return spread(values, len(rows), width).transpose(2, 0, 3, 1)

        most = tile_size() // (max(self.pair_size, size**2) * width)
        rows = max(d for d in range(1, max(most, 1) + 1) if self.count % d == 0)
        values = map_tiles(tile, np.arange(self.count).reshape(-1, rows))
        return values.reshape(self.count, size, width, size)

    def cross(self, inputs: Array, input_domain: Domain, domain: Domain) -> "CrossCovariance":
        """The covariance with, and of, the outputs on `domain` for new `inputs`."""
        forms = self._cross_forms(inputs, input_domain)
        return CrossCovariance(self, self._like_own(domain), len(inputs), *forms)

    def kronecker_factors(self) -> tuple[Array, Array]:
        """G `(n, n)` and A `(m, m)`, where K without the residual is separable: G ⊗ A."""
        levels, diagonal = self._levels()
        return levels, _between_nodes(self.torus, _factors(diagonal)[1], self.grid, self.grid)

    def residual_matrix(self, domain: Domain | None = None) -> Array:
        """The residual's covariance between the nodes of `domain`, by default its own; or zeros."""
        grid = self._like_own(domain or self.domain)
        if self.residual is None:
            return jnp.zeros((grid.size, grid.size))
        return _between_nodes(self.torus, self.residual.lags(self.torus), grid, grid)

    def residual_variance(self, domain: Domain) -> Array:
        """The diagonal of `residual_matrix`, `domain.shape`."""
        if self.residual is None:
            return jnp.zeros(domain.shape)
        form = Lags(self.torus, Diagonal(1), self.residual.lags(self.torus))
        return at_points(form, self._like_own(domain))[..., 0, 0]

    def residual_by_mode(self, modes: FourierModes) -> Array:
        """The residual's variance in each Fourier mode, `(modes,)`; or zeros."""
        if self.residual is None:
            return jnp.zeros(len(modes))
        form = Lags(self.torus, Diagonal(1), self.residual.lags(self.torus))
        return self._by_mode(form, modes)[:, 0, 0, 0]

    def entries(self, rows: Array, columns: Array | None = None) -> Array:
        """K[rows][:, columns], for flat indices into `(n, *domain.shape)`.

        By default the columns are the rows.
        """
        return self.entries_at(
            self._locate(rows), None if columns is None else self._locate(columns)
        )

    def diagonal_entries(self, rows: Array) -> Array:
        """The diagonal of `entries(rows)`."""
        return jnp.maximum(self.matched_entries_at(self._locate(rows)), 0)

    def magnitudes(self, rows: Array) -> Array:
        """The size of the terms that make up `diagonal_entries`, which sets their rounding."""
        return self.diagonal_entries(rows)

    def entries_at(self, rows: Index, columns: Index | None = None) -> Array:
        """`entries`, for an index into each axis."""
        count = len(rows[0])
        signs, images = zip(*self._images(columns or rows), strict=True)
        before = () if columns is None else (next(self._images(rows))[1],)
        pairs = Rectangle(slice(count), slice(count * len(before), None))
        values = self._at_locations(*before, *images)(pairs)
        values = jnp.broadcast_to(values, (count, len(signs) * len(images[0][0])))
        return sum(map(jnp.multiply, signs, jnp.split(values, len(signs), 1)), jnp.zeros(()))

    def matched_entries_at(self, rows: Index, columns: Index | None = None) -> Array:
        """The diagonal of `entries_at`."""
        count = len(rows[0])
        signs, images = zip(*self._images(columns or rows), strict=True)
        before = () if columns is None else (next(self._images(rows))[1],)
        evaluate = self._at_locations(*before, *images)
        parts = [slice(k * count, (k + 1) * count) for k in range(len(before) + len(signs))]
        terms = (evaluate(Matched(parts[0], part))[0] for part in parts[len(before) :])
        return sum(map(jnp.multiply, signs, terms), jnp.zeros(count))

    def blocks(
        self, modes: FourierModes, tiles: Array | None = None, finish: Callable = lambda tile: tile
    ) -> PackedMatrices:
        """The n × n covariance of each Fourier mode, where K is stationary.

        Args:
            tiles: Some of `block_tiles`; by default all.
            finish: Applied to each tile before it is stored.
        """
        evaluate = self._evaluator(self._features(self._place(self.inputs, self.inputs_on)))

        def tile(rows: Array) -> Array:
            form = evaluate(Triangle(self.count, rows))
            return finish(spread(self._by_mode(form, modes), len(rows), self.count + 1))

        return PackedMatrices(map_tiles(tile, self.block_tiles() if tiles is None else tiles))

    def block_diagonals(self, modes: FourierModes) -> Array:
        """The diagonals of `blocks`, `(modes, n)`."""
        return self._map_diagonal(lambda form: self._by_mode(form, modes)[:, 0]).T

    def block_tiles(self, devices: int = 1) -> np.ndarray:
        """The packed rows in each tile of `blocks`, `(tiles, rows)`: as many for each device."""
        total = math.ceil(self.count / 2 / devices)
        row = self.terms * self.pair_size * (self.count + 1)
        # Several tiles are computed twice for a derivative, and then smaller ones do better.
        most = tile_size() // row
        tiles, rows = split_evenly(total, most if most >= total else int(0.3 * most))
        return np.minimum(np.arange(devices * tiles * rows), self.count - 1).reshape(-1, rows)

    @property
    def grid(self) -> Grid:
        """The domain, for spectral code."""
        return as_grid(self.domain)

    @property
    def torus(self) -> Torus:
        """`space`, for spectral code."""
        return as_torus(self.space)

    @property
    def space(self) -> Space:
        """Where the last layers are evaluated."""
        return self._as_symmetric_as_known(self._refined_space)

    @property
    def _refined_space(self) -> Space:
        return self.grid.torus.refined(self.refinement or (1,) * self.domain.ndim)

    @property
    def input_space(self) -> Space:
        """Where the first layers are evaluated."""
        return self._as_symmetric_as_known(self._from_inputs(self.space))

    def _as_symmetric_as_known(self, space: Space) -> Space:
        lopsided = isinstance(space, Torus) and not self.structure.symmetric
        return replace(as_torus(space), even=(False,) * space.ndim) if lopsided else space

    def _from_inputs(self, space: Space) -> Space:
        """The space on which the layers start, if they end on this one."""
        if self.input_domain is None:
            return space
        return replace(space_of(self.input_domain), target=space)

    def _between(self, form: Form, domain: Domain) -> Array:
        """The outputs' covariance between the nodes of `domain`, `(m, m, *tile)`."""
        return between(form, as_grid(domain), as_grid(domain))

    def _cross_forms(self, inputs: Array, domain: Domain) -> tuple[Form, Form]:
        """The covariance of new `inputs` on `domain`: with the training ones, and their own."""
        both = [self._place(self.inputs, self.inputs_on), self._place(inputs, domain)]
        evaluate = self.without_residual._evaluator(self._features(jnp.concatenate(both)))
        cross = evaluate(Rectangle(slice(self.count), slice(self.count, None)))
        return cross, evaluate(Diagonal(len(inputs), self.count))

    def _levels(self) -> tuple[Array, Form]:
        """G, where K is separable; and each function's covariance with itself, which shows A."""
        features = self._features(self._place(self.inputs, self.inputs_on))
        evaluate, count = self.without_residual._evaluator(features), self.count

        def levels(rows: Array) -> Array:
            return spread(level_of(evaluate(Rectangle(rows, slice(None)))), len(rows), count)

        tiles, size = split_evenly(count, tile_size() // (self.pair_size * count))
        rows = np.minimum(np.arange(tiles * size), count - 1).reshape(tiles, size)
        return map_tiles(levels, rows).reshape(-1, count)[:count], evaluate(features.pairs)

    def _like_own(self, domain: Domain) -> Grid:
        """Where the layers' grid is padded it has no mirror images, whatever walls `domain` has."""
        axes = zip(as_grid(domain).axes, self.grid.boundary, strict=True)
        return Grid.from_axes([replace(axis, boundary=boundary) for axis, boundary in axes])

    def _evaluator(self, diagonal: Form) -> Callable[[Pairs], Form]:
        """The outputs' covariance for any pairs, from that of each input with itself."""
        assert isinstance(diagonal.pairs, Diagonal)
        through_layers, functions = self.kernel.bind(diagonal), jnp.arange(diagonal.pairs.count)
        residual = None if self.residual is None else self.residual.lags(self.torus)

        def evaluate(pairs: Pairs) -> Form:
            form = through_layers(replace(diagonal, pairs=pairs))
            if residual is None:
                return form
            same = pairs.combine(jnp.equal, functions, functions)
            return form + Lags(form.torus, pairs, residual * same)

        return evaluate

    def _at_locations(self, *indices: Index) -> Callable[[Pairs], Array]:
        """The covariance on the torus for any pairs of these locations, taken in turn."""
        index, torus = tuple(map(jnp.concatenate, zip(*indices, strict=True))), self.grid.torus
        locations = Locations(torus, self.grid.extend(jnp.asarray(self.inputs)), index)
        own = self._through_layers(locations)

        def evaluate(pairs: Pairs) -> Array:
            values = own(pairs)
            if self.residual is None:
                return values
            function, *lags = (pairs.combine(jnp.subtract, x, x) for x in index)
            stored = zip(torus.harmonics, lags, strict=True)
            at = (jnp.asarray(axis.lag_index)[lag % axis.size] for axis, lag in stored)
            return values + (function == 0) * self.residual.lags(torus)[*at, 0, 0]

        return evaluate

    def _through_layers(self, locations: Locations) -> Callable[[Pairs], Array]:
        """The operator's own covariance, for any pairs of these `locations`."""
        patches = Patches.of(locations, Diagonal(len(locations.index[0])))
        through_layers = self.kernel.bind(patches)
        return lambda pairs: _at_one_point(through_layers(replace(patches, pairs=pairs)))

    def _place(self, inputs: Array, domain: Domain) -> Array:
        """`inputs` on `domain`, at the points of `input_space`."""
        own, space = self.inputs_on, self.input_space
        if not isinstance(space, Torus):
            return domain.interpolate(jnp.asarray(inputs), own)
        return as_grid(own).place_on_torus(jnp.asarray(inputs), as_grid(domain), space)

    def _features(self, functions: Array) -> Form:
        return inputs_form(functions, self.input_space, Diagonal(len(functions)))

    def _locate(self, rows: Array) -> Index:
        return tuple(jnp.unravel_index(rows, (self.count, *self.domain.shape)))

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

    def _map_diagonal(self, read: Callable[[Form], Array]) -> Array:
        """Stack the variances that `read` takes from each function's covariance with itself."""

        def one(inputs: Array) -> Array:
            features = self._features(self._place(inputs[None], self.inputs_on))
            return read(self._evaluator(features)(Diagonal(1)))[..., 0, 0]

        batch = max(1, tile_size() // self.pair_size)
        return jnp.maximum(jax.lax.map(one, self.inputs, batch_size=batch), 0)

    def _by_mode(self, form: Form, modes: FourierModes) -> Array:
        """A stationary `form` at the grid's own lags, by mode: `(modes, parts, *tile)`."""
        assert isinstance(form, Lags)
        torus, values = replace(self.grid.torus, even=form.torus.even), form.at_every_lag()
        for k, factor in enumerate(self.refinement or ()):
            lags = factor * np.arange(torus.lag_shape[k])
            values = jnp.take(values, form.torus.harmonics[k].lag_index[lags], k)
        torus = replace(torus, highest=tuple(np.abs(modes.frequency).max(0).tolist()))
        return modes.blocks(torus.analyse(values), torus)


class CrossCovariance:
    """The covariance of a few new functions: with the n training ones, and each with itself.

    Attributes:
        domain: That of the new outputs.
        count: The number of new functions.
    """

    def __init__(
        self, training: CovarianceOperator, grid: Any, count: int, cross: Form, diagonal: Form
    ) -> None:
        self.domain, self.count = grid, count
        self._training, self._cross, self._diagonal = training, cross, diagonal

    def matrix(self) -> Array:
        """Between the training outputs and the new ones, `(n, m, count, domain.size)`."""
        values = between(self._cross, self._training.grid, self.domain)
        return spread(values, self._training.count, self.count).transpose(2, 0, 3, 1)

    def blocks(self, modes: FourierModes) -> Array:
        """The same by frequency of the layers' torus, `(modes, n, count)`, if it is stationary."""
        values = modes.blocks(self._cross.spectrum(), self._cross.torus)
        parts = spread(values, self._training.count, self.count)
        return parts[:, 0] + 1j * parts[:, 1] if parts.shape[1] == 2 else parts[:, 0]

    def kronecker_factors(self) -> tuple[Array, Array]:
        """The same as G `(n, count)` and A `(m, domain.size)`, if it is separable."""
        (levels, correlation), training = _factors(self._cross), self._training
        between_nodes = _between_nodes(training.torus, correlation, training.grid, self.domain)
        return spread(levels, training.count, self.count), between_nodes

    def prior_matrices(self) -> Array:
        """Each new function's own covariance, `(count, domain.size, domain.size)`."""
        return self._by_function(between(self._with_residual, self.domain, self.domain))

    def prior_variance(self) -> Array:
        """The diagonals of `prior_matrices`, `(count, *domain.shape)`."""
        return self._by_function(at_points(self._with_residual, self.domain))

    def prior_mode_variances(self, modes: FourierModes) -> Array:
        """Each new function's variance by Fourier mode, `(modes, count)`."""
        return self._by_function(self._training._by_mode(self._with_residual, modes)[:, 0]).T

    @property
    def _with_residual(self) -> Form:
        form, residual = self._diagonal, self._training.residual
        if residual is None:
            return form
        return form + Lags(form.torus, form.pairs, residual.lags(form.torus))

    def _by_function(self, values: Array) -> Array:
        return jnp.moveaxis(spread(values, 1, self.count)[..., 0, :], -1, 0)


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


def _factors(form: Form) -> tuple[Array, Array]:
    assert isinstance(form, Lags)
    return form.factors()


def _between_nodes(torus: Torus, lags: Array, rows: Grid, columns: Grid) -> Array:
    return between(Lags(torus, Diagonal(1), lags), rows, columns)[..., 0, 0]


def spread(values: Array, rows: int, columns: int) -> Array:
    """Broadcast the last two axes to a whole tile."""
    return jnp.broadcast_to(values, (*values.shape[:-2], rows, columns))


def _at_one_point(form: Form) -> Array:
    form = form.materialize()
    assert isinstance(form, Lags)
    return form.values[(0,) * form.space.ndim]


def map_tiles(tile: Callable[[Array], Array], rows: np.ndarray | Array) -> Array:
    """Stack the tiles. Derivatives recompute each one, so that only the stack is ever whole."""
    if len(rows) == 1:
        return tile(jnp.asarray(rows[0]))[None]
    return jax.lax.map(jax.checkpoint(tile, prevent_cse=False), jnp.asarray(rows))
