"""Priors that learn how to measure the distance between two whole inputs."""

from functools import partial
from typing import Any, Unpack, cast

import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.typing import ArrayLike

from numpyro_ino.checks import as_parameters, read_inputs
from numpyro_ino.distributions import InfiniteNO
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import SCALARS
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.kernels import Bias, Cos, Kernel, Linear, Metric, Residual
from numpyro_ino.precision import is_concrete
from numpyro_ino.preprocessing.scaling import noise_floor
from numpyro_ino.priors.hyperpriors import around, bounded, normal, tilted
from numpyro_ino.priors.layers import last_integral
from numpyro_ino.priors.operators import LARGEST_NOISE, operator
from numpyro_ino.priors.setting import Options, Setting, padded_and_smooth
from numpyro_ino.solvers import Components

# Fewer runs than these do not show how the outputs covary.
FEWEST_RUNS = 10
# As shares of the outputs' size: the least noise, and what stands for none.
_LEAST_NOISE, _NO_NOISE = 1e-7, 1e-10
# The data may drive the variance up until the covariance's rounding errors rival the noise. The
# density would then be too rough for any sampler, so the noise is at least so many of those.
_ROUNDING_ERRORS = 10


def metric(inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]) -> InfiniteNO:
    """A function of the whole input, with a learnt metric. It suits emulators of a few parameters.

    Each parameter has a warp and weights, and input functions are partly whitened. `Components`
    learns the covariance between the output points if `learns_outputs`. Otherwise that is Matérn.

    Its sites are:

    - `exponents`: each parameter's Box–Cox warp. 1 is none, and 0 the logarithm.
    - `relevance`, `gain`: the weight of each parameter and each function in the distance. Those in
      the linear term start with `linear_`, and each output channel's are `channel_relevance`.
    - `whitening`, `floor`: as in `Metric`, so that a faint feature can matter.
    - `smooth`, `rough`, `linear`, `noise`: the size of each term, and of what no input explains.
    """
    return _operator(inputs, grid, options, by_channel=False)


