"""Priors for signals in time, whose present depends only on the past."""

import operator as operators
from functools import reduce
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numpyro_ino.checks import check_count
from numpyro_ino.distributions import InfiniteNO
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid, in_time
from numpyro_ino.kernels import Bias, CausalConv, Erf, Kernel, Linear, Scale
from numpyro_ino.priors.hyperpriors import bounded, smoothness
from numpyro_ino.priors.layers import output_variance
from numpyro_ino.priors.operators import operator
from numpyro_ino.priors.setting import Options, Setting
from numpyro_ino.solvers import Inducing

# By default a filter reads so many steps.
LAGS = 128
SOLVER = Inducing(count=600, candidates=3000)
# The range of a memory and of a filter's lengthscale, in steps.
_SHORTEST, _LONGEST = 0.1, 1000


def causal(inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]) -> InfiniteNO:
    """A linear filter of the past, plus a nonlinear function of other filters.

    Time is the grid's first axis. `Signals` prepares data for it, with or without feedback.
    """
    setting, kernel = Setting.of(inputs, grid, options), causal_kernel(inputs, grid, **options)
    if options.get("solver", "auto") == "auto":
        options = options | {"solver": SOLVER}
    return operator(kernel, inputs, setting, options, in_time)


def causal_kernel(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> Kernel:
    """`CausalConv + Bias >> Erf >> Linear`, plus `causal_filter_kernel`."""
    setting = Setting.of(inputs, grid, options)
    hidden = _filters(setting, options, "hidden_") + Bias(bounded("bias", 1e-3, 10))
    return (hidden >> Erf() >> Linear(output_variance())) + _filters(setting, options, "") + Bias()


def causal_filter(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> InfiniteNO:
    """One linear filter of the past, which `Weights` solves exactly."""
    kernel = causal_filter_kernel(inputs, grid, **options)
    return operator(kernel, inputs, Setting.of(inputs, grid, options), options, in_time)


def causal_filter_kernel(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> Kernel:
    """`CausalConv + Bias`. Outputs that are fed back have a filter of their own."""
    return _filters(Setting.of(inputs, grid, options), options, "") + Bias()


def _filters(setting: Setting, options: Options, prefix: str) -> Kernel:
    """White noise gives each channel's filter a variance of its weight squared."""
    setting.require("causal", functions=True, on=Grid)
    step, channels = in_time(setting.grid).axes[0].spacing, np.arange(setting.channels)
    lags = check_count("lags", options.get("lags", LAGS))
    feedback = check_count("feedback", options.get("feedback", 0), 0)
    first = setting.functions - bool(feedback) * (options.get("out_channels") or 1)
    fed_back = (channels >= first) & (channels < setting.functions)
    weights = bounded(f"{prefix}weights", 1e-3, 100, np.ones(len(channels)))

    def branch(name: str, count: int, reads: Any) -> Kernel:
        memory = bounded(f"{name}memory", _SHORTEST, _LONGEST, step)
        lengthscale = bounded(f"{name}lengthscale", _SHORTEST, _LONGEST, step)
        shape = memory, lengthscale, smoothness(f"{name}nu", ())
        gain = jnp.sum(CausalConv(*shape).window(step, count) ** 2) / len(channels)
        return Scale(reads * weights / setting.sizes) >> CausalConv(*shape, 1 / gain, lags=count)

    groups = (prefix, lags, ~fed_back), (f"{prefix}feedback_", feedback, fed_back)
    return reduce(operators.add, (branch(*group) for group in groups if group[2].any()))
