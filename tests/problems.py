"""Small problems that several test modules share."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import numpyro_ino as ino

GRID = ino.Grid(8, length=2.0)
F, U = np.random.default_rng(0).normal(size=(2, 6, 8))
NEW = np.random.default_rng(1).normal(size=(3, 8))


def kernel(variance=1.0):
    """Nonlinear and stationary, and quick to compile."""
    return ino.FourierConv(4, variance / 9) + ino.Bias(0.1) >> ino.Erf() >> ino.Linear()


def model(f, u=None):
    variance = numpyro.sample("variance", dist.LogNormal(0.0, 1.0))
    noise = numpyro.sample("noise", dist.LogNormal(-1.0, 1.0))
    numpyro.sample("u", ino.InfiniteNO(kernel(variance), f, GRID, noise=noise), obs=u)


def joint(prior, f, u, new, noise, grid=GRID):
    """The mean and the covariance of all the new outputs, with noise, by plain NumPy."""
    both = np.concatenate([f, new])
    covariance = np.reshape(prior.covariance(both, both, grid), (len(both) * grid.size, -1))
    covariance, k = covariance + noise**2 * np.eye(len(covariance)), u.size
    weights = np.linalg.solve(covariance[:k, :k], covariance[:k, k:])
    return weights.T @ u.ravel(), covariance[k:, k:] - weights.T @ covariance[:k, k:]


def close(actual, expected, tolerance=1e-8):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(b).all()  # or else NaN would equal NaN
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def matches_normal(draws, mean, covariance):
    """Whether `draws` `(count, ...)` have this mean and covariance, within five standard errors."""
    draws = np.reshape(draws, (len(draws), -1))
    std = np.sqrt(np.diag(covariance))
    error = 5 / np.sqrt(len(draws))
    near = np.abs(np.cov(draws.T) - covariance) <= 2**0.5 * error * np.outer(std, std) + 1e-12
    return near.all() and (np.abs(draws.mean(0) - np.ravel(mean)) <= error * std + 1e-12).all()


def smooth_pairs(n=24, points=12, seed=0):
    """A smooth, slightly nonlinear operator that commutes with shifts."""
    rng, grid = np.random.default_rng(seed), ino.Grid(points, length=1.0)
    angles = 2 * np.pi * np.outer([1, 2], grid.coordinates[0])
    f = rng.normal(size=(n, 5)) @ np.vstack([np.ones(points), np.cos(angles), np.sin(angles) / 2])
    return f, np.roll(f, 1, 1) + 0.1 * np.roll(f, -2, 1) ** 2, grid
