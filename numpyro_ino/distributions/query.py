"""A request for predictions, answered in bounded memory: by chunk, by draw and by tile."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.checks import as_floats, as_inputs, check_channels, is_concrete
from numpyro_ino.distributions.arguments import as_loc, as_noise, require_own
from numpyro_ino.distributions.ensemble import Ensemble, all_regular
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.process import Process, singular_error
from numpyro_ino.distributions.stacks import map_groups, map_in_turn, merge_groups
from numpyro_ino.grid import Grid
from numpyro_ino.grid.resampling import check_same_domain, resample
from numpyro_ino.kernels.gram import tile_entries
from numpyro_ino.memory import at_once, require_memory, split_evenly
from numpyro_ino.solvers import Factor
from numpyro_ino.solvers.covariances import varies_in_space

# A chunk of functions holds its results for all draws at once, up to this many values.
_CHUNK_ENTRIES = 2**24
_BYTES_PER_ENTRY = 48
# A triangular solve wants this many functions at a time, even if they overflow the cache.
_LEAST_TILE = 32

# Called as task(gaussian, the draw's number, arrays by function, shared arrays).
Task = Callable[[Gaussian, Array, Any, Any], Any]


class Query(eqx.Module):
    """New inputs, and the draws that predict their outputs.

    Attributes:
        inputs: `(count, *grid.shape, channels)`.
        loc, noise: With the axes of the new outputs, or None for each draw's own.
        finish: A pytree that maps each `Gaussian` to the user's units.
        grid: That of the outputs; `input_grid` is that of the inputs.
        single: Whether users see one function, without a batch axis.
    """

    ensemble: Ensemble
    inputs: Array
    loc: Array | None
    noise: Array | None
    finish: Callable[[Gaussian], Gaussian] | None
    grid: Grid = eqx.field(static=True)
    input_grid: Grid = eqx.field(static=True)
    single: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        ensemble: Ensemble,
        inputs: Any,
        grid: Grid | None,
        loc: Any,
        noise: Any,
        include_noise: bool,
        input_grid: Grid | None = None,
    ) -> "Query":
        """Check the arguments of `predict`."""
        process = ensemble.outline
        grid = process.grid if grid is None else grid
        check_same_domain(process.grid, grid)
        input_grid = input_grid or grid
        inputs, single = as_batch(inputs, input_grid)
        check_channels("inputs", inputs.shape[-1], process.inputs.shape[-1])
        shape = (len(inputs), *grid.shape) + (
            (process.out_channels,) if process.out_channels else ()
        )
        noise = noise if include_noise else 0
        require_own("loc", loc, process.loc, "predict")
        require_own("noise", noise, process.noise, "predict")
        return cls(
            ensemble.refined(process.solver.refinement(process.grid, input_grid, grid)),
            inputs,
            None if loc is None else as_loc(loc, shape, grid),
            None if noise is None else as_noise(noise, shape, grid),
            None,
            grid,
            input_grid,
            single,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the outputs, with every axis."""
        return (self.inputs.shape[0], *self.grid.shape, self.ensemble.outputs.shape[-1])

    def chunks(
        self,
        task: Task,
        *,
        joint: bool,
        width: int,
        by_function: Any = None,
        shared: Any = None,
        draws: Array | None = None,
    ) -> Iterator[Any]:
        """Yield `task`'s results, `(draws, functions, ...)`, for one chunk of functions at a time.

        Args:
            joint: Whether the task needs covariances between points.
            width: How many arrays of the outputs' size the task takes.
        """
        draws = jnp.arange(len(self.ensemble)) if draws is None else draws
        process, count, size = self.ensemble.outline, self.shape[0], math.prod(self.shape[1:])
        entries = process.solver.entries_per_prediction(
            process.gram, self.grid, process.missing, joint
        )
        entries = max(process.channel_groups * entries, width * size)
        if joint and self.noise is not None and varies_in_space(self.noise.shape[:-1]):
            entries = max(entries, size * self.grid.size)  # it takes each channel's whole matrix
        require_memory(
            _BYTES_PER_ENTRY * entries,
            f"Predicting one function of {self.grid.size} points" + " jointly" * joint,
            "Predict on the training grid or a coarser one, or ask for fewer samples at a time."
            + " The mean, std and interval need no covariance between points." * joint,
        )
        room = at_once(_CHUNK_ENTRIES, _BYTES_PER_ENTRY)
        most = max(tile_entries() // entries, min(_LEAST_TILE, room // entries))
        _, chunk = split_evenly(count, room // (len(draws) * width * size))
        tiles, tile = split_evenly(chunk, most)

        def own(values: Array | None) -> Array | None:
            return values if values is not None and len(values) > 1 else None

        varying = (self.inputs, own(self.loc), own(self.noise), by_function)
        common = replace(
            self, inputs=self.inputs[:1], loc=_first(self.loc), noise=_first(self.noise)
        )
        for start in range(0, count, chunk):
            index = np.minimum(start + np.arange(tiles * tile), count - 1).reshape(tiles, tile)
            part = jax.tree.map(lambda x, index=index: x[index], varying)
            results, regular = _sweep(task, joint, common, draws, part, shared)
            if is_concrete(regular) and not np.all(regular):
                raise singular_error(self.ensemble.processes)
            kept = min(chunk, count - start)
            yield jax.tree.map(lambda x, kept=kept: x[:, :kept], results)

    def marginals(self) -> Iterator[tuple[Array, Array]]:
        """Each draw's means and variances, by chunk."""
        return self.chunks(_marginals, joint=False, width=2)

    def gaussian(self, process: Process, factors: Factor, joint: bool) -> Gaussian:
        """One draw's prediction for all of `inputs`."""

        def on_grid(given: Array | None, own: Array) -> Array:
            return resample(own, process.grid, self.grid) if given is None else given

        def predict(factor: Factor) -> tuple:
            return factor.predict(process.gram, self.inputs, self.input_grid, self.grid, joint)

        mean, variance, covariance = map_groups(predict, factors)
        gaussian = Gaussian(
            self.grid,
            merge_groups(mean) + on_grid(self.loc, process.loc),
            jnp.moveaxis(variance, 0, -1),
            on_grid(self.noise, process.noise) ** 2,
            jnp.ones((1,) * len(self.shape)),
            covariance,
        )
        return gaussian if self.finish is None else self.finish(gaussian)


def as_batch(inputs: Any, grid: Grid) -> tuple[Array, bool]:
    """New inputs with all their axes, and whether they came as a single function."""
    inputs = as_floats("inputs", inputs)
    batch = inputs.shape[1 : grid.ndim + 1] == grid.shape
    single = inputs.shape == grid.shape or (not batch and inputs.shape[:-1] == grid.shape)
    return as_inputs("inputs", inputs[None] if single else inputs, grid), single


def _marginals(gaussian: Gaussian, *_: Any) -> tuple[Array, Array]:
    return gaussian.mean, gaussian.variance


def _first(values: Array | None) -> Array | None:
    return None if values is None else values[:1]


@partial(jax.jit, static_argnums=(0, 1))
def _sweep(task: Task, joint: bool, query: Query, draws: Array, tiles: tuple, shared: Any) -> tuple:
    def one_draw(draw: Array) -> tuple:
        process, factors = query.ensemble.member(draw)

        def one_tile(tile: tuple) -> Any:
            inputs, loc, noise, by_function = tile
            loc, noise = (
                (query.loc if loc is None else loc),
                (query.noise if noise is None else noise),
            )
            gaussian = replace(query, inputs=inputs, loc=loc, noise=noise).gaussian(
                process, factors, joint
            )
            return task(gaussian, draw, by_function, shared)

        results = map_in_turn(one_tile, tiles)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results), all_regular(factors)

    return map_in_turn(one_draw, draws)
