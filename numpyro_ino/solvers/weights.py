"""The exact solver for a linear causal kernel: Bayesian regression on the filter's weights."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.causal import CausalOperator, in_windows
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.covariance.tiles import tile_size
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, plus_diagonal, reciprocal
from numpyro_ino.memory import split_evenly
from numpyro_ino.solvers.base import Cost, Solver
from numpyro_ino.solvers.inducing.factor import InducingFactor
from numpyro_ino.solvers.inducing.points import WindowPoints
from numpyro_ino.solvers.problem import NoiseStructure, Observations

# Jitter on the weights' covariance, in rounding errors of its trace.
_JITTER = 4


class Statistics(NamedTuple):
    """For the design X, the residuals r of each channel, and their relative precision W.

    Attributes:
        root, projected: S, a Cholesky factor of X W Xᵀ; and S⁻¹ X W r. They stand for X and r.
        unexplained: rᵀ W r, less the squares of `projected`.
        logarithms, values: The sum of −log W over the values that count, and their number.
    """

    root: Array
    projected: Array
    unexplained: Array
    logarithms: Array
    values: Array


@dataclass(frozen=True)
class Weights(Solver):
    """Exact for a linear kernel with `CausalConv`, in time and memory linear in the samples.

    The weights are the operator's responses to one impulse at each lag of each channel, and to no
    input at all. Any other response is a known sum of those.

    Examples:
        >>> Weights().exact  # for InfiniteNO(..., solver=Weights())
        True
    """

    name: ClassVar[str] = "weights"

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
        level = observations.noise_variance.ravel()[0]
        return self.densities(covariance, self.statistics(covariance, observations), level).sum()

    def statistics(self, covariance: CovarianceOperator, observations: Observations) -> Statistics:
        """All that the density needs of the data. No hyperparameter of the kernel changes them."""
        # A noise that is the same everywhere comes out of the sums, which then need no derivative.
        variance = observations.noise_variance
        shares = np.ones(variance.shape) if variance.size == 1 else variance / variance.ravel()[0]
        relative = replace(observations, noise_variance=jnp.asarray(shares))
        noise, residuals, kept = relative.flatten(covariance.domain)
        precision, rows = kept * reciprocal(noise), jnp.arange(len(kept))
        gram, sums = self._sums(covariance, rows, precision, residuals)
        root = self.backend.root(gram[None])
        projected = self.backend.solve(root, sums[None])[0]
        unexplained = precision @ residuals**2 - jnp.sum(projected**2, 0)
        logarithms = jnp.log(jnp.where(kept, noise, 1)).sum()
        return Statistics(root[0], projected, unexplained, logarithms, kept.sum())

    def densities(self, covariance: CovarianceOperator, data: Statistics, level: Array) -> Array:
        """Each channel's log density, where the first value's noise has the variance `level`.

        It takes no root of the weights' covariance: a smooth filter's has no usable derivative.
        """
        matrix = _less_the_last(_less_the_last(_impulses(covariance)[1]).T)
        inner = jnp.eye(len(matrix)) + data.root.T @ matrix @ data.root / level
        factor = self.backend.cholesky(inner[None])
        whitened = self.backend.solve(factor, data.projected[None])[0]
        misfit = (data.unexplained + jnp.sum(whitened**2, 0)) / level
        constant = data.logarithms + data.values * (jnp.log(level) + LOG_2PI)
        values = -0.5 * (misfit + constant) - jnp.log(diagonals(factor)).sum()
        return jnp.where(jnp.isfinite(values), values, -jnp.inf)

    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array:
        """With V = D^(−½) Φ, a root of I + V Vᵀ is I + V (I + chol(I + VᵀV))⁻¹ Vᵀ."""
        noise, flat, free = Observations(normals, noise_variance).flatten(covariance.domain)
        points, rows, backend = self._points(covariance), jnp.arange(len(flat)), self.backend
        white, root = jnp.sqrt(noise)[:, None] * flat, _less_the_last(points.root[0])
        gram, projected = self._sums(covariance, rows, free * reciprocal(noise), white)
        inner = backend.cholesky((jnp.eye(len(root)) + root.T @ gram @ root)[None])
        weights = root @ backend.solve(inner + jnp.eye(len(root)), (root.T @ projected)[None])[0]
        tiles = _tiles(rows, len(root))[0]
        smooth = jax.lax.map(lambda at: _design(covariance, at).T @ weights, tiles)
        draws = (white + smooth.reshape(-1, flat.shape[1])[: len(flat)]).reshape(normals.shape)
        return covariance.domain.spread(draws[:, covariance.domain.free])

    def factorise(
        self, covariance: CovarianceOperator, observations: Observations
    ) -> InducingFactor:
        points = self._points(covariance)
        return InducingFactor.of(points, covariance, observations, jnp.zeros(()))

    def refinement(self, domain: Domain, *others: Domain) -> tuple[int, ...]:
        return (1,) * domain.ndim

    def prediction_size(
        self, covariance: CovarianceOperator, domain: Domain, missing: int | None, joint: bool
    ) -> int:
        return InducingFactor.prediction_size(covariance, domain, self.rank(covariance), joint)

    def _points(self, covariance: CovarianceOperator) -> WindowPoints:
        windows, matrix = _impulses(covariance)
        jitter = _JITTER * jnp.finfo(matrix.dtype).eps * jnp.trace(matrix)
        root = self.backend.root(plus_diagonal(matrix[None], jitter))
        return WindowPoints(self.backend, windows, jnp.ones(len(matrix), bool), root)

    def _sums(
        self, covariance: CovarianceOperator, rows: Array, precision: Array, values: Array
    ) -> tuple[Array, Array]:
        """X W Xᵀ and X W `values`, for the design X of some `rows` and their `precision` W."""
        rank = self.rank(covariance)
        places, real = _tiles(jnp.arange(len(rows)), rank)

        @jax.checkpoint
        def one(at: Array, real: Array) -> tuple[Array, Array]:
            design = _design(covariance, rows[at])
            weighted = design * (precision[at] * real)
            return weighted @ design.T, weighted @ values[at]

        def add(totals: tuple, tile: tuple) -> tuple[tuple, None]:
            return tuple(map(jnp.add, totals, one(*tile))), None

        start = jnp.zeros((rank, rank)), jnp.zeros((rank, values.shape[1]))
        return jax.lax.scan(add, start, (places, real))[0]


def _sizes(covariance: CovarianceOperator) -> Array:
    """Each channel's impulse has its root mean square."""
    inputs = jax.lax.stop_gradient(covariance.inputs)
    sizes = jnp.sqrt(jnp.mean(inputs.reshape(-1, inputs.shape[-1]) ** 2, 0))
    return jnp.where(sizes > 0, sizes, 1)


