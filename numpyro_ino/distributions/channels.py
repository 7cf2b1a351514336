"""How the outputs' channels become channel sets, each of which a solver takes alone.

A stack has a first axis of sets. Values have the axes `(n, *domain.shape, channels, columns)`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.correlated import alike_channels
from numpyro_ino.distributions.stacks import stack_of_one
from numpyro_ino.domains.base import Domain, WithChannels
from numpyro_ino.domains.symmetry import Group
from numpyro_ino.linalg.matrices import eigh
from numpyro_ino.solvers.predictive import PointCovariance, PredictiveCovariance


@dataclass(frozen=True)
class Independent:
    """`count` independent channels, as one set or as a set each."""

    count: int
    sets: int

    @property
    def per_set(self) -> int:
        """How many channels a solver sees."""
        return self.count // self.sets

    def domain(self, domain: Domain) -> Any:
        """The outputs' `domain`, as a solver sees it."""
        return domain

    def noise(self, noise: Array) -> Array:
        """The standard deviation of the noise in the sets, from that in the channels."""
        return noise

    def stack(self, values: Array, shape: tuple[int, ...]) -> Array:
        """A stack of this `shape`, from a mask or a variance that has an axis of channels."""
        return jnp.moveaxis(jnp.broadcast_to(values, (*shape, self.sets)), -1, 0)

    def split(self, values: Array) -> Array:
        """A stack `(sets, n, *domain.shape, per_set·columns)`, from values."""
        return jnp.moveaxis(values.reshape(*values.shape[:-2], self.sets, -1), -2, 0)

    def split_normals(self, normals: Array) -> Array:
        """As `split`, but that standard normal values stay so."""
        return self.split(normals)

    def merge(self, stacked: Array) -> Array:
        """The inverse of `split`."""
        return jnp.moveaxis(stacked, 0, -2).reshape(*stacked.shape[1:-1], self.count, -1)

    def variance(self, stacked: Array) -> Array:
        """A variance with a last axis of channels, which may broadcast, from those of the sets."""
        return jnp.moveaxis(stacked, 0, -1)

    def matrices(self, stacked: Array) -> Array:
        """A covariance `(a, m·c, b, m·c)` between all the channels, from a stack `(a, m, b, m)`."""
        return _mixed(
            jnp.broadcast_to(stacked, (self.count, *stacked.shape[1:])), np.eye(self.count)
        )

    def predictive(self, stacked: PredictiveCovariance) -> PredictiveCovariance:
        """`Gaussian.predictive`, from the sets' own."""
        return stacked


@dataclass(frozen=True)
class Rotated(Independent):
    """Correlated channels, as diag(scales)·vectors times sets that are independent.

    The scales make the noise alike in all the channels. Their product is 1, so that densities need
    no Jacobian.

    Attributes:
        scaled: The covariance between the channels, over the scales. `vectors` diagonalise it.
    """

    scales: Array
    scaled: Array
    vectors: Array

    @classmethod
    def of(cls, matrix: Array, noise: Array, group: Group | None) -> "Rotated":
        """Each set stays among the channels that have its signs under `group`."""
        count = len(matrix)
        logarithms = jnp.log(noise.ravel()) if noise.shape[-1] > 1 else jnp.zeros(count)
        scales = jnp.exp(logarithms - logarithms.mean())
        scaled, vectors = matrix / jnp.outer(scales, scales), jnp.zeros((count, count))
        for alike in alike_channels(group, count):
            block = np.ix_(alike, alike)
            vectors = vectors.at[block].set(eigh(scaled[block])[1])
        return cls(count, count, scales, scaled, vectors)

    @property
    def between_sets(self) -> Array:
        """The factors on the operator's covariance. Off the diagonal they are 0."""
        return self.vectors.T @ self.scaled @ self.vectors

    @property
    def _mixing(self) -> Array:
        return self.scales[:, None] * self.vectors

    def frozen(self) -> "Rotated":
        """With no derivative in the eigenvectors, which have none where eigenvalues repeat."""
        return replace(self, vectors=jax.lax.stop_gradient(self.vectors))

    def noise(self, noise: Array) -> Array:
        return noise[..., :1] / self.scales[0]

    def split(self, values: Array) -> Array:
        return self.split_normals(values / self.scales[:, None])

    def split_normals(self, normals: Array) -> Array:
        return jnp.einsum("cs,...ck->s...k", self.vectors, normals)

    def merge(self, stacked: Array) -> Array:
        return jnp.einsum("cs,s...k->...ck", self._mixing, stacked)

    def variance(self, stacked: Array) -> Array:
        return jnp.einsum("cs,s...->...c", self._mixing**2, stacked)

    def matrices(self, stacked: Array) -> Array:
        return _mixed(stacked, self._mixing)

    def predictive(self, stacked: PredictiveCovariance) -> PredictiveCovariance:
        points = jax.vmap(lambda each: each.as_points())(stacked)
        matrices = self.matrices(points.matrices[:, :, :, None])[:, :, 0]
        domain: Any = WithChannels(stacked.domain, self.count)
        scale = jnp.min(self._mixing**2 @ points.scale)
        return stack_of_one(PointCovariance(domain, stacked.backend, matrices, scale))


