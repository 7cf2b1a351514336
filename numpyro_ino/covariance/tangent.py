"""The covariance c and the neural tangent kernel Θ, as they pass through the layers together."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import jax
from jax import Array

from numpyro_ino.covariance.forms import Form, Full, Lags, NodeSeparable, Separable, level_of
from numpyro_ino.covariance.structure import CovarianceMap


@dataclass(frozen=True)
class Kernels:
    """Both, for one tile of pairs. Compiling drops whichever of them no later layer reads.

    Attributes:
        tangent: None, for 0, before the first random layer. After that layer it is `covariance`
            itself, so that nothing is computed twice.
    """

    covariance: Form
    tangent: Form | None = None

    @property
    def are_equal(self) -> bool:
        return self.tangent is self.covariance


# One layer's map of both, for any tile of function pairs.
TangentMap = Callable[[Kernels], Kernels]


def through_random_layer(step: CovarianceMap, incoming: Kernels) -> Kernels:
    """After a random linear layer, whose map T is affine: T(c) + T(Θ) − T(0) is T(c + Θ)."""
    covariance, tangent = incoming.covariance, incoming.tangent
    output = step(covariance)
    if tangent is None:
        return Kernels(output, output)
    total = covariance.scaled(2.0) if incoming.are_equal else covariance.plus_alike(tangent)
    return Kernels(output, step(total))


def through_fixed_layer(step: CovarianceMap, incoming: Kernels) -> Kernels:
    """After a layer with no weights, Θ is the derivative of its map at c in the direction Θ."""
    output, tangent = step(incoming.covariance), incoming.tangent
    if tangent is None:
        return Kernels(output)

    def moved(distance: Array) -> Array:
        return evaluated(step(incoming.covariance + tangent.scaled(distance))).values

    like = evaluated(output)
    slope = jax.jvp(moved, (0.0,), (1.0,))[1]
    return Kernels(like, replace(like, values=slope))


def sum_of_branches(branches: list[Kernels]) -> Kernels:
    """Each branch ends in a random layer, so none of their tangents is None."""
    covariance = reduce(add, (x.covariance for x in branches))
    if all(x.are_equal for x in branches):
        return Kernels(covariance, covariance)
    return Kernels(covariance, reduce(add, (x.tangent for x in branches if x.tangent)))


def product_of_branches(branches: list[Kernels]) -> Kernels:
    """By Leibniz's rule, as the branches are independent."""

    def both(a: Kernels, b: Kernels) -> Kernels:
        assert a.tangent is not None
        assert b.tangent is not None
        tangent = product(a.tangent, b.covariance).plus_alike(product(a.covariance, b.tangent))
        return Kernels(product(a.covariance, b.covariance), tangent)

    return reduce(both, branches)


def product(first: Form, second: Form) -> Form:
    """The pointwise product. A constant times a separable covariance stays separable."""
    for a, b in ((first, second), (second, first)):
        if type(a) is Lags and a.is_constant and isinstance(b, Separable | NodeSeparable):
            return b.scaled(level_of(a))
    first, second = evaluated(first), evaluated(second)
    if type(first) is not type(second):
        first, second = first.full(), second.full()
    return replace(first, values=first.values * second.values)


def evaluated(form: Form) -> Lags | Full:
    """`form` as one array of values, which is all that there is to it."""
    form = form.materialize()
    return Lags(form.space, form.pairs, form.values) if isinstance(form, Lags) else form.full()
