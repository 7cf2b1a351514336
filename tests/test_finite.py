"""Finite twins against the covariance: two computations of one prior, one of them by sampling."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import numpyro_ino as ino
from numpyro_ino import (
    Bias,
    Coordinates,
    Erf,
    FiniteNO,
    FourierConv,
    Grid,
    KernelIntegral,
    Linear,
    LocalConv,
    MaternConv,
    MaternIntegral,
    ReLU,
    Scale,
)

BATCHES = 200
# Standard errors. The largest of some thousand comparisons stays under it by chance alone.
LIMIT = 5.0
KEY = jax.random.key(0, impl="rbg")  # compiles faster than the default


def lopsided(z1, x1, z2, x2):
    """A covariance that is not stationary, and tells z from x."""
    near = jnp.exp(jnp.sum(jnp.cos(z1 - z2) + 0.3 * jnp.cos(x1 - x2) - 1.3))
    return near * (1.5 + jnp.sin(z1[0] - 2 * x1[-1])) * (1.5 + jnp.sin(z2[0] - 2 * x2[-1]))


def rough_inputs(grid, channels):
    """Two functions with power at every frequency, the Nyquist frequency included."""
    return np.random.default_rng(1).normal(size=(2, *grid.shape, channels))


def sample_covariances(kernel, inputs, grid, width, outputs, batch):
    """The sample covariance of each of many batches of twins, over their output channels."""

    def one(key):
        options = {"in_channels": inputs.shape[-1], "out_channels": outputs}
        return FiniteNO(kernel, grid, width, key=key, **options)(inputs).reshape(-1, outputs)

    with jax.enable_x64(False):  # for speed
        keys = jax.random.split(KEY, BATCHES * batch)
        # Many small twins go through `vmap` alone, which compiles nothing twice between tests.
        values = jax.vmap(one)(keys) if batch > 1 else jax.lax.map(one, keys)
    values = np.asarray(values, float).reshape(BATCHES, batch, -1, outputs)
    return np.einsum("bkpo,bkqo->bpq", values, values, optimize=True) / (batch * outputs)


def each_constant_off_by_a_tenth(kernel):
    leaves, structure = jax.tree.flatten(kernel)
    for k, leaf in enumerate(leaves):
        for index in np.ndindex(np.shape(leaf)):
            changed = np.array(leaf)
            changed[index] *= 1.1
            changed = changed if changed.ndim else float(changed)
            yield structure.unflatten([*leaves[:k], changed, *leaves[k + 1 :]])


def assert_twins_match(kernel, grid, *, outputs, width=1, batch=1, each=True):
    """The covariance matches. It would not if it, or `each` hyperparameter, were 10% off."""
    inputs = rough_inputs(grid, 2)
    samples = sample_covariances(kernel, inputs, grid, width, outputs, batch)

    def exact(kernel):
        return np.reshape(kernel.covariance(inputs, inputs, grid), samples.shape[1:])

    # In the eigenbasis, directions of small variance count as much as the others.
    expected = exact(kernel)
    variances, basis = np.linalg.eigh(expected)
    samples = basis.T @ samples @ basis
    error = samples.std(0, ddof=1) / np.sqrt(BATCHES) + 1e-6 * variances.max()

    def distance(covariance):
        return np.max(np.abs(samples.mean(0) - basis.T @ covariance @ basis) / error)

    assert distance(expected) < LIMIT
    assert min(distance(0.9 * expected), distance(1.1 * expected)) > LIMIT
    for wrong in each_constant_off_by_a_tenth(kernel) if each else ():
        assert distance(exact(wrong)) > LIMIT, f"{wrong} passes for {kernel}"


@pytest.mark.parametrize(
    ("kernel", "grid", "outputs"),
    [
        (FourierConv(2, 0.3) + Bias(0.4), Grid(7, 1.5), 256),
        (FourierConv((2, 3), 0.3), Grid((4, 6), (1.0, 2.5)), 128),
        (MaternConv(0.4, 0.4, 0.6), Grid(66, 3.0), 128),
        (MaternIntegral(0.5, 0.4, 0.6, input_lengthscale=0.3, input_nu=0.3), Grid(4, 3.0), 3072),
        (ino.MaternPool(0.3, 0.3, 0.6), Grid(4, 3.0), 3072),
        (LocalConv(0.7, 0.6, 0.4, 1.3), Grid(6, 3.0), 1024),
        (LocalConv(0.7, 0.6, 0.4, 1.3), Grid(4, 2.0, boundary="padded"), 1024),
        (
            KernelIntegral(lopsided),
            Grid((2, 3), 2.5, origin=1.0, boundary=("open", "periodic")),
            64,
        ),
        (
            (Scale([0.5, -1.5]) >> Linear()) + (Coordinates() >> Linear(2.0)),
            Grid(5, points="center"),
            256,
        ),
    ],
    ids=str,
)
@pytest.mark.slow(after=3)
def test_each_layer(kernel, grid, outputs):
    assert_twins_match(kernel, grid, outputs=outputs)


@pytest.mark.parametrize(
    "activation",
    [
        ReLU(),
        ino.LeakyReLU(-0.6),
        Erf(),
        ino.GELU(),
        ino.Tanh(),
        ino.Sigmoid(),
        ino.ELU(),
        ino.Sin(),
        ino.Activation(jax.nn.softplus, 32),
    ],
    ids=str,
)
@pytest.mark.slow(after=2)
def test_each_activation(activation):
    # With one hidden layer the covariance is exact at every width, and narrow twins cost least.
    kernel = Linear(1.3) >> activation >> Linear(0.8)
    assert_twins_match(kernel, Grid(3), width=8, outputs=8, batch=256)


@pytest.mark.parametrize(
    ("kernel", "width"),
    [
        (Linear(1.3) * (FourierConv(1, 0.05) + Bias(0.4)) >> Linear(0.8), 8),
        (Linear(1.3) >> ino.Cos(1.5) >> Linear(0.8), 128),
        (ino.Metric(rough_inputs(Grid(3), 2)[..., 0] ** 3, Grid(3), [1.0, 3.0], whitening=0.5), 1),
    ],
    ids=["product", "Cos", "Metric"],
)
@pytest.mark.slow(after=1)
def test_a_gate_and_the_layers_of_a_metric(kernel, width):
    assert_twins_match(kernel, Grid(3), width=width, outputs=32, batch=64, each=width > 1)


def test_deep_composition():
    first = FourierConv(2, 0.05) + Linear(0.8) + Bias(0.3)
    second = LocalConv(1.0, 1.0, 0.3, 4.0) + (Linear(1.5) >> ReLU() >> Linear())
    kernel = first >> Erf() >> second >> ReLU() >> Linear()
    assert_twins_match(kernel, Grid(4), width=96, outputs=96, each=False)


@pytest.mark.slow
def test_two_dimensional_composition_between_walls():
    grid = Grid((3, 2), (1.0, 2.0), boundary=("neumann", "dirichlet"), points=("both", "center"))
    first = MaternConv([0.3, 0.9], [0.5, np.inf], 0.2)
    kernel = first >> Erf() >> MaternIntegral([0.4, 0.6], 1.5, 0.3) + Linear()
    assert_twins_match(kernel, grid, width=16, outputs=32, each=False)


def test_local_composition_with_walls_and_a_repeated_end_point():
    grid = Grid(
        (3, 4), 1.0, origin=0.3, boundary=("dirichlet", "periodic"), points=("left", "both")
    )
    local = Scale([0.5, 1.5]) >> LocalConv([0.3, 0.2], 0.3, 1.5, 4.0)
    kernel = local + (Coordinates() >> Linear(0.5)) >> ReLU() >> FourierConv(1, 0.1) + Linear()
    assert_twins_match(kernel, grid, width=64, outputs=32, each=False)


def test_optax_trains_the_weights_and_there_are_no_other_leaves(rng):
    local = Scale([0.5]) >> LocalConv([0.0], 0.5, 1.5)
    kernel = local + FourierConv(2, 0.01) + Bias() >> ino.LeakyReLU(0.2) >> Linear()
    operator = jax.jit(lambda key: FiniteNO(kernel, Grid(8), 16, key=key))(KEY)
    shapes = [leaf.shape for leaf in jax.tree.leaves(operator)]
    assert shapes == [(8, 1, 16), (5, 1, 16), (16,), (16, 1)]
    inputs = rng.normal(size=(20, 8))
    optimiser = optax.adam(0.02)

    def step(carry, _):
        operator, state = carry
        loss, gradient = jax.value_and_grad(lambda o: jnp.mean((o(inputs) - abs(inputs)) ** 2))(
            operator
        )
        updates, state = optimiser.update(gradient, state)
        return (optax.apply_updates(operator, updates), state), loss

    _, losses = jax.lax.scan(step, (operator, optimiser.init(operator)), length=400)
    assert losses[-1] < 0.01 * losses[0]


def test_operators_of_equal_kernels_share_compiled_code():
    def structure(slope):
        kernel = Scale([2.0]) >> Linear() >> ino.LeakyReLU(slope) >> Linear()
        return jax.tree.structure(jax.eval_shape(lambda: FiniteNO(kernel, Grid(4), 2, key=KEY)))

    assert structure(0.1) == structure(0.1) != structure(0.2)


def test_derivatives_reach_traced_hyperparameters():
    inputs = rough_inputs(Grid(8), 1)

    def total(values):
        slope, lengthscale = values
        # This spectrum underflows to zero, where a plain square root has no derivative.
        kernel = MaternConv(lengthscale, np.inf) >> ino.LeakyReLU(slope) >> Linear()
        return FiniteNO(kernel, Grid(8), 8, key=KEY)(inputs).sum()

    total = jax.jit(jax.value_and_grad(total))
    for at in np.array([[0.3, 1.0], [0.3, 12.0]]):
        differences = [
            (total(at + step)[0] - total(at - step)[0]) / 2e-6 for step in 1e-6 * np.eye(2)
        ]
        np.testing.assert_allclose(total(at)[1], differences, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("channels", "given", "expected"),
    [
        ((1, None), (4,), (4,)),
        ((1, None), (4, 1), (4,)),
        ((1, None), (4, 4), (4, 4)),
        ((1, None), (3, 4, 1), (3, 4)),
        ((1, 1), (3, 4), (3, 4, 1)),
        ((4, 2), (4, 4), (4, 2)),
        ((4, None), (3, 4, 4), (3, 4)),
    ],
)
def test_shapes(channels, given, expected):
    def call(inputs):
        options = dict(zip(("in_channels", "out_channels"), channels, strict=True))
        return FiniteNO(Linear() >> ReLU() >> Linear(), Grid(4), 5, key=KEY, **options)(inputs)

    assert jax.eval_shape(call, np.ones(given)).shape == expected


def test_a_narrow_band_gives_the_same_outputs_on_a_finer_grid():
    def outputs(size):
        (x,) = Grid(size).coordinates
        return FiniteNO(FourierConv(2), Grid(size), 1, key=KEY)(np.sin(x) + np.cos(2 * x))

    coarse, fine = jax.jit(lambda: (outputs(4), outputs(12)))()
    np.testing.assert_allclose(coarse, fine[::3], atol=1e-12)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kernel": Linear}, TypeError, "Call it"),
        ({"kernel": Linear() >> ReLU()}, ValueError, "must end in a random linear layer"),
        ({"kernel": FourierConv(3)}, ValueError, "more modes than the grid"),
        ({"kernel": Scale([1.0, 2.0]) >> Linear()}, ValueError, "2 weights for 1 channels"),
        ({"kernel": KernelIntegral(lambda *points: -1.0)}, ValueError, "no covariance"),
        ({"kernel": KernelIntegral(lambda *points: np.ones(2))}, ValueError, "one number"),
        ({"kernel": Linear() >> Linear(), "width": 10**13}, MemoryError, "Lower the width"),
        ({"grid": 4}, TypeError, "must be a Grid"),
        ({"width": np.inf}, ValueError, "use InfiniteNO"),
        ({"in_channels": 0}, ValueError, "in_channels must be"),
        ({"out_channels": 1.5}, ValueError, "out_channels must be"),
        ({"key": 0}, TypeError, "jax.random.key"),
        ({"key": jax.random.split(KEY)}, ValueError, "jax.vmap"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        FiniteNO(**{"kernel": Linear(), "grid": Grid(4), "width": 2, "key": KEY} | change)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (np.ones((3, 5)), r"needs \(n, 4\)"),
        (np.ones((3, 4, 2)), "in_channels=2"),
        (np.full(4, np.nan), "NaN"),
    ],
)
def test_bad_inputs_are_refused(inputs, message):
    with pytest.raises(ValueError, match=message):
        FiniteNO(Linear(), Grid(4), 2, key=KEY)(inputs)
