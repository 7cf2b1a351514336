"""From arrays to a calibrated surrogate in one call."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jax.typing import ArrayLike

from numpyro_ino.checks import check_count
from numpyro_ino.grid import Grid
from numpyro_ino.inference import calibration, methods, priors
from numpyro_ino.inference.dataset import Dataset
from numpyro_ino.inference.draws import Draws
from numpyro_ino.inference.posterior import Posterior, assemble
from numpyro_ino.inference.progress import Progress
from numpyro_ino.inference.selection import select_prior
from numpyro_ino.inference.thinning import calibrated_draws
from numpyro_ino.inference.trial import SITE, Trial
from numpyro_ino.inference.units import centred
from numpyro_ino.inference.validation import validate
from numpyro_ino.kernels import Kernel
from numpyro_ino.precision import in_float64
from numpyro_ino.solvers import Inducing, Solver, Spectral

_METHODS = ("nuts", "laplace", "map")
# With fewer, ArviZ has too short a tail to estimate k̂ from.
_FEWEST_LAPLACE_DRAWS = 30


@in_float64
def fit(
    inputs: ArrayLike | None,
    outputs: ArrayLike,
    grid: Grid,
    *,
    method: str = "nuts",
    prior: str | Callable[[], Kernel] | None = None,
    parameters: ArrayLike | None = None,
    noise: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    input_grid: Grid | None = None,
    calibrate: bool = True,
    solver: str | Solver = "auto",
    num_warmup: int = 40,
    num_samples: int = 150,
    num_chains: int = 2,
    target_accept_prob: float = 0.9,
    progress: bool = True,
    seed: int = 0,
) -> Posterior:
    """Fit a surrogate of the operator from `inputs` to `outputs`.

    It standardises the data, chooses a prior, infers its hyperparameters in float64, and calibrates
    the bands on held-out functions. `Posterior.notes` records each choice.

    Args:
        inputs: `(n, *grid.shape[, channels])`, or None to predict from `parameters` alone.
        outputs: `(n, *grid.shape[, channels])`. NaN marks a missing value.
        method: `"nuts"`, `"laplace"` (a Gaussian at the mode, checked by importance sampling) or
            `"map"` (the mode alone). For the slow local and layered priors, Laplace replaces NUTS.
        prior: `"stationary"`, `"position"`, `"local"`, `"layered"` or `"deep"`; by default the one
            that predicts held-out functions best. Or a function of no arguments that samples
            hyperparameters and returns a kernel, for standardised data in the grid's units.
        parameters: `(n, p)` scalars on which the outputs also depend.
        noise: Its standard deviation in the outputs' units, if known. It broadcasts against them.
        groups: `(n,)` labels. Functions that share one, such as the steps of a trajectory, are
            held out together.
        input_grid: That of the inputs, if it is another grid on the same domain.
        calibrate: Whether to rescale the bands by the errors on held-out functions.
        solver: As in `InfiniteNO`, but `"auto"` may be approximate, and then says so.
        num_warmup, num_samples, num_chains, target_accept_prob: As in NumPyro. Laplace takes
            `num_samples` draws.
        progress: Whether to show progress bars and notes.

    Examples:
        >>> import numpyro_ino as ino
        >>> f, u, grid = ino.datasets.burgers(24, points=16)
        >>> posterior = fit(f[:20], u[:20], grid, method="map", prior="stationary", progress=False)
        >>> posterior.predict(f[20:]).std.shape
        (4, 16)
    """
    if method not in _METHODS:
        raise ValueError(f"method must be one of {list(_METHODS)}, not {method!r}.")
    sizes = {"num_warmup": num_warmup, "num_samples": num_samples, "num_chains": num_chains}
    for name, value in (sizes | {"seed": seed}).items():
        check_count(name, value, 0 if name in ("num_warmup", "seed") else 1)
    if not 0 < target_accept_prob < 1:
        raise ValueError(f"target_accept_prob must lie between 0 and 1, not {target_accept_prob}.")
    log = Progress(progress)
    data = Dataset.of(inputs, outputs, grid, input_grid, parameters, noise, groups, log.say)
    trial, scores = select_prior(data, prior, solver, seed, log)
    substituted = method == "nuts" and trial.plan.without_nuts is not None
    if substituted:
        method = "laplace"
        log.say(f"Used Laplace's approximation: {trial.plan.without_nuts}.")
    with log.status("Converging on the mode: {n} gradients in {elapsed}") as status:
        trial.converge(method != "nuts", method != "map", status.update)
        if held := trial.hold_params():
            log.say(
                f"Optimised {', '.join(held)}, from numpyro.param: all draws share the optimum."
            )
    _describe_plan(trial, log)

    pareto_k = None
    if not trial.landscape.size:
        method = "map"
        log.say("The prior has no sample site and the noise is known, so nothing was sampled.")
    if method == "nuts":
        draws = methods.by_nuts(trial, target_accept_prob, progress_bar=progress, **sizes)
    elif method == "laplace":
        draws, pareto_k = methods.by_laplace(
            trial, max(num_samples, _FEWEST_LAPLACE_DRAWS), log.tracker("Laplace's check")
        )
        log.say(f"Laplace's approximation has Pareto k̂ = {pareto_k:.2f}; below 0.7 is good.")
        if not substituted:
            _judge_laplace(pareto_k)
    else:
        draws = methods.at_mode(trial)

    ensemble = trial.ensemble(draws.flat())
    used = calibrated_draws(ensemble, draws.stats["lp"].ravel())
    with log.status("Conditioning on all the functions, and holding out each"):
        predictor = ensemble.select(used).with_factors()
        validation = validate(predictor, data.groups)
    scores = scores or {trial.name: trial.held_out_error(validation)}
    _warn_of_trouble(trial, scores[trial.name])
    rescaling, units = None, trial.units
    if calibrate:
        mean = centred(units.outputs.restore(validation.mean), units.outputs)
        rescaling = calibration.calibrate(mean, *validation[1:], data.grid, noise is not None)
    return assemble(
        predictor=predictor,
        validation=validation,
        ensemble=ensemble,
        draws=_for_user(draws, trial),
        used=used,
        site=SITE,
        method=method,
        units=units,
        groups=data.groups,
        calibration=rescaling,
        prior=trial.name,
        scores=scores,
        pareto_k=pareto_k,
        notes=tuple(log.notes),
    )


def _for_user(draws: Draws, trial: Trial) -> Draws:
    """The draws with named axes, and the noise in the outputs' units."""
    samples, dims = draws.reported().samples, {}
    if trial.name != "custom":
        dims = {name: priors.dimensions(name) for name, x in samples.items() if x.ndim > 2}
    if "noise" in samples:
        scale = np.broadcast_to(trial.units.outputs.scale, trial.outputs.shape)[0]
        scale = np.sqrt(np.mean(scale[trial.data.grid.free] ** 2, 0))
        samples["noise"] = np.multiply.outer(
            samples["noise"], scale if len(scale) > 1 else scale[0]
        )
        dims |= {"noise": ["channel"]} if len(scale) > 1 else {}
    return replace(draws, samples=samples, dims=dims)


