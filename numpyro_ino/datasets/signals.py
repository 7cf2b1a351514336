"""A signal in time whose present depends on its whole past."""

import numpy as np
import scipy

from numpyro_ino.checks import check_count
from numpyro_ino.datasets.checks import check_positive
from numpyro_ino.domains import Grid

# Time is in periods of a small vibration. Each sample takes so many Runge-Kutta steps.
_STEP, _SUBSTEPS = 0.05, 4
# Half of the stiffness yields, at a displacement of about 1. Damping is 5% of the critical one.
_STIFFNESS, _DAMPING = (2 * np.pi) ** 2, 0.1 * 2 * np.pi


def hysteresis(
    n: int = 100, points: int = 400, *, force: float = 0.7, noise: float = 0.02, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Simulate a shaken structure that yields: the Bouc-Wen oscillator, from rest.

    With k = (2π)², it is y″ + 0.2π y′ + k (y + z)/2 = k f, where z′ = y′ - (|y′| z + y′ |z|)/2. The
    inputs f and the displacements y are `(n, points)`, with 20 samples in a period.

    Args:
        force: The typical root mean square of f. It is noise below twice the natural frequency, and
            each run has between a half and three halves of this size.
        noise: The standard deviation of the white noise on y. It may be 0.

    Examples:
        >>> forces, displacements, time = hysteresis(2, points=100)
        >>> displacements.shape, time.boundary
        ((2, 100), ('open',))
    """
    n, points = check_count("n", n), check_count("points", points, 2)
    runs = np.random.default_rng(check_count("seed", seed, 0)).spawn(n)
    sizes = check_positive("force", force) * np.array([run.uniform(0.5, 1.5) for run in runs])
    white, errors = np.stack([run.normal(size=(points, 2)).T for run in runs], 1)
    cutoff = 4 * _STEP
    smooth = scipy.signal.lfilter(*scipy.signal.butter(2, cutoff), white)
    forces = sizes[:, None] * smooth / cutoff**0.5
    states, dt = np.zeros((points, 3, n)), _STEP / _SUBSTEPS
    for t in range(1, points):
        state, change = states[t - 1], (forces[:, t] - forces[:, t - 1]) / _SUBSTEPS
        for k in range(_SUBSTEPS):
            start = forces[:, t - 1] + k * change
            a = _rates(state, start)
            b = _rates(state + dt / 2 * a, start + change / 2)
            c = _rates(state + dt / 2 * b, start + change / 2)
            state = state + dt / 6 * (a + 2 * b + 2 * c + _rates(state + dt * c, start + change))
        states[t] = state
    outputs = states[:, 0].T + (noise and check_positive("noise", noise)) * errors
    return forces, outputs, Grid(points, points * _STEP, boundary="open")


def _rates(state: np.ndarray, force: np.ndarray) -> np.ndarray:
    y, speed, z = state
    acceleration = _STIFFNESS * (force - (y + z) / 2) - _DAMPING * speed
    return np.array([speed, acceleration, speed - (abs(speed) * z + speed * abs(z)) / 2])
