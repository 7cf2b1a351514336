"""The distribution of the outputs for new inputs."""

import math
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import logsumexp
from jax.typing import ArrayLike

from numpyro_ino.checks import as_floats, check_finite
from numpyro_ino.distributions import mixtures
from numpyro_ino.distributions.arguments import as_deviation, check_event
from numpyro_ino.distributions.batching import FunctionDistribution
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.query import Query
from numpyro_ino.labels import Labels
from numpyro_ino.linalg import default_backend
from numpyro_ino.linalg.matrices import plus_diagonal
from numpyro_ino.memory import require_memory_for_draws
from numpyro_ino.precision import array_module, in_float64, is_concrete, to_numpy


def _in_own_precision(method: Callable[..., Any]) -> Callable[..., Any]:
    """A `Posterior` predicts in float64 even where JAX is set to float32."""

    @wraps(method)
    def wrapper(self: "Prediction", *args: Any, **kwargs: Any) -> Any:
        double = self._query.inputs.dtype == np.float64
        return (in_float64(method) if double else method)(self, *args, **kwargs)

    return wrapper


class Prediction(FunctionDistribution):
    """Predicted outputs: a NumPyro distribution of batch shape `(n_new,)`, a function an event.

    From a `Posterior` it is an equal mixture of one Gaussian per draw. Each quantity is computed
    when it is asked for, a few functions at a time.

    Examples:
        >>> from numpyro_ino import Grid, InfiniteNO, MaternConv
        >>> f = np.random.default_rng(0).normal(size=(5, 16))
        >>> prior = InfiniteNO(MaternConv(1.0, 1.5), f, Grid(16), noise=0.1)
        >>> lower, upper = prior.condition(f).predict(f[:2]).interval(0.9)
        >>> lower.shape
        (2, 16)
    """

    pytree_data_fields = ("_query",)
    pytree_aux_fields = ("_labels",)

    def __init__(self, query: Query, labels: Labels | None = None) -> None:
        self._query, self._labels = query, labels or Labels()
        channels = query.ensemble.processes.out_channels
        event = query.domain.shape + ((channels,) if channels else ())
        super().__init__(() if query.single else query.shape[:1], event)

    @property
    def grid(self) -> Any:
        """The grid of the outputs."""
        return self._query.domain

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return jnp.shape(self._query.inputs)[: -self._query.input_domain.ndim - 2]

    @property
    def mean(self) -> Array:
        """The predicted functions, `(n_new, *grid.shape[, channels])`."""
        return self._moments()[0]

    @property
    def variance(self) -> Array:
        """The variance at each point."""
        return self._moments()[1]

    @property
    def std(self) -> Array:
        """The standard deviation at each point."""
        return self._moments()[2]

    @_in_own_precision
    def relative_error(self, truth: ArrayLike) -> Array:
        """‖mean − truth‖ / ‖truth‖ for each function, `(n_new,)`. NaN in `truth` is left out."""
        truth, event = self.as_outputs("truth", truth), tuple(range(-self.event_dim, 0))
        if truth.shape != self.shape():
            raise ValueError(
                f"truth has shape {truth.shape}, but the prediction has {self.shape()}. Give the "
                "outputs of the inputs that were predicted."
            )
        mean = to_numpy(self.mean)
        xp = array_module(mean, truth)
        sizes = xp.nansum(truth**2, event)
        if is_concrete(sizes) and not np.all(np.isfinite(sizes) & (sizes > 0)):
            raise ValueError(
                "A function in truth is zero, missing or infinite, and so has no relative error. "
                "Leave it out."
            )
        return jax.device_put(xp.sqrt(xp.nansum((mean - truth) ** 2, event) / sizes))

    @_in_own_precision
    def interval(self, prob: float = 0.9) -> tuple[Array, Array]:
        """The central interval `(lower, upper)` that holds `prob` of the mass at each point."""
        if is_concrete(prob) and not (np.ndim(prob) == 0 and 0 < prob < 1):
            raise ValueError(f"prob must be one number between 0 and 1, such as 0.9, not {prob}.")
        if self.stack_shape:
            return self.map_stack(lambda each: each.interval(prob))
        return self._joined(mixtures.interval(*part, prob) for part in self._marginals())

    @_in_own_precision
    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        """Whole functions. Given the hyperparameters, those of a batch are independent."""
        assert key is not None
        if stack := self.stack_shape:
            keys = jax.random.split(key, stack)
            draws = self.map_stack(lambda each, key: each.sample(key, sample_shape), keys)
            axes = np.arange(len(stack))
            return jnp.moveaxis(draws, axes.tolist(), (axes + len(sample_shape)).tolist())
        count, available = math.prod(sample_shape), len(self._query.ensemble)
        require_memory_for_draws(count, self.shape())
        draws, order, keys = _plan_samples(key, count, available, self._query.shape[0])
        each = max(math.ceil(count / len(draws)), 1)
        parts = self._query.chunks(
            _sample, joint=True, width=each, by_function=keys, shared=np.zeros(each), draws=draws
        )
        return _in_order(list(parts), order, self.shape(tuple(sample_shape)))

    @_in_own_precision
    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        """The joint log density of each function's values."""
        values, shape = self.as_outputs("value", value), self._query.shape
        check_event("value", values.shape, self.event_shape, self.grid)
        check_finite("value", values, "For some of the points only, use project.")
        batch = self.broadcast_batch(values)
        values = array_module(values).broadcast_to(values, batch + self.event_shape)
        if self.stack_shape:
            outer = batch[: len(batch) - len(self._batch_shape)]
            return self.map_stack(Prediction.log_prob, values, shape=outer)
        if not values.size:
            return jnp.zeros(batch)
        columns = values.reshape(-1, *shape)
        by_function = array_module(columns).moveaxis(columns, 0, -1)
        parts = self._query.chunks(
            _log_prob, joint=True, width=len(columns), by_function=by_function
        )
        return _mixture_density(list(parts), batch)

    @_in_own_precision
    def project(self, matrix: ArrayLike, noise: ArrayLike = 0) -> dist.Distribution:
        """The joint distribution of k linear measurements of each function, such as sensors.

        Args:
            matrix: `(k, *event_shape)`. Each measurement is the sum of a row times the function.
            noise: The standard deviation of the measurements' own noise: one, or one for each.

        Returns:
            A multivariate normal with event shape `(k,)`, or a mixture of one per draw.
        """
        rows, noise = self.as_outputs("matrix", matrix), as_deviation(noise)
        check_finite("matrix", rows)
        if rows.shape[1:] != self.event_shape or noise.shape not in ((), (1,), rows.shape[:1]):
            raise ValueError(
                f"matrix must have shape (k, {', '.join(map(str, self.event_shape))}), with one "
                f"noise or k, but they have shapes {rows.shape} and {noise.shape}."
            )
        mean, root = self.map_stack(lambda each: each._projections(rows, noise))
        if mean.shape[-2] == 1:
            return dist.MultivariateNormal(mean[..., 0, :], scale_tril=root[..., 0, :, :])
        normals = dist.MultivariateNormal(mean, scale_tril=root)
        return dist.MixtureSameFamily(
            dist.Categorical(logits=jnp.zeros(normals.batch_shape)), normals
        )

    @_in_own_precision
    def as_outputs(self, name: str, values: Any) -> Any:
        """`values` as an array, with any named dimensions in the order of the training outputs."""
        return as_floats(name, self._labels.align(name, values))

    def __getstate__(self) -> dict[str, Any]:
        return to_numpy(vars(self))  # JAX's own arrays may be unpickled in float32

    def _projections(self, rows: Array, noise: Array) -> tuple[Array, Array]:
        """The means `(*batch, draws, k)` of the measurements, and their Cholesky factors."""
        parts = self._query.chunks(
            _project,
            joint=True,
            width=len(rows),
            shared=(rows.reshape(len(rows), *self._query.shape[1:]), noise),
        )
        mean, root = (
            array_module(x).concatenate(x, 1).swapaxes(0, 1) for x in zip(*parts, strict=True)
        )
        return (mean[0], root[0]) if self._query.single else (mean, root)

    @_in_own_precision
    def _moments(self) -> tuple[Array, Array, Array]:
        if self.stack_shape:
            return self.map_stack(Prediction._moments)
        if "_kept_moments" in vars(self):
            return self._kept_moments
        moments = self._joined(mixtures.moments(*part) for part in self._marginals())
        if is_concrete(moments):
            self._kept_moments: tuple[Array, Array, Array] = moments
        return moments

    def _marginals(self) -> Iterable[tuple[Array, Array]]:
        """Each draw's means and variances by chunk, which are kept if there is just one chunk."""
        if "_kept_marginals" in vars(self):
            yield self._kept_marginals
            return
        for part in self._query.marginals():
            if part[0].shape[1] == self._query.shape[0] and is_concrete(part):
                self._kept_marginals: tuple[Array, Array] = part
            yield part

    def _joined(self, parts: Iterable[tuple[Array, ...]]) -> Any:
        """Join each result over the chunks of functions."""
        results = zip(*to_numpy(list(parts)), strict=True)
        joined = (array_module(x).concatenate(x).reshape(self.shape()) for x in results)
        return jax.device_put(tuple(joined))


