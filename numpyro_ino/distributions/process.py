"""The Gaussian process behind `InfiniteNO`, on arrays that have been checked and given all axes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.operator import CovarianceOperator
from numpyro_ino.distributions.stacks import length, map_channel_sets
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.kernels import Kernel
from numpyro_ino.kernels.residual import Residual
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers import Factor, Moments, NoiseStructure, Observations, Solver
from numpyro_ino.solvers.base import Cost


class Process(Pytree):
    """A kernel on its inputs, with the outputs' mean and noise.

    `loc`, `noise` (a standard deviation) and `observed` have the axes of the outputs,
    `(n, *domain.shape, channels)`, and broadcast against them. Where those, or a symmetry's signs,
    differ between channels, each is a channel set of its own for the solver; else they form one.

    Attributes:
        missing: The most values missing from one channel, or None if `observed` was traced.
        scattered: Likewise, but without the nodes that every function misses.
        kept: The most values that one channel has; or None for all, or if that is not known.
        out_channels: None if users see the outputs without a channel axis.
        input_domain: Where the user's inputs lie; None if on `domain`.
        slope: The mean is `loc` plus the inputs times this, `(1, *domain.shape, in, out)`.
        present: `(n,)`, false for functions that conditioning ignores. `log_prob` needs None.
        parameters: How many of the inputs' last channels are scalars.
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
    residual: Residual | None = None
    slope: Array | None = None
    present: Array | None = None
    parameters: int = eqx.field(static=True, default=0)
    kept: int | None = eqx.field(static=True, default=None)

    @property
    def has_functions(self) -> bool:
        """Whether the inputs are more than parameters."""
        return self.inputs.shape[-1] > self.parameters

    @property
    def source(self) -> InputDomain:
        """`input_domain`, with its default filled in."""
        return self.input_domain or InputDomain(self.domain)

    @property
    def covariance(self) -> CovarianceOperator:
        return self.kernel.operator(
            self.inputs,
            self.domain,
            self.refinement,
            self.residual,
            self.source.other_region,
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
        return own._replace(channel_sets=max(own.channel_sets, signs))

    @property
    def channel_sets(self) -> int:
        return self.noise_structure.channel_sets

    @property
    def cost(self) -> Cost:
        """What its solver needs, for all channel sets together."""
        cost, sets = self.solver.cost(self.covariance, self.noise_structure), self.channel_sets
        return cost._replace(work=sets * cost.work, factor_bytes=sets * cost.factor_bytes)

    @jax.jit
    def log_prob(self, outputs: Array) -> Array:
        """The log density of `outputs`, `(n, *domain.shape, channels)`."""
        return self.map_sets(self.solver.log_prob, self._observations(outputs)).sum()

    @jax.jit
    def factorise(self, outputs: Array) -> Factor:
        """One factor for each channel set, stacked."""
        return self.map_sets(self.solver.factorise, self._observations(outputs))

    @partial(jax.jit, static_argnames="joint")
    def left_out(
        self, factors: Factor, outputs: Array, groups: Array | None = None, joint: bool = False
    ) -> Moments:
        """`Factor.left_out` for each channel set, stacked. `factors` are those of `outputs`."""
        return self.map_sets(
            lambda covariance, item: item[0].left_out(covariance, item[1], groups, joint),
            (factors, self._observations(outputs)),
        )

    @jax.jit
    def loo(self, factors: Factor, outputs: Array) -> Array:
        """The log density of each function's observed values given the other functions, `(n,)`."""
        stacked = factors, self._observations(outputs)
        return self.map_sets(lambda covariance, x: x[0].loo(covariance, x[1]), stacked).sum(0)

    @jax.jit
    def sample(self, normals: Array) -> Array:
        """Outputs from standard normal values, both `(n, *domain.shape, channels, count)`."""
        sets = self.channel_sets if self.kernel.averaged_over else self.noise.shape[-1]
        variance = jnp.broadcast_to(self.noise**2, (*self.noise.shape[:-1], sets))
        columns = jnp.moveaxis(normals.reshape(*normals.shape[:-2], sets, -1), -2, 0)
        draws = self.map_sets(
            lambda covariance, item: self.solver.sample(covariance, *item),
            (jnp.moveaxis(variance, -1, 0), columns),
        )
        return self.mean(self.inputs, self.loc)[..., None] + jnp.moveaxis(draws, 0, -2).reshape(
            normals.shape
        )

    @jax.jit
    def variance(self) -> Array:
        """The prior variance with the noise. It broadcasts against the outputs."""
        own = self.map_sets(lambda covariance, _: covariance.diagonal(), np.ones(self.channel_sets))
        return jnp.moveaxis(own, 0, -1) + self.noise**2 * self.domain.noise_factor[..., None]

    def map_sets(self, fn: Callable[[CovarianceOperator, Any], Any], stacked: Any) -> Any:
        """Stack `fn(covariance, item)` over the channel sets, each with its item of `stacked`."""
        covariance, numbered = self.covariance, (np.arange(length(stacked)), stacked)
        return map_channel_sets(lambda x: fn(covariance.for_channel_set(x[0]), x[1]), numbered)

    @property
    def _counts(self) -> dict[str, Any]:
        return {"missing": self.missing, "scattered": self.scattered, "kept": self.kept}

    def _observations(self, outputs: Array) -> Observations:
        """Those of each channel set, stacked."""

        def by_set(values: Array, shape: tuple[int, ...]) -> Array:
            return jnp.moveaxis(jnp.broadcast_to(values, (*shape, self.channel_sets)), -1, 0)

        shape, kept, observed = outputs.shape[:-1], self.domain.free[..., None], None
        if self.observed is not None:
            kept, observed = kept & self.observed, by_set(self.observed, shape)
        present = None
        if self.present is not None:
            column = (len(outputs), *[1] * self.domain.ndim)
            mask = self.present.reshape(*column, 1)
            kept, present = kept & mask, by_set(mask, column)
        residuals = jnp.where(kept, outputs - self.mean(self.inputs, self.loc), 0)
        residuals = residuals.reshape(*shape, self.channel_sets, -1)
        variance = by_set(self.noise**2, self.noise.shape[:-1])
        residuals = jnp.moveaxis(residuals, -2, 0)
        return Observations(residuals, variance, observed, present=present, **self._counts)


class SingularError(ValueError):
    """A factorisation has failed."""


def singular_error(process: Process) -> SingularError:
    """With the cause and the remedy."""
    return SingularError(
        f"The covariance is singular to working precision at noise={process.noise.min():.3g}. "
        "Repeated inputs, or a prior with no power at some frequencies, make it so. Raise noise "
        "to about 1e-4 of the prior's standard deviation or more."
    )
