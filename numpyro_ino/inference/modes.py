"""Finding a posterior's modes, and the curvature there."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import minimize

from numpyro_ino.inference.adam import descend_with_adam
from numpyro_ino.inference.potential import MANY_PARAMETERS, Potential, sparing_blas

# Energies are in nats, so these hold for any model: a descent ends once it has gained this little
# in this many steps.
_NEGLIGIBLE_GAIN, _PATIENCE = 2e-3, 4
# A slope, for each standard deviation of a mode nearby, that leaves a negligible gain.
_NEGLIGIBLE_SLOPE = 0.05
# Newton's steps end where the slope promises to gain half of this, or after so many. After so many
# rounds they give way to L-BFGS. A curvature holds if the one that set its probes was under so many
# times as wide.
_NEGLIGIBLE_FALL, _NEWTON_STEPS, _NEWTON_ROUNDS, _LONGEST_PROBE = 0.1, 15, 3, 2
# A descent that runs out of steps while it gains this much in twice that many is taken up again.
_FAST, _FURTHER_DESCENTS = 100, 3
# A point on the way down replaces the mode if it holds this much more log mass.
_CLEARLY_MORE_MASS = 2


class Point(NamedTuple):
    """Where a descent ended, and the `path` of points that led there."""

    position: np.ndarray
    energy: float
    path: tuple["Point", ...] = ()


@dataclass(frozen=True)
class Mode:
    """A local minimum of the energy, at which the inverse Hessian is root · rootᵀ."""

    position: np.ndarray
    energy: float
    root: np.ndarray

    def distance(self, position: np.ndarray) -> float:
        """How far `position` is from the mode, in standard deviations."""
        return float(np.linalg.norm(np.linalg.solve(self.root, position - self.position)))

    @property
    def log_mass(self) -> float:
        """Laplace's estimate of the posterior's mass round it, up to a constant."""
        return np.linalg.slogdet(self.root)[1] - self.energy


def starting_points(potential: Potential, count: int) -> list[np.ndarray]:
    """`count` positions of finite energy: the prior's median, then its draws in opposite pairs."""
    draws, median = potential.prior_draws, np.median(potential.prior_draws, axis=0)
    found: list[np.ndarray] = []
    opposite = (median + sign * (draw - median) for draw in draws for sign in (1, -1))
    for position in (median, *opposite):
        if len(found) < count and np.isfinite(potential(position)[0]):
            found.append(position)
    if not found:
        raise ValueError(
            "The log density is not finite at any of the prior's draws. Usually the covariance "
            "is singular: give noise a floor, as in LogUniform(1e-4, 1), and data of order one."
        )
    return found


def descend_from_each(
    potential: Potential, starts: Iterable[np.ndarray], steps: int = 300
) -> list[Point]:
    """Where the descent from each start ends, the lowest first.

    With many parameters Adam goes first, as L-BFGS's line search wastes gradients far from a mode.
    """
    if potential.size > MANY_PARAMETERS:
        starts = (descend_with_adam(itertools.repeat(potential), x, steps) for x in starts)
    return sorted((descend(potential, x, steps=steps) for x in starts), key=lambda x: x.energy)


def best_mode(potential: Potential, ends: list[Point]) -> tuple[Mode, Mode | None]:
    """The best mode near `ends`, and a rival that holds comparable mass, if there is one."""
    best = find_mode(potential, ends[0].position)
    for position, energy, _ in ends[1:]:
        if energy < best.energy + 20 and best.distance(position) > 4:
            best, other = sorted((best, find_mode(potential, position)), key=lambda x: x.energy)
            path = np.linspace(best.position, other.position, 7)[1:-1]
            barrier = max(potential(point)[0] for point in path) - other.energy
            if other.energy < best.energy + 10 and barrier > 2:
                return best, other
    return best, None


