import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special, stats

from numpyro_ino.kernels import duals
from numpyro_ino.kernels.duals.elementary import arcsin

# Compiling dominates the derivative tests.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def all_coefficients(fn, terms, v):
    parts = (duals.hermite_coefficients, duals.high_coefficients)
    return jnp.concatenate([part(fn, terms, v) for part in parts])


def series(fn, terms=128):
    def dual(v1, v2, c):
        h1, h2 = (all_coefficients(fn, terms, v) for v in (v1, v2))
        return duals.hermite_series(h1, h2, v1, v2, c)

    return dual


# The dual, its activation, and the error allowed as a share of sqrt(E φ(a)² E φ(b)²).
RULES = {
    "relu": (duals.relu, lambda x: np.maximum(x, 0), 1e-12),
    "leaky_relu": (
        functools.partial(duals.leaky_relu, slope=0.2),
        lambda x: np.maximum(x, 0.2 * x),
        1e-12,
    ),
    "erf": (duals.erf, special.erf, 1e-11),
    "gelu": (duals.gelu, lambda x: x * special.ndtr(x), 1e-11),
    "sin": (duals.sin, np.sin, 1e-11),
    "tanh": (duals.tanh, np.tanh, 2e-5),
    "sigmoid": (duals.sigmoid, special.expit, 1e-5),
    "elu": (duals.elu, lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)), 2e-5),
}
DUALS = {name: rule[0] for name, rule in RULES.items()}
DUALS["series"] = series(lambda x: jnp.clip(x, -0.5, 1.0) + 0.3, 24)
# Sigmoid and leaky ReLU are affine in tanh and ReLU, and share their derivatives.
DISTINCT = [name for name in DUALS if name not in ("sigmoid", "leaky_relu")]
BATCH = 64  # one shape for every call, so that each function compiles once


def legendre(edges, order):
    x, w = special.roots_legendre(order)
    low, half = np.array(edges[:-1])[:, None], np.diff(edges)[:, None] / 2
    return (low + half * (1 + x)).ravel(), (half * w).ravel()


def quadrature(phi, v1, v2, rho):
    """E φ(a) φ(b) in polar coordinates, split at the angles where a or b changes sign."""
    theta = np.arccos(rho)
    t, dt = legendre([0, theta, np.pi, np.pi + theta, 2 * np.pi], 64)
    r, dr = legendre([0, 0.5, 2, 5, 9], 32)
    a, b = np.sqrt(v1) * np.outer(np.sin(t), r), np.sqrt(v2) * np.outer(np.sin(t - theta), r)
    return dt @ (phi(a) * phi(b)) @ (dr * r * np.exp(-r * r / 2)) / (2 * np.pi)


def worst_error(dual, phi, variances, correlations):
    size = {v: np.sqrt(quadrature(phi, v, v, 1)) for v in variances}
    pairs = itertools.combinations_with_replacement(variances, 2)
    cases = [(*pair, rho) for pair in pairs for rho in correlations]
    v1, v2, rho = np.transpose(cases)
    error = jax.jit(dual)(v1, v2, rho * np.sqrt(v1 * v2)) - np.array(
        [quadrature(phi, *case) for case in cases]
    )
    return np.max(np.abs(error) / [size[a] * size[b] for a, b, _ in cases])


@functools.cache
def derivatives(name):
    """Rows of (v1, v2, c) -> values, gradients, and Hessians by both routes."""

    def first(x):
        value, gradient = jax.value_and_grad(lambda x: DUALS[name](*x))(x)
        return gradient, (value, gradient)

    def one(x):
        forward, (value, gradient) = jax.jacfwd(first, has_aux=True)(x)
        return value, gradient, forward, jax.jacrev(first, has_aux=True)(x)[0]

    compiled = quick_jit(jax.vmap(one))
    return lambda x: [np.asarray(y)[: len(x)] for y in compiled(np.resize(x, (BATCH, 3)))]


def test_arcsin_is_accurate_to_rounding():
    x = np.concatenate([np.linspace(0, 1, 100_001), np.logspace(-300, 0), 1 - np.logspace(-16, -1)])
    x = np.concatenate([x, -x])
    np.testing.assert_allclose(jax.jit(arcsin)(x), np.arcsin(x), rtol=5e-16)


@pytest.mark.parametrize("name", RULES)
def test_matches_quadrature(name):
    dual, phi, tolerance = RULES[name]
    variances = [1e-4, 0.013, 0.4, 2.3, 15.0, 100.0]
    assert worst_error(dual, phi, variances, [-1, -0.97, -0.4, 0, 0.7, 0.999, 1]) < tolerance


