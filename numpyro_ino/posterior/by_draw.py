"""The arguments that describe new runs, of which some may be functions of one draw's samples."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_ino.checks import as_floats
from numpyro_ino.distributions.arguments import ByDraw, Details
from numpyro_ino.domains.base import Domain
from numpyro_ino.inference.replay import without_repeats
from numpyro_ino.labels import Labels
from numpyro_ino.labels.runs import Runs
from numpyro_ino.memory import require_memory
from numpyro_ino.posterior.new_runs import NewRuns
from numpyro_ino.precision import is_concrete, to_numpy

Samples = dict[str, np.ndarray]


class _Samples(dict):
    def __missing__(self, name: str) -> None:
        raise KeyError(
            f"The draws have no site {name!r}, only {list(self)}. Use one of those, or record the "
            "value in the model with numpyro.deterministic."
        )


def aligned(
    details: Details, runs: NewRuns, labels: Labels, domain: Domain, samples: Samples
) -> Details:
    """`details` at the draws `samples`, in the order of `runs` and of the grid."""
    order = Runs(None, runs.labels)

    def array(name: str, values: Any) -> Any:
        read = labels.read_broadcast(name, values, domain)
        return labels.to_grid(read.following(name, order, "the new runs"))

    def by_draw(name: str, given: Any) -> Any:
        if not callable(given):
            return array(name, given)
        values = at_each_draw(name, lambda x: as_floats(name, array(name, given(x))), samples)
        return ByDraw(without_repeats(values) if is_concrete(values) else values)

    known = labels.read("known", details.known, domain).following("known", order, "the new runs")
    return details._replace(
        groups=Runs.of_vector(details.groups).following("groups", order, "the new runs"),
        known=labels.to_grid(known),
        **{name: by_draw(name, getattr(details, name)) for name in ("loc", "noise", "scale")},
    )


def at_first_draw(given: Any, samples: Samples) -> Any:
    """An argument that may be a function of one draw's samples."""
    if not callable(given):
        return given
    first = {name: x[0] for name, x in samples.items()}
    try:
        return given(_Samples(first))
    except jax.errors.TracerArrayConversionError:
        return given(_Samples(jax.tree.map(jnp.asarray, first)))


def at_each_draw(name: str, fn: Callable[[Any], Any], samples: Samples) -> Any:
    """Stack the arrays that `fn` gives for the argument `name` at each draw."""
    count = max(map(len, samples.values()), default=1)

    def value(draw: dict[str, Any]) -> Any:
        return to_numpy(fn(_Samples(draw)))

    def at(draw: int) -> Any:
        return value({site: values[draw] for site, values in samples.items()})

    # On the host the function may use NumPy or xarray. If it closes over traced values, it cannot.
    try:
        first = at(0)
    except jax.errors.TracerArrayConversionError:
        first = None
    if first is None or not is_concrete(first):
        return jax.vmap(value, axis_size=count)(jax.tree.map(jnp.asarray, samples))
    require_memory(
        24 * count * sum(x.size for x in jax.tree.leaves(first)),
        f"The {name} of {count} draws",
        "Predict fewer functions at a time, or use posterior.thin(count).",
    )
    return jax.tree.map(lambda *x: np.stack(x), first, *map(at, range(1, count)))
