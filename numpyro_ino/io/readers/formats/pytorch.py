"""Dictionaries of tensors that `torch.save` wrote, read by PyTorch where it is installed."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from numpyro_ino.io.readers.arrays import DataFile, Index, Refusal, StoredArray

# Before PyTorch wrote ZIP archives, its files began with this pickled number.
LEGACY_MAGIC = b"\x8a\x0a" + 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


class MissingPyTorch(Refusal, ImportError):
    """The file needs PyTorch, which is not installed."""


def describe(path: Path, mmap: bool) -> DataFile:
    """List the tensors. With `mmap`, which only an archive allows, they stay on disk."""
    try:
        import torch
    except ImportError as error:
        raise MissingPyTorch(
            f"{path} is a PyTorch file. Install PyTorch to read it: pip install torch"
        ) from error
    remedy = 'Save it with torch.save({"x": inputs, "y": outputs}, path).'
    try:
        contents = torch.load(str(path), map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        raise Refusal(
            f"{path} holds more than tensors, or is damaged; pickled objects are never loaded. "
            + remedy
        ) from error
    if not isinstance(contents, Mapping):
        raise Refusal(f"{path} holds a {type(contents).__name__}, not a dictionary. {remedy}")
    tensors = {str(name): value for name, value in contents.items() if torch.is_tensor(value)}
    arrays = {name: _stored(path, tensor) for name, tensor in tensors.items()}
    return DataFile(path, "pytorch", arrays)


def _stored(path: Path, tensor: Any) -> StoredArray:
    def fetch(index: Index) -> np.ndarray:
        # NumPy has no bfloat16, so PyTorch converts.
        return tensor.detach().to_dense()[index].double().numpy()

    dtype = np.dtype(complex if tensor.is_complex() else float)
    return StoredArray(path, tuple(tensor.shape), dtype, fetch)
