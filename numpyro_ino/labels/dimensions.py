"""The named dimensions of functions, by which later functions are aligned with them."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas
import xarray

from numpyro_ino.checks import as_floats
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.coordinates import POSITION_TOLERANCE
from numpyro_ino.domains.grid import Grid
from numpyro_ino.labels import axes
from numpyro_ino.labels.runs import Runs, is_default, labels_along


@dataclass(frozen=True)
class Labels:
    """The named dimensions of some functions. Plain arrays have none.

    Attributes:
        run: The dimension that counts the functions.
        dims: Those of one function: the grid's axes in order, and then any of channels.
        coordinates: For each of `dims`, its labels in the user's order; empty where it has none.
        dtypes: The types of those labels.
        name: The functions' own.
        order: For each of `dims`, the index that takes the user's order to the grid's; empty
            where they agree.
        table: Whether the functions were the rows of a DataFrame, whose columns are the one `dims`.
    """

    run: str | None = None
    dims: tuple[str, ...] = ()
    coordinates: tuple[tuple, ...] = ()
    dtypes: tuple[str, ...] = ()
    name: str | None = None
    order: tuple[tuple[int, ...], ...] = ()
    table: bool = False

    @classmethod
    def of(
        cls, name: str, functions: Any, grid: Domain, partner: Any = None, in_order: bool = False
    ) -> "Labels":
        """Tell which dimensions of `functions` are the grid's axes.

        Args:
            partner: The other functions of each pair, whose dimensions break a tie.
            in_order: Whether the dimensions are known to be the runs, the axes and the channels.
        """
        if isinstance(functions, pandas.DataFrame):
            if grid.shape not in ((), functions.shape[1:]):
                return cls()
            order = _grid_order(functions.columns, "", grid) if grid.ndim else ()
            return cls(None, ("column",), *_stored([functions.columns]), None, (order,), table=True)
        dims, shared = dimension_names(functions), dimension_names(partner)
        if len(dims) - grid.ndim not in (1, 2):
            return cls()
        if not in_order:
            if not (space := _spatial_dims(name, functions, grid, shared)) and grid.ndim:
                return cls()
            others = set(dims) - set(space)
            first, *channel = sorted(others, key=lambda d: (d not in shared, dims.index(d)))
            dims = (first, *space, *channel)
        run, own = dims[0], dims[1:]
        known = {dim: labels_along(functions, dim) for dim in own}
        orders = tuple(
            _grid_order(functions[x.name or dim], str(x.name or dim), grid)
            if (x := known[dim]) is not None
            else ()
            for dim in own[: grid.ndim]
        )
        coordinates, dtypes = _stored(list(known.values()))
        return cls(run, own, coordinates, dtypes, functions.name and str(functions.name), orders)

    @classmethod
    def by_position(cls, name: str, functions: Any, grid: Domain) -> "Labels":
        """Those of functions that are read as they stand, as `InfiniteNO` reads them."""
        return replace(cls.of(name, functions, grid, in_order=True), order=())

    def moved(self, trained: Domain, domain: Domain) -> "Labels":
        """The labels of functions on `domain`, if these are of functions on `trained`."""
        if trained.same_nodes(domain):
            return self
        if self.table:
            return Labels()
        own = self.in_grid_order()
        indexes = [own._index(k) if x else None for k, x in enumerate(own.coordinates)]
        for k, index in enumerate(indexes[: domain.ndim]):
            points = trained.axis_coordinates[k], domain.axis_coordinates[k]
            on_axis = index is not None and isinstance(domain, Grid)
            indexes[k] = axes.resampled(index, own.dims[k], *points) if on_axis else None
        coordinates, dtypes = _stored(indexes)
        return replace(own, coordinates=coordinates, dtypes=dtypes)

    def at_times(self, times: pandas.Index | None = None) -> "Labels":
        """With other `times` along the first dimension, or its own. They are put in order.

        Raises:
            ValueError: If they are uneven, or have another step than its own.
        """
        if (
            not (self.dims and self.coordinates[0])
            or axes.as_numbers(own := self._index(0)) is None
        ):
            return self
        dim, times = self.dims[0], own if times is None else times
        order, positions = axes.axis_positions(times, dim)
        step, found = np.mean(np.diff(axes.axis_positions(own, dim)[1])), np.diff(positions)
        if np.abs(found - step).max(initial=0) > 2 * POSITION_TOLERANCE * step:
            raise ValueError(
                f"The steps of {dim!r} run from {found.min():.6g} to {found.max():.6g}, but a "
                f"causal operator needs an even time axis, with the step {step:.6g}. Resample the "
                "record, with NaN where a sample is missing."
            )
        coordinates, dtypes = _stored([times])
        ascending = () if np.all(np.diff(order) == 1) else tuple(order.tolist())
        return replace(
            self,
            coordinates=coordinates + self.coordinates[1:],
            dtypes=dtypes + self.dtypes[1:],
            order=(ascending, *self.order[1:]),
        )

    def laid_out_like(self, other: "Labels", ndim: int) -> "Labels":
        """These labels, with an `order` that puts each point where `other` has it on the grid.

        An axis of one name that has other points in the two is made to run the same way.
        """
        orders, wanted = list(self.order), other.in_grid_order()
        for k in range(min(ndim, len(self.dims), len(other.dims))):
            if not (self.coordinates[k] and other.coordinates[k]):
                continue
            dim, own = self.dims[k], np.array(orders[k] or range(len(self.coordinates[k])))
            new, old = self._index(k)[own], wanted._index(k)
            order = axes.matching_order(new, old, axes.is_longitude(new, dim))
            if order is None and dim == other.dims[k] and not self.table:
                opposed = axes.direction(new) * axes.direction(old) < 0
                order = np.arange(len(own))[::-1] if opposed else None
            if order is not None:
                orders[k] = () if np.all(np.diff(own[order]) == 1) else tuple(own[order].tolist())
        return replace(self, order=tuple(orders))

    def in_grid_order(self) -> "Labels":
        """The labels of what `to_grid` returns."""
        orders = itertools.zip_longest(self.coordinates, self.order)
        coordinates = tuple(tuple(x[k] for k in order) if order else x for x, order in orders)
        return replace(self, coordinates=coordinates, order=())

    def axes(self, domain: Domain, channels: int | None) -> dict[str, Any]:
        """The name and the labels of each dimension of one function on `domain`.

        Args:
            channels: The length of the channel axis, if there is one.
        """
        plain = [*domain.axis_coordinates, *[np.arange(channels or 0)] * bool(channels)]
        if self.table or not self.dims:
            return dict(zip([*domain.axis_names, "channel"], plain, strict=False))
        return {
            dim: self._index(k) if self.coordinates[k] else plain[k]
            for k, dim in enumerate(self.dims)
        }

    def transposed(self, name: str, values: Any) -> Any:
        """A DataArray with these dimensions last, in order. Anything else is left as it is."""
        given = dimension_names(values := stacked(name, values))
        if self.table or not (given and self.dims):
            return values
        if not set(given) >= set(self.dims):
            raise ValueError(
                f"{name} has the dimensions {given}, but the training data had {self.dims} for "
                "each function. Rename them to match, or pass a plain array in that order."
            )
        return values.transpose(..., *self.dims)

    def read(self, name: str, values: Any, domain: Domain) -> Runs:
        """Functions on `domain` as an array in the order of these labels, with their runs' labels.

        One function, or several, may be given. None stays None.
        """
        values = self.transposed(name, values)
        if not _is_labelled(values):
            return Runs(values if values is None else as_floats(name, values))
        if self.table and isinstance(values, xarray.DataArray):
            values = values.T if self._has_labels(_labels_by_axis(values)[0]) else values
        array, labels = as_floats(name, values), _labels_by_axis(values)
        if array.ndim >= len(self.dims):
            for k, axis in enumerate(range(array.ndim - len(self.dims), array.ndim)):
                order = self._order_of(name, labels, axis, k, values)
                array = array if order is None else array.take(order, axis)
        if self.dims:
            several = array.ndim == len(self.dims) + 1
        else:
            several = array.ndim > 0 and array.shape[1 : domain.ndim + 1] == domain.shape
        for k, points in enumerate(domain.axis_coordinates):
            if not (self.dims and self.coordinates[k]) and k + several < array.ndim:
                _check_not_rearranged(name, labels[k + several], points)
        return Runs(array, labels[0] if several else None)

    def read_broadcast(self, name: str, values: Any, domain: Domain) -> Runs:
        """As `read`, for a noise or mean that may lack some of the dimensions."""
        if (given := dimension_names(values)) and self.dims and not self.table:
            if foreign := set(given) - {self.run, *self.dims}:
                raise ValueError(
                    f"{name} has the dimensions {sorted(foreign)}, which the outputs lack: theirs "
                    f"are {(self.run, *self.dims)}. Rename them to match."
                )
            values = values.expand_dims([dim for dim in self.dims if dim not in given])
        elif _is_labelled(values) and values.shape[1:] == (1,):  # one value for each run
            return Runs(as_floats(name, values), _labels_by_axis(values)[0])
        return self.read(name, values, domain)

    def to_grid(self, values: Any, first: int | None = None) -> Any:
        """An array from the user's order of the points to the grid's. It may broadcast.

        Args:
            first: Its axis for the first of `dims`. By default it ends in those.
        """
        return self._permuted(values, [np.array(order, int) for order in self.order], first)

    def to_user(self, values: Any) -> Any:
        """The inverse of `to_grid`."""
        return self._permuted(values, [np.argsort(order) for order in self.order], None)

    def _permuted(self, values: Any, orders: list[np.ndarray], first: int | None) -> Any:
        for k, order in enumerate(orders):
            if order.size and values is not None:
                axis = k + (values.ndim - len(self.dims) if first is None else first)
                if axis >= 0 and values.shape[axis] == order.size:
                    values = values.take(order, axis)
        return values

    def _index(self, k: int) -> pandas.Index:
        return axes.restored(self.coordinates[k], self.dtypes[k])

    def _has_labels(self, given: pandas.Index | None, k: int = 0) -> bool:
        named = given is not None and not is_default(given.set_names([None] * given.nlevels))
        return named and axes.matching_order(given, self._index(k)) is not None

    def _order_of(self, name: str, labels: list, axis: int, k: int, values: Any) -> Any:
        """The index that puts `labels[axis]` in the order of the `k`-th dimension's; or None."""
        if (given := labels[axis]) is None or not self.coordinates[k]:
            return None
        dim, wanted = self.dims[k], self._index(k)
        source = getattr(values, "coords", {}).get(given.name, given)
        longitude = any(axes.is_longitude(source, str(x)) for x in (dim, given.name))
        order = axes.matching_order(given, wanted, longitude)
        if order is not None or is_default(given) or (self.table and is_default(wanted)):
            return order
        remedy = "Give the same ones, in any order; for other points, pass their grid too."
        if axis == 1 and self._has_labels(labels[0], k):
            remedy = f"Each function must be a row: pass {name}.T."
        where = "columns" if self.table else f"coordinates of {dim!r}"
        raise ValueError(
            f"The {where} are {axes.preview(given)} in {name}, but the surrogate has "
            f"{axes.preview(wanted)}. {remedy} To read them by position, pass a plain array."
        )


