"""NUTS on a `Potential`, as one compiled transition that serves every chain and every data set.

`numpyro.infer.MCMC` would compile dozens of small programs to initialise the model, and the
gradient twice more. This runs NumPyro's own tree building, from a mode that is already known.
"""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.hmc_util import (
    IntegratorState,
    build_tree,
    euclidean_kinetic_energy,
    velocity_verlet,
)

from numpyro_ino.device import Workers, devices_for_chains
from numpyro_ino.inference.draws import with_tree_depth
from numpyro_ino.inference.modes import Mode, safe_spread
from numpyro_ino.inference.potential import BoundModel, Latents, Potential, energy_at
from numpyro_ino.inference.skew import Skew, State

# From the curvature at the mode NUTS needs about 7 steps. A limit of 31 bounds a bad run's time.
USUAL_STEPS, _TREE_DEPTH = 7, 5
DEEPEST_TREE = 10
FIRST_STEP_SIZE = 0.5
# After warm-up, parallel chains wait for each other only once in so many draws.
_DRAWS_AT_ONCE = 10


def run_chains(
    potential: Potential,
    mode: Mode,
    rng: np.random.Generator,
    track: Callable[[Iterable], Iterable],
    *,
    num_warmup: int,
    num_samples: int,
    num_chains: int,
    target_accept_prob: float,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Sample with the curvature at `mode` as the mass matrix, and one step size for all chains.

    The chains run in parallel: on a device each if there are enough, and otherwise in threads.

    Returns:
        The positions `(chains, draws, size)`, and ArviZ's statistics, each `(chains, draws)`.
    """
    devices = devices_for_chains(num_chains)
    apart = len(set(devices)) > 1
    offsets = safe_spread(potential, mode, rng) * rng.normal(size=(num_chains, potential.size))
    states = [state_at(potential, mode.position + mode.root @ offset) for offset in offsets]
    metric = Metric.of(mode.root, Skew.none(potential.size))

    gradients = USUAL_STEPS * num_chains * (num_warmup + num_samples)

    def advance(chain: int, step_size: float, momenta: Any, seeds: Any) -> list[dict]:
        results = []
        with jax.default_device(devices[chain]) if apart else contextlib.nullcontext():
            for momentum, seed in zip(momenta, seeds, strict=True):
                arguments = states[chain], momentum, step_size, seed, metric, _TREE_DEPTH
                states[chain], stats = potential.run(transition, *arguments, gradients=gradients)
                results.append(stats | {"position": states[chain].position})
        return results

    adaptation, history, done = DualAveraging(target_accept_prob), [], 0
    with Workers(num_chains) as pool:
        for iteration in track(range(total := num_warmup + num_samples)):
            if iteration < done:
                continue
            warming = iteration < num_warmup
            length = 1 if warming or not iteration else min(_DRAWS_AT_ONCE, total - iteration)
            step_sizes = [adaptation.current if warming else adaptation.average] * num_chains
            random = [
                (rng.normal(size=offsets.shape), rng.integers(2**31, size=num_chains))
                for _ in range(length)
            ]
            momenta, seeds = (np.stack(x, 1) for x in zip(*random, strict=True))
            each = pool.map if iteration else map  # the first one compiles
            results = list(each(advance, range(num_chains), step_sizes, momenta, seeds))
            done += length
            if warming:
                adaptation.update(np.mean([x["acceptance_rate"] for (x,) in results]))
            else:
                by_draw = zip(*results, strict=True)
                history += [jax.tree.map(lambda *x: np.stack(x), *draw) for draw in by_draw]
    statistics = jax.tree.map(lambda *x: np.stack(x, 1), *history)
    return statistics.pop("position"), with_tree_depth(statistics)


def state_at(potential: Potential, position: np.ndarray) -> State:
    energy, gradient = potential(position)
    return State(position, np.array(energy), gradient)


class Metric(NamedTuple):
    """The coordinates z in which NUTS moves with unit mass: position = skew(root · z)."""

    root: Any
    inverse: Any
    skew: Skew

    @classmethod
    def of(cls, root: np.ndarray, skew: Skew) -> "Metric":
        return cls(root, np.linalg.inv(root), skew)


class DualAveraging:
    """The step size's adaptation, with the constants of Hoffman and Gelman (2014)."""

    def __init__(self, target: float) -> None:
        self.current = self.average = FIRST_STEP_SIZE
        self._target, self._count, self._shortfall = target, 0, 0.0

    def update(self, accept_prob: float) -> None:
        self._count += 1
        self._shortfall += (self._target - accept_prob - self._shortfall) / (self._count + 10)
        self.current = 10 * FIRST_STEP_SIZE * math.exp(-20 * self._count**0.5 * self._shortfall)
        weight = self._count**-0.75
        self.average = self.average ** (1 - weight) * self.current**weight


def transition(
    state: State,
    momentum: Array,
    step_size: Array,
    seed: Array,
    metric: Metric,
    depth: Array,
    model: BoundModel,
    latents: Latents,
) -> tuple[State, dict[str, Array]]:
    """One draw of NUTS, with a standard normal `momentum` and a tree of at most this `depth`."""
    start = metric.skew.inverse.carry(state)

    def energy(offset: Array) -> Array:
        position, slope, _ = metric.skew(start.position + metric.root @ offset)
        return energy_at(position, model, latents) - jnp.log(slope).sum()

    tree = build_tree(
        velocity_verlet(energy, euclidean_kinetic_energy)[1],
        euclidean_kinetic_energy,
        IntegratorState(0 * momentum, momentum, start.energy, start.gradient @ metric.root),
        jnp.ones(latents.size),
        step_size,
        jax.random.key(seed),
        max_tree_depth=(depth, DEEPEST_TREE),
    )
    statistics = {
        "acceptance_rate": tree.sum_accept_probs / tree.num_proposals,
        "step_size": step_size,
        "diverging": tree.diverging,
        "energy": tree.z_proposal_energy,
        "n_steps": tree.num_proposals,
        "lp": -tree.z_proposal_pe,
    }
    position = start.position + metric.root @ tree.z_proposal
    end = State(position, tree.z_proposal_pe, tree.z_proposal_grad @ metric.inverse)
    return metric.skew.carry(end), statistics
