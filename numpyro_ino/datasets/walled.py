"""Problems on the unit interval and the unit square, whose grids include both ends."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.fft import dst, dstn, idst, idstn
from scipy.linalg import solveh_banded
from threadpoolctl import threadpool_limits

from numpyro_ino.checks import check_count
from numpyro_ino.datasets.checks import Numbers, check_positive, check_times
from numpyro_ino.datasets.fields import evaluate, random_series
from numpyro_ino.domains import Grid

# Fields repeat over twice the domain, so their values and slopes at its ends are unconstrained.
_PERIOD = 2.0
# Darcy's coefficient is sampled this many times along each side of a cell.
_SAMPLES = 4


def poisson(
    n: int = 300,
    points: int | Sequence[int] = 65,
    *,
    conductivity: float = 0.1,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Solve -conductivity · Δu = f with u = 0 on the walls of the unit interval or square.

    `points` is one number for the interval and a pair for the square. Inputs f are smooth Gaussian
    fields with mean 1 and standard deviation 1, and outputs are u. Both are `(n, *grid.shape)`.

    Examples:
        >>> inputs, outputs, grid = poisson(10, (17, 17))
    """
    shape = _shape(points)
    conductivity = check_positive("conductivity", conductivity)
    series = _smooth_series(n, seed, len(shape))
    axes, coarse = _refine(shape, 512 if len(shape) == 1 else 192)
    interior = [x[1:-1] for x in axes]
    eigenvalues = sum(np.ix_(*[(np.pi * np.arange(1, len(x) + 1)) ** 2 for x in interior]))
    outputs = np.empty((n, *shape))
    for run in range(n):
        source = 1 + evaluate(series[run, None], *interior, period=_PERIOD)[0]
        solution = idstn(dstn(source, type=1) / (conductivity * eigenvalues), type=1)
        outputs[run] = np.pad(solution, 1)[coarse]
    grid = Grid(shape, length=1.0, boundary="dirichlet", points="both")
    return 1 + evaluate(series, *map(_axis, shape), period=_PERIOD), outputs, grid


def heat(
    n: int = 300,
    points: int = 65,
    *,
    diffusivity: float = 0.01,
    time: Numbers = 1.0,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Solve u_t = diffusivity · u_xx on the unit interval, each end held at its initial value.

    The end values differ between runs, so the grid is `"open"`. Inputs are smooth Gaussian fields
    with standard deviation 1, and outputs the states at `time`. Both are `(n, points)`; a sequence
    of times adds a last axis to the outputs.

    Examples:
        >>> inputs, outputs, grid = heat(10)
    """
    diffusivity, times = check_positive("diffusivity", diffusivity), check_times(time)
    (x,), (coarse,) = _refine((check_count("points", points, 3),), 1024)
    initial = evaluate(_smooth_series(n, seed, 1), x, period=_PERIOD)
    steady = initial[:, :1] * (1 - x) + initial[:, -1:] * x
    sines = dst((initial - steady)[:, 1:-1], type=1)
    rates = diffusivity * (np.pi * np.arange(1, len(x) - 1)) ** 2
    outputs = np.repeat(steady[:, coarse, None], len(times), axis=-1)
    for channel, t in enumerate(times):
        transient = idst(sines * np.exp(-rates * t), type=1)
        outputs[..., channel] += np.pad(transient, ((0, 0), (1, 1)))[:, coarse]
    grid = Grid(points, length=1.0, boundary="open", points="both")
    return initial[:, coarse].copy(), outputs if np.ndim(time) else outputs[..., 0], grid


def darcy(
    n: int = 300,
    points: int | Sequence[int] = 17,
    *,
    contrast: float = 4.0,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray, Grid]:
    """Solve Darcy flow, -∇·(a ∇u) = 10, with u = 0 on the walls of the unit square.

    The input a is √contrast where a Gaussian field of covariance (-Δ + 9)⁻² is positive, and
    1/√contrast elsewhere; the output is u. `points` counts the points on both axes, or on each.
    Both arrays are `(n, *grid.shape)`. A seed gives the same fields at every resolution.

    Examples:
        >>> inputs, outputs, grid = darcy(10, 33)
    """
    shape = _shape(points)
    shape = shape * 2 if len(shape) == 1 else shape
    high = np.sqrt(check_positive("contrast", contrast))
    series = random_series(n, seed, lambda s: 1 / ((np.pi * s) ** 2 + 9), modes=24, std=1, ndim=2)

    def coefficient(runs: np.ndarray, *axes: np.ndarray) -> np.ndarray:
        return np.where(evaluate(runs, *axes, period=_PERIOD) > 0, high, 1 / high)

    axes, coarse = _refine(shape, 64)
    samples = [_axis(2 * _SAMPLES * (len(x) - 1) + 1)[1::2] for x in axes]
    outputs = np.empty((n, *shape))
    with threadpool_limits(1):  # Threads only slow such small factorisations down.
        for run in range(n):
            outputs[run] = 10 * _pressure(coefficient(series[run, None], *samples)[0])[coarse]
    grid = Grid(shape, length=1.0, boundary="dirichlet", points="both")
    return coefficient(series, *map(_axis, shape)), outputs, grid


def _pressure(coefficient: Float[np.ndarray, "samples_x samples_y"]) -> Float[np.ndarray, "x y"]:
    """Solve -∇·(a ∇u) = 1 by five-point differences, at the cells' corners."""
    along_x, along_y = _conductances(coefficient), _conductances(coefficient.T).T
    diagonal = along_x[:-1] + along_x[1:] + along_y[:, :-1] + along_y[:, 1:]
    bands = np.zeros((diagonal.shape[1] + 1, *diagonal.shape))
    bands[0], bands[1, :, :-1], bands[-1, :-1] = diagonal, -along_y[:, 1:-1], -along_x[1:-1]
    solution = solveh_banded(bands.reshape(len(bands), -1), np.ones(diagonal.size), lower=True)
    return np.pad(solution.reshape(diagonal.shape), 1)


def _conductances(coefficient: np.ndarray) -> np.ndarray:
    """Give a/h² for each link along the first axis: samples in series along it, parallel across."""
    cells = len(coefficient) // _SAMPLES
    strips = 1 / np.mean(1 / coefficient.reshape(cells, _SAMPLES, -1), axis=1)
    off_the_walls = strips[:, _SAMPLES // 2 : -(_SAMPLES // 2)]
    return cells**2 * off_the_walls.reshape(cells, -1, _SAMPLES).mean(axis=-1)


def _smooth_series(n: int, seed: int, ndim: int) -> np.ndarray:
    """Draw fields of squared-exponential covariance, with lengthscale 0.15."""
    return random_series(
        n, seed, lambda s: np.exp(-((0.15 * np.pi * s) ** 2) / 4), modes=16, std=1, ndim=ndim
    )


def _shape(points: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(points) if isinstance(points, Sequence | np.ndarray) else (points,)
    if len(sizes) not in (1, 2):
        raise ValueError(f"`points` must be one number or a pair, not {points!r}.")
    return tuple(check_count("points", size, 3) for size in sizes)


def _axis(points: int) -> np.ndarray:
    return np.linspace(0, 1, points)


def _refine(shape: tuple[int, ...], cells: int) -> tuple[list[np.ndarray], tuple[slice, ...]]:
    """Return axes of at least `cells` cells, and the slices that pick the coarse points."""
    factors = [-(-cells // (size - 1)) for size in shape]
    axes = [_axis(factor * (size - 1) + 1) for factor, size in zip(factors, shape, strict=True)]
    return axes, tuple(slice(None, None, factor) for factor in factors)
