"""Conservation laws with diffusion, u_t + F(u)_x = viscosity · u_xx, on a circle of length 1."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from numpyro_ino.checks import check_count
from numpyro_ino.datasets.checks import Numbers, check_positive, check_times
from numpyro_ino.datasets.fields import random_series
from numpyro_ino.datasets.integration import Equation, Series, Step, example, integrate
from numpyro_ino.domains import Grid

_SIZE, _LONGEST_STEP, _MODES = 1024, 2.5e-4, 12


def shallow_water(
    n: int = 300, points: int = 128, *, viscosity: float = 4e-3, time: Numbers = 0.4, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Simulate waves that steepen into bores: a depth h and a velocity u, with F = (hu, u²/2 + h).

    The inputs are smooth Gaussian fields of standard deviation 0.15, about a depth of 1 at rest.
    They and the states at `time` are `(n, points, 2)`; a sequence of times adds a last axis.

    Examples:
        >>> inputs, outputs, grid = shallow_water(2)
        >>> outputs.shape
        (2, 128, 2)
    """
    initial = _smooth_series(2 * check_count("n", n, 1), seed).reshape(n, 2, -1)
    initial[:, 0, _MODES] = 1
    return _simulate(_shallow_water, initial, points, viscosity, time)


def buckley_leverett(
    n: int = 300, points: int = 128, *, viscosity: float = 5e-3, time: Numbers = 0.25, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Simulate water that displaces oil in rock: a saturation s, with F = s² / (s² + (1 - s)²/2).

    The inputs are smooth Gaussian fields of mean 0.5 and standard deviation 0.15. They and the
    states at `time` are `(n, points)`; a sequence of times adds a last axis to the outputs.

    Examples:
        >>> inputs, outputs, grid = buckley_leverett(2)
    """
    initial = _smooth_series(n, seed)
    initial[:, _MODES] = 0.5
    return _simulate(_buckley_leverett, initial, points, viscosity, time)


def _smooth_series(n: int, seed: int) -> Series:
    return random_series(n, seed, lambda s: np.exp(-(s**2) / 16), modes=_MODES, std=0.15)


def _simulate(
    equation: Equation, initial: Series, points: int, viscosity: float, time: Numbers
) -> tuple[np.ndarray, np.ndarray, Grid]:
    grid = Grid(check_count("points", points, 2), length=1.0)
    viscosity, times = check_positive("viscosity", viscosity), check_times(time)
    states = integrate(equation, initial, viscosity, times, _SIZE, _LONGEST_STEP)
    return example(initial, states, time, grid)


def _step(flux: Callable[[Array], Array], size: int, dt: Any, viscosity: Array) -> Step:
    from exponax.etdrk import ETDRK4

    slope = 2j * np.pi * np.arange(size // 2 + 1)
    dealiased = slope * (np.arange(len(slope)) < size // 3)

    def transport(spectrum: Array) -> Array:
        return -jnp.fft.rfft(flux(jnp.fft.irfft(spectrum))) * dealiased

    return ETDRK4(dt, viscosity * slope[None] ** 2, cast(Any, transport)).step_fourier


_shallow_water = partial(_step, lambda x: jnp.stack([x[0] * x[1], x[1] ** 2 / 2 + x[0]]))
_buckley_leverett = partial(_step, lambda s: s**2 / (s**2 + (1 - s) ** 2 / 2))
