"""The distribution of the outputs for new inputs."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas
import xarray
from jax import Array
from jax.scipy.special import logsumexp
from jax.typing import ArrayLike
from scipy import special

from numpyro_ino.checks import as_floats, check_finite, check_probability
from numpyro_ino.distributions.arguments import as_deviation, check_event
from numpyro_ino.distributions.batching import FunctionDistribution
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.mixture import Mixture
from numpyro_ino.distributions.normal_mixtures import Marginals
from numpyro_ino.distributions.query import Query
from numpyro_ino.distributions.transforms import Transform
from numpyro_ino.distributions.vtk import write_fields
from numpyro_ino.domains import Mesh
from numpyro_ino.labels import Labels
from numpyro_ino.labels.axes import drawable
from numpyro_ino.labels.records import like_training
from numpyro_ino.labels.runs import Runs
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

    From a `Posterior` it is a mixture of one Gaussian per draw, put through the model's transform
    if it has one. Each quantity is computed when it is asked for, a few functions at a time. Points
    outside the domain, such as land, are NaN, and densities, errors and `project` skip them.

    Examples:
        >>> from numpyro_ino import Grid, InfiniteNO, MaternConv
        >>> f = np.random.default_rng(0).normal(size=(5, 16))
        >>> prior = InfiniteNO(MaternConv(1.0, 1.5), f, Grid(16), noise=0.1)
        >>> lower, upper = prior.condition(f).predict(f[:2]).interval(0.9)
        >>> lower.shape
        (2, 16)
    """

    pytree_data_fields = ("_mixture",)
    pytree_aux_fields = ("_labels",)

    def __init__(self, mixture: Mixture, labels: Labels | None = None, runs: Any = None) -> None:
        self._mixture, self._labels, self._runs = mixture, labels or Labels(), runs
        query = mixture.first
        channels = query.ensemble.processes.out_channels
        event = query.domain.shape + ((channels,) if channels else ())
        super().__init__(() if query.single else query.shape[:1], event)

    @property
    def _query(self) -> Query:
        return self._mixture.first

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
        truth = self._for_user(self._labels.to_grid(truth))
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
        check_probability(prob)
        if self.stack_shape:
            return self.map_stack(lambda each: each.interval(prob))
        return self._joined(self._mixture.intervals(self._marginals(), prob))

    @_in_own_precision
    def sample(
        self, key: Array | None, sample_shape: tuple[int, ...] = (), joint: bool = True
    ) -> Array:
        """Whole functions, `(*sample_shape, n_new, *grid.shape[, channels])`.

        Args:
            joint: Whether one sampled operator acts on all the inputs, so that differences and
                averages of the outputs have the right spread. If false, the functions are
                independent given the hyperparameters, which takes less time and memory. Those of
                `cross_validate` always are.
        """
        assert key is not None
        if stack := self.stack_shape:
            keys = jax.random.split(key, stack)
            draws = self.map_stack(lambda each, key: each.sample(key, sample_shape, joint), keys)
            axes = np.arange(len(stack))
            return jnp.moveaxis(draws, axes.tolist(), (axes + len(sample_shape)).tolist())
        require_memory_for_draws(count := math.prod(sample_shape), self.shape())
        samples = to_numpy(self._mixture.sample(key, count, joint))
        return jax.device_put(self._for_user(samples.reshape(self.shape(tuple(sample_shape)))))

    @_in_own_precision
    def contrast(self, weights: Any) -> "Prediction":
        """The prediction of k weighted sums of the outputs, such as a difference or an average.

        Each function's noise counts as it does here. The result is exact without calibration or a
        transform. Otherwise its bands and densities match two moments at each draw.

        Args:
            weights: `(k, n_new)`; or `(n_new,)`, for one sum without an axis of sums. The columns
                of a DataFrame are matched to the labels of the runs.

        Examples:
            >>> posterior.predict(two_inputs).contrast([[1, -1]]).interval(0.9)  # doctest: +SKIP
        """
        if self.stack_shape or not self._query.one_operator:
            raise ValueError(
                "contrast takes the functions of one call of predict. Those of cross_validate, or "
                "of a stack under vmap or scan, do not come from one operator."
            )
        table = isinstance(weights, pandas.DataFrame)
        given = Runs(np.asarray(weights).T, weights.columns) if table else Runs.of_vector(weights)
        rows = given.following(
            "weights", Runs(None, getattr(self, "_runs", None)), "the prediction"
        )
        rows, count = as_floats("weights", rows.T if table else rows), self._query.shape[0]
        if rows.ndim not in (1, 2) or rows.shape[-1] != count or not rows.size:
            raise ValueError(
                f"weights has shape {rows.shape}, but must be (k, {count}): a row for each sum, "
                "and a column for each predicted function."
            )
        check_finite("weights", rows)
        mixture = self._mixture.contrast(rows.reshape(-1, count))
        queries = tuple(replace(x, single=rows.ndim == 1) for x in mixture.queries)
        labels = replace(self._labels, run="contrast")
        return Prediction(
            replace(mixture, queries=queries), labels, weights.index if table else None
        )

    @_in_own_precision
    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        """The joint log density of each function's values.

        It leaves out any values that were `known`; and after `Posterior.cross_validate`, those that
        training lacked.
        """
        values, shape = self.as_outputs("value", value), self._query.shape
        check_event("value", values.shape, self.event_shape, self.grid)
        if self.stack_shape:
            batch = self.broadcast_batch(values)
            values = array_module(values).broadcast_to(values, batch + self.event_shape)
            outer = batch[: len(batch) - len(self._batch_shape)]
            return self.map_stack(Prediction.log_prob, values, shape=outer)
        values = self._outside_as(0, self._labels.to_grid(values))
        if (observed := self._mixture.observed) is not None:
            values = array_module(values).where(observed.reshape(self.shape()), values, 0)
        check_finite("value", values, "For some of the points only, use project.")
        batch = self.broadcast_batch(values)
        values = array_module(values).broadcast_to(values, batch + self.event_shape)
        if not values.size:
            return jnp.zeros(batch)
        columns = array_module(values).moveaxis(values.reshape(-1, *shape), 0, -1)
        terms = self._mixture.log_densities(columns) + np.log(self._mixture.weights)[:, None, None]
        total = (special.logsumexp if is_concrete(terms) else logsumexp)(terms, 0)
        return jax.device_put(total.T.reshape(batch))

    @_in_own_precision
    def project(self, matrix: ArrayLike, noise: ArrayLike = 0) -> dist.Distribution:
        """The joint distribution of k linear measurements of each function, such as sensors.

        Args:
            matrix: `(k, *event_shape)`. Each measurement is the sum of a row times the function.
            noise: The standard deviation of the measurements' own noise: one, or one for each.

        Returns:
            A multivariate normal with event shape `(k,)`, or a mixture of one per draw. Under a
            transform, each has the mean and the covariance of that draw's measurements.
        """
        rows, noise = self._labels.read("matrix", matrix, self.grid).values, as_deviation(noise)
        if rows.shape[1:] != self.event_shape or noise.shape not in ((), (1,), rows.shape[:1]):
            raise ValueError(
                f"matrix must have shape (k, {', '.join(map(str, self.event_shape))}), with one "
                f"noise or k, but they have shapes {rows.shape} and {noise.shape}."
            )
        mean, root, weights = self.map_stack(lambda each: each._projections(rows, noise))
        if mean.shape[-2] == 1:
            return dist.MultivariateNormal(mean[..., 0, :], scale_tril=root[..., 0, :, :])
        normals = dist.MultivariateNormal(mean, scale_tril=root)
        return dist.MixtureSameFamily(dist.Categorical(logits=jnp.log(weights)), normals)

    def to_xarray(self, prob: float = 0.9) -> xarray.Dataset:
        """The `mean`, the `std`, and the `lower` and `upper` ends of the interval of `prob`.

        They have the dimensions and coordinates that the training outputs came with. After plain
        arrays those are `function`, the grid's `x`, `y` and `z`, and `channel`. A mesh has the
        one dimension `node`, along which `x`, `y` and `z` give the nodes' positions.
        """
        data, stack = self._dataset(prob), len(self.batch_shape)
        orders = zip(data["mean"].dims[stack:], self._labels.order, strict=False)
        return data.isel({dim: np.argsort(order) for dim, order in orders if order})

    def for_drawing(self, prob: float, truth: np.ndarray | None = None) -> xarray.Dataset:
        """`to_xarray` with any `truth`, in the grid's order, at coordinates that never wrap."""
        data = self._dataset(prob)
        if truth is not None:
            data["truth"] = (
                data["mean"].dims,
                np.broadcast_to(self._labels.to_grid(truth), self.shape()),
            )
        space = data["mean"].dims[len(self.batch_shape) :][: self.grid.ndim]
        axes = () if isinstance(self.grid, Mesh) else space
        return data.assign_coords({dim: drawable(data[dim], str(dim)) for dim in axes})

    def _dataset(self, prob: float) -> xarray.Dataset:
        """`to_xarray`, with the points in the order of the grid or mesh."""
        fields = (
            self._labels.to_grid(np.asarray(x)) for x in (self.mean, self.std, *self.interval(prob))
        )
        arrays = dict(zip(("mean", "std", "lower", "upper"), fields, strict=True))
        channels = self._query.ensemble.processes.out_channels
        coordinates = self._labels.in_grid_order().axes(self.grid, channels)
        run = [self._labels.run or "function"] * len(self._batch_shape)
        dims = [*(f"step_{k}" for k in range(len(self.stack_shape))), *run, *coordinates]
        if run and (runs := getattr(self, "_runs", None)) is not None:
            coordinates[run[0]] = runs.to_flat_index().rename(None)
        if isinstance(self.grid, Mesh):
            node = dims[len(self.batch_shape)]
            positions = zip("xyz", self.grid.points.T, strict=False)
            coordinates |= {name: (node, x) for name, x in positions if name not in dims}
        attributes = {"prob": prob} | ({"name": self._labels.name} if self._labels.name else {})
        return xarray.Dataset({k: (dims, x) for k, x in arrays.items()}, coordinates, attributes)

    def to_vtk(self, path: str | os.PathLike, *, prob: float = 0.9) -> None:
        """Write the fields of `to_xarray` for ParaView, with the mesh, cloud or grid they are on.

        One function gives the arrays of point data `mean`, `std`, `lower` and `upper`. Several
        functions or channels add their labels, as in `mean_function_2_channel_0`. A grid's axes
        become x, y and z in their order.

        Args:
            path: Its ending chooses the format: `.vtu`, `.vtk`, `.xdmf`, Gmsh's `.msh`,
                `.med`, `.avs`, Tecplot's `.tec` or `.dat`, or `.ply`.
            prob: The probability of the interval from `lower` to `upper`.

        Examples:
            >>> posterior.predict(new_inputs[0]).to_vtk("prediction.vtu")  # doctest: +SKIP
        """
        write_fields(path, self.grid, self.for_drawing(prob), len(self.batch_shape))

    @_in_own_precision
    def as_outputs(self, name: str, values: Any) -> Any:
        """`values` as an array, with any labelled runs and points in the order of `mean`'s."""
        values = like_training(values, self._labels) if self.grid.is_causal else values
        given = self._labels.read(name, values, self.grid)
        return given.following(name, Runs(None, getattr(self, "_runs", None)), "the prediction")

    def __getstate__(self) -> dict[str, Any]:
        return to_numpy(vars(self))  # JAX's own arrays may be unpickled in float32

    def _projections(self, rows: Array, noise: Array) -> tuple[Array, ...]:
        """The measurements' means `(*batch, draws, k)`, their Cholesky factors, and the weights."""
        rows = self._outside_as(0, self._labels.to_grid(rows))
        check_finite("matrix", rows)
        shape, queries = self._query.shape[1:], self._mixture.queries
        width = max(x.transform.projection_width(len(rows), math.prod(shape)) for x in queries)
        shared = rows.reshape(len(rows), *shape), noise
        parts = self._mixture.joined(_project, joint=True, width=width, shared=shared)
        mean, root = (x.swapaxes(0, 1) for x in parts)
        weights: Any = np.broadcast_to(self._mixture.weights, mean.shape[:2])
        return tuple(x[0] if self._query.single else x for x in (mean, root, weights))

    @_in_own_precision
    def _moments(self) -> tuple[Array, Array, Array]:
        if self.stack_shape:
            return self.map_stack(Prediction._moments)
        if "_kept_moments" in vars(self):
            return self._kept_moments
        moments = self._joined(self._mixture.moments(self._marginals()))
        if is_concrete(moments):
            self._kept_moments: tuple[Array, Array, Array] = moments
        return moments

    def _marginals(self) -> Marginals:
        """Each draw's means and variances by chunk, which are kept if there is just one chunk."""
        if "_kept_marginals" in vars(self):
            yield self._kept_marginals
            return
        for part in self._mixture.marginals():
            if part[0][0].shape[1] == self._query.shape[0] and is_concrete(part):
                self._kept_marginals: tuple = part
            yield part

    def _joined(self, parts: Iterable[tuple[Array, ...]]) -> Any:
        """Join each result over the chunks of functions."""
        results = zip(*to_numpy(list(parts)), strict=True)
        joined = (array_module(x).concatenate(x).reshape(self.shape()) for x in results)
        # Put together, the unused ones would stay in a gradient, which then fails on JAX 0.10.
        return tuple(jax.device_put(self._for_user(x)) for x in joined)

    def _for_user(self, values: Any) -> Any:
        """`values` with NaN outside the domain, and with their points in the user's order."""
        return self._labels.to_user(self._outside_as(np.nan, values))

    def _outside_as(self, fill: float, values: Any) -> Any:
        """`values`, which end in the event's shape, with `fill` at the nodes outside the domain."""
        if (inside := to_numpy(self._mixture.inside)) is None:
            return values
        inside = inside.reshape(inside.shape + (1,) * (self.event_dim - self.grid.ndim))
        return array_module(inside, values).where(inside, values, fill)


def _project(gaussian: Gaussian, transform: Transform, *arguments: Any) -> tuple[Array, Array]:
    rows, noise = arguments[-1]
    mean, covariance = transform.project(gaussian, rows)
    assert gaussian.predictive is not None
    return mean, gaussian.predictive.backend.root(plus_diagonal(covariance, noise**2))
