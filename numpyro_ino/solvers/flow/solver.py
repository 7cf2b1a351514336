"""The outputs of infinitely wide operators after gradient flow, over their initial weights.

With Θ = V diag(λ) Vᴴ, training adds Wᴴ Vᴴ (y − u₀) to the untrained outputs at new inputs, where
W = diag((1 − exp(−λt)) / λ) Vᴴ Θ*. Those outputs and u₀ are jointly Gaussian under the prior K.
"""

from dataclasses import dataclass
from typing import ClassVar, NoReturn

import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.matrices import adjoint
from numpyro_ino.solvers.base import ENTRY_WORK, Cost, Solver
from numpyro_ino.solvers.factor import Factor, Moments
from numpyro_ino.solvers.flow.blocks import Blocks, smallest_blocks
from numpyro_ino.solvers.problem import NoiseStructure, Observations


def _no_posterior(*_: object, **__: object) -> NoReturn:
    raise TypeError("Gradient flow is no posterior, and only predicts. Use InfiniteNO.")


@dataclass(frozen=True)
class Flow(Solver):
    """In place of conditioning on the outputs, it trains on them until convergence."""

    name: ClassVar[str] = "gradient flow"
    log_prob = sample = _no_posterior

    def cost(self, covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Cost:
        blocks, size = smallest_blocks(covariance).sizes(covariance)
        order, layers = covariance.count * size, covariance.terms * covariance.pair_size
        entries = blocks * order**2
        return Cost(
            2 * ENTRY_WORK * covariance.count**2 * layers + 15 * entries * order,
            8 * (6 * noise_structure.channel_sets * entries + 12 * covariance.count * layers),
            16 * entries,
            "Use fewer functions or points" + (", or a stationary kernel." if blocks == 1 else "."),
        )

    def prediction_size(
        self, covariance: CovarianceOperator, domain: Domain, missing: int | None, joint: bool
    ) -> int:
        blocks, size = smallest_blocks(covariance).sizes(covariance)
        each = max(covariance.terms * covariance.pair_size, blocks * size**2)
        return max(2 * covariance.count * each, joint * domain.size**2)

    def factorise(self, covariance: CovarianceOperator, observations: Observations) -> "FlowFactor":
        blocks = smallest_blocks(covariance).of(covariance)
        rates, vectors = jnp.linalg.eigh(blocks.training(covariance.tangent))
        # Below this the eigenvalues are rounding errors, and nothing is learnt in their directions.
        floor = float(jnp.finfo(rates.dtype).eps) ** 0.75 * rates.max()
        return FlowFactor(
            blocks,
            jnp.where(rates <= floor, 0, rates),
            vectors,
            adjoint(vectors) @ blocks.training(covariance) @ vectors,
            adjoint(vectors) @ blocks.analyse(observations.residuals),
            jnp.array(jnp.inf, rates.dtype),
        )


class FlowFactor(Factor):
    """The eigendecomposition of each block of Θ, which serves every `time`.

    Attributes:
        rates, vectors: λ `(blocks, order)`, and V.
        prior, outputs: K and y, in the eigenvectors.
    """

    blocks: Blocks
    rates: Array
    vectors: Array
    prior: Array
    outputs: Array
    time: Array

    _leave_out = posterior_update = _no_posterior

    def is_positive_definite(self) -> Array:
        return jnp.array(True)  # a singular Θ will do

    def predict(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Moments:
        def rotated(cross: Array) -> Array:
            return adjoint(self.vectors) @ cross.reshape(*self.rates.shape, -1)

        prior, tangent = (
            x.cross(inputs, input_domain, domain) for x in (covariance, covariance.tangent)
        )
        weights = self._gains()[..., None] * rotated(self.blocks.between(tangent))
        cross, own = self.blocks.between(prior), self.blocks.own(prior)
        rest = self.prior @ weights / 2 - rotated(cross)
        half = jnp.einsum(
            "bija,bijc->bjac", *(x.reshape(cross.shape) for x in (weights.conj(), rest))
        )
        mean, change = adjoint(weights) @ self.outputs, (half + half.mT).real
        moments = self.blocks.moments(mean, own + change, own.max())
        return moments if joint else moments._replace(covariance=None)

    def _gains(self) -> Array:
        """(1 − exp(−λt)) / λ, and 0 where λ is."""
        rates = jnp.where(self.rates == 0, 1, self.rates)
        return jnp.where(self.rates == 0, 0, -jnp.expm1(-rates * self.time) / rates)
