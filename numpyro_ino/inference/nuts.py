"""NumPyro's NUTS, tuned before it starts: by the curvature at the mode, and a pilot chain."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import NUTS
from numpyro.infer.util import constrain_fn

from numpyro_ino.checks import check_count, warn
from numpyro_ino.compiling import quick_tracing
from numpyro_ino.inference.adaptation import FIRST_STEP_SIZE, compile_pilot, tune
from numpyro_ino.inference.metric import Metric
from numpyro_ino.inference.modes import centre_of_mass, descend_from_each, starting_points
from numpyro_ino.inference.potential import Potential, Programs, seeded
from numpyro_ino.inference.skew import Skew
from numpyro_ino.inference.tuned_nuts import WarmNUTS
from numpyro_ino.precision import require_float64
from numpyro_ino.workers import Workers

MOST_PARAMETERS = 2000


@quick_tracing()
def warm_nuts(
    model: Callable,
    *args: Any,
    model_kwargs: Mapping[str, Any] | None = None,
    starts: int = 4,
    seed: int = 0,
    **nuts_options: Any,
) -> NUTS:
    """A NumPyro `NUTS` for `model` that needs only 10 to 50 steps of warm-up.

    It finds the posterior's mode, and tries the curvature there as the mass matrix in a short pilot
    chain. Where that is a poor guide, as in most hierarchical models, the pilot runs on and adapts.
    Each chain starts at one of its draws. All chains then share that mode, so R-hat cannot see
    another: this function warns if one of its starts found a rival.

    Args:
        args, model_kwargs: The model's arguments, observations included, as for `MCMC.run`.
        starts: How many times to optimise: from the prior's median, and then from its draws.
        nuts_options: Passed on to `NUTS`. By default `target_accept_prob` is 0.9, or 0.8 if the
            pilot finds the posterior all but normal. With an `inverse_mass_matrix` of your own,
            the pilot only finds the starts; and with an `init_strategy`, that sets them.

    Examples:
        >>> import numpyro
        >>> def model(y):
        ...     mean = numpyro.sample("mean", numpyro.distributions.Normal())
        ...     numpyro.sample("y", numpyro.distributions.Normal(mean), obs=y)
        >>> mcmc = numpyro.infer.MCMC(warm_nuts(model, 1.0), num_warmup=50, num_samples=200)
    """
    check_count("starts", starts)
    kwargs = dict(model_kwargs or {})
    require_float64("warm_nuts")
    # Concrete values let the model's own checks speak before anything is traced.
    handlers.substitute(seeded(model, seed), substitute_fn=_refuse_param)(*args, **kwargs)
    bound = jax.tree_util.Partial(lambda: model(*args, **kwargs))
    potential = Potential.of(bound, seed, Programs())
    if not potential.size:
        raise ValueError("The model has no latent sample sites, so there is nothing to infer.")
    if potential.size > MOST_PARAMETERS:
        raise ValueError(
            f"The model has {potential.size} latent values, too many for a dense mass matrix. If "
            "you left out the observations, pass them as to MCMC.run. For latent functions, use "
            "numpyro.infer.NUTS(model)."
        )
    with Workers(1) as background:
        background.submit(compile_pilot, potential)  # an error there would recur in the pilot
        ends = descend_from_each(potential, starting_points(potential, starts))
        mode, rival = centre_of_mass(potential, ends)
    if rival is not None:
        quiet = seeded(model, seed)
        best, other = (
            _describe(constrain_fn(quiet, args, kwargs, potential.latents.unravel(each.position)))
            for each in (mode, rival)
        )
        warn(
            f"The posterior has a rival optimum, within {abs(rival.energy - mode.energy):.1f} in "
            f"log density: {other}. The chains start at {best}, and R-hat cannot see the other. "
            "Tighten the priors to rule one out, or sample each and compare them."
        )
    target = nuts_options.get("target_accept_prob")
    tuning = tune(potential, mode, np.random.default_rng(seed), target)
    if "inverse_mass_matrix" in nuts_options:  # which is for the model's own coordinates
        plain = Metric.of(mode.root, Skew.none(potential.size))
        tuning = tuning._replace(metric=plain, step_size=FIRST_STEP_SIZE)
    return WarmNUTS(model, potential.latents, tuning, **nuts_options)


def _refuse_param(site: Mapping[str, Any]) -> None:
    """Raise ValueError at a `numpyro.param` that no handler has given a value."""
    if site["type"] == "param" and site["value"] is None:
        raise ValueError(
            f"NUTS does not infer numpyro.param sites, so {site['name']!r} would stay at its "
            "initial value. Give it a prior with numpyro.sample, or fix it with "
            "numpyro.handlers.substitute(model, params), as at the params that SVI found."
        )


def _describe(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}={np.array2string(np.asarray(value), precision=3, threshold=4)}"
        for name, value in values.items()
    )
