"""The coordinates in which NUTS moves, fitted to draws and their gradients.

The measure is the Fisher divergence from a standard normal: the mean of ‖z − ∇energy‖², in the
coordinates z in which NUTS moves. It uses the gradients, so it needs far fewer draws than a
covariance would (Seyboldt, Carlson and Carpenter, "Preconditioning Hamiltonian Monte Carlo by
minimizing Fisher divergence").
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from numpyro_ino.inference.skew import Skew, State

# A new skew must bring the divergence down to this share.
_SKEW_GAIN = 0.9
# The old metric counts as this many draws, which keeps it in directions that no draw explored.
_OLD_METRIC_DRAWS = 2
# The skews to try: the quantiles at which they bend, their widths in standard deviations, and their
# strengths. The likeliest are tried, up to about this many floating-point operations.
_SKEWS = (0.2, 0.5, 0.8, 0.95), (0.25, 0.7), (-1.5, -1, -0.6, -0.3, 0.3, 0.6, 1, 1.5)
_SKEW_WORK, _MOST_SKEWS = 1e9, 600


class Metric(NamedTuple):
    """The coordinates z in which NUTS moves with unit mass: position = skew(root · z)."""

    root: Any
    inverse: Any
    skew: Skew

    @classmethod
    def of(cls, root: np.ndarray, skew: Skew) -> "Metric":
        return cls(root, np.linalg.inv(root), skew)

    def divergence(self, draws: State) -> float:
        """How far `draws` are from a standard normal, in these coordinates."""
        z, gradients = _whitened(draws, self)
        return float(np.sum((z - gradients) ** 2) / len(z))


def _whitened(draws: State, metric: Metric) -> tuple[np.ndarray, np.ndarray]:
    """The positions and the gradients in the metric's coordinates, each less its mean."""
    position, _, gradient = metric.skew.inverse.carry(draws)
    z, slopes = position @ metric.inverse.T, gradient @ metric.root
    return z - z.mean(0), slopes - slopes.mean(0)


def fit_metric(draws: State, old: Metric) -> Metric:
    """The skew, and then the root, of least divergence on `draws`."""
    skew = _fit_skew(draws, old.skew)
    # The old root, moved to the new skew's coordinates.
    before, after = (x.inverse(draws.position)[1].mean(0) for x in (old.skew, skew))
    old = Metric.of(old.root * (after / before)[:, None], skew)
    spread, curvature = (
        x.T @ x + _OLD_METRIC_DRAWS * np.eye(x.shape[1]) for x in _whitened(draws, old)
    )
    # The geometric mean of the positions' covariance, and of the inverse of the gradients'.
    lower = np.linalg.cholesky(spread)
    values, vectors = np.linalg.eigh(lower.T @ curvature @ lower)
    return Metric.of(old.root @ lower @ vectors / np.maximum(values, 1) ** 0.25, skew)


def _fit_skew(draws: State, skew: Skew) -> Skew:
    """Change one coordinate's skew at a time, wherever that leaves the draws nearer a normal."""

    def least_divergence(skew: Skew) -> float:
        """Under the best root."""
        y, _, gradients = skew.inverse.carry(draws)
        y, gradients = y - y.mean(0), gradients - gradients.mean(0)
        # This has the singular values of y @ gradients.T, and is smaller if there are many draws.
        cross = np.linalg.qr(y).R @ np.linalg.qr(gradients).R.T
        return 2 * (np.linalg.norm(cross, "nuc") - np.sum(y * gradients)) / count

    count, size = draws.position.shape
    spread = draws.position.std(0)
    if not spread.all():  # the chain is stuck
        return skew
    options = [Skew.none(size)] + [
        Skew(np.quantile(draws.position, share, axis=0), width * spread, np.full(size, strength))
        for share, width, strength in itertools.product(*_SKEWS)
    ]
    likelihoods = np.array([_normal_likelihood(*x.inverse(draws.position)[:2]) for x in options])
    tries = min(_MOST_SKEWS, int(_SKEW_WORK / (10 * count * size * min(count, size))))
    likeliest = np.argsort((likelihoods[0] - likelihoods).ravel())[:tries]
    least = least_divergence(skew)
    for option, k in zip(*np.unravel_index(likeliest, likelihoods.shape), strict=True):
        trial = Skew(*np.where(np.arange(size) == k, options[option], skew))
        # A skew must earn its place, but may be taken away for nothing.
        if (divergence := least_divergence(trial)) < (_SKEW_GAIN if option else 1) * least:
            skew, least = trial, divergence
    return skew


def _normal_likelihood(y: np.ndarray, slope: np.ndarray) -> np.ndarray:
    """Each coordinate's mean log density, up to a constant, if `y` is normal."""
    return np.log(slope).mean(0) - np.log(y.std(0))
