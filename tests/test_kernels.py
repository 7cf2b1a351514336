import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from numpyro_ino import (
    ELU,
    GELU,
    Activation,
    Bias,
    Coordinates,
    Erf,
    FourierConv,
    Grid,
    Kernel,
    KernelIntegral,
    LeakyReLU,
    Linear,
    LocalConv,
    MaternConv,
    MaternIntegral,
    ReLU,
    Scale,
    Sigmoid,
    Sin,
    Tanh,
)

# Compiling dominates these tests.
quick_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def skewed(z1, x1, z2, x2):
    """A covariance of k(z, x) that is not stationary, not even, and couples z with x."""
    distance = (z1 - z2) ** 2 + (x1 - x2) ** 2 / 2 + (z1 - x1 - z2 + x2) ** 2
    return (1 + z1[0] + x1[-1] / 3) * (1 + z2[0] + x2[-1] / 3) / (1 + distance.sum())


def assert_close(actual, expected, tolerance=1e-8):
    assert actual.shape == expected.shape
    assert np.isfinite(expected).all()  # or else NaN would equal NaN
    assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    """On the reference's small matrices, more threads only wait for each other."""
    with threadpool_limits(1, "blas"):
        yield


def check_covariance(kernel, grid, f, tolerance=1e-8):
    covariance = quick_jit(lambda kernel, f: kernel.covariance(f, f[1:], grid))(kernel, f)
    expected = reference.covariance(kernel, f, f[1:], grid)
    assert_close(covariance, expected, tolerance)


def check_variance(kernel, grid, f):
    variance = quick_jit(lambda x: x.diagonal())(kernel.operator(f, grid))
    matrix = reference.covariance(kernel, f, f, grid).reshape(len(f) * grid.size, -1)
    assert_close(variance, np.diag(matrix).reshape(f.shape[:-1]))


F = FourierConv(4, 1 / 9)
WORKED = [
    (F, [3.97525733, 0.64238671, 3.74410413]),
    (MaternIntegral(0.8, 1.5), [7.28545336, 2.86240907, 2.86240907]),
    (MaternConv(0.8, 1.5), [7.28545336, 3.01623395, 8.59166288]),
    (LocalConv(1.0, 0.8, 1.5), [0.30935076, 0.39013208, 0.80157295]),
    (F + Linear() >> ReLU() >> Linear(), [2.76887866, 1.93375310, 2.93676899]),
    (
        MaternConv(0.8, 1.5) + Bias(0.1) >> Erf() >> F + Linear(),
        [4.13623440, 0.96258139, 3.01790384],
    ),
]


@pytest.mark.parametrize(("kernel", "expected"), WORKED, ids=[repr(k) for k, _ in WORKED])
def test_worked_values(kernel, expected):
    (x,) = Grid(8).coordinates
    f = np.stack([1 + np.cos(x), 0.5 + np.sin(x) + np.cos(2 * x) / 2 + np.cos(4 * x) / 4])
    for covariance in quick_jit(Kernel.covariance, static_argnums=3), reference.covariance:
        c = np.asarray(covariance(kernel, f, f, Grid(8)))
        assert_allclose([c[1, 0, 1, 0], c[0, 1, 1, 0], c[0, 0, 1, 1]], expected, rtol=0, atol=1e-7)


