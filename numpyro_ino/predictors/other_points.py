"""A surrogate's prediction at points other than its training nodes.

It predicts at the training nodes, where it is calibrated, and interpolates in the user's units.
The error of interpolating, which it estimates from the prediction itself, widens the bands.
"""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.transforms import Affine, Transform, Warp
from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.matrices import safe_sqrt
from numpyro_ino.precision import to_numpy
from numpyro_ino.predictors.bands import with_spectrum
from numpyro_ino.predictors.calibration import Calibration
from numpyro_ino.pytree import Pytree

# In samples and densities, this share of the interpolation's error is independent between points.
_WHITE_SHARE = 0.5


class OtherPoints(Pytree):
    """Maps a `Gaussian` on the training domain, `source`, to one on `target`.

    Attributes:
        transform: What maps the values on `source` to the outputs: nothing, or the exponential.
        target_transform: Likewise on `target`.
    """

    source: Domain = eqx.field(static=True)
    target: Domain = eqx.field(static=True)
    transform: Transform
    target_transform: Transform
    calibration: Calibration | None

    @classmethod
    def of(
        cls, source: Domain, target: Domain, transform: Transform, calibration: Calibration | None
    ) -> "OtherPoints":
        moved = transform
        if isinstance(transform, Warp):
            with jax.core.eval_context():
                offset = to_numpy(source.interpolate_linearly(transform.outer.offset, target))
            moved = replace(transform, outer=Affine(offset, np.ones((1,) * offset.ndim)))
        return cls(source, target, transform, moved, calibration)

    def __call__(self, gaussian: Gaussian, noise: Array | None, shape: Gaussian | None) -> Gaussian:
        """Interpolate `gaussian`.

        Args:
            noise: The variance of the noise on `target`, if `gaussian` has none of its own.
            shape: The process's own prediction on `target`, if its correlation is needed.
        """
        slope = jnp.exp(self.transform.log_slope(gaussian.mean))
        centre, fixed = self.transform(gaussian.mean), self.target.fixed[..., None]
        mean, target_slope = self._smoothly(centre), self._linearly(slope)
        error = self.source.interpolation_error(centre, self.target) * ~self._on_walls
        if isinstance(self.target_transform, Warp):
            # A positive value cannot be known to lie much nearer to its bound than its own error.
            least = jnp.maximum(safe_sqrt(error) / 2, 1e-12 * target_slope)
            median = jnp.maximum(mean - self.target_transform.outer.offset, least)
            mean, error = jnp.log(median), jnp.log1p(error / median**2)
        std = self._linearly(slope * safe_sqrt(replace(gaussian, columns=None).variance))
        own, columns = (std / target_slope) ** 2, gaussian.columns
        if columns is not None:
            moved = self._smoothly((slope[..., None] * columns).reshape(*centre.shape[:-1], -1))
            columns = moved.reshape(*mean.shape, -1) / target_slope[..., None]
        given = 0 if noise is None else noise * self.target.noise_factor[..., None]
        variance, ones = own + error + given, jnp.ones((1,) * mean.ndim)
        result = Gaussian(self.target, mean, variance * ~fixed, 0 * ones, ones, None)
        if shape is not None:
            white = self._noise_share(gaussian, noise) * own + _WHITE_SHARE * error + given
            result = self._correlated(replace(shape, mean=mean), white, variance * ~fixed)
        return replace(result, columns=columns, unlearnt_variance=variance * fixed)

    def _correlated(self, shape: Gaussian, white: Array, variance: Array) -> Gaussian:
        """`shape`'s correlation, or the held-out errors', with this `variance` and `white` part."""
        free, space = self.target.free, range(1, self.target.ndim + 1)
        if self.calibration and self.calibration.spectrum is not None and not shape.is_coupled:
            shape = with_spectrum(shape, self.calibration.spectrum, white, variance)
        else:
            share = (white / jnp.where(variance > 0, variance, 1))[:, free].mean(1).clip(0, 0.999)
            noise = shape.latent_variance[:, free].mean(1) * share / (1 - share)
            shape = replace(shape, noise_variance=jnp.expand_dims(noise, space))
        # A probe on a fixed node has no variance, but a density must divide by it.
        return shape.with_own_variance(jnp.maximum(variance, 1e-24 * variance.max()))

    def _noise_share(self, gaussian: Gaussian, given: Array | None) -> Any:
        """The share of the variance at the nodes that is white noise."""
        if given is not None:
            return 0
        if self.calibration is not None and self.calibration.spectrum is not None:
            return self.calibration.white * self.calibration.noise_share
        noise = jnp.broadcast_to(gaussian.noise_variance, gaussian.mean.shape)[:, self.source.free]
        latent = gaussian.latent_variance[:, self.source.free]
        return jnp.expand_dims((noise / (noise + latent)).mean(1), range(1, self.target.ndim + 1))

    @property
    def _wall_weights(self) -> np.ndarray:
        """The weight that each node of `target` gives to fixed nodes, `(1, *shape, 1)`."""
        with jax.core.eval_context():
            fixed = self.source.fixed[None, ..., None] * 1.0
            return np.asarray(self.source.interpolate_linearly(fixed, self.target))

    @property
    def _on_walls(self) -> np.ndarray:
        """The fixed nodes of `target` that have one of `source` beside them."""
        return (self._wall_weights > 0) & self.target.fixed[..., None]

    def _smoothly(self, functions: Array) -> Array:
        return self._keeping_walls(functions, self.source.interpolate(functions, self.target))

    def _linearly(self, functions: Array) -> Array:
        moved = self.source.interpolate_linearly(functions, self.target)
        return self._keeping_walls(functions, moved)

    def _keeping_walls(self, functions: Array, moved: Array) -> Array:
        """`moved`, in which fixed nodes take their values from fixed nodes alone."""
        if not (on_walls := self._on_walls).any():
            return moved
        walls = functions * self.source.fixed[..., None]
        totals = self.source.interpolate_linearly(walls, self.target)
        return jnp.where(on_walls, totals / np.where(on_walls, self._wall_weights, 1), moved)