def dimension_names(values: Any) -> tuple[str, ...]:
    """A DataArray's dimensions, unless xarray made them up and they have no coordinates."""
    if not isinstance(values, xarray.DataArray):
        return ()
    dims = tuple(map(str, values.dims))
    made_up = dims == tuple(f"dim_{k}" for k in range(len(dims)))
    return () if made_up and not values.indexes else dims


def _is_labelled(values: Any) -> bool:
    return isinstance(values, pandas.DataFrame | pandas.Series) or bool(dimension_names(values))


def _check_not_rearranged(name: str, given: pandas.Index | None, points: np.ndarray) -> None:
    """After training on plain arrays, nothing says whether those had the grid's order too."""
    order = None if given is None else axes.matching_order(given, points)
    if order is not None and np.any(np.diff(order) != 1):
        raise ValueError(
            f"{name} has the grid's points in another order, {axes.preview(given)}, and the "
            "training data had no labels. To read it by label, sort it. If the training data "
            "had this order too, pass a plain array."
        )


def _stored(indexes: list[pandas.Index | None]) -> tuple[tuple[tuple, ...], tuple[str, ...]]:
    """The fields `coordinates` and `dtypes` for dimensions with these labels."""
    pairs = [((), "") if index is None else axes.stored(index) for index in indexes]
    return tuple(values for values, _ in pairs), tuple(dtype for _, dtype in pairs)


