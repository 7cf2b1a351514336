"""The exact solver for stationary covariances: one n × n block for each frequency."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.domains.spectral.modes import FourierModes, fourier_modes
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import log_density_from_factors, plus_diagonal
from numpyro_ino.memory import kept_bytes, require_memory
from numpyro_ino.solvers.base import ENTRY_WORK, Cost, Solver
from numpyro_ino.solvers.predictive import varies_in_space
from numpyro_ino.solvers.problem import NoiseStructure, Observations
from numpyro_ino.solvers.spectral.factor import SpectralFactor, analyse, synthesise
from numpyro_ino.solvers.spectral.sharding import sharded_log_density


@dataclass(frozen=True)
class Spectral(Solver):
    """Exact for stationary kernels, at points × functions³ work.

    Attributes:
        band: The highest frequency at which the outputs are read: one, or one per axis. `log_prob`
            is the exact density of the frequencies up to it, and beyond it predictions keep to
            the prior. Time and memory fall in proportion, and the solver is not `exact`.
        mesh: Devices, of one machine or several, that share `log_prob` and its derivatives.
            Drawing and conditioning stay on one device.

    Examples:
        >>> Spectral(band=16).band  # for InfiniteNO(..., solver=Spectral(band=16))
        (16,)
    """

    name: ClassVar[str] = "spectral"
    band: int | Sequence[int] | None = None
    mesh: Mesh | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mesh | None):
            raise TypeError(
                f"mesh must be a jax.sharding.Mesh, not {type(self.mesh).__name__}. Use "
                'jax.make_mesh((jax.device_count(),), ("devices",)).'
            )
        if self.band is not None:
            band = tuple(map(operator.index, np.ravel(self.band)))
            if min(band) < 1:
                raise ValueError(
                    f"band must be at least 1, not {self.band}. Use None for no limit."
                )
            object.__setattr__(self, "band", band)

    @property
    def exact(self) -> bool:
        """False with a `band`. `choose_solver` drops one that holds every frequency."""
        return self.band is None

    def obstacle(
        self, covariance: CovarianceOperator, noise_structure: NoiseStructure
    ) -> str | None:
        structure, missing = covariance.structure, noise_structure.missing
        if not isinstance(covariance.domain, Grid):
            return 'a mesh has no Fourier modes. Use solver="auto"'
        if not structure.stationary:
            return (
                f"it needs a stationary kernel, and {structure.cause} keeps this one from being "
                "so. Start every branch with FourierConv, MaternConv, MaternIntegral, "
                'MaternPool or Bias, and leave out KernelIntegral; or use solver="dense"'
            )
        if not covariance.domain.ndim:
            return 'scalar outputs have no frequencies. Use solver="auto"'
        if "padded" in covariance.grid.boundary:
            return 'the grid is padded. Use boundary="open"'
        if varies_in_space(noise_structure.shape):
            return 'noise varies in space. Give one per function or channel, or use solver="dense"'
        if missing is None:
            return (
                "observed is traced, so that the number of missing values is unknown. Compute it "
                "with NumPy, or outside the model"
            )
        if self.band is not None and (
            missing or np.size(self.band) not in (1, covariance.domain.ndim)
        ):
            return (
                "band takes one frequency, or one per axis, and needs outputs with no missing "
                "values. Leave it out to use every frequency"
            )
        if self.mesh is not None and missing:
            return "missing values cannot be shared among devices. Leave mesh out"
        return None

    def cost(self, covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Cost:
        count, missing = covariance.count, noise_structure.missing or 0
        blocks = float(self.modes(covariance.grid).multiplicity.sum())
        work = ENTRY_WORK * (count**2 * covariance.pair_size + missing**2) + missing**3 / 3
        work += blocks * count**3 * (3 if missing else 1)
        # The gradient for missing values takes whole blocks, by automatic differentiation.
        peak = 4 * count**2 * blocks * (Backend if missing else self.backend).gradient_memory
        if noise_structure.channel_sets > 1:  # each works on a copy of the blocks that they share
            peak *= 1 + noise_structure.channel_sets
        if self.mesh is not None:  # CPU devices share one memory
            local = self.mesh.local_devices
            sharing = len(local) if local[0].platform == "cpu" else 1
            peak *= sharing / self.mesh.size
        gaps = missing * max(missing, covariance.domain.size)
        return Cost(
            work,
            peak + 8 * (6 * gaps + 12 * count * covariance.pair_size),
            self._whole_bytes(covariance) // (1 + self._packs(covariance, missing))
            + 8 * missing**2,
            "Use fewer functions or points, or only low frequencies: solver=Spectral(band=...).",
        )

    def describe(self, covariance: CovarianceOperator) -> str:
        if self.band is None or self.reads_all(covariance.grid):
            return "The spectral solver is exact."
        band = " × ".join(map(str, np.ravel(self.band)))
        return (
            f"The spectral solver is approximate: it reads the outputs up to frequency {band}, and "
            "beyond that predictions keep to the prior."
        )

    def reads_all(self, grid: Grid) -> bool:
        """Whether the band holds every frequency of `grid`."""
        return len(self.modes(grid)) == len(fourier_modes(grid))

    def modes(self, grid: Grid) -> FourierModes:
        """Those that it reads."""
        return fourier_modes(grid, self.band)

    def log_prob(self, covariance: CovarianceOperator, observations: Observations) -> Array:
        modes = self.modes(covariance.grid)
        constant = covariance.count * observations.residuals.shape[-1] * modes.log_jacobian
        if observations.missing:
            factor = self.factorise(covariance, observations)
            assert factor.gaps is not None
            complete = log_density_from_factors(
                modes.multiplicity, factor.factors.pivots, factor.whitened
            )
            value = (
                constant + complete + observations.residuals.shape[-1] * factor.gaps.log_volume()
            )
            return jnp.where(factor.is_positive_definite(), value, -jnp.inf)
        given = (
            jnp.broadcast_to(observations.noise_variance.ravel(), covariance.count),
            analyse(modes, observations.residuals),
        )
        if self.mesh is not None:
            return constant + sharded_log_density(
                self.mesh, self.backend, covariance, modes, *given
            )
        weights = jnp.asarray(modes.multiplicity, float)
        return constant + self.backend.log_density(covariance.blocks(modes), *given, weights)

    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array:
        modes = fourier_modes(covariance.grid)
        require_memory(
            3 * Spectral()._whole_bytes(covariance),
            f"Drawing {covariance.count} functions of {covariance.grid.size} points together",
            "Draw fewer functions, or use a coarser grid.",
        )
        blocks = plus_diagonal(covariance.blocks(modes).unpack(), noise_variance.ravel())
        factors = self.backend.root(blocks)
        return synthesise(modes, factors @ modes.standard_normal(jnp.moveaxis(normals, 0, -2)))

    def factorise(
        self, covariance: CovarianceOperator, observations: Observations
    ) -> SpectralFactor:
        modes, packed = self.modes(covariance.grid), self._packs(covariance, observations.missing)
        return SpectralFactor.of(
            self.backend, modes, covariance.blocks(modes), observations, packed
        )

    def _whole_bytes(self, covariance: CovarianceOperator) -> int:
        modes = self.modes(covariance.grid)
        return 8 * covariance.count**2 * len(modes) * (2 - modes.real)

    def _packs(self, covariance: CovarianceOperator, missing: int | None) -> bool:
        """Whether to keep the factors packed. Gaps need whole inverses anyway."""
        return not missing and self._whole_bytes(covariance) > kept_bytes()

    def prediction_size(
        self, covariance: CovarianceOperator, domain: Domain, missing: int | None, joint: bool
    ) -> int:
        grid = as_grid(domain)
        gaps, layers = missing or 0, covariance.count * covariance.pair_size
        matrix = 2**grid.ndim * grid.size**2
        if grid == covariance.grid and covariance.refinement is None:
            return max(layers, gaps * grid.size, matrix if joint and gaps else 0)
        # A mode has one alias more than the refinement on each axis, and their squares twice that.
        modes, factors = len(self.modes(covariance.grid)), covariance.refinement or (1,) * grid.ndim
        aliases = modes * math.prod(factor + 1 for factor in factors)
        squares = covariance.count * modes * math.prod(2 * factor + 1 for factor in factors)
        waves = math.prod(map(operator.add, covariance.torus.shape, grid.shape))
        whole = max(matrix, aliases * grid.size) if joint else 0
        return max(layers, 2 * squares, max(gaps, 2**grid.ndim) * max(aliases, waves), whole)
