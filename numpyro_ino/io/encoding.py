"""A posterior's parts as JSON and named arrays, and back.

The JSON holds no code: only the classes in the schema are ever built.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from scipy import sparse

from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.mesh.geometry import Geometry
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.evolution.operator import EvolutionNO
from numpyro_ino.io.schema import RETIRED, SCHEMA, Row
from numpyro_ino.kernels import Kernel
from numpyro_ino.kernels.residual import Residual

# The tags of a mesh, which is no dataclass. Its stored names are the arguments of `_mesh`. The tag
# says by which rules its Laplacian and its eigenpairs follow from them: see `Geometry.first_rules`.
_FIRST_MESH, _MESH = "Mesh", "Mesh2"


class UnknownNameError(Exception):
    """A file has a tag or a stored name that the schema lacks."""


def encode(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """Describe `value` in JSON. Its arrays go into `arrays`, under names that start with `name`."""
    if isinstance(value, np.ndarray | jax.Array):
        arrays[name] = np.asarray(value)
        return {"array": name}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Grid):
        return {"grid": encode(value.axes, name, arrays)}
    if isinstance(value, Mesh):
        # Its arrays are named by their content, so that a file holds them once.
        own = encode(_mesh_fields(value), f"mesh.{value.geometry.digest[:16]}", arrays)
        fixed = encode(np.flatnonzero(value.fixed) if value.fixed.any() else None, name, arrays)
        tag = _FIRST_MESH if value.geometry.first_rules else _MESH
        return {"class": tag, "items": own["items"] | {"fixed": fixed}}
    if isinstance(value, tuple | list):
        return [encode(entry, f"{name}.{k}", arrays) for k, entry in enumerate(value)]
    if isinstance(value, dict):
        return {"items": {k: encode(entry, f"{name}.{k}", arrays) for k, entry in value.items()}}
    if value is None or isinstance(value, str | int | float):
        return value
    for tag, row in SCHEMA.items():
        if row.kind is type(value):
            return {"class": tag} | encode(stored_fields(row, value), name, arrays)
    raise TypeError(
        f"This posterior cannot be saved: its {type(value).__name__} holds a function or is a "
        "class of your own, and a file stores no code. Use built-in layers; or keep "
        "posterior.samples, and rebuild it with Posterior.from_samples."
    )


def decode(description: Any, arrays: dict[str, np.ndarray]) -> Any:
    """The value that `encode` described. Lists come back as tuples."""
    if isinstance(description, list):
        return tuple(decode(entry, arrays) for entry in description)
    if not isinstance(description, dict):
        return description
    if "array" in description:
        return arrays[description["array"]]
    if "grid" in description:
        return Grid.from_axes(decode(description["grid"], arrays))
    items = {key: decode(entry, arrays) for key, entry in description["items"].items()}
    if "class" not in description or description["class"] in RETIRED:
        return items
    if description["class"] in (_FIRST_MESH, _MESH):
        return _mesh(description["class"] == _FIRST_MESH, **items)
    if description["class"] not in SCHEMA:
        raise UnknownNameError(description["class"])
    return build(SCHEMA[description["class"]], items)


def stored_fields(row: Row, value: Any) -> dict[str, Any]:
    """The fields of `value` by their stored names. One that `row` lacks must have its default."""
    defaults = _class_defaults(type(value))
    for name in unlisted_fields(row, type(value)):
        if name not in defaults or not _is_default(getattr(value, name), defaults[name]):
            raise TypeError(
                f"This posterior cannot be saved: the file would lose {type(value).__name__}."
                f"{name}. Give that field a stored name in numpyro_ino/io/schema.py."
            )
    return {stored: getattr(value, name) for stored, name in row.fields.items() if name}


def build(row: Row, stored: dict[str, Any]) -> Any:
    """An instance of the row's class, from fields by their stored names."""
    if unknown := stored.keys() - row.fields.keys():
        raise UnknownNameError(min(unknown))
    stored = row.defaults | stored
    attributes = {name: stored[key] for key, name in row.fields.items() if name}
    if issubclass(row.kind, Kernel | Residual | EvolutionNO):
        # Their constructors would refuse arrays that are stacked over draws, or draw new weights.
        layer = object.__new__(row.kind)
        for name, value in (_class_defaults(row.kind) | attributes).items():
            object.__setattr__(layer, name, value)
        return layer
    instance = row.kind(**attributes)
    return jax.tree.map(np.atleast_1d, instance) if row.stacked else instance


def unlisted_fields(row: Row, kind: type) -> list[str]:
    """The fields of the dataclass `kind` that `row` neither stores nor leaves out on purpose."""
    listed = {*row.fields.values(), *row.unsaved}
    return [field.name for field in dataclasses.fields(kind) if field.name not in listed]


def _mesh_fields(mesh: Mesh) -> dict[str, Any]:
    if (graph := mesh.geometry.given) is None:
        return {"points": mesh.points, "cells": mesh.cells, "eigenpairs": mesh.eigenpair_count}
    entries = graph.stiffness.tocoo()
    # An entry for each node tells their number, and netCDF cannot hold an empty array.
    nodes = np.arange(mesh.size)
    stiffness = np.r_[entries.data, 0 * nodes], np.r_[entries.row, nodes], np.r_[entries.col, nodes]
    return {"stiffness": stiffness, "eigenpairs": mesh.eigenpair_count}


def _mesh(
    first_rules: bool,
    fixed: Any,
    eigenpairs: int,
    points: Any = None,
    cells: Any = None,
    stiffness: Any = None,
) -> Mesh:
    if stiffness is None:
        geometry = Geometry.of(points, cells, None, first_rules)
    else:
        matrix = sparse.csr_array((stiffness[0], stiffness[1:]))
        matrix.eliminate_zeros()
        geometry = Geometry.of_graph(matrix, first_rules)
    mask = None if fixed is None else np.isin(np.arange(len(geometry.points)), fixed)
    return Mesh.from_geometry(geometry, mask, eigenpairs)


def _class_defaults(kind: type) -> dict[str, Any]:
    defaults = {}
    for field in dataclasses.fields(kind):
        if field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
    return defaults


def _is_default(value: Any, default: Any) -> bool:
    """An array counts if every draw in it is a scalar default."""
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim <= 1 and np.isscalar(default) and bool(np.all(value == default))
    return bool(value == default)
