"""The kernel algebra: layers, in sequence and in parallel."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_ino.grid import Grid, Torus
from numpyro_ino.kernels.forms import Form
from numpyro_ino.kernels.parameters import show

Step = Callable[[Form], Form]


@dataclass(frozen=True)
class Structure:
    """What is known of the functions between two layers, before anything is computed.

    Attributes:
        stationary: Their covariance depends on the lag alone.
        gaussian: They come straight from a random linear layer.
        channels: How many channels they have, while they are still the inputs or coordinates.
        cause: The layer that lost stationarity, or first failed to create it.
        factored: Their covariance is still a sum of products of the inputs.
        costly: Some layer so far has held a covariance in full, at points² values a pair.
    """

    stationary: bool = False
    gaussian: bool = False
    channels: int | None = None
    cause: "Kernel | None" = None
    factored: bool = False
    costly: bool = False


class Kernel(eqx.Module):
    """A prior over operators. Join layers with `a >> b` (a, then b) and `a + b` (in parallel).

    A kernel is a pytree whose leaves are its hyperparameters.

    Examples:
        >>> from numpyro_ino import FourierConv, Linear, ReLU
        >>> FourierConv(5) + Linear() >> ReLU() >> Linear()
        FourierConv(5) + Linear() >> ReLU() >> Linear()
    """

    # False for a layer that can tell a point from its mirror image in a wall.
    symmetric: ClassVar[bool] = True

    @property
    def reads_input(self) -> bool:
        """False if the output is the same whatever comes in."""
        return True

    def structure(self, incoming: Structure, torus: Torus) -> Structure:
        """Describe the output, and refuse an input or a grid that does not suit."""
        raise NotImplementedError

    def bind(self, own: Form) -> Step:
        """The map of covariances, given `own`: that of each function with itself.

        Whatever is the same for all pairs is computed here, and not again for each tile.
        """
        raise NotImplementedError

    def layers(self) -> Iterator["Kernel"]:
        """The single layers, in the order written."""
        yield self

    def covariance(self, f1: ArrayLike, f2: ArrayLike, grid: Grid) -> Array:
        """The covariance between the outputs for two sets of input functions.

        Args:
            f1, f2: `(n, *grid.shape)` or `(n, *grid.shape, channels)`.

        Returns:
            `(n1, *grid.shape, n2, *grid.shape)`.

        Examples:
            >>> from numpyro_ino import Grid, Linear
            >>> Linear(2.0).covariance(np.ones((3, 8)), np.ones((5, 8)), Grid(8)).shape
            (3, 8, 5, 8)
        """
        from numpyro_ino.kernels.gram import covariance  # a Gram holds a kernel

        return covariance(self, f1, f2, grid)

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum(_members(self, Sum, "+") + _members(other, Sum, "+"))

    def __rshift__(self, other: "Kernel") -> "Kernel":
        first, second = _members(self, Chain, ">>"), _members(other, Chain, ">>")
        if not second[0].reads_input:
            name = type(next(second[0].layers())).__name__
            warnings.warn(
                f"{name} ignores its input, so after >> it discards the layers before it, and "
                "gives the same outputs for every input. To add it to a layer, use +, as in "
                "MaternConv(...) + Bias() >> Erf().",
                stacklevel=2,
            )
        return Chain(first + second)

    def __repr__(self) -> str:
        arguments, skipped = [], False
        for name, entry in inspect.signature(type(self).__init__).parameters.items():
            if name == "self" or entry.kind != entry.POSITIONAL_OR_KEYWORD:
                continue
            text = show(getattr(self, name))
            default = float(entry.default) if entry.default == 1 else entry.default
            if default is not entry.empty and text == show(default):
                skipped = True
            else:
                arguments.append(f"{name}={text}" if skipped else text)
        return f"{type(self).__name__}({', '.join(arguments)})"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__repr__" not in vars(cls):  # or the dataclass machinery would write its own
            cls.__repr__ = Kernel.__repr__  # type: ignore[method-assign]

    def _check_axes(self, torus: Torus, *names: str) -> None:
        for name in names:
            if (shape := np.shape(getattr(self, name))) not in ((), (torus.ndim,)):
                raise ValueError(
                    f"{self}: {name} has shape {shape}, but the grid has {torus.ndim} axes. A "
                    "vector means one value per axis; for a batch of kernels, use jax.vmap."
                )


class Chain(Kernel):
    """Layers in sequence: what `>>` builds."""

    parts: tuple[Kernel, ...]

    @property
    def reads_input(self) -> bool:
        return all(part.reads_input for part in self.parts)

    def structure(self, incoming: Structure, torus: Torus) -> Structure:
        costly = False
        for part in self.parts:
            incoming = part.structure(incoming, torus)
            costly |= incoming.costly or not (incoming.stationary or incoming.factored)
        return replace(incoming, costly=costly)

    def bind(self, own: Form) -> Step:
        steps = [self.parts[0].bind(own)]
        for part in self.parts[1:]:
            own = steps[-1](own)
            steps.append(part.bind(own))
        return lambda form: reduce(lambda state, step: step(state), steps, form)

    def layers(self) -> Iterator[Kernel]:
        for part in self.parts:
            yield from part.layers()

    def __repr__(self) -> str:
        return " >> ".join(map(repr, self.parts))


class Sum(Kernel):
    """Independent branches on one input: what `+` builds."""

    parts: tuple[Kernel, ...]

    @property
    def reads_input(self) -> bool:
        return any(part.reads_input for part in self.parts)

    def structure(self, incoming: Structure, torus: Torus) -> Structure:
        branches = [gaussian_structure(part, incoming, torus) for part in self.parts]
        return replace(
            next((branch for branch in branches if not branch.stationary), branches[0]),
            factored=all(branch.factored for branch in branches),
            costly=any(branch.costly for branch in branches),
        )

    def bind(self, own: Form) -> Step:
        steps = [part.bind(own) for part in self.parts]
        return lambda form: reduce(add, (step(form) for step in steps))

    def layers(self) -> Iterator[Kernel]:
        for part in self.parts:
            yield from part.layers()

    def __repr__(self) -> str:
        return " + ".join(f"({p!r})" if isinstance(p, Chain) else repr(p) for p in self.parts)


def gaussian_structure(kernel: Kernel, incoming: Structure, torus: Torus) -> Structure:
    """The structure of a whole kernel or a branch, which must be a Gaussian process."""
    structure = kernel.structure(incoming, torus)
    if not structure.gaussian:
        raise ValueError(
            f"{kernel} is no Gaussian process: a kernel, and each branch of a sum, must end in a "
            f"random linear layer. Add one, as in ({kernel} >> Linear())."
        )
    return structure


def keeping_stationarity(layer: Kernel, incoming: Structure) -> Structure:
    """The output of a random linear layer that neither creates nor destroys stationarity."""
    cause = None if incoming.stationary else incoming.cause or layer
    return replace(incoming, gaussian=True, channels=None, cause=cause)


def check_kernel(kernel: Any, where: str = "kernel") -> None:
    if not isinstance(kernel, Kernel):
        hint = f" Call it: {kernel.__name__}(...)." if isinstance(kernel, type) else ""
        raise TypeError(
            f"{where} must be built from layers, such as MaternConv(0.1, 1.5) >> Erf() >> "
            f"Linear(), not {type(kernel).__name__}.{hint}"
        )


def _members(kernel: Kernel, kind: type[Chain] | type[Sum], sign: str) -> tuple[Kernel, ...]:
    check_kernel(kernel, f"Each side of {sign}")
    return kernel.parts if isinstance(kernel, kind) else (kernel,)  # type: ignore[attr-defined]
