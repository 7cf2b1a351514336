"""The labels along one dimension: as positions on an axis, and matched with other labels."""

import re
from typing import Any

import numpy as np
import pandas
import xarray

from numpyro_ino.domains.coordinates import POSITION_TOLERANCE

_LONGITUDE_NAMES = r"(.*_)?x?lon(g|s|gitudes?)?(_.*)?"
_SECONDS_PER_DAY = 86_400


def axis_positions(labels: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Place the labels of the dimension `name` on a line.

    Dates and durations are measured in days, and months count as equally long. Longitudes run
    eastwards from the region's western edge, across the dateline if need be.

    Returns:
        The index that sorts the labels along the line, and their positions in that order.

    Examples:
        >>> axis_positions([-180, -170, 160, 170], "lon")
        (array([2, 3, 0, 1]), array([160., 170., 180., 190.]))
    """
    if (positions := as_numbers(labels)) is None or not np.isfinite(positions).all():
        raise ValueError(
            f"The coordinates of {name!r} must all be numbers, dates or durations to form an axis. "
            "Assign such coordinates."
        )
    if is_longitude(labels, name):
        positions = _unwrapped(positions)
    order = np.argsort(positions, kind="stable")
    positions = positions[order]
    if (repeated := np.diff(positions) == 0).any():
        label = np.asarray(labels)[order][repeated.argmax()]
        raise ValueError(f"The coordinates of {name!r} hold {label} twice. Drop one of the two.")
    if _is_monthly(as_index(labels)[order]):
        positions = np.linspace(positions[0], positions[-1], len(positions))
    return order, positions


def as_index(labels: Any) -> pandas.Index:
    """Labels as a pandas index. Dates with a time zone are moved to UTC, and lose it."""
    index = labels.to_index() if isinstance(labels, xarray.DataArray) else labels
    if not isinstance(index, pandas.Index):
        index = xarray.IndexVariable("labels", np.asarray(index)).to_index()
    if isinstance(index, pandas.PeriodIndex):
        index = index.to_timestamp()
    zoned = isinstance(index, pandas.DatetimeIndex) and index.tz is not None
    return index.tz_convert(None) if zoned else index


def as_numbers(labels: Any) -> np.ndarray | None:
    """Labels as floats, with dates as days since 1970; or None if they are text or the like."""
    index = as_index(labels)
    if isinstance(index, xarray.CFTimeIndex):
        return index.asi8 / (1e6 * _SECONDS_PER_DAY)
    if index.inferred_type in ("date", "datetime"):
        index = pandas.to_datetime(index, utc=True).tz_convert(None)
    if index.dtype.kind in "Mm":
        since = index.values - np.datetime64(0, "D") if index.dtype.kind == "M" else index.values
        return since / np.timedelta64(1, "D")
    return index.to_numpy(float, na_value=np.nan) if index.dtype.kind in "iuf" else None


def is_longitude(labels: Any, name: str) -> bool:
    """Whether the dimension's name, or its units, say that its labels repeat after 360."""
    units = str(getattr(labels, "attrs", {}).get("units", ""))
    named = re.fullmatch(_LONGITUDE_NAMES, name, re.IGNORECASE)
    return bool(named or re.fullmatch("degrees?_?E(ast)?", units, re.IGNORECASE))


def _unwrapped(longitudes: np.ndarray) -> np.ndarray:
    """Longitudes that ascend from the far side of the widest gap between them."""
    ascending = np.sort(longitudes)
    steps, round_the_back = np.diff(ascending), 360 - np.ptp(ascending)
    if len(steps) and 0 < (1 + 2 * POSITION_TOLERANCE) * round_the_back < steps.max():
        return np.where(longitudes <= ascending[steps.argmax()], longitudes + 360, longitudes)
    return longitudes


def _is_monthly(index: Any) -> bool:
    """Whether ascending labels are dates that lie the same number of months apart."""
    if not isinstance(index, pandas.DatetimeIndex | xarray.CFTimeIndex):
        return False
    steps = np.diff(12 * np.asarray(index.year) + np.asarray(index.month))
    return len(set(steps)) == 1 and steps[0] > 0 and np.ptp(np.asarray(index.day)) <= 3
