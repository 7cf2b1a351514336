"""HDF5 files, read by h5py.

HDF5 gives a fill value, usually zero, for what was never written, as after an interrupted
simulation. So each selection is first checked against what the file stores.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TypeVar

import h5py
import numpy as np
from h5py import h5g, h5o

from numpyro_ino.io.readers.arrays import (
    DataFile,
    Index,
    Refusal,
    StoredArray,
    positions,
    reporting_damage,
)
from numpyro_ino.io.readers.formats.packing import unpack

T = TypeVar("T")


class _Lazy(Mapping[str, T]):
    """Opens an object when it is first asked for: a file may have tens of thousands."""

    def __init__(self, path: Path, names: Iterable[str], describe: Callable[[str], T]) -> None:
        self._names = dict.fromkeys(names)
        self._describe = cache(reporting_damage(path)(describe))

    def __getitem__(self, name: str) -> T:
        if name not in self._names:
            raise KeyError(name)
        return self._describe(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def describe(path: Path, root: h5py.File) -> DataFile:
    names = defaultdict(list)
    for name, kind in _walk(root["/"].id, "", ()):
        names[kind].append(name)
    arrays = _Lazy(path, names[h5o.TYPE_DATASET], lambda name: _stored(path, name, root[name]))
    groups = _Lazy(path, ["", *names[h5o.TYPE_GROUP]], lambda name: root[f"/{name}"].attrs)
    return DataFile(path, "hdf5", arrays, groups, tuple(names[None]))


def _walk(
    group: h5g.GroupID, prefix: str, ancestors: tuple[h5g.GroupID, ...]
) -> Iterator[tuple[str, int | None]]:
    """Yield every name below a group, links included, with its type, or None for a broken link."""
    ancestors += (group,)
    for key in group:
        try:
            kind = h5o.get_info(group, key).type
        except (KeyError, RuntimeError):
            kind = None
        name = prefix + key.decode()
        yield name, kind
        if kind == h5o.TYPE_GROUP and (member := h5g.open(group, key)) not in ancestors:
            yield from _walk(member, f"{name}/", ancestors)


def _stored(path: Path, name: str, dataset: h5py.Dataset) -> StoredArray:
    def check(index: Index) -> None:
        if not _is_written(dataset, list(map(positions, dataset.shape, index))):
            lost = ", or its source file is missing" if dataset.is_virtual else ""
            raise Refusal(
                f"{path} is damaged or incomplete: part of {name!r} was never written{lost}. "
                "Lower `count`, choose earlier `times`, or write the file again."
            )

    def fetch(index: Index) -> np.ndarray:
        return unpack(dataset[index], dataset.attrs)

    shape = (0,) if dataset.shape is None else dataset.shape
    return StoredArray(
        path,
        shape,
        dataset.dtype,
        fetch,
        check,
        dataset.attrs,
        blank=float(dataset.fillvalue) if dataset.dtype.kind in "iuf" else None,
        chunks=dataset.chunks or shape,
    )


def _is_written(dataset: h5py.Dataset, selection: Sequence[Sequence[int]]) -> bool:
    """Whether the file has storage for all of `selection`, which lists positions on each axis."""
    if dataset.is_virtual:
        return _is_mapped(dataset, selection)
    if dataset.chunks is None:
        return dataset.id.get_storage_size() >= dataset.nbytes
    stored: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(lambda chunk: stored.append(chunk.chunk_offset))
    if math.prod(map(len, selection)) > len(stored) * math.prod(dataset.chunks):
        return False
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
                if source is not None and _is_written(
                    source, _box(mapping.src_space, source.shape)
                ):
                    covered += wanted
    return covered >= math.prod(map(len, selection))


def _box(space: h5py.h5s.SpaceID, shape: tuple[int, ...]) -> list[range]:
    """Return the positions on each axis of the smallest box round a mapping's entries."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return list(map(range, shape))
    first, last = space.get_select_bounds()
    return [range(a, min(b + 1, size)) for a, b, size in zip(first, last, shape, strict=True)]
