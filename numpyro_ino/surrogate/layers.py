"""The layers from which the candidates are built. Each function samples its own hyperparameters."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from numpyro_ino.domains.grid import Grid
from numpyro_ino.kernels import (
    Bias,
    Coordinates,
    Erf,
    FourierConv,
    Kernel,
    Linear,
    LocalConv,
    MaternConv,
    MaternIntegral,
    MaternPool,
    Residual,
    Scale,
)
from numpyro_ino.kernels.spectra import matern_spectra
from numpyro_ino.surrogate.hyperpriors import (
    ANGLE_SCALE,
    ANGLE_SUFFIX,
    amplitude,
    bounded,
    smoothness,
)

# As a share of each axis's length.
SHORTEST_LENGTHSCALE = 1 / 400


class Setting(eqx.Module):
    """What a candidate knows of the data.

    Attributes:
        power: The inputs' mean power at each frequency of the torus, which sums to 1; or None if
            there are parameters alone.
        slope_unit: `(1, *outputs.shape, channels, output channels)`, the standardised slope of an
            output that follows an input one for one; or None if the mean is to have no slope.
        slope_to_user: `(input functions, output channels)`, that slope in the user's units.
        grid, outputs: Those on which the layers read the inputs, and give the outputs.
        channels: The number of input channels and parameters.
        isotropic: Whether all axes share their hyperparameters, as an exchange of them needs.
    """

    power: Any
    slope_unit: Any
    slope_to_user: Any
    grid: Grid = eqx.field(static=True)
    outputs: Grid = eqx.field(static=True)
    channels: int = eqx.field(static=True)
    isotropic: bool = eqx.field(static=True)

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


def output_variance() -> Array:
    """That of the last layer."""
    return bounded("scale", 1e-2, 1e3)


def _gain(setting: Setting, name: str, high: float) -> Array | float:
    """With several channels their weights set the gain."""
    return bounded(name, 1e-3, high) if setting.channels == 1 else 1.0


def with_weights_and_bias(layer: Kernel, setting: Setting) -> Kernel:
    """A first `layer`, with a weight for each input channel and a bias."""
    return _with_weights(layer, setting) + Bias(bounded("bias", 1e-3, 10))


def _with_weights(layer: Kernel, setting: Setting) -> Kernel:
    if (channels := setting.channels) == 1:
        return layer
    return Scale(bounded("weights", 3e-3, 30, np.full(channels, channels**0.5))) >> layer


def coordinates_layer(setting: Setting) -> Kernel:
    """The position, with a weight for each axis."""
    weights = amplitude("position", 1e-3, 100, setting.per_axis(1.0), setting.isotropic)
    return Coordinates() >> Scale(jnp.repeat(weights, 2))


def global_layer(setting: Setting) -> Kernel:
    """A first layer that sees the whole input, and commutes with shifts."""
    gain = _gain(setting, "gain", 300)
    if setting.power is None:
        return FourierConv(0, gain / setting.grid.torus.volume**2)
    return matern_conv(setting, "", gain)


def matern_conv(setting: Setting, prefix: str, gain: Array | float) -> Kernel:
    """A convolution to which typical inputs give the variance `gain`."""
    return MaternConv(*_matern_parameters(setting, prefix, gain))


def _matern_parameters(setting: Setting, prefix: str, gain: Array | float) -> tuple[Array, ...]:
    """A lengthscale, a ν and a variance. The data fix `gain` whatever the lengthscale."""
    torus, passed = setting.grid.torus, setting.power
    lengthscale, nu = _smoothness_along(setting, setting.grid, prefix)
    for spectrum, size in zip(matern_spectra(torus, lengthscale, nu), torus.shape, strict=True):
        frequency = np.minimum(np.arange(size), size - np.arange(size))
        passed = jnp.tensordot(spectrum[frequency], passed, 1)
    variance = numpyro.deterministic(f"{prefix}variance", gain / (torus.volume**2 * passed))
    return lengthscale, nu, variance


def local_hidden_layer(setting: Setting) -> Kernel:
    """An Erf of the input under two windows, whose sizes are shares of each axis's length."""
    nu = bounded("nu", 0.25, 25)

    def window(name: str, low: float, high: float, gain: Array | float) -> Kernel:
        radius = bounded(f"{name}_reach", low, high) * setting.lengths
        lengthscale = radius * bounded(f"{name}_detail", 0.1, 10)
        numpyro.deterministic(f"{name}_radius", radius)
        numpyro.deterministic(f"{name}_lengthscale", lengthscale)
        return LocalConv(radius, lengthscale, nu, gain)

    wide = window("wide", 2 * setting.cell, 1, amplitude("wide_gain", 1e-5, 1e3))
    narrow = window("narrow", 0.3 * setting.cell, 0.25, _gain(setting, "narrow_gain", 1e3))
    return (
        with_weights_and_bias(wide + narrow, setting) + (coordinates_layer(setting) >> Linear())
        >> Erf()
    )


def pooled_inputs(setting: Setting, most_gain: float) -> Kernel:
    """The inputs' inner products, under Matérn weights. Typical inputs give the variance `gain`."""
    gain = _gain(setting, "gain", most_gain)
    if setting.power is None:
        pool = MaternPool(*_flat(setting.grid), gain / setting.grid.torus.volume**2)
    else:
        pool = MaternPool(*_matern_parameters(setting, "input_", gain))
    return _with_weights(pool, setting)


def last_integral(setting: Setting, reads: Grid, variance: Array | float = 1.0) -> Kernel:
    """A Matérn function on the outputs' grid, times the mean over `reads` of what comes in."""
    lengthscale, nu = _smoothness_along(setting, setting.outputs, "output_")
    return MaternIntegral(lengthscale, nu, variance / reads.torus.volume**2, *_flat(reads))


def residual_term(setting: Setting) -> dict[str, Any]:
    """The field `residual` of a process. For scalars it would be the noise over again."""
    if not setting.outputs.ndim:
        return {}
    variance = bounded("residual_variance", 1e-4, 10)
    return {
        "residual": Residual(*_smoothness_along(setting, setting.outputs, "residual_"), variance)
    }


def slope_term(setting: Setting) -> dict[str, Any]:
    """The field `slope` of a process, if its mean is to follow the inputs."""
    if setting.slope_unit is None:
        return {}
    functions, channels = shape = setting.slope_to_user.shape
    slope = numpyro.sample(
        "slope" + ANGLE_SUFFIX, dist.Normal(0, ANGLE_SCALE).expand(shape).to_event(2)
    )
    in_user_units = slope * setting.slope_to_user
    numpyro.deterministic(
        "slope", in_user_units if functions * channels > 1 else in_user_units[0, 0]
    )
    return {
        "slope": setting.slope_unit * jnp.pad(slope, ((0, setting.channels - functions), (0, 0)))
    }


def _smoothness_along(setting: Setting, grid: Grid, prefix: str) -> tuple[Any, Any]:
    """A lengthscale and a ν for each axis of `grid`."""
    if not grid.ndim:
        return 1.0, 1.0
    lengths = np.array(grid.length).squeeze()
    lengthscale = bounded(
        f"{prefix}lengthscale", SHORTEST_LENGTHSCALE, 2, lengths, setting.isotropic
    )
    return lengthscale, smoothness(f"{prefix}nu", lengths.shape, setting.isotropic)


def _flat(grid: Grid) -> tuple[float, float]:
    """The lengthscale and ν of a weight function that is constant."""
    return 100 * max(grid.torus.period, default=1), np.inf
