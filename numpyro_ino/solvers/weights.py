"""The exact solver for a linear causal kernel: Bayesian regression on the filter's weights."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.checks import check_count
from numpyro_ino.covariance.causal import CausalOperator, in_windows
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.covariance.tiles import tile_size
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, plus_diagonal, reciprocal
from numpyro_ino.memory import split_evenly
from numpyro_ino.solvers.base import Cost, Solver
from numpyro_ino.solvers.inducing.factor import InducingFactor
from numpyro_ino.solvers.inducing.points import WindowPoints, random_rows
from numpyro_ino.solvers.problem import NoiseStructure, Observations

# Jitter on the weights' covariance, in rounding errors of its trace.
_JITTER = 4


@dataclass(frozen=True)
class Weights(Solver):
    """Exact for a linear kernel with `CausalConv`, in time and memory linear in the samples.

    The weights are the operator's responses to one impulse at each lag of each channel, and to no
    input at all. Any other response is a known sum of those.

    Attributes:
        subset: If given, `log_prob` counts only so many random values. Conditioning uses them all.

    Examples:
        >>> Weights().exact  # for InfiniteNO(..., solver=Weights())
        True
    """

    name: ClassVar[str] = "weights"
    subset: int | None = None

    def __post_init__(self) -> None:
        if self.subset is not None:
            check_count("subset", self.subset)

    @property
    def exact(self) -> bool:
        return self.subset is None

    def obstacle(
        self, covariance: CovarianceOperator, noise_structure: NoiseStructure
    ) -> str | None:
        plain, remedy = covariance.plain, '. Use solver="auto"'
        if not (isinstance(plain, CausalOperator) and plain.has_windows):
            return "it needs a kernel whose only filters are CausalConv of the inputs" + remedy
        if not plain.given.kernel.is_linear:
            return 'the kernel is not linear. Use solver="inducing"'
        if covariance is not plain:
            return "it takes no residual, symmetry or correlated channels" + remedy
        return "it needs some noise" + remedy if noise_structure.vanishes else None

    def cost(self, covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Cost:
        rank, sets = self.rank(covariance), noise_structure.channel_sets
        peak = 16 * sets * rank**2 + 8 * sets * covariance.size + 8 * tile_size()
        remedy = "Give CausalConv fewer lags."
        work = rank**2 * (6 * covariance.size + 4 * rank)
        return Cost(work, 8 * peak, 8 * (3 * rank**2 + covariance.size), remedy)

    def rank(self, covariance: CovarianceOperator) -> int:
        """The number of weights."""
        return covariance.inputs.shape[-1] * in_windows(covariance).lags + 1

    def log_prob(self, covariance: CovarianceOperator, observations: Observations) -> Array:
        noise, residuals, kept = observations.flatten(covariance.domain)
        rows = jnp.arange(len(kept))
        if self.subset is not None:
            rows = random_rows(kept, self.subset, [0])
            kept = jnp.arange(len(rows)) < kept.sum()
            noise, residuals = noise[rows], residuals[rows]
        # A noise that is the same everywhere comes out of the sums, which then need no derivative.
        level = observations.noise_variance.ravel()[0]
        shares = jnp.asarray(covariance.domain.noise_factor).ravel()
        shares = shares[rows % len(shares)]
        shares = shares if observations.noise_variance.size == 1 else noise / level
        precision, points = kept * reciprocal(shares), self._impulses(covariance)
        gram, projected = self._sums(covariance, points, rows, precision, residuals)
        root, backend = points.root[0], self.backend
        inner = backend.cholesky((jnp.eye(len(root)) + root.T @ gram @ root / level)[None])
        explained = backend.solve(inner, (root.T @ projected / level)[None])
        misfit = jnp.sum(precision @ residuals**2) / level - jnp.sum(explained**2)
        constant = jnp.sum(jnp.log(jnp.where(kept, noise, 1)) + LOG_2PI, where=kept)
        constant += 2 * jnp.log(diagonals(inner)).sum()
        value = -0.5 * (misfit + residuals.shape[1] * constant)
        return jnp.where(jnp.isfinite(value), value, -jnp.inf)

    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array:
        """With V = D^(−½) Φ, a root of I + V Vᵀ is I + V (I + chol(I + VᵀV))⁻¹ Vᵀ."""
        noise, flat, free = Observations(normals, noise_variance).flatten(covariance.domain)
        points, rows, backend = self._impulses(covariance), jnp.arange(len(flat)), self.backend
        white, root = jnp.sqrt(noise)[:, None] * flat, points.root[0]
        gram, projected = self._sums(covariance, points, rows, free * reciprocal(noise), white)
        inner = backend.cholesky((jnp.eye(len(root)) + root.T @ gram @ root)[None])
        weights = root @ backend.solve(inner + jnp.eye(len(root)), (root.T @ projected)[None])[0]
        tiles = _tiles(rows, len(root))[0]
        smooth = jax.lax.map(lambda at: _design(covariance, points, at).T @ weights, tiles)
        draws = (white + smooth.reshape(-1, flat.shape[1])[: len(flat)]).reshape(normals.shape)
        return covariance.domain.spread(draws[:, covariance.domain.free])

    def factorise(
        self, covariance: CovarianceOperator, observations: Observations
    ) -> InducingFactor:
        points = self._impulses(covariance)
        return InducingFactor.of(points, covariance, observations, jnp.zeros(()))

    def refinement(self, domain: Domain, *others: Domain) -> tuple[int, ...]:
        return (1,) * domain.ndim

    def prediction_size(
        self, covariance: CovarianceOperator, domain: Domain, missing: int | None, joint: bool
    ) -> int:
        return InducingFactor.prediction_size(covariance, domain, self.rank(covariance), joint)

    def _impulses(self, covariance: CovarianceOperator) -> WindowPoints:
        """Each has its channel's size. The last window is empty."""
        causal, inputs = in_windows(covariance), jax.lax.stop_gradient(covariance.inputs)
        sizes = jnp.sqrt(jnp.mean(inputs.reshape(-1, inputs.shape[-1]) ** 2, 0))
        rank, kernel = self.rank(covariance), causal.on_windows()
        windows = jnp.eye(rank - 1, rank).reshape(len(sizes), causal.lags, rank)
        windows *= jnp.where(sizes > 0, sizes, 1)[:, None, None]
        matrix = kernel.between(*[kernel.filtered(windows)] * 2)
        jitter = _JITTER * jnp.finfo(matrix.dtype).eps * jnp.trace(matrix)
        root = self.backend.root(plus_diagonal(matrix[None], jitter))
        return WindowPoints(self.backend, windows, jnp.ones(rank, bool), root)

    def _sums(
        self,
        covariance: CovarianceOperator,
        points: WindowPoints,
        rows: Array,
        precision: Array,
        values: Array,
    ) -> tuple[Array, Array]:
        """X W Xᵀ and X W `values`, for the design X of some `rows` and their `precision` W."""
        rank = len(points.real)
        places, real = _tiles(jnp.arange(len(rows)), rank)

        @jax.checkpoint
        def one(at: Array, real: Array) -> tuple[Array, Array]:
            design = _design(covariance, points, rows[at])
            weighted = design * (precision[at] * real)
            return weighted @ design.T, weighted @ values[at]

        def add(totals: tuple, tile: tuple) -> tuple[tuple, None]:
            return tuple(map(jnp.add, totals, one(*tile))), None

        start = jnp.zeros((rank, rank)), jnp.zeros((rank, values.shape[1]))
        return jax.lax.scan(add, start, (places, real))[0]


def _design(covariance: CovarianceOperator, points: WindowPoints, rows: Array) -> Array:
    """How much of each impulse's response the outputs at some `rows` hold, `(weights, rows)`."""
    causal = in_windows(covariance)
    index, sizes = causal.locate(rows), points.points.max((1, 2))
    shares = (causal.windows(index) / sizes[:, None, None]).reshape(-1, len(rows))
    return jnp.concatenate([shares, 1 - shares.sum(0, keepdims=True)]) * causal.is_random(index)


def _tiles(rows: Array, rank: int) -> tuple[Array, np.ndarray]:
    """`rows` as `(tiles, size)`, and which of those are no padding."""
    tiles, size = split_evenly(len(rows), max(tile_size() // rank, 4 * rank))
    places = np.arange(tiles * size).reshape(tiles, size)
    return rows[np.minimum(places, len(rows) - 1)], places < len(rows)
