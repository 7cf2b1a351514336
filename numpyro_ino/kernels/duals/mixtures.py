"""Fast rules for activations whose duals have no elementary closed form.

Tanh and ELU are averages, over a width d, of erf(x / √2 d) and of its integral, and any two such
terms have an arcsine for their dual. Each rule keeps two widths, which depend on the variance, as
do their weights. It is the exact dual of that stand-in, so it is positive semi-definite.
Their derivatives are sharper, and have stand-ins of their own with three widths.

The tables hold polynomials in a bounded function of the variance, highest power first. They were
fitted to the exact duals (the averages above, by quadrature) by Levenberg-Marquardt, reweighted
towards the worst error, over every pair of about 30 variances from 1e-8 to 1e6 and correlations
from -1 to 1. Errors are relative to sqrt(E φ(a)² E φ(b)²).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.kernels.duals.elementary import (
    arcsin,
    arcsin_integral,
    horner,
    inverse_std,
    secant,
)

# In 2 / sqrt(1 + v) - 1: two widths, then their weights.
_TANH = (
    (-0.0085926, 0.0042369, -0.0122876, -0.0788519, 0.6153136),
    (-0.0077579, 0.0168746, -0.0200219, -0.1691243, 1.0785755),
    (-0.0063606, 0.0194247, -0.0357024, -0.1887857, 0.3725781),
    (0.0052555, -0.0235431, 0.0296240, 0.1845307, 0.4241158),
)

# In 2 sqrt(v) / (1 + sqrt(v)) - 1: two widths, their weights, then E elu(a) (1 + sqrt(v)) / v.
_ELU = (
    (0.0931623, 0.0729272, -0.1528007, -0.1005934, 0.0467756, 0.3711869, 0.3581629),
    (-0.0043247, 0.0086369, -0.1137478, -0.0759949, 0.1168143, 0.8171231, 1.2581555),
    (0.0320921, 0.0129217, -0.0572557, -0.0359674, 0.0675920, 0.1428820, 0.0774095),
    (-0.0363174, -0.0120860, 0.0725364, 0.0459481, -0.1333042, -0.0807810, 0.3032741),
    (0.0020884, -0.0027860, -0.0081436, -0.0062447, 0.0098888, 0.0831042, 0.3210302),
)

# As `_TANH`, with three widths.
_TANH_DERIVATIVE = (
    (-0.0020982, -0.0011451, 0.0021928, -0.0170334, 0.5005293),
    (-0.0024343, 0.0014874, 0.0024727, -0.0428511, 0.7756586),
    (-0.0009433, -0.0000835, -0.0077979, -0.0816072, 1.2506234),
    (-0.0031869, -0.0002344, 0.0059639, -0.0301868, 0.1104120),
    (0.0020450, 0.0015971, -0.0134470, -0.0321656, 0.4694715),
    (0.0009869, -0.0018015, 0.0069012, 0.0618580, 0.2177892),
)

# In the variable of `_ELU`: three widths, the weights of their erfs, those of the erfs' integrals,
# then (E elu′(a) - 1/2) (1 + sqrt(v)).
_ELU_DERIVATIVE = (
    (0.0078948, 0.0472654, 0.0301703, 0.0258766, 0.0217297, -0.0438434, 0.1723698, 0.2185286),
    (-0.0046394, 0.0054755, 0.0450432, 0.0257756, 0.1387150, 0.0187665, 0.3761311, 0.7699228),
    (-0.0037649, 0.0279363, 0.0515088, 0.0820766, 0.1514223, 0.2402463, 0.2645027, 1.8950327),
    (0.0016144, 0.0004183, 0.0089628, 0.0259104, 0.0049148, 0.0022286, 0.0435862, 0.0307689),
    (-0.0136698, -0.0202380, 0.0353203, -0.0275785, -0.0125727, 0.0372182, 0.0584905, 0.1794733),
    (0.0028316, 0.0380830, -0.0244257, -0.0725137, 0.0656270, -0.0453748, -0.1114817, 0.1913572),
    (-0.0137032, -0.0220084, -0.0105505, 0.0070062, 0.0230365, 0.0257303, 0.0457299, 0.0272490),
    (-0.0043654, -0.0085427, -0.0052310, 0.0053980, 0.0295078, -0.0050874, 0.0501389, 0.1862181),
    (0.0046007, 0.0075795, 0.0044581, -0.0122933, -0.0415143, -0.0108109, -0.0943664, 0.1840618),
    (0.0020722, 0.0077632, 0.0101526, -0.0021329, -0.0361379, -0.0790026, -0.0263008, 0.5231580),
)


class _Terms(NamedTuple):
    """The stand-in's terms, along the first axis."""

    weight: Array
    variance: Array  # v + width²
    inverse_std: Array

    @classmethod
    def at(cls, v: Array, widths_and_weights: list[Array]) -> "_Terms":
        widths, weights = jnp.split(jnp.stack(widths_and_weights), 2)
        variance = v + widths**2
        return cls(weights, variance, jax.lax.rsqrt(variance))


