"""Symmetries of an operator, and the group that they generate."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any

import numpy as np


@dataclass(frozen=True, kw_only=True, repr=False)
class Symmetry:
    """A change of the inputs, and the change that it makes in the outputs.

    It maps an input f to `inputs`·f(gx), and its output u to `outputs`·u(gx), where g mirrors and
    exchanges axes. On a periodic or Dirichlet axis with `"left"` points, a mirror takes the point j
    to −j mod m, and on any other axis to m − 1 − j. On a mesh the axes are those of its points, and
    a mirror is about the middle of their bounding box. It must map the nodes onto themselves.

    Args:
        flip: The axis, or the axes, to mirror.
        swap: A pair of axes to exchange. With a `flip` of one of them, that is a quarter turn.
        inputs, outputs: 1 or −1; or one of those for each channel.

    Examples:
        >>> Symmetry(flip=0, inputs=-1, outputs=-1)  # Burgers' equation: u(x) → −u(−x)
        Symmetry(flip=0, inputs=-1, outputs=-1)
    """

    flip: int | Sequence[int] = ()
    swap: Sequence[int] | None = None
    inputs: int | Sequence[int] = 1
    outputs: int | Sequence[int] = 1

    def __post_init__(self) -> None:
        swap = None if self.swap is None else _axes("swap", self.swap)
        if swap is not None and len(swap) != 2:
            raise ValueError(f"swap must be a pair of axes, such as (0, 1), not {self.swap!r}.")
        tidy: dict[str, Any] = {"flip": _axes("flip", self.flip), "swap": swap}
        tidy |= {name: _signs(name, getattr(self, name)) for name in ("inputs", "outputs")}
        for name, value in tidy.items():
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        values = {x.name: getattr(self, x.name) for x in fields(self)}
        given = {x.name: values[x.name] for x in fields(self) if values[x.name] != x.default}
        if np.size(self.flip) == 1:
            given["flip"] = np.asarray(self.flip).item()
        return f"Symmetry({', '.join(f'{name}={value}' for name, value in given.items())})"


def _axes(name: str, value: Any) -> tuple[int, ...]:
    try:
        axes = sorted(map(operator.index, np.ravel(value)))
    except TypeError:
        axes = [-1]
    if min(axes, default=0) < 0 or len(set(axes)) < len(axes):
        raise ValueError(f"{name} takes different axes of the grid, counted from 0, not {value!r}.")
    return tuple(axes)


def _signs(name: str, value: Any) -> int | tuple[int, ...]:
    if np.ndim(value) > 1 or not np.size(value) or not np.isin(value, (1, -1)).all():
        raise ValueError(f"{name} must be 1 or -1, or one of those per channel, not {value!r}.")
    return tuple(map(int, value)) if np.ndim(value) else int(value)


@dataclass(frozen=True)
class Element:
    """One member of a group. It reorders a function's axes, mirrors some, and changes signs.

    Attributes:
        source, flipped: For each axis of the result, the axis that it comes from, and whether it is
            mirrored. Further axes stay as they are.
        inputs, outputs: A sign for each channel, or one for all.
    """

    source: tuple[int, ...]
    flipped: tuple[bool, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def __matmul__(self, first: "Element") -> "Element":
        """`first`, and then this one."""
        return Element(
            tuple(first.source[k] for k in self.source),
            tuple(x != first.flipped[k] for k, x in zip(self.source, self.flipped, strict=True)),
            tuple(np.multiply(self.inputs, first.inputs).tolist()),
            tuple(np.multiply(self.outputs, first.outputs).tolist()),
        )

    @property
    def inverse(self) -> "Element":
        source = tuple(np.argsort(self.source).tolist())
        return Element(source, tuple(self.flipped[k] for k in source), self.inputs, self.outputs)

    def steps(self, ndim: int) -> list[tuple[int, bool]]:
        """`source` and `flipped` for each of a grid's axes. Scalars have none to move."""
        own = list(zip(self.source, self.flipped, strict=True))
        return (own + [(k, False) for k in range(len(own), ndim)])[:ndim]


