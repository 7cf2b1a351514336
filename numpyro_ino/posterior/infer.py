"""From any NumPyro model with an operator in it to a `Posterior`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from numpyro_ino.allocator import reusing_memory
from numpyro_ino.checks import check_count, warn
from numpyro_ino.compiling import quick_tracing
from numpyro_ino.distributions.latent import WHITE_SUFFIX
from numpyro_ino.inference.draws import Draws, is_auxiliary
from numpyro_ino.inference.laplace import laplace_draws
from numpyro_ino.inference.models import Bound
from numpyro_ino.inference.replay import by_site
from numpyro_ino.inference.sampler import Sampler
from numpyro_ino.inference.search import Optimum, Problem, Search
from numpyro_ino.inference.shortcuts import SAMPLING_WORK
from numpyro_ino.posterior.from_model import Reading
from numpyro_ino.posterior.posterior import Posterior
from numpyro_ino.precision import in_float64
from numpyro_ino.progress import Progress

METHODS = ("nuts", "laplace", "map", "auto")
LARGEST_PARETO_K = 0.7
# The work of a density up to which `"auto"` runs NUTS at once, and up to which it can afford to.
_QUICK_FOR_NUTS, _TOO_SLOW_FOR_NUTS = SAMPLING_WORK / 20, SAMPLING_WORK
# With more latent values than this, NUTS needs more densities in proportion.
_USUAL_SIZE = 30
# Calibration matters more to the bands than further draws would.
_MOST_PREDICTING = 32


class ConvergenceError(RuntimeError):
    """NUTS reached its limit before its chains converged.

    Attributes:
        posterior: Holds the draws so far, for `summary()` and ArviZ's diagnostics.
    """

    def __init__(self, message: str, posterior: Posterior) -> None:
        super().__init__(message, posterior)
        self.posterior = posterior

    def __str__(self) -> str:
        return str(self.args[0])


class _Result(NamedTuple):
    """The `positions` `(chains, draws, size)` that a `method` drew for an `optimum`."""

    method: str
    optimum: Optimum
    positions: np.ndarray
    stats: dict[str, np.ndarray]
    pareto_k: float | None = None
    failure: str | None = None

    @property
    def is_reliable(self) -> bool:
        return self.pareto_k is None or self.pareto_k <= LARGEST_PARETO_K


@in_float64
@quick_tracing()
@reusing_memory()
def infer(
    model: Callable,
    *args: Any,
    method: str = "nuts",
    model_kwargs: Mapping[str, Any] | None = None,
    site: str | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
    calibrate: bool | None = None,
    groups: ArrayLike | None = None,
    order: ArrayLike | None = None,
    num_warmup: int = 40,
    num_samples: int = 150,
    num_chains: int = 2,
    target_accept_prob: float | None = None,
    max_samples: int = Sampler.max_samples,
    starts: int = 4,
    init_params: Mapping[str, ArrayLike] | None = None,
    rough: bool | int = False,
    budget: float | None = None,
    progress: bool = True,
    seed: int = 0,
    **kwargs: Any,
) -> Posterior:
    """Infer the hyperparameters of a NumPyro model, in float64, and condition its operator.

    It finds the posterior's mode, and any `numpyro.param` is held at its optimum there. NUTS then
    runs until every site has an R-hat of at most 1.02 and 100 effective draws, with smaller steps
    if over 0.5% of the draws diverge.

    Args:
        model: If it is a `jax.tree_util.Partial` of arrays, and takes no further arguments, its
            compiled programs also serve later data of the same shapes.
        args, kwargs: The model's arguments, observations included. Any that has the name of an
            argument here goes in `model_kwargs`.
        method: `"nuts"`; `"laplace"`, a Gaussian at the mode, corrected by importance sampling;
            `"map"`, the mode alone; or `"auto"`, which is NUTS unless the model is large and
            Pareto's k̂ allows Laplace. If neither will do, that takes the mode and says so.
        site, dims, coords, calibrate, groups, order: As in `Posterior.from_mcmc`.
        num_warmup, num_samples: The fewest draws of the warm-up, and of each chain. Laplace takes
            `num_samples` draws, and at least 30.
        num_chains: One chain is judged by its two halves.
        target_accept_prob: That with which NUTS starts. By default 0.9, or 0.8 for a near normal.
        max_samples: The most draws of each chain.
        starts: How many times to search for the mode: from the prior's median, then from its draws.
        init_params: Unconstrained values of latent sites. The search then starts there alone.
        rough: With `"map"`, whether to stop near the mode, which is enough to compare models.
            A number stops it after so many steps from the best start.
        budget: The floating-point operations that one density of the operator may take; `fit` uses
            8e9. The hyperparameters then come from a cheaper likelihood, as `Posterior.notes` says,
            and NUTS keeps within 7e8. By default the likelihood is exact. If it takes seconds, the
            search for its mode starts on a part of the data.
        progress: Whether to show progress bars and notes.

    Raises:
        ConvergenceError: If NUTS reaches `max_samples` first. It carries the draws.

    Examples:
        >>> import numpyro, numpyro_ino as ino
        >>> f, u, grid = ino.datasets.burgers(24, points=16)
        >>> def model(f, u):
        ...     numpyro.sample("u", ino.priors.stationary(f, grid, scale=u.std()), obs=u)
        >>> infer(model, f[:20], u[:20], method="map", progress=False).predict(f[20:]).std.shape
        (4, 16)
    """
    if check_method(method) != "map" and rough:
        raise ValueError(
            f'rough={rough} stops short of the mode, so it needs method="map", not {method!r}.'
        )
    if budget is not None and not budget > 0:
        raise ValueError(
            f"budget must be a positive number of operations, or None, not {budget!r}."
        )
    sampler = Sampler(num_warmup, num_samples, num_chains, target_accept_prob, max_samples)
    kwargs, log = dict(model_kwargs or {}) | kwargs, Progress(progress)
    seed, starts = check_count("seed", seed, 0), check_count("starts", starts)
    steps = None if isinstance(rough, bool | np.bool_) else check_count("rough", rough)
    search = Search(Bound.of(model, args, kwargs), site, seed, budget, starts, init_params, log)
    with log.bar():
        result = (
            _at_the_mode(search.without_params(search.roughly(steps)))
            if rough
            else _draw(method, search, sampler)
        )

    problem, (chains, length, size) = result.optimum.problem, result.positions.shape
    sites = by_site(result.positions.reshape(chains * length, size), problem.latents)
    replayed = problem.replay.at(sites, chains * length)
    samples = {k: x.reshape(chains, length, *x.shape[1:]) for k, x in replayed.samples.items()}
    _report(result, log)
    reading = Reading((*args, *kwargs.values()), dims, coords, calibrate, groups, order)
    with log.status("Conditioning on all the functions"):
        draws = Draws((chains, length), samples, result.stats)
        prior = None if rough else problem.replay.prior_draws(sites, seed)
        parts = reading.fields(problem.replay, sites, replayed, draws, prior, _MOST_PREDICTING)
    parts["notes"] += tuple(log.notes)
    posterior = Posterior(method=result.method, pareto_k=result.pareto_k, **parts)
    if result.failure:
        raise ConvergenceError(
            f"{result.failure} This error's .posterior has the draws.", posterior
        )
    return posterior


def check_method(method: str) -> str:
    if method not in METHODS:
        raise ValueError(f"method must be one of {list(METHODS)}, not {method!r}.")
    return method


def _draw(method: str, search: Search, sampler: Sampler) -> _Result:
    optimum, log = search.precisely(by_mass=method == "nuts"), search.progress
    work = optimum.problem.potential.work * max(optimum.problem.exact.size / _USUAL_SIZE, 1)
    if optimum.problem.exact.size == len(optimum.problem.params) == 0:
        log.say("The model has no latent site, so nothing was sampled.")
        return _at_the_mode(optimum)
    if method == "nuts" or (method == "auto" and work <= _QUICK_FOR_NUTS):
        return _by_nuts(search.without_params(optimum), sampler, search)
    final = search.without_params(search.refined(optimum, curvature=method != "map"))
    if method == "map" or not final.problem.exact.size:
        return _at_the_mode(final)
    result = _by_laplace(final, sampler.num_samples, search, plenty=False)
    or_nuts = method == "auto" and work <= _TOO_SLOW_FOR_NUTS
    if or_nuts and not result.is_reliable:  # k̂ is noisy, and more draws cost far less than NUTS
        result = _by_laplace(final, sampler.num_samples, search, plenty=True)
    verdict = f"Laplace's approximation has Pareto k̂ = {result.pareto_k:.2f}"
    if result.is_reliable:
        log.say(f"{verdict}. That is below {LARGEST_PARETO_K}, so it stands in for NUTS.")
    elif method == "laplace":
        warn(
            f"{verdict}, above {LARGEST_PARETO_K}: the posterior is not close to Gaussian. If the "
            'hyperparameters\' intervals matter, use method="nuts".'
        )
    elif or_nuts:
        log.say(f"{verdict}, above {LARGEST_PARETO_K}, so NUTS was run.")
        return _by_nuts(search.without_params(optimum), sampler, search)
    else:
        log.say(
            f"{verdict}, above {LARGEST_PARETO_K}, and NUTS would take very long. So the "
            'hyperparameters stay at their mode. method="nuts" asks for NUTS.'
        )
        return _at_the_mode(final)
    return result


def _at_the_mode(optimum: Optimum) -> _Result:
    mode = optimum.mode
    return _Result("map", optimum, mode.position[None, None], {"lp": np.array([[-mode.energy]])})


def _by_laplace(optimum: Optimum, count: int, search: Search, plenty: bool) -> _Result:
    rng, track = np.random.default_rng(search.seed), search.progress.tracker("Laplace's check")
    potential = optimum.problem.potential
    positions, energies, pareto_k = laplace_draws(
        potential, optimum.mode, count, rng, track, plenty
    )
    return _Result("laplace", optimum, positions[None], {"lp": -energies[None]}, pareto_k)


def _by_nuts(optimum: Optimum, sampler: Sampler, search: Search) -> _Result:
    if not optimum.problem.exact.size:  # it had only params
        return _at_the_mode(optimum)
    rng, track = np.random.default_rng(search.seed), search.progress.tracker("NUTS")
    judged = partial(_hyperparameters, optimum.problem)
    chains = sampler.run(optimum.problem.potential, optimum.mode, rng, judged, track)
    return _Result("nuts", optimum, chains.positions, chains.stats, failure=chains.failure)


def _hyperparameters(problem: Problem, positions: np.ndarray) -> dict[str, np.ndarray]:
    """The sites that must converge: all but auxiliary ones, and a latent operator's values."""
    site = problem.replay.site
    samples = problem.replay.samples(by_site(positions, problem.latents))
    return {
        k: x
        for k, x in samples.items()
        if not is_auxiliary(k) and k not in (site, site + WHITE_SUFFIX)
    }


def _report(result: _Result, log: Progress) -> None:
    """Note how exact the solver and the likelihood are, and warn of a rival optimum."""
    problem, process = result.optimum.problem, result.optimum.problem.replay.process
    log.say(process.solver.describe(process.covariance))
    for note in problem.plan.notes(process) if problem.plan else ():
        log.say(note)
    if result.optimum.rival is not None:
        warn(
            "The posterior has a rival optimum, which R-hat cannot see. Tighten the priors to rule "
            "one out."
        )
