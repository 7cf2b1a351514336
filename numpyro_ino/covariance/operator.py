"""The interface to a covariance, which is all that a solver sees of a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.forms import Form
from numpyro_ino.covariance.structure import Deviation, Layers, Separability, Structure
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.pytree import Pytree

# Passing one entry of a covariance through the layers takes as long as this many operations, and
# looking one up, with its derivative, as long as this many.
ENTRY_WORK, LOOKUP_WORK = 400, 100


class Given(Pytree):
    """A kernel on n input functions, with outputs on the m nodes of `domain`.

    Attributes:
        inputs: `(n, *domain.shape, channels)`, or on `input_domain` if there is one.
        refinement: How many times finer than `domain` the layers are evaluated, on each axis.
        input_domain: That of the inputs, if it is another region than that of the outputs.
    """

    kernel: Layers
    inputs: Array
    domain: Domain = eqx.field(static=True)
    refinement: tuple[int, ...] | None = eqx.field(static=True, default=None)
    input_domain: Domain | None = eqx.field(static=True, default=None)


class Route(NamedTuple):
    """One way to `evaluate` K among some rows, with its operations and the values that it holds."""

    work: float
    values: float
    evaluate: Callable[[Array], Array]


class Shared(NamedTuple):
    """A residual that the functions of a group share.

    Attributes:
        groups, new: The labels of the training functions, and those of the new ones; None if each
            of those is a group of its own.
    """

    deviation: Deviation
    groups: Array
    new: Array | None


class CovarianceOperator(Pytree):
    """The covariance K of the outputs, evaluated lazily. Nothing is stored.

    Any operator gives its `diagonal`, its `matrix` and its `cross` covariance with new functions.
    Its `structure` says whether it also has single `entries`, and whether it is separable. The
    innermost is a `LayerOperator`. `Averaged` wraps that, `WithResidual` wraps either, and
    `Correlated` may wrap them all.
    """

    @property
    @abstractmethod
    def plain(self) -> Any:
        """The innermost operator, a `LayerOperator`."""

    @abstractmethod
    def changed(self, **given: Any) -> Self:
        """The same operator with other fields of `Given`."""

    @property
    @abstractmethod
    def structure(self) -> Structure:
        """What is known of K in advance. It raises if the kernel is invalid on this domain."""

    @abstractmethod
    def diagonal(self) -> Array:
        """The variance of each output, `(n, *domain.shape)`."""

    @abstractmethod
    def matrix(self, others: Array | None = None) -> Array:
        """K as `(n, m, n, m)`; or its rows against the outputs for the inputs `others`."""

    @abstractmethod
    def cross(self, inputs: Array, input_domain: Domain, domain: Domain) -> "CrossCovariance":
        """The covariance with, and of, the outputs on `domain` for new `inputs`."""

    @abstractmethod
    def entries(self, rows: Array, columns: Array | None = None) -> Array:
        """K[rows][:, columns], for flat indices into `(n, *domain.shape)`.

        By default the columns are the rows.
        """

    @abstractmethod
    def diagonal_entries(self, rows: Array) -> Array:
        """The diagonal of `entries(rows)`."""

    @abstractmethod
    def separable_factors(self) -> tuple[Array, Form]:
        """G and A, where K without the residual is separable: G ⊗ A if there is one of `images`.

        With h of them, G has a row for each image of each function, `(n·h, n·h)`, and K is the sum
        over two images of their G times A between the moved nodes, over h.
        """

    @property
    def inputs(self) -> Array:
        return self.plain.given.inputs

    @property
    def domain(self) -> Domain:
        return self.plain.given.domain

    @property
    def grid(self) -> Grid:
        """The domain, for spectral code."""
        return as_grid(self.domain)

    @property
    def inputs_on(self) -> Domain:
        """The domain of `inputs`."""
        return self.plain.given.input_domain or self.domain

    @property
    def refinement(self) -> tuple[int, ...] | None:
        return self.plain.given.refinement

    @property
    def count(self) -> int:
        """The number of functions, n."""
        return self.inputs.shape[0]

    @property
    def size(self) -> int:
        """The order of K, n·m."""
        return self.count * self.domain.size

    @property
    def terms(self) -> int:
        """How many pairs pass through the layers for each pair of functions."""
        return 1

    @property
    def pair_size(self) -> int:
        """The most values that one pair of functions takes on its way through the layers."""
        return self.plain.pair_size

    @property
    def entry_size(self) -> tuple[int, int]:
        """The inner products that make up one of `entries`, and the length of each."""
        return self.plain.entry_size

    @property
    def images(self) -> np.ndarray:
        """The distinct ways in which symmetries move the nodes, `(h, m)`; first, not at all."""
        return np.arange(self.domain.size)[None]

    @property
    def residual(self) -> Deviation | None:
        """All of a function's deviation from the operator. K includes it."""
        return None

    @property
    def shared(self) -> tuple[Shared, ...]:
        """The terms of the `residual` that also lie between two functions."""
        return ()

    @property
    def without_residual(self) -> "CovarianceOperator":
        """The operator's own covariance."""
        return self

    @property
    def tangent(self) -> "CovarianceOperator":
        """The neural tangent kernel on the same inputs. It has the same structure."""
        return self.without_residual.changed(kernel=self.plain.given.kernel.tangent())

    def with_inputs(self, inputs: Any) -> Self:
        """The same kernel on other inputs."""
        return self.changed(inputs=inputs)

    def with_residual(self, deviation: Deviation) -> Self:
        """With another residual in place of the one that it has."""
        return self

    def for_new(self, groups: Array | None) -> Self:
        """For new functions that have these `groups`, `(count, shared terms)`."""
        return self

    def for_channel_set(self, index: Array) -> Self:
        """That of one channel set. A symmetry's signs, or a `Metric`, can make them differ."""
        return self

    def why_not_separable(self) -> str | None:
        """Why its symmetries rule `separable_factors` out, if they do."""
        return None

    def residual_matrix(self, domain: Domain | None = None) -> Array:
        """The residual's covariance between the nodes of `domain`, by default its own; or zeros."""
        return jnp.zeros(((domain or self.domain).size,) * 2)

    def residual_variance(self, domain: Domain) -> Array:
        """The diagonal of `residual_matrix`, `domain.shape`."""
        return jnp.zeros(domain.shape)

    def residuals_between(self, count: int, domain: Domain, joint: bool) -> Array:
        """As `CrossCovariance.prior_between`, for the residuals of `count` new functions."""
        return jnp.zeros((count, domain.size) * 2 if joint else (count, count, domain.size))

    def residuals_across(self, domain: Domain) -> Array | float:
        """As `CrossCovariance.matrix`, for the residuals; 0 if none is shared."""
        return 0.0

    def residuals_times(self, values: Array) -> Array:
        """The residuals' part of K times `values` `(n, *domain.shape, columns)`."""
        return jnp.zeros_like(values)

    def magnitudes(self, rows: Array) -> Array:
        """The size of the terms that make up `diagonal_entries`, which sets their rounding."""
        return self.diagonal_entries(rows)

    def entries_against(
        self, rows: Array, columns: Array
    ) -> Callable[[Array], tuple[Array, Array]]:
        """For positions in `columns`: their `entries` with `rows`, and their `diagonal_entries`."""
        return lambda at: (self.entries(rows, columns[at]), self.diagonal_entries(columns[at]))

    def among(self, count: int) -> Route:
        """The cheapest way to K between every two of `count` flat indices, for any kernel."""
        return min(self._routes(count), key=lambda route: route.work)

    def _routes(self, count: int) -> Iterator[Route]:
        structure, (images, width), size = self.structure, self.entry_size, self.domain.size
        pairs, lookups = self.terms * self.count**2, LOOKUP_WORK * count**2

        def whole(rows: Array) -> Array:
            return self.matrix().reshape(self.size, -1)[rows][:, rows]

        def separable(rows: Array) -> Array:
            (levels, correlation), (i, x) = self.separable_factors(), jnp.divmod(rows, size)
            return levels[i][:, i] * self.plain.matrix_of(correlation, self.domain)[x][:, x]

        entries = pairs * max(self.pair_size, size**2)
        yield Route(ENTRY_WORK * entries + lookups, min(self.terms, 3) * self.size**2, whole)
        if structure.without_entries is None:
            work = self.terms * images * count**2 * (ENTRY_WORK + 2 * width)
            yield Route(work, 4 * images * count * (count + width), self.entries)
        if structure.separability is not Separability.GENERAL and len(self.images) == 1:
            work = pairs * self.pair_size * (ENTRY_WORK if structure.costly else 20)
            yield Route(work + 2 * lookups, 4 * (count * (count + size) + size**2), separable)


