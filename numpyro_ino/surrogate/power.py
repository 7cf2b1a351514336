"""The inputs' spectrum, by which a layer's variance is set so that it has a given gain."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.compiling import jit
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.kernels.spectra import matern_spectra, mesh_matern
from numpyro_ino.linalg.matrices import squared
from numpyro_ino.surrogate import budget


def input_power(inputs: np.ndarray, domain: Domain) -> np.ndarray:
    """The mean power of `inputs`, scaled to a mean square of 1.

    It is by frequency of a grid's torus. On a mesh it is by eigenvector, and last that which
    white weights pass.
    """
    inputs = inputs[: budget.FUNCTIONS_FOR_POWER]
    if not isinstance(domain, Mesh):
        return np.asarray(_power_on_torus(inputs, as_grid(domain)))
    weighted = np.moveaxis(inputs, 1, -1) * domain.weights
    coefficients = weighted @ domain.padded().eigenpairs().vectors
    power = np.r_[np.mean(coefficients**2, (0, 1)), np.mean(weighted**2, (0, 1)).sum()]
    mean_square = np.mean(weighted**2 / domain.weights, (0, 1)).sum() / domain.volume
    return power / (mean_square + 1e-12) + 1e-12 * domain.volume


def power_passed(power: Any, domain: Domain, lengthscale: Any, nu: Any) -> Array:
    """The variance of the inputs' integral against Matérn weights of variance 1."""
    if isinstance(domain, Mesh):
        weights = mesh_matern(domain.padded(), lengthscale, nu)
        return jnp.append(weights.spectrum, weights.nugget) @ power
    torus = as_grid(domain).torus
    for spectrum, size in zip(matern_spectra(torus, lengthscale, nu), torus.shape, strict=True):
        frequency = np.minimum(np.arange(size), size - np.arange(size))
        power = jnp.tensordot(spectrum[frequency], power, 1)
    return torus.volume**2 * power


@jit(static_argnums=1)
def _power_on_torus(inputs: Array, grid: Grid) -> Array:
    spectrum = jnp.fft.fftn(grid.extend(inputs), axes=range(1, grid.ndim + 1))
    power = squared(spectrum).mean((0, -1)) + 1e-12
    return power / power.sum()
