"""The exact solver for G ⊗ A + I ⊗ B, which chooses one of two routes for each job."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.covariance.structure import Separability
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.solvers.base import ENTRY_WORK, Cost, Solver
from numpyro_ino.solvers.factor import Factor
from numpyro_ino.solvers.kronecker.routes import Route, WholeRoute
from numpyro_ino.solvers.kronecker.truncated import TruncatedRoute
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
        if covariance.structure.group:
            return 'an equivariant kernel is a sum of Kronecker products. Use solver="auto"'
        if covariance.structure.separability is Separability.GENERAL:
            return (
                f"it needs one last MaternIntegral or MaternPool, and {covariance.kernel} does not "
                'end in one. Move any other branch before it, or use solver="auto"'
            )
        if noise_structure.shape[0] > 1:
            return 'noise differs between functions. Give all the same, or use solver="auto"'
        if noise_structure.vanishes and covariance.residual is None:
            return 'noise is zero. Give it some noise or a residual, or use solver="auto"'
        if noise_structure.scattered is None:
            return (
                "observed is traced, so that the number of missing values is unknown. Compute it "
                "with NumPy, or outside the model"
            )
        return None

    def cost(self, covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Cost:
        count, shape, gaps = covariance.count, noise_structure.shape, noise_structure.scattered or 0
        own = self._route(covariance, shape, gaps).cost(covariance, gaps)
        pairs = count * covariance.pair_size
        remedy = own.remedy
        if _rank(covariance.domain) and varies_in_space(shape):
            remedy = "Noise that varies between nodes takes their square. Give all the same noise."
        return Cost(
            own.work + count * pairs * (ENTRY_WORK if covariance.structure.costly else 20),
            noise_structure.channel_sets * (own.density_bytes + 64 * pairs),
            own.factor_bytes,
            remedy,
        )

    def log_prob(self, covariance: CovarianceOperator, observations: Observations) -> Array:
        route = self._route(covariance, observations.noise_variance.shape, observations.scattered)
        return route.log_prob(covariance, observations)

    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array:
        route = self._route(covariance, noise_variance.shape, 0)
        return route.sample(covariance, noise_variance, normals)

    def factorise(self, covariance: CovarianceOperator, observations: Observations) -> Factor:
        route = self._route(covariance, observations.noise_variance.shape, observations.scattered)
        return route.factorise(covariance, observations)

    def prediction_size(
        self, covariance: CovarianceOperator, domain: Domain, missing: int | None, joint: bool
    ) -> int:
        count, size = covariance.count, max(covariance.domain.size, domain.size)
        if rank := _rank(covariance.domain):
            # This serves both routes: what gaps take is within the density's memory.
            matrix = max(2 * rank * size, min(size**2, _LARGE_MATRIX))
            return max(count * max(covariance.pair_size, rank), 4 * size, joint * matrix)
        layers = count * max(covariance.pair_size, size)
        return max(layers, min(missing or 0, covariance.size) * size, joint * size**2)

    def _route(
        self, covariance: CovarianceOperator, noise_shape: tuple[int, ...], gaps: int | None
    ) -> Route:
        domain, rank = covariance.domain, _rank(covariance.domain)
        smaller = rank and rank + (gaps or 0) < domain.free.sum()
        kind = TruncatedRoute if smaller and not varies_in_space(noise_shape) else WholeRoute
        return kind(self.backend)


def _rank(domain: Domain) -> int:
    """About how many eigenpairs a truncated mesh keeps; 0 for any other domain."""
    return domain.eigenpair_count if isinstance(domain, Mesh) and domain.is_truncated else 0