@dataclass(frozen=True)
class Together(Independent):
    """Correlated channels that no rotation separates, as the nodes of one set."""

    sets: int = 1

    @property
    def per_set(self) -> int:
        return 1

    def domain(self, domain: Domain) -> Any:
        return WithChannels(domain, self.count)

    def stack(self, values: Array, shape: tuple[int, ...]) -> Array:
        return jnp.broadcast_to(values, (1, *shape, values.shape[-1]))

    def split(self, values: Array) -> Array:
        return values[None]

    def merge(self, stacked: Array) -> Array:
        return stacked[0]

    def variance(self, stacked: Array) -> Array:
        return stacked[0]

    def matrices(self, stacked: Array) -> Array:
        return stacked[0]


def _mixed(stacked: Array, mixing: Any) -> Array:
    values = jnp.einsum("sixjy,cs,ds->ixcjyd", stacked, mixing, mixing)
    return values.reshape(len(values), -1, values.shape[3], values.shape[4] * values.shape[5])


def density_of_rotated(
    density: Callable[[Any, Array], Array],
    explained: Callable[[Any, Array, Array], Array],
    job: Any,
    residuals: Array,
    between_sets: Array,
) -> Array:
    """`density(job, residuals)` of a stack of sets, with its derivative in `between_sets`.

    `job` holds the diagonal of that. In the rest the derivative is ½ αₛᵀ K αₜ, where α is the
    precision times the residuals, and `explained(job, residuals, α)` gives K α.
    """
    leaves, rebuild = jax.tree.leaves(job), partial(jax.tree.unflatten, jax.tree.structure(job))

    @eqx.filter_custom_jvp
    def value(leaves: list, residuals: Array, between_sets: Array) -> Array:
        return density(rebuild(leaves), residuals)

    @value.def_jvp
    def value_and_change(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        leaves, residuals, _ = primals
        steps = {k: step for k, step in enumerate(tangents[0]) if step is not None}

        def at(moved: dict, residuals: Array) -> Array:
            return density(rebuild([moved.get(*x) for x in enumerate(leaves)]), residuals)

        result, (slopes, slope) = jax.value_and_grad(at, (0, 1))(
            {k: leaves[k] for k in steps}, residuals
        )
        change = sum((jnp.sum(slopes[k] * step) for k, step in steps.items()), jnp.zeros(()))
        if tangents[1] is not None:
            change += jnp.sum(slope * tangents[1])
        if tangents[2] is not None:
            fitted = explained(rebuild(leaves), residuals, -slope)
            products = -slope.reshape(len(slope), -1) @ fitted.reshape(len(slope), -1).T
            change += jnp.sum(products * (1 - np.eye(len(slope))) * tangents[2]) / 2
        return result, change

    return value(leaves, residuals, between_sets)
