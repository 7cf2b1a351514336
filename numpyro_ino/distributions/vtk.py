"""Predictions as files of points, cells and point data, which ParaView and other viewers open."""

import itertools
import os
import re
import shutil
import tempfile
from io import BytesIO
from pathlib import Path

import numpy as np
import xarray

from numpyro_ino.domains import Domain, Mesh

# The formats in which meshio keeps point data, by their endings, with the cells that each lacks.
_FORMATS = {
    ".vtu": ("vtu", ()),
    ".vtk": ("vtk", ()),
    ".xdmf": ("xdmf", ()),
    ".xmf": ("xdmf", ()),
    ".msh": ("gmsh", ()),
    ".med": ("med", ()),
    ".avs": ("avsucd", ()),
    ".tec": ("tecplot", ("vertex",)),
    ".dat": ("tecplot", ("vertex",)),
    ".ply": ("ply", ("tetra", "hexahedron")),
}
# meshio's names for the cells of each dimension.
_SIMPLICES = ("vertex", "line", "triangle", "tetra")
_BOXES = ("vertex", "line", "quad", "hexahedron")
# A hexahedron's corners in VTK's order. The first four make a quadrilateral, and two a segment.
_CORNERS = np.array([(x, y, z) for z in (0, 1) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))])
# For each kind of cell, the corners that its axes lead to from the first, and its mirror image.
_ORIENTATIONS = {
    "vertex": ([], [0]),
    "line": ([1], [1, 0]),
    "triangle": ([1, 2], [0, 2, 1]),
    "quad": ([1, 3], [1, 0, 3, 2]),
    "tetra": ([1, 2, 3], [0, 2, 1, 3]),
    "hexahedron": ([1, 3, 4], [1, 0, 3, 2, 5, 4, 7, 6]),
}


def write_fields(path: str | os.PathLike, domain: Domain, data: xarray.Dataset, batch: int) -> None:
    """Write each function and channel of each variable in `data` as one array of point data.

    The variables have `batch` leading dimensions, then those of `domain`, then any of channels.
    Only `path` is written, and if that fails it is as it was.
    """
    import meshio

    path, (kind, cells) = Path(path).expanduser(), _cells(domain)
    file_format = _format(path, kind)
    dims = [str(dim) for dim in data["mean"].dims]
    space = dims[batch : batch + domain.ndim]
    others = [dim for dim in dims if dim not in space]
    endings = ["".join(each) for each in itertools.product(*(_endings(data[d]) for d in others))]
    point_data: dict[str, np.ndarray] = {}
    for name, values in data.items():
        rows = values.transpose(*others, *space).values.reshape(-1, domain.size).astype(float)
        point_data |= {f"{name}{ending}": row for ending, row in zip(endings, rows, strict=True)}
    points = domain.nodes if isinstance(domain, Mesh) else _grid_points(domain, data, space)
    points = np.pad(points, ((0, 0), (0, 3 - points.shape[1])))
    mesh = meshio.Mesh(
        points, [(kind, _oriented(kind, cells, points).astype(np.int32))], point_data
    )
    if not (path := path.resolve()).parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} to write in. Create it first.")
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        if file_format == "xdmf":  # whose arrays would otherwise replace any .h5 of the same name
            meshio.xdmf.write(draft, mesh, data_format="XML")
        elif file_format == "med":  # HDF5 may hide a failed write, so it writes to memory.
            meshio.med.write(buffer := BytesIO(), mesh)
            draft.write_bytes(buffer.getvalue())
        else:
            meshio.write(draft, mesh, file_format)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


def _oriented(kind: str, cells: np.ndarray, points: np.ndarray) -> np.ndarray:
    """`cells` with positive volumes. Those of a curved surface keep the side that they face."""
    axes, mirrored = _ORIENTATIONS[kind]
    points = points[:, np.ptp(points, axis=0) > 0]
    if points.shape[1] != len(axes):
        return cells
    inverted = np.linalg.det(points[cells[:, axes]] - points[cells[:, :1]]) < 0
    return np.where(inverted[:, None], cells[:, mirrored], cells)


def _format(path: Path, kind: str) -> str:
    suitable = {ending: name for ending, (name, lacks) in _FORMATS.items() if kind not in lacks}
    if (ending := path.suffix.lower()) not in suitable:
        raise ValueError(
            f"The ending of {path.name!r} names no format that holds {kind} cells with values at "
            f"their nodes. Use .vtu for ParaView, or another of {', '.join(suitable)}."
        )
    return suitable[ending]


def _cells(domain: Domain) -> tuple[str, np.ndarray]:
    """meshio's name for the cells, and their corners. Each point of a cloud is a cell."""
    remedy = "Write prediction.to_xarray() to netCDF instead."
    if isinstance(domain, Mesh):
        if domain.is_graph:
            raise ValueError(f"A graph's nodes have no positions for a viewer to show. {remedy}")
        cells = np.arange(domain.size)[:, None] if domain.cells is None else domain.cells
        return _SIMPLICES[cells.shape[1] - 1], cells
    if not domain.ndim:
        raise ValueError(f"Scalar outputs have no positions for a viewer to show. {remedy}")
    if domain.ndim > 3:
        raise ValueError(f"A viewer shows up to 3 axes, and the grid has {domain.ndim}. {remedy}")
    nodes = np.arange(domain.size).reshape(domain.shape).squeeze()
    steps = np.array(nodes.strides, int) // nodes.itemsize
    firsts = np.reshape(nodes[(slice(-1),) * nodes.ndim], (-1, 1))
    return _BOXES[nodes.ndim], firsts + _CORNERS[: 2**nodes.ndim, : nodes.ndim] @ steps


def _grid_points(grid: Domain, data: xarray.Dataset, space: list[str]) -> np.ndarray:
    """The nodes, at the coordinates that the data came with wherever those are numbers."""
    axes = [
        data[dim].values.astype(float) if data[dim].dtype.kind in "iuf" else own
        for dim, own in zip(space, grid.axis_coordinates, strict=True)
    ]
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(grid.size, -1)


def _endings(labels: xarray.DataArray) -> list[str]:
    """What each position along a dimension adds to an array's name: its label, if that is unique.

    Spaces and punctuation, which some formats forbid, become underscores.
    """

    def cleaned(values: np.ndarray) -> list[str]:
        return [re.sub(r"[^\w.-]", "_", f"_{labels.name}_{x}", flags=re.ASCII) for x in values]

    endings = cleaned(labels.values)
    return endings if len(set(endings)) == len(endings) else cleaned(np.arange(len(endings)))
