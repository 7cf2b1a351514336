"""A kernel's covariance by brute force in NumPy: the oracle for the package's own.

It reads the public attributes of kernels and grids, and calls none of their methods. The state is
always the whole array c[i, x, j, y], over all the points of the torus.
"""

import itertools
from functools import reduce

import numpy as np
from scipy import special


class Circle:
    """One axis as a circle, with the matrices that take inputs onto it and outputs off it."""

    def __init__(self, count, length, origin, boundary, points):
        step = length / (count - 1 if points == "both" else count)
        x = origin + step * (np.arange(count) + (0.5 if points == "center" else 0))
        if boundary == "open":
            origin, length = x[0] - step / 2, count * step
        self.period = length if boundary == "periodic" else 2 * length
        self.size = round(self.period / step)
        self.coordinates = x[0] + step * np.arange(self.size)
        self.lags = step * np.arange(self.size)
        x, t = x - origin, self.coordinates - origin
        self.angle = 2 * np.pi * t / self.period

        def pick(places):
            return 1.0 * (self.distance(places[:, None] - t) < step / 4)

        if boundary == "periodic":
            self.extensions, self.fold = [np.eye(self.size, count)], pick(x)
        else:
            even = np.eye(count)[np.abs(self.distance(t)[:, None] - x).argmin(axis=1)]
            self.extensions = [even, np.sign(np.sin(self.angle).round(9))[:, None] * even]
            self.fold = (pick(x) + (-1 if boundary == "dirichlet" else 1) * pick(-x)) / np.sqrt(2)

        self.s = np.arange(-(self.size // 2), self.size // 2 + 1)
        self.waves = np.exp(2j * np.pi * np.outer(self.s, self.lags) / self.period)
        self.share = np.where(2 * np.abs(self.s) == self.size, 0.5, 1.0)

    def distance(self, a):
        return np.abs((a + self.period / 2) % self.period - self.period / 2)

    def images(self, lengthscale, nu):
        """The real line's Matérn correlation at each lag, summed over its periodic images."""
        reach = int(60 * lengthscale / self.period) + 2
        r = np.abs(self.lags + self.period * np.arange(-reach, reach + 1)[:, None]) / lengthscale
        if np.isinf(nu):
            return np.exp(-(r**2) / 2).sum(axis=0)
        u = np.sqrt(2 * nu) * np.where(r > 0, r, 1)
        return np.where(r > 0, 2 * (u / 2) ** nu * special.kv(nu, u) / special.gamma(nu), 1).sum(0)

    def correlation(self, lengthscale, nu):
        """k(z − z′), as a matrix."""
        k = self.images(lengthscale, nu)
        return k[self.differences()] / k[0]

    def spectrum(self, lengthscale, nu):
        """S(s). By Poisson summation, the density's sum over all s is that of the images at 0."""
        u = 2 * np.pi * self.s / self.period * lengthscale
        if np.isinf(nu):
            density = np.exp(-(u**2) / 2)
        else:
            density = special.poch(nu, 0.5) / np.sqrt(nu) * (1 + u**2 / (2 * nu)) ** (-nu - 0.5)
        density *= np.sqrt(2 * np.pi) * lengthscale / self.period
        return density / self.images(lengthscale, nu)[0]

    def window(self, radius):
        p = np.exp(-((self.distance(self.lags) / radius) ** 2) / 2) if radius else self.lags == 0
        return p / p.sum()

    def differences(self):
        return np.subtract.outer(np.arange(self.size), np.arange(self.size)) % self.size


def covariance(kernel, f1, f2, grid):
    """What `kernel.covariance(f1, f2, grid)` should return."""
    axes = list(map(Circle, grid.shape, grid.length, grid.origin, grid.boundary, grid.points))
    f = np.concatenate([f1, f2]).reshape(len(f1) + len(f2), np.prod(grid.shape), -1)
    extensions = itertools.product(*(axis.extensions for axis in axes))
    channels = np.stack([reduce(np.kron, matrices) @ f for matrices in extensions], axis=2)
    c = apply(kernel, channels, products(channels), axes)
    fold = reduce(np.kron, [axis.fold for axis in axes])
    c = (fold @ c[: len(f1), :, len(f1) :].swapaxes(1, 2) @ fold.T).swapaxes(1, 2)
    return c.reshape(len(f1), *grid.shape, len(f2), *grid.shape)


def products(channels):
    """The first covariance, from `channels` of shape (function, point, extension, channel)."""
    return np.einsum("ixec,jyec->ixjy", channels, channels) / channels[0, 0].size


def apply(layer, channels, c, axes):
    """The covariance after `layer`, given that before it and the channels that start its branch."""
    name, (n, size) = type(layer).__name__, c.shape[:2]
    volume = np.prod([axis.period for axis in axes])

    def product(fn, *values):
        values = (np.broadcast_to(value, len(axes)) for value in values)
        return reduce(np.kron, map(fn, axes, *values))

    def mesh(vectors):
        return np.array(list(itertools.product(*vectors)))

    if name == "Sum":
        return sum(apply(part, channels, c, axes) for part in layer.parts)
    if name == "Chain":
        for part in layer.parts:
            if type(part).__name__ == "Scale":
                channels = channels * np.asarray(part.weights)
            elif type(part).__name__ == "Coordinates":
                angles = mesh(axis.angle for axis in axes)
                position = np.stack([np.cos(angles), np.sin(angles)], -1).reshape(size, 1, -1)
                channels = np.stack([position] * n)
            else:
                c = apply(part, channels, c, axes)
                continue
            c = products(channels)
        return c
    if name == "Linear":
        return layer.variance * c
    if name == "Bias":
        return np.full_like(c, layer.variance)
    if name == "KernelIntegral":
        points = mesh(axis.coordinates for axis in axes)
        table = np.reshape(
            [layer.fn(*four) for four in itertools.product(points, repeat=4)], [size] * 4
        )
        return np.einsum("zxwy,ixjy->izjw", table, c) * (volume / size) ** 2
    if name == "LocalConv":
        p = product(Circle.window, layer.radius)
        weights = np.outer(p, p) * product(Circle.correlation, layer.lengthscale, layer.nu)
        shape = [axis.size for axis in axes]
        index = mesh(map(range, shape))
        minus = np.ravel_multi_index(np.moveaxis(index[:, None] - index, -1, 0), shape, "wrap")
        terms = (np.tensordot(c[:, minus[:, a]], weights[a][minus], (3, 1)) for a in range(size))
        return layer.variance * sum(terms)
    if name in ("FourierConv", "MaternConv", "MaternIntegral"):
        waves = product(lambda axis: axis.waves)
        series = product(lambda axis: axis.share)[:, None] * waves.conj() / size
        power = np.sum((series @ c.swapaxes(1, 2)) * series.conj(), axis=-1)
        power *= layer.variance * volume**2
        if name == "MaternIntegral":
            scale = (
                layer.lengthscale if layer.input_lengthscale is None else layer.input_lengthscale
            )
            nu = layer.nu if layer.input_nu is None else layer.input_nu
            level = (power @ product(Circle.spectrum, scale, nu)).real
            k = product(Circle.correlation, layer.lengthscale, layer.nu)
            return np.einsum("ij,zw->izjw", level, k)
        if name == "FourierConv":
            power *= product(lambda axis, modes: np.abs(axis.s) <= modes, layer.modes)
        else:
            power *= product(Circle.spectrum, layer.lengthscale, layer.nu)
        return (waves.T @ (power[..., None] * waves.conj())).real.swapaxes(1, 2)
    return activate(layer, c)


FUNCTIONS = {
    "LeakyReLU": lambda layer, x: np.where(x > 0, x, layer.slope * x),
    "GELU": lambda layer, x: x * special.ndtr(x),
    "Sin": lambda layer, x: np.sin(x),
    "Tanh": lambda layer, x: np.tanh(x),
    "Sigmoid": lambda layer, x: special.expit(x),
    "ELU": lambda layer, x: np.where(x > 0, x, np.expm1(x)),
    "Activation": lambda layer, x: layer.fn(x),
}


def activate(layer, c):
    """E φ(a) φ(b) for every entry of c."""
    name, v2 = type(layer).__name__, np.maximum(np.einsum("ixix->ix", c), 0)
    v1 = v2[..., None, None]
    if name == "Erf":
        return 2 / np.pi * np.arcsin(2 * c / np.sqrt((1 + 2 * v1) * (1 + 2 * v2)))
    size = np.sqrt(v1 * v2)
    theta = np.arccos(np.clip(c / np.where(size > 0, size, 1), -1, 1))
    if name == "ReLU":
        return size * (np.sin(theta) + (np.pi - theta) * np.cos(theta)) / (2 * np.pi)

    # Quadrature in polar coordinates, on the four sectors in which a and b keep their signs.
    nodes, weights = special.roots_sh_legendre(48)
    r, dr = 9 * nodes, 9 * weights
    total = 0
    for start, end in itertools.pairwise([0, theta, np.pi, np.pi + theta, 2 * np.pi]):
        for node, weight in zip(nodes, weights, strict=True):
            t = start + node * (end - start)
            a, b = np.sqrt(v1) * np.sin(t), np.sqrt(v2) * np.sin(t - theta)
            first, second = (FUNCTIONS[name](layer, side[..., None] * r) for side in (a, b))
            total += weight * (end - start) * ((first * second) @ (dr * r * np.exp(-(r**2) / 2)))
    return total / (2 * np.pi)
