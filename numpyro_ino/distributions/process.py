"""The Gaussian process behind `InfiniteNO`, on arrays that have been checked and given all axes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.correlated import Correlated
from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.distributions.channels import Independent, Rotated, Together, density_of_rotated
from numpyro_ino.distributions.stacks import length, map_channel_sets
from numpyro_ino.distributions.transforms import Affine
from numpyro_ino.domains.base import Domain, WithChannels
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.kernels import Kernel
from numpyro_ino.kernels.base import Gain
from numpyro_ino.kernels.residual import Residuals
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers import Factor, Moments, NoiseStructure, Observations, Solver
from numpyro_ino.solvers.base import Cost
from numpyro_ino.solvers.factor import PathFactor


class Process(Pytree):
    """A kernel on its inputs, with the outputs' mean and noise.

    `loc`, `noise` (a standard deviation) and `observed` have the axes of the outputs,
    `(n, *domain.shape, channels)`, and broadcast against them. Where those, or a symmetry's signs,
    differ between channels, each is a channel set of its own for the solver; else they form one.
    `channels` says how correlated ones do.

    Attributes:
        missing: The most values missing from one channel, or None if `observed` was traced.
        scattered: Likewise, but without the nodes that every function misses.
        kept: The most values that one channel has; or None for all, or if that is not known.
        out_channels: None if users see the outputs without a channel axis.
        input_domain: Where the user's inputs lie; None if on `domain`.
        slope: The mean is `loc` plus the inputs times this, `(1, *domain.shape, in, out)`.
        present: `(n,)`, false for functions that conditioning ignores. `log_prob` needs None.
        parameters: How many of the inputs' last channels are scalars.
        channel_covariance: A factor `(channels, channels)` on the operator's covariance, or None.
        units: Maps the process's values to the outputs, where that is inferred or differs by
            function. `loc` and `noise` come before it.
        new_groups: Those of the functions to predict, as `CovarianceOperator.for_new` takes them.
        coupled: Whether its channels are one set because of a residual that has been taken off.
    """

    kernel: Kernel
    inputs: Array
    loc: Array
    noise: Array
    observed: Array | None
    domain: Domain = eqx.field(static=True)
    solver: Solver = eqx.field(static=True)
    missing: int | None = eqx.field(static=True)
    out_channels: int | None = eqx.field(static=True)
    refinement: tuple[int, ...] | None = eqx.field(static=True, default=None)
    scattered: int | None = eqx.field(static=True, default=None)
    input_domain: InputDomain | None = eqx.field(static=True, default=None)
    residual: Residuals | None = None
    slope: Array | None = None
    present: Array | None = None
    parameters: int = eqx.field(static=True, default=0)
    kept: int | None = eqx.field(static=True, default=None)
    channel_covariance: Any = None
    units: Affine | None = None
    new_groups: Array | None = None
    coupled: bool = eqx.field(static=True, default=False)

    @property
    def has_functions(self) -> bool:
        """Whether the inputs are more than parameters."""
        return self.inputs.shape[-1] > self.parameters

    @property
    def is_shifted(self) -> bool:
        """Whether `units` shift each function by its own amount. A new one's `loc` is then that."""
        return self.units is not None and self.units.offset.shape[-self.domain.ndim - 2] > 1

    @property
    def own_loc(self) -> Array:
        """That which a new function's `loc` replaces."""
        return self.units.offset if self.units and self.is_shifted else self.loc

    @property
    def source(self) -> InputDomain:
        """`input_domain`, with its default filled in."""
        return self.input_domain or InputDomain(self.domain)

    @property
    def covariance(self) -> CovarianceOperator:
        """What its solver is given, but for any factor of each channel set."""
        own = self.kernel.operator(
            self.inputs, self.domain, self.refinement, self.residual, self.source.other_region
        ).for_new(self.new_groups)
        if not self._together:
            return own
        between: Any = np.eye(self.out_channels or 1)
        return Correlated(
            own, between if self.channel_covariance is None else self.channel_covariance
        )

    def mean(self, inputs: Array, loc: Array | float) -> Array:
        """The prior mean for these `inputs` and this `loc`, on the training domain."""
        if self.slope is None:
            return jnp.asarray(loc)
        return loc + jnp.sum(inputs[..., None] * self.slope, -2)

    @property
    def noise_structure(self) -> NoiseStructure:
        own = NoiseStructure.of(self.noise, self.observed, **self._counts)
        signs = len(group.output_signs) if (group := self.kernel.averaged_over) else 1
        sets = max(own.channel_sets, signs, self.kernel.own_channels or 1)
        if self.channel_covariance is not None or self.solver.learns_outputs:
            sets = 1 if self._together else self.out_channels or 1
        return own._replace(channel_sets=sets)

    @property
    def channel_sets(self) -> int:
        return self.noise_structure.channel_sets

    def channels(self, count: int | None = None) -> Independent:
        """How outputs of `count` channels, by default its own, make up the channel sets."""
        count = count or self.out_channels or 1
        if self._together:
            return Together(count)
        if self.channel_covariance is None:
            return Independent(count, self.channel_sets)
        return Rotated.of(self.channel_covariance, self.noise, self.kernel.averaged_over)

    @property
    def cost(self) -> Cost:
        """What its solver needs, for all channel sets together."""
        cost, sets = self.solver.cost(self.covariance, self.noise_structure), self.channel_sets
        return cost._replace(work=sets * cost.work, factor_bytes=sets * cost.factor_bytes)

    def prediction_size(self, domain: Domain, joint: bool) -> int:
        """As `Solver.prediction_size`, for all channel sets together."""
        count, covariance = self.out_channels or 1, self.covariance
        seen: Any = WithChannels(domain, count) if self._together else domain
        size = self.solver.prediction_size(covariance, seen, self.missing, joint)
        whole = joint and self.channel_covariance is not None
        return max(self.channel_sets * size, whole * (count * domain.size) ** 2)

    def with_functions(self, pick: Callable[[Any], Any]) -> "Process":
        """With `pick(array)` for each one that may differ by function, but for `observed`."""
        fields = {name: getattr(self, name) for name in ("inputs", "loc", "noise", "units")}
        residual = self.residual and self.residual.regrouped(pick)
        return replace(self, residual=residual, **jax.tree.map(pick, fields))

    def with_residual(self, residual: Residuals | None) -> "Process":
        """For predicting with less of its residual, from the factors that it had with all of it."""
        return replace(self, residual=residual, coupled=self._together)

    @partial(jax.jit, inline=True)  # so that `Hoisted` sees its operations
    def log_prob(self, outputs: Array) -> Array:
        """The log density of `outputs`, `(n, *domain.shape, channels)`, if it has no `units`."""
        channels = self.channels(outputs.shape[-1])
        if isinstance(channels, Rotated):
            value = self._rotated_log_prob(channels.frozen(), outputs)
        else:
            value = self.map_sets(self.solver.log_prob, self.observations(outputs)).sum()
        if self.channel_covariance is None:
            return value
        root = jnp.linalg.cholesky(jax.lax.stop_gradient(self.channel_covariance))
        return jnp.where(jnp.isfinite(root).all(), value, -jnp.inf)

    @jax.jit
    def factorise(self, outputs: Array) -> Factor:
        """One factor for each channel set, stacked."""
        return self.map_sets(self.solver.factorise, self.observations(outputs))

    def for_paths(self, factors: Factor) -> PathFactor:
        """`Solver.for_paths` for each channel set, stacked."""
        zeros = jnp.zeros((len(self.inputs), *self.domain.shape, self.out_channels or 1))
        stacked = self.observations(zeros), factors
        return self.map_sets(lambda covariance, x: self.solver.for_paths(covariance, *x), stacked)

    @partial(jax.jit, static_argnames="joint")
    def left_out(
        self, factors: Factor, outputs: Array, groups: Array | None = None, joint: bool = False
    ) -> Moments:
        """`Factor.left_out` for each channel set, stacked. `factors` are those of `outputs`."""
        return self.map_sets(
            lambda covariance, item: item[0].left_out(covariance, item[1], groups, joint),
            (factors, self.observations(outputs)),
        )

    @jax.jit
    def loo(self, factors: Factor, outputs: Array) -> Array:
        """The log density of each function's observed values given the other functions, `(n,)`."""
        stacked = factors, self.observations(outputs)
        return self.map_sets(lambda covariance, x: x[0].loo(covariance, x[1]), stacked).sum(0)

    @jax.jit
    def sample(self, normals: Array) -> Array:
        """Outputs from standard normal values, both `(n, *domain.shape, channels, count)`."""
        whole = replace(self, observed=None)
        channels = whole.channels(normals.shape[-2])
        draws = whole.map_sets(
            lambda covariance, item: self.solver.sample(covariance, *item),
            (whole.noise_by_set(channels), channels.split_normals(normals)),
        )
        values = self.mean(self.inputs, self.loc) + jnp.moveaxis(channels.merge(draws), -1, 0)
        return jnp.moveaxis(self.restore(values), 0, -1)

    @jax.jit
    def variance(self) -> Array:
        """The prior variance with the noise. It broadcasts against the outputs."""
        own = self.map_sets(lambda covariance, _: covariance.diagonal(), np.ones(self.channel_sets))
        return self.channels().variance(own) + self.noise**2 * self.domain.noise_factor[..., None]

    def merged(self, moments: Moments) -> Moments:
        """The outputs' moments, with an axis of channels, from a stack of those of the sets."""
        channels, (mean, variance, covariance) = self.channels(), moments
        covariance = covariance and channels.predictive(covariance)
        return Moments(channels.merge(mean)[..., 0], channels.variance(variance), covariance)

    def restore(self, values: Array) -> Array:
        """The outputs for the process's own `values`."""
        return values if self.units is None else self.units.restore(values)

    def map_sets(
        self, fn: Callable[[CovarianceOperator, Any], Any], stacked: Any, gains: Array | None = None
    ) -> Any:
        """Stack `fn(covariance, item)` over the channel sets, each with its item of `stacked`.

        Args:
            gains: Each set's factor on the operator's covariance, if not that of `channels`.
        """
        if gains is None and isinstance(channels := self.channels(), Rotated):
            gains = jnp.diagonal(channels.between_sets)

        def one(item: tuple) -> Any:
            index, gain, own = item
            kernel = self.kernel if gain is None else self.kernel.amplified(Gain(gain))
            return fn(replace(self, kernel=kernel).covariance.for_channel_set(index), own)

        return map_channel_sets(one, (np.arange(length(stacked)), gains, stacked))

    def noise_by_set(self, channels: Independent) -> Array:
        """The noise's variance in each channel set, stacked."""
        return channels.stack(channels.noise(self.noise) ** 2, self.noise.shape[:-1])

    @property
    def _together(self) -> bool:
        """Whether it has correlated channels that no rotation separates."""
        if self.solver.learns_outputs:
            return self.noise.shape[-1] == 1 and not self.kernel.own_channels
        if self.channel_covariance is None:
            return False
        *others, levels = self.noise.shape
        unlike = levels > 1 and (max(others) > 1 or self.residual is not None or self.coupled)
        return unlike or (self.observed is not None and self.observed.shape[-1] > 1)

    @property
    def _counts(self) -> dict[str, Any]:
        counts = {"missing": self.missing, "scattered": self.scattered, "kept": self.kept}
        channels = (self.out_channels or 1) if self._together else 1
        return {name: count and count * channels for name, count in counts.items()}

    def observations(self, outputs: Array, channels: Independent | None = None) -> Observations:
        """Those of each channel set, stacked."""
        channels = channels or self.channels(outputs.shape[-1])
        shape, kept, observed = outputs.shape[:-1], self.domain.free[..., None], None
        if self.observed is not None:
            kept, observed = kept & self.observed, channels.stack(self.observed, shape)
        present = None
        if self.present is not None:
            column = (len(outputs), *[1] * self.domain.ndim)
            mask = self.present.reshape(*column, 1)
            kept, present = kept & mask, channels.stack(mask, column)
        values = outputs if self.units is None else self.units.standardise(outputs)
        residuals = jnp.where(kept, values - self.mean(self.inputs, self.loc), 0)
        return Observations(
            channels.split(residuals[..., None]),
            self.noise_by_set(channels),
            observed,
            present=present,
            **self._counts,
        )

    def _rotated_log_prob(self, channels: Rotated, outputs: Array) -> Array:
        def density(job: tuple, residuals: Array) -> Array:
            process, gains, observations = job
            observations = replace(observations, residuals=residuals)
            return process.map_sets(process.solver.log_prob, observations, gains).sum()

        def explained(job: tuple, residuals: Array, alpha: Array) -> Array:
            process, gains, observations = job
            noise = (observations.noise_variance * process.domain.noise_factor)[..., None]
            own = jax.vmap(process.covariance.residuals_times)(alpha) + noise * alpha
            return ((residuals - own).T / gains).T

        observations, between = self.observations(outputs, channels), channels.between_sets
        job = self, jnp.diagonal(between), replace(observations, residuals=jnp.zeros(()))
        return density_of_rotated(density, explained, job, observations.residuals, between)


class SingularError(ValueError):
    """A factorisation has failed."""


def singular_error(process: Process) -> SingularError:
    """With the cause and the remedy."""
    return SingularError(
        f"The covariance is singular to working precision at noise={process.noise.min():.3g}. "
        "Repeated inputs, or a prior with no power at some frequencies, make it so. Raise noise "
        "to about 1e-4 of the prior's standard deviation or more."
    )
