"""`EvolutionNO`: a finite operator that repeats one small step."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from numbers import Real
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_ino import checks
from numpyro_ino.compiling import is_tracing
from numpyro_ino.domains.action import Action, averaged
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.symmetry import Group, Symmetry
from numpyro_ino.evolution.equation import Equation, Units, Weights
from numpyro_ino.evolution.runs import Objective, Runs, at_once, for_each_run
from numpyro_ino.evolution.training import ROUNDS, train
from numpyro_ino.evolution.units import plain_units, units_of
from numpyro_ino.precision import array_module, is_concrete, to_numpy
from numpyro_ino.preprocessing.gaps import completed
from numpyro_ino.preprocessing.training_data import images
from numpyro_ino.progress import Progress

# The default number of steps in a unit of time.
STEPS = 8


class EvolutionNO(eqx.Module):
    """Learns the right-hand side of an evolution equation, and integrates it.

    The equation is du/dt = L u + N(u). L is any filter, and N a filtered cubic polynomial in some
    filtered features that level off. Each filter is a short sum, so there are only some hundreds
    of weights. The time between an input and its output is the unit of time.

    Args:
        grid: Of one to three axes, with any boundaries.
        channels: How many channels evolve. These are the outputs.
        key: A JAX random key. Until `fit`, the state only diffuses a little.
        forcing: How many further channels of the inputs stay as they are, such as a source or a
            coefficient.
        state: The index of the first channel that evolves.
        parameters: How many scalars the equation depends on.
        symmetries: Those that it obeys, exactly: it is averaged over their group.
        positional: Whether it also learns a function of position, such as a forcing that is the
            same in all runs. By default it does between walls.
        steps: How many it takes in a unit of time, each a Runge-Kutta step of fourth order.

    Examples:
        >>> import numpyro_ino as ino
        >>> f, u, grid = ino.datasets.burgers(24, points=32)
        >>> operator = EvolutionNO(grid, 1, key=jax.random.key(0))
        >>> operator = operator.fit(f[:20], u[:20])  # doctest: +SKIP
        >>> operator(f[20:], time=2.0).shape
        (4, 32)
    """

    weights: Weights
    units: Units
    equation: Equation = eqx.field(static=True)
    state: int = eqx.field(static=True)
    symmetries: tuple[Symmetry, ...] = eqx.field(static=True)

    def __init__(
        self,
        grid: Grid,
        channels: int = 1,
        *,
        key: Array,
        forcing: int = 0,
        state: int = 0,
        parameters: int = 0,
        symmetries: Sequence[Symmetry] = (),
        positional: bool | None = None,
        steps: int = STEPS,
    ) -> None:
        if not isinstance(grid, Grid) or not 1 <= grid.ndim <= 3:
            raise ValueError(f"EvolutionNO needs a Grid of one to three axes, not {grid}.")
        checks.check_key(key)
        self.equation = Equation(
            grid,
            checks.check_count("channels", channels),
            checks.check_count("forcing", forcing, 0),
            checks.check_count("parameters", parameters, 0),
            any(grid.bounded_axes) if positional is None else bool(positional),
            checks.check_count("steps", steps),
        )
        self.state = checks.check_count("state", state, 0)
        if state > forcing:
            raise ValueError(f"state={state} needs as many channels before it. Raise forcing.")
        group = Group((symmetries,) if isinstance(symmetries, Symmetry) else tuple(symmetries))
        Action.on(grid).check(group)
        group.check_channels("inputs", channels + forcing)
        group.check_channels("outputs", channels)
        self.symmetries = group.symmetries
        self.weights, self.units = self.equation.draw(key), plain_units(self.equation)

    @property
    def grid(self) -> Grid:
        return self.equation.grid

    def __call__(
        self,
        inputs: ArrayLike,
        time: float = 1.0,
        *,
        parameters: ArrayLike | None = None,
        grid: Grid | None = None,
    ) -> Array:
        """The states after `time`, `(n, *grid.shape[, channels])`.

        Args:
            inputs: `(n, *grid.shape[, channels + forcing])`, or one such function.
            parameters: `(n, parameters)`.
            grid: That of the inputs and the outputs, if it has another resolution. The steps are
                taken on the operator's own, whose aliasing they have learnt.
        """
        if not (isinstance(time, Real) and 0 <= float(time) < np.inf):
            raise ValueError(
                f"time must be a finite number, at least 0 and not traced, not {time!r}. For "
                "several times, call the operator for each."
            )
        self.grid.check_same_domain(grid := grid or self.grid)
        values, read = checks.as_floats("inputs", inputs), self._read
        batch = read == 1 and values.shape[1:] == grid.shape
        single = not batch and values.shape in (grid.shape, (*grid.shape, read))
        values = values[None] if single else values
        functions, scalars = self._checked(values, parameters, grid)
        outputs = self.mean(grid.interpolate(functions, self.grid), scalars, float(time))
        outputs = self.grid.interpolate(outputs, grid)
        bare = self.equation.channels == 1 and (read > 1 or values.ndim == grid.ndim + 1)
        outputs = outputs[..., 0] if bare else outputs
        return jax.device_put(outputs[0] if single else outputs)

    def fit(
        self,
        inputs: ArrayLike,
        outputs: ArrayLike,
        *,
        parameters: ArrayLike | None = None,
        rounds: int = ROUNDS,
        seed: int = 0,
        progress: bool = True,
    ) -> "EvolutionNO":
        """An operator that has been trained from this one's weights, in the data's own units.

        Args:
            inputs, parameters: As for a call.
            outputs: The states a unit of time later. NaN marks a missing value.
            rounds: How long to train. Twice as many take twice the time, and err somewhat less.
        """
        functions, scalars = self._checked(inputs, parameters, self.grid)
        values, observed = checks.as_outputs(outputs, self.grid)
        checks.check_counts(len(functions), len(values))
        checks.check_channels("outputs", values.shape[-1], self.equation.channels)
        counted, axes = observed & self.grid.free[..., None], tuple(range(values.ndim - 1))
        if not counted.any(axes).all():
            raise ValueError("A channel of outputs is all NaN. Give it values, or leave it out.")
        values = completed(values, observed, self.grid)
        functions = images(functions, self.grid, self.symmetries, "inputs")
        values = images(values, self.grid, self.symmetries, "outputs")
        counted = images(1.0 * counted, self.grid, self.symmetries, "outputs") != 0
        scalars = np.tile(scalars, (Group(self.symmetries).order, 1))
        rounds, seed = checks.check_count("rounds", rounds), checks.check_count("seed", seed, 0)
        each = self.training(functions, scalars, values, counted, rounds, seed)
        return deque(Progress(progress).tracker("Learning the step, by rounds")(each), 1)[0]

    def training(
        self, functions: Any, scalars: Any, outputs: Any, counted: Any, rounds: int, seed: int
    ) -> Iterator["EvolutionNO"]:
        """The operator after each round, for runs with all their axes."""
        functions, equation = np.roll(functions, -self.state, -1), self.equation
        weights, units = to_numpy((self.weights, self.units))
        if untrained := not np.any(weights["rates"]):
            units = units_of(self.grid, functions, scalars, outputs)
        runs, starts = Runs.of(units, functions, scalars, outputs, counted), [weights]
        if untrained:
            states = runs.inputs[..., : equation.channels], runs.outputs
            other = equation.draw(jax.random.fold_in(jax.random.key(seed), 1))
            starts.append(equation.with_transport(other, units, *states))
        positions = [np.array(equation.ravel(x), float) for x in starts]
        for position, _ in train(Objective(equation, units), runs, positions, rounds, seed):
            yield self.with_weights(equation.unravel(position), units)

    def with_weights(self, weights: Weights, units: Units) -> "EvolutionNO":
        """The same form and symmetries, with the leaves of another operator."""
        return eqx.tree_at(lambda x: (x.weights, x.units), self, (weights, units))

    def mean(self, functions: Any, scalars: Any, time: float = 1.0) -> Any:
        """A call's result for checked inputs on its own grid, all with an axis of channels."""
        group = Group(self.symmetries)
        scalars = np.zeros((len(functions), 0)) if scalars is None else scalars
        scalars = array_module(scalars).tile(scalars, (group.order, 1))
        advance = partial(_advance, self.equation, time, self.weights, self.units)

        def of_images(moved: Any) -> Any:
            moved = array_module(moved).roll(moved, -self.state, -1)
            if is_tracing():
                return advance(moved, scalars)
            # Batches of one size share a program.
            size = 4 * at_once(self.equation)
            rows = np.resize(np.arange(len(moved)), (-(-len(moved) // size), size))
            return np.concatenate([advance(moved[k], scalars[k]) for k in rows])[: len(moved)]

        outputs = averaged(of_images, group, self.grid, to_numpy(functions))
        if is_concrete(outputs) and not np.isfinite(outputs).all():
            raise FloatingPointError(
                "The learnt equation overflowed from these inputs. Take a shorter time, or train "
                "it on states like them."
            )
        return outputs

    @property
    def _read(self) -> int:
        return self.equation.channels + self.equation.forcing

    def _checked(self, inputs: Any, parameters: Any, grid: Grid) -> tuple[Any, Any]:
        functions, width = checks.as_inputs("inputs", inputs, grid), self.equation.parameters
        hint = " Build the operator with forcing= for those that do not evolve."
        checks.check_channels("inputs", functions.shape[-1], self._read, hint)
        if (parameters is None) == bool(width):
            raise ValueError(
                f"The operator was built with parameters={width}. Pass that many for each input."
            )
        if not width:
            return functions, np.zeros((len(functions), 0))
        return functions, checks.as_parameters(parameters, len(functions), width)[0]


@partial(jax.jit, static_argnums=(0, 1))
def _advance(
    equation: Equation, time: float, weights: Weights, units: Units, inputs: Array, scalars: Array
) -> Array:
    units = jax.lax.stop_gradient(units)
    standard = units.standardise(inputs), units.standardise(scalars, inputs.shape[-1])
    one = partial(equation.advance, weights, units, time=time)
    return units.restore(for_each_run(equation, one, *standard))
