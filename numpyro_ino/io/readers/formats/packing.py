"""Fill values and packed integers, as the CF conventions of netCDF declare them."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

_MISSING = ("_FillValue", "missing_value")
_SCALING = ("scale_factor", "add_offset", "_Unsigned")
# What the netCDF library leaves in unwritten floats, if a variable declares nothing else.
_DEFAULT_FILL = 9.969209968386869e36


def unpack(values: np.ndarray, attributes: Mapping[str, Any]) -> np.ndarray:
    """Return the values that the stored ones stand for, with NaN where they are missing."""
    encoding = {name: attributes[name] for name in _MISSING + _SCALING if name in attributes}
    if values.dtype.kind == "f":
        if values.dtype.itemsize >= 4:
            values = np.where(values == _DEFAULT_FILL, np.nan, values)
        # 1e20 declared in float64 must match 1e20 stored in float32.
        for name in encoding.keys() & _MISSING:
            encoding[name] = np.asarray(encoding[name]).astype(values.dtype)[()]
    if not encoding:
        return values
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xr.SerializationWarning)  # That there are several fills.
        packed = xr.Dataset({"values": ("entry", values.ravel(), encoding)})
        return xr.decode_cf(packed)["values"].to_numpy().reshape(values.shape)
