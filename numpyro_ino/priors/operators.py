"""From a prior's kernel to its `InfiniteNO`: the noise, the symmetries and the solver."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from jax.typing import ArrayLike

from numpyro_ino.device import relative_speed
from numpyro_ino.distributions import InfiniteNO
from numpyro_ino.distributions.arguments import as_deviation
from numpyro_ino.distributions.process import Process
from numpyro_ino.domains.action import Action
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.kernels import CausalConv, GraphConv, Kernel, LocalConv
from numpyro_ino.kernels.base import Equivariant, Gain, check_kernel
from numpyro_ino.kernels.residual import summed
from numpyro_ino.preprocessing.scaling import noise_floor
from numpyro_ino.priors.hyperpriors import amplitude
from numpyro_ino.priors.layers import smooth_residual
from numpyro_ino.priors.setting import Options, Setting
from numpyro_ino.solvers import Inducing, Kronecker, Solver, Spectral, Weights, fastest_exact

# As a share of the outputs' size.
LARGEST_NOISE = 1.5
# A local kernel is solved exactly up to so many values, and a stationary one up to so many gaps.
_MOST_DENSE_VALUES, _MOST_SPECTRAL_GAPS = 700, 6000
# The fewest, the usual and the most inducing points. They cost their square for each value. Data
# with many values gain from the most, until that takes too much work.
_POINTS, _MANY_VALUES, _MOST_INDUCING_WORK = (1000, 2000, 3000), 16_000, 1.5e13

View = Callable[[Domain], Domain]


def from_kernel(
    kernel: Kernel, inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> InfiniteNO:
    """The operator of any `kernel`, with the noise, the symmetries and the solver of the priors."""
    check_kernel(kernel)
    return operator(kernel, inputs, Setting.of(inputs, grid, options), options, invariant=False)


def operator(
    kernel: Kernel,
    inputs: Any,
    setting: Setting,
    options: Options,
    view: View | None = None,
    invariant: bool = True,
    jitter: Any = None,
    **terms: Any,
) -> InfiniteNO:
    """The operator of a `kernel` for outputs of size 1, with any `residual` and `slope` as `terms`.

    Args:
        view: Each domain as the layers are to see it.
        invariant: Whether the kernel is known to be unchanged by the symmetries.
        jitter: A variance that is added to the noise's, for outputs of size 1.
    """
    grid, source, group = setting.outputs, setting.source, setting.group
    scale: Any = options.get("scale", 1.0)
    if "scale" in options:
        kernel = kernel.amplified(Gain(scale**2))
    if (noise := options.get("noise")) is None:
        noise = amplitude("noise", noise_floor(kernel.on_domain(grid)[1]), LARGEST_NOISE) * scale
    if jitter is not None:
        noise = (as_deviation(noise) ** 2 + jitter * scale**2) ** 0.5
    if group.symmetries:
        walls = (Action.on(x).lopsided(group) for x in (grid, setting.grid))
        group = replace(group, walls=next(walls), input_walls=next(walls))
        invariant = invariant or kernel.is_invariant(group)
        kernel = Equivariant(kernel.amplified(Gain(float(group.order))), group, invariant)
    if (groups := options.get("groups")) is not None:
        shared_residual = smooth_residual(setting, options, "group_", groups=groups)
        terms["residual"] = summed(x for x in (terms.get("residual"), shared_residual) if x)
    if view is not None:
        grid, source = view(grid), InputDomain(view(source.given), source.crosses)
    shared: Any = {
        k: x for k, x in options.items() if k in ("parameters", "out_channels", "observed", "loc")
    }
    solver = partial(_affordable_solver, options.get("solver", "auto"))
    return InfiniteNO(
        kernel, inputs, grid, input_grid=source, noise=noise, solver=solver, **shared, **terms
    )


def _affordable_solver(requested: str | Solver, process: Process) -> str | Solver:
    """The one `requested`, with `"auto"` and `"inducing"` made definite."""
    if requested == "auto":
        job = process.covariance, process.noise_structure
        if Kronecker().obstacle(*job) is None and not process.scattered:
            return "kronecker"
        if not _too_slow(exact := fastest_exact(*job), process) or Inducing().obstacle(*job):
            return exact
    elif requested != "inducing":
        return requested
    fewest, usual, most = _POINTS
    for count in range(most if process.covariance.size > _MANY_VALUES else usual, fewest, -100):
        work = Inducing(count).cost(process.covariance, process.noise_structure).work
        if work / relative_speed() <= _MOST_INDUCING_WORK:
            return Inducing(count)
    return Inducing(fewest)


def _too_slow(exact: Solver, process: Process) -> bool:
    if isinstance(exact, Spectral):
        return (process.missing or 0) > _MOST_SPECTRAL_GAPS
    if isinstance(exact, Kronecker | Weights):
        return False
    local = any(isinstance(x, LocalConv | GraphConv | CausalConv) for x in process.kernel.layers())
    slow = local or process.kernel.averaged_over or not isinstance(process.domain, Grid)
    return bool(slow) and (process.kept or process.covariance.size) > _MOST_DENSE_VALUES
