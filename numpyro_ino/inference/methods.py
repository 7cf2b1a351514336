"""The three ways in which `fit` draws hyperparameters, from a trial at its mode."""

import warnings
from collections.abc import Callable, Iterable

import jax
import numpy as np
from numpyro.diagnostics import split_gelman_rubin
from numpyro.infer import MCMC
from scipy.special import logsumexp

from numpyro_ino.inference.draws import Draws
from numpyro_ino.inference.nuts import WarmNUTS
from numpyro_ino.inference.trial import Trial

LARGEST_R_HAT = 1.05
LARGEST_PARETO_K = 0.7
# From the curvature at the mode NUTS needs about 7 steps. This limit of 31 bounds a bad run's time.
_TREE_DEPTH = 5
# Fewer draws than this are resampled from more proposals: repeats would fill the tail in `az.loo`.
_FEW_DRAWS = 60


def at_mode(trial: Trial) -> Draws:
    values = trial.values(trial.mode.position[None])
    return Draws.single_chain(values, {"lp": np.array([-trial.mode.energy])})


def by_nuts(trial: Trial, target_accept_prob: float, **options: int) -> Draws:
    """`options` are those of `MCMC`. It warns of divergences and of chains that disagree."""
    sampler = WarmNUTS(
        trial.model,
        trial.landscape,
        trial.mode,
        target_accept_prob=target_accept_prob,
        max_tree_depth=_TREE_DEPTH,
    )
    parallel = jax.local_device_count() >= options["num_chains"] and jax.enable_x64.get_global()
    mcmc = MCMC(sampler, chain_method="parallel" if parallel else "sequential", **options)
    mcmc.run(jax.random.key(trial.seed), *trial.landscape.data)
    draws = Draws.from_mcmc(mcmc)
    if divergent := int(draws.stats["diverging"].sum()):
        warnings.warn(
            f"{divergent} of {len(draws)} draws diverged, so the hyperparameters' intervals may be "
            "too narrow. Pass target_accept_prob=0.98, or bound the prior more tightly.",
            stacklevel=4,
        )
    if draws.shape[1] >= 4:
        with np.errstate(all="ignore"):
            r_hats = {
                name: np.max(split_gelman_rubin(x))
                for name, x in draws.reported().samples.items()
                if np.ptp(x, axis=(0, 1)).any()
            }
        if high := [f"{name} ({r:.2f})" for name, r in r_hats.items() if r > LARGEST_R_HAT]:
            warnings.warn(
                f"R-hat is above {LARGEST_R_HAT} for {', '.join(high)}: the chains disagree. Raise "
                'num_samples, or use method="map" if only the predictions matter.',
                stacklevel=4,
            )
    return draws


def by_laplace(
    trial: Trial, count: int, track: Callable[[Iterable], Iterable]
) -> tuple[Draws, float]:
    """Draws from the Gaussian at the mode, resampled by their smoothed importance; and k̂.

    The Gaussian is widened a little: at the posterior's own width, any skew makes weights erratic.
    """
    mode, rng = trial.mode, trial.rng
    proposals = count if count >= _FEW_DRAWS else 4 * count
    white = rng.normal(size=(proposals, len(mode.position)))
    positions = mode.position + white @ mode.root.T * (1 + 0.4 / np.sqrt(len(mode.position)))
    energies = np.array([trial.landscape.energy(position) for position in track(positions)])
    log_ratios = np.sum(white**2, 1) / 2 - energies
    if not np.isfinite(log_ratios).any():
        raise ValueError(
            "The log density is not finite at any of Laplace's draws: the posterior is far from "
            'Gaussian. Use method="nuts" or "map".'
        )
    log_weights, pareto_k = smooth_importance(np.maximum(log_ratios - log_ratios.max(), -700))
    totals = np.cumsum(np.exp(log_weights))
    chosen = np.searchsorted(totals, totals[-1] * (np.arange(count) + rng.random()) / count)
    chosen = rng.permutation(chosen)
    return Draws.single_chain(trial.values(positions[chosen]), {"lp": -energies[chosen]}), pareto_k


def smooth_importance(log_ratios: np.ndarray) -> tuple[np.ndarray, float]:
    """Pareto-smoothed log weights, and the shape k̂ of their tail."""
    import arviz

    if arviz.__version__.startswith("0."):
        log_weights, pareto_k = arviz.psislw(log_ratios)
    else:
        from arviz_stats.base import array_stats

        # This one takes log likelihoods, whose reciprocals are the ratios.
        log_weights, pareto_k = array_stats.psislw(-log_ratios)
    if not np.isfinite([*log_weights, pareto_k]).all():  # a few draws hold all the weight
        return log_ratios - logsumexp(log_ratios), np.inf
    return np.asarray(log_weights), float(pareto_k)
