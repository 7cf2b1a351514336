"""Paths on the Kronecker solver where outputs are missing.

Its factor drops the nodes that every function misses, and so has no coordinates for them. A path
therefore draws all the missing values given the rest, and goes on in the basis of complete outputs.
"""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.solvers.base import Solver
from numpyro_ino.solvers.factor import Factor, LowRankUpdate, PathBasis, PathFactor
from numpyro_ino.solvers.problem import Observations


class Completed(PathFactor):
    """`own` is the factor of the `observations`, and `complete` that of outputs with no gaps."""

    solver: Solver = eqx.field(static=True)
    covariance: CovarianceOperator
    observations: Observations
    own: Factor
    complete: Factor

    @classmethod
    def of(
        cls, solver: Solver, covariance: CovarianceOperator, observations: Observations, own: Factor
    ) -> "Completed":
        complete = solver.factorise(covariance, _without_gaps(observations))
        return cls(solver, covariance, observations, own, complete)

    def posterior_update(self, covariance: CovarianceOperator, inputs: Array) -> LowRankUpdate:
        mean = self.own.posterior_update(covariance, inputs).mean
        return self.complete.posterior_update(covariance, inputs)._replace(mean=mean)

    def path_basis(self, covariance: CovarianceOperator) -> PathBasis:
        return self.complete.path_basis(covariance)

    @property
    def gap_count(self) -> int:
        return self.covariance.size

    def gap_shift(self, normals: Array) -> Array:
        """By Matheron's rule: a draw from the prior, less its mean given its observed values."""
        solver, covariance, given = self.solver, self.covariance, self.observations
        domain = covariance.domain

        def colour(normals: Array) -> Array:
            return solver.sample(covariance, given.noise_variance, normals)

        def log_prob(values: Array) -> Array:
            kept = given.flatten(domain)[2].reshape(*values.shape[:-1], 1)
            return solver.log_prob(covariance, replace(given, residuals=values * kept))

        normals = normals.reshape(covariance.count, *domain.shape, -1)
        draw, pull_back = jax.vjp(colour, normals)
        rest = colour(normals + pull_back(jax.grad(log_prob)(draw))[0])
        rest = jnp.where(given.gaps(domain)[..., None], rest, 0)
        factor: Any = solver.factorise(covariance, replace(_without_gaps(given), residuals=rest))
        return factor.whitened


def _without_gaps(observations: Observations) -> Observations:
    return replace(observations, observed=None, missing=0, scattered=0, kept=None)
