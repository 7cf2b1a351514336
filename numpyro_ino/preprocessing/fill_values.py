"""The numbers that simulators, loggers and file formats write in place of a missing value."""

from typing import Any

import numpy as np

from numpyro_ino.precision import array_module

_EITHER_SIGN = (
    *(999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 99999.9, 999999, 9999999),
    *(32767, 2**31 - 1, 1e20, 1e30, 1e34, 1e35, 1e36, 9.969e36, 1e37, 1e38, 3.4028e38),
)
_NEGATIVE = (99, 99.9, 99.99, 7777, 8888, 32768)
_FILL_VALUES = np.array([65535, *_EITHER_SIGN, *np.negative(_EITHER_SIGN + _NEGATIVE)])
# Any other value is a fill value if it recurs exactly, and is this many times as large as the rest.
_FAR = 1000


def fill_values_far_from(values: np.ndarray) -> np.ndarray:
    """Which fill values cannot be data like `values` `(..., channels)`, in which NaN is skipped.

    Those lie outside the range of a channel's values, by more than half of that range. Beside
    one other value, as in a mask of 0 and 65535, only a negative one does.

    Returns:
        `(fill values, channels)`, with NaN in place of those that could be data.
    """
    rows = values.reshape(-1, values.shape[-1])
    low, high, fills = np.fmin.reduce(rows), np.fmax.reduce(rows), _FILL_VALUES[:, None]
    far = (np.maximum(low - fills, fills - high) > (high - low) / 2) & ((high > low) | (fills < 0))
    return np.where(far, fills, np.nan)


def holds(values: Any, fills: np.ndarray) -> Any:
    """Where `values` `(..., channels)` are one of the `fills` from `fill_values_far_from`."""
    # float32 rounds them, and the largest are often printed to four digits. But 99999 is not 1e5.
    slack = np.abs(fills) * np.where(np.abs(fills) < 1e10, np.finfo(np.float32).eps / 2, 1e-4)
    if array_module(values) is not np:
        return (abs(values[..., None, :] - fills) <= slack).any(-2)
    found, large = np.zeros(values.shape, bool), np.abs(values) >= min(_NEGATIVE)
    candidates, channels = values[large], np.nonzero(large)[-1] % fills.shape[1]
    hits = np.zeros(len(candidates), bool)
    for fill, within in zip(fills, slack, strict=True):
        hits |= np.abs(candidates - fill[channels]) <= within[channels]
    found[large] = hits
    return found


def find_fill_values(values: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
    """Where `values` `(n, ..., channels)` hold a common fill value that is far from the rest.

    Args:
        known: Further functions, whose values are all real.
    """
    if not (suspect := holds(values, _FILL_VALUES[:, None])).any():
        return suspect
    rest = np.where(suspect, np.nan, values)
    return holds(values, fill_values_far_from(rest if known is None else np.r_[known, rest]))


def find_sentinels(values: np.ndarray, signs: tuple[int, ...]) -> np.ndarray:
    """Where a channel holds its least (-1) or greatest (1) value, if that recurs very far out."""
    found, every = np.zeros(values.shape, bool), tuple(range(values.ndim - 1))
    for signed in (sign * values for sign in signs):
        extreme = np.fmax.reduce(signed, every)
        rest = np.where(marked := signed == extreme, np.nan, signed)
        low, high = np.fmin.reduce(rest, every), np.fmax.reduce(rest, every)
        far = (extreme > _FAR * np.maximum(np.abs(low), np.abs(high))) & (high > low)
        found |= marked & far & (marked.sum(every) > 1)
    return found
