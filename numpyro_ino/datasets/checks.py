"""Checks of the arguments that the simulators share."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

Numbers = float | Sequence[float] | np.ndarray


def check_positives(name: str, value: Numbers) -> np.ndarray:
    """Return one positive number, or a sequence of them, as an array."""
    try:
        array = np.asarray(value, dtype=float)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if array.ndim > 1 or array.size == 0 or not np.all(np.isfinite(array) & (array > 0)):
        raise ValueError(f"`{name}` must be positive and finite, not {value!r}.")
    return array


def check_positive(name: str, value: float) -> float:
    array = check_positives(name, value)
    if array.ndim:
        raise ValueError(f"`{name}` must be one number, not {value!r}.")
    return float(array)


def check_times(time: Numbers) -> Float[np.ndarray, " times"]:
    times = np.atleast_1d(check_positives("time", time))
    if np.any(np.diff(times) <= 0):
        raise ValueError(f"`time` must increase, not {time!r}. Sort it and remove repeats.")
    return times
