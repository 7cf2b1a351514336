"""G ⊗ A + I ⊗ B with its data: the factor, and the log density with its derivative."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, plus_diagonal
from numpyro_ino.solvers.blocks.explained import Explained
from numpyro_ino.solvers.blocks.factor import BlockFactor
from numpyro_ino.solvers.blocks.gaps import Missing
from numpyro_ino.solvers.factor import Moments
from numpyro_ino.solvers.kronecker.eigenvectors import EigenFactors, Eigenvectors
from numpyro_ino.solvers.problem import Observations


class Pattern(NamedTuple):
    """Which values count.

    Attributes:
        images, nodes: As in `Eigenvectors`.
        missing: The other missing values, if there are any.
        present: `(n,)`, false for functions that are dropped; None if there are none.
    """

    images: Any
    nodes: Array
    missing: Missing | None
    present: Array | None

    @classmethod
    def of(
        cls, images: Any, kept: Array, most_gaps: int | None, present: Array | None
    ) -> "Pattern":
        """From the values that count, `(n, m)`."""
        nodes = kept.any(0)[images].any(0)
        absent = ~kept & nodes & (True if present is None else present[:, None])
        return cls(images, nodes, Missing.of(absent, most_gaps), present)


class Problem(NamedTuple):
    """The matrices G, A and B, and the residuals `(n, *domain.shape, channels)`."""

    pattern: Pattern
    g: Array
    a: Array
    b: Array
    values: Array

    @classmethod
    def of(cls, covariance: CovarianceOperator, observations: Observations) -> "Problem":
        domain, (levels, correlation) = covariance.domain, covariance.separable_factors()
        noise, kept, present = by_function(observations, domain)
        pattern = Pattern.of(covariance.images, kept, observations.scattered, present)
        a, b = covariance.plain.matrix_of(correlation, domain), covariance.residual_matrix()
        return cls(pattern, levels, a, plus_diagonal(b, noise), observations.residuals)

    def factor(self, domain: Domain, backend: Backend) -> "KroneckerFactor":
        images, nodes, missing, present = self.pattern
        basis = Eigenvectors.of(domain, backend, images, nodes, self.a, self.b)
        rows = None if present is None else jnp.repeat(present, basis.size)
        factors = EigenFactors.of(self.g, basis.spectrum, rows)
        return KroneckerFactor.of(basis, factors, self.values, missing)

    def sample(self, domain: Domain, backend: Backend) -> Array:
        """Draws from the prior, with `values` as standard normal ones."""
        factor = self.factor(domain, backend)
        return factor.basis.synthesise(factor.factors.colour(factor.basis.white(self.values)))


def by_function(observations: Observations, domain: Domain) -> tuple[Array, Array, Array | None]:
    """The noise's variance `(m,)`, the values that count `(n, m)`, and any `present` `(n,)`."""
    noise, _, kept = observations.flatten(domain)
    present = None if observations.present is None else observations.present.ravel()
    return noise[: domain.size], kept.reshape(-1, domain.size), present


