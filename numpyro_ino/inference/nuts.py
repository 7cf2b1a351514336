"""NUTS that starts at the mode, with the curvature there as its mass matrix."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import NUTS
from numpyro.infer.hmc_util import build_adaptation_schedule
from numpyro.infer.util import constrain_fn

from numpyro_ino.checks import check_count, check_precision, warn
from numpyro_ino.inference.modes import (
    Mode,
    best_mode,
    descend_from_each,
    safe_spread,
    starting_points,
)
from numpyro_ino.inference.potential import Latents, Potential, Programs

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

    It finds the posterior's mode by L-BFGS and fixes the mass matrix at the curvature there. Each
    chain starts at its own draw near the mode. All chains then share that mode, so R-hat cannot
    see another: this function warns if one of its starts found a rival.

    Args:
        args, model_kwargs: The model's arguments, observations included, as for `MCMC.run`.
        starts: How many times to optimise: from the prior's median, and then from its draws.
        nuts_options: Passed on to `NUTS`, such as `target_accept_prob`.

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
    ends = descend_from_each(potential, starting_points(potential, starts))
    mode, rival = best_mode(potential, ends)
    if rival is not None:
        quiet = handlers.seed(model, seed)
        best, other = (
            _describe(constrain_fn(quiet, args, kwargs, potential.latents.unravel(each.position)))
            for each in (mode, rival)
        )
        warn(
            f"The posterior has a rival optimum, only {rival.energy - mode.energy:.1f} lower in "
            f"log density: {other}. The chains start at {best}, and R-hat cannot see the other. "
            "Tighten the priors to rule one out, or sample each and compare them."
        )
    spread = safe_spread(potential, mode, np.random.default_rng(seed))
    return WarmNUTS(model, potential.latents, mode, spread, **nuts_options)


def _describe(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}={np.array2string(np.asarray(value), precision=3, threshold=4)}"
        for name, value in values.items()
    )


class WarmNUTS(NUTS):
    """Its chains start at `spread` times Laplace's offsets. It collects ArviZ's statistics."""

    def __init__(
        self, model: Callable, latents: Latents, mode: Mode, spread: float, **options: Any
    ) -> None:
        defaults = {
            "inverse_mass_matrix": mode.root @ mode.root.T,
            "dense_mass": True,
            "adapt_mass_matrix": False,
            "step_size": 0.5,
            # A parameter that rests on a bound meets a steep wall, where longer steps diverge.
            "target_accept_prob": 0.9,
        }
        options = defaults | options
        super().__init__(model, **options)
        self._mass_is_fixed = not options["adapt_mass_matrix"]
        self._centre, self._unravel = mode.position, latents.unravel
        self._offsets = spread * mode.root

    @property
    def default_fields(self) -> tuple[str, ...]:
        statistics = ("accept_prob", "adapt_state.step_size", "energy", "num_steps")
        return (*super().default_fields, *statistics, "potential_energy")

    def init(
        self,
        rng_key: jax.Array,
        num_warmup: int,
        init_params: Any = None,
        model_args: tuple = (),
        model_kwargs: dict | None = None,
    ) -> Any:
        def near_mode(key: jax.Array) -> dict[str, jax.Array]:
            normals = jax.random.normal(jax.random.fold_in(key, 1), self._centre.shape)
            return self._unravel(self._centre + self._offsets @ normals)

        if init_params is None:
            single = jax.random.key_data(rng_key).ndim == 1
            init_params = (near_mode if single else jax.vmap(near_mode))(rng_key)
        state = super().init(rng_key, num_warmup, init_params, model_args, model_kwargs or {})
        if not self._mass_is_fixed:
            return state
        # NumPyro tunes the step size afresh in each window, and the last of a short warm-up has
        # only a few draws. Starting in that window lets every draw count.
        last = state.adapt_state.window_idx + len(build_adaptation_schedule(num_warmup)) - 1
        return state._replace(adapt_state=state.adapt_state._replace(window_idx=last))
