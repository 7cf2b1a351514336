"""For (G + nugget) ⊗ S, where G lies between the functions and S is learnt from the outputs."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.operator import ENTRY_WORK, CovarianceOperator
from numpyro_ino.covariance.structure import Separability
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.matrices import plus_diagonal
from numpyro_ino.precision import array_module
from numpyro_ino.solvers.base import Cost, Solver, UnsuitableSolverError
from numpyro_ino.solvers.components.factor import MOST_COMPONENTS, ComponentFactor, Job, nugget_of
from numpyro_ino.solvers.factor import Factor
from numpyro_ino.solvers.predictive import varies_in_space
from numpyro_ino.solvers.problem import NoiseStructure, Observations


@dataclass(frozen=True)
class Components(Solver):
    """Learns the covariance between the output values, channels included, from the outputs.

    The kernel must be constant in space, as after `Metric` or `MaternPool`, and says only how alike
    two runs are. The mean is that of kernel ridge regression. Errors get the covariance that the
    training outputs have once the kernel has whitened them: its principal components, and at each
    point the variance that those leave out. A `Residual` has that covariance too, and only its
    variance counts. The work is n³ + n²m, and under a `budget` a density takes n³.

    It keeps 128 components, and takes a held-out run out of them too. It needs ten whole runs, and
    no symmetry, known noise or grouped residual; otherwise the prior `metric` ends in a
    `MaternIntegral`.

    Its `log_prob` is a composite likelihood of the hyperparameters, and no density of the outputs:
    the mean over the points of their own densities, times the number of independent ones. Compare
    it with other models by held-out errors or `az.loo`.

    Examples:
        >>> Components().exact  # for InfiniteNO(..., solver=Components())
        False
    """

    name: ClassVar[str] = "components"
    learns_outputs: ClassVar[bool] = True

    @property
    def exact(self) -> bool:
        return False

    def describe(self, covariance: CovarianceOperator) -> str:
        return (
            "The components solver learns the covariance between output points from the outputs. "
            "Hyperparameters come from a composite likelihood."
        )

    def obstacle(
        self, covariance: CovarianceOperator, noise_structure: NoiseStructure
    ) -> str | None:
        if covariance.plain.structure.separability is not Separability.CONSTANT:
            return (
                f"{covariance.plain.given.kernel} varies in space. Start each branch with Metric "
                'or MaternPool, and follow it by pointwise layers; or use solver="auto"'
            )
        if covariance.structure.group or covariance.shared:
            return 'it takes no symmetry, and no residual with groups. Use solver="auto"'
        if varies_in_space(noise_structure.shape):
            return 'noise varies in space. Give it one size, or use solver="auto"'
        if noise_structure.scattered is None:
            return "observed is traced. Compute it with NumPy, or outside the model"
        return None

    def cost(self, covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Cost:
        count, size = covariance.count, covariance.domain.size
        patterns = 1 + min(noise_structure.scattered or 0, size)
        reading = 4 * math.prod(covariance.inputs.shape[1:])
        work = count**2 * ((12 + patterns) * count + ENTRY_WORK + 8 * size + reading)
        stored = patterns * count**2 + size * (count + min(count, MOST_COMPONENTS))
        remedy = "Use fewer functions, or leave out those with gaps."
        return Cost(
            work,
            8 * noise_structure.channel_sets * (12 * count**2 + 6 * stored),
            8 * stored,
            remedy,
        )

    def log_prob(self, covariance: CovarianceOperator, observations: Observations) -> Array:
        if observations.scattered:
            raise UnsuitableSolverError(
                "The components solver has no likelihood where some functions miss a value that "
                'others have. End the kernel in a MaternIntegral, and use solver="auto".'
            )
        job = Job.of(covariance, observations)
        columns = job.values * jnp.sqrt(job.values.shape[1] / job.kept.any(0).sum())
        weight = independent_columns(jax.lax.stop_gradient(columns))
        return self.composite(covariance, observations.noise_variance, columns, weight)

    def composite(
        self, covariance: CovarianceOperator, noise_variance: Array, columns: Array, weight: Array
    ) -> Array:
        """`weight` times the mean log density of the `columns` `(n, k)`."""
        levels, nugget = (
            covariance.plain.separable_factors()[0],
            nugget_of(covariance, noise_variance),
        )
        share = jnp.reshape(weight / columns.shape[1], 1)
        return self.backend.log_density(levels[None], nugget[None], columns[None], share)

    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array:
        """Until there are outputs to learn from, the points are independent."""
        domain, levels = covariance.domain, covariance.plain.separable_factors()[0]
        root = self.backend.root(plus_diagonal(levels, nugget_of(covariance, noise_variance))[None])
        return domain.spread(jnp.tensordot(root[0], normals[:, domain.free], 1))

    def factorise(self, covariance: CovarianceOperator, observations: Observations) -> Factor:
        job = Job.of(covariance, observations)
        return ComponentFactor.of(self.backend, job, observations.scattered or 0)

    def refinement(self, domain: Domain, *others: Domain) -> tuple[int, ...]:
        return (1,) * domain.ndim

    def prediction_size(
        self, covariance: CovarianceOperator, domain: Domain, missing: int | None, joint: bool
    ) -> int:
        count, size = covariance.count, max(covariance.domain.size, domain.size)
        return max(count * (1 + min(missing or 0, size)), 2 * size, joint * MOST_COMPONENTS**2)


def independent_columns(columns: Any) -> Any:
    """How many independent ones the `columns` count as: (Σs)² / Σs², of their singular values."""
    xp = array_module(columns)
    gram = columns @ columns.T if len(columns) < columns.shape[1] else columns.T @ columns
    squares = xp.maximum(xp.linalg.eigvalsh(gram), 0)
    return xp.sqrt(squares).sum() ** 2 / xp.maximum(squares.sum(), 1e-300)
