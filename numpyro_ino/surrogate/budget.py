"""What an operator would cost, and whether `fit` can afford it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from numpyro_ino import priors
from numpyro_ino.device import relative_speed
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.domains.symmetry import Group
from numpyro_ino.inference.models import Bound
from numpyro_ino.inference.potential import Latents
from numpyro_ino.inference.search import FIRST_STEPS, ROUGH_STEPS, Problem, fitted_to
from numpyro_ino.inference.shortcuts import SAMPLING_WORK
from numpyro_ino.preprocessing.bandwidth import bandwidth
from numpyro_ino.preprocessing.folds import FOLDS
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.priors.models import Prior
from numpyro_ino.solvers import Dense, Solver, Spectral
from numpyro_ino.surrogate.rules import RULES

# A band leaves out the least of these shares of the outputs' energy that will do.
_LEFT_OUT = (1e-12, 1e-10, 1e-8, 1e-6, 1e-5, 1e-4, 3e-4, 1e-3, 3e-3)


class OverBudgetError(Exception):
    """A proposal would take more work than is left."""


class HopelessError(Exception):
    """A proposal was given up before it had been built."""


@dataclass
class Budget:
    """The work that is `left` and that has been `spent`; and the `rival` error that is worth it."""

    left: float = np.inf
    rival: float = np.inf
    spent: float = 0.0

    def spend(self, work: float, reserve: float = 0) -> None:
        """Raise if there is a `reserve` to keep, and less than that would be left."""
        work, reserve = work / relative_speed(), reserve / relative_speed()
        if reserve and work + reserve > self.left:
            raise OverBudgetError(
                f"it would take {work + reserve:.1e} operations, of {max(self.left, 0):.1e} left"
            )
        self.left, self.spent = self.left - work, self.spent + work

    def promise(self, error: float, evidence: str) -> None:
        """Raise unless the `error` that a proposal is on course for is below its rival's."""
        if not error < self.rival:
            raise HopelessError(evidence)


def planned(
    prior: Prior,
    data: TrainingData,
    solver: str | Solver,
    budget: Budget,
    corrects: bool,
    fixed: Mapping[str, Any] | None = None,
    start: Mapping[str, Any] | None = None,
    by_group: bool = False,
    trial: bool = False,
    **options: Any,
) -> tuple[Callable[[], None], dict[str, Any]]:
    """The model of standardised `data`, and arguments for `infer`. `budget` pays for its search.

    Args:
        corrects: Whether it is a stage, whose calibration conditions all the stages for each fold.
        fixed: Latent sites that are held at these values.
        start: Latent sites from which to search. Any that the model lacks are left out.
        by_group: Whether the runs of a group share a residual.
        trial: Whether to take only a few steps, from one start.
        options: Further keywords of the prior.

    Raises:
        OverBudgetError, TooLargeError, UnsuitableSolverError: If it cannot be done.
    """

    groups: Any = {"groups": data.groups} if by_group else {}

    def problem(solver: str | Solver) -> tuple[Callable[[], None], Problem]:
        model = priors.model(prior, data, fixed, solver=solver, **groups, **options)
        return model, Problem.of(Bound.of(model, (), {}).with_free_params(), None, 0)

    if fixed and Group(data.symmetries).swaps:  # which tie the axes' hyperparameters together
        free = Bound.of(priors.model(prior, data, solver=solver), (), {})
        fixed = fitted_to(fixed, Latents.of(free.model, free.programs))
    model, found = problem(solver)
    for share in _LEFT_OUT if isinstance(solver, str) and isinstance(data.grid, Grid) else ():
        process = found.replay.process
        large = process.cost.factor_bytes / process.channel_sets > RULES.largest_factor
        if not (isinstance(process.solver, Spectral) and large and not process.missing):
            break
        band = bandwidth(data.values[..., data.varying], as_grid(data.grid), share, np.inf)
        model, found = problem(Spectral(band=band)) if band else (model, found)
    process = found.replay.process
    process.solver.check_conditioning(process.covariance, process.noise_structure)
    conditioning = process.cost.work * (4 * FOLDS if corrects else 1)
    budget.spend(0, conditioning)  # which needs no compiling
    plan = found.within(SAMPLING_WORK).plan
    density = process.cost.work / relative_speed() if plan is None else plan.work
    budget.spend(RULES.search_densities * density * relative_speed(), conditioning)
    starts = int(np.clip(2 * SAMPLING_WORK / density, 1, RULES.most_starts))
    work = RULES.dense_mode_work if isinstance(process.solver, Dense) else RULES.mode_work
    start = fitted_to(start or {}, found.latents) or None
    settings = {"starts": starts, "budget": work, "init_params": start}
    steps = int(np.clip(RULES.trial_steps * found.latents.size, FIRST_STEPS, ROUGH_STEPS))
    return model, settings | ({"starts": 1, "rough": steps} if trial else {})
