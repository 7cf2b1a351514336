"""What each function, or each group of them, does on its own, apart from the operator."""

import copy
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import reduce
from itertools import repeat
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas
from jax import Array

from numpyro_ino.checks import as_floats
from numpyro_ino.covariance.layers import space_of
from numpyro_ino.covariance.nodes import NodeCovariance
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.domains.spectral.torus import Torus
from numpyro_ino.domains.symmetry import Group
from numpyro_ino.kernels import matern
from numpyro_ino.kernels.parameters import (
    PerAxis,
    Scalar,
    check_axes,
    check_lengthscale,
    check_nu,
    check_variance,
    on_axis,
    show,
)
from numpyro_ino.kernels.spectra import matern_correlation, mesh_matern
from numpyro_ino.labels.groups import Label, as_group_labels, numbered
from numpyro_ino.precision import array_module
from numpyro_ino.pytree import Pytree


class Residuals(Pytree):
    """One `Residual`, or a sum of independent ones."""

    @property
    @abstractmethod
    def terms(self) -> tuple["Residual", ...]:
        """Those of the sum."""

    @property
    def shared(self) -> tuple["Residual", ...]:
        """The terms that have `groups`."""
        return tuple(term for term in self.terms if term.groups is not None)

    def lags(self, torus: Torus) -> Array:
        """A function's covariance by lag, `(*torus.lag_shape, 1, 1)`."""
        parts = (x.variance * matern_correlation(torus, x.lengthscale, x.nu) for x in self.terms)
        return reduce(operator.add, parts)

    def between_points(self, rows: Grid, columns: Grid) -> Array:
        """A function's covariance `(rows.size, columns.size)` where the axes have no ends."""

        def along(term: "Residual", k: int) -> Array:
            steps = np.abs(rows.coordinates[k][:, None] - columns.coordinates[k])
            steps = (steps / (unit := rows.axes[k].spacing)).round(9)
            distinct, index = np.unique(steps, return_inverse=True)
            own = on_axis(term.lengthscale, k), on_axis(term.nu, k)
            return matern.correlation(unit * distinct, *own)[index.reshape(steps.shape)]

        axes = range(rows.ndim)
        parts = (x.variance * reduce(jnp.kron, [along(x, k) for k in axes]) for x in self.terms)
        return reduce(operator.add, parts)

    def between_nodes(self, mesh: Mesh) -> NodeCovariance:
        """A function's covariance on a mesh."""
        parts = (mesh_matern(mesh, x.lengthscale, x.nu).scaled(x.variance) for x in self.terms)
        return reduce(operator.add, parts)

    def is_invariant(self, group: Group) -> bool:
        """Whether it is known to be unchanged by every element of `group`."""
        return not (group.swaps and any(np.ndim(x.lengthscale) + np.ndim(x.nu) for x in self.terms))

    def without_noise(self, by_group: bool) -> "Residuals | None":
        """The terms that are no noise; and if `by_group`, those that have groups."""
        return summed(
            x for x in self.terms if not x.is_noise or (by_group and x.groups is not None)
        )

    def regrouped(self, change: Callable[[Any], Any]) -> "Residuals":
        """With `change(groups)` for the `groups` of each term that has any."""
        return summed(x if x.groups is None else x.labelled(change(x.groups)) for x in self.terms)

    def read_groups(self, groups: Any, count: int) -> tuple[Any, "Residuals"]:
        """The argument `groups` of `count` further functions.

        Returns:
            Their numbers in each of the `shared` terms, `(count, terms)`; and this residual with
            any new labels, but with its own `groups`.
        """
        shared, table = self.shared, np.ndim(groups) == 2
        if table and np.shape(groups)[1] != len(shared):
            raise ValueError(
                f"groups has shape {np.shape(groups)}. Give one label per function; or a column "
                f"of them for each of the {len(shared)} residuals that have groups."
            )
        columns = iter(pandas.DataFrame(groups).items()) if table else repeat((None, groups))
        numbers, terms = list[Any](), []
        for term in self.terms:
            if term.groups is not None:
                own, labels = term.numbers(next(columns)[1], count)
                numbers, term = [*numbers, own], term.labelled(term.groups, labels)
            terms.append(term)
        return array_module(numbers).stack(numbers, 1), summed(terms)

    def __add__(self, other: Any) -> "Residuals":
        if not isinstance(other, Residuals):
            return NotImplemented
        return ResidualSum(self.terms + other.terms)


