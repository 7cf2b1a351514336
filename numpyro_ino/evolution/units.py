"""Reading the `Units` of an equation from its runs."""

import numpy as np

from numpyro_ino.domains.grid import Grid
from numpyro_ino.evolution.equation import Equation, Units
from numpyro_ino.evolution.filters import frequencies


def plain_units(equation: Equation) -> Units:
    """For data that are standardised, and zero on any Dirichlet walls."""
    ones = np.ones(equation.channels + equation.forcing + equation.parameters)
    return Units(0 * ones, ones, np.zeros((*equation.grid.shape, equation.channels)), np.array(3.0))


def units_of(grid: Grid, inputs: np.ndarray, scalars: np.ndarray, outputs: np.ndarray) -> Units:
    """From complete runs. The inputs' first channels are the state."""
    states, forcing = np.split(inputs, [outputs.shape[-1]], -1)
    states = np.concatenate([states, outputs])
    columns = [np.moveaxis(x, -1, 0) for x in (states, forcing, scalars)]
    centre, scale = np.array([(x.mean(), x.std()) for each in columns for x in each]).T
    scale = np.where(scale > 1e-12 * np.abs(centre), scale, np.where(centre, np.abs(centre), 1))
    own = slice(outputs.shape[-1])
    walls = _between_walls(grid, (outputs.mean(0) - centre[own]) / scale[own])
    return Units(
        centre, scale, walls, _typical_frequency(grid, (states - centre[own]) / scale[own])
    )


def _between_walls(grid: Grid, mean: np.ndarray) -> np.ndarray:
    """Transfinite interpolation of the `mean` function's values on the Dirichlet walls."""
    walls = np.zeros_like(mean)
    for position, axis in enumerate(grid.axes):
        if axis.boundary == "dirichlet" and axis.size > 1:
            left = np.moveaxis(mean - walls, position, -1)
            place = (axis.coordinates - axis.origin) / axis.spacing
            first = left[..., 0] + (left[..., 0] - left[..., 1]) * place[0]
            last = left[..., -1] + (left[..., -1] - left[..., -2]) * (axis.cells - place[-1])
            line = first[..., None] + (last - first)[..., None] * place / axis.cells
            walls += np.moveaxis(line, -1, position)
    return walls


def _typical_frequency(grid: Grid, states: np.ndarray) -> np.ndarray:
    """The geometric mean of the frequencies, weighted by their power."""
    for position, axis in enumerate(grid.axes, start=1):
        index = np.arange(axis.circle_size)
        index = np.minimum(index, axis.mirror(index)) if axis.walled else index
        states = np.take(states, index, position, mode="clip")
    size, axes = frequencies(grid)[1], range(1, grid.ndim + 1)
    power = np.mean(np.abs(np.fft.rfftn(states, axes=axes)) ** 2, (0, -1))[size > 0]
    return np.exp(np.average(np.log(size[size > 0]), weights=power + 1e-300))
