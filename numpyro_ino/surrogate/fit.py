"""From arrays to a calibrated surrogate in one call."""

from collections.abc import Callable, Sequence
from types import EllipsisType

from jax.typing import ArrayLike

from numpyro_ino.checks import check_count
from numpyro_ino.compiling import seldom_collecting
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.symmetry import Symmetry
from numpyro_ino.inference.averaging import Partner
from numpyro_ino.kernels import Kernel
from numpyro_ino.posterior.posterior import Posterior, with_results
from numpyro_ino.precision import in_float64
from numpyro_ino.solvers import Solver
from numpyro_ino.surrogate.catalogue import candidates_for
from numpyro_ino.surrogate.conditioning import Predictor, calibrate_together
from numpyro_ino.surrogate.dataset import Dataset
from numpyro_ino.surrogate.logarithm import logarithmic, try_logarithm
from numpyro_ino.surrogate.model import SITE
from numpyro_ino.surrogate.notes import shortcuts, warn_of_trouble
from numpyro_ino.surrogate.options import AUTO, Options
from numpyro_ino.surrogate.progress import Progress
from numpyro_ino.surrogate.sampling import Sampler, draw, prior_draws
from numpyro_ino.surrogate.scores import score
from numpyro_ino.surrogate.search import converge
from numpyro_ino.surrogate.selection import select_candidates
from numpyro_ino.surrogate.stages import add_stages, check_stages
from numpyro_ino.surrogate.symmetries import find_symmetries, impose_symmetries


@in_float64
@seldom_collecting()
def fit(
    inputs: ArrayLike | None,
    outputs: ArrayLike,
    grid: Domain | EllipsisType | None = ...,
    *,
    method: str | None = None,
    prior: str | Callable[[], Kernel] | None = None,
    symmetries: Sequence[Symmetry] | str | None = "auto",
    stages: int | str = "auto",
    transform: str | None = "auto",
    effort: str = "normal",
    parameters: ArrayLike | None = None,
    noise: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    input_grid: Domain | None = None,
    screen: bool = True,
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
        inputs: `(n, *grid.shape[, channels])`, or None to predict from `parameters` alone. Gaps,
            marked with NaN, are filled.
        outputs: `(n, *grid.shape[, channels])`. NaN marks a missing value. A point that is NaN in
            every input and output, such as land, lies outside the domain.
        grid: The outputs' `Grid` or `Mesh`, or None if they are scalars. If it is left out, it is
            read from the coordinates of a DataArray, with open boundaries.
        method: `"nuts"`, `"laplace"` (a Gaussian at the mode, checked by importance sampling) or
            `"map"` (the mode alone). By default it is NUTS, or the mode in a quick fit. Where NUTS
            would be too slow, Laplace replaces it.
        prior: By default the one that predicts held-out functions best, averaged with others where
            that does as well. For simulations there are `"stationary"`, `"position"`,
            `"local"`, `"layered"` and `"deep"`; for measurements `"residual"`, `"filter"`,
            `"linear"`, `"pooled"` and `"integral"`. On a mesh there are `"local"`, `"graph"`,
            `"interpolating"`, `"linear"` and `"pooled"`. Or a function of no arguments that samples
            hyperparameters and returns a kernel, for standardised data in the grid's units.
        symmetries: A list of `Symmetry` that the operator has, or None. By default it keeps those
            that held-out functions confirm, and `Posterior.symmetries` lists them.
        stages: How many operators predict in turn, each correcting the one before. By default it
            adds one where that pays on functions which no stage has seen.
        transform: `"log"` to model positive outputs by their logarithm, or None. By default it
            does if that predicts better. With a `prior`, these three add nothing unless asked.
        effort: `"quick"` compares two priors, stops at the mode, and adds nothing unasked.
            `"thorough"` also trains finite operators, which learn features, as a first stage. That
            takes up to half an hour. They are kept if they predict better, or if `stages` or
            `prior` is given.
        parameters: `(n, p)` scalars on which the outputs also depend. A table may have categories.
        noise: Its standard deviation in the outputs' units, if known. It broadcasts against them.
        groups: `(n,)` labels. Functions that share one, such as the steps of a trajectory, are
            held out together.
        input_grid: That of the inputs, if it is not `grid`. It may lie on another domain.
        screen: Whether to take fill values such as -9999 as gaps, refuse runs that blew up or are
            blank, and correct a boundary that the outputs contradict. False keeps all as it is.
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
    options = Options.of(symmetries, stages, transform, effort, chooses=prior is None)
    if method is None:
        method = "map" if options.quick else "nuts"
    sampler = Sampler(method, num_warmup, num_samples, num_chains, target_accept_prob)
    check_count("seed", seed, 0)
    log = Progress(progress)

    # 1. Check the data, and list the priors to try.
    data = Dataset.of(inputs, outputs, grid, input_grid, parameters, noise, groups, log.say, screen)
    data = logarithmic(data) if options.transform == "log" else data
    data.check_symmetries(() if isinstance(options.symmetries, str) else options.symmetries)
    check_stages(options, data)
    candidates = candidates_for(prior, data, seed, options.quick)
    log.show(f"Fitting {len(data.outputs)} runs. Priors: {', '.join(x.name for x in candidates)}.")

    # 2. Come near each one's mode, within the budget, and keep those that predict best.
    selection = select_candidates(candidates, data, solver, seed, log)

    # 3. Give them a transform, symmetries and further stages, as asked or where those pay.
    if options.transform == AUTO:
        selection = try_logarithm(selection, log)
    if isinstance(options.symmetries, str):
        selection = find_symmetries(selection, log)
    elif options.symmetries:
        selection = impose_symmetries(selection, options.symmetries, log)
    best, averaged, _, scores = add_stages(selection, options, log)

    # 4. Converge on the best one's mode, and draw its hyperparameters. The others stay at theirs.
    method = sampler.affordable_method(best.trial.plan, log)
    optimum = converge(best, method, log)
    for note in shortcuts(optimum):
        log.say(note)
    samples = [(optimum.trial, draw(optimum, method, sampler, log))]
    samples += [(x.trial, draw(converge(x, "map", log), "map", sampler, log)) for x in averaged]

    # 5. Condition on all the functions, and calibrate the bands by holding out each.
    with log.status("Conditioning on all the functions, and holding out each"):
        main, *others = predictors = [Predictor.of(*each) for each in samples]
    calibrations: list = calibrate_together(predictors) if calibrate else [None] * len(predictors)
    name = main.trial.candidate.name
    final = score(main.trial.errors(main.validation), data)
    warn_of_trouble(optimum, final)

    partners = tuple(
        Partner(x.trial.candidate.name, x.sample.ensemble, x.trial.units, calibration)
        for x, calibration in zip(others, calibrations[1:], strict=True)
    )
    posterior = Posterior(
        main.sample.ensemble,
        main.sample.draws.with_more_labels(data.names.outputs.run, data.run_labels),
        main.used,
        SITE,
        main.sample.method,
        main.trial.units,
        main.trial.data.groups,
        calibration=calibrations[0],
        prior=name,
        scores=scores or {name: final},
        pareto_k=main.sample.pareto_k,
        notes=tuple(log.notes),
        _partners=partners,
        _prior_draws=prior_draws(optimum),
    )
    return with_results(posterior, main.ensemble, main.validation)
