"""The basis and the factors in which K = G ⊗ A + I ⊗ B is diagonal.

With W B Wᵀ = I and W A Wᵀ = diag(λ), the coordinates along the row s of W have the covariance
λₛ G + I. One eigendecomposition G = U diag(g) Uᵀ then factorises every block.

Symmetries that move the nodes make K a sum of such products. It is then the symmetric part of one
product, for the functions together with their h images. So a function has h coordinates in each
block: its images', over √h. The other parts are independent of it, and change no prediction.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator, CrossCovariance
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.backend import Backend
from numpyro_ino.linalg.block_factors import BlockFactors, Columns, by_chunk
from numpyro_ino.linalg.matrices import LOG_2PI, diagonals, eigh, keep_only
from numpyro_ino.solvers.blocks.basis import Basis, View, Waves


class Loadings(Waves):
    """Waves that are given in a `table`, `(blocks, waves, points)`."""

    table: Array

    def values(self, coordinates: Array) -> Array:
        values = jnp.einsum("bax,bjac->jxc", self.table, coordinates)
        return values.reshape(len(values), *self.domain.shape, -1)

    def variance(self, covariances: Array) -> Array:
        table = self.table
        terms = (
            jnp.einsum("bjc,bcx->jx", covariances[:, :, a], table[:, a, None] * table)
            for a in range(table.shape[1])
        )
        return sum(terms, jnp.zeros(())).reshape(-1, *self.domain.shape)

    def matrices(self, covariances: Array) -> Array:
        return jnp.einsum("bax,bjay->jxy", self.table, covariances @ self.table[:, None])


class Eigenvectors(Basis):
    """A block for each row of W.

    Attributes:
        images: As in `CovarianceOperator`.
        nodes: `(m,)`, false at those that every function misses. They are dropped.
        spectrum, analysis, synthesis: λ `(m,)`, W and W⁻¹.
        root: B's Cholesky factor.
        among_nodes: A, with the dropped nodes.
    """

    images: Array
    nodes: Array
    spectrum: Array
    analysis: Array
    synthesis: Array
    root: Array
    among_nodes: Array

    @classmethod
    def of(
        cls, domain: Domain, backend: Backend, images: Any, nodes: Any, a: Array, b: Array
    ) -> "Eigenvectors":
        """From the matrices A and B. Dropped nodes become independent, with a variance of 1."""
        images, nodes = jnp.asarray(images), jnp.asarray(nodes)
        root, kept = backend.cholesky(keep_only(b, nodes)[None]), nodes[:, None] & nodes
        half = backend.solve(root, jnp.where(kept, a, 0)[None])
        spectrum, vectors = eigh(backend.solve(root, half.mT)[0])
        analysis = backend.solve(root, vectors[None], transpose=True)[0].T
        return cls(
            domain, backend, images, nodes, spectrum, analysis, root[0] @ vectors, root[0], a
        )

    @property
    def size(self) -> int:
        return len(self.images)

    normals_per_value = size

    @property
    def weights(self) -> np.ndarray:
        return np.ones(len(self.spectrum))

    @property
    def log_jacobian(self) -> Array:
        return -jnp.log(diagonals(self.root)).sum()

    @property
    def successors(self) -> Array:
        """`(h, h)`: which image the column's becomes, when it is moved as the row's is."""
        twice = self.images[:, self.images]
        return jnp.argmax((twice[:, :, None] == self.images).all(-1), -1)

    @property
    def overlaps(self) -> Array:
        """`(h, blocks)`: how much of each eigenvector is left once each image has moved it."""
        moved = jnp.einsum("zs,skz->ks", self.synthesis, self.analysis[:, self.images[1:]])
        return jnp.concatenate([jnp.ones((1, len(self.spectrum))), moved])

    def analyse(self, functions: Array) -> Array:
        values = functions.reshape(len(functions), -1, functions.shape[-1]) * self.nodes[:, None]
        coordinates = jnp.einsum("bax,ixc->biac", self._by_image(self.analysis), values)
        return coordinates.reshape(len(coordinates), -1, functions.shape[-1])

    def white(self, normals: Array) -> Array:
        return self.analyse(self.root @ normals.reshape(len(normals), -1, normals.shape[-1]))

    def values(self, coordinates: Array) -> Array:
        return self._own.values(coordinates)

    def variance(self, covariances: Array) -> Array:
        return self._own.variance(covariances)

    def matrices(self, covariances: Array) -> Array:
        return self._own.matrices(covariances)

    def loadings(self, among_nodes: Array, domain: Domain) -> Loadings:
        """From A's columns `(m, k)`: waves whose coefficients covary with the blocks as G."""
        return Loadings(domain, self._by_image(self.analysis) @ (among_nodes * self.nodes[:, None]))

    def training(self, covariance: CovarianceOperator) -> Array:
        return self.spectrum[:, None, None] * covariance.separable_factors()[0]

    def view(self, covariance: CovarianceOperator, cross: CrossCovariance) -> View:
        levels, correlation = cross.separable_factors()
        among_nodes = covariance.plain.matrix_of(correlation, self.domain, cross.domain)
        between = levels.reshape(1, len(levels), cross.count, self.size)
        return View(between, self.loadings(among_nodes, cross.domain))

    def own_features(self, features: Array) -> Array:
        return features * self.spectrum[:, None, None, None]

    def log_normaliser(self, precision: Array) -> Array:
        """Only the symmetric part of the determinant counts."""
        logarithm = jnp.log(precision)
        if self.size > 1:
            values, vectors = jnp.linalg.eigh(precision)
            logarithm = (vectors * jnp.log(values)[..., None, :]) @ vectors.mT
        traces = logarithm[..., self.successors, np.arange(self.size)].sum(-1)
        determinant = jnp.einsum("kb,bik->i", self.overlaps, traces) / self.size
        return (determinant - self.nodes.sum() * LOG_2PI) / 2 + self.log_jacobian

    def noise(self, covariance: CovarianceOperator, variance: Array) -> tuple[Array, Array]:
        """The two parts of W B Wᵀ = I. Their sum is diagonal, so their diagonals are all of it."""
        analysis, shape = self.analysis * self.nodes, (1, *self.domain.shape)
        residual = jnp.sum(analysis @ covariance.residual_matrix() * analysis, 1)
        white = analysis**2 @ jnp.broadcast_to(variance * self.domain.noise_factor, shape).ravel()
        # An eigenvector of a repeated eigenvalue may lie partly on dropped nodes.
        share = jnp.maximum(1 - self.analysis**2 @ ~self.nodes, 1e-6)
        return (residual / share)[:, None, None] * jnp.eye(self.size), (white / share)[:, None]

    def standard_normal(self, normals: Array) -> Array:
        return normals.reshape(len(self.spectrum), self.size, -1)

    @property
    def _own(self) -> Loadings:
        return Loadings(self.domain, self._by_image(self.synthesis.T))

    def _by_image(self, vectors: Array) -> Array:
        """`(blocks, h, m)`, from a row for each block."""
        return vectors[:, None] if self.size == 1 else vectors[:, self.images] / self.size**0.5


