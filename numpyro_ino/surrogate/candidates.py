"""The priors among which `fit` chooses. Each is a kernel for standardised data, with its rules."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers

from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.domains.mesh.mesh import FEW_EIGENPAIRS, Mesh
from numpyro_ino.inference.params import ParamsAsLatents
from numpyro_ino.inference.potential import Programs
from numpyro_ino.kernels import (
    Bias,
    Erf,
    FourierConv,
    Kernel,
    Linear,
    LocalConv,
    ReLU,
)
from numpyro_ino.kernels.base import check_kernel
from numpyro_ino.preprocessing.gaps import has_mean_shape
from numpyro_ino.solvers.kronecker.solver import Kronecker
from numpyro_ino.surrogate import budget
from numpyro_ino.surrogate.dataset import Dataset
from numpyro_ino.surrogate.hyperpriors import ANGLE_SCALE, amplitude, bounded
from numpyro_ino.surrogate.layers import (
    SHORTEST_LENGTHSCALE,
    Setting,
    coordinates_layer,
    global_layer,
    last_integral,
    local_hidden_layer,
    matern_conv,
    output_variance,
    pooled_inputs,
    residual_term,
    slope_term,
    volume,
    with_weights_and_bias,
)
from numpyro_ino.surrogate.mesh_layers import diffusion_hidden_layer, window_hidden_layer
from numpyro_ino.surrogate.plan import Job, Plan, layered_plan, make_plan
from numpyro_ino.surrogate.standardising import (
    PerPoint,
    as_anomalies,
    keeping_shifts,
    shrinking_at_walls,
)

# Built-in candidates' programs serve every later data set of the same shapes.
_SHARED_PROGRAMS = Programs()


@dataclass(frozen=True)
class Candidate(ABC):
    """A prior that `fit` can try.

    Attributes:
        padded: Whether it sees zeros beyond a wall, and not a boundary condition.
        crosses: Whether it can cross between different domains.
        builds_on: The candidate whose hidden layer it holds, at that one's mode.
        needs_functions: Whether it has no meaning for parameters alone.
        tunable: Whether the default search may set its hidden layer by held-out error.
        seeks_rivals: Whether every start of the search is followed to its end.
        prior_scale: That of all its latent sites, if they are normal.
        invariant: Whether its kernel is known to be unchanged by any symmetry of the grid, in a
            `Setting` that is isotropic where axes are exchanged.
    """

    name: ClassVar[str]
    padded: ClassVar[bool] = False
    crosses: ClassVar[bool] = False
    builds_on: ClassVar["Candidate | None"] = None
    needs_functions: ClassVar[bool] = False
    tunable: ClassVar[bool] = False
    seeks_rivals: ClassVar[bool] = False
    prior_scale: ClassVar[float | None] = ANGLE_SCALE
    invariant: ClassVar[bool] = True

    @abstractmethod
    def kernel(self, setting: Setting) -> Kernel:
        """Sample the hyperparameters, as a NumPyro model does, and return the kernel."""

    def extras(self, setting: Setting) -> dict[str, Any]:
        """Sample a process's `residual` and `slope`, if it has them."""
        return {}

    def sees(self, domain: Domain) -> Domain:
        """`domain` as its process has it."""
        return domain.padded() if self.padded else domain

    def per_point(self, data: Dataset) -> PerPoint:
        """How the data are standardised for it."""
        return shrinking_at_walls(data) if self.padded else keeping_shifts(data)

    def plan(self, job: Job) -> Plan:
        """How much of the job to take on at each stage."""
        return make_plan(job)

    def dimensions(self, site: str) -> list[str] | None:
        """The names of the axes of a vector site."""
        special = {"weights": ["input_channel"], "slope": ["input_function", "channel"]}
        special |= {"gains": ["radius"], "narrow_gains": ["narrow"]}
        return special.get(site, ["input_axis" if site.startswith("input_") else "axis"])

    def trouble(self, values: dict[str, np.ndarray], grid: Domain) -> str | None:
        """A warning about the `values` at the mode. Most bounds are harmless to rest on."""
        if not isinstance(grid, Grid):
            return None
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
        return (
            with_weights_and_bias(global_layer(setting), setting)
            >> Erf()
            >> Linear(output_variance())
        )


