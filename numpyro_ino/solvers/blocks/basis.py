"""Coordinates in which a covariance is block diagonal, and the way back from them to the nodes.

A function has `size` coordinates in each block, so a block of n training functions has n·size rows.
"""

from abc import abstractmethod
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator, CrossCovariance
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg import for_order
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.block_factors import Columns
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, keep_only
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers.factor import PathBasis


class Waves(Pytree):
    """The functions on `domain` of which outputs are sums: some for each block."""

    domain: Domain = eqx.field(static=True)

    @abstractmethod
    def values(self, coordinates: Array) -> Array:
        """`(count, *domain.shape, columns)`, from `(blocks, count, waves, columns)`."""

    @abstractmethod
    def variance(self, covariances: Array) -> Array:
        """`(count, *domain.shape)`, from the `covariances` `(blocks, count, waves, waves)`."""

    @abstractmethod
    def matrices(self, covariances: Array) -> Array:
        """As `variance`, between every two nodes. It also serves between two functions."""

    def explained(self, features: Array) -> Array:
        """The `variance` of `squares(features)`."""
        return self.variance(squares(features))

    def between(self, left: Array, right: Array, joint: bool) -> Array:
        """The products of two sets of features, as `Factor.between` lays them out."""
        (blocks, _, count, size), nodes = left.shape, self.domain.size
        pairs = jnp.einsum("bria,brjc->bijac", left.conj(), right).reshape(blocks, -1, size, size)
        if joint:
            return self.matrices(pairs).reshape(count, count, nodes, nodes).swapaxes(1, 2)
        return self.variance(pairs).reshape(count, count, nodes)


def squares(features: Array) -> Array:
    """Each function's Fᴴ F, `(blocks, count, w, w)`, from `(blocks, rank, count, w)`."""
    if features.shape[-1] == 1:
        return jnp.sum((features.conj() * features).real, 1)[..., None]
    return jnp.einsum("bija,bijc->bjac", features.conj(), features)


class View(NamedTuple):
    """How the training blocks see some new functions.

    Attributes:
        between: The covariance of the blocks' rows with the coefficients of the `waves`,
            `(blocks or 1, rows, count, waves)`.
        prior: If the waves are the basis itself, the new functions' own covariance in it, without
            the residual: `(blocks, count, size, size)`, for the blocks of `Basis.complete`.
    """

    between: Array
    waves: Waves
    prior: Array | None = None


