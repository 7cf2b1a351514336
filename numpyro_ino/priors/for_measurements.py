"""Priors for outputs that their inputs explain in part, or that lie on another domain."""

from dataclasses import replace
from typing import Unpack

from jax.typing import ArrayLike

from numpyro_ino.distributions import InfiniteNO
from numpyro_ino.domains import Grid
from numpyro_ino.domains.base import Domain
from numpyro_ino.kernels import Bias, Erf, Kernel, Linear
from numpyro_ino.priors.hyperpriors import bounded, term_variance
from numpyro_ino.priors.layers import (
    gain,
    global_layer,
    last_integral,
    output_variance,
    pooled_inputs,
    residual_and_slope,
)
from numpyro_ino.priors.operators import operator
from numpyro_ino.priors.setting import Options, Setting, padded_and_smooth


def residual(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> InfiniteNO:
    """As `stationary`, with a residual, and a mean that follows the input."""
    setting, kernel = Setting.of(inputs, grid, options), residual_kernel(inputs, grid, **options)
    return operator(kernel, inputs, setting, options, **residual_and_slope(setting, options))


def residual_kernel(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> Kernel:
    """`MaternConv + Bias >> Erf >> Linear`."""
    setting = Setting.of(inputs, grid, options)
    setting.require("residual", functions=True, on=Grid)
    return global_layer(setting) >> Erf() >> Linear(output_variance())


def filter(inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]) -> InfiniteNO:
    """One linear convolution, with a residual and a slope. It has little to overfit with."""
    setting, kernel = Setting.of(inputs, grid, options), filter_kernel(inputs, grid, **options)
    return operator(kernel, inputs, setting, options, **residual_and_slope(setting, options))


def filter_kernel(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> Kernel:
    """`MaternConv + Bias`."""
    setting = Setting.of(inputs, grid, options)
    setting.require("filter", functions=True, on=Grid)
    return global_layer(setting)


def linear(inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]) -> InfiniteNO:
    """Ridge regression between functions on any domains, with a residual and a slope."""
    setting, kernel = Setting.of(inputs, grid, options), linear_kernel(inputs, grid, **options)
    return operator(
        kernel, inputs, setting, options, padded_and_smooth, **residual_and_slope(setting, options)
    )


def linear_kernel(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> Kernel:
    """`MaternPool + Bias >> MaternIntegral`. The bias stands for the outputs' mean."""
    setting = Setting.of(inputs, grid, options)
    setting.require("linear", crosses=True)
    pool = pooled_inputs(setting, gain(setting, "gain", 1e3, term_variance))
    return pool + Bias() >> last_integral(setting, setting.outputs.padded())


def pooled(inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]) -> InfiniteNO:
    """As `linear`, plus a nonlinear function of the whole input."""
    setting, kernel = Setting.of(inputs, grid, options), pooled_kernel(inputs, grid, **options)
    return operator(
        kernel, inputs, setting, options, padded_and_smooth, **residual_and_slope(setting, options)
    )


def pooled_kernel(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> Kernel:
    """`linear_kernel`, with an `Erf` branch after the pooling."""
    setting = Setting.of(inputs, grid, options)
    setting.require("pooled", crosses=True)
    pool = pooled_inputs(setting, variance := gain(setting, "gain", 300))
    nonlinear = Linear() + Bias(bounded("bias", 1e-3, 10)) >> Erf() >> Linear(output_variance())
    # The data fix the linear term's variance, which must not form a ridge with the gain.
    both = nonlinear + Linear(term_variance("linear", 1e-5, 1e4) / variance) + Bias()
    return pool >> both >> last_integral(setting, setting.outputs.padded())


def integral(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> InfiniteNO:
    """The mean of nonlinear features over the inputs' grid, such as an energy, with a residual."""
    setting, kernel = Setting.of(inputs, grid, options), integral_kernel(inputs, grid, **options)
    return operator(
        kernel, inputs, setting, options, padded_and_smooth, **residual_and_slope(setting, options)
    )


def integral_kernel(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> Kernel:
    """`MaternConv + Bias >> Erf >> MaternIntegral`."""
    setting = Setting.of(inputs, grid, options)
    setting.require("integral", functions=True, on=Grid, crosses=True)
    setting = replace(
        setting, source=replace(setting.source, given=setting.grid.padded(), crosses=True)
    )
    return global_layer(setting) >> Erf() >> last_integral(setting, setting.grid, output_variance())
