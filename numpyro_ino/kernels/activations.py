"""Activations. At infinite width each one maps a covariance through its dual, E φ(a) φ(b)."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import gammaincinv

from numpyro_ino.checks import check_count
from numpyro_ino.covariance.forms import Form, Lags
from numpyro_ino.covariance.pairs import Diagonal
from numpyro_ino.covariance.structure import CovarianceMap, Structure
from numpyro_ino.covariance.tangent import Kernels, TangentMap, evaluated
from numpyro_ino.domains.space import Space
from numpyro_ino.kernels import duals, twins
from numpyro_ino.kernels.parameters import Scalar, function, parameter
from numpyro_ino.kernels.pointwise import Pointwise
from numpyro_ino.kernels.twins import Slot, Twin
from numpyro_ino.precision import is_concrete

LARGEST_SERIES_ERROR = 3e-4
_FEWEST_TERMS = 128
# A variance above this comes from a sampler's diverging step, which the sampler itself rejects.
_RUNAWAY_VARIANCE = 1e30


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

    def summarise_derivative(self, variance: Array) -> Array:
        """As `summarise`, for `derivative_dual`."""
        return self.summarise(variance)

    def derivative_dual(self, left: Array, right: Array, covariance: Array) -> Array:
        """E φ′(a) φ′(b), which is the derivative of an exact `dual` in the covariance.

        An approximate rule loses accuracy by being differentiated, and so should give its own.
        """
        dual = partial(self.dual, left, right)
        return jax.jvp(dual, (covariance,), (jnp.ones_like(covariance),))[1]

    def structure(self, incoming: Structure, space: Space) -> Structure:
        if not incoming.gaussian:
            raise ValueError(
                f"{self} must follow a random linear layer, or the result is no Gaussian process. "
                f"Add one before it, as in MaternConv(lengthscale, nu) >> {self} or "
                f"Linear() >> {self}."
            )
        return replace(incoming, gaussian=False, factored=False)

    def bind(self, diagonal: Form) -> CovarianceMap:
        return _entrywise(self.summarise, self.dual, diagonal)

    def bind_tangent(self, diagonal: Form) -> TangentMap:
        dual = self.bind(diagonal)
        derivative = _entrywise(self.summarise_derivative, self.derivative_dual, diagonal)

        def step(incoming: Kernels) -> Kernels:
            covariance = evaluated(incoming.covariance)
            if incoming.tangent is None:
                return Kernels(dual(covariance))
            tangent = covariance if incoming.are_equal else evaluated(incoming.tangent)
            return Kernels(dual(covariance), derivative(covariance).scaled(tangent.values))

        return step

    def twin(self, slot: Slot, key: Array) -> Twin:
        return twins.Elementwise(twins.Fixed(self))


def _entrywise(
    summarise: Callable[[Array], Array], rule: Callable[..., Array], diagonal: Form
) -> CovarianceMap:
    """The map that applies `rule` to each covariance, with the summaries of its two variances."""
    diagonal = evaluated(diagonal)
    assert isinstance(diagonal.pairs, Diagonal)
    space, count = diagonal.space, diagonal.pairs.count
    spare = (1,) * space.ndim
    if isinstance(diagonal, Lags):
        variance = jnp.broadcast_to(diagonal.values[(0,) * (space.ndim + 1)], count)
        left = right = summarise(jnp.maximum(variance, 0).reshape(*spare, count))
    else:
        points = tuple(np.indices(space.shape, sparse=True))
        variance = diagonal.at_every_point()[*points, *points, 0]
        variance = jnp.maximum(jnp.broadcast_to(variance, (*space.shape, count)), 0)
        left = summarise(variance.reshape(*space.shape, *spare, count))
        right = summarise(variance.reshape(*spare, *space.shape, count))

    def step(form: Form) -> Form:
        form, pairs = evaluated(form), form.pairs
        assert type(form) is type(diagonal)
        return replace(form, values=rule(pairs.left(left), pairs.right(right), form.values))

    return step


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


class Cos(Nonlinearity):
    """√2 cos(s x + b), where each channel has its own phase b and its own speed s.

    Its covariance is a Matérn function of the distance between the two values that come in, with a
    lengthscale of 1. So the variance of the layer before it acts as an inverse squared lengthscale.

    Args:
        nu: 1.5 or 2.5; or infinite, for the squared exponential.

    Examples:
        >>> from numpyro_ino import FourierConv, Linear
        >>> FourierConv(4) >> Cos(1.5) >> Linear()
        FourierConv(4) >> Cos(1.5) >> Linear()
    """

    nu: float = eqx.field(static=True)

    def __init__(self, nu: float = np.inf) -> None:
        if not (is_concrete(nu) and np.ndim(nu) == 0 and nu in (1.5, 2.5, np.inf)):
            raise ValueError(
                f"Cos takes nu = 1.5, 2.5 or inf, not {nu}. To infer the smoothness, add two "
                "branches, and infer their variances."
            )
        self.nu = float(nu)

    def __call__(self, x: Array) -> Array:
        """The speeds are quantiles of Student's scale, and the phases follow the golden ratio."""
        ranks = np.arange(x.shape[-1]) + 0.5
        speeds = (
            1 if self.nu == np.inf else (self.nu / gammaincinv(self.nu, ranks / len(ranks))) ** 0.5
        )
        speeds, phases = (
            np.asarray(y, x.dtype) for y in (speeds, np.pi * (5**0.5 - 1) * ranks % (2 * np.pi))
        )
        return 2**0.5 * jnp.cos(speeds * x + phases)

    def dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return duals.matern(left + right - 2 * covariance, self.nu)


