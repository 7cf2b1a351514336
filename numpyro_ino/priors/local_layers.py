"""The hidden layers of the local priors. Each samples its own hyperparameters."""

import numpy as np
import numpyro
from jax import Array

from numpyro_ino.kernels import Bias, Coordinates, Erf, GraphConv, Kernel, Linear, LocalConv
from numpyro_ino.priors.hyperpriors import amplitude, bounded
from numpyro_ino.priors.layers import coordinates_layer, gain, with_weights_and_bias
from numpyro_ino.priors.setting import Setting

# The graph prior's radii, as multiples of the shortest that is not 0.
_OCTAVES = np.array([0.0, 1, 2, 4, 8])


def grid_hidden_layer(setting: Setting) -> Kernel:
    """An Erf of the input under two windows, whose sizes are shares of each axis's length."""
    nu = bounded("nu", 0.25, 25)

    def window(name: str, low: float, high: float, variance: Array | float) -> Kernel:
        radius = _radius(name, low, high, setting)
        lengthscale = radius * bounded(f"{name}_detail", 0.1, 10)
        return LocalConv(
            radius, numpyro.deterministic(f"{name}_lengthscale", lengthscale), nu, variance
        )

    wide = window("wide", 2 * setting.cell, 1, amplitude("wide_gain", 1e-5, 1e3))
    narrow = window("narrow", 0.3 * setting.cell, 0.25, gain(setting, "narrow_gain", 1e3))
    position = coordinates_layer(setting) >> Linear()
    return with_weights_and_bias(wide + narrow, setting) + position >> Erf()


def mesh_hidden_layer(setting: Setting) -> Kernel:
    """An Erf of the input under a window, of its value and its blur, and of the position.

    The same window on a constant shows how the domain's boundary lies round each node.
    """
    radius = _radius("wide", 0.5 * setting.cell, 1, setting)
    lengthscale = numpyro.deterministic(
        "wide_lengthscale", radius * bounded("wide_detail", 0.2, 10)
    )
    variance = amplitude("wide_gain", 1e-5, 1e3)
    wide = LocalConv(radius, lengthscale, bounded("nu", 0.25, 25), variance)
    radii = _radius("narrow", 0.3 * setting.cell, 0.25, setting) * _OCTAVES[:2]
    narrow = GraphConv(radii, bounded("narrow_gains", 1e-4, 100, np.ones(2)))
    boundary = Bias(amplitude("boundary", 1e-4, 100)) >> wide
    return with_weights_and_bias(wide + narrow, setting) + boundary + _position() >> Erf()


def diffusion_hidden_layer(setting: Setting) -> Kernel:
    """An Erf of the input diffused over several radii, and of any position."""
    radii = _radius("first", 0.1 * setting.cell, max(3 * setting.cell, 0.1), setting) * _OCTAVES
    gains = bounded("gains", 1e-4, 100, np.ones(len(_OCTAVES)))
    first = with_weights_and_bias(GraphConv(radii, gains), setting)
    return (first + _position() if setting.grid.nodes.size else first) >> Erf()


def _radius(name: str, low: float, high: float, setting: Setting) -> Array:
    """Between two shares of the domain's extent."""
    reach = bounded(f"{name}_reach", low, high)
    return numpyro.deterministic(f"{name}_radius", reach * setting.lengths)


def _position() -> Kernel:
    return Coordinates() >> Linear(amplitude("position", 1e-3, 100))
