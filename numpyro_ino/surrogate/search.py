"""The search for a trial's mode: roughly, to compare candidates, and then to convergence."""

from dataclasses import dataclass, field, replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.compiling import jit
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.stacks import map_channel_sets, merge_channel_sets
from numpyro_ino.inference.adam import MANY_PARAMETERS, descend_with_adam
from numpyro_ino.inference.modes import (
    Mode,
    Point,
    best_mode,
    descend,
    descend_from_each,
    find_mode,
    follow_mode,
    starting_points,
)
from numpyro_ino.inference.params import FREE_SUFFIX
from numpyro_ino.inference.potential import Latents, Potential
from numpyro_ino.inference.validation import Validation, validate
from numpyro_ino.precision import to_numpy
from numpyro_ino.preprocessing.stages import ProcessStage
from numpyro_ino.preprocessing.units import Stage
from numpyro_ino.solvers import Inducing, Solver
from numpyro_ino.surrogate import budget
from numpyro_ino.surrogate.dataset import Dataset
from numpyro_ino.surrogate.hyperpriors import nearest_mirror_image
from numpyro_ino.surrogate.plan import MarginalLikelihood
from numpyro_ino.surrogate.progress import Progress
from numpyro_ino.surrogate.trial import Trial, fitted_to


@dataclass(frozen=True, eq=False)
class Search:
    """A trial that has come near the mode of its cheap likelihood.

    Attributes:
        ends: Where the descents ended, the best first.
        outputs: The standardised outputs, with any gaps as they were last imputed.
    """

    trial: Trial
    potential: Potential
    ends: list[Point]
    outputs: np.ndarray
    _validations: dict[Solver, Validation] = field(default_factory=dict, init=False)

    @property
    def sites(self) -> dict[str, np.ndarray]:
        """The unconstrained value of each latent site, at the best end."""
        return self.potential.latents.unravel(self.ends[0].position)

    @property
    def quick_solver(self) -> Solver:
        """The plan's solver, with fewer inducing points if it has many: enough for comparisons."""
        solver = self.trial.plan.solver
        if (
            isinstance(solver, Inducing)
            and self.trial.job.covariance.size > budget.SCREENING_POINTS
        ):
            return replace(solver, count=min(solver.count, budget.SCREENING_POINTS))
        return solver

    def ensemble(self, solver: Solver | None = None) -> Ensemble:
        """The process at the best end, on all the data, with the plan's solver or this one."""
        _, ensemble = self.trial.at(self.ends[0].position[None], self.potential.latents)
        processes = replace(ensemble.processes, solver=solver or self.trial.plan.solver)
        return Ensemble(processes, ensemble.outputs)

    def as_stage(self, solver: Solver | None = None, factorised: bool = True) -> Stage:
        """The mean of `ensemble`, as a function of the user's inputs."""
        stage = ProcessStage(to_numpy(self.ensemble(solver)), self.trial.units)
        return stage.with_factors() if factorised else stage

    def validation(self, solver: Solver | None = None) -> Validation:
        """The held-out predictions of `ensemble`, which are kept."""
        solver, groups = solver or self.trial.plan.solver, self.trial.data.groups
        if solver not in self._validations:
            self._validations[solver] = validate(self.ensemble(solver).with_factors(), groups)
        return self._validations[solver]

    def errors(self, solver: Solver | None = None) -> np.ndarray:
        """Their errors, in the user's units."""
        return self.trial.errors(self.validation(solver))

    def quick_errors(self) -> np.ndarray:
        """Those with `quick_solver`."""
        return self.errors(self.quick_solver)

    def on(self, data: Dataset) -> "Search":
        """The same hyperparameters, for other `data` of the same kind."""
        trial = self.trial.on(data)
        return Search(trial, trial.potential(trial.plan.cheap), self.ends, trial.model.outputs)


@dataclass(frozen=True, eq=False)
class Optimum:
    """A trial at the mode of `likelihood`, with a rival mode if the search met one."""

    trial: Trial
    likelihood: MarginalLikelihood
    potential: Potential
    mode: Mode
    rival: Mode | None


def search_again(search: Search, data: Dataset, progress: Progress) -> Search:
    """The same candidate on `data` with a new transform or symmetries, from where it ended."""
    return search_for_mode(search.trial.on(data), progress, search.sites)


