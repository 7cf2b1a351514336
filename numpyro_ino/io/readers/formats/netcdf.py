"""netCDF-4 and classic netCDF files, read by xarray."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import xarray as xr

from numpyro_ino.io.readers.arrays import DataFile, Index, Refusal, StoredArray, positions
from numpyro_ino.io.readers.formats.packing import unpack


def is_netcdf4(hdf5: DataFile) -> bool:
    if "_NCProperties" in hdf5.groups[""]:
        return True
    top = [hdf5.arrays[name] for name in hdf5.arrays if "/" not in name]
    return any("_Netcdf4Dimid" in array.attributes for array in top)


def describe_classic(path: Path, stack: ExitStack) -> DataFile:
    dataset = stack.enter_context(xr.open_dataset(path, engine="scipy", decode_cf=False))
    arrays = {str(name): _stored(path, variable) for name, variable in dataset.variables.items()}
    return DataFile(path, "netcdf", arrays)


def describe_netcdf4(hdf5: DataFile, stack: ExitStack) -> DataFile:
    """List the variables of every group. The file as plain HDF5 tells what was never written."""
    arrays = {}
    for group in hdf5.groups:
        dataset = xr.open_dataset(
            hdf5.path, group=group or None, engine="h5netcdf", decode_cf=False, phony_dims="sort"
        )
        for key, variable in stack.enter_context(dataset).variables.items():
            name = f"{group}/{key}".lstrip("/")
            arrays[name] = _stored(hdf5.path, variable)
            # With a declared fill value, what was never written is missing, and reads as NaN.
            if "_FillValue" not in variable.attrs and name in hdf5.arrays:
                arrays[name] = _checked(arrays[name], hdf5.arrays[name], name)
    return DataFile(hdf5.path, "netcdf", arrays)


def _stored(path: Path, variable: xr.Variable) -> StoredArray:
    def fetch(index: Index) -> np.ndarray:
        return unpack(variable[index].to_numpy(), variable.attrs)

    return StoredArray(
        path,
        variable.shape,
        variable.dtype,
        fetch,
        attributes=variable.attrs,
        dimensions=tuple(map(str, variable.dims)),
    )


def _checked(array: StoredArray, dataset: StoredArray, name: str) -> StoredArray:
    def check(index: Index) -> None:
        # A variable may be shorter than an unlimited dimension that it shares with others.
        last = [positions(size, part)[-1] for size, part in zip(array.shape, index, strict=True)]
        if any(position >= size for position, size in zip(last, dataset.shape, strict=True)):
            raise Refusal(
                f"{array.path} is incomplete: the end of {name!r} was never written. "
                "Lower `count`, choose earlier `times`, or write the file again."
            )
        dataset.check(index)

    if dataset.blank is not None:
        blank = unpack(np.array([dataset.blank], dataset.dtype), array.attributes)
        array = replace(array, blank=float(blank[0]), chunks=dataset.chunks)
    return replace(array, check=check)
