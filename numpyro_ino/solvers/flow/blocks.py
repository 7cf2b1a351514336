"""Coordinates in which a kernel and its tangent kernel split into the same independent blocks.

They are orthonormal under the loss, which weighs each free node by 1 / `noise_factor`. A function
has `size` coordinates in each block, so a block of the training functions has the order n·size.
"""

from abc import abstractmethod

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.equivariant import EquivariantCross
from numpyro_ino.covariance.operator import CovarianceOperator, CrossCovariance
from numpyro_ino.covariance.structure import Separability
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.spectral.modes import fourier_modes
from numpyro_ino.domains.spectral.orbits import Orbits, orbits_of
from numpyro_ino.linalg import default_backend
from numpyro_ino.linalg.matrices import diagonals, eigh
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers.equivariant import factor as by_orbit
from numpyro_ino.solvers.equivariant import predictive as orbit_predictive
from numpyro_ino.solvers.factor import Moments
from numpyro_ino.solvers.predictive import PointCovariance
from numpyro_ino.solvers.problem import NoiseStructure
from numpyro_ino.solvers.spectral import factor as by_mode
from numpyro_ino.solvers.spectral.predictive import ModalCovariance
from numpyro_ino.solvers.spectral.solver import Spectral


class Blocks(Pytree):
    """One way to split the outputs on `domain`."""

    domain: Domain = eqx.field(static=True)

    @classmethod
    def of(cls, covariance: CovarianceOperator) -> "Blocks":
        """Those of `covariance`."""
        return cls(covariance.domain)

    @classmethod
    @abstractmethod
    def sizes(cls, covariance: CovarianceOperator) -> tuple[int, int]:
        """The number of blocks, in which a complex one counts twice; and `size`."""

    @abstractmethod
    def analyse(self, outputs: Array) -> Array:
        """`(blocks, n·size, channels)` from `(n, *domain.shape, channels)`."""

    @abstractmethod
    def training(self, covariance: CovarianceOperator) -> Array:
        """Among the training functions, `(blocks, n·size, n·size)`."""

    @abstractmethod
    def between(self, cross: CrossCovariance) -> Array:
        """Between those and the new ones, `(blocks, n·size, count, size)`."""

    @abstractmethod
    def own(self, cross: CrossCovariance) -> Array:
        """Between each new function and itself, `(blocks, count, size, size)`."""

    @abstractmethod
    def moments(self, mean: Array, covariance: Array, scale: Array) -> Moments:
        """Those at the nodes, from a `mean` like `analyse`'s and a `covariance` like `own`.

        Args:
            scale: The prior's largest variance, to which rounding errors are in proportion.
        """


class Modes(Blocks):
    """For a stationary kernel: a block for each frequency."""

    @classmethod
    def sizes(cls, covariance: CovarianceOperator) -> tuple[int, int]:
        return covariance.domain.size, 1

    def analyse(self, outputs: Array) -> Array:
        return by_mode.analyse(fourier_modes(self.domain), outputs)

    def training(self, covariance: CovarianceOperator) -> Array:
        return covariance.blocks(fourier_modes(self.domain)).unpack()

    def between(self, cross: CrossCovariance) -> Array:
        return cross.blocks(fourier_modes(self.domain))[..., None]

    def own(self, cross: CrossCovariance) -> Array:
        return cross.prior_mode_variances(fourier_modes(self.domain))[..., None, None]

    def moments(self, mean: Array, covariance: Array, scale: Array) -> Moments:
        modes, variances = fourier_modes(self.domain), jnp.maximum(covariance[..., 0, 0], 0)
        return Moments(
            by_mode.synthesise(modes, mean),
            jnp.moveaxis(modes.pointwise_variance(variances), -1, 0),
            ModalCovariance(self.domain, default_backend(), variances),
        )


class ModeOrbits(Blocks):
    """For a stationary kernel averaged over a group: a block for each orbit of frequencies."""

    orbits: Orbits = eqx.field(static=True)

    @classmethod
    def of(cls, covariance: CovarianceOperator) -> "ModeOrbits":
        group = orbit_predictive.as_equivariant(covariance).group
        return cls(covariance.domain, orbits_of(covariance.grid, group, None))

    @classmethod
    def sizes(cls, covariance: CovarianceOperator) -> tuple[int, int]:
        orbits = cls.of(covariance).orbits
        return len(orbits), orbits.size

    def analyse(self, outputs: Array) -> Array:
        return by_orbit.analyse(self.orbits, outputs)

    def training(self, covariance: CovarianceOperator) -> Array:
        averaged = orbit_predictive.as_equivariant(covariance)
        return averaged.orbit_blocks(self.orbits, jnp.zeros(())).unpack()

    def between(self, cross: CrossCovariance) -> Array:
        assert isinstance(cross, EquivariantCross)
        return cross.orbit_blocks(self.orbits)

    def own(self, cross: CrossCovariance) -> Array:
        assert isinstance(cross, EquivariantCross)
        return cross.prior_orbit_blocks(self.orbits).swapaxes(0, 1)

    def moments(self, mean: Array, covariance: Array, scale: Array) -> Moments:
        orbits, backend = self.orbits, default_backend()
        return Moments(
            by_orbit.synthesise(orbits, mean),
            orbit_predictive.pointwise_variance(orbits, covariance),
            orbit_predictive.OrbitCovariance(self.domain, backend, orbits, covariance, scale),
        )