class KroneckerFactor(BlockFactor):
    """Its targets are the coefficients of the `loadings`, which reach the dropped nodes too."""

    basis: Eigenvectors
    factors: EigenFactors

    @property
    def own_levels(self) -> Array:
        """G between each function's images, `(n, h, h)`."""
        rows = self.factors.vectors.reshape(-1, self.basis.size, len(self.factors.levels))
        return (rows * self.factors.levels) @ rows.mT

    def is_positive_definite(self) -> Array:
        return BlockFactor.is_positive_definite(self) & jnp.isfinite(self.basis.log_jacobian)

    def path_basis(self, covariance: CovarianceOperator) -> Eigenvectors:
        """It is for complete outputs. A node that is not free follows its boundary."""
        basis, domain = self.basis, covariance.domain
        synthesis = domain.spread(basis.synthesis[None, domain.free.ravel()])
        return replace(basis, synthesis=synthesis.reshape(domain.size, -1))

    def map_slopes(self, fn: Callable[..., Any], *arrays: Array, size: int | None = None) -> Any:
        return self.factors.map_products(fn, [0, 1], *arrays, size=size)

    def _targets(self) -> Explained:
        factors, size = self.factors, self.basis.size
        mean = factors.solve_adjoint(self.whitened * factors.levels[:, None])
        taken = factors.map_products(lambda x: x, [2], size=size)
        return Explained(mean.reshape(*taken.shape[:3], -1), blocks=-taken)

    def _leave_out(
        self,
        covariance: CovarianceOperator,
        observations: Observations,
        groups: Array | None,
        joint: bool,
    ) -> tuple[Array | None, Moments]:
        basis, domain, kept = (
            self.basis,
            covariance.domain,
            by_function(observations, covariance.domain)[1],
        )
        waves = basis.loadings(basis.among_nodes, domain)
        log_prob, change = self.read_held_out(
            observations.is_present, kept, groups, lambda x: x.at(waves, joint)
        )
        levels, moved = self.own_levels[:, :, 0], basis.among_nodes[basis.images]
        variance = (levels @ diagonals(moved)).reshape(-1, *domain.shape)
        matrices = jnp.tensordot(levels, moved, 1) + covariance.residual_matrix() if joint else None
        variance += covariance.residual_variance(domain)
        return log_prob, change.added_to(domain, basis.backend, variance, matrices)

    def log_density(self) -> Array:
        """That of its data; −inf if K is singular."""
        basis, channels = self.basis, self.whitened.shape[-1]
        logarithms = jnp.log(self.factors.variances)
        determinant = (
            jnp.einsum("kb,ba,ka->", basis.overlaps, logarithms, self._overlaps) / basis.size
        )
        each = basis.log_jacobian - basis.nodes.sum() * LOG_2PI / 2
        constant = self._count * each - determinant / 2
        constant += 0 if self.gaps is None else self.gaps.log_volume()
        value = channels * constant - jnp.sum(self.whitened**2) / 2
        return jnp.where(self.is_positive_definite(), value, -jnp.inf)

    def slopes(self) -> tuple[Array, ...]:
        """The derivatives of `log_density` in G, A, B and the values: ½ tr((ααᵀ − K⁻¹) dK).

        In the eigenvectors this needs no derivative of one.
        """
        basis, factors, channels = self.basis, self.factors, self.whitened.shape[-1]
        whitened, precisions = self.whitened, channels / basis.size / factors.variances
        if self.gaps is not None:  # they take a low-rank term from K⁻¹, like further channels of α
            shift: Any = self.gap_shift(jnp.eye(self.gap_count))
            whitened = jnp.concatenate([whitened, channels**0.5 * shift], -1)
        alpha = whitened / jnp.sqrt(factors.variances)[..., None]

        def slope(
            alpha: Array, weights: Array, traces: Array, vectors: Array, moved: Array
        ) -> Array:
            """In one factor, whose eigenvectors are rows; the other's eigenvalues are `weights`."""
            data = jnp.einsum("bac,bx->cax", alpha, vectors)
            outer = jnp.einsum("cax,a,cay->xy", data, weights, data)
            return (outer - vectors.T @ jnp.einsum("kb,kbx->bx", traces, moved)) / 2

        def in_nodes(weights: Array) -> Array:
            traces, vectors = (self._overlaps * weights) @ precisions.T, basis.analysis
            moved = vectors[None] if basis.size == 1 else vectors[:, basis.images].swapaxes(0, 1)
            return slope(alpha, weights, traces, vectors, moved) * (
                basis.nodes[:, None] & basis.nodes
            )

        traces = (basis.overlaps * basis.spectrum) @ precisions
        in_levels = slope(
            alpha.swapaxes(0, 1), basis.spectrum, traces, factors.vectors.T, self._moved.mT
        )
        values = jnp.zeros((self._count, *basis.domain.shape, channels))
        in_values = jax.linear_transpose(basis.analyse, values)(
            -factors.solve_adjoint(self.whitened)
        )
        return (
            in_levels,
            in_nodes(factors.levels),
            in_nodes(jnp.ones_like(factors.levels)),
            *in_values,
        )

    @property
    def _moved(self) -> Array:
        """U with each function's images moved as each of them is, `(h, rows, rows)`."""
        vectors, size = self.factors.vectors, self.basis.size
        moved = vectors.reshape(-1, size, len(vectors))[:, self.basis.successors]
        return moved.swapaxes(0, 1).reshape(size, *vectors.shape)

    @property
    def _overlaps(self) -> Array:
        """As `Eigenvectors.overlaps`, for U."""
        return jnp.sum(self._moved * self.factors.vectors, 1).at[0].set(1)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def log_density(domain: Domain, backend: Backend, problem: Problem) -> Array:
    """That of the problem's values, summed over their channels."""
    return problem.factor(domain, backend).log_density()


@log_density.defjvp
def _log_density_jvp(domain: Domain, backend: Backend, primals: tuple, tangents: tuple) -> tuple:
    factor = primals[0].factor(domain, backend)
    pairs = zip(factor.slopes(), tangents[0][1:], strict=True)
    return factor.log_density(), jnp.asarray(sum(jnp.sum(x * step) for x, step in pairs))
