"""The back end for any device: plain JAX."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.linalg.backend import Backend


@dataclass(frozen=True)
class JaxBackend(Backend):
    """XLA's own batched routines. Programs that use it hold no callback, and can be exported."""

    def _factorise(self, matrices: Array) -> Array:
        return jax.lax.linalg.cholesky(matrices, symmetrize_input=False)

    def _invert(self, factors: Array) -> Array:
        identity = jnp.broadcast_to(jnp.eye(factors.shape[-1], dtype=factors.dtype), factors.shape)
        return self.solve_adjoint(factors, self.solve(factors, identity))

    def solve(self, factors: Array, columns: Array, transpose: bool = False) -> Array:
        return jax.lax.linalg.triangular_solve(
            factors, columns, left_side=True, lower=True, transpose_a=transpose
        )

    def solve_adjoint(self, factors: Array, columns: Array) -> Array:
        return jax.lax.linalg.triangular_solve(
            factors, columns, left_side=True, lower=True, transpose_a=True, conjugate_a=True
        )