class Wrapper(CovarianceOperator):
    """An operator that is built on an `inner` one."""

    inner: CovarianceOperator

    @property
    def plain(self) -> Any:
        return self.inner.plain

    def changed(self, **given: Any) -> Self:
        return replace(self, inner=self.inner.changed(**given))


class CrossCovariance(ABC):
    """The operator's covariance for a few new functions: with the n training ones, and their own.

    It has no residual.

    Attributes:
        domain: That of the new outputs.
        count: The number of new functions.
    """

    domain: Domain
    count: int

    @abstractmethod
    def matrix(self) -> Array:
        """Between the training outputs and the new ones, `(n, m, count, domain.size)`."""

    @abstractmethod
    def prior_between(self, joint: bool) -> Array:
        """Between the new functions at each node, `(count, count, m)`.

        If `joint`, it is between all their values, `(count, m, count, m)`.
        """

    @abstractmethod
    def prior_matrices(self) -> Array:
        """Each new function's own covariance, `(count, domain.size, domain.size)`."""

    @abstractmethod
    def prior_variance(self) -> Array:
        """The diagonals of `prior_matrices`, `(count, *domain.shape)`."""

    @abstractmethod
    def separable_factors(self) -> tuple[Array, Form]:
        """As the operator's, but that G is `(n·h, count·h)`."""

    @abstractmethod
    def prior_levels(self) -> Array:
        """G among the new functions, `(count·h, count·h)`."""
