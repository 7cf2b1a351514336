"""What a solver returns: a factorised covariance, which predicts and cross-validates."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.matrices import diagonals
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

    In the factor's `basis`, the covariance of two outputs with the features a and b is the prior's
    less aᴴ diag(signs) b.

    Attributes:
        mean: `(count, *domain.shape, channels)`.
        features: `(count, blocks, rank, size)`.
        signs: `(rank,)`.
    """

    mean: Array
    features: Array
    signs: Array


@dataclass(frozen=True)
class Basis:
    """The coordinates of one function: `blocks` independent sets of `size`. Here, its nodes."""

    domain: Domain

    def prior(self, covariance: CovarianceOperator, last: Array) -> Array:
        """The covariance of all the outputs with the `last`-th, `(blocks, n·size, size)`.

        `covariance` has no residual.
        """
        if covariance.structure.without_entries is None:
            rows = jnp.arange(covariance.size).reshape(covariance.count, -1)
            return covariance.entries(rows.ravel(), rows[last])[None]
        return covariance.matrix(covariance.inputs[last][None]).reshape(1, -1, self.domain.size)

    def noise(self, covariance: CovarianceOperator, variance: Array) -> tuple[Array, Array]:
        """What is drawn anew for each function, given the noise's `variance`, which broadcasts.

        Returns:
            The residual's covariance, `(blocks, size, size)`; and the noise's variance in each
            coordinate, which broadcasts against `(blocks, size)`.
        """
        return covariance.residual_matrix()[None], (variance * self.domain.noise_factor).ravel()

    def standard_normal(self, normals: Array) -> Array:
        """Standard coordinates `(blocks, size, channels)`, from normals `(*shape, channels)`."""
        return normals.reshape(1, self.domain.size, -1)

    def at_nodes(self, covariances: Array, coordinates: Array) -> tuple[Array, Array]:
        """The variance and the function, from `(blocks, size, size)` and `(blocks, size, c)`."""
        shape, variance = self.domain.shape, jnp.maximum(diagonals(covariances), 0)
        return variance.reshape(shape), coordinates.reshape(*shape, -1)


class Factor(Pytree):
    """A factorised covariance, with the observations that it conditions on."""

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

    @abstractmethod
    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        """The joint posterior for new `inputs` on the training domain, which rollouts need."""

    def basis(self, covariance: CovarianceOperator) -> Basis:
        """The coordinates of `posterior_update`."""
        return Basis(covariance.domain)
