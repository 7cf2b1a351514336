"""The blocks of K + noise, with their Cholesky factors, their density and draws from them."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.linalg.block_factors import CholeskyFactors
from numpyro_ino.linalg.matrices import (
    LOG_2PI,
    adjoint,
    log_density_from_factors,
    plus_diagonal,
)
from numpyro_ino.linalg.packing import PackedMatrices, layout_of
from numpyro_ino.solvers.blocks.basis import Basis
from numpyro_ino.solvers.blocks.gaps import Gaps, Missing


class System(NamedTuple):
    """`matrices` plus `diagonal`, in a `basis`.

    Attributes:
        diagonal: It broadcasts against `(blocks, rows)`.
        padding: Likewise: the rows that stand for nothing. They are independent of the others, and
            have a variance like theirs, or the blocks would seem singular.
    """

    basis: Basis
    matrices: Array | PackedMatrices
    diagonal: Array
    padding: Array

    @property
    def whole(self) -> Array:
        """`(blocks, rows, rows)`."""
        layout, stored = layout_of(self.matrices)
        return plus_diagonal(layout.unpack(stored), self.diagonal)

    def log_density(self, residuals: Array, missing: Missing | None = None) -> Array:
        """That of `residuals` `(n, *domain.shape, channels)`, but for any that are `missing`."""
        basis, coordinates = self.basis, self.basis.analyse(residuals)
        if missing is not None:
            value = _density_with_gaps(basis, missing, self.whole, coordinates)
        else:
            weights = jnp.asarray(basis.weights, float)
            value = basis.backend.log_density(self.matrices, self.diagonal, coordinates, weights)
        return value + self.constant(residuals)

    def constant(self, residuals: Array) -> Array:
        """What turns the density of the padded coordinates into that of the values."""
        terms = self.padding * (jnp.log(jnp.where(self.padding, self.diagonal, 1)) + LOG_2PI)
        return residuals.shape[-1] * (len(residuals) * self.basis.log_jacobian + terms.sum() / 2)

    def factors(self, packed: bool = False) -> CholeskyFactors:
        """If `packed`, they overwrite the matrices."""
        return CholeskyFactors.of(self.basis.backend, self.matrices, self.diagonal, packed)

    def sample(self, normals: Array) -> Array:
        """Draws from standard normal values, both `(n, *domain.shape, count)`."""
        basis = self.basis
        return basis.synthesise(basis.backend.root(self.whole) @ basis.white(normals))


def _filled(basis: Basis, missing: Missing, blocks: Array, coordinates: Array) -> tuple:
    """The density; K⁻¹; K⁻¹r with the gaps filled; and the `Gaps`."""
    factors = CholeskyFactors.of(basis.backend, blocks, jnp.zeros(1))
    precision = basis.backend.inverse(factors.values)  # type: ignore[arg-type]
    gaps = Gaps.of(basis, precision, missing)
    whitened = factors.solve(gaps.filled(basis, factors, coordinates))
    value = log_density_from_factors(basis.weights, factors.pivots, whitened)
    value += coordinates.shape[-1] * gaps.log_volume()
    value = jnp.where(jnp.isnan(value), -jnp.inf, value)
    return value, precision, factors.solve_adjoint(whitened), gaps


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _density_with_gaps(basis: Basis, missing: Missing, blocks: Array, coordinates: Array) -> Array:
    return _filled(basis, missing, blocks, coordinates)[0]


@_density_with_gaps.defjvp
def _density_with_gaps_jvp(basis: Basis, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The complete density's derivative at the filled values, and that of −½ log |M|."""
    value, precision, alpha, gaps = _filled(basis, *primals)
    (function, node, real), (_, step, moved) = primals[0], tangents
    channels, weights = alpha.shape[-1], basis.weights[:, None, None]
    slope = (alpha @ adjoint(alpha) - channels * precision) / 2
    change = jnp.sum(weights * (slope.conj() * step).real) - jnp.sum(
        weights * (alpha.conj() * moved).real
    )
    among = basis.backend.inverse(gaps.factor)[0] * (real[:, None] & real)
    loss = basis.between_values(precision @ step @ precision, function, node)
    return value, change + channels * jnp.sum(among * loss) / 2
