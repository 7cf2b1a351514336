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
from numpyro.infer.util import ParamInfo, constrain_fn, initialize_model, potential_energy

from numpyro_ino.compiling import jit
from numpyro_ino.inference.adaptation import Tuning
from numpyro_ino.inference.potential import Latents
from numpyro_ino.inference.skew import Skew, State
from numpyro_ino.precision import is_concrete

# The pilot's step size counts as this many draws of warm-up. So chains keep about the same one,
# unless their own warm-up is long.
_PILOT_WEIGHT = 1000
# The model's arguments in the latest run, and the program that starts its chains.
_NO_RUN: tuple = (None, None, None)

Sites = dict[str, Array]


class WarmNUTS(NUTS):
    """NUTS that moves in the pilot's skewed coordinates. Its states are in the model's own.

    NumPyro would evaluate the model at each chain's start one operation at a time, and compile
    every operation. So it initialises a model with no density, and is handed the start's energy
    and gradient from one program. The sampler collects ArviZ's statistics.

    Attributes:
        tuning: What the pilot found.
    """

    def __init__(self, model: Callable, latents: Latents, tuning: Tuning, **options: Any) -> None:
        self._own_model, self._latents, self.tuning = model, latents, tuning
        self._options = options
        self._free = latents  # those that no Gibbs step updates
        self._plain: NUTS | None = None  # which knows those sites, inside another kernel
        self._initialising = False
        self._run = _NO_RUN
        # With another mass matrix or step size, the pilot's step size is only a first guess.
        self._continues = not {"inverse_mass_matrix", "step_size"} & options.keys()
        self._continues &= options.get("dense_mass", True) is True
        defaults = {
            "dense_mass": True,
            "adapt_mass_matrix": False,
            "step_size": tuning.step_size,
            "target_accept_prob": tuning.target_accept_prob,
        }
        # The real starts come from `_start_each`; a draw would only compile more programs.
        unused = init_to_value(values=latents.unravel(tuning.draws.position[-1]))
        super().__init__(self._skewed_model, **defaults | options | {"init_strategy": unused})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_run": _NO_RUN}

    @property
    def model(self) -> Callable:
        return self._own_model

    @property
    def default_fields(self) -> tuple[str, ...]:
        statistics = ("accept_prob", "adapt_state.step_size", "energy", "num_steps")
        return (*super().default_fields, *statistics, "potential_energy")

    def wrap_model(self, wrapper: Callable) -> "WarmNUTS":
        kernel = WarmNUTS(wrapper(self.model), self._latents, self.tuning, **self._options)
        kernel._plain = NUTS(kernel.model)
        return kernel

    def get_potential_fn(self, model_args: tuple = (), model_kwargs: Any = None) -> Callable:
        return partial(potential_energy, self.model, model_args, model_kwargs or {})

    def postprocess_fn(self, args: tuple, kwargs: dict) -> Callable:
        return self.get_constrain_fn(args, kwargs, return_deterministic=True)

    def get_constrain_fn(
        self,
        model_args: tuple = (),
        model_kwargs: Any = None,
        *,
        return_deterministic: bool = False,
    ) -> Callable:
        if self._plain:  # Gibbs does not pass its own sites, without which the model cannot run
            options = {"return_deterministic": return_deterministic}
            return self._plain.get_constrain_fn(model_args, model_kwargs, **options)
        arguments = self.model, model_args, model_kwargs or {}
        return partial(constrain_fn, *arguments, return_deterministic=return_deterministic)

    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: Any = None,
        model_args: tuple = (),
        model_kwargs: dict | None = None,
    ) -> Any:
        kwargs = {} if model_kwargs is None else model_kwargs
        if self._plain:
            free = self._plain.init(rng_key, num_warmup, init_params, model_args, kwargs).z
            self._free = Latents(tuple(x for x in self._latents.shapes if x[0] in free))
        if self._options.get("inverse_mass_matrix") is None:
            self._inverse_mass_matrix = self._mass_blocks()
        if init_params is None and (strategy := self._options.get("init_strategy")):
            given = {"init_strategy": strategy, "model_args": model_args, "model_kwargs": kwargs}
            init_params = initialize_model(rng_key, self.model, **given).param_info
        # The chains of one run have the very same arguments, and share a program.
        if self._run[0] is not model_args or self._run[1] is not kwargs:
            self._run = model_args, kwargs, jit(partial(self._start_each, model_args, kwargs))
        start, skewed = self._run[2](rng_key, getattr(init_params, "z", init_params))
        if is_concrete(start) and not all(np.isfinite(x).all() for x in jax.tree.leaves(start)):
            raise RuntimeError(
                "Cannot find valid initial parameters: the log density is not finite at a chain's "
                "start. Give MCMC.run the same arguments as warm_nuts, and check any init_params."
            )
        self._initialising = not self._find_heuristic_step_size  # which needs the density
        try:
            state = super().init(rng_key, num_warmup, skewed, model_args, kwargs)
        finally:
            self._initialising = False
        state = state._replace(**start._asdict())
        return state if self._adapt_mass_matrix else self._in_last_window(state, num_warmup)

    def sample(self, state: Any, model_args: tuple, model_kwargs: dict | None) -> Any:
        skewed = _carry(self._skew.inverse, state)
        return _carry(self._skew, super().sample(skewed, model_args, model_kwargs))

    @property
    def _skew(self) -> Skew:
        """That of the free sites."""
        return Skew(*(x[self._indices()] for x in self.tuning.metric.skew))

    def _indices(self, names: Any = None) -> np.ndarray:
        """Where these sites, or all the free ones, lie in the pilot's positions."""
        places = self._latents.unravel(np.arange(self._latents.size))
        return np.concatenate([places[name].ravel() for name in names or dict(self._free.shapes)])

    def _mass_blocks(self) -> dict[tuple[str, ...], np.ndarray]:
        """The pilot's covariance of the free sites given the rest, in `dense_mass`'s blocks."""
        names, dense, free = tuple(dict(self._free.shapes)), self._dense_mass, self._indices()
        whitening, covariance = self.tuning.metric.inverse[:, free], np.eye(self._latents.size)
        root = np.linalg.inv(np.linalg.qr(whitening).R)
        covariance[np.ix_(free, free)] = root @ root.T
        blocks = [names] * dense if isinstance(dense, bool) else dense
        masses = {x: covariance[np.ix_(self._indices(x), self._indices(x))] for x in blocks}
        rest = tuple(name for name in names if not any(name in x for x in blocks))
        return masses | ({rest: covariance.diagonal()[self._indices(rest)]} if rest else {})

    def _skewed_model(self, /, *args: Any, **kwargs: Any) -> None:
        sites = {
            name: numpyro.sample(name, ImproperUniform(constraints.real, (), shape))
            for name, shape in self._free.shapes
        }
        if not self._initialising:
            position, slope, _ = self._skew(ravel_pytree(sites)[0])
            with handlers.block():
                energy = self.get_potential_fn(args, kwargs)(self._free.unravel(position))
            numpyro.factor("_log_density", jnp.log(slope).sum() - energy)

    def _start_each(self, args: tuple, kwargs: dict, keys: Array, given: Any) -> tuple:
        """For each key, a draw of the pilot or the `given` point: as it is, and skewed."""

        def start(key: Array, sites: Sites | None) -> tuple[ParamInfo, ParamInfo]:
            if sites is None:
                draws = jnp.asarray(self.tuning.draws.position[:, self._indices()])
                sites = self._free.unravel(jax.random.choice(jax.random.fold_in(key, 1), draws))
            point = ParamInfo(
                sites, *jax.value_and_grad(self.get_potential_fn(args, kwargs))(sites)
            )
            return point, _carry(self._skew.inverse, point)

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


def _carry(skew: Skew, state: Any) -> Any:
    """`Skew.carry`, for NumPyro's state of one chain or of several."""
    if jnp.ndim(state.potential_energy):
        return jax.vmap(partial(_carry, skew))(state)
    (position, unravel), (gradient, _) = ravel_pytree(state.z), ravel_pytree(state.z_grad)
    position, energy, gradient = skew.carry(State(position, state.potential_energy, gradient))
    return state._replace(z=unravel(position), potential_energy=energy, z_grad=unravel(gradient))
