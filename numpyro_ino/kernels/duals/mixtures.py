"""Fast rules for activations whose duals have no elementary closed form.

Tanh and ELU are averages, over a width d, of erf(x / √2 d) and of its integral, and any two such
terms have an arcsine for their dual. Each rule keeps two widths, which depend on the variance, as
do their weights. It is the exact dual of that stand-in, so it is positive semi-definite.

The tables hold polynomials in a bounded function of the variance, highest power first. They were
fitted to the exact duals (the averages above, by quadrature) by Levenberg-Marquardt, reweighted
towards the worst error, over every pair of 33 variances from 1e-8 to 1e6 and correlations from -1
to 1. Errors are relative to sqrt(E φ(a)² E φ(b)²).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_ino.kernels.duals.elementary import arcsin, arcsin_integral, horner, inverse_std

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


class _Terms(NamedTuple):
    """The stand-in's terms, along the first axis."""

    weight: Array
    variance: Array  # v + width²
    inverse_std: Array

    @classmethod
    def at(cls, v: Array, widths_and_weights: list[Array]) -> "_Terms":
        variance = v + jnp.stack(widths_and_weights[:2]) ** 2
        return cls(jnp.stack(widths_and_weights[2:]), variance, jax.lax.rsqrt(variance))


def _add_pairs(
    total: Array, dual: Callable[[Array, Array], Array], terms1: _Terms, terms2: _Terms, c: Array
) -> Array:
    """Add each pair of terms' weighted `dual(correlation, product of standard deviations)`."""

    # A rematerialised loop needs a quarter of the unrolled form's memory and compilation.
    @jax.checkpoint
    def add(total: Array, pair: tuple[_Terms, _Terms]) -> tuple[Array, None]:
        a, b = pair
        scale = (a.variance * a.inverse_std) * (b.variance * b.inverse_std)
        value = dual(c * (a.inverse_std * b.inverse_std), scale)
        return total + (a.weight * b.weight) * value, None

    left = jax.tree.map(lambda x: jnp.repeat(x, 2, axis=0), terms1)
    right = jax.tree.map(lambda x: jnp.concatenate([x, x]), terms2)
    return jax.lax.scan(add, total, (left, right))[0]


def _tanh_terms(v: Array) -> _Terms:
    x = 2 * jax.lax.rsqrt(1.0 + v) - 1
    return _Terms.at(v, [horner(row, x) for row in _TANH])


def _elu_terms(v: Array) -> tuple[Array, Array, _Terms]:
    """The stand-in's mean, the mean slope of its erfs, and its terms."""
    damping = 1 / (1 + v * inverse_std(v))
    *rows, mean = (horner(row, 1 - 2 * damping) for row in _ELU)
    terms = _Terms.at(v, rows)
    return mean * v * damping, jnp.sum(terms.weight * terms.inverse_std, axis=0), terms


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
