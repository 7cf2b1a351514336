"""Plots of what moves the outputs: the effects of an input function, and Sobol indices."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray

from numpyro_ino.plot.arguments import one_axes, row_of_axes
from numpyro_ino.plot.layouts import Line, Maps, check_drawable, layout_of
from numpyro_ino.posterior.effects import Effects, Side

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def effects(
    effects: Effects,
    *,
    point: int | None = None,
    channel: int = 0,
    input_channel: int = 0,
    prob: float = 0.9,
    ax: Any = None,
) -> Any:
    """The effects of an input on an output, with their band.

    Between two curves it draws on two axes: the whole surface, dotted where the band holds zero;
    and the effects on one output point, with their band. Otherwise it draws only the latter: on one
    axes along a line, and on two as maps of the mean and of the band's half-width.

    Args:
        point: The flat index of that output point. By default it is where the effects are largest.
        channel, input_channel: Which channels to draw.
        prob: The band's probability.

    Examples:
        >>> ino.plot.effects(posterior.effects(inputs.mean(0)))  # doctest: +SKIP
    """
    if effects.inputs.domain is not None:
        check_drawable(effects.inputs.domain)
    data, sides = effects.to_xarray(prob), (effects.outputs, effects.inputs)
    sizes = [len(x.axes["parameter"]) if x.domain is None else x.domain.size for x in sides]
    channels = [math.prod(x.shape) // size for x, size in zip(sides, sizes, strict=True)]
    fields = {
        str(k): x.values.reshape(sizes[0], channels[0], sizes[1], -1) for k, x in data.items()
    }
    limits = zip((point or 0, channel, input_channel), (sizes[0], *channels), strict=True)
    if not all(-size <= index < size for index, size in limits):
        raise ValueError(
            f"There are {sizes[0]} output points of {channels[0]} channels, and {channels[1]} "
            "input channels, so point, channel or input_channel is out of range."
        )
    fields = {key: x[:, channel, :, input_channel] for key, x in fields.items()}
    point = int(np.nansum(fields["mean"] ** 2, 1).argmax()) if point is None else point
    row, outputs, inputs = {k: x[point] for k, x in fields.items()}, *map(_layout, sides)
    where = (
        f" at {outputs.label} = {_shown(outputs.x[point])}"
        if isinstance(outputs, Line)
        else f" at point {point}" * (sizes[0] > 1)
    )
    title = f"effect on {effects.outputs.labels.name or 'the output'}{where}"
    if inputs is None:
        names = list(map(str, effects.inputs.axes["parameter"]))
        return _bars(one_axes(ax), names, {f"mean and {prob:.0%} interval": row}, title)
    if isinstance(inputs, Maps):
        assert effects.inputs.domain is not None
        mean, lower, upper = (
            row[k].reshape(effects.inputs.domain.shape) for k in ("mean", "lower", "upper")
        )
        axes, size = inputs.axes(ax, 2), np.nanmax(np.abs(mean))
        inputs.draw(axes[:1], {title: mean}, "RdBu_r", (-size, size))
        inputs.draw(axes[1:], {f"half-width of the {prob:.0%} band": (upper - lower) / 2}, "magma")
        return axes
    if not isinstance(outputs, Line):
        return _band(one_axes(ax), inputs, row, title, prob)
    axes = row_of_axes(ax, 2, width=4.4)
    _surface(axes[0], inputs, outputs, fields, prob).axhline(outputs.x[point], color="k", lw=0.8)
    _band(axes[1], inputs, row, title, prob)
    return axes


def sensitivity(indices: xarray.Dataset, *, channel: int = 0, ax: Any = None) -> Any:
    """The overall Sobol indices, with their intervals.

    For outputs along one axis, a second axes has each parameter's total index at every point.

    Args:
        indices: What `Posterior.sensitivity` returned.
        channel: Which output channel to draw along the axis.

    Examples:
        >>> ino.plot.sensitivity(posterior.sensitivity())  # doctest: +SKIP
    """

    def fields(name: str, values: xarray.Dataset) -> dict[str, np.ndarray]:
        ends = {"mean": "", "lower": "_lower", "upper": "_upper"}
        return {key: values[name + suffix].values for key, suffix in ends.items()}

    names, dims = list(map(str, indices["parameter"].values)), indices["total_order"].dims[1:]
    along = indices.attrs.get("line")
    axes = row_of_axes(ax, 2, width=4.4) if along else [one_axes(ax)]
    overall = {
        label: fields(f"overall_{name}_order", indices)
        for name, label in (("first", "first order"), ("total", "total"))
    }
    title = f"overall Sobol index, with {indices.attrs['prob']:.0%} interval"
    _bars(axes[0], names, overall, title).set_xlim(-0.02, 1.02)
    if not along:
        return axes[0]
    line = indices.isel(dict.fromkeys(dims[1:], channel)).sortby(along)
    for k, name in enumerate(names):
        own = fields("total_order", line.isel(parameter=k))
        (curve,) = axes[1].plot(line[along], own["mean"], label=name)
        style: Any = {"color": curve.get_color(), "alpha": 0.3, "lw": 0}
        axes[1].fill_between(line[along], own["lower"], own["upper"], **style)
    axes[1].set(xlabel=along, ylabel="total index", ylim=(-0.02, 1.02))
    axes[1].legend(ncols=1 + len(names) // 6)
    return axes


def _layout(side: Side) -> Line | Maps | None:
    """None for scalars, and for outputs that cannot be drawn."""
    if side.domain is None or not side.domain.ndim:
        return None
    axes = {k: np.asarray(x) for k, x in list(side.axes.items())[: side.domain.ndim]}
    return layout_of(side.domain, axes) if side.domain.ndim <= 2 else None


def _shown(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _band(ax: "Axes", line: Line, row: dict[str, np.ndarray], title: str, prob: float) -> "Axes":
    x, row = line.arrange(line.x), {key: line.arrange(y) for key, y in row.items()}
    ax.axhline(0, color="0.6", lw=1)
    (curve,) = ax.plot(x, row["mean"], "-" if line.joined else "o", label="mean")
    style: dict[str, Any] = {"color": curve.get_color(), "alpha": 0.3, "label": f"{prob:.0%} band"}
    (ax.fill_between if line.joined else ax.vlines)(x, row["lower"], row["upper"], **style)
    ax.set(xlabel=f"the input's {line.label}", title=title)
    ax.legend()
    return ax


def _surface(
    ax: "Axes", inputs: Line, outputs: Line, fields: dict[str, np.ndarray], prob: float
) -> "Axes":
    rows, columns = (line.order[line.order >= 0] for line in (outputs, inputs))
    mean, lower, upper = (fields[k][rows][:, columns] for k in ("mean", "lower", "upper"))
    (x, y), size = (inputs.x[columns], outputs.x[rows]), np.nanmax(np.abs(mean))
    artist = ax.pcolormesh(x, y, mean, cmap="RdBu_r", vmin=-size, vmax=size, shading="nearest")
    ax.figure.colorbar(artist, ax=ax)
    # At most about 30 dots along each axis leave the colours visible.
    some = np.ix_(*(np.arange(0, count, -(-count // 30)) for count in mean.shape))
    i, j = np.nonzero(((lower <= 0) & (upper >= 0))[some])
    ax.scatter(x[some[1][0, j]], y[some[0][i, 0]], s=2, color="0.3", linewidths=0)
    ax.set(xlabel=f"the input's {inputs.label}", ylabel=f"the output's {outputs.label}")
    ax.set_title(f"effect; dotted where its {prob:.0%} band holds 0", fontsize="medium")
    return ax


def _bars(ax: "Axes", names: list[str], series: dict[str, dict], label: str) -> "Axes":
    """For each parameter, a point with an error bar from each of the `series`."""
    for k, (name, own) in enumerate(series.items()):
        bars = np.maximum([own["mean"] - own["lower"], own["upper"] - own["mean"]], 0)
        height = np.arange(len(names)) + 0.25 * (k - (len(series) - 1) / 2)
        ax.errorbar(own["mean"], height, xerr=bars, fmt="o", ms=4, capsize=2, label=name)
    ax.axvline(0, color="0.6", lw=1, zorder=0)
    ax.set_yticks(range(len(names)), [name.replace("$", r"\$") for name in names])
    ax.set(xlabel=label, ylim=(len(names) - 0.5, -0.5))
    ax.legend()
    return ax
