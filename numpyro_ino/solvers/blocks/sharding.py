"""The blocks of a stationary covariance, shared among a mesh of devices.

Each device evaluates some tiles of function pairs in every block. It hands each tile out at once,
and so comes to hold every pair in some blocks. Those it factorises, and keeps.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from numpyro_ino.covariance.grid import packed_tiles
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.linalg.block_factors import BlockFactors, CholeskyFactors
from numpyro_ino.linalg.packing import PackedMatrices
from numpyro_ino.solvers.blocks.fourier import FourierBasis

_AXIS = "devices"
_WHOLE, _SPLIT, _PACKED = PartitionSpec(), PartitionSpec(_AXIS), PartitionSpec(None, _AXIS)


class Shares(NamedTuple):
    """So many `blocks` on `mesh`. Copies of the last, which count for nothing, make them divide."""

    mesh: Mesh
    blocks: int

    @property
    def places(self) -> np.ndarray:
        """The block at each place."""
        return np.minimum(
            np.arange(-(-self.blocks // self.mesh.size) * self.mesh.size), self.blocks - 1
        )

    def packed(self, basis: FourierBasis, covariance: CovarianceOperator) -> PackedMatrices:
        """`basis.packed`, with the blocks split among the devices."""

        def exchange(tile: Array) -> Array:
            return jax.lax.all_to_all(tile[self.places], _AXIS, 0, 2, tiled=True)

        def share(covariance: CovarianceOperator, tiles: Array) -> Array:
            return basis.packed(covariance, tiles[0], exchange).array

        tiles = packed_tiles(covariance, self.mesh.size)
        tiles = tiles.reshape(-1, self.mesh.size, tiles.shape[1]).swapaxes(0, 1)
        return PackedMatrices(self._run(share, (_WHOLE, _SPLIT), _PACKED)(covariance, tiles))

    def log_density(
        self, basis: FourierBasis, matrices: Any, diagonal: Array, coordinates: Array
    ) -> Array:
        """As `Backend.log_density`, for `packed` matrices."""

        def share(*arguments: Any) -> Array:
            return basis.backend.log_density(*arguments)[None]

        weights = basis.weights[self.places] * (np.arange(len(self.places)) < self.blocks) * 1.0
        run = self._run(share, (_PACKED, _SPLIT, _SPLIT, _SPLIT), _SPLIT)
        return run(matrices, diagonal[self.places], coordinates[self.places], weights).sum()

    def factors(self, basis: FourierBasis, matrices: Any, diagonal: Array) -> "ShardedFactors":
        """Those of `packed` matrices, which they overwrite."""

        def share(matrices: PackedMatrices, diagonal: Array) -> tuple:
            factors = CholeskyFactors.of(basis.backend, matrices, diagonal, packed=True)
            return factors.values, _gathered(factors.pivots)

        run = self._run(share, (_PACKED, _SPLIT), (_PACKED, _WHOLE))
        return ShardedFactors(
            self, CholeskyFactors(basis.backend, *run(matrices, diagonal[self.places]))
        )

    def apply(self, fn: Callable[..., Any], factors: CholeskyFactors, *arrays: Array) -> Any:
        """`fn(factors, *arrays)` on each device's blocks. Every device gets all the results."""

        def share(values: PackedMatrices, pivots: Array, arrays: tuple) -> Any:
            return _gathered(fn(replace(factors, values=values, pivots=pivots), *arrays))

        run = self._run(share, (_PACKED, _SPLIT, _SPLIT), _WHOLE)
        results = run(factors.values, factors.pivots, tuple(x[self.places] for x in arrays))
        return jax.tree.map(lambda x: x[: self.blocks], results)

    def _run(self, fn: Callable, given: Any, results: Any) -> Callable:
        mesh = Mesh(self.mesh.devices.ravel(), (_AXIS,))
        return jax.shard_map(fn, mesh=mesh, in_specs=given, out_specs=results, check_vma=False)


class ShardedFactors(BlockFactors):
    """`factors` whose values stay on their devices. Only columns travel."""

    shares: Shares = eqx.field(static=True)
    factors: CholeskyFactors

    def is_positive_definite(self) -> Array:
        return self.factors.is_positive_definite()

    def solve(self, columns: Array) -> Array:
        return self.shares.apply(CholeskyFactors.solve, self.factors, columns)

    def solve_adjoint(self, columns: Array) -> Array:
        return self.shares.apply(CholeskyFactors.solve_adjoint, self.factors, columns)

    def multiply(self, columns: Array) -> Array:
        return self.shares.apply(CholeskyFactors.multiply, self.factors, columns)

    def map_inverse(self, fn: Callable[..., Any], *arrays: Array, size: int | None = None) -> Any:
        def share(factors: CholeskyFactors, *arrays: Array) -> Any:
            return factors.map_inverse(fn, *arrays, size=size)

        return self.shares.apply(share, self.factors, *arrays)


def _gathered(shares: Any) -> Any:
    return jax.lax.all_gather(jax.tree.map(jnp.asarray, shares), _AXIS, tiled=True)
