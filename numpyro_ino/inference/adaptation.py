"""A pilot chain that checks whether the curvature at a mode suits NUTS, and adapts if it does not.

The measure is the Fisher divergence from a standard normal: the mean of ‖z − ∇energy‖², in the
coordinates z in which NUTS moves. It uses the gradients, so it needs far fewer draws than a
covariance would (Seyboldt, Carlson and Carpenter, "Preconditioning Hamiltonian Monte Carlo by
minimizing Fisher divergence").
"""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_ino.inference.chains import DEEPEST_TREE, DualAveraging, Metric, state_at, transition
from numpyro_ino.inference.modes import Mode, safe_spread
from numpyro_ino.inference.potential import Potential
from numpyro_ino.inference.skew import Skew, State
from numpyro_ino.linalg.lapack.threads import single_threaded_blas

# A parameter that rests on a bound meets a steep wall, where longer steps diverge. So NumPyro's own
# target, which takes a third fewer gradients, is kept for a posterior that is all but normal.
TARGET_ACCEPT_PROB, _TARGET_IF_NORMAL = 0.9, 0.8
# The draws of each window, and the depth of its trees: a poor first metric must not cost much.
_WINDOWS = ((40, 5), (60, 6), (100, 7), (200, 8), (400, DEEPEST_TREE), (100, DEEPEST_TREE))
# The first draws of a window, while its step size settles, say little about that step size.
_SETTLING = 10
# Below this divergence for each coordinate, a metric is as good as any.
_NEAR_NORMAL = 0.25
# Below this in all, it is all but normal. One scale that may be zero gives 0.6 or more.
_ALL_BUT_NORMAL = 0.25
# Above this, the posterior is so far from a normal that only a long pilot has seen enough of it.
_FAR_FROM_NORMAL = 1.0
# A change of coordinates must bring the divergence down to this share: a new skew, or a new metric.
_SKEW_GAIN, _METRIC_GAIN = 0.9, 0.6
# The old metric counts as this many draws, which keeps it in directions that no draw explored.
_OLD_METRIC_DRAWS = 2
# The skews to try: the quantiles at which they bend, their widths in standard deviations, and their
# strengths. The likeliest are tried, up to about this many floating-point operations.
_SKEWS = (0.2, 0.5, 0.8, 0.95), (0.25, 0.7), (-1.5, -1, -0.6, -0.3, 0.3, 0.6, 1, 1.5)
_SKEW_WORK, _MOST_SKEWS = 1e9, 600


class Tuning(NamedTuple):
    """What the pilot chain found.

    Attributes:
        target_accept_prob: That which the step size suits.
        positions: Its last window's, `(draws, size)`.
        gradients: How many it took in all.
    """

    metric: Metric
    step_size: float
    target_accept_prob: float
    positions: np.ndarray
    gradients: int


def compile_pilot(potential: Potential) -> None:
    """Take one step of a chain and discard it, so that the pilot finds its program compiled."""
    zeros = np.zeros(potential.size)
    state = State(np.median(potential.prior_draws, axis=0), np.zeros(()), zeros)
    metric = Metric.of(np.eye(potential.size), Skew.none(potential.size))
    potential.run(transition, state, zeros, 0.0, np.int64(0), metric, 1)


@single_threaded_blas()
def tune(
    potential: Potential, mode: Mode, rng: np.random.Generator, target_accept_prob: float | None
) -> Tuning:
    """Run NUTS from `mode` in growing windows, until a new metric would gain little.

    If `target_accept_prob` is None, it is chosen to suit the posterior.
    """
    target = target_accept_prob or TARGET_ACCEPT_PROB
    offset = safe_spread(potential, mode, rng) * rng.normal(size=potential.size)
    state = state_at(potential, mode.position + mode.root @ offset)
    metric, gradients = Metric.of(mode.root, Skew.none(potential.size)), 0
    earlier: list[Any] = []
    for number, (length, depth) in enumerate(_WINDOWS):
        adaptation, states = DualAveraging(target), []
        for _ in range(length):
            random = rng.normal(size=potential.size), adaptation.current, rng.integers(2**31)
            state, statistics = potential.run(transition, state, *random, metric, depth)
            adaptation.update(float(statistics["acceptance_rate"]))
            gradients += int(statistics["n_steps"])
            states.append(state)
        states = states[_SETTLING:]
        draws = jax.tree.map(lambda *x: np.stack(x).astype(float), *states)
        tuning = Tuning(metric, adaptation.average, target, draws.position, gradients)
        divergence = _divergence(*_whitened(draws, metric))
        if divergence < _NEAR_NORMAL * potential.size or number == len(_WINDOWS) - 1:
            break
        # The first window may still be on its way from a misleading mode.
        pooled = jax.tree.map(lambda *x: np.stack(x).astype(float), *earlier, *states)
        earlier = states if number else []
        metric = _fit_metric(pooled, metric)
        settled = _divergence(*_whitened(draws, metric)) > _METRIC_GAIN * divergence
        if number >= 2 and settled and divergence < _FAR_FROM_NORMAL * potential.size:
            break
    if target_accept_prob is None and divergence < _ALL_BUT_NORMAL:
        step_size = _normal_step_size(potential.size)
        return tuning._replace(step_size=step_size, target_accept_prob=_TARGET_IF_NORMAL)
    return tuning


def _normal_step_size(size: int) -> float:
    """The step that a standard normal accepts at least four times in five.

    The energy's error grows as size · step⁴. A short pilot's own estimate is noisy, and too small.
    """
    return min(1.5 * size**-0.25, 1.0)


def _whitened(draws: State, metric: Metric) -> tuple[np.ndarray, np.ndarray]:
    """The positions and the gradients in the metric's coordinates, each less its mean."""
    position, _, gradient = metric.skew.inverse.carry(draws)
    z, slopes = position @ metric.inverse.T, gradient @ metric.root
    return z - z.mean(0), slopes - slopes.mean(0)


def _divergence(z: np.ndarray, gradients: np.ndarray) -> float:
    return float(np.sum((z - gradients) ** 2) / len(z))


def _fit_metric(draws: State, old: Metric) -> Metric:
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
