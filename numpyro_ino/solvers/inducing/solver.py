"""An approximate solver for kernels with one spatial layer, such as `LocalConv`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.checks import check_count
from numpyro_ino.covariance.correlated import NOT_ROTATABLE, Correlated
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.linalg.matrices import plus_diagonal
from numpyro_ino.memory import split_evenly
from numpyro_ino.solvers.base import Cost, Solver
from numpyro_ino.solvers.dense import Dense, Nodes
from numpyro_ino.solvers.factor import Factor
from numpyro_ino.solvers.inducing.coarse import CoarseFactor, Level
from numpyro_ino.solvers.inducing.factor import InducingFactor, gram, whiten_noise
from numpyro_ino.solvers.inducing.points import BATCH_FEATURES, InducingPoints
from numpyro_ino.solvers.problem import NoiseStructure, Observations

# Matrix products reach their speed with about this many points at a time.
_TILE = 1024
# Jitter on the inducing values' covariance, in rounding errors of its trace.
_JITTER = 100


@dataclass(frozen=True)
class Inducing(Solver):
    """Approximate, for kernels whose only spatial layers are convolutions of the inputs.

    `log_prob` is the exact density of a fixed random subset of the observed values. Conditioning
    uses them all, through the operator's values at some random points; what those leave unexplained
    counts as noise. `loo` is exact for that approximation. Drawing from the prior uses `Dense`.

    Attributes:
        count: The number of inducing points. With as many as there are outputs, nothing is lost.
        subset: The number of values that `log_prob` counts.
        seed: Chooses both sets.
        coarse_nodes: A larger mesh is coarsened to this many nodes. The layers act on those, the
            values are theirs alone, and predictions are interpolated from them. A mesh with a
            mirror is not coarsened.

    Examples:
        >>> Inducing(count=1000, subset=500).exact  # for InfiniteNO(..., solver=Inducing(...))
        False
    """

    name: ClassVar[str] = "inducing"
    count: int = 3000
    subset: int = 1500
    seed: int = 0
    coarse_nodes: int = 1200

    def __post_init__(self) -> None:
        check_count("count", self.count)
        check_count("subset", self.subset)
        check_count("coarse_nodes", self.coarse_nodes)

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
        peak = 6 * max(images, sets) * points**2 + 4 * (points + images * _TILE) * width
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
        """Random rows, the observed ones first, as if only the functions `present` existed."""
        size = len(kept)

        def shuffled(present: Any) -> np.ndarray:
            rows = np.repeat(np.asarray(present), size // len(present))
            own = np.random.default_rng([self.seed, stream]).permutation(rows.sum())
            return np.r_[np.flatnonzero(~rows), np.flatnonzero(rows)[own]].astype(np.int32)

        if present is None or not self.lapack:  # then no callback, and a choice among all the rows
            order = jnp.asarray(shuffled([True]))
        else:
            shape = jax.ShapeDtypeStruct((size,), np.int32)
            order = jax.pure_callback(shuffled, shape, present, vmap_method="sequential")
        first = jax.lax.optimization_barrier(kept)[order]  # or the compiler searches it, slowly
        return order[jnp.nonzero(first, size=min(count, len(kept)), fill_value=-1)[0]]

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
        noise, residuals, kept = observations.flatten(covariance.domain)
        present = None if observations.present is None else observations.is_present
        points = self._choose(kept, self.count, 1, present)
        real = jnp.arange(len(points)) < kept.sum()
        operator = covariance.without_residual
        matrix = operator.entries(points) * (real[:, None] & real)
        limits, trace = jnp.finfo(matrix.dtype), jnp.sum(operator.magnitudes(points) * real)
        jitter = _JITTER * limits.eps * jnp.maximum(trace, limits.tiny**0.25)
        root = backend.cholesky(plus_diagonal(matrix[None], jitter))
        inducing = InducingPoints(backend, points, real, root)
        sample = self._choose(kept, _TILE // 2, 2, present)
        drawn = jnp.arange(len(sample)) < observations.is_present.sum() * covariance.domain.size
        typical = jnp.mean(inducing.features(covariance, sample)[1] * kept[sample], where=drawn)
        typical += jitter

        def add_tile(totals: tuple, tile: Array, features: Array, unexplained: Array) -> tuple:
            at = jnp.minimum(tile, len(kept) - 1)
            # Weighing by a value's own share alone would ignore all but the inducing points.
            variance = noise[at] + (unexplained + typical) / 2
            both = jnp.concatenate([features.T, residuals[at]], 1)
            both = whiten_noise(backend, covariance, variance, kept[at] & (tile < len(kept)), both)
            features, values = jnp.split(both, [len(points)], 1)
            return (totals[0] + gram(features), totals[1] + features.T @ values), variance

        by_function = covariance.count, covariance.domain.size  # which a residual ties together
        tiles, size = by_function if covariance.residual else split_evenly(len(kept), 2 * _TILE)
        start = jnp.eye(len(points)), jnp.zeros((len(points), residuals.shape[-1]))
        (precision, projected), variance = inducing.scan(
            covariance, add_tile, start, np.arange(tiles * size).reshape(tiles, size)
        )
        factor = backend.cholesky(precision[None])
        whitened = backend.solve(factor, projected[None])[0]
        variance = variance.ravel()[: len(kept)]
        return InducingFactor(inducing, factor, whitened, variance)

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
        matrix = domain.size * (domain.size if joint else covariance.domain.size)
        return images * max(covariance.domain.size * max(points, width), matrix)
