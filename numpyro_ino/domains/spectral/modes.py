"""The orthonormal basis in which a stationary process on a grid has independent coefficients."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.domains.axis import along
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.spectral.torus import Torus
from numpyro_ino.precision import cache_per_precision


@dataclass(frozen=True, eq=False)
class FourierModes:
    """Waves on periodic axes, times sines or cosines on the axes with walls.

    A real function's coefficients at s and −s are conjugates, so one of the two is kept.

    Attributes:
        frequency: `(count, ndim)`, signed on periodic axes.
        multiplicity: `(count,)`, 2 for a mode that stands for its conjugate too, else 1.
    """

    grid: Grid
    frequency: np.ndarray
    multiplicity: np.ndarray

    def __len__(self) -> int:
        return len(self.frequency)

    @property
    def real(self) -> bool:
        return all(axis.walled for axis in self.grid.axes)

    def within(self, band: tuple[int, ...]) -> np.ndarray:
        return (np.abs(self.frequency) <= band).all(axis=1)

    def select(self, keep: np.ndarray) -> "FourierModes":
        return replace(self, frequency=self.frequency[keep], multiplicity=self.multiplicity[keep])

    @property
    def log_jacobian(self) -> float:
        """What one function's log density gains from modes to points: Neumann walls count half."""
        return -0.5 * float(np.log(self.grid.noise_factor[self.grid.free]).sum())

    def analyse(self, values: Array) -> Array:
        """Coefficients `(count, ...)` of `values` `(*grid.shape, ...)`."""
        grid = self.grid
        for position, axis in enumerate(grid.axes):
            values = axis.extend(values, position, axis.parity)
        spectrum = jnp.fft.ifftn(values, axes=range(grid.ndim), norm="ortho")[self._index]
        walls = sum(axis.walled for axis in grid.axes)
        gain = (self._gain / math.sqrt(2) ** walls).astype(spectrum.dtype)
        spectrum = spectrum * along(gain, 0, spectrum.ndim)
        return spectrum.real if self.real else spectrum

    def standard_normal(self, normals: Array) -> Array:
        """Independent standard coefficients, from standard normal values `(*grid.shape, ...)`."""
        spread = np.sqrt(self.grid.noise_factor)
        return self.analyse(
            normals * spread.reshape(spread.shape + (1,) * (normals.ndim - spread.ndim))
        )

    def synthesise(self, coefficients: Array) -> Array:
        """Values `(*grid.shape, ...)` from coefficients `(count, ...)`."""
        waves = self._sum_waves(coefficients, self._gain.conj())
        return self.grid.fold(waves * math.sqrt(self.grid.torus.size), 0)

    def lags(self, variances: Array) -> Array:
        """The covariance by lag, `(*torus.shape, ...)`, of modes with `variances` `(count, ...)`.

        It is even on walled axes, and folding it gives the covariance between points.
        """
        lags = self._sum_waves(variances, np.abs(self._gain) ** 2)
        for position, axis in enumerate(self.grid.axes):
            if axis.walled:
                lags = (lags + jnp.take(lags, -np.arange(axis.circle_size), position)) / 2
        return lags

    def covariance_at(self, lags: Array, left: tuple, right: tuple, *rest: Array) -> Array:
        """Fold `lags` into the covariance between points, given as one index array per axis."""
        choices = []
        for axis, x, y in zip(self.grid.axes, left, right, strict=True):
            choices.append([(1, (x - y) % axis.circle_size)])
            if axis.walled:
                choices[-1].append((axis.parity, (x - axis.mirror(y)) % axis.circle_size))
        terms = [tuple(zip(*choice, strict=True)) for choice in itertools.product(*choices)]
        return reduce(jnp.add, (math.prod(signs) * lags[*at, *rest] for signs, at in terms))

    def pointwise_variance(self, variances: Array) -> Array:
        """The variance `(*grid.shape, ...)` at each point, given that of each mode."""
        points = np.ix_(*map(np.arange, self.grid.shape))
        return jnp.maximum(self.covariance_at(self.lags(variances), points, points), 0)

    def blocks(self, coefficients: Array, torus: Torus) -> Array:
        """Each mode's covariance `(count, parts, ...)`, from the result of `torus.analyse`.

        The parts are real and imaginary, or one real part where every axis has walls.
        """
        rest = coefficients.shape[torus.ndim :]
        flat = coefficients.reshape(-1, *rest)
        places, signs = self._block_terms(torus)
        if len(places) == 1 and np.array_equal(places.ravel(), np.arange(len(flat))):
            return flat.reshape(len(self), -1, *rest)
        signs = signs.reshape(signs.shape + (1,) * len(rest)).astype(flat.dtype)
        return reduce(jnp.add, (flat[at] * sign for at, sign in zip(places, signs, strict=True)))

    def _block_terms(self, torus: Torus) -> tuple[np.ndarray, np.ndarray]:
        """Expand Π (cos + i sin) over periodic axes: places and signs `(terms, count, parts)`."""
        shape = [len(axis.frequency) for axis in torus.harmonics]
        options = [(False,) if axis.walled else (False, True) for axis in self.grid.axes]
        places: list[list[np.ndarray]] = [[], []]
        signs: list[list[np.ndarray]] = [[], []]
        for sines in itertools.product(*options):
            index = [
                axis.locate(np.abs(s), sine)
                for axis, s, sine in zip(torus.harmonics, self.frequency.T, sines, strict=True)
            ]
            sign = np.where(self.frequency[:, list(sines)] < 0, -1, 1).prod(axis=1)
            places[sum(sines) % 2].append(np.ravel_multi_index(index, shape))
            signs[sum(sines) % 2].append(sign * (-1) ** (sum(sines) // 2))
        parts = 1 if self.real else 2
        return np.stack(places[:parts], axis=-1), np.stack(signs[:parts], axis=-1)

    @property
    def _index(self) -> tuple[np.ndarray, ...]:
        return tuple((self.frequency % self.grid.torus.shape).T)

    @property
    def _gain(self) -> np.ndarray:
        """The factor that makes a folded wave real and of unit norm along the walled axes."""
        gain = np.ones(len(self), complex)
        for axis, s in zip(self.grid.axes, self.frequency.T, strict=True):
            if axis.walled:
                gain *= np.exp(1j * np.pi * s * axis.shift / axis.cells)
                gain *= np.where(s % axis.cells == 0, 1, math.sqrt(2))
                gain *= 1 if axis.parity > 0 else -1j
        return gain

    def _sum_waves(self, coefficients: Array, gain: np.ndarray) -> Array:
        torus = self.grid.torus
        dtype = jnp.result_type(coefficients, 1j)
        weights = (gain * self.multiplicity).astype(dtype)
        spectrum = jnp.zeros(torus.shape + coefficients.shape[1:], dtype)
        spectrum = spectrum.at[self._index].set(
            coefficients * along(weights, 0, coefficients.ndim), unique_indices=True
        )
        return jnp.fft.fftn(spectrum, axes=range(torus.ndim), norm="forward").real


@cache_per_precision
def fourier_modes(grid: Grid, band: tuple[int, ...] | None = None) -> FourierModes:
    """The modes of `grid`: all, or those up to a highest frequency, which may differ by axis."""
    if band is not None:
        return fourier_modes(grid).select(fourier_modes(grid).within(band))
    mesh = np.meshgrid(*(axis.frequencies for axis in grid.axes), indexing="ij")
    frequency = np.stack(mesh, axis=-1).reshape(-1, grid.ndim)
    shape = grid.torus.shape
    conjugate = frequency * [1 if axis.walled else -1 for axis in grid.axes]
    index, other = (np.ravel_multi_index((s % shape).T, shape) for s in (frequency, conjugate))
    return FourierModes(grid, frequency, np.where(index == other, 1, 2)).select(index <= other)
