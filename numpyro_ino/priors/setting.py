"""What a prior knows of the data: the arguments that all the priors share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
from jax.typing import ArrayLike

from numpyro_ino.checks import output_domain, read_channels
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import as_grid
from numpyro_ino.domains.mesh.mesh import FEW_EIGENPAIRS, Mesh
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.domains.symmetry import Group, Symmetry
from numpyro_ino.precision import array_module
from numpyro_ino.solvers import Solver

# So many inputs give the gain of a first layer, which only sets a hyperparameter's unit.
_EXAMPLES = 32
# A global prior on a mesh of more nodes keeps few eigenpairs, which keeps NUTS affordable.
_MOST_EIGENPAIRS = 250


class Options(TypedDict, total=False):
    """The keywords of every prior.

    Attributes:
        parameters, input_grid, out_channels, observed, loc: As in `InfiniteNO`.
        scale: The outputs' typical size, 1 by default. Amplitudes and `noise` are multiples of it.
        noise: Its standard deviation, if it is known. Otherwise the site `noise` is sampled.
        groups: `(n,)` labels. Functions that share one also share a residual, whose sites start
            with `group_`.
        symmetries: Those that the operator has. Its variance is raised to make up for them.
        solver: As in `InfiniteNO`; but `"auto"` takes `Inducing` where exact ones are too slow.
        slope_unit: Where the outputs were scaled point by point, the typical scale over each one's,
            `(*grid.shape, out_channels)`. A slope is then the same everywhere in the data's units.
        lags, feedback: For the causal priors, as in `Signals`. With feedback, the last of the
            inputs' channels are the outputs of one step before.
    """

    parameters: ArrayLike | None
    input_grid: Domain | InputDomain | None
    out_channels: int | None
    observed: ArrayLike | None
    loc: ArrayLike
    scale: ArrayLike
    noise: ArrayLike | None
    groups: ArrayLike | Sequence | None
    symmetries: Sequence[Symmetry]
    solver: str | Solver
    slope_unit: ArrayLike | None
    lags: int
    feedback: int


@dataclass(frozen=True, eq=False)
class Setting:
    """The arguments of a prior, checked.

    Attributes:
        outputs, source: The outputs' domain, and where the inputs lie.
        examples: Some inputs as the layers read them, with the parameters, over `sizes`.
        sizes: Each channel's root mean square, or 1 if that is 0.
        functions, runs: How many of the channels are functions, and how many runs there are.
    """

    outputs: Domain
    source: InputDomain
    examples: Any
    sizes: Any
    functions: int
    runs: int
    group: Group

    @classmethod
    def of(cls, inputs: Any, grid: Domain | None, options: Options) -> "Setting":
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(
                f"A prior has no option {min(unknown)!r}, only {list(Options.__annotations__)}."
            )
        if np.ndim(options.get("scale", 1.0)):
            raise ValueError(
                "scale must be one number. For channels of different sizes, pass the data through "
                "Standardisation."
            )
        given, symmetries = options.get("input_grid"), options.get("symmetries") or ()
        outputs = output_domain(grid, given, inputs is not None)
        source = InputDomain.of(given, outputs)
        channels, scalars = read_channels(inputs, options.get("parameters"), source, outputs)
        xp, count = array_module(channels), channels.shape[-1]
        sizes = xp.sqrt(xp.mean(channels.reshape(-1, count) ** 2, 0))
        sizes = xp.where(sizes > 0, sizes, 1)
        examples = channels[:: -(-len(channels) // _EXAMPLES)] / sizes
        group = Group((symmetries,) if isinstance(symmetries, Symmetry) else tuple(symmetries))
        return cls(outputs, source, examples, sizes, count - scalars, len(channels), group)

    @property
    def grid(self) -> Domain:
        """That on which the layers read the inputs."""
        return self.source.read_on(self.outputs)

    @property
    def channels(self) -> int:
        return len(self.sizes)

    @property
    def isotropic(self) -> bool:
        """Whether all axes share their hyperparameters, as an exchange of them needs."""
        return bool(self.group.swaps)

    @property
    def lengths(self) -> np.ndarray:
        return extents(self.grid)

    @property
    def cell(self) -> float:
        """The finest spacing, as a share of its axis's length."""
        return float(np.min(cells(self.grid), initial=0.25))

    def require(
        self, prior: str, *, functions: bool = False, on: type = Domain, crosses: bool = False
    ) -> None:
        """Refuse data that do not suit a `prior`.

        Args:
            functions: Whether it needs input functions.
            on: The kind of domain that it can read.
            crosses: Whether it can cross to another domain.
        """
        if functions and not self.functions:
            raise ValueError(f'The {prior} prior needs input functions. For scalars, use "metric".')
        if not crosses and (self.source.crosses or not self.outputs.ndim):
            raise ValueError(
                f"The inputs are not on the domain of the outputs, and the {prior} prior has no "
                'MaternIntegral with which to cross. Use "linear", "pooled" or "metric".'
            )
        if not isinstance(self.grid, on):
            raise ValueError(
                f"The {prior} prior reads its inputs on a {on.__name__}, not on {self.grid}. On "
                'any domain there are "local", "linear", "pooled" and "metric".'
            )


def padded(domain: Domain) -> Domain:
    """For a prior that sees zeros beyond a wall, and not a boundary condition."""
    return domain.padded()


def padded_and_smooth(domain: Domain) -> Domain:
    """As `padded`, for a prior that acts on a mesh through its eigenpairs."""
    if isinstance(domain, Mesh) and domain.eigenpair_count > _MOST_EIGENPAIRS:
        return Mesh.from_geometry(domain.geometry, None, FEW_EIGENPAIRS)
    return domain.padded()


def extents(domain: Domain) -> np.ndarray:
    """The length of each axis, or a scalar if there is just one, as on a mesh."""
    lengths = domain.geometry.extent if isinstance(domain, Mesh) else as_grid(domain).length
    return np.array(lengths).squeeze()


def cells(domain: Domain) -> Any:
    """The spacing along each axis as a share of its length, and at most a quarter."""
    if isinstance(domain, Mesh):
        lengths = domain.geometry.edge_lengths
        return min(np.median(lengths) / domain.geometry.extent, 0.25) if lengths.size else 0.25
    return 1 / np.maximum(as_grid(domain).shape, 4).squeeze()


def volume(domain: Domain) -> float:
    """That over which layers integrate."""
    return domain.volume if isinstance(domain, Mesh) else as_grid(domain).torus.volume
