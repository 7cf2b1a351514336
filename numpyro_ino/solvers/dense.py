"""The exact solver for any kernel: one block, of the observed values themselves."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.correlated import ROTATABLE, Correlated
from numpyro_ino.covariance.operator import ENTRY_WORK, CovarianceOperator, CrossCovariance
from numpyro_ino.covariance.tiles import tile_size
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, keep_only, plus_diagonal
from numpyro_ino.solvers.base import Cost, Solver
from numpyro_ino.solvers.blocks.basis import Basis, View, squares
from numpyro_ino.solvers.blocks.factor import BlockFactor
from numpyro_ino.solvers.blocks.held_out import Removal
from numpyro_ino.solvers.blocks.system import System
from numpyro_ino.solvers.factor import Moments
from numpyro_ino.solvers.leaving_out import from_free_nodes
from numpyro_ino.solvers.problem import NoiseStructure, Observations

# With at most this share of the values, picking their rows halves the work. Others are masked.
_WORTH_PICKING = 0.8


@dataclass(frozen=True)
class Dense(Solver):
    """Exact for every kernel and noise, at the cube of the number of observed values.

    Examples:
        >>> Dense().exact  # for InfiniteNO(..., solver=Dense())
        True
    """

    name: ClassVar[str] = "dense"

    def cost(self, covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Cost:
        structure, order, count = covariance.structure, covariance.size, covariance.count
        remedy = "Use fewer functions or points, "
        if isinstance(covariance, Correlated):
            remedy += f"or channels that can be rotated apart: {ROTATABLE}."
        elif structure.stationary:
            remedy += "or the spectral solver, which needs noise that does not vary in space."
        else:
            remedy += 'solver="inducing", ' * (structure.without_entries is None)
            remedy += (
                f"or a kernel without {structure.cause} on the inputs, which allows the spectral "
                "solver."
            )
        work: float = (
            ENTRY_WORK
            * covariance.terms
            * count**2
            * max(covariance.pair_size, covariance.domain.size**2)
        )
        values: float = min(covariance.terms, 3) * order**2 + 8 * count * covariance.pair_size
        if picked := _picked(covariance, noise_structure.kept):
            order, (work, values, _) = picked, covariance.among(picked)
        peak = 8 * (values + 2 * noise_structure.channel_sets * order**2)
        return Cost(work + order**3 / 3, peak, 8 * order**2, remedy)

    def log_prob(self, covariance: CovarianceOperator, observations: Observations) -> Array:
        return self.system(covariance, observations).log_density(observations.residuals)

    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array:
        return self.system(covariance, Observations(normals, noise_variance)).sample(normals)

    def factorise(
        self, covariance: CovarianceOperator, observations: Observations
    ) -> "DenseFactor":
        system = self.system(covariance, observations)
        return DenseFactor.of(system.basis, system.factors(), observations.residuals, None)

    def system(self, covariance: CovarianceOperator, observations: Observations) -> System:
        """K + noise among the values that count."""
        domain, (noise, _, kept) = covariance.domain, observations.flatten(covariance.domain)
        if picked := _picked(covariance, observations.kept):
            kept = jax.lax.optimization_barrier(kept)  # or the compiler searches it, slowly
            rows = jnp.nonzero(kept, size=picked)[0]
            basis = Nodes(domain, self.backend, jnp.arange(picked) < kept.sum(), rows)
            return basis.system(covariance.among(picked).evaluate(rows), noise)
        masked = observations.observed is not None or observations.present is not None
        basis = Nodes(domain, self.backend, kept if masked or not domain.free.all() else None)
        return basis.system(covariance.matrix().reshape(covariance.size, -1), noise)


def _picked(covariance: CovarianceOperator, kept: int | None) -> int | None:
    """How many rows to pick for the values that are `kept`; or None, to keep all the rows."""
    return max(kept, 1) if kept is not None and kept <= _WORTH_PICKING * covariance.size else None


class Nodes(Basis):
    """One block, whose coordinates are the values at the nodes.

    Attributes:
        factors: For each row, what it is multiplied by: 0 for padding. None if all are 1.
        rows: The flat index of each row among the training values; or None, for all in turn.
    """

    factors: Array | None = None
    rows: Array | None = None

    @property
    def size(self) -> int:
        return self.domain.size

    @property
    def weights(self) -> np.ndarray:
        return np.ones(1)

    @property
    def padding(self) -> np.ndarray:
        return ~self.domain.free.reshape(1, -1)

    @property
    def complete(self) -> "Nodes":
        return Nodes(self.domain, self.backend)

    def system(self, matrix: Array, noise: Array) -> System:
        """From the covariance of its rows, and the `noise` of all the values as a variance."""
        noise = noise if self.rows is None else noise[self.rows]
        if (kept := self.factors) is None:
            return System(self, matrix[None], noise, jnp.zeros(1, bool))
        typical = jax.lax.stop_gradient(jnp.mean(diagonals(matrix) + noise))
        matrix = jnp.where(kept[:, None] & kept, matrix, 0)
        return System(self, matrix[None], jnp.where(kept, noise, typical), ~kept)

    def analyse(self, functions: Array) -> Array:
        return self._select(functions.reshape(-1, functions.shape[-1]))[None]

    def white(self, normals: Array) -> Array:
        return self.analyse(normals)

    def values(self, coordinates: Array) -> Array:
        return coordinates.reshape(-1, *self.domain.shape, coordinates.shape[-1])

    def synthesise(self, coordinates: Array) -> Array:
        return self.domain.spread(self.values(coordinates)[:, self.domain.free])

    def variance(self, covariances: Array) -> Array:
        return diagonals(covariances).reshape(-1, *self.domain.shape)

    def matrices(self, covariances: Array) -> Array:
        return covariances[0]

    def explained(self, features: Array) -> Array:
        return jnp.sum(features**2, 1).reshape(-1, *self.domain.shape)

    def between(self, left: Array, right: Array, joint: bool) -> Array:
        return jnp.einsum("rix,rjy->ixjy" if joint else "rix,rjx->ijx", left[0], right[0])

    def training(self, covariance: CovarianceOperator) -> Array:
        return self._select(self._select(covariance.matrix().reshape(covariance.size, -1)).T)[None]

    def view(self, covariance: CovarianceOperator, cross: CrossCovariance) -> View:
        whole = cross.matrix() + covariance.residuals_across(cross.domain)
        between = self._select(whole.reshape(covariance.size, -1))
        waves = Nodes(cross.domain, self.backend)
        return View(between.reshape(1, len(between), cross.count, -1), waves)

    def prior(self, covariance: CovarianceOperator, last: Array) -> Array:
        if covariance.structure.without_entries is None:
            rows = jnp.arange(covariance.size).reshape(covariance.count, -1)
            return covariance.entries(rows.ravel(), rows[last])[None]
        return covariance.matrix(covariance.inputs[last][None]).reshape(1, -1, self.size)

    def noise(self, covariance: CovarianceOperator, variance: Array) -> tuple[Array, Array]:
        return covariance.residual_matrix()[None], (variance * self.domain.noise_factor).ravel()

    def _select(self, values: Array) -> Array:
        values = values if self.rows is None else values[self.rows]
        return values if self.factors is None else values * self.factors[:, None]


class DenseFactor(BlockFactor):
    """It has no `Gaps`: their rows are dropped."""

    def _leave_out(
        self,
        covariance: CovarianceOperator,
        observations: Observations,
        groups: Array | None,
        joint: bool,
    ) -> tuple[Array | None, Moments]:
        domain, backend, count = covariance.domain, self.basis.backend, covariance.count
        if observations.observed is not None:
            return self._with_gaps(covariance, groups, joint)
        present, noise = observations.is_present, observations.flatten(domain)[0].reshape(count, -1)
        log_prob, explained = self.held_out(present, groups).complete(self.map_slopes)
        matrices = plus_diagonal(explained.change[0], -noise) * present[:, None, None]
        parts = explained.mean[0], diagonals(matrices), matrices if joint else None
        return log_prob, from_free_nodes(domain, backend, *parts)

    def _with_gaps(
        self, covariance: CovarianceOperator, groups: Array | None, joint: bool
    ) -> tuple[Array, Moments]:
        """The functions differ in their rows, so the targets are their outputs, a few at a time."""
        basis, domain, count = self.basis, covariance.domain, covariance.count
        assert isinstance(basis, Nodes)
        assert basis.factors is not None
        backend, labels = (
            basis.backend,
            jnp.arange(count) if groups is None else jnp.asarray(groups),
        )
        owner = (jnp.arange(covariance.size) if basis.rows is None else basis.rows) // domain.size
        by_row, alpha = labels[owner], self.factors.solve_adjoint(self.whitened)
        precision = self.factors.inverse() * (by_row[:, None] == by_row)
        root = backend.cholesky(keep_only(precision, basis.factors))
        errors = backend.solve(root, alpha)

        def one(item: tuple[Array, Array, list[Array]]) -> tuple:
            cross = covariance.cross(item[0][None], covariance.inputs_on, domain)
            own = covariance.for_new(jnp.array([item[2]]))
            mean, features, *_ = self.explain(basis.view(own, cross).between)
            assert features is not None
            slopes = self.factors.solve_adjoint(features[:, :, 0]) * (by_row == item[1])[:, None]
            moved, gained, *_ = Removal.by(backend, root, errors, slopes, domain.size)
            matrix = cross.prior_matrices()[0] + (gained - squares(features))[0, 0]
            matrix += covariance.residual_matrix()
            return (mean - moved)[0, 0], diagonals(matrix), matrix if joint else None

        batch = max(1, tile_size() // (covariance.terms * covariance.size * domain.size))
        items = jnp.asarray(covariance.inputs), labels, [x.groups for x in covariance.shared]
        parts = jax.lax.map(one, items, batch_size=batch)
        terms = (jnp.log(diagonals(root))[..., None] - (errors**2 + LOG_2PI) / 2)[0].sum(1)
        log_prob = jax.ops.segment_sum(terms * basis.factors, owner, count)
        return log_prob, from_free_nodes(domain, backend, *parts)
