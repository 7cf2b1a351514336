"""How much of a job `fit` takes on at each stage, and with which solver."""

import math
from dataclasses import dataclass, replace

import numpy as np

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.device import relative_speed
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.kernels import GraphConv, Kernel, LocalConv
from numpyro_ino.preprocessing.bandwidth import bandwidth
from numpyro_ino.preprocessing.units import noise_floor
from numpyro_ino.solvers import (
    Dense,
    Inducing,
    NoiseStructure,
    Solver,
    Spectral,
    adapted,
    choose_solver,
    fastest_exact,
)
from numpyro_ino.solvers.base import ENTRY_WORK
from numpyro_ino.solvers.kronecker.solver import Kronecker
from numpyro_ino.surrogate import budget


@dataclass(frozen=True)
class Job:
    """What a plan is made for.

    Attributes:
        kernel, covariance: One candidate's, with shapes in place of the hyperparameters.
        outputs: The standardised channels that vary.
        requested: `fit`'s argument `solver`.
    """

    kernel: Kernel
    covariance: CovarianceOperator
    noise_structure: NoiseStructure
    outputs: np.ndarray
    requested: str | Solver
    seed: int

    def work(self, solver: Solver, functions: int, noise: NoiseStructure | None = None) -> float:
        """That of one log density of so many functions, as the budget counts it on this device."""
        covariance = self.covariance.with_inputs(self.covariance.inputs[:functions])
        return solver.cost(covariance, noise or NoiseStructure()).work / relative_speed()


@dataclass(frozen=True)
class MarginalLikelihood:
    """A marginal likelihood that the budget allows: a solver, on some of the functions.

    Attributes:
        imputed: Whether it takes the gaps as filled in.
        share: The share of those functions' values that it counts, chosen at random.
    """

    solver: Solver
    functions: int
    imputed: bool = False
    share: float = 1.0

    def work(self, job: Job) -> float:
        """That of one gradient."""
        # The inducing solver's density reads only its subset, as a dense one would.
        if isinstance(self.solver, Inducing):
            values, (images, width) = self.solver.subset, job.covariance.entry_size
            return values**2 * (values + images * (ENTRY_WORK + width))
        return job.work(self.solver, self.functions, None if self.imputed else job.noise_structure)


@dataclass(frozen=True)
class Plan:
    """The likelihoods and the solver of one candidate.

    Attributes:
        cheap: The likelihood for the search and for NUTS.
        final: The one for the mode and for Laplace's approximation.
        solver: It conditions on all the data.
        without_nuts: Why NUTS is not worth its time, if it is not.
    """

    cheap: MarginalLikelihood
    final: MarginalLikelihood
    solver: Solver
    without_nuts: str | None = None


def make_plan(job: Job, preferred: Solver | None = None) -> Plan:
    """The largest likelihoods that the budget allows; on the `preferred` solver, if it can be."""
    solver, count = _conditioning_solver(job, preferred), job.covariance.count
    if isinstance(solver, Inducing):
        return _inducing_plan(job, solver)
    cheaper, imputed = (
        _cheaper_spectral(job, solver) if isinstance(solver, Spectral) else (solver, False)
    )
    if isinstance(solver, Kronecker) and (gaps := job.noise_structure.scattered):
        work = job.work(solver, count, job.noise_structure) - job.work(solver, count)
        imputed = gaps > budget.MOST_EXACT_GAPS or 4 * work > budget.SAMPLING_WORK
    dense = isinstance(solver, Dense)
    fewest = min(count, budget.FEWEST_FUNCTIONS_IF_DENSE if dense else budget.FEWEST_FUNCTIONS)
    least = job.work(cheaper, fewest) if isinstance(solver, Kronecker) else 0

    def within(work: float) -> MarginalLikelihood:
        functions = count
        # Fewer functions are no use once they save little, as on the Kronecker solver.
        while functions > fewest and job.work(cheaper, functions) > max(work, 1.5 * least):
            functions = max(fewest, int(0.95 * functions))
        return MarginalLikelihood(cheaper, functions, imputed)

    takes_all = dense and job.work(solver, count) < budget.DENSE_MODE_WORK
    final = MarginalLikelihood(solver, count) if takes_all else within(budget.MODE_WORK)
    slow = least > budget.TOO_SLOW_FOR_NUTS * budget.SAMPLING_WORK
    reason = "NUTS would take too long with so many points or gaps" if slow else None
    return Plan(within(budget.SAMPLING_WORK), final, solver, reason)