# A covariance travels as features, by lag or in full, and each layer has a path for each form.
STATIONARY = (
    MaternConv(0.3, 1.5, 0.4) + Bias(0.1)
    >> Erf()
    >> MaternIntegral(0.4, 0.5, 0.1) + LocalConv(0.2, 0.3, inf)
)
GENERAL = (
    Linear(0.7) + (Coordinates() >> FourierConv(1, 0.1)) + LocalConv(0.2, 0.3, 1.0)
    >> ReLU()
    >> Linear(1.3) + FourierConv(1, 0.1)
)
CASES = {
    "deep": (
        Grid(7, 1.7, origin=-1),
        FourierConv(2, 0.3) + Bias(0.2)
        >> ReLU()
        >> Linear(2) + (MaternConv(0.2, inf) >> Erf() >> FourierConv(3, 0.5))
        >> Erf()
        >> Linear(3),
    ),
    "scaled features": (
        Grid(5, 1.3, boundary="dirichlet"),
        (Scale([2, -0.5]) >> Linear()) + (Coordinates() >> Scale([0.3, 1.5]) >> Linear(2))
        >> MaternIntegral(0.3, 2.5, 0.5, 0.1, inf) + FourierConv(5) + Linear(),
    ),
    "full to lags": (
        Grid(6, 1.3, boundary="neumann", points="both"),
        Linear() + Bias(0.3) >> Erf() >> MaternConv(0.3, 0.3) + MaternIntegral(0.2, 1, input_nu=4),
    ),
    "per axis": (
        Grid((5, 4), (1, 2.5), points=("center", "left")),
        MaternConv([0.2, 0.9], [inf, 0.7]) + FourierConv((1, 2), 0.1)
        >> Erf()
        >> LocalConv([0.3, 0], [0.4, 0.2], [0.5, 2])
        + MaternIntegral([0.2, 0.5], 1.5, input_lengthscale=[0.6, 0.3]),
    ),
    "local per axis": (
        Grid((3, 5), (1, 2), boundary=("open", "periodic"), points=("left", "both")),
        Scale([1, 3]) >> LocalConv([0.2, 0.7], [0.5, 0.3], [1.5, inf], 2),
    ),
    "stationary periodic": (Grid((3, 2, 5), 1.1, points=("left", "center", "both")), STATIONARY),
    "stationary dirichlet": (
        Grid((4, 3), (1, 1.3), boundary="dirichlet", points=("both", "center")),
        STATIONARY,
    ),
    "stationary mixed": (
        Grid((3, 2, 3), 1.1, boundary=("periodic", "open", "neumann"), points="center"),
        STATIONARY,
    ),
    "general mixed": (
        Grid((3, 3, 2), 1.1, boundary=("dirichlet", "periodic", "open"), points="both"),
        GENERAL,
    ),
    "integral": (Grid((2, 3), (1, 2), origin=0.5), Linear() + KernelIntegral(skewed)),
    "integral between walls": (
        Grid(3, 1, boundary="dirichlet", points="center"),
        MaternConv(0.3, 1) >> KernelIntegral(skewed) >> Erf() >> FourierConv(2),
    ),
    "two stages": (
        Grid(200, 1),
        MaternConv(0.01, 0.5) >> Erf() >> FourierConv(100) + MaternIntegral(0.02, 0.5, 50),
    ),
    "two stages between walls": (
        Grid(195, 1, boundary="dirichlet"),
        MaternConv(0.01, 0.5) >> Erf() >> FourierConv(150) + MaternIntegral(0.02, 0.5, 50),
    ),
    "one point": (Grid(1, 2), FourierConv(0) + Linear() >> Erf() >> MaternConv(0.5, 1.5)),
}


@pytest.mark.slow(after=4)
@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(rng, name):
    grid, kernel = CASES[name]
    count = 3 if grid.size < 100 else 2
    check_covariance(kernel, grid, rng.normal(0.3, 1, (count, *grid.shape, 2)))


@pytest.mark.parametrize("name", ["stationary mixed", "local per axis", "full to lags"])
def test_variance_is_the_diagonal(rng, name):
    grid, kernel = CASES[name]
    check_variance(kernel, grid, rng.normal(0.3, 1, (2, *grid.shape, 2)))


