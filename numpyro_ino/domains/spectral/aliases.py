"""How the modes of one grid correlate with the points of another, under a stationary covariance.

The covariance is known on a refined torus. Sampling folds several of its frequencies, the aliases,
onto each mode of the grid. The covariance of mode s with the value at y is the sum of
B(alias) T(s, alias, y), where B is the alias's block and T a product of one wave per axis.

T in full is quadratic in the number of points. So means and variances are gathered by frequency,
and their waves summed at the new points in one transform per axis.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.domains.axis import Axis, along
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.products import sum_waves
from numpyro_ino.domains.spectral.modes import FourierModes
from numpyro_ino.domains.spectral.torus import Torus
from numpyro_ino.precision import cache_per_precision

# The products of aliases q and r, summed over terms. Given a flag for each axis, it returns them
# as `(modes, *steps by axis, count)`, with each axis's steps: q + r if its flag is set, else q − r.
Products = Callable[[Sequence[int]], tuple[Array, list[np.ndarray]]]


@dataclass(frozen=True, eq=False)
class AxisAliases:
    """One axis's factor of T: a gain times a wave, which between walls is a cosine or a sine.

    Attributes:
        frequency: `(modes, aliases)`. Each mode's aliases rise in steps of `axis.circle_size`.
        gain: `(modes, aliases)`, 0 beyond the refined torus's highest frequency.
        turns: The new points, as fractions of the circle.
    """

    axis: Axis
    frequency: np.ndarray
    gain: np.ndarray
    turns: np.ndarray

    def table(self) -> Array:
        """The factor in full, `(modes, aliases, new points)`."""
        table, rows = self.distinct_rows()
        return jnp.asarray(table)[rows]

    def distinct_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """`table` for each frequency of the axis, and each mode's row in that."""
        _, first, rows = np.unique(self.frequency[:, 0], return_index=True, return_inverse=True)
        waves = np.exp(2j * np.pi * self.frequency[first, :, None] * self.turns)
        if self.axis.walled:
            waves = waves.real if self.axis.parity > 0 else waves.imag
        return self.gain[first, :, None] * waves, rows