def _labels_by_axis(values: Any) -> list:
    if isinstance(values, xarray.DataArray):
        return [labels_along(values, dim) for dim in values.dims]
    return list(values.axes)


def stacked(name: str, functions: Any) -> Any:
    """A list of single labelled functions as one array, in the first one's order."""
    first = functions[0] if isinstance(functions, list | tuple) and functions else None
    if isinstance(first, pandas.Series):
        return pandas.DataFrame(functions)
    if first is None or not dimension_names(first):
        return functions
    own = Labels(None, dimension_names(first), *_stored(_labels_by_axis(first)))
    values = np.stack([own.read(name, each, Grid(1)).values for each in functions])
    stack = xarray.DataArray(values, dict(first.indexes), ("function", *first.dims), first.name)
    # What each was selected by, as in `data.sel(run=3)`, labels it.
    for key in (key for key, x in first.coords.items() if not x.ndim):
        labels = axes.as_index([each[key].values[()] for each in functions if key in each.coords])
        if len(set(labels)) == len(functions) > 1:
            return stack.rename(function=key).assign_coords({key: labels})
    return stack


def _grid_order(labels: Any, name: str, grid: Domain) -> tuple[int, ...]:
    """A mesh on a line may have its points in any order, and labels that are those points tell."""
    if isinstance(grid, Grid):
        return axes.grid_order(labels, name)
    if grid.nodes.shape[1] != 1 or is_default(axes.as_index(labels)):
        return ()
    order = axes.matching_order(labels, grid.nodes[:, 0])
    return () if order is None or np.all(np.diff(order) == 1) else tuple(order.tolist())


def _spatial_dims(
    name: str, functions: xarray.DataArray, grid: Domain, shared: tuple[str, ...]
) -> tuple[str, ...]:
    """The dimensions that match the grid's axes, or none if their sizes do not."""
    dims = dimension_names(functions)

    def has_points(dim: str, points: np.ndarray) -> bool:
        labels = functions.indexes.get(dim, ())
        return len(labels) > 1 and axes.matching_order(labels, points) is not None

    def evidence(space: tuple[str, ...]) -> tuple[int, bool, bool]:
        return (
            sum(map(has_points, space, grid.axis_coordinates)),
            space == dims[1 : grid.ndim + 1],
            space == shared[1 : grid.ndim + 1],
        )

    orders = itertools.permutations(dims, grid.ndim)
    fitting = [space for space in orders if tuple(map(functions.sizes.get, space)) == grid.shape]
    fitting.sort(key=evidence, reverse=True)
    if len(fitting) > 1 and evidence(fitting[0]) == evidence(fitting[1]):
        raise ValueError(
            f"{name} has the dimensions {dict(functions.sizes)}, and either {fitting[0]} or "
            f"{fitting[1]} could be the axes of {grid}. Transpose it to (functions, *axes)."
        )
    return fitting[0] if fitting else ()
