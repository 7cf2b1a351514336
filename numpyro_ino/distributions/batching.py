"""What NumPyro does to a distribution from outside: it stacks, expands and masks it."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import (
    Distribution,
    ExpandedDistribution,
    MaskedDistribution,
    constraints,
)
from numpyro.distributions.batch_util import promote_batch_shape

from numpyro_ino.checks import as_floats


class _CountedOnce(Distribution):
    """A distribution whose masks and plates refuse to count one event many times."""

    def expand(self, batch_shape: Sequence[int]) -> Distribution:
        shape = tuple(batch_shape)
        return self if shape == self.batch_shape else Replicates(self, shape)

    def mask(self, mask: Any) -> Distribution:
        if mask is True:
            return self
        mask = mask if isinstance(mask, bool) else jnp.asarray(mask)
        shape = np.shape(mask)
        by_value = len(shape) > max(len(self.batch_shape), 1) and shape == self.shape()
        if by_value or not _broadcast(shape, self.batch_shape):
            raise _mask_error(self, shape)
        return Masked(self, mask)


class FunctionDistribution(_CountedOnce):
    """A distribution of whole functions, whose leaves `vmap` and `scan` may have stacked.

    A subclass computes for one member of such a stack, and `map_stack` does the rest.

    Attributes:
        refuses_plates: Whether scoring one value under a plate is always a mistake.
    """

    refuses_plates = False

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The axes that `vmap` or `scan` has put in front of every leaf."""
        raise NotImplementedError

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.stack_shape + self._batch_shape

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    @classmethod
    def infer_shapes(cls, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("The shapes depend on the grid.")

    def map_stack(
        self, fn: Callable[..., Any], *arrays: Any, shape: tuple[int, ...] | None = None
    ) -> Any:
        """Call `fn(member, *items)` for each member of the stack in turn.

        Args:
            arrays: Each starts with the axes `shape`, and gives one item to each call.
            shape: A shape to which the stack broadcasts; by default its own.

        Returns:
            The results, with `shape` in front.
        """
        own = self.stack_shape
        shape = own if shape is None else shape
        if not shape:
            return fn(self, *arrays)
        members = np.broadcast_to(np.arange(math.prod(own)).reshape(own), shape).ravel()

        def flatten(x: Any, axes: int, size: int) -> Array:
            return jnp.reshape(jnp.asarray(x), (size, *jnp.shape(x)[axes:]))

        stack = jax.tree.map(lambda x: flatten(x, len(own), math.prod(own)), self)
        items = [flatten(x, len(shape), len(members)) for x in arrays]
        results = jax.lax.map(
            lambda item: fn(jax.tree.map(lambda x: x[item[0]], stack), *item[1:]), (members, *items)
        )
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), results)

    def broadcast_batch(self, value: Any) -> tuple[int, ...]:
        """The shape of `log_prob(value)`."""
        given = value.shape[: value.ndim - self.event_dim]
        if not _broadcast(given, self.batch_shape):
            raise ValueError(
                f"value has shape {value.shape}, which does not broadcast against the "
                f"distribution's {self.shape()}. Give one output for each function."
            )
        return jnp.broadcast_shapes(given, self.batch_shape)


class Replicates(_CountedOnce, ExpandedDistribution):
    """Independent copies of a distribution of functions: what a plate makes of it."""

    @property
    def _base_batch_ndim(self) -> int:
        """That of the base distribution, before any stacking."""
        return len(self.batch_shape) - len(self._expanded_sizes)

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        value, base = as_floats("value", value), self.base_dist
        copies = math.prod(self.batch_shape) // max(math.prod(base.batch_shape), 1)
        if copies > 1 and _unwrapped(base).refuses_plates and _repeats(self, value) == copies:
            raise ValueError(
                f"InfiniteNO is inside a plate, which would count the outputs {copies} times. All "
                "the functions are one event: take the site out of the plate."
            )
        return super().log_prob(value)


class Masked(_CountedOnce, MaskedDistribution):
    """A distribution of functions of which some whole events are not scored."""

    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        value = as_floats("value", value)
        if np.size(self._mask) > 1 and _repeats(self, value) > 1:
            raise _mask_error(_unwrapped(self), np.shape(self._mask))
        return super().log_prob(value)


def without_true_mask(distribution: Distribution) -> Distribution:
    """The distribution under a scalar mask that is true, or else the one that was given."""
    while isinstance(distribution, Masked) and not distribution.batch_shape:
        if distribution._mask is False or _known_false(distribution._mask):
            break
        distribution = distribution.base_dist
    return distribution


def _known_false(mask: Any) -> bool:
    return not isinstance(mask, jax.core.Tracer) and not mask


def _unwrapped(distribution: Any) -> FunctionDistribution:
    while not isinstance(distribution, FunctionDistribution):
        distribution = distribution.base_dist
    return distribution


def _repeats(wrapper: Distribution, value: Any) -> int:
    """How many times `wrapper.log_prob` would score each value by the same distribution."""
    given = value.shape[: max(value.ndim - wrapper.event_dim, 0)]
    if not _broadcast(given, wrapper.batch_shape):
        return 1  # which the distribution itself refuses
    scored, distinct = (
        math.prod(jnp.broadcast_shapes(given, each.batch_shape))
        for each in (wrapper, _unwrapped(wrapper))
    )
    return scored // max(distinct, 1)


def _broadcast(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether two shapes broadcast."""
    return all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))


def _mask_error(distribution: Distribution, shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"A mask of shape {shape} would count the same outputs many times: NumPyro masks whole "
        f"events, and one event here has shape {distribution.event_shape}. For missing values, "
        "pass observed= to InfiniteNO in place of handlers.mask or obs_mask=, or score the points "
        "that you have with Prediction.project."
    )


promote_batch_shape.register(FunctionDistribution, copy.copy)


@promote_batch_shape.register
def _promote_replicates(replicates: Replicates) -> Replicates:
    """After `scan`, put the steps in front of the plate's axes."""
    base = promote_batch_shape(replicates.base_dist)
    steps = base.batch_shape[: len(base.batch_shape) - replicates._base_batch_ndim]
    plates = range(len(steps), len(steps) + len(replicates._expanded_sizes))
    base = promote_batch_shape(jax.tree.map(lambda x: jnp.expand_dims(x, plates), base))
    return Replicates(base, steps + replicates.batch_shape)
