"""Convolutions with random filters."""

import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.expansions import through_filters
from numpyro_ino.covariance.forms import Form, Full, Lags
from numpyro_ino.covariance.patches import Patches, space_around
from numpyro_ino.covariance.structure import CovarianceMap, Separability, Structure
from numpyro_ino.domains.axis import along
from numpyro_ino.domains.products import is_small
from numpyro_ino.domains.space import Nodes, Space
from numpyro_ino.domains.spectral.torus import Torus, as_torus
from numpyro_ino.kernels import twins
from numpyro_ino.kernels.base import Kernel, keeping_stationarity
from numpyro_ino.kernels.parameters import (
    PerAxis,
    Scalar,
    check_lengthscale,
    check_nu,
    check_variance,
    on_axis,
    parameter,
)
from numpyro_ino.kernels.spectra import aliased_spectra, filter_gains, halve_nyquist, matern_spectra
from numpyro_ino.kernels.twins import Slot, Twin
from numpyro_ino.kernels.windows import HermiteWindows
from numpyro_ino.linalg.matrices import safe_sqrt


def _circulant(spectrum: Array, size: int) -> Array:
    """Σ spectrum(s) e^{iω(a − b)}, between the points a and b of a circle."""
    lags = np.subtract.outer(np.arange(size), np.arange(size)) % size
    return jnp.fft.irfft(spectrum, size, norm="forward")[lags]


def _times_covariance(spectrum: Array, window: Array) -> Callable[[Array], Array]:
    """The product of window(a) window(b) `_circulant`(a, b) with an array's first axis."""
    size = len(window)
    if is_small(size**2):
        return partial(
            jnp.tensordot, jnp.outer(window, window) * _circulant(spectrum, size), axes=1
        )

    def product(values: Array) -> Array:
        taper, gains = (along(x, 0, values.ndim) for x in (window, size * spectrum))
        return taper * jnp.fft.irfft(gains * jnp.fft.rfft(taper * values, axis=0), size, 0)

    return product


def _filtered(form: Form, gains: Array) -> Lags:
    return Lags(form.torus, form.pairs, form.torus.synthesise(form.spectrum(), gains))


class Filter(Kernel):
    """A random linear layer that passes each frequency of its input with some power."""

    variance: eqx.AbstractVar[Scalar]

    @abstractmethod
    def power(self, torus: Torus) -> list[Array]:
        """Each axis's factor of the power that passes at s = 0…size//2, for `variance` 1."""


class Convolution(Filter):
    """A convolution. On the inputs, an entry of its covariance is a product of two patches."""

    def has_entries(self, incoming: Structure) -> bool:
        return incoming.factored


class StationaryConvolution(Convolution):
    """A convolution whose filter has independent Fourier coefficients. It creates stationarity."""

    @abstractmethod
    def spectra(self, torus: Torus) -> list[Array]:
        """The coefficients' variances are a product over axes: each axis's, for s = 0…size//2."""

    def structure(self, incoming: Structure, space: Space) -> Structure:
        if isinstance(space, Nodes):
            raise ValueError(
                f"{self} needs shifts, which only a Grid has. On {space.mesh}, use LocalConv or "
                "GraphConv for a local operator, or MaternIntegral or MaternPool for a global one."
            )
        return Structure(stationary=True, gaussian=True)

    def power(self, torus: Torus) -> list[Array]:
        return [period**2 * x for period, x in zip(torus.period, self.spectra(torus), strict=True)]

    def bind(self, diagonal: Form) -> CovarianceMap:
        if isinstance(diagonal, Patches):
            torus = as_torus(diagonal.locations.space)
            spectra = map(halve_nyquist, self.spectra(torus), torus.shape)
            covariances = list(map(_times_covariance, spectra, map(jnp.ones, torus.shape)))
            return diagonal.through(covariances, self.variance * (torus.volume / torus.size) ** 2)
        gains = filter_gains(diagonal.torus, self.spectra(diagonal.torus), self.variance)
        return lambda form: _filtered(form, gains)


