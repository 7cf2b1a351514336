"""Plots of predictions and priors. Each takes Matplotlib axes, or makes some, and returns them."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike

from numpyro_ino.checks import check_count
from numpyro_ino.distributions import InfiniteNO, Prediction
from numpyro_ino.distributions.query import as_batch
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.spectral.torus import Torus
from numpyro_ino.inference.thinning import evenly
from numpyro_ino.kernels import Kernel
from numpyro_ino.kernels.convolutions import Filter
from numpyro_ino.memory import require_memory
from numpyro_ino.posterior.posterior import Posterior, abstract_process
from numpyro_ino.precision import in_float64

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["calibration", "prediction", "prior_draws", "spectrum"]

_MOST_SPECTRA = 200
# Matplotlib takes about this much memory for a line, and for a map on axes of its own.
_LINE_BYTES, _MAP_BYTES = 10_000, 300_000


def prediction(
    prediction: Prediction,
    truth: ArrayLike | None = None,
    *,
    index: int = 0,
    channel: int = 0,
    prob: float = 0.9,
    ax: Any = None,
) -> Any:
    """One predicted function, with its band.

    In one dimension it draws on one axes. In two it draws maps of the mean and of the band's
    half-width, and with `truth` of that and of the error: two or four axes. Scalar outputs are
    all drawn, with error bars. Data that came as DataArrays keep their names and coordinates.

    Args:
        truth: The true outputs, of all the predicted functions or of this one.
        index, channel: Which function and which output channel to draw.
        prob: The band's probability.

    Examples:
        >>> import numpyro_ino as ino
        >>> f = np.random.default_rng(0).normal(size=(5, 16))
        >>> prior = ino.InfiniteNO(ino.MaternConv(1.0, 1.5), f, Grid(16), noise=0.1)
        >>> ax = ino.plot.prediction(prior.condition(f).predict(f), f, index=2)
    """
    grid, data = _drawable(prediction.grid), prediction.to_xarray(prob)
    if truth is not None:
        truth = _like(prediction, truth, prediction.event_shape)
        data["truth"] = data["mean"].dims, np.broadcast_to(truth, prediction.shape())
    dims = data["mean"].dims[len(prediction.batch_shape) :][: grid.ndim]
    channels, name = (
        math.prod(prediction.event_shape) // grid.size,
        data.attrs.get("name", "output"),
    )
    count = math.prod(prediction.batch_shape)
    if not (-count <= index < count and 0 <= channel < channels):
        raise ValueError(
            f"There are {count} functions of {channels} channels, so index={index} or "
            f"channel={channel} is out of range."
        )
    fields = {
        str(key): x.values.reshape(count, *grid.shape, -1)[..., channel] for key, x in data.items()
    }
    if not grid.ndim:
        return _error_bars(_axes(ax), fields, name, prob)
    fields = {key: x[index] for key, x in fields.items()}
    mean, lower, upper = fields["mean"], fields["lower"], fields["upper"]
    if grid.ndim == 1:
        ax, x = _axes(ax), data[dims[0]].values
        (line,) = ax.plot(x, mean, label="mean")
        ax.fill_between(
            x, lower, upper, color=line.get_color(), alpha=0.3, lw=0, label=f"{prob:.0%} band"
        )
        if truth is not None:
            ax.plot(x, fields["truth"], "k--", lw=1, label="truth")
        ax.set(xlabel=dims[0], ylabel=name)
        ax.legend()
        return ax
    levels, widths = {"mean": mean}, {f"half-width of the {prob:.0%} band": (upper - lower) / 2}
    if truth is not None:
        levels = {"truth": fields["truth"]} | levels
        widths |= {"absolute error": abs(mean - fields["truth"])}
    axes, coordinates = _row(ax, 2 * len(levels)), {dim: data[dim].values for dim in dims}
    _maps(axes[: len(levels)], levels, coordinates, "viridis")
    _maps(axes[len(levels) :], widths, coordinates, "magma")
    return axes


def prior_draws(
    kernel: Kernel, inputs: ArrayLike, grid: Grid, *, count: int = 4, seed: int = 0, ax: Any = None
) -> Any:
    """The outputs of `count` operators from the prior, for one input function (or the first).

    In one dimension it draws on one axes, and in two on `count` of them.

    Examples:
        >>> from numpyro_ino import MaternConv
        >>> ax = prior_draws(MaternConv(1.0, 1.5), np.sin(np.arange(32)), Grid(32))
    """
    check_count("count", count)
    each = _LINE_BYTES if _drawable(grid).ndim == 1 else _MAP_BYTES
    require_memory(each * int(count), f"Plotting {count:,} draws", "Lower count.")

    @in_float64
    def sample() -> Any:
        first = as_batch(inputs, grid)[0][:1]
        return InfiniteNO(kernel, first, grid).sample(jax.random.key(seed), (count,))[:, 0]

    draws = np.asarray(sample())
    if grid.ndim == 1:
        ax = _axes(ax)
        ax.plot(grid.coordinates[0], draws.T)
        ax.set(xlabel="x", ylabel="output")
        return ax
    axes = _row(ax, count)
    fields = {f"draw {k + 1}": draw for k, draw in enumerate(draws)}
    _maps(axes, fields, dict(zip("xy", grid.coordinates, strict=True)), "viridis")
    return axes


def calibration(
    prediction: Prediction, truth: ArrayLike, *, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """The share of the true values inside each central band, against the band's probability.

    Honest bands lie on the diagonal, and bands that are too narrow below it. Use functions that the
    surrogate was not fitted to. NaN values are left out.

    Examples:
        >>> calibration(posterior.predict(test_inputs), test_outputs)  # doctest: +SKIP
    """
    truth = _like(prediction, truth)
    probs = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])
    counted = np.isfinite(truth) & (np.asarray(prediction.std) > 0)
    bands = (map(np.asarray, prediction.interval(prob)) for prob in probs)
    shares = [((lower <= truth) & (truth <= upper))[counted].mean() for lower, upper in bands]
    ax = _axes(ax)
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
    covariance, kept = abstract_process(posterior).covariance, evenly(len(posterior), _MOST_SPECTRA)
    kernels = jax.tree.map(lambda *draws: np.stack(draws), *map(posterior.kernel, kept))
    if not 0 <= axis < (ndim := max(covariance.domain.ndim, covariance.inputs_on.ndim)):
        raise ValueError(f"The grid has {ndim} axes, so axis={axis} is out of range.")
    placed = kernels.placed_layers(covariance.input_torus)
    layers = [(x, torus) for x, torus in placed if isinstance(x, Filter) and axis < torus.ndim]
    if not layers:
        raise ValueError("The kernel has no convolution or Matérn layer, and so no spectrum.")

    def power(torus: Torus, layer: Any) -> Any:
        factors = enumerate(layer.power(torus))
        return layer.variance * math.prod(x if k == axis else x[0] for k, x in factors)

    ax = _axes(ax)
    for number, (layer, torus) in enumerate(layers, start=1):
        powers = np.asarray(in_float64(jax.jit(jax.vmap(partial(power, torus))))(layer))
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


def _like(prediction: Prediction, truth: ArrayLike, *other_shapes: tuple[int, ...]) -> np.ndarray:
    values = np.asarray(prediction.as_outputs("truth", truth))
    if values.shape not in (prediction.shape(), *other_shapes):
        raise ValueError(
            f"truth has shape {values.shape}, but the prediction has {prediction.shape()}. Pass "
            "the outputs for the inputs that were predicted."
        )
    return values


def _drawable(grid: Grid) -> Grid:
    if grid.ndim > 2:
        raise ValueError(
            f"Functions of {grid.ndim} dimensions cannot be drawn. Plot a slice of the arrays."
        )
    return grid


def _axes(ax: "Axes | None") -> "Axes":
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(6, 3.6), layout="constrained")[1] if ax is None else ax


def _row(axes: Any, count: int) -> np.ndarray:
    from matplotlib import pyplot

    if axes is None:
        axes = pyplot.subplots(1, count, figsize=(3.3 * count, 2.9), layout="constrained")[1]
    if np.size(axes) != count:
        raise ValueError(f"These maps need {count} axes, but ax has {np.size(axes)}.")
    return np.ravel(axes)


def _error_bars(ax: "Axes", fields: dict[str, np.ndarray], name: str, prob: float) -> "Axes":
    """Scalar predictions against the truth, or without it in their order."""
    mean, bars = (
        fields["mean"],
        [fields["mean"] - fields["lower"], fields["upper"] - fields["mean"]],
    )
    x = fields.get("truth", np.arange(len(mean)))
    ax.errorbar(x, mean, bars, fmt="o", ms=4, label=f"mean and {prob:.0%} interval")
    if "truth" in fields:
        ax.axline((mean[0], mean[0]), slope=1, color="0.6", lw=1, zorder=0)
    ax.set(xlabel=f"true {name}" if "truth" in fields else "run", ylabel=f"predicted {name}")
    ax.legend()
    return ax


def _maps(
    axes: Sequence | np.ndarray,
    fields: dict[str, np.ndarray],
    coordinates: dict[Any, np.ndarray],
    colours: str,
) -> None:
    """Draw the fields on one colour scale.

    The last axis runs across, as in xarray, unless the first is x or a longitude.
    """
    first, last = coordinates
    first_across = str(first).lower() in ("x", "lon", "longitude")
    x, y = (first, last) if first_across else (last, first)
    low, high = np.nanmin(list(fields.values())), np.nanmax(list(fields.values()))
    for ax, (title, values) in zip(axes, fields.items(), strict=True):
        values = values.T if first_across else values
        mesh = ax.pcolormesh(
            coordinates[x], coordinates[y], values, cmap=colours, vmin=low, vmax=high
        )
        ax.set(title=title, xlabel=x, ylabel=y)
        ax.figure.colorbar(mesh, ax=ax)
