"""A request for predictions, answered in bounded memory: by chunk, by draw and by tile."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.allocator import reusing_memory
from numpyro_ino.checks import check_channels
from numpyro_ino.compiling import WORTH_OPTIMISING, Program, is_tracing
from numpyro_ino.covariance.operator import ENTRY_WORK, CovarianceOperator
from numpyro_ino.covariance.tiles import tile_size
from numpyro_ino.distributions.arguments import (
    Details,
    as_groups,
    as_known,
    as_loc,
    as_noise,
    as_scale,
    check_takes_scale,
    for_each_draw,
    require_own,
)
from numpyro_ino.distributions.ensemble import Ensemble, all_positive_definite
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.known import Conditional, repeating
from numpyro_ino.distributions.process import Process, singular_error
from numpyro_ino.distributions.stacks import map_in_turn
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
# A program that serves any number of functions is compiled for so many calls.
_USUAL_CALLS = 3

# The fields of a query: those with an axis of draws, those with a value for each function, and all
# that may differ by function.
_BY_DRAW = "loc", "noise", "scale"

_FOR_EACH_FUNCTION = "inputs", "groups", "known", "repeated", "by_draw", "widening", "columns"
_BY_FUNCTION = (*_BY_DRAW, *_FOR_EACH_FUNCTION, "noise_gain", "units")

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
        loc, noise, scale: `(count, draws, *domain.shape, channels)`, in which any axis may have
            length 1; or None for each draw's own from training.
        domain: That of the outputs; `input_domain` is that of the inputs.
        noisy: Whether the outputs have the noise, and the residuals that no label asks for.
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
        groups: `(count, shared residuals)`, as those number them; None if each function is alone.
        known: Outputs `(count, *domain.shape, channels)` to condition on, with NaN for the rest.
        repeated: As `known`, for outputs that `inputs` already feed back. It only repeats them.
        by_draw: Other fields that differ between draws, each array `(count, draws, ...)`.
        rescaled: Whether its correlation between points may differ from the model's.
    """

    # Whether all the functions are predicted from the same data, and so can be taken together.
    one_operator: ClassVar[bool] = True

    ensemble: Ensemble
    inputs: Array
    loc: Array | None
    noise: Array | None
    domain: Domain = eqx.field(static=True)
    input_domain: Domain = eqx.field(static=True)
    noisy: bool = eqx.field(static=True, default=True)
    single: bool = eqx.field(static=True, default=False)
    noise_gain: Array | None = None
    units: Affine | None = None
    adjust: Callable[[Gaussian, Any], Gaussian] | None = None
    widening: Array | None = None
    columns: Array | None = None
    interpolation: Interpolation | None = None
    transform: Transform = Transform()
    weight: float = eqx.field(static=True, default=1.0)
    scale: Array | None = None
    groups: Array | None = None
    known: Array | None = None
    by_draw: dict[str, Any] | None = None
    rescaled: bool = eqx.field(static=True, default=False)
    repeated: Array | None = None

    @classmethod
    def of(
        cls,
        ensemble: Ensemble,
        inputs: Array,
        input_domain: Domain,
        domain: Domain | None,
        details: Details,
        inside: Any = None,
        interpolation: Interpolation | None = None,
    ) -> "Query":
        """Check the arguments of `predict`, for `inputs` that have all their axes.

        The noise may be NaN at the nodes that are not `inside`.
        """
        process, (loc, noise, scale, groups, known, noisy) = ensemble.abstract_process, details
        domain = process.domain if domain is None else domain
        process.domain.check_same_domain(domain)
        check_channels("inputs", inputs.shape[-1], process.inputs.shape[-1])
        channels = (process.out_channels,) if process.out_channels else ()
        shape = (len(inputs), *domain.shape, *channels)
        noise = noise if noisy or known is not None else 0
        require_own("loc", loc, process.own_loc, "predict")
        require_own("noise", noise, process.noise, "predict")
        check_takes_scale(scale, process.units, "predict")
        outside = False if inside is None else ~inside[..., None]
        by_draw = (
            for_each_draw(lambda x: as_loc(x, shape, domain), loc),
            for_each_draw(lambda x: as_noise(x, shape, domain, outside), noise),
            for_each_draw(lambda x: as_scale(x, shape, domain), scale),
        )
        loc, noise, scale = (x if x is None else x.swapaxes(0, 1) for x in by_draw)
        if interpolation is None:
            finer = [domain] if process.source.crosses else [input_domain, domain]
            ensemble = ensemble.refined(process.solver.refinement(process.domain, *finer))
        return cls(
            *(ensemble, inputs, loc, noise, domain, input_domain, noisy),
            interpolation=interpolation,
            scale=scale,
            groups=as_groups(groups, process.residual, len(inputs)),
            known=None if known is None else as_known(known, shape, domain),
            rescaled=interpolation is not None,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the outputs, with every axis."""
        return (self.inputs.shape[0], *self.domain.shape, self.ensemble.outputs.shape[-1])

    @property
    def draws(self) -> int:
        """Their number. They may share one process, and differ only in the new runs."""
        given = jax.tree.leaves((self.loc, self.noise, self.scale, self.by_draw))
        return max([len(self.ensemble), *(x.shape[1] for x in given)])

    @property
    def noise_variance(self) -> np.ndarray:
        """The part of the variance on the training nodes that is noise, averaged over the draws."""
        process = self.ensemble.processes
        noise = process.noise if self.noise is None else self.noise.swapaxes(0, 1)
        if process.units is not None:
            noise = noise * (
                process.units.scale if self.scale is None else self.scale.swapaxes(0, 1)
            )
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
        count, size = self.shape[0], math.prod(self.shape[1:])
        rank = 0 if self.columns is None else self.columns.shape[-1]
        entries = max(self.entries(joint), (width + rank) * size)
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
        # A new function takes about the work that each training one did.
        own = self.ensemble.abstract_process
        total = count * max(work, len(draws) * own.cost.work / own.covariance.count)
        sweep = _SWEEP.for_work(
            _USUAL_CALLS * total if kept_factors else total + self.ensemble.work
        )

        def by_input(values: Array) -> Array | None:
            return values if len(values) > 1 else None

        fields = to_numpy({name: getattr(self, name) for name in _BY_FUNCTION})
        always = {name: fields[name] for name in _FOR_EACH_FUNCTION}
        varying = jax.tree.map(by_input, fields) | always, to_numpy(by_function)
        common = replace(self, **jax.tree.map(lambda x: x[:1], fields), weight=1.0)

        def run(start: int, stop: int) -> Any:
            index = np.minimum(start + np.arange(tiles * tile), count - 1).reshape(tiles, tile)
            part = jax.tree.map(lambda x: x[index], varying)
            results = self._if_regular(*sweep(task, joint, common, draws, part, shared))
            return jax.tree.map(lambda x: x[:, : stop - start], results)

        for first in range(0, count, chunk):
            stop = min(first + chunk, count)
            with reusing_memory() if total > WORTH_OPTIMISING else nullcontext():
                parts = [run(start, stop) for start in range(first, stop, tiles * tile)]
            yield jax.tree.map(lambda *x: array_module(x).concatenate(x, 1), *parts)

    def entries(self, joint: bool) -> int:
        """The values in the largest array that predicting one function takes."""
        process, size = self.ensemble.abstract_process, math.prod(self.shape[1:])
        joint = joint or self.known is not None
        entries = process.prediction_size(self.domain, joint)
        if self.interpolation is not None:
            entries = max(
                joint * entries, process.prediction_size(self.interpolation.source, False)
            )
        if joint and self.noise is not None and varies_in_space(self.noise.shape[1:-1]):
            entries = max(entries, size * self.domain.size)  # it takes each channel's whole matrix
        return max(entries, size**2 if self.known is not None else size)

    def map_draws(self, fn: Callable, draws: Any = None, shared: Any = None, **static: Any) -> Any:
        """Stack `fn(Draw, its number, shared, **static)` over the `draws`, by default all.

        Each `Draw` has all the functions.
        """
        draws = np.arange(self.draws) if draws is None else draws
        work: float = len(draws) * self.shape[0] * self.entries(False) * ENTRY_WORK
        work += self.ensemble.work * (self.ensemble.factors is None)
        arguments = replace(self, weight=1.0), draws, shared
        return self._if_regular(*_EACH.for_work(work)(fn, tuple(static.items()), *arguments))

    def at_draw(self, number: Array) -> "Query":
        """With that draw's own arrays, which then have no axis of draws."""
        fields = {name: getattr(self, name) for name in _BY_DRAW} | (self.by_draw or {})
        own = jax.tree.map(lambda x: jnp.asarray(x)[:, number if x.shape[1] > 1 else 0], fields)
        return replace(self, by_draw=None, **own)

    def _if_regular(self, results: Any, regular: Array) -> Any:
        if is_concrete(regular) and not np.asarray(regular).all():
            raise singular_error(self.ensemble.processes)
        results, message = to_numpy(results), self.ensemble.processes.solver.why_not_finite
        if (
            message
            and is_concrete(results)
            and any(np.isnan(x).any() for x in jax.tree.leaves(results))
        ):
            raise FloatingPointError(message)
        return results

    def for_user(self, gaussian: Gaussian) -> Gaussian:
        """The process's prediction, through `noise_gain`, `units`, `adjust` and `columns`."""
        gaussian = replace(gaussian, noise_variance=gaussian.noise_variance * self._noise_factor)
        if (units := self.units) is not None:
            scale = units.scale * gaussian.output_scale
            gaussian = replace(gaussian, mean=units.restore(gaussian.mean), output_scale=scale)
        gaussian = gaussian if self.adjust is None else self.adjust(gaussian, self.widening)
        gaussian = replace(gaussian, columns=self.columns)
        return (
            gaussian
            if self.repeated is None
            else repeating(gaussian, self.repeated, self.transform)
        )


class Draw(NamedTuple):
    """A `query` at one draw, with that draw's `process` and `factors`."""

    query: Query
    process: Process
    factors: Factor

    @property
    def predicting(self) -> Process:
        """`process`, with the residuals that the new functions have."""
        query, residual = self.query, self.process.residual
        if residual is not None and not query.noisy and query.known is None:
            residual = residual.without_noise(by_group=query.groups is not None)
        return replace(self.process.with_residual(residual), new_groups=query.groups)

    def select(self, rows: Array) -> "Draw":
        """For some of the functions."""
        fields = {name: getattr(self.query, name) for name in _BY_FUNCTION}
        own = jax.tree.map(lambda x: jnp.asarray(x)[rows] if len(x) > 1 else x, fields)
        return self._replace(query=replace(self.query, **own))

    def gaussian(self, joint: bool) -> Gaussian:
        """Its prediction of each function; if `joint`, with the covariance between points."""
        if self.query.known is not None:
            return self.given_known(self.before_known(True)).gaussian
        return self.before_known(joint)

    def given_known(self, prior: Gaussian) -> Conditional:
        """A joint prediction, given the known values."""
        assert self.query.known is not None
        return Conditional.of(prior, self.query.known, self.query.transform, self.query.noisy)

    def of_model(self) -> Gaussian:
        """The process's own joint prediction, before any calibration, units or known values."""
        query = self.query
        noise = query.noise if query.interpolation is None else self._noise_at_nodes
        return self._on(query.domain, True, noise)

    def before_interpolation(self, joint: bool) -> Gaussian:
        """On the nodes at which the process is evaluated."""
        query, move = self.query, self.query.interpolation
        if move is None:
            return query.for_user(self._on(query.domain, joint, query.noise))
        return query.for_user(self._on(move.source, False, self._noise_at_nodes))

    def before_known(self, joint: bool) -> Gaussian:
        """`gaussian`, as if no value were known."""
        query, at_nodes = self.query, self.before_interpolation(joint)
        if query.interpolation is None:
            return at_nodes
        noise = None if query.noise is None else query.noise**2
        shape = self._on(query.domain, True, jnp.zeros((1,) * len(query.shape))) if joint else None
        return query.interpolation(at_nodes, noise, shape)

    @property
    def _noise_at_nodes(self) -> Array | None:
        """A noise that is given comes after an interpolation."""
        return None if self.query.noise is None else jnp.zeros((1,) * len(self.query.shape))

    def _on(self, domain: Domain, joint: bool, noise: Array | None) -> Gaussian:
        """The process's own prediction on `domain`, with this `noise` or else its own."""
        query, process = self.query, self.predicting
        seen = process.channels().domain(domain)

        def given_or_trained(given: Array | None, trained: Array) -> Array:
            return process.domain.interpolate(trained, domain) if given is None else given

        def predict(covariance: CovarianceOperator, factor: Factor) -> tuple:
            return factor.predict(covariance, query.inputs, query.input_domain, seen, joint)

        mean, variance, predictive = process.merged(process.map_sets(predict, self.factors))
        loc, shift = (None, query.loc) if process.is_shifted else (query.loc, None)
        mean, scale = mean + given_or_trained(loc, process.loc), jnp.ones((1,) * mean.ndim)
        if process.slope is not None:
            inputs = query.input_domain.interpolate(query.inputs, process.domain)
            mean += given_or_trained(None, process.mean(inputs, 0))
        if process.units is not None:
            units = process.units.on(process.domain, domain)
            scale = units.scale if query.scale is None else query.scale
            mean = (units.offset if shift is None else shift) + scale * mean
        noise = given_or_trained(noise, process.noise) ** 2
        return Gaussian(domain, mean, variance, noise, scale, predictive)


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
            gaussian = Draw(replace(query, **fields).at_draw(draw), process, factors).gaussian(
                joint
            )
            return task(gaussian, query.transform, draw, by_function, shared)

        results = map_in_turn(one_tile, tiles)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results), all_positive_definite(
            factors
        )

    return map_in_turn(one_draw, draws)


def _each(fn: Callable, static: tuple, query: Query, draws: Array, shared: Any) -> tuple:
    def one_draw(number: Array) -> tuple:
        process, factors = query.ensemble.member(number)
        draw = Draw(query.at_draw(number), process, factors)
        return fn(draw, number, shared, **dict(static)), all_positive_definite(factors)

    return map_in_turn(one_draw, draws)


_SWEEP, _EACH = (Program(fn, static_argnums=(0, 1)) for fn in (_sweep, _each))
