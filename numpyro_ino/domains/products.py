"""Products with structured matrices along one axis of an array.

A small matrix is formed, which is the fastest way. A large one is applied by FFTs, in memory that
is linear in the number of points.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.fft import next_fast_len

from numpyro_ino.domains.axis import along

LARGEST_MATRIX = 2**20


def is_small(entries: int) -> bool:
    """Whether a matrix of this many entries is worth forming."""
    return entries <= LARGEST_MATRIX


def multiply(matrix: np.ndarray, values: Array, position: int) -> Array:
    """Apply `matrix` along one axis of `values`."""
    rows, columns = matrix.shape
    if rows == columns == np.count_nonzero(matrix) and np.all(matrix.diagonal() == 1):
        return values
    product = jnp.tensordot(matrix.astype(values.dtype), values, (1, position))
    return jnp.moveaxis(product, 0, position)


def weighted_average(weights: np.ndarray, values: Array, position: int) -> Array:
    """Σⱼ weights(|i − j|) values(j) / Σⱼ weights(|i − j|) at each point i of one axis."""
    size, totals = len(weights), np.cumsum(weights)
    totals = totals + totals[::-1] - weights[0]
    if is_small(size**2):
        distance = np.abs(np.subtract.outer(np.arange(size), np.arange(size)))
        return multiply(weights[distance] / totals[:, None], values, position)
    sums = _toeplitz(weights[np.abs(np.arange(1 - size, size))], values, position).real
    return sums / along(totals.astype(sums.dtype), position, sums.ndim)


def sum_waves(coefficients: Array, position: int, lowest: int, turns: np.ndarray) -> Array:
    """Σₖ coefficients(k) exp(2πi (lowest + k) t), for each t of the evenly spaced `turns`.

    The axis `position` runs over k in `coefficients`, and over `turns` in the complex result.
    """
    coefficients = coefficients.astype(jnp.result_type(coefficients, 1j))
    frequency, count = lowest + np.arange(coefficients.shape[position]), len(turns)
    if is_small(len(frequency) * count):
        return multiply(np.exp(2j * np.pi * np.outer(turns, frequency)), coefficients, position)

    def times(factors: np.ndarray, values: Array) -> Array:
        return values * along(factors.astype(values.dtype), position, values.ndim)

    # Bluestein's chirp z-transform: 2jk = j² + k² − (j − k)² turns the sum into a convolution.
    step = (turns[-1] - turns[0]) / max(count - 1, 1)
    chirped = times(
        np.exp(2j * np.pi * turns[0] * frequency) * _chirp(frequency, step), coefficients
    )
    diagonals = _chirp(np.arange(-frequency[-1], count - lowest), step).conj()
    return times(_chirp(np.arange(count), step), _toeplitz(diagonals, chirped, position))


def _chirp(index: np.ndarray, step: float) -> np.ndarray:
    """exp(πi·step·index²). In 64-bit fixed point the whole turns overflow, and cost no digits."""
    half_step = np.uint64(round(float(step) * 2**63) % 2**64)
    return np.exp(2j * np.pi * (np.abs(index).astype(np.uint64) ** 2 * half_step / 2.0**64))


def _toeplitz(diagonals: np.ndarray, values: Array, position: int) -> Array:
    """The complex product with the matrix of these `diagonals`, from top right to bottom left."""
    size = next_fast_len(len(diagonals))
    spectrum = jnp.fft.fft(values, size, position)
    spectrum *= along(np.fft.fft(diagonals, size).astype(spectrum.dtype), position, values.ndim)
    rows = slice(values.shape[position] - 1, len(diagonals))
    return jnp.fft.ifft(spectrum, axis=position)[(slice(None),) * position + (rows,)]
