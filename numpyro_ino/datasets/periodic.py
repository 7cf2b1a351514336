"""Evolution equations on a circle, integrated by Exponax."""

import numpy as np
from jaxtyping import Array

from numpyro_ino.checks import check_count
from numpyro_ino.datasets.checks import (
    Numbers,
    check_positive,
    check_positives,
    check_times,
)
from numpyro_ino.datasets.fields import random_series
from numpyro_ino.datasets.integration import Series, Step, example, integrate
from numpyro_ino.domains import Grid

_LEAST_VISCOSITY = 1e-3


def burgers(
    n: int = 300,
    points: int = 128,
    *,
    viscosity: Numbers = 0.1 / (2 * np.pi),
    time: Numbers = 1.0,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Simulate Burgers' equation, u_t + u u_x = viscosity · u_xx, on a circle of length 1.

    Inputs are initial states from N(0, 625 (-Δ + 25)⁻²), frequencies 1 to 63, and outputs the
    states at `time`. Both are `(n, points)`; a sequence of times adds a last axis to the outputs.
    `viscosity` is one value or one per run. Below the default, the cost grows as 1/viscosity².

    Examples:
        >>> inputs, outputs, grid = burgers(10, time=[0.5, 1.0])
        >>> outputs.shape
        (10, 128, 2)
    """
    grid = Grid(check_count("points", points, 2), length=1.0)
    initial, times = _rough_series(n, seed), check_times(time)
    viscosities = check_positives("viscosity", viscosity)
    if viscosities.shape not in ((), (n,)):
        raise ValueError(f"`viscosity` has {viscosities.size} values: give one, or n = {n}.")
    if viscosities.min() < _LEAST_VISCOSITY:
        raise ValueError(
            f"A `viscosity` below {_LEAST_VISCOSITY} makes shocks too thin for this solver. "
            "Raise it, or use `burgers_shocks`."
        )
    viscosities = np.broadcast_to(viscosities, n)
    # A shock's width is proportional to the viscosity.
    sizes = _power_of_two(np.maximum(256, 4 / viscosities))
    inputs, outputs = np.empty((n, points)), np.empty((n, points, *np.shape(time)))
    for size in np.unique(sizes).tolist():
        runs = sizes == size
        states = integrate(_burgers, initial[runs], viscosities[runs], times, size, 1 / size)
        inputs[runs], outputs[runs], _ = example(initial[runs], states, time, grid)
    return inputs, outputs, grid


def kdv(
    n: int = 300,
    points: int = 128,
    *,
    dispersion: float = 0.022**2,
    time: Numbers = 1 / np.pi,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Simulate Korteweg-de Vries, u_t + u u_x + dispersion · u_xxx = 0, on a circle of length 2.

    The defaults are Zabusky and Kruskal's, up to the time at which their wave cos(πx) breaks.
    Inputs are smooth Gaussian fields with standard deviation 0.5. Shapes are as in `burgers`.

    Examples:
        >>> inputs, outputs, grid = kdv(10)
    """
    grid = Grid(check_count("points", points, 2), length=2.0)
    dispersion = check_positive("dispersion", dispersion)
    initial = random_series(n, seed, lambda s: np.exp(-(s**2) / 4), modes=8, std=0.5)
    states = integrate(_kdv, initial, dispersion, check_times(time), 320, 2.5e-4)
    return example(initial, states, time, grid)


def kuramoto_sivashinsky(
    n: int = 300,
    points: int = 128,
    *,
    length: float = 32 * np.pi,
    time: Numbers = 5.0,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Simulate Kuramoto-Sivashinsky, u_t + u u_x + u_xx + u_xxxx = 0, on a circle of `length`.

    Inputs are states on the chaotic attractor, each 100 time units after its own random start.
    Outputs follow `time` later. Shapes are as in `burgers`.

    Examples:
        >>> inputs, outputs, grid = kuramoto_sivashinsky(10, 64, length=22.0)
    """
    length = check_positive("length", length)
    if not 2 * np.pi < length <= 1000:
        raise ValueError(
            f"`length` must lie between 2π, below which all solutions decay, and 1000: {length}."
        )
    grid, times = Grid(check_count("points", points, 2), length=length), check_times(time)
    size = int(_power_of_two(2.5 * length))
    noise = random_series(n, seed, np.ones_like, modes=int(length / (2 * np.pi)), std=1.0)
    initial = integrate(_kuramoto_sivashinsky, noise, length, np.array([100.0]), size, 0.25)[0]
    states = integrate(_kuramoto_sivashinsky, initial, length, times, size, 0.05)
    return example(initial, states, time, grid)


def reaction_diffusion(
    n: int = 300,
    points: int = 128,
    *,
    diffusivity: float = 1e-3,
    time: Numbers = 1.0,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Simulate Allen-Cahn, u_t = diffusivity · u_xx + u - u³, on a circle of length 1.

    Diffusion is weak, so each output value depends on a small neighbourhood of the input.
    Inputs and shapes are as in `burgers`.

    Examples:
        >>> inputs, outputs, grid = reaction_diffusion(10)
    """
    grid = Grid(check_count("points", points, 2), length=1.0)
    diffusivity = check_positive("diffusivity", diffusivity)
    initial = _rough_series(n, seed)
    states = integrate(_allen_cahn, initial, diffusivity, check_times(time), 512, 0.01)
    return example(initial, states, time, grid)


def _burgers(size: int, dt: Array, viscosity: Array) -> Step:
    from exponax.stepper import Burgers

    stepper = Burgers(1, 1.0, size, dt, diffusivity=viscosity, conservative=True, order=4)
    return stepper.step_fourier


def _kdv(size: int, dt: Array, dispersion: Array) -> Step:
    from exponax.stepper import Burgers, Dispersion

    # Exponax's own KdV stepper drops the imaginary part of its coefficients, which leaves it
    # first order in time. Strang splitting is second order.
    disperse = Dispersion(1, 2.0, size, dt / 2, dispersivity=-dispersion[None]).step_fourier
    convect = Burgers(1, 2.0, size, dt, diffusivity=0.0, conservative=True, order=2).step_fourier
    return lambda spectrum: disperse(convect(disperse(spectrum)))


def _kuramoto_sivashinsky(size: int, dt: Array, length: Array) -> Step:
    from exponax.stepper import KuramotoSivashinskyConservative

    return KuramotoSivashinskyConservative(1, length, size, dt, order=4).step_fourier


def _allen_cahn(size: int, dt: Array, diffusivity: Array) -> Step:
    from exponax.stepper.reaction import AllenCahn

    return AllenCahn(1, 1.0, size, dt, diffusivity=diffusivity, order=4).step_fourier


def _rough_series(n: int, seed: int) -> Series:
    def amplitude(s: np.ndarray) -> np.ndarray:
        return 25 / ((2 * np.pi * s) ** 2 + 25)

    std = np.sqrt(2) * np.linalg.norm(amplitude(np.arange(1, 64)))
    return random_series(n, seed, amplitude, modes=63, std=float(std))


def _power_of_two(least: float | np.ndarray) -> np.ndarray:
    return 2 ** np.ceil(np.log2(least)).astype(int)