@dataclass(frozen=True)
class Group:
    """The group that some `symmetries` generate.

    Attributes:
        walls, input_walls: The axes whose first point lies on a Dirichlet wall, in the data as
            `fit` was given them. They keep their mirror when they are padded, and the layers see
            no more of the inputs at that point than at its image, which the grid lacks.
        predictions, parameters: How many channels `fit` has put after the inputs' own: an earlier
            stage's outputs, and scalars that no symmetry changes.
    """

    symmetries: tuple[Symmetry, ...]
    walls: tuple[int, ...] = ()
    input_walls: tuple[int, ...] = ()
    predictions: int = 0
    parameters: int = 0

    def __post_init__(self) -> None:
        for each in self.symmetries:
            if not isinstance(each, Symmetry):
                raise TypeError(
                    f"A symmetry must be a Symmetry, such as Symmetry(flip=0), not {each!r}."
                )
        identity = self.elements[0]
        unmoved = identity.source, identity.flipped, identity.inputs
        if any((g.source, g.flipped, g.inputs) == unmoved for g in self.elements[1:]):
            raise ValueError(
                f"{list(self.symmetries)} change the sign of an output and leave its input as it "
                "is, so that output would be zero. Check their signs."
            )

    @property
    def elements(self) -> tuple[Element, ...]:
        """All of them, the identity first."""
        return _generated(self.symmetries)

    @property
    def order(self) -> int:
        return len(self.elements)

    @property
    def output_signs(self) -> np.ndarray:
        """`(channels, order)`, with one row if all channels have the same."""
        signs = np.array([g.outputs for g in self.elements], float).T
        return signs[:1] if (signs == signs[0]).all() else signs

    def input_signs(self, element: Element, channels: int) -> np.ndarray:
        """Those that `element` gives to inputs of so many `channels`."""
        own = np.resize(element.inputs, channels - self.predictions - self.parameters)
        return np.r_[own, np.resize(element.outputs, self.predictions), [1] * self.parameters]

    @property
    def swaps(self) -> list[tuple[int, ...]]:
        """The pairs of axes that its symmetries exchange."""
        return [tuple(x.swap) for x in self.symmetries if x.swap]

    def flips(self, axis: int) -> bool:
        """Whether any element mirrors this axis."""
        return any(g.steps(axis + 1)[axis][1] for g in self.elements)

    def check_channels(self, side: str, count: int) -> None:
        """Raise unless the signs of the `"inputs"` or `"outputs"` suit so many channels."""
        count -= (self.predictions + self.parameters) * (side == "inputs")
        for each in self.symmetries:
            if np.shape(signs := getattr(each, side)) not in ((), (count,)):
                raise ValueError(
                    f"{each} has {len(signs)} signs for {side} with {count} channels. Give one "
                    "sign, or one for each channel."
                )


def element_of(symmetry: Symmetry) -> Element:
    """`symmetry` itself, as a member of the group that it generates."""
    return Group((symmetry,)).elements[:2][-1]


@lru_cache
def _generated(symmetries: tuple[Symmetry, ...]) -> tuple[Element, ...]:
    named = [k for x in symmetries for k in (*np.ravel(x.flip), *(x.swap or ()))]
    ndim = 1 + max(named, default=-1)
    ones = {side: _ones(side, symmetries) for side in ("inputs", "outputs")}

    def element(symmetry: Symmetry) -> Element:
        exchanged = dict(zip(symmetry.swap or (), (symmetry.swap or ())[::-1], strict=True))
        return Element(
            tuple(exchanged.get(k, k) for k in range(ndim)),
            tuple(k in np.ravel(symmetry.flip) for k in range(ndim)),
            *(tuple((x * getattr(symmetry, side)).tolist()) for side, x in ones.items()),
        )

    generators, found = list(map(element, symmetries)), [element(Symmetry())]
    for known in found:  # which grows until it is closed
        found += [x for x in dict.fromkeys(g @ known for g in generators) if x not in found]
    return tuple(found)


def _ones(side: str, symmetries: tuple[Symmetry, ...]) -> np.ndarray:
    counts = {np.size(x) for each in symmetries if np.ndim(x := getattr(each, side))}
    if len(counts) > 1:
        raise ValueError(
            f"{list(symmetries)} differ in their number of signs for the {side}. Give each one "
            "sign, or one for each channel."
        )
    return np.ones(max(counts, default=1), int)
