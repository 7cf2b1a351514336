"""The parts of finite operators: layers with given weights, and the slots that they are drawn in.

A twin maps `(n, *space.shape, in)` to `(n, *space.shape, out)`. Twins act on functions, and share
with covariances only their spectra and fixed filters. So each side is a check on the other.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.nodes import NodeCovariance
from numpyro_ino.domains.axis import along
from numpyro_ino.domains.space import Nodes, Space
from numpyro_ino.domains.spectral.torus import Torus, as_torus
from numpyro_ino.kernels import matern
from numpyro_ino.kernels.parameters import PerAxis, Scalar, on_axis
from numpyro_ino.linalg.matrices import eigh, safe_sqrt
from numpyro_ino.memory import require_memory
from numpyro_ino.pytree import Pytree

# Up to this many frequencies, a matrix product beats an inverse FFT of the zero-padded spectrum.
_MOST_SUMMED_FREQUENCIES = 32


@dataclass(frozen=True)
class Slot:
    """A layer's place in an operator: the channels it gets, and those it gives if it is random.

    Attributes:
        draw: Gives standard normal values, from a key and a shape.
    """

    space: Space
    width: int
    fan_in: int
    fan_out: int
    draw: Callable[[Array, tuple[int, ...]], Array] = jax.random.normal

    @property
    def torus(self) -> Torus:
        """`space`, for a layer that needs shifts."""
        return as_torus(self.space)

    def normal(self, key: Array, variance: Scalar, shape: Sequence[int] = ()) -> Array:
        """Independent weights `(*shape, fan_in, fan_out)`, of `variance` over the fan-in."""
        shape = (*shape, self.fan_in, self.fan_out)
        require_memory(
            3 * jnp.result_type(float).itemsize * math.prod(shape),
            f"Drawing weights of shape {shape}",
            "Lower the width, or use a coarser grid or a FourierConv with few modes.",
        )
        return safe_sqrt(variance / self.fan_in) * self.draw(key, shape)


class Fixed:
    """Hides a pytree from training, in a static field. Equal values reuse compiled code.

    A traced value behaves as in a closure: derivatives pass through it, but it cannot leave the
    transformation that made it.
    """

    def __init__(self, value: Any) -> None:
        leaves, structure = jax.tree.flatten(value)
        self.value = value
        self._identity = (structure, *map(_identity, leaves))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fixed) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return repr(self.value)


def _identity(leaf: Any) -> Hashable:
    if isinstance(leaf, jax.core.Tracer):
        return id(leaf)
    if isinstance(leaf, np.ndarray | jax.Array):
        return leaf.shape, leaf.dtype, np.asarray(leaf).tobytes()
    return leaf


class Twin(Pytree):
    """A layer of finite width. Its leaves are its weights."""

    @abstractmethod
    def __call__(self, values: Array) -> Array: ...


class Sequential(Twin):
    layers: tuple[Twin, ...]

    def __call__(self, values: Array) -> Array:
        return reduce(lambda state, layer: layer(state), self.layers, values)


class Parallel(Twin):
    branches: tuple[Twin, ...]

    def __call__(self, values: Array) -> Array:
        return reduce(jnp.add, (branch(values) for branch in self.branches))


class Gate(Twin):
    branches: tuple[Twin, ...]

    def __call__(self, values: Array) -> Array:
        return reduce(jnp.multiply, (branch(values) for branch in self.branches))


class Readout(Twin):
    """Mix the `features` that a `layer` takes from each whole function, by `weights`."""

    weights: Array
    layer: Fixed = eqx.field(static=True)

    def __call__(self, values: Array) -> Array:
        parts = [safe_sqrt(gain) * x for gain, x in self.layer.value.features(values)]
        sums = jnp.concatenate(parts, 1).astype(self.weights.dtype) @ self.weights
        shape = (*values.shape[:-1], sums.shape[-1])
        return jnp.broadcast_to(jnp.expand_dims(sums, range(1, values.ndim - 1)), shape)


class Whitened(Twin):
    """A kernel's twin whose leaves are the standard normal values behind its weights.

    Each call turns those into weights, just as drawing does, so the prior's scales stay fixed.
    """

    normals: tuple[Array, ...]
    kernel: Fixed = eqx.field(static=True)
    slot: Slot = eqx.field(static=True)

    @classmethod
    def draw(cls, kernel: Any, slot: Slot, key: Array) -> "Whitened":
        """The same operator as `kernel.twin(slot, key)`."""
        normals: list[Array] = []

        def record(key: Array, shape: tuple[int, ...]) -> Array:
            normals.append(slot.draw(key, shape))
            return normals[-1]

        if len(jax.tree.leaves(kernel.twin(replace(slot, draw=record), key))) > len(normals):
            raise ValueError(
                f'parameterization="ntk" needs every weight to come from slot.normal, and a twin '
                f"in {kernel} has others. Draw them with slot.normal(key, variance, shape)."
            )
        return cls(tuple(normals), Fixed(kernel), slot)

    def __call__(self, values: Array) -> Array:
        normals = iter(self.normals)
        slot = replace(self.slot, draw=lambda key, shape: next(normals))
        return self.kernel.value.twin(slot, jax.random.key(0))(values)


class Mixing(Twin):
    """Mix the channels at each point, by `weights` `(in, out)`."""

    weights: Array

    def __call__(self, values: Array) -> Array:
        return values @ self.weights


class Constant(Twin):
    """One value per channel, `weights` `(out,)`, whatever the input."""

    weights: Array

    def __call__(self, values: Array) -> Array:
        return jnp.broadcast_to(self.weights, values.shape[:-1] + self.weights.shape)


class Elementwise(Twin):
    function: Fixed = eqx.field(static=True)

    def __call__(self, values: Array) -> Array:
        return self.function.value(values)


class Scaling(Twin):
    """Multiply each channel by a fixed factor. Walls repeat the channels, and so the factors."""

    factors: Fixed = eqx.field(static=True)

    def __call__(self, values: Array) -> Array:
        factors = jnp.asarray(self.factors.value, values.dtype)
        return values * jnp.resize(factors, values.shape[-1:])


class Position(Twin):
    """A cosine and a sine of the position along each axis, whatever the input."""

    space: Space = eqx.field(static=True)

    def __call__(self, values: Array) -> Array:
        if isinstance(space := self.space, Nodes):
            angles = space.angles
        else:
            torus = as_torus(space)
            turns = [torus.cells(k, x) / torus.turns[k] for k, x in enumerate(torus.coordinates)]
            angles = 2 * np.pi * np.stack(np.meshgrid(*turns, indexing="ij"), axis=-1)
        waves = np.stack([np.cos(angles), np.sin(angles)], axis=-1).reshape(*space.shape, -1)
        return jnp.broadcast_to(waves.astype(values.dtype), (len(values), *waves.shape))


class FourierFilter(Twin):
    """The integral of κ(z − x) f(x), where κ(a) = Σ_s weights[s] (cos ω·a + sin ω·a).

    `weights` is `(*band, in, out)`, with the frequencies −modes…modes along each axis of the band.
    This basis keeps the weights real, which Optax needs, and independent under the prior.
    """

    weights: Array
    torus: Torus = eqx.field(static=True)

    def __call__(self, values: Array) -> Array:
        shape, axes = self.torus.shape, tuple(range(1, self.torus.ndim + 1))
        response, frequencies = self._response()
        band = (slice(None), *np.ix_(*frequencies))
        spectrum = jnp.fft.rfftn(values, axes=axes)[band]
        spectrum = self.torus.volume * jnp.einsum("n...i,...io->n...o", spectrum, response)
        if len(shape) > 1:
            padded = jnp.zeros_like(
                spectrum, shape=(len(values), *shape[:-1], *spectrum.shape[-2:])
            )
            spectrum = jnp.fft.ifftn(padded.at[band].set(spectrum), axes=axes[:-1])
        return _inverse_real_transform(spectrum, shape[-1])

    def _response(self) -> tuple[Array, list[np.ndarray]]:
        """κ's Fourier coefficients as they act on samples, and their indices in a real FFT."""
        last = self.torus.ndim - 1
        mirrored = jnp.flip(self.weights, range(last + 1))
        response = ((self.weights + mirrored) - 1j * (self.weights - mirrored)) / 2
        frequencies = []
        for k, size in enumerate(self.torus.shape):
            response = jnp.moveaxis(response, k, 0)
            modes = len(response) // 2
            lowest = 0 if k == last else -modes
            if 2 * modes == size:
                # The interpolant has half of the Nyquist coefficient at each sign.
                response = response.at[-1].set((response[0] + response[-1]) / 2)
                lowest = max(lowest, 1 - modes)
            response = jnp.moveaxis(response[modes + lowest :], 0, k)
            frequencies.append(np.arange(lowest, modes + 1) % size)
        return response, frequencies


