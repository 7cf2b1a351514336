"""Recognise a uniform axis in a vector of coordinates."""

import numpy as np
from numpy.typing import ArrayLike

from numpyro_ino.domains.axis import Axis

# A point may lie this share of a step from its place, as months and Gaussian latitudes do.
POSITION_TOLERANCE = 0.1


def axis_from_coordinates(coordinates: ArrayLike, boundary: str, points: str | None) -> Axis:
    x = np.asarray(coordinates, dtype=float)
    if x.ndim != 1 or x.size < 2 or not np.isfinite(x).all():
        raise ValueError(
            "Each axis needs a vector of at least two finite coordinates, but one has shape "
            f"{x.shape}. Pass the axes apart, as from_coordinates(x, y), and not a meshgrid."
        )
    steps = np.diff(x)
    if (steps <= 0).any():
        raise ValueError("Coordinates must increase. Sort them, and the functions' values alike.")
    step = (x[-1] - x[0]) / (x.size - 1)
    if unevenness(x) > POSITION_TOLERANCE:
        raise ValueError(
            f"The coordinates are not evenly spaced: their steps run from {steps.min():.6g} to "
            f"{steps.max():.6g}. For an uneven axis, use Mesh(x) in place of the grid. Resample a "
            "record in time instead, with NaN where a sample is missing."
        )
    # Files hold coordinates in float32 or to a few decimals, whatever type they arrive in.
    rounding = 4 * float(np.finfo(np.float32).eps) * np.abs(x).max()
    if points is None:
        centred = abs(x[0] - step / 2) <= np.clip(rounding, 1e-3 * step, POSITION_TOLERANCE * step)
        points = "center" if centred else "left" if boundary == "periodic" else "both"
    length = step * (x.size - (points == "both"))
    origin = x[0] - step / 2 * (points == "center")
    exact = 16 * float(np.finfo(float).eps) * np.abs(x).max()
    if x.size > 2 and step * unevenness(x) <= exact and (x != x.astype(np.float32)).any():
        rounding = exact  # they never were in float32
    slack = min(rounding, 0.01 * step)
    return Axis(x.size, _tidy(length, slack), _tidy(origin, slack), boundary, points)


def unevenness(x: np.ndarray) -> float:
    """How far, in steps, any of the ascending coordinates `x` lies from an even axis."""
    step = (x[-1] - x[0]) / (x.size - 1)
    return float(np.abs(x - x[0] - step * np.arange(x.size)).max() / step)


def _tidy(value: float, rounding: float) -> float:
    """Undo rounding where it hides a short decimal or a multiple of π: 0.99999994 is 1."""
    if abs(value) <= rounding:
        return 0.0
    neat = [float(f"{value:.3g}"), float(round(value))]
    if abs(value) < 1000:  # every large number is within rounding of some multiple of π
        neat.append(round(value / np.pi) * np.pi)
    nearest = min(neat, key=lambda candidate: abs(candidate - value))
    return nearest if abs(nearest - value) <= rounding else float(value)
