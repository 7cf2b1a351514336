"""`LocalConv` on a mesh: a Matérn filter under a Gaussian window, expanded in Hermite functions.

With u = (z − x)/radius, the windowed filter is exp(−|u|²/2) times a Matérn process. The Hermite
functions ψ_α(u) are an orthonormal basis of such functions. So the filter is a combination of
them, whose coefficients have a covariance in closed form. Only the highest degrees are left out.
"""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache, partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import gammaln

from numpyro_ino.covariance.expansions import FilterBank
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.kernels.parameters import Scalar

# The highest total degree, by the number of coordinates: 65, 231 and 455 functions.
DEGREES = {1: 64, 2: 20, 3: 12}
# So many pairs of a location and a node are evaluated at a time, which keeps them in the cache.
_PAIRS_AT_ONCE = 8192
# With this many locations for each node, those at one node share its windows.
_SHARING = 4
_MIXTURE_NODES = 256


@dataclass(frozen=True)
class HermiteWindows(FilterBank):
    """f ↦ Σ_x w(x) ψ_α((z − x)/radius) f(x), over the volume of a Gaussian of that radius."""

    mesh: Mesh
    radius: Scalar

    def __call__(self, values: Array) -> Array:
        nodes = jnp.arange(self.mesh.size)
        return self.at(values[None], jnp.zeros_like(nodes), nodes).mT

    def at(self, functions: Array, rows: Array, nodes: Array) -> Array:
        mesh, dimensions = self.mesh, self.mesh.coordinates.shape[1]
        if len(functions) == 1 and len(nodes) > mesh.size:
            return self(functions[0]).mT[..., nodes]
        # Far below the shortest edge, the window holds one node to the last bit.
        radius = jnp.maximum(self.radius, 0.01 * mesh.geometry.edge_lengths.min(initial=np.inf))
        weighted = mesh.weights[:, None] * functions
        moments = _moments(DEGREES[dimensions], mesh, jnp.log(radius), weighted, rows, nodes)
        # A window narrower than a cell would give its own node more than the whole weight.
        volume = (2 * np.pi * radius**2) ** (mesh.dimension / 2)
        scale = 1 / jnp.maximum(volume, jnp.asarray(mesh.weights)[nodes])
        return jnp.moveaxis(moments, 0, -1) * scale

    def mixing(self, lengthscale: Scalar, nu: Scalar) -> Array:
        """The covariance of the coefficients of a filter of variance 1.

        A Matérn spectrum is a mixture of Gaussians, of variance τ = (radius/lengthscale)² / g with
        g ~ Gamma(ν, ν). Under each, the covariance is a constant times a power of τ/(1 + τ).
        """
        dimensions = self.mesh.coordinates.shape[1]
        nu = jnp.minimum(jnp.asarray(nu, float), jnp.finfo(jnp.result_type(float)).eps ** -0.6)
        reach = jax.lax.stop_gradient(25 / nu + 7 / jnp.sqrt(nu))
        log_g = jnp.linspace(-reach, jnp.log1p(reach), _MIXTURE_NODES)
        masses = jax.nn.softmax(nu * (log_g - jnp.expm1(log_g)))
        log_tau = 2 * jnp.log(jnp.maximum(self.radius / lengthscale, 1e-12)) - log_g
        powers = np.arange(DEGREES[dimensions] + 1)[:, None]
        terms = powers * jax.nn.log_sigmoid(log_tau) - dimensions / 2 * jax.nn.softplus(log_tau)
        degrees = _orders(dimensions).sum(1)
        return _constants(dimensions) * (jnp.exp(terms) @ masses)[(degrees[:, None] + degrees) // 2]


def _orders(dimensions: int, degree: int | None = None) -> np.ndarray:
    """Each function's order along each coordinate, `(functions, dimensions)`."""
    degree = degree or DEGREES[dimensions]
    every = np.array(list(itertools.product(range(degree + 1), repeat=dimensions)))
    return every[every.sum(1) <= degree]


def _constants(dimensions: int) -> np.ndarray:
    return _on_axis(DEGREES[dimensions])[_orders(dimensions)[:, None], _orders(dimensions)].prod(-1)


@lru_cache
def _on_axis(degree: int) -> np.ndarray:
    """√π i^(a − b) (a + b − 1)!! / √(2^(a + b) a! b!), or 0 where a + b is odd."""
    a, b = np.indices((degree + 1,) * 2)
    sizes = np.exp(gammaln((a + b + 1) / 2) - (gammaln(a + 1) + gammaln(b + 1)) / 2)
    return np.where((a + b) % 2, 0, (-1.0) ** ((a - b) // 2) * sizes)


def _hermite_functions(u: Array, degree: int) -> Array:
    """ψ_0(u) … ψ_degree(u), along a new first axis."""

    def step(pair: tuple[Array, Array], factors: Array) -> tuple[tuple[Array, Array], Array]:
        before, this = pair
        return (this, factors[0] * u * this - factors[1] * before), this

    n = np.arange(degree + 1)
    factors = jnp.asarray(np.sqrt(np.c_[2 / (n + 1), n / (n + 1)]), u.dtype)
    first = math.pi**-0.25 * jnp.exp(-(u**2) / 2)
    return jax.lax.scan(step, (jnp.zeros_like(first), first), factors)[1]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _moments(
    degree: int, mesh: Mesh, log_radius: Array, values: Array, rows: Array, nodes: Array
) -> Array:
    """Σ_x Π_k ψ_(α_k)(u_k) values(row, x), as `(locations, functions, channels)`."""
    coordinates = jnp.asarray(mesh.coordinates.T - mesh.coordinates.mean(0)[:, None])
    route = _by_node if len(nodes) >= _SHARING * mesh.size else _by_location
    return route(degree, coordinates * jnp.exp(-log_radius), values, rows, nodes)


def _by_location(
    degree: int, coordinates: Array, values: Array, rows: Array, nodes: Array
) -> Array:
    """`_moments` with one matrix product for each location, between the coordinates' factors."""
    orders = _orders(len(coordinates), degree)

    @partial(jax.checkpoint, prevent_cse=False)
    def batch(rows: Array, nodes: Array) -> Array:
        u = coordinates[:, nodes, None] - coordinates[:, None]
        first, *others = (_hermite_functions(x, degree) for x in u)
        terms = jnp.moveaxis(values[rows], -1, 0)
        for each in reversed(others):
            terms = (each[:, None] * terms).reshape(-1, *each.shape[1:])
        sums = jnp.einsum("alx,blx->lab", first, terms)
        return sums.reshape(len(rows), *[degree + 1] * len(u), -1)[:, *orders.T]

    count, size = len(nodes), min(len(nodes), max(_PAIRS_AT_ONCE // values.shape[1], 1))
    padded = (jnp.pad(x, (0, -count % size)).reshape(-1, size) for x in (rows, nodes))
    sums = jax.lax.map(lambda item: batch(*item), tuple(padded))
    return sums.reshape(-1, *sums.shape[2:])[:count]


def _by_node(degree: int, coordinates: Array, values: Array, rows: Array, nodes: Array) -> Array:
    """`_moments` with one matrix product for each batch of locations that share their node."""
    (count,), (_, size, channels) = nodes.shape, values.shape
    orders, width = _orders(len(coordinates), degree), count // size + 4
    # Each node's locations fill batches of their own. The batches that are left over are skipped.
    order, visits = jnp.argsort(nodes), jnp.bincount(nodes, length=size)
    padding = -visits % width
    slots = jnp.arange(count) + (jnp.cumsum(padding) - padding)[nodes[order]]
    slots = jnp.zeros_like(slots).at[order].set(slots)
    batches = count // width + size
    members = jnp.zeros(batches * width, rows.dtype).at[slots].set(rows).reshape(batches, width)
    centres = jnp.full(batches, -1, nodes.dtype).at[slots // width].set(nodes)

    def batch(rows: Array, node: Array) -> Array:
        factors = _hermite_functions(coordinates[:, node, None] - coordinates, degree)
        windows = reduce(jnp.multiply, (factors[a, k] for k, a in enumerate(orders.T)))
        return jnp.einsum("lxc,fx->lcf", values[rows], windows)

    @partial(jax.checkpoint, prevent_cse=False)
    def if_used(item: tuple[Array, Array]) -> Array:
        nothing = jnp.zeros((width, channels, len(orders)), values.dtype)
        return jax.lax.cond(item[1] < 0, lambda *_: nothing, batch, *item)

    return jax.lax.map(if_used, (members, centres)).reshape(batches * width, channels, -1)[slots].mT


@partial(_moments.defjvp, symbolic_zeros=True)
def _moments_jvp(degree: int, mesh: Mesh, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """u ψ_n′ is a sum of ψ_(n − 2), ψ_n and ψ_(n + 2), so two more degrees give the derivative."""
    (log_radius, values, *locations), (in_radius, in_values, *_) = primals, tangents
    dimensions, zero = mesh.coordinates.shape[1], jax.custom_derivatives.SymbolicZero
    if isinstance(in_radius, zero):
        result = _moments(degree, mesh, *primals)
        change = jnp.zeros_like(result)
    else:
        more, orders = _moments(degree + 2, mesh, *primals), _orders(dimensions, degree)
        position = np.zeros((degree + 3,) * dimensions, int)
        position[*_orders(dimensions, degree + 2).T] = np.arange(more.shape[1])
        result = more[:, position[*orders.T]]
        slope = dimensions * result
        for step, n in zip(2 * np.eye(dimensions, dtype=int), orders.T[..., None], strict=True):
            slope += np.sqrt((n + 1) * (n + 2)) * more[:, position[*(orders + step).T]]
            slope -= np.sqrt(n * (n - 1)) * more[:, position[*(orders - step).T]]
        change = in_radius * slope / 2
    if not isinstance(in_values, zero):
        change += jax.jvp(
            lambda x: _moments.fun(degree, mesh, log_radius, x, *locations), (values,), (in_values,)
        )[1]
    return result, change
