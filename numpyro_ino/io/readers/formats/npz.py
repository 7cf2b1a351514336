"""NumPy's archives.

`zipfile` and NumPy parse them. Only the slicing is done here, since `numpy.load` ignores
`mmap_mode` in an archive and holds the whole array in memory, as a test shows.
"""

import math
import zipfile
from pathlib import Path

import numpy as np

from numpyro_ino.io.readers.arrays import DataFile, Index, StoredArray, selected_shape
from numpyro_ino.io.readers.formats.streams import check_size, stream


def describe(path: Path, archive: zipfile.ZipFile) -> DataFile:
    entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
    arrays = {entry.filename[:-4]: _member(path, archive, entry) for entry in entries}
    return DataFile(path, "npz", arrays)


def _member(path: Path, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> StoredArray:
    with archive.open(entry) as member:
        if np.lib.format.read_magic(member) == (1, 0):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(member)
        else:
            shape, fortran, dtype = np.lib.format.read_array_header_2_0(member)
        start = member.tell()
    shape = shape[::-1] if fortran else shape

    def check(index: Index) -> None:
        check_size(path, shape, dtype)
        if entry.file_size != start + math.prod(shape) * dtype.itemsize:
            raise ValueError(f"the size of {entry.filename} does not match its shape")

    def fetch(index: Index) -> np.ndarray:
        with archive.open(entry) as member:
            if selected_shape(shape, index) == shape or entry.compress_type != zipfile.ZIP_STORED:
                member.read(start)
                return stream(member.read, shape, dtype, index)
        # A ZIP entry starts with 30 bytes, which end in the lengths of two further fields.
        lengths = np.fromfile(path, "<u2", 2, offset=entry.header_offset + 26)
        offset = entry.header_offset + 30 + int(lengths.sum()) + start
        return np.memmap(path, dtype, "r", offset, shape)[index]

    array = StoredArray(path, shape, dtype, fetch, check)
    return array.transposed() if fortran else array
