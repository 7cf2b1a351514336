"""The priors among which `fit` chooses. Each is a kernel for standardised data, with its rules."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro import handlers

from numpyro_ino.domains.grid import Grid
from numpyro_ino.inference.params import ParamsAsLatents
from numpyro_ino.inference.potential import Programs
from numpyro_ino.kernels import (
    Bias,
    Coordinates,
    Erf,
    FourierConv,
    Kernel,
    Linear,
    LocalConv,
    MaternConv,
    Scale,
)
from numpyro_ino.kernels.base import check_kernel
from numpyro_ino.kernels.spectra import matern_spectra
from numpyro_ino.surrogate import budget
from numpyro_ino.surrogate.hyperpriors import ANGLE_SCALE, amplitude, bounded, smoothness
from numpyro_ino.surrogate.plan import Job, Plan, layered_plan, make_plan

# As a share of each axis's length.
SHORTEST_LENGTHSCALE = 1 / 400
# Built-in candidates' programs serve every later data set of the same shapes.
_SHARED_PROGRAMS = Programs()


class Setting(eqx.Module):
    """What a candidate knows of the data.

    Attributes:
        power: The inputs' mean power at each frequency of the torus, which sums to 1; or None if
            there are parameters alone.
        channels: The number of input channels and parameters.
    """

    power: Any
    grid: Grid = eqx.field(static=True)
    channels: int = eqx.field(static=True)

    def per_axis(self, values: float | tuple[float, ...]) -> np.ndarray:
        """One value for each axis, or a scalar if there is just one."""
        return np.broadcast_to(values, self.grid.ndim).squeeze()

    @property
    def lengths(self) -> np.ndarray:
        return self.per_axis(self.grid.length)

    @property
    def cell(self) -> float:
        """The finest spacing, as a share of its axis's length."""
        return 1 / max(*self.grid.shape, 4)


@dataclass(frozen=True)
class Candidate(ABC):
    """A prior that `fit` can try.

    Attributes:
        local: Whether it sees zeros beyond a wall, and not a boundary condition.
        builds_on: The candidate that must be in the lead for this one to be tried unasked.
        inherits: Whether it holds that candidate's hidden layer at its mode.
        needs_functions: Whether it has no meaning for parameters alone.
        seeks_rivals: Whether every start of the search is followed to its end.
        prior_scale: That of all its latent sites, if they are normal.
    """

    name: ClassVar[str]
    local: ClassVar[bool] = False
    builds_on: ClassVar["Candidate | None"] = None
    inherits: ClassVar[bool] = False
    needs_functions: ClassVar[bool] = False
    seeks_rivals: ClassVar[bool] = False
    prior_scale: ClassVar[float | None] = ANGLE_SCALE

    @abstractmethod
    def kernel(self, setting: Setting) -> Kernel:
        """Sample the hyperparameters, as a NumPyro model does, and return the kernel."""

    def plan(self, job: Job) -> Plan:
        """How much of the job to take on at each stage."""
        return make_plan(job)

    def dimensions(self, site: str) -> list[str] | None:
        """The names of the axes of a vector site."""
        return ["input_channel" if site == "weights" else "axis"]

    def trouble(self, values: dict[str, np.ndarray], grid: Grid) -> str | None:
        """A warning about the `values` at the mode. Most bounds are harmless to rest on."""
        shortest = 1.1 * SHORTEST_LENGTHSCALE * np.array(grid.length)
        resolved = np.array([axis.spacing for axis in grid.axes]) < shortest
        if not np.any(resolved & (values.get("lengthscale", np.inf) < shortest)):
            return None
        return (
            "The lengthscale rests on its lower bound, so the operator acts on finer scales than "
            'the prior allows. Try prior="local", or a prior of your own.'
        )

    @property
    def limits(self) -> budget.Limits:
        return budget.LIMITS[self.name]

    @property
    def programs(self) -> Programs:
        return _SHARED_PROGRAMS


class Stationary(Candidate):
    """One Matérn convolution under an Erf: an operator that commutes with shifts."""

    name = "stationary"

    def kernel(self, setting: Setting) -> Kernel:
        return _weighted(_global(setting), setting) >> Erf() >> Linear(_scale())


class Position(Candidate):
    """The stationary prior, with the coordinates as further inputs."""

    name = "position"

    def kernel(self, setting: Setting) -> Kernel:
        mixing = FourierConv(1, 1 / setting.grid.torus.volume**2)
        first = _weighted(_global(setting), setting) + (_coordinates(setting) >> mixing)
        return first >> Erf() >> Linear(_scale())


class Local(Candidate):
    """Each output depends on the input under a wide window and a narrow one."""

    name = "local"
    local = True

    def kernel(self, setting: Setting) -> Kernel:
        return _local_hidden_layer(setting) >> Linear(_scale())


class Layered(Candidate):
    """The local prior's hidden layer, and then a convolution of nearly independent weights.

    A free lengthscale would be fitted to the outputs' smoothness, and predict worse. This one is
    about the shortest that the grid resolves, so that a finer grid has the same filter.
    """

    name = "layered"
    local = inherits = True
    builds_on = Local()

    def kernel(self, setting: Setting) -> Kernel:
        hidden, scale = _local_hidden_layer(setting), _scale()
        cells = np.array([axis.spacing for axis in setting.grid.axes])
        reach = bounded("second_reach", 0.5 * setting.cell, 0.25)
        radius = numpyro.deterministic("second_radius", reach * setting.lengths)
        lags = jnp.prod(2 * math.sqrt(math.pi) * radius / cells)  # over which the window averages
        window = LocalConv(radius, 0.55 * cells, np.inf, scale * lags)
        return hidden >> window + Linear(scale * bounded("skip", 1e-2, 10))

    def plan(self, job: Job) -> Plan:
        return layered_plan(job)