@dataclass(frozen=True, eq=False)
class Aliases:
    """The aliases of some of a grid's modes.

    Attributes:
        waves: Every alias of every mode, as frequencies of the refined torus.
    """

    modes: FourierModes
    waves: FourierModes
    axes: tuple[AxisAliases, ...]

    def table(self) -> Array:
        """T in full, `(modes, aliases, new points)`."""
        product = jnp.ones((len(self.modes), 1, 1))
        for axis in self.axes:
            product = jnp.einsum("sqx,sry->sqrxy", product, axis.table())
            product = product.reshape(len(product), product.shape[1] * product.shape[2], -1)
        return product

    def evaluate(self, coefficients: Array) -> Array:
        """Σ coefficients·T, as `(*new shape, ...)` from `(modes, aliases, ...)`."""
        frequencies = [np.where(each.gain != 0, each.frequency, 0) for each in self.axes]
        parities = [each.axis.parity for each in self.axes]
        return self._at_new_points(self._with_gains(coefficients), frequencies, parities)

    def evaluate_square(self, coefficients: Array) -> Array:
        """Σ |Σ coefficients·T|², inside over aliases and outside over modes and terms.

        It maps `(modes, aliases, terms, count)` to `(*new shape, count)`. A product of two waves is
        a wave at the difference of their frequencies, and between walls another at their sum.
        """
        few = coefficients.shape[1] <= 2 * coefficients.shape[2]
        products = (_by_pair if few else _by_fft)(self._with_gains(coefficients))
        total = jnp.zeros(())
        for sums in itertools.product(*(range(1 + each.axis.walled) for each in self.axes)):
            (amplitudes, steps), frequencies, factor = products(sums), [], 1.0
            for each, step, is_sum in zip(self.axes, steps, sums, strict=True):
                lowest = 2 * each.frequency[:, :1] if is_sum else 0
                frequencies.append(lowest + each.axis.circle_size * step[None])
                factor *= each.axis.parity**is_sum / (1 + each.axis.walled)
            total += factor * self._at_new_points(amplitudes, frequencies, [1] * len(sums))
        return total

    def _with_gains(self, values: Array) -> Array:
        """Give each axis's aliases an axis of their own, and multiply by their gains."""
        gain = math.prod(_outer([each.gain for each in self.axes]), start=np.ones(()))
        gain = gain.reshape(gain.shape + (1,) * (values.ndim - 2)).astype(values.real.dtype)
        return values.reshape(gain.shape[: len(self.axes) + 1] + values.shape[2:]) * gain

    def _at_new_points(
        self, values: Array, frequencies: Sequence[np.ndarray], parities: Sequence[int]
    ) -> Array:
        """Sum the waves whose amplitudes are `values` `(modes, *aliases by axis, ...)`.

        Args:
            frequencies: For each axis, `(modes or 1, aliases)`.
            parities: For each axis between walls, 1 for cosines and −1 for sines.
        """
        units = [max(np.gcd.reduce(frequency.ravel()), 1) for frequency in frequencies]
        multiples = [frequency // unit for frequency, unit in zip(frequencies, units, strict=True)]
        highest = [int(np.abs(multiple).max()) for multiple in multiples]
        places = _outer(
            [multiple + most for multiple, most in zip(multiples, highest, strict=True)]
        )
        values = values * along(self.modes.multiplicity, 0, values.ndim)
        if all(len(place) == 1 for place in places):
            values = values.sum(0, keepdims=True)
        shape = (*(2 * most + 1 for most in highest), *values.shape[len(places) + 1 :])
        spectrum = jnp.zeros(shape, values.dtype).at[*places].add(values)
        for k, each in enumerate(self.axes):
            if each.axis.walled:
                both = spectrum + parities[k] * jnp.flip(spectrum, k)
                spectrum = both * (0.5 if parities[k] > 0 else -0.5j)
            spectrum = sum_waves(spectrum, k, -highest[k], units[k] * each.turns)
        return spectrum.real


def _by_pair(values: Array) -> Products:
    """The products of `values` `(modes, *aliases by axis, terms, count)`, one for each pair."""
    modes, *sizes, terms, count = values.shape
    flat, ndim = values.reshape(modes, -1, terms, count), len(sizes)
    pairs = jnp.einsum("sqij,srij->sqrj", flat, flat.conj()).reshape(modes, *sizes, *sizes, count)
    order = [1 + k + side for k in range(ndim) for side in (0, ndim)]
    pairs = pairs.transpose(0, *order, -1).reshape(modes, *(size**2 for size in sizes), count)

    def products(sums: Sequence[int]) -> tuple[Array, list[np.ndarray]]:
        indices = (np.indices((size, size)).reshape(2, -1) for size in sizes)
        return pairs, [q + r if flag else q - r for (q, r), flag in zip(indices, sums, strict=True)]

    return products


def _by_fft(values: Array) -> Products:
    """As `_by_pair`, but added up by step, as convolutions: the memory is linear in the aliases."""
    sizes, positions = [2 * size - 1 for size in values.shape[1:-2]], range(1, values.ndim - 2)
    spectrum = jnp.fft.fftn(values, sizes, positions)

    def products(sums: Sequence[int]) -> tuple[Array, list[np.ndarray]]:
        partner, steps = spectrum.conj(), []
        for position, size, flag in zip(positions, sizes, sums, strict=True):
            index = np.arange(size)
            partner = jnp.take(partner, -index % size, position) if flag else partner
            steps.append(index if flag else (index + size // 2) % size - size // 2)
        return jnp.fft.ifftn(jnp.sum(spectrum * partner, -2), axes=positions), steps

    return products


def _outer(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Shape one `(modes, aliases)` per axis to broadcast against `(modes, *aliases by axis)`."""
    return [
        np.expand_dims(array, [1 + other for other in range(len(arrays)) if other != k])
        for k, array in enumerate(arrays)
    ]


@cache_per_precision
def aliases_of(modes: FourierModes, torus: Torus, target: Grid) -> Aliases:
    """The aliases of `modes` on their grid's refined `torus`, at the points of `target`."""
    grid = modes.grid
    axes = tuple(map(_on_axis, grid.axes, modes.frequency.T, torus.shape, target.coordinates))
    frequencies = _outer([np.where(each.gain != 0, each.frequency, 0) for each in axes])
    waves = np.stack(np.broadcast_arrays(*frequencies), -1).reshape(-1, grid.ndim)
    return Aliases(modes, FourierModes(grid, waves, np.ones(len(waves))), axes)


def _on_axis(
    axis: Axis, frequencies: np.ndarray, size: int, coordinates: np.ndarray
) -> AxisAliases:
    """The aliases of `frequencies` on a circle of `size` points."""
    circle, base = axis.circle_size, frequencies[:, None]
    folds = np.arange(size // circle + 1) - (size // 2 + base) // circle
    frequency = base + circle * folds
    # The interpolant shares the Nyquist frequency between its two signs.
    gain = np.clip(size / 2 - np.abs(frequency) + 0.5, 0, 1) / size
    if axis.walled:
        gain *= 2 * np.sqrt(np.where(base % axis.cells, circle, axis.cells))
        gain *= (-1.0) ** (folds * round(2 * axis.shift))
    else:
        gain *= math.sqrt(circle)
    cells = (coordinates - axis.coordinates[0]) / axis.spacing + axis.shift * axis.walled
    return AxisAliases(axis, frequency, gain, cells / circle)
