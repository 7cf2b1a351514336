"""The parts of a `Posterior`, from a user's model and its draws."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas
import xarray
from numpyro import handlers
from numpyro.infer import SVI, Predictive
from numpyro.infer.autoguide import AutoLaplaceApproximation

from numpyro_ino.checks import as_floats, check_count, split_channels, warn
from numpyro_ino.compiling import jit
from numpyro_ino.distributions.process import Process
from numpyro_ino.distributions.transforms import Transform, Warp
from numpyro_ino.inference.draws import Draws
from numpyro_ino.inference.prior import PriorDraws
from numpyro_ino.inference.replay import Replay, Replayed, Sites, without_repeats
from numpyro_ino.labels import Labels, Names
from numpyro_ino.labels.parameters import columns_of
from numpyro_ino.labels.runs import Runs
from numpyro_ino.precision import to_numpy
from numpyro_ino.predictors.average import Average
from numpyro_ino.predictors.base import Predictor
from numpyro_ino.predictors.calibrated import Calibrated
from numpyro_ino.predictors.conditioned import ConditionedDraws
from numpyro_ino.predictors.thinning import affordable, evenly
from numpyro_ino.predictors.transformed import Transformed
from numpyro_ino.preprocessing.folds import Folds, as_labels
from numpyro_ino.preprocessing.layout import Layout

# Where the transform is inferred, each draw that predicts is calibrated and saved on its own.
_MOST_WARPS = 8


@dataclass(frozen=True)
class Reading:
    """The arguments of `Posterior.from_mcmc` that say how to read a model's draws and its data.

    Attributes:
        arguments: The model's own, whose labels the posterior takes.
    """

    arguments: tuple
    dims: Mapping[str, Sequence[str]] | None
    coords: Mapping[str, Any] | None
    calibrate: bool | None
    groups: Any
    order: Any

    def fields(
        self,
        replay: Replay,
        sites: Sites,
        replayed: Replayed,
        draws: Draws,
        prior: PriorDraws | None,
        most: int | None = None,
    ) -> dict[str, Any]:
        """Those of a `Posterior`, for a model that has been `replayed` at the values `sites`.

        Args:
            most: The most draws over which predictions are to mix. Those of a latent operator
                differ too much for that.
        """
        ensemble, process = replayed.ensemble, replayed.ensemble.processes
        warps = _is_inferred(replayed.transform)  # each draw then sees other outputs
        latent = replay.is_latent or (len(ensemble.outputs) > 1 and not warps)
        most = _MOST_WARPS if warps else len(draws) if latent or not most else most
        used = evenly(len(draws), min(affordable(ensemble), most))
        if len(used) == 1 and "lp" in draws.stats:
            used = draws.stats["lp"].ravel().argmax(0, keepdims=True)
        infers_noise = len(process.noise) > 1 or (
            len(draws) == 1 and replay.infers(lambda site: site.process.noise)
        )
        predictor = _predictor(replayed, ConditionedDraws(ensemble, used, None, infers_noise))

        shape = ensemble.outputs.shape[1 : None if process.out_channels else -1]
        observed = replay.observed(sites, len(draws), prior)
        notes: list[str] = []
        if draws.stats and (integrated := replay.integrated(observed, sites, ensemble.outputs)):
            observed = (integrated,)
            notes.append(
                f"Most values of {integrated.name!r} pin their own latent value, which would "
                "mislead az.loo. So the log likelihood integrates that out, by Laplace's method."
            )
        shapes = {x.name: x.values.shape for x in observed} | {replay.site: shape}
        plates = {
            name: axes
            for name, axes in replay.dims.items()
            if name in draws.samples
            or any((x.name, x.values.ndim) == (name, len(axes)) for x in observed)
        }
        draws = draws.named(plates | dict(self.dims or {}), self.coords or {}, shapes)
        names = self._names(process, _output_labels(draws, replay.site, shape, process))
        folds = self._folds(predictor, notes.append)
        if own := _sites_by_run(draws, process):
            notes.append(
                f"Held-out errors and the log likelihood take each run's {own} as known, though "
                "that was inferred with the run. They flatter this model beside one that has none."
            )
        if replay.opaque:
            notes.append(
                f"The transform of {replay.site!r} {replay.opaque}. So predict gives the "
                "operator's outputs before it, and predict_sites those after it."
            )
            warn(notes[-1])
        if warps:
            notes.append(
                f"The transform is inferred, so predictions mix {len(used)} draws, each with its "
                "own. The log likelihood is that of this mixture, and the same at every draw."
            )
        if len(process.inputs) > 1:
            notes.append(
                "The operator's inputs depend on the draw. predict takes new ones as the operator "
                "reads them, or as a function of one draw's sites."
            )
        if self._calibrates(replay.site, latent, folds):
            predictor = Calibrated.of(predictor, folds)
        group = process.kernel.averaged_over
        return {
            "predictor": predictor,
            "draws": draws,
            "site": replay.site,
            "layout": Layout(process.domain, process.source, process.out_channels, names),
            "folds": folds,
            "prior_draws": None if warps else prior,
            "_observed": observed,
            "notes": tuple(notes),
            "_symmetries": group.symmetries if group else (),
        }

    def _folds(self, predictor: Predictor, say: Callable[[str], None]) -> Folds:
        training = predictor.training
        given = {"groups": self.groups, "order": self.order}
        runs = Runs(
            None, next(filter(lambda x: x is not None, map(self._runs, self.arguments)), None)
        )
        groups, order = (
            as_labels(
                name,
                Runs.of_vector(x).following(name, runs, "the model's data"),
                len(training.outputs),
            )
            for name, x in given.items()
        )
        return Folds.of(training.pairs, groups, order, say)

    def _runs(self, values: Any) -> Any:
        """The labels of the runs in one of the model's arguments, if it has those of `groups`."""
        own = Runs.of_vector(self.order if self.groups is None else self.groups).labels
        if (
            own is None
            or not isinstance(values, xarray.DataArray | pandas.DataFrame)
            or not values.ndim
        ):
            return None
        index = (
            values.index
            if isinstance(values, pandas.DataFrame)
            else values.indexes.get(values.dims[0])
        )
        return index if index is not None and len(index) == len(own) else None

    def _calibrates(self, site: str, latent: bool, folds: Folds) -> bool:
        if self.calibrate and latent:
            raise latent_error("calibrate=True", site)
        if self.calibrate and folds.count < 2:
            raise ValueError("calibrate=True needs at least two functions, to hold one out.")
        return not latent and folds.count > 1 if self.calibrate is None else self.calibrate

    def _names(self, process: Process, outputs: Labels) -> Names:
        """The labels of the model's arguments that hold the inputs and the parameters."""
        functions, scalars = split_channels(np.asarray(process.inputs[0]), process.parameters)
        given, one_channel = (
            process.source.given,
            process.inputs.shape[-1] == process.parameters + 1,
        )
        alike = given == process.domain and one_channel and not process.out_channels
        inputs = outputs if alike else Labels()
        if (found := self._holding(functions)) is not None:
            inputs = Labels.by_position("inputs", found, given)
        table = self._holding(scalars)
        return Names(inputs, outputs, columns_of(table, outputs.run or inputs.run)[0])

    def _holding(self, wanted: np.ndarray | None) -> Any:
        """The first labelled argument that has these values, or None."""
        if wanted is None:
            return None
        for values in self.arguments:
            labelled = isinstance(values, xarray.DataArray | pandas.DataFrame)
            if labelled and values.shape in (wanted.shape, wanted.shape[:-1]):
                with suppress(TypeError, ValueError):  # a table of something else
                    if np.allclose(as_floats("inputs", values).ravel(), wanted.ravel()):
                        return values
        return None


