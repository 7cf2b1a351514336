"""Draws of a process's hyperparameters, each conditioned on the outputs."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_ino.compiling import Program
from numpyro_ino.distributions.arguments import as_observed
from numpyro_ino.distributions.process import Process
from numpyro_ino.distributions.stacks import (
    join,
    length,
    map_channel_sets,
    pick,
    select,
    stack_of_one,
)
from numpyro_ino.memory import kept_bytes
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers import Factor


class Ensemble(Pytree):
    """Every leaf has a first axis of draws, of length 1 where all draws share the value.

    Attributes:
        outputs: `(draws, n, *domain.shape, channels)`.
        factors: If absent, they are computed for one draw at a time whenever they are needed.
    """

    processes: Process
    outputs: Array
    factors: Factor | None = None

    def __len__(self) -> int:
        return length(self)

    @property
    def abstract_process(self) -> Process:
        """One draw's process, with shapes in place of its arrays."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self.processes)

    @property
    def work(self) -> float:
        """The floating-point operations of factorising every draw."""
        return len(self) * self.abstract_process.cost.work

    @property
    def observed(self) -> np.ndarray:
        """Which of the outputs `(n, *domain.shape, channels)` count in densities."""
        processes = self.processes
        observed = True if processes.observed is None else np.asarray(processes.observed[0])
        return np.broadcast_to(processes.domain.free[..., None] & observed, self.outputs.shape[1:])

    def observing(self, observed: np.ndarray) -> "Ensemble":
        """The same draws, with `observed` `(n, *domain.shape, channels)` as their mask."""
        domain, group = self.processes.domain, self.processes.kernel.averaged_over
        fields = as_observed(observed, observed.shape, domain, group)
        fields["observed"] = jax.tree.map(lambda mask: mask[None], fields["observed"])
        return Ensemble(replace(self.processes, **fields), self.outputs)

    def select(self, draws: Any) -> "Ensemble":
        """Some of the draws, by an index array or a slice."""
        return select(self, draws)

    def member(self, draw: Array | int) -> tuple[Process, Factor]:
        """One draw's process and factors, for use inside a compiled program."""
        process, outputs, factors = pick((self.processes, self.outputs, self.factors), draw)
        return process, process.factorise(outputs) if factors is None else factors

    def with_factors(self) -> "Ensemble":
        """The same draws, keeping their factors unless those of several take too much memory."""
        process = self.abstract_process
        process.solver.check_conditioning(process.covariance, process.noise_structure)
        factorise = _FACTORISE.for_work(self.work)
        if len(self) == 1:
            return replace(self, factors=factorise(self))
        if len(self) * process.cost.factor_bytes > kept_bytes():
            return self
        # One program serves every draw.
        each = (factorise(self.select(slice(draw, draw + 1))) for draw in range(len(self)))
        return replace(self, factors=join(each, len(self)))

    def refined(self, refinement: tuple[int, ...]) -> "Ensemble":
        """The same draws with the layers evaluated on a finer grid, which changes the factors."""
        if max(refinement, default=1) == 1 or refinement == self.processes.refinement:
            return self
        return Ensemble(replace(self.processes, refinement=refinement), self.outputs)


def _factorise(ensemble: Ensemble) -> Factor:
    return stack_of_one(ensemble.member(0)[1])


_FACTORISE = Program(_factorise)


def all_positive_definite(factors: Factor) -> Array:
    """Whether every channel set's factorisation succeeded."""
    return map_channel_sets(lambda factor: factor.is_positive_definite(), factors).all()
