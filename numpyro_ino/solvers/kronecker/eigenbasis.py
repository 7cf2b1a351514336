"""The basis in which K = G ⊗ A + I ⊗ B is diagonal, and the log density with its derivative.

With G = U diag(g) Uᵀ, W B Wᵀ = I and W A Wᵀ = diag(λ), values Y `(n, m)` have the independent
coordinates Uᵀ Y Wᵀ, of variance g λᵀ + 1. Whitened coordinates are those over their deviation.

A gap is an unknown value with a flat prior. Integrating it out projects the whitened coordinates
away from those of its unit vector.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, eigh, keep_only
from numpyro_ino.pytree import Pytree


class Pattern(NamedTuple):
    """Which values are missing.

    Attributes:
        nodes: `(m,)`, false at the nodes that every function misses. Those are dropped.
        gaps: The function and the node of each other missing value, `(k,)` each.
        real: `(k,)`, false for padding, in a channel set that misses fewer values than another.
        present: `(n,)`, false for functions that are dropped; None if there are none.
    """

    nodes: Array
    gaps: tuple[Array, Array]
    real: Array
    present: Array | None = None

    @classmethod
    def of(cls, kept: Array, most_gaps: int, present: Array | None = None) -> "Pattern":
        """From the values that count, `(n, m)`."""
        nodes = kept.any(0)
        absent = ~kept & nodes & (True if present is None else present[:, None])
        function, node = jnp.nonzero(absent, size=most_gaps)
        return cls(nodes, (function, node), jnp.arange(most_gaps) < absent.sum(), present)

    def without(self, functions: Array) -> "Pattern":
        """The same nodes, with the mask `functions` `(n,)` dropped."""
        present = ~functions if self.present is None else self.present & ~functions
        return self._replace(real=self.real & present[self.gaps[0]], present=present)


class Eigenbasis(Pytree):
    """The factors of K among the values that are not missing.

    Attributes:
        levels, functions: g `(n,)` and U `(n, n)`.
        spectrum, analysis: λ `(m,)` and W `(m, m)`.
        pivots: The diagonal of B's Cholesky factor.
        gap_factor: `(1, k, k)`, the Cholesky factor of the gaps' precision.
    """

    backend: Backend = eqx.field(static=True)
    pattern: Pattern
    levels: Array
    functions: Array
    spectrum: Array
    analysis: Array
    pivots: Array
    gap_factor: Array

    @classmethod
    def of(cls, backend: Backend, pattern: Pattern, g: Array, a: Array, b: Array) -> "Eigenbasis":
        """From the matrices G, A and B. Dropped nodes become independent, with a variance of 1."""
        root = backend.cholesky(keep_only(b, pattern.nodes)[None])
        a = jnp.where(pattern.nodes[:, None] & pattern.nodes, a, 0)
        spectrum, vectors = eigh(backend.solve(root, backend.solve(root, a[None]).mT)[0])
        analysis = backend.solve(root, vectors[None], transpose=True)[0].T
        return cls._of(backend, pattern, g, spectrum, analysis, diagonals(root)[0])

    def without(self, functions: Array) -> "Eigenbasis":
        """That of the functions outside the mask `functions` `(n,)`."""
        pattern, g = self.pattern.without(functions), self.between_functions()
        return self._of(self.backend, pattern, g, self.spectrum, self.analysis, self.pivots)

    @classmethod
    def _of(
        cls,
        backend: Backend,
        pattern: Pattern,
        g: Array,
        spectrum: Array,
        analysis: Array,
        pivots: Array,
    ) -> "Eigenbasis":
        no_gaps = jnp.zeros((1, 0, 0))
        present = jnp.ones((1, 1)) if pattern.present is None else pattern.present[:, None]
        levels, functions = eigh(g * present * present.T)
        basis = cls(
            backend, pattern, levels, functions * present, spectrum, analysis, pivots, no_gaps
        )
        if not basis.has_gaps:
            return basis
        function, node = pattern.gaps

        def add_columns(i: Array, precision: Array) -> Array:
            return jnp.where(function == i, basis.gaps_against(i)[:, node], precision)

        precision = jax.lax.fori_loop(0, len(g), add_columns, jnp.zeros((len(node), len(node))))
        precision = keep_only(precision, pattern.real)
        return replace(basis, gap_factor=backend.cholesky(precision[None]))

    @property
    def has_gaps(self) -> bool:
        return len(self.pattern.real) > 0

    @property
    def variances(self) -> Array:
        """Those of the coordinates, `(n, m)`."""
        return self.levels[:, None] * self.spectrum + 1

    @property
    def present(self) -> Array:
        """The functions that are not dropped, `(n,)`."""
        present = self.pattern.present
        return jnp.ones(len(self.levels), bool) if present is None else present

    @property
    def own_levels(self) -> Array:
        """The diagonal of `between_functions`."""
        return self.functions**2 @ self.levels

    @property
    def typical_level(self) -> Array:
        """The mean of G's diagonal."""
        return self.levels.sum() / jnp.maximum(self.present.sum(), 1)

    def between_functions(self) -> Array:
        """G, with zeros for the dropped functions."""
        return (self.functions * self.levels) @ self.functions.T

    def whiten(self, values: Array) -> Array:
        """The whitened coordinates of `values` `(channels, n, m)`, with the gaps integrated out."""

        def coordinates(values: Array) -> Array:
            return self.functions.T @ values @ self.analysis.T / jnp.sqrt(self.variances)

        whitened = coordinates(values)
        for _ in range(2 * self.has_gaps):  # the second round repairs the first's rounding errors
            at_gaps = self.whiten_adjoint(whitened)[:, *self.pattern.gaps].T
            whitened -= coordinates(self.fill_gaps(self.whiten_gaps(at_gaps)))
        return whitened

    def gaps_against(self, function: Array) -> Array:
        """The precision of complete data between the gaps and one function's values, `(k, m)`."""
        return (
            self.at_gaps(self.functions[function][:, None] / jnp.sqrt(self.variances))
            @ self.analysis
        )

    def at_gaps(self, whitened: Array) -> Array:
        """`whiten_adjoint` of `(..., n, m)` at the gaps, by eigenvector: `(..., k, m)`."""
        function, node = self.pattern.gaps
        by_function = self.functions @ (whitened / jnp.sqrt(self.variances))
        return by_function[..., function, :] * self.analysis.T[node]

    def whiten_gaps(self, columns: Array) -> Array:
        """L⁻¹ times `columns` `(k, c)`, where L is `gap_factor`."""
        return self.backend.solve(self.gap_factor, (columns * self.pattern.real[:, None])[None])[0]

    def fill_gaps(self, columns: Array) -> Array:
        """Values `(c, n, m)` that are L⁻ᵀ times `columns` `(k, c)` at the gaps, and otherwise 0."""
        columns = columns * self.pattern.real[:, None]
        steps = self.backend.solve(self.gap_factor, columns[None], transpose=True)[0]
        return (
            jnp.zeros((steps.shape[1], *self.variances.shape))
            .at[:, *self.pattern.gaps]
            .add(steps.T)
        )

    def gap_directions(self) -> Array:
        """`(k, n, m)`: an orthonormal basis of the gaps' unit vectors, once whitened."""
        (function, node), variances = self.pattern.gaps, self.variances
        vectors = (
            self.functions[function][..., None] * self.analysis.T[node, None] / jnp.sqrt(variances)
        )
        if not self.has_gaps:
            return vectors
        return self.whiten_gaps(vectors.reshape(len(node), -1)).reshape(vectors.shape)

    def whiten_adjoint(self, whitened: Array) -> Array:
        """The transpose of `whiten`, which turns whitened values into K⁻¹ times the values."""
        return self.functions @ (whitened / jnp.sqrt(self.variances)) @ self.analysis

    def is_positive_definite(self) -> Array:
        """Whether the variances stand clear of the rounding errors in the largest."""
        clear = jnp.finfo(self.pivots.dtype).eps * self.variances.max() < 1
        return clear & jnp.isfinite(self.gap_factor).all() & jnp.isfinite(self.pivots).all()

    def log_density(self, whitened: Array) -> Array:
        """That of the values whose coordinates these are; −inf if K is singular."""
        count, (nodes, _, real, _) = len(self.levels), self.pattern
        log_determinant = (
            jnp.log(self.variances).sum()
            + 2 * count * jnp.log(self.pivots).sum()
            + 2 * jnp.log(diagonals(self.gap_factor)).sum()
        )
        constant = log_determinant + (count * nodes.sum() - real.sum()) * LOG_2PI
        value = -0.5 * (jnp.sum(whitened**2) + len(whitened) * constant)
        return jnp.where(self.is_positive_definite(), value, -jnp.inf)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def log_density(
    backend: Backend, pattern: Pattern, g: Array, a: Array, b: Array, values: Array
) -> Array:
    """log N(values; 0, G ⊗ A + I ⊗ B), summed over the channels of `values` `(channels, n, m)`."""
    basis = Eigenbasis.of(backend, pattern, g, a, b)
    return basis.log_density(basis.whiten(values))


