"""The tangent kernel, against worked values, quadrature, brute force and finite operators."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from mesh_reference import square
from problems import GRID, NEW, F, U, close, joint
from scipy import special, stats
from test_duals import worst_error

import numpyro_ino as ino
from numpyro_ino import Bias, Erf, FourierConv, Linear, ReLU
from numpyro_ino.kernels.activations import Nonlinearity
from numpyro_ino.kernels.pointwise import PointwiseLinear

HIDDEN = FourierConv(2, 0.1) + Bias(0.1) >> Erf()
KERNEL = HIDDEN >> Linear(2.0)
FLIP = ino.Symmetry(flip=0, inputs=-1, outputs=-1)
MESH = square(3, fixed=np.arange(9) < 2)
KEY = jax.random.key(0, impl="rbg")  # compiles faster than the default

# Each activation, its derivative, and the error that its dual is allowed too.
DERIVATIVES = [
    (ReLU(), lambda x: 1.0 * (x > 0), 1e-12),
    (ino.LeakyReLU(0.2), lambda x: np.where(x > 0, 1, 0.2), 1e-12),
    (Erf(), lambda x: 2 / np.sqrt(np.pi) * np.exp(-(x**2)), 1e-9),  # the quadrature's limit
    (ino.GELU(), lambda x: special.ndtr(x) + x * np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi), 1e-11),
    (ino.Sin(), np.cos, 1e-11),
    (ino.Tanh(), lambda x: 1 - np.tanh(x) ** 2, 2e-5),
    (ino.Sigmoid(), lambda x: special.expit(x) * special.expit(-x), 1e-5),
    (ino.ELU(), lambda x: np.exp(np.minimum(x, 0)), 2e-5),
]
ACTIVATIONS = [x[0] for x in DERIVATIVES] + [ino.Activation(jax.nn.softplus, 16)]


def test_worked_values():
    x, band = (grid := ino.Grid(8)).coordinates[0], FourierConv(4, 1 / 9)
    f = np.array([1 + np.cos(x), 0.5 + np.sin(x) + np.cos(2 * x) / 2 + np.cos(4 * x) / 4])
    for kernel, expected in (
        (band + Linear() >> ReLU() >> Linear(), [5.53775733, 2.80143518, 5.16655642]),
        (
            ino.MaternConv(0.8, 1.5) + Bias(0.1) >> Erf() >> band + Linear(),
            [13.10784174, 1.98276784, 7.19374096],
        ),
    ):
        c = np.asarray(kernel.tangent().covariance(f, f, grid))
        np.testing.assert_allclose(c[[1, 0, 0], [0, 1, 0], 1, [0, 0, 1]], expected, 0, 1e-8)


@pytest.mark.parametrize(
    ("activation", "slope", "tolerance"), DERIVATIVES, ids=map(str, ACTIVATIONS[:-1])
)
def test_derivative_kernels_match_quadrature(activation, slope, tolerance):
    variances, correlations = [1e-4, 0.013, 0.4, 2.3, 15.0, 100.0], [-1, -0.4, 0, 0.7, 0.999, 1]
    assert worst_error(activation.derivative_dual, slope, variances, correlations) < tolerance


@pytest.mark.parametrize("activation", [ReLU(), ino.Tanh(), ino.ELU()], ids=str)
def test_derivative_kernels_are_semidefinite_and_differentiable_at_the_edges(activation):
    @jax.jit
    def gram(scale, points):
        def of(scale):
            c = scale * points @ points.T
            return activation.derivative_dual(jnp.diag(c)[:, None], jnp.diag(c), c)

        return of(scale), jax.grad(lambda scale: of(scale).sum())(scale)

    @given(st.integers(0, 1000), st.floats(-12, 6))
    def check(seed, log_scale):
        points = np.random.default_rng(seed).normal(size=(8, 2))
        matrix, slope = gram(10**log_scale, np.r_[points, -points, 3 * points, 0 * points[:1]])
        values = np.linalg.eigvalsh(matrix)
        assert np.isfinite(slope)
        assert values[0] >= -1e-9 * values[-1]

    check()


def test_relu_of_parallel_inputs_loses_no_digits():
    f = F[:1] * np.array([[1], [3.7], [-0.3]])
    first = FourierConv(4, 0.3)
    c, tangent = (
        x.covariance(f, f, GRID) for x in (first, (first >> ReLU() >> Linear()).tangent())
    )
    close(tangent[:, 0, :, 0], np.maximum(c[:, 0, :, 0], 0), 1e-13)


def test_a_series_has_its_own_for_the_derivative():
    def tangent(activation):
        return (FourierConv(2, 0.1) >> activation >> Linear()).tangent().covariance(F, F, GRID)

    close(tangent(ino.Activation(jax.scipy.special.erf, 64)), tangent(Erf()), 1e-9)
    close(tangent(ino.Activation(jax.nn.relu)), tangent(ReLU()), 1e-5)


def by_recursion(layer, c, tangent, axes):
    """c and Θ after `layer`, by the definition. Its activations must be `Erf`."""
    if isinstance(layer, Erf):
        v = 1 + 2 * np.einsum("ixix->ix", c)
        slopes = 4 / np.pi / np.sqrt(v[..., None, None] * v - 4 * c**2)
        return reference.activate(layer, c), tangent * slopes
    if type(layer).__name__ == "Sum":
        return np.sum([by_recursion(part, c, tangent, axes) for part in layer.parts], 0)
    if type(layer).__name__ == "Chain":
        for part in layer.parts:
            c, tangent = by_recursion(part, c, tangent, axes)
        return c, tangent
    c, tangent, zero = (reference.apply(layer, None, x, axes) for x in (c, tangent, 0 * c))
    return c, c + tangent - zero


LAYERS = st.sampled_from(
    [
        Linear(0.7),
        Linear(1.3) + Bias(0.2),
        FourierConv(1, 0.2),
        ino.LocalConv(0.4, 0.6, 1.5),
        ino.MaternIntegral(0.8, 1.5, 0.3),
    ]
)
KERNELS = st.recursive(
    LAYERS,
    lambda inner: st.builds(
        lambda join, a, b: [a + b, a >> b, a >> Erf() >> b][join], st.integers(0, 2), inner, inner
    ),
    max_leaves=3,
)


@settings(max_examples=4)
@given(KERNELS, KERNELS, LAYERS)
def test_any_architecture_follows_the_recursion(first, second, third):
    kernel, f = first >> second >> Erf() >> third, F[:2, :4]
    axes = [reference.Circle(4, 2.0, 0.0, "periodic", "left")]
    c = np.einsum("ix,jy->ixjy", f, f)
    tangent = kernel.tangent().covariance(f, f, ino.Grid(4, 2.0))
    close(tangent, by_recursion(kernel, c, 0 * c, axes)[1])


def jacobian_gram(kernel, f, grid, width, count):
    """The mean of J Jᵀ over `count` finite operators."""

    def gram(key):
        options = {"in_channels": f.shape[-1], "parameterization": "ntk"}
        operator = ino.FiniteNO(kernel, grid, width, key=key, **options)
        rows = jax.tree.leaves(jax.jacrev(lambda operator: operator(f).ravel())(operator))
        return sum(x @ x.T for x in (x.reshape(len(x), -1) for x in rows))

    with jax.enable_x64(False):  # for speed
        return np.mean(jax.jit(lambda: jax.lax.map(gram, jax.random.split(KEY, count)))(), 0)


def assert_wide_twins_match(kernel, grid, width=4096, count=16):
    """To 3%, in each eigenvector. An error of 10% in any layer's share of Θ would be refused."""
    f = np.random.default_rng(1).normal(size=(2, *grid.shape, 2))
    gram = jacobian_gram(kernel, f, grid, width, count)
    limit = np.reshape(kernel.tangent().covariance(f, f, grid), gram.shape)
    values, vectors = np.linalg.eigh(limit)
    scale = np.sqrt(np.maximum(values, 1e-3 * values.max()))

    def error(tangent):
        return np.abs(vectors.T @ (gram - tangent) @ vectors / np.outer(scale, scale)).max()

    last = np.reshape(kernel.covariance(f, f, grid), gram.shape)  # that of the last weights
    assert error(limit) < 0.03
    assert min(error(limit + x * part) for x in (-0.1, 0.1) for part in (last, limit - last)) > 0.03


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.slow(after=2)
def test_wide_twins_of_each_activation(activation):
    assert_wide_twins_match(Linear(2.0) >> activation >> Linear(), ino.Grid(2), count=32)


