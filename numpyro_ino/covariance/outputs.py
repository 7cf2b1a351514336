"""From a covariance on the torus to the covariance between output points."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.forms import Form, Lags
from numpyro_ino.domains.action import MovedGrid
from numpyro_ino.domains.axis import Axis
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.products import multiply
from numpyro_ino.domains.resampling import interpolate, interpolation, snap
from numpyro_ino.domains.spectral.harmonics import Harmonics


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
        values = form.full().at_every_point()
        for k, axis in enumerate(grid.axes):
            matrix = _evaluation(form, k, axis)
            values = multiply(matrix, values, k)
            others = [other for other in range(values.ndim) if other not in (k, grid.ndim)]
            values = jnp.sum(
                values * np.expand_dims(matrix, others).astype(values.dtype), grid.ndim
            )
        return values
    values = form.at_every_lag()
    for k, axis in enumerate(grid.axes):
        values = _fold_lags(values, form, k, axis, axis.coordinates, axis.coordinates)
    return values


def matched(form: Form, rows: MovedGrid, columns: MovedGrid) -> Array:
    """The covariance between two images of each output point, `(*the outputs' shape, *tile)`."""
    ndim = form.torus.ndim
    if not isinstance(form, Lags):
        values = columns.restore(rows.restore(between(form, rows.domain, columns.domain), 0), 1)
        shape = [rows.domain.shape[k] for k, _ in rows.element.steps(ndim)]
        return jnp.einsum("xx...->x...", values).reshape(*shape, *values.shape[-2:])
    values, labels, tables = form.at_every_lag(), list(range(ndim, 2 * ndim)), []
    for k, axis in enumerate(rows.domain.axes):
        (a, x), (b, y) = rows.along(k), columns.along(k)
        if a == b:
            values, labels[k] = _fold_lags(values, form, k, axis, x, y), a
        else:  # the lag depends on two of the outputs' axes
            units = jnp.eye(values.shape[k], dtype=values.dtype)[(None,) * k]
            table = _fold_lags(units, form, k, axis, x[:, None], y)[(0,) * k]
            tables += [table, [a, b, labels[k]]]
    return jnp.einsum(values, [*labels, ...], *tables, [*range(ndim), ...])


def _fold_lags(
    values: Array, form: Form, k: int, axis: Axis, x: np.ndarray, y: np.ndarray
) -> Array:
    """Replace the lags of axis `k` by the pairs of coordinates `x` and `y`, which broadcast."""
    torus, waves = form.torus, form.torus.harmonics[k]
    x, y = torus.cells(k, x), torus.cells(k, y)
    terms = [(1.0, x - y), (axis.parity, x + y)] if axis.walled else [(1.0, x - y)]
    if axis.walled and not torus.even[k]:
        terms = [(sign / 2, side * lag) for sign, lag in terms for side in (1, -1)]
    parts = [sign * _at_lags(values, waves, k, lags) for sign, lags in terms]
    return sum(parts[1:], parts[0])


def _at_lags(values: Array, waves: Harmonics, k: int, lags: np.ndarray) -> Array:
    """Interpolate axis `k` of `values` at `lags`, a vector or matrix that is evenly spaced."""
    whole = np.all((snapped := snap(lags)) % 1 == 0)
    # For one pair of functions, a gather of single values and its derivative would be slow.
    if lags.ndim == 2 and min(lags.shape) > 1 and (not whole or values.shape[-2:] == (1, 1)):
        # Between the points of one grid, the lags are constant along diagonals or antidiagonals.
        for order in (slice(None), slice(None, None, -1)):
            edge = np.concatenate([lags[0, order], lags[1:, order][:, -1]])
            index = np.add.outer(*map(np.arange, lags.shape))[:, order]
            if np.allclose(edge[index], lags, rtol=0, atol=1e-9):
                hankel = _hankel(_at_lags(values, waves, k, edge), k, *lags.shape)
                return hankel[(slice(None),) * (k + 1) + (order,)]
    if whole:
        return jnp.take(values, waves.lag_index[snapped.astype(int) % waves.size], k)
    return interpolate(jnp.take(values, waves.lag_index, k), k, lags)


def _hankel(edge: Array, k: int, rows: int, columns: int) -> Array:
    """Replace axis `k` by two, at whose (i, j) is its entry i + j: repeats of it, read askew."""
    before, (size, *after) = edge.shape[:k], edge.shape[k:]
    repeats = jnp.broadcast_to(jnp.expand_dims(edge, k), (*before, rows + 1, size, *after))
    flat = jax.lax.slice_in_dim(repeats.reshape(*before, -1, *after), 0, rows * (size + 1), axis=k)
    skewed = flat.reshape(*before, rows, size + 1, *after)
    return jax.lax.slice_in_dim(skewed, 0, columns, axis=k + 1)


def _evaluation(form: Form, k: int, axis: Axis) -> np.ndarray:
    """The matrix from a function on the torus's axis `k` to the outputs at the points of `axis`."""
    torus = form.torus
    size, shift, x = torus.shape[k], torus.shift[k], torus.cells(k, axis.coordinates)
    near = interpolation(size, x - shift)
    if not axis.walled:
        return near
    return (near + axis.parity * interpolation(size, -x - shift)) / np.sqrt(2)
