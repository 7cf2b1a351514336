"""Activations. At infinite width each one maps a covariance through its dual, E φ(a) φ(b)."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.checks import check_count
from numpyro_ino.covariance.forms import Form, Full, Lags
from numpyro_ino.covariance.pairs import Diagonal, Pairs
from numpyro_ino.covariance.structure import CovarianceMap, Structure
from numpyro_ino.domains.space import Space
from numpyro_ino.kernels import duals, twins
from numpyro_ino.kernels.parameters import Scalar, function, parameter, show
from numpyro_ino.kernels.pointwise import Pointwise
from numpyro_ino.kernels.twins import Slot, Twin

LARGEST_HERMITE_TAIL = 1e-4


class Nonlinearity(Pointwise):
    """A function applied to each value of a Gaussian layer."""

    @abstractmethod
    def __call__(self, x: Array) -> Array:
        """The function φ itself."""

    def summarise(self, variance: Array) -> Array:
        """What `dual` needs of one side, given its variance. Extra axes go in front."""
        return variance

    @abstractmethod
    def dual(self, left: Array, right: Array, covariance: Array) -> Array:
        """E φ(a) φ(b), from the summaries of a and b and their covariance."""

    def structure(self, incoming: Structure, space: Space) -> Structure:
        if not incoming.gaussian:
            raise ValueError(
                f"{self} must follow a random linear layer, or the result is no Gaussian process. "
                f"Add one before it, as in MaternConv(lengthscale, nu) >> {self} or "
                f"Linear() >> {self}."
            )
        return replace(incoming, gaussian=False, factored=False)

    def bind(self, diagonal: Form) -> CovarianceMap:
        diagonal = diagonal.materialize()
        assert isinstance(diagonal.pairs, Diagonal)
        space, count = diagonal.space, diagonal.pairs.count
        spare = (1,) * space.ndim

        def apply(left: Array, right: Array, pairs: Pairs, values: Array) -> Array:
            return self.dual(pairs.left(left), pairs.right(right), values)

        if isinstance(diagonal, Lags):
            variance = jnp.broadcast_to(diagonal.values[(0,) * (space.ndim + 1)], count)
            both = self.summarise(jnp.maximum(variance, 0).reshape(*spare, count))

            def stationary(form: Form) -> Lags:
                form = form.materialize()
                assert isinstance(form, Lags)
                return Lags(space, form.pairs, apply(both, both, form.pairs, form.values))

            return stationary

        points = tuple(np.indices(space.shape, sparse=True))
        variance = diagonal.full().at_every_point()[*points, *points, 0]
        variance = jnp.maximum(jnp.broadcast_to(variance, (*space.shape, count)), 0)
        left = self.summarise(variance.reshape(*space.shape, *spare, count))
        right = self.summarise(variance.reshape(*spare, *space.shape, count))
        return lambda form: Full(
            space, form.pairs, apply(left, right, form.pairs, form.full().values)
        )

    def twin(self, slot: Slot, key: Array) -> Twin:
        return twins.Elementwise(twins.Fixed(self))


class ReLU(Nonlinearity):
    """max(x, 0). It is homogeneous, so infer the variance before it or after it, not both.

    Examples:
        >>> from numpyro_ino import FourierConv, Linear
        >>> kernel = FourierConv(4) >> ReLU() >> Linear()
    """

    def __call__(self, x: Array) -> Array:
        return jax.nn.relu(x)

    def dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return duals.relu(left, right, covariance)


class Erf(Nonlinearity):
    """The error function: smooth and bounded, and the usual choice for smooth operators.

    Examples:
        >>> from numpyro_ino import FourierConv, Linear
        >>> kernel = FourierConv(4) >> Erf() >> Linear()
    """

    def __call__(self, x: Array) -> Array:
        return jax.scipy.special.erf(x)

    def dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return duals.erf(left, right, covariance)


class GELU(Nonlinearity):
    """x Φ(x), with Φ the normal distribution function, and not its tanh approximation.

    Examples:
        >>> from numpyro_ino import FourierConv, Linear
        >>> kernel = FourierConv(4) >> GELU() >> Linear()
    """

    def __call__(self, x: Array) -> Array:
        return jax.nn.gelu(x, approximate=False)

    def dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return duals.gelu(left, right, covariance)


class Sin(Nonlinearity):
    """The sine.

    Examples:
        >>> from numpyro_ino import FourierConv, Linear
        >>> kernel = FourierConv(4) >> Sin() >> Linear()
    """

    def __call__(self, x: Array) -> Array:
        return jnp.sin(x)

    def dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return duals.sin(left, right, covariance)


class Tanh(Nonlinearity):
    """The hyperbolic tangent, by a rule that holds 1e-4 for variances up to 100.

    Examples:
        >>> from numpyro_ino import FourierConv, Linear
        >>> kernel = FourierConv(4) >> Tanh() >> Linear()
    """

    def __call__(self, x: Array) -> Array:
        return jnp.tanh(x)

    def dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return duals.tanh(left, right, covariance)


class Sigmoid(Nonlinearity):
    """The logistic function, by a rule that holds 1e-4 for variances up to 100.

    Examples:
        >>> from numpyro_ino import FourierConv, Linear
        >>> kernel = FourierConv(4) >> Sigmoid() >> Linear()
    """

    def __call__(self, x: Array) -> Array:
        return jax.nn.sigmoid(x)

    def dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return duals.sigmoid(left, right, covariance)


class ELU(Nonlinearity):
    """x above 0 and exp(x) − 1 below, by a rule that holds 1e-4 for variances up to 100.

    Examples:
        >>> from numpyro_ino import FourierConv, Linear
        >>> kernel = FourierConv(4) >> ELU() >> Linear()
    """

    def __call__(self, x: Array) -> Array:
        return jax.nn.elu(x)

    def dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return duals.elu(left, right, covariance)


class LeakyReLU(Nonlinearity):
    """x above 0, and `slope` times x below. The slope can be inferred.

    Examples:
        >>> from numpyro_ino import FourierConv, Linear
        >>> kernel = FourierConv(4) >> LeakyReLU(0.1) >> Linear()
    """

    slope: Scalar

    def __init__(self, slope: Scalar = 0.01) -> None:
        self.slope = parameter("slope", slope, "finite")

    def __call__(self, x: Array) -> Array:
        return jax.nn.leaky_relu(x, self.slope)

    def dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return duals.leaky_relu(left, right, covariance, self.slope)


class Activation(Nonlinearity):
    """Any elementwise JAX function, through the first `terms` of its Hermite series.

    It warns if the series leaves out more than 1e-4 of the variance, as happens when the layer
    before has a large variance or `fn` jumps.

    Examples:
        >>> Activation(jax.nn.softplus, 64)
        Activation(softplus, 64)
    """

    fn: Callable[[Array], Array]
    terms: int = eqx.field(static=True)

    def __init__(self, fn: Callable[[Array], Array], terms: int = 128) -> None:
        check_count("terms", terms)
        self.fn = function("Activation", fn, "fn(x)")
        self.terms = int(terms)

    def __call__(self, x: Array) -> Array:
        return self.fn(x)

    def summarise(self, variance: Array) -> Array:
        fn, extremes = jax.lax.stop_gradient((self.fn, jnp.stack([variance.min(), variance.max()])))
        tail = duals.hermite_tail(fn, self.terms, extremes).max()
        jax.debug.callback(partial(_warn_of_tail, show(self.fn), self.terms), tail)
        coefficients = duals.hermite_coefficients(self.fn, self.terms, variance)
        return jnp.concatenate([variance[None], coefficients])

    def dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return duals.hermite_series(left[1:], right[1:], left[0], right[0], covariance)


def _warn_of_tail(name: str, terms: int, tail: Array) -> None:
    # The text holds no figure, so that Python shows it once and not at every step of a sampler.
    if np.asarray(tail) > LARGEST_HERMITE_TAIL:
        warnings.warn(
            f"The Hermite series of Activation({name}, terms={terms}) has a tail above "
            f"{LARGEST_HERMITE_TAIL:g} of the variance. Raise terms, lower the variance of the "
            "layer before it, or use a built-in activation.",
            stacklevel=1,
        )