def metric_kernel(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> Kernel:
    """`(Metric >> smooth + rough + Bias) * (Metric + Bias) >> Linear`, or `>> MaternIntegral`."""
    return _kernel(inputs, grid, options, by_channel=False)[0]


def metric_by_channel(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> InfiniteNO:
    """As `metric`, for output channels that depend on different parameters."""
    return _operator(inputs, grid, options, by_channel=True)


def metric_by_channel_kernel(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> Kernel:
    """`metric_kernel`, in whose first `Metric` each output channel has weights of its own."""
    return _kernel(inputs, grid, options, by_channel=True)[0]


def learns_outputs(outputs: Domain, runs: int, options: Options) -> bool:
    """Whether `metric` takes `Components`: for enough whole runs of several values, with no more.

    That is: with no gap, known noise, symmetry or groups, and no other solver.
    """
    solver, observed = options.get("solver", "auto"), options.get("observed")
    if solver != "auto":
        return solver == Components.name or isinstance(solver, Components)
    if observed is not None:
        free = outputs.free.reshape(outputs.shape + (1,) * bool(options.get("out_channels")))
        if not (is_concrete(observed) and np.all((np.asarray(observed) != 0) | ~free)):
            return False
    plain = options.get("noise") is None and options.get("groups") is None
    several = outputs.size * (options.get("out_channels") or 1) > 1
    return plain and several and runs >= FEWEST_RUNS and not options.get("symmetries")


def _operator(inputs: Any, grid: Domain | None, options: Options, by_channel: bool) -> InfiniteNO:
    if inputs is None and grid is not None and not options.get("symmetries"):
        # The parameters then need not be copied to every node.
        options = options | {"input_grid": InputDomain(SCALARS, crosses=True)}
    setting, given = Setting.of(inputs, grid, options), dict[str, Any](options)
    kernel, variance = _kernel(inputs, grid, options, by_channel)
    scale = given.get("scale", 1.0)
    jitter: Any = np.finfo(float).epsneg * variance * setting.runs
    learnt, terms = learns_outputs(setting.outputs, setting.runs, options), {}
    jitter *= _ROUNDING_ERRORS if learnt else max(_ROUNDING_ERRORS, setting.outputs.size)
    if learnt and given.get("solver", "auto") == "auto":
        given["solver"] = Components()
    if given.get("noise") is None:
        each = by_channel and not setting.outputs.ndim
        unit = np.ones(given["out_channels"]) if each else 1.0
        # Between the points, a Matérn covariance is itself all but singular.
        least = _LEAST_NOISE if learnt or not setting.outputs.ndim else noise_floor(setting.outputs)
        noise: Any = tilted("noise", around("noise", least, 0.05, LARGEST_NOISE, unit))
        if learnt and not each:  # what no input explains covaries as the rest does
            terms["residual"] = Residual(1.0, 0.5, (noise**2 + jitter) * scale**2)
            noise, jitter = _NO_NOISE, None
        given["noise"] = noise * scale
    options = cast(Options, given)
    return operator(kernel, inputs, setting, options, padded_and_smooth, False, jitter, **terms)


def _kernel(
    inputs: Any, grid: Domain | None, options: Options, by_channel: bool
) -> tuple[Kernel, Array]:
    """With its typical variance."""
    setting, parameters = Setting.of(inputs, grid, options), options.get("parameters")
    near, line, shared = dict[str, Any](), dict[str, Any](), dict[str, Any]()
    if by_channel and not (parameters is not None and options.get("out_channels")):
        raise ValueError(
            'The metric_by_channel prior needs parameters and output channels. Use "metric".'
        )
    if inputs is not None:
        inputs = read_inputs("inputs", inputs, setting.source, setting.outputs)
        shared["whitening"] = numpyro.deterministic(
            "whitening", (1 + jnp.sin(normal("whitening"))) / 2
        )
        shared["floor"] = bounded("floor", 1e-5, 1)
        near["variance"] = around("gain", 1e-4, 0.2, 3)
        line["variance"] = around("linear_gain", 1e-3, 0.3, 100)
    if parameters is not None:
        parameters = as_parameters(parameters, setting.runs, None)[0]
        unit = np.full(count := parameters.shape[1], count**-0.5)
        shared["exponents"] = numpyro.deterministic("exponents", 1 + normal("exponents", (count,)))
        line["weights"] = around("linear_relevance", 1e-3, 0.5, 50, unit)
        if by_channel:
            unit = np.tile(unit, (cast(int, options["out_channels"]), 1))
        near["weights"] = around("channel_" * by_channel + "relevance", 1e-3, 1, 50, unit)
    read = partial(Metric, inputs, padded_and_smooth(setting.grid), parameters, **shared)
    smooth, rough, linear = (
        _variance(name, low, median)
        for name, low, median in (
            ("smooth", 1e-6, 0.5),
            ("rough", 1e-13, 0.1),
            ("linear", 1e-6, 0.3),
        )
    )
    # The data fix each term's variance, which must not form a ridge with the second metric's.
    slopes = line.get("variance", 0) + jnp.sum(jnp.square(line.get("weights", 0.0)))
    bias = linear * (1 + slopes) / slopes
    nonlinear = (Cos() >> Linear(smooth)) + (Cos(1.5) >> Linear(rough)) + Bias(bias)
    product = (read(**near) >> nonlinear) * (read(**line) + Bias())
    # The last bias stands for the outputs' mean, so that no held-out run is seen through that.
    kernel = product >> Linear(1 / (1 + slopes)) + Bias()
    if setting.outputs.ndim and not learns_outputs(setting.outputs, setting.runs, options):
        kernel >>= last_integral(setting, setting.outputs.padded())
    return kernel, smooth + rough + bias + 1


def _variance(name: str, low: float, median: float) -> Array:
    return tilted(name, around(name, low, median, 1e5), 0.5)