class Deep(Candidate):
    """The stationary prior with a second hidden layer."""

    name = "deep"
    builds_on = Stationary()
    needs_functions = True

    def kernel(self, setting: Setting) -> Kernel:
        first = _weighted(_global(setting), setting)
        second = _matern(setting, "second_", bounded("second_gain", 1e-3, 300))
        second += Linear(amplitude("skip", 1e-3, 100))
        return first >> Erf() >> second >> Erf() >> Linear(_scale())


class Custom(Candidate):
    """The user's own function. Its `numpyro.param` sites are optimised with the rest."""

    name = "custom"
    seeks_rivals = True
    prior_scale = None
    # Compiled programs are found by equality, and no two users' functions may share one.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, prior: Callable[[], Kernel], seed: int) -> None:
        self._prior, self._programs = ParamsAsLatents(prior), Programs()
        # Concrete values let the layers' own checks speak before anything is traced.
        with handlers.trace() as sites, handlers.seed(rng_seed=seed):
            check_kernel(self._prior(), "What prior returns")
        if taken := {"noise", "outputs"} & set(sites):
            raise ValueError(
                f"prior has a site named {taken.pop()!r}, which fit adds itself. Rename it. A "
                "known noise goes in noise=; for your own prior on it, use InfiniteNO in a model."
            )

    def kernel(self, setting: Setting) -> Kernel:
        return self._prior()

    def dimensions(self, site: str) -> None:
        return None

    def trouble(self, values: dict[str, np.ndarray], grid: Grid) -> None:
        return None

    @property
    def programs(self) -> Programs:
        return self._programs


# In the order in which they are tried.
CANDIDATES = {each.name: each for each in (Stationary(), Position(), Local(), Layered(), Deep())}


def candidates_for(prior: Any, has_functions: bool, seed: int) -> list[Candidate]:
    """The candidates that `fit`'s argument `prior` names, in the order in which to try them."""
    if prior is None:
        return list(CANDIDATES.values()) if has_functions else [Position()]
    if callable(prior) and not isinstance(prior, Kernel):
        return [Custom(prior, seed)]
    if not (isinstance(prior, str) and prior in CANDIDATES):
        hint = " For a fixed kernel, pass prior=lambda: kernel." * isinstance(prior, Kernel)
        raise ValueError(
            f"prior must be one of {list(CANDIDATES)}, or a function of no arguments that returns "
            f"a kernel, not {prior!r}.{hint}"
        )
    if CANDIDATES[prior].needs_functions and not has_functions:
        raise ValueError(
            f'The {prior} prior needs input functions. For scalars, use prior="position".'
        )
    return [CANDIDATES[prior]]


def _scale() -> Array:
    return bounded("scale", 1e-2, 1e3)


def _gain(setting: Setting, name: str, high: float) -> Array | float:
    """With several channels their weights set the gain."""
    return bounded(name, 1e-3, high) if setting.channels == 1 else 1.0


def _weighted(layer: Kernel, setting: Setting) -> Kernel:
    """A first `layer`, with a weight for each input channel and a bias."""
    if (channels := setting.channels) > 1:
        layer = Scale(bounded("weights", 3e-3, 30, np.full(channels, channels**0.5))) >> layer
    return layer + Bias(bounded("bias", 1e-3, 10))


def _coordinates(setting: Setting) -> Kernel:
    weights = amplitude("position", 1e-3, 100, setting.per_axis(1.0))
    return Coordinates() >> Scale(jnp.repeat(weights, 2))


def _global(setting: Setting) -> Kernel:
    gain = _gain(setting, "gain", 300)
    if setting.power is None:
        return FourierConv(0, gain / setting.grid.torus.volume**2)
    return _matern(setting, "", gain)


def _matern(setting: Setting, prefix: str, gain: Array | float) -> Kernel:
    """`gain` is the variance that typical inputs give: data fix it whatever the lengthscale."""
    torus, passed = setting.grid.torus, setting.power
    lengthscale = bounded(f"{prefix}lengthscale", SHORTEST_LENGTHSCALE, 2, setting.lengths)
    nu = smoothness(f"{prefix}nu", setting.lengths.shape)
    for spectrum, size in zip(matern_spectra(torus, lengthscale, nu), torus.shape, strict=True):
        frequency = np.minimum(np.arange(size), size - np.arange(size))
        passed = jnp.tensordot(spectrum[frequency], passed, 1)
    variance = numpyro.deterministic(f"{prefix}variance", gain / (torus.volume**2 * passed))
    return MaternConv(lengthscale, nu, variance)


def _local_hidden_layer(setting: Setting) -> Kernel:
    """The windows' sizes are shares of each axis's length."""
    nu = bounded("nu", 0.25, 25)

    def window(name: str, low: float, high: float, gain: Array | float) -> Kernel:
        radius = bounded(f"{name}_reach", low, high) * setting.lengths
        lengthscale = radius * bounded(f"{name}_detail", 0.1, 10)
        numpyro.deterministic(f"{name}_radius", radius)
        numpyro.deterministic(f"{name}_lengthscale", lengthscale)
        return LocalConv(radius, lengthscale, nu, gain)

    wide = window("wide", 2 * setting.cell, 1, amplitude("wide_gain", 1e-5, 1e3))
    narrow = window("narrow", 0.3 * setting.cell, 0.25, _gain(setting, "narrow_gain", 1e3))
    return _weighted(wide + narrow, setting) + (_coordinates(setting) >> Linear()) >> Erf()