class Position(Candidate):
    """The stationary prior, with the coordinates as further inputs."""

    name = "position"

    def kernel(self, setting: Setting) -> Kernel:
        mixing = FourierConv(1, 1 / volume(setting.grid) ** 2)
        first = with_weights_and_bias(global_layer(setting), setting) + (
            coordinates_layer(setting) >> mixing
        )
        return first >> Erf() >> Linear(output_variance())


class Local(Candidate):
    """Each output depends on the input under a wide window and a narrow one."""

    name = "local"
    padded = tunable = True

    def kernel(self, setting: Setting) -> Kernel:
        return local_hidden_layer(setting) >> Linear(output_variance())


class MeshLocal(Local):
    """The local prior on a mesh: the infinite graph neural operator."""

    needs_functions = True

    def kernel(self, setting: Setting) -> Kernel:
        return window_hidden_layer(setting) >> Linear(output_variance())

    @property
    def limits(self) -> budget.Limits:
        return budget.LOCAL_ON_MESH


class Graph(Local):
    """Each output depends on the input diffused over several radii. It needs no coordinates."""

    name = "graph"
    needs_functions, tunable = True, False

    def kernel(self, setting: Setting) -> Kernel:
        return diffusion_hidden_layer(setting) >> Linear(output_variance())


class Layered(Candidate):
    """The local prior's hidden layer, and then a convolution of nearly independent weights.

    A free lengthscale would be fitted to the outputs' smoothness, and predict worse. This one is
    about the shortest that the grid resolves, so that a finer grid has the same filter.
    """

    name = "layered"
    padded = True
    builds_on = Local()

    def kernel(self, setting: Setting) -> Kernel:
        hidden, scale = local_hidden_layer(setting), output_variance()
        cells = np.array([axis.spacing for axis in as_grid(setting.grid).axes])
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
    needs_functions = True

    def kernel(self, setting: Setting) -> Kernel:
        first = with_weights_and_bias(global_layer(setting), setting)
        second = matern_conv(setting, "second_", bounded("second_gain", 1e-3, 300))
        second += Linear(amplitude("skip", 1e-3, 100))
        return first >> Erf() >> second >> Erf() >> Linear(output_variance())


class WithResidual(Stationary):
    """The stationary prior with a residual, and with a mean that follows the input."""

    name = "residual"
    needs_functions = True

    def extras(self, setting: Setting) -> dict[str, Any]:
        return residual_term(setting) | slope_term(setting)

    def per_point(self, data: Dataset) -> PerPoint:
        if not (has_mean_shape(data.inputs) or has_mean_shape(data.modelled)):
            return keeping_shifts(data)
        return as_anomalies(data)._replace(output_scale=[False] * data.grid.ndim)


class LinearFilter(WithResidual):
    """One linear convolution, with the residual and the slope. It has little to overfit with."""

    name = "filter"

    def kernel(self, setting: Setting) -> Kernel:
        return with_weights_and_bias(global_layer(setting), setting)


class PlainlyLinear(Candidate):
    """Ridge regression between functions, with smooth coefficients and a residual.

    The bias stands for the outputs' mean. Without it, centred data would give each held-out
    function away: it is minus the sum of the others.
    """

    name = "linear"
    padded = crosses = True

    def kernel(self, setting: Setting) -> Kernel:
        return pooled_inputs(setting, 1e3) + Bias() >> last_integral(setting, setting.outputs)

    def extras(self, setting: Setting) -> dict[str, Any]:
        return residual_term(setting) | slope_term(setting)

    def sees(self, domain: Domain) -> Domain:
        if isinstance(domain, Mesh) and domain.eigenpair_count > budget.MOST_EIGENPAIRS:
            return Mesh.from_geometry(domain.geometry, None, FEW_EIGENPAIRS)
        return domain.padded()

    def per_point(self, data: Dataset) -> PerPoint:
        return as_anomalies(data)

    def plan(self, job: Job) -> Plan:
        return make_plan(job, Kronecker())


