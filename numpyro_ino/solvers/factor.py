"""What a solver returns: a factorised covariance, which predicts and cross-validates."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

import jax
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.memory import require_memory
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers.predictive import PredictiveCovariance
from numpyro_ino.solvers.problem import Observations


class Moments(NamedTuple):
    """The posterior of the noise-free outputs for `count` new inputs.

    Attributes:
        mean: `(count, *domain.shape, channels)`.
        variance: `(count, *domain.shape)`.
        covariance: Each function's over space, or None unless it was asked for.
    """

    mean: Array
    variance: Array
    covariance: PredictiveCovariance | None = None


class LowRankUpdate(NamedTuple):
    """The posterior for `count` new inputs, as a change of the prior.

    In the factor's `path_basis`, the covariance of two outputs with the features a and b is the
    prior's less aᴴ diag(signs) b.

    Attributes:
        mean: `(count, *domain.shape, channels)`.
        features: `(count, blocks, rank, size)`.
        signs: `(rank,)`.
    """

    mean: Array
    features: Array
    signs: Array


class PathBasis(Pytree):
    """The coordinates in which a path's functions are drawn: independent blocks of `size`."""

    @property
    def normals_per_value(self) -> int:
        """More than one where the coordinates outnumber the values."""
        return 1

    @abstractmethod
    def prior(self, covariance: CovarianceOperator, last: Array) -> Array:
        """The covariance of all the outputs with the `last`-th, `(blocks, n·size, size)`.

        `covariance` has no residual.
        """

    @abstractmethod
    def noise(self, covariance: CovarianceOperator, variance: Array) -> tuple[Array, Array]:
        """What is drawn anew for each function, given the noise's `variance`, which broadcasts.

        Returns:
            The residual's covariance, `(blocks, size, size)`; and the noise's variance in each
            coordinate, which broadcasts against `(blocks, size)`.
        """

    @abstractmethod
    def standard_normal(self, normals: Array) -> Array:
        """Standard coordinates `(blocks, size, c)`, from `(m·normals_per_value, c)`."""

    @abstractmethod
    def at_nodes(self, covariances: Array, coordinates: Array) -> tuple[Array, Array]:
        """The variance and the function, from `(blocks, size, size)` and `(blocks, size, c)`."""


class PathFactor(Pytree):
    """What it takes to draw one operator from the posterior, at inputs on the training domain."""

    @abstractmethod
    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        """The joint posterior for new `inputs`."""

    @abstractmethod
    def path_basis(self, covariance: CovarianceOperator) -> PathBasis:
        """The coordinates of `posterior_update`."""

    @property
    def gap_count(self) -> int:
        """How many standard normal values it takes to draw the gaps of one channel."""
        return 0

    def gap_shift(self, normals: Array) -> Array | None:
        """A draw of the gaps, which `posterior_update` takes as known; or None.

        It is `(blocks, rank, channels)`, from `normals` `(gap_count, channels)`. The update's
        features against it move the mean.
        """
        return None


class Factor(PathFactor):
    """A factorised covariance, with the observations that it conditions on.

    Attributes:
        draws_in_blocks: Whether its `path_basis` holds all the variance of its predictions.
    """

    draws_in_blocks: ClassVar[bool] = True

    @abstractmethod
    def is_positive_definite(self) -> Array:
        """Whether the factorisation succeeded."""

    @abstractmethod
    def predict(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Moments:
        """The outputs on `domain` for new inputs, and if `joint` their covariance over space.

        Args:
            covariance: The training functions', which was factorised.
            inputs: `(count, *input_domain.shape, channels)`.
        """

    @abstractmethod
    def between(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Array:
        """The covariance between the functions that `predict` describes, with their residuals.

        It is at each node, `(count, count, m)`; or if `joint` between all, `(count, m, count, m)`.
        """

    def draw_between(
        self,
        backend: Backend,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        key: Array,
        columns: int,
        sets: int,
    ) -> Array:
        """Draws `(count, *domain.shape, columns)` with the covariance that `between` gives.

        The memory limit counts all `sets` of channels, each of which is drawn by such a call.
        """
        count, order = len(inputs), len(inputs) * domain.size
        require_joint_memory(40 * sets * order**2, count)
        matrix = self.between(covariance, inputs, input_domain, domain, True)
        root = backend.root(matrix.reshape(1, order, order))[0]
        draws = root @ jax.random.normal(key, (order, columns))
        return domain.spread(draws.reshape(count, *domain.shape, -1)[:, domain.free])

    def left_out(
        self,
        covariance: CovarianceOperator,
        observations: Observations,
        groups: Array | None,
        joint: bool,
    ) -> Moments:
        """What `predict` gives at each training input, given only the functions of other groups.

        It holds at every node, observed or not. For functions that are not `present` it is finite,
        and means nothing.

        Args:
            covariance, observations: Those that were factorised.
            groups: Integer labels `(n,)`, which may be traced; None for each function alone.
        """
        return self._leave_out(covariance, observations, groups, joint)[1]

    def loo(self, covariance: CovarianceOperator, observations: Observations) -> Array:
        """The log density of each function's observed values given the other functions, `(n,)`."""
        log_prob = self._leave_out(covariance, observations, None, False)[0]
        assert log_prob is not None
        return log_prob

    @abstractmethod
    def _leave_out(
        self,
        covariance: CovarianceOperator,
        observations: Observations,
        groups: Array | None,
        joint: bool,
    ) -> tuple[Array | None, Moments]:
        """`loo`, which is only read without `groups`, and `left_out`. They share most work."""


def require_joint_memory(size: float, count: int) -> None:
    """Refuse a joint draw of `count` functions, unless `size` bytes fit."""
    require_memory(
        size,
        f"A joint draw of {count:,} functions",
        "Draw fewer at a time; or pass joint=False, which draws each one independently.",
    )
