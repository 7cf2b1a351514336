"""Predictions whose covariance has one small block for each orbit of Fourier modes."""

from collections.abc import Callable
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.equivariant import EquivariantOperator
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.spectral.aliases import aliases_of
from numpyro_ino.domains.spectral.orbits import Orbits
from numpyro_ino.domains.spectral.torus import Torus
from numpyro_ino.linalg.jax_backend import JaxBackend
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, plus_diagonal
from numpyro_ino.solvers.factor import Basis
from numpyro_ino.solvers.predictive import PointCovariance, PredictiveCovariance, varies_in_space

# Given a block's number, its waves at some points, `(waves, points)`.
Waves = Callable[[Array], Array]


def as_equivariant(covariance: CovarianceOperator) -> EquivariantOperator:
    """`covariance`, for code that needs its group."""
    assert isinstance(covariance, EquivariantOperator)
    return covariance


def alias_waves(orbits: Orbits, torus: Torus, grid: Grid, add_up: bool = False) -> Waves:
    """The waves of `torus` that alias onto each coordinate, at the points of `grid`.

    With `add_up`, there is one for each coordinate: their sum.
    """
    tables, rows = [], []
    for each in aliases_of(orbits.by_coordinate, torus, grid).axes:
        table, row = each.distinct_rows()
        tables.append(jnp.asarray(table.sum(1, keepdims=True) if add_up else table))
        rows.append(jnp.asarray(row.reshape(orbits.index.shape)))

    def waves(block: Array) -> Array:
        product = jnp.asarray(orbits.wave_phase)[block, :, None, None]
        for table, row in zip(tables, rows, strict=True):
            product = product[:, :, None, :, None] * table[row[block]][:, None, :, None]
            product = product.reshape(orbits.size, product.shape[1] * product.shape[2], -1)
        return product.real.reshape(-1, grid.size)

    return waves


def sum_over_blocks(term: Callable[[Array, Array], Array], waves: Waves, blocks: Array) -> Array:
    """Σ term(block, its waves). All waves at once would be quadratic in the points."""

    def add(total: Array, item: tuple) -> tuple[Array, None]:
        return total + term(item[1], waves(item[0])), None

    shape = jax.eval_shape(lambda: term(blocks[0], waves(jnp.array(0))))
    start = jnp.zeros(shape.shape, shape.dtype)
    return jax.lax.scan(jax.checkpoint(add), start, (np.arange(len(blocks)), blocks))[0]


def variance_at_points(waves: Waves, covariances: Array) -> Array:
    """`(count, points)`, from the waves' `covariances` `(blocks, count, waves, waves)`."""

    def term(covariance: Array, wave: Array) -> Array:
        # A loop, as on large jobs JAX 0.10 crashes where it fuses this sum with the matrix product.
        rows = (covariance @ wave).swapaxes(0, 1)
        start = jnp.zeros(rows.shape[1:], rows.dtype)
        return jax.lax.scan(lambda total, x: (total + x[0] * x[1], None), start, (wave, rows))[0]

    return sum_over_blocks(term, waves, covariances)


def matrices_at_points(waves: Waves, covariances: Array) -> Array:
    """As `variance_at_points`, but between every two points."""
    table = jax.vmap(waves)(jnp.arange(len(covariances)))
    return jnp.einsum("oax,ojay->jxy", table, covariances @ table[:, None])


def own_waves(orbits: Orbits) -> Waves:
    """The basis functions."""
    grid = orbits.modes.grid
    return alias_waves(orbits, grid.torus, grid, add_up=True)


def pointwise_variance(orbits: Orbits, covariances: Array) -> Array:
    """`(count, *grid.shape)`, from `covariances` `(blocks, count, size, size)`."""
    variance = variance_at_points(own_waves(orbits), covariances)
    return jnp.maximum(variance, 0).reshape(-1, *orbits.modes.grid.shape)


def log_density(orbits: Orbits, factors: Array, coordinates: Array) -> Array:
    """`(count, columns)`, from the Cholesky factors and `(blocks, count, size, columns)`."""
    terms = JaxBackend().solve(factors, coordinates) ** 2
    terms += 2 * jnp.log(diagonals(factors))[..., None] + LOG_2PI
    return (
        orbits.modes.log_jacobian - jnp.sum(terms * ~orbits.padding[:, None, :, None], (0, 2)) / 2
    )


def by_function(orbits: Orbits, functions: Array) -> Array:
    """Coordinates `(blocks, count, size, columns)` of `(count, *grid.shape, columns)`."""
    return orbits.analyse(jnp.moveaxis(functions, 0, -2)).swapaxes(1, 2)


class OrbitCovariance(PredictiveCovariance):
    """`blocks` is `(blocks, count, size, size)`; `scale` is the prior's largest variance."""

    orbits: Orbits = eqx.field(static=True)
    blocks: Array
    scale: Array

    def as_points(self) -> PointCovariance:
        matrices = matrices_at_points(own_waves(self.orbits), self.blocks)
        return PointCovariance(self.domain, self.backend, matrices, self.scale)

    def _noisy(self, noise_variance: Array) -> Array:
        padding = self.scale * self.orbits.padding[:, None]
        return plus_diagonal(self.blocks, noise_variance.reshape(-1, 1) + padding)

    def _factors(self, noise_variance: Array) -> Array:
        return JaxBackend().root(self._noisy(noise_variance), self.scale)

    def log_prob(self, residuals: Array, noise_variance: Array) -> Array:
        if varies_in_space(noise_variance.shape):
            return self.as_points().log_prob(residuals, noise_variance)
        coordinates = by_function(self.orbits, residuals)
        return log_density(self.orbits, self._factors(noise_variance), coordinates)

    def sample(self, normals: Array, noise_variance: Array) -> Array:
        if varies_in_space(noise_variance.shape):
            return self.as_points().sample(normals, noise_variance)
        standard = by_function(self.orbits, normals * np.sqrt(self.domain.noise_factor)[..., None])
        coordinates = (self._factors(noise_variance) @ standard).swapaxes(1, 2)
        return jnp.moveaxis(self.orbits.synthesise(coordinates), -2, 0)

    def project(self, functionals: Array, noise_variance: Array) -> Array:
        if varies_in_space(noise_variance.shape):
            return self.as_points().project(functionals, noise_variance)
        domain = self.domain
        # `analyse` weighs each free point by 1 / noise_factor, which a measurement does not.
        weights = domain.spread(domain.collect(functionals)) * domain.noise_factor[..., None]
        coordinates = by_function(self.orbits, weights)
        return jnp.sum(coordinates.mT @ self._noisy(noise_variance) @ coordinates, 0)


@dataclass(frozen=True)
class OrbitBasis(Basis):
    """The blocks of `orbits`."""

    orbits: Orbits

    def prior(self, covariance: CovarianceOperator, last: Array) -> Array:
        new = covariance.inputs[last][None]
        cross = as_equivariant(covariance).cross(new, self.domain, self.domain)
        return cross.orbit_blocks(self.orbits)[:, :, 0]

    def noise(self, covariance: CovarianceOperator, variance: Array) -> tuple[Array, Array]:
        return as_equivariant(covariance).residual_by_orbit(self.orbits), variance.ravel()

    def standard_normal(self, normals: Array) -> Array:
        return self.orbits.analyse(normals * np.sqrt(self.domain.noise_factor)[..., None])

    def at_nodes(self, covariances: Array, coordinates: Array) -> tuple[Array, Array]:
        variance = pointwise_variance(self.orbits, covariances[:, None])[0]
        return variance, self.orbits.synthesise(coordinates)
