"""What each function does on its own, apart from the operator."""

from typing import Any

import numpy as np
from jax import Array

from numpyro_ino.covariance.layers import space_of
from numpyro_ino.covariance.nodes import NodeCovariance
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.domains.spectral.torus import Torus
from numpyro_ino.domains.symmetry import Group
from numpyro_ino.kernels.parameters import (
    PerAxis,
    Scalar,
    check_axes,
    check_lengthscale,
    check_nu,
    check_variance,
    show,
)
from numpyro_ino.kernels.spectra import matern_correlation, mesh_matern
from numpyro_ino.pytree import Pytree


class Residual(Pytree):
    """Each function's own smooth deviation, which its input does not explain.

    It is a Matérn process, drawn anew for each function and channel, even where inputs are equal.
    Pass it as `InfiniteNO(..., residual=)`. It meets the outputs' boundary condition, and counts as
    noise for `include_noise`.

    Args:
        lengthscale, nu: In the outputs' units of length; one, or one per axis.
        variance: Its variance at a point, away from any wall.

    Examples:
        >>> Residual(0.3, 1.5, 0.1)
        Residual(0.3, 1.5, 0.1)
    """

    lengthscale: PerAxis
    nu: PerAxis
    variance: Scalar

    def __init__(self, lengthscale: PerAxis, nu: PerAxis, variance: Scalar = 1) -> None:
        self.lengthscale = check_lengthscale(lengthscale)
        self.nu = check_nu(nu)
        self.variance = check_variance(variance)

    def lags(self, torus: Torus) -> Array:
        """Its covariance by lag, `(*torus.lag_shape, 1, 1)`."""
        return self.variance * matern_correlation(torus, self.lengthscale, self.nu)

    def between_nodes(self, mesh: Mesh) -> NodeCovariance:
        """Its covariance on a mesh."""
        return mesh_matern(mesh, self.lengthscale, self.nu).scaled(self.variance)

    def is_invariant(self, group: Group) -> bool:
        """Whether it is known to be unchanged by every element of `group`."""
        return not (group.swaps and (np.ndim(self.lengthscale) or np.ndim(self.nu)))

    def __repr__(self) -> str:
        return f"Residual({show(self.lengthscale)}, {show(self.nu)}, {show(self.variance)})"


def check_residual(residual: Any, domain: Domain) -> None:
    """Raise unless `residual` is None, or a `Residual` that suits the outputs' `domain`."""
    if residual is None:
        return
    if not isinstance(residual, Residual):
        raise TypeError(
            f"residual must be a Residual(lengthscale, nu, variance), not {type(residual).__name__}"
            ". Independent noise goes in noise=."
        )
    check_axes(residual, "lengthscale", residual.lengthscale, space_of(domain))
    check_axes(residual, "nu", residual.nu, space_of(domain))