def lopsided(z1, x1, z2, x2):
    return jnp.exp(jnp.sum(jnp.cos(z1 - z2) + 0.3 * jnp.cos(x1 - x2 + z1 - z2) - 1.3))


LINE, WALLS = ino.Grid(4, 2.0), ino.Grid(4, 1.0, boundary="dirichlet", points="both")
POSITION = (ino.Scale([0.5, -1.5]) >> Linear()) + (ino.Coordinates() >> Linear(2.0))


@pytest.mark.parametrize(
    ("first", "last", "grid"),
    [
        (POSITION + Bias(0.3), ino.MaternConv(0.4, 0.6), LINE),
        (FourierConv(1, 0.3), ino.LocalConv(0.4, 0.5, 1.5), WALLS),
        (ino.MaternPool(0.3, 0.5), ino.MaternIntegral(0.5, 0.5), LINE),
        (ino.GraphConv([0, 0.3]), ino.KernelIntegral(lopsided), ino.Grid(3, 2.0)),
        (ino.GraphConv([0, 0.3], absorbing=True), ino.MaternIntegral(0.5, 1.5, 4.0), MESH),
    ],
    ids=str,
)
@pytest.mark.slow(after=2)
def test_wide_twins_of_each_layer(first, last, grid):
    assert_wide_twins_match(first >> Erf() >> last, grid, 256, 64)


