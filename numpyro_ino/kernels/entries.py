"""Single entries of the covariance between outputs, where the kernel allows them."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from numpyro_ino.grid import Grid
from numpyro_ino.kernels.activations import Nonlinearity
from numpyro_ino.kernels.base import Chain, Kernel, Sum
from numpyro_ino.kernels.convolutions import Convolution, LocalConv
from numpyro_ino.kernels.forms import Lags
from numpyro_ino.kernels.pairs import Diagonal, Matched, Pairs, Rectangle
from numpyro_ino.kernels.patches import Patches, Sites
from numpyro_ino.kernels.pointwise import Bias, Coordinates, Linear, Scale


def obstacles(kernel: Kernel) -> list[Kernel]:
    """The layers that rule out single entries: all spatial ones but convolutions of the inputs."""
    found = []

    def still_inputs(part: Kernel, inputs: bool) -> bool:
        if isinstance(part, Chain | Sum):
            incoming = inputs
            for member in part.parts:
                inputs = still_inputs(member, incoming if isinstance(part, Sum) else inputs)
            return inputs and isinstance(part, Chain)
        if isinstance(part, Coordinates):
            return True
        if isinstance(part, Linear | Scale):
            return inputs
        if not isinstance(part, Bias | Nonlinearity) and not (
            inputs and isinstance(part, Convolution | LocalConv)
        ):
            found.append(part)
        return False

    still_inputs(kernel, True)
    return found


class Entries:
    """The covariance among sites: flat indices into outputs of shape `(n, *grid.shape)`.

    Args:
        inputs: `(n, *grid.shape, channels)`.
    """

    def __init__(self, kernel: Kernel, inputs: Array, grid: Grid) -> None:
        self._kernel, self._grid, self._shape = kernel, grid, inputs.shape[:-1]
        self._functions = grid.extend(jnp.asarray(inputs))

    def between(self, rows: Array, columns: Array | None = None) -> Array:
        """`(rows, columns)`. By default the columns are the rows."""
        count = len(rows)
        signs, images = zip(*self._images(rows if columns is None else columns), strict=True)
        before = () if columns is None else (next(self._images(rows))[1],)
        pairs = Rectangle(slice(count), slice(count * len(before), None))
        values = self._evaluator(*before, *images)(pairs)
        values = jnp.broadcast_to(values, (count, len(signs) * len(images[0][0])))
        return sum(map(jnp.multiply, signs, jnp.split(values, len(signs), 1)), jnp.zeros(()))

    def variance(self, sites: Array) -> Array:
        count = len(sites)
        signs, images = zip(*self._images(sites), strict=True)
        evaluate = self._evaluator(*images)
        blocks = [slice(k * count, (k + 1) * count) for k in range(len(signs))]
        terms = (evaluate(Matched(blocks[0], block))[0] for block in blocks)
        return jnp.maximum(sum(map(jnp.multiply, signs, terms), jnp.zeros(count)), 0)

    def _images(self, sites: Array) -> Iterator[tuple[int, tuple[Array, ...]]]:
        """The sites on the torus, and then their mirror images in the walls, each with its sign."""
        function, *points = jnp.unravel_index(sites, self._shape)
        choices = [
            [(1, x % axis.circle_size)] + [(axis.parity, axis.mirror(x))] * axis.walled
            for axis, x in zip(self._grid.axes, points, strict=True)
        ]
        for choice in itertools.product(*choices):
            signs, index = zip(*choice, strict=True)
            yield math.prod(signs), (function, *index)

    def _evaluator(self, *groups: tuple[Array, ...]) -> Callable[[Pairs], Array]:
        index = tuple(map(jnp.concatenate, zip(*groups, strict=True)))
        own = Patches.of(Sites(self._grid.torus, self._functions, index), Diagonal(len(index[0])))
        step = self._kernel.bind(own)

        def evaluate(pairs: Pairs) -> Array:
            form = step(replace(own, pairs=pairs)).settled()
            assert isinstance(form, Lags)
            return form.values[(0,) * self._grid.ndim]

        return evaluate
