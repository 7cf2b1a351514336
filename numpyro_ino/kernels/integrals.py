"""Integral operators with random kernels k(z, x)."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.forms import Form, Full, Lags, Separable
from numpyro_ino.covariance.structure import CovarianceMap, Separability, Structure
from numpyro_ino.domains.spectral.torus import Torus
from numpyro_ino.kernels import twins
from numpyro_ino.kernels.base import Kernel
from numpyro_ino.kernels.convolutions import Filter
from numpyro_ino.kernels.parameters import (
    PerAxis,
    Scalar,
    check_axes,
    check_lengthscale,
    check_nu,
    check_variance,
    function,
)
from numpyro_ino.kernels.spectra import (
    aliased_spectra,
    filter_gains,
    matern_correlation,
    matern_spectra,
)
from numpyro_ino.kernels.twins import Slot, Twin
from numpyro_ino.memory import require_memory
from numpyro_ino.precision import is_concrete


class MaternWeighted(Filter):
    """A layer that integrates its input against Matérn weights, and so can change the domain."""

    integrates: ClassVar[bool] = True
    isotropic: ClassVar[bool] = True

    @property
    @abstractmethod
    def input_matern(self) -> tuple[PerAxis, PerAxis]:
        """The weights' lengthscale and ν, along the input's position."""

    def power(self, torus: Torus) -> list[Array]:
        spectra = matern_spectra(torus, *self.input_matern)
        return [period**2 * x for period, x in zip(torus.period, spectra, strict=True)]

    def _gains(self, torus: Torus) -> Array:
        """Those of `Form.pooled`: a sum over frequencies is the value at lag 0, of the cosines."""
        gains = filter_gains(torus, matern_spectra(torus, *self.input_matern), self.variance)
        return torus.weights * torus.cosines * gains

    def _twin_spectra(self, torus: Torus) -> list[Array]:
        """The weights meet an interpolant, which has only half of the Nyquist frequency."""
        spectra = zip(torus.shape, twins.two_sided_spectra(torus, *self.input_matern), strict=True)
        return [x[size // 2 :].at[-1].multiply(1.0 if size % 2 else 0.5) for size, x in spectra]


class MaternPool(MaternWeighted):
    """Integrate against a Matérn weight function. The result is constant in space.

    The layers after it cost one value for each pair of functions. It leads to scalar outputs, or
    through a last `MaternIntegral` to functions on any domain.

    Args:
        lengthscale, nu: The weight function's; one, or one per axis of the inputs.
        variance: Its variance at a point.

    Examples:
        >>> from numpyro_ino import Grid
        >>> f = np.ones((3, 8))
        >>> MaternPool(0.8, 1.5).covariance(f, f, None, input_grid=Grid(8)).shape
        (3, 3)
    """

    lengthscale: PerAxis
    nu: PerAxis
    variance: Scalar

    def __init__(self, lengthscale: PerAxis, nu: PerAxis, variance: Scalar = 1) -> None:
        self.lengthscale = check_lengthscale(lengthscale)
        self.nu = check_nu(nu)
        self.variance = check_variance(variance)

    @property
    def input_matern(self) -> tuple[PerAxis, PerAxis]:
        return self.lengthscale, self.nu

    def structure(self, incoming: Structure, torus: Torus) -> Structure:
        self._check_axes(torus, "lengthscale", "nu")
        return Structure(stationary=True, gaussian=True)

    def separability(self, incoming: Separability) -> Separability:
        return Separability.CONSTANT

    def bind(self, diagonal: Form) -> CovarianceMap:
        gains, torus = self._gains(diagonal.torus), self.torus_after(diagonal.torus)
        return lambda form: Lags(torus, form.pairs, form.pooled(gains)[(None,) * torus.ndim])

    def twin(self, slot: Slot, key: Array) -> Twin:
        torus = slot.torus
        normals = slot.normal(key, self.variance, torus.shape)
        weights = twins.correlated(normals, self._twin_spectra(torus))
        return twins.Quadrature(weights.reshape(1, torus.size, *weights.shape[-2:]), torus)


class MaternIntegral(MaternWeighted):
    """An integral operator whose kernel k(z, x) is a Matérn process in both arguments.

    The output's position z and the input's x may lie on different domains.

    Args:
        lengthscale, nu: Along the output's position z; one, or one per axis.
        variance: The variance of k at a point.
        input_lengthscale, input_nu: Along the input's position x. By default, those of z.

    Examples:
        >>> MaternIntegral(0.8, 1.5, input_nu=0.5)
        MaternIntegral(0.8, 1.5, input_nu=0.5)
    """

    lengthscale: PerAxis
    nu: PerAxis
    variance: Scalar
    input_lengthscale: PerAxis | None
    input_nu: PerAxis | None

    def __init__(
        self,
        lengthscale: PerAxis,
        nu: PerAxis,
        variance: Scalar = 1,
        input_lengthscale: PerAxis | None = None,
        input_nu: PerAxis | None = None,
    ) -> None:
        self.lengthscale = check_lengthscale(lengthscale)
        self.nu = check_nu(nu)
        self.variance = check_variance(variance)
        if input_lengthscale is not None:
            input_lengthscale = check_lengthscale(input_lengthscale, "input_lengthscale")
        self.input_lengthscale = input_lengthscale
        self.input_nu = None if input_nu is None else check_nu(input_nu, "input_nu")

    def structure(self, incoming: Structure, torus: Torus) -> Structure:
        # Scalar outputs have no position, and `lengthscale` and `nu` then serve the input alone.
        if (output := self.torus_after(torus)).ndim:
            self._check_axes(output, "lengthscale", "nu")
        for name, value in zip(("input_lengthscale", "input_nu"), self.input_matern, strict=True):
            check_axes(self, name, value, torus.ndim)
        return Structure(stationary=True, gaussian=True)

    def separability(self, incoming: Separability) -> Separability:
        return Separability.SEPARABLE

    @property
    def input_matern(self) -> tuple[PerAxis, PerAxis]:
        lengthscale = self.lengthscale if self.input_lengthscale is None else self.input_lengthscale
        return lengthscale, self.nu if self.input_nu is None else self.input_nu

    def bind(self, diagonal: Form) -> CovarianceMap:
        gains, torus = self._gains(diagonal.torus), self.torus_after(diagonal.torus)
        correlation = matern_correlation(torus, self.lengthscale, self.nu)

        def integrate(form: Form) -> Separable:
            level = form.pooled(gains)
            return Separable(torus, form.pairs, correlation * level, level, correlation)

        return integrate

    def twin(self, slot: Slot, key: Array) -> Twin:
        torus = slot.torus
        spectra = aliased_spectra(torus, self.lengthscale, self.nu) + self._twin_spectra(torus)
        weights = twins.correlated(slot.normal(key, self.variance, torus.shape * 2), spectra)
        return twins.Quadrature(weights.reshape(torus.size, torus.size, *weights.shape[-2:]), torus)


class KernelIntegral(Kernel):
    """An integral operator with any Gaussian kernel k(z, x).

    It needs the dense solver, unless a layer that creates stationarity follows it.
    The integrals are sums over the grid, and `fn` is evaluated at points⁴ places, so this suits
    small grids. Between walls the coordinates run on over the domain's mirror image.

    Args:
        fn: `fn(z1, x1, z2, x2)`, the covariance of k(z1, x1) and k(z2, x2). Each argument is one
            point, a vector of `grid.ndim` coordinates. It may close over traced values.

    Examples:
        >>> def smooth(z1, x1, z2, x2):
        ...     return jnp.exp(jnp.sum(jnp.cos(z1 - z2) + jnp.cos(x1 - x2) - 2))
        >>> KernelIntegral(smooth)
        KernelIntegral(smooth)
    """

    fn: Callable[[Array, Array, Array, Array], Array]
    symmetric: ClassVar[bool] = False

    def __init__(self, fn: Callable[[Array, Array, Array, Array], Array]) -> None:
        self.fn = function("KernelIntegral", fn, "fn(z1, x1, z2, x2)")

    def structure(self, incoming: Structure, torus: Torus) -> Structure:
        require_memory(
            24 * torus.size**4,
            f"{self} on {torus.size} points",
            "Use a coarser grid, or MaternIntegral or MaternConv.",
        )
        return Structure(gaussian=True, cause=self)

    def table(self, torus: Torus) -> Array:
        """`fn` at all points of the torus, `(size,) * 4` in the order of its arguments."""
        points = np.stack(np.meshgrid(*torus.coordinates, indexing="ij"), -1).reshape(
            torus.size, -1
        )
        fn = self.fn
        for argument in reversed(range(4)):
            fn = jax.vmap(fn, tuple(0 if k == argument else None for k in range(4)))
        table = fn(*[jnp.asarray(points)] * 4)
        if table.size != torus.size**4:
            raise ValueError(
                f"{self}: fn must return one number, but returns shape {table.shape[4:]}. Its "
                "arguments are coordinate vectors: sum or multiply over their entries."
            )
        return table.reshape((torus.size,) * 4)

    def bind(self, diagonal: Form) -> CovarianceMap:
        torus = diagonal.torus
        table = self.table(torus) * (torus.volume / torus.size) ** 2

        def integrate(form: Form) -> Full:
            values = form.full().at_every_point()
            tile = values.shape[-2:]
            values = values.reshape(torus.size, torus.size, *tile)
            values = jnp.einsum("zxwy,xy...->zw...", table, values)
            return Full(torus, form.pairs, values.reshape(torus.shape * 2 + tile))

        return integrate

    def twin(self, slot: Slot, key: Array) -> Twin:
        size = slot.torus.size
        covariance = jnp.asarray(self.table(slot.torus), float).reshape(size**2, size**2)
        weights = jnp.tensordot(
            _covariance_factor(self, covariance), slot.normal(key, 1.0, (size**2,)), 1
        )
        return twins.Quadrature(weights.reshape(size, size, *weights.shape[-2:]), slot.torus)


def _covariance_factor(kernel: Kernel, covariance: Array) -> Array:
    """The Cholesky factor, with a jitter the size of rounding error for a singular covariance."""
    precision = jnp.finfo(covariance.dtype)
    jitter = 2 * precision.eps * jnp.trace(covariance) + precision.tiny
    factor = jnp.linalg.cholesky(covariance + jitter * jnp.eye(len(covariance)))
    asymmetry = jnp.abs(covariance - covariance.T).max()
    valid = jnp.isfinite(factor).all() & (asymmetry <= 1e-4 * covariance.max())
    problem = (
        f"{kernel}: fn is no covariance on this grid. It must be finite, unchanged when (z1, x1) "
        "and (z2, x2) swap, and positive semi-definite."
    )
    if not is_concrete(valid):
        return eqx.error_if(factor, ~valid, problem)
    if not valid:
        raise ValueError(problem)
    return factor
