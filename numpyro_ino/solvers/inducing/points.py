"""The inducing points, and the features through which they see every other value."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.mesh import MeshOperator
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.memory import at_once, split_evenly
from numpyro_ino.pytree import Pytree

# On a mesh the first layers take a batch of values at a time, with up to so many features in all.
BATCH_FEATURES = 8_000_000
_BYTES_PER_FEATURE = 80

# Called as step(state, the values' rows, their features, their unexplained variance).
Step = Callable[[Any, Array, Array, Array], tuple[Any, Any]]


class InducingPoints(Pytree):
    """The inducing points, which of them are not padding, and their covariance's factor."""

    backend: Backend = eqx.field(static=True)
    points: Array
    real: Array
    root: Array

    def features(self, covariance: CovarianceOperator, at: Array) -> tuple[Array, Array]:
        """Whitened features `(points, len(at))`, and the variance that they leave unexplained.

        Both are the operator's own, without the residual.
        """
        return self.whiten(*self.cross(covariance, at))

    def cross(self, covariance: CovarianceOperator, at: Array) -> tuple[Array, Array]:
        """The operator's covariance `(points, len(at))` with the rows `at`, and their variance."""
        return covariance.without_residual.entries_against(self.points, at)(jnp.arange(len(at)))

    def whiten(self, cross: Array, variance: Array) -> tuple[Array, Array]:
        """`features`, from `cross`."""
        whitened = self.backend.solve(self.root, (cross * self.real[:, None])[None])[0]
        return whitened, jnp.maximum(variance - jnp.sum(whitened**2, 0), 0)

    def scan(
        self, covariance: CovarianceOperator, step: Step, start: Any, tiles: np.ndarray
    ) -> tuple[Any, Any]:
        """`lax.scan` over `tiles` `(tiles, size)` of rows, each with its `features`.

        Rows from `covariance.size` on are padding, and whole tiles of them are skipped.
        """
        (count, size), last = tiles.shape, covariance.size - 1
        most = at_once(BATCH_FEATURES, _BYTES_PER_FEATURE) // (size * covariance.entry_size[1])
        # A grid's patches cost too little to be worth keeping.
        keeps = isinstance(covariance.plain, MeshOperator)
        batches, each = split_evenly(count, most // covariance.terms if keeps else 1)
        padded = np.pad(tiles, ((0, batches * each - count), (0, 0)), constant_values=last + 1)

        def batch(state: Any, rows: Array) -> tuple[Any, Any]:
            # Padding runs on through the nodes, as the layers prefer them evenly visited.
            at = jnp.where(rows > last, np.arange(rows.size).reshape(rows.shape) % (last + 1), rows)
            entries = covariance.without_residual.entries_against(self.points, at.ravel())

            def real(state: Any, k: Array) -> tuple[Any, Any]:
                return step(state, rows[k], *self.whiten(*entries(k * size + jnp.arange(size))))

            def tile(state: Any, k: Array) -> tuple[Any, Any]:
                nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(real, state, k)[1])
                return jax.lax.cond(rows[k, 0] > last, lambda x, _: (x, nothing), real, state, k)

            return jax.lax.scan(tile if batches * each > count else real, state, jnp.arange(each))

        state, results = jax.lax.scan(batch, start, jnp.reshape(padded, (batches, each, size)))
        return state, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)
