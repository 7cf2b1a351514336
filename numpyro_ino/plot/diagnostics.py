"""Plots that check a posterior: the honesty of its bands, and the spectra of its layers."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike

from numpyro_ino.compiling import jit
from numpyro_ino.distributions import Prediction
from numpyro_ino.domains.spectral.torus import Torus
from numpyro_ino.kernels.convolutions import Filter
from numpyro_ino.plot.arguments import as_truth, one_axes
from numpyro_ino.posterior.posterior import Posterior
from numpyro_ino.precision import in_float64
from numpyro_ino.predictors.thinning import evenly

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_SPECTRA = 200
_ROUNDING = 1e-6


def calibration(
    prediction: Prediction, truth: ArrayLike, *, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """The share of the true values inside each central band, against the band's probability.

    Honest bands lie on the diagonal, and bands that are too narrow below it. Use functions that the
    surrogate was not fitted to. NaN values are left out, and so are fixed points that are exactly
    right.

    Examples:
        >>> calibration(posterior.predict(test_inputs), test_outputs)  # doctest: +SKIP
    """
    truth = as_truth(prediction, truth)
    probs = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])
    mean, std = np.asarray(prediction.mean), np.asarray(prediction.std)
    missed = np.abs(truth - mean) > _ROUNDING * np.nanmax(np.abs(mean))
    counted = np.isfinite(truth) & ((std > 0) | missed)
    bands = (map(np.asarray, prediction.interval(prob)) for prob in probs)
    shares = [((lower <= truth) & (truth <= upper))[counted].mean() for lower, upper in bands]
    ax = one_axes(ax)
    ax.plot(probs, shares, "o-", ms=4, label=label)
    ax.axline((0, 0), (1, 1), color="0.6", lw=1, zorder=0)
    ax.set(
        xlabel="probability of the band", ylabel="share of values inside", xlim=(0, 1), ylim=(0, 1)
    )
    if label:
        ax.legend()
    return ax


def spectrum(
    posterior: Posterior, *, axis: int = 0, prob: float = 0.9, ax: "Axes | None" = None
) -> "Axes":
    """The power that each spatial layer passes at each frequency: the draws' median and band.

    Frequencies run along one `axis` of the grid, and are 0 along the others.

    Examples:
        >>> spectrum(posterior, axis=0)  # doctest: +SKIP
    """
    covariance, kept = (
        posterior.ensemble.abstract_process.covariance,
        evenly(len(posterior), _MOST_SPECTRA),
    )
    kernels = jax.tree.map(lambda *draws: np.stack(draws), *map(posterior.kernel, kept))
    if not 0 <= axis < (ndim := max(covariance.domain.ndim, covariance.inputs_on.ndim)):
        raise ValueError(f"The grid has {ndim} axes, so axis={axis} is out of range.")
    placed = kernels.placed_layers(covariance.plain.input_space)
    filters = [(x, space) for x, space in placed if isinstance(x, Filter) and axis < space.ndim]
    if not (layers := [(x, space) for x, space in filters if isinstance(space, Torus)]):
        raise ValueError(
            "The kernel has no convolution or Matérn layer on a Grid, and so no spectrum. On a "
            "mesh or for a metric, posterior.summary() gives its lengthscales or weights. For a "
            'spectrum, fit with prior="stationary" or "pooled".'
        )

    def power(torus: Torus, layer: Any) -> Any:
        factors = enumerate(layer.power(torus))
        return layer.variance * math.prod(x if k == axis else x[0] for k, x in factors)

    ax = one_axes(ax)
    for number, (layer, torus) in enumerate(layers, start=1):
        powers = np.asarray(in_float64(jit(jax.vmap(partial(power, torus))))(layer))
        lower, median, upper = np.quantile(powers, [0.5 - prob / 2, 0.5, 0.5 + prob / 2], axis=0)
        cycles = np.arange(len(median)) / torus.period[axis]
        name = type(layer).__name__ + f" (layer {number})" * (len(layers) > 1)
        (line,) = ax.plot(cycles, median, ".-", label=name)
        ax.fill_between(cycles, lower, upper, color=line.get_color(), alpha=0.3, lw=0)
    ax.set_yscale("log", nonpositive="mask")
    ax.set_ylim(bottom=max(ax.dataLim.minposy / 2, 1e-12 * ax.dataLim.y1), top=3 * ax.dataLim.y1)
    ax.set(xlabel="cycles per unit length", ylabel="power passed")
    ax.legend()
    return ax
