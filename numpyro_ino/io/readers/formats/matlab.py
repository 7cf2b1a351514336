"""MATLAB's files.

Version 7.3 is HDF5. Earlier ones are parsed here, since `scipy.io.loadmat` holds whole variables
in memory, as a test shows, and the benchmarks' variables take gigabytes.
"""

import math
import struct
import zlib
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from numpyro_ino.io.readers.arrays import DataFile, Index, StoredArray
from numpyro_ino.io.readers.formats.streams import Read, check_size, read_exactly, stream

# The numeric types of a MATLAB v5 file, by their codes.
_TYPES = dict(
    zip(
        (1, 2, 3, 4, 5, 6, 7, 9, 12, 13),
        ("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8", "i8", "u8"),
        strict=True,
    )
)
_ARRAY, _COMPRESSED, _OPAQUE, _COMPLEX = 14, 15, 17, 0x800
_NUMERIC_CLASSES = range(6, 16)


def describe_v73(hdf5: DataFile) -> DataFile:
    """Return the HDF5 file with its arrays' axes in MATLAB's order."""
    arrays = {name: array.transposed() for name, array in hdf5.arrays.items()}
    return DataFile(hdf5.path, "matlab", arrays)


def describe_v5(path: Path, file: IO[bytes], order: str) -> DataFile:
    """List the variables of a file of version 5 to 7, whose byte order is `"<"` or `">"`."""

    def tag(read: Read) -> tuple[int, int, int]:
        """Return the next field's type, its bytes, and the padding that follows it."""
        (word,) = struct.unpack(order + "I", read(4))
        if word >> 16:  # A field of up to four bytes packs its size beside its type.
            return word & 0xFFFF, word >> 16, -(word >> 16) % 4
        (size,) = struct.unpack(order + "I", read(4))
        return word, size, -size % 8

    def field(read: Read) -> bytes:
        _, size, padding = tag(read)
        if size > 4096:
            raise ValueError("a variable's header is too long")
        return read_exactly(read, size + padding)[:size]

    def variable(start: int) -> tuple[str, tuple[int, ...], np.dtype, Read]:
        """Return the name, shape and type of a variable, and a reader placed at its values."""
        file.seek(start)
        read: Read = file.read
        if tag(read)[0] == _COMPRESSED:
            read = _inflating(file)
            tag(read)
        (flags,) = struct.unpack_from(order + "I", field(read))
        dimensions = field(read)
        if flags & 0xFF == _OPAQUE:  # An object has its name where arrays have a shape.
            return dimensions.decode(), (), np.dtype(object), read
        shape, name = tuple(np.frombuffer(dimensions, order + "u4").tolist()), field(read).decode()
        if flags & 0xFF not in _NUMERIC_CLASSES:
            return name, shape, np.dtype(object), read
        if flags & _COMPLEX:
            return name, shape, np.dtype(complex), read
        code, size, _ = tag(read)
        if code not in _TYPES:
            raise ValueError(f"{name} has an unknown type")
        dtype = np.dtype(order + _TYPES[code])
        if size != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"the size of {name} does not match its shape")
        return name, shape, dtype, read

    def check(shape: tuple[int, ...], dtype: np.dtype, index: Index) -> None:
        check_size(path, shape, dtype)

    def fetch(start: int, compressed: bool, index: Index) -> np.ndarray:
        _, shape, dtype, read = variable(start)
        if compressed:
            return stream(read, shape[::-1], dtype, index)
        return np.memmap(path, dtype, "r", file.tell(), shape[::-1])[index]

    arrays = {}
    start, end = 128, path.stat().st_size
    while start < end:
        file.seek(start)
        kind, size = struct.unpack(order + "II", read_exactly(file.read, 8))
        if kind not in (_ARRAY, _COMPRESSED) or start + 8 + size > end:
            raise EOFError("a variable is cut short")
        name, shape, dtype, _ = variable(start)
        reader = partial(fetch, start, kind == _COMPRESSED)
        stored = StoredArray(path, shape[::-1], dtype, reader, partial(check, shape, dtype))
        arrays[name] = stored.transposed()
        start += 8 + size
    return DataFile(path, "matlab", arrays)


def _inflating(file: IO[bytes]) -> Read:
    """Return a reader of the zlib stream that starts at the file's position."""
    inflater = zlib.decompressobj()

    def read(size: int) -> bytes:
        parts = []
        while size and not inflater.eof:
            compressed = inflater.unconsumed_tail or file.read(2**16)
            parts.append(inflater.decompress(compressed, size))
            if not (compressed or parts[-1]):
                raise EOFError("a compressed variable is cut short")
            size -= len(parts[-1])
        return b"".join(parts)

    return read
