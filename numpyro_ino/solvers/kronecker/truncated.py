"""G ⊗ A + I ⊗ B on a truncated mesh, at a cost that is linear in the nodes."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.mesh.mesh import as_mesh
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import (
    ABSENT,
    LOG_2PI,
    diagonals,
    is_positive_definite,
    plus_diagonal,
)
from numpyro_ino.solvers.kronecker.factor import Pattern, Problem, by_function, log_density
from numpyro_ino.solvers.kronecker.subspace import Spectrum, Subspace
from numpyro_ino.solvers.kronecker.truncated_factor import TruncatedFactor
from numpyro_ino.solvers.problem import Observations


class Split(NamedTuple):
    """A `small` problem within a `subspace`, and one n × n Cholesky factor for the remainder.

    Attributes:
        remainder: `(channels, n, m)`.
        root: The Cholesky factor of its covariance between functions, `(1, n, n)`.
        white: The multiple of the identity in B.
        correlation: A.
    """

    backend: Backend
    subspace: Subspace
    small: Problem
    remainder: Array
    root: Array
    white: Array
    correlation: Spectrum

    @classmethod
    def of(
        cls, backend: Backend, covariance: CovarianceOperator, observations: Observations
    ) -> "Split":
        mesh, gaps = as_mesh(covariance.domain), observations.scattered or 0
        levels, correlation = covariance.separable_factors()
        a = Spectrum.of_correlation(correlation, mesh)
        b = Spectrum.of_residual(covariance, len(a.variances))
        b = b._replace(nugget=b.nugget + observations.noise_variance.reshape(()))
        _, kept, present = by_function(observations, mesh)
        subspace = Subspace.of(mesh, len(a.variances), kept, gaps, present)
        coordinates, remainder = subspace.split(jnp.moveaxis(observations.residuals, -1, 0) * kept)
        pattern = Pattern.of(
            np.arange(len(subspace.smooth))[None], subspace.kept(kept), gaps, present
        )
        matrices = levels, subspace.restrict(a), subspace.restrict(b)
        small = Problem(pattern, *matrices, jnp.moveaxis(coordinates, 0, -1))
        white = b.nugget if present is None else jnp.where(present, b.nugget, ABSENT)
        root = backend.cholesky(plus_diagonal(a.nugget * levels, white)[None])
        return cls(backend, subspace, small, remainder, root, b.nugget, a)

    @property
    def coordinates(self) -> Grid:
        """Those of the subspace, as a domain."""
        return Grid(len(self.subspace.smooth))

    def log_density(self) -> Array:
        remainder, pivots = self.remainder, diagonals(self.root)
        # The sums of products are small, and spare the derivative a pass over the nodes.
        products = jnp.einsum("cix,cjx->ij", remainder, remainder)
        squares = jnp.sum(self.backend.inverse(self.root)[0] * products)
        constant = self.subspace.remainder_size * jnp.sum(2 * jnp.log(pivots) + LOG_2PI)
        white = -0.5 * (squares + len(remainder) * constant)
        total = white + log_density(self.coordinates, self.backend, self.small)
        return jnp.where(is_positive_definite(pivots), total, -jnp.inf)

    def sample(self) -> Array:
        """Draws from the prior, with the values as standard normal ones."""
        small = jnp.moveaxis(self.small.sample(self.coordinates, self.backend), -1, 0)
        return jnp.moveaxis(self.subspace.join(small, self.root[0] @ self.remainder), 0, -1)

    def factor(self) -> TruncatedFactor:
        small = self.small.factor(self.coordinates, self.backend)
        return TruncatedFactor(self.subspace, small, *self[3:])