@pytest.mark.parametrize(
    ("first", "activations", "tolerance"),
    [
        (Linear(), [LeakyReLU(0.2), GELU(), Sin(), Activation(lambda x: x**3 + 1, 4)], 1e-8),
        (FourierConv(1), [Tanh(), Sigmoid(), ELU()], 2e-5),
    ],
    ids=["exact", "rules"],
)
def test_activations_match_quadrature(rng, first, activations, tolerance):
    branches = [phi >> Linear(1 + k) for k, phi in enumerate(activations)]
    kernel = first >> sum(branches[1:], branches[0])
    check_covariance(kernel, Grid(3, 1), rng.normal(0.3, 1, (2, 3, 2)), tolerance)


def test_small_tiles_give_the_same_covariance(rng, monkeypatch):
    monkeypatch.setattr("numpyro_ino.covariance.layers.tile_size", lambda: 100)
    kernel = FourierConv(1) + Linear() >> Erf() >> Linear()
    for check in check_covariance, check_variance:
        check(kernel, Grid(4, 1), rng.normal(size=(7, 4, 1)))


def test_local_conv_of_radius_zero_is_linear(rng):
    f = rng.normal(size=(2, 8))
    covariance = LocalConv(0, 0.8, 1.5, 3).covariance(f, f, Grid(8))
    assert_close(covariance, 3 * np.multiply.outer(f, f), 1e-14)


def scalar_covariance(activation, variance, f):
    return (Linear(variance) >> activation >> Linear()).covariance(f, f, Grid(1))[:, 0, :, 0]


NEARLY_PARALLEL = np.array([[1, 0], [1, 0.01], [-1.5, 0.1], [0.3, 1], [0, 0]])[:, None]


def test_a_series_is_right_at_any_variance():
    def loss(activation, log_variance):
        covariance = scalar_covariance(activation, jnp.exp(log_variance), NEARLY_PARALLEL)
        return covariance[:3, :3].sum(), covariance

    both = quick_jit(jax.grad(loss, 1, has_aux=True))
    for variance in 1e-3, 1.0, 50.0, 1e4, 1e9:
        (slope, series), (exact_slope, exact) = (
            both(phi, np.log(variance)) for phi in (Activation(jax.scipy.special.erf), Erf())
        )
        assert_close(series, exact, 1e-5)
        assert_allclose(slope, exact_slope, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("fn", "variance"), [(jnp.sin, 2e3), (jnp.log, 1), (jnp.exp, 60), (lambda x: x > 1, 1)]
)
@pytest.mark.slow(after=1)
def test_an_inaccurate_series_is_refused_under_jit_and_grad(fn, variance):
    slope = jax.grad(lambda v: scalar_covariance(Activation(fn), v, NEARLY_PARALLEL).sum())
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="Lower that variance"):
        quick_jit(slope)(1.0 * variance).item()


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (STATIONARY, None),
        (GENERAL >> Erf() >> FourierConv(1), None),
        (Bias() >> ReLU() >> Linear(), None),
        (Scale(2) >> Linear() + (Coordinates() >> Linear()) >> MaternConv(1, 1), None),
        (KernelIntegral(skewed) >> MaternIntegral(1, 1), None),
        (FourierConv(1) + Linear(2) >> ReLU() >> Linear(), Linear(2)),
        (LocalConv(1, 1, 1) >> Erf() >> Linear(), LocalConv(1, 1, 1)),
        (FourierConv(1) >> KernelIntegral(skewed) >> Linear(), KernelIntegral(skewed)),
    ],
)
def test_stationarity_and_the_layer_that_prevents_it(kernel, cause):
    structure = kernel.operator(np.ones((1, 4, 1)), Grid(4)).structure
    assert structure.stationary == (cause is None)
    assert repr(structure.cause) == repr(cause)


