"""A posterior in one netCDF-4 file.

The root has the attributes `format` and `format_version`. The groups `posterior` and `sample_stats`
are ArviZ's. The group `model` has the other arrays, and `description`: the JSON that joins them.

Two SHA-256 digests guard it. One, an attribute, is of the contents. The other follows the netCDF
data, where readers ignore it, and is of the bytes: HDF5 can crash or hang on damaged metadata, so
damage must be caught before it reads any.
"""

import hashlib
import io
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import h5netcdf
import numpy as np
import xarray

from numpyro_ino.inference.draws import Draws
from numpyro_ino.inference.encoding import decode, encode
from numpyro_ino.inference.report import datasets

FORMAT = "numpyro_ino.Posterior"
FORMAT_VERSION = 1
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SEAL = b"numpyro_ino sha256 "
_SEAL_LENGTH = len(_SEAL) + 64


def write(path: str | os.PathLike, fields: dict[str, Any]) -> None:
    """Write a posterior's fields to a temporary file, and move that into place."""
    path, draws = Path(path).expanduser().resolve(), fields["draws"]
    arrays: dict[str, np.ndarray] = {}
    parts = {name: encode(value, name, arrays) for name, value in fields.items() if name != "draws"}
    # netCDF keeps slashes for groups, and sites may have them in their names.
    names = {
        group: {name.replace("/", "|"): name for name in getattr(draws, group)}
        for group in ("samples", "stats")
    }
    layout = {"shape": draws.shape, "dims": draws.dims, "names": names}
    text = json.dumps({"fields": {"items": parts}, "draws": layout})
    arrays["description"] = np.frombuffer(text.encode(), np.uint8)
    stored = {
        group: {new: getattr(draws, group)[old] for new, old in renamed.items()}
        for group, renamed in names.items()
    }
    groups = datasets(Draws(draws.shape, stored["samples"], stored["stats"], draws.dims))
    groups["model"] = xarray.Dataset(
        {name: ([f"{name}_dim_{k}" for k in range(x.ndim)], x) for name, x in arrays.items()}
    )
    header = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "sha256": _digest(arrays, *stored.values()),
    }
    tree = xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=header), **groups})
    # HDF5 crashes the process if one of its own writes fails, so it only ever writes to memory.
    buffer = io.BytesIO()
    tree.to_netcdf(buffer, engine="h5netcdf")
    buffer.seek(0, io.SEEK_END)
    buffer.write(_SEAL + hashlib.sha256(buffer.getbuffer()).hexdigest().encode())
    _replace(path, buffer.getbuffer())


def _replace(path: Path, contents: memoryview) -> None:
    """Give `path` these contents, or else leave it as it was. It keeps its permissions."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to save in. Create it first.")
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read(path: str | os.PathLike) -> dict[str, Any]:
    """The fields that `write` was given."""
    path = Path(path).expanduser()
    _check_bytes(path)
    try:
        with h5netcdf.File(path, "r", phony_dims="access") as file:
            header = dict(file.attrs)
            known = header.get("format") == FORMAT
            version = int(header["format_version"]) if known else 0
            if known and version <= FORMAT_VERSION:
                return _fields(file, header["sha256"], path.stat().st_size)
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, AttributeError) as error:
        raise _damaged(path) from error
    if not known:
        raise _foreign(path)
    raise ValueError(
        f"{path} has format version {version}, which is newer than the {FORMAT_VERSION} that this "
        "release reads. Upgrade numpyro_ino."
    )


def _fields(file: h5netcdf.File, digest: str, size: int) -> dict[str, Any]:
    def load(group: str, names: Any = None) -> dict[str, np.ndarray]:
        found = {}
        for name in file[group].variables if names is None else names:
            variable = file[group][name]
            if np.prod(variable.shape, dtype=float) > 1000 * size:
                raise ValueError(f"{name} is larger than the file could hold.")
            values = np.asarray(variable[...])
            found[name] = values.astype(bool) if variable.attrs.get("dtype") == "bool" else values
        return found

    arrays = load("model")
    description = json.loads(arrays["description"].tobytes())
    layout = description["draws"]
    names = layout["names"]["samples"], layout["names"]["stats"]
    stored = list(map(load, ("posterior", "sample_stats"), names))
    if _digest(arrays, *stored) != digest:
        raise ValueError("The contents do not match their digest.")
    samples, stats = (
        {old: group[new] for new, old in renamed.items()}
        for group, renamed in zip(stored, names, strict=True)
    )
    draws = Draws(tuple(layout["shape"]), samples, stats, layout["dims"])
    return decode(description["fields"], arrays) | {"draws": draws}


def _digest(*groups: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for group in groups:
        for name, values in sorted(group.items()):
            digest.update(f"{name}{values.shape}".encode())
            digest.update(np.ascontiguousarray(values, "<f8").data)
    return digest.hexdigest()


def _check_bytes(path: Path) -> None:
    """Refuse what is not HDF5, or breaks its seal. A netCDF tool's rewrite has no seal to break."""
    contents = path.read_bytes() if _is_sealed(path) else None
    if contents is not None:
        expected = contents[-64:]
        if hashlib.sha256(memoryview(contents)[:-_SEAL_LENGTH]).hexdigest().encode() != expected:
            raise _damaged(path)
    with path.open("rb") as file:
        start = file.read(len(_HDF5_SIGNATURE))
    if start != _HDF5_SIGNATURE:
        raise _damaged(path) if _HDF5_SIGNATURE.startswith(start) else _foreign(path)


def _is_sealed(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _SEAL_LENGTH, 0))
        return file.read().startswith(_SEAL)


def _damaged(path: Path) -> ValueError:
    return ValueError(f"{path} is truncated or damaged. Copy it again, or save the posterior anew.")


def _foreign(path: Path) -> ValueError:
    return ValueError(
        f"{path} was not written by Posterior.save. For a file of training data, use ino.read."
    )
