"""Any operator's covariance, plus each function's own deviation from it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.forms import Form
from numpyro_ino.covariance.operator import CovarianceOperator, CrossCovariance, Route, Wrapper
from numpyro_ino.covariance.structure import Deviation, Structure
from numpyro_ino.domains.base import Domain


class WithResidual(Wrapper):
    """K + I ⊗ the covariance of `deviation`. No symmetry averages that."""

    deviation: Deviation

    @property
    def residual(self) -> Deviation:
        return self.deviation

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

    def for_channel_set(self, index: Array) -> Self:
        return replace(self, inner=self.inner.for_channel_set(index))

    def why_not_separable(self) -> str | None:
        group = self.structure.group
        if group and len(self.images) > 1 and not self.deviation.is_invariant(group):
            return "a symmetry exchanges axes on which the residual has values of its own"
        return self.inner.why_not_separable()

    def residual_matrix(self, domain: Domain | None = None) -> Array:
        return self.plain.matrix_of(self.plain.form_of(self.deviation), domain or self.domain)

    def residual_variance(self, domain: Domain) -> Array:
        plain = self.plain
        return plain.variance(plain.form_of(self.deviation), plain.like_own(domain))[..., 0, 0]

    def diagonal(self) -> Array:
        return self.inner.diagonal() + self.residual_variance(self.domain)

    def matrix(self, others: Array | None = None) -> Array:
        values = self.inner.matrix(others)
        return (
            values + self.residuals_between(self.count, self.domain) if others is None else values
        )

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
        return (i[:, None] == j) * self.residual_matrix()[x][:, y]