@pytest.mark.parametrize("name", ["tanh", "elu"])
def test_fast_rules_reach_their_limits(name):
    rho = np.linspace(-1, 1, 9)
    v = np.array([[1e-14], [1e14]])
    small, large = jax.jit(DUALS[name])(v, v, rho * v)
    np.testing.assert_allclose(small / 1e-14, rho, atol=2e-4)
    if name == "tanh":  # the sign function
        np.testing.assert_allclose(large, 2 / np.pi * np.arcsin(rho), atol=1e-4)
    else:
        relu = (np.sqrt(1 - rho**2) + np.arccos(-rho) * rho) / (2 * np.pi)
        np.testing.assert_allclose(large / 1e14, relu, atol=1e-4)


@pytest.mark.parametrize(("name", "fn"), [("tanh", jnp.tanh), ("elu", jax.nn.elu)])
def test_fast_rules_match_the_series_at_large_variances(name, fn):
    v = np.logspace(2, 9, 8)[:, None]
    c = v * np.array([-1, -0.999, 0.5, 0.99, 0.9999, 1])
    rule, expected = quick_jit(lambda: (DUALS[name](v, v, c), series(fn)(v, v, c)))()
    assert np.max(np.abs(rule - expected) / expected[:, -1:]) < 2e-5


def test_erf_keeps_relative_accuracy_at_extreme_variances():
    v, rho = np.logspace(-12, 12, 9)[:, None], np.array([1e-30, 1e-8, -0.5, 1.0])
    c = rho * v
    exact = 2 / np.pi * np.arctan2(c, np.sqrt(0.25 + v + (v - c) * (v + c)))
    result = jax.jit(duals.erf)(v, v, c)
    np.testing.assert_allclose(result[:, :3], exact[:, :3], rtol=2e-15)
    np.testing.assert_allclose(result, exact, rtol=1e-9)


@pytest.mark.parametrize("name", DUALS)
def test_gram_matrices_are_positive_semidefinite(name):
    dual = jax.jit(DUALS[name])

    @given(
        arrays(float, (40, 2), elements=st.floats(-1, 1), fill=st.nothing()),
        st.floats(-3, 3),
    )
    def check(points, log_scale):
        points = np.concatenate([points, -points, 0 * points[:1]]) * 10**log_scale
        c = points @ points.T
        v = np.diag(c)
        eigenvalues = np.linalg.eigvalsh(dual(v[:, None], v, c))
        assert eigenvalues[0] >= -1e-12 * eigenvalues[-1] - 1e-20

    check()


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.slow(after=3)
def test_derivatives_match_finite_differences(name):
    points = np.array([[0.7, 1.9, 0.0], [0.3, 0.1, -0.15], [4.0, 2.5, 3.0], [1.0, 1.0, 0.5]])
    _, gradient, forward, reverse = derivatives(name)(points)
    for axis, step in enumerate(1e-6 * np.eye(3)):
        above, below = derivatives(name)(points + step), derivatives(name)(points - step)
        np.testing.assert_allclose(gradient[:, axis], (above[0] - below[0]) / 2e-6, atol=1e-8)
        np.testing.assert_allclose(forward[:, axis], (above[1] - below[1]) / 2e-6, atol=1e-7)
    np.testing.assert_allclose(reverse, forward, atol=1e-11)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("name", DISTINCT)
def test_finite_at_the_edges(name):
    pairs = itertools.combinations_with_replacement([0, 1e-200, 1e-12, 1, 1e12], 2)
    pairs = [*pairs, (1e20, 1e20)]
    for rho in [1, 1 + 1e-15, 1 + 1e-9]:
        points = [(a, b, sign * rho * np.sqrt(a * b)) for a, b in pairs for sign in (1, -1)]
        assert all(np.isfinite(result).all() for result in derivatives(name)(np.array(points)))


@pytest.mark.parametrize("name", DISTINCT)
def test_rounding_on_the_diagonal_leaves_total_derivatives_alone(name):
    direction = np.ones(3)
    for sign in (1, -1):
        direction[2] = sign
        ulps = np.array([0, -1, 1, -3, 3, -40, 40])
        points = 1.3 * direction * (1 + np.outer(ulps, [0, 0, np.finfo(float).eps]))
        _, gradient, *hessians = derivatives(name)(points)
        values = derivatives(name)(np.outer(1.3 + 2e-3 * np.arange(-2, 3), direction))[0]
        first = values @ [1, -8, 0, 8, -1] / (12 * 2e-3)
        second = values @ [-1, 16, -30, 16, -1] / (12 * 2e-3**2)
        np.testing.assert_allclose(gradient @ direction, first, atol=1e-9)
        assert np.ptp(gradient, axis=0).max() < 1e-10
        for hessian in hessians:
            np.testing.assert_allclose(hessian @ direction @ direction, second, atol=1e-8)
            assert np.ptp(hessian, axis=0).max() < 1e-10


