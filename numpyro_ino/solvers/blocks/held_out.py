"""Predicting each training function from those outside its group, with no new factorisation.

Let P be a group's block of K⁻¹, and C its rows of K⁻¹ times the covariance with some targets.
Without the group, their mean moves by −Cᴴ P⁻¹ K⁻¹r, and their covariance gains Cᴴ P⁻¹ C. Where the
targets are the noisy coordinates themselves, C is the identity, and is given as None.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.linalg import for_order
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import (
    adjoint,
    own_blocks,
    plus_diagonal,
    squared,
)
from numpyro_ino.solvers.blocks.basis import Basis, Spikes, squares
from numpyro_ino.solvers.blocks.explained import Explained
from numpyro_ino.solvers.blocks.gaps import Gaps
from numpyro_ino.solvers.leaving_out import by_group, for_each

# Takes what is said of some functions to any arrays whose first axis runs over them.
Reader = Callable[[Explained], Any]


class Removal(NamedTuple):
    """What leaving out its group does to each function's targets, in a stack of matrices.

    Attributes:
        moved, gained: `(stack, functions, size, channels)` and `(stack, functions, size, size)`.
        root, whitened: The Cholesky factor L of P, and L⁻¹ K⁻¹r.
    """

    moved: Array
    gained: Array
    root: Array
    whitened: Array

    @classmethod
    def of(
        cls, backend: Backend, precision: Array, slopes: Array | None, alpha: Array, size: int
    ) -> "Removal":
        """From P, C and K⁻¹r. The first two are 0 between groups; a function has `size` targets."""
        backend = for_order(precision.shape[-1], backend)
        root = backend.cholesky(precision)
        whitened = backend.solve(root, alpha)
        if slopes is not None:
            return cls.by(backend, root, whitened, slopes, size)
        gained, moved = (
            own_blocks(backend.inverse(root), size),
            backend.solve_adjoint(root, whitened),
        )
        return cls(moved.reshape(*gained.shape[:3], -1), gained.real, root, whitened)

    @classmethod
    def by(
        cls, backend: Backend, root: Array, whitened: Array, slopes: Array, size: int
    ) -> "Removal":
        """For further targets, once P is factorised."""
        gains = backend.solve(root, slopes)
        gained, moved = (
            squares(gains.reshape(*gains.shape[:2], -1, size)),
            adjoint(gains) @ whitened,
        )
        return cls(moved.reshape(*gained.shape[:3], -1), gained.real, root, whitened)


class HeldOut(NamedTuple):
    """One way to hold the training functions out.

    Attributes:
        whole: What all the data say of each function's targets, apart from any gaps.
        alpha: K⁻¹r, `(blocks, rows, channels)`.
        present: `(n,)`.
        groups: `(n,)`, or None for each function alone. Then the first result of each method is
            each function's log density, and otherwise None.
    """

    basis: Basis
    whole: Explained
    alpha: Array
    present: Array
    groups: Array | None

    def complete(self, map_slopes: Callable[..., Any]) -> tuple[Array | None, Explained]:
        """Without gaps. `map_slopes` is as in `BlockFactor`."""
        size, backend = self.basis.size, self.basis.backend

        def alone(precision: Array, slopes: Array | None, alpha: Array) -> tuple:
            precision = plus_diagonal(precision, ~self.present[:, None] * 1.0)
            flat = jax.tree.map(
                lambda x: x.reshape(-1, size, x.shape[-1]), (precision, slopes, alpha)
            )
            removal = Removal.of(backend, flat[0], flat[1], flat[2], size)
            parts = removal.moved, removal.gained, removal.whitened
            return precision, *(x.reshape(*precision.shape[:3], -1) for x in parts)

        def together(precision: Array, slopes: Array | None, alpha: Array) -> tuple:
            return self._removal(precision, slopes, alpha)[:2]

        if self.groups is not None:
            return None, self._without(*map_slopes(together, self.alpha))
        precision, moved, gained, whitened = map_slopes(alone, self.alpha, size=size)
        return self._log_prob(precision, whitened), self._without(moved, gained)

    def among_gaps(
        self, map_slopes: Callable[..., Any], gaps: Gaps, read: Reader
    ) -> tuple[Array | None, Any]:
        """Predict each function as if the others were complete, and then correct for their gaps.

        Without a group g, the others' gaps m have the precision Λₘₘ − Λₘg P⁻¹ Λgₘ, which is
        factorised. Their mean moves, and the prediction moves with it and inherits their variance.
        """
        basis, size, spikes = self.basis, self.basis.size, gaps.spikes
        few = len(spikes.function) < self.alpha.shape[1]  # then only the gaps' rows are kept

        def regress(precision: Array, slopes: Array | None, alpha: Array, units: Array) -> tuple:
            """With the terms of Λ·g P⁻¹ Λg· by function, and the weights on the other groups."""
            moved, gained, root, whitened = self._removal(precision, slopes, alpha)
            terms = adjoint(basis.backend.solve(root, precision))
            slopes = jnp.eye(len(self._together), dtype=root.dtype) if slopes is None else slopes
            own = jnp.broadcast_to(slopes * self._together, precision.shape)
            both = [terms, slopes - terms @ basis.backend.solve(root, own)]
            rows = Spikes(spikes.function, units.swapaxes(0, 1))
            both = [rows.against(x).swapaxes(0, 1) for x in both] if few else both
            return moved, gained, whitened, own_blocks(precision, size), *both

        def at_gaps(matrices: Array, function: Array) -> Array:
            columns = _columns(matrices, function, size)
            return columns.swapaxes(0, 1) if few else spikes.against(columns)

        units = spikes.coordinates.swapaxes(0, 1)
        moved, gained, whitened, own, terms, weights = map_slopes(regress, self.alpha, units)
        rest, among = self._without(moved, gained), gaps.factor[0] @ gaps.factor[0].T
        channels = self.alpha.shape[-1]

        def without(group: Array) -> Callable[[Array], Any]:
            def subtract(j: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
                coupling = _real(basis, at_gaps(terms, j))
                errors = _real(basis, jnp.moveaxis(_rows(whitened, j, size), -1, 0).conj())
                return totals[0] - coupling @ coupling.T, totals[1] + coupling @ errors.T

            matrix, pull = for_each(group, subtract, (among, jnp.zeros((len(among), channels))))
            others = gaps.with_precision(matrix, ~group[gaps.missing.function])
            step = others.whiten(pull)
            gain = channels * (gaps.log_volume() - others.log_volume()) - jnp.sum(step**2) / 2

            def one(i: Array) -> Any:
                columns, own = others.influence(at_gaps(weights, i))[:, None], _pick(rest, i)
                explained = own._replace(mean=own.mean + columns @ step, columns=columns)
                return gain[None], read(explained)

            return one

        gains, results = by_group(self._labels, without)
        if self.groups is not None:
            return None, results
        own = plus_diagonal(own, ~self.present[:, None] * 1.0)
        return self._log_prob(own, whitened.reshape(*own.shape[:3], -1)) + gains, results

    def among_nodes(
        self, precision: Array, slopes: Array | None, gaps: Gaps, kept: Array, read: Reader
    ) -> tuple[Array, Any]:
        """For each function alone: factorise P at its `kept` nodes, `(n, m)`, given the gaps."""
        basis, size, nodes = self.basis, self.basis.size, kept.shape[1]
        units = Spikes.at(basis, jnp.zeros(nodes, int), jnp.arange(nodes))
        analysis = _real(basis, units.coordinates.conj())
        slopes = jnp.eye(precision.shape[-1])[None] if slopes is None else slopes

        def one(i: Array) -> tuple[Array, Any]:
            column = _columns(precision, i, size)
            weights = jnp.broadcast_to(_columns(slopes, i, size), column.shape).astype(column.dtype)
            shared = gaps.whiten(_real(basis, gaps.spikes.against(column)) @ analysis.T)
            own = (
                _real(basis, units.against(_rows(column, i, size))) @ analysis.T - shared.T @ shared
            )
            at_nodes = Gaps(basis.backend, gaps.missing._replace(real=kept[i]), units, own[None])
            at_nodes = at_nodes.with_precision(own, kept[i])
            alpha = units.against(_rows(self.alpha, i, size)).real
            errors = at_nodes.whiten(jnp.einsum("b,xbc->xc", basis.weights, alpha))
            root = gaps.influence(gaps.spikes.against(weights))[:, None]
            rows = jnp.moveaxis(units.against(_rows(weights, i, size)).conj(), 0, -1)[:, None]
            gains = jnp.moveaxis(at_nodes.whiten(jnp.moveaxis(rows - root @ shared, -1, 0)), 0, -1)
            whole, columns = _pick(self.whole, i), jnp.concatenate([root, gains], -1)
            log_prob = -errors.shape[1] * at_nodes.log_volume() - jnp.sum(errors**2) / 2
            return log_prob, read(whole._replace(mean=whole.mean - gains @ errors, columns=columns))

        log_prob, results = jax.lax.map(one, jnp.arange(len(kept)))
        return log_prob, jax.tree.map(lambda x: x[:, 0], results)

    @property
    def _labels(self) -> Array:
        return jnp.arange(len(self.present)) if self.groups is None else jnp.asarray(self.groups)

    @property
    def _together(self) -> Array:
        labels = jnp.repeat(self._labels, self.basis.size)
        return labels[:, None] == labels

    def _removal(self, precision: Array, slopes: Array | None, alpha: Array) -> Removal:
        size, absent = self.basis.size, ~jnp.repeat(self.present, self.basis.size)
        precision = plus_diagonal(precision * self._together, absent * 1.0)
        slopes = None if slopes is None else slopes * self._together
        return Removal.of(self.basis.backend, precision, slopes, alpha, size)

    def _without(self, moved: Array, gained: Array) -> Explained:
        return Explained(self.whole.mean - moved, blocks=self.whole.change + gained)

    def _log_prob(self, precision: Array, whitened: Array) -> Array:
        misfit = self.basis.weights @ squared(whitened).sum((2, 3))
        return whitened.shape[-1] * self.basis.log_normaliser(precision) - misfit / 2


def _rows(matrices: Array, function: Array, size: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(matrices, function * size, size, 1)


def _columns(matrices: Array, function: Array, size: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(matrices, function * size, size, 2)


def _pick(explained: Explained, function: Array) -> Explained:
    return jax.tree.map(lambda x: _rows(x, function, 1), explained)


def _real(basis: Basis, coordinates: Array) -> Array:
    """Rows `(k, ...)` whose plain inner products are those of `coordinates` `(k, blocks, size)`."""
    scaled = (coordinates * basis.weights[:, None] ** 0.5).reshape(len(coordinates), -1)
    return jnp.concatenate([scaled.real, scaled.imag], 1) if jnp.iscomplexobj(scaled) else scaled
