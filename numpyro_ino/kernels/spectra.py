"""Matérn spectra on a mesh and on each axis of a torus, and the gains of filters that have them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.nodes import NodeCovariance
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.domains.spectral.torus import Torus
from numpyro_ino.kernels import matern
from numpyro_ino.kernels.parameters import PerAxis, Scalar, on_axis


def matern_spectra(torus: Torus, lengthscale: PerAxis, nu: PerAxis) -> list[Array]:
    """S(s) on each axis, for s = 0…size//2."""
    return [
        matern.spectrum(np.arange(size // 2 + 1), period, on_axis(lengthscale, k), on_axis(nu, k))
        for k, (size, period) in enumerate(zip(torus.shape, torus.period, strict=True))
    ]


def aliased_spectra(torus: Torus, lengthscale: PerAxis, nu: PerAxis) -> list[Array]:
    """The Fourier coefficients of the Matérn correlation at each axis's lags, for s = 0…size//2."""
    return [
        matern.aliased_spectrum(size, period, on_axis(lengthscale, k), on_axis(nu, k))
        for k, (size, period) in enumerate(zip(torus.shape, torus.period, strict=True))
    ]


def matern_correlation(torus: Torus, lengthscale: PerAxis, nu: PerAxis) -> Array:
    """The Matérn correlation by lag, `(*torus.lag_shape, 1, 1)`."""
    spectrum = torus.size * torus.separable(aliased_spectra(torus, lengthscale, nu))
    return torus.synthesise((spectrum * torus.cosines)[..., None, None])


def mesh_matern(mesh: Mesh, lengthscale: PerAxis, nu: PerAxis) -> NodeCovariance:
    """The Matérn correlation on a mesh. The weighted mean of its diagonal is 1."""
    pairs, (scale, smoothness) = mesh.eigenpairs(), matern.as_floats(lengthscale, nu)
    with np.errstate(divide="ignore"):
        log_values = np.log(np.r_[pairs.values, pairs.omitted])
    log_ratio = log_values + (2 * jnp.log(scale) - jnp.log(2 * smoothness))
    log_density = -(smoothness + mesh.dimension / 2) * jax.nn.softplus(log_ratio)
    shares = jax.nn.softmax(log_density + np.log(np.r_[np.ones(len(pairs.values)), pairs.counts]))
    kept, omitted = jnp.split(mesh.volume * shares, [len(pairs.values)])
    return NodeCovariance(mesh, kept, omitted.sum() / mesh.weights[mesh.free].sum())


def filter_gains(torus: Torus, spectra: Sequence[Array], variance: Scalar) -> Array:
    """σ²|X|²S(s) for each coefficient."""
    return (
        variance * torus.volume**2 * torus.separable(list(map(halve_nyquist, spectra, torus.shape)))
    )


def halve_nyquist(spectrum: Array, size: int) -> Array:
    """The interpolant puts half of the Nyquist coefficient at each sign: half its power stays."""
    return spectrum * np.where(2 * np.arange(len(spectrum)) == size, 0.5, 1.0)
