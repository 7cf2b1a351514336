"""Integrating an equation on a circle, from and to Fourier series."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from numpyro_ino.datasets.checks import Numbers
from numpyro_ino.datasets.fields import evaluate
from numpyro_ino.domains import Grid

Series = Complex[np.ndarray, "n *channels frequencies"]
Step = Callable[[Array], Array]
# From the number of points, the time step and the equation's parameter, one step of the spectrum.
Equation = Callable[[int, Array, Array], Step]

# Runs are integrated in batches of one size: one compilation, and no dependence on n.
_BATCH = 8
# The largest share of a solution's norm that its highest resolved frequencies may hold.
_TAIL = 1e-3


@partial(jax.jit, static_argnames="equation")
def _advance(equation: Equation, states: Array, parameters: Array, dt: Array, steps: int) -> Array:
    def run(state: Array, parameter: Array) -> Array:
        step, start = equation(state.shape[-1], dt, parameter), jnp.fft.rfft(jnp.atleast_2d(state))
        spectrum = jax.lax.fori_loop(0, steps, lambda _, s: step(s), start)
        return jnp.fft.irfft(spectrum).reshape(state.shape)

    return jax.vmap(run)(states, parameters)


def integrate(
    equation: Equation,
    initial: Series,
    parameter: float | np.ndarray,
    times: np.ndarray,
    size: int,
    longest_step: float,
) -> Complex[np.ndarray, "times n *channels frequencies"]:
    """Solve on `size` points, and return the Fourier series at each time."""
    n = len(initial)
    batches = np.resize(np.arange(n), (-(-n // _BATCH), _BATCH))
    states = _values(initial, size)[batches]
    parameters = np.broadcast_to(parameter, n)[batches]
    history = []
    with jax.enable_x64(True):
        for interval in np.diff(times, prepend=0.0):
            steps = int(np.ceil(interval / longest_step))
            jobs = zip(states, parameters, strict=True)
            states = np.array([_advance(equation, *job, interval / steps, steps) for job in jobs])
            history.append(np.concatenate(states)[:n])
    if not np.all(np.abs(history) < 1e6):
        raise FloatingPointError(
            "The simulation blew up. Shorten `time`, or move the options towards their defaults."
        )
    series = np.fft.fft(history, norm="forward")
    # Every stepper evolves the frequencies below size / 4, and dealiases somewhere above.
    tail = np.linalg.norm(series[..., size // 4 - 4 : size // 2], axis=-1)
    if np.any(tail > _TAIL * np.linalg.norm(series, axis=-1) + 1e-12):
        raise FloatingPointError(
            f"The solution is too fine for the solver's {size} points. "
            "Shorten `time`, or move the options towards their defaults."
        )
    return np.fft.fftshift(series, axes=-1)[..., 1:]


def example(
    initial: Series, states: np.ndarray, time: Numbers, grid: Grid
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """A simulator's result, from the `initial` series and the `states` that `integrate` gave."""
    inputs, *outputs = (np.moveaxis(_values(x, grid.size), -1, 1) for x in (initial, *states))
    return inputs, np.stack(outputs, -1) if np.ndim(time) else outputs[0], grid


def _values(series: Series, points: int) -> Float[np.ndarray, "n *channels points"]:
    flat = evaluate(series.reshape(-1, series.shape[-1]), np.arange(points) / points)
    return flat.reshape(*series.shape[:-1], points)
