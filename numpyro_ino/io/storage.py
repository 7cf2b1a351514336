"""A posterior in one netCDF-4 file.

The root has the attributes `format` and `format_version`. The groups `posterior`, `sample_stats`,
`observed_data` and `log_likelihood` are ArviZ's. The group `model` has the other arrays, and
`description`: the JSON that joins them.

A SHA-256 checksum of the bytes follows the netCDF data, where other readers ignore it. HDF5 can
crash or hang on damaged metadata, so damage must be caught before it reads any. Format 1 also has
the attribute `sha256`, a checksum of the arrays, and may lack the first.
"""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any, TypeVar

import h5netcdf
import numpy as np
import xarray

from numpyro_ino.inference.draws import datasets
from numpyro_ino.io.encoding import UnknownNameError, build, decode, encode, stored_fields
from numpyro_ino.io.migrations import from_format_1, from_format_2
from numpyro_ino.io.schema import DRAWS, POSTERIOR

FORMAT = "numpyro_ino.Posterior"
FORMAT_VERSION = 3
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_CHECKSUM_LABEL = b"numpyro_ino sha256 "
_TRAILER_LENGTH = len(_CHECKSUM_LABEL) + 64
# The netCDF group for each of the draws' stored fields that ArviZ reads.
_GROUPS = {"samples": "posterior", "stats": "sample_stats"}

Root = TypeVar("Root")


def write(path: str | os.PathLike, posterior: Any, further: Callable[[], dict]) -> None:
    """Save the fields of `posterior` that the schema names. If that fails, `path` is as it was.

    `further()` gives more of ArviZ's groups, which `read` ignores.
    """
    buffer, tree = BytesIO(), _tree(posterior)
    for name, group in further().items():
        tree[name] = _without_slashes(group)
    # HDF5 crashes the process if one of its own writes fails, so it only ever writes to memory.
    tree.to_netcdf(buffer, engine="h5netcdf")
    buffer.seek(0, os.SEEK_END)
    buffer.write(_trailer(buffer.getvalue()))
    _replace(Path(path).expanduser().resolve(), buffer.getvalue())


def read(path: str | os.PathLike, kind: type[Root]) -> Root:
    """The posterior that `write` saved, as an instance of the dataclass `kind`."""
    path = Path(path).expanduser()
    verified = _verify_bytes(path)
    try:
        with h5netcdf.File(path, "r", phony_dims="access") as file:
            known = file.attrs.get("format") == FORMAT
            version = int(file.attrs["format_version"]) if known else 0
            if known and version <= FORMAT_VERSION:
                if version != 1 and not verified:
                    raise ValueError("The checksum is missing.")
                fields = _fields(file, version, path.stat().st_size)
                return build(replace(POSTERIOR, kind=kind), fields)
    except UnknownNameError as error:
        raise _newer(path, f"holds {error.args[0]!r}") from error
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, AttributeError) as error:
        raise _damaged(path) from error
    raise _newer(path, f"has format version {version}") if known else _foreign(path)


def _tree(posterior: Any) -> xarray.DataTree:
    """The file's groups and attributes."""
    arrays: dict[str, np.ndarray] = {}
    fields = stored_fields(POSTERIOR, posterior)
    draws = stored_fields(DRAWS, fields.pop("draws"))
    names = {key: {name.replace("/", "|"): name for name in draws[key]} for key in _GROUPS}
    groups = {name: _without_slashes(x) for name, x in datasets(build(DRAWS, draws)).items()}
    layout = {
        key: encode(x, f"draws.{key}", arrays) for key, x in draws.items() if key not in names
    }
    parts = {key: encode(value, key, arrays) for key, value in fields.items()}
    text = json.dumps({"fields": {"items": parts}, "draws": layout | {"names": names}})
    arrays["description"] = np.frombuffer(text.encode(), np.uint8)
    groups["model"] = xarray.Dataset(
        {name: ([f"{name}_dim_{k}" for k in range(x.ndim)], x) for name, x in arrays.items()}
    )
    header = xarray.Dataset(attrs={"format": FORMAT, "format_version": FORMAT_VERSION})
    return xarray.DataTree.from_dict({"/": header, **groups})


def _without_slashes(group: xarray.Dataset) -> xarray.Dataset:
    """netCDF keeps slashes for groups, and sites and plates may have them in their names."""
    names = map(str, group.variables)
    return group.rename({name: name.replace("/", "|") for name in names if "/" in name})


def _fields(file: h5netcdf.File, version: int, size: int) -> dict[str, Any]:
    """The posterior's fields by their stored names, from a file of `size` bytes."""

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
    names = layout.pop("names")
    renamed = {key: load(group, names[key]) for key, group in _GROUPS.items()}
    if version == 1:
        if _array_checksum(arrays, *renamed.values()) != file.attrs["sha256"]:
            raise ValueError("The arrays do not match their checksum.")
        layout["dims"] = {"items": layout["dims"]}
    draws = decode({"items": layout}, arrays)
    draws |= {key: {old: renamed[key][new] for new, old in names[key].items()} for key in _GROUPS}
    fields = decode(description["fields"], arrays) | {"draws": build(DRAWS, draws)}
    fields = from_format_1(fields) if version < 2 else fields
    return from_format_2(fields) if version < 3 else fields


def _replace(path: Path, contents: bytes) -> None:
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


def _trailer(contents: bytes | memoryview) -> bytes:
    return _CHECKSUM_LABEL + hashlib.sha256(contents).hexdigest().encode()


def _verify_bytes(path: Path) -> bool:
    """Whether the file ends in a checksum. It is refused if that is wrong, or if it is not HDF5."""
    with path.open("rb") as file:
        start = file.read(len(_HDF5_SIGNATURE))
        file.seek(max(path.stat().st_size - _TRAILER_LENGTH, 0))
        trailer = file.read()
    present = trailer.startswith(_CHECKSUM_LABEL)
    if present and trailer != _trailer(memoryview(path.read_bytes())[:-_TRAILER_LENGTH]):
        raise _damaged(path)
    if start != _HDF5_SIGNATURE:
        raise _damaged(path) if _HDF5_SIGNATURE.startswith(start) else _foreign(path)
    return present


def _array_checksum(*groups: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for group in groups:
        for name, values in sorted(group.items()):
            digest.update(f"{name}{values.shape}".encode())
            digest.update(np.ascontiguousarray(values, "<f8").data)
    return digest.hexdigest()


def _damaged(path: Path) -> ValueError:
    return ValueError(
        f"{path} is truncated or damaged, or another program has rewritten it. Copy it again, or "
        "save the posterior anew."
    )


def _newer(path: Path, evidence: str) -> ValueError:
    return ValueError(f"{path} {evidence}, so a newer release saved it. Upgrade numpyro_ino.")


def _foreign(path: Path) -> ValueError:
    return ValueError(
        f"{path} was not written by Posterior.save. For a file of training data, use ino.read."
    )
