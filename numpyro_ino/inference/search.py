"""The search for a model's mode, on cheaper likelihoods first if there is a budget."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from numpyro_ino.device import relative_speed
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.inference import shortcuts
from numpyro_ino.inference.adam import descend_with_adam
from numpyro_ino.inference.adaptation import compile_pilot
from numpyro_ino.inference.compressed import cannot_compress
from numpyro_ino.inference.models import Bound
from numpyro_ino.inference.modes import (
    Mode,
    Point,
    best_mode,
    carried_on,
    centre_of_mass,
    descend,
    descend_from_each,
    find_mode,
    follow_mode,
    newton_mode,
    starting_points,
)
from numpyro_ino.inference.nuts import MOST_PARAMETERS
from numpyro_ino.inference.params import FREE_SUFFIX
from numpyro_ino.inference.potential import MANY_PARAMETERS, Latents, Potential
from numpyro_ino.inference.replay import Replay, by_site
from numpyro_ino.inference.shortcuts import SAMPLING_WORK, Plan, Scored
from numpyro_ino.priors.hyperpriors import nearest_mirror_image
from numpyro_ino.progress import Progress
from numpyro_ino.solvers import Inducing
from numpyro_ino.workers import Workers, lanes

# A few steps of L-BFGS tell the starts apart, and this many more are enough to compare models.
FIRST_STEPS, ROUGH_STEPS = 20, 60
# Adam trains many `numpyro.param` values in so many steps. Gaps are imputed in so many rounds,
# or in one for a rough search.
_ADAM_STEPS, _IMPUTATIONS = 500, 3
# An exact density of more work than this takes seconds. Its mode is first sought on a part of the
# data, which takes this share of that.
_SLOW, _PART = 1e11, 1 / 100


@dataclass(frozen=True, eq=False)
class Problem:
    """A model's posterior, under the likelihood that a budget allows.

    Attributes:
        exact: The potential of the model itself.
        plan: The shortcuts that `potential` takes; None if it takes none.
        data: The operator at one draw, with its outputs' gaps filled in; None without a plan.
    """

    bound: Bound
    replay: Replay
    exact: Potential
    seed: int
    plan: Plan | None = None
    data: Ensemble | None = None

    @classmethod
    def of(cls, bound: Bound, site: str | None, seed: int) -> "Problem":
        """Trace the model. Nothing is inferred yet."""
        potential = Potential.of(bound.model, seed, bound.programs, bound.prior_scale)
        replay = Replay.of_positions(bound, site, potential.latents, potential.prior_draws[0])
        if replay.site in dict(potential.latents.shapes):
            raise ValueError(
                f"Site {replay.site!r} is not observed. Pass the observations to the model."
            )
        sampled = (x for name, x in potential.latents.shapes if not name.endswith(FREE_SUFFIX))
        if sum(map(math.prod, sampled)) > MOST_PARAMETERS:
            raise ValueError(
                f"The model has {potential.size} latent values, too many for a dense mass matrix. "
                "Run numpyro.infer.NUTS(model), and pass the result to Posterior.from_mcmc."
            )
        return cls(bound, replay, replace(potential, work=replay.process.cost.work), seed)

    @property
    def latents(self) -> Latents:
        return self.exact.latents

    def fixed_data(self) -> Ensemble | None:
        """The operator at two draws; None if its outputs differ between them, barring shortcuts."""
        data = self.ensemble_at(self.exact.prior_draws[:2])
        return data if len(data.outputs) == 1 and data.processes.units is None else None

    def within(self, budget: float | None) -> "Problem":
        """With the shortcuts that bring one density within `budget`, if that is not None."""
        if budget is None:
            return self
        if (data := self.data) is None:
            if (data := self.fixed_data()) is None:
                raise ValueError(
                    f"budget needs outputs that are observed as they are, but {self.replay.site!r} "
                    "is latent or has a transform that varies. Leave it out."
                )
            if cannot_compress(data.processes):
                return self
            data = replace(data.select(slice(1)), outputs=shortcuts.interpolated(data)[None])
        plan = Plan.within(budget, self.replay.process, np.asarray(data.outputs[0]), data.observed)
        return replace(self, plan=plan, data=data)

    def potentials(self) -> Iterator[Potential]:
        """Without end: each of a new choice of functions, where one program can serve both."""
        rng, first = np.random.default_rng(self.seed), None
        while self.plan is not None and self.data is not None:
            outputs, process = np.asarray(self.data.outputs[0]), self.data.processes
            likelihood = self.plan.likelihood(process, outputs, self.data.observed, rng)
            first = first or likelihood
            same = len(set(map(jax.tree.structure, (likelihood, first)))) == 1
            model = Scored(self.bound.model, likelihood if same else first, self.replay.site)
            yield replace(self.exact, model=model, work=self.plan.work)
        while True:
            yield self.exact

    @cached_property
    def potential(self) -> Potential:
        """The first of those. On `Inducing`, a hidden layer that is held fixed is most of it."""
        potential = next(self.potentials())
        on_inducing = self.plan and isinstance(self.plan.solver, Inducing)
        return potential.hoisted() if on_inducing else potential

    def ensemble_at(self, positions: np.ndarray) -> Ensemble:
        return self.replay.at(by_site(positions, self.latents)).ensemble

    def imputing(self, position: np.ndarray, rng: np.random.Generator) -> "Problem":
        """With the gaps drawn anew, given the hyperparameters at `position`."""
        assert self.plan is not None
        assert self.data is not None
        outputs = shortcuts.imputed(self.ensemble_at(position[None]), self.plan.solver, rng)
        return replace(self, data=replace(self.data, outputs=outputs[None]))

    def holding_params(self, position: np.ndarray, plain: Bound) -> tuple["Problem", np.ndarray]:
        """With the `plain` model's params held at `position`; and the rest of that position."""
        sites = self.latents.unravel(position)
        held = {name: x for name, x in sites.items() if name.endswith(FREE_SUFFIX)}
        problem = Problem.of(plain.with_free_params(held), self.replay.site, self.seed)
        return replace(problem, plan=self.plan, data=self.data), as_position(sites, problem.latents)

    @property
    def params(self) -> list[str]:
        """The names of the `numpyro.param` sites that are still free."""
        names = (name for name, _ in self.latents.shapes if name.endswith(FREE_SUFFIX))
        return [name.removesuffix(FREE_SUFFIX) for name in names]


