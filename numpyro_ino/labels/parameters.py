"""Tables of parameters: their columns in a fixed order, with categories as indicators."""

from typing import Any

import numpy as np
import pandas
import xarray

from numpyro_ino.checks import as_floats
from numpyro_ino.labels.axes import matching_order, preview
from numpyro_ino.labels.runs import Runs, is_default, labels_along
from numpyro_ino.precision import is_concrete

# For each column of a table, its categories; empty for a column of numbers.
Categories = tuple[tuple[str, ...], ...]


def columns_of(parameters: Any, run: str | None) -> tuple[tuple[str, ...], Categories]:
    """The names and categories of the training parameters' columns. Either is empty for none.

    Args:
        run: The dimension that counts the runs, if the other data name it.
    """
    if (table := _as_table(parameters, (), run)) is None:
        return (), ()
    named = not is_default(table.columns) and not _is_vector(parameters)
    if named and not table.columns.is_unique:
        repeated = table.columns[table.columns.duplicated()][0]
        raise ValueError(f"parameters has two columns named {repeated!r}. Rename or drop one.")
    categories = tuple(_categories(column) for _, column in table.items())
    names = tuple(map(str, table.columns)) if named else ()
    return names, categories if any(categories) else ()


def read_parameters(
    parameters: Any, names: tuple[str, ...], categories: Categories, run: str | None
) -> Runs:
    """Parameters as numbers, with these columns in order, and one column for each category."""
    row = _is_one_row(parameters, names)
    table = _as_table(parameters, names, run)
    plain = table is None
    if table is None:
        if not categories or parameters is None or not is_concrete(parameters):
            return Runs(parameters)
        values = np.asarray(parameters, object)
        row = values.ndim == 0 or (values.ndim == 1 and len(categories) > 1)
        table = pandas.DataFrame(values.reshape(1, -1) if row else values)
    table = _in_order(table, names, one_column=_is_vector(parameters) and not row)
    if categories and len(categories) != table.shape[1]:
        raise ValueError(
            f"parameters has {table.shape[1]} columns, but the surrogate was fitted with "
            f"{len(categories)}. Give the same columns, with each category by its name."
        )
    levels = categories or ((),) * table.shape[1]
    columns = [_encoded(x, own) for (_, x), own in zip(table.items(), levels, strict=True)]
    values = np.column_stack(columns) if columns else np.zeros((len(table), 0))
    return Runs(values[0]) if row else Runs(values, None if plain else table.index)


def _is_vector(parameters: Any) -> bool:
    return not isinstance(parameters, xarray.Dataset) and np.ndim(parameters) == 1


def _is_one_row(parameters: Any, names: tuple[str, ...]) -> bool:
    if isinstance(parameters, xarray.Dataset):
        return all(x.ndim == 0 for x in parameters.data_vars.values())
    if isinstance(parameters, xarray.DataArray) and parameters.ndim == 1:
        parameters = parameters.to_pandas()
    return isinstance(parameters, pandas.Series) and bool(
        set(map(str, parameters.index)) & set(names)
    )


def _as_table(parameters: Any, names: tuple[str, ...], run: str | None) -> pandas.DataFrame | None:
    """A table with a row for each run; None for a plain array."""
    if isinstance(parameters, xarray.Dataset):
        dims = {dim for x in parameters.data_vars.values() for dim in x.dims}
        if len(dims) > 1:
            raise ValueError(
                f"The variables of parameters lie along {sorted(map(str, dims))}, but need one "
                "dimension, that of the runs. Pass only the scalars, as in dataset[['a', 'b']]."
            )
        columns = dict(
            zip(parameters.data_vars, xarray.broadcast(*parameters.values()), strict=True)
        )
        index = labels_along(next(iter(columns.values())), dims.pop()) if dims else None
        return pandas.DataFrame({k: np.atleast_1d(x) for k, x in columns.items()}, index)
    if isinstance(parameters, xarray.DataArray) and parameters.ndim in (1, 2):
        by_name = names and set(map(str, parameters.get_index(parameters.dims[0]))) == set(names)
        parameters = parameters.T if by_name or parameters.dims[-1] == run else parameters
        labels = (labels_along(parameters, dim) for dim in parameters.dims)
        kind = pandas.Series if parameters.ndim == 1 else pandas.DataFrame
        parameters = kind(parameters.values, *labels)
    if isinstance(parameters, pandas.Series):
        table = parameters.to_frame()
        return table.T if _is_one_row(parameters, names) else table
    return parameters if isinstance(parameters, pandas.DataFrame) else None


def _in_order(
    table: pandas.DataFrame, names: tuple[str, ...], one_column: bool
) -> pandas.DataFrame:
    """A table with its columns in the training order. Without `names` that is 0, 1, 2 and so on."""
    unnamed = one_column and not (len(names) == 1 and isinstance(table.columns[0], str))
    if unnamed or (is_default(table.columns) and not set(names) & {"0"}):
        return table
    order = matching_order(table.columns, names or range(table.shape[1]))
    if order is None and names:
        turned = matching_order(table.index, names) is not None
        raise ValueError(
            f"parameters has the columns {list(map(str, table.columns))}, but the surrogate was "
            f"fitted with {list(names)}. "
            + ("Pass parameters.T." if turned else "Give the same columns, in any order.")
        )
    return table if order is None else table.iloc[:, order]


def _categories(column: pandas.Series) -> tuple[str, ...]:
    """Those of a column of text, or of pandas's categorical type."""
    known, declared = column.dropna(), isinstance(column.dtype, pandas.CategoricalDtype)
    if column.dtype.kind in "Mm":
        raise ValueError(
            f"The column {column.name!r} of parameters holds dates or durations. Convert them to "
            "numbers, such as days; or if they only label the runs, make that column the index."
        )
    if not declared and pandas.to_numeric(known, errors="coerce").notna().any():
        return ()
    levels = tuple(sorted(set(map(_category, known))))
    if len(levels) == len(column) > 1:
        raise ValueError(
            f"The column {column.name!r} of parameters is text that differs in every run: "
            f"{preview(column)}. If it labels the runs, pass parameters.set_index("
            f"{column.name!r}). If it holds numbers, convert it."
        )
    return levels


def _category(value: object) -> str:
    """A category's name, which is the same for 4 and 4.0."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _encoded(column: pandas.Series, levels: tuple[str, ...]) -> np.ndarray:
    """A column of numbers, `(n,)`; or an indicator of each of its `levels`, `(n, levels)`."""
    name = f"The column {column.name!r} of parameters"
    if (blank := column.isna()).any():
        raise ValueError(
            f"{name} has no value in the row {column.index[blank][0]}. Parameters must be "
            "complete: fill it in, or leave that run out."
        )
    if levels:
        indicators = np.array([[_category(x) == level for level in levels] for x in column], float)
        if (new := ~indicators.any(1)).any():
            raise ValueError(
                f"{name} holds {column[new].iloc[0]!r}, but the surrogate was fitted with the "
                f"categories {list(levels)}. Use one of those, or fit again with runs of this one."
            )
        return indicators
    numbers = pandas.to_numeric(column, errors="coerce")
    if (text := numbers.isna()).any():
        raise ValueError(
            f"{name} holds numbers, but has {column[text].iloc[0]!r} in the row "
            f"{column.index[text][0]}. Correct it; or if the column holds categories, fit with "
            "it as .astype('category')."
        )
    return np.asarray(as_floats(name, numbers))
