"""The exact solver for a stationary operator averaged over a group: one block for each orbit."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.spectral.orbits import Orbits, orbits_of
from numpyro_ino.linalg.block_factors import BlockFactors
from numpyro_ino.linalg.matrices import LOG_2PI, plus_diagonal
from numpyro_ino.linalg.packing import PackedMatrices
from numpyro_ino.memory import require_memory
from numpyro_ino.solvers.base import ENTRY_WORK, Cost
from numpyro_ino.solvers.equivariant.factor import OrbitFactor, analyse, synthesise
from numpyro_ino.solvers.equivariant.predictive import as_equivariant
from numpyro_ino.solvers.problem import NoiseStructure, Observations
from numpyro_ino.solvers.spectral.solver import Spectral


@dataclass(frozen=True)
class EquivariantSpectral(Spectral):
    """What `Spectral` becomes for an equivariant kernel.

    The frequencies that the symmetries map to one another share a real block, of order n times
    their number. Each output counts once, so the density is that of the n functions.
    """

    def obstacle(
        self, covariance: CovarianceOperator, noise_structure: NoiseStructure
    ) -> str | None:
        if obstacle := super().obstacle(covariance, noise_structure):
            return obstacle
        if noise_structure.missing:
            return 'values are missing, and the kernel is equivariant. Use solver="inducing"'
        if self.mesh is not None:
            return "an equivariant kernel cannot be shared among devices. Leave mesh out"
        return None

    def cost(self, covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Cost:
        orbits, count = self.orbits(covariance).within_band, covariance.count
        entries = covariance.terms * count * covariance.pair_size
        work = ENTRY_WORK * count * entries + len(orbits) * (count * orbits.size) ** 3 / 2
        whole, sets = self._whole_bytes(covariance), noise_structure.channel_sets
        peak = whole / 2 * self.backend.gradient_memory * (1 + sets if sets > 1 else 1)
        return Cost(
            work,
            peak + 96 * entries,
            whole // (1 + self._packs(covariance, 0)),
            "Use fewer functions, points or symmetries, or only low frequencies: "
            "solver=Spectral(band=...).",
        )

    def orbits(self, covariance: CovarianceOperator) -> Orbits:
        """All those of the job."""
        band = None if self.band is None else tuple(map(int, np.ravel(self.band)))
        return orbits_of(covariance.grid, as_equivariant(covariance).group, band)

    def log_prob(self, covariance: CovarianceOperator, observations: Observations) -> Array:
        orbits, channels = self.orbits(covariance).within_band, observations.residuals.shape[-1]
        blocks, noise, padding = _system(covariance, orbits, observations.noise_variance)
        coordinates = analyse(orbits, observations.residuals)
        value = self.backend.log_density(blocks, noise, coordinates, jnp.ones(len(orbits)))
        padded = orbits.padding.sum() * jnp.mean(jnp.log(padding + noise) + LOG_2PI) / 2
        return value + covariance.count * channels * (orbits.modes.log_jacobian + padded)

    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array:
        unbanded = EquivariantSpectral()
        require_memory(
            3 * unbanded._whole_bytes(covariance),
            f"Drawing {covariance.count} functions of {covariance.grid.size} points together",
            "Draw fewer functions, or use a coarser grid.",
        )
        orbits = unbanded.orbits(covariance)
        blocks, noise, _ = _system(covariance, orbits, noise_variance)
        factors = self.backend.root(plus_diagonal(blocks.unpack(), noise))
        spread = np.sqrt(covariance.domain.noise_factor)[..., None]
        return synthesise(orbits, factors @ analyse(orbits, normals * spread))

    def factorise(  # type: ignore[override]
        self, covariance: CovarianceOperator, observations: Observations
    ) -> OrbitFactor:
        orbits = self.orbits(covariance)
        blocks, noise, _ = _system(covariance, orbits.within_band, observations.noise_by_function)
        factors = BlockFactors.of(self.backend, blocks, noise, self._packs(covariance, 0))
        whitened = factors.solve(analyse(orbits.within_band, observations.residuals))
        return OrbitFactor(self.backend, orbits, factors, whitened)

    def prediction_size(
        self, covariance: CovarianceOperator, domain: Domain, missing: int | None, joint: bool
    ) -> int:
        orbits = self.orbits(covariance)
        layers = covariance.terms * covariance.count * covariance.pair_size
        features = covariance.count * orbits.in_band * orbits.size**2
        if domain == covariance.domain and covariance.refinement is None:
            return max(layers, features)
        aliases = math.prod(x + 1 for x in covariance.refinement or (1,) * domain.ndim)
        aliases *= len(as_equivariant(covariance).column_elements)
        squares = orbits.in_band * (orbits.size * aliases) ** 2
        lags = domain.size * max(orbits.size * aliases, min(covariance.torus.shape))
        return max(
            layers, features * aliases, squares, lags, joint * 2**domain.ndim * domain.size**2
        )

    def _whole_bytes(self, covariance: CovarianceOperator) -> int:
        orbits = self.orbits(covariance)
        return 8 * orbits.in_band * (covariance.count * orbits.size) ** 2


def _system(
    covariance: CovarianceOperator, orbits: Orbits, noise_variance: Array
) -> tuple[PackedMatrices, Array, Array]:
    """The blocks, the noise on their diagonal, and the variance that their padding has."""
    noise = jnp.repeat(jnp.broadcast_to(noise_variance.ravel(), covariance.count), orbits.size)
    padding = jnp.ones(())
    if orbits.padding.any():  # it should be like the others', or the blocks would seem singular
        first = covariance.with_inputs(covariance.inputs[:1])
        padding = jax.lax.stop_gradient(as_equivariant(first).orbit_diagonals(orbits).max())
    return as_equivariant(covariance).orbit_blocks(orbits, padding), noise, padding
