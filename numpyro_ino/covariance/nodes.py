"""A covariance between the nodes of a mesh, in the eigenvectors of its Laplacian."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array

from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.domains.mesh.tables import eigenvectors
from numpyro_ino.linalg.matrices import plus_diagonal


@dataclass(frozen=True)
class NodeCovariance:
    """Φ diag(spectrum) Φᵀ + nugget·I among the free nodes, and 0 at the fixed ones.

    Attributes:
        spectrum: One variance for each eigenvector that the mesh keeps.
        nugget: The variance of those that it omits, taken to be white. It is 0 if there are none.
    """

    mesh: Mesh
    spectrum: Array
    nugget: Array

    @property
    def basis(self) -> Array:
        """Φ, `(m, k)`."""
        return eigenvectors(self.mesh)

    def scaled(self, factor: Array | float) -> "NodeCovariance":
        return replace(self, spectrum=factor * self.spectrum, nugget=factor * self.nugget)

    def __add__(self, other: "NodeCovariance") -> "NodeCovariance":
        return replace(
            self, spectrum=self.spectrum + other.spectrum, nugget=self.nugget + other.nugget
        )

    def matrix(self) -> Array:
        """`(m, m)`."""
        return plus_diagonal(
            (self.basis * self.spectrum) @ self.basis.T, self.nugget * self.mesh.free
        )

    def entries(self, x: Array, y: Array) -> Array:
        """Between the nodes `x` and `y`, which broadcast."""
        smooth = jnp.einsum("...k,...k->...", self.basis[x] * self.spectrum, self.basis[y])
        return smooth + self.nugget * (x == y) * jnp.asarray(self.mesh.free)[x]

    def factors(self, values: Array) -> list[tuple[Array, Array]]:
        """Pairs of weights and features, with aᵀ K b = Σ weights · features(a) · features(b).

        `values` is `(..., m, count)`, and each array of features `(..., terms, count)`.
        """
        parts = [(self.spectrum[:, None], jnp.einsum("xk,...xn->...kn", self.basis, values))]
        white = self.nugget * self.mesh.free[:, None]
        return parts + [(white, values)] * self.mesh.is_truncated

    def integral(self) -> Array:
        """Σ w(x) w(y) K(x, y)."""
        parts = self.factors(jnp.asarray(self.mesh.weights[:, None]))
        return sum((jnp.sum(weights * x**2) for weights, x in parts), jnp.zeros(()))

    def integral_against(self, other: "NodeCovariance") -> Array:
        """Σ w(x) w(y) K(x, y) other(x, y)."""
        weights, nodes = self.mesh.weights, jnp.arange(self.mesh.size)
        total = other.nugget * jnp.sum(other.mesh.free * weights**2 * self.entries(nodes, nodes))
        for scale, features in self.factors(weights[:, None] * other.basis):
            total += jnp.sum(scale * features**2 * other.spectrum)
        return total
