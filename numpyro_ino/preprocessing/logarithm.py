"""The logarithm of positive outputs, between walls that may be zero."""

from dataclasses import replace

import numpy as np

from numpyro_ino.distributions.transforms import Affine, Warp
from numpyro_ino.domains.symmetry import Group
from numpyro_ino.preprocessing.scaling import wall_spread
from numpyro_ino.preprocessing.training_data import TrainingData

# A wall that is not positive gets this share of the outputs' size as a scale. One that varies gets
# at least this many times its spread, so that its band is nearly symmetric.
_WALL_SCALE, _WALL_SPREADS = 1e-12, 30


def why_no_logarithm(data: TrainingData) -> str | None:
    """Why the outputs cannot be modelled by their logarithm, and the remedy; None if they can."""
    if data.noise is not None:
        return "noise is given in the outputs' units. Leave it out"
    if (least := data.values[data.counted].min()) <= 0:
        return f"the outputs hold {least:g}. Mark values that are not real with NaN"
    if Group(data.symmetries).output_signs.min() < 0:
        return "a symmetry changes the outputs' sign. Leave it out"
    return None


def logarithmic(data: TrainingData) -> tuple[TrainingData, Warp]:
    """The data with the logarithm as their outputs, and the map back.

    Towards a Dirichlet wall a logarithm would fall without end. So there it is that of the outputs
    over their geometric mean at each point, which the wall's own value continues.
    """
    grid, fixed = data.grid, data.grid.fixed[..., None]
    # Walls and filled gaps need not be positive, and are raised to the least real value.
    least = np.where(data.counted, data.values, np.inf).min(tuple(range(grid.ndim + 1)))
    positive = np.maximum(data.values, least)
    shared = (1 + k for k, walled in enumerate(grid.fixed_axes) if not walled)
    scale = np.exp(np.log(data.images(positive, "outputs")).mean((0, *shared), keepdims=True))
    offset = 0 * scale
    if fixed.any():
        walls = data.images(data.values, "outputs").mean(0, keepdims=True)
        least = np.maximum(_WALL_SCALE * scale.max(), _WALL_SPREADS * (spread := wall_spread(data)))
        scale = np.where(fixed, np.maximum(walls, least), scale)
        offset = np.where(fixed, walls - scale, 0)
        positive = np.where(fixed, np.where(spread > 0, data.values, offset + scale), positive)
    warp = Warp(Affine.identity(grid), "exp", Affine(offset, scale))
    values = np.nan_to_num(warp.inverse(positive), neginf=0)
    if fixed.any():
        values = np.where(fixed & (spread == 0), 0, values)
    # No prediction is known to err by more than the outputs vary, or their mean would do better.
    squares = np.where(data.counted, values**2, 0).reshape(-1, values.shape[-1]).sum(0)
    counts = np.broadcast_to(data.counted, values.shape).reshape(-1, values.shape[-1]).sum(0)
    return replace(data, values=values), replace(warp, most_variance=squares / counts)