class WindowedFilter(Twin):
    """Σ_a p(a) weights[a] f(z − a) over the grid's lags, under a fixed Gaussian window p.

    `weights` is `(*torus.shape, in, out)`.
    """

    weights: Array
    radius: Fixed = eqx.field(static=True)
    torus: Torus = eqx.field(static=True)

    def __call__(self, values: Array) -> Array:
        shape, axes = self.torus.shape, tuple(range(-self.torus.ndim - 1, -1))
        windowed = self._window()[..., None, None] * self.weights
        response = jnp.fft.rfftn(windowed, axes=range(len(shape)))
        spectrum = jnp.einsum("n...i,...io->n...o", jnp.fft.rfftn(values, axes=axes), response)
        return jnp.fft.irfftn(spectrum, shape, axes=axes)

    def _window(self) -> Array:
        torus = self.torus
        lags = [
            np.fft.fftfreq(m) * period for m, period in zip(torus.shape, torus.period, strict=True)
        ]
        distances = np.stack(np.meshgrid(*lags, indexing="ij"), axis=-1)
        # A hundredth of a cell gives the same window as radius 0, without dividing by it.
        radius = jnp.maximum(self.radius.value, 0.01 * np.divide(torus.period, torus.shape))
        window = jnp.exp(-0.5 * jnp.sum((distances / radius) ** 2, axis=-1))
        return (window / window.sum()).astype(self.weights.dtype)