def _predictor(replayed: Replayed, leaf: ConditionedDraws) -> Predictor:
    """`leaf` through its transform; or if that differs between them, each draw through its own."""

    def transformed(inner: ConditionedDraws, draw: int) -> Predictor:
        transform = jax.tree.map(lambda x: x[draw % len(x)], replayed.transform)
        return Transformed(inner, transform) if isinstance(transform, Warp) else inner

    if not _is_inferred(replayed.transform):
        return transformed(leaf, 0)
    leaf, draws = leaf.with_samples(replayed.samples), np.asarray(leaf.used)
    return Average(tuple(transformed(leaf.at(np.array([k])), k) for k in draws))


def _is_inferred(stacked: Transform) -> bool:
    return any(len(x) > 1 for x in jax.tree.leaves(stacked))


def _sites_by_run(draws: Draws, process: Process) -> str:
    """The names of the sites with a value for each run, if those can reach the operator."""
    count = process.inputs.shape[1]
    by_run = jax.tree.leaves((process.loc, process.noise, process.units))
    if count < 2 or (len(process.inputs) == 1 and all(x.shape[1] == 1 for x in by_run)):
        return ""
    return " and ".join(name for name, x in draws.flat().items() if x.shape[1:2] == (count,))


def latent_error(feature: str, site: str) -> ValueError:
    return ValueError(
        f"{feature} needs observed outputs, but those of {site!r} are latent. posterior.idata has "
        "the likelihood and the replicates of the observed sites, for az.loo and az.plot_ppc."
    )