@pytest.mark.parametrize(
    "text",
    [
        "FourierConv(5) + Linear() >> ReLU() >> Linear()",
        "MaternConv([0.1, 0.2], inf, 2.0) + Bias(0.1) >> Erf() >> FourierConv([1, 2], 0.5)",
        "(Scale([1.0, 2.0]) >> Linear()) + (Coordinates() >> LocalConv(0.0, 0.1, 1.5))",
        "MaternIntegral(0.8, 1.5, input_nu=0.5) >> LeakyReLU(0.2) >> KernelIntegral(skewed)",
        "Linear() >> (Tanh() >> Linear()) + (Activation(skewed, 16) >> Linear())",
    ],
)
def test_prints_as_written(text):
    assert repr(eval(text)) == str(eval(text)) == text


def test_operators_are_associative():
    a, b, c = Bias(3), Linear(2), FourierConv(4)
    assert (a + b) + c == a + (b + c) != a + (b >> c)
    assert (a >> b) >> c == a >> (b >> c)


def test_leaves_are_the_hyperparameters():
    def build(k):
        first = MaternConv([k, 2 * k], 3 * k, 4 * k) + FourierConv(3, 5 * k)
        return first >> Activation(np.tanh, 8) >> KernelIntegral(skewed) >> Linear(6 * k)

    assert_array_equal(np.hstack(jax.tree.leaves(build(1))), [1, 2, 3, 4, 5, 6])
    assert repr(jax.tree.map(lambda leaf: 2 * leaf, build(1))) == repr(build(2))
    assert repr(pickle.loads(pickle.dumps(build(1)))) == repr(build(1))
    assert repr(jax.jit(lambda kernel: kernel)(build(1))) == repr(build(1))


def test_vmap_builds_and_evaluates_a_batch_of_kernels(rng):
    def build(scale):
        return MaternConv([scale, 0.5], 1.5, scale)

    grid, f, scales = Grid((2, 3), 1), rng.normal(size=(2, 2, 3)), np.array([0.2, 0.7])
    batch = quick_jit(jax.vmap(lambda k: k.covariance(f, f, grid)))(jax.vmap(build)(scales))
    assert_close(batch, np.stack([reference.covariance(build(s), f, f, grid) for s in scales]))


def test_derivatives_match_differences_of_the_reference(rng):
    def build(p):
        first = MaternConv(p[0], p[1], p[2]) + LocalConv(p[3], 0.4, inf) + Bias(p[4])
        return first >> Erf() >> MaternIntegral(p[5], p[6]) + Linear(p[7])

    grid, f = Grid(3, 1, boundary="open"), rng.normal(size=(2, 3))
    weights = rng.normal(size=(2, 3, 2, 3))

    def total(covariance, p):
        inputs = p[8:].reshape(f.shape)
        return (weights * covariance(build(p), inputs, inputs, grid)).sum()

    point = np.append(rng.uniform(0.3, 0.9, 8), f)
    gradient = quick_jit(jax.grad(partial(total, Kernel.covariance)))(point)
    plain = partial(total, reference.covariance)
    differences = [(plain(point + h) - plain(point - h)) / 2e-5 for h in 1e-5 * np.eye(len(point))]
    assert_allclose(gradient, differences, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("kernel", "grid"),
    [
        (FourierConv(2) + LocalConv(0, 0.3, inf) >> ReLU() >> Linear(), Grid(4, 1)),
        (
            MaternConv(0.3, inf) >> ReLU() >> Linear() + Bias(0) >> Erf() >> Linear(),
            Grid(4, boundary="dirichlet"),
        ),
    ],
    ids=["general", "stationary"],
)
def test_degenerate_inputs_give_finite_values_and_gradients(rng, kernel, grid):
    g = rng.normal(size=4)
    f = np.stack([0 * g, 0 * g + 2, g, g, -g])

    @quick_jit
    def evaluate(kernel, f, weights):
        values, pull_back = jax.vjp(lambda kernel, f: kernel.covariance(f, f, grid), kernel, f)
        return values, pull_back(weights)

    values, gradients = evaluate(kernel, f, rng.normal(size=(5, 4, 5, 4)))
    assert_close(values, reference.covariance(kernel, f, f, grid))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


