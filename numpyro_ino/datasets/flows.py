"""Incompressible flow on a square torus, integrated by Exponax."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from numpyro_ino.checks import check_count
from numpyro_ino.datasets.checks import Numbers, check_positive, check_times
from numpyro_ino.datasets.fields import evaluate, random_series
from numpyro_ino.domains import Grid

_SIZE = 96
_LONGEST_STEP = 0.02
_LEAST_VISCOSITY = 5e-4


def navier_stokes(
    n: int = 300, points: int = 64, *, viscosity: float = 1e-3, time: Numbers = 2.0, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Simulate decaying two-dimensional flow, ω_t + u·∇ω = viscosity · Δω, on the unit torus.

    Inputs are initial vorticities of standard deviation 1 and covariance (-Δ + 49)^(-5/2), up to
    frequency 16, and outputs the vorticities at `time`. Both are `(n, points, points)`; a sequence
    of times adds a last axis to the outputs.

    Examples:
        >>> inputs, outputs, grid = navier_stokes(2, 32)
    """
    grid = Grid((check_count("points", points, 2),) * 2, length=1.0)
    if check_positive("viscosity", viscosity) < _LEAST_VISCOSITY:
        raise ValueError(
            f"A `viscosity` below {_LEAST_VISCOSITY} makes filaments too thin for this solver. "
            "Raise it."
        )
    series = random_series(
        n, seed, lambda s: ((2 * np.pi * s) ** 2 + 49) ** -1.25, modes=16, std=1.0, ndim=2
    )
    states, outputs = evaluate(series, *[np.arange(_SIZE) / _SIZE] * 2), []
    with jax.enable_x64(True):
        for interval in np.diff(check_times(time), prepend=0.0):
            steps = int(np.ceil(interval / _LONGEST_STEP))
            states = np.asarray(_advance(states, viscosity, interval / steps, steps))
            spectra = np.fft.fftshift(np.fft.fft2(states, norm="forward"), (1, 2))
            outputs.append(evaluate(spectra[:, 1:, 1:], *grid.coordinates))
    stacked = np.stack(outputs, -1) if np.ndim(time) else outputs[0]
    # Exponax's vorticity is clockwise.
    return -evaluate(series, *grid.coordinates), -stacked, grid


@jax.jit
def _advance(states: Array, viscosity: Array, dt: Array, steps: int) -> Array:
    from exponax.stepper import NavierStokesVorticity

    step = NavierStokesVorticity(2, 1.0, _SIZE, dt, diffusivity=viscosity).step_fourier

    def run(state: Array) -> Array:
        spectrum = jax.lax.fori_loop(0, steps, lambda _, s: step(s), jnp.fft.rfft2(state)[None])
        return jnp.fft.irfft2(spectrum[0])

    return jax.lax.map(run, states)
