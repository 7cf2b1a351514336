"""The exact solver for G ⊗ A + I ⊗ B. On a truncated mesh it splits off a white remainder."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
from jax import Array

from numpyro_ino.covariance.correlated import NOT_ROTATABLE, Correlated
from numpyro_ino.covariance.operator import ENTRY_WORK, CovarianceOperator
from numpyro_ino.covariance.structure import Separability
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.solvers.base import Cost, Solver
from numpyro_ino.solvers.factor import Factor, PathFactor
from numpyro_ino.solvers.kronecker.completed import Completed
from numpyro_ino.solvers.kronecker.factor import Problem, log_density
from numpyro_ino.solvers.kronecker.truncated import Split
from numpyro_ino.solvers.predictive import varies_in_space
from numpyro_ino.solvers.problem import NoiseStructure, Observations

# With covariances of this many entries, functions are predicted one at a time.
_LARGE_MATRIX = 2**24


@dataclass(frozen=True)
class Kronecker(Solver):
    """Exact for a kernel that ends in `MaternIntegral` or `MaternPool`, at n³ + m³ work.

    The residual and the noise, which may vary in space, must be the same for all functions. Points
    that every function misses cost nothing, and k other gaps add a k × k factorisation. On a mesh
    that keeps few eigenpairs, and with noise that is uniform in space, the work is linear in m.
    Symmetries must leave the noise and the residual unchanged. If they move the nodes in h ways, G
    has the order n·h.

    The density's derivative is exact. Second derivatives, and those of predictions in the
    hyperparameters, are good to 1e-4 at repeated eigenvalues.

    Attributes:
        truncated: Whether the job's mesh omits some eigenpairs, so that the solver is not `exact`.
            `choose_solver` sets it, and it changes no result.

    Examples:
        >>> Kronecker().exact  # for InfiniteNO(..., solver=Kronecker())
        True
    """

    name: ClassVar[str] = "kronecker"
    truncated: bool = field(default=False, kw_only=True, repr=False)

    @property
    def exact(self) -> bool:
        return not self.truncated

    def on(self, domain: Domain) -> "Kronecker":
        """The same solver, with `truncated` as it is on `domain`."""
        truncated = bool(0 < _rank(domain) < domain.free.sum())
        return self if truncated == self.truncated else replace(self, truncated=truncated)

    def describe(self, covariance: CovarianceOperator) -> str:
        domain = covariance.domain
        if self.on(domain).exact:
            return "The kronecker solver is exact."
        return (
            f"The kronecker solver is approximate: it keeps about {_rank(domain)} of the mesh's "
            f"{domain.free.sum()} eigenpairs, and takes the variance of the rest as white noise."
        )

    def obstacle(
        self, covariance: CovarianceOperator, noise_structure: NoiseStructure
    ) -> str | None:
        if isinstance(covariance, Correlated):
            return NOT_ROTATABLE
        if covariance.shared:
            return 'a residual has groups. Use solver="auto"'
        if covariance.structure.separability is Separability.GENERAL:
            return (
                "it needs one last MaternIntegral or MaternPool, and "
                f"{covariance.plain.given.kernel} does not end in one. "
                'Move any other branch before it, or use solver="auto"'
            )
        if noise_structure.shape[0] > 1:
            return 'noise differs between functions. Give all the same, or use solver="auto"'
        if cause := covariance.why_not_separable():
            return f'{cause}. Use solver="auto"'
        if not _is_symmetric(noise_structure, covariance):
            return (
                "noise varies in space, and a symmetry is not known to leave it unchanged. Give it "
                'as a symmetric NumPy array, or use solver="auto"'
            )
        if noise_structure.vanishes and covariance.residual is None:
            return 'noise is zero. Give it some noise or a residual, or use solver="auto"'
        if noise_structure.scattered is None:
            return (
                "observed is traced, so that the number of missing values is unknown. Compute it "
                "with NumPy, or outside the model"
            )
        return None

    def cost(self, covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Cost:
        count, size, gaps = covariance.count, covariance.domain.size, noise_structure.scattered or 0
        rows, pairs = (
            count * len(covariance.images),
            count * covariance.terms * covariance.pair_size,
        )
        work: float = count * pairs * (ENTRY_WORK if covariance.structure.costly else 20)
        peak, stored = 8 * pairs, 0
        remedy = "Use fewer points, or leave out the functions with most gaps."
        if self._splits(covariance, noise_structure.shape, gaps):
            rank = _rank(covariance.domain)
            work += 2 * size * (rank**2 + 3 * count * rank + 2 * count**2)
            peak += size * (6 * (rank + gaps) + 10 * count)
            stored, size = count * size + count**2 + 2 * (rank + gaps) * rank, rank + gaps
            remedy = "Use fewer functions or eigenpairs, or leave out the functions with most gaps."
        elif _rank(covariance.domain) and varies_in_space(noise_structure.shape):
            remedy = "Noise that varies between nodes takes their square. Give all the same noise."
        elif _rank(covariance.domain) and rows > count:
            remedy = "A mirror takes the square of the nodes. Keep only symmetries of the signs."
        work += 12 * (rows**3 + size**3) + 2 * gaps * rows * size * (rows + size) + gaps**3 / 3
        peak += 14 * (rows**2 + size**2) + 5 * gaps * rows * size
        stored += rows**2 + 4 * size**2 + gaps * (gaps + size) + rows * size
        return Cost(work, 8 * noise_structure.channel_sets * peak, 8 * stored, remedy)

    def log_prob(self, covariance: CovarianceOperator, observations: Observations) -> Array:
        if self._splits(covariance, observations.noise_variance.shape, observations.scattered):
            return Split.of(self.backend, covariance, observations).log_density()
        return log_density(covariance.domain, self.backend, Problem.of(covariance, observations))

    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array:
        domain, observations = covariance.domain, Observations(normals, noise_variance)
        if self._splits(covariance, noise_variance.shape, 0):
            return Split.of(self.backend, covariance, observations).sample()
        draws = Problem.of(covariance, observations).sample(domain, self.backend)
        return domain.spread(draws[:, domain.free])

    def factorise(self, covariance: CovarianceOperator, observations: Observations) -> Factor:
        if self._splits(covariance, observations.noise_variance.shape, observations.scattered):
            return Split.of(self.backend, covariance, observations).factor()
        return Problem.of(covariance, observations).factor(covariance.domain, self.backend)

    def for_paths(
        self, covariance: CovarianceOperator, observations: Observations, factor: Factor
    ) -> PathFactor:
        if observations.observed is None:
            return factor
        return Completed.of(self, covariance, observations, factor)

    def prediction_size(
        self, covariance: CovarianceOperator, domain: Domain, missing: int | None, joint: bool
    ) -> int:
        count, size = covariance.count, max(covariance.domain.size, domain.size)
        layers, images = count * covariance.terms * covariance.pair_size, len(covariance.images)
        if images == 1 and (rank := _rank(covariance.domain)):
            # This serves both routes: what gaps take is within the density's memory.
            matrix = max(2 * rank * size, min(size**2, _LARGE_MATRIX))
            return max(layers, count * rank, 4 * size, joint * matrix)
        rows = max(count * images, min(missing or 0, covariance.size), joint * size)
        return max(layers, rows * images * size)

    def _splits(
        self, covariance: CovarianceOperator, noise_shape: tuple[int, ...], gaps: int | None
    ) -> bool:
        domain, rank = covariance.domain, _rank(covariance.domain)
        smaller = 0 < rank < domain.free.sum() - (gaps or 0)
        return smaller and not varies_in_space(noise_shape) and len(covariance.images) == 1


def _is_symmetric(noise: NoiseStructure, covariance: CovarianceOperator) -> bool:
    images, shape = covariance.images, covariance.domain.shape
    if len(images) == 1 or not varies_in_space(noise.shape):
        return True
    if noise.values is None:
        return False
    by_node = np.broadcast_to(noise.values, (1, *shape, noise.values.shape[-1]))
    by_node = by_node.reshape(images.shape[1], -1)
    return np.allclose(by_node[images], by_node, rtol=1e-12, atol=0)


def _rank(domain: Domain) -> int:
    """About how many eigenpairs a truncated mesh keeps; 0 for any other domain."""
    return domain.eigenpair_count if isinstance(domain, Mesh) and domain.is_truncated else 0
