"""HDF5 files, read by h5py.

HDF5 gives a fill value, usually zero, for what was never written, as after an interrupted
simulation. So each selection is first checked against what the file stores.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np

from numpyro_ino.io.readers.arrays import DataFile, Index, Refusal, StoredArray, positions
from numpyro_ino.io.readers.formats.packing import unpack


def describe(path: Path, root: h5py.File) -> DataFile:
    arrays, groups, broken = {}, {"": root.attrs}, []
    for name, item in _walk(root, "", (root,)):
        if item is None:
            broken.append(name)
        elif isinstance(item, h5py.Group):
            groups[name] = item.attrs
        elif isinstance(item, h5py.Dataset) and item.shape is not None:
            arrays[name] = _stored(path, name, item)
    return DataFile(path, "hdf5", arrays, groups, tuple(broken))


def _walk(
    group: h5py.Group, prefix: str, ancestors: tuple[h5py.Group, ...]
) -> Iterator[tuple[str, h5py.HLObject | None]]:
    """Yield every name below a group, links included, with its object or None if it has none."""
    for name in group:
        try:
            item = group.get(name)
        except RuntimeError:  # Links that lead round in a circle.
            item = None
        yield prefix + name, item
        if isinstance(item, h5py.Group) and item not in ancestors:
            yield from _walk(item, f"{prefix}{name}/", (*ancestors, item))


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

    return StoredArray(
        path,
        dataset.shape,
        dataset.dtype,
        fetch,
        check,
        dataset.attrs,
        blank=float(dataset.fillvalue) if dataset.dtype.kind in "iuf" else None,
        chunks=dataset.chunks or dataset.shape,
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
