"""The layers from which the priors are built. Each function samples its own hyperparameters."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.kernels import (
    Bias,
    Coordinates,
    FourierConv,
    Kernel,
    MaternConv,
    MaternIntegral,
    MaternPool,
    Residual,
    Scale,
)
from numpyro_ino.priors.hyperpriors import (
    ANGLE_SCALE,
    ANGLE_SUFFIX,
    amplitude,
    bounded,
    keep_varying,
    smoothness,
    term_variance,
)
from numpyro_ino.priors.setting import Options, Setting, cells, extents, padded_and_smooth, volume

# As a share of each axis's length.
SHORTEST_LENGTHSCALE = 1 / 400
# The mean follows the inputs only if that takes no more slopes than this: each is a hyperparameter.
_MOST_SLOPES = 9


def output_variance() -> Array:
    """That of the last layer."""
    return bounded("scale", 1e-2, 1e3)


def gain(setting: Setting, name: str, high: float, prior: Callable = bounded) -> Array | float:
    """The variance that typical inputs give a first layer. Several channels' weights set it."""
    return prior(name, 1e-3, high) if setting.channels == 1 else 1.0


def with_weights(layer: Kernel, setting: Setting) -> Kernel:
    """A first `layer`, which reads each channel over its size, and several with a weight each."""
    weights: Any = 1
    if (channels := setting.channels) > 1:
        weights = bounded("weights", 3e-3, 30, np.full(channels, channels**0.5))
    return Scale(weights / setting.sizes) >> layer


def with_weights_and_bias(layer: Kernel, setting: Setting) -> Kernel:
    return with_weights(layer, setting) + Bias(bounded("bias", 1e-3, 10))


def coordinates_layer(setting: Setting) -> Kernel:
    """The position, with a weight for each axis."""
    ones = np.ones(setting.grid.ndim).squeeze()
    weights = amplitude("position", 1e-3, 100, ones, setting.isotropic)
    return Coordinates() >> Scale(jnp.repeat(weights, 2))


def global_layer(setting: Setting) -> Kernel:
    """A first layer that sees the whole input and commutes with shifts, with weights and a bias."""
    variance = gain(setting, "gain", 300)
    if setting.functions:
        return with_weights_and_bias(matern_conv(setting, "", variance), setting)
    return with_weights_and_bias(FourierConv(0, variance / volume(setting.grid) ** 2), setting)


def matern_conv(setting: Setting, prefix: str, variance: Array | float) -> Kernel:
    """A convolution to which typical inputs give this `variance`, whatever its lengthscale."""
    layer = MaternConv(*_smoothness_along(setting, setting.grid, prefix))
    # A hidden layer lives on the torus: only the outputs are projected to meet the walls.
    grid = as_grid(setting.grid)
    return layer.normalized(
        grid.extend(setting.examples), Grid(grid.torus.shape, grid.torus.period), variance
    )


def pooled_inputs(setting: Setting, variance: Array | float) -> Kernel:
    """The inputs' inner products, under Matérn weights. Typical inputs give this `variance`."""
    grid = padded_and_smooth(setting.grid)
    if not setting.functions:
        return with_weights(MaternPool(*_flat(grid), variance / volume(grid) ** 2), setting)
    pool = MaternPool(*_smoothness_along(setting, grid, "input_"))
    return with_weights(pool.normalized(setting.examples, None, variance, input_grid=grid), setting)


def last_integral(setting: Setting, reads: Domain, variance: Array | float = 1.0) -> Kernel:
    """A Matérn function on the outputs' grid, times the mean over `reads` of what comes in."""
    lengthscale, nu = _output_smoothness(setting, "output_")
    return MaternIntegral(lengthscale, nu, variance / volume(reads) ** 2, *_flat(reads))


def residual_and_slope(setting: Setting, options: Options) -> dict[str, Any]:
    """Those arguments of `InfiniteNO`. For scalars a residual would be the noise over again."""
    if not setting.outputs.ndim:
        return {}
    residual = smooth_residual(setting, options, "residual_")
    return {"residual": residual, "slope": _slope(setting, options, options.get("scale", 1.0))}


def smooth_residual(setting: Setting, options: Options, prefix: str, **kind: Any) -> Residual:
    """Its sites' names have this `prefix`. `kind` has any keywords of `Residual`."""
    scale: Any = options.get("scale", 1.0)
    variance = term_variance(f"{prefix}variance", 1e-4, 10) * scale**2
    # It may not be shorter than a cell: the data could not tell it from the noise.
    shortest = np.maximum(cells(setting.outputs), SHORTEST_LENGTHSCALE)
    lengthscale, nu = _output_smoothness(setting, prefix, amplitude, shortest)
    if setting.isotropic and setting.outputs.ndim and not np.ptp(extents(setting.outputs.padded())):
        # One value for all axes shows the solver that exchanging them changes nothing.
        lengthscale, nu = jnp.ravel(lengthscale)[0], jnp.ravel(nu)[0]
    return Residual(lengthscale, nu, variance, **kind)


def _slope(setting: Setting, options: Options, scale: Any) -> Array | None:
    """Of a mean that follows the input functions; None if they are elsewhere, or too many."""
    functions, channels = shape = setting.functions, options.get("out_channels") or 1
    if setting.source.crosses or not 0 < functions * channels <= _MOST_SLOPES:
        return None
    normal = dist.Normal(0, ANGLE_SCALE).expand(shape).to_event(2)
    slope = numpyro.sample("slope" + ANGLE_SUFFIX, normal) * scale / setting.sizes[:functions, None]
    # An output can follow only an input that changes sign with it.
    signs = [np.resize(g.inputs, functions)[:, None] == g.outputs for g in setting.group.elements]
    slope = slope * np.all(signs, axis=0)
    numpyro.deterministic("slope", slope if slope.size > 1 else slope[0, 0])
    slope = jnp.pad(slope, ((0, setting.channels - functions), (0, 0)))
    unit = options.get("slope_unit")
    return slope if unit is None else jnp.asarray(unit)[..., None, :] * slope


def _smoothness_along(
    setting: Setting,
    grid: Domain,
    prefix: str,
    prior: Callable = bounded,
    shortest: Any = SHORTEST_LENGTHSCALE,
) -> tuple[Any, Any]:
    """A lengthscale and a ν for each axis of `grid`."""
    if not grid.ndim:
        return 1.0, 1.0
    lengths = extents(grid)
    lengthscale = prior(f"{prefix}lengthscale", shortest, 2, lengths, setting.isotropic)
    return lengthscale, smoothness(f"{prefix}nu", lengths.shape, setting.isotropic)


def _output_smoothness(setting: Setting, prefix: str, *options: Any) -> tuple[Any, Any]:
    """`_smoothness_along` the outputs' domain, for a function that should vary over it."""
    grid = setting.outputs.padded()
    lengthscale, nu = _smoothness_along(setting, grid, prefix, *options)
    if grid.ndim:
        period = 2 * extents(grid) if isinstance(grid, Mesh) else as_grid(grid).torus.period
        keep_varying(f"{prefix}lengthscale", lengthscale, nu, np.array(period), setting.isotropic)
    return lengthscale, nu


def _flat(grid: Domain) -> tuple[float, float]:
    """The lengthscale and ν of a weight function that is constant."""
    if isinstance(grid, Mesh):
        return 1e3 * grid.geometry.extent, np.inf
    return 100 * max(as_grid(grid).torus.period, default=1), np.inf
