"""NumPyro's transforms of an operator, as one that can be integrated, interpolated and saved."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import transforms

from numpyro_ino.checks import as_floats
from numpyro_ino.distributions import InfiniteNO
from numpyro_ino.distributions.arguments import with_all_axes
from numpyro_ino.distributions.transforms import Affine, Transform, Warp
from numpyro_ino.precision import array_module, is_concrete, to_numpy

_CURVES = {
    transforms.ExpTransform: "exp",
    transforms.SoftplusTransform: "softplus",
    transforms.SigmoidTransform: "sigmoid",
}
# Any other curve is tabulated at so many of the data's standard deviations from their mean.
# Straight lines between these knots err by about a millionth of that deviation.
_KNOTS = np.sinh(np.linspace(-4, 4, 2049))


class OpaqueTransformError(Exception):
    """Predictions cannot pass through a site's transform. The message says what it does."""


def as_transform(steps: list, operator: InfiniteNO, outputs: Any) -> Transform:
    """That which `steps` make together. `outputs` are the site's, with NaN where none counts."""
    if not steps:
        return Transform()
    steps = list(_flattened(steps))
    first = list(takewhile(_is_affine, steps))
    last = list(takewhile(_is_affine, steps[len(first) :][::-1]))[::-1]
    middle = steps[len(first) : len(steps) - len(last)]
    inner, outer = (_joined(each, operator) for each in (first, last))
    if not middle or (len(middle) == 1 and type(middle[0]) in _CURVES):
        return Warp(inner, _CURVES[type(middle[0])] if middle else "linear", outer)
    return Warp(inner, "table", outer, table=_tabulated(middle, outer.standardise(outputs)))


def _tabulated(steps: list, outputs: Any) -> Any:
    """A `Warp.table`. It is level beyond where the curve stops rising, as a power does at 0."""
    curve = transforms.ComposeTransform(steps)
    if curve.domain.event_dim or curve.forward_shape(()):
        raise _not_a_curve(steps)
    values = curve.inv(outputs)
    values = jnp.where(jnp.isfinite(values), values, jnp.nan)
    knots = jnp.nanmean(values) + _KNOTS * jnp.maximum(jnp.nanstd(values), 1e-8)
    found = curve(knots)
    slopes = curve.log_abs_det_jacobian(knots, found) + 0 * knots
    table, middle = jnp.stack([knots, found, slopes]), len(knots) // 2
    rising = (jnp.diff(found) > 0) & jnp.isfinite(slopes[1:] + slopes[:-1])
    below, above = (jnp.cumprod(x).sum() for x in (rising[:middle][::-1], rising[middle:]))
    if is_concrete(above) and jnp.isfinite(knots).all() and not below + above:
        raise _not_a_curve(steps)
    valid = jnp.clip(np.arange(len(knots)), middle - below, middle + above)
    return to_numpy(table.at[1:].set(table[1:, valid])[None])


def _not_a_curve(steps: list) -> OpaqueTransformError:
    names = " and ".join(type(x).__name__ for x in steps)
    return OpaqueTransformError(f"has {names}, which is not one increasing function of each value")


def _is_affine(step: Any) -> bool:
    return type(step) is transforms.AffineTransform


def _joined(steps: list, operator: InfiniteNO) -> Affine:
    whole = Affine.identity(operator.grid)
    for step in steps:
        whole = _as_affine(step, operator).after(whole)
    return whole


def _flattened(steps: list) -> Iterator[Any]:
    for step in steps:
        if isinstance(step, transforms.ComposeTransform):
            yield from _flattened(list(step.parts))
        elif isinstance(step, transforms.IndependentTransform):
            yield from _flattened([step.base_transform])
        elif not isinstance(step, transforms.IdentityTransform):
            yield step


def _as_affine(step: transforms.AffineTransform, operator: InfiniteNO) -> Affine:
    offset, scale = (
        to_numpy(with_all_axes(name, as_floats(name, x), operator.event_shape, operator.grid))
        for name, x in (("The transform's loc", step.loc), ("The transform's scale", step.scale))
    )
    check_positive(scale)
    return Affine(*array_module(offset, scale).broadcast_arrays(offset, scale))


def check_positive(scale: Any) -> None:
    """Raise unless the `scale` of an affine map keeps the order of the values."""
    if is_concrete(scale) and not np.all(scale > 0):
        raise OpaqueTransformError("has a scale that is not positive")
