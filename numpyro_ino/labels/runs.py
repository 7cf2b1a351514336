"""Pairing the runs of several arguments by their labels."""

from typing import Any, NamedTuple

import numpy as np
import pandas
import xarray

from numpyro_ino.labels.axes import as_index, as_numbers, preview


class Runs(NamedTuple):
    """An argument as an array with its runs first, and their labels if it has any."""

    values: Any
    labels: pandas.Index | None = None

    @classmethod
    def of_vector(cls, values: Any) -> "Runs":
        """From one value for each run, such as its group."""
        if isinstance(values, xarray.DataArray) and values.ndim == 1:
            return cls(values.values, labels_along(values, values.dims[0]))
        if isinstance(values, pandas.Series):
            return cls(values.to_numpy(), values.index)
        return cls(values)

    def following(self, name: str, other: "Runs", other_name: str) -> Any:
        """`values`, with the runs that `other` has, in its order. The names are the arguments'."""
        order = _order(self.labels, other.labels, name, other_name)
        return self.values if order is None else self.values[order]


def paired(**arguments: Runs) -> tuple[dict[str, Any], pandas.Index | None]:
    """The values of each argument in the order of the first one's runs, and the runs' labels.

    Arguments without labels are taken to be in that order already. So if the first has none, the
    others must agree among themselves.
    """
    labelled = {name: x for name, x in arguments.items() if x.labels is not None}
    values = {name: x.values for name, x in arguments.items()}
    if not labelled:
        return values, None
    first = next(name for name, x in arguments.items() if x.values is not None)
    leader = next(iter(labelled))
    if is_default(labelled[leader].labels):
        leader = next((k for k, x in labelled.items() if not is_default(x.labels)), leader)
    for name, runs in labelled.items():
        values[name] = runs.following(name, labelled[leader], leader)
        if leader != first and values[name] is not runs.values:
            raise ValueError(
                f"{name} and {leader} list their runs differently, and {first} has no labels to "
                f"say which it follows. Label its runs too, or put all in one order."
            )
    return values, labelled[leader].labels


def labels_along(values: xarray.DataArray, dim: Any) -> pandas.Index | None:
    """The labels along a dimension: its index, or else its only coordinate that tells all apart."""
    if dim in values.indexes:  # A name that xarray made up is dropped.
        index = values.indexes[dim]
        return index.set_names([None]) if dim == "dim_0" and index.nlevels == 1 else index
    own = [as_index(x.values).rename(k) for k, x in values.coords.items() if x.dims == (dim,)]
    distinct = [x for x in own if x.is_unique]
    return distinct[0] if len(distinct) == 1 else None


def is_default(labels: Any) -> bool:
    """Whether these are the labels that pandas makes up: 0, 1, 2 and so on, without a name."""
    unnamed = labels.nlevels == 1 and labels.name is None and labels.dtype.kind in "iu"
    return unnamed and np.array_equal(labels, np.arange(len(labels)))


def _order(
    given: pandas.Index | None, wanted: pandas.Index | None, name: str, other: str
) -> np.ndarray | None:
    """Where each of the runs `wanted` stands among those `given`; None if they are in order."""
    if given is None or wanted is None:
        return None
    if given.nlevels > 1 and None not in given.names and set(given.names) == set(wanted.names):
        given = given.reorder_levels(wanted.names)
    if given.equals(wanted):
        return None
    if is_default(given) or is_default(wanted):
        names = (name, other) if is_default(given) else (other, name)
        _check_beside_default(*((given, wanted) if is_default(given) else (wanted, given)), *names)
        return None
    if not given.is_unique:
        raise ValueError(
            f"{name} has several runs labelled {given[given.duplicated()][0]}, and lists its runs "
            f"differently from {other}, so they cannot be paired. Give each run its own label."
        )
    order = given.get_indexer(wanted)
    if (absent := order < 0).any():
        order = _order_as_numbers(given, wanted) if absent.all() else order
    if (absent := order < 0).any():
        raise ValueError(
            f"{name} lacks {absent.sum()} of the {len(wanted)} runs of {other}: "
            f"{preview(wanted[absent])}. It has the labels {preview(given)}. Keep the runs that "
            "both have, as xarray.align(a, b, join='inner') or a.align(b, join='inner', axis=0) "
            "does. If the labels are meant to differ, as a forecast's dates do, give both the "
            "same ones, or pass plain arrays."
        )
    return None if np.array_equal(order, np.arange(len(given))) else order


def _order_as_numbers(given: pandas.Index, wanted: pandas.Index) -> np.ndarray:
    """One side may have its numbers as text, or its dates in another type."""
    new, old = (as_numbers(x, parse_text=True) for x in (given, wanted))
    if new is None or old is None or len(set(new)) < len(new):
        return np.full(len(wanted), -1)
    return pandas.Index(new).get_indexer(old)


def _check_beside_default(
    default: pandas.Index, labels: pandas.Index, name: str, other: str
) -> None:
    """A default index counts as no labels, unless `labels` could be a rearrangement of it."""
    if labels.dtype.kind not in "iuf":
        return
    rows = np.asarray(labels)
    if np.all(np.diff(rows) == 1) or (np.all(np.diff(rows) > 0) and rows[0] >= len(default)):
        return
    raise ValueError(
        f"{name} has pandas's default index, while the runs of {other} are labelled "
        f"{preview(labels)}, as after sorting or dropping rows. They could be paired by label or "
        f"by position. For labels, name the default index, with .rename_axis('run'). For "
        "position, pass plain arrays."
    )
