"""The interface to the Kronecker solver's routes, and the one that forms A and B whole."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import plus_diagonal
from numpyro_ino.solvers.base import Cost
from numpyro_ino.solvers.factor import Factor
from numpyro_ino.solvers.kronecker.eigenbasis import Pattern, log_density
from numpyro_ino.solvers.kronecker.factor import KroneckerFactor
from numpyro_ino.solvers.problem import Observations


@dataclass(frozen=True)
class Route(ABC):
    """One way to do the operations of a `Solver` on G ⊗ A + I ⊗ B."""

    backend: Backend

    @abstractmethod
    def cost(self, covariance: CovarianceOperator, gaps: int) -> Cost:
        """That of one channel set with so many scattered `gaps`, without the layers."""

    @abstractmethod
    def log_prob(self, covariance: CovarianceOperator, observations: Observations) -> Array: ...

    @abstractmethod
    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array: ...

    @abstractmethod
    def factorise(self, covariance: CovarianceOperator, observations: Observations) -> Factor: ...


@dataclass(frozen=True)
class WholeRoute(Route):
    """Two eigendecompositions, of order n and m."""

    @staticmethod
    def cost_of(count: int, size: int, gaps: int) -> Cost:
        """`cost`, for `count` functions of `size` values."""
        return Cost(
            12 * (count**3 + size**3) + 2 * gaps * count * size**2 + gaps**3 / 3,
            8 * (14 * (count**2 + size**2) + 5 * gaps * count * size),
            8 * (count**2 + 3 * size**2 + gaps**2 + count * size),
            "Use fewer points, or leave out the functions with most gaps.",
        )

    def cost(self, covariance: CovarianceOperator, gaps: int) -> Cost:
        return self.cost_of(covariance.count, covariance.domain.size, gaps)

    def log_prob(self, covariance: CovarianceOperator, observations: Observations) -> Array:
        return log_density(self.backend, *_problem(covariance, observations))

    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array:
        domain = covariance.domain
        factor = self.factorise(covariance, Observations(normals, noise_variance))
        samples = jnp.moveaxis(factor.colour(by_channel(normals * domain.free[..., None])), 0, -1)
        return domain.spread(samples.reshape(normals.shape)[:, domain.free])

    def factorise(
        self, covariance: CovarianceOperator, observations: Observations
    ) -> KroneckerFactor:
        return KroneckerFactor.of(self.backend, *_problem(covariance, observations))


def _problem(
    covariance: CovarianceOperator, observations: Observations
) -> tuple[Pattern, Array, Array, Array, Array]:
    """What is missing; G, A and B; and the values, `(channels, n, m)`."""
    noise, kept, present = by_function(observations, covariance.domain)
    own = plus_diagonal(covariance.residual_matrix(), noise)
    values = by_channel(observations.residuals) * kept
    pattern = Pattern.of(kept, observations.scattered or 0, present)
    return pattern, *covariance.kronecker_factors(), own, values


def by_function(observations: Observations, domain: Domain) -> tuple[Array, Array, Array | None]:
    """The noise's variance `(m,)`, the values that count `(n, m)`, and any `present` `(n,)`."""
    noise, _, kept = observations.flatten(domain)
    present = None if observations.present is None else observations.present.ravel()
    return noise[: domain.size], kept.reshape(-1, domain.size), present


def by_channel(functions: Array) -> Array:
    """`(channels, n, m)`, from `(n, *domain.shape, channels)`."""
    return jnp.moveaxis(functions.reshape(len(functions), -1, functions.shape[-1]), -1, 0)
