"""NUTS that goes on until its chains have converged, or reach a limit."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import jax
import numpy as np

from numpyro_ino.checks import check_count
from numpyro_ino.device import devices_for_chains
from numpyro_ino.inference.adaptation import Track, Tuning, retune, tune
from numpyro_ino.inference.chains import USUAL_GRADIENTS, Step, stack, take_step
from numpyro_ino.inference.convergence import MOST_DIVERGENT, poor_mixing
from numpyro_ino.inference.draws import with_tree_depth
from numpyro_ino.inference.modes import Mode
from numpyro_ino.inference.potential import Potential
from numpyro_ino.inference.skew import State
from numpyro_ino.workers import Workers

__all__ = ["USUAL_GRADIENTS", "Chains", "Sampler"]

# The limits besides `max_samples`: on returns to warm-up, and on gradients for each draw it allows.
_MOST_RETUNINGS, _MOST_STEPS = 4, 100
# Chains longer than this that have not converged may have a poor metric.
_PATIENCE = 400
# Steps shrink to this share each time that too many draws diverge.
_SHORTER = 0.6
# Parallel chains wait for each other only once in so many draws.
_DRAWS_AT_ONCE = 10

Hyperparameters = Callable[[np.ndarray], dict[str, np.ndarray]]


class Chains(NamedTuple):
    """The draws after warm-up.

    Attributes:
        positions: `(chains, draws, size)`.
        stats: Under ArviZ's names, each `(chains, draws)`.
        failure: None if the chains have converged; or else the cause and the remedy.
    """

    positions: np.ndarray
    stats: dict[str, np.ndarray]
    failure: str | None


@dataclass(frozen=True)
class Sampler:
    """The sampler's settings, checked.

    Attributes:
        num_warmup: The fewest draws of the pilot chain, which takes 40 in any case.
        num_samples: The fewest draws of each chain.
        target_accept_prob: That with which it starts. By default the pilot chooses.
        max_samples: The most draws of each chain, unless `num_samples` is larger.
    """

    num_warmup: int = 40
    num_samples: int = 150
    num_chains: int = 2
    target_accept_prob: float | None = None
    max_samples: int = 4000

    def __post_init__(self) -> None:
        check_count("num_warmup", self.num_warmup, 0)
        for name in ("num_samples", "num_chains", "max_samples"):
            check_count(name, getattr(self, name))
        target = self.target_accept_prob
        if target is not None and not (isinstance(target, Real) and 0 < target < 1):
            raise ValueError(f"target_accept_prob must lie between 0 and 1, not {target!r}.")

    def run(
        self,
        potential: Potential,
        mode: Mode,
        rng: np.random.Generator,
        hyperparameters: Hyperparameters,
        track: Track = iter,
    ) -> Chains:
        """Tune from `mode`, and extend the chains until `hyperparameters` of them have converged.

        The draws so far become warm-up if too many diverge, if they show a much better metric, or
        if a chain has moved on to a better mode.

        Args:
            hyperparameters: Maps positions `(k, size)` to the values to judge, each `(k, ...)`.
            track: Wraps each stretch of draws, for a display of progress.
        """
        limit = max(self.max_samples, self.num_samples)
        most_gradients = _MOST_STEPS * limit * self.num_chains
        target = self.target_accept_prob
        tuning = tune(potential, mode, rng, target, self.num_warmup, track, final=False)
        run, retunings = _Run(potential, tuning, self.num_chains, rng), 0
        while True:
            longer = min(run.length + max(run.length // 4, 25), limit)
            length = longer if run.length else self.num_samples
            may_retune = retunings < _MOST_RETUNINGS and run.tuning.gradients < most_gradients
            run.extend(length, track, gives_up=may_retune)
            diverged = may_retune and run.diverged()
            if not diverged:
                chains = run.judge(hyperparameters)
                if not chains.failure or length == limit or run.tuning.gradients > most_gradients:
                    return chains
                if not may_retune or length > limit // 2:
                    continue
            climbed, better = run.climbed(), None
            if climbed or run.length > _PATIENCE:
                better = retune(potential, run.tuning, run.later_states(), rng, track)
            if diverged or climbed or better:
                tuning = better or run.tuning
                longest = _SHORTER * run.tuning.step_size if diverged else np.inf
                run.discard(tuning._replace(step_size=min(tuning.step_size, longest)))
                retunings += 1


class _Run:
    """Chains that start at the pilot's draws, with those of their own since `tuning` changed."""

    def __init__(
        self, potential: Potential, tuning: Tuning, count: int, rng: np.random.Generator
    ) -> None:
        self.potential, self._devices = potential, devices_for_chains(count)
        starts = np.linspace(-1, -len(tuning.draws.position), count).astype(int)
        self._ends = [State(*(x[start] for x in tuning.draws)) for start in starts]
        self._rngs = [np.random.default_rng(seed) for seed in rng.integers(2**63, size=count)]
        self.discard(tuning)

    def discard(self, tuning: Tuning) -> None:
        """Count the draws so far as warm-up. Each chain goes on from where it is, with `tuning`."""
        self.tuning = tuning
        self._steps: list[list[Step]] = [[] for _ in self._ends]
        self._values: list[dict[str, np.ndarray]] = []
        self.length = self._judged = self._divergent = 0

    def diverged(self, length: int | None = None) -> bool:
        """Whether too many draws have diverged, even for chains of this `length`."""
        return self._divergent > MOST_DIVERGENT * len(self._steps) * (length or self.length)

    def climbed(self) -> bool:
        """Whether a chain has left its first draws for a far higher density: a better mode."""
        if (quarter := self.length // 4) < _DRAWS_AT_ONCE:
            return False
        lp = np.array([[step.stats["lp"] for step in chain] for chain in self._steps])
        first, last = lp[:, :quarter], lp[:, -quarter:]
        return bool(np.any(last.mean(1) - first.mean(1) > 2 * last.std(1)))

    def later_states(self) -> State:
        """The second halves of all chains, along one axis."""
        return stack([step.state for chain in self._steps for step in chain[self.length // 2 :]])

    def extend(self, length: int, track: Track, gives_up: bool) -> None:
        """Run the chains in parallel to `length`; or if it `gives_up`, until too many diverge."""
        with Workers(count := len(self._steps)) as pool:
            for draw in track(range(self.length, length)):
                if draw < self.length or (gives_up and self.diverged(length)):
                    continue
                more = min(_DRAWS_AT_ONCE, length - draw)
                list(pool.map(self._advance, range(count), [more] * count))
                new = stack([step.stats for chain in self._steps for step in chain[draw:]])
                gradients = self.tuning.gradients + int(new["n_steps"].sum())
                self.tuning = self.tuning._replace(gradients=gradients)
                self._divergent += int(new["diverging"].sum())
                self.length += more

    def _advance(self, chain: int, draws: int) -> None:
        """Each chain has a device of its own if there are enough."""
        apart, (metric, step_size, *_) = len(set(self._devices)) > 1, self.tuning
        with jax.default_device(self._devices[chain]) if apart else contextlib.nullcontext():
            for _ in range(draws):
                step = take_step(
                    self.potential, self._ends[chain], metric, step_size, self._rngs[chain]
                )
                self._steps[chain].append(step)
                self._ends[chain] = step.state

    def judge(self, hyperparameters: Hyperparameters) -> Chains:
        """The draws so far, with the verdict on them."""
        (positions, *_), stats = stack([stack(chain) for chain in self._steps])
        new, self._judged = positions[:, self._judged :], self.length
        flat = hyperparameters(new.reshape(-1, self.potential.size))
        self._values.append({k: x.reshape(*new.shape[:2], *x.shape[1:]) for k, x in flat.items()})
        values = {name: np.concatenate([x[name] for x in self._values], 1) for name in flat}
        fault = poor_mixing(positions, values)
        remedy = "Raise max_samples, or tighten the priors of what the data leave undetermined."
        if self.diverged():
            share = f"{self._divergent} of all {stats['lp'].size} draws"
            diverged = f"{share} diverged, even with steps of {self.tuning.step_size:.2g}"
            fault = f"{diverged}; {fault}" if fault else diverged
            remedy = (
                "The posterior has a funnel or an edge: write group effects as spread * z, and "
                "bound the priors away from where the density is not finite."
            )
        failure = f"NUTS has not converged in {self.length} draws of each chain: {fault}. {remedy}"
        return Chains(positions, with_tree_depth(stats), failure if fault else None)