class EigenFactors(BlockFactors):
    """L = U diag(g λₛ + 1)^½ for each block. U's rows are 0 for functions that are not present.

    Attributes:
        levels, vectors, spectrum: g, U and λ.
    """

    levels: Array
    vectors: Array
    spectrum: Array

    @classmethod
    def of(cls, g: Array, spectrum: Array, present: Array | None) -> "EigenFactors":
        """From G, and any mask of its rows."""
        kept = jnp.ones((1, 1)) if present is None else present[:, None]
        levels, vectors = eigh(g * kept * kept.T)
        return cls(levels, vectors * kept, spectrum)

    @property
    def variances(self) -> Array:
        """Those of the coordinates along U, `(blocks, rows)`."""
        return self.spectrum[:, None] * self.levels + 1

    def is_positive_definite(self) -> Array:
        """Whether the variances stand clear of the rounding errors in the largest."""
        return jnp.finfo(self.levels.dtype).eps * self.variances.max() < 1

    def solve(self, columns: Array) -> Array:
        return (
            jnp.einsum("ia,bic->bac", self.vectors, columns) / jnp.sqrt(self.variances)[..., None]
        )

    def solve_adjoint(self, columns: Array) -> Array:
        return self._rotated(columns / jnp.sqrt(self.variances)[..., None])

    def multiply(self, columns: Array) -> Array:
        return self._rotated(columns * jnp.sqrt(self.variances)[..., None])

    def colour(self, normals: Array) -> Array:
        """As `multiply`, by a symmetric root, which no choice of eigenvectors changes."""
        return self.multiply(self.solve(normals) * jnp.sqrt(self.variances)[..., None])

    def inverse_by_columns(self) -> Columns:
        def take(first: Array, count: int) -> Array:
            rows = jax.lax.dynamic_slice_in_dim(self.vectors, first, count)
            return self._rotated(rows.T / self.variances[..., None])

        return Columns(len(self.levels), take)

    def map_inverse(self, fn: Callable[..., Any], *arrays: Array, size: int | None = None) -> Any:
        return self.map_products(fn, [0], *arrays, size=size)

    def map_products(
        self, fn: Callable[..., Any], powers: list[int], *arrays: Array, size: int | None = None
    ) -> Any:
        """As `map_inverse`, but that `fn` first gets K⁻¹ times each of these `powers` of G."""

        def products(diagonal: Array) -> Array:
            if size is None:
                return (self.vectors * diagonal[:, None]) @ self.vectors.T
            rows = self.vectors.reshape(-1, size, len(self.levels))
            return jnp.einsum("br,iacr->biac", diagonal, rows[:, :, None] * rows[:, None])

        def one(chunk: Any) -> Any:
            matrices = (products(self.levels**k / self.variances[chunk]) for k in powers)
            return fn(*matrices, *(x[chunk] for x in arrays))

        return by_chunk(one, *self.variances.shape) if size is None else one(slice(None))

    def _rotated(self, columns: Array) -> Array:
        return jnp.einsum("ia,bac->bic", self.vectors, columns)
