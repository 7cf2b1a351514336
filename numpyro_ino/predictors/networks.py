"""The trained networks that files of format 2 may hold as a first stage."""

import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.checks import as_channels
from numpyro_ino.domains.action import averaged
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.symmetry import Group, Symmetry
from numpyro_ino.finite import FiniteNO
from numpyro_ino.kernels import Activation, Bias, Coordinates, FourierConv, Kernel, Linear
from numpyro_ino.kernels.twins import FourierFilter, Twin
from numpyro_ino.precision import array_module, to_numpy
from numpyro_ino.preprocessing.scaling import Scaling
from numpyro_ino.pytree import Pytree

# A prediction passes this many points through a network at a time, which keeps them in the cache.
_POINTS_AT_ONCE = 4096


class MultiscaleFilter(Twin):
    """Mix the channels, give each its own sum of the `gaussian_filters`, and mix them again.

    Attributes:
        before, after: `(width, width)`.
        gains: `(width, filters)`.
    """

    before: Array
    gains: Array
    after: Array

    @classmethod
    def draw(cls, shape: tuple[int, ...], width: int, key: Array) -> "MultiscaleFilter":
        fan_ins = width, len(gaussian_filters(shape)), width
        keys = jax.random.split(key, len(fan_ins))
        pairs = zip(keys, fan_ins, strict=True)
        return cls(*(jax.random.normal(k, (width, n)) / math.sqrt(n) for k, n in pairs))

    def __call__(self, values: Array) -> Array:
        shape, axes = values.shape[1:-1], range(2, values.ndim)
        spectrum = jnp.fft.rfftn(jnp.moveaxis(values @ self.before, -1, 1), axes=axes)
        response = jnp.tensordot(self.gains, gaussian_filters(shape).astype(spectrum.dtype), 1)
        filtered = jnp.fft.irfftn(spectrum * response, shape, axes=axes)
        return jnp.moveaxis(filtered, 1, -1) @ self.after


def gaussian_filters(shape: tuple[int, ...]) -> np.ndarray:
    """The real FFTs of Gaussians and their first two derivatives, each with a largest gain of 1.

    Their widths double from half a cell to an eighth of the longest axis.
    """
    frequencies = [*map(np.fft.fftfreq, shape[:-1]), np.fft.rfftfreq(shape[-1])]
    waves = 2 * np.pi * np.stack(np.meshgrid(*frequencies, indexing="ij"), -1)
    widths = 0.5 * 2 ** np.arange(max(1, int(math.log2(max(shape))) - 1))
    orders = [x for x in itertools.product(range(3), repeat=len(shape)) if sum(x) <= 2]
    filters = [
        np.prod((1j * waves) ** np.array(order) * np.exp(-((width * waves) ** 2) / 2), -1)
        for width, order in itertools.product(widths, orders)
    ]
    return np.stack([x / (np.abs(x).max() or 1) for x in filters])


@dataclass(frozen=True)
class Architecture:
    """A `FiniteNO` whose convolutions are `MultiscaleFilter`s.

    Files hold its weights in the order of its leaves, so a given architecture must never change.

    Attributes:
        depth: The number of convolutions.
        positional: Whether it reads the coordinates too.
    """

    grid: Grid
    in_channels: int
    out_channels: int
    width: int
    depth: int
    positional: bool

    def draw(self, key: Array) -> FiniteNO:
        """An untrained operator."""
        key, *keys = jax.random.split(key, 1 + self.depth)
        channels: Any = {"in_channels": self.in_channels, "out_channels": self.out_channels}
        operator = FiniteNO(self._kernel(), self.grid, self.width, key=key, **channels)
        filters = [MultiscaleFilter.draw(self.grid.torus.shape, self.width, k) for k in keys]
        return eqx.tree_at(_convolutions, operator, filters)

    def with_weights(self, weights: tuple[Array, ...]) -> FiniteNO:
        """The operator with these leaves."""
        shapes = jax.eval_shape(self.draw, jax.random.key(0))
        return jax.tree.unflatten(jax.tree.structure(shapes), weights)

    def _kernel(self) -> Kernel:
        # The tanh form of the GELU is the faster one.
        affine, gelu = Linear() + Bias(0.1), Activation(jax.nn.gelu)
        kernel = affine + (Coordinates() >> Linear(0.1)) if self.positional else affine
        for _ in range(self.depth):
            kernel = kernel >> FourierConv(0) + Linear(1.5) + Bias(0.1) >> gelu
        return kernel >> affine >> gelu >> affine


class Networks(Pytree):
    """The mean of some trained operators, and over the `symmetries`.

    Attributes:
        weights: The operators' leaves, each with a first axis over the operators.
        scaling: The units in which they were trained.
    """

    weights: tuple[Any, ...]
    scaling: Scaling
    architecture: Architecture = eqx.field(static=True)
    symmetries: tuple[Symmetry, ...] = eqx.field(static=True)

    def predict(self, functions: Any, scalars: Any) -> tuple[Any, None]:
        """The outputs for runs on the training grid, with no spread."""
        group, grid = Group(self.symmetries), self.architecture.grid
        if scalars is not None:
            scalars = array_module(scalars).tile(scalars, (group.order, 1))

        def outputs_of(images: Any) -> Any:
            inputs = as_channels(*self.scaling.standard_inputs(images, scalars), grid)
            outputs = _mean_output(self.weights, inputs, self.architecture)
            return self.scaling.outputs.restore(to_numpy(outputs))

        return averaged(outputs_of, group, grid, functions), None


@partial(jax.jit, static_argnums=2)
def _mean_output(weights: tuple[Array, ...], inputs: Array, architecture: Architecture) -> Array:
    batch = max(1, _POINTS_AT_ONCE // architecture.grid.torus.size)

    def output(leaves: tuple[Array, ...]) -> Array:
        operator = architecture.with_weights(tuple(x.astype(inputs.dtype) for x in leaves))
        return jax.lax.map(lambda one: operator(one[None])[0], inputs, batch_size=batch)

    return jax.lax.map(output, weights).mean(0)


def _convolutions(operator: FiniteNO) -> list[FourierFilter]:
    parts = jax.tree.leaves(operator, is_leaf=lambda x: isinstance(x, FourierFilter))
    return [x for x in parts if isinstance(x, FourierFilter)]