class Tanh(Nonlinearity):
    """The hyperbolic tangent, by a rule that is within 2e-5 at any variance.

    Examples:
        >>> from numpyro_ino import FourierConv, Linear
        >>> kernel = FourierConv(4) >> Tanh() >> Linear()
    """

    def __call__(self, x: Array) -> Array:
        return jnp.tanh(x)

    def dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return duals.tanh(left, right, covariance)

    def derivative_dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return duals.tanh_derivative(left, right, covariance)


class Sigmoid(Nonlinearity):
    """The logistic function, by a rule that is within 2e-5 at any variance.

    Examples:
        >>> from numpyro_ino import FourierConv, Linear
        >>> kernel = FourierConv(4) >> Sigmoid() >> Linear()
    """

    def __call__(self, x: Array) -> Array:
        return jax.nn.sigmoid(x)

    def dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return duals.sigmoid(left, right, covariance)

    def derivative_dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return duals.sigmoid_derivative(left, right, covariance)


class ELU(Nonlinearity):
    """x above 0 and exp(x) − 1 below, by a rule that is within 2e-5 at any variance.

    Examples:
        >>> from numpyro_ino import FourierConv, Linear
        >>> kernel = FourierConv(4) >> ELU() >> Linear()
    """

    def __call__(self, x: Array) -> Array:
        return jax.nn.elu(x)

    def dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return duals.elu(left, right, covariance)

    def derivative_dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return duals.elu_derivative(left, right, covariance)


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
    """Any elementwise JAX function, through its Hermite series.

    If the series misses E φ² by more than 3e-4 of it, computing the covariance raises an error,
    under `jit` too. That happens if `fn` jumps away from 0, or oscillates or explodes over the
    spread of its input.

    Args:
        terms: How many terms are summed one by one; at least 128 are. The rest are integrated.

    Examples:
        >>> Activation(jax.nn.softplus)
        Activation(softplus)
    """

    fn: Callable[[Array], Array]
    terms: int = eqx.field(static=True)

    def __init__(self, fn: Callable[[Array], Array], terms: int = _FEWEST_TERMS) -> None:
        check_count("terms", terms)
        self.fn = function("Activation", fn, "fn(x)")
        self.terms = int(terms)

    def __call__(self, x: Array) -> Array:
        return self.fn(x)

    def summarise(self, variance: Array) -> Array:
        try:
            jax.eval_shape(lambda x: self.fn(x), 0.0)
        except (TypeError, ValueError, IndexError) as error:
            raise TypeError(
                f"{self} needs a function that JAX can apply to each number alone, such as "
                "jnp.tanh. Write it with jax.numpy, and do not mix values, as softmax does."
            ) from error
        return self._series(self.fn, variance, "")

    def summarise_derivative(self, variance: Array) -> Array:
        return self._series(jax.tree_util.Partial(_slope, self.fn), variance, "the derivative of ")

    def dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return duals.hermite_series(left[1:], right[1:], left[0], right[0], covariance)

    def derivative_dual(self, left: Array, right: Array, covariance: Array) -> Array:
        return self.dual(left, right, covariance)

    def _series(self, fn: Callable[[Array], Array], variance: Array, prefix: str) -> Array:
        """The variance, and then the coefficients of `fn`."""
        terms = max(self.terms + self.terms % 2, _FEWEST_TERMS)
        parts = (duals.hermite_coefficients, duals.high_coefficients)
        coefficients = jnp.concatenate([part(fn, terms, variance) for part in parts])
        fixed, *given = jax.lax.stop_gradient((fn, variance, coefficients))
        accurate = duals.series_error(fixed, terms, *given) <= LARGEST_SERIES_ERROR
        variance = eqx.error_if(
            variance,
            ~accurate & (variance < _RUNAWAY_VARIANCE),
            f"The Hermite series of {prefix}{self} is not accurate at the variance of the layer "
            "before it: over that spread the function oscillates, explodes, is not finite, or "
            "jumps away from 0. Lower that variance or bound its prior, raise terms, smooth the "
            "jump, or use a built-in activation.",
            on_error="raise",
        )
        return jnp.concatenate([variance[None], coefficients])


def _slope(fn: Callable[[Array], Array], x: Array) -> Array:
    """The derivative that gradient descent sees, which is 0 on both sides of a jump."""
    return jax.jvp(lambda x: fn(x).astype(x.dtype), (x,), (jnp.ones_like(x),))[1]
