"""Any operator's covariance, plus each function's own deviation from it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.forms import Form
from numpyro_ino.covariance.operator import (
    CovarianceOperator,
    CrossCovariance,
    Route,
    Shared,
    Wrapper,
)
from numpyro_ino.covariance.structure import Deviation, Structure
from numpyro_ino.domains.base import Domain
from numpyro_ino.memory import require_memory


class WithResidual(Wrapper):
    """K, plus each term of `deviation` between the functions that share it.

    No symmetry averages those.

    Attributes:
        new: As `for_new` was given them.
    """

    deviation: Deviation
    new: Array | None = None

    @property
    def residual(self) -> Deviation:
        return self.deviation

    @property
    def shared(self) -> tuple[Shared, ...]:
        return tuple(
            Shared(term, term.groups, None if self.new is None else self.new[:, k])
            for k, term in enumerate(self.deviation.shared)
        )

    @property
    def without_residual(self) -> CovarianceOperator:
        return self.inner

    @property
    def structure(self) -> Structure:
        return self.inner.structure

    @property
    def terms(self) -> int:
        return self.inner.terms

    @property
    def images(self) -> np.ndarray:
        return self.inner.images

    def with_residual(self, deviation: Deviation) -> Self:
        return replace(self, deviation=deviation, new=None)

    def for_new(self, groups: Array | None) -> Self:
        return replace(self, new=groups)

    def for_channel_set(self, index: Array) -> Self:
        return replace(self, inner=self.inner.for_channel_set(index))

    def why_not_separable(self) -> str | None:
        group = self.structure.group
        if group and len(self.images) > 1 and not self.deviation.is_invariant(group):
            return "a symmetry exchanges axes on which the residual has values of its own"
        return self.inner.why_not_separable()

    def residual_matrix(self, domain: Domain | None = None) -> Array:
        return self._matrix(self.deviation, domain or self.domain)

    def residual_variance(self, domain: Domain) -> Array:
        return self._variance(self.deviation, domain)

    def residuals_between(self, count: int, domain: Domain, joint: bool) -> Array:
        def term(same: Array, deviation: Deviation) -> Array:
            if joint:
                return same[:, None, :, None] * self._matrix(deviation, domain)[:, None]
            return same[..., None] * self._variance(deviation, domain).ravel()

        total, alone = term(jnp.eye(count), self.deviation), jnp.eye(count, dtype=bool)
        for deviation, _, new in self.shared:
            total += 0 if new is None else term((new[:, None] == new) & ~alone, deviation)
        return total

    def residuals_across(self, domain: Domain) -> Array | float:
        return sum(
            (groups[:, None] == new)[:, None, :, None]
            * self._matrix(deviation, self.domain, domain)[:, None]
            for deviation, groups, new in self.shared
            if new is not None
        )

    def residuals_times(self, values: Array) -> Array:
        size, alone = self.domain.size, jnp.eye(self.count, dtype=bool)
        require_memory(16 * size**2, f"A residual between all {size} nodes", "Use fewer points.")
        flat = values.reshape(self.count, size, -1)
        total = self.residual_matrix() @ flat
        for deviation, groups, _ in self.shared:
            others = jnp.tensordot((groups[:, None] == groups) & ~alone, flat, 1)
            total += self._matrix(deviation, self.domain) @ others
        return total.reshape(values.shape)

    def diagonal(self) -> Array:
        return self.inner.diagonal() + self.residual_variance(self.domain)

    def matrix(self, others: Array | None = None) -> Array:
        values = self.inner.matrix(others)
        if others is not None:
            return values
        own = self.for_new(jnp.stack([x.groups for x in self.shared], 1) if self.shared else None)
        return values + own.residuals_between(self.count, self.domain, True)

    def cross(self, inputs: Array, input_domain: Domain, domain: Domain) -> CrossCovariance:
        return self.inner.cross(inputs, input_domain, domain)

    def entries(self, rows: Array, columns: Array | None = None) -> Array:
        return self.inner.entries(rows, columns) + self._own(rows, columns)

    def diagonal_entries(self, rows: Array) -> Array:
        own = self.residual_variance(self.domain).ravel()[rows % self.domain.size]
        return self.inner.diagonal_entries(rows) + own

    def separable_factors(self) -> tuple[Array, Form]:
        return self.inner.separable_factors()

    def _routes(self, count: int) -> Iterator[Route]:
        def evaluate(route: Route, rows: Array) -> Array:
            return route.evaluate(rows) + self._own(rows, None)

        return (x._replace(evaluate=partial(evaluate, x)) for x in self.inner._routes(count))

    def _own(self, rows: Array, columns: Array | None) -> Array:
        columns = rows if columns is None else columns
        (i, x), (j, y) = (jnp.divmod(flat, self.domain.size) for flat in (rows, columns))
        total = (i[:, None] == j) * self.residual_matrix()[x][:, y]
        for deviation, groups, _ in self.shared:
            labels = jnp.asarray(groups)
            others = (labels[i][:, None] == labels[j]) & (i[:, None] != j)
            total += others * self._matrix(deviation, self.domain)[x][:, y]
        return total

    def _matrix(self, deviation: Deviation, rows: Domain, columns: Domain | None = None) -> Array:
        return self.plain.matrix_of(self.plain.form_of(deviation), rows, columns)

    def _variance(self, deviation: Deviation, domain: Domain) -> Array:
        plain = self.plain
        return plain.variance(plain.form_of(deviation), plain.like_own(domain))[..., 0, 0]
