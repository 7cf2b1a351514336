"""A pilot chain that checks whether the curvature at a mode suits NUTS, and adapts if not."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from numpyro_ino.inference.chains import DEEPEST_TREE, stack, state_at, take_step
from numpyro_ino.inference.metric import Metric, fit_metric
from numpyro_ino.inference.modes import Mode, safe_spread
from numpyro_ino.inference.potential import Potential, sparing_blas
from numpyro_ino.inference.skew import Skew, State

# A parameter that rests on a bound meets a steep wall, where longer steps diverge. So NumPyro's own
# target, which takes a third fewer gradients, is kept for a posterior that is all but normal.
TARGET_ACCEPT_PROB, _TARGET_IF_NORMAL = 0.9, 0.8
FIRST_STEP_SIZE = 0.5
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
# A new metric must bring the divergence down to this share.
_METRIC_GAIN = 0.6
# With fewer gradients for each draw, a longer pilot would cost more than it saved.
_CHEAP = 40

Track = Callable[[Iterable], Iterable]


class Tuning(NamedTuple):
    """What the pilot chain found.

    Attributes:
        target_accept_prob: That which the step size suits.
        draws: Those of its last window.
        gradients: How many it took in all.
    """

    metric: Metric
    step_size: float
    target_accept_prob: float
    draws: State
    gradients: int


def compile_pilot(potential: Potential) -> None:
    """Take one step of a chain and discard it, so that the pilot finds its program compiled."""
    state = State(np.median(potential.prior_draws, axis=0), np.zeros(()), np.zeros(potential.size))
    metric = Metric.of(np.eye(potential.size), Skew.none(potential.size))
    take_step(potential, state, metric, 0.0, np.random.default_rng(0), 1)


@sparing_blas
def tune(
    potential: Potential,
    mode: Mode,
    rng: np.random.Generator,
    target_accept_prob: float | None,
    fewest_draws: int = 0,
    track: Track = iter,
    final: bool = True,
) -> Tuning:
    """Run NUTS from `mode` in growing windows, until a new metric would gain little.

    If `target_accept_prob` is None, it is chosen to suit the posterior. A tuning that is not
    `final` can be left to `retune`, and so ends sooner on a posterior that is far from normal.
    """
    target, size = target_accept_prob or TARGET_ACCEPT_PROB, potential.size
    offset = safe_spread(potential, mode, rng) * rng.normal(size=size)
    start = stack([state_at(potential, mode.position + mode.root @ offset)])
    metric = Metric.of(mode.root, Skew.none(size))
    tuning = Tuning(metric, FIRST_STEP_SIZE, target, start, 0)
    for number, (length, depth) in enumerate(_WINDOWS):
        earlier, draws = tuning, track(range(max(length, 0 if number else fewest_draws)))
        tuning = _window(potential, tuning._replace(metric=metric), rng, draws, depth)
        divergence = metric.divergence(tuning.draws)
        if divergence < _NEAR_NORMAL * size or number == len(_WINDOWS) - 1:
            break
        # The first window may still be on its way from a misleading mode.
        pooled = [earlier.draws, tuning.draws] if number >= 2 else [tuning.draws]
        metric = fit_metric(State(*map(np.concatenate, zip(*pooled, strict=True))), metric)
        settled = metric.divergence(tuning.draws) > _METRIC_GAIN * divergence
        if number >= 2 and settled and divergence < _FAR_FROM_NORMAL * size:
            break
        if number >= 2 and not final and tuning.gradients - earlier.gradients < _CHEAP * length:
            return tuning._replace(metric=metric)
    if target_accept_prob is None and divergence < _ALL_BUT_NORMAL:
        step_size = _normal_step_size(size)
        return tuning._replace(step_size=step_size, target_accept_prob=_TARGET_IF_NORMAL)
    return tuning


@sparing_blas
def retune(
    potential: Potential, tuning: Tuning, draws: State, rng: np.random.Generator, track: Track
) -> Tuning | None:
    """A tuning with the metric of the chains' `draws`, or None unless that is clearly better."""
    metric = fit_metric(draws, tuning.metric)
    if metric.divergence(draws) > _METRIC_GAIN * tuning.metric.divergence(draws):
        return None
    (length, depth), start = _WINDOWS[-1], tuning._replace(metric=metric, draws=draws)
    return _window(potential, start, rng, track(range(length)), depth)


def _window(
    potential: Potential, tuning: Tuning, rng: np.random.Generator, draws: Iterable, depth: int
) -> Tuning:
    """Go on from the last draw, and find the step size by stochastic approximation.

    Dual averaging swings so widely in a short window that its small steps take most of the time.
    """
    states, gradients = [State(*(x[-1] for x in tuning.draws))], tuning.gradients
    step_size = average = FIRST_STEP_SIZE
    for count, _ in enumerate(draws, 1):
        state, stats = take_step(potential, states[-1], tuning.metric, step_size, rng, depth)
        states.append(state)
        gradients += int(stats["n_steps"])
        excess = float(stats["acceptance_rate"]) - tuning.target_accept_prob
        step_size *= math.exp(2 * excess / math.sqrt(count))
        average *= (step_size / average) ** (count**-0.75)
    kept = stack(states[1 + _SETTLING :])
    return tuning._replace(step_size=average, draws=kept, gradients=gradients)


def _normal_step_size(size: int) -> float:
    """The step that a standard normal accepts at least four times in five.

    The energy's error grows as size · step⁴. A short pilot's own estimate is noisy, and too small.
    Seven steps of about 0.9 make a whole orbit, in which NUTS sees no U-turn and runs on.
    """
    longest = 1.5 * size**-0.25
    return 1.0 if longest > 1 else min(longest, 0.75)
