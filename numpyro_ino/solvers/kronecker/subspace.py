"""The split of G ⊗ A + I ⊗ B on a truncated mesh into a small problem and a white remainder.

There A and B are each Φ diag(spectrum) Φᵀ plus a multiple of the identity. So both leave any
subspace that holds Φ invariant, and are multiples of the identity on its complement. The subspace
also holds the unit vector of each node with a gap, so that all gaps lie in the small problem.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.forms import Form, NodeSeparable
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.domains.mesh.mesh import Mesh, as_mesh
from numpyro_ino.domains.mesh.tables import eigenvectors
from numpyro_ino.linalg.matrices import plus_diagonal
from numpyro_ino.precision import cache_per_precision
from numpyro_ino.pytree import Pytree

# Up to this share of the nodes, it pays to take some away from a sum over all.
_FEW = 1 / 8


class Spectrum(NamedTuple):
    """The covariance Φ diag(variances) Φᵀ + nugget·I, for the Φ of `smooth_functions`."""

    variances: Array
    nugget: Array

    @classmethod
    def of_residual(cls, covariance: CovarianceOperator, rank: int) -> "Spectrum":
        """That of the residual, or zero."""
        if covariance.residual is None:
            return cls(jnp.zeros(rank), jnp.zeros(()))
        own = covariance.residual.between_nodes(as_mesh(covariance.domain))
        return cls(jnp.pad(own.spectrum, (0, rank - len(own.spectrum))), own.nugget)

    @classmethod
    def of_correlation(cls, form: Form, mesh: Mesh) -> "Spectrum":
        """That of A, which may be the constant 1."""
        if isinstance(form, NodeSeparable):
            return cls(form.correlation.spectrum, form.correlation.nugget)
        rank = len(mesh.eigenpairs().values)
        return cls(jnp.zeros(rank + 1).at[-1].set(mesh.volume), jnp.zeros(()))


def smooth_functions(mesh: Mesh, rank: int) -> Array:
    """Φ, `(m, rank)`: the mesh's eigenvectors, and then a constant if `rank` has room for it."""
    vectors = eigenvectors(mesh)
    if rank == vectors.shape[1]:
        return vectors
    return jnp.concatenate([vectors, mesh.free[:, None] / np.sqrt(mesh.volume)], 1)


class Subspace(Pytree):
    """The orthonormal columns of E, `(m, size)`: a basis of Φ, and then the nodes with gaps.

    Some columns are zero. They stand for further white coordinates whose values are 0, which
    `remainder_size` takes away again.

    Attributes:
        nodes: `(m,)`, false at the nodes that every function misses.
        complete: `(m,)`, true at those that none misses. The first columns vanish elsewhere.
        combinations: `(rank, rank)`, which takes Φ to the first columns.
        gappy, real: The other nodes, and which of those are not padding.
        smooth: EᵀΦ, `(size, rank)`.
    """

    mesh: Mesh = eqx.field(static=True)
    nodes: Array
    complete: Array
    combinations: Array
    gappy: Array
    real: Array
    smooth: Array

    @classmethod
    def of(
        cls, mesh: Mesh, rank: int, kept: Array, most_gaps: int, present: Array | None
    ) -> "Subspace":
        """From the values that count, `(n, m)`, and the functions that do, `(n,)`."""
        kept = jax.lax.optimization_barrier(kept)  # or the compiler evaluates it, slowly
        nodes, functions = kept.any(0), smooth_functions(mesh, rank)
        unmissed = kept if present is None else kept | ~present[:, None]
        complete = nodes & unmissed.all(0) if most_gaps else nodes
        gappy = jnp.nonzero(nodes & ~complete, size=most_gaps)[0]
        real = jnp.arange(most_gaps) < jnp.sum(nodes & ~complete)
        squares, vectors = jnp.linalg.eigh(_gram(mesh, functions, complete))
        # What lies almost wholly on the other nodes is as good as white on these.
        seen = squares > jnp.finfo(squares.dtype).eps ** (2 / 3) * squares[-1]
        vectors, norms = vectors * seen, jnp.sqrt(jnp.where(seen, squares, 1))
        smooth = jnp.concatenate([(vectors * norms).T, functions[gappy] * real[:, None]])
        return cls(mesh, nodes, complete, vectors / norms, gappy, real, smooth)

    @property
    def rank(self) -> int:
        """The number of columns of Φ."""
        return len(self.combinations)

    @property
    def remainder_size(self) -> Array:
        """The dimension of the complement, among the `nodes`."""
        return self.nodes.sum() - len(self.smooth)

    @property
    def functions(self) -> Array:
        """Φ."""
        return smooth_functions(self.mesh, self.rank)

    def columns(self) -> Array:
        """E."""
        units = (jnp.arange(self.mesh.size)[:, None] == self.gappy) & self.real
        return jnp.concatenate(
            [self.functions @ self.combinations * self.complete[:, None], units], 1
        )

    def restrict(self, spectrum: Spectrum) -> Array:
        """That covariance within the subspace, `(size, size)`."""
        return plus_diagonal((self.smooth * spectrum.variances) @ self.smooth.T, spectrum.nugget)

    def kept(self, kept: Array) -> Array:
        """Which coordinates count, `(n, size)`, from the values that do."""
        at_gappy = kept[:, self.gappy] | ~self.real
        return jnp.concatenate([jnp.ones((len(kept), self.rank), bool), at_gappy], 1)

    def split(self, values: Array) -> tuple[Array, Array]:
        """The coordinates `(..., size)` of `values` `(..., m)`, and the remainder `(..., m)`."""
        whole, functions = values * self.complete, self.functions
        first = whole @ functions @ self.combinations
        remainder = (whole - first @ self.combinations.T @ functions.T) * self.complete
        return jnp.concatenate([first, values[..., self.gappy] * self.real], -1), remainder

    def join(self, coordinates: Array, remainder: Array) -> Array:
        """The inverse of `split`."""
        first, others = jnp.split(coordinates, [self.rank], -1)
        values = first @ self.combinations.T @ self.functions.T * self.complete + remainder
        return values.at[..., self.gappy].add(others * self.real)


def _gram(mesh: Mesh, functions: Array, nodes: Array) -> Array:
    """ΦᵀΦ over the mask `nodes`."""
    rank, others, most = functions.shape[1], ~nodes & mesh.free, int(_FEW * mesh.size)

    def without_others() -> Array:
        real = jnp.arange(most) < others.sum()
        rows = functions[jnp.nonzero(others, size=most)[0]] * real[:, None]
        return jnp.asarray(_whole_gram(mesh))[:rank, :rank] - rows.T @ rows

    return jax.lax.cond(
        others.sum() <= most, without_others, lambda: functions.T @ (functions * nodes[:, None])
    )


@cache_per_precision
def _whole_gram(mesh: Mesh) -> np.ndarray:
    """Over all nodes, and with the constant."""
    functions = np.c_[mesh.eigenpairs().vectors, mesh.free / np.sqrt(mesh.volume)]
    return functions.T @ functions