class FourierConv(StationaryConvolution):
    """The FNO layer: independent weights of `variance` on the frequencies −modes…modes.

    `modes` is one whole number, or one per axis.

    Examples:
        >>> FourierConv(5, 0.1)
        FourierConv(5, 0.1)
    """

    isotropic: ClassVar[bool] = True
    modes: int | tuple[int, ...] = eqx.field(static=True)
    variance: Scalar

    def __init__(self, modes: int | Sequence[int], variance: Scalar = 1) -> None:
        try:
            counts = tuple(map(operator.index, np.ravel(np.asarray(modes))))
        except TypeError:
            counts = ()
        if not counts or min(counts) < 0:
            raise ValueError(
                f"modes must be a fixed whole number, zero or more, not {modes!r}. For a "
                "bandwidth that can be inferred, use MaternConv."
            )
        self.modes = counts if np.ndim(modes) else counts[0]
        self.variance = check_variance(variance)

    def structure(self, incoming: Structure, space: Space) -> Structure:
        structure = super().structure(incoming, space)
        self._check_axes(space, "modes")
        most = [size // 2 for size in space.shape]
        if np.any(np.asarray(self.modes) > most):
            raise ValueError(
                f"{self} has more modes than the grid, whose highest frequency is "
                f"{most if len(set(most)) > 1 else most[0]}. Lower modes, or use a finer grid."
            )
        return structure

    def spectra(self, torus: Torus) -> list[Array]:
        return [
            jnp.asarray(np.arange(size // 2 + 1) <= on_axis(self.modes, k), float)
            for k, size in enumerate(torus.shape)
        ]

    def twin(self, slot: Slot, key: Array) -> Twin:
        band = [2 * on_axis(self.modes, k) + 1 for k in range(slot.torus.ndim)]
        return twins.FourierFilter(slot.normal(key, self.variance, band), slot.torus)


class MaternConv(StationaryConvolution):
    """A convolution whose filter is a Matérn process: an FNO layer with no band limit.

    Args:
        lengthscale: In the grid's units; one, or one per axis.
        nu: The filter's smoothness; one, or one per axis. `inf` is the squared exponential.
        variance: The filter's variance at a point.

    Examples:
        >>> MaternConv([0.1, 0.3], 1.5)
        MaternConv([0.1, 0.3], 1.5)
    """

    isotropic: ClassVar[bool] = True
    lengthscale: PerAxis
    nu: PerAxis
    variance: Scalar

    def __init__(self, lengthscale: PerAxis, nu: PerAxis, variance: Scalar = 1) -> None:
        self.lengthscale = check_lengthscale(lengthscale)
        self.nu = check_nu(nu)
        self.variance = check_variance(variance)

    def structure(self, incoming: Structure, space: Space) -> Structure:
        structure = super().structure(incoming, space)
        self._check_axes(space, "lengthscale", "nu")
        return structure

    def spectra(self, torus: Torus) -> list[Array]:
        return matern_spectra(torus, self.lengthscale, self.nu)

    def twin(self, slot: Slot, key: Array) -> Twin:
        spectra = twins.two_sided_spectra(slot.torus, self.lengthscale, self.nu)
        weights = slot.normal(key, self.variance, [len(spectrum) for spectrum in spectra])
        for k, spectrum in enumerate(spectra):
            weights = along(safe_sqrt(spectrum), k, weights.ndim) * weights
        return twins.FourierFilter(weights, slot.torus)


class LocalConv(Convolution):
    """A convolution whose Matérn filter lies under a Gaussian window, which sums to 1.

    It keeps stationarity but does not create it: applied to the inputs, it rules out the spectral
    solver. On a mesh it is the graph neural operator's layer, and its window is a Gaussian density.

    Args:
        radius: The window's standard deviation, in the grid's units. At 0 the layer is `Linear`.
        lengthscale, nu, variance: The filter's, as in `MaternConv`.

    Examples:
        >>> LocalConv(0.1, 0.05, 1.5)
        LocalConv(0.1, 0.05, 1.5)
    """

    isotropic: ClassVar[bool] = True
    radius: PerAxis
    lengthscale: PerAxis
    nu: PerAxis
    variance: Scalar

    def __init__(
        self, radius: PerAxis, lengthscale: PerAxis, nu: PerAxis, variance: Scalar = 1
    ) -> None:
        self.radius = parameter("radius", radius, "zero or more, and finite", vector_over="axis")
        self.lengthscale = check_lengthscale(lengthscale)
        self.nu = check_nu(nu)
        self.variance = check_variance(variance)

    def structure(self, incoming: Structure, space: Space) -> Structure:
        self._check_axes(space, "radius", "lengthscale", "nu")
        if isinstance(space, Nodes):
            if space.mesh.is_graph:
                raise ValueError(f"{self} needs positions, and a graph has none. Use GraphConv.")
            incoming = replace(incoming, stationary=False)
        return replace(keeping_stationarity(self, incoming), factored=False)

    def has_entries(self, incoming: Structure) -> bool:
        return incoming.factored or incoming.separability is Separability.CONSTANT

    def filters(self, space: Space) -> HermiteWindows:
        """On a mesh, the fixed filters of which the random one is a combination."""
        assert isinstance(space, Nodes)
        return HermiteWindows(space.mesh, jnp.asarray(self.radius))

    def _mixing(self, space: Space) -> Array:
        lengthscale, nu = map(jnp.asarray, (self.lengthscale, self.nu))
        return self.variance * self.filters(space).mixing(lengthscale, nu)

    def windows(self, torus: Torus) -> list[Array]:
        """p(a) on each axis, for the lags 0…size − 1."""
        windows = []
        for k, (size, period) in enumerate(zip(torus.shape, torus.period, strict=True)):
            cells = np.minimum(np.arange(size), size - np.arange(size))
            # Below a fiftieth of a cell the window is a single point, to the last bit.
            radius = jnp.maximum(on_axis(self.radius, k) * size / period, 0.02)
            window = jnp.exp(-0.5 * (cells / radius) ** 2)
            windows.append(window / window.sum())
        return windows

    def filter_covariances(self, torus: Torus) -> list[Array]:
        """p(a) p(b) k(a − b) on each axis, `(size, size)`."""
        spectra = aliased_spectra(torus, self.lengthscale, self.nu)
        return [
            jnp.outer(window, window) * _circulant(spectrum, len(window))
            for window, spectrum in zip(self.windows(torus), spectra, strict=True)
        ]

    def power(self, torus: Torus) -> list[Array]:
        """The response to opposite frequencies in the two arguments."""
        spectra, powers = aliased_spectra(torus, self.lengthscale, self.nu), []
        for window, spectrum in zip(self.windows(torus), spectra, strict=True):
            # The filter's covariance, summed over the pairs of lags that differ by each amount.
            overlap = jnp.fft.irfft(jnp.fft.rfft(window).real ** 2, len(window))
            correlation = jnp.fft.irfft(spectrum, len(window), norm="forward")
            powers.append(jnp.fft.rfft(overlap * correlation).real)
        return powers

    def _responses(self, torus: Torus) -> list[Array]:
        return [jnp.fft.fft2(entry).real for entry in self.filter_covariances(torus)]

    def bind(self, diagonal: Form) -> CovarianceMap:
        space = space_around(diagonal.space)
        if isinstance(space, Nodes):
            return through_filters(self.filters(space), self._mixing(space), diagonal)
        torus = as_torus(space)
        if isinstance(diagonal, Lags) and diagonal.is_constant:
            gain = self.variance * math.prod(x[0] for x in self.power(torus))
            return lambda form: form.scaled(gain)
        if isinstance(diagonal, Patches):
            spectra = aliased_spectra(torus, self.lengthscale, self.nu)
            covariances = list(map(_times_covariance, spectra, self.windows(torus)))
            return diagonal.through(covariances, self.variance)
        if isinstance(diagonal, Lags):
            gains = self.variance * torus.separable(self.power(torus))
            return lambda form: _filtered(form, gains)
        responses = self._responses(torus)

        def convolve(form: Form) -> Full:
            values = form.full().at_every_point()
            for k, (response, size) in enumerate(zip(responses, torus.shape, strict=True)):
                axes = (k, k + torus.ndim)
                others = [axis for axis in range(values.ndim) if axis not in axes]
                gain = jnp.expand_dims(response[:, : size // 2 + 1], others)
                values = jnp.fft.irfft2(jnp.fft.rfft2(values, axes=axes) * gain, (size, size), axes)
            return Full(torus, form.pairs, self.variance * values)

        return convolve

    def twin(self, slot: Slot, key: Array) -> Twin:
        if isinstance(slot.space, Nodes):
            return twins.Combination.draw(self, self._mixing(slot.space), slot, key)
        normals = slot.normal(key, self.variance, slot.torus.shape)
        weights = twins.correlated(normals, aliased_spectra(slot.torus, self.lengthscale, self.nu))
        return twins.WindowedFilter(weights, twins.Fixed(self.radius), slot.torus)
