"""A request for predictions, answered in bounded memory: by chunk, by draw and by tile."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.checks import as_channels, as_floats, as_inputs, check_channels, transposed_hint
from numpyro_ino.compiling import Program, is_tracing
from numpyro_ino.covariance.operator import ENTRY_WORK, CovarianceOperator
from numpyro_ino.covariance.tiles import tile_size
from numpyro_ino.distributions.arguments import as_loc, as_noise, for_each_draw, require_own
from numpyro_ino.distributions.ensemble import Ensemble, all_positive_definite
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.process import Process, singular_error
from numpyro_ino.distributions.stacks import map_in_turn, merge_channel_sets
from numpyro_ino.distributions.transforms import Affine, Transform
from numpyro_ino.domains.base import Domain
from numpyro_ino.memory import at_once, require_memory, split_evenly
from numpyro_ino.precision import array_module, is_concrete, to_numpy
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers import Factor
from numpyro_ino.solvers.predictive import varies_in_space

# A chunk of functions holds its results for all draws at once, up to this many values.
_CHUNK_ENTRIES = 2**24
_BYTES_PER_ENTRY = 48
# A triangular solve wants this many functions at a time, even if they overflow the cache.
_LEAST_TILE = 32
# A tile is padded with up to this many functions, as long as they take less than this work.
_MOST_PADDING, _PADDING_WORK = 64, 2e9

# The fields of a query that may differ by function.
_BY_FUNCTION = "inputs", "loc", "noise", "noise_gain", "units", "widening", "columns"

# Called as task(gaussian, transform, the draw's number, arrays by function, shared arrays).
Task = Callable[[Gaussian, Transform, Array, Any, Any], Any]


class Interpolation(Protocol):
    """A pytree that moves a prediction from the training nodes, `source`, to other points."""

    @property
    def source(self) -> Domain: ...

    def __call__(self, gaussian: Gaussian, noise: Array | None, shape: Gaussian | None) -> Gaussian:
        """Given the variance of any `noise` there, and for a joint one the process's `shape`."""