class Residual(Residuals):
    """Each function's own smooth deviation, which its input does not explain.

    It is a Matérn process, drawn anew for each function and channel, even where inputs are equal.
    Pass it as `InfiniteNO(..., residual=)`. It meets the outputs' boundary condition. Residuals add
    with `+`.

    Args:
        lengthscale, nu: In the outputs' units of length; one, or one per axis.
        variance: Its variance at a point, away from any wall.
        groups: `(n,)` labels, such as the subject of each visit. Functions with the same label
            share one draw, and so do new ones that `predict(groups=)` gives that label.
        is_noise: False if it stands for the model's own error, which `include_noise=False` keeps.

    Examples:
        >>> Residual(0.3, 1.5, 0.1)
        Residual(0.3, 1.5, 0.1)
        >>> Residual(0.5, 2.5, groups=["Ann", "Ann", "Bo"]) + Residual(0.1, 0.5, 0.2)
        Residual(0.5, 2.5, 1.0, groups=...) + Residual(0.1, 0.5, 0.2)
    """

    lengthscale: PerAxis
    nu: PerAxis
    variance: Scalar
    # Each function's place in `labels`. Labels that came as traced numbers are kept as they are.
    groups: Any = None
    labels: tuple[Label, ...] | None = eqx.field(static=True, default=None)
    is_noise: bool = eqx.field(static=True, default=True)

    def __init__(
        self,
        lengthscale: PerAxis,
        nu: PerAxis,
        variance: Scalar = 1,
        *,
        groups: Any = None,
        is_noise: bool = True,
    ) -> None:
        self.lengthscale = check_lengthscale(lengthscale)
        self.nu = check_nu(nu)
        self.variance = check_variance(variance)
        self.groups, self.labels, self.is_noise = None, None, bool(is_noise)
        if isinstance(groups, jax.core.Tracer):
            self.groups = as_floats("groups", groups)
        elif groups is not None:
            self.groups, self.labels = numbered(as_group_labels(groups))

    @property
    def terms(self) -> tuple["Residual", ...]:
        return (self,)

    def numbers(self, groups: Any, count: int) -> tuple[Any, tuple[Label, ...] | None]:
        """The `groups` of `count` further functions, as its own are kept; and all the labels."""
        if not isinstance(groups, jax.core.Tracer):
            labels = as_group_labels(groups, count)
            if self.labels is not None:
                return numbered(labels, self.labels)
        elif self.labels is not None:
            raise ValueError("groups is traced. Pass the labels as a NumPy array or a list.")
        return as_floats("groups", groups), None

    def numbers_of(self, other: "Residual") -> Any:
        """The `groups` of an `other` residual, as its own are kept."""
        if other.labels is None:
            return self.numbers(other.groups, len(other.groups))[0]
        places = self.numbers(other.labels, len(other.labels))[0]
        return array_module(other.groups).asarray(places)[other.groups.astype(int)]

    def labelled(self, groups: Any, labels: tuple[Label, ...] | None = None) -> "Residual":
        """With other `groups`, and perhaps other `labels`. Nothing is checked."""
        changed = copy.copy(self)
        vars(changed).update(groups=groups, labels=labels or self.labels)
        return changed

    def __repr__(self) -> str:
        values = ", ".join(map(show, (self.lengthscale, self.nu, self.variance)))
        values += ", groups=..." * (self.groups is not None)
        return f"Residual({values}{', is_noise=False' * (not self.is_noise)})"


class ResidualSum(Residuals):
    """What `+` makes of residuals."""

    parts: tuple[Residual, ...]

    @property
    def terms(self) -> tuple[Residual, ...]:
        return self.parts

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))


def summed(terms: Iterable[Residuals]) -> Any:
    """The sum of some residuals, or None if there are none."""
    return reduce(operator.add, terms) if (terms := list(terms)) else None


def check_residual(residual: Any, domain: Domain, count: int) -> None:
    """Raise unless `residual` is None, or suits `count` outputs on `domain`."""
    if residual is None:
        return
    if not isinstance(residual, Residuals):
        raise TypeError(
            f"residual must be a Residual(lengthscale, nu, variance), not {type(residual).__name__}"
            ". Independent noise goes in noise=."
        )
    for term in residual.terms:
        check_axes(term, "lengthscale", term.lengthscale, space_of(domain))
        check_axes(term, "nu", term.nu, space_of(domain))
        if term.groups is not None and term.groups.shape != (count,):
            raise ValueError(
                f"The residual's groups has shape {term.groups.shape}, not ({count},): give one "
                "label per function."
            )
