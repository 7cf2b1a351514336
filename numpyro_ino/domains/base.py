"""What the rest of the package asks of the place where functions live."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse


class NodeSet(ABC):
    """The part of a `Domain` that says which of a function's values are random."""

    __slots__ = ()

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """That of one scalar function's values."""

    @property
    @abstractmethod
    def free(self) -> np.ndarray:
        """False at the nodes whose output the boundary, or another node, determines."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def noise_factor(self) -> np.ndarray:
        """The multiple of the noise's variance at each node."""
        return np.asarray(self.free * 1.0)

    @property
    def fixed(self) -> np.ndarray:
        """True at the nodes where every output equals its prior mean."""
        return np.asarray(self.noise_factor == 0)

    def spread(self, values: Array) -> Array:
        """Outputs `(n, *shape, c)` from their values at the free nodes, `(n, free, c)`."""
        padded = jnp.pad(values, ((0, 0), (0, 1), (0, 0)))
        return padded[:, self._sources]

    def collect(self, weights: Array) -> Array:
        """The transpose of `spread`: weights on the free nodes from weights on all."""
        totals = jnp.zeros((len(weights), self.free.sum() + 1, weights.shape[-1]), weights.dtype)
        return totals.at[:, self._sources].add(weights)[:, :-1]

    @property
    def _sources(self) -> np.ndarray:
        """For each node, the free node whose value it takes, or their number if it is 0."""
        return np.where(self.free, np.cumsum(self.free).reshape(self.shape) - 1, self.free.sum())


@dataclass(frozen=True)
class WithChannels(NodeSet):
    """Each of `count` channels at each node of `domain`, as a node of its own."""

    domain: "Domain"
    count: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.domain.shape, self.count)

    @property
    def free(self) -> np.ndarray:
        return np.repeat(self.domain.free[..., None], self.count, -1)

    @property
    def noise_factor(self) -> np.ndarray:
        return np.repeat(self.domain.noise_factor[..., None], self.count, -1)

    @property
    def _sources(self) -> np.ndarray:
        flat = self.domain._sources[..., None] * self.count + np.arange(self.count)
        return np.minimum(flat, self.free.sum())


class Domain(NodeSet):
    """A finite set of nodes with quadrature weights. It is immutable and hashable.

    Functions on it have the shape `(n, *shape, channels)`.
    """

    __slots__ = ()

    @property
    @abstractmethod
    def nodes(self) -> np.ndarray:
        """The coordinates of each node, `(size, dimensions)`, in the order of `ravel`."""

    @property
    @abstractmethod
    def weights(self) -> np.ndarray:
        """Each node's share of the volume, of `shape`: an integral is a weighted sum."""

    @property
    @abstractmethod
    def bounded_axes(self) -> list[bool]:
        """For each axis of `shape`, whether it has ends, so that shifts are no symmetry."""

    @property
    @abstractmethod
    def fixed_axes(self) -> list[bool]:
        """For each axis of `shape`, whether a boundary along it fixes the outputs."""

    @abstractmethod
    def covers(self, other: "Domain") -> bool:
        """Whether `other` has nodes in the same region, with the same boundary."""

    @abstractmethod
    def interpolate(self, functions: Any, target: "Domain") -> Any:
        """Evaluate `functions` `(n, *shape, ...)` at the nodes of `target`, in the same region.

        An axis of length 1, which broadcasts, stays as it is.
        """

    @abstractmethod
    def interpolate_linearly(self, functions: Any, target: "Domain") -> Any:
        """As `interpolate`, by weights that are never negative, so that no value overshoots."""

    @abstractmethod
    def interpolation_error(self, functions: Array, target: "Domain") -> Array:
        """Estimate the squared error of `interpolate` on `(n, *shape, channels)`, from those."""

    @abstractmethod
    def same_nodes(self, other: "Domain") -> bool:
        """Whether `other` has these very nodes in this order, whatever its boundary."""

    @abstractmethod
    def padded(self) -> "Domain":
        """The same nodes with no boundary condition: beyond them a layer sees zeros."""

    @abstractmethod
    def differences(self, functions: np.ndarray) -> list[np.ndarray]:
        """The steps of `functions` between neighbouring nodes: one array for each axis."""

    @abstractmethod
    def bending_energy(self) -> sparse.csr_array:
        """The matrix of a function's squared curvature, whose typical entries are about 1."""

    @abstractmethod
    def shape_hint(self, name: str, shape: tuple[int, ...]) -> str:
        """The remedy for the argument `name`, whose `shape` is not that of functions here."""

    @abstractmethod
    def squared_gradient(self, functions: Array) -> Array:
        """Twice the squared slope at each node, with the domain's extent as the unit of length."""

    @abstractmethod
    def local_average(self, functions: Array, share: float) -> Array:
        """Average `functions` under a Gaussian window whose width is this `share` of the extent."""

    @property
    def axis_coordinates(self) -> tuple[np.ndarray, ...]:
        """A label for each position along each axis of `shape`."""
        return tuple(map(np.arange, self.shape))

    @property
    def axis_names(self) -> list[str]:
        """What each axis of `shape` is called, where the data gave it no name."""
        return list("xyz")[: self.ndim] if self.ndim <= 3 else [f"x{k}" for k in range(self.ndim)]

    @property
    def is_causal(self) -> bool:
        """Whether one of its axes is time."""
        return False

    def continues(self, other: "Domain") -> bool:
        """Whether `other` differs only in the start and the length of its time."""
        return False

    def check_same_domain(self, other: Any) -> None:
        """Raise unless this domain `covers` or `continues` the `other`."""
        if not isinstance(other, Domain):
            raise TypeError(f"grid must be a Grid or a Mesh, not {type(other).__name__}.")
        if self.covers(other) or self.continues(other):
            return
        if self.is_causal:
            raise ValueError(
                f"{other} has another step in time than {self}, or is periodic. A causal operator "
                "takes records of any length, but only with its own step: resample them."
            )
        raise ValueError(
            f"{other} is not on the domain of {self}. Give both the same length, origin and "
            "boundary; only the number and kind of points may differ."
        )

    def same_points(self, other: "Domain") -> bool:
        """Whether `other` has these very nodes and boundaries, however it describes them."""
        return self == other

    def refinement(self, other: "Domain") -> tuple[int, ...]:
        """How many times to split the cells along each axis, to be as fine as `other`."""
        return (1,) * self.ndim
