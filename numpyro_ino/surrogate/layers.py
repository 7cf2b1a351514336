"""The layers from which the candidates are built. Each function samples its own hyperparameters."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import as_grid
from numpyro_ino.domains.mesh.mesh import Mesh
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
from numpyro_ino.pytree import Pytree
from numpyro_ino.surrogate.hyperpriors import (
    ANGLE_SCALE,
    ANGLE_SUFFIX,
    amplitude,
    bounded,
    smoothness,
)
from numpyro_ino.surrogate.power import power_passed

# As a share of each axis's length.
SHORTEST_LENGTHSCALE = 1 / 400


class Setting(Pytree):
    """What a candidate knows of the data.

    Attributes:
        power: The inputs' `input_power`, or None if there are parameters alone.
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
    grid: Domain = eqx.field(static=True)
    outputs: Domain = eqx.field(static=True)
    channels: int = eqx.field(static=True)
    isotropic: bool = eqx.field(static=True)

    def per_axis(self, values: float | tuple[float, ...]) -> np.ndarray:
        """One value for each axis, or a scalar if there is just one."""
        return np.broadcast_to(values, self.grid.ndim).squeeze()

    @property
    def lengths(self) -> np.ndarray:
        return extents(self.grid)

    @property
    def cell(self) -> float:
        """The finest spacing, as a share of its axis's length."""
        if isinstance(mesh := self.grid, Mesh):
            lengths = mesh.geometry.edge_lengths
            return min(np.median(lengths) / mesh.geometry.extent, 0.25) if lengths.size else 0.25
        return 1 / max(*self.grid.shape, 4)


def extents(domain: Domain) -> np.ndarray:
    """The length of each axis, or a scalar if there is just one, as on a mesh."""
    lengths = domain.geometry.extent if isinstance(domain, Mesh) else as_grid(domain).length
    return np.array(lengths).squeeze()


def volume(domain: Domain) -> float:
    """That over which layers integrate."""
    return domain.volume if isinstance(domain, Mesh) else as_grid(domain).torus.volume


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
        return FourierConv(0, gain / volume(setting.grid) ** 2)
    return matern_conv(setting, "", gain)


def matern_conv(setting: Setting, prefix: str, gain: Array | float) -> Kernel:
    """A convolution to which typical inputs give the variance `gain`."""
    return MaternConv(*_matern_parameters(setting, prefix, gain))


def _matern_parameters(setting: Setting, prefix: str, gain: Array | float) -> tuple[Array, ...]:
    """A lengthscale, a ν and a variance. The data fix `gain` whatever the lengthscale."""
    lengthscale, nu = _smoothness_along(setting, setting.grid, prefix)
    passed = power_passed(setting.power, setting.grid, lengthscale, nu)
    variance = numpyro.deterministic(f"{prefix}variance", gain / passed)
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
        pool = MaternPool(*_flat(setting.grid), gain / volume(setting.grid) ** 2)
    else:
        pool = MaternPool(*_matern_parameters(setting, "input_", gain))
    return _with_weights(pool, setting)


def last_integral(setting: Setting, reads: Domain, variance: Array | float = 1.0) -> Kernel:
    """A Matérn function on the outputs' grid, times the mean over `reads` of what comes in."""
    lengthscale, nu = _smoothness_along(setting, setting.outputs, "output_")
    return MaternIntegral(lengthscale, nu, variance / volume(reads) ** 2, *_flat(reads))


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


def _smoothness_along(setting: Setting, grid: Domain, prefix: str) -> tuple[Any, Any]:
    """A lengthscale and a ν for each axis of `grid`."""
    if not grid.ndim:
        return 1.0, 1.0
    lengths = extents(grid)
    lengthscale = bounded(
        f"{prefix}lengthscale", SHORTEST_LENGTHSCALE, 2, lengths, setting.isotropic
    )
    return lengthscale, smoothness(f"{prefix}nu", lengths.shape, setting.isotropic)


def _flat(grid: Domain) -> tuple[float, float]:
    """The lengthscale and ν of a weight function that is constant."""
    if isinstance(grid, Mesh):
        return 1e3 * grid.geometry.extent, np.inf
    return 100 * max(as_grid(grid).torus.period, default=1), np.inf