def _impulses(covariance: CovarianceOperator) -> tuple[Array, Array]:
    """A window for each impulse, and last an empty one; and the covariance of their responses."""
    causal, sizes = in_windows(covariance), _sizes(covariance)
    count, kernel = len(sizes) * causal.lags, causal.on_windows()
    windows = jnp.eye(count, count + 1).reshape(len(sizes), causal.lags, -1) * sizes[:, None, None]
    return windows, kernel.between(*[kernel.filtered(windows)] * 2)


def _less_the_last(responses: Array) -> Array:
    """The weights: each impulse's row less that of the empty window, and then that row."""
    return responses.at[:-1].add(-responses[-1])


def _design(covariance: CovarianceOperator, rows: Array) -> Array:
    """How much of each weight the outputs at some `rows` hold, `(weights, rows)`."""
    causal = in_windows(covariance)
    index = causal.locate(rows)
    shares = (causal.windows(index) / _sizes(covariance)[:, None, None]).reshape(-1, len(rows))
    return jnp.concatenate([shares, jnp.ones((1, len(rows)))]) * causal.is_random(index)


def _tiles(rows: Array, rank: int) -> tuple[Array, np.ndarray]:
    """`rows` as `(tiles, size)`, and which of those are no padding."""
    tiles, size = split_evenly(len(rows), max(tile_size() // rank, 4 * rank))
    places = np.arange(tiles * size).reshape(tiles, size)
    return rows[np.minimum(places, len(rows) - 1)], places < len(rows)
