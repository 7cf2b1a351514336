"""The points and cells in a mesh file."""

import contextlib
import io
import os
from pathlib import Path

import numpy as np

# The corners of the simplices that make up each of meshio's linear cells.
_SIMPLICES = {
    "line": [[0, 1]],
    "triangle": [[0, 1, 2]],
    "quad": [[0, 1, 2], [0, 2, 3]],
    "tetra": [[0, 1, 2, 3]],
}


def read_mesh(
    path: str | os.PathLike, file_format: str | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """The file's points, and its cells of the highest dimension, as simplices; or None."""
    import meshio

    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    # meshio prints each reader's complaint, and ends the process if none succeeds.
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            mesh = meshio.read(path, file_format)
        except (Exception, SystemExit) as error:
            raise ValueError(
                f"meshio cannot read {path}. If the file is whole, name its format with "
                'file_format=, as in "gmsh" or "vtu".'
            ) from error
    if not (dimension := max((block.dim for block in mesh.cells if len(block)), default=0)):
        return mesh.points, None
    blocks = [block for block in mesh.cells if block.dim == dimension and len(block)]
    if others := sorted({block.type for block in blocks} - set(_SIMPLICES)):
        raise ValueError(
            f"{path} has cells of the types {others}, and a Mesh takes {list(_SIMPLICES)}. Export "
            "it with linear triangles or tetrahedra, or take its nodes as a point cloud: "
            "Mesh(meshio.read(path).points)."
        )
    simplices = [x.data[:, _SIMPLICES[x.type]].reshape(-1, dimension + 1) for x in blocks]
    return mesh.points, np.concatenate(simplices)
