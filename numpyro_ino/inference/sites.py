"""What a NumPyro model's trace says: which site is the operator, and what its plates are called."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, TransformedDistribution
from numpyro.distributions.transforms import ComposeTransform

from numpyro_ino.distributions import InfiniteNO
from numpyro_ino.distributions.batching import Replicates, without_true_mask
from numpyro_ino.distributions.boundary_values import check_boundary_values
from numpyro_ino.distributions.latent import LATENT_SITE
from numpyro_ino.distributions.process import Process
from numpyro_ino.distributions.transforms import Affine, Transform, Warp
from numpyro_ino.inference.site_transforms import OpaqueTransformError, as_transform, check_positive
from numpyro_ino.precision import array_module, is_concrete, to_numpy


class OperatorSite(NamedTuple):
    """The site's value is `transform(outputs)`, where `outputs` follow `process`."""

    process: Process
    outputs: Array
    transform: Transform


def operator_site(
    sites: Mapping[str, Any], name: str | None, undone: bool = False
) -> tuple[str, OperatorSite]:
    """The operator of this `name`, or the only one, in a trace; with its name.

    Args:
        undone: Whether to take its outputs from before any transform, and leave that out.

    Raises:
        OpaqueTransformError: If predictions cannot pass through its transform.
    """
    found = {}
    for own, site in sites.items():
        if site["type"] != "sample":
            continue
        (operator, steps), value = unwrapped(site["fn"]), site["value"]
        operator = operator.base_dist if isinstance(operator, Replicates) else operator
        if isinstance(operator, InfiniteNO):
            if undone and steps:
                steps, value = [], ComposeTransform(steps).inv(value)
            found[own] = operator, steps, value
        elif LATENT_SITE in site["infer"]:
            recorded, operator = site["infer"][LATENT_SITE]
            found[recorded] = operator, [], sites[recorded]["value"]
    found = dict(member for item in found.items() for member in _members(*item))
    if not found:
        raise ValueError(
            "The model has no InfiniteNO site outside a false mask, and does not call "
            "sample_operator, so there is no operator to predict with."
        )
    if name not in found and (name is not None or len(found) > 1):
        raise ValueError(f"The model's operators are {list(found)}: pass one of them as site=.")
    name = name or next(iter(found))
    return name, _checked_site(name, *found[name])


def _members(name: str, parts: tuple) -> Iterator[tuple[str, tuple]]:
    """An operator; or each one that a plate, `scan` or `vmap` has stacked, as `name[index]`."""
    operator, steps, value = parts
    shape, own = np.shape(value)[: -operator.event_dim], operator.batch_shape
    if not shape:
        yield name, parts
    else:
        steps = None if any(map(np.ndim, jax.tree.leaves(steps))) else steps
        for index in np.ndindex(shape):
            place = tuple(np.minimum(index[len(shape) - len(own) :], np.subtract(own, 1)))
            member = jax.tree.map(itemgetter(place), operator) if own else operator
            yield f"{name}{list(index)}", (member, steps, value[index])


def observed_operator(site: Mapping[str, Any]) -> OperatorSite:
    """That of a `sample` site, whose distribution is an `InfiniteNO` or a transform of one."""
    operator, steps = unwrapped(site["fn"])
    return _checked_site(site["name"], operator, steps, site["value"])


def _checked_site(name: str, operator: Any, steps: list | None, value: Any) -> OperatorSite:
    if steps is None:
        raise OpaqueTransformError("has arrays that might belong to one member of its plate")
    if steps and np.shape(value)[-operator.event_dim :] != operator.event_shape:
        raise OpaqueTransformError("changes the outputs' shape")
    process, value = operator.process, to_numpy(operator.checked_outputs(value))
    observed = True if process.observed is None else to_numpy(process.observed)
    counted = process.domain.free[..., None] & observed
    shown = array_module(value, counted).where(counted, value, np.nan) if steps else None
    outputs = (transform := as_transform(steps, operator, shown)).inverse(value)
    if steps and is_concrete(outputs) and not np.isfinite(np.where(counted, outputs, 0)).all():
        raise ValueError(
            f"Site {name!r} has values that its transform cannot produce, such as 0 under "
            "ExpTransform. Correct them, or mark them missing with observed=."
        )
    check_boundary_values(process, outputs)
    return OperatorSite(process, outputs, transform)


def with_own_units(site: OperatorSite) -> OperatorSite:
    """A `site` at some draws, with the first affine map of its transform as its process's `units`.

    Only those may differ between draws, or between functions.
    """
    process, outputs, transform = site
    assert isinstance(transform, Warp)
    offset, scale = transform.inner.offset, transform.inner.scale
    check_positive(scale)
    offset, scale = (x[:, :1] if (x == x[:, :1]).all() else x for x in (offset, scale))
    if min(offset.shape[1], process.loc.shape[1]) > 1:
        raise OpaqueTransformError("shifts each function, as the operator's loc does too")
    outputs = transform.inner.restore(outputs)
    size = np.nanmax(np.abs(outputs), where=np.isfinite(outputs), initial=0)
    same = np.allclose(outputs, outputs[:1], rtol=0, atol=1e-9 * size, equal_nan=True)
    identity = jax.tree.map(lambda x: x[None], Affine.identity(process.domain))
    process = replace(process, units=Affine(offset, scale))
    return OperatorSite(
        process, outputs[:1] if same else outputs, replace(transform, inner=identity)
    )


def plate_dimensions(sites: Mapping[str, Any]) -> dict[str, list[str]]:
    """The names of the axes of each site that is inside a plate."""
    found = {}
    for name, site in sites.items():
        if site["type"] not in ("sample", "deterministic") or not hasattr(site["value"], "shape"):
            continue
        shape = site["value"].shape
        batch = len(shape) - (site["fn"].event_dim if site["type"] == "sample" else 0)
        plates = {
            batch + plate.dim: plate.name
            for plate in site.get("cond_indep_stack", ())
            if batch + plate.dim >= 0 and shape[batch + plate.dim] == plate.size
        }
        if plates:
            found[name] = [plates.get(k, f"{name}_dim_{k}") for k in range(len(shape))]
    return found


def unwrapped(distribution: Distribution) -> tuple[Distribution, list]:
    """The distribution under any transforms, and those in the order in which they apply."""
    steps: list = []
    while isinstance(distribution := without_true_mask(distribution), TransformedDistribution):
        distribution, steps = distribution.base_dist, [*distribution.transforms, *steps]
    return distribution, steps
