"""Draws of the hyperparameters, each conditioned on the data."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
import pandas
import xarray
from jax import Array
from jax.typing import ArrayLike
from numpyro.infer import MCMC, SVI

from numpyro_ino.checks import check_count, warn
from numpyro_ino.distributions import Prediction
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.mixture import Mixture
from numpyro_ino.distributions.query import Query
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.symmetry import Symmetry
from numpyro_ino.inference.draws import Draws
from numpyro_ino.inference.models import Bound
from numpyro_ino.inference.prior import PriorDraws
from numpyro_ino.inference.replay import Replay
from numpyro_ino.io import storage
from numpyro_ino.kernels import Kernel
from numpyro_ino.labels import Labels
from numpyro_ino.labels.runs import Runs
from numpyro_ino.posterior import report, updating
from numpyro_ino.posterior.by_draw import for_runs
from numpyro_ino.posterior.from_model import Reading, latent_error, svi_samples
from numpyro_ino.posterior.groups import Groups
from numpyro_ino.posterior.new_runs import NewRuns, TrainingInputs
from numpyro_ino.posterior.predictive_checks import PredictiveChecks
from numpyro_ino.posterior.rollout import check_can_roll_out, roll_out
from numpyro_ino.posterior.trajectories import LONGEST_HORIZON, path_scale
from numpyro_ino.posterior.uncertain_inputs import output_spread
from numpyro_ino.precision import in_float64, is_concrete, to_numpy
from numpyro_ino.predictors.base import Predictor
from numpyro_ino.predictors.calibrated import calibrations_of, uncalibrated
from numpyro_ino.predictors.calibration import Calibration
from numpyro_ino.predictors.component import Component
from numpyro_ino.predictors.cross_validation import cross_validate, with_few_draws
from numpyro_ino.predictors.thinning import evenly
from numpyro_ino.preprocessing.folds import Folds, as_labels
from numpyro_ino.preprocessing.layout import Layout
from numpyro_ino.preprocessing.similarity import InputRange
from numpyro_ino.solvers import Solver, adapted


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """A fitted operator, from `fit`, `infer`, `load`, `from_mcmc`, `from_svi` or `from_samples`.

    It holds the data and each draw's kernel, noise and loc, and computes in float64. Predictions
    mix over evenly spaced draws: as many as the job's size allows, and from `fit` or `infer` at
    most 32. `thin` sets the number. After `average` or a `Stage`, the draws that `samples`,
    `kernel` and `summary` show are those of the first member, or of the last stage.

    Attributes:
        method: `"nuts"`, `"laplace"` or `"map"`; or else `"mcmc"`, `"svi"` or `"samples"`.
        prior, averaged: The names of the prior that `fit` kept, and of any that it averages with.
        scores: Each prior's error on held-out functions, as a share of the outputs' spread.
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

    predictor: Predictor
    draws: Draws
    site: str
    method: str
    layout: Layout
    folds: Folds
    prior_draws: PriorDraws | None = None
    prior: str | None = None
    averaged: tuple[str, ...] = ()
    scores: dict[str, float] = field(default_factory=dict)
    pareto_k: float | None = None
    notes: tuple[str, ...] = ()
    _decisions: tuple[tuple, ...] = ()
    _symmetries: tuple[Symmetry, ...] = ()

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
        calibrate: bool | None = None,
        groups: ArrayLike | None = None,
        order: ArrayLike | None = None,
    ) -> "Posterior":
        """Replay the model of a finished run at each of its draws.

        Args:
            args, model_kwargs: The model's arguments, as they were given to `mcmc.run`.
            site: Which operator to predict with, if the model has several.
            dims, coords: As in ArviZ: the names of each site's axes, and the labels along them.
                Plates name their own axes.
            calibrate: Whether to rescale the bands by the errors on held-out functions. By default
                it does, unless the operator's outputs are latent or there is only one function.
            groups, order: How to hold functions out, as in `fit`.
        """
        model = getattr(getattr(mcmc, "sampler", None), "model", None)
        if model is None:
            raise TypeError(
                "from_mcmc takes a numpyro.infer.MCMC whose sampler has a model. For draws from "
                "elsewhere, use Posterior.from_samples(model, samples, *args)."
            )
        options = site, dims, coords, calibrate, groups, order
        return cls._replayed("mcmc", model, Draws.from_mcmc(mcmc), args, model_kwargs, *options)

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
        calibrate: bool | None = None,
        groups: ArrayLike | None = None,
        order: ArrayLike | None = None,
    ) -> "Posterior":
        """As `from_mcmc`, for `samples` of shape `(draws, ...)` by site."""
        draws, options = Draws.from_samples(samples), (site, dims, coords, calibrate, groups, order)
        return cls._replayed("samples", model, draws, args, model_kwargs, *options)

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
            options: `site`, `dims`, `coords`, `calibrate`, `groups` and `order`, as in `from_mcmc`.
        """
        model, samples = svi_samples(svi, result, args, model_kwargs or {}, num_samples, seed)
        posterior = cls.from_samples(model, samples, *args, model_kwargs=model_kwargs, **options)
        return replace(posterior, method="svi")

    @classmethod
    def _replayed(
        cls,
        method: str,
        model: Callable,
        draws: Draws,
        args: tuple,
        kwargs: Mapping[str, Any] | None,
        site: str | None,
        *options: Any,
    ) -> "Posterior":
        sites, reading = draws.flat(), Reading((*args, *(kwargs or {}).values()), *options)
        replay = Replay(Bound.of(model, args, kwargs or {}), site, sites, unconstrained=False)
        parts = reading.fields(replay, sites, replay.at(sites), draws)
        return cls(method=method, prior_draws=replay.prior_draws(sites), **parts)

    @property
    def grid(self) -> Domain:
        """The grid of the training outputs."""
        return self.layout.domain

    @property
    def calibration(self) -> Calibration | None:
        """How the bands are rescaled, or None if they are the model's own."""
        return calibrations_of(self.predictor)[0]

    @property
    def symmetries(self) -> list[Symmetry]:
        """Those that generate the group which the predictions obey."""
        return list(self._symmetries)

    @property
    def solver(self) -> Solver:
        """The solver that predicts. Its `exact` is false if it approximates."""
        process = self.ensemble.abstract_process
        return adapted(process.solver, process.covariance)

    @property
    def ensemble(self) -> Ensemble:
        return self.predictor.leaves()[0].ensemble

    @property
    def cost(self) -> float:
        """The operations that it takes to condition every operator, at the draws that predict."""
        leaves = self.predictor.leaves(earlier=True)
        return float(sum(leaf.ensemble.select(leaf.used).work for leaf in leaves))

    @property
    def decisions(self) -> pandas.DataFrame:
        """A row for everything that `fit` tried or skipped, in order.

        The `error` is on held-out functions, as a share of the outputs' spread. Its
        `standard_error` is that of the difference from the best so far. `work` counts the
        floating-point operations that were spent, and the `reason` says why it was `kept` or not.
        """
        columns = ["name", "error", "standard_error", "work", "kept", "reason"]
        return pandas.DataFrame(list(self._decisions), columns=columns)

    @property
    def samples(self) -> dict[str, np.ndarray]:
        """The draws of each site, `(draws, ...)`."""
        return self.draws.flat()

    def __len__(self) -> int:
        """The number of draws."""
        return len(self.draws)

    def kernel(self, draw: int = 0) -> Kernel:
        """One draw's kernel. From `fit`, it is for standardised data."""
        draw = range(len(self))[draw]
        return jax.tree.map(lambda x: x[draw if len(x) > 1 else 0], self.ensemble.processes.kernel)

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
        grid, names = self.layout.requested(grid), self.layout.names
        self.grid.check_same_domain(domain := self.grid if grid is None else grid)
        runs = NewRuns.of(self._inputs, inputs, parameters, grid, input_grid, screen=screen)
        labels = names.outputs.moved(self.grid, domain)
        predictor = self.predictor if calibrate else uncalibrated(self.predictor)
        queries = self._queries(predictor, runs, domain, labels, loc, noise, include_noise)
        self._warn_if_far(queries[0].inputs, queries[0].input_domain)
        mixture = Mixture.of(queries, self.layout.inside(domain))
        return Prediction(mixture, labels, runs.labels if names.same_runs else None)

    @in_float64
    def cross_validate(self) -> Prediction:
        """The `Prediction` of every training function, from the functions outside its group.

        It has `predict`'s averages, stages and calibration. The hyperparameters stay as they are,
        and so does any latent site that belongs to one run. A record is predicted forward in time,
        in four stretches; stages are conditioned again without each of four folds of the groups.

        Examples:
            >>> posterior.cross_validate().relative_error(training_outputs)  # doctest: +SKIP
        """
        self._require_observed("cross_validate")
        labels = self.layout.names.outputs
        mixture = cross_validate(self.predictor, self.folds, self.layout.inside(self.grid))
        runs = self.draws.labels(labels.run, len(self.folds.groups))
        return Prediction(
            mixture, labels, pandas.Index(runs) if labels.run in self.draws.coords else None
        )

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
        grid = self.layout.requested(grid)
        runs = NewRuns.of(self._inputs, inputs, parameters, grid, input_grid, screen=False)
        distances = self._input_range.distance(np.asarray(self._as_read(runs).inputs))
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
        If they do not, it warns that only the first step is calibrated.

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
        check_can_roll_out(self.layout, initial is not None and self._inputs.examples is not None)
        runs = NewRuns.of(self._inputs, initial, parameters, self.grid, name="initial")
        errors = runs.errors() if runs.is_uncertain else None
        start = runs.interpolated(), runs.scalars
        paths = roll_out(
            self.predictor,
            self.layout,
            *start,
            steps,
            key,
            count,
            include_noise,
            self._path_scale,
            errors,
        )
        paths = paths if self.layout.out_channels else paths[..., 0]
        first = self._as_read(runs)
        self._warn_if_far(first.inputs, first.input_domain)
        return jax.device_put(
            self.layout.names.outputs.to_user(paths[:, 0] if runs.single else paths)
        )

    @in_float64
    def update(
        self,
        inputs: ArrayLike | None,
        outputs: ArrayLike,
        *,
        parameters: ArrayLike | None = None,
        loc: ArrayLike | Callable | None = None,
        noise: ArrayLike | Callable | None = None,
        groups: ArrayLike | None = None,
        screen: bool = True,
    ) -> "Posterior":
        """A posterior that is also conditioned on more runs. NaN marks a missing output.

        It keeps the draws, the standardisation and the calibration: nothing is inferred again.
        Every stage and every member of an average gets the runs. Its predictions keep spare room
        for runs, so that a loop of updates seldom compiles.
        `loc` and `noise` are those of the new runs, as in `predict`. `groups` and `screen` are as
        in `fit`, but the groups are new ones, whatever their labels.
        """
        labels, notes, old = self.layout.names.outputs, list(self.notes), self.predictor.training
        given = labels.read("outputs", outputs, self.grid)
        runs = NewRuns.of(self._inputs, inputs, parameters, outputs=given, screen=screen)
        values = labels.to_grid(updating.new_outputs(given.values, runs), 1)
        values = updating.screened(values, runs, old, notes.append) if screen else values
        updating.check_still_constant(values, self.predictor, old)
        if loc is not None:
            self._as_read(runs).check_takes_loc()
            updating.check_one_loc(loc, self.predictor)
        if runs.is_uncertain:
            queries = self._queries(self.predictor, runs, self.grid, labels, loc, noise, True)
            updating.check_inputs_suffice(queries[0])
        own = for_runs(runs, labels, self.grid, self.samples, loc=loc, noise=noise)
        training = updating.with_more_runs(old, runs, values, self.predictor, *own)
        groups = Runs.of_vector(groups).following("groups", Runs(None, runs.labels), "the new runs")
        folds = self.folds.extended(training.pairs, as_labels("groups", groups, len(values), False))
        return replace(
            self,
            predictor=self.predictor.given(replace(training, folds=folds)),
            draws=self.draws.with_more_labels(labels.run, runs.labels),
            folds=folds,
            prior_draws=None,
            notes=tuple(notes),
        )

    def thin(self, count: int) -> "Posterior":
        """A posterior of `count` evenly spaced draws, all of which its predictions mix over."""
        kept = evenly(len(self), check_count("count", count))

        def thinned(leaf: Any) -> Any:
            return leaf.at(kept if leaf.samples is None else evenly(len(leaf.ensemble), count))

        return replace(
            self, predictor=self.predictor.with_leaves(thinned), draws=self.draws.select(kept)
        )

    @cached_property
    def idata(self) -> Any:
        """The draws for ArviZ: an `InferenceData`, or from ArviZ 1 on a `DataTree`.

        Its `log_likelihood` and `posterior_predictive` are those of `cross_validate` at each
        draw, in the user's units. They and `prior_predictive` are computed when first read,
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
    def summary(self) -> pandas.DataFrame:
        """ArviZ's table of the hyperparameters, and below them the row `loo_error`.

        That is the mean of ‖error‖ / ‖output‖ over the training functions, as `cross_validate`
        predicts them. A Laplace fit also has the row `pareto_k`.
        """
        extra = {"loo_error": self._held_out_error}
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
        functions, used = self.ensemble.outputs.shape[1], len(self.predictor.leaves()[0].used)
        draws = f"{len(self)} draws ({self.method}), predicting with {used}"
        if len(self) == 1:
            draws = f"one draw ({self.method})"
        kind = f"functions on {self.grid}" if self.grid.ndim else "runs with scalar outputs"
        head = f"Posterior of {functions} {kind}: {draws}."
        return "\n".join([head, *self.notes])

    def __getstate__(self) -> dict[str, Any]:
        """The fields, without what is cached. JAX's own arrays may be unpickled in float32."""
        return {entry.name: to_numpy(getattr(self, entry.name)) for entry in fields(self)}

    def _queries(
        self,
        predictor: Predictor,
        runs: NewRuns,
        domain: Domain,
        labels: Labels,
        loc: Any,
        noise: Any,
        include_noise: bool,
    ) -> list[Query]:
        """One for each of the predictor's components."""
        queries, inside = [], self.layout.inside(domain)
        parts = zip(predictor.components(runs.request(domain)), predictor.leaves(), strict=True)
        for index, (part, leaf) in enumerate(parts):
            samples = self.samples if leaf.samples is None else leaf.samples
            samples = {
                k: x[leaf.used] for k, x in samples.items() if callable(loc) or callable(noise)
            }
            own_loc, own_noise = for_runs(runs, labels, domain, samples, loc=loc, noise=noise)
            query = part.query(domain, own_loc, own_noise, include_noise, inside)
            columns = output_spread(runs, predictor, index)
            queries.append(replace(query, columns=columns, single=runs.single))
        return queries

    def _as_read(self, runs: NewRuns) -> Component:
        """The first component for `runs`, whose inputs are like the process's own."""
        on_nodes = replace(runs, functions=runs.interpolated(), domain=runs.read_on)
        return self.predictor.components(on_nodes.request(self.grid))[0]

    def _require_observed(self, feature: str) -> None:
        if len(self.ensemble.outputs) > 1:
            raise latent_error(feature, self.site)

    def _path_scale(self, steps: int) -> np.ndarray:
        """The factor on a rollout's random steps, which is kept for each horizon."""
        ones, noisy = (
            np.ones(self.ensemble.outputs.shape[-1]),
            self.ensemble.processes.noise.shape[1] == 1,
        )
        if self.calibration is None:
            return ones

        def roll(rest: Predictor, initial: Any, parameters: Any, steps: int, count: int) -> Any:
            return roll_out(
                rest, self.layout, initial, parameters, steps, jax.random.key(0), count, noisy
            )

        horizon, kept = min(steps, LONGEST_HORIZON), vars(self).setdefault("_path_scales", {})
        if horizon not in kept:
            with jax.core.eval_context():
                draw = self.predictor.with_leaves(lambda leaf: leaf.ready(1))
                kept[horizon] = path_scale(draw, self.folds, horizon, roll)
        if kept[horizon] is None and steps > 1:
            warn(
                "Only the first step of these paths is calibrated, as the training pairs do not "
                "join up into trajectories to hold out. Later bands may be too narrow or too wide. "
                "To calibrate them, train on consecutive steps of at least four trajectories."
            )
        return ones if kept[horizon] is None else kept[horizon]

    def _warn_if_far(self, inputs: Array, domain: Domain) -> None:
        if is_concrete(inputs):
            with jax.core.eval_context():
                inputs = domain.interpolate(inputs, self._input_range.domain)
            self._input_range.warn_if_far(np.asarray(inputs))

    @cached_property
    def _arviz(self) -> Groups:
        checks = PredictiveChecks(self.predictor, self.layout, self.folds, len(self))
        return Groups(self.draws, checks, self.site, self.prior_draws)

    @cached_property
    def _inputs(self) -> TrainingInputs:
        return TrainingInputs.of(self.layout, self.predictor.training, self.solver.lapack)

    @cached_property
    def _input_range(self) -> InputRange:
        process = self.ensemble.processes
        return InputRange.of(np.asarray(process.inputs[0]), process.source.read_on(process.domain))

    @cached_property
    def _held_out_error(self) -> float:
        few = self.predictor.with_leaves(lambda leaf: leaf.at(np.zeros(1, int)))
        few = few if len(self.ensemble.outputs) > 1 else with_few_draws(self.predictor)
        mean = np.concatenate([x[0] for x in cross_validate(few, self.folds).moments()])
        training = few.training
        return report.relative_error(mean, np.where(training.observed, training.outputs, np.nan))


def load(path: str | os.PathLike) -> Posterior:
    """Read a file that `Posterior.save` wrote. It runs no code from the file.

    Raises:
        ValueError: If the file is damaged, of another kind, or from a newer release.

    Examples:
        >>> prediction = load("surrogate.nc").predict(new_inputs)  # doctest: +SKIP
    """
    return storage.read(path, Posterior)
