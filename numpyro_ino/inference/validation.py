"""Predicting each training function from the others."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.compiling import jit
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.mixture import Mixture
from numpyro_ino.distributions.query import Query
from numpyro_ino.inference.thinning import evenly
from numpyro_ino.solvers import HeldOut

# Held-out errors hardly differ between draws, and each draw or fold costs a factorisation.
_MOST_DRAWS = _FOLDS = 4


class Validation(NamedTuple):
    """Held-out predictions in the process's units, each `(n, *domain.shape, channels)`.

    Attributes:
        errors: The outputs less the predicted `mean`; NaN where nothing was observed.
        latent_variance, noise_variance: The two parts of the predicted variance.
    """

    mean: np.ndarray
    errors: np.ndarray
    latent_variance: np.ndarray
    noise_variance: np.ndarray


def validate(ensemble: Ensemble, groups: np.ndarray | None) -> Validation:
    """Hold out each function, with the others of its group, under a few of the draws."""
    domain, parts = ensemble.processes.domain, []
    for draw in evenly(len(ensemble), _MOST_DRAWS):
        member = ensemble.select(slice(draw, draw + 1))
        if groups is None or member.processes.solver.holds_out_groups:
            errors, variance = held_out(member, groups)[1:]
        else:
            errors, variance = _by_fold(member, groups)
        noise = member.processes.noise[0] ** 2 * domain.noise_factor[..., None]
        parts.append(np.broadcast_arrays(member.outputs[0], errors, variance, noise))
    outputs, errors, variance, noise = np.moveaxis(np.array(parts), 1, 0)
    return Validation(
        np.nan_to_num(outputs - errors).mean(0),
        np.where(ensemble.observed, errors.mean(0), np.nan),
        np.maximum(variance - noise, 0).mean(0) + errors.var(0),
        noise.mean(0),
    )


@jit(work=lambda member, groups=None: _MOST_DRAWS * member.work)
def held_out(member: Ensemble, groups: Array | None = None) -> HeldOut:
    """The solver's leave-out results, for an ensemble of one draw."""
    process, factors = member.member(jnp.array(0))
    return process.held_out(factors, groups)


def _by_fold(member: Ensemble, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Errors and variances for a solver that cannot leave out groups: hide some, and refit."""
    process, outputs = member.processes, np.asarray(member.outputs[0])
    errors, variance = np.zeros((2, *outputs.shape))
    observed: Any = process.observed
    if observed is None:
        observed = np.ones((1, *outputs.shape[:-1], 1), bool)
    for fold in np.unique(groups % _FOLDS):
        out = groups % _FOLDS == fold
        visible = observed & ~out.reshape(-1, *[1] * (outputs.ndim - 1))
        rest = Ensemble(
            replace(process, observed=visible, missing=None, scattered=None), member.outputs
        )
        # Without a `loc` of its own, a query applies the trained one, and any slope.
        loc = _of_functions(process.loc, out) if process.loc.shape[1] > 1 else None
        noise = _of_functions(process.noise, out)
        read_on = process.source.read_on(process.domain)
        query = Query(rest, process.inputs[0][out], loc, noise, process.domain, read_on)
        chunks = list(Mixture((query,)).marginals())
        mean, variance[out] = (np.concatenate(x, 1)[0] for x in zip(*chunks, strict=True))
        errors[out] = outputs[out] - mean
    return errors, variance


def _of_functions(values: Any, chosen: np.ndarray) -> Any:
    """The `chosen` functions' rows of one draw's `values`, laid out as a `Query` takes them."""
    return np.broadcast_to(values[0], (len(chosen), *values.shape[2:]))[chosen, None]
