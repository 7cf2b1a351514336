"""The exact solver for G ⊗ A + I ⊗ B: two eigendecompositions, of order n and m."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.covariance.structure import Separability
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.matrices import keep_only, plus_diagonal
from numpyro_ino.solvers.base import ENTRY_WORK, Cost, Solver
from numpyro_ino.solvers.kronecker.eigenbasis import Eigenbasis, Pattern, log_density
from numpyro_ino.solvers.kronecker.factor import KroneckerFactor
from numpyro_ino.solvers.problem import NoiseStructure, Observations


@dataclass(frozen=True)
class Kronecker(Solver):
    """Exact for a kernel that ends in `MaternIntegral` or `MaternPool`, at n³ + m³ work.

    The residual and the noise, which may vary in space, must be the same for all functions. Points
    that every function misses cost nothing, and k other gaps add a k × k factorisation.

    Examples:
        >>> Kronecker().exact  # for InfiniteNO(..., solver=Kronecker())
        True
    """

    name: ClassVar[str] = "kronecker"

    def obstacle(
        self, covariance: CovarianceOperator, noise_structure: NoiseStructure
    ) -> str | None:
        if covariance.structure.group:
            return 'an equivariant kernel is a sum of Kronecker products. Use solver="auto"'
        if covariance.structure.separability is Separability.GENERAL:
            return (
                f"it needs one last MaternIntegral or MaternPool, and {covariance.kernel} does not "
                'end in one. Move any other branch before it, or use solver="auto"'
            )
        if noise_structure.shape[0] > 1:
            return 'noise differs between functions. Give all the same, or use solver="auto"'
        if noise_structure.vanishes and covariance.residual is None:
            return 'noise is zero. Give it some noise or a residual, or use solver="auto"'
        if noise_structure.scattered is None:
            return (
                "observed is traced, so that the number of missing values is unknown. Compute it "
                "with NumPy, or outside the model"
            )
        return None

    def cost(self, covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Cost:
        count, size, gaps = covariance.count, covariance.domain.size, noise_structure.scattered or 0
        layers = (
            count**2 * covariance.pair_size * (ENTRY_WORK if covariance.structure.costly else 20)
        )
        work = layers + 12 * (count**3 + size**3) + 2 * gaps * count * size**2 + gaps**3 / 3
        peak = (
            14 * (count**2 + size**2) + 5 * gaps * count * size + 8 * count * covariance.pair_size
        )
        return Cost(
            work,
            8 * noise_structure.channel_sets * peak,
            8 * (count**2 + 2 * size**2 + gaps**2 + count * size),
            "Use fewer points, or leave out the functions with most gaps.",
        )

    def log_prob(self, covariance: CovarianceOperator, observations: Observations) -> Array:
        return log_density(self.backend, *_problem(covariance, observations))

    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array:
        factor, domain = (
            self.factorise(covariance, Observations(normals, noise_variance)),
            covariance.domain,
        )
        basis, whitened = factor.eigenbasis, _by_channel(normals * domain.free[..., None])
        # A symmetric root in each factor, which does not depend on the choice of eigenvectors.
        rotation = (
            basis.analysis @ self.backend.cholesky((factor.synthesis @ factor.synthesis.T)[None])[0]
        )
        coordinates = basis.functions.T @ whitened @ rotation.T * jnp.sqrt(basis.variances)
        samples = jnp.moveaxis(basis.functions @ coordinates @ factor.synthesis.T, 0, -1)
        return domain.spread(samples.reshape(normals.shape)[:, domain.free])

    def factorise(
        self, covariance: CovarianceOperator, observations: Observations
    ) -> KroneckerFactor:
        pattern, g, a, b, values = _problem(covariance, observations)
        basis = Eigenbasis.of(self.backend, pattern, g, a, b)
        synthesis = keep_only(b, pattern.nodes) @ basis.analysis.T
        return KroneckerFactor(basis, basis.whiten(values), synthesis)

    def prediction_size(
        self, covariance: CovarianceOperator, domain: Domain, missing: int | None, joint: bool
    ) -> int:
        size = max(covariance.domain.size, domain.size)
        layers = covariance.count * max(covariance.pair_size, size)
        return max(layers, min(missing or 0, covariance.size) * size, joint * size**2)


def _problem(
    covariance: CovarianceOperator, observations: Observations
) -> tuple[Pattern, Array, Array, Array, Array]:
    """What is missing; G, A and B; and the values, `(channels, n, m)`."""
    noise, _, kept = observations.flatten(covariance.domain)
    kept, noise = kept.reshape(covariance.count, -1), noise[: covariance.domain.size]
    own = plus_diagonal(covariance.residual_matrix(), noise)
    values = _by_channel(observations.residuals) * kept
    pattern = Pattern.of(kept, observations.scattered or 0)
    return pattern, *covariance.kronecker_factors(), own, values


def _by_channel(functions: Array) -> Array:
    return jnp.moveaxis(functions.reshape(len(functions), -1, functions.shape[-1]), -1, 0)