def centre_of_mass(potential: Potential, ends: list[Point]) -> tuple[Mode, Mode | None]:
    """Where a sampler should start, given the `ends` of some descents; and any rival mode."""
    mode, rival = best_mode(potential, ends)
    # Each point on the way takes a curvature, so with many parameters only one way is searched.
    heavier = heavier_point(potential, mode, ends[:1] if potential.size > MANY_PARAMETERS else ends)
    # A rival is the heavier point itself, unless there is one heavier still.
    if heavier is None or (rival is not None and rival.distance(heavier.position) < 4):
        return (mode, rival) if heavier is None or rival is None else (rival, mode)
    return heavier, None


def heavier_point(potential: Potential, mode: Mode, ends: list[Point]) -> Mode | None:
    """A point on the way to `ends` that has clearly more mass round it than `mode`, if any has.

    A hierarchical model is densest in the neck of a funnel, where a group-level scale is near zero
    and there is hardly any mass.
    """
    widest, best, least = np.log(potential.width).sum(), None, mode.log_mass + _CLEARLY_MORE_MASS
    for end in ends:
        gap = 0.0
        for position, energy, _ in reversed((*end.path, end)):
            if energy - end.energy < gap or widest - energy < least:
                continue
            gap = 1.5 * (energy - end.energy) + 1
            if mode.distance(position) ** 2 / 2 < 2 * (energy - mode.energy) + 8:
                continue  # it is on the mode's own slope
            other = Mode(position, energy, _inverse_hessian_root(potential, position))
            if other.log_mass > least:
                best, least = other, other.log_mass
    return best


def find_mode(potential: Potential, position: np.ndarray) -> Mode:
    """Converge on the mode near `position`, and take the curvature at the posterior's scale."""
    if not potential.size:
        return Mode(position, potential(position)[0], np.eye(0))
    root = _inverse_hessian_root(potential, position)
    position, energy, _ = descend(potential, position, root)
    return Mode(position, energy, _inverse_hessian_root(potential, position, root / 4))


def follow_mode(potential: Potential, similar: Mode, curvature: bool) -> Mode:
    """The mode near that of a `similar` potential, whose root it keeps unless `curvature`."""
    position, energy, _ = descend(potential, similar.position, similar.root, flat=_NEGLIGIBLE_SLOPE)
    if not (curvature and potential.size):
        return Mode(position, energy, similar.root)
    return Mode(position, energy, _inverse_hessian_root(potential, position, similar.root / 4))


def newton_mode(potential: Potential, near: Mode) -> Mode:
    """The mode, by as few gradients as may be, from a `near` one with about the right curvature.

    It ends once a curvature confirms both that this is the mode, and the scale of its own probes.
    """
    mode, (energy, gradient) = near, potential(near.position)
    for _ in range(_NEWTON_ROUNDS):
        position, energy, gradient = _whole_steps(potential, mode, energy, gradient)
        root = _inverse_hessian_root(potential, position, mode.root / 4, gradient)
        misfit = np.linalg.norm(np.linalg.solve(root, mode.root), 2)
        mode = Mode(position, energy, root)
        if np.sum((gradient @ root) ** 2) < _NEGLIGIBLE_FALL and misfit < _LONGEST_PROBE:
            return mode
    return follow_mode(potential, mode, curvature=True)


def _whole_steps(
    potential: Potential, start: Mode, energy: float, gradient: np.ndarray
) -> tuple[np.ndarray, float, np.ndarray]:
    """Where BFGS leads. A line search would begin at one standard deviation, and waste steps."""
    position, inverse, share = start.position, start.root @ start.root.T, 1.0
    for _ in range(_NEWTON_STEPS):
        if gradient @ inverse @ gradient < _NEGLIGIBLE_FALL:
            break
        there, slope = potential(position + (step := -share * inverse @ gradient))
        if np.isfinite(there) and (bend := step @ (slope - gradient)) > 0:
            turn = np.eye(len(step)) - np.outer(step, slope - gradient) / bend
            inverse = turn @ inverse @ turn.T + np.outer(step, step) / bend
        if there < energy:
            position, energy, gradient, share = position + step, there, slope, 1.0
        else:
            share /= 2
    return position, energy, gradient