def _output_labels(draws: Draws, site: str, shape: tuple[int, ...], process: Process) -> Labels:
    if not (axes := draws.dims.get(site)):
        return Labels()
    sizes = dict(zip(axes, shape, strict=True))
    own = {dim: draws.labels(dim, size) for dim, size in sizes.items() if dim in draws.coords}
    example = xarray.DataArray(np.broadcast_to(0, shape), own, axes, site)
    return Labels.by_position(site, example, process.domain)


def svi_samples(
    svi: SVI, result: Any, args: tuple, kwargs: Mapping[str, Any], count: int, seed: int
) -> tuple[Callable, dict[str, np.ndarray]]:
    """The model at its trained parameters, and draws from the guide; one if it is a point."""
    check_count("num_samples", count)
    params = getattr(result, "params", result)
    if not isinstance(svi, SVI) or not isinstance(params, Mapping):
        raise TypeError(
            "from_svi takes a numpyro.infer.SVI, and then the result of its run() or the "
            "dictionary from its get_params()."
        )
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(params)):
        raise ValueError(
            "SVI ended at parameters that are not finite. Lower the learning rate, or give the "
            "noise a floor, and run it again."
        )
    model = handlers.substitute(partial(svi.model, **svi.static_kwargs), dict(params))
    key = jax.random.key(seed)
    if isinstance(svi.guide, AutoLaplaceApproximation):  # which, when called, gives only its mode
        if not np.any(svi.guide.get_transform(dict(params)).scale_tril):
            raise ValueError(
                "The Laplace approximation has no covariance: SVI did not end at a mode. Run it "
                "for more steps, or use the guide AutoMultivariateNormal."
            )
        latent = svi.guide.sample_posterior(key, dict(params), sample_shape=(count,))
    else:
        guide = partial(svi.guide, **svi.static_kwargs)
        latent = Predictive(guide, params=dict(params), num_samples=count)(key, *args, **kwargs)

    def recorded(draw: dict[str, Any]) -> dict[str, Any]:
        run = handlers.substitute(handlers.seed(model, 0), draw)
        return {
            name: site["value"]
            for name, site in handlers.trace(run).get_trace(*args, **kwargs).items()
            if name in draw or site["type"] in ("deterministic", "param")
            if hasattr(site["value"], "shape")  # a network's weights stay in the model
        }

    samples = to_numpy(jit(jax.vmap(recorded, axis_size=count))(to_numpy(latent)))
    if all(len(without_repeats(x)) == 1 for x in samples.values()):
        samples = {name: x[:1] for name, x in samples.items()}
    return model, samples
