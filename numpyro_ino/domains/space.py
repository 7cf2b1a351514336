"""Where layers act: on a grid's torus, on the nodes of a mesh, or on single points."""

import math
from dataclasses import dataclass, field

import numpy as np

from numpyro_ino.domains.mesh.mesh import Mesh


@dataclass(frozen=True)
class Space:
    """The points between which a layer's covariance is evaluated.

    Attributes:
        target: The outputs' space, if this is the inputs' and the two are different domains.
    """

    shape: tuple[int, ...]
    target: "Space | None" = field(default=None, kw_only=True)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def lag_shape(self) -> tuple[int, ...]:
        """The shape in which a stationary covariance is stored. Without shifts it is a constant."""
        return (1,) * self.ndim

    @property
    def points(self) -> np.ndarray:
        """`(size, dimensions)`."""
        raise NotImplementedError

    @property
    def cell_volumes(self) -> np.ndarray:
        """Each point's weight in an integral, `(size,)`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Nodes(Space):
    """The nodes of a mesh."""

    mesh: Mesh

    @classmethod
    def of(cls, mesh: Mesh) -> "Nodes":
        return cls(mesh.shape, mesh)

    @property
    def points(self) -> np.ndarray:
        return self.mesh.points.copy()

    @property
    def cell_volumes(self) -> np.ndarray:
        return self.mesh.weights

    @property
    def angles(self) -> np.ndarray:
        """The nodes' coordinates, each moved and scaled to run from 0 to π."""
        coordinates = self.mesh.coordinates
        return (
            np.pi * (coordinates - coordinates.min(0)) / np.maximum(np.ptp(coordinates, 0), 1e-300)
        )
