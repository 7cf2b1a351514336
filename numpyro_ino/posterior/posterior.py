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
from numpyro_ino.distributions.arguments import Details
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.joined import Joined
from numpyro_ino.distributions.latent import WHITE_SUFFIX
from numpyro_ino.distributions.mixture import Mixture
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.symmetry import Symmetry
from numpyro_ino.inference.draws import Draws
from numpyro_ino.inference.models import Bound
from numpyro_ino.inference.observed import ObservedSite
from numpyro_ino.inference.prior import PriorDraws
from numpyro_ino.inference.replay import Replay
from numpyro_ino.io import storage
from numpyro_ino.kernels import Kernel
from numpyro_ino.labels.records import like_training
from numpyro_ino.posterior import report, updating
from numpyro_ino.posterior.by_draw import aligned, at_first_draw
from numpyro_ino.posterior.effects import Effects, effects
from numpyro_ino.posterior.from_model import Reading, latent_error, svi_samples
from numpyro_ino.posterior.groups import Groups
from numpyro_ino.posterior.latent_sites import predict_sites
from numpyro_ino.posterior.new_runs import NewRuns, TrainingInputs
from numpyro_ino.posterior.predictive_checks import PredictiveChecks
from numpyro_ino.posterior.querying import queries
from numpyro_ino.posterior.rollout import check_can_roll_out, roll_out
from numpyro_ino.posterior.sensitivity import SENSITIVITY_DRAWS, Design, sensitivity
from numpyro_ino.posterior.trajectories import LONGEST_HORIZON, path_scale
from numpyro_ino.precision import in_float64, is_concrete, to_numpy
from numpyro_ino.predictors.base import Predictor
from numpyro_ino.predictors.calibrated import calibrations_of, uncalibrated
from numpyro_ino.predictors.calibration import Calibration
from numpyro_ino.predictors.component import Component
from numpyro_ino.predictors.conditioned import ConditionedDraws
from numpyro_ino.predictors.cross_validation import cross_validate, with_few_draws
from numpyro_ino.predictors.thinning import evenly
from numpyro_ino.preprocessing.folds import Folds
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
    _observed: tuple[ObservedSite, ...] = ()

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
            site: Which operator to predict with, if the model has several. Those in a plate or a
                scan are named as in `"u[0]"`.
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
        parts = reading.fields(replay, sites, replay.at(sites), draws, replay.prior_draws(sites))
        return cls(method=method, **parts)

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
    def is_latent(self) -> bool:
        """Whether the operator's outputs were inferred, as `sample_operator`'s are.

        So are those behind a transform that predictions cannot pass through.
        """
        whitened = self.site + WHITE_SUFFIX in self.draws.samples
        return len(self.ensemble.outputs) > 1 or whitened or bool(self._observed)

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
        if draw and self.predictor.leaves()[0].samples is not None:
            raise ValueError(
                "With an inferred transform only the draws that predict keep their kernels. Build "
                "this one from posterior.samples."
            )
        return jax.tree.map(lambda x: x[draw if len(x) > 1 else 0], self.ensemble.processes.kernel)

    @in_float64
    def predict(
        self,
        inputs: ArrayLike | Callable | None = None,
        *,
        parameters: ArrayLike | Callable | None = None,
        grid: Domain | None = None,
        input_grid: Domain | None = None,
        loc: ArrayLike | Callable | None = None,
        noise: ArrayLike | Callable | None = None,
        scale: ArrayLike | Callable | None = None,
        groups: ArrayLike | None = None,
        known: ArrayLike | None = None,
        include_noise: bool = True,
        calibrate: bool = True,
        screen: bool = True,
    ) -> Prediction:
        """The distribution of the outputs for new inputs, in the user's units.

        It works under `jit` and `grad` once `numpyro.enable_x64()` has been called. Each of
        `inputs`, `parameters`, `loc`, `noise` and `scale` may be a function of one draw's samples,
        as in `loc=lambda s: s["slope"] * inputs`.

        Args:
            inputs: `(n_new, *grid.shape[, channels])`, or one function of exactly `grid.shape`.
                For a surrogate from `fit` they may have gaps, which widen the bands.
            parameters: `(n_new, p)`, if `fit` was given any.
            grid: That of the new inputs and outputs, if it is not the training grid. A surrogate
                from `fit` interpolates the inputs to the training grid. Where the inputs have a
                domain of their own, it moves only the outputs. After training on a mesh it may be
                another mesh, or `Mesh(points)` for any points within; the inputs may then stay on
                the training mesh. A causal operator takes records of any length, and needs none.
            input_grid: That of the new inputs, if it is not the one that `grid` implies.
            loc, noise: Those of the new outputs, before any transform. They are required where they
                varied by function in training. A surrogate from `fit` has no `loc`.
            scale: Likewise, that of the model's `AffineTransform`. If that shifted each function by
                its own amount, `loc` is that shift.
            groups: `(n_new,)` labels, for a `Residual` that has groups. One seen in training brings
                that group's residual, and a new one draws another. By default each function is a
                new group. Residuals with different groups take a column each.
            known: Of the outputs' shape, with NaN where a value is unknown. Each function is
                conditioned on its own known values, which have noise and its residual. With
                feedback they are fed back, and so tell only of later values.
            include_noise: False for the outputs without noise, and without any residual that
                neither `groups` nor `known` tells of.
            calibrate: False for the model's own bands.
            screen: False to take the inputs as they are. A fill value such as -9999 is then no gap,
                and under `jit` they must be complete, which compiles about twice as fast.
        """
        if self.layout.is_record:
            inputs = like_training(inputs, self.layout.names.inputs)
            known = like_training(known, self.layout.names.outputs)
        training = self._inputs_like(at_first_draw(inputs, self.samples), grid)
        layout, given = training.layout, (inputs, parameters)
        grid, names = layout.requested(grid), layout.names
        self.grid.check_same_domain(domain := layout.domain if grid is None else grid)
        read = partial(NewRuns.of, training, grid=grid, input_grid=input_grid, screen=screen)

        def runs_at(draw: Any) -> NewRuns:
            return read(*(x(draw) if callable(x) else x for x in given))

        runs = read(*(at_first_draw(x, self.samples) for x in given))
        predictor = self.predictor if calibrate else uncalibrated(self.predictor)
        details = Details(loc, noise, scale, groups, known, include_noise)
        by_draw = runs_at if any(map(callable, given)) else None
        found = queries(predictor, self.samples, runs, domain, details, by_draw)
        self._warn_if_far(found[0].inputs, found[0].input_domain)
        mixture, labels = Mixture.of(found, layout.inside(domain)), names.outputs
        return Prediction(
            mixture, labels.moved(layout.domain, domain), runs.labels if names.same_runs else None
        )

    @in_float64
    def predict_sites(self, model: Callable, key: Array, *args: Any, **kwargs: Any) -> dict:
        """Run the model of a latent operator on new arguments, to predict what would be observed.

        This is NumPyro's `Predictive`, but that `sample_operator` gives the posterior's outputs at
        its new inputs. So exposures, links and any likelihood apply as the model has them. It also
        serves a model whose transform `predict` cannot pass through.

        Args:
            args, kwargs: The model's, without the observations.

        Returns:
            By name, the sites that a draw does not fix: `(draws, ...)`, for those that predict.

        Examples:
            >>> counts = posterior.predict_sites(model, key, new_inputs)["counts"]  # doctest: +SKIP
        """
        if not (self.is_latent and isinstance(self.predictor, ConditionedDraws)):
            raise ValueError(
                "predict_sites is for the posterior of one model that calls sample_operator. Where "
                "the operator's outputs are observed, predict gives their distribution."
            )
        bound = partial(model, *args, **kwargs)
        return predict_sites(bound, self.predictor, self.samples, self.site, key)

    @in_float64
    def effects(
        self,
        at: ArrayLike | None = None,
        *,
        parameters: ArrayLike | None = None,
        loc: ArrayLike | None = None,
        scale: ArrayLike | None = None,
        calibrate: bool = True,
    ) -> Effects:
        """Which part of the input moves which part of the output: the functional derivative.

        It is the derivative in each input value, over that node's weight, with no noise. For a
        linear operator it is the coefficient surface, or the Green's function. With `parameters`
        alone, it is the derivative in each of those.

        Args:
            at: The one input function at which to take it.
            parameters, loc, scale, calibrate: As in `predict`. The first three are held fixed.

        Returns:
            Its `mean`, `std` and `interval` have the shape `(*one output's, *one input's)`.

        Examples:
            >>> ino.plot.effects(posterior.effects(inputs.mean(0)))  # doctest: +SKIP
        """
        if self._inputs.examples is None and parameters is None:
            at, parameters = None, at
        at = like_training(at, self.layout.names.inputs) if self.layout.is_record else at
        runs = NewRuns.of(self._inputs_like(at, None), at, parameters, name="at")
        first = self._as_read(runs)
        self._warn_if_far(first.inputs, first.input_domain)
        predictor = self.predictor if calibrate else uncalibrated(self.predictor)
        return effects(predictor, runs, Details(loc, scale=scale, include_noise=False))

    @in_float64
    def sensitivity(
        self,
        distributions: Any = None,
        inputs: ArrayLike | None = None,
        *,
        prob: float = 0.9,
        count: int = 2048,
        seed: int = 0,
    ) -> xarray.Dataset:
        """The Sobol indices of the `parameters`, by SciPy's estimators.

        Their intervals hold the surrogate's own uncertainty, and the estimators' error.

        Args:
            distributions: Independent ones, from `scipy.stats` or NumPyro: one for each parameter,
                or a dictionary of some by name. By default each is uniform over its training range,
                or over its categories.
            inputs: The one input function, if the operator has any.
            prob: The intervals' probability.
            count: A power of two. It predicts this many times (parameters + 2) runs.

        Returns:
            `first_order` and `total_order`, by `parameter` and output point; NaN where an output
            does not vary. `overall_first_order` and `overall_total_order` weigh the points by their
            variance, and channels alike. Each also has the ends `_lower` and `_upper`.

        Examples:
            >>> ino.plot.sensitivity(posterior.sensitivity())  # doctest: +SKIP
        """
        few = self.thin(SENSITIVITY_DRAWS)
        design = Design.of(few._inputs, few.predictor.training.scalars, distributions, inputs)
        return sensitivity(few.predictor, design, prob, count, check_count("seed", seed, 0))

    @in_float64
    def cross_validate(self) -> Prediction:
        """The `Prediction` of every training function, from the functions outside its group.

        It has `predict`'s averages, stages and calibration. The hyperparameters stay as they are,
        and so does any latent site that belongs to one run. A record is predicted forward in time,
        in four stretches; stages are conditioned again without each of four folds of the groups.
        Signals are held out in eight folds. One long signal comes back whole, from its stretches.

        Examples:
            >>> posterior.cross_validate().relative_error(training_outputs)  # doctest: +SKIP
        """
        self._require_observed("cross_validate")
        labels = self.layout.names.outputs
        mixture = cross_validate(self.predictor, self.folds, self.layout.inside(self.grid))
        if self.layout.records is not None:
            whole, sources = self.layout.records[0], self.layout.steps_of_records()
            joined = (Joined.of_windows(x, sources, whole.domain) for x in mixture.queries)
            seen = self.predictor.training.observed.reshape(-1, mixture.first.shape[-1])[sources]
            return Prediction(Mixture.of(joined, None, seen), whole.names.outputs)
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
        training = self._inputs_like(inputs, grid)
        grid = training.layout.requested(grid)
        runs = NewRuns.of(training, inputs, parameters, grid, input_grid, screen=False)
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
        scale: ArrayLike | Callable | None = None,
        groups: ArrayLike | None = None,
        screen: bool = True,
    ) -> "Posterior":
        """A posterior that is also conditioned on more runs. NaN marks a missing output.

        It keeps the draws, the standardisation and the calibration: nothing is inferred again.
        Every stage and every member of an average gets the runs. Its predictions keep spare room
        for runs, so that a loop of updates seldom compiles.
        `loc`, `noise` and `scale` are those of the new runs, as in `predict`. `groups` and `screen`
        are as in `fit`. A label joins its group in a `Residual` that has groups; in any other model
        the groups are new ones, whatever their labels. A longer signal is cut into windows.
        """
        labels, notes, old = self.layout.names.outputs, list(self.notes), self.predictor.training
        if self.layout.is_record:
            inputs, outputs, parameters = updating.in_windows(
                self._inputs, inputs, outputs, parameters
            )
            screen = screen and self.layout.records is None
        given = labels.read("outputs", outputs, self.grid)
        runs = NewRuns.of(self._inputs, inputs, parameters, outputs=given, screen=screen)
        values = labels.to_grid(updating.new_outputs(given.values, runs), 1)
        values = updating.screened(values, runs, old, notes.append) if screen else values
        updating.check_still_constant(values, self.predictor, old)
        if loc is not None:
            self._as_read(runs).check_takes_loc()
            updating.check_one_loc(loc, self.predictor)
        details = Details(loc, noise, scale, groups)
        if runs.is_uncertain:
            found = queries(self.predictor, self.samples, runs, self.grid, details)
            updating.check_inputs_suffice(found[0])
        details = aligned(details, runs, labels, self.grid, self.samples)
        training = updating.with_more_runs(old, runs, values, self.predictor, details)
        folds = updating.more_folds(self.folds, training, self.ensemble.processes.residual)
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
            self,
            predictor=self.predictor.with_leaves(thinned),
            draws=self.draws.select(kept),
            _observed=tuple(site.select(kept) for site in self._observed),
        )

    @cached_property
    def idata(self) -> Any:
        """The draws for ArviZ: an `InferenceData`, or from ArviZ 1 on a `DataTree`.

        Its `log_likelihood` and `posterior_predictive` are those of `cross_validate` at each
        draw, in the user's units. They and `prior_predictive` are computed when first read,
        at a factorisation or two for each draw. After `sample_operator`, those groups and
        `observed_data` hold the model's observed sites, with a log likelihood for each value.
        """
        return in_float64(self._arviz.inference_data)()

    @cached_property
    def pit_idata(self) -> Any:
        """What `az.loo_pit` and `az.plot_loo_pit` take in place of `idata`.

        They need a log likelihood for each value. Here each value has its whole function's, so that
        the whole function is left out. `az.loo` would count it many times: give that `idata`.
        """
        return self.idata if self.is_latent else in_float64(self._arviz.for_pit)()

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
        predicts them. A Laplace fit also has the row `pareto_k`. A latent operator has no rows for
        its values, and no `loo_error`.
        """
        extra = {} if self.is_latent else {"loo_error": self._held_out_error}
        if self.pareto_k is not None:
            extra["pareto_k"] = self.pareto_k
        hidden = self.site, self.site + WHITE_SUFFIX
        return report.summary(self.idata, self.method in ("nuts", "mcmc"), hidden, extra)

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

    def _as_read(self, runs: NewRuns) -> Component:
        """The first component for `runs`, whose inputs are like the process's own."""
        on_nodes = replace(runs, functions=runs.interpolated(), domain=runs.read_on)
        return self.predictor.components(on_nodes.request(runs.training.layout.domain))[0]

    def _inputs_like(self, inputs: Any, grid: Domain | None) -> TrainingInputs:
        """What new `inputs` are set against. A signal may have another length than in training."""
        if (examples := self._inputs.examples) is None or not self.layout.is_record:
            return self._inputs
        return self._inputs.on(self.layout.for_record(inputs, grid, examples.shape[-1]))

    def _require_observed(self, feature: str) -> None:
        if self.is_latent:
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
        if not is_concrete(inputs):
            return
        if not (own := self._input_range.domain).continues(domain):
            with jax.core.eval_context():
                inputs = domain.interpolate(inputs, own)
        self._input_range.warn_if_far(np.asarray(inputs))

    @cached_property
    def _arviz(self) -> Groups:
        checks = PredictiveChecks(self.predictor, self.layout, self.folds, len(self))
        observed = self._observed if self.is_latent else None
        return Groups(self.draws, checks, self.site, self.prior_draws, observed)

    @cached_property
    def _inputs(self) -> TrainingInputs:
        return TrainingInputs.of(self.layout, self.predictor.training, self.solver.lapack)

    @cached_property
    def _input_range(self) -> InputRange:
        process = self.ensemble.processes
        return InputRange.of(np.asarray(process.inputs[0]), process.source.read_on(process.domain))

    @cached_property
    def _held_out_error(self) -> float:
        few = with_few_draws(self.predictor)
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
