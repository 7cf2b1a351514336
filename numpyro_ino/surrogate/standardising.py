"""Choosing the units in which a candidate sees the data."""

from typing import NamedTuple

import numpy as np

from numpyro_ino.distributions.transforms import Affine
from numpyro_ino.preprocessing.gaps import refilling_error
from numpyro_ino.preprocessing.input_gaps import mask_on
from numpyro_ino.preprocessing.similarity import varying_channels
from numpyro_ino.preprocessing.units import StandardUnits
from numpyro_ino.surrogate.dataset import Dataset

# A constant output is given this share of its size as its spread, and so bands of next to nothing.
_CONSTANT_SPREAD = 1e-9


class PerPoint(NamedTuple):
    """Which numbers differ from point to point. Each field has one flag for each axis."""

    input_offset: list[bool]
    output_offset: list[bool]
    output_scale: list[bool]


def keeping_shifts(data: Dataset) -> PerPoint:
    """One offset along a periodic axis, which keeps shifts a symmetry.

    Between walls each point has its own mean, so that what is left meets the boundary condition.
    """
    walls = data.grid.bounded_axes
    offset = [wall or data.inputs is None for wall in walls]
    return PerPoint(data.read_on.bounded_axes, offset, [False] * len(walls))


def shrinking_at_walls(data: Dataset) -> PerPoint:
    """For a prior that sees no boundary condition: outputs vanish at Dirichlet walls by scale."""
    fixed = data.grid.fixed_axes
    return PerPoint([False] * data.read_on.ndim, fixed, fixed)


def as_anomalies(data: Dataset) -> PerPoint:
    """Deviations from the mean function, with the outputs' over their spread at each point."""
    everywhere = [True] * data.grid.ndim
    return PerPoint([True] * data.read_on.ndim, everywhere, everywhere)


def standard_units(data: Dataset, per_point: PerPoint) -> StandardUnits:
    """Units in which each channel has a mean of 0 and a spread of 1, and that keep the symmetries.

    After an earlier stage, the outputs' are those of what it leaves.
    """
    left = data.modelled - data.earlier.held_out if data.earlier else data.modelled
    left, shared = data.images(left, "outputs"), [False] * data.read_on.ndim
    outputs = _affine(left, per_point.output_offset, per_point.output_scale, _CONSTANT_SPREAD)
    inputs = parameters = predictions = None
    if data.inputs is not None:
        inputs = _affine(data.images(data.inputs, "inputs"), per_point.input_offset, shared)
    if data.parameters is not None:
        parameters = _affine(data.parameters, [], [])
    if data.earlier:
        predictions = _affine(data.images(data.earlier.held_out, "outputs"), shared, shared)
    if (fixed := data.grid.fixed).any():
        outputs = Affine(np.where(fixed[..., None], left.mean(0), outputs.offset), outputs.scale)
    source = data.source
    return StandardUnits(
        outputs,
        data.grid,
        source.given,
        source.crosses,
        data.names,
        inputs,
        parameters,
        data.earlier.stage if data.earlier else None,
        predictions,
        transform=data.transform,
        gaps=data.input_gaps,
        unlearnt_spread=_unlearnt_spread(data, outputs),
    )


def _unlearnt_spread(data: Dataset, outputs: Affine) -> np.ndarray | None:
    """The walls' spread; and at nodes that no run has, how far off the filled-in `outputs` are."""
    unseen = ~data.observed.any(0, keepdims=True) & data.grid.free[..., None]
    if (
        data.input_gaps is not None
        and data.input_gaps.inside is not None
        and not data.source.crosses
    ):
        unseen &= mask_on(data.input_gaps.inside, data.source.given, data.grid)[..., None]
    if not unseen.any():
        return data.wall_spread
    maps = np.concatenate([x * np.ones(unseen.shape) for x in (outputs.offset, outputs.scale)])
    errors = np.linalg.norm(refilling_error(maps, unseen, data.grid), axis=0, keepdims=True)
    return errors if data.wall_spread is None else errors + data.wall_spread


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
