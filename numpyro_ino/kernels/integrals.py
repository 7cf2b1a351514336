"""Integral operators with random kernels k(z, x)."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.forms import Form, Full, Lags, NodeSeparable, Separable
from numpyro_ino.covariance.nodes import NodeCovariance
from numpyro_ino.covariance.structure import CovarianceMap, Separability, Structure
from numpyro_ino.domains.space import Nodes, Space
from numpyro_ino.domains.spectral.torus import Torus, as_torus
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
    mesh_matern,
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

    def _pooling(self, space: Space) -> Callable[[Form], Array]:
        """The double integral of a covariance on `space` against that of the weights."""
        if isinstance(space, Nodes):
            weight = self._input_covariance(space).scaled(self.variance)
            return lambda form: form.integrated(weight)
        # A sum over frequencies is the value at lag 0, of the cosines.
        torus = as_torus(space)
        gains = filter_gains(torus, matern_spectra(torus, *self.input_matern), self.variance)
        gains = torus.weights * torus.cosines * gains
        return lambda form: form.pooled(gains)

    def _input_covariance(self, space: Nodes) -> NodeCovariance:
        return mesh_matern(space.mesh.padded(), *self.input_matern)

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

    def structure(self, incoming: Structure, space: Space) -> Structure:
        self._check_axes(space, "lengthscale", "nu")
        return Structure(stationary=True, gaussian=True)

    def separability(self, incoming: Separability) -> Separability:
        return Separability.CONSTANT

    def bind(self, diagonal: Form) -> CovarianceMap:
        pool, space = self._pooling(diagonal.space), self.space_after(diagonal.space)
        return lambda form: Lags(space, form.pairs, pool(form)[(None,) * space.ndim])

    def twin(self, slot: Slot, key: Array) -> Twin:
        space, normals = slot.space, slot.normal(key, self.variance, slot.space.shape)
        if isinstance(space, Nodes):
            weights = twins.correlated_on_mesh(normals, [self._input_covariance(space)])
        else:
            weights = twins.correlated(normals, self._twin_spectra(slot.torus))
        return twins.Quadrature(weights.reshape(1, space.size, *weights.shape[-2:]), space)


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

    def structure(self, incoming: Structure, space: Space) -> Structure:
        # Scalar outputs have no position, and `lengthscale` and `nu` then serve the input alone.
        if (output := self.space_after(space)).ndim:
            self._check_axes(output, "lengthscale", "nu")
        for name, value in zip(("input_lengthscale", "input_nu"), self.input_matern, strict=True):
            check_axes(self, name, value, space)
        if isinstance(output, Nodes):
            return Structure(gaussian=True, cause=self)
        return Structure(stationary=True, gaussian=True)

    def separability(self, incoming: Separability) -> Separability:
        return Separability.SEPARABLE

    @property
    def input_matern(self) -> tuple[PerAxis, PerAxis]:
        lengthscale = self.lengthscale if self.input_lengthscale is None else self.input_lengthscale
        return lengthscale, self.nu if self.input_nu is None else self.input_nu

    def bind(self, diagonal: Form) -> CovarianceMap:
        pool, space = self._pooling(diagonal.space), self.space_after(diagonal.space)
        if isinstance(space, Nodes):
            between_nodes = mesh_matern(space.mesh, self.lengthscale, self.nu)
            return lambda form: NodeSeparable(space, form.pairs, pool(form), between_nodes)
        correlation = matern_correlation(as_torus(space), self.lengthscale, self.nu)

        def integrate(form: Form) -> Separable:
            level = pool(form)
            return Separable(space, form.pairs, correlation * level, level, correlation)

        return integrate

    def twin(self, slot: Slot, key: Array) -> Twin:
        space, normals = slot.space, slot.normal(key, self.variance, slot.space.shape * 2)
        if isinstance(space, Nodes):
            own = mesh_matern(space.mesh, self.lengthscale, self.nu)
            weights = twins.correlated_on_mesh(normals, [own, self._input_covariance(space)])
        else:
            spectra = aliased_spectra(slot.torus, self.lengthscale, self.nu)
            weights = twins.correlated(normals, spectra + self._twin_spectra(slot.torus))
        return twins.Quadrature(weights.reshape(space.size, space.size, *weights.shape[-2:]), space)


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

    def structure(self, incoming: Structure, space: Space) -> Structure:
        require_memory(
            24 * space.size**4,
            f"{self} on {space.size} points",
            "Use a coarser grid, or MaternIntegral or MaternConv.",
        )
        return Structure(gaussian=True, cause=self)

    def table(self, space: Space) -> Array:
        """`fn` at all points of the space, `(size,) * 4` in the order of its arguments."""
        fn, points = self.fn, space.points
        for argument in reversed(range(4)):
            fn = jax.vmap(fn, tuple(0 if k == argument else None for k in range(4)))
        table = fn(*[jnp.asarray(points)] * 4)
        if table.size != space.size**4:
            raise ValueError(
                f"{self}: fn must return one number, but returns shape {table.shape[4:]}. Its "
                "arguments are coordinate vectors: sum or multiply over their entries."
            )
        return table.reshape((space.size,) * 4)

    def bind(self, diagonal: Form) -> CovarianceMap:
        space = diagonal.space
        table = self.table(space) * np.outer(space.cell_volumes, space.cell_volumes)[:, None]

        def integrate(form: Form) -> Full:
            values = form.full().at_every_point()
            tile = values.shape[-2:]
            values = values.reshape(space.size, space.size, *tile)
            values = jnp.einsum("zxwy,xy...->zw...", table, values)
            return Full(space, form.pairs, values.reshape(space.shape * 2 + tile))

        return integrate

    def twin(self, slot: Slot, key: Array) -> Twin:
        size = slot.space.size
        covariance = jnp.asarray(self.table(slot.space), float).reshape(size**2, size**2)
        weights = jnp.tensordot(
            _covariance_factor(self, covariance), slot.normal(key, 1.0, (size**2,)), 1
        )
        return twins.Quadrature(weights.reshape(size, size, *weights.shape[-2:]), slot.space)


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
