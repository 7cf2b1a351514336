"""Whole records from a factor for one step, in time and memory that are linear in their length."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.causal import in_windows
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.memory import at_once, require_memory, split_evenly
from numpyro_ino.solvers.dense import Nodes
from numpyro_ino.solvers.factor import Factor, LowRankUpdate, Moments
from numpyro_ino.solvers.inducing.factor import InducingFactor
from numpyro_ino.solvers.inducing.points import WindowPoints
from numpyro_ino.solvers.low_rank import DenseColumns, LowRankCovariance
from numpyro_ino.solvers.predictive import PointCovariance, PredictiveCovariance
from numpyro_ino.solvers.problem import Observations
from numpyro_ino.solvers.recurrent.loop import STRETCH, Loop, Step

# Bands come from so many paths, which are always the same. Runs are held out in so many folds.
PATHS, _FOLDS = 128, 8
# A few paths do not span a long record, so densities take this share of their variance as white.
_WHITE_SHARE = 0.1
# The records that are followed together hold about so many values at a time.
_ENTRIES = 2**21


class RecurrentFactor(Factor):
    """The `model` of one step, in its `loop`."""

    draws_in_blocks: ClassVar[bool] = False

    model: InducingFactor
    loop: Loop

    def is_positive_definite(self) -> Array:
        return self.model.is_positive_definite()

    def predict(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Moments:
        parts = self._paths(covariance, inputs, input_domain, domain)
        return self._moments(*parts, domain, joint)

    def between(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Array:
        paths = _pooled(self._paths(covariance, inputs, input_domain, domain, alone=False)[1])
        return jnp.einsum("ixs,jys->ixjy" if joint else "ixs,jxs->ijx", paths, paths)

    def draw_between(
        self,
        backend: Backend,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        key: Array,
        columns: int,
        sets: int,
    ) -> Array:
        count, (shared, own) = columns // self.model.whitened.shape[-1], jax.random.split(key)
        weights, keys = _weights(self.model, shared, count), jax.random.split(own, len(inputs))
        paths = self._follow(covariance, inputs, keys, lambda key: (*weights, key))[1]
        return input_domain.interpolate(paths.reshape(*paths.shape[:2], columns), domain)

    def path_basis(self, covariance: CovarianceOperator) -> Nodes:
        return _WithoutPrior(covariance.domain, self.model.inducing.backend)

    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        mean, paths = self._paths(covariance, inputs, covariance.domain, covariance.domain)
        paths = _pooled(paths)
        return LowRankUpdate(mean, paths.mT[:, None], -jnp.ones(paths.shape[-1]))

    def _leave_out(
        self,
        covariance: CovarianceOperator,
        observations: Observations,
        groups: Array | None,
        joint: bool,
    ) -> tuple[None, Moments]:
        """Whole runs, in folds of neighbouring groups. None of their own outputs is fed to them."""
        labels = jnp.arange(covariance.count) if groups is None else jnp.asarray(groups)
        folds, key = labels * _FOLDS // (labels.max() + 1), jax.random.key(0)
        without = self.model.leaving(covariance, observations)
        stacked = jax.lax.map(
            lambda k: _weights(without(folds == k), key, PATHS), np.arange(_FOLDS)
        )
        inputs = (
            jnp.asarray(covariance.inputs).at[..., np.array(self.loop.fed_back, int)].set(np.nan)
        )
        parts = self._follow(covariance, inputs, folds, lambda k: (*(x[k] for x in stacked), key))
        return None, self._moments(*parts, covariance.domain, joint)

    def _paths(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        alone: bool = True,
    ) -> tuple[Array, Array]:
        """As `_follow`, on `domain`. Unless each record is taken `alone`, only what all share."""
        weights = _weights(self.model, key := jax.random.key(0), PATHS)
        arguments = (*weights, key if alone else None)
        mean, paths = self._follow(covariance, inputs, np.zeros(len(inputs)), lambda _: arguments)
        moved = input_domain.interpolate(paths.reshape(*paths.shape[:2], -1), domain)
        moved = moved.reshape(len(inputs), -1, *paths.shape[2:])
        return input_domain.interpolate(mean, domain), moved

    def _follow(
        self, covariance: CovarianceOperator, inputs: Array, items: Any, arguments: Callable
    ) -> tuple[Array, Array]:
        """`Loop.follow` for each of the `inputs`, with the last `arguments(its item)`."""
        points, count = self.model.inducing, len(inputs)
        assert isinstance(points, WindowPoints)
        causal = in_windows(covariance)
        lags = max(
            points.lags, *(x.lag_count(inputs.shape[1]) for x in causal.given.kernel.causal_layers)
        )
        whitener = points.backend.solve(points.root, jnp.diag(points.real * 1.0)[None])[0]
        step = Step(points.against_windows(causal, lags), whitener, lags)
        each = STRETCH * max(len(whitener), lags * inputs.shape[-1])
        tiles, tile = split_evenly(count, at_once(_ENTRIES, 100) // each)
        rows = np.minimum(np.arange(tiles * tile), count - 1).reshape(tiles, tile)
        follow = jax.vmap(lambda x, item: self.loop.follow(step, x, *arguments(item)))
        results = jax.lax.map(lambda x: follow(*x), (jnp.asarray(inputs)[rows], items[rows]))
        mean, paths = (x.reshape(-1, *x.shape[2:])[:count] for x in results)
        return mean, paths

    def _moments(self, mean: Array, paths: Array, domain: Domain, joint: bool) -> Moments:
        paths, backend = _pooled(paths), self.model.inducing.backend
        variance = jnp.sum(paths**2, -1)
        return Moments(mean, variance, PathCovariance(domain, backend, paths) if joint else None)


class PathCovariance(PredictiveCovariance):
    """Each function's is the sum of the products of its `paths`, `(count, m, paths)`."""

    paths: Array

    def log_prob(self, residuals: Array, noise_variance: Array) -> Array:
        return self._each(LowRankCovariance.log_prob, residuals, noise_variance)

    def marginal_log_prob(self, residuals: Array, noise_variance: Array, kept: Array) -> Array:
        kept = jnp.broadcast_to(kept, self.paths.shape[:2])
        return self._each(LowRankCovariance.marginal_log_prob, residuals, noise_variance, kept)

    def sample(self, normals: Array, noise_variance: Array) -> Array:
        return self._each(LowRankCovariance.sample, normals, noise_variance)

    def project(self, functionals: Array, noise_variance: Array) -> Array:
        return self._each(LowRankCovariance.project, functionals, noise_variance)

    def as_points(self) -> PointCovariance:
        count, size, _ = self.paths.shape
        require_memory(32 * count * size**2, f"The covariance of {size:,} steps", "Take fewer.")
        matrices = self._each(lambda x: x.as_points().matrices)
        return PointCovariance(self.domain, self.backend, matrices, matrices.max())

    def _each(self, method: Callable, *arrays: Array) -> Array:
        def one(item: tuple[Array, ...]) -> Array:
            paths, *own = item
            variance = jnp.sum(paths**2, 1)[None]
            cores = (1 - _WHITE_SHARE) * jnp.eye(paths.shape[1])[None]
            parts = cores, _WHITE_SHARE * variance, variance.sum(1), variance.max()
            alone = LowRankCovariance(self.domain, self.backend, DenseColumns(paths), *parts)
            return method(alone, *(x[None] for x in own))[0]

        whole = (jnp.broadcast_to(x, (len(self.paths), *x.shape[1:])) for x in arrays)
        return jax.lax.map(one, (self.paths, *whole))


class _WithoutPrior(Nodes):
    """For an update whose features are the whole of the posterior's covariance."""

    def prior(self, covariance: CovarianceOperator, last: Array) -> Array:
        return jnp.zeros((1, covariance.size, self.size))


def _weights(model: InducingFactor, key: Array, paths: int) -> tuple[Array, Array]:
    """The mean weights of the inducing values' covariances, and each path's change of them."""
    points, channels = model.whitened.shape
    normals = jax.random.normal(jax.random.fold_in(key, 1), (points, channels * paths))
    both = model.weights(jnp.concatenate([model.whitened, normals], 1))
    return both[:, :channels], both[:, channels:].reshape(points, channels, paths)


def _pooled(paths: Array) -> Array:
    """A root `(count, m, k)` of their covariance. The channels of one set share it."""
    flat = paths.reshape(*paths.shape[:2], -1)
    return flat / np.sqrt(flat.shape[-1])
