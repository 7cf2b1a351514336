"""The interface that all solvers share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg import default_backend
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.memory import require_memory
from numpyro_ino.solvers.factor import Factor, PathFactor
from numpyro_ino.solvers.problem import NoiseStructure, Observations


class UnsuitableSolverError(ValueError):
    """A job that the solver asked for cannot do."""


class Cost(NamedTuple):
    """What a job takes, roughly, from shapes alone.

    Attributes:
        work: The floating-point operations of one channel set's `factorise`.
        density_bytes: The peak memory of `log_prob` and its gradient, for all channel sets.
        factor_bytes: The size of one channel set's `Factor`.
        remedy: What to tell a user whose job does not fit.
    """

    work: float
    density_bytes: float
    factor_bytes: int
    remedy: str = "Use fewer functions or points."


@dataclass(frozen=True)
class Solver(ABC):
    """A way to do linear algebra on K + noise, where K is a `CovarianceOperator`.

    Attributes:
        lapack: Whether to call LAPACK directly on a CPU. If false, all runs in plain JAX, as it
            does on other devices.
        learns_outputs: Whether it learns the covariance between all the outputs' values, and so
            takes each channel at each point for a node.
    """

    name: ClassVar[str]
    learns_outputs: ClassVar[bool] = False
    lapack: bool = field(default=True, kw_only=True)

    @property
    def exact(self) -> bool:
        """Whether it leaves nothing out, in the form that `choose_solver` gives it for a job."""
        return True

    @property
    def why_not_finite(self) -> str | None:
        """If its predictions can fail on some inputs, and are then NaN: the message."""
        return None

    @abstractmethod
    def cost(self, covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Cost:
        """The work and the memory of a job."""

    @abstractmethod
    def log_prob(self, covariance: CovarianceOperator, observations: Observations) -> Array:
        """log N(residuals; 0, K + noise), summed over channels; −inf if that is singular."""

    @abstractmethod
    def sample(
        self, covariance: CovarianceOperator, noise_variance: Array, normals: Array
    ) -> Array:
        """With K + noise = L Lᵀ, the draws L·normals. Both are `(n, *domain.shape, count)`."""

    @abstractmethod
    def factorise(self, covariance: CovarianceOperator, observations: Observations) -> Factor:
        """Condition on the observations of the functions that are `present`."""

    def for_paths(
        self, covariance: CovarianceOperator, observations: Observations, factor: Factor
    ) -> PathFactor:
        """What draws whole operators, given the `factor` of these `observations`."""
        return factor

    def obstacle(
        self, covariance: CovarianceOperator, noise_structure: NoiseStructure
    ) -> str | None:
        """Why this solver cannot do the job, and the remedy; or None if it can."""
        return None

    def describe(self, covariance: CovarianceOperator) -> str:
        """A sentence for the user, on how exact its predictions are."""
        return f"The {self.name} solver is {'exact' if self.exact else 'approximate'}."

    def refinement(self, domain: Domain, *others: Domain) -> tuple[int, ...]:
        """How much finer than `domain` to evaluate the layers, to predict with the `others`."""
        return tuple(map(max, zip(*map(domain.refinement, others), strict=True)))

    def prediction_size(
        self, covariance: CovarianceOperator, domain: Domain, missing: int | None, joint: bool
    ) -> int:
        """The elements in the largest array that predicting one function on `domain` takes."""
        copies = 1 if domain == covariance.domain else 3  # interpolating by FFTs pads
        cross = max(covariance.pair_size, copies * covariance.domain.size * domain.size)
        return max(covariance.count * covariance.terms * cross, joint * domain.size**2)

    @property
    def backend(self) -> Backend:
        """The route to its linear algebra."""
        return default_backend(self.lapack)

    def check(self, covariance: CovarianceOperator, noise_structure: NoiseStructure) -> None:
        """Refuse a job that this solver cannot do, or whose density would not fit in memory."""
        if obstacle := self.obstacle(covariance, noise_structure):
            raise UnsuitableSolverError(f"The {self.name} solver cannot be used: {obstacle}.")
        cost, missing = self.cost(covariance, noise_structure), noise_structure.missing
        job = f"The {self.name} solver on {_size(covariance)}"
        job += f" with {missing} missing values" if missing else ""
        require_memory(cost.density_bytes, job, cost.remedy)

    def check_conditioning(
        self, covariance: CovarianceOperator, noise_structure: NoiseStructure
    ) -> None:
        """Refuse a job whose factors would not fit in memory."""
        cost = self.cost(covariance, noise_structure)
        size = 1.7 * noise_structure.channel_sets * cost.factor_bytes
        require_memory(size, f"Conditioning on {_size(covariance)}", cost.remedy)
        if covariance.refinement is not None:
            require_memory(
                48 * covariance.count * covariance.pair_size,
                "Evaluating the layers on a finer grid",
                "Predict on the training grid or a coarser one.",
            )


def _size(covariance: CovarianceOperator) -> str:
    return f"{covariance.count} functions of {covariance.domain.size} points"