@dataclass(frozen=True, eq=False)
class Optimum:
    """A `problem` at its `mode`, with a `rival` mode if the search met one."""

    problem: Problem
    mode: Mode
    rival: Mode | None = None


@dataclass(frozen=True)
class Search:
    """The arguments of `infer` that concern the mode."""

    bound: Bound
    site: str | None
    seed: int
    budget: float | None
    starts: int
    init_params: Mapping[str, Any] | None
    progress: Progress

    def roughly(self, steps: int | None) -> Optimum:
        """Near the mode of the cheapest likelihood, or so many `steps` towards it; no curvature."""
        problem, (end, *_) = self._descend(self._cheapest(), True, steps)
        return Optimum(problem, Mode(end.position, end.energy, np.diag(problem.exact.width)))

    def precisely(self, by_mass: bool) -> Optimum:
        """At the mode of the cheapest likelihood; or if `by_mass`, where most of its mass lies."""
        problem = self._cheapest()
        slow = self.budget is None and problem.exact.work > _SLOW * relative_speed()
        if in_part := slow and not problem.params and problem.fixed_data() is not None:
            problem = problem.within(_PART * problem.exact.work / relative_speed())
        with Workers(1) as background:
            if by_mass and lanes() > 1 and not (slow or problem.params):
                background.submit(compile_pilot, problem.potential)  # an error there would recur
            problem, ends = self._descend(problem, rough=False)
            with self._counting(problem) as potential:
                mode, rival = (centre_of_mass if by_mass else best_mode)(potential, ends)
        if rival is not None and _is_mirror_image(rival, mode, problem.latents):
            rival = None
        optimum = Optimum(problem, mode, rival)
        return self._exactly(optimum) if in_part else optimum

    def refined(self, optimum: Optimum, curvature: bool) -> Optimum:
        """Follow the mode to the likelihood that the whole budget allows."""
        if (problem := optimum.problem.within(self.budget)).plan == optimum.problem.plan:
            return optimum
        with self._counting(problem) as potential:
            return Optimum(problem, follow_mode(potential, optimum.mode, curvature), optimum.rival)

    def without_params(self, optimum: Optimum) -> Optimum:
        """With each `numpyro.param` held at its value at the mode."""
        if not optimum.problem.params:
            return optimum
        problem, position = self._hold_params(optimum.problem, optimum.mode.position)
        return Optimum(problem, find_mode(problem.potential, position))

    @contextmanager
    def _counting(self, problem: Problem) -> Iterator[Potential]:
        with self.progress.status("Converging on the mode: {n} gradients") as count:
            yield replace(problem.potential, on_gradient=count)

    def _exactly(self, optimum: Optimum) -> Optimum:
        """Follow the mode, and any rival, from a part of the data to the model's own likelihood."""
        if (plan := optimum.problem.plan) is None:
            return optimum
        problem = replace(optimum.problem, plan=None)
        narrower = (plan.functions / plan.total) ** 0.5
        with self._counting(problem) as potential:
            modes = (replace(x, root=narrower * x.root) for x in (optimum.mode, optimum.rival) if x)
            followed = (newton_mode(potential, x) for x in modes)
            best, *others = sorted(followed, key=lambda x: x.energy)
        rivals = (
            x for x in others if x.energy < best.energy + 10 and best.distance(x.position) > 4
        )
        return Optimum(problem, best, next(rivals, None))

    def _cheapest(self) -> Problem:
        budget = None if self.budget is None else min(self.budget, SAMPLING_WORK)
        return Problem.of(self.bound.with_free_params(), self.site, self.seed).within(budget)

    def _descend(
        self, problem: Problem, rough: bool, steps: int | None = None
    ) -> tuple[Problem, list[Point]]:
        starts = self._starts(problem)
        if problem.exact.size > MANY_PARAMETERS and problem.params:
            track = self.progress.tracker("Adam")
            trained = descend_with_adam(problem.potentials(), starts[0], _ADAM_STEPS, track)
            problem, position = self._hold_params(problem, trained)
            starts = [position]
        potential, tracked = problem.potential, self.progress.tracker("Searching, by starts")
        if rough and len(starts) > 1:
            starts = [descend_from_each(potential, tracked(starts), FIRST_STEPS)[0].position]
        limit = {"steps": steps or ROUGH_STEPS} if rough or self.budget else {}
        ends = descend_from_each(potential, tracked(starts), **limit)
        if rough and not steps:
            ends = [carried_on(potential, ends[0], ROUGH_STEPS)]
        rng = np.random.default_rng(self.seed)
        rounds = 1 if rough else _IMPUTATIONS
        for _ in range(rounds if problem.plan and problem.plan.imputed else 0):
            problem = problem.imputing(ends[0].position, rng)
            ends = [descend(problem.potential, ends[0].position, steps=steps or ROUGH_STEPS)]
        return problem, ends

    def _starts(self, problem: Problem) -> list[np.ndarray]:
        if self.init_params is not None:
            median = problem.latents.unravel(np.median(problem.exact.prior_draws, axis=0))
            if unknown := self.init_params.keys() - median.keys():
                raise ValueError(
                    f"init_params has {min(unknown)!r}, but the latent sites are {list(median)}."
                )
            start = as_position(median | dict(self.init_params), problem.latents)
            if np.isfinite(problem.potential(start)[0]):
                return [start]
        return starting_points(problem.potential, self.starts)

    def _hold_params(self, problem: Problem, position: np.ndarray) -> tuple[Problem, np.ndarray]:
        names = ", ".join(problem.params)
        self.progress.say(f"Optimised {names}, from numpyro.param: all draws share the optimum.")
        return problem.holding_params(position, self.bound)


def as_position(sites: Mapping[str, Any], latents: Latents) -> np.ndarray:
    """The unconstrained values of `sites` as one vector. One of another shape gives its mean."""
    values = fitted_to(sites, latents)
    return np.concatenate([np.zeros(0), *(values[name].ravel() for name, _ in latents.shapes)])


def fitted_to(sites: Mapping[str, Any], latents: Latents) -> dict[str, np.ndarray]:
    """Those `sites` that are `latents`. Any whose axes are now tied gets their mean."""
    found = (
        (name, np.asarray(sites[name], float), x) for name, x in latents.shapes if name in sites
    )
    return {name: x if x.shape == shape else np.full(shape, x.mean()) for name, x, shape in found}


def _is_mirror_image(other: Mode, mode: Mode, latents: Latents) -> bool:
    """Whether two modes have the same hyperparameters, from different angles of a bounded prior."""
    image = nearest_mirror_image(*(latents.unravel(x.position) for x in (other, mode)))
    return mode.distance(as_position(image, latents)) < 4
