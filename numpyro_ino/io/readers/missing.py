"""Entries of a file that hold no data: those marked as missing, and those never written."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xarray

# What the netCDF library leaves in unwritten entries. Every value of a single byte is valid.
_DEFAULT_FILLS = {
    **dict.fromkeys(("f4", "f8"), 15 * 2.0**119),
    **{"i2": 1 - 2**15, "i4": 1 - 2**31, "i8": 2 - 2**63},
    **{"u2": 2**16 - 1, "u4": 2**32 - 1, "u8": 2**64 - 2},
}
# So many distinct values outside a valid range may be flags, and not data.
_FLAGS = 10


class Refusal(ValueError):
    """A reason not to read a file, whose message names the cause and the remedy."""


def decode(stored: np.ndarray, attributes: Mapping[str, Any], netcdf: bool) -> np.ndarray:
    """Unpack values by the CF conventions, with NaN where they are missing.

    xarray does all of it but the valid range and the default fill. Outside `netcdf`, an integer
    that equals that fill is data.
    """
    names = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
    encoding = {name: attributes[name] for name in names if name in attributes}
    floats = stored.dtype.kind == "f"
    if floats:  # 1e20 declared in float64 must match 1e20 stored in float32.
        for name in encoding.keys() & names[:2]:
            encoding[name] = np.asarray(encoding[name]).astype(stored.dtype)[()]
    values = _unpack(stored, encoding).astype(float)

    fill = _DEFAULT_FILLS.get(stored.dtype.str[1:])
    if fill and "_FillValue" not in encoding and (netcdf or floats):
        values[stored == fill] = np.nan
    limits, invalid = _limits(attributes), np.zeros(values.shape, bool)
    for limit, beyond in zip(limits, (np.less, np.greater), strict=True):
        if limit is not None:
            invalid |= beyond(*_comparable(stored, values, limit, encoding, beyond is np.greater))
    # Flags may be most of the entries, as on land, but they take few values.
    outside = len(np.unique(values[invalid]))
    if outside > _FLAGS and outside > _FLAGS * len(np.unique(values[~invalid])):
        raise Refusal(
            f"Nearly all of a variable's values, from {np.nanmin(values):g} to "
            f"{np.nanmax(values):g}, lie outside its valid range, {limits[0]} to {limits[1]}. That "
            "happens if it was unpacked or converted but kept its attributes. Correct or delete "
            "its `valid_range`, `valid_min` and `valid_max`."
        )
    values[invalid] = np.nan
    return values


def _limits(attributes: Mapping[str, Any]) -> list[np.ndarray | None]:
    """The lowest and the highest valid value. Some writers give them as text."""

    def numbers(name: str, count: int) -> list[np.ndarray | None]:
        found = list(np.ravel(attributes.get(name, [])))
        if found and isinstance(found[0], str | bytes):
            words = re.findall(r"-?\.?\d[\d.]*(?:[eE][-+]?\d+)?", " ".join(np.array(found, str)))
            found = [int(x) if x.lstrip("-").isdigit() else float(x) for x in words]
        return list(map(np.asarray, found)) if len(found) == count else [None] * count

    both = numbers("valid_range", 2)
    return numbers("valid_min", 1) + numbers("valid_max", 1) if both[0] is None else both


def _unpack(stored: np.ndarray, encoding: Mapping[str, Any]) -> np.ndarray:
    if not encoding:
        return stored
    # xarray warns if there are several fill values, and masks them all.
    with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):
        packed = xarray.Dataset({"values": ("entry", stored.ravel(), dict(encoding))})
        return xarray.decode_cf(packed)["values"].to_numpy().reshape(stored.shape)


def _comparable(
    stored: np.ndarray,
    values: np.ndarray,
    limit: np.ndarray,
    encoding: Mapping[str, Any],
    upper: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and one limit of their valid range, on the same scale."""
    if stored.dtype.kind == "f":
        return stored, limit.astype(stored.dtype)
    if limit.dtype.kind == "f":  # The type of the unpacked values marks a limit on those.
        rounding = np.abs(encoding.get("scale_factor", 0)) / 2
        return np.where(np.abs(values - limit) <= rounding, limit, values), limit
    sign = {name: encoding[name] for name in encoding.keys() & {"_Unsigned"}}
    alike = limit.dtype.itemsize == stored.dtype.itemsize
    if alike and stored.dtype.kind == "u":  # Limits from classic files are signed, as 0 to -2 is.
        return stored, limit.astype(stored.dtype) if upper else limit
    return _unpack(stored, sign), _unpack(limit, sign) if alike else limit


def is_written(dataset: h5py.Dataset, selection: Sequence[Sequence[int]]) -> bool:
    """Whether an HDF5 file stores all of `selection`, which lists positions on each axis.

    HDF5 itself gives a fill value, usually zero, for whatever it lacks.
    """
    if any(axis[-1] >= size for axis, size in zip(selection, dataset.shape, strict=True)):
        return False  # A netCDF variable may be shorter than its unlimited dimension.
    if dataset.is_virtual:
        return _is_mapped(dataset, selection)
    if dataset.chunks is None:
        return dataset.id.get_storage_size() >= dataset.nbytes
    stored: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(lambda chunk: stored.append(chunk.chunk_offset))
    corners = [
        {position - position % size for position in axis}
        for axis, size in zip(selection, dataset.chunks, strict=True)
    ]
    found = sum(all(map(set.__contains__, corners, corner)) for corner in stored)
    return found == math.prod(map(len, corners))


def _is_mapped(dataset: h5py.Dataset, selection: Sequence[Sequence[int]]) -> bool:
    """Whether the sources of a virtual dataset exist, are written, and cover the selection."""
    here, covered = Path(dataset.file.filename), 0
    for mapping in dataset.virtual_sources():
        box = _box(mapping.vspace, dataset.shape)
        wanted = math.prod(
            sum(position in side for position in axis)
            for axis, side in zip(selection, box, strict=True)
        )
        # HDF5 looks beside the file, and then in the working directory.
        name = here.name if mapping.file_name == "." else mapping.file_name
        places = (here.parent / name, Path(name), here.parent / Path(name).name)
        if wanted and (place := next(filter(Path.is_file, places), None)):
            with h5py.File(place, "r") as file:
                source = file.get(mapping.dset_name)
                if source is not None and is_written(source, _box(mapping.src_space, source.shape)):
                    covered += wanted
    return covered >= math.prod(map(len, selection))


def _box(space: h5py.h5s.SpaceID, shape: tuple[int, ...]) -> list[range]:
    """Return the positions on each axis of the smallest box round a mapping's entries."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return list(map(range, shape))
    return [range(first, last + 1) for first, last in zip(*space.get_select_bounds(), strict=True)]
