"""A solver that conditions one step ahead, and predicts whole records."""

from dataclasses import dataclass, field
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.causal import in_windows
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.solvers.base import Cost, Solver
from numpyro_ino.solvers.inducing.factor import InducingFactor
from numpyro_ino.solvers.inducing.points import random_rows
from numpyro_ino.solvers.inducing.solver import Inducing
from numpyro_ino.solvers.problem import NoiseStructure, Observations
from numpyro_ino.solvers.recurrent.factor import PATHS, RecurrentFactor
from numpyro_ino.solvers.recurrent.loop import Loop


@dataclass(frozen=True)
class Recurrent(Solver):
    """What `Signals.restore` puts round the solver of a one-step operator.

    Attributes:
        one_step: An `Inducing` or a `Weights`.
        fed_back: The input channels that hold the outputs of one step before. In new inputs those
            are NaN, unless they are known.
        from_rest: Whether everything is zero before a record starts. If not, it is unknown.
    """

    name: ClassVar[str] = "recurrent"
    one_step: Solver = field(default_factory=Inducing)
    fed_back: tuple[int, ...] = ()
    from_rest: bool = True

    @property
    def exact(self) -> bool:
        return False

    @property
    def why_not_finite(self) -> str:
        return (
            "The feedback loop runs away on these inputs: the learnt operator is unstable there. "
            "Check their units, or train on inputs like them."
        )

    def obstacle(
        self, covariance: CovarianceOperator, noise_structure: NoiseStructure
    ) -> str | None:
        if self.fed_back and noise_structure.channel_sets > 1:
            return "outputs that are fed back must share their noise and their gaps"
        return self.one_step.obstacle(covariance, noise_structure)

    def cost(self, covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Cost:
        return self.one_step.cost(covariance, noise_structure)

    def log_prob(self, covariance: CovarianceOperator, observations: Observations) -> Array:
        return self.one_step.log_prob(covariance, observations)

    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array:
        return self.one_step.sample(covariance, noise_variance, normals)

    def factorise(
        self, covariance: CovarianceOperator, observations: Observations
    ) -> RecurrentFactor:
        model = self.one_step.factorise(covariance, observations)
        assert isinstance(model, InducingFactor)
        noise, outputs, kept = observations.flatten(covariance.domain)
        causal, histories = in_windows(covariance), None
        if not self.from_rest:
            rows = random_rows(kept, PATHS, [3])
            histories = causal.windows(causal.locate(rows[jnp.arange(PATHS) % kept.sum()]))
        given = jnp.asarray(covariance.inputs).at[..., np.array(self.fed_back, int)].set(0)
        sizes = jnp.abs(outputs).max(), jnp.abs(given).max()
        loop = Loop(self.fed_back, histories, jnp.mean(noise, where=kept), *sizes)
        return RecurrentFactor(model, loop)

    def refinement(self, domain: Domain, *others: Domain) -> tuple[int, ...]:
        return (1,) * domain.ndim

    def prediction_size(
        self, covariance: CovarianceOperator, domain: Domain, missing: int | None, joint: bool
    ) -> int:
        return domain.size * PATHS * max(len(self.fed_back), 1)