@pytest.mark.parametrize(
    "hidden",
    [
        Linear(2.0) * (ino.MaternConv(0.5, 1.5) + Bias()),
        Linear() >> ino.Cos(),
    ],
    ids=["product", "Cos"],
)
@pytest.mark.slow(after=1)
def test_wide_twins_of_a_gate_and_of_cosines(hidden):
    kernel, f = hidden >> Linear(), np.random.default_rng(1).normal(size=(2, 2, 2))
    gram = jacobian_gram(kernel, f, ino.Grid(2), 256, 256)
    close(gram, np.reshape(kernel.tangent().covariance(f, f, ino.Grid(2)), gram.shape), 0.03)


def test_wide_twins_with_a_symmetry():
    assert_wide_twins_match((Linear() + Bias() >> Erf() >> FourierConv(1)).equivariant(FLIP), LINE)


@pytest.mark.parametrize("grid", [LINE, MESH], ids=str)
def test_layers_with_no_activation_each_add_the_covariance(grid):
    """Entries and matrices both, where the inputs' products have yet to be evaluated."""
    f = np.random.default_rng(0).normal(size=(2, grid.size, 2))
    filters = ino.GraphConv([0, 0.3]) + ino.LocalConv(0.3, 0.5, 1.5)
    direct, longer = ino.Coordinates() >> Linear(), Linear(2.0) >> Linear(0.7)
    kernel = direct + longer >> filters >> Linear()
    weighted = (ino.Coordinates() >> Linear(3.0)) + Linear(4 * 1.4) >> filters
    expected = weighted.covariance(f, f, grid).reshape(2 * grid.size, -1)
    both = jax.jit(lambda x: (x.matrix().reshape(x.size, -1), x.entries(jnp.arange(x.size))))
    close(both(kernel.tangent().operator(f, grid)), (expected, expected))


POOLED = ino.MaternPool(0.8, 1.5) + Bias(0.1) >> Erf() >> ino.MaternIntegral(0.8, 1.5) >> Linear()


@pytest.mark.parametrize(
    ("kernel", "grid", "solver"),
    [
        (KERNEL.tangent(), GRID, "spectral"),
        (KERNEL.tangent().equivariant(FLIP), GRID, "spectral"),
        (POOLED.tangent(), MESH, "kronecker"),
        (KERNEL.tangent(), GRID, ino.Inducing(count=24)),
    ],
    ids=str,
)
def test_the_fast_solvers_take_it(kernel, grid, solver):
    f, u = np.random.default_rng(0).normal(size=(2, 3, grid.size))
    prior = ino.InfiniteNO(kernel, f, grid, noise=0.3, solver=solver)
    matrix = np.reshape(kernel.covariance(f, f, grid), (f.size, -1)) + 0.09 * np.eye(f.size)
    free = np.tile(grid.free, 3)
    expected = stats.multivariate_normal(cov=matrix[free][:, free]).logpdf(u.ravel()[free])
    close(prior.log_prob(u), expected, 1e-6)


def test_between_domains_a_branch_that_reads_no_input_starts_afresh():
    def covariance(kernel):
        return kernel.covariance(F[:2], F[:2], MESH, input_grid=GRID)

    integral = ino.MaternIntegral(0.8, 1.5)
    tangent = covariance((Linear(2.0) >> integral + Bias(0.3)).tangent())
    close(tangent, covariance(Linear(4.0) >> integral + Bias(0.3)))


def test_symmetry_and_tangent_commute_and_both_can_be_amplified():
    first, second = KERNEL.equivariant(FLIP).tangent(), KERNEL.tangent().equivariant(FLIP)
    assert repr(first) == repr(second)
    louder = first.amplified(Linear(3.0))
    close(louder.covariance(F, F, GRID), 3 * second.covariance(F, F, GRID))


class OwnErf(Nonlinearity):
    __call__, dual = Erf.__call__, Erf.dual


class ErfAsLayer(ino.Kernel):
    def structure(self, incoming, space):
        return Erf().structure(incoming, space)

    def bind(self, diagonal):
        return Erf().bind(diagonal)

    def twin(self, slot, key):
        return Erf().twin(slot, key)


