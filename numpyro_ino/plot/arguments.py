"""The arguments that the plots share: the true outputs, and the axes to draw on."""

from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from numpyro_ino.distributions import Prediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def as_truth(
    prediction: Prediction, truth: ArrayLike, *other_shapes: tuple[int, ...]
) -> np.ndarray:
    """`truth` as an array of the prediction's shape, or of one of the `other_shapes`."""
    values = np.asarray(prediction.as_outputs("truth", truth))
    if values.shape not in (prediction.shape(), *other_shapes):
        raise ValueError(
            f"truth has shape {values.shape}, but the prediction has {prediction.shape()}. Pass "
            "the outputs for the inputs that were predicted."
        )
    return values


def one_axes(ax: "Axes | None") -> "Axes":
    """`ax`, or if that is None the axes of a new figure."""
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(6, 3.6), layout="constrained")[1] if ax is None else ax


def row_of_axes(axes: Any, count: int, in_space: bool = False, width: float = 3.3) -> np.ndarray:
    """`count` axes, which are new if `axes` is None, and three-dimensional if `in_space`."""
    from matplotlib import pyplot

    if axes is None:
        axes = pyplot.subplots(
            1,
            count,
            figsize=(4.0 * count, 3.3) if in_space else (width * count, 0.8 * width + 0.26),
            layout="constrained",
            subplot_kw={"projection": "3d" if in_space else None},
        )[1]
    if np.size(axes) != count:
        raise ValueError(f"This plot needs {count} axes, but ax has {np.size(axes)}.")
    if in_space and any(ax.name != "3d" for ax in np.ravel(axes)):
        raise ValueError(
            "This mesh is not flat, and needs three-dimensional axes. Leave ax out, or make it "
            f'with pyplot.subplots(1, {count}, subplot_kw={{"projection": "3d"}}).'
        )
    return np.ravel(axes)
