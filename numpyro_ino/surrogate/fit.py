"""From arrays to a calibrated surrogate in one call."""

from collections.abc import Callable

from jax.typing import ArrayLike

from numpyro_ino.checks import check_count
from numpyro_ino.domains.grid import Grid
from numpyro_ino.inference.calibration import Calibration, fit_calibration
from numpyro_ino.inference.thinning import calibrated_draws
from numpyro_ino.inference.validation import Validation, validate
from numpyro_ino.kernels import Kernel
from numpyro_ino.posterior.posterior import Posterior, with_results
from numpyro_ino.precision import in_float64
from numpyro_ino.solvers import Solver
from numpyro_ino.surrogate.candidates import candidates_for
from numpyro_ino.surrogate.dataset import Dataset
from numpyro_ino.surrogate.model import SITE
from numpyro_ino.surrogate.notes import shortcuts, warn_of_trouble
from numpyro_ino.surrogate.progress import Progress
from numpyro_ino.surrogate.sampling import Sampler, draw
from numpyro_ino.surrogate.search import converge
from numpyro_ino.surrogate.selection import select_candidate
from numpyro_ino.surrogate.trial import Trial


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
            `"map"` (the mode alone). Where NUTS would be too slow, Laplace replaces it.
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
            `num_samples` draws, and at least 30.
        progress: Whether to show progress bars and notes.

    Returns:
        The surrogate, which predicts in the user's units.

    Examples:
        >>> import numpyro_ino as ino
        >>> f, u, grid = ino.datasets.burgers(24, points=16)
        >>> posterior = fit(f[:20], u[:20], grid, method="map", prior="stationary", progress=False)
        >>> posterior.predict(f[20:]).std.shape
        (4, 16)
    """
    sampler = Sampler(method, num_warmup, num_samples, num_chains, target_accept_prob)
    check_count("seed", seed, 0)
    log = Progress(progress)

    # 1. Check the data, and list the priors to try.
    data = Dataset.of(inputs, outputs, grid, input_grid, parameters, noise, groups, log.say)
    candidates = candidates_for(prior, data.inputs is not None, seed)
    if prior is None and data.inputs is None:
        log.say("Used the position prior, the only one for scalars alone.")

    # 2. Come near each one's mode, within the budget, and keep the one that predicts best.
    search, scores = select_candidate(candidates, data, solver, seed, log)

    # 3. Converge on its mode, and draw its hyperparameters.
    method = sampler.affordable_method(search.trial.plan, log)
    optimum = converge(search, method, log)
    for note in shortcuts(optimum):
        log.say(note)
    sample = draw(optimum, method, sampler, log)

    # 4. Condition on all the functions, and calibrate the bands by holding out each.
    trial, used = optimum.trial, calibrated_draws(sample.ensemble, sample.draws.stats["lp"].ravel())
    with log.status("Conditioning on all the functions, and holding out each"):
        predictor = sample.ensemble.select(used).with_factors()
        validation = validate(predictor, data.groups)
    name = trial.candidate.name
    scores = scores or {name: trial.held_out_error(validation)}
    warn_of_trouble(optimum, scores[name])
    posterior = Posterior(
        sample.ensemble,
        sample.draws,
        used,
        SITE,
        sample.method,
        trial.units,
        data.groups,
        calibration=_calibration(trial, validation) if calibrate else None,
        prior=name,
        scores=scores,
        pareto_k=sample.pareto_k,
        notes=tuple(log.notes),
    )
    return with_results(posterior, predictor, validation)


def _calibration(trial: Trial, validation: Validation) -> Calibration:
    outputs, data = trial.units.outputs, trial.data
    shapes = outputs.normalise_by_channel(outputs.restore(validation.mean))
    return fit_calibration(shapes, *validation[1:], data.grid, data.noise is not None)
