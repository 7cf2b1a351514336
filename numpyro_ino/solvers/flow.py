"""The outputs of infinitely wide operators after gradient flow, over their initial weights.

With Θ = V diag(λ) Vᴴ, training adds Wᴴ Vᴴ (y − u₀) to the untrained outputs at new inputs, where
W = diag((1 − exp(−λt)) / λ) Vᴴ Θ*. Those outputs and u₀ are jointly Gaussian under the prior K.
The blocks are those of the exact solvers, for noise like the loss's weights.
"""

from dataclasses import dataclass
from typing import ClassVar, NoReturn

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.operator import ENTRY_WORK, CovarianceOperator, CrossCovariance
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.matrices import adjoint
from numpyro_ino.solvers.base import Cost, Solver
from numpyro_ino.solvers.blocks.basis import Basis, View
from numpyro_ino.solvers.blocks.explained import Explained, with_prior
from numpyro_ino.solvers.dense import Nodes
from numpyro_ino.solvers.factor import Factor, Moments
from numpyro_ino.solvers.kronecker.eigenvectors import Eigenvectors
from numpyro_ino.solvers.kronecker.solver import Kronecker
from numpyro_ino.solvers.problem import NoiseStructure, Observations
from numpyro_ino.solvers.spectral import Spectral


def _no_posterior(*_: object, **__: object) -> NoReturn:
    raise TypeError("Gradient flow is no posterior, and only predicts. Use InfiniteNO.")


@dataclass(frozen=True)
class Flow(Solver):
    """In place of conditioning on the outputs, it trains on them until convergence."""

    name: ClassVar[str] = "gradient flow"
    log_prob = sample = _no_posterior

    def cost(self, covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Cost:
        blocks, size = _sizes(covariance)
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
        blocks, size = _sizes(covariance)
        each = max(covariance.terms * covariance.pair_size, blocks * size**2)
        return max(2 * covariance.count * each, joint * domain.size**2)

    def factorise(self, covariance: CovarianceOperator, observations: Observations) -> "FlowFactor":
        basis = self._basis(covariance)
        rates, vectors = jnp.linalg.eigh(basis.training(covariance.tangent))
        # Below this the eigenvalues are rounding errors, and nothing is learnt in their directions.
        floor = float(jnp.finfo(rates.dtype).eps) ** 0.75 * rates.max()
        return FlowFactor(
            basis,
            jnp.where(rates <= floor, 0, rates),
            vectors,
            adjoint(vectors) @ basis.training(covariance) @ vectors,
            adjoint(vectors) @ basis.analyse(observations.residuals),
            jnp.array(jnp.inf, rates.dtype),
        )

    def _basis(self, covariance: CovarianceOperator) -> Basis:
        """The finest that the structure allows. It is orthonormal under the loss."""
        domain, job = covariance.domain, (covariance, NoiseStructure())
        free, noise = domain.free.ravel(), domain.noise_factor.ravel()
        if Spectral().obstacle(*job) is None:
            return Spectral().basis(covariance)
        if Kronecker().obstacle(*job) is None:
            a = covariance.plain.matrix_of(covariance.separable_factors()[1], domain)
            return Eigenvectors.of(
                domain, self.backend, covariance.images, free, a, jnp.diag(noise)
            )
        weights = np.tile(free / np.sqrt(np.where(free, noise, 1)), covariance.count)
        return Nodes(domain, self.backend, jnp.asarray(weights))


def _sizes(covariance: CovarianceOperator) -> tuple[int, int]:
    """The number of blocks, in which a complex one counts twice; and a function's rows in each."""
    job, nodes = (covariance, NoiseStructure()), covariance.domain.size
    if Spectral().obstacle(*job) is None:
        basis = Spectral().basis(covariance)
        return int(basis.weights.sum()), basis.size
    return (1, nodes) if Kronecker().obstacle(*job) else (nodes, len(covariance.images))


class FlowFactor(Factor):
    """The eigendecomposition of each block of Θ, which serves every `time`.

    Attributes:
        rates, vectors: λ `(blocks, order)`, and V.
        prior, outputs: K and y, in the eigenvectors.
    """

    basis: Basis
    rates: Array
    vectors: Array
    prior: Array
    outputs: Array
    time: Array

    draws_in_blocks = False
    _leave_out = posterior_update = path_basis = _no_posterior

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
        cross, view, weights, rest = self._terms(covariance, inputs, input_domain, domain)
        half = jnp.einsum("bija,bijc->bjac", weights.conj(), rest)
        mean = jnp.einsum("bija,bic->bjac", weights.conj(), self.outputs)
        explained = Explained(mean, blocks=(half + half.mT).real)
        return explained.moments(self.basis, view, covariance, cross, domain, joint)

    def between(
        self,
        covariance: CovarianceOperator,
        inputs: Array,
        input_domain: Domain,
        domain: Domain,
        joint: bool,
    ) -> Array:
        cross, view, weights, rest = self._terms(covariance, inputs, input_domain, domain)
        half = view.waves.between(weights, rest, joint)
        other = half.transpose(2, 3, 0, 1) if joint else half.swapaxes(0, 1)
        return with_prior(half + other, covariance, cross, domain, joint)

    def _terms(
        self, covariance: CovarianceOperator, inputs: Array, input_domain: Domain, domain: Domain
    ) -> tuple[CrossCovariance, View, Array, Array]:
        """With W, and an R for which the covariance changes by Wᴴ R + Rᴴ W."""

        def rotated(between: Array) -> Array:
            return adjoint(self.vectors) @ between.reshape(*between.shape[:2], -1)

        cross, tangent = (
            x.cross(inputs, input_domain, domain) for x in (covariance, covariance.tangent)
        )
        view = self.basis.view(covariance, cross)
        weights = self._gains()[..., None] * rotated(
            self.basis.view(covariance.tangent, tangent).between
        )
        rest, shape = self.prior @ weights / 2 - rotated(view.between), view.between.shape[2:]
        weights, rest = (x.reshape(*self.rates.shape, *shape) for x in (weights, rest))
        return cross, view, weights, rest

    def _gains(self) -> Array:
        """(1 − exp(−λt)) / λ, and 0 where λ is."""
        rates = jnp.where(self.rates == 0, 1, self.rates)
        return jnp.where(self.rates == 0, 0, -jnp.expm1(-rates * self.time) / rates)
