"""One prior on one data set: its model, its mode, and how well it predicts held-out functions."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer.util import constrain_fn

from numpyro_ino.distributions import InfiniteNO
from numpyro_ino.distributions.arguments import as_observed
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.process import Process
from numpyro_ino.distributions.stacks import map_groups, merge_groups
from numpyro_ino.inference import priors
from numpyro_ino.inference.dataset import Dataset
from numpyro_ino.inference.landscape import Landscape, Mode
from numpyro_ino.inference.params import FREE_SUFFIX, ParamsAsLatents
from numpyro_ino.inference.plan import Stage, layered_plan, make_plan
from numpyro_ino.inference.replay import replay
from numpyro_ino.inference.validation import Validation, validate
from numpyro_ino.kernels import Kernel
from numpyro_ino.kernels.base import check_kernel
from numpyro_ino.kernels.gram import Gram
from numpyro_ino.solvers import Demands, Solver

SITE = "outputs"
_IMPUTATION_ROUNDS = 3
_FIRST_STEPS, _SEARCH_STEPS = 20, 60


class Trial:
    """`prior` is a candidate's name, or the user's function. Call `search`, then `converge`.

    The layered prior takes its first layer from `base`, a trial of the local one after its search.
    """

    landscape: Landscape
    mode: Mode
    rival: Mode | None = None

    def __init__(
        self,
        data: Dataset,
        prior: str | Callable[[], Kernel],
        solver: str | Solver,
        seed: int,
        base: "Trial | None" = None,
    ) -> None:
        self.data, self.seed, self.rng = data, seed, np.random.default_rng(seed)
        self.name = prior if isinstance(prior, str) else "custom"
        local = self.name in priors.LOCAL
        self.grid = priors.padded(data.grid) if local else data.grid
        self.units = data.units(local)
        self.inputs = np.asarray(
            self.units.standard_inputs(data.inputs, data.parameters, data.grid)[0]
        )
        self.outputs = self.units.outputs.standardise(data.outputs)
        self.observed = data.observed & data.grid.free[..., None]
        self.floor, self.noise = priors.noise_floor(data.grid), None
        if data.noise is not None:
            self.noise = np.maximum(data.noise / self.units.outputs.scale, self.floor)
        if isinstance(prior, str):
            power = None if data.inputs is None else priors.input_power(self.inputs, self.grid)
            inherited = {} if base is None else base.landscape.unravel(base.best_position)
            prior = priors.Candidate(prior, self.grid, self.inputs.shape[-1], power, inherited)
        self.prior: Callable[[], Kernel] = ParamsAsLatents(prior)
        mask, missing = as_observed(self.observed, self.outputs.shape, self.grid)
        self.missing = missing or 0
        demands = Demands.of(
            np.ones((1, 1, 1)) if self.noise is None else self.noise, mask, missing
        )
        self.gram = Gram(self._example_kernel(), jnp.asarray(self.inputs), self.grid)
        if self.name == "layered":
            self.plan = layered_plan(self.gram, demands, solver)
        else:
            varying = self.outputs[..., data.varying]
            self.plan = make_plan(self.gram, varying, demands, self.floor, solver, seed)
        self._order = self.rng.permutation(len(self.inputs))
        self._imputed = self.outputs

    def _example_kernel(self) -> Kernel:
        with handlers.trace() as sites, handlers.seed(rng_seed=self.seed):
            kernel = self.prior()
        check_kernel(kernel, "What prior returns")
        if taken := {"noise", SITE} & set(sites):
            raise ValueError(
                f"prior has a site named {taken.pop()!r}, which fit adds itself. Rename it. A "
                "known noise goes in noise=; for your own prior on it, use InfiniteNO in a model."
            )
        return kernel

    def hyperparameters(self) -> tuple[Kernel, Any]:
        """Sample the kernel and the standardised noise."""
        if self.noise is not None:
            return self.prior(), self.noise
        return self.prior(), priors.amplitude("noise", self.floor, priors.LARGEST_NOISE)

    def _model(
        self, solver: Solver, observed: Any, part: Callable, inputs: Array, outputs: Array
    ) -> None:
        kernel, noise = self.hyperparameters()
        operator = InfiniteNO(
            kernel,
            inputs,
            self.grid,
            noise=part(noise) if jnp.ndim(noise) else noise,
            out_channels=outputs.shape[-1],
            observed=observed,
            solver=solver,
        )
        numpyro.sample(SITE, operator, obs=outputs)

    def _part(self, stage: Stage, values: np.ndarray) -> np.ndarray:
        """The functions and output channels that a stage counts, of an array that broadcasts."""
        values = values[np.sort(self._order[: stage.functions])] if len(values) > 1 else values
        return values[..., self.data.varying] if values.shape[-1] > 1 else values

    def _enter(self, stage: Stage) -> None:
        self.stage, part = stage, partial(self._part, stage)
        observed = None if stage.imputed else part(self.observed)
        if observed is not None and stage.share < 1:
            observed = observed & (self.rng.random((*observed.shape[:-1], 1)) < stage.share)
        self.model = partial(self._model, stage.solver, observed, part)
        data = self.inputs[np.sort(self._order[: stage.functions])], part(self._imputed)
        self.landscape = Landscape(self.model, (), {}, self.seed, data)

    def search(self, starts: int, track: Callable[[Iterable], Iterable]) -> None:
        """Come near the mode of the plan's cheaper likelihood."""
        self._enter(self.plan.search)
        landscape = self.landscape
        # A few steps tell the starts apart. Only the best goes on, unless rivals are of interest.
        steps = _SEARCH_STEPS if self.name == "custom" or starts == 1 else _FIRST_STEPS
        self._ends = landscape.search(track(landscape.starts(starts)), steps)
        if steps == _FIRST_STEPS:
            self._ends = landscape.search([self.best_position], _SEARCH_STEPS)
        for _ in range(_IMPUTATION_ROUNDS * self.stage.imputed):
            white = self.rng.normal(size=self.outputs.shape)
            self._imputed = np.asarray(_complete(self._at_best_end(), white))
            landscape.data = (landscape.data[0], self._part(self.stage, self._imputed))
            self._ends = landscape.search([self.best_position], _SEARCH_STEPS)

    @property
    def best_position(self) -> np.ndarray:
        """Where the search has come to."""
        return self._ends[0][0]

    def converge(self, final: bool, curvature: bool, on_gradient: Callable[[], object]) -> None:
        """Find `mode`, of the `final` likelihood or the cheaper one, and if asked its curvature."""
        self.landscape.on_gradient = on_gradient
        self.mode, self.rival = self.landscape.modes(self._ends)
        if final and self.plan.final != self.stage:
            self._enter(self.plan.final)
            self.landscape.on_gradient = on_gradient
            self.mode = self.landscape.follow(self.mode, curvature)

    def hold_params(self) -> list[str]:
        """Fix each `numpyro.param` at the mode, so that only the rest is sampled; and name them."""
        sites = self.landscape.unravel(self.mode.position)
        held = {name: x for name, x in sites.items() if name.endswith(FREE_SUFFIX)}
        if held:
            self.prior = handlers.condition(self.prior, data=held)
            vars(self).pop("_constrain", None)
            self._enter(self.stage)
            rest = ravel_pytree({name: x for name, x in sites.items() if name not in held})[0]
            self.mode = self.landscape.polish(np.asarray(rest, float))
        return [name.removesuffix(FREE_SUFFIX) for name in held]

    def _at_best_end(self, solver: Solver | None = None) -> Ensemble:
        ensemble = self.ensemble(self.values(self.best_position[None]))
        processes = replace(ensemble.processes, solver=solver or self.plan.solver)
        return Ensemble(processes, ensemble.outputs).with_factors()

    def values(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        """The values `(draws, ...)` of all the hyperparameters' sites."""
        draws = [self._constrain(position) for position in positions]
        return jax.tree.map(lambda *values: np.stack(values), *draws)

    @cached_property
    def _constrain(self) -> Callable[[np.ndarray], dict[str, Array]]:
        def constrain(position: Array) -> dict[str, Array]:
            model = handlers.seed(self.hyperparameters, 0)
            return constrain_fn(model, (), {}, self.landscape.unravel(position), True)

        return jax.jit(constrain)

    def ensemble(self, values: dict[str, np.ndarray]) -> Ensemble:
        """The process on all the data, at each draw."""
        model = partial(self._model, self.plan.solver, self.observed, lambda noise: noise)
        ensemble = replay(model, values, (self.inputs, self.outputs), {}, SITE)[1]
        processes = replace(ensemble.processes, out_channels=self.data.out_channels)
        return Ensemble(processes, ensemble.outputs)

    def score(self, solver: Solver | None = None) -> float:
        """`held_out_error` where the search has come to."""
        return self.held_out_error(validate(self._at_best_end(solver), self.data.groups))

    def held_out_error(self, validation: Validation) -> float:
        """The error on held-out functions, as a share of the outputs' spread."""
        outputs, varying = self.data.outputs, self.data.varying
        spread = outputs.std(0)[self.data.grid.free][:, varying]
        errors = (validation.errors * self.units.outputs.scale)[..., varying]
        squares = (errors**2 / np.mean(spread**2, 0)).reshape(len(errors), -1)
        score = np.sqrt(np.nanmean(squares[np.isfinite(squares).any(1)], axis=1)).mean()
        return float(score) if np.isfinite(score) else np.inf


@jax.jit
def _complete(ensemble: Ensemble, white: Array) -> Array:
    """The outputs, with their gaps drawn given the rest."""
    process: Process
    process, factors = ensemble.member(jnp.array(0))
    white = jnp.moveaxis(white.reshape(*white.shape[:-1], process.channel_groups, -1), -2, 0)
    return merge_groups(map_groups(lambda pair: pair[0].completed(pair[1]), (factors, white)))
