"""The inducing points, and the features through which they see every other value."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.causal import CausalOperator, in_windows
from numpyro_ino.covariance.mesh import MeshOperator
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.memory import at_once, split_evenly
from numpyro_ino.pytree import Pytree

# On a mesh the first layers take a batch of values at a time, with up to so many features in all.
BATCH_FEATURES = 8_000_000
_BYTES_PER_FEATURE = 80
# Matrix products reach their speed with about this many points at a time.
TILE = 1024

# Called as step(state, the values' rows, their features, their unexplained variance).
Step = Callable[[Any, Array, Array, Array], tuple[Any, Any]]


class InducingPoints(Pytree):
    """The inducing points, which of them are not padding, and their covariance's factor."""

    backend: Backend = eqx.field(static=True)
    points: Array
    real: Array
    root: Array

    @staticmethod
    def at(
        backend: Backend, covariance: CovarianceOperator, rows: Array, real: Array, root: Array
    ) -> "InducingPoints":
        """Those at some `rows` of a covariance without a residual."""
        if isinstance(covariance, CausalOperator) and covariance.has_windows:
            index = covariance.locate(rows)
            return WindowPoints(backend, covariance.windows(index), real, root)
        return InducingPoints(backend, rows, real, root)

    def against(self, covariance: CovarianceOperator, at: Array) -> Callable:
        """`cross`, as a function of some positions in `at`."""
        return covariance.without_residual.entries_against(self.points, at)

    def with_new(
        self, covariance: CovarianceOperator, inputs: Array, domain: Domain
    ) -> tuple[CovarianceOperator, Array]:
        """A covariance with new `inputs` on `domain`, which these points can read; their rows."""
        own = covariance.domain
        if own.continues(domain) and own.shape != domain.shape:
            raise ValueError(
                "For this kernel the inducing solver predicts only records of the training length. "
                'Use solver="dense", or let every CausalConv act on the inputs.'
            )
        both = jnp.concatenate([covariance.inputs, domain.interpolate(inputs, own)])
        return covariance.with_inputs(both), jnp.arange(covariance.size, len(both) * own.size)

    def features(self, covariance: CovarianceOperator, at: Array) -> tuple[Array, Array]:
        """Whitened features `(points, len(at))`, and the variance that they leave unexplained.

        Both are the operator's own, without the residual.
        """
        return self.whiten(*self.cross(covariance, at))

    def cross(self, covariance: CovarianceOperator, at: Array) -> tuple[Array, Array]:
        """The operator's covariance `(points, len(at))` with the rows `at`, and their variance."""
        return self.against(covariance, at)(jnp.arange(len(at)))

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
        # A mesh keeps a batch's windows for its tiles. On a grid the points' own patches would be
        # filtered again for each tile, so a few small tiles are taken as one.
        keeps = isinstance(covariance.plain, MeshOperator)
        most = most // covariance.terms if keeps else min(most, 2 * TILE // size)
        batches, each = split_evenly(count, most)
        padded = np.pad(tiles, ((0, batches * each - count), (0, 0)), constant_values=last + 1)

        def batch(state: Any, rows: Array) -> tuple[Any, Any]:
            # Padding runs on through the nodes, as the layers prefer them evenly visited.
            at = jnp.where(rows > last, np.arange(rows.size).reshape(rows.shape) % (last + 1), rows)
            features = (self._kept if keeps else self._at_once)(covariance, at)

            def real(state: Any, k: Array) -> tuple[Any, Any]:
                return step(state, rows[k], *features(k))

            def tile(state: Any, k: Array) -> tuple[Any, Any]:
                nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(real, state, k)[1])
                return jax.lax.cond(rows[k, 0] > last, lambda x, _: (x, nothing), real, state, k)

            return jax.lax.scan(tile if batches * each > count else real, state, jnp.arange(each))

        state, results = jax.lax.scan(batch, start, jnp.reshape(padded, (batches, each, size)))
        return state, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], results)

    def _kept(self, covariance: CovarianceOperator, tiles: Array) -> Callable[[Array], tuple]:
        """The `features` of one of some `tiles`, by its number. The first layers take them all."""
        entries, size = self.against(covariance, tiles.ravel()), tiles.shape[1]
        return lambda k: self.whiten(*entries(k * size + jnp.arange(size)))

    def _at_once(self, covariance: CovarianceOperator, tiles: Array) -> Callable[[Array], tuple]:
        """As `_kept`, with all the features computed together."""
        features, unexplained = self.features(covariance, tiles.ravel())
        features, unexplained = features.reshape(-1, *tiles.shape), unexplained.reshape(tiles.shape)
        return lambda k: (features[:, k], unexplained[k])


