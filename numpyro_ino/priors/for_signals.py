"""Priors for signals in time, whose present depends only on the past."""

from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numpyro_ino.checks import check_count
from numpyro_ino.device import relative_speed
from numpyro_ino.distributions import InfiniteNO
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid, in_time
from numpyro_ino.kernels import Bias, CausalConv, Erf, Kernel, Linear, Scale
from numpyro_ino.priors.hyperpriors import around, bounded, smoothness
from numpyro_ino.priors.layers import output_variance
from numpyro_ino.priors.operators import operator
from numpyro_ino.priors.setting import Options, Setting
from numpyro_ino.solvers import Inducing

# By default a filter reads so many steps. A hidden layer of over twice the second number has a
# quick filter of that many, and a slow one of all.
LAGS, _QUICK_LAGS = 128, 16
# The range of a memory and of a filter's lengthscale, in steps.
_SHORTEST, _LONGEST = 0.1, 1000
# There are as many inducing points as keep their square times the values within this work.
_FEWEST_POINTS, _MOST_POINTS, _POINTS_WORK, _CANDIDATES = 500, 1000, 2e10, 3000


def inducing_solver(values: int) -> Inducing:
    """That of a nonlinear causal operator with so many outputs in all."""
    count = np.clip((_POINTS_WORK * relative_speed() / values) ** 0.5, _FEWEST_POINTS, _MOST_POINTS)
    return Inducing(int(count) // 100 * 100, candidates=_CANDIDATES)


def causal(inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]) -> InfiniteNO:
    """A linear filter of the past, plus a nonlinear function of other filters.

    Time is the grid's first axis. `Signals` prepares data for it, with or without feedback.
    """
    setting, kernel = Setting.of(inputs, grid, options), causal_kernel(inputs, grid, **options)
    if options.get("solver", "auto") == "auto":
        options = options | {"solver": inducing_solver(setting.runs * setting.outputs.size)}
    return operator(kernel, inputs, setting, options, in_time)


def causal_kernel(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> Kernel:
    """`CausalConv + Bias >> Erf >> Linear`, plus `causal_filter_kernel`."""
    setting = Setting.of(inputs, grid, options)
    if (lags := _lags(options)) > 2 * _QUICK_LAGS:
        hidden = _filters(setting, options | {"lags": _QUICK_LAGS}, "hidden_")
        hidden += _filters(setting, options, "slow_", typical=min(lags / 2, _LONGEST / 2))
    else:
        hidden = _filters(setting, options, "hidden_")
    hidden += Bias(bounded("bias", 1e-3, 10))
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


def _lags(options: Options) -> int:
    return check_count("lags", options.get("lags", LAGS))


def _filters(setting: Setting, options: Options, prefix: str, typical: float = 0) -> Kernel:
    """White noise gives each channel's filter a variance of its weight squared.

    Args:
        typical: If given, the prior's median memory in steps. No output is then fed back to it.
    """
    setting.require("causal", functions=True, on=Grid)
    step, channels = in_time(setting.grid).axes[0].spacing, np.arange(setting.channels)
    feedback = check_count("feedback", options.get("feedback", 0), 0)
    first = setting.functions - bool(feedback) * (options.get("out_channels") or 1)
    fed_back = (channels >= first) & (channels < setting.functions)
    weights = bounded(f"{prefix}weights", 1e-3, 100, np.ones(len(channels)))

    def branch(name: str, count: int, reads: Any) -> Kernel:
        median = typical or (_SHORTEST * _LONGEST) ** 0.5
        memory = around(f"{name}memory", _SHORTEST, median, _LONGEST, step)
        lengthscale = around(f"{name}lengthscale", _SHORTEST, median, _LONGEST, step)
        shape = memory, lengthscale, smoothness(f"{name}nu", ())
        gain = jnp.sum(CausalConv(*shape).window(step, count) ** 2) / len(channels)
        return Scale(reads * weights / setting.sizes) >> CausalConv(*shape, 1 / gain, lags=count)

    of_inputs = branch(prefix, _lags(options), ~fed_back)
    if typical or not feedback:
        return of_inputs
    return of_inputs + branch(f"{prefix}feedback_", feedback, fed_back)
