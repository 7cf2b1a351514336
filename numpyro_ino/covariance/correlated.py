"""Correlated output channels as one covariance, whose nodes are each channel at each point.

The dense solver takes it, and `Components` learns it. If it can,
`distributions/channels.py` rotates the channels apart.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.operator import (
    ENTRY_WORK,
    CovarianceOperator,
    CrossCovariance,
    Route,
    Shared,
    Wrapper,
)
from numpyro_ino.covariance.structure import Deviation, Separability, Structure
from numpyro_ino.domains.base import Domain, WithChannels
from numpyro_ino.domains.symmetry import Group

ROTATABLE = (
    "they must share their gaps; and noise that differs between them must be the same for every "
    "function and point, with no residual"
)
NOT_ROTATABLE = f'for it to rotate correlated channels apart, {ROTATABLE}. Use solver="auto"'


def _only_whole(*_: object, **__: object) -> NoReturn:
    raise TypeError("Correlated channels have only whole matrices.")


class Correlated(Wrapper):
    """The operator's covariance times `between_channels`, plus each channel's own residual.

    Every domain that it takes or gives is `WithChannels`.
    """

    between_channels: Array

    entries = diagonal_entries = separable_factors = _only_whole

    @property
    def channels(self) -> int:
        return self.between_channels.shape[-1]

    @property
    def domain(self) -> Any:
        return WithChannels(self.inner.domain, self.channels)

    @property
    def inputs_on(self) -> Domain:
        return self.inner.inputs_on

    @property
    def structure(self) -> Structure:
        own, general = self.inner.structure, Separability.GENERAL
        return replace(own, stationary=False, without_entries=ROTATABLE, separability=general)

    @property
    def terms(self) -> int:
        return self.inner.terms

    @property
    def residual(self) -> Deviation | None:
        return self.inner.residual

    @property
    def shared(self) -> tuple[Shared, ...]:
        return self.inner.shared

    @property
    def without_residual(self) -> CovarianceOperator:
        return replace(self, inner=self.inner.without_residual)

    def with_residual(self, deviation: Deviation) -> Self:
        return replace(self, inner=self.inner.with_residual(deviation))

    def for_new(self, groups: Array | None) -> Self:
        return replace(self, inner=self.inner.for_new(groups))

    def diagonal(self) -> Array:
        own = self.mixed(lambda x: x.diagonal()[..., None], jnp.diagonal)
        return own + self.residual_variance(self.domain)

    def matrix(self, others: Array | None = None) -> Array:
        values = self.mixed(lambda x: x.matrix(others))
        if others is not None or self.residual is None:
            return values
        groups = jnp.stack([x.groups for x in self.shared], 1) if self.shared else None
        return values + self.for_new(groups).residuals_between(self.count, self.domain, True)

    def cross(self, inputs: Array, input_domain: Domain, domain: Any) -> CrossCovariance:
        return _CorrelatedCross(self, inputs, input_domain, domain)

    def residual_matrix(self, domain: Any = None) -> Array:
        own = self.inner.residual_matrix((domain or self.domain).domain)
        return jnp.kron(own, jnp.eye(self.channels))

    def residual_variance(self, domain: Any) -> Array:
        return jnp.repeat(self.inner.residual_variance(domain.domain)[..., None], self.channels, -1)

    def residuals_between(self, count: int, domain: Any, joint: bool) -> Array:
        own = self.inner.residuals_between(count, domain.domain, joint)
        return (
            with_channels(own, jnp.eye(self.channels)) if joint else own.repeat(self.channels, -1)
        )

    def residuals_across(self, domain: Any) -> Array | float:
        own = self.inner.residuals_across(domain.domain)
        return with_channels(jnp.asarray(own), jnp.eye(self.channels)) if jnp.ndim(own) else own

    def mixed(self, read: Callable[[CovarianceOperator], Array], weigh: Any = None) -> Array:
        """What `read` takes from the operator's covariance, for each pair of channels.

        With `weigh`, it is that times `weigh(between_channels)`. Channels to which a symmetry gives
        other signs have another covariance, and are independent.
        """
        total = jnp.zeros(())
        for alike in alike_channels(self.inner.structure.group, self.channels):
            values = read(self.inner.without_residual.for_channel_set(jnp.array(alike.argmax())))
            part = self.between_channels * np.outer(alike, alike)
            total += with_channels(values, part) if weigh is None else values * weigh(part)
        return total

    def _routes(self, count: int) -> Iterator[Route]:
        def whole(rows: Array) -> Array:
            return self.matrix().reshape(self.size, -1)[rows][:, rows]

        work = ENTRY_WORK * self.terms * self.count**2 * max(self.pair_size, self.domain.size**2)
        yield Route(work, 3 * self.size**2, whole)


class _CorrelatedCross(CrossCovariance):
    separable_factors = prior_levels = _only_whole

    def __init__(
        self, training: Correlated, inputs: Array, input_domain: Domain, domain: Any
    ) -> None:
        self.domain, self.count = domain, len(inputs)

        def mixed(read: Callable[[CrossCovariance], Array], weigh: Any = None) -> Array:
            return training.mixed(
                lambda x: read(x.cross(inputs, input_domain, domain.domain)), weigh
            )

        self._mixed = mixed

    def matrix(self) -> Array:
        return self._mixed(lambda x: x.matrix())

    def prior_between(self, joint: bool) -> Array:
        if joint:
            return self._mixed(lambda x: x.prior_between(True))
        values = self._mixed(lambda x: x.prior_between(False)[..., None], jnp.diagonal)
        return values.reshape(self.count, self.count, -1)

    def prior_matrices(self) -> Array:
        return self._mixed(lambda x: x.prior_matrices()[:, :, None])[:, :, 0]

    def prior_variance(self) -> Array:
        return self._mixed(lambda x: x.prior_variance()[..., None], jnp.diagonal)


def with_channels(values: Array, between_channels: Array) -> Array:
    """`(a, m·c, b, k·c)`, from `values` `(a, m, b, k)` and a matrix `(c, c)`."""
    (a, m, b, k), c = values.shape, len(between_channels)
    return jnp.einsum("ixjy,cd->ixcjyd", values, between_channels).reshape(a, m * c, b, k * c)


def alike_channels(group: Group | None, channels: int) -> list[np.ndarray]:
    """A mask `(channels,)` for each set to which every symmetry gives the same sign."""
    signs = group.output_signs if group else np.ones((1, 1))
    kinds = np.resize(np.unique(signs, axis=0, return_inverse=True)[1], channels)
    return [kinds == kind for kind in np.unique(kinds)]
