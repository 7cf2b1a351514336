"""The spectral log density over a mesh of devices.

Each device evaluates some tiles of function pairs at every frequency. It hands each tile out at
once, and so comes to hold every pair at some frequencies, whose blocks it factorises.
"""

import math
from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.spectral.modes import FourierModes
from numpyro_ino.linalg.backend import Backend

_AXIS = "devices"


def sharded_log_density(
    mesh: Mesh,
    backend: Backend,
    covariance: CovarianceOperator,
    modes: FourierModes,
    noise: Array,
    coefficients: Array,
) -> Array:
    """The density of `coefficients` `(modes, n, channels)`, with `noise` `(n,)` as a variance."""
    # Copies of the last mode, which count for nothing, make the number divide.
    index = np.arange(math.ceil(len(modes) / mesh.size) * mesh.size)
    padded = np.minimum(index, len(modes) - 1)
    weights = modes.multiplicity[padded] * (index == padded) * 1.0

    def exchange(tile: Array) -> Array:
        return jax.lax.all_to_all(tile, _AXIS, split_axis=0, concat_axis=2, tiled=True)

    def share(
        covariance: CovarianceOperator,
        noise: Array,
        rows: Array,
        weights: Array,
        coefficients: Array,
    ) -> Array:
        blocks = covariance.blocks(modes.select(padded), rows[0], exchange)
        return backend.log_density(blocks, noise, coefficients, weights)[None]

    whole, split = PartitionSpec(), PartitionSpec(_AXIS)
    shares: Callable = jax.shard_map(
        share,
        mesh=Mesh(mesh.devices.ravel(), (_AXIS,)),
        in_specs=(whole, whole, split, split, split),
        out_specs=split,
        check_vma=False,
    )
    rows = covariance.block_tiles(mesh.size)
    rows = rows.reshape(-1, mesh.size, rows.shape[1]).swapaxes(0, 1)
    return shares(covariance, noise, rows, weights, coefficients[padded]).sum()
