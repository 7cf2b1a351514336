"""The labels along one dimension: as positions on an axis, and matched with other labels."""

import re
from typing import Any

import numpy as np
import pandas
import xarray

from numpyro_ino.domains.coordinates import POSITION_TOLERANCE, unevenness

_LONGITUDE_NAMES = r"(.*_)?x?lon(g|s|gitudes?)?(_.*)?"
_SECONDS_PER_DAY = 86_400
# How the type of a stored date starts, before its calendar, if it is one of cftime's.
_CFTIME = "cftime:"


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


def grid_order(labels: Any, name: str) -> tuple[int, ...]:
    """The index that lays these labels out along a grid's axis; empty if they already are.

    They are if they ascend or descend, or if they go round a cycle, as the months from October to
    September do. Labels that are not evenly spaced once sorted are names, and keep their order.
    """
    numbers = as_numbers(labels, parse_text=True)
    if numbers is None or not np.isfinite(numbers).all() or len(set(numbers)) < len(numbers):
        return ()
    order, positions = axis_positions(numbers if as_numbers(labels) is None else labels, name)
    if len(order) < 3 or unevenness(positions) > POSITION_TOLERANCE:
        return ()
    is_region = is_longitude(labels, name) and np.ptp(positions) * (1 + 2 / len(order)) < 360
    steps = np.diff(order) if is_region else (np.diff(order) + 1) % len(order) - 1
    return () if set(steps) in ({1}, {-1}) else tuple(order.tolist())


def direction(labels: pandas.Index) -> float:
    """1 if most labels ascend from one to the next, -1 if most descend, and 0 for text."""
    numbers = as_numbers(labels)
    return 0 if numbers is None else float(np.sign(np.sign(np.diff(numbers)).sum()))


def matching_order(given: Any, wanted: Any, longitude: bool = False) -> np.ndarray | None:
    """The index that puts the labels `given` in the order of those `wanted`; None if they differ.

    Numbers may be rounded, or be text, as a CSV file's header is. Longitudes may differ by 360.
    """
    if len(given) != len(wanted):
        return None
    given, wanted = as_index(given), as_index(wanted)
    new, old = (as_numbers(x, parse_text=True) for x in (given, wanted))
    if new is None or old is None:
        new, old = (np.array([str(label) for label in x]) for x in (given, wanted))
    if np.array_equal(new, old):
        return np.arange(len(old))
    if len(distinct := np.unique(old)) < len(old):
        return None
    ranks = np.argsort(np.argsort(old))
    if old.dtype.kind == "U":
        order = np.argsort(new)[ranks]
        return order if np.array_equal(new[order], old) else None
    slack = POSITION_TOLERANCE * np.diff(distinct).min() if len(old) > 1 else 1e-6 * abs(old[0])
    for numbers in (new, (new - distinct[0] + slack) % 360 + distinct[0] - slack)[: 1 + longitude]:
        order = np.argsort(numbers)[ranks]
        if np.all(np.abs(numbers[order] - old) <= slack):
            return order
    return None


def resampled(labels: pandas.Index, name: str, old: np.ndarray, new: np.ndarray) -> pandas.Index:
    """The labels at a grid's coordinates `new`, given those at `old`. They may descend."""
    if np.array_equal(old, new):
        return labels
    if len(labels) < 2 or (numbers := as_numbers(labels)) is None:
        return pandas.Index(new)
    shares = (new - old[0]) / (old[-1] - old[0])
    if labels.dtype.kind not in "iuf":
        return as_index([labels[0] + (labels[-1] - labels[0]) * share for share in shares])
    numbers = np.unwrap(numbers, period=360) if is_longitude(labels, name) else numbers
    span = numbers[-1] - numbers[0]
    # Without the rounding of the grid's own coordinates, 15 stays 15.
    return pandas.Index(np.round(numbers[0] + span * shares, 12 - int(np.log10(abs(span) or 1))))


def drawable(labels: Any, name: str) -> pandas.Index:
    """An axis's labels for a plot: ordinary local dates, or longitudes that do not wrap round."""
    index = as_index(labels)
    if isinstance(index, xarray.CFTimeIndex):
        months = np.array(12 * (index.year - 1970) + index.month - 1, "datetime64[M]")
        lengths = ((months + np.timedelta64(1, "M")).astype("datetime64[D]") - months).astype(int)
        seconds = (index.day - 1) * _SECONDS_PER_DAY + 3600 * index.hour + 60 * index.minute
        squeezed = (seconds + index.second) * np.minimum(lengths / index.days_in_month, 1)
        return pandas.Index(months + squeezed.astype("timedelta64[s]"))
    if isinstance(index, pandas.DatetimeIndex):
        return index.tz_localize(None)
    wraps = index.dtype.kind in "iuf" and is_longitude(labels, name)
    return pandas.Index(np.unwrap(index, period=360)) if wraps else index


def stored(labels: pandas.Index) -> tuple[tuple, str]:
    """Labels as numbers or text, which a file can hold, and the type that `restored` gives them."""
    index = as_index(labels)
    if isinstance(index, xarray.CFTimeIndex):
        return tuple(index.asi8.tolist()), _CFTIME + index.calendar
    if isinstance(index, pandas.DatetimeIndex) and index.tz is not None:
        return tuple(map(str, index.tz_convert(None).values)), str(index.dtype)
    values = np.asarray(index)
    if values.dtype.kind in "iufm":
        numbers = values.astype(int) if values.dtype.kind == "m" else values
        return tuple(numbers.tolist()), values.dtype.str
    return tuple(map(str, values)), values.dtype.str if values.dtype.kind == "M" else "O"


def restored(values: tuple, dtype: str) -> pandas.Index:
    """The inverse of `stored`."""
    if dtype.startswith(_CFTIME):
        import cftime

        calendar = dtype.removeprefix(_CFTIME)
        return xarray.CFTimeIndex(cftime.num2date(values, "microseconds since 1970-1-1", calendar))
    if dtype.startswith("datetime64"):
        return pandas.DatetimeIndex(values, tz="UTC").astype(dtype)
    return pandas.Index(np.array(values, dtype))


def as_index(labels: Any) -> pandas.Index:
    """Labels as a pandas index. A period, such as a month, becomes the date of its start."""
    index = labels.to_index() if isinstance(labels, xarray.DataArray) else labels
    index = index if isinstance(index, pandas.Index) else pandas.Index(index)
    if isinstance(index, pandas.PeriodIndex):
        return index.to_timestamp()
    if index.inferred_type in ("date", "datetime"):
        return pandas.DatetimeIndex(index)
    if index.dtype == object:  # xarray recognises cftime's dates.
        return xarray.IndexVariable("labels", index).to_index().set_names(index.names)
    return index


def preview(labels: Any) -> str:
    """A few labels, for a message."""
    texts = [f"{x:.6g}" if isinstance(x, float) else str(x) for x in labels]
    return f"[{', '.join(texts if len(texts) <= 6 else [*texts[:4], '...', texts[-1]])}]"


def as_numbers(labels: Any, parse_text: bool = False) -> np.ndarray | None:
    """Labels as floats, with dates as days since 1970; or None if they are text or the like."""
    index = as_index(labels)
    if isinstance(index, xarray.CFTimeIndex):
        return index.asi8 / (1e6 * _SECONDS_PER_DAY)
    if parse_text and index.inferred_type == "string":
        numbers = np.asarray(pandas.to_numeric(index, errors="coerce"), float)
        return None if np.isnan(numbers).any() else numbers
    if isinstance(index, pandas.DatetimeIndex) and index.tz is not None:
        index = index.tz_convert(None)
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
