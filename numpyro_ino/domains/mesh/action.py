"""How mirrors about the middle of a mesh's bounding box move its nodes."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from numpyro_ino.domains.mesh.interpolation import Stencil
from numpyro_ino.domains.mesh.mesh import Mesh

# A node's image may miss another node by this share of the distance to that one's neighbour, as
# files round coordinates.
_SLACK = 1e-3
# Two operators are the same if they differ by less than this share.
_ROUNDING = 1e-9

Steps = tuple[tuple[int, bool], ...]


class MovedNodes(NamedTuple):
    """Output points that are interpolated from the moved nodes of `domain`."""

    domain: Mesh
    stencil: Stencil

    def restore(self, values: Any, position: int) -> Any:
        """Replace the axis `position`, which runs over the nodes, by one over the points."""
        return self.stencil(values, position)


@lru_cache(maxsize=256)
def permutation(mesh: Mesh, steps: Steps) -> np.ndarray | None:
    """For each node, the one whose value it takes; or None if the nodes do not match.

    Args:
        steps: As `Element.steps` gives them for the axes of the points.
    """
    if steps == tuple((k, False) for k in range(len(steps))):
        return np.arange(mesh.size)
    centred = mesh.points - (mesh.points.min(0) + mesh.points.max(0)) / 2
    sources = np.empty_like(centred)
    for k, (source, flipped) in enumerate(steps):
        sources[:, source] = -centred[:, k] if flipped else centred[:, k]
    distances, nodes = KDTree(centred).query(sources, 2)
    matched = (distances[:, 0] <= _SLACK * distances[:, 1]).all()
    return nodes[:, 0] if matched and len(set(nodes[:, 0])) == mesh.size else None


@lru_cache(maxsize=256)
def keeps_laplacian(mesh: Mesh, steps: Steps) -> bool:
    """Whether that `permutation` also leaves the weights and the stiffness as they are."""
    nodes, stiffness, weights = permutation(mesh, steps), mesh.stiffness, mesh.weights
    change = abs(stiffness[nodes][:, nodes] - stiffness).max()
    same_weights = np.allclose(weights[nodes], weights, rtol=_ROUNDING, atol=0)
    return bool(same_weights and change <= _ROUNDING * abs(stiffness).max())
