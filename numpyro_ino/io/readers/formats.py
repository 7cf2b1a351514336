"""Open a file with the library that its suffix names, and list its arrays of real numbers."""

import math
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil
import scipy.io
import xarray

from numpyro_ino.io.readers.missing import Refusal, decode, is_written
from numpyro_ino.memory import host_limit

# The increasing positions to read on each axis. At most one axis has a list.
Selection = Sequence[range | list[int]]


@dataclass(frozen=True)
class StoredArray:
    """An array of real numbers in a file.

    Attributes:
        fetch: Reads a selection, with NaN where values are missing.
        dimensions: The names of the axes, in netCDF.
        blank, chunks: In HDF5, the value of unwritten entries, and the shape of the blocks within
            which `fetch` cannot find them: a block is stored whole once any of it is written.
    """

    shape: tuple[int, ...]
    fetch: Callable[[Selection], np.ndarray]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    dimensions: tuple[str, ...] = ()
    blank: float = np.nan
    chunks: tuple[int, ...] = ()


@dataclass(frozen=True)
class DataFile:
    """An open file.

    Attributes:
        get: Gives the array of a name such as `"group/name"`, or None if it has no real numbers.
        names: Lists the names.
        hdf5: The root group, in an HDF5 file.
    """

    path: Path
    format: str
    get: Callable[[str], StoredArray | None]
    names: Callable[[], Iterable[str]]
    hdf5: h5py.File | None = None

    def __getitem__(self, name: str) -> StoredArray:
        if (array := self.get(name)) is None:
            raise self.refusal(
                f"It has no array of real numbers named {name!r}. Links must lead to one, and "
                "pickled objects are never loaded. Name another with `inputs=` or `outputs=`."
            )
        return array

    def fetch(self, array: StoredArray, selection: Selection) -> np.ndarray:
        """Read a selection, if there is room for it as stored, decoded and rearranged."""
        needed = 24 * math.prod(map(len, selection))
        _check_memory(self.path, needed, "Lower `count`, raise `stride` or name fewer `times`.")
        with _reporting_damage(self.path):
            return array.fetch(selection)

    def arrays(self) -> Iterator[tuple[str, StoredArray]]:
        return ((name, array) for name in self.names() if (array := self.get(name)))

    def refusal(self, reason: str) -> Refusal:
        """Return an error that gives `reason`, and then lists the first arrays."""
        held = ", ".join(
            f"{name!r} {dict(zip(a.dimensions, a.shape, strict=False)) or a.shape}"
            for name, a in islice(self.arrays(), 30)
        )
        return Refusal(f"Cannot read {self.path}. {reason} It holds {held or 'no arrays'}.")


@contextmanager
def open_file(path: Path) -> Iterator[DataFile]:
    path.open("rb").close()  # The system's own error, for a file that is absent or forbidden.
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(
            f"The suffix of {path} must name its format: {', '.join(_FORMATS)}. Rename the file, "
            "or save the data with numpy.savez(path, x=inputs, y=outputs)."
        )
    with ExitStack() as stack:
        guard = _reporting_damage(path)
        file = guard(_FORMATS[path.suffix.lower()])(path, stack)
        yield replace(file, get=cache(guard(file.get)), names=guard(file.names))


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    """Turn whatever a library raises on a damaged file into an error that names the file."""
    try:
        yield
    except (Refusal, MemoryError, ImportError):
        raise
    except Exception as error:
        raise Refusal(
            f"{path} is damaged, incomplete, or not a {path.suffix} file ({error}). Download or "
            "write it again, or give it the suffix of its format."
        ) from error


def _check_memory(path: Path, needed: float, remedy: str) -> None:
    if needed > min(psutil.virtual_memory().available, host_limit()):
        raise MemoryError(
            f"Reading {path} needs {needed / 1e9:.3g} GB, more than is free. {remedy}"
        )


_LOADED_WHOLE = "Its arrays can only be loaded whole. Save them as HDF5, which is read in slices."


def _index(selection: Selection) -> tuple[slice | list[int], ...]:
    return tuple(slice(s.start, s.stop, s.step) if isinstance(s, range) else s for s in selection)


def _is_real(array: Any) -> bool:
    return array.dtype.kind in "biuf" and bool(array.size)


def _in_memory(array: object) -> StoredArray | None:
    if isinstance(array, np.ndarray) and _is_real(array):
        return StoredArray(array.shape, lambda selection: array[_index(selection)])
    return None


def _written_only(array: StoredArray, dataset: h5py.Dataset) -> StoredArray:
    """Return `array`, refusing to read the entries that `dataset` has no storage for."""

    def fetch(selection: Selection) -> np.ndarray:
        if not is_written(dataset, selection):
            lost = ", or its source file is missing" if dataset.is_virtual else ""
            raise Refusal(
                f"{dataset.file.filename} is incomplete: part of {dataset.name!r} was never "
                f"written{lost}. Lower `count`, choose earlier `times`, or write the file again."
            )
        return array.fetch(selection)

    blank = decode(np.array([dataset.fillvalue], dataset.dtype), array.attributes, netcdf=False)
    return replace(array, fetch=fetch, blank=blank[0], chunks=dataset.chunks or dataset.shape)


