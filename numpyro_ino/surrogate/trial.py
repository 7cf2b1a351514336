"""One candidate on one data set: its units, its model and its plan."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from numpyro_ino.distributions.arguments import as_observed
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.process import Process
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.inference.potential import Latents, Potential
from numpyro_ino.inference.validation import Validation
from numpyro_ino.kernels.base import Equivariant
from numpyro_ino.kernels.pointwise import Linear
from numpyro_ino.preprocessing.units import StandardUnits
from numpyro_ino.solvers.base import Solver
from numpyro_ino.solvers.dense import Dense
from numpyro_ino.solvers.kronecker.solver import Kronecker
from numpyro_ino.surrogate import budget
from numpyro_ino.surrogate.candidates import Candidate
from numpyro_ino.surrogate.dataset import Dataset
from numpyro_ino.surrogate.layers import Setting
from numpyro_ino.surrogate.model import Hyperprior, Model
from numpyro_ino.surrogate.plan import Job, MarginalLikelihood, Plan, with_symmetries
from numpyro_ino.surrogate.power import input_power
from numpyro_ino.surrogate.standardising import standard_units


@dataclass(frozen=True, eq=False)
class Trial:
    """`model` holds all the data, in `units`, with a solver that can condition on them.

    Its kernel has no symmetries. Those enter only for conditioning: through `at`, `job` and the
    plan's `solver`.
    """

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
        grid, read_on = (candidate.sees(x) for x in (data.grid, data.read_on))
        predicted, group = data.earlier.held_out if data.earlier else None, data.group
        inputs: Any = np.asarray(units.as_channels(data.inputs, data.parameters, predicted))
        outputs = units.outputs.standardise(data.modelled)
        ones: Any = np.ones((1,) * (grid.ndim + 2))
        power = None if data.inputs is None else input_power(inputs, read_on)
        setting = Setting(
            power,
            *_slope_units(data, units),
            read_on,
            grid,
            inputs.shape[-1],
            bool(group and group.swaps),
        )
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
            **as_observed(data.counted, outputs.shape, grid),
        )
        process = replace(process, **_earlier_mean(units, inputs.shape[-1]))
        abstract = replace(process, **hyperprior.abstract_fields())
        varying = outputs[..., data.varying]
        job = Job(
            abstract.kernel, abstract.covariance, process.noise_structure, varying, solver, seed
        )
        plan = candidate.plan(job)
        model = Model(hyperprior, replace(process, solver=plan.solver), outputs)
        if group:
            invariant = candidate.invariant or abstract.kernel.is_invariant(group)
            kernel = Equivariant(abstract.kernel, group, invariant)
            job = replace(
                job, kernel=kernel, covariance=replace(abstract, kernel=kernel).covariance
            )
            plan = with_symmetries(plan, job)
        return cls(candidate, data, units, model, job, plan)

    @property
    def work(self) -> float:
        """That of conditioning on all the data."""
        return self.job.work(self.plan.solver, self.job.covariance.count, self.job.noise_structure)

    def at(self, positions: np.ndarray, latents: Latents) -> tuple[dict[str, np.ndarray], Ensemble]:
        """As `Model.at`, with the symmetries. A last layer restores the variance that they take."""
        values, ensemble = self.model.at(positions, latents)
        if not isinstance(own := self.job.kernel, Equivariant):
            return values, ensemble
        gain = jax.tree.map(np.atleast_1d, Linear(float(own.group.order)))
        kernel = replace(own, kernel=ensemble.processes.kernel.amplified(gain))
        processes = replace(ensemble.processes, kernel=kernel, solver=self.plan.solver)
        return values, replace(ensemble, processes=processes)

    def potential(
        self, likelihood: MarginalLikelihood, outputs: np.ndarray | None = None
    ) -> Potential:
        """The hyperparameters' posterior under `likelihood`, of the trial's outputs or these.

        It counts a random subset of the functions and of their values, and no constant channel.
        """
        seed, candidate = self.job.seed, self.candidate
        model = self._subset(likelihood, outputs, np.random.default_rng(seed))
        potential = Potential.of(model.hyperprior, seed, candidate.programs, candidate.prior_scale)
        return replace(potential, model=model, work=likelihood.work(self.job))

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
        observed = counted(self.data.counted)
        if likelihood.imputed:  # the Kronecker solver drops the nodes that no function has
            nodes = self.data.observed[..., self.data.varying].any(0)
            observed = observed | (nodes if isinstance(likelihood.solver, Kronecker) else True)
        observed = observed & (rng.random((*outputs.shape[:-1], 1)) < likelihood.share)
        process = replace(
            process,
            inputs=process.inputs[rows],
            noise=counted(process.noise),
            loc=counted(process.loc),
            slope=jax.tree.map(counted, process.slope),
            solver=likelihood.solver,
            **as_observed(observed, outputs.shape, process.domain),
        )
        kernel = self.job.kernel
        plain = kernel.kernel if isinstance(kernel, Equivariant) else kernel
        residual: Any = self.job.covariance.residual
        covariance = replace(process, kernel=plain, residual=residual).covariance
        likelihood.solver.check(covariance, process.noise_structure)
        return jax.device_put(Model(self.model.hyperprior, process, outputs))

    def on(self, data: Dataset) -> "Trial":
        """The same candidate on other `data`, holding the same sites."""
        trial = Trial.of(self.candidate, data, self.job.requested, self.job.seed)
        if not (held := self.model.hyperprior.held):
            return trial
        latents = Latents.of(trial.model.hyperprior, self.candidate.programs)
        return trial.holding(fitted_to(held, latents))

    def holding(self, held: dict[str, np.ndarray]) -> "Trial":
        """The same trial with some more latent sites held at these values."""
        hyperprior = replace(self.model.hyperprior, held=self.model.hyperprior.held | held)
        return replace(self, model=replace(self.model, hyperprior=hyperprior))

    def errors(self, validation: Validation) -> np.ndarray:
        """The held-out errors in the user's units."""
        mean, errors, restore = validation.mean, validation.errors, self.units.restore_outputs
        return np.asarray(restore(mean + errors) - restore(mean))


