"""Infinitely wide operators that are trained by gradient descent."""

import math
from typing import Any

import equinox as eqx
from jax import Array
from jax.typing import ArrayLike

from numpyro_ino.checks import (
    as_floats,
    check_counts,
    check_finite,
    output_domain,
    with_channel_axis,
)
from numpyro_ino.distributions.conditioned import Conditioned
from numpyro_ino.distributions.infinite_no import InfiniteNO
from numpyro_ino.distributions.prediction import Prediction
from numpyro_ino.domains.base import Domain
from numpyro_ino.kernels.base import Kernel, check_kernel
from numpyro_ino.precision import array_module, is_concrete, to_numpy
from numpyro_ino.solvers.flow import Flow, FlowFactor


class GradientFlow(eqx.Module):
    """What `gradient_flow` returns. It keeps its eigendecomposition, and is a pytree."""

    _trained: Conditioned

    @property
    def critical_learning_rate(self) -> Array:
        """Gradient descent converges at learning rates below this: 2 over Θ's largest eigenvalue.

        It follows the flow closely at rates well below it.
        """
        return 2 / to_numpy(self._factor.rates).max()

    def at(self, time: ArrayLike) -> "GradientFlow":
        """The same training, stopped at another `time`. Nothing is factorised again."""
        time = _as_time(time)
        stacked = array_module(time).broadcast_to(time, self._factor.time.shape)
        return eqx.tree_at(lambda flow: flow._factor.time, self, stacked)

    def predict(self, inputs: ArrayLike) -> Prediction:
        """The distribution of the trained operators' outputs, over their initial weights.

        Args:
            inputs: Any number of functions on the training inputs' grid, or just one.
        """
        return self._trained.predict(inputs)

    @property
    def _factor(self) -> FlowFactor:
        assert isinstance(self._trained.ensemble.factors, FlowFactor)
        return self._trained.ensemble.factors


def gradient_flow(
    kernel: Kernel,
    inputs: ArrayLike,
    outputs: ArrayLike,
    grid: Domain | None,
    *,
    time: ArrayLike = math.inf,
    input_grid: Domain | None = None,
) -> GradientFlow:
    """What infinitely wide operators become under gradient descent with small steps.

    The loss is ½ Σ error² / `grid.noise_factor`, over the functions, the free points and the
    channels. The result is not the posterior of a Gaussian process with `kernel.tangent()`.

    Args:
        kernel: The operator's layers, and not their tangent kernel.
        inputs, outputs: `(n, *grid.shape)` or `(n, *grid.shape, channels)`. Outputs at fixed points
            must be 0, but for noise.
        grid, input_grid: As in `InfiniteNO`.
        time: The learning rate times the steps, for `FiniteNO(..., parameterization="ntk")`. At 0
            the result is the prior.

    Returns:
        An object that can `predict`, and be moved to another time by `at`.

    Examples:
        >>> import numpy as np
        >>> from numpyro_ino import Erf, Grid, Linear, MaternConv
        >>> f, u = np.random.default_rng(0).normal(size=(2, 5, 16))
        >>> flow = gradient_flow(MaternConv(0.5, 1.5) >> Erf() >> Linear(), f, u, Grid(16))
        >>> np.allclose(flow.predict(f).mean, u), np.allclose(flow.at(0).predict(f).mean, 0)
        (True, True)
    """
    check_kernel(kernel)
    kernel.tangent()  # which refuses a kernel that is one already
    time, domain = _as_time(time), output_domain(grid, input_grid)
    if not domain.free.any():
        raise ValueError(f"Every point of {domain} is fixed, so there is nothing to train on.")
    given, outputs = outputs, as_floats("outputs", outputs)
    values = with_channel_axis("outputs", outputs, domain)
    counted = array_module(values).where(domain.free[..., None], values, 0)
    check_finite(
        "outputs", counted.reshape(outputs.shape), "Fill the gaps, or drop those functions."
    )
    channels = values.shape[-1] if values.ndim == outputs.ndim else None
    prior = InfiniteNO(
        kernel, inputs, grid, out_channels=channels, input_grid=input_grid, solver=Flow()
    )
    check_counts(prior.event_shape[0], len(outputs))
    return GradientFlow(prior.condition(given)).at(time)


def _as_time(time: Any) -> Any:
    time = as_floats("time", time)
    if time.ndim:
        raise ValueError(
            f"time must be one number, but has shape {time.shape}. For several, call at(time) on "
            "the result for each."
        )
    if is_concrete(time) and not time >= 0:
        raise ValueError(f"time must be zero or more, or inf for convergence, not {time}.")
    return time