class Double(ino.Kernel):
    """It has no weights, and so adds nothing to Θ."""

    def structure(self, incoming, space):
        return replace(incoming, factored=False)

    def bind(self, diagonal):
        return lambda form: form.scaled(2.0)

    def twin(self, slot, key):
        return ino.Scale(2**0.5).twin(slot, key)


class Affine(PointwiseLinear):
    variance: float
    bias: float

    def bind(self, diagonal):
        constant = Bias(self.bias).bind(diagonal)
        return lambda form: form.scaled(self.variance) + constant(form)

    def twin(self, slot, key):
        return (Linear(self.variance) + Bias(self.bias)).twin(slot, key)


def test_a_layer_without_a_twin_is_refused():
    class Incomplete(ino.Kernel):
        structure, bind = Double.structure, Double.bind

    with pytest.raises(TypeError, match="twin"):
        Incomplete()


def test_own_layers_need_nothing_more():
    first = FourierConv(2, 0.1)
    expected = (FourierConv(2, 0.2) >> Erf() >> Linear(2.0) + Bias(0.5)).tangent()
    for activation in (OwnErf(), ErfAsLayer()):
        own = (first >> Double() >> activation >> Affine(2.0, 0.5)).tangent()
        close(own.covariance(F, F, GRID), expected.covariance(F, F, GRID))


@pytest.mark.parametrize("tangent", [KERNEL.tangent(), KERNEL.equivariant(FLIP).tangent()], ids=str)
def test_refusals(tangent):
    for join in (
        lambda: tangent >> Linear(),
        lambda: Linear() >> tangent,
        lambda: tangent + Bias(),
    ):
        with pytest.raises(ValueError, match="cannot be joined"):
            join()
    with pytest.raises(ValueError, match="tangent kernel already"):
        tangent.tangent()
    with pytest.raises(ValueError, match="no finite operator"):
        ino.FiniteNO(tangent, GRID, 4, key=KEY)
    with pytest.raises(ValueError, match="no Gaussian process"):
        ino.InfiniteNO(HIDDEN.tangent(), F, GRID)


def test_its_density_has_the_right_gradient():
    @jax.jit
    @jax.value_and_grad
    def density(variance):
        kernel = FourierConv(2, variance) + Bias(0.1) >> ReLU() >> Linear()
        return ino.InfiniteNO(kernel.tangent(), F, GRID, noise=0.3).log_prob(U)

    close(density(0.2)[1], (density(0.2 + 1e-6)[0] - density(0.2 - 1e-6)[0]) / 2e-6, 1e-6)


def test_a_posterior_with_it_is_saved(tmp_path):
    def kernel(variance):
        return (HIDDEN >> Linear(variance)).tangent().amplified(Linear(2.0))

    def model(f, u):
        variance = numpyro.sample("variance", dist.LogNormal(0.0, 1.0))
        numpyro.sample("u", ino.InfiniteNO(kernel(variance), f, GRID, noise=0.3), obs=u)

    posterior = ino.Posterior.from_samples(model, {"variance": np.array([0.7])}, F, U)
    posterior.save(tmp_path / "tangent.nc", log_likelihood=False)
    loaded = ino.load(tmp_path / "tangent.nc")
    assert repr(loaded.kernel(0)) == repr(kernel(0.7))
    close(loaded.predict(NEW).mean.ravel(), joint(kernel(0.7), F, U, NEW, 0.3)[0])


def test_the_ntk_parameterization_gives_the_same_operator_from_standard_normal_leaves():
    def both(key):
        kinds = ("standard", "ntk")
        return [ino.FiniteNO(KERNEL, GRID, 200, parameterization=x, key=key) for x in kinds]

    standard, whitened = jax.jit(both)(KEY)
    close(*jax.jit(lambda x, y: (x(F), y(F)))(whitened, standard), 1e-12)
    assert all(stats.kstest(x.ravel(), "norm").pvalue > 1e-3 for x in jax.tree.leaves(whitened))
    with pytest.raises(ValueError, match="parameterization must be"):
        ino.FiniteNO(KERNEL, GRID, 4, parameterization="NTK", key=KEY)


def test_the_ntk_parameterization_refuses_weights_that_it_cannot_standardise():
    class Drawn(Affine):
        def twin(self, slot, key):
            return ino.kernels.twins.Mixing(jax.random.normal(key, (slot.fan_in, slot.fan_out)))

    with pytest.raises(ValueError, match=r"slot\.normal"):
        ino.FiniteNO(Drawn(1.0, 0.0), GRID, 4, parameterization="ntk", key=KEY)
