"""The exact solver for stationary covariances: one n × n block for each frequency."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from numpyro_ino.grid import Grid
from numpyro_ino.grid.modes import Modes, modes_of
from numpyro_ino.kernels.gram import Gram
from numpyro_ino.memory import kept_bytes, require_memory
from numpyro_ino.solvers.base import ENTRY_WORK, Data, Demands, Solver
from numpyro_ino.solvers.block_factors import BlockFactors
from numpyro_ino.solvers.covariances import varies_in_space
from numpyro_ino.solvers.density import Blocks, log_density, total
from numpyro_ino.solvers.gaps import Gaps
from numpyro_ino.solvers.layouts import folded
from numpyro_ino.solvers.linalg import plus_diagonal
from numpyro_ino.solvers.sharding import sharded_log_density
from numpyro_ino.solvers.spectral_factor import SpectralFactor, analyse, synthesise


@dataclass(frozen=True)
class Spectral(Solver):
    """Exact for stationary kernels, at points × functions³ work.

    Attributes:
        band: The highest frequency at which the outputs are read: one, or one per axis. `log_prob`
            is the exact density of the frequencies up to it, and beyond it predictions keep to
            the prior. Time and memory fall in proportion.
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

    def obstacle(self, gram: Gram, demands: Demands) -> str | None:
        """Why this solver cannot do the job, if it cannot."""
        structure = gram.structure()
        if not structure.stationary:
            return (
                f"it needs a stationary kernel, and {structure.cause} keeps this one from being "
                "so. Start every branch with FourierConv, MaternConv, MaternIntegral or Bias, and "
                "leave out KernelIntegral"
            )
        if "padded" in gram.grid.boundary:
            return 'the grid is padded. Use boundary="open"'
        if varies_in_space(demands.noise_shape):
            return "noise varies in space. Give one value, or one per function or channel"
        if demands.missing is None:
            return (
                "observed is traced, so that the number of missing values is unknown. Compute it "
                "with NumPy, or outside the model"
            )
        return None

    def check(self, gram: Gram, demands: Demands) -> None:
        missing = demands.missing
        if obstacle := self.obstacle(gram, demands):
            raise ValueError(
                f'The spectral solver cannot be used: {obstacle}, or use solver="dense".'
            )
        if self.band is not None and (missing or np.size(self.band) not in (1, gram.grid.ndim)):
            raise ValueError(
                "band takes one frequency, or one per axis, and needs outputs with no missing "
                "values. Leave it out to use every frequency."
            )
        if self.mesh is not None and missing:
            raise ValueError("Missing values cannot be shared among devices. Leave mesh out.")
        packed = 4 * gram.count**2 * self.modes(gram.grid).multiplicity.sum()
        blocks = packed * (20 if missing or not self.algebra.direct else 1.3)
        if demands.channel_groups > 1:  # each works on a copy of the blocks that they share
            blocks *= 1 + demands.channel_groups
        if self.mesh is not None:  # CPU devices share one memory
            sharing = len(self.mesh.local_devices) if jax.default_backend() == "cpu" else 1
            blocks *= sharing / self.mesh.size
        gaps = (missing or 0) * max(missing or 0, gram.grid.size)
        require_memory(
            blocks + 8 * (6 * gaps + 12 * gram.count * gram.pair_entries),
            f"The spectral solver on {gram.count} functions of {gram.grid.size} points"
            + (f" with {missing} missing values" if missing else ""),
            "Use fewer functions or points, or only low frequencies: solver=Spectral(band=...).",
        )

    def modes(self, grid: Grid) -> Modes:
        return modes_of(grid, self.band)

    def log_prob(self, gram: Gram, data: Data) -> Array:
        modes = self.modes(gram.grid)
        constant = gram.count * data.residuals.shape[-1] * modes.log_jacobian
        if data.missing:
            factor = self.factorise(gram, data)
            assert factor.gaps is not None
            complete = total(modes.multiplicity, factor.factors.pivots, factor.whitened)
            value = constant + complete + data.residuals.shape[-1] * factor.gaps.log_volume()
            return jnp.where(factor.is_regular(), value, -jnp.inf)
        given = (
            jnp.broadcast_to(data.noise_variance.ravel(), gram.count),
            analyse(modes, data.residuals),
        )
        if self.mesh is not None:
            return constant + sharded_log_density(self.mesh, self.algebra, gram, modes, *given)
        stored, weights = gram.blocks(modes), jnp.asarray(modes.multiplicity, float)
        return constant + log_density(
            Blocks(folded(stored.shape), self.algebra), weights, stored, *given
        )

    def colour(self, gram: Gram, noise: Array, white: Array) -> Array:
        modes = modes_of(gram.grid)
        require_memory(
            3 * Spectral()._whole_bytes(gram),
            f"Drawing {gram.count} functions of {gram.grid.size} points together",
            "Draw fewer functions, or use a coarser grid.",
        )
        stored = gram.blocks(modes)
        factors = self.algebra.root(
            plus_diagonal(folded(stored.shape).unpack(stored), noise.ravel())
        )
        return synthesise(modes, factors @ modes.white(jnp.moveaxis(white, 0, -2)))

    def factorise(self, gram: Gram, data: Data) -> SpectralFactor:
        algebra, modes, noise = self.algebra, self.modes(gram.grid), data.noise_variance.ravel()
        packed = self._packs(gram, data.missing)
        factors = BlockFactors.of(algebra, gram.blocks(modes), noise, packed)

        def whiten(residuals: Array) -> Array:
            return factors.solve(analyse(modes, residuals))

        if not data.missing:
            source = None if self.band is None else data
            return SpectralFactor(algebra, modes, factors, whiten(data.residuals), None, source)
        gaps = Gaps.of(algebra, gram.grid, factors.inverse(), data)
        residuals = data.residuals
        for _ in range(3):  # the later rounds repair the rounding errors of the explicit inverse
            alpha = synthesise(modes, factors.solve_adjoint(whiten(residuals)))
            residuals = gaps.fill(residuals, alpha)
        return SpectralFactor(algebra, modes, factors, whiten(residuals), gaps, None)

    def work(self, gram: Gram, missing: int | None) -> float:
        blocks = self.modes(gram.grid).multiplicity.sum() * gram.count**3 * (3 if missing else 1)
        gaps = ENTRY_WORK * (missing or 0) ** 2 + (missing or 0) ** 3 / 3
        return ENTRY_WORK * gram.count**2 * gram.pair_entries + float(blocks) + gaps

    def factor_bytes(self, gram: Gram, missing: int | None) -> int:
        return self._whole_bytes(gram) // (1 + self._packs(gram, missing)) + 8 * (missing or 0) ** 2

    def _whole_bytes(self, gram: Gram) -> int:
        modes = self.modes(gram.grid)
        return 8 * gram.count**2 * len(modes) * (2 - modes.real)

    def _packs(self, gram: Gram, missing: int | None) -> bool:
        """Whether to keep the factors packed. Gaps need whole inverses anyway."""
        return not missing and self._whole_bytes(gram) > kept_bytes()

    def entries_per_prediction(
        self, gram: Gram, grid: Grid, missing: int | None, joint: bool
    ) -> int:
        gaps, layers = missing or 0, gram.count * gram.pair_entries
        matrix = 2**grid.ndim * grid.size**2
        if grid == gram.grid and gram.refinement is None:
            return max(layers, gaps * grid.size, matrix if joint and gaps else 0)
        # A mode has one alias more than the refinement on each axis, and their squares twice that.
        modes, factors = len(self.modes(gram.grid)), gram.refinement or (1,) * grid.ndim
        aliases = modes * math.prod(factor + 1 for factor in factors)
        squares = gram.count * modes * math.prod(2 * factor + 1 for factor in factors)
        waves = math.prod(map(operator.add, gram.torus.shape, grid.shape))
        covariance = max(matrix, aliases * grid.size) if joint else 0
        return max(layers, 2 * squares, max(gaps, 2**grid.ndim) * max(aliases, waves), covariance)