def search_for_mode(
    trial: Trial, progress: Progress, near: dict[str, np.ndarray] | None = None
) -> Search:
    """Descend under the cheap likelihood: from a few starts, or from the sites' values `near`."""
    candidate, likelihood = trial.candidate, trial.plan.cheap
    potential = trial.potential(likelihood)
    starts = [] if near is None else [_as_position(near, potential.latents)]
    if not (starts and np.isfinite(potential(starts[0])[0])):
        starts = starting_points(potential, candidate.limits.starts)
    if potential.size > MANY_PARAMETERS and _params(potential, starts[0]):
        batches = trial.minibatches(likelihood)
        track = progress.tracker(f"{candidate.name} prior, Adam")
        trained = descend_with_adam(batches, starts[0], budget.ADAM_STEPS, track)
        trial, rest = _hold_params(trial, potential, trained, progress)
        potential, starts = trial.potential(likelihood), [rest]
    tracked = progress.tracker(f"{candidate.name} prior, starts")
    if len(starts) > 1 and not candidate.seeks_rivals:
        starts = [descend_from_each(potential, tracked(starts), budget.FIRST_STEPS)[0].position]
    ends = descend_from_each(potential, tracked(starts), budget.SEARCH_STEPS)
    search = Search(trial, potential, ends, trial.model.outputs)

    rng = np.random.default_rng(trial.job.seed)
    for _ in range(budget.IMPUTATION_ROUNDS * likelihood.imputed):
        normals = rng.normal(size=search.outputs.shape)
        _, plain = trial.model.at(search.ends[0].position[None], potential.latents)
        outputs = np.asarray(_impute(plain.with_factors(), normals))
        potential = trial.potential(likelihood, outputs)
        end = descend(potential, search.ends[0].position, steps=budget.SEARCH_STEPS)
        search = Search(trial, potential, [end], outputs)
    return search


def converge(search: Search, method: str, progress: Progress) -> Optimum:
    """Find the mode from which `method` draws, and hold each `numpyro.param` at its value there."""
    trial, likelihood = search.trial, search.trial.plan.cheap
    with progress.status("Converging on the mode: {n} gradients in {elapsed}") as status:
        potential = replace(search.potential, on_gradient=status.update)
        mode, rival = best_mode(potential, search.ends)
        if rival is not None and _is_mirror_image(rival, mode, potential.latents):
            rival = None
        if method != "nuts" and trial.plan.final != likelihood:
            likelihood = trial.plan.final
            potential = trial.potential(likelihood, search.outputs)
            potential = replace(potential, on_gradient=status.update)
            mode = follow_mode(potential, mode, curvature=method != "map")

        if _params(potential, mode.position):
            trial, rest = _hold_params(trial, potential, mode.position, progress)
            potential = trial.potential(likelihood, search.outputs)
            mode = find_mode(potential, rest)
    return Optimum(trial, likelihood, replace(potential, on_gradient=lambda: None), mode, rival)


def _is_mirror_image(other: Mode, mode: Mode, latents: Latents) -> bool:
    """Whether two modes have the same hyperparameters, from different angles of a bounded prior."""
    image = nearest_mirror_image(*(latents.unravel(x.position) for x in (other, mode)))
    return mode.distance(_as_position(image, latents)) < 4


def _as_position(sites: dict[str, np.ndarray], latents: Latents) -> np.ndarray:
    values = fitted_to(sites, latents)
    return np.concatenate([np.zeros(0), *(values[name].ravel() for name, _ in latents.shapes)])


def _params(potential: Potential, position: np.ndarray) -> dict[str, np.ndarray]:
    """The sites that stand for a `numpyro.param`."""
    sites = potential.latents.unravel(position)
    return {name: x for name, x in sites.items() if name.endswith(FREE_SUFFIX)}


def _hold_params(
    trial: Trial, potential: Potential, position: np.ndarray, progress: Progress
) -> tuple[Trial, np.ndarray]:
    """The trial with each `numpyro.param` held at `position`, and the rest of that position."""
    params, sites = _params(potential, position), potential.latents.unravel(position)
    names = ", ".join(name.removesuffix(FREE_SUFFIX) for name in params)
    progress.say(f"Optimised {names}, from numpyro.param: all draws share the optimum.")
    rest = [x.ravel() for name, x in sites.items() if name not in params]
    return trial.holding(params), np.concatenate([np.zeros(0), *rest])


@jit(work=lambda ensemble, _: ensemble.work)
def _impute(ensemble: Ensemble, normals: Array) -> Array:
    """The outputs, with their gaps drawn given the rest."""
    process, factors = ensemble.member(0)
    normals = jnp.moveaxis(normals.reshape(*normals.shape[:-1], process.channel_sets, -1), -2, 0)
    imputed = map_channel_sets(lambda item: item[0].impute(item[1]), (factors, normals))
    return merge_channel_sets(imputed) + process.mean(process.inputs, process.loc)
