"""The names that xarray and pandas give to data, by which later data are aligned with them."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas
import xarray

from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid


@dataclass(frozen=True)
class Labels:
    """The named dimensions of some functions. Plain arrays have none.

    Attributes:
        run: The dimension that counts the functions.
        dims: Those of one function: the grid's axes in order, and then any of channels.
        coordinates: For each of `dims`, its labels; empty where it has none.
        dtypes: The types of those labels. Dates are kept as text.
        name: The functions' own.
    """

    run: str | None = None
    dims: tuple[str, ...] = ()
    coordinates: tuple[tuple, ...] = ()
    dtypes: tuple[str, ...] = ()
    name: str | None = None

    @classmethod
    def of(
        cls, name: str, functions: Any, grid: Domain, partner: Any = None, in_order: bool = False
    ) -> "Labels":
        """Tell which dimensions of `functions` are the grid's axes.

        Args:
            partner: The other functions of each pair, whose dimensions break a tie.
            in_order: Whether the dimensions are known to be the runs, the axes and the channels.
        """
        dims, shared = _names(functions), _names(partner)
        if len(dims) - grid.ndim not in (1, 2):
            return cls()
        if not in_order:
            if not (space := _spatial_dims(name, functions, grid, shared)) and grid.ndim:
                return cls()
            others = set(dims) - set(space)
            first, *channel = sorted(others, key=lambda d: (d not in shared, dims.index(d)))
            dims = (first, *space, *channel)
        run, own = dims[0], dims[1:]
        coordinates = tuple(_coordinate(functions, dim) for dim in own)
        kinds = (functions[dim].values.dtype for dim in own)
        dtypes = tuple(kind.str if kind.kind in "iufMm" else "O" for kind in kinds)
        return cls(run, own, coordinates, dtypes, functions.name and str(functions.name))

    def on(self, trained: Domain, domain: Domain, channels: int | None) -> dict[str, Any]:
        """The labels, or None, of each dimension of one function on `domain`.

        Args:
            trained: The domain of the functions that had these labels.
            channels: The length of the channel axis, if there is one.
        """
        dims = self.dims or (*domain.axis_names, *["channel"] * bool(channels))
        found = dict(zip(dims, [*domain.axis_coordinates, np.arange(channels or 0)], strict=False))
        for k, (dim, labels, dtype) in enumerate(
            zip(dims, self.coordinates, self.dtypes, strict=False)
        ):
            if labels:
                found[dim] = np.array(labels, dtype)
            if labels and k < domain.ndim:
                old, new = trained.axis_coordinates[k], domain.axis_coordinates[k]
                if isinstance(domain, Grid):
                    found[dim] = _moved(found[dim], old, new)
                elif not trained.same_nodes(domain):
                    found[dim] = new
        return found

    def align(self, name: str, values: Any) -> Any:
        """Put a DataArray's dimensions, and the labels along them, in this order.

        Any other dimensions go first. What has no names, or none of these, is left as it is.
        """
        if isinstance(values, list | tuple) and values and _names(values[0]):
            return [self.align(name, each) for each in values]
        given = _names(values)
        if not set(given) & set(self.dims):
            return values
        if not set(given) >= set(self.dims):
            raise ValueError(
                f"{name} has the dimensions {given}, but the training data had {self.dims} for "
                "each function. Rename them to match, or pass a plain array in that order."
            )
        for dim, labels in zip(self.dims, self.coordinates, strict=True):
            dates = values[dim].dtype.kind == "M"  # whose text sorts as they do
            values = values.isel({dim: _order(name, _coordinate(values, dim), labels, dates)})
        return values.transpose(..., *self.dims)

    def broadcast(self, name: str, values: Any) -> Any:
        """As `align`, for a noise or mean that may lack some of the dimensions."""
        given = _names(values)
        if not set(given) & {self.run, *self.dims}:
            return values
        return self.align(name, values.expand_dims([d for d in self.dims if d not in given]))

    def run_coordinate(self, *arguments: Any) -> Any:
        """The first of these functions' or tables' own labels for their runs; or None."""
        for values in arguments:
            if isinstance(values, pandas.DataFrame):
                return values.index.values
            if self.run in _names(values) and self.run in values.indexes:
                return values[self.run].values
        return None

    def runs(self, values: Any) -> tuple:
        """The labels of the runs in functions or in a table; empty if they have none."""
        if isinstance(values, pandas.DataFrame | pandas.Series):
            return tuple(values.index.tolist()) if values.index.name == self.run else ()
        return _coordinate(values, self.run) if self.run in _names(values) else ()

    def in_run_order(self, values: Any, outputs: Any) -> Any:
        """`values`, in the order of the runs of `outputs` if both label the same runs."""
        given, wanted = self.runs(values), self.runs(outputs)
        if given == wanted or not _is_permutation(given, wanted):
            return values
        order = pandas.Index(given).get_indexer(wanted)
        return values.isel({self.run: order}) if _names(values) else values.iloc[order]


def parameter_names(parameters: Any) -> tuple[str, ...]:
    """The names of the columns of a table of parameters; empty if it has none."""
    table = _as_table(parameters)
    if table is None or isinstance(table.columns, pandas.RangeIndex):
        return ()
    return tuple(map(str, table.columns))


def align_parameters(parameters: Any, names: tuple[str, ...]) -> Any:
    """A table of parameters, or one named row, as an array with its columns in this order."""
    if isinstance(parameters, xarray.DataArray) and parameters.ndim == 1 and parameters.indexes:
        parameters = parameters.to_pandas()
    row = isinstance(parameters, pandas.Series) and set(map(str, parameters.index)) & set(names)
    table = parameters.to_frame().T if row else _as_table(parameters, names)
    if table is None:
        return parameters
    given = parameter_names(table)
    if given and names and given != names:
        if not _is_permutation(given, names):
            raise ValueError(
                f"parameters has the columns {list(given)}, but the surrogate was fitted with "
                f"{list(names)}. Give the same columns, in any order."
            )
        table = table.iloc[:, [given.index(name) for name in names]]
    return table.iloc[0] if row else table


def _as_table(parameters: Any, names: tuple[str, ...] = ()) -> pandas.DataFrame | None:
    if isinstance(parameters, xarray.Dataset):
        columns = {name: np.atleast_1d(values) for name, values in parameters.data_vars.items()}
        return pandas.DataFrame(columns)
    if isinstance(parameters, xarray.DataArray) and parameters.ndim == 2:
        table = pandas.DataFrame(parameters.to_pandas())
        return table.T if names and set(map(str, table.index)) == set(names) else table
    return parameters if isinstance(parameters, pandas.DataFrame) else None


def _names(values: Any) -> tuple[str, ...]:
    """A DataArray's dimensions, unless xarray made them up and they have no coordinates."""
    if not isinstance(values, xarray.DataArray):
        return ()
    dims = tuple(map(str, values.dims))
    made_up = dims == tuple(f"dim_{k}" for k in range(len(dims)))
    return () if made_up and not values.indexes else dims


