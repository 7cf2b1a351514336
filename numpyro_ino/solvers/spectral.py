"""The exact solver for stationary covariances: a block for each frequency, or for each orbit."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from numpyro_ino.covariance.correlated import NOT_ROTATABLE, Correlated
from numpyro_ino.covariance.grid import on_grid, packed_tiles
from numpyro_ino.covariance.operator import ENTRY_WORK, CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.spectral.modes import fourier_modes
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import plus_diagonal
from numpyro_ino.memory import kept_bytes, require_memory
from numpyro_ino.solvers.base import Cost, Solver
from numpyro_ino.solvers.blocks.covariance import BlockCovariance
from numpyro_ino.solvers.blocks.explained import Explained, in_blocks
from numpyro_ino.solvers.blocks.factor import BlockFactor
from numpyro_ino.solvers.blocks.fourier import FourierBasis, Modes
from numpyro_ino.solvers.blocks.gaps import Missing
from numpyro_ino.solvers.blocks.orbits import ModeOrbits
from numpyro_ino.solvers.blocks.sharding import Shares
from numpyro_ino.solvers.blocks.system import System
from numpyro_ino.solvers.factor import Moments
from numpyro_ino.solvers.predictive import varies_in_space
from numpyro_ino.solvers.problem import NoiseStructure, Observations


@dataclass(frozen=True)
class Spectral(Solver):
    """Exact for stationary kernels, at points × functions³ work.

    Attributes:
        band: The highest frequency at which the outputs are read: one, or one per axis. `log_prob`
            is the exact density of the frequencies up to it, and beyond it predictions keep to
            the prior. Time and memory fall in proportion, and the solver is not `exact`.
        mesh: Devices, of one machine or several, that share the blocks: in `log_prob` and its
            derivatives, and in conditioning and predicting. Drawing from the prior takes one.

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
        if isinstance(covariance, Correlated):
            return NOT_ROTATABLE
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
        if any(axis.is_padded for axis in covariance.grid.axes):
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
        if self.mesh is not None and (missing or covariance.shared):
            cause = "missing values" if missing else "a residual with groups"
            return f"{cause} cannot be shared among devices. Leave mesh out"
        return None

    def cost(self, covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Cost:
        basis, missing = self.basis(covariance), noise_structure.missing or 0
        count, size, whole = covariance.count, covariance.domain.size, self._whole_bytes(covariance)
        entries = covariance.terms * count * covariance.pair_size
        factors = float(basis.weights.sum()) * (count * basis.size) ** 3 / min(basis.size, 2)
        work = ENTRY_WORK * (count * entries + missing**2) + missing**3 / 3
        work += factors * (3 if missing else 1)
        if basis.size > 1:  # no table by lag gives the gaps' precision
            work += 4 * missing * size * (missing + 10 * count * basis.size)
        # The gradient for missing values, or for a residual with groups, takes whole blocks.
        unpacked = missing or covariance.shared
        peak = whole / 2 * (Backend if unpacked else self.backend).gradient_memory
        if noise_structure.channel_sets > 1:  # each works on a copy of the blocks that they share
            peak *= 1 + noise_structure.channel_sets
        stored = whole // (1 + self._packs(covariance, missing)) + 8 * missing * (missing + size)
        share = 1.0
        if self.mesh is not None:  # CPU devices share one memory
            local = self.mesh.local_devices
            share = (len(local) if local[0].platform == "cpu" else 1) / self.mesh.size
        symmetries = ", points or symmetries" if covariance.structure.group else " or points"
        return Cost(
            work,
            share * peak + 8 * (6 * missing * max(missing, size) + 12 * entries),
            int(share * stored),
            f"Use fewer functions{symmetries}, or only low frequencies: solver=Spectral(band=...).",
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
        return self._band is None or bool(fourier_modes(grid).within(self._band).all())

    def basis(self, covariance: CovarianceOperator) -> FourierBasis:
        """That in which it reads the outputs."""
        arguments, group = (covariance.domain, self.backend, self._band), covariance.structure.group
        return ModeOrbits(*arguments, group=group) if group else Modes(*arguments)

    def log_prob(self, covariance: CovarianceOperator, observations: Observations) -> Array:
        basis, residuals = self.basis(covariance), observations.residuals
        system = self._system(basis, covariance, observations.noise_variance)
        if not (shares := self._shares(basis)):
            return system.log_density(residuals, _missing(covariance, observations))
        value = shares.log_density(
            basis, system.matrices, system.diagonal, basis.analyse(residuals)
        )
        return value + system.constant(residuals)

    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array:
        alone = Spectral(lapack=self.lapack)
        require_memory(
            3 * alone._whole_bytes(covariance),
            f"Drawing {covariance.count} functions of {covariance.grid.size} points together",
            "Draw fewer functions, or use a coarser grid.",
        )
        return alone._system(alone.basis(covariance), covariance, noise_variance).sample(normals)

    def factorise(
        self, covariance: CovarianceOperator, observations: Observations
    ) -> "SpectralFactor":
        basis, packed = self.basis(covariance), self._packs(covariance, observations.missing)
        system, shares = (
            self._system(basis, covariance, observations.noise_by_function),
            self._shares(basis),
        )
        factors = (
            shares.factors(basis, system.matrices, system.diagonal)
            if shares
            else system.factors(packed)
        )
        missing = _missing(covariance, observations)
        return SpectralFactor.of(basis, factors, observations.residuals, missing)

    def prediction_size(
        self, covariance: CovarianceOperator, domain: Domain, missing: int | None, joint: bool
    ) -> int:
        basis, count, gaps = self.basis(covariance), covariance.count, missing or 0
        blocks, matrix = len(basis.weights), 2**domain.ndim * domain.size**2
        layers = covariance.terms * count * covariance.pair_size
        features = blocks * basis.size**2 * max(count, 2 * gaps)
        if domain == covariance.domain and covariance.refinement is None:
            return max(layers, features, matrix if joint and gaps else 0)
        # A mode has one alias more than the refinement on each axis, and their squares twice that.
        factors, torus = covariance.refinement or (1,) * domain.ndim, on_grid(covariance).torus
        aliases = math.prod(factor + 1 for factor in factors)
        if group := covariance.structure.group:
            aliases *= covariance.terms // group.order
            squares = blocks * (basis.size * aliases) ** 2
            waves = domain.size * max(basis.size * aliases, min(torus.shape), gaps)
            return max(layers, features * aliases, squares, waves, joint * matrix)
        squares = 2 * count * blocks * math.prod(2 * factor + 1 for factor in factors)
        waves = max(blocks * aliases, math.prod(map(operator.add, torus.shape, domain.shape)))
        whole = max(matrix, blocks * aliases * domain.size) if joint else 0
        return max(layers, squares, max(gaps, 2**domain.ndim) * waves, whole)

    @property
    def _band(self) -> tuple[int, ...] | None:
        return None if self.band is None else tuple(map(int, np.ravel(self.band)))

    def _shares(self, basis: FourierBasis) -> Shares | None:
        return None if self.mesh is None else Shares(self.mesh, len(basis.weights))

    def _system(self, basis: FourierBasis, covariance: CovarianceOperator, noise: Array) -> System:
        """`noise` is a variance: one, or one for each function."""
        count, operator = covariance.count, covariance.without_residual
        if shares := self._shares(basis):
            matrices: Any = shares.packed(basis, operator)
        else:
            matrices = basis.packed(operator, jnp.asarray(packed_tiles(operator)), jnp.asarray)
        own = basis.residual(covariance)
        if covariance.shared:  # whose terms between a function and itself are among its own
            others = ~jnp.eye(count, dtype=bool)
            shared = (
                basis.shared(covariance, x.deviation, (x.groups[:, None] == x.groups) & others)
                for x in covariance.shared
            )
            matrices = sum(shared, matrices.unpack())
        if basis.padding.any():
            typical = basis.own(operator.with_inputs(operator.inputs[:1])).max()
            own += basis.padding * jax.lax.stop_gradient(typical + own.max())
        noise = jnp.repeat(jnp.broadcast_to(noise.ravel(), count), basis.size)
        padding = np.tile(basis.padding, count) if basis.padding.any() else basis.padding[:1, :1]
        return System(basis, matrices, jnp.tile(own, count) + noise, jnp.asarray(padding))

    def _whole_bytes(self, covariance: CovarianceOperator) -> int:
        basis = self.basis(covariance)
        return (
            8 * int(basis.weights.max()) * len(basis.weights) * (covariance.count * basis.size) ** 2
        )

    def _packs(self, covariance: CovarianceOperator, missing: int | None) -> bool:
        """Whether to keep the factors packed. Gaps need whole inverses anyway."""
        large = self.mesh is not None or self._whole_bytes(covariance) > kept_bytes()
        return large and not missing and not covariance.shared


def _missing(covariance: CovarianceOperator, observations: Observations) -> Missing | None:
    if not observations.missing:
        return None
    return Missing.of(observations.gaps(covariance.domain), observations.missing)


class SpectralFactor(BlockFactor):
    """Its targets are the noisy coordinates."""

    def _leave_out(
        self,
        covariance: CovarianceOperator,
        observations: Observations,
        groups: Array | None,
        joint: bool,
    ) -> tuple[Array | None, Moments]:
        basis, domain, present = self.basis, covariance.domain, observations.is_present
        assert isinstance(basis, FourierBasis)
        noise, _, kept = (x.reshape(len(present), -1) for x in observations.flatten(domain))
        if self.gaps is not None:
            log_prob, change = self.read_held_out(
                present, kept, groups, lambda x: x.at(basis, joint)
            )
            variance = -noise * present[:, None]
            matrices = variance[..., None] * jnp.eye(domain.size) if joint else None
            moments = change.added_to(
                domain, basis.backend, variance.reshape(change.variance.shape), matrices
            )
            return log_prob, moments
        log_prob, explained = self.held_out(present, groups).complete(self.map_slopes)
        return self._in_blocks(covariance, observations, log_prob, explained, joint)

    def _in_blocks(
        self,
        covariance: CovarianceOperator,
        observations: Observations,
        log_prob: Array | None,
        explained: Explained,
        joint: bool,
    ) -> tuple[Array | None, Moments]:
        """Take the noise off. Beyond a band, a function keeps to the prior."""
        basis, noise = self.basis, observations.noise_variance
        assert isinstance(basis, FourierBasis)
        real = ~basis.padding[:, None] & observations.is_present[:, None]
        noisy = explained.change * (real[..., None] & real[..., None, :])
        blocks = plus_diagonal(noisy, -noise.reshape(-1, 1) * real)
        mean, scale, complete = basis.values(explained.mean), noisy.max(), basis.complete
        if basis.band:
            prior = plus_diagonal(complete.own(covariance), complete.residual(covariance)[:, None])
            blocks = jnp.concatenate([blocks, prior[len(blocks) :]])
            whole = BlockCovariance(basis.domain, basis.backend, complete, blocks, scale)
            log_prob = whole.log_prob(observations.residuals - mean, noise).sum(1)
        return log_prob, in_blocks(basis, mean, blocks, scale, joint)