def _describe_plan(trial: Trial, log: Progress) -> None:
    stage, solver, count = trial.stage, trial.plan.solver, len(trial.inputs)
    if isinstance(solver, Inducing) and isinstance(stage.solver, Inducing):
        total = int(trial.observed.any(-1).sum())
        log.say(
            f"The inducing solver is approximate: hyperparameters come from "
            f"{min(stage.solver.subset, total)} of the {total} values, and predictions from all of "
            f"them through {min(solver.count, total)} sites."
        )
    elif isinstance(solver, Spectral) and solver.band is not None:
        log.say(
            f"The spectral solver is exact up to frequency {_band(solver)}, and reads no higher."
        )
    else:
        log.say(f"The {solver.name} solver is exact.")
    if stage.share < 1:
        log.say(
            f"The first layer is held at the local prior's mode. The rest is inferred from "
            f"{stage.share:.0%} of the values of {stage.functions} functions, and predictions "
            "come from all."
        )
    elif stage.functions < count:
        log.say(
            f"Hyperparameters come from {stage.functions} of the {count} functions, and "
            "predictions from all."
        )
    if isinstance(stage.solver, Spectral) and stage.solver.band is not None:
        log.say(
            f"Hyperparameters come from the frequencies up to {_band(stage.solver)}; the outputs "
            "have next to no energy above."
        )
    if stage.imputed:
        log.say(
            f"With {trial.missing} values missing, hyperparameters come by a cheaper route: from "
            "outputs whose gaps the model has filled. Predictions treat the gaps exactly."
        )


def _band(solver: Spectral) -> str:
    return " × ".join(map(str, np.ravel(solver.band)))  # type: ignore[arg-type]


def _warn_of_trouble(trial: Trial, score: float) -> None:
    """Most bounds are harmless: a simulator's noise rests on its floor, and ν often on its top."""
    values = trial.values(trial.mode.position[None])
    shortest = 1.1 * priors.SHORTEST_LENGTHSCALE * np.array(trial.grid.length)
    resolved = np.array([axis.spacing for axis in trial.grid.axes]) < shortest
    message = None
    if score > 0.9 and len(trial.inputs) >= 10:
        message = (
            "The surrogate predicts held-out functions hardly better than their mean does. Check "
            "that inputs and outputs are in the same order and that no input or parameter is "
            "missing; or add functions."
        )
    elif trial.name == "custom":
        if trial.rival is not None:
            message = (
                "The posterior has a rival optimum, which R-hat cannot see. Tighten the prior to "
                "rule one out."
            )
    elif np.any(resolved & (values.get("lengthscale", np.inf) < shortest)):
        message = (
            "The lengthscale rests on its lower bound, so the operator acts on finer scales than "
            'the prior allows. Try prior="local", or a prior of your own.'
        )
    if message:
        warnings.warn(message, stacklevel=4)


def _judge_laplace(pareto_k: float) -> None:
    if pareto_k > methods.LARGEST_PARETO_K:
        warnings.warn(
            f"Pareto k̂ is {pareto_k:.2f}, above {methods.LARGEST_PARETO_K}: the posterior is not "
            'close to Gaussian. If the hyperparameters\' intervals matter, use method="nuts".',
            stacklevel=4,
        )