class Query(Pytree):
    """New inputs, and the draws that predict their outputs.

    Attributes:
        inputs: `(count, *input_domain.shape, channels)`.
        loc, noise: `(count, draws, *domain.shape, channels)`, in which any axis may have length 1;
            or None for each draw's own from training.
        domain: That of the outputs; `input_domain` is that of the inputs.
        single: Whether users see one function, without a batch axis.
        noise_gain: A factor on the trained noise's variance, `(count, 1, ..., channels)`.
        units: Maps the process's values to those before `transform`. It may differ by function.
        adjust: A pytree that then changes each `Gaussian`'s variance, as calibration does.
        widening: Its second argument, `(count, 1, ...)`: a factor on the operator's variance.
        columns: Each function's `Gaussian.columns`, which follow those two.
        interpolation: If given, those three act on the training nodes, and it moves the result to
            `domain`. `noise` is then in the units of that result.
        transform: What maps the Gaussian values on `domain` to the outputs.
        weight: Its share of a mixture.
    """

    ensemble: Ensemble
    inputs: Array
    loc: Array | None
    noise: Array | None
    domain: Domain = eqx.field(static=True)
    input_domain: Domain = eqx.field(static=True)
    include_residual: bool = eqx.field(static=True, default=True)
    single: bool = eqx.field(static=True, default=False)
    noise_gain: Array | None = None
    units: Affine | None = None
    adjust: Callable[[Gaussian, Any], Gaussian] | None = None
    widening: Array | None = None
    columns: Array | None = None
    interpolation: Interpolation | None = None
    transform: Transform = Transform()
    weight: float = eqx.field(static=True, default=1.0)

    @classmethod
    def of(
        cls,
        ensemble: Ensemble,
        inputs: Array,
        input_domain: Domain,
        domain: Domain | None,
        loc: Any,
        noise: Any,
        include_noise: bool,
        inside: Any = None,
        interpolation: Interpolation | None = None,
    ) -> "Query":
        """Check the arguments of `predict`, for `inputs` that have all their axes.

        `noise` may be NaN at the nodes that are not `inside`.
        """
        process = ensemble.abstract_process
        domain = process.domain if domain is None else domain
        process.domain.check_same_domain(domain)
        check_channels("inputs", inputs.shape[-1], process.inputs.shape[-1])
        channels = (process.out_channels,) if process.out_channels else ()
        shape = (len(inputs), *domain.shape, *channels)
        noise = noise if include_noise else 0
        require_own("loc", loc, process.loc, "predict")
        require_own("noise", noise, process.noise, "predict")
        outside = False if inside is None else ~inside[..., None]
        loc = for_each_draw(lambda x: as_loc(x, shape, domain), loc)
        noise = for_each_draw(lambda x: as_noise(x, shape, domain, outside), noise)
        if interpolation is None:
            finer = [domain] if process.source.crosses else [input_domain, domain]
            ensemble = ensemble.refined(process.solver.refinement(process.domain, *finer))
        return cls(
            ensemble,
            inputs,
            None if loc is None else loc.swapaxes(0, 1),
            None if noise is None else noise.swapaxes(0, 1),
            domain,
            input_domain,
            include_noise,
            interpolation=interpolation,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the outputs, with every axis."""
        return (self.inputs.shape[0], *self.domain.shape, self.ensemble.outputs.shape[-1])

    @property
    def draws(self) -> int:
        """Their number. They may share one process, and differ only in the new `loc` or `noise`."""
        given = (x.shape[1] for x in (self.loc, self.noise) if x is not None)
        return max([len(self.ensemble), *given])

    @property
    def noise_variance(self) -> np.ndarray:
        """The part of the variance on the training nodes that is noise, averaged over the draws."""
        noise = self.ensemble.processes.noise if self.noise is None else self.noise.swapaxes(0, 1)
        scale = 1 if self.units is None else self.units.scale
        variance = np.mean(noise**2, 0) * self.domain.noise_factor[..., None] * scale**2
        return np.broadcast_to(variance * self._noise_factor, self.shape)

    @property
    def _noise_factor(self) -> Any:
        return self.noise_gain if self.noise is None and self.noise_gain is not None else 1

    def chunks(
        self,
        task: Task,
        *,
        joint: bool,
        width: int,
        by_function: Any = None,
        shared: Any = None,
        draws: Any = None,
        held: int | None = None,
    ) -> Iterator[Any]:
        """Yield `task`'s results, `(draws, functions, ...)`, for one chunk of functions at a time.

        A chunk's results fit in memory. Within one, a compiled program loops over the draws, for
        batches of functions that fit the cache.

        Args:
            by_function, shared: The task's last arguments: arrays with a first axis of functions,
                which are split into batches, and arrays that every batch gets whole.
            draws: The indices of the draws; by default all.
            held: How many draws' results the caller holds at once, if not just these.
            joint: Whether the task needs covariances between points.
            width: How many arrays of the outputs' size the task takes.
        """
        draws = np.arange(self.draws) if draws is None else draws
        process, count, size = (
            self.ensemble.abstract_process,
            self.shape[0],
            math.prod(self.shape[1:]),
        )
        size_on = partial(process.solver.prediction_size, process.covariance)
        entries = size_on(self.domain, process.missing, joint)
        if self.interpolation is not None:
            entries = max(
                joint * entries, size_on(self.interpolation.source, process.missing, False)
            )
        rank = 0 if self.columns is None else self.columns.shape[-1]
        entries = max(process.channel_sets * entries, (width + rank) * size)
        if joint and self.noise is not None and varies_in_space(self.noise.shape[1:-1]):
            entries = max(entries, size * self.domain.size)  # it takes each channel's whole matrix
        require_memory(
            _BYTES_PER_ENTRY * entries,
            f"Predicting one function of {self.domain.size} points" + " jointly" * joint,
            "Predict on the training grid or a coarser one, or ask for fewer samples at a time."
            + " The mean, std and interval need no covariance between points." * joint,
        )
        room = at_once(_CHUNK_ENTRIES, _BYTES_PER_ENTRY)
        most = max(tile_size() // entries, min(_LEAST_TILE, room // entries))
        _, chunk = split_evenly(count, room // ((held or len(draws)) * width * size))
        work, kept_factors = len(draws) * entries * ENTRY_WORK, self.ensemble.factors is not None
        if kept_factors and not is_tracing():  # then one program serves any number of functions
            tiles, tile = 1, _fixed_tile(chunk, most, work, self.ensemble.factors)
        else:
            tiles, tile = split_evenly(chunk, most)
        sweep = _SWEEP.for_work(count * work + (0 if kept_factors else self.ensemble.work))

        def by_input(values: Array) -> Array | None:
            return values if len(values) > 1 else None

        fields = to_numpy({name: getattr(self, name) for name in _BY_FUNCTION})
        always = {name: fields[name] for name in ("inputs", "widening", "columns")}
        varying = jax.tree.map(by_input, fields) | always, to_numpy(by_function)
        common = replace(self, **jax.tree.map(lambda x: x[:1], fields), weight=1.0)

        def run(start: int, stop: int) -> Any:
            index = np.minimum(start + np.arange(tiles * tile), count - 1).reshape(tiles, tile)
            part = jax.tree.map(lambda x: x[index], varying)
            results, regular = to_numpy(sweep(task, joint, common, draws, part, shared))
            if is_concrete(regular) and not np.all(regular):
                raise singular_error(self.ensemble.processes)
            return jax.tree.map(lambda x: x[:, : stop - start], results)

        for first in range(0, count, chunk):
            stop = min(first + chunk, count)
            parts = [run(start, stop) for start in range(first, stop, tiles * tile)]
            yield jax.tree.map(lambda *x: array_module(x).concatenate(x, 1), *parts)

    def gaussian(self, process: Process, factors: Factor, joint: bool) -> Gaussian:
        """One draw's prediction for all of `inputs`, once `loc` and `noise` are that draw's."""
        process = process if self.include_residual else replace(process, residual=None)
        on, move = partial(self._on, process, factors), self.interpolation
        if move is None:
            return self.for_user(on(self.domain, joint, self.noise))
        none, given = jnp.zeros((1,) * len(self.shape)), self.noise is not None
        at_nodes = self.for_user(on(move.source, False, none if given else None))
        noise = None if self.noise is None else self.noise**2
        return move(at_nodes, noise, on(self.domain, True, none) if joint else None)

    def _on(
        self, process: Process, factors: Factor, domain: Domain, joint: bool, noise: Array | None
    ) -> Gaussian:
        """The process's own prediction on `domain`, with this `noise` or else its own."""

        def given_or_trained(given: Array | None, trained: Array) -> Array:
            return process.domain.interpolate(trained, domain) if given is None else given

        def predict(covariance: CovarianceOperator, factor: Factor) -> tuple:
            return factor.predict(covariance, self.inputs, self.input_domain, domain, joint)

        mean, variance, predictive = process.map_sets(predict, factors)
        loc = given_or_trained(self.loc, process.loc)
        if process.slope is not None:
            inputs = self.input_domain.interpolate(self.inputs, process.domain)
            loc += given_or_trained(None, process.mean(inputs, 0))
        return Gaussian(
            domain,
            merge_channel_sets(mean) + loc,
            jnp.moveaxis(variance, 0, -1),
            given_or_trained(noise, process.noise) ** 2,
            jnp.ones((1,) * len(self.shape)),
            predictive,
        )

    def for_user(self, gaussian: Gaussian) -> Gaussian:
        """The process's prediction, through `noise_gain`, `units`, `adjust` and `columns`."""
        gaussian = replace(gaussian, noise_variance=gaussian.noise_variance * self._noise_factor)
        if (units := self.units) is not None:
            scale = units.scale * gaussian.output_scale
            gaussian = replace(gaussian, mean=units.restore(gaussian.mean), output_scale=scale)
        gaussian = gaussian if self.adjust is None else self.adjust(gaussian, self.widening)
        return replace(gaussian, columns=self.columns)


def as_batch(
    inputs: Any,
    domain: Domain,
    channels: int | None = None,
    gaps: bool = False,
    name: str = "inputs",
) -> tuple[Array, bool]:
    """New inputs with all their axes, and whether they came as one.

    Args:
        channels: How many they must have.
        gaps: Whether they may be NaN.
    """
    inputs = as_floats(name, inputs)
    batch = inputs.shape[1 : domain.ndim + 1] == domain.shape
    single = inputs.shape == domain.shape or (not batch and inputs.shape[:-1] == domain.shape)
    functions = as_inputs(name, inputs[None] if single else inputs, domain, gaps)
    if channels is not None:
        hint = f" {transposed_hint(name, domain)}" * (single and channels == 1)
        check_channels(name, functions.shape[-1], channels, hint)
    return functions, single


def as_layers_read(
    functions: Any, scalars: Any, given: Domain, requested: Domain | None, process: Process
) -> tuple[Array, Domain]:
    """New runs as the channels that the layers read, and on which domain that is.

    Functions that are `given` on the domain `requested` for the outputs keep all their detail.
    Others are interpolated, as the training inputs were.
    """
    domain = process.source.read_on(process.domain)
    if functions is not None:
        domain = given if given == requested and not given.same_nodes(domain) else domain
        functions = given.interpolate(functions, domain)
    return as_channels(functions, scalars, domain), domain


def _fixed_tile(count: int, most: int, work: float, factors: Any) -> int:
    """How many functions to predict at a time, given the `work` of each: a power of two.

    Only where padding would be costly does it depend on their `count`. Each tile reads all
    the `factors`, so where those are large, more padding is cheaper than more tiles.
    """
    reading = sum(x.nbytes for x in jax.tree.leaves(factors))
    cheap = min(max(_PADDING_WORK, reading) / work, _MOST_PADDING)
    wanted = count if cheap < 1 or count > 8 * cheap else cheap
    return min(2 ** math.ceil(math.log2(max(wanted, 1))), 2 ** int(math.log2(max(most, 1))))


def _sweep(task: Task, joint: bool, query: Query, draws: Array, tiles: tuple, shared: Any) -> tuple:
    def one_draw(draw: Array) -> tuple:
        process, factors = query.ensemble.member(draw)

        def one_tile(tile: tuple) -> Any:
            own, by_function = tile
            common = {name: getattr(query, name) for name in _BY_FUNCTION}
            fields = jax.tree.map(lambda x, y: x if y is None else y, common, own)
            for name in ("loc", "noise"):
                fields[name] = jax.tree.map(
                    lambda x: x[:, draw if x.shape[1] > 1 else 0], fields[name]
                )
            batch = replace(query, **fields)
            gaussian = batch.gaussian(process, factors, joint)
            return task(gaussian, query.transform, draw, by_function, shared)

        results = map_in_turn(one_tile, tiles)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results), all_positive_definite(
            factors
        )

    return map_in_turn(one_draw, draws)


_SWEEP = Program(_sweep, static_argnums=(0, 1))
