"""The functional derivative of a surrogate, with its uncertainty.

Its variance is the mixed second derivative of the covariance between the outputs for two inputs,
where those coincide. So it passes through every stage, transform and change of units.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray
from jax import Array

from numpyro_ino.checks import check_probability
from numpyro_ino.compiling import Program
from numpyro_ino.covariance.operator import ENTRY_WORK
from numpyro_ino.covariance.tiles import tile_size
from numpyro_ino.distributions import normal_mixtures
from numpyro_ino.distributions.arguments import Details
from numpyro_ino.distributions.between import output_moments
from numpyro_ino.distributions.mixture import Mixture
from numpyro_ino.distributions.query import Draw
from numpyro_ino.distributions.transforms import Warp
from numpyro_ino.domains.base import Domain
from numpyro_ino.evolution.committee import Committee
from numpyro_ino.labels import Labels
from numpyro_ino.linalg.matrices import reciprocal
from numpyro_ino.memory import require_memory
from numpyro_ino.posterior.by_draw import aligned
from numpyro_ino.posterior.new_runs import NewRuns
from numpyro_ino.precision import in_float64, to_numpy
from numpyro_ino.predictors.base import Predictor, Request
from numpyro_ino.predictors.calibrated import Calibrated, calibrations_of, uncalibrated

# Each draw holds a mean and a variance for every pair of values, so an operator has at most these.
_MOST_DRAWS = 64


@dataclass(frozen=True)
class Side:
    """How users see one input, or one output.

    Attributes:
        domain: None for parameters.
        axes: The name and the labels of each dimension, in the grid's order.
    """

    domain: Domain | None
    labels: Labels
    axes: dict[str, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))


@dataclass(frozen=True, repr=False)
class Effects:
    """What `Posterior.effects` returns: a mixture of one normal for each draw.

    A small change δf of the input moves the output at x by the integral of `mean[x]` times δf.

    Attributes:
        inputs, outputs: The two sides' domains and dimensions, for plots.
    """

    outputs: Side
    inputs: Side
    _weights: np.ndarray
    _means: np.ndarray
    _variances: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        """`(*one output's shape, *one input's shape)`. It is NaN outside the domain."""
        return self._for_user(self._mean)

    @property
    def std(self) -> np.ndarray:
        """The standard deviation of each value."""
        squares = self._variances + (self._means - self._mean) ** 2
        return self._for_user(np.sqrt(np.tensordot(self._weights, squares, 1)))

    @in_float64
    def interval(self, prob: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central interval `(lower, upper)` that holds `prob` of the mass at each value."""
        check_probability(prob)
        marginals = [((np.nan_to_num(self._means), np.nan_to_num(self._variances)),)]
        parts = normal_mixtures.intervals(self._weights, marginals, prob)
        lower, upper = (np.concatenate(x) + 0 * self._mean for x in zip(*parts, strict=True))
        return self._for_user(lower), self._for_user(upper)

    def to_xarray(self, prob: float = 0.9) -> xarray.Dataset:
        """The `mean`, `std`, `lower` and `upper`, with the points in the order of their grids.

        An input's dimension that has the name of an output's starts with `input_`.
        """
        outputs, inputs = self.outputs, self.inputs
        axes = outputs.axes | {
            "input_" * (k in outputs.axes) + k: x for k, x in inputs.axes.items()
        }
        arrays = zip(
            ("mean", "std", "lower", "upper"),
            (self.mean, self.std, *self.interval(prob)),
            strict=True,
        )
        fields = {
            name: (list(axes), inputs.labels.to_grid(outputs.labels.to_grid(x, 0)))
            for name, x in arrays
        }
        return xarray.Dataset(fields, axes, {"prob": prob})

    def __repr__(self) -> str:
        return f"Effects of inputs {self.inputs.shape} on outputs {self.outputs.shape}."

    @property
    def _mean(self) -> np.ndarray:
        return np.tensordot(self._weights, self._means, 1)

    def _for_user(self, values: np.ndarray) -> np.ndarray:
        """From `(output values, input values)`, in the grids' order."""
        outputs, inputs = self.outputs, self.inputs
        turned = outputs.labels.to_user(values.T.reshape(-1, *outputs.shape))
        values = turned.reshape(len(turned), -1).T
        return inputs.labels.to_user(values.reshape(outputs.shape + inputs.shape))


