"""The heat equation's solution operators exp(−tΔ), as banks of filters, on a torus and a mesh."""

import math
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.expansions import FilterBank
from numpyro_ino.domains.axis import along
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.domains.mesh.tables import constant, eigenvectors
from numpyro_ino.domains.spectral.torus import Torus
from numpyro_ino.memory import require_memory

# On a mesh that omits eigenpairs, the error is about exp(−this) of the function's size.
_DECAY = 18


@dataclass(frozen=True)
class TorusDiffusion(FilterBank):
    """For each of `times`. If `absorbing`, each side of a Dirichlet wall diffuses apart."""

    torus: Torus
    times: Array
    absorbing: bool

    def gains(self, times: Array, axis: int) -> Array:
        """exp(−tω²) at the frequencies 0…size//2 of one axis, along a new last axis."""
        waves = 2 * np.pi * np.arange(self.torus.shape[axis] // 2 + 1) / self.torus.period[axis]
        return jnp.exp(-times[..., None] * waves**2)

    def __call__(self, values: Array) -> Array:
        values = values.reshape(1, *self.torus.shape, -1)
        for axis in range(self.torus.ndim):
            values = self._along(values, axis)
        shape = len(self.times), self.torus.size, values.shape[-1]
        return jnp.broadcast_to(values.reshape(len(values), *shape[1:]), shape)

    def _along(self, values: Array, axis: int) -> Array:
        size, position = self.torus.shape[axis], axis + 1
        others = [k for k in range(1, values.ndim) if k != position]
        gains = jnp.expand_dims(self.gains(self.times, axis), others)

        def diffuse(x: Array) -> Array:
            return jnp.fft.irfft(gains * jnp.fft.rfft(x, axis=position), size, position)

        if not (self.absorbing and self.torus.dirichlet[axis]):
            return diffuse(values)
        # An odd function stays zero on the walls. An even one is made odd, and even again.
        mirror = (-np.arange(size) - round(2 * self.torus.shift[axis])) % size
        side = along(np.sign(mirror - np.arange(size)), position, values.ndim)
        even = (values + jnp.take(values, mirror, position)) / 2
        return diffuse(values - even) + side * diffuse(side * even)


@dataclass(frozen=True)
class MeshDiffusion(FilterBank):
    """For each of `times`. The functions are held at zero on the mesh's fixed nodes."""

    mesh: Mesh
    times: Array

    def __call__(self, values: Array) -> Array:
        mesh = self.mesh
        require_memory(
            24 * len(self.times) * values.size,
            f"Diffusing {values.shape[1]} functions of {mesh.size} nodes",
            "Use fewer radii or functions.",
        )
        basis, values = eigenvectors(mesh), values * mesh.free[:, None]
        coefficients = basis.T @ (mesh.weights[:, None] * values)
        smooth = basis @ (self._gains[..., None] * coefficients)
        if mesh.eigenpairs().complete:
            return smooth
        return smooth + _diffuse_rough(mesh, self.times, values - basis @ coefficients)

    def at(self, functions: Array, rows: Array, nodes: Array) -> Array:
        if not self.mesh.eigenpairs().complete:
            return super().at(functions, rows, nodes)
        basis = eigenvectors(self.mesh)
        coefficients = jnp.einsum("xk,nxc->nck", basis, self.mesh.weights[:, None] * functions)
        return jnp.einsum("tk,lck->tcl", self._gains, coefficients[rows] * basis[nodes, None])

    @property
    def _gains(self) -> Array:
        return jnp.exp(-self.times[:, None] * self.mesh.eigenpairs().values.copy())


def _times_laplacian(mesh: Mesh, values: Array) -> Array:
    """Δ of `values` `(m, count)`, which vanish on the fixed nodes, and there 0."""
    entries = mesh.stiffness.tocoo()
    scales = entries.data * (mesh.free / mesh.weights)[entries.row]
    terms = constant(scales)[:, None] * values[constant(entries.col.astype(np.int32))]
    rows = constant(entries.row.astype(np.int32))
    return jax.ops.segment_sum(terms, rows, mesh.size, indices_are_sorted=True)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _diffuse_rough(mesh: Mesh, times: Array, values: Array) -> Array:
    """exp(−tΔ) of `values` in the omitted eigenvectors, by Chebyshev's series of sparse products.

    Those decay fast, so that one degree serves every time at which anything is left.
    """
    lowest = max(mesh.eigenpairs().values[-1], mesh.eigenpairs().omitted[0] / 100)
    highest = 1.001 * (abs(mesh.stiffness).sum(1) / mesh.weights)[mesh.free].max()  # Gershgorin
    degree = _DECAY + math.ceil(_DECAY * math.sqrt(highest / lowest))
    angles = np.pi * (np.arange(degree) + 0.5) / degree
    samples = jnp.exp(-jnp.outer(times, highest * (1 - np.cos(angles)) / 2))
    coefficients = jax.scipy.fft.dct(samples).at[:, 0].divide(2) / degree
    coefficients = jnp.where((times * lowest < _DECAY)[:, None], coefficients, 0)

    def shifted(x: Array) -> Array:
        return x - 2 / highest * _times_laplacian(mesh, x)

    def add_term(state: tuple, coefficient: Array) -> tuple[tuple, None]:
        total, this, following = state
        total += coefficient[:, None, None] * this
        return (total, following, 2 * shifted(following) - this), None

    start = jnp.zeros_like(values, shape=(len(times), *values.shape)), values, shifted(values)
    return jax.lax.scan(add_term, start, coefficients.T)[0][0]


@partial(_diffuse_rough.defjvp, symbolic_zeros=True)
def _diffuse_rough_jvp(mesh: Mesh, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """By the heat equation, which needs none of the series' terms to be stored."""
    (times, values), (in_times, in_values) = primals, tangents
    result = _diffuse_rough(mesh, times, values)
    change = jnp.zeros_like(result)
    if not isinstance(in_times, jax.custom_derivatives.SymbolicZero):
        change -= in_times[:, None, None] * jax.lax.map(partial(_times_laplacian, mesh), result)
    if not isinstance(in_values, jax.custom_derivatives.SymbolicZero):
        change += jax.jvp(partial(_diffuse_rough.fun, mesh, times), (values,), (in_values,))[1]
    return result, change
