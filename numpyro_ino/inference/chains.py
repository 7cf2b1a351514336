"""NUTS on a `Potential`, as one compiled transition that serves every chain and every data set.

`numpyro.infer.MCMC` would compile dozens of small programs to initialise the model, and the
gradient twice more. This runs NumPyro's own tree building, from a mode that is already known.
"""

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

from numpyro_ino.inference.metric import Metric
from numpyro_ino.inference.potential import BoundModel, Latents, Potential, energy_at
from numpyro_ino.inference.skew import State

# About so many gradients tune and run two chains, on a typical posterior. A normal takes half.
USUAL_GRADIENTS = 5000
DEEPEST_TREE = 10


class Step(NamedTuple):
    """One draw, with its statistics under ArviZ's names."""

    state: State
    stats: dict[str, Any]


def take_step(
    potential: Potential,
    state: State,
    metric: Metric,
    step_size: float,
    rng: np.random.Generator,
    depth: int = DEEPEST_TREE,
) -> Step:
    """The draw that follows `state`."""
    momentum, seed = rng.normal(size=potential.size), rng.integers(2**31)
    arguments = state, momentum, float(step_size), seed, metric, depth
    return Step(*potential.run(_transition, *arguments, gradients=USUAL_GRADIENTS))


def state_at(potential: Potential, position: np.ndarray) -> State:
    energy, gradient = potential(position)
    return State(position, np.array(energy), gradient)


def stack(items: list) -> Any:
    """Records of one structure as a single one, with a new first axis."""
    return jax.tree.map(lambda *x: np.stack(x), *items)


def _transition(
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
    }
    position = start.position + metric.root @ tree.z_proposal
    end = State(position, tree.z_proposal_pe, tree.z_proposal_grad @ metric.inverse)
    end = metric.skew.carry(end)
    return end, statistics | {"lp": -end.energy}
