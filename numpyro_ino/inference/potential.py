"""A model's posterior as a function of one unconstrained vector, its position."""

import inspect
import math
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer import init_to_uniform
from numpyro.infer.util import potential_energy

from numpyro_ino.blas import single_threaded_blas
from numpyro_ino.compiling import Program
from numpyro_ino.inference.hoisting import Hoisted
from numpyro_ino.interrupts import Function
from numpyro_ino.precision import to_numpy
from numpyro_ino.workers import in_parallel

T = TypeVar("T")

_PRIOR_DRAWS = 63
# Above this, a curvature costs more gradients than a whole descent.
MANY_PARAMETERS = 100
# About so many gradients find a mode and its curvature; or so many for each of many latent values.
SEARCH_GRADIENTS, _GRADIENTS_PER_VALUE = 100, 10
# Between these amounts of work, densities gain from being taken side by side. Smaller ones mostly
# wait for Python, and a larger one keeps the cores busy and the memory full.
_SHARED_WORK = 1e8, 5e10
# NumPyro has one stack of handlers for all threads, so they take turns to run a model.
MODEL_LOCK = threading.RLock()

# A NumPyro model with its arguments bound. As a pytree, it is an argument of compiled programs.
BoundModel = Callable[..., Any]


@dataclass(frozen=True)
class Latents:
    """The names and unconstrained shapes of a model's latent sites, in a position's order."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    @classmethod
    def of(cls, model: BoundModel, programs: "Programs") -> "Latents":
        """Trace the model, without running or compiling it."""
        values = programs[_draw_from_prior].eval_shape(model, 0)
        return cls(tuple((name, values[name].shape) for name in sorted(values)))

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.shapes)

    def unravel(self, position: Any) -> dict[str, Any]:
        """The unconstrained value of each site."""
        values, end = {}, 0
        for name, shape in self.shapes:
            start, end = end, end + math.prod(shape)
            values[name] = position[start:end].reshape(shape)
        return values


def energy_at(position: Array, model: BoundModel, latents: Latents) -> Array:
    """The potential energy, −log posterior."""
    if isinstance(model, Hoisted):
        return model(position)
    with MODEL_LOCK:
        return potential_energy(model, (), {}, latents.unravel(position))


class Programs:
    """The compiled functions of models. An argument `latents` is static.

    Programs live as long as this object. So a user's model, whose data are in its closure and which
    no other job can reuse, gets a `Programs` of its own.
    """

    def __init__(self) -> None:
        self._compiled: dict[Callable, Program] = {}

    def __getitem__(self, fn: Callable) -> Program:
        if fn not in self._compiled:
            static = inspect.signature(fn).parameters.keys() & {"latents"}
            # JAX keeps traces for as long as their function lives, so each gets a new one.
            self._compiled.setdefault(fn, Program(partial(fn), static_argnames=tuple(static)))
        return self._compiled[fn]


@dataclass(frozen=True, eq=False)
class Potential:
    """A model's potential energy, evaluated from the host.

    Attributes:
        prior_draws: Positions `(draws, size)`, which give the search its starts and its scale.
        work: The floating-point operations of one gradient; infinite if that is not known.
        on_gradient: Called after each one, for a display of progress.
    """

    model: BoundModel
    latents: Latents
    prior_draws: np.ndarray
    programs: Programs
    work: float = math.inf
    on_gradient: Callable[[], object] = lambda: None

    @classmethod
    def of(
        cls, model: BoundModel, seed: int, programs: Programs, prior_scale: float | None = None
    ) -> "Potential":
        """If every site's prior is Normal(0, `prior_scale`), say so: that saves a compilation."""
        latents, rng = Latents.of(model, programs), np.random.default_rng(seed)
        if prior_scale is None:
            seeds = rng.integers(2**31, size=_PRIOR_DRAWS)
            draws = programs[_prior_positions].for_work(0)(seeds, model, latents=latents)
        else:
            half = prior_scale * rng.normal(size=(_PRIOR_DRAWS // 2, latents.size))
            draws = np.concatenate([half, -half])
        return cls(model, latents, np.asarray(draws, float), programs)

    @property
    def size(self) -> int:
        """The length of a position."""
        return self.latents.size

    @property
    def width(self) -> np.ndarray:
        """The prior's half-width in each coordinate: its standard deviation, if it is normal."""
        low, high = np.quantile(self.prior_draws, [0.16, 0.84], axis=0)
        return np.where(high > low, (high - low) / 2, 1)

    def run(self, fn: Callable, *args: Any, gradients: int = SEARCH_GRADIENTS) -> Any:
        """`fn(*args, model, latents)`, compiled for calls that take so many `gradients` in all.

        Its results come back as NumPy arrays.
        """
        many = _GRADIENTS_PER_VALUE * self.size * (self.size > MANY_PARAMETERS)
        program = self.programs[fn].for_work(max(gradients, many) * self.work)
        return to_numpy(program(*args, self.model, latents=self.latents))

    def __call__(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """The energy and its gradient; infinite and zero where either is not finite."""
        energy, gradient = self.run(_value_and_gradient, position)
        self.on_gradient()
        if np.isfinite(energy) and np.isfinite(gradient).all():
            return float(energy), gradient.astype(float)
        return np.inf, np.zeros(self.size)

    def hoisted(self) -> "Potential":
        """The same, with all that no position changes computed once, by one more program."""
        hoist = self.programs[_hoist].for_work(self.work)
        return replace(self, model=hoist(self.model, latents=self.latents))

    def each(self, fn: Callable[[Any], T], items: Iterable) -> Generator[T, None, None]:
        """`map`, for a function that evaluates this potential."""
        shared = _SHARED_WORK[0] < self.work < _SHARED_WORK[1]
        return in_parallel(fn, items, None if shared else 1)

    def energy(self, position: np.ndarray) -> float:
        """The energy alone, which is cheaper but compiles apart."""
        energy = float(self.run(energy_at, position))
        return energy if np.isfinite(energy) else np.inf


def sparing_blas(loop: Function) -> Function:
    """For a `loop` on the host whose first argument is a potential.

    Its own small BLAS calls would wake threads, which then spin while the model needs the cores. So
    BLAS keeps to one, unless the model is known to be large enough to use them itself.
    """

    @wraps(loop)
    def wrapper(potential: Potential, *args: Any, **kwargs: Any) -> Any:
        large = _SHARED_WORK[1] < potential.work < math.inf
        with nullcontext() if large else single_threaded_blas():
            return loop(potential, *args, **kwargs)

    return cast(Function, wrapper)


def seeded(model: Callable, seed: Any) -> Callable:
    """`model`, drawing from its priors. An improper one gives NumPyro's usual initial values."""

    def draw(site: dict[str, Any]) -> Any:
        if site["type"] != "sample" or site["value"] is not None:
            return None
        try:
            return site["fn"](*site["args"], **site["kwargs"])
        except NotImplementedError:
            return init_to_uniform(site)

    return handlers.substitute(handlers.seed(model, seed), substitute_fn=draw)


def _hoist(model: BoundModel, latents: Latents) -> Hoisted:
    return Hoisted.of(lambda x: energy_at(x, model, latents), np.zeros(latents.size))


def _value_and_gradient(position: Array, model: BoundModel, latents: Latents) -> tuple:
    return jax.value_and_grad(energy_at)(position, model, latents)


def _prior_positions(seeds: Array, model: BoundModel, latents: Latents) -> Array:
    return jax.vmap(lambda seed: ravel_pytree(_draw_from_prior(model, seed))[0])(seeds)


def _draw_from_prior(model: BoundModel, seed: Array) -> dict[str, Array]:
    """The unconstrained value of each latent site."""
    with MODEL_LOCK:
        sites = handlers.trace(seeded(model, jax.random.key(seed))).get_trace()
    values = {}
    for name, site in sites.items():
        if site["type"] == "sample" and not site["is_observed"]:
            if site["fn"].support.is_discrete:
                raise ValueError(
                    f"Site {name!r} is discrete, so the posterior has no curvature. Sum it out, "
                    "or use numpyro.infer.NUTS(model)."
                )
            values[name] = biject_to(site["fn"].support).inv(site["value"])
    return values