def _hdf5(path: Path, stack: ExitStack) -> DataFile:
    root = stack.enter_context(h5py.File(path, "r"))

    def get(name: str) -> StoredArray | None:
        dataset = root.get(name)
        if not (isinstance(dataset, h5py.Dataset) and _is_real(dataset)):
            return None

        def fetch(selection: Selection) -> np.ndarray:
            return decode(np.asarray(dataset[_index(selection)]), dataset.attrs, netcdf=False)

        return _written_only(StoredArray(dataset.shape, fetch, dataset.attrs), dataset)

    def names() -> list[str]:
        found: list[str] = []
        root.visit_links(found.append)
        return found

    return DataFile(path, "hdf5", get, names, root)


def _netcdf(path: Path, stack: ExitStack) -> DataFile:
    if stack.enter_context(path.open("rb")).read(4) == b"CDF\x05":
        raise Refusal(f"{path} is netCDF's CDF-5. Convert it with `nccopy -k netCDF-4`.")
    # The netCDF4 engine would read the lost end of a truncated classic file as zeros.
    root = stack.enter_context(h5py.File(path, "r")) if h5py.is_hdf5(path) else None
    engine: dict[str, Any] = (
        {"engine": "h5netcdf", "phony_dims": "sort"} if root else {"engine": "scipy"}
    )
    groups, variables = [""], {}
    if root:
        root.visititems(lambda name, item: groups.extend([name] * isinstance(item, h5py.Group)))
    for group in groups:
        dataset = xarray.open_dataset(path, group=group or None, decode_cf=False, **engine)
        for key, variable in stack.enter_context(dataset).variables.items():
            variables[f"{group}/{key}".lstrip("/")] = variable

    def get(name: str) -> StoredArray | None:
        if name not in variables or not _is_real(variable := variables[name]):
            return None
        if variable.dims == (Path(name).name,):  # Coordinates have no gaps, whatever their range.
            variable.attrs = {k: v for k, v in variable.attrs.items() if "valid_" not in k}

        def fetch(selection: Selection) -> np.ndarray:
            return decode(variable[_index(selection)].to_numpy(), variable.attrs, netcdf=True)

        array = StoredArray(variable.shape, fetch, variable.attrs, tuple(map(str, variable.dims)))
        if not root:
            return array
        # A variable that bears the name of another dimension is stored under a prefix.
        dataset = root.get(re.sub("([^/]+)$", r"_nc4_non_coord_\1", name), root.get(name))
        # netCDF's own library gives unwritten entries a value that reads as missing. Others do not.
        unwritten = decode(np.array([dataset.fillvalue], dataset.dtype), variable.attrs, True)
        return array if np.isnan(unwritten[0]) else _written_only(array, dataset)

    return DataFile(path, "netcdf", get, variables.keys)


def _matlab(path: Path, stack: ExitStack) -> DataFile:
    def load(name: str) -> StoredArray | None:
        _check_memory(path, min(path.stat().st_size, 2**31), _LOADED_WHOLE)  # MATLAB's own limit
        return _in_memory(scipy.io.loadmat(path, variable_names=[name]).get(name))

    def reverse_axes(name: str) -> StoredArray | None:
        array = hdf5.get(name)
        return array and StoredArray(array.shape[::-1], lambda s: array.fetch(s[::-1]).T)

    if scipy.io.matlab.matfile_version(path)[0] < 2:
        return DataFile(path, "matlab", load, lambda: scipy.io.loadmat(path))
    hdf5 = _hdf5(path, stack)
    return DataFile(path, "matlab", reverse_axes, hdf5.names)


def _numpy(path: Path, stack: ExitStack) -> DataFile:
    members = stack.enter_context(zipfile.ZipFile(path))
    archive = stack.enter_context(np.load(path, allow_pickle=False))

    def get(name: str) -> StoredArray | None:
        if name not in archive:
            return None
        _check_memory(path, members.getinfo(f"{name}.npy").file_size, _LOADED_WHOLE)
        try:
            return _in_memory(archive[name])
        except ValueError as error:
            if "allow_pickle" in str(error):
                return None
            raise

    return DataFile(path, "numpy", get, archive.keys)


def _pytorch(path: Path, stack: ExitStack) -> DataFile:
    remedy = "pip install 'torch>=2.10'"
    try:
        import torch
    except ImportError:
        raise Refusal(f"Reading {path} needs PyTorch: {remedy}") from None
    if [int(part) for part in re.findall(r"\d+", torch.__version__)[:2]] < [2, 10]:
        raise Refusal(
            f"{path} was not opened: under PyTorch {torch.__version__}, a file can run code "
            f"in spite of `weights_only`. Upgrade to 2.10 or later: {remedy}"
        )
    try:
        mmap = zipfile.is_zipfile(path)  # Only then can the tensors stay on disk.
        tensors = torch.load(str(path), map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:
        tensors = None
    if not isinstance(tensors, Mapping):
        raise Refusal(
            f"{path} is damaged, or no dictionary of tensors; pickled objects are never loaded. "
            'Save the data with torch.save({"x": inputs, "y": outputs}, path).'
        )

    def get(name: str) -> StoredArray | None:
        tensor = tensors.get(name)
        if (
            tensor is None
            or not torch.is_tensor(tensor)
            or tensor.is_complex()
            or 0 in tensor.shape
        ):
            return None
        dense = tensor.detach().to_dense()
        return StoredArray(tuple(dense.shape), lambda s: dense[_index(s)].double().numpy())

    return DataFile(path, "pytorch", get, tensors.keys)


_FORMATS: dict[str, Callable[[Path, ExitStack], DataFile]] = {
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), _hdf5),
    **dict.fromkeys((".nc", ".nc4", ".cdf"), _netcdf),
    **dict.fromkeys((".pt", ".pth"), _pytorch),
    ".mat": _matlab,
    ".npz": _numpy,
}
