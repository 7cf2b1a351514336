"""The numbers that simulators, loggers and file formats write in place of a missing value."""

from typing import Any

import numpy as np

from numpyro_ino.precision import array_module

_NINES = (999, 999.9, 9999, 99999, 999999, 9999999)
_LIMITS = (32767, 65535, 2**31, 1e20, 1e30, 1e34, 1e35, 1e36, 9.96921e36, 1e37, 1e38, 3.40282e38)
_FILL_VALUES = np.array([-99, -99.9, -99.99, *(s * x for x in _NINES + _LIMITS for s in (1, -1))])
# They are recognised to this relative precision, which takes in -9999.9 and -32768.
_PRECISION = 1e-4


def fill_values_far_from(values: np.ndarray) -> np.ndarray:
    """Which fill values cannot be data like `values` `(..., channels)`, in which NaN is skipped.

    Those lie outside the range of a channel's values, by more than half of that range.

    Returns:
        `(fill values, channels)`, with NaN in place of those that could be data.
    """
    rows = values.reshape(-1, values.shape[-1])
    low, high, fills = np.fmin.reduce(rows), np.fmax.reduce(rows), _FILL_VALUES[:, None]
    far = (np.maximum(low - fills, fills - high) > (high - low) / 2) & (high > low)
    return np.where(far, fills, np.nan)


def holds(values: Any, fills: np.ndarray) -> Any:
    """Where `values` `(..., channels)` are one of the `fills` from `fill_values_far_from`."""
    if array_module(values) is not np:
        return (abs(values[..., None, :] - fills) <= _PRECISION * np.abs(fills)).any(-2)
    found, large = np.zeros(values.shape, bool), np.abs(values) > 98
    candidates, channels = values[large], np.nonzero(large)[-1]
    hits = np.zeros(len(candidates), bool)
    for fill in np.broadcast_to(fills, (len(fills), values.shape[-1])):
        hits |= np.abs(candidates - fill[channels]) <= _PRECISION * np.abs(fill[channels])
    found[large] = hits
    return found


def find_fill_values(values: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
    """Where `values` `(n, ..., channels)` hold a fill value that is far from the rest.

    Args:
        known: Further functions, whose values are all real.
    """
    if not (suspect := holds(values, _FILL_VALUES[:, None])).any():
        return suspect
    rest = np.where(suspect, np.nan, values)
    return holds(values, fill_values_far_from(rest if known is None else np.r_[known, rest]))
