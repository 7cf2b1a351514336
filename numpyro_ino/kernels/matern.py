"""A Matérn process: its spectrum on a circle, and its correlation on the open line.

Both spectra need the sum of a slowly decaying density over an infinite lattice. A smooth window
splits that sum in two. The part near the origin is added term by term. The rest varies slowly
between lattice points, so by Poisson summation it equals its integral, which the trapezoidal rule
gives on a logarithmic axis. All nodes and weights are positive constants.

The caller checks that `lengthscale` and `nu` are positive.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, ScalarLike
from scipy.special import ndtr

# Distances are in lattice steps. The window falls from 1 to 0 around half of _ALIASES.
_ALIASES = 16
_WINDOW_WIDTH = 1.15
_TAIL_END = 1e9
_TAIL_LOG_STEP = 0.1
# The nodes at which `correlation` takes its mixture, in the mixture's own width.
_MIXTURE_STEP = 0.25
_MIXTURE = np.arange(-48, 9, _MIXTURE_STEP)


def spectrum(
    frequencies: Int[np.ndarray, "*shape"], period: float, lengthscale: ScalarLike, nu: ScalarLike
) -> Float[Array, "*shape"]:
    """Return the share of the variance at each integer frequency s.

    S(s) is proportional to (1 + ω²ℓ²/2ν)^(−ν−½) with ω = 2πs/period, and sums to 1 over all
    integers, not only those given. `nu=inf` is the squared exponential.

    Examples:
        >>> spectrum(np.arange(-2, 3), 1.0, 0.1, 1.5).shape
        (5,)
    """
    lengthscale, nu = as_floats(lengthscale, nu)
    total = _lattice_sums(1, period, lengthscale, nu)[0]
    return _density(frequencies, period, lengthscale, nu) / total


def aliased_spectrum(
    size: int, period: float, lengthscale: ScalarLike, nu: ScalarLike
) -> Float[Array, " size//2+1"]:
    """Return the spectrum folded onto `size` points: Σ_q S(s + q·size) for s = 0…size//2.

    Its inverse transform is the correlation at the grid's lags:

    Examples:
        >>> jnp.fft.irfft(aliased_spectrum(8, 1.0, 0.1, 1.5), 8, norm="forward").shape
        (8,)
    """
    sums = _lattice_sums(size, period, *as_floats(lengthscale, nu))
    multiplicity = np.where(2 * np.arange(size // 2 + 1) % size == 0, 1, 2)
    return sums / jnp.sum(sums * multiplicity.astype(sums.dtype))


def correlation(
    distances: Float[np.ndarray, " count"], lengthscale: ScalarLike, nu: ScalarLike
) -> Float[Array, " count"]:
    """Return the correlation on the open line, for any ν and with a derivative in it.

    It is the mean of exp(−r²/2ℓ²s), where νs has a Gamma distribution of shape ν. The trapezoidal
    rule in log s gives that to rounding.

    Examples:
        >>> bool(np.isclose(correlation(np.array([2.0]), 1.0, 0.5)[0], np.exp(-2)))
        True
    """
    lengthscale, nu = as_floats(lengthscale, nu)
    width = jax.lax.stop_gradient((1 + nu) ** -0.5)
    logs = width * _MIXTURE
    weights = jnp.exp(nu * (logs - jnp.expm1(logs)))
    # Below the first node the weights are a geometric series, and no distance but 0 correlates.
    total = weights[1:].sum() + weights[0] / -jnp.expm1(-nu * width * _MIXTURE_STEP)
    terms = jnp.exp(-0.5 * (distances[:, None] / lengthscale) ** 2 * jnp.exp(-logs))
    return jnp.where(distances > 0, terms @ weights / total, 1)


def as_floats(lengthscale: Any, nu: Any) -> tuple[Array, Array]:
    """Cast to one float type, and cap ν where only rounding error separates it from infinity."""
    dtype = jnp.result_type(float, lengthscale, nu)
    cap = 1 / jnp.finfo(dtype).eps
    nu = jnp.asarray(nu, dtype)
    return jnp.asarray(lengthscale, dtype), jnp.where(nu > cap, cap, nu)


def _density(frequencies: np.ndarray, period: float, lengthscale: Array, nu: Array) -> Array:
    """Return (1 + ω²ℓ²/2ν)^(−ν−½), by logarithms because ω²ℓ²/2ν can overflow."""
    with np.errstate(divide="ignore"):
        log_omega = np.log(np.abs(frequencies) * (2 * math.pi / period))
    log_ratio = (2 * log_omega).astype(nu.dtype) + (2 * jnp.log(lengthscale) - jnp.log(2 * nu))
    return jnp.exp(-(nu + 0.5) * jax.nn.softplus(log_ratio))


@partial(jax.jit, static_argnums=(0, 1))  # so that all layers and programs share one trace
def _lattice_sums(size: int, period: float, lengthscale: Array, nu: Array) -> Array:
    """Return the sum over all integers q of the density at s + q·size, for s = 0…size//2."""
    near = np.abs(np.arange(size // 2 + 1) / size + np.arange(-_ALIASES, _ALIASES)[:, None])
    near_weights = ndtr((_ALIASES / 2 - near) / _WINDOW_WIDTH).astype(nu.dtype)
    near_sums = jnp.sum(near_weights * _density(near * size, period, lengthscale, nu), axis=0)

    far = np.exp(np.arange(0, math.log(_TAIL_END), _TAIL_LOG_STEP))
    far_weights = _TAIL_LOG_STEP * far * ndtr((far - _ALIASES / 2) / _WINDOW_WIDTH)
    far_terms = far_weights.astype(nu.dtype) * _density(far * size, period, lengthscale, nu)
    # From the last node on, the density is a power law or nil, so the terms are a geometric series.
    remainder = far_terms[-1] / -jnp.expm1(-2 * _TAIL_LOG_STEP * nu)
    return near_sums + 2 * (jnp.sum(far_terms[:-1]) + remainder)
