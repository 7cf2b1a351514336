"""Standardised runs, and the compiled programs that give an equation's errors on them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.evolution.equation import Equation, Units
from numpyro_ino.pytree import Pytree
from numpyro_ino.workers import raise_if_stopped

# A program works on about so many values at once, which keeps them in the cache.
_VALUES_AT_ONCE = 2048
# An error is relative to its run's size, but to no less than this share of the outputs' spread.
_SMALL = 0.3


class Runs(Pytree):
    """Each array has a first axis of runs.

    Attributes:
        importance: The factor on each error, such that a run's norm is its relative error. It
            is 0 at gaps.
    """

    inputs: Any
    scalars: Any
    outputs: Any
    importance: Any

    @classmethod
    def of(cls, units: Units, inputs: Any, scalars: Any, outputs: Any, counted: Any) -> "Runs":
        """From complete runs in the user's units, of whose `outputs` some are `counted`."""
        outputs, axes = units.standardise(outputs), tuple(range(1, outputs.ndim))
        spread = np.sqrt(outputs.var(0).reshape(-1, outputs.shape[-1]).mean(0))
        importance = counted / np.sqrt(np.maximum(counted.sum(axes, keepdims=True), 1))
        scalars = units.standardise(scalars, inputs.shape[-1])
        importance /= np.where(spread > 1e-9, spread, 1)
        centred = (outputs - outputs.mean((0, *axes[:-1]))) * importance
        importance /= np.sqrt(_SMALL**2 + np.sum(centred**2, axes, keepdims=True))
        return cls(units.standardise(inputs), scalars, outputs, importance)

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: Any) -> "Runs":
        return jax.tree.map(lambda x: x[rows], self)


@dataclass(frozen=True)
class Objective:
    """Functions of the weights as one vector. They run in single precision, in half the time."""

    equation: Equation
    units: Units

    def errors(self, position: np.ndarray, runs: Runs) -> np.ndarray:
        """Each run's relative error."""
        return self._call(_errors, position, runs)

    def linearised(self, position: np.ndarray, runs: Runs, probes: np.ndarray) -> tuple[Any, Any]:
        """`errors`; and `(runs, 1 + k, weights)`: their gradients, then k rows of a sketch.

        Args:
            probes: `(runs, k, *one output's shape)` random signs. Over those, the mean outer
                product of a sketch's rows is the run's Gauss-Newton matrix.
        """
        return self._call(_linearised, position, runs, probes)

    def _call(self, program: Any, *arguments: Any) -> Any:
        raise_if_stopped()
        with jax.enable_x64(False):
            single = jax.tree.map(lambda x: np.asarray(x, np.float32), (self.units, *arguments))
            return jax.tree.map(lambda x: np.array(x, float), program(self.equation, *single))


def at_once(equation: Equation) -> int:
    """How many runs a program advances together."""
    return int(np.clip(_VALUES_AT_ONCE // (equation.grid.torus.size * equation.channels), 1, 16))


def for_each_run(equation: Equation, fn: Any, *arrays: Any) -> Any:
    """`vmap(fn)(*arrays)`, a few runs at a time."""
    size = at_once(equation)
    return jax.lax.map(lambda x: fn(*x), arrays, batch_size=size if size > 1 else None)


def _residuals(equation: Equation, units: Units, run: Runs, position: Array) -> Array:
    predicted = equation.advance(equation.unravel(position), units, run.inputs, run.scalars)
    return ((predicted - run.outputs) * run.importance).ravel()


@partial(jax.jit, static_argnums=0)
def _errors(equation: Equation, units: Units, position: Array, runs: Runs) -> Array:
    def one(run: Runs) -> Array:
        return jnp.linalg.norm(_residuals(equation, units, run, position))

    return for_each_run(equation, one, runs)


@partial(jax.jit, static_argnums=0)
def _linearised(
    equation: Equation, units: Units, position: Array, runs: Runs, probes: Array
) -> tuple[Array, Array]:
    def one(run: Runs, probes: Array) -> tuple[Array, Array]:
        residuals, pull_back = jax.vjp(partial(_residuals, equation, units, run), position)
        error = jnp.linalg.norm(residuals) + 1e-20
        directions = residuals[None] / error, probes.reshape(len(probes), -1) / jnp.sqrt(error)
        return error, jax.vmap(pull_back)(jnp.concatenate(directions))[0]

    return for_each_run(equation, one, runs, probes)
