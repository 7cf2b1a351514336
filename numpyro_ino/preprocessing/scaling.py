"""The offsets and scales that standardise a data set for a prior."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from numpyro_ino.distributions.transforms import Affine
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.symmetry import Symmetry
from numpyro_ino.preprocessing.few_runs import for_few_examples
from numpyro_ino.preprocessing.gaps import has_mean_shape, refilling_error
from numpyro_ino.preprocessing.input_gaps import mask_on
from numpyro_ino.preprocessing.similarity import varying_channels
from numpyro_ino.preprocessing.training_data import TrainingData, images
from numpyro_ino.pytree import Pytree

# A constant output is given this share of its size as its spread, and so bands of next to nothing.
_CONSTANT_SPREAD = 1e-9


class PerPoint(NamedTuple):
    """Which numbers differ from point to point. Each list has one flag for each axis.

    Attributes:
        centres_parameters: False if the parameters must keep their zero, as for a power of them.
    """

    input_offset: list[bool]
    output_offset: list[bool]
    output_scale: list[bool]
    centres_parameters: bool = True


def keeping_shifts(data: TrainingData) -> PerPoint:
    """One offset along a periodic axis, which keeps shifts a symmetry.

    Between walls each point has its own mean, so that what is left meets the boundary condition.
    """
    walls = data.grid.bounded_axes
    offset = [wall or data.inputs is None for wall in walls]
    return PerPoint(data.layout.read_on.bounded_axes, offset, [False] * len(walls))


def shrinking_at_walls(data: TrainingData) -> PerPoint:
    """For a prior that sees no boundary condition: outputs vanish at Dirichlet walls by scale."""
    fixed = data.grid.fixed_axes
    return PerPoint([False] * data.layout.read_on.ndim, fixed, fixed)


def as_anomalies(data: TrainingData) -> PerPoint:
    """Deviations from the mean function, with the outputs' over their spread at each point."""
    everywhere = [True] * data.grid.ndim
    return PerPoint([True] * data.layout.read_on.ndim, everywhere, everywhere)


def _for_residuals(data: TrainingData) -> PerPoint:
    if not (has_mean_shape(data.inputs) or has_mean_shape(data.values)):
        return keeping_shifts(data)
    return as_anomalies(data)._replace(output_scale=[False] * data.grid.ndim)


def _for_metrics(data: TrainingData) -> PerPoint:
    shared = [False] * data.grid.ndim
    return as_anomalies(data)._replace(output_scale=shared, centres_parameters=False)


def _for_integrals(data: TrainingData) -> PerPoint:
    centred = [has_mean_shape(data.inputs)] * data.layout.read_on.ndim
    return as_anomalies(data)._replace(input_offset=centred)


def _for_signals(data: TrainingData) -> PerPoint:
    nowhere = [False] * data.grid.ndim
    return PerPoint([False] * data.layout.read_on.ndim, nowhere, nowhere)


# What suits each of the built-in priors.
PER_POINT = {
    **dict.fromkeys(("stationary", "position", "deep", "remainder"), keeping_shifts),
    **dict.fromkeys(("local", "graph"), shrinking_at_walls),
    **dict.fromkeys(("residual", "filter"), _for_residuals),
    **dict.fromkeys(("linear", "pooled"), as_anomalies),
    **dict.fromkeys(("metric", "metric_by_channel"), _for_metrics),
    "integral": _for_integrals,
    **dict.fromkeys(("causal", "causal_filter"), _for_signals),
}


class Scaling(Pytree):
    """Maps from standardised values to the data's. Either of the first two may be None.

    Attributes:
        inputs, parameters, outputs: Each has a first axis of length 1.
        domain, read_on: Those of the outputs and of the inputs.
        symmetries: Those which the maps keep.
    """

    inputs: Affine | None
    parameters: Affine | None
    outputs: Affine
    domain: Domain = eqx.field(static=True)
    read_on: Domain = eqx.field(static=True)
    symmetries: tuple[Symmetry, ...] = eqx.field(static=True, default=())

    @classmethod
    def of(cls, data: TrainingData, per_point: PerPoint) -> "Scaling":
        """That which gives each channel a mean of 0 and a spread of 1."""
        values, read_on = data.images(data.values, "outputs"), data.layout.read_on
        outputs = _affine(values, per_point.output_offset, per_point.output_scale, _CONSTANT_SPREAD)
        if (fixed := data.grid.fixed[..., None]).any():
            outputs = Affine(np.where(fixed, values.mean(0), outputs.offset), outputs.scale)
        inputs = parameters = None
        if data.inputs is not None:
            functions = data.images(data.inputs, "inputs")
            inputs = _affine(functions, per_point.input_offset, [False] * read_on.ndim)
        if data.parameters is not None:
            parameters = _affine(data.parameters, [], [])
            if not per_point.centres_parameters:
                constant = ~varying_channels(data.parameters)
                parameters = replace(parameters, offset=parameters.offset * constant)
        return cls(inputs, parameters, outputs, data.grid, read_on, data.symmetries)

    def standard_inputs(self, functions: Any, scalars: Any) -> tuple[Any, Any]:
        """Functions on `read_on`, and scalars `(n, p)`, standardised."""
        parts = (self.inputs, functions), (self.parameters, scalars)
        first, second = (None if own is None else own.standardise(x) for own, x in parts)
        return first, second

    def restore_inputs(self, functions: Any, scalars: Any) -> tuple[Any, Any]:
        """The inverse of `standard_inputs`."""
        parts = (self.inputs, functions), (self.parameters, scalars)
        first, second = (None if own is None else own.restore(x) for own, x in parts)
        return first, second

    def recentred(self, functions: Any, outputs: np.ndarray, present: np.ndarray) -> "Scaling":
        """With the offsets that the runs `present` would have given on their own.

        A held-out run must not be in the mean: the others, less that mean, add up to its negative.
        """

        def moved(own: Any, values: Any, domain: Domain, side: str) -> Affine:
            shared = [k for k in range(1, domain.ndim + 1) if _is_shared(own.offset, domain, k)]
            change = values[present].mean(0, keepdims=True) - values.mean(0, keepdims=True)
            change = images(change, domain, self.symmetries, side).mean((0, *shared), keepdims=True)
            return Affine(own.offset + change * _free(domain, own.offset), own.scale)

        inputs = self.inputs and moved(self.inputs, functions, self.read_on, "inputs")
        return replace(
            self, inputs=inputs, outputs=moved(self.outputs, outputs, self.domain, "outputs")
        )


