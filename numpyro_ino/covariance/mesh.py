"""The covariance of outputs on a mesh.

The layers act on the training mesh. Outputs at other points are interpolated from its nodes.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.forms import Form, NodeSeparable, level_of
from numpyro_ino.covariance.nodes import NodeCovariance
from numpyro_ino.covariance.operator import (
    CovarianceOperator,
    CrossCovariance,
    Index,
    spread,
    tile_size,
)
from numpyro_ino.covariance.pairs import Diagonal, Matched, Pairs, Rectangle
from numpyro_ino.covariance.patches import Locations
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.domains.space import Nodes, Space
from numpyro_ino.memory import split_evenly

# About so many features of a location enter one entry, for each input channel.
_FEATURES = 250


class MeshOperator(CovarianceOperator):
    """A `CovarianceOperator` whose `domain` is a `Mesh`. It is zero at fixed nodes."""

    @property
    def mesh(self) -> Mesh:
        return _as_mesh(self.domain)

    @property
    def space(self) -> Space:
        return Nodes.of(self.mesh)

    _refined_space = space

    @property
    def entry_size(self) -> tuple[int, int]:
        return 1, _FEATURES * self.inputs.shape[-1]

    @property
    def residual_covariance(self) -> NodeCovariance | None:
        """The residual's, without forming its matrix."""
        return None if self.residual is None else self.residual.between_nodes(self.mesh)

    def diagonal(self) -> Array:
        if self.structure.without_entries is not None:
            own = self._map_diagonal(lambda form: _variance(form, self.mesh, self.mesh))
            return own + self.residual_variance(self.mesh)
        tiles, size = split_evenly(self.size, tile_size() // self.entry_size[1])
        rows = np.minimum(np.arange(tiles * size), self.size - 1).reshape(tiles, size)
        values = jax.lax.map(self.diagonal_entries, rows)
        return values.ravel()[: self.size].reshape(self.count, -1)

    def matrix(self, others: Array | None = None) -> Array:
        values = super().matrix(others)
        if self.residual is None or others is not None:
            return values
        return values + jnp.eye(self.count)[:, None, :, None] * self.residual_matrix()[:, None]

    def cross(self, inputs: Array, input_domain: Domain, domain: Domain) -> "MeshCross":
        return MeshCross(
            self, _as_mesh(domain), len(inputs), *self._cross_forms(inputs, input_domain)
        )

    def separable_factors(self) -> tuple[Array, NodeCovariance | None]:
        """As `kronecker_factors`, without forming A. It is None if it is 1 among the free nodes."""
        levels, form = self._levels()
        return levels, _correlation(form)

    def kronecker_factors(self) -> tuple[Array, Array]:
        levels, correlation = self.separable_factors()
        return levels, _among_nodes(correlation, self.mesh, self.mesh, self.mesh)

    def residual_matrix(self, domain: Domain | None = None) -> Array:
        target = _as_mesh(domain or self.domain)
        if (covariance := self.residual_covariance) is None:
            return jnp.zeros((target.size, target.size))
        return _among_nodes(covariance, self.mesh, target, target)

    def residual_variance(self, domain: Domain) -> Array:
        if (covariance := self.residual_covariance) is None:
            return jnp.zeros(domain.shape)
        form = NodeSeparable(self.space, Diagonal(1), jnp.ones((1, 1)), covariance)
        return _variance(form, self.mesh, _as_mesh(domain))[:, 0, 0]

    def entries_at(self, rows: Index, columns: Index | None = None) -> Array:
        count, parts = len(rows[0]), [rows] if columns is None else [rows, columns]
        pairs = Rectangle(slice(count), slice(count * (len(parts) - 1), None))
        return self._at_locations(*parts)(pairs)

    def matched_entries_at(self, rows: Index, columns: Index | None = None) -> Array:
        count, parts = len(rows[0]), [rows] if columns is None else [rows, columns]
        pairs = Matched(slice(count), slice(count * (len(parts) - 1), None))
        return self._at_locations(*parts)(pairs)[0]

    def entries_against(
        self, rows: Array, columns: Array
    ) -> Callable[[Array], tuple[Array, Array]]:
        """For positions in `columns`: their `entries` with `rows`, and their `diagonal_entries`.

        The first layers see each location once, however many calls follow.
        """
        evaluate = self._at_locations(self._locate(rows), self._locate(columns))
        count, others = len(rows), slice(len(rows), None)
        variance = jnp.maximum(evaluate(Matched(others, others))[0], 0)
        return lambda at: (evaluate(Rectangle(slice(count), count + at)), variance[at])

    def _at_locations(self, *indices: Index) -> Callable[[Pairs], Array]:
        function, node = map(jnp.concatenate, zip(*indices, strict=True))
        own = self._through_layers(
            Locations(self.space, jnp.asarray(self.inputs), (function, node))
        )
        free, residual = jnp.asarray(self.mesh.free)[node], self.residual_covariance

        def evaluate(pairs: Pairs) -> Array:
            values = own(pairs) * pairs.combine(jnp.logical_and, free, free)
            if residual is None:
                return values
            same = pairs.combine(jnp.equal, function, function)
            return values + same * pairs.combine(residual.entries, node, node)

        return evaluate

    def _between(self, form: Form, domain: Domain) -> Array:
        return _between(form.full().at_every_point(), self.mesh, self.mesh, self.mesh)

    def _evaluator(self, diagonal: Form) -> Callable[[Pairs], Form]:
        """Without the residual, which each result adds in its own way."""
        through_layers = self.kernel.bind(diagonal)
        return lambda pairs: through_layers(replace(diagonal, pairs=pairs))


class MeshCross(CrossCovariance):
    """That of new functions, at the nodes of any mesh within the training one."""

    _training: MeshOperator
    domain: Mesh

    def matrix(self) -> Array:
        mesh = self._training.mesh
        values = _between(self._cross.full().at_every_point(), mesh, mesh, self.domain)
        return spread(values, self._training.count, self.count).transpose(2, 0, 3, 1)

    def separable_factors(self) -> tuple[Array, Array, NodeCovariance | None]:
        """The levels against the training functions `(n, count)` and their own `(count,)`; and A.

        That is on the training mesh, as in `MeshOperator.separable_factors`.
        """
        levels = spread(level_of(self._cross), self._training.count, self.count)
        own = spread(level_of(self._diagonal), 1, self.count)[0]
        return levels, own, _correlation(self._cross)

    def kronecker_factors(self) -> tuple[Array, Array]:
        (levels, _, correlation), mesh = self.separable_factors(), self._training.mesh
        return levels, _among_nodes(correlation, mesh, mesh, self.domain)

    def prior_matrices(self) -> Array:
        training, values = self._training, self._diagonal.full().at_every_point()
        own = self._by_function(_between(values, training.mesh, self.domain, self.domain))
        return own + training.residual_matrix(self.domain)

    def prior_variance(self) -> Array:
        own = self._by_function(_variance(self._diagonal, self._training.mesh, self.domain))
        return own + self._training.residual_variance(self.domain)


def as_mesh_operator(covariance: CovarianceOperator) -> MeshOperator:
    """`covariance`, for code that is only reached on a mesh."""
    assert isinstance(covariance, MeshOperator)
    return covariance


def _as_mesh(domain: Domain) -> Mesh:
    assert isinstance(domain, Mesh)
    return domain


def _correlation(form: Form) -> NodeCovariance | None:
    return form.correlation if isinstance(form, NodeSeparable) else None


def _among_nodes(covariance: NodeCovariance | None, mesh: Mesh, rows: Mesh, columns: Mesh) -> Array:
    matrix = jnp.ones((mesh.size, mesh.size)) if covariance is None else covariance.matrix()
    return _between(matrix, mesh, rows, columns)


def _between(values: Array, mesh: Mesh, rows: Mesh, columns: Mesh) -> Array:
    """`values` `(m, m, ...)` between the nodes of `mesh`, for the outputs on two other meshes."""
    for axis, target in enumerate((rows, columns)):
        after = (1,) * (values.ndim - axis - 1)
        values = values * mesh.free.reshape(-1, *after) if mesh.fixed.any() else values
        values = values if mesh.same_nodes(target) else mesh.stencil(target)(values, axis)
    return values


def _variance(form: Form, mesh: Mesh, target: Mesh) -> Array:
    """The diagonal of `_between`, `(target.size, *tile)`."""
    nodes, weights, _ = mesh.stencil(target)
    terms = list(zip(jnp.asarray(nodes.T), (weights * mesh.free[nodes]).T, strict=True))
    parts = ((a * b)[:, None, None] * form.entries(x, y) for x, a in terms for y, b in terms)
    return sum(parts, jnp.zeros(()))
