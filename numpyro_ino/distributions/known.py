"""Conditioning each predicted function on those of its own values that are known."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.transforms import Transform
from numpyro_ino.linalg.matrices import keep_only, plus_diagonal, reciprocal, safe_sqrt
from numpyro_ino.precision import is_concrete, to_numpy


@dataclass(frozen=True)
class Conditional:
    """A prediction given some of its values, which have its noise.

    Attributes:
        gaussian: The result. With noise, it equals the known values where they are known.
        gains: `(count, size, size)`: how the mean of each value moves with each known one.
        varies: `(count, size)`, false at the values that the result repeats.
    """

    gaussian: Gaussian
    gains: Array
    varies: Array

    @classmethod
    def of(cls, prior: Gaussian, known: Array, transform: Transform, noisy: bool) -> "Conditional":
        """Condition a `prior` that has a `predictive` covariance.

        Args:
            known: Outputs of the shape of its mean, after `transform`; NaN where they are unknown.
            noisy: Whether the result is to have noise.
        """
        assert prior.predictive is not None
        domain, backend, count = prior.domain, prior.predictive.backend, len(known)
        seen, fixed = jnp.isfinite(known), domain.fixed[..., None]
        values = transform.inverse(jnp.where(seen, known, transform(prior.mean)))
        errors = jnp.where(seen, values - prior.mean, 0)
        # The two ends of a periodic axis are one point, of which either may be known.
        totals, copies = (domain.spread(domain.collect(x)) for x in (errors, seen * 1.0))
        errors = jnp.where(fixed, errors, totals * reciprocal(copies))
        seen = jnp.where(fixed, seen, copies > 0)

        unit, noise = safe_sqrt(prior.variance), prior.white_variance
        inverse, counted = (
            x.reshape(count, -1) for x in (reciprocal(unit), seen & domain.free[..., None])
        )
        smooth = prior.matrices()
        rows = (inverse * counted)[..., None] * smooth
        among = plus_diagonal(rows * inverse[:, None], noise.reshape(count, -1) * inverse**2)
        root = backend.root(keep_only(among, counted), jnp.ones(()))
        half = backend.solve(root, rows)
        gains = backend.solve_adjoint(root, half).mT * (inverse * counted)[:, None]
        mean = prior.mean + (gains @ errors.reshape(count, -1, 1)).reshape(errors.shape)
        varies = ~seen if noisy else jnp.ones_like(seen)
        mean = jnp.where(varies, mean, prior.mean + errors)
        noise = noise if noisy else noise * fixed
        result = Gaussian.of_matrices(domain, backend, mean, smooth - half.mT @ half, noise, unit)
        walls = result.white_variance * fixed * varies
        result = replace(result, output_scale=result.output_scale * varies, unlearnt_variance=walls)
        return cls(result, gains, varies.reshape(count, -1))

    def between(self, prior: Array) -> Array:
        """The covariance `(count, size, count, size)` between different functions' errors."""
        kept = self.varies[..., None] * (jnp.eye(self.gains.shape[-1]) - self.gains)
        return jnp.einsum("iax,ixjy,jby->iajb", kept, prior, kept)

    def deviations(self, smooth: Array, white: Array, keeps_white: Any) -> Array:
        """Draws of those errors, from the prior's two parts, `(count, size, columns)` each."""
        return self.varies[..., None] * (
            smooth + keeps_white * white - self.gains @ (smooth + white)
        )


def repeating(gaussian: Gaussian, known: Array, transform: Transform) -> Gaussian:
    """`gaussian`, but that it equals the outputs `known` wherever those are not NaN."""
    seen, columns = jnp.isfinite(known), gaussian.columns
    values = transform.inverse(jnp.where(seen, known, transform(gaussian.mean)))
    return replace(
        gaussian,
        mean=jnp.where(seen, values, gaussian.mean),
        output_scale=gaussian.output_scale * ~seen,
        columns=None if columns is None else columns * ~seen[..., None],
    )


def check_known(known: Array | None, transform: Transform) -> None:
    """Refuse `known` outputs that `transform` cannot produce."""
    if known is None or not is_concrete((known, transform)):
        return
    if (impossible := np.isfinite(known) & ~np.isfinite(to_numpy(transform).inverse(known))).any():
        raise ValueError(
            f"known holds {known[impossible][0]}, which the model's transform cannot produce. "
            "Correct that value, or mark it unknown with NaN."
        )
