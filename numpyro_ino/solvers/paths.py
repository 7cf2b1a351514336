"""One draw of the posterior operator: at inputs that arrive one after another, or all at once.

Each new input adds a row to the Cholesky factor of the path's own outputs, so its output is drawn
given the earlier ones. A path starts by drawing the values that training lacked.
"""

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.jax_backend import JaxBackend
from numpyro_ino.linalg.matrices import adjoint, plus_diagonal
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers.factor import PathFactor, require_joint_memory

# Paths are many and small, which suits JAX's own batched routines.
_BACKEND = JaxBackend()
# A path that comes to rest repeats its input. This share of the prior's variance keeps it regular.
_JITTER = 1e-14


class Path(Pytree):
    """A path's past, with room for all its steps. A step takes `size` rows in each block.

    Attributes:
        inputs: `(steps, *domain.shape, channels)`.
        features: `(blocks, rank, steps·size)`, from `PathFactor.posterior_update`.
        root: `(blocks, steps·size, steps·size)`, the identity where steps are still to come.
        normals: `(blocks, steps·size, output channels)`, the draws so far.
        shift: From `PathFactor.gap_shift`.
    """

    inputs: Array
    features: Array
    root: Array
    normals: Array
    shift: Array | None

    @classmethod
    def start(
        cls, covariance: CovarianceOperator, factor: PathFactor, steps: int, normals: Array
    ) -> "Path":
        """With standard normal values for the gaps, `(factor.gap_count, output channels)`."""
        mean, features, _ = jax.eval_shape(
            factor.posterior_update, covariance, covariance.inputs[:1]
        )
        (_, blocks, rank, size), dtype = features.shape, features.dtype
        return cls(
            jnp.zeros((steps, *covariance.inputs.shape[1:])),
            jnp.zeros((blocks, rank, steps * size), dtype),
            jnp.tile(jnp.eye(steps * size, dtype=dtype), (blocks, 1, 1)),
            jnp.zeros((blocks, steps * size, mean.shape[-1]), dtype),
            factor.gap_shift(normals),
        )


def advance(
    paths: Path,
    covariance: CovarianceOperator,
    factor: PathFactor,
    step: Array,
    inputs: Array,
    noise_variance: Array,
    normals: Array,
) -> tuple[Path, tuple[Array, Array, Array]]:
    """Evaluate each of a stack of paths at its next input.

    Args:
        inputs: `(paths, *domain.shape, channels)`.
        noise_variance: It broadcasts against `domain.shape`.
        normals: Standard normal values, `(paths, m·normals_per_value, output channels)`.

    Returns:
        The longer paths; and for the new outputs the posterior's mean, its variance with no noise
        and no gaps `(paths, *domain.shape)`, and each path's deviation from that mean.
    """
    domain, basis = covariance.domain, factor.path_basis(covariance)
    mean, features, signs = factor.posterior_update(covariance, inputs)
    size = features.shape[-1]
    start = step * size
    residual, white = basis.noise(covariance, noise_variance)

    def one(path: Path, new: Array, features: Array, normals: Array) -> tuple[Path, Array, Array]:
        seen = path.inputs.at[step].set(new)
        known = jax.lax.dynamic_update_slice_in_dim(path.features, features, start, 2)
        prior = basis.prior(covariance.without_residual.with_inputs(seen), step)
        cross = prior - adjoint(known) @ (signs[:, None] * features)
        diagonal = jax.lax.dynamic_slice_in_dim(cross, start, size, 1) + residual
        past = jnp.arange(cross.shape[1]) < start
        row = adjoint(_BACKEND.solve(path.root, cross * past[:, None]))
        jitter = _JITTER * jnp.abs(prior).max() + jnp.finfo(white.dtype).tiny ** 0.5
        corner = _BACKEND.cholesky(plus_diagonal(diagonal - row @ adjoint(row), white + jitter))
        row = jax.lax.dynamic_update_slice_in_dim(row, corner, start, 2)
        fresh = basis.standard_normal(normals)
        draws = jax.lax.dynamic_update_slice_in_dim(path.normals, fresh, start, 1)
        root = jax.lax.dynamic_update_slice_in_dim(path.root, row, start, 1)
        shifted = 0 if path.shift is None else adjoint(features) @ path.shift
        variance, deviation = basis.at_nodes(diagonal, row @ draws + shifted)
        deviation = domain.spread(deviation[None, domain.free])[0]
        return Path(seen, known, root, draws, path.shift), variance, deviation

    paths, variance, deviation = jax.vmap(one)(paths, inputs, features, normals)
    return paths, (mean, variance, deviation)


def draw_together(
    backend: Backend,
    covariance: CovarianceOperator,
    factor: PathFactor,
    inputs: Array,
    key: Array,
    columns: int,
) -> Array:
    """Deviations from the mean at all the `inputs`, `(count, *domain.shape, columns)`.

    They are the operator's, and those of the residuals that are `shared`.
    """
    domain, basis, count = covariance.domain, factor.path_basis(covariance), len(inputs)
    _, features, signs = factor.posterior_update(covariance, inputs)
    (_, blocks, rank, size), order = features.shape, count * features.shape[-1]
    require_joint_memory(features.dtype.itemsize * blocks * order * (5 * order + 3 * rank), count)
    features = jnp.moveaxis(features, 0, 2).reshape(blocks, rank, order)
    among = covariance.without_residual.with_inputs(jnp.asarray(inputs))
    prior = jax.lax.map(lambda last: basis.prior(among, last), jnp.arange(count))
    prior = jnp.moveaxis(prior, 0, 2).reshape(blocks, order, order)
    for deviation, _, new in covariance.shared:
        own = basis.noise(covariance.with_residual(deviation), jnp.zeros(1))[0]
        same = jnp.eye(count) if new is None else new[:, None] == new
        prior += (same[:, None, :, None] * own[:, None, :, None]).reshape(prior.shape)
    root = backend.root(
        prior - adjoint(features) @ (signs[:, None] * features), jnp.abs(prior).max()
    )
    fresh, gaps = jax.random.split(key)
    normals = jax.random.normal(fresh, (count, domain.size * basis.normals_per_value, columns))
    standard = jax.vmap(basis.standard_normal, out_axes=1)(normals).reshape(blocks, order, columns)
    draws = root @ standard
    if (
        shift := factor.gap_shift(jax.random.normal(gaps, (factor.gap_count, columns)))
    ) is not None:
        draws += adjoint(features) @ shift
    none = jnp.zeros((blocks, size, size))
    values = jax.vmap(lambda x: basis.at_nodes(none, x)[1], 1)(
        draws.reshape(blocks, count, size, -1)
    )
    return domain.spread(values[:, domain.free])
