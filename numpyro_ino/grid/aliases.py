"""How the modes of one grid correlate with the points of another, under a stationary covariance.

The covariance is known on a refined torus. Sampling folds several of its frequencies, the aliases,
onto each mode of the grid. The covariance of mode s with the value at y is the sum of
B(alias) T(s, alias, y), where B is the alias's block and T a product of one small table per axis.
"""

import itertools
import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.grid.axis import Axis, along
from numpyro_ino.grid.caching import cache_per_precision
from numpyro_ino.grid.grid import Grid
from numpyro_ino.grid.modes import Modes
from numpyro_ino.grid.torus import Torus


@dataclass(frozen=True, eq=False)
class Aliases:
    """The aliases of some of a grid's modes.

    Attributes:
        waves: Every alias of every mode, as frequencies of the refined torus.
        tables: For each axis, T as `(frequencies, aliases, new points)`.
        index: For each axis, the row of its table that each mode takes.
    """

    modes: Modes
    waves: Modes
    tables: tuple[np.ndarray, ...]
    index: tuple[np.ndarray, ...]

    def table(self) -> Array:
        """T in full, `(modes, aliases, new points)`."""
        product = jnp.ones((len(self.modes), 1, 1))
        for table, rows in zip(self.tables, self.index, strict=True):
            product = jnp.einsum("sqx,sry->sqrxy", product, jnp.asarray(table)[rows])
            product = product.reshape(len(rows), product.shape[1] * product.shape[2], -1)
        return product

    def evaluate(self, coefficients: Array) -> Array:
        """Σ coefficients·T, as `(*new shape, ...)` from `(modes, aliases, ...)`."""
        sizes = [table.shape[1] for table in self.tables]
        values = self._on_product(coefficients, sizes, coefficients.shape[2:])
        for k, table in enumerate(self.tables):
            values = jnp.moveaxis(jnp.tensordot(table, values, ((0, 1), (k, len(sizes)))), 0, k)
        return values.real

    def evaluate_square(self, products: Array) -> Array:
        """Σ products·T·conj(T), from `(modes, aliases, aliases, ...)`."""
        sizes = [table.shape[1] for table in self.tables]
        values, ndim = self._on_product(products, sizes * 2, products.shape[3:]), len(sizes)
        for k, table in enumerate(self.tables):
            square = jnp.einsum("sqy,sry->sqry", table, table.conj())
            axes = (k, ndim, 2 * ndim - k)
            values = jnp.moveaxis(jnp.tensordot(square, values, ((0, 1, 2), axes)), 0, k)
        return values.real

    def _on_product(self, values: Array, sizes: list[int], rest: tuple[int, ...]) -> Array:
        """Give each axis's frequencies, and its aliases, an axis of their own."""
        values = values * along(self.modes.multiplicity, 0, values.ndim)
        spread = jnp.zeros((*map(len, self.tables), *sizes, *rest), values.dtype)
        return spread.at[self.index].set(values.reshape(len(values), *sizes, *rest))


@cache_per_precision
def aliases_of(modes: Modes, torus: Torus, target: Grid) -> Aliases:
    """The aliases of `modes` on their grid's refined `torus`, at the points of `target`."""
    grid, frequencies, tables, index = modes.grid, [], [], []
    for k, axis in enumerate(grid.axes):
        frequency, table = _on_axis(axis, torus.shape[k], target.coordinates[k])
        rows = (modes.frequency[:, k] - axis.frequencies[0]) % axis.circle_size
        frequencies.append(frequency[rows])
        tables.append(table)
        index.append(rows)
    choices = itertools.product(*(frequency.T for frequency in frequencies))
    waves = np.stack([np.stack(choice, -1) for choice in choices], 1).reshape(-1, grid.ndim)
    return Aliases(modes, Modes(grid, waves, np.ones(len(waves))), tuple(tables), tuple(index))


def _on_axis(axis: Axis, size: int, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The aliases `(frequencies, aliases)` on a circle of `size` points, and their table."""
    circle, own = axis.circle_size, axis.frequencies[:, None]
    lowest = -((size // 2 + own) // circle)
    turns = lowest + np.arange(size // circle + 1)
    frequency = own + circle * turns
    # The interpolant shares the Nyquist frequency between its two signs.
    share = np.clip(size / 2 - np.abs(frequency) + 0.5, 0, 1)
    cells = (coordinates - axis.coordinates[0]) / axis.spacing + axis.shift * axis.walled
    angle = 2 * np.pi * frequency[..., None] * cells / circle
    if axis.walled:
        gain = 2 * np.sqrt(np.where(own % axis.cells, circle, axis.cells))
        gain = gain * (-1.0) ** (turns * round(2 * axis.shift))
        waves = gain[..., None] * (np.cos(angle) if axis.parity > 0 else np.sin(angle))
    else:
        waves = math.sqrt(circle) * np.exp(1j * angle)
    return np.where(share > 0, frequency, 0), waves * share[..., None] / size
