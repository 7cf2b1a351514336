"""The infinitely wide neural operator as a NumPyro distribution."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_ino.checks import as_floats, check_count, check_finite, output_domain, read_channels
from numpyro_ino.distributions.agreement import (
    Dimensions,
    input_roles,
    output_roles,
    parameter_roles,
)
from numpyro_ino.distributions.arguments import (
    as_channel_covariance,
    as_loc,
    as_noise,
    as_observed,
    as_slope,
    check_event,
)
from numpyro_ino.distributions.batching import FunctionDistribution
from numpyro_ino.distributions.boundary_values import check_boundary_values
from numpyro_ino.distributions.conditioned import Conditioned
from numpyro_ino.distributions.process import Process, singular_error
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.interrupts import interruptible
from numpyro_ino.kernels import Kernel
from numpyro_ino.kernels.base import check_kernel
from numpyro_ino.kernels.residual import Residuals, check_residual
from numpyro_ino.labels import Labels
from numpyro_ino.memory import require_memory_for_draws
from numpyro_ino.precision import array_module, is_concrete, require_float64
from numpyro_ino.solvers import Solver, choose_solver
from numpyro_ino.solvers.dense import Dense


class InfiniteNO(FunctionDistribution):
    """The outputs of an infinitely wide neural operator for some input functions.

    All the outputs are one event, of shape `(n, *grid.shape)` or `(n, *grid.shape, out_channels)`,
    so do not put a plate over the functions. It needs `numpyro.enable_x64()`.

    Arrays are read by position. DataArrays and DataFrames are refused if their labels contradict
    that, and so are outputs that differ from `loc` at fixed points by more than noise.

    Args:
        kernel: The operator's layers.
        inputs: `(n, *grid.shape)` or `(n, *grid.shape, channels)`; or None, with `parameters`.
        grid: That of the outputs, or None if they are scalars.
        parameters: `(n, p)` scalars on which the outputs also depend. The layers read them as they
            are, as constant channels after the inputs' own. No symmetry changes them.
        noise: The standard deviation of independent noise. It broadcasts against the event.
        loc: The mean. It broadcasts against the event.
        slope: The mean also has the inputs' channels times this, `(channels, out_channels)`. Axes
            before those broadcast against `grid.shape`.
        channel_covariance: `(out_channels, out_channels)`, a factor on the operator's covariance.
            By default channels are independent, as their noise and residuals always are.
        observed: False where a value is missing, and so left out of `log_prob` and `condition`.
        residual: A `Residual` or a sum of them: smooth deviations that the inputs do not explain.
        input_grid: That of the inputs, if it is not `grid`. On the same domain they are
            interpolated. From another one, each branch crosses at its first `MaternIntegral` or
            `MaternPool`.
        solver: `"auto"` (the fastest exact one), `"spectral"`, `"kronecker"`, `"dense"`,
            `"weights"`, `"inducing"`, `"components"`, or an object with options, such as
            `Spectral(band=16)`. `.solver.name` is the one in use.

    Examples:
        >>> from numpyro_ino import Erf, Grid, Linear, MaternConv
        >>> f = np.random.default_rng(0).normal(size=(5, 16))
        >>> prior = InfiniteNO(MaternConv(1.0, 1.5) >> Erf() >> Linear(), f, Grid(16), noise=0.01)
        >>> u = prior.sample(jax.random.key(0))
        >>> prior.solver.name, prior.condition(u).predict(f[:2]).mean.shape
        ('spectral', (2, 16))
    """

    pytree_data_fields = ("process",)
    pytree_aux_fields = ("_dimensions",)
    refuses_plates = True

    def __init__(
        self,
        kernel: Kernel,
        inputs: ArrayLike | None,
        grid: Domain | None,
        *,
        parameters: ArrayLike | None = None,
        noise: ArrayLike = 0,
        loc: ArrayLike = 0,
        slope: ArrayLike | None = None,
        out_channels: int | None = None,
        channel_covariance: ArrayLike | None = None,
        observed: ArrayLike | None = None,
        residual: Residuals | None = None,
        input_grid: Domain | InputDomain | None = None,
        solver: str | Solver | Callable[[Process], str | Solver] = "auto",
        validate_args: bool | None = None,
    ) -> None:
        require_float64("InfiniteNO")
        check_kernel(kernel)
        grid = output_domain(grid, input_grid, inputs is not None)
        source, declared = InputDomain.of(input_grid, grid), grid
        kernel, grid = kernel.on_domain(declared)
        source = source.following(declared, grid)
        dimensions = Dimensions().joined("inputs", inputs, input_roles(inputs, source))
        dimensions = dimensions.joined("parameters", parameters, parameter_roles(parameters))
        channels, scalars = read_channels(inputs, parameters, source, grid)
        check_residual(residual, grid, len(channels))
        event = (len(channels), *grid.shape)
        if out_channels is not None:
            check_count("out_channels", out_channels)
            event += (out_channels := int(out_channels),)
        if kernel.averaged_over:
            kernel.averaged_over.check_channels("outputs", out_channels or 1)
        if (own := kernel.own_channels) and (own != out_channels or channel_covariance is not None):
            raise ValueError(
                f"{kernel} has weights for {own} independent output channels. Pass "
                f"out_channels={own} and no channel_covariance, or give it one row of weights."
            )
        for name, values in (("loc", loc), ("noise", noise), ("observed", observed)):
            dimensions = dimensions.joined(name, values, output_roles(grid, out_channels))
        self._dimensions = dimensions
        noise, loc = as_noise(noise, event, grid), as_loc(loc, event, grid)
        between = as_channel_covariance(channel_covariance, out_channels, kernel.averaged_over)
        if between is not None and is_concrete(noise) and noise.shape[-1] > 1 and not noise.all():
            # No scale makes a channel without noise like the others, so they are not rotated.
            noise = noise * np.ones((*event[:-1], 1))
        process = Process(
            kernel.with_parameters(scalars),
            channels,
            loc,
            noise,
            domain=grid,
            solver=Dense(),
            out_channels=out_channels,
            input_domain=source,
            residual=residual,
            slope=as_slope(slope, channels.shape[-1], out_channels or 1, source, grid),
            parameters=scalars,
            channel_covariance=between,
            **as_observed(observed, event, grid, kernel.averaged_over),
        )
        solver = solver(process) if callable(solver) else solver
        chosen = choose_solver(solver, process.covariance, process.noise_structure)
        self.process = replace(process, solver=chosen)
        super().__init__((), event, validate_args=validate_args)

    @property
    def kernel(self) -> Kernel:
        return self.process.kernel

    @property
    def grid(self) -> Domain:
        return self.process.domain

    @property
    def solver(self) -> Solver:
        """The solver in use. It has a `name`, and says whether it is `exact`."""
        return self.process.solver

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return jnp.shape(self.process.noise)[: -self.grid.ndim - 2]

    @property
    def mean(self) -> Array:
        return self._as_outputs(self.process.mean(self.process.inputs, self.process.loc))

    @property
    def variance(self) -> Array:
        """The prior variance of each output, with the residual and the noise."""
        return self._as_outputs(self.map_stack(lambda each: each.process.variance()))

    @interruptible
    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        """Samples of all the outputs together, `(*sample_shape, *event_shape)`."""
        assert key is not None
        require_float64("InfiniteNO")
        count, batch = math.prod(sample_shape), self.batch_shape
        require_memory_for_draws(count, self.shape())
        normals = jax.random.normal(key, (*batch, *self._full_event, count))
        draws = self.map_stack(lambda each, normals: each.process.sample(normals), normals)
        return jnp.moveaxis(draws, -1, 0).reshape(self.shape(tuple(sample_shape)))

    @interruptible
    def log_prob(self, value: ArrayLike, intermediates: Any = None) -> Array:
        """The log density. Where values are traced, a singular covariance gives −inf."""
        outputs = self._checked("value", value)
        batch = self.broadcast_batch(outputs if self.process.out_channels else outputs[..., 0])
        outputs = array_module(outputs).broadcast_to(outputs, batch + self._full_event)
        check_boundary_values(self.process, outputs)
        result = self.map_stack(lambda each, u: each.process.log_prob(u), outputs, shape=batch)
        if is_concrete(result) and not np.isfinite(result).all():
            raise singular_error(self.process)
        return result

    @interruptible
    def condition(self, outputs: ArrayLike) -> Conditioned:
        """The operator given its `outputs`, of the event's shape, ready to `predict` and `loo`."""
        values = self.checked_outputs(outputs)
        check_boundary_values(self.process, values)
        dimensions = self._dimensions_with("outputs", outputs).without_runs()
        labels = Labels.by_position("outputs", outputs, self.grid)
        return Conditioned.of(self.process, values, dimensions, labels)

    def checked_outputs(self, outputs: ArrayLike) -> Array:
        """One event's outputs, always with a channel axis."""
        values = self._checked("outputs", outputs)
        if self.batch_shape or values.shape != self._full_event:
            raise ValueError(
                f"Conditioning takes one distribution and outputs of shape {self.event_shape}. For "
                "a batch of either, use jax.vmap."
            )
        return values

    @property
    def _full_event(self) -> tuple[int, ...]:
        return (self.event_shape[0], *self.grid.shape, self.process.out_channels or 1)

    def _as_outputs(self, values: Array) -> Array:
        return jnp.broadcast_to(values, self.batch_shape + self._full_event).reshape(self.shape())

    def _dimensions_with(self, name: str, outputs: ArrayLike) -> Dimensions:
        roles = output_roles(self.grid, self.process.out_channels)
        return self._dimensions.joined(name, outputs, roles)

    def _checked(self, name: str, values: ArrayLike) -> Array:
        require_float64("InfiniteNO")
        array, observed = as_floats(name, values), self.process.observed
        self._dimensions_with(name, values)
        check_event(name, array.shape, self.event_shape, self.grid)
        outputs = array.reshape(array.shape[: -self.event_dim] + self._full_event)
        if is_concrete((outputs, observed)):
            kept = self.grid.free[..., None] & (True if observed is None else np.asarray(observed))
            seen = np.where(kept, outputs, 0)
            check_finite(
                name,
                seen if self.process.out_channels else seen[..., 0],
                "If they are missing, pass observed=np.isfinite(outputs) to InfiniteNO.",
            )
        return outputs