def _add_pairs(
    total: Array, dual: Callable[[Array, Array], Array], terms1: _Terms, terms2: _Terms, c: Array
) -> Array:
    """Add each pair of terms' weighted `dual(correlation, product of standard deviations)`."""

    def term(a: _Terms, b: _Terms) -> Array:
        scale = (a.variance * a.inverse_std) * (b.variance * b.inverse_std)
        return (a.weight * b.weight) * dual(c * (a.inverse_std * b.inverse_std), scale)

    return _add_terms(total, term, terms1, terms2)


def _add_terms(total: Array, term: Callable[..., Array], terms1: tuple, terms2: tuple) -> Array:
    """Add `term` of each pair. Both sides' arrays have their terms along the first axis."""

    # A rematerialised loop needs a quarter of the unrolled form's memory and compilation.
    @jax.checkpoint
    def add(total: Array, pair: tuple) -> tuple[Array, None]:
        return total + term(*pair), None

    left = jax.tree.map(lambda x: jnp.repeat(x, len(x), axis=0), terms1)
    right = jax.tree.map(lambda x: jnp.concatenate([x] * len(x)), terms2)
    return jax.lax.scan(add, total, (left, right))[0]


def _tanh_terms(v: Array, table: tuple = _TANH) -> _Terms:
    x = 2 * jax.lax.rsqrt(1.0 + v) - 1
    return _Terms.at(v, [horner(row, x) for row in table])


def _elu_terms(v: Array) -> tuple[Array, Array, _Terms]:
    """The stand-in's mean, the mean slope of its erfs, and its terms."""
    damping = 1 / (1 + v * inverse_std(v))
    *rows, mean = (horner(row, 1 - 2 * damping) for row in _ELU)
    terms = _Terms.at(v, rows)
    return mean * v * damping, jnp.sum(terms.weight * terms.inverse_std, axis=0), terms


def _elu_derivative_terms(v: Array) -> tuple[Array, tuple[Array, ...]]:
    """The stand-in's mean; and each term's odd weight, even weight and inverse deviation.

    A first term of width 0, or |x|, gives the kink. Far from 0 it cancels the other even ones.
    """
    damping = 1 / (1 + v * inverse_std(v))
    *rows, mean = (horner(row, 1 - 2 * damping) for row in _ELU_DERIVATIVE)
    widths, odd, even = jnp.split(jnp.stack(rows), 3)
    zero = jnp.zeros_like(widths[:1])
    variance = v + jnp.concatenate([zero, widths]) ** 2
    inverse = inverse_std(variance)
    # At a huge variance the even terms would add more rounding error than accuracy.
    even /= 1 + v * float(jnp.finfo(widths.dtype).eps) ** (2 / 3)
    even = jnp.concatenate([-even.sum(0, keepdims=True), even]) * (variance * inverse)
    return 0.5 + mean * damping, (jnp.concatenate([zero, odd]), even, inverse)


def tanh(v1: Array, v2: Array, c: Array) -> Array:
    """The dual of tanh, to 2e-5."""
    zero = jnp.zeros_like(1.0 * v1 * v2 * c)
    return _add_pairs(zero, lambda rho, _: arcsin(rho), _tanh_terms(v1), _tanh_terms(v2), c)


def sigmoid(v1: Array, v2: Array, c: Array) -> Array:
    """The dual of 1 / (1 + exp(-x)) = (1 + tanh(x / 2)) / 2, to 1e-5."""
    return 0.25 + 0.25 * tanh(0.25 * v1, 0.25 * v2, 0.25 * c)


def elu(v1: Array, v2: Array, c: Array) -> Array:
    """The dual of the function that is x above 0 and exp(x) - 1 below, to 2e-5."""
    (mean1, slope1, terms1), (mean2, slope2, terms2) = _elu_terms(v1), _elu_terms(v2)
    # The odd part of ELU is x / 2 plus the erfs, and the even part is the erfs' integral.
    affine = mean1 * mean2 + (0.25 + 0.5 * (slope1 + slope2)) * c
    return _add_pairs(
        affine, lambda rho, scale: arcsin(rho) + scale * arcsin_integral(rho), terms1, terms2, c
    )


def tanh_derivative(v1: Array, v2: Array, c: Array) -> Array:
    """The dual of the derivative of tanh, to 2e-5."""

    def term(a: _Terms, b: _Terms) -> Array:
        weight = (a.weight * a.inverse_std) * (b.weight * b.inverse_std)
        return weight * secant(c * (a.inverse_std * b.inverse_std))

    sides = (_tanh_terms(v, _TANH_DERIVATIVE) for v in (v1, v2))
    return _add_terms(jnp.zeros_like(1.0 * v1 * v2 * c), term, *sides)


def sigmoid_derivative(v1: Array, v2: Array, c: Array) -> Array:
    """The dual of the derivative of the logistic function, to 2e-5."""
    return tanh_derivative(0.25 * v1, 0.25 * v2, 0.25 * c) / 16


def elu_derivative(v1: Array, v2: Array, c: Array) -> Array:
    """The dual of exp(min(x, 0)), to 2e-5."""
    (mean1, terms1), (mean2, terms2) = _elu_derivative_terms(v1), _elu_derivative_terms(v2)

    def term(a: tuple[Array, ...], b: tuple[Array, ...]) -> Array:
        odd, even, inverse = map(jnp.multiply, a, b)
        return odd * arcsin(c * inverse) + even * arcsin_integral(c * inverse)

    return _add_terms(mean1 * mean2 + jnp.zeros_like(c), term, terms1, terms2)