def layered_plan(job: Job) -> Plan:
    """The plan for the layered prior, whose every entry takes Fourier transforms."""
    covariance, requested = job.covariance, "dense" if job.requested == "auto" else job.requested
    solver = choose_solver(requested, covariance, job.noise_structure)
    affordable = math.isqrt(budget.LAYERED_ENTRIES // covariance.pair_size)
    functions = min(max(affordable, budget.FEWEST_FUNCTIONS_IF_DENSE), covariance.count)
    likelihood = MarginalLikelihood(solver, functions, share=budget.LAYERED_SHARE)
    return Plan(likelihood, likelihood, solver, "NUTS would take too long with the layered prior")


def with_symmetries(plan: Plan, job: Job) -> Plan:
    """`plan`, with the solver that conditions the `job` of the equivariant kernel."""
    if isinstance(plan.solver, Inducing):
        job = replace(job, requested=plan.solver)
    elif isinstance(plan.solver, Dense):
        job = replace(job, requested="dense")
    return replace(plan, solver=_conditioning_solver(job, None))


def _inducing_plan(job: Job, solver: Inducing) -> Plan:
    cheap = MarginalLikelihood(solver, job.covariance.count)
    if solver is job.requested:
        return Plan(cheap, cheap, solver)
    final = replace(cheap, solver=replace(solver, subset=budget.INDUCING_MODE_SUBSET))
    reason = (
        "on the inducing solver it can use twice as many observations as NUTS. For NUTS, pass "
        f"solver=ino.Inducing(count={solver.count}, subset={solver.subset})"
    )
    return Plan(cheap, final, solver, reason)


def _cheaper_spectral(job: Job, solver: Spectral) -> tuple[Solver, bool]:
    """The solver with a band that leaves out empty frequencies, and whether to impute the gaps."""
    grid, missing = job.covariance.grid, job.noise_structure.missing or 0
    band = bandwidth(job.outputs, grid, budget.NEGLIGIBLE_ENERGY, 10 * noise_floor(grid))
    banded = solver if solver is job.requested else replace(solver, band=band or solver.band)
    work = job.work(solver, job.covariance.count, job.noise_structure._replace(channel_sets=1))
    few_gaps = missing <= budget.MOST_EXACT_GAPS and 4 * work < budget.SAMPLING_WORK
    return banded, missing > 0 and not (few_gaps and banded.band is None)


def _conditioning_solver(job: Job, preferred: Solver | None) -> Solver:
    covariance, noise = job.covariance, job.noise_structure
    solver = _fastest(job, preferred) if job.requested == "auto" else job.requested
    if solver == "inducing":
        solver = _affordable_inducing(job)
    elif solver == "spectral" and not noise.missing:
        solver = adapted(Spectral(), covariance)
        shares = budget.ENERGY_TO_LEAVE_OUT
        shares += budget.ENERGY_FOR_SYMMETRY if covariance.structure.group else ()
        for share in shares:
            if solver.cost(covariance, noise).factor_bytes > budget.LARGEST_FACTOR:
                band = bandwidth(job.outputs, covariance.grid, share, np.inf)
                solver = adapted(Spectral(band=band), covariance)
    chosen = choose_solver(solver, covariance, noise)
    chosen.check_conditioning(covariance, noise)
    return chosen


def _affordable_inducing(job: Job) -> Inducing:
    many = job.covariance.size > budget.MANY_VALUES
    points = budget.MORE_INDUCING_POINTS if many else budget.INDUCING_POINTS
    solver = Inducing(points, budget.INDUCING_SUBSET, job.seed)
    while solver.count > budget.FEWEST_INDUCING_POINTS:
        if job.work(solver, job.covariance.count) <= budget.MOST_INDUCING_WORK:
            break
        solver = replace(solver, count=solver.count - 100)
    return solver


def _fastest(job: Job, preferred: Solver | None) -> str:
    """The exact solver for the job, or the inducing one where that would be far too slow."""
    covariance, noise = job.covariance, job.noise_structure
    if preferred and preferred.obstacle(covariance, noise) is None:
        return preferred.name
    exact, too_slow = fastest_exact(covariance, noise), False
    if isinstance(exact, Spectral):
        too_slow = (noise.missing or 0) > budget.MOST_CONDITIONED_GAPS
    elif covariance.structure.group or _is_local(job):
        too_slow = covariance.size > budget.INDUCING_SUBSET
    return "inducing" if too_slow and Inducing().obstacle(covariance, noise) is None else exact.name


def _is_local(job: Job) -> bool:
    on_mesh = isinstance(job.covariance.domain, Mesh)
    return on_mesh or any(isinstance(x, LocalConv | GraphConv) for x in job.kernel.layers())
