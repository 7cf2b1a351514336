"""The error of linear interpolation between the nodes of a mesh or a cloud."""

from functools import lru_cache

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.domains.mesh.geometry import Geometry
from numpyro_ino.domains.mesh.interpolation import Stencil


def convex(stencil: Stencil) -> Stencil:
    """`stencil` without its negative weights, so that it keeps values positive."""
    weights = np.maximum(stencil.weights, 0)
    return stencil._replace(weights=weights / weights.sum(1, keepdims=True))


def error_variance(functions: Array, geometry: Geometry, stencil: Stencil) -> Array:
    """Estimate the squared error of `stencil` on `functions` `(n, nodes, channels)`.

    Each node of a point's cell predicts the point by its own tangent plane. For a quadratic, those
    predictions lie on average twice as far from the interpolant as the truth does. For a random
    walk they lie nearer than the truth. Half of their mean square lies between the two.
    """
    (own, other), shares = _gradient_weights(geometry)
    terms = (functions[:, other] - functions[:, own])[..., None] * shares[:, None]
    gradients = jnp.zeros((*functions.shape, shares.shape[1])).at[:, own].add(terms)
    values, points = stencil(functions, 1), stencil(geometry.coordinates, 0)
    total = jnp.zeros_like(values)
    for nodes, weights in zip(stencil.nodes.T, convex(stencil).weights.T, strict=True):
        offsets = (points - geometry.coordinates[nodes])[:, None]
        planes = functions[:, nodes] + jnp.sum(gradients[:, nodes] * offsets, -1)
        total += weights[:, None] * (planes - values) ** 2
    return total / 2


@lru_cache(maxsize=4)
def _gradient_weights(geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """Each edge in both directions, and its share in the least-squares gradient at its start."""
    own, other = ends = np.c_[geometry.edges, geometry.edges[::-1]]
    steps = geometry.coordinates[other] - geometry.coordinates[own]
    scaled = steps / np.sum(steps**2, 1, keepdims=True)
    moments = np.zeros((len(geometry.points), *steps.shape[1:] * 2))
    np.add.at(moments, own, scaled[:, :, None] * steps[:, None])
    # Across a curve or a surface there is no gradient.
    values, vectors = (x[..., -geometry.laplacian.dimension :] for x in np.linalg.eigh(moments))
    usable = values > 1e-12 * values[:, -1:]
    inverses = vectors * (usable / np.where(usable, values, 1))[:, None] @ vectors.mT
    return ends, np.einsum("eij,ej->ei", inverses[own], scaled)
