"""What `fit` tells the user about its shortcuts, and about a poor result."""

from collections.abc import Iterator

import numpy as np

from numpyro_ino.checks import warn
from numpyro_ino.solvers import Inducing, Spectral
from numpyro_ino.surrogate.search import Optimum

# A held-out error above this share of the outputs' spread is little better than their mean's. It
# takes this many functions to tell.
_POOR_SCORE, _ENOUGH_FUNCTIONS = 0.9, 10


def shortcuts(optimum: Optimum) -> Iterator[str]:
    """A sentence on the solver, and one for each way in which the likelihood saved work."""
    trial, likelihood = optimum.trial, optimum.likelihood
    solver, covariance = likelihood.solver, trial.job.covariance
    yield trial.plan.solver.describe(covariance)
    if trial.data.symmetries:
        yield (
            "Hyperparameters are those of the prior without its symmetries, whose likelihood is "
            "cheaper. Predictions are conditioned with them."
        )
    if isinstance(solver, Inducing):
        total = int((trial.data.observed.any(-1) & trial.data.grid.free).sum())
        yield f"Hyperparameters come from {min(solver.subset, total)} of the {total} values."
    if likelihood.share < 1:
        yield (
            f"The first layer is held at the local prior's mode. The rest is inferred from "
            f"{likelihood.share:.0%} of the values of {likelihood.functions} functions, and "
            "predictions come from all."
        )
    elif likelihood.functions < covariance.count:
        yield (
            f"Hyperparameters come from {likelihood.functions} of the {covariance.count} "
            "functions, and predictions from all."
        )
    if isinstance(solver, Spectral) and solver.band is not None:
        yield (
            f"Hyperparameters come from the frequencies up to "
            f"{' × '.join(map(str, np.ravel(solver.band)))}; the outputs have next to no energy "
            "above."
        )
    if likelihood.imputed:
        yield (
            f"With {trial.job.noise_structure.missing} values missing, hyperparameters come by a "
            "cheaper route: from outputs whose gaps the model has filled. Predictions treat the "
            "gaps exactly."
        )


def warn_of_trouble(optimum: Optimum, score: float) -> None:
    """Warn of a poor held-out `score`, of a rival optimum, or of what the candidate objects to."""
    trial = optimum.trial
    values, _ = trial.model.at(optimum.mode.position[None], optimum.potential.latents)
    if score > _POOR_SCORE and trial.job.covariance.count >= _ENOUGH_FUNCTIONS:
        warn(
            "The surrogate predicts held-out functions hardly better than their mean does. Check "
            "that inputs and outputs are in the same order and that no input or parameter is "
            "missing; or add functions."
        )
    elif optimum.rival is not None:
        warn(
            "The posterior has a rival optimum, which R-hat cannot see. Tighten the prior to rule "
            "one out."
        )
    elif message := trial.candidate.trouble(values, trial.model.hyperprior.setting.grid):
        warn(message)
