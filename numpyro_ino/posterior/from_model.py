"""The parts of a `Posterior`, from a user's model and its draws."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas
import xarray
from numpyro import handlers
from numpyro.infer import SVI, Predictive
from numpyro.infer.autoguide import AutoLaplaceApproximation

from numpyro_ino.checks import as_floats, check_count
from numpyro_ino.compiling import jit
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.process import Process
from numpyro_ino.inference.calibration import Calibration, fit_calibration
from numpyro_ino.inference.draws import Draws
from numpyro_ino.inference.replay import Replay, without_repeats
from numpyro_ino.inference.thinning import affordable, evenly
from numpyro_ino.inference.validation import Validation
from numpyro_ino.labels import Labels, Names
from numpyro_ino.precision import to_numpy
from numpyro_ino.preprocessing.units import ModelUnits


def replayed_fields(
    model: Callable,
    draws: Draws,
    args: tuple,
    model_kwargs: Mapping[str, Any] | None,
    site: str | None,
    dims: Mapping[str, Sequence[str]] | None,
    coords: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """The fields of a `Posterior` that the model and its draws settle."""
    replay = Replay(model, draws.flat(), args, model_kwargs or {}, site)
    ensemble, process = replay.ensemble, replay.ensemble.processes
    shape = ensemble.outputs.shape[1 : None if process.out_channels else -1]
    plates = {name: axes for name, axes in replay.dims.items() if name in draws.samples}
    draws = draws.named(plates | dict(dims or {}), coords or {}, {replay.site: shape})
    labels = Labels()
    if axes := draws.dims.get(replay.site):
        sizes = dict(zip(axes, shape, strict=True))
        own = {dim: draws.labels(dim, size) for dim, size in sizes.items() if dim in draws.coords}
        example = xarray.DataArray(np.broadcast_to(0, shape), own, axes, replay.site)
        labels = Labels.by_position(replay.site, example, process.domain)
    arguments = [*args, *(model_kwargs or {}).values()]
    names = Names(_input_labels(arguments, process, labels), labels)
    return {
        "_ensemble": ensemble,
        "_draws": draws,
        "_used": evenly(len(draws), affordable(ensemble)),
        "_site": replay.site,
        "_units": ModelUnits.of(process, names, replay.transform),
        "_prior_draws": replay.prior_draws(),
    }


def _input_labels(arguments: list, process: Process, outputs: Labels) -> Labels:
    """Those of the model's argument that holds the inputs; or else those of the outputs' axes."""
    inputs, given = np.asarray(process.inputs[0]), process.source.given
    for values in arguments:
        labelled = isinstance(values, xarray.DataArray | pandas.DataFrame)
        if labelled and values.shape in (inputs.shape, inputs.shape[:-1]):
            with suppress(TypeError, ValueError):  # a table of something else
                if np.allclose(as_floats("inputs", values).ravel(), inputs.ravel()):
                    return Labels.by_position("inputs", values, given)
    alike = given == process.domain and inputs.shape[-1] == 1 and not process.out_channels
    return outputs if alike else Labels()


def calibration_of(ensemble: Ensemble, validation: Validation) -> Calibration:
    """The rescaling of a model's bands. Noise that is fixed, or differs by function, is kept."""
    processes = ensemble.processes
    keep_noise = len(processes.noise) == 1 or processes.noise.shape[1] > 1
    return fit_calibration(
        *validation, processes.domain, keep_noise, processes.kernel.averaged_over
    )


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