class FreeNodes(Blocks):
    """For any kernel: one block, of the values at all the free nodes."""

    @classmethod
    def sizes(cls, covariance: CovarianceOperator) -> tuple[int, int]:
        return 1, covariance.domain.size

    def analyse(self, outputs: Array) -> Array:
        values = self._weighed(outputs.reshape(len(outputs), self.domain.size, -1), 1)
        return values.reshape(1, -1, values.shape[-1])

    def training(self, covariance: CovarianceOperator) -> Array:
        matrix = self._weighed(covariance.matrix(), 1, 3)
        return matrix.reshape(1, -1, covariance.count * matrix.shape[-1])

    def between(self, cross: CrossCovariance) -> Array:
        matrix = self._weighed(cross.matrix(), 1, 3)
        return matrix.reshape(1, -1, *matrix.shape[2:])

    def own(self, cross: CrossCovariance) -> Array:
        return self._weighed(cross.prior_matrices(), 1, 2)[None]

    def moments(self, mean: Array, covariance: Array, scale: Array) -> Moments:
        matrices = covariance[0]
        mean = mean.reshape(*matrices.shape[:2], -1)
        return self._at_nodes(mean, diagonals(matrices), matrices, scale)

    def _weighed(self, values: Array, *axes: int) -> Array:
        """Keep the free nodes along these axes, each over its deviation in the loss."""
        for axis in axes:
            free = jnp.moveaxis(values, axis, -1)[..., np.flatnonzero(self.domain.free)]
            values = jnp.moveaxis(free / self._deviations, -1, axis)
        return values

    @property
    def _deviations(self) -> np.ndarray:
        return np.sqrt(self.domain.noise_factor[self.domain.free])

    def _at_nodes(self, mean: Array, variance: Array, matrices: Array, scale: Array) -> Moments:
        """Undo `_weighed` along the second axis of each, and the third of `matrices`."""
        domain = self.domain

        def restore(values: Array, power: int = 1) -> Array:
            return domain.spread(values * self._deviations[:, None] ** power)

        for _ in range(2):
            matrices = restore(matrices).reshape(len(mean), domain.size, -1).mT
        return Moments(
            restore(mean),
            restore(jnp.maximum(variance, 0)[..., None], 2)[..., 0],
            PointCovariance(domain, default_backend(), matrices, scale),
        )


class NodeEigenvectors(FreeNodes):
    """For a separable kernel G ⊗ A: a multiple of G for each eigenvector of A."""

    spectrum: Array
    vectors: Array

    @classmethod
    def of(cls, covariance: CovarianceOperator) -> "NodeEigenvectors":
        nodes = FreeNodes(covariance.domain)
        return cls(nodes.domain, *eigh(nodes._weighed(covariance.kronecker_factors()[1], 0, 1)))

    @classmethod
    def sizes(cls, covariance: CovarianceOperator) -> tuple[int, int]:
        return covariance.domain.size, 1

    def analyse(self, outputs: Array) -> Array:
        values = super().analyse(outputs).reshape(len(outputs), len(self.vectors), -1)
        return jnp.einsum("xs,nxc->snc", self.vectors, values)

    def training(self, covariance: CovarianceOperator) -> Array:
        return self.spectrum[:, None, None] * covariance.kronecker_factors()[0]

    def between(self, cross: CrossCovariance) -> Array:
        return (self.spectrum[:, None, None] * cross.kronecker_factors()[0])[..., None]

    def own(self, cross: CrossCovariance) -> Array:
        variance = self._weighed(cross.prior_variance().reshape(cross.count, -1), 1)
        levels = (variance / self._deviations).sum(1) / self.spectrum.sum()
        return jnp.outer(self.spectrum, levels)[..., None, None]

    def moments(self, mean: Array, covariance: Array, scale: Array) -> Moments:
        vectors, variances = self.vectors, jnp.maximum(covariance[..., 0, 0].T, 0)
        matrices = (vectors * variances[:, None]) @ vectors.T
        mean = jnp.einsum("xs,sjc->jxc", vectors, mean)
        return self._at_nodes(mean, variances @ vectors.T**2, matrices, scale)


def smallest_blocks(covariance: CovarianceOperator) -> type[Blocks]:
    """The finest split that the structure of `covariance` allows."""
    structure = covariance.structure
    if Spectral().obstacle(covariance, NoiseStructure()) is None:
        return ModeOrbits if structure.group else Modes
    return FreeNodes if structure.separability is Separability.GENERAL else NodeEigenvectors