class Quadrature(Twin):
    """The integral of k(z, x) f(x), where `weights` `(points, points, in, out)` tabulates k.

    Its first axis has length 1 if k does not depend on z.
    """

    weights: Array
    space: Space = eqx.field(static=True)

    def __call__(self, values: Array) -> Array:
        flat = values.reshape(len(values), self.space.size, -1)
        flat *= self.space.cell_volumes[:, None].astype(flat.dtype)
        sums = jnp.einsum("zxio,nxi->nzo", self.weights, flat)
        sums = jnp.broadcast_to(sums, (*flat.shape[:2], sums.shape[-1]))
        return sums.reshape(*values.shape[:-1], -1)


class Combination(Twin):
    """A sum over the fixed `filters` of a layer, each with its `weights` `(filters, in, out)`."""

    weights: Array
    layer: Fixed = eqx.field(static=True)
    space: Space = eqx.field(static=True)

    @classmethod
    def draw(cls, layer: Any, mixing: Array, slot: Slot, key: Array) -> "Combination":
        """With weights whose covariance between the filters is `mixing`."""
        variances, vectors = eigh(mixing)
        root = (vectors * safe_sqrt(variances)) @ vectors.T
        weights = jnp.tensordot(root, slot.normal(key, 1.0, (len(mixing),)), 1)
        return cls(weights, Fixed(layer), slot.space)

    def __call__(self, values: Array) -> Array:
        by_point = values.reshape(len(values), self.space.size, -1).swapaxes(0, 1)
        filtered = self.layer.value.filters(self.space)(by_point.reshape(len(by_point), -1))
        mixed = jnp.einsum("fxni,fio->nxo", filtered.reshape(-1, *by_point.shape), self.weights)
        return mixed.reshape(*values.shape[:-1], -1)


def two_sided_spectra(torus: Torus, lengthscale: PerAxis, nu: PerAxis) -> list[Array]:
    """The Matérn spectrum on each axis, for s = −size//2…size//2."""
    spectra = []
    for k, (size, period) in enumerate(zip(torus.shape, torus.period, strict=True)):
        frequencies = np.arange(-(size // 2), size // 2 + 1)
        spectra.append(
            matern.spectrum(frequencies, period, on_axis(lengthscale, k), on_axis(nu, k))
        )
    return spectra


def correlated(normals: Array, spectra: Sequence[Array]) -> Array:
    """Turn white noise into a stationary process, with one spectrum for each leading axis."""
    for k, spectrum in enumerate(spectra):
        size = normals.shape[k]
        gain = along(safe_sqrt(size * spectrum), k, normals.ndim)
        normals = jnp.fft.irfft(gain * jnp.fft.rfft(normals, axis=k), size, axis=k)
    return normals


def correlated_on_mesh(normals: Array, covariances: Sequence[NodeCovariance]) -> Array:
    """Turn white noise into a process with one covariance for each leading axis."""
    for k, covariance in enumerate(covariances):
        # With Φ = QR, the root is that of a small matrix within Q, and of the nugget outside it.
        q, r = np.linalg.qr(covariance.mesh.eigenpairs().vectors)
        variances, vectors = eigh((r * covariance.spectrum) @ r.T)
        white = safe_sqrt(covariance.nugget)
        within = (vectors * (safe_sqrt(variances + covariance.nugget) - white)) @ vectors.T
        values = jnp.moveaxis(normals, k, -1)
        values = white * covariance.mesh.free * values + values @ q @ within @ q.T
        normals = jnp.moveaxis(values, -1, k)
    return normals


def _inverse_real_transform(spectrum: Array, size: int) -> Array:
    """`irfft` along the axis before the channels."""
    count = spectrum.shape[-2]
    if count > _MOST_SUMMED_FREQUENCIES:
        return jnp.fft.irfft(spectrum, size, axis=-2)
    waves = np.fft.irfft(np.concatenate([np.eye(count), 1j * np.eye(count)]), size)
    parts = jnp.concatenate([spectrum.real, spectrum.imag], axis=-2)
    return jnp.einsum("sz,...so->...zo", waves.astype(parts.dtype), parts)
