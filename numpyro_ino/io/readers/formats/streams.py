"""Slices of an array that can only be read from start to end, as a compressed one."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from numpyro_ino.io.readers.arrays import Index, positions

Read = Callable[[int], bytes]

_BLOCK_BYTES = 2**17
# Deflate shrinks nothing by more than this factor.
_MOST_COMPRESSION = 1032


def check_size(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse an array that could not fit in its file, before memory is set aside for it."""
    if math.prod(shape) * dtype.itemsize > _MOST_COMPRESSION * path.stat().st_size:
        raise ValueError(f"it is too small for the shape {shape} that it declares")


def read_exactly(read: Read, size: int) -> bytes:
    data = read(size)
    if len(data) != size:
        raise EOFError("an array ends early")
    return data


def stream(read: Read, shape: tuple[int, ...], dtype: np.dtype, index: Index) -> np.ndarray:
    """Pass once over an array, and return the selection. Reaching its end verifies the checksum."""
    wanted = np.array(positions(shape[0], index[0]))
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    rows = max(1, _BLOCK_BYTES // row_bytes)
    kept = []
    for start in range(0, shape[0], rows):
        stop = min(start + rows, shape[0])
        block = np.frombuffer(read_exactly(read, (stop - start) * row_bytes), dtype)
        here = wanted[slice(*np.searchsorted(wanted, [start, stop]))] - start
        kept.append(block.reshape(-1, *shape[1:])[:, *index[1:]][here])
    if len(read(8)) == 8:  # MATLAB pads with up to seven bytes.
        raise ValueError("an array is longer than its shape says")
    return np.concatenate(kept)