def carried_on(potential: Potential, end: Point, steps: int) -> Point:
    """`end`; or if it was still falling fast, where further descents of so many `steps` lead.

    Many values pin some directions far more than others, and L-BFGS then crawls along a valley. So
    each further descent is in the coordinates that the curvature whitens.
    """
    for _ in range(_FURTHER_DESCENTS):
        if (
            len(end.path) < steps - _PATIENCE
            or end.path[-2 * _PATIENCE].energy - end.energy < _FAST
        ):
            break
        end = descend(
            potential, end.position, _inverse_hessian_root(potential, end.position), steps
        )
    return end


def safe_spread(potential: Potential, mode: Mode, rng: np.random.Generator) -> float:
    """The fraction of Laplace's offsets at which they stay inside the posterior's bulk."""
    offsets, spread = rng.normal(size=(6, potential.size)) @ mode.root.T, 1.0
    limit = mode.energy + 2 * potential.size + 10
    while spread > 0.01 and any(potential(mode.position + spread * x)[0] > limit for x in offsets):
        spread /= 2
    return spread


@sparing_blas
def descend(
    potential: Potential,
    start: np.ndarray,
    root: np.ndarray | None = None,
    steps: int = 300,
    flat: float = 1e-4,
) -> Point:
    """Run L-BFGS, in the coordinates that `root` whitens, until the energy stops falling.

    It also stops after `steps`, or where no slope in those coordinates is above `flat`.
    """
    if not potential.size:
        return Point(start, potential(start)[0])
    basis = sparse.eye_array(potential.size) if root is None else root
    best, (lowest, slope), history = start, potential(start), [np.inf] * _PATIENCE
    path = [Point(best, lowest)]

    def objective(step: np.ndarray, origin: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best, lowest, slope
        position = origin + basis @ step
        known = np.array_equal(position, best)
        energy, gradient = (lowest, slope) if known else potential(position)
        if energy < lowest:
            best, lowest, slope = position, energy, gradient
        # The line search backs away from a finite wall, but gives up at an infinite one.
        return min(energy, lowest + 1e3 * (1 + abs(lowest))), gradient @ basis

    def stop_if_flat(_: np.ndarray) -> None:
        history.append(lowest)
        path.append(Point(best, lowest))
        if history[-1 - _PATIENCE] - lowest < _NEGLIGIBLE_GAIN or len(history) > steps:
            raise StopIteration

    before = np.inf
    # Curvature learnt far from the mode misleads near it, so start afresh until nothing gains.
    while before - lowest > 1 and len(history) <= steps:
        before = lowest
        minimize(
            objective,
            np.zeros(potential.size),
            args=(best,),
            jac=True,
            method="L-BFGS-B",
            callback=stop_if_flat,
            options={"maxcor": 30, "ftol": 0, "gtol": flat, "maxls": 12},
        )
    return Point(best, lowest, tuple(path))


def _inverse_hessian_root(
    potential: Potential,
    position: np.ndarray,
    probe: np.ndarray | None = None,
    gradient: np.ndarray | None = None,
) -> np.ndarray:
    """By differences of gradients along `probe`'s columns. It is nowhere wider than the prior.

    Given the `gradient` at `position`, they are one-sided, and take half the work.
    """
    width = potential.width
    probe = np.diag(1e-3 * width) if probe is None else probe

    def change(offset: np.ndarray) -> np.ndarray:
        ahead = potential(position + offset)[1]
        return (
            (ahead - potential(position - offset)[1]) / 2 if gradient is None else ahead - gradient
        )

    changes = potential.each(change, probe.T)
    inner, inverse = np.array(list(changes)) @ probe, np.linalg.inv(probe) * width
    values, vectors = np.linalg.eigh(inverse.T @ (inner + inner.T) @ inverse / 2)
    return width[:, None] * vectors / np.sqrt(np.maximum(np.abs(values), 1))
