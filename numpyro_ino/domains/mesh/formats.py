"""`meshio.read`, with mends for the ordinary files that meshio 5.3 refuses or reads in part."""

import contextlib
import io
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO
from unittest import mock
from xml.etree import ElementTree

import numpy as np

if TYPE_CHECKING:
    import meshio

# meshio reads these cells, but lacks their dimensions.
_DIMENSIONS = {"wedge15": 3, "pyramid13": 3, "tetra4": 3}
# Abaqus's common elements that meshio lacks: plane, axisymmetric and for heat transfer.
_ABAQUS_TYPES = {
    f"{family}{nodes}{variant}": kind
    for families, kinds in (
        (
            ("CPS", "CPE", "CAX", "DC2D", "DCAX"),
            {3: "triangle", 4: "quad", 6: "triangle6", 8: "quad8"},
        ),
        (("DC3D",), {4: "tetra", 6: "wedge", 8: "hexahedron", 10: "tetra10", 20: "hexahedron20"}),
    )
    for family in families
    for nodes, kind in kinds.items()
    for variant in ("", "R", "H", "RH", "I", "M")
} | {"M3D9": "quad9", "C3D5": "pyramid", "C3D27": "hexahedron27"}


class _SeveralMeshes(ValueError):
    """A whole file, of whose parts meshio would read only one."""


def name(path: Path, file_format: str | None) -> str:
    return file_format or path.suffix[1:].lower()


def read(path: Path, file_format: str | None) -> "meshio.Mesh":
    import meshio

    readers = {"xdmf": _xdmf, "xmf": _xdmf, "inp": _abaqus, "abaqus": _abaqus}

    def without_tags(*arguments: Any, **fields: Any) -> "meshio.Mesh":
        """Gmsh 4.1's tags are refused unless every entity has one. Its sets say the same."""
        return meshio.Mesh(*arguments, **fields | {"cell_data": None})

    with (
        # meshio prints each reader's complaint, and ends the process if none succeeds.
        contextlib.redirect_stdout(io.StringIO()) as complaints,
        np.errstate(over="ignore"),  # in the test for a binary STL file
        mock.patch.dict(meshio._mesh.topological_dimension, _DIMENSIONS),
        mock.patch.object(meshio.gmsh._gmsh41, "Mesh", without_tags),
    ):
        try:
            own = readers.get(name(path, file_format))
            return own(path) if own else meshio.read(path, file_format)
        except _SeveralMeshes:
            raise
        except (Exception, SystemExit) as error:
            cause = complaints.getvalue().strip() if isinstance(error, SystemExit) else repr(error)
            raise ValueError(
                f"meshio cannot read {path}{f': {cause}' * bool(cause)}. Check that the file is "
                'whole. If its ending does not tell its format, pass file_format=, as in "gmsh".'
            ) from error


def _xdmf(path: Path) -> "meshio.Mesh":
    """The mesh at the first time, without the fields and tags beside it."""
    from meshio.xdmf.main import XdmfReader

    def alone(grid: ElementTree.Element) -> "meshio.Mesh":
        for geometry in grid.findall("Geometry"):
            geometry.attrib.setdefault("GeometryType", geometry.attrib.pop("Type", "XYZ"))
        bare = ElementTree.fromstring("<Xdmf><Domain><Grid/></Domain></Xdmf>")
        bare[0][0].extend(grid.findall("Topology") + grid.findall("Geometry"))
        return XdmfReader(path).read_xdmf3(bare)

    root = ElementTree.parse(path).getroot()
    for series in root.findall(".//Grid[@CollectionType='Temporal']"):
        series[:] = series.findall("Grid")[:1]
    first, *others = map(alone, root.findall(".//Grid[Geometry]"))
    blocks = any(len(x.findall("Grid")) > 1 for x in root.iter("Grid"))
    if blocks or not all(np.array_equal(x.points, first.points) for x in others):
        raise _SeveralMeshes(
            f"{path} holds several meshes or blocks. Save one alone, or join them in one grid."
        )
    return first


def _abaqus(path: Path) -> "meshio.Mesh":
    """meshio keeps only the last *NODE block, and the last definition of each set."""
    from meshio.abaqus import _abaqus as parser

    read_nodes, read_set = parser._read_nodes, parser._read_set
    several = _SeveralMeshes(
        f"{path} has several parts or instances, each with its own node numbers. Write it flat: in "
        'Abaqus/CAE, tick "Do not use parts and assemblies in input files" in the model.'
    )
    if len(re.findall(rb"(?im)^\*instance\b", path.read_bytes())) > 1:
        raise several
    nodes: dict[TextIO, dict[int, np.ndarray]] = {}  # meshio itself joins included files.
    sets: dict[tuple, list[np.ndarray | None]] = {}

    def all_nodes(file: TextIO) -> tuple[np.ndarray, dict[int, int], str]:
        (points, rows, line), known = read_nodes(file), nodes.setdefault(file, {})
        if known.keys() & rows.keys():
            raise several
        known |= {label: points[row] for label, row in rows.items()}
        joined = np.zeros((len(known), max(map(len, known.values()), default=3)))
        for row, point in zip(joined, known.values(), strict=True):
            row[: len(point)] = point
        return joined, {label: row for row, label in enumerate(known)}, line

    def whole_set(file: TextIO, options: dict[str, str]) -> tuple[np.ndarray, list, str]:
        """A set that lists other sets is left empty, since meshio drops some of their names."""
        labels, names, line = read_set(file, options)
        parts = sets.setdefault((file, options.get("NSET"), options.get("ELSET")), [])
        parts.append(None if names else labels)
        listed = [x for x in parts if x is not None]
        return np.concatenate(listed) if len(listed) == len(parts) else labels[:0], [], line

    with (
        mock.patch.dict(parser.abaqus_to_meshio_type, _ABAQUS_TYPES),
        mock.patch.multiple(parser, _read_nodes=all_nodes, _read_set=whole_set),
        mock.patch.object(parser, "_read_cells", wraps=parser._read_cells) as read_cells,
    ):
        mesh = parser.read(path)
    # A set that is named on an *ELEMENT line may be given to the wrong block.
    owners = [call.args[1].get("ELSET") for call in read_cells.call_args_list]
    for owner in set(owners) - {None}:
        mesh.cell_sets[owner] = [
            np.arange(len(x) * (own == owner)) for x, own in zip(mesh.cells, owners, strict=False)
        ]
    return mesh
