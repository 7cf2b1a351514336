"""Draws of the hyperparameters, each conditioned on the data."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import xarray
from jax import Array
from jax.typing import ArrayLike
from numpyro.infer import MCMC, SVI

from numpyro_ino.checks import check_count
from numpyro_ino.distributions import Prediction
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.mixture import Mixture
from numpyro_ino.distributions.process import Process
from numpyro_ino.distributions.query import Query, as_layers_read
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.symmetry import Symmetry
from numpyro_ino.inference.averaging import Partner
from numpyro_ino.inference.calibration import Calibration
from numpyro_ino.inference.draws import Draws
from numpyro_ino.inference.prior import PriorDraws
from numpyro_ino.inference.thinning import evenly
from numpyro_ino.inference.validation import Validation, validate
from numpyro_ino.io import storage
from numpyro_ino.kernels import Kernel
from numpyro_ino.labels import Labels
from numpyro_ino.labels.runs import Runs
from numpyro_ino.posterior import report
from numpyro_ino.posterior.by_draw import at_draws, averaged
from numpyro_ino.posterior.from_model import calibration_of, replayed_fields, svi_samples
from numpyro_ino.posterior.groups import Groups
from numpyro_ino.posterior.new_runs import NewRuns, TrainingInputs
from numpyro_ino.posterior.other_points import OtherPoints
from numpyro_ino.posterior.padding import with_spare_room
from numpyro_ino.posterior.predictive_checks import PredictiveChecks
from numpyro_ino.posterior.rollout import check_can_roll_out, roll_out
from numpyro_ino.posterior.to_user import ToUser
from numpyro_ino.posterior.trajectories import LONGEST_HORIZON, path_scale
from numpyro_ino.posterior.uncertain_inputs import output_spread
from numpyro_ino.posterior.updating import (
    check_inputs_suffice,
    check_still_constant,
    new_outputs,
    screened,
    with_more_data,
)
from numpyro_ino.precision import array_module, in_float64, is_concrete, to_numpy
from numpyro_ino.preprocessing.similarity import (
    InputRange,
    as_groups,
    first_copies,
    held_out_groups,
)
from numpyro_ino.preprocessing.units import StandardUnits, Units
from numpyro_ino.solvers import Solver

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """A fitted operator. It comes from `fit`, `load`, `from_mcmc`, `from_svi` or `from_samples`.

    It holds the data and each draw's kernel, noise and loc, and computes in float64. Predictions
    mix over evenly spaced draws: as many as the job's size allows, and from `fit` at most 32.
    `thin` sets the number.

    Attributes:
        method: `"nuts"`, `"laplace"` or `"map"` from `fit`; else `"mcmc"`, `"svi"` or `"samples"`.
        calibration: How the bands are rescaled, or None if they are the model's own.
        prior: The name of the prior that `fit` kept. If it averages several, `kernel`, `samples`,
            `idata` and `summary` describe this one.
        scores: Each prior's error on held-out functions, as a share of the outputs' spread. A
            clear winner or loser on the inducing solver is scored with fewer inducing points.
        pareto_k: The check of a Laplace fit. Below 0.7 it can be trusted.
        notes: What `fit` chose and skipped.

    Examples:
        >>> import numpyro, numpyro_ino as ino
        >>> grid = ino.Grid(8)
        >>> def model(f, u):
        ...     lengthscale = numpyro.sample("lengthscale", numpyro.distributions.LogNormal())
        ...     operator = ino.InfiniteNO(ino.MaternConv(lengthscale, 1.5), f, grid, noise=0.1)
        ...     numpyro.sample("u", operator, obs=u)
        >>> f, u = np.random.default_rng(0).normal(size=(2, 5, 8))
        >>> posterior = Posterior.from_samples(model, {"lengthscale": np.array([0.9, 1.1])}, f, u)
        >>> posterior.predict(f[0]).mean.shape
        (8,)
    """

    _ensemble: Ensemble
    _draws: Draws
    _used: np.ndarray
    _site: str
    method: str
    _units: Units
    _groups: np.ndarray | None = None
    calibration: Calibration | None = None
    prior: str | None = None
    scores: dict[str, float] = field(default_factory=dict)
    pareto_k: float | None = None
    notes: tuple[str, ...] = ()
    _partners: tuple[Partner, ...] = ()
    _prior_draws: PriorDraws | None = None
    _growing: bool = False  # after an update, which others may follow

    @classmethod
    @in_float64
    def from_mcmc(
        cls,
        mcmc: MCMC,
        *args: Any,
        model_kwargs: Mapping[str, Any] | None = None,
        site: str | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
        calibrate: bool = False,
        groups: ArrayLike | None = None,
    ) -> "Posterior":
        """Replay the model of a finished run at each of its draws.

        Args:
            args, model_kwargs: The model's arguments, as they were given to `mcmc.run`.
            site: Which operator to predict with, if the model has several.
            dims, coords: As in ArviZ: the names of each site's axes, and the labels along them.
                Plates name their own axes.
            calibrate: Whether to rescale the bands by the errors on held-out functions.
            groups: `(n,)` labels. Functions that share one are held out together.
        """
        model = getattr(getattr(mcmc, "sampler", None), "model", None)
        if model is None:
            raise TypeError(
                "from_mcmc takes a numpyro.infer.MCMC whose sampler has a model. For draws from "
                "elsewhere, use Posterior.from_samples(model, samples, *args)."
            )
        options = model_kwargs, site, dims, coords
        parts = replayed_fields(model, Draws.from_mcmc(mcmc), args, *options)
        return cls(method="mcmc", **parts)._holding_out(groups, calibrate)

    @classmethod
    @in_float64
    def from_samples(
        cls,
        model: Callable,
        samples: Mapping[str, ArrayLike],
        *args: Any,
        model_kwargs: Mapping[str, Any] | None = None,
        site: str | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
        calibrate: bool = False,
        groups: ArrayLike | None = None,
    ) -> "Posterior":
        """As `from_mcmc`, for `samples` of shape `(draws, ...)` by site."""
        options = model_kwargs, site, dims, coords
        parts = replayed_fields(model, Draws.from_samples(samples), args, *options)
        return cls(method="samples", **parts)._holding_out(groups, calibrate)

    @classmethod
    @in_float64
    def from_svi(
        cls,
        svi: SVI,
        result: Any,
        *args: Any,
        model_kwargs: Mapping[str, Any] | None = None,
        num_samples: int = 200,
        seed: int = 0,
        **options: Any,
    ) -> "Posterior":
        """As `from_mcmc`, for draws from a trained guide. A point estimate gives one draw.

        Args:
            result: What `svi.run` or `svi.get_params` returned. It also sets the model's own
                `numpyro.param` sites.
            options: `site`, `dims`, `coords`, `calibrate` and `groups`, as in `from_mcmc`.
        """
        model, samples = svi_samples(svi, result, args, model_kwargs or {}, num_samples, seed)
        posterior = cls.from_samples(model, samples, *args, model_kwargs=model_kwargs, **options)
        return replace(posterior, method="svi")

    @property
    def grid(self) -> Domain:
        """The grid of the training outputs."""
        return self._units.domain

    @property
    def averaged(self) -> tuple[str, ...]:
        """The names of the priors whose predictions are averaged with those of `prior`."""
        return tuple(partner.name for partner in self._partners)

    @property
    def symmetries(self) -> list[Symmetry]:
        """Those that generate the group which the predictions obey."""
        group = self._ensemble.processes.kernel.averaged_over
        return list(group.symmetries) if group else []

    @property
    def solver(self) -> Solver:
        """The solver that predicts. Its `exact` is false if it approximates the data it reads."""
        return self._ensemble.processes.solver

    @property
    def samples(self) -> dict[str, np.ndarray]:
        """The draws of each site, `(draws, ...)`."""
        return self._draws.flat()

    def __len__(self) -> int:
        """The number of draws."""
        return len(self._draws)

    def kernel(self, draw: int = 0) -> Kernel:
        """One draw's kernel. From `fit`, it is for standardised data."""
        draw = range(len(self))[draw]
        return jax.tree.map(lambda x: x[draw if len(x) > 1 else 0], self._ensemble.processes.kernel)

    @in_float64
    def predict(
        self,
        inputs: ArrayLike | None = None,
        *,
        parameters: ArrayLike | None = None,
        grid: Domain | None = None,
        input_grid: Domain | None = None,
        loc: ArrayLike | Callable | None = None,
        noise: ArrayLike | Callable | None = None,
        include_noise: bool = True,
        calibrate: bool = True,
        screen: bool = True,
    ) -> Prediction:
        """The distribution of the outputs for new inputs, in the user's units.

        It works under `jit` and `grad` once `numpyro.enable_x64()` has been called.

        Args:
            inputs: `(n_new, *grid.shape[, channels])`, or one function of exactly `grid.shape`.
                For a surrogate from `fit` they may have gaps, which widen the bands.
            parameters: `(n_new, p)`, if `fit` was given any.
            grid: That of the new inputs and outputs, if it is not the training grid. A surrogate
                from `fit` interpolates the inputs to the training grid. Where the inputs have a
                domain of their own, it moves only the outputs. After training on a mesh it may be
                another mesh, or `Mesh(points)` for any points within; the inputs may then stay on
                the training mesh.
            input_grid: That of the new inputs, if it is not the one that `grid` implies.
            loc, noise: Those of the new outputs, before any transform. They are required where they
                varied by function in training. Each may be a function of one draw's samples, as in
                `loc=lambda s: s["slope"] * inputs`. A surrogate from `fit` has no `loc`.
            include_noise: False for the operator's own outputs, without noise or residual.
            calibrate: False for the model's own bands.
            screen: False to take the inputs as they are. A fill value such as -9999 is then no gap,
                and under `jit` they must be complete, which compiles about twice as fast.
        """
        units = self._units
        units.check_arguments(inputs, parameters, loc)
        grid = units.requested(grid)
        self.grid.check_same_domain(domain := self.grid if grid is None else grid)
        runs = NewRuns.of(
            self._training_inputs, inputs, parameters, grid, input_grid, screen=screen
        )
        labels = units.names.outputs.moved(self.grid, domain)
        loc, noise = self._at_draws(self._used, loc, noise, labels, domain, runs)
        query = partial(
            Posterior._query, grid=grid, include_noise=include_noise, calibrate=calibrate
        )
        queries = (
            first := query(self, runs, loc, noise),
            *(query(each, runs, loc, averaged(noise)) for each in self._others),
        )
        self._warn_if_far(first.inputs, first.input_domain)
        if isinstance(first.interpolation, OtherPoints):
            transform = first.interpolation.target_transform
        else:
            transform = units.transform.on(self.grid, domain)
        mixture = Mixture(queries, units.inside(domain), transform)
        return Prediction(mixture, labels, runs.labels if units.names.same_runs else None)

    @in_float64
    def input_distance(
        self,
        inputs: ArrayLike | None = None,
        *,
        parameters: ArrayLike | None = None,
        grid: Domain | None = None,
        input_grid: Domain | None = None,
    ) -> np.ndarray:
        """How far new inputs lie outside the training ones. The arguments are `predict`'s.

        It is an input's distance from the mean training input, over that of the furthest training
        input: in size or in roughness, and in whichever channel or parameter makes it largest.

        Returns:
            `(n_new,)`, or a scalar for one function. Up to about 1 an input is like the training
            ones. Above 2, `predict` and `rollout` warn that the bands cannot be trusted.
        """
        grid = self._units.requested(grid)
        runs = NewRuns.of(self._training_inputs, inputs, parameters, grid, input_grid, screen=False)
        distances = self._input_range.distance(np.asarray(self._standard_inputs(runs)))
        return distances[0] if runs.single else distances

    @in_float64
    def rollout(
        self,
        initial: ArrayLike,
        steps: int,
        *,
        key: Array,
        count: int,
        parameters: ArrayLike | None = None,
        include_noise: bool = True,
    ) -> Array:
        """Apply a one-step operator again and again, to its own outputs.

        Each path is one operator: it keeps one draw of the hyperparameters, and each step is
        drawn given the path's earlier ones. If the training pairs of a calibrated surrogate join
        up into trajectories, the first call holds those out, and rescales the paths to fit them.

        Args:
            initial: `(n, *grid.shape[, channels])`, or one function.
            count: The number of paths from each initial state.
            parameters: `(n, p)`, if `fit` was given any. They stay fixed along a path.
            include_noise: False to leave the noise out of the states, as suits measurement error.

        Returns:
            The states after each step, `(count, n, steps, *grid.shape[, channels])`.
        """
        check_count("steps", steps)
        check_count("count", count)
        check_can_roll_out(units := self._units, initial)
        runs = NewRuns.of(self._training_inputs, initial, parameters, self.grid, name="initial")
        start = runs.interpolated(), runs.scalars
        errors = runs.errors() if runs.is_uncertain else None
        members = (self, *self._others)[:count]
        keys = jax.random.split(key, len(members)) if len(members) > 1 else [key]
        parts = []
        for turn, each in enumerate(members):
            operator = each._predictor, each._ready_units, each.calibration
            share, scale = len(range(turn, count, len(members))), each._path_scale
            paths = roll_out(
                *operator, *start, steps, keys[turn], share, include_noise, scale, errors
            )
            parts.append(to_numpy(paths))
        # The priors take turns, so that any few paths show them all.
        order = np.argsort(np.argsort(np.arange(count) % len(members), kind="stable"))
        paths = array_module(parts).concatenate(parts)[order]
        paths = paths if self._ensemble.processes.out_channels else paths[..., 0]
        self._warn_if_far(self._standard_inputs(runs), self._inputs_on)
        return jax.device_put(units.names.outputs.to_user(paths[:, 0] if runs.single else paths))

    @in_float64
    def update(
        self,
        inputs: ArrayLike | None,
        outputs: ArrayLike,
        *,
        parameters: ArrayLike | None = None,
        loc: ArrayLike | Callable | None = None,
        noise: ArrayLike | Callable | None = None,
        screen: bool = True,
    ) -> "Posterior":
        """A posterior that is also conditioned on more runs. NaN marks a missing output.

        It keeps the draws, the standardisation and the calibration: nothing is inferred again.
        Only the last stage gets the runs: it corrects the earlier ones as they are. Its predictions
        keep spare room for runs, so that a loop of updates seldom compiles.
        `loc` and `noise` are those of the new runs, as in `predict`, and `screen` is as in `fit`.
        """
        self._units.check_arguments(inputs, parameters, loc)
        labels, notes = self._units.names.outputs, list(self.notes)
        given = labels.read("outputs", outputs, self.grid)
        runs = NewRuns.of(self._training_inputs, inputs, parameters, outputs=given, screen=screen)
        values = labels.to_grid(new_outputs(given.values, runs, self._ensemble), 1)
        values = screened(values, runs, self._ensemble, notes.append) if screen else values
        check_still_constant(values, self._ensemble, self._units)
        loc, noise = self._at_draws(np.arange(len(self)), loc, noise, labels, self.grid, runs)
        if runs.is_uncertain:
            check_inputs_suffice(self._query(runs, None, averaged(noise), grid=None))
        ensemble = with_more_data(self._ensemble, self._ready_units, runs, values, loc, noise)
        added_runs = runs, values, loc, averaged(noise)
        partners = tuple(
            replace(x, ensemble=to_numpy(with_more_data(x.ensemble, x.units, *added_runs)))
            for x in self._partners
        )
        groups = self._groups
        if groups is not None:
            added = ensemble.outputs.shape[1] - len(groups)
            groups = np.concatenate([groups, groups.max() + 1 + np.arange(added)])
        updated = replace(self, _ensemble=to_numpy(ensemble), _partners=partners, _groups=groups)
        draws = self._draws.with_more_labels(labels.run, runs.labels)
        return replace(updated, notes=tuple(notes), _draws=draws, _prior_draws=None, _growing=True)

    def thin(self, count: int) -> "Posterior":
        """A posterior of `count` evenly spaced draws, all of which its predictions mix over."""
        check_count("count", count)
        kept = evenly(len(self._draws), count)
        ensemble, draws = self._ensemble.select(kept), self._draws.select(kept)
        return replace(self, _ensemble=ensemble, _draws=draws, _used=np.arange(len(kept)))

    @cached_property
    def idata(self) -> Any:
        """The draws for ArviZ: an `InferenceData`, or from ArviZ 1 on a `DataTree`.

        Its `log_likelihood` and `posterior_predictive` are for each function given the others, in
        the user's units and uncalibrated. They and `prior_predictive` are computed when first read,
        at a factorisation or two for each draw.
        """
        return in_float64(self._arviz.inference_data)()

    @cached_property
    def pit_idata(self) -> Any:
        """What `az.loo_pit` and `az.plot_loo_pit` take in place of `idata`.

        They need a log likelihood for each value. Here each value has its whole function's, so that
        the whole function is left out. `az.loo` would count it many times: give that `idata`.
        """
        self._require_observed("pit_idata")
        return in_float64(self._arviz.for_pit)()

    def loo_pit(self) -> xarray.DataArray:
        """The probability below each training output, with its whole function left out.

        It is exact at each draw. The draws are weighted as they would be without that function.

        Returns:
            The outputs' shape, with NaN at gaps and fixed points. If the model is right, the values
            are uniform between 0 and 1, though those of one function are not independent.
        """
        self._require_observed("loo_pit")
        return self._arviz.pit()

    @in_float64
    def summary(self) -> "pandas.DataFrame":
        """ArviZ's table of the hyperparameters, and below them the row `loo_error`.

        That is the mean of ‖error‖ / ‖output‖ over the training functions, each predicted from
        the others. A Laplace fit also has the row `pareto_k`.
        """
        extra = {"loo_error": report.relative_error(self._validation, self._units)}
        if self.pareto_k is not None:
            extra["pareto_k"] = self.pareto_k
        return report.summary(self.idata, self.method in ("nuts", "mcmc"), extra)

    @in_float64
    def save(self, path: str | os.PathLike, *, log_likelihood: bool | None = None) -> None:
        """Write one netCDF file, which `load` reads. If that fails, an older file stays whole.

        Args:
            log_likelihood: Whether to store that group, for those who open the file with ArviZ
                alone. By default it is stored if it is known, or takes only seconds.
        """
        storage.write(path, self, partial(self._arviz.to_save, log_likelihood))

    def __repr__(self) -> str:
        functions = self._ensemble.outputs.shape[1]
        draws = f"{len(self._draws)} draws ({self.method}), predicting with {len(self._used)}"
        if len(self._draws) == 1:
            draws = f"one draw ({self.method})"
        kind = f"functions on {self.grid}" if self.grid.ndim else "runs with scalar outputs"
        head = f"Posterior of {functions} {kind}: {draws}."
        return "\n".join([head, *self.notes])

    def __getstate__(self) -> dict[str, Any]:
        """The fields, without what is cached. JAX's own arrays may be unpickled in float32."""
        return {entry.name: to_numpy(getattr(self, entry.name)) for entry in fields(self)}

    def _query(
        self,
        runs: NewRuns,
        loc: Any,
        noise: Any,
        *,
        grid: Domain | None,
        include_noise: bool = True,
        calibrate: bool = True,
    ) -> Query:
        """This prior's part of `predict`."""
        process, units, domain = self._ensemble.processes, self._ready_units, grid or self.grid
        calibration = self.calibration if calibrate else None
        if calibration and noise is not None:
            calibration = calibration.with_given_noise()
        if calibration and not include_noise:
            calibration = calibration.for_the_operator(process.residual is not None)
        if isinstance(units, StandardUnits):  # which predict at their own nodes, and interpolate
            nodes, inputs, read_on = self.grid, self._standard_inputs(runs), self._inputs_on
        else:
            nodes, (inputs, read_on) = (
                domain,
                as_layers_read(runs.functions, runs.domain, grid, process),
            )
        moves = nodes is not domain and not nodes.same_points(domain)
        others = OtherPoints.of(nodes, domain, units.transform, calibration) if moves else None
        predictor, inside = self._predictor_on(nodes), units.inside(domain)
        query = Query.of(
            predictor, inputs, read_on, domain, loc, noise, include_noise, inside, others
        )
        outputs = units.outputs.on(self.grid, nodes)
        if noise is not None and not moves:
            query = replace(query, noise=query.noise / outputs.scale)
        calibration = calibration and calibration.on(self.grid, nodes)
        return replace(
            query,
            to_user=ToUser(outputs, calibration, units.unlearnt_spread),
            columns=output_spread(runs, predictor, units),
            single=runs.single,
        )

    def _standard_inputs(self, runs: NewRuns) -> Array:
        """New inputs like the process's own."""
        return self._ready_units.as_channels(runs.interpolated(), runs.scalars)

    def _at_draws(
        self, draws: np.ndarray, loc: Any, noise: Any, labels: Labels, domain: Domain, runs: NewRuns
    ) -> list[Any]:
        """`loc` and `noise` for these `draws`, aligned with `runs` and the outputs' `labels`."""
        samples = {k: x[draws] for k, x in self.samples.items() if callable(loc) or callable(noise)}

        def align(name: str, values: Any) -> Any:
            given = labels.read_broadcast(name, values, domain)
            return labels.to_grid(given.following(name, Runs(None, runs.labels), "the new runs"))

        given = {"loc": loc, "noise": noise}
        return [at_draws(name, x, samples, partial(align, name)) for name, x in given.items()]

    def _holding_out(self, groups: Any, calibrate: bool) -> "Posterior":
        """With these groups of functions, and if `calibrate` a calibration by holding each out."""
        posterior = replace(self, _groups=as_groups(groups, self._ensemble.outputs.shape[1]))
        if not calibrate:
            return posterior
        self._require_observed("calibrate=True")
        predictor, validation = posterior._predictor, posterior._validation
        calibration = calibration_of(self._ensemble, validation)
        return with_results(replace(posterior, calibration=calibration), predictor, validation)

    def _require_observed(self, feature: str) -> None:
        if len(self._ensemble.outputs) > 1:
            raise ValueError(
                f"{feature} needs observed outputs, but those of {self._site!r} are latent. Check "
                "the model's observed sites with numpyro.infer.Predictive."
            )

    @cached_property
    def _arviz(self) -> Groups:
        checks = PredictiveChecks(self._ensemble, self._units, len(self))
        return Groups(self._draws, checks, self._site, self._prior_draws)

    @cached_property
    def _others(self) -> tuple["Posterior", ...]:
        """A posterior of one draw for each partner."""
        one = Draws((1, 1), {}), np.zeros(1, int), self._site, "map"
        return tuple(
            Posterior(
                each.ensemble,
                *one,
                each.units,
                self._groups,
                each.calibration,
                _growing=self._growing,
            )
            for each in self._partners
        )

    def _path_scale(self, steps: int) -> np.ndarray:
        """The factor on a rollout's random steps, which is kept for each horizon."""
        if self.calibration is None:
            return np.ones(self._ensemble.outputs.shape[-1])
        noisy = self._ensemble.processes.noise.shape[1] == 1

        def roll(rest: Ensemble, units: Units, *arguments: Any) -> Any:
            initial, parameters, steps, count = arguments
            operator = rest.with_factors(), units.with_factors(), self.calibration
            return roll_out(*operator, initial, parameters, steps, jax.random.key(0), count, noisy)

        horizon, kept = min(steps, LONGEST_HORIZON), vars(self).setdefault("_path_scales", {})
        if horizon not in kept:
            with jax.core.eval_context():
                draw = self._ensemble.select(self._used[evenly(len(self._used), 1)])
                kept[horizon] = path_scale(draw, self._units, horizon, roll)
        return kept[horizon]

    @cached_property
    def _training_inputs(self) -> TrainingInputs:
        return TrainingInputs.of(self._units, np.asarray(self._ensemble.processes.inputs[0]))

    @cached_property
    def _input_range(self) -> InputRange:
        return InputRange.of(np.asarray(self._ensemble.processes.inputs[0]), self._inputs_on)

    @property
    def _inputs_on(self) -> Domain:
        return self._ensemble.processes.source.read_on(self._ensemble.processes.domain)

    def _warn_if_far(self, inputs: Array, domain: Domain) -> None:
        if is_concrete(inputs):
            with jax.core.eval_context():
                inputs = domain.interpolate(inputs, self._inputs_on)
            self._input_range.warn_if_far(np.asarray(inputs))

    @cached_property
    def _ready_units(self) -> Units:
        """The units, with any earlier stages factorised."""
        with jax.core.eval_context():
            return self._units.with_factors()

    @cached_property
    def _predictor(self) -> Ensemble:
        return self._factorised(self._ensemble)

    def _predictor_on(self, grid: Domain) -> Ensemble:
        """A finer grid needs factors of its own. Those for the latest one are kept."""
        refinement = self.solver.refinement(self._ensemble.processes.domain, grid)
        if max(refinement, default=1) == 1:
            return self._padded_predictor if self._growing else self._predictor
        kept = vars(self).get("_refined")
        if kept is None or kept.processes.refinement != refinement:
            ensemble = with_spare_room(self._ensemble) if self._growing else self._ensemble
            kept = vars(self)["_refined"] = self._factorised(ensemble.refined(refinement))
        return kept

    @cached_property
    def _padded_predictor(self) -> Ensemble:
        return self._factorised(with_spare_room(self._ensemble))

    def _factorised(self, ensemble: Ensemble) -> Ensemble:
        """The draws that predict, with concrete factors even if first needed under `jit`."""
        with jax.core.eval_context():
            return ensemble.select(self._used).with_factors()

    @cached_property
    def _validation(self) -> Validation:
        copies = first_copies(np.asarray(self._ensemble.processes.inputs[0]))
        return validate(self._predictor, held_out_groups(self._groups, copies))


def with_results(posterior: Posterior, predictor: Ensemble, validation: Validation) -> Posterior:
    """`posterior`, handed the factors and held-out predictions that it would otherwise compute."""
    vars(posterior).update(_predictor=predictor, _validation=validation)
    return posterior


def abstract_process(posterior: Posterior) -> Process:
    """One draw's process, with shapes for its arrays. Its domains may be padded."""
    return posterior._ensemble.abstract_process


def load(path: str | os.PathLike) -> Posterior:
    """Read a file that `Posterior.save` wrote. It runs no code from the file.

    Raises:
        ValueError: If the file is damaged, of another kind, or from a newer release.

    Examples:
        >>> prediction = load("surrogate.nc").predict(new_inputs)  # doctest: +SKIP
    """
    return storage.read(path, Posterior)
