"""Refusing labelled arguments of an `InfiniteNO` that would pair up wrongly by position.

A model's plain arrays, such as an inferred mean, follow the order of its labelled ones. Reordering
a labelled argument would part it from those, so a disagreement is refused and not aligned.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas
import xarray

from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.labels.axes import direction, matching_order
from numpyro_ino.labels.runs import is_default


class Role(NamedTuple):
    """What an axis of an array counts; and for an axis of a domain, that domain."""

    name: str
    domain: Domain | None = None


RUNS = Role("runs")


class Dimension(NamedTuple):
    """One axis of a labelled argument.

    Attributes:
        numbered: Whether its labels are pandas's default ones, which may or may not be meant.
    """

    role: Role
    argument: str
    name: Hashable
    labels: tuple
    numbered: bool


@dataclass(frozen=True)
class Dimensions:
    """The axes of all the labelled arguments so far. It is hashable, and passes through `jit`."""

    known: tuple[Dimension, ...] = ()

    def joined(self, argument: str, values: object, roles: Sequence[Role]) -> "Dimensions":
        """Add those of `values`, whose last axes have these `roles`. ValueError if they clash."""
        own = [
            Dimension(role, argument, name, tuple(index), numbered)
            for role, (name, index, numbered) in zip(roles[::-1], _axes(values)[::-1], strict=False)
        ]
        counted = {role.name for role in roles}
        for new in own:
            for old in self.known:
                if old.role.name == new.role.name:
                    _check_labels(new, old)
                elif new.name is not None and new.name == old.name and old.role.name in counted:
                    raise ValueError(
                        f"The dimension {new.name!r} stands for the {old.role.name} in "
                        f"{old.argument}, but by its position for the {new.role.name} in "
                        f"{argument}. Give both the order (runs, *axes, channels), with transpose "
                        "and expand_dims."
                    )
        return Dimensions((*self.known, *own))

    @property
    def runs(self) -> pandas.Index | None:
        """The labels of the runs, from the first argument that has any."""
        labelled = (x for x in self.known if x.role == RUNS and x.labels)
        return next((pandas.Index(x.labels) for x in labelled), None)

    def without_runs(self) -> "Dimensions":
        return Dimensions(tuple(x for x in self.known if x.role != RUNS))


def output_roles(domain: Domain, channels: int | None) -> list[Role]:
    axes = (Role(f"points of axis {k}", domain) for k in range(domain.ndim))
    return [RUNS, *axes, *[Role("output channels")] * bool(channels)]


def input_roles(inputs: object, source: InputDomain, single: bool = False) -> list[Role]:
    """Those of all the axes of `inputs`, which are on `source.given` and may be a `single` one."""
    whose = "input " * source.crosses
    axes = (Role(f"points of {whose}axis {k}", source.given) for k in range(source.given.ndim))
    return [RUNS, *axes, Role("input channels")][single:][: len(_axes(inputs))]


def parameter_roles(parameters: object, single: bool = False) -> list[Role]:
    """Those of the axes of `parameters`, which may be those of a `single` run."""
    return [RUNS, Role("parameters")][single:][: len(_axes(parameters))]


def _axes(values: object) -> list[tuple[Hashable, Sequence, bool]]:
    """Each axis's name, its labels, and whether those are pandas's default ones."""
    if isinstance(values, pandas.DataFrame | pandas.Series):
        return [(x.name, x, is_default(x)) for x in values.axes]
    if isinstance(values, xarray.DataArray):
        made_up = values.dims == tuple(f"dim_{k}" for k in range(values.ndim))
        return [(None if made_up else x, values.indexes.get(x, ()), False) for x in values.dims]
    return []


def _check_labels(new: Dimension, old: Dimension) -> None:
    if not _agree(new, old):
        shown = (", ".join(map(str, x.labels[:4])) for x in (new, old))
        raise ValueError(
            f"The {new.role.name} are labelled {next(shown)}, … in {new.argument}, but "
            f"{next(shown)}, … in {old.argument}. Give both the same labels in the same order, as "
            "reindex_like does. To pair them by position, pass .values."
        )


def _agree(new: Dimension, old: Dimension) -> bool:
    """Whether pairing two axes by position contradicts none of their labels."""
    first, second = pandas.Index(new.labels), pandas.Index(old.labels)
    if first.empty or second.empty or first.equals(second):
        return True
    here, there = new.role.domain, old.role.domain
    if here is not None and there is not None and not here.same_nodes(there):
        return direction(first) * direction(second) >= 0
    if len(first) != len(second):  # one broadcasts, or its shape is refused
        return True
    if new.numbered or old.numbered:
        return set(first) != set(second)
    if new.role == RUNS:
        return False
    if first.inferred_type == second.inferred_type == "string":
        # Functions may have the columns f0, f1, … beside u0, u1, …
        return new.role.name != "parameters" and set(first).isdisjoint(second)
    order = matching_order(first, second)
    return order is not None and bool(np.all(np.diff(order) == 1))
