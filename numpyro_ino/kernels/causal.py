"""A filter that reads the past alone."""

import math
from dataclasses import replace
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.fft import next_fast_len

from numpyro_ino.checks import check_count
from numpyro_ino.covariance.forms import Form
from numpyro_ino.covariance.structure import CovarianceMap, Structure
from numpyro_ino.covariance.windows import Windows
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.space import Space
from numpyro_ino.domains.timeline import Timeline
from numpyro_ino.kernels import matern
from numpyro_ino.kernels.base import Kernel
from numpyro_ino.kernels.parameters import Scalar, check_variance, parameter
from numpyro_ino.kernels.twins import Slot, Twin
from numpyro_ino.linalg.matrices import symmetric_root
from numpyro_ino.precision import is_concrete

# By default a filter ends where its window has fallen by this factor; or if its memory is inferred,
# after so many lags. Up to the fewest lags, nothing is dropped.
TOLERANCE, DEFAULT_LAGS, _FEWEST_LAGS = 1e-9, 1024, 64


class CausalConv(Kernel):
    """A random filter of the past: a Matérn function of the lag, under an exponential window.

    Everything is zero before the grid's first point, whatever its boundary. It joins with pointwise
    layers and with other causal ones, at any depth.

    Args:
        memory: The time over which the window falls by a factor e. The window adds up to 1.
        lengthscale, nu: Those of the filter, as a function of the lag.
        axis: The grid's axis of time. It must not be periodic.
        lags: How many the filter has, from 0 on. By default it ends where the window has fallen to
            1e-9 of its start; or if `memory` is inferred, after 1,024 lags.

    Examples:
        >>> from numpyro_ino import Grid
        >>> late, time = np.eye(8)[None, 5], Grid(8, length=8.0, boundary="open")
        >>> variance = np.einsum("ixix->x", CausalConv(2.0, 1.0, 1.5).covariance(late, late, time))
        >>> (variance > 1e-12).tolist()
        [False, False, False, False, False, True, True, True]
    """

    memory: Scalar
    lengthscale: Scalar
    nu: Scalar
    variance: Scalar
    axis: int = eqx.field(static=True)
    lags: int | None = eqx.field(static=True)

    isotropic: ClassVar[bool] = True
    is_linear: ClassVar[bool] = True
    reads_the_future: ClassVar[bool] = False

    def __init__(
        self,
        memory: Scalar,
        lengthscale: Scalar,
        nu: Scalar,
        variance: Scalar = 1,
        *,
        axis: int = 0,
        lags: int | None = None,
    ) -> None:
        self.memory = parameter("memory", memory, "positive and finite")
        self.lengthscale = parameter("lengthscale", lengthscale, "positive and finite")
        self.nu = parameter("nu", nu, "positive")
        self.variance = check_variance(variance)
        self.axis = check_count("axis", axis, 0)
        self.lags = None if lags is None else check_count("lags", lags)

    @property
    def causal_layers(self) -> list["CausalConv"]:
        return [self]

    def with_lags(self, grid: Grid) -> "CausalConv":
        if self.lags is not None:
            return self
        lags, step = DEFAULT_LAGS, grid.axes[self.axis].spacing
        if is_concrete(self.memory):
            needed = max(-math.log(TOLERANCE) * float(self.memory) / step, _FEWEST_LAGS)
            lags = 2 ** math.ceil(math.log2(needed))  # so that few memories compile anew
        own = object.__new__(CausalConv)  # whose constructor would convert the other values again
        vars(own).update(vars(self), lags=lags)
        return own

    def lag_count(self, points: int) -> int:
        """How many lags it has on a record of so many `points`."""
        return min(self.lags or points, points)

    def window(self, step: float, count: int) -> Array:
        """p at the first `count` lags."""
        rate = step / self.memory
        return -jnp.expm1(-rate) * jnp.exp(-rate * np.arange(count))

    def between_lags(self, step: float, count: int) -> Array:
        """The covariance `(count, count)` of the filter's weights."""
        window = self.window(step, count)
        return self.variance * jnp.outer(window, window) * self._correlation(step, count)

    def structure(self, incoming: Structure, space: Space) -> Structure:
        return Structure(gaussian=True, cause=self)

    def has_entries(self, incoming: Structure) -> bool:
        return incoming.factored

    def bind(self, diagonal: Form) -> CovarianceMap:
        if isinstance(diagonal, Windows):
            return lambda form: _as_windows(form).through(self)
        step, count = self._lags_on(diagonal.space)
        weights, axes = self.between_lags(step, count), (self.axis, diagonal.space.ndim + self.axis)

        def filtered(form: Form) -> Form:
            full = form.full()
            return replace(full, values=_convolved(weights, full.at_every_point(), axes))

        return filtered

    def twin(self, slot: Slot, key: Array) -> Twin:
        step, count = self._lags_on(slot.space)
        root = self.window(step, count)[:, None] * symmetric_root(self._correlation(step, count))
        weights = jnp.tensordot(root, slot.normal(key, self.variance, (count,)), 1)
        return CausalFilter(weights, self.axis)

    def _correlation(self, step: float, count: int) -> Array:
        lags = np.arange(count)
        by_lag = matern.correlation(step * lags, self.lengthscale, self.nu)
        return by_lag[abs(jnp.asarray(lags)[:, None] - lags)]

    def _lags_on(self, space: Space) -> tuple[float, int]:
        assert isinstance(space, Timeline)
        return space.spacing[self.axis], self.lag_count(space.shape[self.axis])


class CausalFilter(Twin):
    """Σ_a weights[a] f(z − a) along one axis, with `weights` `(lags, in, out)`."""

    weights: Array
    axis: int = eqx.field(static=True)

    def __call__(self, values: Array) -> Array:
        values = jnp.moveaxis(values, self.axis + 1, 0)
        size = next_fast_len(len(values) + len(self.weights), real=True)
        spectra = (jnp.fft.rfft(x, size, 0) for x in (values, self.weights))
        outputs = jnp.fft.irfft(jnp.einsum("s...i,sio->s...o", *spectra), size, 0)
        return jnp.moveaxis(outputs[: len(values)], 0, self.axis + 1)


def _as_windows(form: Form) -> Windows:
    assert isinstance(form, Windows)
    return form


def _convolved(weights: Array, values: Array, axes: tuple[int, int]) -> Array:
    """Σ_ab weights[a, b] values[z − a, z′ − b] along two `axes`, padded so that nothing wraps."""
    values = jnp.moveaxis(values, axes, (-2, -1))
    points = values.shape[-1]
    shape = (next_fast_len(points + len(weights) - 1, real=True),) * 2
    result = jnp.fft.irfft2(jnp.fft.rfft2(weights, shape) * jnp.fft.rfft2(values, shape), shape)
    return jnp.moveaxis(result[..., :points, :points], (-2, -1), axes)
