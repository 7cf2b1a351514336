"""Burgers' equation with thin shocks, solved by the Cole-Hopf formula."""

import numpy as np
from jaxtyping import Float

from numpyro_ino.checks import check_count
from numpyro_ino.datasets.checks import Numbers, check_positive, check_times
from numpyro_ino.datasets.fields import generator
from numpyro_ino.domains import Grid

# No initial state is steeper than this.
_STEEPEST = 150.0
# The antiderivative is taken on a grid this many times finer than the quadrature's.
_REFINEMENT = 8


def burgers_shocks(
    n: int = 300,
    points: int = 103,
    *,
    viscosity: float = 0.002 / np.pi,
    time: Numbers = 2.0,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Simulate u_t + u u_x = viscosity · u_xx on a circle of length 1, after PDEBench's recipe.

    Each input is a sum of two sines with wavenumbers from 1 to 4 and amplitudes up to 1. One in
    ten is rectified, with either sign, and one in ten is cut off by a window. Inputs and outputs
    are `(n, points)`; a sequence of times adds a last axis to the outputs.

    Examples:
        >>> inputs, outputs, grid = burgers_shocks(10)
    """
    grid = Grid(check_count("points", points, 2), length=1.0)
    viscosity, times = check_positive("viscosity", viscosity), check_times(time)
    if not (1e-6 <= viscosity <= 10 and times[0] >= 1e-3 and times[-1] <= 100):
        raise ValueError("Keep `viscosity` between 1e-6 and 10, and `time` between 0.001 and 100.")
    draws = generator(seed).random((check_count("n", n, 1), 11))
    x = np.arange(points) / points
    inputs = np.stack([_initial_state(draw, x) for draw in draws])
    outputs = np.array([[_cole_hopf(draw, x, viscosity, t) for t in times] for draw in draws])
    return inputs, np.moveaxis(outputs, 1, -1) if np.ndim(time) else outputs[:, 0], grid


def _initial_state(uniform: Float[np.ndarray, " 11"], x: np.ndarray) -> np.ndarray:
    amplitudes, wavenumbers, phases = uniform[:6].reshape(3, 2, 1)
    rectified, sign, windowed, start, end = uniform[6:]
    u = np.sum(amplitudes * np.sin(2 * np.pi * ((1 + 4 * wavenumbers // 1) * x + phases)), axis=0)
    if rectified < 0.1:
        u = np.copysign(u, sign - 0.5)
    if windowed < 0.1:
        start, end = 0.1 + 0.35 * start, 0.55 + 0.35 * end
        u *= (np.tanh((x - start) / 0.01) - np.tanh((x - end) / 0.01)) / 2
    return u


def _cole_hopf(uniform: np.ndarray, x: np.ndarray, viscosity: float, time: float) -> np.ndarray:
    """Average (x - y)/t over y, with log weights -(∫₀ʸ u₀ + (x - y)²/2t) / 2ν."""
    from scipy.integrate import cumulative_simpson

    narrowest_peak = np.sqrt(2 * viscosity / (_STEEPEST + 1 / time))
    nodes = max(128, int(2 / narrowest_peak))
    fine = np.linspace(0, 1, _REFINEMENT * nodes + 1)
    potential = cumulative_simpson(_initial_state(uniform, fine), dx=fine[1], initial=0)
    # In the frame that moves with the mean the potential is periodic, so only the y within half a
    # period of x, plus the heat kernel's reach, carry any weight.
    mean = potential[-1]
    potential = (potential - mean * fine)[:-1:_REFINEMENT]
    reach = int(nodes * np.sqrt(0.25 + 120 * viscosity * time)) + 1
    position = (x - mean * time) * nodes
    y = position.round().astype(int)[:, None] + np.arange(-reach, reach + 1)
    velocity = (position[:, None] - y) / (nodes * time)
    log_weights = -(potential.take(y, mode="wrap") + velocity**2 * (time / 2)) / (2 * viscosity)
    log_weights -= log_weights.max(axis=1, keepdims=True)
    weights = np.exp(np.maximum(log_weights, -100))
    return mean + np.sum(weights * velocity, axis=1) / np.sum(weights, axis=1)
