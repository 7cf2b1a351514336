"""The leaf of every predictor: one process, conditioned at each draw of its hyperparameters."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np

from numpyro_ino.checks import as_channels, split_channels
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.new_inputs import as_layers_read
from numpyro_ino.domains.base import Domain
from numpyro_ino.kernels.residual import Residuals
from numpyro_ino.predictors.base import Predictor, Request, Training
from numpyro_ino.predictors.component import Component
from numpyro_ino.predictors.padding import with_spare_room
from numpyro_ino.predictors.thinning import evenly
from numpyro_ino.solvers import Solver, choose_solver
from numpyro_ino.solvers.kronecker.solver import Kronecker

_CACHES = "_factorised", "_padded", "_refined"


class ConditionedDraws(Predictor):
    """It factorises when it is first asked, and keeps the factors until `forget_factors`.

    Attributes:
        used: The draws over which predictions mix; None if `ensemble` has just those, factorised.
        samples: The sites at all the draws, `(draws, ...)`; None if they are the posterior's own.
        infers_noise: Whether the noise depends on the hyperparameters, and so may be recalibrated.
        growing: Whether it has been updated. It then keeps spare room for further runs.
    """

    ensemble: Ensemble
    used: np.ndarray | None
    samples: dict[str, np.ndarray] | None = None
    infers_noise: bool = eqx.field(static=True, default=True)
    growing: bool = eqx.field(static=True, default=False)

    def components(self, request: Request) -> list[Component]:
        process, domain = self.ensemble.processes, request.domain
        inputs, on = as_layers_read(request.functions, request.scalars, request.on, domain, process)
        factorise = partial(self._factorised_for, domain if request.rows is None else None)
        return [Component(factorise, inputs, on, domain, process.domain)]

    @property
    def training(self) -> Training:
        process, outputs = self.ensemble.processes, np.asarray(self.ensemble.outputs[0])
        return Training(
            *split_channels(np.asarray(process.inputs[0]), process.parameters),
            outputs,
            self.ensemble.observed,
            process.source.read_on(process.domain),
            process.domain,
        )

    def given(self, training: Training) -> "ConditionedDraws":
        old, own = self.ensemble.processes, self.ensemble.abstract_process
        on = own.source.read_on(own.domain) if training.functions is None else training.on
        inputs = as_channels(training.functions, training.scalars, on)[None]
        outputs = np.nan_to_num(training.outputs, posinf=0, neginf=0)[None]
        count, added = own.covariance.count, len(training.outputs) - own.covariance.count
        if len(self.ensemble.outputs) > 1:  # latent outputs, which differ between draws
            outputs = _joined(self.ensemble.outputs, outputs[:, count:], count, added)
        if len(old.inputs) > 1:  # of which `training` has only the first draw's
            inputs = _joined(old.inputs, inputs[:, count:], count, added)
        present: Any = None if training.present is None else training.present[None]
        processes = replace(old, inputs=inputs, present=present)
        if not added:
            return replace(self, ensemble=Ensemble(processes, outputs))

        noise = training.noise
        if noise is not None and self.samples is not None:  # it was given for other draws
            noise = noise.mean(0, keepdims=True)
        if noise is not None and own.noise.shape[0] == 1 and np.all(old.noise == noise):
            noise = None  # so that all functions still share it
        loc, noise = (
            _joined(*x, count, added) for x in ((old.own_loc, training.loc), (old.noise, noise))
        )
        units = old.units
        units = units and replace(units, scale=_joined(units.scale, training.scale, count, added))
        if units and old.is_shifted:
            loc, units = old.loc, replace(units, offset=loc)
        residual = _with_more_groups(old.residual, training.groups, added)
        processes = replace(processes, loc=loc, noise=noise, units=units, residual=residual)
        ensemble = Ensemble(processes, outputs)
        ensemble = _with_suitable_solver(ensemble.observing(training.observed))
        return replace(self, ensemble=ensemble, growing=True)

    def with_leaves(self, change: Callable[[Any], Any], earlier: bool = False) -> Any:
        return change(self)

    def at(self, draws: np.ndarray) -> "ConditionedDraws":
        """With only these draws, which all predict. They count round again past the last."""
        count = max([len(self.ensemble), *map(len, (self.samples or {}).values())])
        draws = draws % count if count > 1 or self.samples is None else np.zeros(1, int)
        samples = self.samples and {name: x[draws] for name, x in self.samples.items()}
        ensemble = self.ensemble.select(draws)
        return replace(self, ensemble=ensemble, used=np.arange(len(draws)), samples=samples)

    def with_samples(self, samples: dict[str, np.ndarray]) -> "ConditionedDraws":
        """The same leaf with these `samples`, and with any factors that it has."""
        leaf = replace(self, samples=samples)
        vars(leaf).update({k: x for k, x in vars(self).items() if k in _CACHES})
        return leaf

    def solved_by(self, solver: Solver) -> "ConditionedDraws":
        """The same draws, conditioned by another solver."""
        processes = replace(self.ensemble.processes, solver=solver)
        return replace(self, ensemble=Ensemble(processes, self.ensemble.outputs))

    def ready(self, most: int | None = None) -> "ConditionedDraws":
        """With only the draws that predict, or `most` of them, and their factors as its leaves."""
        ensemble = self._factorised
        if most is not None and most < len(ensemble):
            ensemble = ensemble.select(evenly(len(ensemble), most))
        return ConditionedDraws(ensemble, None, None, self.infers_noise)

    def forget_factors(self) -> None:
        """Free the memory that they take. They are computed again if they are needed."""
        for name in _CACHES:
            vars(self).pop(name, None)

    # Before Python 3.12, `cached_property` would make the threads of all leaves take turns.
    def _cached(self, name: str, ensemble: Callable[[], Ensemble]) -> Ensemble:
        if name not in vars(self):
            vars(self)[name] = self._with_factors(ensemble())
        return vars(self)[name]

    @property
    def _factorised(self) -> Ensemble:
        return self._cached("_factorised", lambda: self.ensemble)

    @property
    def _padded(self) -> Ensemble:
        return self._cached("_padded", lambda: with_spare_room(self.ensemble))

    def _factorised_for(self, domain: Domain | None) -> Ensemble:
        """For new runs on `domain`. A finer grid needs its own factors, and the latest are kept."""
        if domain is None:
            return self._factorised
        process = self.ensemble.processes
        refinement = process.solver.refinement(process.domain, domain)
        if max(refinement, default=1) == 1:
            return self._padded if self.growing else self._factorised
        kept = vars(self).get("_refined")
        if kept is None or kept.processes.refinement != refinement:
            ensemble = with_spare_room(self.ensemble) if self.growing else self.ensemble
            kept = vars(self)["_refined"] = self._with_factors(ensemble.refined(refinement))
        return kept

    def _with_factors(self, ensemble: Ensemble) -> Ensemble:
        """The factors are concrete, even if they are first needed under `jit`."""
        if self.used is None and ensemble.factors is not None:
            return ensemble
        if isinstance(ensemble.outputs, jax.core.Tracer):  # they were too large to keep
            return ensemble
        with jax.core.eval_context():
            return (ensemble if self.used is None else ensemble.select(self.used)).with_factors()


def _joined(before: Any, new: Any, count: int, added: int) -> Any:
    """Two arrays `(draws, functions, ...)`, which broadcast; or the first, if the other is None."""
    if new is None:
        return before
    draws = max(len(before), len(new))
    rest = np.maximum(before.shape[2:], new.shape[2:])
    parts = (before, count), (new, added)
    return np.concatenate([np.broadcast_to(x, (draws, n, *rest)) for x, n in parts], 1)


def _with_more_groups(residual: Residuals | None, groups: Any, added: int) -> Residuals | None:
    """A run without a label gets NaN, which equals no other."""
    if residual is None or not residual.shared:
        return residual
    numbers = np.full((added, len(residual.shared)), np.nan)
    if groups is not None:
        numbers, residual = residual.read_groups(groups, added)
    columns = iter(numbers.T)
    return residual.regrouped(lambda before: np.r_[before[0], next(columns)][None])


def _with_suitable_solver(ensemble: Ensemble) -> Ensemble:
    """New noise may rule the Kronecker solver out; or, as new gaps may, a rotation of channels."""
    process = ensemble.abstract_process
    by_draw = np.moveaxis(np.asarray(ensemble.processes.noise), 0, -1).reshape(
        *process.noise.shape[:-1], -1
    )
    noise = process.noise_structure._replace(values=by_draw)
    job, solver = (process.covariance, noise), process.solver
    may_outgrow = isinstance(solver, Kronecker) or process.channel_covariance is not None
    outgrown = may_outgrow and solver.obstacle(*job)
    solver = choose_solver("auto" if outgrown else solver, *job)
    return replace(ensemble, processes=replace(ensemble.processes, solver=solver))
