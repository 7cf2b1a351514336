"""Integral operators with random kernels k(z, x)."""

from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.forms import Form, Full, Lags
from numpyro_ino.covariance.structure import CovarianceMap, Structure
from numpyro_ino.domains.spectral.torus import Torus
from numpyro_ino.kernels import twins
from numpyro_ino.kernels.base import Kernel
from numpyro_ino.kernels.convolutions import Filter
from numpyro_ino.kernels.parameters import (
    PerAxis,
    Scalar,
    check_lengthscale,
    check_nu,
    check_variance,
    function,
)
from numpyro_ino.kernels.spectra import aliased_spectra, filter_gains, matern_spectra
from numpyro_ino.kernels.twins import Slot, Twin
from numpyro_ino.memory import require_memory
from numpyro_ino.precision import is_concrete


class MaternIntegral(Filter):
    """An integral operator whose kernel k(z, x) is a Matérn process in both arguments.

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
        self._check_axes(torus, "lengthscale", "nu", "input_lengthscale", "input_nu")
        return Structure(stationary=True, gaussian=True)

    @property
    def input_matern(self) -> tuple[PerAxis, PerAxis]:
        """The lengthscale and ν along x."""
        lengthscale = self.lengthscale if self.input_lengthscale is None else self.input_lengthscale
        return lengthscale, self.nu if self.input_nu is None else self.input_nu

    def input_spectra(self, torus: Torus) -> list[Array]:
        """S_input(s) on each axis, for s = 0…size//2."""
        return matern_spectra(torus, *self.input_matern)

    def power(self, torus: Torus) -> list[Array]:
        """Each axis's factor of the inputs' power that passes at s = 0…size//2."""
        return [p**2 * x for p, x in zip(torus.period, self.input_spectra(torus), strict=True)]

    def bind(self, diagonal: Form) -> CovarianceMap:
        torus = diagonal.torus
        # Summing over frequencies is evaluating at lag 0, where only cosines count.
        at_zero = torus.weights * torus.cosines
        gains = at_zero * filter_gains(torus, self.input_spectra(torus), self.variance)
        spectrum = torus.size * torus.separable(aliased_spectra(torus, self.lengthscale, self.nu))
        correlation = torus.synthesise((spectrum * torus.cosines)[..., None, None])

        def integrate(form: Form) -> Lags:
            level = jnp.tensordot(gains, form.spectrum(), torus.ndim)
            return Lags(torus, form.pairs, correlation * level)

        return integrate

    def twin(self, slot: Slot, key: Array) -> Twin:
        torus = slot.torus
        lengthscale, nu = self.input_matern
        # Along z, k is sampled. Along x it is integrated against an interpolant, which sees only
        # the grid's frequencies, and at the Nyquist frequency only the cosine: half the variance.
        spectra = aliased_spectra(torus, self.lengthscale, self.nu)
        for size, spectrum in zip(
            torus.shape, twins.two_sided_spectra(torus, lengthscale, nu), strict=True
        ):
            spectra.append(spectrum[size // 2 :].at[-1].multiply(1.0 if size % 2 else 0.5))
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
