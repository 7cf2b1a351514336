"""NumPyro's NUTS, tuned before it starts: by the curvature at the mode, and a pilot chain."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import ImproperUniform, constraints
from numpyro.infer import NUTS, init_to_value
from numpyro.infer.hmc_util import build_adaptation_schedule
from numpyro.infer.util import constrain_fn, potential_energy

from numpyro_ino.checks import check_count, check_precision, warn
from numpyro_ino.inference.adaptation import Tuning, tune
from numpyro_ino.inference.chains import FIRST_STEP_SIZE, Metric
from numpyro_ino.inference.modes import (
    Mode,
    best_mode,
    descend_from_each,
    heavier_point,
    starting_points,
)
from numpyro_ino.inference.potential import Latents, Potential, Programs
from numpyro_ino.inference.skew import Skew

# A parameter that rests on a bound meets a steep wall, where longer steps diverge.
TARGET_ACCEPT_PROB = 0.9
# The pilot's step size counts as this many draws of warm-up. So chains keep about the same one,
# unless their own warm-up is long.
_PILOT_WEIGHT = 1000
MOST_PARAMETERS = 2000


def warm_nuts(
    model: Callable,
    *args: Any,
    model_kwargs: Mapping[str, Any] | None = None,
    starts: int = 4,
    seed: int = 0,
    **nuts_options: Any,
) -> NUTS:
    """A NumPyro `NUTS` for `model` that needs about 50 steps of warm-up.

    It finds the posterior's mode, and tries the curvature there as the mass matrix in a short pilot
    chain. Where that is a poor guide, as in most hierarchical models, the pilot runs on and adapts.
    Each chain starts at one of its draws. All chains then share that mode, so R-hat cannot see
    another: this function warns if one of its starts found a rival.

    Args:
        args, model_kwargs: The model's arguments, observations included, as for `MCMC.run`.
        starts: How many times to optimise: from the prior's median, and then from its draws.
        nuts_options: Passed on to `NUTS`, such as `target_accept_prob`. With an
            `inverse_mass_matrix` of your own, the pilot only finds the starts.

    Examples:
        >>> import numpyro
        >>> def model(y):
        ...     mean = numpyro.sample("mean", numpyro.distributions.Normal())
        ...     numpyro.sample("y", numpyro.distributions.Normal(mean), obs=y)
        >>> mcmc = numpyro.infer.MCMC(warm_nuts(model, 1.0), num_warmup=50, num_samples=200)
    """
    check_count("starts", starts)
    kwargs = dict(model_kwargs or {})
    check_precision()
    # Concrete values let the model's own checks speak before anything is traced.
    sites = handlers.trace(handlers.seed(model, seed)).get_trace(*args, **kwargs)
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
    if params := [name for name, site in sites.items() if site["type"] == "param"]:
        warn(
            f"NUTS does not infer numpyro.param sites, so {', '.join(params)} will stay "
            "at the initial value. Give each a prior with numpyro.sample, or optimise it with SVI."
        )
    mode, rival = centre_of_mass(potential, starts)
    if rival is not None:
        quiet = handlers.seed(model, seed)
        best, other = (
            _describe(constrain_fn(quiet, args, kwargs, potential.latents.unravel(each.position)))
            for each in (mode, rival)
        )
        warn(
            f"The posterior has a rival optimum, within {abs(rival.energy - mode.energy):.1f} in "
            f"log density: {other}. The chains start at {best}, and R-hat cannot see the other. "
            "Tighten the priors to rule one out, or sample each and compare them."
        )
    target = nuts_options.setdefault("target_accept_prob", TARGET_ACCEPT_PROB)
    tuning = tune(potential, mode, np.random.default_rng(seed), target)
    if "inverse_mass_matrix" in nuts_options:  # which is for the model's own coordinates
        plain = Metric.of(mode.root, Skew.none(potential.size))
        tuning = tuning._replace(metric=plain, step_size=FIRST_STEP_SIZE)
    return WarmNUTS(model, potential.latents, tuning, **nuts_options)


def centre_of_mass(potential: Potential, starts: int) -> tuple[Mode, Mode | None]:
    """Where the pilot chain starts, and any rival mode."""
    ends = descend_from_each(potential, starting_points(potential, starts))
    mode, rival = best_mode(potential, ends)
    heavier = heavier_point(potential, mode, ends)
    # A rival is the heavier point itself, unless there is one heavier still.
    if heavier is None or (rival is not None and rival.distance(heavier.position) < 4):
        return (mode, rival) if heavier is None or rival is None else (rival, mode)
    return heavier, None


def _describe(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}={np.array2string(np.asarray(value), precision=3, threshold=4)}"
        for name, value in values.items()
    )


class WarmNUTS(NUTS):
    """NUTS with a pilot chain's metric, step size and draws. It collects ArviZ's statistics.

    Attributes:
        tuning: What the pilot found. If that has a skew, the chains' states are in its coordinates.
    """

    def __init__(self, model: Callable, latents: Latents, tuning: Tuning, **options: Any) -> None:
        self._own_model, self._latents, self.tuning = model, latents, tuning
        self._continues = not {"inverse_mass_matrix", "step_size"} & options.keys()
        root, _, self._skew = tuning.metric
        self._starts = self._skew.inverse(tuning.positions)[0]
        defaults = {
            "inverse_mass_matrix": root @ root.T,
            "dense_mass": True,
            "adapt_mass_matrix": False,
            "step_size": tuning.step_size,
            "init_strategy": init_to_value(values=latents.unravel(self._starts[-1])),
        }
        if not self._skew.strength.any():
            del defaults["init_strategy"]  # which would take constrained values
        options = defaults | options
        self._mass_is_fixed = not options["adapt_mass_matrix"]
        skewed = functools.partial(_skewed_model, model, latents, self._skew)
        super().__init__(skewed if self._skew.strength.any() else model, **options)

    @property
    def model(self) -> Callable:
        return self._own_model

    @property
    def default_fields(self) -> tuple[str, ...]:
        statistics = ("accept_prob", "adapt_state.step_size", "energy", "num_steps")
        return (*super().default_fields, *statistics, "potential_energy")

    def postprocess_fn(self, args: tuple, kwargs: dict) -> Callable:
        return self.get_constrain_fn(args, kwargs, return_deterministic=True)

    def get_constrain_fn(
        self,
        model_args: tuple = (),
        model_kwargs: Any = None,
        *,
        return_deterministic: bool = False,
    ) -> Callable:
        if not self._skew.strength.any():
            options = {"return_deterministic": return_deterministic}
            return super().get_constrain_fn(model_args, model_kwargs, **options)

        def constrain(sites: dict[str, jax.Array]) -> dict[str, jax.Array]:
            values = self._latents.unravel(self._skew(ravel_pytree(sites)[0])[0])
            arguments = self.model, model_args, model_kwargs or {}
            return constrain_fn(*arguments, values, return_deterministic)

        return constrain

    def init(
        self,
        rng_key: jax.Array,
        num_warmup: int,
        init_params: Any = None,
        model_args: tuple = (),
        model_kwargs: dict | None = None,
    ) -> Any:
        def start(key: jax.Array, given: Any) -> dict[str, jax.Array]:
            if given is None:
                drawn = jax.random.choice(jax.random.fold_in(key, 1), jnp.asarray(self._starts))
                return self._latents.unravel(drawn)
            position = ravel_pytree(getattr(given, "z", given))[0]
            return self._latents.unravel(jnp.asarray(self._skew.inverse(position)[0]))

        single = jax.random.key_data(rng_key).ndim == 1
        init_params = (start if single else jax.vmap(start))(rng_key, init_params)
        state = super().init(rng_key, num_warmup, init_params, model_args, model_kwargs or {})
        if not self._mass_is_fixed:
            return state
        # NumPyro tunes the step size afresh in each window, and the last of a short warm-up has
        # only a few draws. Starting in that window lets every draw count.
        adaptation = state.adapt_state
        last = adaptation.window_idx + len(build_adaptation_schedule(num_warmup)) - 1
        adaptation = adaptation._replace(window_idx=last)
        if self._continues:
            _, _, shortfall, count, _ = adaptation.ss_state
            log_step = jnp.log(adaptation.step_size)
            resumed = log_step, log_step, shortfall, count + _PILOT_WEIGHT, log_step
            adaptation = adaptation._replace(ss_state=resumed)
        return state._replace(adapt_state=adaptation)


def _skewed_model(
    model: Callable, latents: Latents, skew: Skew, /, *args: Any, **kwargs: Any
) -> None:
    """The posterior of `model`, over the coordinates that `skew` maps to its unconstrained ones."""
    sites = {
        name: numpyro.sample(name, ImproperUniform(constraints.real, (), shape))
        for name, shape in latents.shapes
    }
    position, slope, _ = skew(ravel_pytree(sites)[0])
    with handlers.block():
        energy = potential_energy(model, args, kwargs, latents.unravel(position))
    numpyro.factor("_skewed_log_density", jnp.log(slope).sum() - energy)
