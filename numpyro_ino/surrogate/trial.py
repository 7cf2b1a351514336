"""One candidate on one data set: its units, its model and its plan."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.distributions.arguments import as_observed
from numpyro_ino.distributions.process import Process
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.inference.potential import Potential
from numpyro_ino.inference.validation import Validation
from numpyro_ino.kernels.pointwise import Linear
from numpyro_ino.linalg.matrices import squared
from numpyro_ino.preprocessing.units import StandardUnits
from numpyro_ino.solvers.base import Solver
from numpyro_ino.solvers.dense import Dense
from numpyro_ino.solvers.kronecker.solver import Kronecker
from numpyro_ino.surrogate import budget
from numpyro_ino.surrogate.candidates import Candidate
from numpyro_ino.surrogate.dataset import Dataset
from numpyro_ino.surrogate.layers import Setting
from numpyro_ino.surrogate.model import Hyperprior, Model
from numpyro_ino.surrogate.plan import Job, MarginalLikelihood, Plan
from numpyro_ino.surrogate.standardising import standard_units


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
        units, source = standard_units(data, candidate.per_point(data)), data.source
        grid, read_on = (x.padded() if candidate.padded else x for x in (data.grid, data.read_on))
        inputs: Any = np.asarray(units.standard_inputs(data.inputs, data.parameters, data.grid)[0])
        outputs = units.outputs.standardise(data.outputs)
        ones: Any = np.ones((1,) * (grid.ndim + 2))
        power = None if data.inputs is None else _input_power(inputs, read_on)
        setting = Setting(power, *_slope_units(data, units), read_on, grid, inputs.shape[-1])
        hyperprior = Hyperprior(setting, {}, candidate, data.noise is None)

        process = Process(
            Linear(),  # which the hyperprior replaces
            inputs,
            0 * ones,
            ones if data.noise is None else units.training_noise(data.noise),
            domain=grid,
            solver=Dense(),  # which the plan replaces
            out_channels=data.out_channels,
            input_domain=InputDomain(read_on, source.crosses),
            **as_observed(data.observed & data.grid.free[..., None], outputs.shape, grid),
        )
        abstract = replace(process, **hyperprior.abstract_fields())
        varying = outputs[..., data.varying]
        job = Job(
            abstract.kernel, abstract.covariance, process.noise_structure, varying, solver, seed
        )
        plan = candidate.plan(job)
        model = Model(hyperprior, replace(process, solver=plan.solver), outputs)
        return cls(candidate, data, units, model, job, plan)

    def potential(
        self, likelihood: MarginalLikelihood, outputs: np.ndarray | None = None
    ) -> Potential:
        """The hyperparameters' posterior under `likelihood`, of the trial's outputs or these.

        It counts a random subset of the functions and of their values, and no constant channel.
        """
        seed, candidate = self.job.seed, self.candidate
        model = self._subset(likelihood, outputs, np.random.default_rng(seed))
        return Potential.of(model, seed, candidate.programs, candidate.prior_scale)

    def minibatches(self, likelihood: MarginalLikelihood) -> Iterator[Potential]:
        """`potential` without end, each time of a new subset where one program can serve both."""
        potential, rng = self.potential(likelihood), np.random.default_rng(self.job.seed + 1)
        structure: Any = jax.tree.structure(potential.model)
        while True:
            yield potential
            model = self._subset(likelihood, None, rng)
            if structure == jax.tree.structure(model):  # which holds the number of gaps
                potential = replace(potential, model=model)

    def _subset(
        self, likelihood: MarginalLikelihood, outputs: np.ndarray | None, rng: np.random.Generator
    ) -> Model:
        process = self.model.process
        rows = np.sort(rng.permutation(len(process.inputs))[: likelihood.functions])

        def counted(values: Any) -> Any:
            """The functions and the channels that count, of an array that broadcasts."""
            values = values[rows] if len(values) > 1 else values
            return values[..., self.data.varying] if values.shape[-1] > 1 else values

        outputs = counted(self.model.outputs if outputs is None else outputs)
        observed = counted(self.data.observed & self.data.grid.free[..., None])
        if likelihood.imputed:  # the Kronecker solver drops the nodes that no function has
            nodes = self.data.observed[..., self.data.varying].any(0)
            observed = observed | (nodes if isinstance(likelihood.solver, Kronecker) else True)
        observed = observed & (rng.random((*outputs.shape[:-1], 1)) < likelihood.share)
        process = replace(
            process,
            inputs=process.inputs[rows],
            noise=counted(process.noise),
            solver=likelihood.solver,
            **as_observed(observed, outputs.shape, process.domain),
        )
        likelihood.solver.check(
            self.job.covariance.with_inputs(process.inputs), process.noise_structure
        )
        return jax.device_put(Model(self.model.hyperprior, process, outputs))

    def holding(self, held: dict[str, np.ndarray]) -> "Trial":
        """The same trial with some more latent sites held at these values."""
        hyperprior = replace(self.model.hyperprior, held=self.model.hyperprior.held | held)
        return replace(self, model=replace(self.model, hyperprior=hyperprior))

    def errors(self, validation: Validation) -> np.ndarray:
        """The held-out errors in the user's units."""
        return validation.errors * self.units.outputs.scale


def _slope_units(data: Dataset, units: StandardUnits) -> tuple[Any, Any]:
    """The fields `slope_unit` and `slope_to_user` of a `Setting`."""
    if units.inputs is None or data.source.crosses or not data.varying.all():
        return None, None
    scale, functions = units.outputs.scale, units.inputs.scale.ravel()
    if len(functions) * scale.shape[-1] > budget.MOST_SLOPES:
        return None, None
    typical = np.sqrt(np.mean(scale.reshape(-1, scale.shape[-1]) ** 2, 0))
    unit = np.where(data.grid.fixed[..., None], 0, typical / scale)
    return unit[..., None, :], typical / functions[:, None]


def _input_power(inputs: np.ndarray, grid: Grid) -> np.ndarray:
    return np.asarray(_power_on_torus(inputs[: budget.FUNCTIONS_FOR_POWER], grid))


@partial(jax.jit, static_argnums=1)
def _power_on_torus(inputs: Array, grid: Grid) -> Array:
    spectrum = jnp.fft.fftn(grid.extend(inputs), axes=range(1, grid.ndim + 1))
    power = squared(spectrum).mean((0, -1)) + 1e-12
    return power / power.sum()
