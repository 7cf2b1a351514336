"""The nodes, the cells and the named groups in a mesh file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from numpyro_ino.domains.mesh import elements, formats
from numpyro_ino.domains.mesh.checks import checked_points
from numpyro_ino.domains.mesh.seams import first_copies, parts

if TYPE_CHECKING:
    import meshio


class MeshFile(NamedTuple):
    """What a file holds, with the cells of its highest dimension split into simplices.

    Attributes:
        points, cells: Of the nodes that are kept. A file of points alone has no cells.
        kept: The index in the file of each of those nodes.
        new: For each node of the file, the node that it became; or -1.
        owners: The cell that each simplex is a part of, by the number of cells that are counted:
            all in the file, or those of the highest dimension.
        groups: The file's nodes in each group, by its name.
    """

    points: np.ndarray
    cells: np.ndarray | None
    kept: np.ndarray
    new: np.ndarray
    owners: dict[int, np.ndarray]
    groups: dict[str, np.ndarray]

    def mask(self, names: Sequence[str]) -> np.ndarray:
        """True at the nodes of any of these groups."""
        for name in names:
            if name not in self.groups:
                raise ValueError(
                    f"The file has no group or set {name!r} that lists nodes or cells. It has "
                    f"{sorted(self.groups) or 'none'}. Pass some of their names as fixed, or "
                    '"boundary", or a mask.'
                )
        nodes = np.concatenate([self.groups[name] for name in names])
        return np.isin(np.arange(len(self.points)), self.new[nodes])


def read_mesh(
    path: str | os.PathLike, file_format: str | None, drop_unused: bool, merge: bool
) -> MeshFile:
    """Read a file. The options are those of `Mesh.from_file`."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    mesh = formats.read(path, file_format)
    points, blocks = checked_points(mesh.points), [x for x in mesh.cells if len(x)]
    if not (dimension := max((block.dim for block in blocks), default=0)):
        nodes = np.arange(len(points))
        return MeshFile(points, None, nodes, nodes, {}, _groups(mesh))
    highest = [(x.type, x.data) for x in blocks if x.dim == dimension]
    cells, owners = elements.split(points, highest)
    first = _used_copies(points, cells)
    if (first[cells] != cells).any():
        # An STL file does not say which corners are one node, so it cannot mean a crack.
        if not (merge or formats.name(path, file_format) == "stl"):
            _check_no_crack(path, first, cells)
        cells, owners = elements.split(points, [(kind, first[x]) for kind, x in highest])
    counted = np.concatenate([np.full(len(x), x.dim == dimension) for x in blocks])
    by_count = {int(counted.sum()): owners, len(counted): np.flatnonzero(counted)[owners]}
    kept = np.unique(cells if drop_unused else first)
    new = np.where(np.isin(first, kept), np.searchsorted(kept, first), -1)
    return MeshFile(points[kept], new[cells], kept, new, by_count, _groups(mesh))


def _used_copies(points: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """For each node, its first copy that a cell uses: the others may hold no values."""
    first, used, chosen = first_copies(points, cells), np.unique(cells), np.arange(len(points))
    copies, where = np.unique(first[used], return_index=True)
    chosen[copies] = used[where]
    return chosen[first]


def _groups(mesh: "meshio.Mesh") -> dict[str, np.ndarray]:
    sets = {name: x for name, x in mesh.cell_sets.items() if not name.startswith("gmsh:")}
    if tags := mesh.cell_data.get("gmsh:physical"):  # Gmsh 2 has no sets.
        blocks = list(zip(mesh.cells, tags, strict=True))
        for name, tag in mesh.field_data.items():
            sets[name] = [
                np.flatnonzero((x == tag[0]) & (block.dim == tag[-1])) for block, x in blocks
            ]
    groups = {}
    for name, rows in sets.items():
        if rows and all(isinstance(x, np.ndarray) for x in rows):
            members = zip(mesh.cells, rows, strict=False)
            groups[name] = np.concatenate(
                [block.data[x.astype(int)].ravel() for block, x in members]
            )
    groups |= {name: np.asarray(x) for name, x in mesh.point_sets.items()}
    return {name: x.astype(int) for name, x in groups.items() if len(x)}


def _check_no_crack(path: Path, first: np.ndarray, cells: np.ndarray) -> None:
    """Copies of a node join separate blocks or cells. Within one block they may be meant."""
    blocks = parts(len(first), cells[:, :-1], cells[:, 1:])
    repeats = np.ones(len(first), bool)
    repeats[np.unique(np.c_[first, blocks], axis=0, return_index=True)[1]] = False
    # Two corners of one cell at one place only collapse it.
    alike = first[cells][:, None] == first[cells][..., None]
    repeats[cells[alike.sum(-1) > 1]] = False
    if repeats.any():
        raise ValueError(
            f"{repeats.sum()} nodes of {path} repeat another's coordinates within one connected "
            f"part, the first being node {repeats.argmax()}. If that is a seam, pass merge=True. "
            "If it is a crack, move its sides apart by a fiftieth of a cell."
        )
