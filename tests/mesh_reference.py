"""Small meshes, and the layers' formulas on them by brute force, from points and cells alone."""

import math

import numpy as np
import scipy.linalg
from scipy.spatial import Delaunay
from scipy.special import gamma, kv

import numpyro_ino as ino


def square(side, seed=0, **options):
    """The unit square, with side² nodes of which the inner ones are moved a little."""
    x = np.linspace(0, 1, side)
    points = np.stack(np.meshgrid(x, x), -1).reshape(-1, 2)
    inner = ((points > 0) & (points < 1)).all(1, keepdims=True)
    points = points + inner * np.random.default_rng(seed).uniform(-0.25, 0.25, points.shape) * x[1]
    return ino.Mesh(points, Delaunay(points).simplices, **options)


def ring(count, length=2 * np.pi):
    angles = 2 * np.pi * np.arange(count) / count
    points = length / (2 * np.pi) * np.c_[np.cos(angles), np.sin(angles)]
    return ino.Mesh(points, np.c_[np.arange(count), np.roll(np.arange(count), -1)])


def elements(mesh):
    """The stiffness matrix and the weights, from each cell's barycentric gradients."""
    stiffness, weights = np.zeros((mesh.size,) * 2), np.zeros(mesh.size)
    for cell in mesh.cells:
        edges = mesh.points[cell[1:]] - mesh.points[cell[0]]
        volume = np.sqrt(np.linalg.det(edges @ edges.T)) / math.factorial(len(edges))
        slopes = np.linalg.pinv(edges) @ np.c_[-np.ones(len(edges)), np.eye(len(edges))]
        stiffness[np.ix_(cell, cell)] += volume * slopes.T @ slopes
        weights[cell] += volume / len(cell)
    return stiffness, weights


def matern(mesh, lengthscale, nu, free=None):
    (stiffness, weights), k = elements(mesh), np.zeros((mesh.size,) * 2)
    inside = np.ix_(*[np.ones(mesh.size, bool) if free is None else free] * 2)
    values, vectors = scipy.linalg.eigh(stiffness[inside], np.diag(weights)[inside])
    density = (1 + values * lengthscale**2 / (2 * nu)) ** (-nu - mesh.dimension / 2)
    k[inside] = (vectors * density) @ vectors.T
    return k / np.average(np.diag(k), weights=weights)


def heat(mesh, radius, free=None):
    (stiffness, weights), h = elements(mesh), np.zeros((mesh.size,) * 2)
    inside = np.ix_(*[np.ones(mesh.size, bool) if free is None else free] * 2)
    h[inside] = scipy.linalg.expm(-(radius**2) / 2 * (stiffness / weights[:, None])[inside])
    return h


def matern_in_space(distance, lengthscale, nu):
    if np.isinf(nu):
        return np.exp(-0.5 * (distance / lengthscale) ** 2)
    x = np.maximum(np.sqrt(2 * nu) * distance / lengthscale, 1e-20)
    return 2 ** (1 - nu) / gamma(nu) * x**nu * kv(nu, x)


def local_filter(mesh, radius, lengthscale, nu, nodes=slice(None)):
    """The covariance of LocalConv's weights, by (z, x, z′, y), for z and z′ among `nodes`."""
    lags = mesh.points[nodes, None] - mesh.points
    window = np.exp(-0.5 * np.sum(lags**2, -1) / radius**2) * elements(mesh)[1]
    window /= (2 * np.pi * radius**2) ** (mesh.dimension / 2)
    distance = np.linalg.norm(lags[:, :, None, None] - lags, axis=-1)
    return np.multiply.outer(window, window) * matern_in_space(distance, lengthscale, nu)


def erf(c):
    scale = np.sqrt(1 + 2 * np.einsum("ixix->ix", c))
    return 2 / np.pi * np.arcsin(2 * c / np.multiply.outer(scale, scale))


def lattice(*axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes)).astype(float)


def boxes(*axes):
    """A lattice, and its segments, quadrilaterals or hexahedra with corners in VTK's order."""
    corners = np.array([(x, y, z) for z in (0, 1) for x, y in ((0, 0), (1, 0), (1, 1), (0, 1))])
    shape, count = tuple(map(len, axes)), len(axes)
    firsts = lattice(*(np.arange(size - 1) for size in shape)).astype(int)
    indices = firsts[:, None] + corners[: 2**count, :count]
    return lattice(*axes), np.ravel_multi_index(np.moveaxis(indices, -1, 0), shape)


def simplices(*axes):
    """A lattice, with each box split round its diagonal."""
    points, cells = boxes(*axes)
    parts = {
        1: [(0, 1)],
        2: [(0, 1, 2), (0, 2, 3)],
        3: [(0, 6, *x) for x in ((1, 2), (2, 3), (3, 7), (7, 4), (4, 5), (5, 1))],
    }
    return points, cells[:, parts[len(axes)]].reshape(-1, len(axes) + 1)


def on_walls(points):
    """True on the sides of the bounding box."""
    lower, upper, spanned = points.min(0), points.max(0), np.ptp(points, axis=0) > 0
    return (spanned & (np.isclose(points, lower) | np.isclose(points, upper))).any(1)
