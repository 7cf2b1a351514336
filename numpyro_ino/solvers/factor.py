"""What a solver returns: a factorised covariance, which predicts and cross-validates."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, keep_only
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers.predictive import PredictiveCovariance


class HeldOut(NamedTuple):
    """Each function against its prediction from the others.

    Attributes:
        log_prob: `(n,)`, over its observed values.
        residuals: `(n, *domain.shape, channels)`, the outputs less the prediction; 0 if missing.
        variance: `(n, *domain.shape)`, that of the prediction, with the noise.
    """

    log_prob: Array
    residuals: Array
    variance: Array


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

    @abstractmethod
    def held_out(self, covariance: CovarianceOperator, groups: Array | None = None) -> HeldOut:
        """Leave out each function, or all those that share its label in `groups` `(n,)`.

        With `groups`, only the residuals and the variance are defined.
        """

    @abstractmethod
    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        """The joint posterior for new `inputs` on the training domain, which rollouts need."""

    def basis(self, covariance: CovarianceOperator) -> Basis:
        """The coordinates of `posterior_update`."""
        return Basis(covariance.domain)


def held_out_from_precision(
    backend: Backend, precision: Array, alpha: Array, kept: Array, view: Array | None = None
) -> HeldOut:
    """Leave out blocks, given those of K⁻¹ `(count, b, b)`, K⁻¹r `(count, b, c)` and `kept`.

    With a `view` `(k, b)`, the residuals and variances are those of its products with a block.
    """
    factors = backend.cholesky(keep_only(precision, kept))
    whitened = backend.solve(factors, alpha * kept[..., None])
    constant = 2 * jnp.log(diagonals(factors)).sum(1) - kept.sum(1) * LOG_2PI
    log_prob = (alpha.shape[-1] * constant - jnp.sum(whitened**2, (1, 2))) / 2
    residuals, covariances = backend.solve_adjoint(factors, whitened), backend.inverse(factors)
    if view is None:
        return HeldOut(log_prob, residuals, diagonals(covariances) * kept)
    covariances *= kept[:, None] & kept[..., None]
    return HeldOut(log_prob, view @ residuals, jnp.sum(view @ covariances * view, -1))