@pytest.mark.parametrize("stationary", [True, False])
def test_symmetric_positive_semidefinite_and_shift_equivariant(stationary):
    grid = Grid((4, 3), (1, 2), boundary=("periodic", "open"))
    covariance = quick_jit(lambda kernel, f1, f2: kernel.covariance(f1, f2, grid))

    @given(
        arrays(float, (3, 4, 3), elements=st.floats(-3, 3), fill=st.nothing()),
        st.floats(0.01, 10),
        st.floats(0.25, 30) | st.just(inf),
        st.integers(1, 3),
    )
    def check(f, lengthscale, nu, shift):
        second = FourierConv(2) if stationary else LocalConv(0.3, lengthscale, nu)
        kernel = MaternConv(lengthscale, nu) + second + Bias(0.1) >> ReLU() >> Linear()
        c = np.asarray(covariance(kernel, f, f))
        matrix = c.reshape(36, 36)
        assert_close(matrix, matrix.T, 1e-12)
        assert np.linalg.eigvalsh(matrix)[0] >= -1e-12 * np.trace(matrix)
        moved = np.roll(f, shift, 1)
        assert_close(covariance(kernel, moved, moved), np.roll(c, shift, (1, 4)), 1e-12)
        if stationary:
            assert_close(c, np.roll(c, shift, (1, 4)), 1e-12)

    check()


@pytest.mark.parametrize("convert", [np.int32, np.bool, np.float32, np.ndarray.tolist, jnp.asarray])
def test_any_array_is_accepted(convert):
    f = np.array([[1, 0, 1], [0, 1, 1]])
    covariance = Linear(2).covariance(convert(f), convert(f), Grid(3))
    assert covariance.dtype == np.float64
    assert_allclose(covariance, 2 * np.multiply.outer(f, f))


