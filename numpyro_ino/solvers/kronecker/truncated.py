"""The Kronecker solver's route on a truncated mesh, whose cost is linear in the nodes."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.mesh import MeshOperator, as_mesh_operator
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import (
    ABSENT,
    LOG_2PI,
    diagonals,
    is_positive_definite,
    plus_diagonal,
)
from numpyro_ino.solvers.base import Cost
from numpyro_ino.solvers.kronecker.eigenbasis import Pattern, log_density
from numpyro_ino.solvers.kronecker.factor import KroneckerFactor
from numpyro_ino.solvers.kronecker.routes import Route, WholeRoute, by_channel, by_function
from numpyro_ino.solvers.kronecker.subspace import Spectrum, Subspace
from numpyro_ino.solvers.kronecker.truncated_factor import TruncatedFactor
from numpyro_ino.solvers.problem import Observations


@dataclass(frozen=True)
class TruncatedRoute(Route):
    """The eigenbasis of a `Subspace`, and one n × n Cholesky factor for the remainder."""

    def cost(self, covariance: CovarianceOperator, gaps: int) -> Cost:
        count, mesh = covariance.count, as_mesh_operator(covariance).mesh
        rank, size = mesh.eigenpair_count, mesh.eigenpair_count + gaps
        small = WholeRoute.cost_of(count, size, gaps)
        return Cost(
            small.work + 2 * mesh.size * (rank**2 + 3 * count * rank + 2 * count**2),
            small.density_bytes + 8 * mesh.size * (6 * size + 10 * count),
            small.factor_bytes + 8 * (count * mesh.size + count**2 + 2 * size * rank),
            "Use fewer functions or eigenpairs, or leave out the functions with most gaps.",
        )

    def log_prob(self, covariance: CovarianceOperator, observations: Observations) -> Array:
        split = _Split.of(self.backend, as_mesh_operator(covariance), observations)
        remainder, pivots = split.remainder, diagonals(split.root)
        # The sums of products are small, and spare the derivative a pass over the nodes.
        products = jnp.einsum("cix,cjx->ij", remainder, remainder)
        squares = jnp.sum(self.backend.inverse(split.root)[0] * products)
        constant = split.subspace.remainder_size * jnp.sum(2 * jnp.log(pivots) + LOG_2PI)
        white = -0.5 * (squares + len(remainder) * constant)
        total = white + log_density(self.backend, *split.small)
        return jnp.where(is_positive_definite(pivots), total, -jnp.inf)

    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array:
        observations = Observations(normals, noise_variance)
        split = _Split.of(self.backend, as_mesh_operator(covariance), observations)
        coordinates = KroneckerFactor.of(self.backend, *split.small).colour(split.small[-1])
        draws = split.subspace.join(coordinates, split.root[0] @ split.remainder)
        return jnp.moveaxis(draws, 0, -1)

    def factorise(
        self, covariance: CovarianceOperator, observations: Observations
    ) -> TruncatedFactor:
        split = _Split.of(self.backend, as_mesh_operator(covariance), observations)
        small = KroneckerFactor.of(self.backend, *split.small)
        return TruncatedFactor(
            split.subspace, small, split.remainder, split.root, split.white, split.correlation
        )


class _Split(NamedTuple):
    """A problem in its two parts.

    Attributes:
        small: The arguments of `log_density` within the subspace.
        remainder: `(channels, n, m)`.
        root: The Cholesky factor of its covariance between functions, `(1, n, n)`.
        white: The multiple of the identity in B.
        correlation: A.
    """

    subspace: Subspace
    small: tuple[Pattern, Array, Array, Array, Array]
    remainder: Array
    root: Array
    white: Array
    correlation: Spectrum

    @classmethod
    def of(cls, backend: Backend, covariance: MeshOperator, observations: Observations) -> "_Split":
        mesh, gaps = covariance.mesh, observations.scattered or 0
        levels, correlation = covariance.separable_factors()
        a = Spectrum.of_correlation(correlation, mesh)
        b = Spectrum.of(covariance.residual_covariance, len(a.variances))
        b = b._replace(nugget=b.nugget + observations.noise_variance.reshape(()))
        _, kept, present = by_function(observations, mesh)
        subspace = Subspace.of(mesh, len(a.variances), kept, gaps, present)
        coordinates, remainder = subspace.split(by_channel(observations.residuals) * kept)
        pattern = Pattern.of(subspace.kept(kept), gaps, present)
        small = pattern, levels, subspace.restrict(a), subspace.restrict(b), coordinates
        white = b.nugget if present is None else jnp.where(present, b.nugget, ABSENT)
        root = backend.cholesky(plus_diagonal(a.nugget * levels, white)[None])
        return cls(subspace, small, remainder, root, b.nugget, a)
