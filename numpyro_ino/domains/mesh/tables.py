"""A mesh's large arrays, as constants of compiled programs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.precision import cache_per_precision


def constant(table: np.ndarray) -> Array:
    """`table`, hidden from the compiler, which would take long to fold operations on it."""
    return jax.lax.optimization_barrier(jnp.asarray(table))


def eigenvectors(mesh: Mesh) -> Array:
    """`(m, k)`. A program holds one copy, however often it asks."""
    return constant(_eigenvectors(mesh))


@cache_per_precision
def _eigenvectors(mesh: Mesh) -> np.ndarray:
    return mesh.eigenpairs().vectors.view()
