"""One draw of the posterior operator, evaluated at inputs that arrive one after another.

Each new input adds a row to the Cholesky factor of the path's own outputs, so its output is drawn
given the earlier ones.
"""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.grid.modes import modes_of
from numpyro_ino.kernels.gram import Gram
from numpyro_ino.solvers.base import Factor
from numpyro_ino.solvers.linalg import Algebra, adjoint, diagonals, plus_diagonal
from numpyro_ino.solvers.spectral_factor import SpectralFactor

# Paths are many and small, which suits JAX's own batched routines.
_ALGEBRA = Algebra(lapack=False)
# A path that comes to rest repeats its input. This share of the prior's variance keeps it regular.
_JITTER = 1e-14


class Path(eqx.Module):
    """A path's past, with room for all its steps. A step takes `size` rows in each block.

    Attributes:
        inputs: `(steps, *grid.shape, channels)`.
        features: `(blocks, rank, steps·size)`, from `Factor.explain`.
        root: `(blocks, steps·size, steps·size)`, the identity where steps are still to come.
        white: `(blocks, steps·size, output channels)`, the draws so far.
    """

    inputs: Array
    features: Array
    root: Array
    white: Array

    @classmethod
    def empty(cls, gram: Gram, factor: Factor, steps: int) -> "Path":
        mean, features, _ = jax.eval_shape(factor.explain, gram, gram.inputs[:1])
        (_, blocks, rank, size), dtype = features.shape, features.dtype
        return cls(
            jnp.zeros((steps, *gram.inputs.shape[1:])),
            jnp.zeros((blocks, rank, steps * size), dtype),
            jnp.tile(jnp.eye(steps * size, dtype=dtype), (blocks, 1, 1)),
            jnp.zeros((blocks, steps * size, mean.shape[-1]), dtype),
        )


def advance(
    paths: Path, gram: Gram, factor: Factor, step: Array, inputs: Array, noise: Array, white: Array
) -> tuple[Path, tuple[Array, Array, Array]]:
    """Evaluate each of a stack of paths at its next input.

    Args:
        inputs: `(paths, *grid.shape, channels)`.
        noise: Its variance, which broadcasts against `grid.shape`.
        white: Standard normal values, of the outputs' shape.

    Returns:
        The longer paths; and for the new outputs the posterior's mean, its noise-free variance
        `(paths, *grid.shape)`, and each path's deviation from that mean.
    """
    grid, modal = gram.grid, isinstance(factor, SpectralFactor)
    mean, features, weights = factor.explain(gram, inputs)
    size = features.shape[-1]
    start = step * size
    noise = noise.ravel() if modal else (noise * grid.noise_factor).ravel()

    def one(path: Path, new: Array, features: Array, white: Array) -> tuple[Path, Array, Array]:
        seen = path.inputs.at[step].set(new)
        known = jax.lax.dynamic_update_slice_in_dim(path.features, features, start, 2)
        prior = factor.prior_blocks(replace(gram, inputs=seen), step)
        cross = prior - adjoint(known) @ (weights[:, None] * features)
        own = jax.lax.dynamic_slice_in_dim(cross, start, size, 1)
        past = jnp.arange(cross.shape[1]) < start
        row = adjoint(_ALGEBRA.solve(path.root, cross * past[:, None]))
        jitter = _JITTER * jnp.abs(prior).max() + jnp.finfo(noise.dtype).tiny ** 0.5
        corner = _ALGEBRA.cholesky(plus_diagonal(own - row @ adjoint(row), noise + jitter))
        row = jax.lax.dynamic_update_slice_in_dim(row, corner, start, 2)
        fresh = modes_of(grid).white(white)[:, None] if modal else white.reshape(1, size, -1)
        draws = jax.lax.dynamic_update_slice_in_dim(path.white, fresh, start, 1)
        root = jax.lax.dynamic_update_slice_in_dim(path.root, row, start, 1)
        variance, deviation = jnp.maximum(diagonals(own), 0), row @ draws
        if modal:
            variance = modes_of(grid).pointwise_variance(variance[:, 0])
            deviation = modes_of(grid).synthesise(deviation[:, 0])
        deviation = grid.spread(deviation.reshape(1, *white.shape)[:, grid.free])[0]
        return Path(seen, known, root, draws), variance.reshape(grid.shape), deviation

    paths, variance, deviation = jax.vmap(one)(paths, inputs, features, white)
    return paths, (mean, variance, deviation)