@pytest.mark.parametrize(("name", "slope"), [("relu", 0.5), ("tanh", 1), ("series", 1)])
def test_zero_inputs_keep_the_slope_in_the_covariance(name, slope):
    gradient = derivatives(name)(np.zeros((1, 3)))[1]
    np.testing.assert_allclose(gradient[0, 2], slope, rtol=1e-3)


@pytest.mark.parametrize("name", DISTINCT)
def test_float32_broadcasts_and_stays_float32(name):
    v1, v2 = np.float32([0, 1e-3, 1, 30, 1e9]), np.float32([0, 2, 1, 0.1, 1e9])
    c = np.float32([[-1], [0.3], [1]]) * np.sqrt(v1 * v2)

    @quick_jit
    def run(*arguments):
        value, pull_back = jax.vjp(DUALS[name], *arguments)
        return value, pull_back(jnp.ones_like(value))

    value, gradients = run(v1, v2, c)
    assert (value.dtype, value.shape) == (np.float32, c.shape)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    points = np.stack(np.broadcast_arrays(v1, v2, c), axis=-1)[:, :-1].astype(float)
    double = derivatives(name)(points.reshape(-1, 3))[0]
    np.testing.assert_allclose(value[:, :-1].ravel(), double, rtol=1e-4, atol=1e-5)


def test_series_of_a_smooth_function_matches_quadrature():
    assert worst_error(series(jnp.tanh), np.tanh, [1e-4, 0.3, 1.0], [-1, 0, 0.6, 1]) < 1e-10


@pytest.mark.parametrize("fn", [jnp.sign, jax.nn.relu, lambda x: jnp.tanh(x) + (x > 0)])
def test_series_of_a_jump_or_a_kink_matches_quadrature(fn):
    correlations = [-1, -0.9999, 0.5, 0.98, 0.999, 1 - 1e-6, 1]
    assert worst_error(series(fn), lambda x: np.asarray(fn(x)), [1, 100], correlations) < 1e-5


@pytest.mark.parametrize(
    ("kinks", "tolerance"), [((0.0, 1e9), 1e-11), ((-1.0, 1.0), 5e-5), ((0.0, 6.0), 5e-5)]
)
def test_coefficients_of_kinked_functions(kinks, tolerance):
    v = np.array([0.4, 3.0, 50.0])
    coefficients = functools.partial(duals.hermite_coefficients, lambda x: jnp.clip(x, *kinks), 128)
    for h, std in zip(np.transpose(jax.jit(coefficients)(v)), np.sqrt(v), strict=True):
        z, dz = legendre([-13, *np.clip(np.array(kinks) / std, -13, 13), 13], 200)
        n = np.arange(128)[:, None]
        basis = special.eval_hermitenorm(n, z) / np.sqrt(special.factorial(n))
        exact = basis @ (np.clip(std * z, *kinks) * stats.norm.pdf(z) * dz)
        np.testing.assert_allclose(h, exact, atol=tolerance * std, rtol=0)


def test_coefficients_are_continuous_across_the_lattice():
    v = np.exp(2 * (np.array([10.5 - 1e-10, 10.5 + 1e-10]) / 40))
    h = jax.jit(lambda v: duals.hermite_coefficients(jax.nn.hard_tanh, 128, v))(v)
    np.testing.assert_allclose(h[:, 0], h[:, 1], atol=1e-10, rtol=0)


def test_series_differentiates_the_activations_own_parameters():
    def dual(slope):
        return series(lambda x: jax.nn.leaky_relu(x, slope), 32)(0.5, 2.0, 0.3)

    exact = jax.grad(duals.leaky_relu, 3)(0.5, 2.0, 0.3, 0.2)
    np.testing.assert_allclose(quick_jit(jax.grad(dual))(0.2), exact, rtol=1e-8)


def test_the_error_of_a_series_is_the_share_that_it_misses():
    v = np.array([1.0, 100.0, 130.0])
    error = quick_jit(
        lambda v: duals.series_error(jnp.sin, 128, v, duals.hermite_coefficients(jnp.sin, 128, v))
    )
    # The energy of the sine lies on the odd degrees, as a Poisson distribution with mean v.
    missed = 2 * stats.poisson.pmf(np.arange(129, 400, 2)[:, None], v).sum(0)
    np.testing.assert_allclose(error(v), missed, rtol=0.02, atol=1e-10)