@partial(jax.jit, static_argnums=(1, 2, 3))
def _plan_samples(key: Array, count: int, available: int, functions: int) -> tuple[Array, ...]:
    """The draws to sample from, the order of their samples, and each function's key."""
    choose, noise, shuffle = jax.random.split(key, 3)
    draws = jax.random.permutation(choose, available)[: max(count, 1)]
    order = jax.random.permutation(shuffle, len(draws) * max(math.ceil(count / len(draws)), 1))
    return draws, order[:count], jax.random.split(noise, functions)


@partial(jax.jit, static_argnums=2)
def _in_order(parts: list[Array], order: Array, shape: tuple[int, ...]) -> Array:
    samples = [jnp.moveaxis(x, -1, 0).reshape(-1, *x.shape[1:-1])[order] for x in parts]
    return jnp.concatenate(samples, 1).reshape(shape)


@partial(jax.jit, static_argnums=1)
def _mixture_density(parts: list[Array], batch: tuple[int, ...]) -> Array:
    total = jnp.concatenate([logsumexp(part, 0) - math.log(len(part)) for part in parts])
    return total.T.reshape(batch)


def _log_prob(gaussian: Gaussian, _: Array, values: Array, __: None) -> Array:
    return gaussian.log_prob(values)


def _sample(gaussian: Gaussian, draw: Array, keys: Array, columns: Array) -> Array:
    normal = partial(jax.random.normal, shape=gaussian.mean.shape[1:] + columns.shape)
    return gaussian.sample(jax.vmap(lambda key: normal(jax.random.fold_in(key, draw)))(keys))


def _project(gaussian: Gaussian, _: Array, __: None, shared: tuple) -> tuple[Array, Array]:
    mean, covariance = gaussian.project(shared[0])
    return mean, default_backend().root(plus_diagonal(covariance, shared[1] ** 2))
