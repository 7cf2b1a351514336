"""Checks on the arguments that broadcast against the outputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_ino.checks import as_floats, check_finite
from numpyro_ino.covariance.correlated import alike_channels
from numpyro_ino.domains.action import Action
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.domains.symmetry import Group
from numpyro_ino.kernels.residual import Residuals
from numpyro_ino.labels.groups import as_group_labels
from numpyro_ino.precision import array_module, is_concrete, to_numpy


class ByDraw(NamedTuple):
    """A `loc`, a `noise` or a `scale` that differs between the draws along its first axis."""

    values: Any


class Details(NamedTuple):
    """The arguments of `predict` that describe new runs, beyond their inputs."""

    loc: Any = None
    noise: Any = None
    scale: Any = None
    groups: Any = None
    known: Any = None
    include_noise: bool = True


def for_each_draw(check: Callable[[Any], Array], given: Any) -> Any:
    """`check` of each draw's value, stacked. One value for all gives a stack of one."""
    if not isinstance(given, ByDraw):
        return None if given is None else to_numpy(check(given))[None]
    if not is_concrete(given):
        return jax.vmap(check)(given.values)
    checked = to_numpy([check(value) for value in given.values])
    return array_module(checked).stack(checked)


def with_all_axes(name: str, values: Any, shape: tuple[int, ...], domain: Domain) -> Array:
    """`values`, which must broadcast to `shape`, with the axes of `(n, *domain.shape, c)`."""
    padded = (1,) * (len(shape) - values.ndim) + values.shape
    if len(padded) > len(shape) or any(a not in (1, b) for a, b in zip(padded, shape, strict=True)):
        hint = ""
        if values.shape == shape[:1]:
            hint = f" For one value per function, pass {name}[:{', None' * (len(shape) - 1)}]."
        raise ValueError(
            f"{name} has shape {values.shape}, which does not broadcast against the outputs' "
            f"{shape}.{hint}"
        )
    return values.reshape(padded + (1,) * (domain.ndim + 2 - len(shape)))


def as_loc(loc: Any, shape: tuple[int, ...], domain: Domain) -> Array:
    loc = as_floats("loc", loc)
    check_finite("loc", loc)
    return with_all_axes("loc", loc, shape, domain)


def as_scale(scale: Any, shape: tuple[int, ...], domain: Domain) -> Array:
    scale = as_floats("scale", scale)
    if is_concrete(scale) and not (np.isfinite(scale) & (scale > 0)).all():
        raise ValueError(f"scale must be positive and finite, but holds {np.min(scale)}.")
    return with_all_axes("scale", scale, shape, domain)


def as_known(known: Any, shape: tuple[int, ...], domain: Domain) -> Array:
    """`known` as `(count, *domain.shape, channels)`. One function may come without its axis."""
    known = as_floats("known", known)
    if known.shape != shape and (1, *known.shape) != shape:
        raise ValueError(
            f"known has shape {known.shape}, but the outputs have {shape}. Give it that shape, "
            "with NaN at each value that is unknown."
        )
    if is_concrete(known) and np.isinf(known).any():
        raise ValueError("known holds an infinite value. Mark what is unknown with NaN.")
    return known.reshape(shape[0], *domain.shape, -1)


def as_channel_covariance(matrix: Any, channels: int | None, group: Group | None) -> Any:
    """`channel_covariance`, checked; or None. Traced, it keeps only what the `group` allows."""
    if matrix is None:
        return None
    matrix = as_floats("channel_covariance", matrix)
    if matrix.shape != (channels, channels):
        raise ValueError(
            f"channel_covariance has shape {matrix.shape}, but out_channels={channels}. Give it a "
            "row and a column for each output channel."
        )
    allowed = sum(np.outer(alike, alike) for alike in alike_channels(group, len(matrix)))
    if is_concrete(matrix):
        check_finite("channel_covariance", matrix)
        sizes = np.sqrt(np.abs(np.outer(*[np.diag(matrix)] * 2)))
        symmetric = (np.abs(matrix - matrix.T) <= 1e-6 * sizes).all()
        if not (symmetric and sizes.all() and np.linalg.eigvalsh(matrix / sizes).min() > 1e-14):
            raise ValueError(
                "channel_covariance must be symmetric and positive definite. Build it as L @ L.T, "
                "or add a little to its diagonal."
            )
        if (np.abs(matrix * (1 - allowed)) > 1e-12 * sizes).any():
            raise ValueError(
                "channel_covariance correlates channels to which a symmetry gives different signs, "
                "which would break the symmetry. Set those entries to 0."
            )
    return (matrix + matrix.T) / 2 * allowed