class WindowPoints(InducingPoints):
    """Those of a causal operator. The `points` are windows, so they serve any length of record."""

    @property
    def lags(self) -> int:
        return self.points.shape[1]

    def against_windows(self, causal: CausalOperator, lags: int) -> Callable:
        """`cross`, as a function of windows that have so many `lags`."""
        kernel = causal.on_windows(lags)
        own = kernel.filtered(self.points)

        def cross(windows: Array) -> tuple[Array, Array]:
            new = kernel.filtered(windows)
            return kernel.between(own, new), jnp.maximum(kernel.matched(new, new), 0)

        return cross

    def against(self, covariance: CovarianceOperator, at: Array) -> Callable:
        causal = in_windows(covariance)
        cross = self.against_windows(causal, lags := max(self.lags, causal.lags))

        def at_positions(positions: Array) -> tuple[Array, Array]:
            index = causal.locate(at[positions])
            values, variance = cross(causal.windows(index, lags))
            return values * causal.is_random(index), variance * causal.is_random(index)

        return at_positions

    def with_new(
        self, covariance: CovarianceOperator, inputs: Array, domain: Domain
    ) -> tuple[CovarianceOperator, Array]:
        own = covariance.domain
        own = in_windows(covariance).like_own(domain) if own.continues(domain) else own
        new = covariance.changed(inputs=jnp.asarray(domain.interpolate(inputs, own)), domain=own)
        return new, jnp.arange(new.size)


def random_rows(
    kept: Array, count: int, seed: Sequence[int], present: Array | None = None
) -> Array:
    """Random rows, those `kept` first, as if only the functions `present` existed."""
    size = len(kept)

    def shuffled(present: Any) -> np.ndarray:
        rows = np.repeat(np.asarray(present), size // len(present))
        own = np.random.default_rng(seed).permutation(rows.sum())
        return np.r_[np.flatnonzero(~rows), np.flatnonzero(rows)[own]].astype(np.int32)

    if present is None:
        order = jnp.asarray(shuffled([True]))
    else:
        shape = jax.ShapeDtypeStruct((size,), np.int32)
        order = jax.pure_callback(shuffled, shape, present, vmap_method="sequential")
    first = jax.lax.optimization_barrier(kept)[order]  # or the compiler searches it, slowly
    return order[jnp.nonzero(first, size=min(count, len(kept)), fill_value=-1)[0]]


def most_telling(matrix: Array, real: Array, count: int) -> Array:
    """The pivots of a Cholesky factor: each `real` row in turn that the others explain least."""

    def next_pivot(state: tuple[Array, Array], k: Array) -> tuple[tuple, Array]:
        columns, left = state
        pivot = jnp.argmax(left)
        column = matrix[pivot] - columns[:, pivot] @ columns
        column *= jnp.where(left[pivot] > floor, jnp.maximum(left[pivot], floor) ** -0.5, 0)
        return (columns.at[k].set(column), (left - column**2).at[pivot].set(-np.inf)), pivot

    matrix = jax.lax.stop_gradient(matrix)
    floor = jnp.finfo(matrix.dtype).eps * jnp.trace(matrix) + jnp.finfo(matrix.dtype).tiny
    start = jnp.zeros((count, len(matrix))), jnp.where(real, jnp.diagonal(matrix), -np.inf)
    return jax.lax.scan(next_pivot, start, jnp.arange(count))[1]
