"""A `loc` or a `noise` that is given as a function of one draw's samples."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_ino.checks import as_floats
from numpyro_ino.distributions.arguments import ByDraw
from numpyro_ino.domains.base import Domain
from numpyro_ino.inference.replay import without_repeats
from numpyro_ino.labels import Labels
from numpyro_ino.labels.runs import Runs
from numpyro_ino.memory import require_memory
from numpyro_ino.posterior.new_runs import NewRuns
from numpyro_ino.precision import is_concrete, to_numpy


class _Samples(dict):
    def __missing__(self, name: str) -> None:
        raise KeyError(
            f"The draws have no site {name!r}, only {list(self)}. Use one of those, or record the "
            "value in the model with numpyro.deterministic."
        )


def for_runs(
    runs: NewRuns, labels: Labels, domain: Domain, samples: dict[str, np.ndarray], **given: Any
) -> list[Any]:
    """The `given` arguments at the draws `samples`, aligned with `runs` and `labels`."""

    def align(name: str, values: Any) -> Any:
        read = labels.read_broadcast(name, values, domain)
        return labels.to_grid(read.following(name, Runs(None, runs.labels), "the new runs"))

    return [_at_draws(name, x, samples, partial(align, name)) for name, x in given.items()]


def _at_draws(
    name: str, given: Any, samples: dict[str, np.ndarray], align: Callable[[Any], Any]
) -> Any:
    """The argument `name`, aligned: as it is, or `ByDraw` if it is a function of `samples`."""
    if not callable(given):
        return align(given)
    count = max(map(len, samples.values()), default=1)

    def value(draw: dict[str, Any]) -> Any:
        return to_numpy(as_floats(name, align(given(_Samples(draw)))))

    def at(draw: int) -> Any:
        return value({site: values[draw] for site, values in samples.items()})

    # On the host the function may use NumPy or xarray. If it closes over traced values, it cannot.
    try:
        first = at(0)
    except jax.errors.TracerArrayConversionError:
        first = None
    if first is None or not is_concrete(first):
        return ByDraw(jax.vmap(value, axis_size=count)(jax.tree.map(jnp.asarray, samples)))
    require_memory(
        24 * count * first.size,
        f"The {name} of {count} draws",
        "Predict fewer functions at a time, or use posterior.thin(count).",
    )
    return ByDraw(without_repeats(np.stack([first, *map(at, range(1, count))])))
