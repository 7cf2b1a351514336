"""The labels of groups of runs, such as subjects, by which later runs join them."""

from numbers import Real
from typing import Any

import numpy as np
import pandas

Label = float | str


def as_group_labels(values: Any, count: int | None = None) -> tuple[Label, ...]:
    """One label for each of `count` runs, as numbers or text, which a file can hold."""
    if len(shape := np.shape(values)) != 1 or count not in (None, shape[0]):
        raise ValueError(
            f"groups has shape {shape}, not ({count or 'n'},): give one label per function."
        )
    index = pandas.Index(values if isinstance(values, list | tuple) else np.asarray(values))
    if index.hasnans:
        raise ValueError(f"groups has no label for run {index.isna().argmax()}. Give it one.")
    return tuple(np.asarray(x).item() if isinstance(x, Real) else str(x) for x in index)


def numbered(
    labels: tuple[Label, ...], known: tuple[Label, ...] = ()
) -> tuple[np.ndarray, tuple[Label, ...]]:
    """Each label's place among the distinct ones; and those, of which the `known` come first."""
    if known and not {isinstance(x, str) for x in labels} & {isinstance(x, str) for x in known}:
        raise ValueError(
            f"groups has labels like {labels[0]!r}, but those in training were like {known[0]!r}. "
            "Convert them, so that both are numbers or both are text."
        )
    places = {label: k for k, label in enumerate(dict.fromkeys((*known, *labels)))}
    return np.array([places[label] for label in labels], float), tuple(places)
