"""An operator's outputs as latent values, for any likelihood."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from numpyro_ino.distributions.infinite_no import InfiniteNO
from numpyro_ino.domains.base import Domain
from numpyro_ino.kernels import Kernel
from numpyro_ino.kernels.residual import Residuals
from numpyro_ino.solvers import Solver

# Noise of this many prior standard deviations keeps the covariance's root smooth in the kernel.
RELATIVE_JITTER = 1e-4
LATENT_SITE, WHITE_SUFFIX = "latent_operator", "_white"


def sample_operator(
    name: str,
    kernel: Kernel,
    inputs: ArrayLike | None,
    grid: Domain | None,
    *,
    parameters: ArrayLike | None = None,
    loc: ArrayLike = 0,
    out_channels: int | None = None,
    channel_covariance: ArrayLike | None = None,
    residual: Residuals | None = None,
    input_grid: Domain | None = None,
    solver: str | Solver = "auto",
) -> Array:
    """Sample the outputs of an infinite neural operator inside a model, in non-centred form.

    The sampler works on the standard normal site `f"{name}_white"`, and the outputs are recorded
    at `name`. The model's `Posterior` has the observed sites' data, likelihood and replicates. It
    can `predict` the outputs at new inputs, and `predict_sites` what would be observed there. The
    arguments are `InfiniteNO`'s.

    Returns:
        `(n, *grid.shape)`, or `(n, *grid.shape, out_channels)`.

    Examples:
        >>> from numpyro_ino import Grid, MaternConv
        >>> def model(f, counts=None):
        ...     log_rate = sample_operator("log_rate", MaternConv(1.0, 1.5), f, Grid(16))
        ...     numpyro.sample("counts", dist.Poisson(jnp.exp(log_rate)), obs=counts)
    """

    def prior(noise: ArrayLike) -> InfiniteNO:
        return InfiniteNO(
            kernel,
            inputs,
            grid,
            parameters=parameters,
            noise=noise,
            loc=loc,
            out_channels=out_channels,
            channel_covariance=channel_covariance,
            residual=residual,
            input_grid=input_grid,
            solver=solver,
        )

    variance = prior(1).process.covariance.diagonal().mean()
    tiny = jnp.finfo(variance.dtype).tiny ** 0.25
    operator = prior(RELATIVE_JITTER * jnp.sqrt(variance + tiny))
    normal = dist.Normal().expand(operator.event_shape).to_event(operator.event_dim)
    normals = numpyro.sample(name + WHITE_SUFFIX, normal, infer={LATENT_SITE: (name, operator)})
    if jnp.shape(normals) != operator.event_shape:
        raise ValueError(
            f"sample_operator({name!r}) is inside a plate or a mask, or was given values of "
            "another shape. All the functions are one event: take it out, and put the plate or "
            "mask round the likelihood alone."
        )
    draws = operator.process.sample(normals.reshape(len(normals), *operator.grid.shape, -1, 1))
    return numpyro.deterministic(name, draws.reshape(operator.event_shape))
