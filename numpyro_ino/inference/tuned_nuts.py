"""NumPyro's NUTS, with the metric, the step size and the starts that a pilot chain found."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import ImproperUniform, constraints
from numpyro.infer import NUTS, init_to_value
from numpyro.infer.hmc_util import build_adaptation_schedule
from numpyro.infer.util import ParamInfo, constrain_fn, potential_energy

from numpyro_ino.compiling import jit
from numpyro_ino.inference.adaptation import Tuning
from numpyro_ino.inference.potential import Latents
from numpyro_ino.precision import is_concrete

# The pilot's step size counts as this many draws of warm-up. So chains keep about the same one,
# unless their own warm-up is long.
_PILOT_WEIGHT = 1000
# The model's arguments in the latest run, and the program that starts its chains.
_NO_RUN: tuple = (None, None, None)

Sites = dict[str, Array]


class WarmNUTS(NUTS):
    """NUTS over the pilot's coordinates: the model's unconstrained ones, less any skew.

    NumPyro would evaluate the model at each chain's start one operation at a time, and compile
    every operation. So it initialises a model with no density, and is handed the start's energy
    and gradient from one program. The sampler collects ArviZ's statistics.

    Attributes:
        tuning: What the pilot found.
    """

    def __init__(self, model: Callable, latents: Latents, tuning: Tuning, **options: Any) -> None:
        self._own_model, self._latents, self.tuning = model, latents, tuning
        self._continues = not {"inverse_mass_matrix", "step_size"} & options.keys()
        root, _, self._skew = tuning.metric
        self._starts = self._skew.inverse(tuning.positions)[0]
        self._initialising = False
        self._run = _NO_RUN
        defaults = {
            "inverse_mass_matrix": root @ root.T,
            "dense_mass": True,
            "adapt_mass_matrix": False,
            "step_size": tuning.step_size,
            "target_accept_prob": tuning.target_accept_prob,
        }
        start = init_to_value(values=latents.unravel(self._starts[-1]))
        options = defaults | options | {"init_strategy": start}
        self._mass_is_fixed = not options["adapt_mass_matrix"]
        self._searches_step_size = options.get("find_heuristic_step_size", False)
        super().__init__(self._unconstrained_model, **options)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_run": _NO_RUN}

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
        def constrain(sites: Sites) -> Sites:
            values = self._latents.unravel(self._skew(ravel_pytree(sites)[0])[0])
            arguments = self.model, model_args, model_kwargs or {}
            return constrain_fn(*arguments, values, return_deterministic)

        return constrain

    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: Any = None,
        model_args: tuple = (),
        model_kwargs: dict | None = None,
    ) -> Any:
        kwargs = {} if model_kwargs is None else model_kwargs
        # The chains of one run have the very same arguments, and share a program.
        if self._run[0] is not model_args or self._run[1] is not kwargs:
            self._run = model_args, kwargs, jit(partial(self._start_each, model_args, kwargs))
        start = self._run[2](rng_key, init_params)
        if is_concrete(start) and not all(np.isfinite(x).all() for x in jax.tree.leaves(start)):
            raise RuntimeError(
                "Cannot find valid initial parameters: the log density is not finite at a chain's "
                "start. Give MCMC.run the same arguments as warm_nuts, and check any init_params."
            )
        self._initialising = not self._searches_step_size  # which needs the density
        try:
            state = super().init(rng_key, num_warmup, start, model_args, kwargs)
        finally:
            self._initialising = False
        return self._in_last_window(state, num_warmup) if self._mass_is_fixed else state

    def _unconstrained_model(self, /, *args: Any, **kwargs: Any) -> None:
        sites = {
            name: numpyro.sample(name, ImproperUniform(constraints.real, (), shape))
            for name, shape in self._latents.shapes
        }
        if not self._initialising:
            numpyro.factor("_log_density", -self._energy(sites, args, kwargs))

    def _energy(self, sites: Any, args: tuple, kwargs: dict) -> Array:
        position, slope, _ = self._skew(ravel_pytree(sites)[0])
        with handlers.block():
            energy = potential_energy(self.model, args, kwargs, self._latents.unravel(position))
        return energy - jnp.log(slope).sum()

    def _start_each(self, args: tuple, kwargs: dict, keys: Array, given: Any) -> ParamInfo:
        """For one key or several: a draw of the pilot or the `given` point, with its gradient."""

        def start(key: Array, given: Any) -> ParamInfo:
            if given is None:
                position = jax.random.choice(jax.random.fold_in(key, 1), jnp.asarray(self._starts))
            else:
                position = self._skew.inverse(ravel_pytree(getattr(given, "z", given))[0])[0]
            sites = self._latents.unravel(position)
            return ParamInfo(sites, *jax.value_and_grad(self._energy)(sites, args, kwargs))

        single = jax.random.key_data(keys).ndim == 1
        return (start if single else jax.vmap(start))(keys, given)

    def _in_last_window(self, state: Any, num_warmup: int) -> Any:
        """`state` in the last window of warm-up, so that every draw adapts one step size.

        NumPyro starts afresh in each window, and the last of a short warm-up has only a few draws.
        """
        adaptation = state.adapt_state
        last = adaptation.window_idx + len(build_adaptation_schedule(num_warmup)) - 1
        adaptation = adaptation._replace(window_idx=last)
        if self._continues:
            _, _, shortfall, count, _ = adaptation.ss_state
            log_step = jnp.log(adaptation.step_size)
            resumed = log_step, log_step, shortfall, count + _PILOT_WEIGHT, log_step
            adaptation = adaptation._replace(ss_state=resumed)
        return state._replace(adapt_state=adaptation)
