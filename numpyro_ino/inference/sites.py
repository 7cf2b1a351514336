"""What a NumPyro model's trace says: which site is the operator, and what its plates are called."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpyro.distributions import Distribution, TransformedDistribution, transforms

from numpyro_ino.checks import as_floats
from numpyro_ino.distributions import InfiniteNO
from numpyro_ino.distributions.arguments import with_all_axes
from numpyro_ino.distributions.batching import without_true_mask
from numpyro_ino.distributions.boundary_values import check_boundary_values
from numpyro_ino.distributions.latent import LATENT_SITE
from numpyro_ino.distributions.process import Process
from numpyro_ino.distributions.transforms import Affine, Transform, Warp
from numpyro_ino.precision import array_module, is_concrete, to_numpy

_CURVES = {
    transforms.ExpTransform: "exp",
    transforms.SoftplusTransform: "softplus",
    transforms.SigmoidTransform: "sigmoid",
}
_POSITIVE_SCALE = (
    "To predict through an AffineTransform, its scale must be positive. The operator has no "
    "preferred sign, so give the scale a positive prior, such as LogNormal."
)


class OperatorSite(NamedTuple):
    """The site's value is `transform(outputs)`, where `outputs` follow `process`."""

    process: Process
    outputs: Array
    transform: Transform


def operator_site(sites: Mapping[str, Any], name: str | None) -> tuple[str, OperatorSite]:
    """The operator of this `name`, or the only one, in a trace; with its name."""
    found = {}
    for own, site in sites.items():
        if site["type"] != "sample":
            continue
        operator, steps = _unwrapped(site["fn"])
        if isinstance(operator, InfiniteNO):
            found[own] = operator, steps, site["value"]
        elif LATENT_SITE in site["infer"]:
            recorded, operator = site["infer"][LATENT_SITE]
            found[recorded] = operator, [], sites[recorded]["value"]
    if not found:
        raise ValueError(
            "The model has no InfiniteNO site outside a plate, a scan or a false mask, and does "
            "not call sample_operator, so there is no operator to predict with."
        )
    if name not in found and (name is not None or len(found) > 1):
        raise ValueError(f"The model's operators are {list(found)}: pass one of them as site=.")
    name = name or next(iter(found))
    return name, _checked_site(name, *found[name])


def observed_operator(site: Mapping[str, Any]) -> OperatorSite:
    """That of a `sample` site, whose distribution is an `InfiniteNO` or a transform of one."""
    operator, steps = _unwrapped(site["fn"])
    return _checked_site(site["name"], operator, steps, site["value"])


def _checked_site(name: str, operator: Any, steps: list, value: Any) -> OperatorSite:
    transform, process = _as_transform(steps, operator), operator.process
    outputs = transform.inverse(to_numpy(operator.checked_outputs(value)))
    if steps:
        observed = True if process.observed is None else to_numpy(process.observed)
        counted = process.domain.free[..., None] & observed
        if is_concrete(outputs) and not np.isfinite(np.where(counted, outputs, 0)).all():
            raise ValueError(
                f"Site {name!r} has values that its transform cannot produce, such as 0 under "
                "ExpTransform. Correct them, or mark them missing with observed=."
            )
    check_boundary_values(process, outputs)
    return OperatorSite(process, outputs, transform)


def with_own_units(name: str, site: OperatorSite) -> OperatorSite:
    """A `site` at some draws, with the first affine map of its transform as its process's `units`.

    Only those may differ between draws, or between functions.
    """
    process, outputs, transform = site
    assert isinstance(transform, Warp)
    offset, scale = transform.inner.offset, transform.inner.scale
    if not np.all(scale > 0):
        raise ValueError(_POSITIVE_SCALE)
    if (offset != offset[:, :1]).any():
        raise ValueError(
            f"The transform of site {name!r} shifts each function by its own amount. Pass that as "
            "InfiniteNO's loc=, which comes before the transform's scale."
        )
    outputs = transform.inner.restore(outputs)
    size = np.nanmax(np.abs(outputs), where=np.isfinite(outputs), initial=0)
    same = np.allclose(outputs, outputs[:1], rtol=0, atol=1e-9 * size, equal_nan=True)
    identity = jax.tree.map(lambda x: x[None], Affine.identity(process.domain))
    process = replace(process, units=Affine(offset[:, :1], scale))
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


def _unwrapped(distribution: Distribution) -> tuple[Distribution, list]:
    """The distribution under any transforms, and those in the order in which they apply."""
    steps: list = []
    while isinstance(distribution := without_true_mask(distribution), TransformedDistribution):
        distribution, steps = distribution.base_dist, [*distribution.transforms, *steps]
    return distribution, steps


def _flattened(steps: list) -> Iterator[Any]:
    for step in steps:
        if isinstance(step, transforms.ComposeTransform):
            yield from _flattened(list(step.parts))
        elif isinstance(step, transforms.IndependentTransform):
            yield from _flattened([step.base_transform])
        elif not isinstance(step, transforms.IdentityTransform):
            yield step


def _as_transform(steps: list, operator: InfiniteNO) -> Transform:
    """NumPyro's transforms as one that can be integrated, interpolated and saved."""
    if not steps:
        return Transform()
    curve, maps = "linear", [Affine.identity(operator.grid)] * 2
    for step in _flattened(steps):
        if type(step) in _CURVES and curve == "linear":
            curve = _CURVES[type(step)]
        elif type(step) is transforms.AffineTransform:
            after, before = _as_affine(step, operator), maps[curve != "linear"]
            maps[curve != "linear"] = after.after(before)
        else:
            raise ValueError(
                f"A Posterior cannot predict through this {type(step).__name__}. It takes one "
                "ExpTransform, SoftplusTransform or SigmoidTransform, and AffineTransforms round "
                "it. For any other, transform the outputs yourself and observe the result."
            )
    return Warp(maps[0], curve, maps[1])


def _as_affine(step: transforms.AffineTransform, operator: InfiniteNO) -> Affine:
    offset, scale = (
        to_numpy(with_all_axes(name, as_floats(name, x), operator.event_shape, operator.grid))
        for name, x in (("The transform's loc", step.loc), ("The transform's scale", step.scale))
    )
    if is_concrete(scale) and not np.all(scale > 0):
        raise ValueError(_POSITIVE_SCALE)
    return Affine(*array_module(offset, scale).broadcast_arrays(offset, scale))
