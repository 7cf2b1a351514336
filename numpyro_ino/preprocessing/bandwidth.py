"""The highest frequency at which outputs have energy."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.compiling import jit
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.spectral.modes import fourier_modes
from numpyro_ino.linalg.matrices import squared


def bandwidth(
    outputs: np.ndarray, grid: Grid, share: float, noise_floor: float
) -> tuple[int, ...] | None:
    """The highest frequency on each axis, short of those that hold `share` of the energy.

    It is None if that is all of them, or if the standardised `outputs` end in white noise above
    `noise_floor`, of which the highest frequencies say most.
    """
    modes = fourier_modes(grid)
    power = np.asarray(_power_by_mode(outputs, grid))
    frequency = np.abs(modes.frequency)
    height = (frequency / np.maximum(frequency.max(0), 1)).max(1)
    top, below = power[height > 0.75], power[(height > 0.5) & (height <= 0.75)]
    if top.size and below.size and max(below.mean() / 2, noise_floor**2) < top.mean():
        return None
    band = []
    for along in frequency.T:
        above = np.cumsum(np.bincount(along, power * modes.multiplicity)[::-1])[::-1]
        band.append(max(int(np.sum(above > share * above[0] / grid.ndim)) - 1, 4))
    return None if modes.within(tuple(band)).all() else tuple(band)


@jit(static_argnums=1)
def _power_by_mode(outputs: Array, grid: Grid) -> Array:
    return squared(fourier_modes(grid).analyse(jnp.moveaxis(outputs, 0, -2))).mean((1, 2))
