"""The covariance of outputs on a mesh.

The layers act on the training mesh. Outputs at other points are interpolated from its nodes.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.forms import Form, NodeSeparable
from numpyro_ino.covariance.layers import Index, LayerOperator
from numpyro_ino.covariance.pairs import Diagonal, Matched, Pairs, Rectangle
from numpyro_ino.covariance.patches import Locations
from numpyro_ino.covariance.structure import Deviation
from numpyro_ino.covariance.tiles import tile_size
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.mesh.action import MovedNodes
from numpyro_ino.domains.mesh.interpolation import Stencil
from numpyro_ino.domains.mesh.mesh import Mesh, as_mesh
from numpyro_ino.domains.space import Nodes, Space
from numpyro_ino.memory import split_evenly

# About so many features of a location enter one entry, for each input channel.
_FEATURES = 250


class MeshOperator(LayerOperator):
    """A `LayerOperator` whose `domain` is a `Mesh`. It is zero at fixed nodes."""

    @property
    def mesh(self) -> Mesh:
        return as_mesh(self.domain)

    @property
    def space(self) -> Space:
        return Nodes.of(self.mesh)

    _refined_space = space

    @property
    def entry_size(self) -> tuple[int, int]:
        return 1, _FEATURES * self.inputs.shape[-1]

    def between(self, form: Form, rows: Domain, columns: Domain) -> Array:
        mesh, values = self.mesh, form.full().at_every_point()
        for axis, target in enumerate((as_mesh(rows), as_mesh(columns))):
            after = (1,) * (values.ndim - axis - 1)
            values = values * mesh.free.reshape(-1, *after) if mesh.fixed.any() else values
            values = values if mesh.same_nodes(target) else mesh.stencil(target)(values, axis)
        return values

    def variance(self, form: Form, domain: Domain) -> Array:
        return self._interpolated(form, *[self.mesh.stencil(as_mesh(domain))] * 2)

    def matched(self, form: Form, rows: MovedNodes, columns: MovedNodes) -> Array:
        return self._interpolated(form, rows.stencil, columns.stencil)

    def form_of(self, residual: Deviation) -> Form:
        level = jnp.ones((1, 1))
        return NodeSeparable(self.space, Diagonal(1), level, residual.between_nodes(self.mesh))

    def diagonal(self) -> Array:
        if self.structure.without_entries is not None:
            return LayerOperator.diagonal(self)
        tiles, size = split_evenly(self.size, tile_size() // self.entry_size[1])
        rows = np.minimum(np.arange(tiles * size), self.size - 1).reshape(tiles, size)
        values = jax.lax.map(self.diagonal_entries, rows)
        return values.ravel()[: self.size].reshape(self.count, -1)

    def entries_at(self, rows: Index, columns: Index | None = None) -> Array:
        count, parts = len(rows[0]), [rows] if columns is None else [rows, columns]
        pairs = Rectangle(slice(count), slice(count * (len(parts) - 1), None))
        return self._at(*parts)(pairs)

    def matched_entries_at(self, rows: Index, columns: Index | None = None) -> Array:
        count, parts = len(rows[0]), [rows] if columns is None else [rows, columns]
        pairs = Matched(slice(count), slice(count * (len(parts) - 1), None))
        return self._at(*parts)(pairs)[0]

    def _at(self, *indices: Index) -> Callable[[Pairs], Array]:
        function, node = map(jnp.concatenate, zip(*indices, strict=True))
        own = self._at_locations(Locations(self.space, jnp.asarray(self.inputs), (function, node)))
        free = jnp.asarray(self.mesh.free)[node]
        return lambda pairs: own(pairs) * pairs.combine(jnp.logical_and, free, free)

    def _interpolated(self, form: Form, *stencils: Stencil) -> Array:
        """The covariance between the k-th points of two stencils, `(points, *tile)`."""
        left, right = (
            list(zip(jnp.asarray(nodes.T), (weights * self.mesh.free[nodes]).T, strict=True))
            for nodes, weights, _ in stencils
        )
        parts = ((a * b)[:, None, None] * form.entries(x, y) for x, a in left for y, b in right)
        return sum(parts, jnp.zeros(()))