@log_density.defjvp
def _log_density_jvp(backend: Backend, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """½ tr((ααᵀ − K⁻¹) dK) in the eigenbasis, which needs no derivative of an eigenvector."""
    pattern, *matrices, values = primals
    basis, channels = Eigenbasis.of(backend, pattern, *matrices), len(values)
    directions, variances = basis.gap_directions(), basis.variances
    whitened = basis.whiten(values)
    # The gaps take a low-rank term from K⁻¹, which counts like further channels of α.
    alpha = jnp.concatenate([whitened, channels**0.5 * directions]) / jnp.sqrt(variances)

    def slope(alpha: Array, weights: Array, variances: Array, vectors: Array) -> Array:
        """In one factor, whose eigenvectors are rows; the other's eigenvalues are `weights`."""
        trace = channels * (weights @ (1 / variances))
        data = alpha @ vectors
        outer = jnp.einsum("tax,a,tay->xy", data, weights, data)
        return (outer - vectors.T @ (trace[:, None] * vectors)) / 2

    among_nodes = pattern.nodes[:, None] & pattern.nodes
    slopes = (
        slope(alpha.mT, basis.spectrum, variances.T, basis.functions.T),
        slope(alpha, basis.levels, variances, basis.analysis) * among_nodes,
        slope(alpha, jnp.ones_like(basis.levels), variances, basis.analysis) * among_nodes,
        -basis.whiten_adjoint(whitened),
    )
    change = sum(jnp.sum(x * step) for x, step in zip(slopes, tangents[1:], strict=True))
    return basis.log_density(whitened), jnp.asarray(change)