def effects(predictor: Predictor, runs: NewRuns, details: Details) -> Effects:
    """Those of `predictor` at the one run in `runs`."""
    layout, point = runs.training.layout, (runs.functions, runs.scalars)
    if (count := len(jax.tree.leaves(point)[0])) != 1:
        raise ValueError(
            f"effects is taken at one input, not {count}. Pass one, such as their mean."
        )
    domain, labels = layout.domain, layout.names.outputs
    ready = predictor.with_leaves(lambda leaf: leaf.ready(), earlier=True)
    ready = ready.with_leaves(lambda leaf: leaf.ready(_MOST_DRAWS))
    parts = ready.components(runs.request(domain))
    details = aligned(details, runs, labels, domain, {})
    transformed = any(isinstance(x.transform, Warp) for x in parts)
    if details.loc is None and parts[0].ensemble.processes.loc.shape[1] > 1 and not transformed:
        details = details._replace(loc=np.zeros(()))  # which then changes no derivative
    mixture = Mixture.of(part.query(domain, details) for part in parts)

    inputs, owners, weights = _input_side(runs)
    outputs = Side(domain, labels, labels.in_grid_order().axes(domain, layout.out_channels))
    size, entries = math.prod(outputs.shape), max(x.entries(False) for x in mixture.queries)
    require_memory(
        64 * len(mixture.weights) * size * len(owners),
        f"The effects of {len(owners):,} input values on {size:,} output values",
        "Use posterior.thin(4); or for a few inputs' effects, predict(...).contrast.",
    )
    batch = int(np.clip(tile_size() // (8 * entries), 1, len(owners)))
    run = _DERIVATIVES.for_work(8 * ENTRY_WORK * entries * len(owners) * len(mixture.weights))
    # Only under a transform does calibration move the mean. Its widening has no derivative here.
    plain = moving = uncalibrated(ready)
    if transformed and plain is not ready:
        marginal: Any = dict.fromkeys(("reach", "spectrum", "noise_share"))
        moving = Calibrated(
            plain, tuple(x and replace(x, **marginal) for x in calibrations_of(ready))
        )
    arguments = details.loc, details.scale, owners, runs.domain, domain, batch

    def derivatives(own: Predictor) -> list[np.ndarray]:
        return [np.moveaxis(x, 0, -1) for x in to_numpy(run(own, point, *arguments))]

    means, variances = derivatives(moving)
    if plain is not ready:
        factors = np.concatenate([query.map_draws(_calibration) for query in mixture.queries])
        variances = variances * factors[..., None]
    if members := _by_member(moving):
        # Any two share half their runs, so they differ by only half of what each errs by.
        variances = variances + 2 * np.var([derivatives(x)[0] for x in members], 0, ddof=1)
    if not (np.isfinite(means).all() and np.isfinite(variances).all()):
        raise ValueError(
            "The operator has no finite derivative at this input. Take the effects at another, or "
            "give the layer before each activation a Bias."
        )
    if (inside := layout.inside(domain)) is not None:
        means[:, np.repeat(~inside.ravel(), layout.out_channels or 1)] = np.nan
    return Effects(
        outputs, inputs, mixture.weights, means / weights, np.maximum(variances, 0) / weights**2
    )


def _by_member(predictor: Predictor) -> list[Predictor]:
    """The `predictor` with each operator of its learnt step alone, if it has one."""
    parts, structure = jax.tree.flatten(predictor, lambda x: isinstance(x, Committee))
    counts = [len(x.members) for x in parts if isinstance(x, Committee)]
    return [
        jax.tree.unflatten(
            structure, [x.alone(k) if isinstance(x, Committee) else x for x in parts]
        )
        for k in range(min(counts, default=0))
    ]


def _input_side(runs: NewRuns) -> tuple[Side, np.ndarray, np.ndarray]:
    """With a number for each input value, which those that move together share; and its weight."""
    layout, domain = runs.training.layout, runs.domain
    if runs.functions is None:
        names = layout.names.parameter_labels(width := runs.scalars.shape[1], encoded=True)
        return Side(None, Labels(), {"parameter": names}), np.arange(width), np.ones(width)
    labels, channels = layout.names.inputs, runs.functions.shape[-1]
    has_axis = channels > 1 or (not labels.table and len(labels.dims) > domain.ndim)
    axes = labels.in_grid_order().axes(domain, channels if has_axis else None)
    # The two ends of a periodic axis are one point.
    numbers: Any = np.arange(domain.size).reshape(1, *domain.shape, 1)
    nodes = np.where(
        domain.fixed[..., None], numbers, domain.spread(numbers[:, domain.free])
    ).ravel()
    weights = np.bincount(nodes, domain.weights.ravel())[nodes]
    if layout.gaps is not None and layout.gaps.inside is not None:
        weights = np.where(layout.gaps.inside.ravel(), weights, np.nan)
    owners = (nodes[:, None] * channels + np.arange(channels)).ravel()
    return Side(domain, labels, axes), owners, np.repeat(weights, channels)


def _derivatives(
    predictor: Predictor,
    point: tuple,
    loc: Any,
    scale: Any,
    owners: Array,
    on: Domain,
    domain: Domain,
    batch: int,
) -> tuple[Array, Array]:
    """The means and the variances, `(input values, draws, output values)`."""

    details = Details(loc, scale=scale, include_noise=False)

    def over_draws(own: Predictor, fn: Any, direction: Array, steps: Array) -> Array:
        """`fn` at each draw, for the inputs that lie these `steps` along `direction`."""
        moved: Any = [x if x is None else jnp.repeat(x, len(steps), 0) for x in point]
        k = int(point[0] is None)
        moved[k] += jnp.outer(steps, direction).reshape(moved[k].shape)
        parts = own.components(Request(moved[0], moved[1], on, domain))
        return jnp.concatenate([part.query(domain, details).map_draws(fn) for part in parts])

    def along(owner: Array) -> tuple[Array, Array]:
        direction, (first, second) = (owners == owner) * 1.0, jnp.eye(2)
        mean = partial(over_draws, predictor, _mean, direction)
        between = partial(over_draws, uncalibrated(predictor), _between, direction)

        def slope(steps: Array) -> Array:
            return jax.jvp(between, (steps,), (first,))[1]

        variance = jax.jvp(slope, (jnp.zeros(2),), (second,))[1]
        return jax.jvp(mean, (jnp.zeros(1),), (jnp.ones(1),))[1], variance

    return jax.lax.map(along, owners, batch_size=batch if batch > 1 else None)


def _mean(draw: Draw, *_: Any) -> Array:
    gaussian = draw.gaussian(False)
    return draw.query.transform.moments(gaussian.mean, gaussian.variance)[0].ravel()


def _between(draw: Draw, *_: Any) -> Array:
    return output_moments(draw, False)[1][0, 1]


def _calibration(draw: Draw, *_: Any) -> Array:
    """The factor by which it changes the operator's variance, and so that of its derivative."""
    plain = draw._replace(query=replace(draw.query, adjust=None, widening=None))
    after, before = (x.gaussian(False).own_variance.ravel() for x in (draw, plain))
    return jnp.where(before > 0, after * reciprocal(before), 1)


_DERIVATIVES = Program(_derivatives, static_argnums=(5, 6, 7))