class MeshLinear(PlainlyLinear):
    """The linear prior on a mesh, where it also serves linear simulators."""

    @property
    def limits(self) -> budget.Limits:
        return budget.LINEAR_ON_MESH


class Pooled(PlainlyLinear):
    """The linear prior, plus a nonlinear function of the whole input."""

    name = "pooled"

    def kernel(self, setting: Setting) -> Kernel:
        pooled = pooled_inputs(setting, 300)
        nonlinear = Linear() + Bias(bounded("bias", 1e-3, 10)) >> Erf() >> Linear(output_variance())
        both = nonlinear + Linear(bounded("linear", 1e-3, 100)) + Bias()
        return pooled >> both >> last_integral(setting, setting.outputs)


class Interpolating(PlainlyLinear):
    """A nonlinear function of the whole input, smooth or with kinks, and no residual.

    It suits a simulator whose runs differ in a few numbers, such as those that set a shape.
    """

    name = "interpolating"

    def kernel(self, setting: Setting) -> Kernel:
        def branch(name: str, activation: Kernel, most: float) -> Kernel:
            bias = Bias(bounded(f"{name}_bias", 1e-2, 3e3))
            return Linear() + bias >> activation >> Linear(bounded(name, 1e-9 * most, most))

        both = branch("smooth", Erf(), 1e5) + branch("kinked", ReLU(), 1e2) + Bias()
        return pooled_inputs(setting, 3e3) >> both >> last_integral(setting, setting.outputs)

    def extras(self, setting: Setting) -> dict[str, Any]:
        return {}


class Integral(PlainlyLinear):
    """The mean over the inputs' domain of nonlinear features, such as an energy, mapped across."""

    name = "integral"
    needs_functions = True

    def kernel(self, setting: Setting) -> Kernel:
        hidden = with_weights_and_bias(global_layer(setting), setting) >> Erf()
        return hidden >> last_integral(setting, setting.grid, output_variance())

    def per_point(self, data: Dataset) -> PerPoint:
        centred = has_mean_shape(data.inputs)
        return as_anomalies(data)._replace(input_offset=[centred] * data.read_on.ndim)


class Custom(Candidate):
    """The user's own function. Its `numpyro.param` sites are optimised with the rest."""

    name = "custom"
    seeks_rivals = crosses = True
    prior_scale, invariant = None, False
    # Compiled programs are found by equality, and no two users' functions may share one.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, prior: Callable[[], Kernel], seed: int) -> None:
        self._prior, self._programs = ParamsAsLatents(prior), Programs()
        # Concrete values let the layers' own checks speak before anything is traced.
        with handlers.trace() as sites, handlers.seed(rng_seed=seed):
            check_kernel(kernel := self._prior(), "What prior returns")
        if kernel.averaged_over:
            raise ValueError(
                "prior returns an equivariant kernel, but fit must standardise the data in a way "
                "that keeps the symmetries. Return the plain kernel, and pass "
                f"symmetries={list(kernel.averaged_over.symmetries)}."
            )
        if taken := {"noise", "outputs"} & set(sites):
            raise ValueError(
                f"prior has a site named {taken.pop()!r}, which fit adds itself. Rename it. A "
                "known noise goes in noise=; for your own prior on it, use InfiniteNO in a model."
            )

    def kernel(self, setting: Setting) -> Kernel:
        return self._prior()

    def dimensions(self, site: str) -> None:
        return None

    def trouble(self, values: dict[str, np.ndarray], grid: Domain) -> None:
        return None

    @property
    def programs(self) -> Programs:
        return self._programs