def _coordinate(values: xarray.DataArray, dim: Any) -> tuple:
    if dim not in values.indexes:
        return ()
    labels = values[dim].values
    labels = labels.astype(int) if labels.dtype.kind == "m" else labels
    return tuple(labels.tolist() if labels.dtype.kind in "iuf" else map(str, labels))


def _spatial_dims(
    name: str, functions: xarray.DataArray, grid: Domain, shared: tuple[str, ...]
) -> tuple[str, ...]:
    """The dimensions that match the grid's axes, or none if their sizes do not."""
    dims = _names(functions)

    def evidence(space: tuple[str, ...]) -> tuple[int, bool, bool]:
        coordinates = zip(space, grid.axis_coordinates, strict=True)
        return (
            sum(_same_points(_coordinate(functions, dim), x) for dim, x in coordinates),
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


def _same_points(labels: tuple, coordinates: np.ndarray) -> bool:
    if len(labels) < 2 or isinstance(labels[0], str):
        return False
    return np.allclose(np.sort(labels), coordinates, rtol=0, atol=1e-3 * np.ptp(coordinates))


def _moved(labels: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The labels of the coordinates `new`, given those of `old`. They may run the other way."""
    if np.array_equal(old, new):
        return labels
    if labels.dtype.kind not in "iufMm" or len(labels) < 2:
        return new
    labels = labels.astype(f"{labels.dtype.kind}8[ns]" if labels.dtype.kind in "Mm" else float)
    return labels[0] + (labels[-1] - labels[0]) * ((new - old[0]) / (old[-1] - old[0]))


def _is_permutation(given: tuple, wanted: tuple) -> bool:
    return len(given) == len(wanted) == len(set(given)) and set(given) == set(wanted)


def _order(name: str, given: tuple, wanted: tuple, dates: bool) -> Any:
    """The index that puts the labels `given` in the order of those `wanted`."""
    if not given or not wanted or given == wanted:
        return slice(None)
    if _is_permutation(given, wanted):
        return pandas.Index(given).get_indexer(wanted)
    if isinstance(given[0], str) != isinstance(wanted[0], str) or (
        isinstance(given[0], str) and not dates
    ):
        raise ValueError(
            f"{name} has the labels {list(given[:8])} where the training data had "
            f"{list(wanted[:8])}. Give the same ones, in any order."
        )
    # These are other points of the same axis, which may run the other way.
    return slice(None, None, 1 if (given[-1] > given[0]) == (wanted[-1] > wanted[0]) else -1)
