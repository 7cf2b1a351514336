"""The arrays in a file of any format, described without being read."""

import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from numpyro_ino.memory import host_limit

# One entry per axis. At most one is a list, and every entry increases.
Index = tuple[slice | list[int], ...]


class Refusal(ValueError):
    """A reason not to read a file, whose message already names the cause and the remedy."""


@dataclass(frozen=True)
class StoredArray:
    """An array on disk.

    Attributes:
        fetch: Reads the entries that an index selects.
        check: Raises if the file does not hold all those entries.
        dimensions: The names of the axes, in netCDF.
        blank, chunks: In HDF5, the value of unwritten entries, and the shape of the blocks in
            which `check` cannot find them: a block is stored whole once any of it is written.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    fetch: Callable[[Index], np.ndarray]
    check: Callable[[Index], None] = lambda index: None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    dimensions: tuple[str, ...] = ()
    blank: float | None = None
    chunks: tuple[int, ...] = ()

    @property
    def real(self) -> bool:
        """Whether it holds real numbers, and at least one."""
        return self.dtype.kind in "biuf" and 0 not in self.shape

    def describe_shape(self) -> str:
        """Return `"(3, 8)"`, or `"(run=3, x=8)"` if the axes have names."""
        named = map("{}={}".format, self.dimensions, self.shape)
        return f"({', '.join(named)})" if self.dimensions else str(self.shape)

    def take(self, index: Index = ()) -> np.ndarray:
        """Return the entries that `index` selects along the first axes, as float64."""
        index += (slice(None),) * (len(self.shape) - len(index))
        with reporting_damage(self.path):
            self.check(index)
        # The values as stored, as float64, and once more for the caller to rearrange.
        needed = math.prod(selected_shape(self.shape, index)) * (self.dtype.itemsize + 16)
        if needed > min(psutil.virtual_memory().available, host_limit()):
            raise MemoryError(
                f"Reading that much of {self.path} needs {needed / 1e9:.1f} GB, more than is free. "
                "Lower `count`, raise `stride` or name fewer `times`."
            )
        with reporting_damage(self.path), np.errstate(all="ignore"):
            return np.array(self.fetch(index), dtype=np.float64, order="C")

    def transposed(self) -> "StoredArray":
        """Return it with its axes reversed, as MATLAB and Fortran mean them."""
        return StoredArray(
            self.path,
            self.shape[::-1],
            self.dtype,
            fetch=lambda index: self.fetch(index[::-1]).T,
            check=lambda index: self.check(index[::-1]),
        )


@dataclass(frozen=True)
class DataFile:
    """An open file. Its arrays, and the attributes of its groups, are named as in `"group/name"`.

    `format` is `"hdf5"`, `"matlab"`, `"netcdf"`, `"npz"` or `"pytorch"`.
    """

    path: Path
    format: str
    arrays: Mapping[str, StoredArray]
    groups: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    broken_links: tuple[str, ...] = ()

    def summary(self) -> str:
        """Return a sentence that lists the arrays."""
        held = [f"a broken link {name!r}" for name in self.broken_links] + [
            f"{name!r} {array.describe_shape()} {array.dtype.name}"
            for name, array in islice(self.arrays.items(), 31)
        ]
        return f"It holds {', '.join(held[:30]) or 'no arrays'}{', ...' * (len(held) > 30)}."

    def numbers(self, name: str, least_axes: int = 2) -> StoredArray:
        """Return the array of that name, which must be real and have `least_axes` or more axes."""
        if name not in self.arrays:
            raise ValueError(f"{self.path} has no array named {name!r}. {self.summary()}")
        array = self.arrays[name]
        if not array.real or len(array.shape) < least_axes:
            raise ValueError(
                f"In {self.path}, {name!r} is not an array of real numbers with shape (functions, "
                f"*points); pickled objects are never loaded. {self.summary()}"
            )
        return array


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turn whatever a library raises on a damaged file into a `ValueError` that names the file."""
    try:
        yield
    except Refusal:
        raise
    except (
        *(ArithmeticError, EOFError, LookupError, OSError, RuntimeError, SyntaxError, TypeError),
        *(AssertionError, AttributeError, ValueError),
        *(struct.error, tokenize.TokenError, zipfile.BadZipFile, zlib.error),
    ) as error:
        raise Refusal(
            f"{path} is damaged or incomplete ({error}). Download or write it again."
        ) from error


def positions(size: int, part: slice | list[int]) -> range | list[int]:
    """Return the positions that one entry of an index selects on an axis of `size` entries."""
    return range(size)[part] if isinstance(part, slice) else part


def selected_shape(shape: tuple[int, ...], index: Index) -> tuple[int, ...]:
    return tuple(len(positions(size, part)) for size, part in zip(shape, index, strict=True))
