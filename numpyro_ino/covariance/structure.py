"""What a covariance operator needs of a kernel: a description, and a map of covariances."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

from jax import Array

from numpyro_ino.covariance.forms import Form
from numpyro_ino.covariance.nodes import NodeCovariance
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.domains.space import Space
from numpyro_ino.domains.spectral.torus import Torus
from numpyro_ino.domains.symmetry import Group

# One layer's map, for any tile of function pairs.
CovarianceMap = Callable[[Form], Form]


class Separability(Enum):
    """How a covariance depends on the two points, for all pairs of functions alike."""

    CONSTANT = "not at all"
    SEPARABLE = "through one correlation, times a level for each pair"
    GENERAL = "in any way"


@dataclass(frozen=True)
class Structure:
    """What is known of the functions between two layers, before anything is computed.

    A layer states the first five fields. The others are gathered along the way.

    Attributes:
        stationary: Their covariance depends on the lag alone. On a mesh it is then a constant.
        gaussian: They come straight from a random linear layer.
        channels: How many channels they have, while they are still the inputs or coordinates.
        cause: The layer that lost stationarity, or first failed to create it.
        factored: Their covariance is still a sum of products of the inputs.
        costly: Some layer so far has held a covariance in full, at points² values a pair.
        symmetric: No layer so far can tell a point from its mirror image in a wall.
        without_entries: The first layer that cannot give single entries of its covariance.
        separability: Whether their covariance is a Kronecker product.
        group: That over which the whole operator is averaged. The other fields describe it before.
    """

    stationary: bool = False
    gaussian: bool = False
    channels: int | None = None
    cause: Any = None
    factored: bool = False
    costly: bool = False
    symmetric: bool = True
    without_entries: Any = None
    separability: Separability = Separability.GENERAL
    group: Group | None = None


class Layers(Protocol):
    """The part of `Kernel` that a `CovarianceOperator` calls."""

    @property
    def ends_in_pool(self) -> bool: ...

    @property
    def own_channels(self) -> int | None: ...

    @property
    def is_linear(self) -> bool: ...

    @property
    def causal_layers(self) -> list[Any]: ...

    def for_channel(self, index: Array) -> "Layers": ...

    def output_structure(self, channels: int, space: Space) -> Structure: ...

    def bind(self, diagonal: Form) -> CovarianceMap: ...

    def tangent(self) -> "Layers": ...


class Deviation(Protocol):
    """The part of `Residual`, or of a sum of those, that a `CovarianceOperator` calls."""

    @property
    def terms(self) -> tuple[Any, ...]: ...

    @property
    def shared(self) -> tuple[Any, ...]: ...

    def lags(self, torus: Torus) -> Array: ...

    def between_points(self, rows: Grid, columns: Grid) -> Array: ...

    def between_nodes(self, mesh: Mesh) -> NodeCovariance: ...

    def is_invariant(self, group: Group) -> bool: ...
