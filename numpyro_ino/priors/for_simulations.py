"""Priors for outputs that their inputs determine, on one domain."""

from typing import Unpack

import numpy as np
from jax.typing import ArrayLike

from numpyro_ino.distributions import InfiniteNO
from numpyro_ino.domains import Grid, Mesh
from numpyro_ino.domains.base import Domain
from numpyro_ino.kernels import Erf, FourierConv, Kernel, Linear
from numpyro_ino.priors.hyperpriors import amplitude, bounded, term_variance
from numpyro_ino.priors.layers import (
    coordinates_layer,
    global_layer,
    matern_conv,
    output_variance,
    smooth_residual,
)
from numpyro_ino.priors.local_layers import (
    diffusion_hidden_layer,
    grid_hidden_layer,
    mesh_hidden_layer,
)
from numpyro_ino.priors.operators import operator
from numpyro_ino.priors.setting import Options, Setting, padded, volume


def stationary(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> InfiniteNO:
    """A smooth operator that acts the same way everywhere on a grid."""
    setting, kernel = Setting.of(inputs, grid, options), stationary_kernel(inputs, grid, **options)
    return operator(kernel, inputs, setting, options)


def stationary_kernel(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> Kernel:
    """`MaternConv + Bias >> Erf >> Linear`."""
    setting = Setting.of(inputs, grid, options)
    setting.require("stationary", on=Grid)
    return global_layer(setting) >> Erf() >> Linear(output_variance())


def position(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> InfiniteNO:
    """As `stationary`, for an operator with fixed sources or geometry."""
    setting, kernel = Setting.of(inputs, grid, options), position_kernel(inputs, grid, **options)
    return operator(kernel, inputs, setting, options)


def position_kernel(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> Kernel:
    """`stationary_kernel`, with a branch `Coordinates >> FourierConv(1)`."""
    setting = Setting.of(inputs, grid, options)
    setting.require("position", on=Grid)
    first, mixing = global_layer(setting), FourierConv(1, 1 / volume(setting.grid) ** 2)
    return first + (coordinates_layer(setting) >> mixing) >> Erf() >> Linear(output_variance())


def deep(inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]) -> InfiniteNO:
    """As `stationary`, with a second hidden layer."""
    setting, kernel = Setting.of(inputs, grid, options), deep_kernel(inputs, grid, **options)
    return operator(kernel, inputs, setting, options)


def deep_kernel(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> Kernel:
    """`MaternConv + Bias >> Erf >> MaternConv + Linear >> Erf >> Linear`."""
    setting = Setting.of(inputs, grid, options)
    setting.require("deep", functions=True, on=Grid)
    first = global_layer(setting)
    second = matern_conv(setting, "second_", bounded("second_gain", 1e-3, 300))
    second += Linear(amplitude("skip", 1e-3, 100))
    return first >> Erf() >> second >> Erf() >> Linear(output_variance())


def remainder(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> InfiniteNO:
    """For what a good mean leaves, which is nearly all each run's own: a smooth residual.

    Such errors have heavy tails, and a richer prior would spread those of a few runs to the rest.
    """
    setting, kernel = Setting.of(inputs, grid, options), remainder_kernel(inputs, grid, **options)
    residual = smooth_residual(setting, options, "residual_", is_noise=False)
    return operator(kernel, inputs, setting, options, residual=residual)


def remainder_kernel(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> Kernel:
    """`FourierConv(1)`: a linear filter of the longest waves."""
    setting = Setting.of(inputs, grid, options)
    setting.require("remainder", functions=True, on=Grid)
    variance = term_variance("variance", 1e-6, 1) / np.mean(setting.sizes**2)
    return FourierConv(1, variance / volume(setting.grid) ** 2)


def local(inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]) -> InfiniteNO:
    """Each output depends on the input nearby. It enforces no boundary condition."""
    setting, kernel = Setting.of(inputs, grid, options), local_kernel(inputs, grid, **options)
    return operator(kernel, inputs, setting, options, padded)


def local_kernel(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> Kernel:
    """A wide window, a narrow one, a bias and the position, then `Erf >> Linear`."""
    setting = Setting.of(inputs, grid, options)
    on_mesh = isinstance(setting.grid, Mesh)
    setting.require("local", functions=on_mesh)
    if isinstance(setting.grid, Mesh) and setting.grid.is_graph:
        raise ValueError('The local prior needs coordinates, which a graph lacks. Use "graph".')
    hidden = mesh_hidden_layer(setting) if on_mesh else grid_hidden_layer(setting)
    return hidden >> Linear(output_variance())


def graph(inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]) -> InfiniteNO:
    """Each output depends on the input diffused over a mesh or a graph."""
    setting, kernel = Setting.of(inputs, grid, options), graph_kernel(inputs, grid, **options)
    return operator(kernel, inputs, setting, options, padded)


def graph_kernel(
    inputs: ArrayLike | None, grid: Domain | None, **options: Unpack[Options]
) -> Kernel:
    """`GraphConv + Bias >> Erf >> Linear`, with any position."""
    setting = Setting.of(inputs, grid, options)
    setting.require("graph", functions=True, on=Mesh)
    return diffusion_hidden_layer(setting) >> Linear(output_variance())
