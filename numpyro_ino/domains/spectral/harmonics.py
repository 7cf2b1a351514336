"""Real Fourier transforms along one axis, as matrix products.

Covariances are transformed for thousands of function pairs at once, held in the last axes. There,
matrix products beat XLA's FFT several times over, at prime sizes most of all, and they need
neither complex numbers nor transposes. A long axis is split in two stages, after Cooley and Tukey.
Where even those matrices would be large, the FFT takes over.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.domains.products import is_small
from numpyro_ino.precision import cache_per_precision

LONGEST_SINGLE_STAGE = 96
_MOST_LOW_WAVES = 64


@dataclass(frozen=True, eq=False)
class Harmonics:
    """Maps c(a) to the sums Σ c(a) cos(ωa) and Σ c(a) sin(ωa) over a circle, and back.

    The coefficients come in no set order, and a few are padding.

    Attributes:
        lag_index: Where each lag 0…size-1 is stored. An even function may share places.
        frequency: Each coefficient's frequency, from 0 to size//2.
        sine: Which coefficients belong to sines.
        weight: Each coefficient's weight in the inverse transform: 0 for padding.
        forward, backward: The stages, as stacks of matrices. There are none if the FFT is used.
    """

    size: int
    lag_index: np.ndarray
    frequency: np.ndarray
    sine: np.ndarray
    weight: np.ndarray
    forward: tuple[np.ndarray, ...]
    backward: tuple[np.ndarray, ...]

    @property
    def lag_count(self) -> int:
        return int(self.lag_index.max()) + 1

    def analyse(self, lags: Array, position: int) -> Array:
        if self.forward:
            return _apply(self.forward, lags, position)
        if self.lag_count < self.size:
            lags = jnp.take(lags, self.lag_index, position)
        spectrum = jnp.fft.rfft(lags, axis=position)
        if not self.sine.any():
            return spectrum.real
        parts = jnp.stack([spectrum.real, -spectrum.imag], position + 1)
        return parts.reshape(*lags.shape[:position], -1, *lags.shape[position + 1 :])

    def synthesise(self, coefficients: Array, position: int) -> Array:
        if self.backward:
            return _apply(self.backward, coefficients, position)
        before = (slice(None),) * position
        if self.sine.any():
            coefficients = coefficients[*before, ::2] - 1j * coefficients[*before, 1::2]
        return jnp.fft.irfft(coefficients, self.size, position)[*before, : self.lag_count]

    def locate(self, frequency: np.ndarray, sine: bool) -> np.ndarray:
        """Where the cosine or sine coefficients of some frequencies are."""
        table = np.zeros(self.size // 2 + 1, int)
        places = np.flatnonzero(self.sine == sine)[::-1]
        table[self.frequency[places]] = places
        return table[frequency]


def _apply(stages: tuple[np.ndarray, ...], values: Array, position: int) -> Array:
    before, after = values.shape[:position], values.shape[position + 1 :]
    outer = math.prod(before)
    # Two stages, or several axes, have small products, which would lose by it.
    product = _product if len(stages) == 1 and values.ndim == 3 else jnp.matmul
    for stage in stages:
        groups, _, columns = stage.shape
        matrices = jnp.asarray(stage, values.dtype)
        if outer * groups == 1:
            values = product(matrices[0], values.reshape(columns, -1))
        elif is_small(outer * stage.size) or outer * stage.size <= values.size:
            # A copy of the matrices for each leading index saves transposing the values.
            copies = jnp.tile(matrices, (outer, 1, 1))
            values = product(copies, values.reshape(outer * groups, columns, -1))
        else:
            values = jnp.einsum(
                "grc,ogca->ogra", matrices, values.reshape(outer, groups, columns, -1)
            )
    return values.reshape(*before, -1, *after)


@jax.custom_jvp
def _product(constant: Array, values: Array) -> Array:
    return constant @ values


@_product.defjvp
def _product_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Through a stored transpose, so that a gradient is a plain product too, which is faster."""
    transposed = jax.lax.optimization_barrier(primals[0].mT)
    return _product(*primals), jnp.einsum("...cr,...ca->...ra", transposed, tangents[1])


