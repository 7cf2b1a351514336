"""One candidate on one data set: its units, its model and its plan."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.distributions.arguments import as_observed
from numpyro_ino.distributions.process import Process
from numpyro_ino.domains.grid import Grid
from numpyro_ino.inference.potential import Potential
from numpyro_ino.inference.validation import Validation
from numpyro_ino.kernels.pointwise import Linear
from numpyro_ino.linalg.matrices import squared
from numpyro_ino.preprocessing.units import StandardUnits
from numpyro_ino.solvers.base import Solver
from numpyro_ino.solvers.problem import NoiseStructure
from numpyro_ino.surrogate import budget
from numpyro_ino.surrogate.candidates import Candidate, Setting
from numpyro_ino.surrogate.dataset import Dataset
from numpyro_ino.surrogate.model import Hyperprior, Model
from numpyro_ino.surrogate.plan import Job, MarginalLikelihood, Plan


@dataclass(frozen=True, eq=False)
class Trial:
    """`model` holds all the data, in `units`, with the solver that conditions on them."""

    candidate: Candidate
    data: Dataset
    units: StandardUnits
    model: Model
    job: Job
    plan: Plan

    @classmethod
    def of(cls, candidate: Candidate, data: Dataset, solver: str | Solver, seed: int) -> "Trial":
        """Standardise the data and plan the work. Nothing is inferred yet.

        Raises:
            UnsuitableSolverError, TooLargeError: If the job cannot be done.
        """
        grid, units = (
            _padded(data.grid) if candidate.local else data.grid,
            data.units(candidate.local),
        )
        inputs: Any = np.asarray(units.standard_inputs(data.inputs, data.parameters, data.grid)[0])
        outputs = units.outputs.standardise(data.outputs)
        ones: Any = np.ones((1,) * (grid.ndim + 2))
        noise = ones if data.noise is None else units.training_noise(data.noise)
        observed = data.observed & data.grid.free[..., None]
        mask, missing = as_observed(observed, outputs.shape, grid)

        power = None if data.inputs is None else _input_power(inputs, grid)
        setting = Setting(power, grid, inputs.shape[-1])
        hyperprior = Hyperprior(setting, {}, candidate, data.noise is None)
        kernel = hyperprior.abstract_fields()["kernel"]
        covariance = CovarianceOperator(kernel, inputs, grid)
        noise_structure = NoiseStructure.of(noise, mask, missing)
        job = Job(kernel, covariance, noise_structure, outputs[..., data.varying], solver, seed)
        plan = candidate.plan(job)
        process = Process(  # whose kernel the hyperprior replaces
            Linear(), inputs, 0 * ones, noise, mask, grid, plan.solver, missing, data.out_channels
        )
        return cls(candidate, data, units, Model(hyperprior, process, outputs), job, plan)

    def potential(
        self, likelihood: MarginalLikelihood, outputs: np.ndarray | None = None
    ) -> Potential:
        """The hyperparameters' posterior under `likelihood`, of the trial's outputs or these.

        It counts a random subset of the functions and of their values, and no constant channel.
        """
        rng, process = np.random.default_rng(self.job.seed), self.model.process
        rows = np.sort(rng.permutation(len(process.inputs))[: likelihood.functions])

        def counted(values: Any) -> Any:
            """The functions and the channels that count, of an array that broadcasts."""
            values = values[rows] if len(values) > 1 else values
            return values[..., self.data.varying] if values.shape[-1] > 1 else values

        outputs = counted(self.model.outputs if outputs is None else outputs)
        observed = counted(self.data.observed & self.data.grid.free[..., None])
        observed = np.ones_like(observed) if likelihood.imputed else observed.copy()
        observed &= rng.random((*outputs.shape[:-1], 1)) < likelihood.share
        mask, missing = as_observed(observed, outputs.shape, process.domain)
        process = replace(
            process,
            inputs=process.inputs[rows],
            noise=counted(process.noise),
            observed=mask,
            missing=missing,
            solver=likelihood.solver,
        )
        likelihood.solver.check(
            self.job.covariance.with_inputs(process.inputs), process.noise_structure
        )
        model = jax.device_put(Model(self.model.hyperprior, process, outputs))
        return Potential.of(
            model, self.job.seed, self.candidate.programs, self.candidate.prior_scale
        )

    def holding(self, held: dict[str, np.ndarray]) -> "Trial":
        """The same trial with some more latent sites held at these values."""
        hyperprior = replace(self.model.hyperprior, held=self.model.hyperprior.held | held)
        return replace(self, model=replace(self.model, hyperprior=hyperprior))

    def held_out_error(self, validation: Validation) -> float:
        """The error on held-out functions, as a share of the outputs' spread."""
        outputs, varying = self.data.outputs, self.data.varying
        spread = outputs.std(0)[self.data.grid.free][:, varying]
        errors = (validation.errors * self.units.outputs.scale)[..., varying]
        squares = (errors**2 / np.mean(spread**2, 0)).reshape(len(errors), -1)
        score = np.sqrt(np.nanmean(squares[np.isfinite(squares).any(1)], axis=1)).mean()
        return float(score) if np.isfinite(score) else np.inf


def _padded(grid: Grid) -> Grid:
    """The grid on which a local prior acts: beyond a wall it sees zeros, not a mirror image."""
    return Grid.from_axes([replace(a, boundary="padded") if a.walled else a for a in grid.axes])


def _input_power(inputs: np.ndarray, grid: Grid) -> np.ndarray:
    return np.asarray(_power_on_torus(inputs[: budget.FUNCTIONS_FOR_POWER], grid))


@partial(jax.jit, static_argnums=1)
def _power_on_torus(inputs: Array, grid: Grid) -> Array:
    spectrum = jnp.fft.fftn(grid.extend(inputs), axes=range(1, grid.ndim + 1))
    power = squared(spectrum).mean((0, -1)) + 1e-12
    return power / power.sum()