def as_slope(slope: Any, channels: int, out: int, source: InputDomain, domain: Domain) -> Any:
    """`slope` with the axes `(1, *domain.shape, channels, out)`, and 0 at fixed nodes; or None."""
    if slope is None:
        return None
    if source.crosses:
        raise ValueError("slope needs the inputs on the outputs' domain. Leave it out, or use loc.")
    slope, shape = as_floats("slope", slope), (1, *domain.shape, channels, out)
    check_finite("slope", slope)
    fits = zip(slope.shape[::-1], shape[::-1], strict=False)
    if slope.ndim > len(shape) or any(a not in (1, b) for a, b in fits):
        raise ValueError(f"slope has shape {slope.shape}, which does not broadcast to {shape[1:]}.")
    return slope * np.broadcast_to(~domain.fixed[..., None, None], shape)


def as_deviation(noise: Any) -> Array:
    noise = as_floats("noise", noise)
    if is_concrete(noise) and not (np.isfinite(noise) & (noise >= 0)).all():
        raise ValueError(
            "noise is a standard deviation, so it must be finite and zero or more, not "
            f"{noise[~np.isfinite(noise) | (noise < 0)][0]}."
        )
    return noise


def as_noise(noise: Any, shape: tuple[int, ...], domain: Domain, unused: Any = False) -> Array:
    """A standard deviation with the outputs' axes. It may be NaN where it is `unused`."""
    values: Any = with_all_axes("noise", as_floats("noise", noise), shape, domain)
    if is_concrete((values, unused)) and 0 < np.mean(blank := np.isnan(values)) < 1:
        harmless = not (blank & ~np.asarray(unused)).any()
        values = np.where(blank & harmless, np.nanmax(values), values)
    return as_deviation(values)


def as_observed(
    observed: Any, shape: tuple[int, ...], domain: Domain, group: Group | None = None
) -> dict[str, Any]:
    """The fields `observed`, `missing`, `scattered` and `kept` of a `Process`.

    Args:
        shape: That of the outputs.
        group: The kernel's. A node counts as missed by every function only if its images are too.
    """
    if observed is None:
        return {"observed": None, "missing": 0, "scattered": 0, "kept": None}
    values = as_floats("observed", observed)
    mask: Any = with_all_axes("observed", values != 0, shape, domain)
    if not is_concrete(mask):
        return {"observed": mask, "missing": None, "scattered": None, "kept": None}
    if not np.isin(values, (0, 1)).all():
        raise ValueError(
            "observed must be true or false at each value, as np.isfinite(outputs) is."
        )
    mask = np.broadcast_to(mask, (shape[0], *domain.shape, mask.shape[-1]))
    mask = mask | ~domain.free[..., None]
    if (mask == mask[..., :1]).all():
        mask = mask[..., :1]
    by_node = mask.reshape(len(mask), domain.size, -1)
    seen = by_node.any(0)
    if group is not None and (action := Action.on(domain, group.walls)).closed == domain:
        action.check(group)
        seen = np.any([seen[action.sources(g)] for g in group.elements], 0)
    kept = by_node & domain.free.reshape(-1, 1)
    missing, scattered, most = (int(x.sum((0, 1)).max()) for x in (~by_node, ~by_node & seen, kept))
    if not missing:
        return as_observed(None, shape, domain)
    return {"observed": mask, "missing": missing, "scattered": scattered, "kept": most}


def require_own(name: str, given: Any, trained: Any, method: str) -> None:
    """New functions need their own `loc`, `noise` or `scale` where the training ones had theirs."""
    if given is None and trained.shape[0] > 1:
        other = ", or include_noise=False" * ((name, method) == ("noise", "predict"))
        raise ValueError(
            f"{name} varied by function in training, so it is unknown for new ones. Pass "
            f"{name}= to {method}{other}."
        )


def check_takes_scale(scale: Any, units: Any, method: str) -> None:
    """As `require_own`, given a process's `units`. Without those there is no scale to replace."""
    if units is not None:
        require_own("scale", scale, units.scale, method)
    elif scale is not None:
        raise ValueError(
            "scale is that of the model's AffineTransform, where that is inferred or differs by "
            "function. This model has no such transform, so leave it out."
        )


def as_groups(groups: Any, residual: Residuals | None, count: int) -> Array | None:
    """The `groups` of new functions, as `Query` has them. None if no residual has any."""
    if groups is None:
        return None
    groups = [groups] if count == 1 and not np.ndim(groups) else groups
    if residual is None or not residual.shared:
        as_group_labels(groups, count)
        return None
    return residual.read_groups(groups, count)[0]


def check_event(name: str, shape: tuple[int, ...], event: tuple[int, ...], domain: Domain) -> None:
    """Check that an array of outputs ends in the `event` shape."""
    if shape[len(shape) - len(event) :] == event:
        return
    remedy = "Give one output function for each input function, on the same grid."
    if shape[:-1] == event:
        remedy = f"For outputs with a channel axis, pass out_channels={shape[-1]}."
    elif shape[2:] == domain.shape and shape[:1] == event[:1]:
        remedy = f"It looks channels-first: pass np.moveaxis({name}, 1, -1), and out_channels."
    raise ValueError(f"{name} has shape {shape}, but must end in {event}. {remedy}")
