"""Signals in time as people hold them: one record, in a Series, a table or a DataArray."""

from typing import Any

import numpy as np
import pandas
import xarray

from numpyro_ino.labels.dimensions import Labels, dimension_names
from numpyro_ino.labels.runs import labels_along


def as_one_run(values: Any, time: str | None = None) -> Any:
    """One record, whose first axis is time, with an axis of runs before that."""
    if isinstance(values, pandas.Series | pandas.DataFrame):
        dims = [time or values.index.name or "time", "channel"][: values.ndim]
        labels = dict(zip(dims, (x.rename(None) for x in values.axes), strict=True))
        numbers = values.to_numpy(float, na_value=np.nan)
        values = xarray.DataArray(numbers, labels, dims, values.name if values.ndim == 1 else None)
    if isinstance(values, xarray.DataArray):
        return values.expand_dims("function")
    return values if values is None else np.expand_dims(values, 0)


def like_training(values: Any, labels: Labels) -> Any:
    """A Series or a table as one labelled function, if the training record had such `labels`."""
    if not isinstance(values, pandas.Series | pandas.DataFrame) or labels.table or not labels.dims:
        return values
    array = as_one_run(values, labels.dims[0])[0]
    if array.ndim < len(labels.dims):
        array = array.expand_dims("channel", -1)
    return array.rename(dict(zip(array.dims, labels.dims, strict=False)))


def time_labels(values: Any, labels: Labels) -> pandas.Index | None:
    """The times that new `values` bring, if the training data had any."""
    if labels.table or not (labels.dims and labels.coordinates[0]):
        return None
    return (
        labels_along(values, labels.dims[0]) if labels.dims[0] in dimension_names(values) else None
    )