class Basis(Waves, PathBasis):
    """The coordinates in which a solver reads the outputs. A complex one stands for two."""

    backend: Backend = eqx.field(static=True)

    @property
    @abstractmethod
    def size(self) -> int:
        """One function's coordinates in each block."""

    @property
    @abstractmethod
    def weights(self) -> np.ndarray:
        """How many times each block counts, `(blocks,)`: twice if it is complex."""

    @abstractmethod
    def analyse(self, functions: Array) -> Array:
        """`(blocks, rows, columns)`, from `(n, *domain.shape, columns)`."""

    @abstractmethod
    def training(self, covariance: CovarianceOperator) -> Array:
        """The whole blocks of a `covariance` that has no residual, `(blocks, rows, rows)`."""

    @abstractmethod
    def view(self, covariance: CovarianceOperator, cross: CrossCovariance) -> View:
        """That of new functions, on any nodes."""

    @property
    def complete(self) -> "Basis":
        """The basis of whole functions. If this one reads only some blocks, those come first."""
        return self

    @property
    def padding(self) -> np.ndarray | Array:
        """The coordinates that stand for nothing. It broadcasts against `(blocks, size)`."""
        return np.zeros((1, 1), bool)

    @property
    def log_jacobian(self) -> float | Array:
        """What one function's log density gains from the coordinates to the nodes."""
        return 0.0

    def synthesise(self, coordinates: Array) -> Array:
        """The inverse of `analyse`."""
        return self.values(
            coordinates.reshape(len(coordinates), -1, self.size, coordinates.shape[-1])
        )

    def by_function(self, functions: Array) -> Array:
        """`analyse`, as `(blocks, count, size, columns)`."""
        return self.analyse(functions).reshape(-1, len(functions), self.size, functions.shape[-1])

    def white(self, normals: Array) -> Array:
        """As `analyse`, but that standard normal values give standard coordinates."""
        return self.analyse(normals * np.sqrt(self.domain.noise_factor)[..., None])

    def on_all_blocks(self, values: Array) -> Array:
        """Continue `values` `(blocks, ...)` with zeros for the other blocks of `complete`."""
        beyond = len(self.complete.weights) - len(values)
        return jnp.pad(values, [(0, beyond)] + [(0, 0)] * (values.ndim - 1))

    def own_features(self, features: Array) -> Array:
        """From those of a `view` on its own nodes, the features of the coordinates themselves."""
        return self.on_all_blocks(features)

    def log_normaliser(self, precision: Array) -> Array:
        """The log density at 0 of each function, from its `precision` `(blocks, n, size, size)`."""
        real, backend = jnp.asarray(~self.padding[:, None]), for_order(self.size, self.backend)
        factors = backend.cholesky(keep_only(precision, real).reshape(-1, self.size, self.size))
        terms = (jnp.log(diagonals(factors)).reshape(precision.shape[:3]) - LOG_2PI / 2) * real
        return self.weights @ terms.sum(2) + self.log_jacobian

    def between_values(self, blocks: Array | Columns, function: Array, node: Array) -> Array:
        """Aᵀ·blocks·A between k values, where A is `analyse`. They are in the order of `function`.

        The columns are taken in segments, each of a few values of one function.
        """
        if not isinstance(blocks, Columns):
            by_column = jnp.moveaxis(blocks, -1, 0)
            take = partial(jax.lax.dynamic_slice_in_dim, by_column)
            blocks = Columns(len(by_column), lambda *at: jnp.moveaxis(take(*at), 0, -1))
        spikes, count = Spikes.at(self, function, node), blocks.order // self.size
        width, values = -(-len(node) // count), jnp.arange(len(node))
        slot = (values - jnp.searchsorted(function, function, method="compare_all")) % width
        segment, most = jnp.cumsum(slot == 0) - 1, min(2 * count, len(node))
        members = jnp.zeros((most, width), int).at[segment, slot].set(values)

        def columns(members: Array) -> Array:
            half = spikes.against(blocks.take(function[members[0]] * self.size, self.size))
            right = spikes.coordinates[members] * self.weights[:, None]
            return jnp.einsum("lba,kba->lk", right, half).real

        return jax.lax.map(columns, members)[segment, slot]

    def prior(self, covariance: CovarianceOperator, last: Array) -> Array:
        cross = covariance.cross(covariance.inputs[last][None], covariance.inputs_on, self.domain)
        return self.own_features(self.view(covariance, cross).between)[:, :, 0]

    def standard_normal(self, normals: Array) -> Array:
        return self.white(normals.reshape(1, *self.domain.shape, -1))

    def at_nodes(self, covariances: Array, coordinates: Array) -> tuple[Array, Array]:
        variance = jnp.maximum(self.variance(covariances[:, None].real)[0], 0)
        return variance, self.values(coordinates[:, None])[0]


class Spikes(Pytree):
    """k values of the training functions, as unit vectors in a basis.

    Attributes:
        function: `(k,)`.
        coordinates: `(k, blocks, size)`.
    """

    function: Array
    coordinates: Array

    @classmethod
    def at(cls, basis: Basis, function: Array, node: Array) -> "Spikes":
        """From flat indices into the nodes."""
        units = (jnp.arange(basis.domain.size)[:, None] == node) * 1.0
        coordinates = basis.analyse(units.reshape(1, *basis.domain.shape, -1))
        return cls(function, jnp.moveaxis(coordinates, -1, 0))

    def against(self, columns: Array) -> Array:
        """Each block's inner products with `columns` `(blocks, rows, c)`: `(k, blocks, c)`."""
        size = self.coordinates.shape[-1]
        rows = columns.reshape(len(columns), -1, size, columns.shape[-1]).swapaxes(0, 1)
        rows, units = rows[self.function], self.coordinates.conj()
        return sum((units[..., a, None] * rows[:, :, a] for a in range(size)), jnp.zeros(()))
