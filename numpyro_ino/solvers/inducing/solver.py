"""An approximate solver for kernels with one spatial layer, such as `LocalConv`."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from numpyro_ino.checks import check_count
from numpyro_ino.covariance.correlated import NOT_ROTATABLE, Correlated
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.linalg.matrices import plus_diagonal
from numpyro_ino.solvers.base import Cost, Solver
from numpyro_ino.solvers.dense import Dense, Nodes
from numpyro_ino.solvers.factor import Factor
from numpyro_ino.solvers.inducing.coarse import CoarseFactor, Level
from numpyro_ino.solvers.inducing.factor import InducingFactor
from numpyro_ino.solvers.inducing.points import (
    BATCH_FEATURES,
    TILE,
    InducingPoints,
    most_telling,
    random_rows,
)
from numpyro_ino.solvers.problem import NoiseStructure, Observations

# Jitter on the inducing values' covariance, in rounding errors of its trace.
_JITTER = 100


@dataclass(frozen=True)
class Inducing(Solver):
    """Approximate, for kernels whose only spatial layers are convolutions of the inputs.

    `log_prob` is the exact density of a fixed random subset of the observed values. Conditioning
    uses them all, through the operator's values at some random points; what those leave unexplained
    counts as noise. `loo` is exact for that approximation. Drawing from the prior uses `Dense`.

    The points are random, as favouring large residuals predicts worse. With few, the bands widen. A
    causal kernel with filters after its first layer needs the whole covariance, and predicts only
    records of the training length.

    Attributes:
        count: The number of inducing points. With as many as there are outputs, nothing is lost.
        subset: The number of values that `log_prob` counts.
        seed: Chooses both sets.
        coarse_nodes: A larger mesh is coarsened to this many nodes. The layers act on those, the
            values are theirs alone, and predictions are interpolated from them. A mesh with a
            mirror is not coarsened.
        candidates: If it is more than `count`, the points are chosen from so many random ones: in
            turn, the one that the others explain least. Fewer then do as well.

    Examples:
        >>> Inducing(count=1000, subset=500).exact  # for InfiniteNO(..., solver=Inducing(...))
        False
    """

    name: ClassVar[str] = "inducing"
    count: int = 3000
    subset: int = 1500
    seed: int = 0
    coarse_nodes: int = 1200
    candidates: int = 0

    def __post_init__(self) -> None:
        check_count("count", self.count)
        check_count("subset", self.subset)
        check_count("coarse_nodes", self.coarse_nodes)
        check_count("candidates", self.candidates, 0)

    @property
    def exact(self) -> bool:
        return False

    def obstacle(
        self, covariance: CovarianceOperator, noise_structure: NoiseStructure
    ) -> str | None:
        if isinstance(covariance, Correlated):
            return NOT_ROTATABLE
        if covariance.shared:
            return 'a residual has groups. Use solver="auto"'
        if (layer := covariance.structure.without_entries) is None:
            return None
        return (
            f"it cannot evaluate {layer}, as its only spatial layers are convolutions applied "
            'straight to the inputs. Make the later layers pointwise, or use solver="auto"'
        )

    def cost(self, covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Cost:
        points, (images, width) = self._most_points(covariance), covariance.entry_size
        nodes, sets = self._nodes(covariance), noise_structure.channel_sets
        values = covariance.count * nodes
        work = values * points * (3 * points + covariance.terms * images * (2 * width + 100))
        peak = (
            6 * max(images, sets) * points**2
            + 4 * (points + images * TILE) * len(covariance.images) * width
        )
        peak += 3 * min(self.candidates, values) ** 2
        peak += 4 * nodes**2 if covariance.residual else 0
        stored = 2 * min(self.count, values) ** 2
        if isinstance(covariance.domain, Mesh):  # each window covers all the nodes
            work += 2 * values * width * nodes
            peak += 8 * min(BATCH_FEATURES, values * width)
        if self._level(covariance):
            peak += 8 * sets * covariance.size
            stored += 8 * covariance.domain.size
        remedy = "Lower the solver's count and subset, or use a coarser grid."
        return Cost(work, 8 * peak, 8 * stored, remedy)

    def describe(self, covariance: CovarianceOperator) -> str:
        nodes, values = self._nodes(covariance), "all the values"
        points = f"{min(self.count, covariance.count * nodes)} inducing points"
        if self._level(covariance):
            values = f"the values at {nodes} of the {covariance.domain.size} nodes"
            points += ", and are interpolated to the other nodes"
        return (
            f"The inducing solver is approximate: predictions come from {values}, through {points}."
        )

    def _level(self, covariance: CovarianceOperator) -> Level | None:
        """The coarse level, if the domain is a mesh that needs one. It would break a mirror."""
        domain = covariance.domain
        if (
            isinstance(domain, Mesh)
            and domain.size > self.coarse_nodes
            and len(covariance.images) == 1
        ):
            return Level(domain, self.coarse_nodes)
        return None

    def _nodes(self, covariance: CovarianceOperator) -> int:
        """How many the layers act on."""
        return self.coarse_nodes if self._level(covariance) else covariance.domain.size

    def _most_points(self, covariance: CovarianceOperator) -> int:
        """The order of the largest matrix."""
        return min(max(self.count, self.subset), covariance.count * self._nodes(covariance))

    def _choose(self, kept: Array, count: int, stream: int, present: Array | None = None) -> Array:
        # Without LAPACK there is to be no callback, and so a choice among all the rows.
        return random_rows(kept, count, [self.seed, stream], present if self.lapack else None)

    def log_prob(self, covariance: CovarianceOperator, observations: Observations) -> Array:
        if level := self._level(covariance):
            covariance, observations = (
                level.covariance(covariance),
                level.observations(observations),
            )
        noise, _, kept = observations.flatten(covariance.domain)
        points = self._choose(kept, self.subset, 0)
        basis = Nodes(covariance.domain, self.backend, jnp.arange(len(points)) < kept.sum(), points)
        return basis.system(covariance.entries(points), noise).log_density(observations.residuals)

    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array:
        dense = Dense(lapack=self.lapack)
        dense.check(covariance, NoiseStructure(noise_variance.shape))
        return dense.sample(covariance, noise_variance, normals)

    def factorise(self, covariance: CovarianceOperator, observations: Observations) -> Factor:
        if (level := self._level(covariance)) is None:
            return self._factorise(covariance, observations)
        coarse = self._factorise(level.covariance(covariance), level.observations(observations))
        return CoarseFactor.of(level, coarse, observations)

    def _factorise(
        self, covariance: CovarianceOperator, observations: Observations
    ) -> InducingFactor:
        backend = self.backend
        kept = observations.flatten(covariance.domain)[2]
        present = None if observations.present is None else observations.is_present
        points = self._choose(kept, max(self.count, self.candidates), 1, present)
        real, operator = jnp.arange(len(points)) < kept.sum(), covariance.without_residual
        if len(points) > self.count:
            points = points[most_telling(operator.entries(points), real, self.count)]
            real = real[: self.count]
        # Some other values show what the points leave unexplained. One pass serves both.
        both = jnp.concatenate([points, sample := self._choose(kept, TILE // 2, 2, present)])
        cross, variance = operator.entries_against(points, both)(jnp.arange(len(both)))
        matrix = cross[:, : len(points)] * (real[:, None] & real)
        limits, trace = jnp.finfo(matrix.dtype), jnp.sum(operator.magnitudes(points) * real)
        jitter = _JITTER * limits.eps * jnp.maximum(trace, limits.tiny**0.25)
        root = backend.cholesky(plus_diagonal(matrix[None], jitter))
        inducing = InducingPoints.at(backend, operator, points, real, root)
        _, unexplained = inducing.whiten(cross[:, len(points) :], variance[len(points) :])
        drawn = jnp.arange(len(sample)) < observations.is_present.sum() * covariance.domain.size
        typical = jnp.mean(unexplained * kept[sample], where=drawn)
        return InducingFactor.of(inducing, covariance, observations, typical + jitter)

    def refinement(self, domain: Domain, *others: Domain) -> tuple[int, ...]:
        return (1,) * domain.ndim

    def prediction_size(
        self, covariance: CovarianceOperator, domain: Domain, missing: int | None, joint: bool
    ) -> int:
        points, (images, width) = self._most_points(covariance), covariance.entry_size
        if self._level(covariance):
            nodes = self.coarse_nodes
            # Interpolation takes up to 48 coarse nodes for each point.
            sparse = max(covariance.domain.size, domain.size) * (48 if joint else 4)
            return max(nodes * max(points, width, joint * nodes), sparse)
        return images * InducingFactor.prediction_size(
            covariance, domain, max(points, len(covariance.images) * width), joint
        )
