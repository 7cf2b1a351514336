"""Drawing the hyperparameters, from a trial at its mode: by NUTS, by Laplace, or the mode alone."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import split_gelman_rubin

from numpyro_ino.checks import check_count, warn
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.inference.chains import run_chains
from numpyro_ino.inference.draws import Draws
from numpyro_ino.inference.laplace import laplace_draws
from numpyro_ino.inference.prior import PriorDraws
from numpyro_ino.surrogate.plan import Plan
from numpyro_ino.surrogate.progress import Progress
from numpyro_ino.surrogate.search import Optimum

METHODS = ("nuts", "laplace", "map")
LARGEST_R_HAT = 1.05
LARGEST_PARETO_K = 0.7


@dataclass(frozen=True)
class Sampler:
    """`fit`'s arguments that concern sampling, checked."""

    method: str
    num_warmup: int
    num_samples: int
    num_chains: int
    target_accept_prob: float

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {list(METHODS)}, not {self.method!r}.")
        check_count("num_warmup", self.num_warmup, 0)
        check_count("num_samples", self.num_samples)
        check_count("num_chains", self.num_chains)
        if not 0 < self.target_accept_prob < 1:
            raise ValueError(
                f"target_accept_prob must lie between 0 and 1, not {self.target_accept_prob}."
            )

    def affordable_method(self, plan: Plan, progress: Progress) -> str:
        """`method`, or Laplace's where the plan cannot afford NUTS."""
        if self.method != "nuts" or plan.without_nuts is None:
            return self.method
        progress.say(f"Used Laplace's approximation: {plan.without_nuts}.")
        return "laplace"


class HyperparameterDraws(NamedTuple):
    """The `draws` as the user sees them, and the `ensemble` of the process at each."""

    method: str
    draws: Draws
    ensemble: Ensemble
    pareto_k: float | None = None


def draw(
    optimum: Optimum, method: str, sampler: Sampler, progress: Progress
) -> HyperparameterDraws:
    """Draw by `method`, and warn if the draws cannot be trusted."""
    potential, mode = optimum.potential, optimum.mode
    rng = np.random.default_rng(optimum.trial.job.seed)
    if not potential.size:
        method = "map"
        progress.say("The prior has no sample site and the noise is known, so nothing was sampled.")
    if method == "map":
        return _sample(
            method, optimum, mode.position[None, None], {"lp": np.array([[-mode.energy]])}
        )
    if method == "nuts":
        options = {name: value for name, value in vars(sampler).items() if name != "method"}
        positions, stats = run_chains(potential, mode, rng, progress.tracker("NUTS"), **options)
        sample = _sample(method, optimum, positions, stats)
        _judge_chains(sample.draws)
        return sample

    track = progress.tracker("Laplace's check")
    positions, energies, pareto_k = laplace_draws(potential, mode, sampler.num_samples, rng, track)
    progress.say(f"Laplace's approximation has Pareto k̂ = {pareto_k:.2f}; below 0.7 is good.")
    # Where Laplace stands in for NUTS the user can do nothing about it, and the note is enough.
    if sampler.method == "laplace" and pareto_k > LARGEST_PARETO_K:
        warn(
            f"Pareto k̂ is {pareto_k:.2f}, above {LARGEST_PARETO_K}: the posterior is not close to "
            'Gaussian. If the hyperparameters\' intervals matter, use method="nuts".'
        )
    sample = _sample(method, optimum, positions[None], {"lp": -energies[None]})
    return sample._replace(pareto_k=pareto_k)


def prior_draws(optimum: Optimum) -> PriorDraws | None:
    """The draws that started the search, as the user sees them; None if nothing is inferred."""
    if not optimum.potential.size:
        return None
    sample = _sample("prior", optimum, optimum.potential.prior_draws[None], {})
    return PriorDraws.of(sample.draws.flat(), sample.ensemble)


def _sample(
    method: str, optimum: Optimum, positions: np.ndarray, stats: dict[str, np.ndarray]
) -> HyperparameterDraws:
    """From `positions` `(chains, draws, size)`: with named axes, and noise in the user's units."""
    trial, (chains, length, size) = optimum.trial, positions.shape
    values, ensemble = trial.at(positions.reshape(chains * length, size), optimum.potential.latents)
    samples = {name: x.reshape(chains, length, *x.shape[1:]) for name, x in values.items()}
    vectors = (name for name, x in samples.items() if x.ndim > 2)
    dims = {name: axes for name in vectors if (axes := trial.candidate.dimensions(name))}
    if "noise" in samples:
        scale = np.broadcast_to(trial.units.outputs.scale, trial.data.outputs.shape)[0]
        scale = np.sqrt(np.mean(scale[trial.data.grid.free] ** 2, 0))
        samples["noise"] = np.multiply.outer(samples["noise"], scale.squeeze())
        dims |= {"noise": ["channel"]} if len(scale) > 1 else {}
    return HyperparameterDraws(method, Draws((chains, length), samples, stats, dims), ensemble)


def _judge_chains(draws: Draws) -> None:
    if divergent := int(draws.stats["diverging"].sum()):
        warn(
            f"{divergent} of {len(draws)} draws diverged, so the hyperparameters' intervals may be "
            "too narrow. Pass target_accept_prob=0.98, or bound the prior more tightly."
        )
    if draws.shape[1] < 4:
        return
    moving = {name: x for name, x in draws.samples.items() if np.ptp(x, axis=(0, 1)).any()}
    with np.errstate(all="ignore"):
        r_hats = {name: np.max(split_gelman_rubin(x)) for name, x in moving.items()}
    if high := [f"{name} ({r:.2f})" for name, r in r_hats.items() if r > LARGEST_R_HAT]:
        warn(
            f"R-hat is above {LARGEST_R_HAT} for {', '.join(high)}: the chains disagree. Raise "
            'num_samples, or use method="map" if only the predictions matter.'
        )