def standardised(data: TrainingData, scaling: Scaling) -> TrainingData:
    """`data` in the units of `scaling`. A constant input or parameter becomes exactly 0."""

    def if_varying(standard: Any, given: Any) -> Any:
        return standard * varying_channels(given)

    given, scale = (data.inputs, data.parameters), scaling.outputs.scale
    varied = None if data.inputs is None else data.images(data.inputs, "inputs"), data.parameters
    inputs, parameters = jax.tree.map(if_varying, scaling.standard_inputs(*given), varied)
    typical = np.sqrt(np.mean(scale.reshape(-1, scale.shape[-1]) ** 2, 0))
    return replace(
        data,
        inputs=inputs,
        parameters=parameters,
        values=scaling.outputs.standardise(data.values),
        noise=None if data.noise is None else standard_noise(data.noise, scaling),
        slope_unit=(data.varying * ~data.grid.fixed[..., None]) * typical / scale[0],
    )


def standard_noise(noise: Any, scaling: Scaling) -> Any:
    """A known noise in the units of `scaling`, and no less than `noise_floor`."""
    return np.maximum(noise / scaling.outputs.scale, noise_floor(scaling.domain))


def noise_floor(domain: Domain) -> float:
    """The least standardised noise. The covariance's largest eigenvalue grows with the domain.

    In time it does not, as a filter reads only so far back.
    """
    return 1e-4 * (1 if domain.is_causal else max(1, np.sqrt(domain.size / 128).item()))


def wall_spread(data: TrainingData) -> np.ndarray:
    """The standard deviation of a new run's outputs at the fixed nodes, and 0 at all others."""
    spread, fixed = np.zeros_like(data.values[:1]), data.grid.fixed
    if fixed.any():
        walls = data.images(data.values, "outputs")[:, fixed]
        seen = np.maximum(data.observed[:, fixed].mean((0, 1)), 1 / len(data))  # gaps hold the mean
        own = for_few_examples(len(data), len(data)) * np.sqrt(walls.var(0) / seen)
        rounding = 8 * np.finfo(float).eps * np.abs(data.values).max()
        spread[:, fixed] = np.where(np.ptp(walls, axis=0) > rounding, own, 0)
    return spread


def unlearnt_spread(data: TrainingData, outputs: Affine) -> np.ndarray | None:
    """The standard deviation of what no process learns, `(1, *grid.shape, channels)`, if any.

    That is `wall_spread`; and at nodes that no run has, how far off the filled-in `outputs` are.
    """
    spread, layout = wall_spread(data), data.layout
    unseen = ~data.observed.any(0, keepdims=True) & data.grid.free[..., None]
    if layout.gaps is not None and layout.gaps.inside is not None and not layout.source.crosses:
        unseen &= mask_on(layout.gaps.inside, layout.source.given, data.grid)[..., None]
    if unseen.any() and not data.grid.is_causal:  # in time, every step has the same units
        maps = np.concatenate([x * np.ones(unseen.shape) for x in (outputs.offset, outputs.scale)])
        spread += np.linalg.norm(refilling_error(maps, unseen, data.grid), axis=0, keepdims=True)
    return spread if spread.any() else None


def _free(domain: Domain, offset: np.ndarray) -> Any:
    """Where an `offset` follows the runs' mean: not at fixed nodes that have their own."""
    return ~domain.fixed[..., None] if offset.shape[1:-1] == domain.shape else True


def _is_shared(offset: np.ndarray, domain: Domain, axis: int) -> bool:
    """Whether the free nodes along an `axis` of `offset` have one and the same."""
    masked = np.ma.masked_where(np.broadcast_to(_free(domain, offset), offset.shape) == 0, offset)
    return not masked.ptp(axis).any()


def _affine(
    values: np.ndarray, own_offset: list[bool], own_scale: list[bool], constant_spread: float = 1
) -> Affine:
    """Standardise each channel. The flags say along which axes each point has its own number.

    A constant channel is scaled by `constant_spread` times its size.
    """

    def mean(array: np.ndarray, own: list[bool]) -> np.ndarray:
        return array.mean((0, *(1 + k for k, flag in enumerate(own) if not flag)), keepdims=True)

    shared = [False] * len(own_offset)
    varying = varying_channels(values)
    offset = mean(values, own_offset)
    if not varying.all() and np.ptp(values[0][..., ~varying]) and len(own_offset):
        offset = np.where(varying, offset, values[:1])
    size = np.abs(values).max(tuple(range(values.ndim - 1)))
    size = np.where(size > 0, size, size.max() or 1)
    squares = ((values - offset) / size) ** 2
    spread = np.maximum(np.sqrt(mean(squares, own_scale)), np.sqrt(mean(squares, shared)) / 100)
    return Affine(offset, size * np.where(varying, spread, constant_spread))
