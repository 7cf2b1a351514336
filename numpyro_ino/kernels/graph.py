"""The convolution that needs nothing but a Laplacian."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.checks import as_floats
from numpyro_ino.covariance.expansions import FilterBank, through_filters
from numpyro_ino.covariance.forms import Form, Lags
from numpyro_ino.covariance.patches import space_around
from numpyro_ino.covariance.structure import CovarianceMap, Separability, Structure
from numpyro_ino.domains.space import Nodes, Space
from numpyro_ino.domains.spectral.torus import Torus, as_torus
from numpyro_ino.domains.symmetry import Group
from numpyro_ino.kernels import twins
from numpyro_ino.kernels.base import Kernel, keeping_stationarity
from numpyro_ino.kernels.diffusion import MeshDiffusion, TorusDiffusion
from numpyro_ino.kernels.parameters import parameter
from numpyro_ino.kernels.twins import Slot, Twin
from numpyro_ino.precision import is_concrete


class GraphConv(Kernel):
    """Diffuse the input over each of some radii, and mix the results at random.

    Diffusing over the radius r is exp(−r²Δ/2), which in open space is a Gaussian blur of that
    standard deviation. It follows the domain round holes and along surfaces, and works on graphs.

    Args:
        radii: One or several, in the domain's units. Radius 0 leaves the input as it is.
        variance: That of each radius's weights: a number, one for each radius, or a covariance
            matrix between the radii.
        absorbing: Whether the diffusion is held at zero on fixed nodes and Dirichlet walls.

    Examples:
        >>> GraphConv([0, 0.5], [1, 2])
        GraphConv([0.0, 0.5], [1.0, 2.0])
    """

    radii: Array
    variance: Array
    absorbing: bool = eqx.field(static=True)

    def __init__(
        self, radii: float | Sequence[float] | Array, variance: Any = 1, *, absorbing: bool = False
    ) -> None:
        self.radii = parameter("radii", radii, "zero or more, and finite", vector_over="radius")
        self.variance = _checked_variance(variance, np.size(self.radii))
        self.absorbing = bool(absorbing)

    def structure(self, incoming: Structure, space: Space) -> Structure:
        if not self._is_stationary(space):
            incoming = replace(incoming, stationary=False)
        return replace(keeping_stationarity(self, incoming), factored=False)

    def has_entries(self, incoming: Structure) -> bool:
        return incoming.factored or incoming.separability is Separability.CONSTANT

    def is_invariant(self, group: Group) -> bool:
        return True

    def filters(self, space: Space) -> FilterBank:
        """The diffusions."""
        times = jnp.ravel(jnp.asarray(self.radii)) ** 2 / 2
        if isinstance(space, Nodes):
            return MeshDiffusion(space.mesh if self.absorbing else space.mesh.padded(), times)
        return TorusDiffusion(as_torus(space), times, self.absorbing)

    @property
    def mixing(self) -> Array:
        """The covariance between the radii's weights."""
        variance = jnp.asarray(self.variance)
        if variance.ndim == 2:
            return (variance + variance.T) / 2
        return variance * jnp.eye(np.size(self.radii))

    def bind(self, diagonal: Form) -> CovarianceMap:
        space = diagonal.space
        bank = self.filters(space_around(space))
        if not (isinstance(diagonal, Lags) and self._is_stationary(space)):
            return through_filters(bank, self.mixing, diagonal)
        assert isinstance(bank, TorusDiffusion)
        torus, times = bank.torus, (bank.times[:, None] + bank.times).ravel()
        each = jax.vmap(lambda t: torus.separable([bank.gains(t, k) for k in range(torus.ndim)]))
        gains = jnp.tensordot(self.mixing.ravel(), each(times), 1)
        return lambda form: Lags(torus, form.pairs, torus.synthesise(form.spectrum(), gains))

    def twin(self, slot: Slot, key: Array) -> Twin:
        return twins.Combination.draw(self, self.mixing, slot, key)

    def _is_stationary(self, space: Space) -> bool:
        return isinstance(space, Torus) and not (self.absorbing and any(space.dirichlet))

    def __repr__(self) -> str:
        return super().__repr__()[:-1] + ", absorbing=True" * self.absorbing + ")"


def _checked_variance(variance: Any, count: int) -> Any:
    array = as_floats("variance", variance)
    if array.shape not in ((), (count,), (count, count)):
        raise ValueError(
            f"variance has shape {array.shape}, but there are {count} radii. Give one number, one "
            f"for each radius, or a covariance matrix ({count}, {count})."
        )
    if array.ndim < 2:
        return parameter("variance", variance, "zero or more, and finite", vector_over="radius")
    if not is_concrete(array):
        return array
    array = np.asarray(variance, float)
    slack = 1e-6 * np.abs(array).max()
    valid = np.isfinite(slack) and np.abs(array - array.T).max() <= slack
    if not (valid and np.linalg.eigvalsh(array)[0] >= -slack):
        raise ValueError(
            "variance is a matrix, but no covariance: it must be finite, symmetric and positive "
            "semi-definite. Build it as root @ root.T."
        )
    return array
