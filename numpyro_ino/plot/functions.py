"""Plots of functions: a prediction with its band, and draws from a prior."""

import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike

from numpyro_ino.checks import check_count, check_domain
from numpyro_ino.distributions import InfiniteNO, Prediction
from numpyro_ino.distributions.new_inputs import as_batch
from numpyro_ino.domains import Domain
from numpyro_ino.kernels import Kernel
from numpyro_ino.memory import require_memory
from numpyro_ino.plot.arguments import as_truth, one_axes
from numpyro_ino.plot.layouts import Line, check_drawable, layout_of
from numpyro_ino.precision import in_float64

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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

    On a mesh the maps colour its triangles, the outer faces of its tetrahedra, or the points of a
    curve or a cloud. Their axes are three-dimensional unless it is flat. An uneven axis is drawn as
    a line, and a graph by node number, with error bars.

    Args:
        truth: The true outputs, of all the predicted functions or of this one.
        index, channel: Which function and which output channel to draw.
        prob: The band's probability.

    Examples:
        >>> import numpyro_ino as ino
        >>> f = np.random.default_rng(0).normal(size=(5, 16))
        >>> prior = ino.InfiniteNO(ino.MaternConv(1.0, 1.5), f, ino.Grid(16), noise=0.1)
        >>> ax = ino.plot.prediction(prior.condition(f).predict(f), f, index=2)
    """
    check_drawable(grid := prediction.grid)
    if truth is not None:
        truth = as_truth(prediction, truth, prediction.event_shape)
    data = prediction.for_drawing(prob, truth)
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
        return _scalars(one_axes(ax), fields, name, prob)
    fields = {key: x[index] for key, x in fields.items()}
    layout = layout_of(grid, {dim: data[dim].values for dim in dims})
    if isinstance(layout, Line):
        return _line(one_axes(ax), layout, fields, name, prob)
    mean, lower, upper = fields["mean"], fields["lower"], fields["upper"]
    levels, widths = {"mean": mean}, {f"half-width of the {prob:.0%} band": (upper - lower) / 2}
    if truth is not None:
        levels = {"truth": fields["truth"]} | levels
        widths |= {"absolute error": abs(mean - fields["truth"])}
    axes = layout.axes(ax, 2 * len(levels))
    layout.draw(axes[: len(levels)], levels, "viridis")
    layout.draw(axes[len(levels) :], widths, "magma")
    return axes


def prior_draws(
    kernel: Kernel,
    inputs: ArrayLike,
    grid: Domain,
    *,
    count: int = 4,
    seed: int = 0,
    ax: Any = None,
) -> Any:
    """The outputs of `count` operators from the prior, for one input function (or the first).

    In one dimension and on a graph it draws on one axes. Otherwise it draws maps, as `prediction`
    does, on `count` of them.

    Examples:
        >>> from numpyro_ino import Grid, MaternConv
        >>> ax = prior_draws(MaternConv(1.0, 1.5), np.sin(np.arange(32)), Grid(32))
    """
    check_count("count", count)
    check_domain(grid)
    check_drawable(grid)
    layout = layout_of(grid, dict(zip("xy", grid.axis_coordinates, strict=False)))
    each = _LINE_BYTES if isinstance(layout, Line) else _MAP_BYTES
    require_memory(each * int(count), f"Plotting {count:,} draws", "Lower count.")

    @in_float64
    def sample() -> Any:
        first = as_batch(inputs, grid)[0][:1]
        return InfiniteNO(kernel, first, grid).sample(jax.random.key(seed), (count,))[:, 0]

    draws = np.asarray(sample())
    if isinstance(layout, Line):
        ax = one_axes(ax)
        ax.plot(layout.arrange(layout.x), layout.arrange(draws).T, "-" if layout.joined else ".")
        return _labelled(ax, layout, "output")
    axes = layout.axes(ax, count)
    layout.draw(axes, {f"draw {k + 1}": draw for k, draw in enumerate(draws)}, "viridis")
    return axes


def _line(
    ax: "Axes", layout: Line, fields: dict[str, np.ndarray], name: str, prob: float
) -> "Axes":
    """One function against a coordinate: a line and its band, or error bars on a graph."""
    x, fields = layout.arrange(layout.x), {key: layout.arrange(y) for key, y in fields.items()}
    if layout.joined:
        (line,) = ax.plot(x, fields["mean"], label="mean")
        style: dict[str, Any] = {"color": line.get_color(), "alpha": 0.3, "lw": 0}
        ax.fill_between(x, fields["lower"], fields["upper"], label=f"{prob:.0%} band", **style)
    else:
        _error_bars(ax, x, fields, prob)
    if "truth" in fields:
        ax.plot(x, fields["truth"], "k--" if layout.joined else "kx", lw=1, label="truth")
    ax.legend()
    return _labelled(ax, layout, name)


def _labelled(ax: "Axes", layout: Line, name: str) -> "Axes":
    ax.set(xlabel=layout.label, ylabel=name)
    if not layout.joined:
        ax.locator_params("x", integer=True)
    if layout.x.dtype.kind == "M":
        from matplotlib.dates import ConciseDateFormatter

        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    return ax


def _scalars(ax: "Axes", fields: dict[str, np.ndarray], name: str, prob: float) -> "Axes":
    """Scalar predictions against the truth, or without it in their order."""
    mean = fields["mean"]
    _error_bars(ax, fields.get("truth", np.arange(len(mean))), fields, prob)
    if "truth" in fields:
        ax.axline((mean[0], mean[0]), slope=1, color="0.6", lw=1, zorder=0)
    ax.set(xlabel=f"true {name}" if "truth" in fields else "run", ylabel=f"predicted {name}")
    ax.legend()
    return ax


def _error_bars(ax: "Axes", x: np.ndarray, fields: dict[str, np.ndarray], prob: float) -> None:
    # Rounding at a fixed node, or a skewed prediction, can put the mean outside the interval.
    mean, lower, upper = fields["mean"], fields["lower"], fields["upper"]
    bars = np.maximum([mean - lower, upper - mean], 0)
    ax.errorbar(x, mean, bars, fmt="o", ms=4, label=f"mean and {prob:.0%} interval")