def _waves(turns: np.ndarray, size: int) -> np.ndarray:
    """Cosines and sines of 2π·turns/size on a new second-last axis, with exact zeros."""
    angle = 2 * np.pi * (turns % size) / size
    waves = np.stack([np.cos(angle), np.sin(angle)], axis=-2)
    return np.where(np.abs(waves) < 1e-14, 0.0, waves)


@cache_per_precision
def harmonics(size: int, even: bool) -> Harmonics:
    """The transform for a circle of `size` points. An `even` one leaves out the sines."""
    parts = 1 if even else 2
    inner = 1
    if size > LONGEST_SINGLE_STAGE * (2 if even else 1):
        inner = min((d for d in range(1, size) if size % d == 0), key=lambda d: size / d + 2 * d)
    outer = size // inner
    if not is_small(max(outer**2, size * inner) * parts // 2):
        return _by_fft(size, even)
    low = np.arange(outer // 2 + 1)
    first = _waves(np.outer(low, np.arange(outer)), outer)
    lag_index = np.arange(size)

    if inner == 1:
        frequency = low
        stages = [first[:, :parts].reshape(1, -1, size)]
    else:
        # With a = a₁·inner + a₂ and s = s₁ + outer·s₂, the first stage sums over a₁ for each s₁.
        # The second turns its cosine and sine by the angle of s·a₂, and sums over a₂.
        signed = low[:, None] + outer * np.arange(inner)
        cos, sin = np.moveaxis(_waves(signed[..., None] * np.arange(inner), size), -2, 0)
        flip = np.where(2 * signed > size, -1, 1)[..., None]
        rows = [np.concatenate([cos, -sin], -1), flip * np.concatenate([sin, cos], -1)]
        second = np.stack(rows[:parts], axis=2).reshape(len(low), -1, 2 * inner)
        frequency = np.minimum(signed, size - signed).ravel()
        stages = [first.reshape(1, -1, outer), second]

    weight = np.zeros(len(frequency))
    unique, places = np.unique(frequency, return_index=True)
    weight[places] = np.where(2 * unique % size == 0, 1, 2) / size
    weight = np.repeat(weight, parts)
    last = stages[-1] * weight.reshape(*stages[-1].shape[:2], 1)
    backward = [stage.swapaxes(1, 2) for stage in (last, *stages[:-1])]
    if even and inner == 1:
        lag_index = np.minimum(lag_index, size - lag_index)
        stages = [stages[0][..., : size // 2 + 1] * np.bincount(lag_index)]
        backward = [backward[0][:, : size // 2 + 1]]
    sine = np.tile(np.arange(parts) == 1, len(frequency))
    return Harmonics(
        size, lag_index, np.repeat(frequency, parts), sine, weight, tuple(stages), tuple(backward)
    )


@cache_per_precision
def low_harmonics(size: int, even: bool, highest: int) -> Harmonics:
    """A transform that can only `analyse`, up to a frequency; or the whole, if that is as fast."""
    whole, parts = harmonics(size, even), 1 if even else 2
    rows = parts * (highest + 1)
    if rows > min(_MOST_LOW_WAVES, len(whole.frequency) / 2) or not is_small(rows * size):
        return whole
    frequency = np.arange(highest + 1)
    waves = _waves(np.outer(frequency, np.arange(size)), size)[:, :parts].reshape(rows, size)
    matrix = np.stack([np.bincount(whole.lag_index, wave) for wave in waves])
    sine, weight = np.arange(rows) % parts == 1, np.zeros(rows)
    return Harmonics(
        size, whole.lag_index, frequency.repeat(parts), sine, weight, (matrix[None],), ()
    )


def _by_fft(size: int, even: bool) -> Harmonics:
    parts, lags = 1 if even else 2, np.arange(size)
    frequency = np.repeat(np.arange(size // 2 + 1), parts)
    sine = np.arange(len(frequency)) % parts == 1
    weight = np.where(2 * frequency % size == 0, 1, 2) / size
    lag_index = np.minimum(lags, size - lags) if even else lags
    return Harmonics(size, lag_index, frequency, sine, weight, (), ())
