"""What a solver is given, apart from the covariance.

A solver sees one channel set at a time: the output channels that have the same noise and the same
missing values, and so share a factorisation.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.domains.base import Domain
from numpyro_ino.linalg.matrices import ABSENT
from numpyro_ino.pytree import Pytree


class Observations(Pytree):
    """The outputs of one channel set.

    Attributes:
        residuals: `(n, *domain.shape, channels)`, the outputs less their prior mean; 0 if missing.
        noise_variance: It broadcasts against `(n, *domain.shape)` and has as many axes.
        observed: `(n, *domain.shape)`, or None if all are.
        missing: The most values that any channel set misses, or None if that is not known.
        scattered: Likewise, but without the nodes that every function misses.
        kept: The most values that any channel set has, or None for all or if that is not known.
        present: `(n, 1, ...)`, false for functions that conditioning ignores; None if all count.
    """

    residuals: Array
    noise_variance: Array
    observed: Array | None = None
    missing: int | None = eqx.field(static=True, default=0)
    scattered: int | None = eqx.field(static=True, default=0)
    present: Array | None = None
    kept: int | None = eqx.field(static=True, default=None)

    @property
    def noise_by_function(self) -> Array:
        """The variance `(n,)` or `(1,)` of uniform noise; `ABSENT` where not `present`."""
        noise = self.noise_variance.ravel()
        return noise if self.present is None else jnp.where(self.present.ravel(), noise, ABSENT)

    @property
    def is_present(self) -> Array:
        """`present` as `(n,)`, with its default filled in."""
        return jnp.ones(len(self.residuals), bool) if self.present is None else self.present.ravel()

    def gaps(self, domain: Domain) -> Array:
        """What the present functions miss at the free nodes, `(n, *domain.shape)`."""
        assert self.observed is not None
        gaps = ~self.observed & domain.free
        return gaps if self.present is None else gaps & self.present

    def flatten(self, domain: Domain) -> tuple[Array, Array, Array]:
        """By row of the covariance: the noise's variance, the residuals, and whether they count."""
        shape = self.residuals.shape[:-1]
        kept = domain.free if self.observed is None else domain.free & self.observed
        kept = kept if self.present is None else kept & self.present
        noise, kept = (
            jnp.broadcast_to(x, shape).ravel()
            for x in (self.noise_variance * domain.noise_factor, kept)
        )
        return noise, self.residuals.reshape(len(kept), -1), kept


class NoiseStructure(NamedTuple):
    """What is known in advance of the noise and the missing values, by which a solver is chosen.

    Attributes:
        shape: The noise's, against `(n, *domain.shape)`.
        missing, scattered, kept: As in `Observations`.
        channel_sets: How many factorisations are held at once.
        values: The noise itself, with the outputs' axes, if that is known.
    """

    shape: tuple[int, ...] = (1, 1)
    missing: int | None = 0
    channel_sets: int = 1
    scattered: int | None = 0
    kept: int | None = None
    values: np.ndarray | None = None

    @classmethod
    def of(cls, noise: Any, observed: Any, **counts: Any) -> "NoiseStructure":
        """From `noise` and `observed`, or None, which have the outputs' axes; and the `counts`."""
        sets = max(noise.shape[-1], 1 if observed is None else observed.shape[-1])
        values = noise if isinstance(noise, np.ndarray) else None
        return cls(noise.shape[:-1], channel_sets=sets, values=values, **counts)

    @property
    def vanishes(self) -> bool:
        """Whether the noise is known to be zero somewhere."""
        return self.values is not None and not self.values.all()
