"""An approximate solver for kernels with one spatial layer, such as `LocalConv`."""

import math
from dataclasses import dataclass
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.checks import check_count
from numpyro_ino.grid import Grid
from numpyro_ino.grid.resampling import resample
from numpyro_ino.kernels.entries import Entries, obstacles
from numpyro_ino.kernels.gram import Gram
from numpyro_ino.memory import require_memory, split_evenly
from numpyro_ino.solvers.base import Data, Demands, Factor, HeldOut, Solver, held_out_from_precision
from numpyro_ino.solvers.covariances import Covariance, PointCovariance
from numpyro_ino.solvers.dense import Dense, kept_log_density, observations
from numpyro_ino.solvers.linalg import Algebra, diagonals, plus_diagonal

# Matrix products reach their speed with about this many sites at a time.
_TILE = 1024
# Jitter on the inducing values' covariance, in rounding errors of its trace.
_JITTER = 100


@dataclass(frozen=True)
class Inducing(Solver):
    """Approximate, for kernels whose only spatial layers are convolutions of the inputs.

    `log_prob` is the exact density of a fixed random subset of the observed values. Conditioning
    uses them all, through the operator's values at some random sites; what those leave unexplained
    counts as noise. `loo` is exact for that approximation. Drawing from the prior uses `Dense`.

    Attributes:
        count: The number of inducing sites. With as many as there are outputs, nothing is lost.
        subset: The number of values that `log_prob` counts.
        seed: Chooses both sets.

    Examples:
        >>> Inducing(count=1000, subset=500).exact  # for InfiniteNO(..., solver=Inducing(...))
        False
    """

    name: ClassVar[str] = "inducing"
    exact: ClassVar[bool] = False
    count: int = 3000
    subset: int = 1500
    seed: int = 0

    def __post_init__(self) -> None:
        check_count("count", self.count)
        check_count("subset", self.subset)

    def check(self, gram: Gram, demands: Demands) -> None:
        gram.structure()
        if layers := obstacles(gram.kernel):
            raise ValueError(
                f"The inducing solver cannot evaluate {layers[0]}: its only spatial layers are "
                "convolutions applied straight to the inputs. Make the later layers pointwise, or "
                'use solver="auto".'
            )
        sites, images, width = self._sizes(gram)
        require_memory(
            8
            * (
                6 * max(images, demands.channel_groups) * sites**2
                + 4 * (sites + images * _TILE) * width
            ),
            f"The inducing solver with {sites} sites, on functions of {gram.grid.size} points",
            "Lower its count and subset, or use a coarser grid.",
        )

    def _sizes(self, gram: Gram) -> tuple[int, int, int]:
        """The most sites held at once, each one's mirror images, and the values in a patch."""
        images = 2 ** sum(axis.walled for axis in gram.grid.axes)
        sites = min(max(self.count, self.subset), gram.count * gram.grid.size)
        return sites, images, gram.grid.torus.size * gram.inputs.shape[-1] * images

    def _choose(self, kept: Array, count: int, stream: int) -> Array:
        """Random sites, the observed ones first."""
        order = jnp.asarray(np.random.default_rng([self.seed, stream]).permutation(len(kept)))
        first = jax.lax.optimization_barrier(kept)[order]  # or the compiler searches it, slowly
        return order[jnp.nonzero(first, size=min(count, len(kept)), fill_value=-1)[0]]

    def log_prob(self, gram: Gram, data: Data) -> Array:
        noise, residuals, kept = observations(gram.grid, data)
        sites = self._choose(kept, self.subset, 0)
        matrix = Entries(gram.kernel, gram.inputs, gram.grid).between(sites)
        real = jnp.arange(len(sites)) < kept.sum()
        return kept_log_density(self.algebra, matrix, noise[sites], residuals[sites], real)

    def colour(self, gram: Gram, noise: Array, white: Array) -> Array:
        dense = Dense(lapack=self.lapack)
        dense.check(gram, Demands(noise.shape))
        return dense.colour(gram, noise, white)

    def factorise(self, gram: Gram, data: Data) -> "InducingFactor":
        algebra, entries = self.algebra, Entries(gram.kernel, gram.inputs, gram.grid)
        noise, residuals, kept = observations(gram.grid, data)
        sites = self._choose(kept, self.count, 1)
        real = jnp.arange(len(sites)) < kept.sum()
        matrix = entries.between(sites) * (real[:, None] & real)
        limits = jnp.finfo(matrix.dtype)
        jitter = _JITTER * limits.eps * jnp.maximum(jnp.trace(matrix), limits.tiny**0.25)
        root = algebra.cholesky(plus_diagonal(matrix[None], jitter))
        basis = Basis(algebra, sites, real, root)
        sample = self._choose(kept, _TILE // 2, 2)
        typical = jnp.mean(basis.features(entries, sample)[1] * kept[sample]) + jitter

        def add_tile(totals: tuple, tile: Array) -> tuple[tuple, Array]:
            at = jnp.minimum(tile, len(kept) - 1)
            features, unexplained = basis.features(entries, at)
            # Weighing by a site's own share alone would all but ignore those that are not inducing.
            variance = noise[at] + (unexplained + typical) / 2
            weights = (kept[at] & (tile < len(kept))) / jnp.sqrt(variance)
            features = features * weights
            precision = totals[0] + features @ features.T
            return (precision, totals[1] + features @ (residuals[at] * weights[:, None])), variance

        tiles, size = split_evenly(len(kept), 2 * _TILE)
        start = jnp.eye(len(sites)), jnp.zeros((len(sites), residuals.shape[-1]))
        (precision, projected), variance = jax.lax.scan(
            add_tile, start, jnp.arange(tiles * size).reshape(tiles, size)
        )
        factor = algebra.cholesky(precision[None])
        whitened = algebra.solve(factor, projected[None])[0]
        return InducingFactor(
            basis, factor, whitened, residuals, variance.ravel()[: len(kept)], kept
        )

    def refinement(self, grid: Grid, *others: Grid) -> tuple[int, ...]:
        return (1,) * grid.ndim

    def work(self, gram: Gram, missing: int | None) -> float:
        sites, images, width = self._sizes(gram)
        return gram.count * gram.grid.size * sites * (3 * sites + images * (2 * width + 100))

    def factor_bytes(self, gram: Gram, missing: int | None) -> int:
        return 16 * min(self.count, gram.count * gram.grid.size) ** 2

    def entries_per_prediction(
        self, gram: Gram, grid: Grid, missing: int | None, joint: bool
    ) -> int:
        sites, images, width = self._sizes(gram)
        matrix = grid.size * (grid.size if joint else gram.grid.size)
        return images * max(gram.grid.size * max(sites, width), matrix)


class Basis(eqx.Module):
    """The inducing sites, which of them are not padding, and their covariance's factor."""

    algebra: Algebra = eqx.field(static=True)
    sites: Array
    real: Array
    root: Array

    def features(self, entries: Entries, at: Array) -> tuple[Array, Array]:
        """Whitened features `(sites, len(at))`, and the variance that they leave unexplained."""
        cross = entries.between(self.sites, at) * self.real[:, None]
        features = self.algebra.solve(self.root, cross[None])[0]
        return features, jnp.maximum(entries.variance(at) - jnp.sum(features**2, 0), 0)


class InducingFactor(Factor):
    """A linear model on the basis: the factor of its weights' precision, and their whitened mean.

    `residuals`, `noise` (a variance) and `kept` have an entry for each training value.
    """

    basis: Basis
    factor: Array
    whitened: Array
    residuals: Array
    noise: Array
    kept: Array

    def is_regular(self) -> Array:
        return jnp.isfinite(diagonals(self.factor)).all()

    def predict(
        self, gram: Gram, inputs: Array, input_grid: Grid, grid: Grid, joint: bool
    ) -> tuple[Array, Array, Covariance | None]:
        """The operator acts on the training grid: other inputs and outputs are interpolated."""
        own, count, algebra = gram.grid, len(inputs), self.basis.algebra
        entries, at = _with_new(gram, resample(inputs, input_grid, own))
        features, unexplained = self.basis.features(entries, at)
        uncertain = algebra.solve(self.factor, features[None])[0]

        def on_grid(values: Array) -> Array:
            """`(count, *grid.shape, k)` from `(count, own.size, k)`; 0 on Dirichlet walls."""
            values = resample(values.reshape(count, *own.shape, -1), own, grid)
            return values * (grid.noise_factor > 0)[..., None]

        mean = on_grid(uncertain.T @ self.whitened)
        if not joint and all(map(np.array_equal, grid.coordinates, own.coordinates)):
            return mean, on_grid(unexplained + jnp.sum(uncertain**2, 0))[..., 0], None
        prior = jax.vmap(entries.between)(at.reshape(count, -1))
        sides = (side.reshape(-1, count, own.size) for side in (uncertain, features))
        added, taken = (jnp.einsum("kjx,kjy->jxy", side, side) for side in sides)
        matrices = prior + added - taken
        if not joint:
            weights = on_grid(jnp.tile(jnp.eye(own.size), (count, 1, 1)))
            return mean, jnp.maximum(jnp.sum(weights * on_grid(matrices), -1), 0), None
        for _ in range(2):
            matrices = on_grid(matrices).reshape(count, grid.size, -1).mT
        variance = jnp.maximum(diagonals(matrices), 0).reshape(count, *grid.shape)
        return mean, variance, PointCovariance(grid, algebra, matrices, prior.max())

    def explain(self, gram: Gram, inputs: Array) -> tuple[Array, Array, Array]:
        features = self.basis.features(*_with_new(gram, inputs))[0]
        uncertain = self.basis.algebra.solve(self.factor, features[None])[0]
        mean = (uncertain.T @ self.whitened).reshape(*inputs.shape[:-1], -1)
        both = jnp.concatenate([features, uncertain]).reshape(1, -1, len(inputs), gram.grid.size)
        return mean, jnp.moveaxis(both, 2, 0), jnp.repeat(jnp.array([1.0, -1.0]), len(features))

    def prior_blocks(self, gram: Gram, last: Array) -> Array:
        sites = jnp.arange(gram.count * gram.grid.size).reshape(gram.count, -1)
        return Entries(gram.kernel, gram.inputs, gram.grid).between(sites.ravel(), sites[last])[
            None
        ]

    def held_out(self, gram: Gram, groups: Array | None = None) -> HeldOut:
        """It leaves out single functions only."""
        algebra, entries = self.basis.algebra, Entries(gram.kernel, gram.inputs, gram.grid)
        shape = gram.inputs.shape[:-1]
        require_memory(
            32 * gram.grid.size**2,
            f"Leaving out a function of {gram.grid.size} points with the inducing solver",
            "Use a coarser grid, or a stationary kernel.",
        )

        def one(at: Array) -> HeldOut:
            features = algebra.solve(self.factor, self.basis.features(entries, at)[0][None])[0]
            weights = 1 / self.noise[at]
            alpha = weights[:, None] * (self.residuals[at] - features.T @ self.whitened)
            precision = jnp.diag(weights) - (features * weights).T @ (features * weights)
            return held_out_from_precision(
                algebra, precision[None], alpha[None], self.kept[at][None]
            )

        assert groups is None
        result = jax.lax.map(one, jnp.arange(math.prod(shape)).reshape(gram.count, -1))
        return HeldOut(
            result.log_prob[:, 0],
            result.residuals.reshape(*shape, -1),
            result.variance.reshape(shape),
        )


def _with_new(gram: Gram, inputs: Array) -> tuple[Entries, Array]:
    """The entries among the training and new functions, and the sites of the new ones."""
    both, size = jnp.concatenate([gram.inputs, inputs]), gram.grid.size
    return Entries(gram.kernel, both, gram.grid), jnp.arange(gram.count * size, len(both) * size)
