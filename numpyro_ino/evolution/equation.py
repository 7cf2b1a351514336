"""The equation du/dt = L u + N(u) that an `EvolutionNO` learns, and its integration."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.domains.grid import Grid
from numpyro_ino.evolution.filters import Filters, advection, position_waves
from numpyro_ino.evolution.waves import transport
from numpyro_ino.precision import array_module, to_numpy
from numpyro_ino.pytree import Pytree

Weights = dict[str, Any]

# A feature levels off at so many standard deviations, which keeps a step from blowing up.
_LIMIT = 4.0
# The exponential of a matrix is that of a part so many halvings smaller, squared again.
_HALVINGS = 10
# The first weights of the damping by k², |k|³ and k⁴: half its logarithm at the typical frequency.
_FIRST_DAMPING = -2.0, -4.0, -6.0


class Units(Pytree):
    """The data's sizes, in which the weights are all of about one.

    Attributes:
        centre, scale: `(channels + forcing + parameters,)`.
        walls: `(*grid.shape, channels)`, a smooth function with the values on Dirichlet walls,
            standardised. What differs from it is odd about those walls.
        frequency: The typical one, over the grid's lowest.
    """

    centre: Any
    scale: Any
    walls: Any
    frequency: Any

    def standardise(self, values: Any, first: int = 0) -> Any:
        """Channels or parameters, along the last axis, that start at the one numbered `first`."""
        own = slice(first, first + values.shape[-1])
        return (values - self.centre[own]) / self.scale[own]

    def restore(self, states: Any) -> Any:
        """The inverse of `standardise`, for states."""
        return self.centre[: states.shape[-1]] + self.scale[: states.shape[-1]] * states


@dataclass(frozen=True)
class Equation:
    """The form of the equation. Files hold its weights, so a given one must never change.

    L is a matrix between the channels at each frequency. N filters the state and the forcing into
    some features, multiplies sums of those in threes, and filters a few sums of the products.

    Attributes:
        channels, forcing, parameters: How many evolve, how many stay, and how many are scalars.
        positional: Whether it learns a function of position, as one more channel of forcing.
        steps: Those that a unit of time takes.
    """

    grid: Grid
    channels: int
    forcing: int
    parameters: int
    positional: bool
    steps: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """The numbers of features, of products, and of their sums."""
        read = self.channels + self.forcing
        return 4 + 2 * read, 6 + 2 * read, 2 + self.channels

    @property
    def work(self) -> float:
        """The operations of advancing one run by a unit of time."""
        (features, products, sums), size = self.widths, self.grid.torus.size
        transforms = features + sums + 2 * self.channels * any(self.grid.bounded_axes)
        at_each_point = 2.5 * math.log2(size) * transforms + 8 * features * products
        return 4 * self.steps * size * at_each_point

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of its weights. An axis of 1 + parameters makes a weight linear in those."""
        (features, products, sums), own, scalars = self.widths, self.channels, 1 + self.parameters
        count = Filters(*(len(x) for x in jax.eval_shape(partial(Filters.on, self.grid), 1.0)))
        shapes: dict[str, tuple[int, ...]] = {
            "features": (features, own + self.forcing + self.positional, count.general),
            "bias": (features, scalars),
            "factors": (3, products, features + 1),
            "sums": (sums, products),
            "rates": (own, sums, count.general),
            "damping": (own, count.damping, scalars),
            "linear": (own, count.linear, scalars),
        }
        if own > 1:
            shapes["coupling"] = own * (own - 1), count.coupling, scalars
        if self.positional:
            shapes["position"] = tuple(x.shape[1] for x in position_waves(self.grid))
        return shapes

    @property
    def size(self) -> int:
        """The number of its weights."""
        return sum(map(math.prod, self.shapes.values()))

    def ravel(self, weights: Weights) -> Any:
        """The weights as one vector."""
        return array_module(weights).concatenate([weights[name].ravel() for name in self.shapes])

    def unravel(self, vector: Any) -> Weights:
        """The inverse of `ravel`."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        parts = zip(self.shapes.items(), array_module(vector).split(vector, ends[:-1]), strict=True)
        return {name: part.reshape(shape) for (name, shape), part in parts}

    def draw(self, key: Array) -> Weights:
        """Weights with which the state only diffuses a little: N starts at zero."""
        (features, products, _), read = self.widths, self.shapes["features"][1]
        spread = {
            "features": 0.3 / read**0.5,
            "factors": 0.5 / features**0.5 * (np.arange(features + 1) < features),
            "sums": products**-0.5,
        }
        normals = self.unravel(to_numpy(jax.random.normal(key, (self.size,))))
        weights = {name: spread.get(name, 0) * x for name, x in normals.items()}
        damping = np.repeat(_FIRST_DAMPING, [self.grid.ndim, 1, 1])
        weights["damping"] += np.outer(damping, np.arange(1 + self.parameters) == 0)
        return weights

    def with_transport(self, weights: Weights, units: Units, before: Any, after: Any) -> Weights:
        """With the speeds in L that `transport` finds between these standardised states."""
        weights, period = jax.tree.map(np.array, weights), self.grid.torus.period
        axes = [k for k, axis in enumerate(self.grid.axes) if not axis.walled]
        for number, axis in enumerate(axes):
            if self.grid.boundary[axis] == "periodic":
                cells = np.arange(self.grid.axes[axis].cells)
                matrix = transport(before.take(cells, axis + 1), after.take(cells, axis + 1), axis)
                matrix *= units.frequency * period[axis] / max(period)
                weights["linear"][:, advection(number), 0] = np.diag(matrix)
                if self.channels > 1:
                    weights["coupling"][:, 2 + number, 0] = matrix[~np.eye(len(matrix), dtype=bool)]
        return weights

    def advance(
        self, weights: Weights, units: Units, inputs: Array, scalars: Array, time: float = 1.0
    ) -> Array:
        """One run's state after `time`, by Runge-Kutta steps of fourth order that apply L exactly.

        Args:
            inputs, scalars: Standardised: `(*grid.shape, channels + forcing)` and `(parameters,)`.

        Returns:
            `(*grid.shape, channels)`, standardised.
        """
        count = math.ceil(time * self.steps - 1e-9)
        dt, filters = time / max(count, 1), Filters.on(self.grid, units.frequency)
        scalars = jnp.concatenate([jnp.ones(1), scalars])
        state, forcing = jnp.split(jnp.moveaxis(inputs, -1, 0), [self.channels])
        walls = jnp.moveaxis(units.walls, -1, 0)
        half = self._half_step(weights, filters, scalars, dt)
        rate = self._rate(weights, filters, scalars, jnp.concatenate([walls, forcing]), dt)

        def step(spectrum: Array, _: None) -> tuple[Array, None]:
            middle, first = half(spectrum), half(rate(spectrum))
            second = rate(middle + first / 2)
            third = rate(middle + second / 2)
            last = rate(half(middle + third))
            return half(middle + first / 6 + (second + third) / 3) + last / 6, None

        end, _ = jax.lax.scan(step, self._spectrum(state - walls), length=count)
        return jnp.moveaxis(self._on_grid(end) + walls, 0, -1)

    def _half_step(self, weights: Weights, filters: Filters, scalars: Array, dt: float) -> Any:
        """The map exp(L dt / 2), with L split symmetrically into its diagonal and the rest."""
        diagonal = jnp.tensordot(weights["linear"] @ scalars, filters.linear, 1)
        diagonal -= jnp.tensordot(jnp.exp(2 * weights["damping"] @ scalars), filters.damping, 1)
        if self.channels == 1:
            return partial(jnp.multiply, jnp.exp(diagonal * dt / 2))
        places = np.eye(self.channels**2)[:, ~np.eye(self.channels, dtype=bool).ravel()]
        rest = jnp.tensordot(places @ (weights["coupling"] @ scalars), filters.coupling, 1)
        sides = jnp.exp(diagonal * dt / 4)
        matrix = sides[:, None] * _exponential(rest.reshape(-1, *sides.shape) * dt / 2) * sides
        return lambda spectrum: (matrix * spectrum).sum(1)

    def _rate(
        self, weights: Weights, filters: Filters, scalars: Array, fixed: Array, dt: float
    ) -> Any:
        """The map dt N between spectra. `fixed` has what to add to the state, then the forcing."""
        shape, axes = self.grid.torus.shape, tuple(range(1, self.grid.ndim + 1))
        if self.positional:
            field = weights["position"]
            for waves in position_waves(self.grid):
                field = jnp.tensordot(field, waves, (0, 1))
            fixed = jnp.concatenate([fixed, field[None]])
        reading = jnp.tensordot(weights["features"], filters.general, 1)
        writing = jnp.tensordot(weights["rates"], filters.general, 1) * dt
        constant = (reading * self._spectrum(fixed, mirrored=True)).sum(1)
        constant = constant.at[:, *[0] * len(shape)].add(weights["bias"] @ scalars * np.prod(shape))
        reading = reading[:, : self.channels]

        # Computing this again for a derivative is quicker than storing its parts.
        @partial(jax.checkpoint, prevent_cse=False)
        def rate(spectrum: Array) -> Array:
            features = jnp.fft.irfftn((reading * spectrum).sum(1) + constant, shape, axes)
            features = features.reshape(len(features), -1)
            features *= jax.lax.rsqrt(1 + (features / _LIMIT) ** 2)
            a, b, c = weights["factors"] @ jnp.concatenate([features, jnp.ones_like(features[:1])])
            sums = (weights["sums"] @ (a * b * (1 + c))).reshape(-1, *shape)
            change = (writing * jnp.fft.rfftn(sums, axes=axes)).sum(1)
            periodic = set(self.grid.boundary) == {"periodic"}
            return change if periodic else self._spectrum(self._on_grid(change))

        return rate

    def _spectrum(self, values: Array, mirrored: bool = False) -> Array:
        """Of `(channels, *grid.shape)`, continued as the boundary says, or evenly if `mirrored`."""
        for position, axis in enumerate(self.grid.axes, start=1):
            values = axis.extend(values, position, 1 if mirrored else axis.parity)
        return jnp.fft.rfftn(values, axes=tuple(range(1, values.ndim)))

    def _on_grid(self, spectrum: Array) -> Array:
        values = jnp.fft.irfftn(spectrum, self.grid.torus.shape, tuple(range(1, spectrum.ndim)))
        for position, axis in enumerate(self.grid.axes, start=1):
            if axis.size > axis.circle_size:  # its last point repeats the first
                values = jnp.take(values, np.arange(axis.size) % axis.circle_size, position)
            values = jax.lax.slice_in_dim(values, 0, axis.size, axis=position)
        return values


def _exponential(matrices: Array) -> Array:
    """Of `(c, c, ...)`. It squares exp − 1, which keeps its digits in single precision."""

    def times(first: Array, second: Array) -> Array:
        return (first[:, :, None] * second).sum(1)

    small = matrices / 2**_HALVINGS
    change = small + times(small, small / 2 + times(small, small) / 6)
    change, _ = jax.lax.scan(lambda x, _: (2 * x + times(x, x), None), change, length=_HALVINGS)
    return change + np.eye(len(small)).reshape(*small.shape[:2], *[1] * (small.ndim - 2))
