"""From a covariance on the torus to the covariance between output points."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.grid import Grid
from numpyro_ino.grid.axis import Axis
from numpyro_ino.grid.resampling import interpolation, multiply, snap
from numpyro_ino.kernels.forms import Form, Lags


def between(form: Form, rows: Grid, columns: Grid) -> Array:
    """The covariance `(rows.size, columns.size, *tile)` between the points of two grids."""
    torus = form.torus
    if isinstance(form, Lags):
        values = form.at_every_lag()
        for k in reversed(range(torus.ndim)):
            x, y = rows.coordinates[k][:, None], columns.coordinates[k]
            values = _fold_lags(values, form, k, rows.axes[k], x, y)
        order = [*range(0, 2 * torus.ndim, 2), *range(1, 2 * torus.ndim, 2), -2, -1]
        values = values.transpose(order)
    else:
        values = form.full().at_every_point()
        for position, axis in enumerate(rows.axes + columns.axes):
            values = multiply(_evaluation(form, position % torus.ndim, axis), values, position)
    return values.reshape(rows.size, columns.size, *values.shape[-2:])


def at_points(form: Form, grid: Grid) -> Array:
    """The diagonal of `between(form, grid, grid)`, as `(*grid.shape, *tile)`."""
    if not isinstance(form, Lags):
        values = between(form, grid, grid)[np.arange(grid.size), np.arange(grid.size)]
        return values.reshape(grid.shape + values.shape[1:])
    values = form.at_every_lag()
    for k, axis in enumerate(grid.axes):
        values = _fold_lags(values, form, k, axis, axis.coordinates, axis.coordinates)
    return values


def _fold_lags(
    values: Array, form: Form, k: int, axis: Axis, x: np.ndarray, y: np.ndarray
) -> Array:
    """Replace the lags of axis `k` by the pairs of coordinates `x` and `y`, which broadcast."""
    torus, waves = form.torus, form.torus.harmonics[k]
    x, y = torus.cells(k, x), torus.cells(k, y)
    terms = [(1.0, x - y), (axis.parity, x + y)] if axis.walled else [(1.0, x - y)]
    if axis.walled and not torus.even[k]:
        terms = [(sign / 2, side * lag) for sign, lag in terms for side in (1, -1)]
    lags = snap(np.stack([lag for _, lag in terms])) % waves.size
    if np.all(lags % 1 == 0):
        index = waves.lag_index[lags.astype(int)]
    else:
        _, first, index = np.unique(lags.round(9), return_index=True, return_inverse=True)
        stored = np.eye(waves.lag_count)[waves.lag_index]
        values = multiply(interpolation(waves.size, lags.ravel()[first]) @ stored, values, k)
        index = index.reshape(lags.shape)
    parts = [sign * jnp.take(values, at, k) for (sign, _), at in zip(terms, index, strict=True)]
    return sum(parts[1:], parts[0])


def _evaluation(form: Form, k: int, axis: Axis) -> np.ndarray:
    """The matrix from a function on the torus's axis `k` to the outputs at the points of `axis`."""
    torus = form.torus
    size, shift, x = torus.shape[k], torus.shift[k], torus.cells(k, axis.coordinates)
    near = interpolation(size, x - shift)
    if not axis.walled:
        return near
    return (near + axis.parity * interpolation(size, -x - shift)) / np.sqrt(2)