def fitted_to(sites: dict[str, np.ndarray], latents: Latents) -> dict[str, np.ndarray]:
    """The values of those `sites` that are `latents`. Any that is now tied gets its axes' mean."""
    shapes = {name: shape for name, shape in latents.shapes if name in sites}
    return {k: sites[k] if sites[k].shape == x else sites[k].mean() for k, x in shapes.items()}


def _earlier_mean(units: StandardUnits, channels: int) -> dict[str, Any]:
    """The fields `loc` and `slope` that make an earlier stage's prediction the process's mean."""
    if units.predictions is None or units.inputs is None:
        return {}
    own, scale = units.predictions, units.outputs.scale
    chosen = np.eye(channels, scale.shape[-1], -units.inputs.scale.shape[-1])
    return {"loc": own.offset / scale, "slope": chosen * (own.scale / scale)[..., None, :]}


def _slope_units(data: Dataset, units: StandardUnits) -> tuple[Any, Any]:
    """The fields `slope_unit` and `slope_to_user` of a `Setting`."""
    if units.inputs is None or data.source.crosses or data.logarithmic or not data.varying.all():
        return None, None
    scale, functions = units.outputs.scale, units.inputs.scale.ravel()
    if len(functions) * scale.shape[-1] > budget.MOST_SLOPES:
        return None, None
    typical = np.sqrt(np.mean(scale.reshape(-1, scale.shape[-1]) ** 2, 0))
    unit = np.where(data.grid.fixed[..., None], 0, typical / scale)
    unit = unit[..., None, :]
    if group := data.group:  # an output can follow only an input that changes sign with it
        channels = len(functions) + group.parameters
        same = [group.input_signs(g, channels)[:, None] == g.outputs for g in group.elements]
        unit = unit * np.all(same, axis=0)
    return unit, typical / functions[:, None]