def test_the_covariance_is_in_float64_where_jax_is_in_float32(rng):
    kernel, grid, f = MaternConv(0.8, 1.5), Grid(8), rng.normal(size=(2, 8))
    double = kernel.covariance(f, f, grid)
    with jax.enable_x64(False):
        assert_close(kernel.covariance(f, f, grid), double, 1e-14)
        with pytest.raises(RuntimeError, match="enable_x64"):
            jax.jit(lambda kernel: kernel.covariance(f, f, grid))(kernel)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("MaternConv(0, 1.5)", ValueError, "lengthscale must be positive and finite.*LogNormal"),
        ("MaternConv([1, inf], 1.5)", ValueError, "lengthscale must be positive and finite"),
        ("MaternConv(1, jnp.asarray(-1))", ValueError, "nu must be positive"),
        ("MaternConv(1, nan)", ValueError, "nu must be positive"),
        ("MaternConv(np.ones((2, 2)), 1)", ValueError, "one per axis.*vmap"),
        ("MaternIntegral(1, 1, input_lengthscale=-1)", ValueError, "input_lengthscale must be"),
        ("MaternIntegral(1, 1, input_nu=0)", ValueError, "input_nu must be"),
        ("LocalConv(-1, 1, 1)", ValueError, "radius must be zero or more"),
        ("Linear(-1)", ValueError, "variance must be zero or more"),
        ("Bias(inf)", ValueError, "variance must be zero or more, and finite"),
        ("Linear([1, 2])", ValueError, "one number.*vmap"),
        ("Linear('1')", TypeError, "variance must be"),
        ("MaternConv(1, None)", TypeError, "nu must be"),
        ("FourierConv(-1)", ValueError, "whole number"),
        ("FourierConv(2.5)", ValueError, "whole number.*MaternConv"),
        ("Scale([1, nan])", ValueError, "weights must be finite"),
        ("Activation('tanh')", TypeError, "takes a function"),
        ("Activation(jnp.tanh, 0)", ValueError, "terms must be"),
        ("Linear() >> ReLU", TypeError, r"Call it: ReLU\("),
        ("Linear() + 1", TypeError, "built from layers"),
    ],
)
def test_bad_layers_are_refused(text, error, message):
    with pytest.raises(error, match=message):
        eval(text)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (Linear() >> ReLU(), r"no Gaussian process.*ReLU\(\) >> Linear\(\)"),
        (ReLU() >> Linear(), r"must follow a random linear layer.*Linear\(\) >> ReLU"),
        (Linear() >> ReLU() >> Erf() >> Linear(), r"Erf\(\) must follow a random linear layer"),
        (Linear() >> Linear() + ReLU() >> Linear(), "each branch of a sum"),
        (Scale(2), "no Gaussian process"),
        (Coordinates() >> Erf() >> Linear(), "must follow a random linear layer"),
        (Linear() >> Scale(2) >> Linear(), "must start a branch"),
        (Scale([1, 2]) >> Linear(), "2 weights for 1 channel"),
        (FourierConv(4), "more modes than the grid.*is 3. Lower modes"),
        (FourierConv((1, 1)), "modes has shape.*1 axes"),
        (MaternConv([1, 2], 1), "lengthscale has shape.*vmap"),
        (LocalConv([1, 2], 1, 1), "radius has shape"),
        (MaternIntegral(1, 1, input_nu=[1, 2]), "input_nu has shape"),
        (KernelIntegral(lambda *points: jnp.concatenate(points)), "must return one number"),
    ],
)
def test_bad_kernels_are_refused_when_used(kernel, message):
    with pytest.raises(ValueError, match=message):
        kernel.covariance(np.ones((2, 7)), np.ones((2, 7)), Grid(7))


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (np.ones((2, 5)), ValueError, r"shape \(2, 5\), but Grid\(4\) needs \(n, 4\)"),
        (np.ones((2, 3, 4)), ValueError, r"channels-first.*moveaxis\(f2, 1, -1\)"),
        (np.ones(4), ValueError, r"f2\[None\]"),
        (np.ones((0, 4)), ValueError, "empty"),
        (np.ones((2, 4, 3)), ValueError, "f2 has 3 channels"),
        ([[0, 1, nan, 3]], ValueError, r"NaN or infinite.*\(0, 2"),
        ([[0, 1, 2, -inf]], ValueError, "NaN or infinite"),
        (np.ma.masked_equal([[0, 1, 2, 3]], 1), ValueError, "NaN or infinite"),
        (np.ones((2, 4), complex), TypeError, "real numbers.*two channels"),
        ([[1, 2, 3, 4], [1]], TypeError, "rectangular"),
        (None, TypeError, "rectangular"),
    ],
)
def test_bad_inputs_are_refused(f, error, message):
    with pytest.raises(error, match=message):
        Linear().covariance(np.ones((2, 4)), f, Grid(4))


def test_coordinates_in_place_of_a_grid_are_refused():
    with pytest.raises(TypeError, match="from_coordinates"):
        Linear().covariance(np.ones((2, 4)), np.ones((2, 4)), np.arange(4))


@pytest.mark.parametrize(
    ("kernel", "size", "way_out"),
    [(Linear(), 10**6, "fewer functions"), (KernelIntegral(skewed), 2000, "coarser grid")],
)
def test_a_job_too_large_is_refused(kernel, size, way_out):
    with pytest.raises(MemoryError, match=rf"needs about [\d,.]+ GB.*{way_out}"):
        kernel.covariance(np.ones((2, size)), np.ones((2, size)), Grid(size))


@pytest.mark.parametrize("fn", [jax.nn.softmax, np.tanh])
def test_an_activation_must_be_an_elementwise_jax_function(fn):
    f = np.ones((1, 4))
    with pytest.raises(TypeError, match="each number alone"):
        (Linear() >> Activation(fn) >> Linear()).covariance(f, f, Grid(4))
