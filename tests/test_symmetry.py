"""Equivariant kernels, against double means that are taken by hand."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import close, matches_normal
from scipy.stats import multivariate_normal

import numpyro_ino as ino
from numpyro_ino import Symmetry
from numpyro_ino.domains.action import Action
from numpyro_ino.domains.spectral.orbits import orbits_of
from numpyro_ino.domains.symmetry import Group

ODD = Symmetry(flip=0, inputs=-1, outputs=-1)
TURNS = [ODD, Symmetry(swap=(0, 1), inputs=-1, outputs=-1)]
AXES = [
    ("periodic", "left"),
    ("periodic", "center"),
    ("periodic", "both"),
    ("dirichlet", "left"),
    ("dirichlet", "center"),
    ("neumann", "both"),
    ("open", "left"),
]


def stationary(lengthscale=0.8):
    return ino.MaternConv(lengthscale, 1.5, 0.1) + ino.Bias(0.1) >> ino.Erf() >> ino.Linear()


def local():
    position = ino.Coordinates() >> ino.Scale([1.0, 0.3]) >> ino.Linear()
    return ino.LocalConv(0.4, 0.5, 1.5) + position >> ino.Erf() >> ino.Linear()


def signed_permutations(symmetries, grid):
    """The group as (index, sign of inputs, sign of outputs), straight from the definition."""

    def generator(symmetry):
        index = np.arange(grid.size).reshape(grid.shape)
        for k in symmetry.flip:
            wraps = grid.points[k] == "left" and grid.boundary[k] in ("periodic", "dirichlet")
            index = np.take(index, (wraps - 1 - np.arange(grid.shape[k])) % grid.shape[k], k)
        index = index.swapaxes(*symmetry.swap) if symmetry.swap else index
        return tuple(index.ravel()), symmetry.inputs, symmetry.outputs

    found = [generator(Symmetry())]
    for index, first, second in found:
        for other, third, fourth in map(generator, symmetries):
            if (new := (tuple(np.take(index, other)), first * third, second * fourth)) not in found:
                found.append(new)
    return [(np.array(index), *signs) for index, *signs in found]


def double_mean(kernel, symmetries, f, grid):
    group, flat = signed_permutations(symmetries, grid), f.reshape(len(f), -1)
    copies = np.concatenate([sign * flat[:, index] for index, sign, _ in group])
    copies = copies.reshape(-1, *grid.shape)
    whole = np.reshape(kernel.covariance(copies, copies, grid), (len(group), *flat.shape) * 2)
    total = 0
    for (a, (x, _, first)), (b, (y, _, second)) in itertools.product(enumerate(group), repeat=2):
        total += first * second * whole[a, :, :, b][:, np.argsort(x)][..., np.argsort(y)]
    return total.reshape(f.size, -1) / len(group) ** 2


def test_the_worked_values():
    grid = ino.Grid(8)
    (x,) = grid.coordinates
    f = np.array([1 + np.cos(x), 0.5 + np.sin(x) + np.cos(2 * x) / 2 + np.cos(4 * x) / 4])
    last = ino.FourierConv(4, 1 / 9) + ino.Linear()
    kernel = ino.MaternConv(0.8, 1.5) + ino.Bias(0.1) >> ino.Erf() >> last
    c = kernel.equivariant(ODD).covariance(f, f, grid)
    values = c[1, 0, 1, 0], c[0, 1, 1, 0], c[0, 0, 1, 1]
    np.testing.assert_allclose(values, [1.90646186, 1.94310542, 2.97076665], atol=1e-7)


@given(st.sampled_from(AXES), st.integers(3, 6), st.sets(st.integers(0, 3), min_size=1))
def test_orbits_hold_every_function_and_move_as_it_does(axis, size, chosen):
    grid = ino.Grid((size, size), boundary=axis[0], points=axis[1])
    options = [Symmetry(flip=0), Symmetry(flip=(0, 1)), Symmetry(swap=(0, 1))]
    options.append(Symmetry(flip=1, swap=(0, 1)))
    group = Group(tuple(options[k] for k in chosen))
    orbits, index = orbits_of(grid, group, (1, 1)), np.arange(grid.size).reshape(1, *grid.shape)
    assert (~orbits.padding).sum() == grid.free.sum()
    moves = {tuple(Action.on(grid).apply(g, index).ravel()) for g in group.elements}
    assert moves == {tuple(x) for x, _, _ in signed_permutations(group.symmetries, grid)}
    for (a, g), (b, h) in itertools.product(enumerate(group.elements), repeat=2):
        product = orbits.actions[group.elements.index(g @ h)]
        np.testing.assert_allclose(orbits.actions[a] @ orbits.actions[b], product, atol=1e-12)


CASES = {
    "periodic": (stationary(), [ODD], ino.Grid(6, 2.0), "spectral"),
    "centres": (stationary(), TURNS, ino.Grid((4, 4), 2.0, points="center"), "spectral"),
    "unlike lengthscales": (
        stationary([0.5, 0.9]),
        [Symmetry(swap=(0, 1))],
        ino.Grid((4, 4), 2.0, origin=(0, 1), boundary="neumann", points="both"),
        "spectral",
    ),
    "a wall with no image": (
        stationary(),
        [Symmetry(flip=0), Symmetry(flip=1, outputs=-1)],
        ino.Grid((4, 3), 2.0, boundary=("dirichlet", "periodic")),
        "spectral",
    ),
    "walls": (local(), [ODD], ino.Grid(5, 2.0, boundary="dirichlet"), "inducing"),
    "padded": (local(), [Symmetry(flip=0)], ino.Grid(5, 2.0, boundary="padded"), "inducing"),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow(after=1)
def test_solvers_equal_the_double_mean(case, rng):
    kernel, symmetries, grid, fast = CASES[case]
    f, u = rng.normal(size=(2, 4, *grid.shape))
    u, free = u * grid.free, np.tile(grid.free.ravel(), 4)
    residual, noise = ino.Residual(0.5, 1.5, 0.05), 0.04 * np.tile(grid.noise_factor.ravel(), 4)
    own = ino.InfiniteNO(kernel, f, grid, residual=residual).process.covariance.residual_matrix()
    whole = double_mean(kernel, symmetries, f, grid) + np.kron(np.eye(4), own) + np.diag(noise)
    whole, values, k = whole[free][:, free], u.ravel()[free], 3 * grid.free.sum()
    weights = np.linalg.solve(whole[:k, :k], whole[:k, k:])
    mean, covariance = weights.T @ values[:k], whole[k:, k:] - weights.T @ whole[:k, k:]
    density = partial(lambda at: multivariate_normal.logpdf(values[at], cov=whole[at, at]))
    expected = (
        density(slice(k)),
        density(slice(k)) - density(slice(2 * k // 3)),
        mean,
        np.diag(covariance),
        multivariate_normal.logpdf(values[k:], mean, covariance),
        np.diag(whole)[:k],
    )

    @jax.jit
    def answers(operator):
        conditioned = operator.condition(u[:3])
        new = conditioned.predict(f[3])
        moments = new.mean[grid.free], new.variance[grid.free], new.log_prob(u[3])
        prior = operator.variance[:, grid.free].ravel()
        return operator.log_prob(u[:3]), conditioned.loo()[2], *moments, prior

    for solver in (fast, "dense"):
        options = {"noise": 0.2, "residual": residual, "solver": solver}
        operator = ino.InfiniteNO(kernel.equivariant(*symmetries), f[:3], grid, **options)
        assert operator.solver.name == solver
        close(answers(operator), expected, 1e-8 if operator.solver.exact else 1e-5)


@pytest.mark.parametrize(
    ("symmetries", "grid", "other"),
    [
        ([ODD], ino.Grid(6, 2.0), ino.Grid(9, 2.0, origin=0.3)),
        (TURNS, ino.Grid((4, 4), 2.0), ino.Grid((7, 5), 2.0, points="center")),
        ([ODD], ino.Grid(4, 2.0, boundary="dirichlet"), ino.Grid(8, 2.0, boundary="dirichlet")),
    ],
)
@pytest.mark.slow(after=1)
def test_other_grids_need_not_have_the_symmetry(symmetries, grid, other, rng):
    f, u = rng.normal(size=(2, 3, *grid.shape))
    new, truth = rng.normal(size=(2, 2, *other.shape))

    @partial(jax.jit, static_argnums=0)
    def answers(solver):
        kernel = stationary().equivariant(*symmetries)
        operator = ino.InfiniteNO(kernel, f, grid, noise=0.2, solver=solver)
        prediction = operator.condition(u).predict(new, grid=other)
        return prediction.mean, prediction.variance, prediction.log_prob(truth)

    close(answers("spectral"), answers("dense"))


def test_smooth_inputs_on_a_shifted_grid_give_the_shifted_prediction(rng):
    grid, shifted = ino.Grid(7, 7.0), ino.Grid(7, 7.0, origin=2.0)
    f, u = rng.normal(size=(2, 4, 7))
    operator = ino.InfiniteNO(stationary().equivariant(ODD), f[:3], grid, noise=0.2)
    conditioned = operator.condition(u[:3])
    own, moved = conditioned.predict(f[3]), conditioned.predict(np.roll(f[3], -2), grid=shifted)
    close((moved.mean, moved.std), (np.roll(own.mean, -2), np.roll(own.std, -2)))


@pytest.mark.slow
def test_each_channel_has_its_own_signs(rng):
    grid, (f, u) = ino.Grid(5, 2.0), rng.normal(size=(2, 3, 5, 2))

    def operator(outputs, **options):
        kernel = stationary().equivariant(Symmetry(flip=0, inputs=(1, -1), outputs=outputs))
        return ino.InfiniteNO(kernel, f, grid, noise=0.2, **options)

    both, signs = operator((1, -1), out_channels=2), np.array([1, -1])
    each = [operator(sign, solver="dense").log_prob(u[..., k]) for k, sign in enumerate(signs)]
    close(both.log_prob(u), sum(each))
    mirror = -np.arange(5)
    new = both.condition(u).predict(np.stack([f[0] / 2, signs * f[0, mirror] / 2]))
    close((new.mean[1], new.std[1]), (signs * new.mean[0, mirror], new.std[0, mirror]))


@pytest.mark.slow
def test_the_gradient_and_the_band(rng):
    grid, (f, u) = ino.Grid((4, 4), 2.0), rng.normal(size=(2, 3, 4, 4))
    symmetries = [Symmetry(flip=0), Symmetry(swap=(0, 1))]

    def operator(theta, solver):
        kernel = stationary(theta[0]).equivariant(*symmetries)
        return ino.InfiniteNO(kernel, f, grid, noise=theta[1], solver=solver)

    theta = np.array([0.8, 0.2])
    slopes = [
        jax.jit(jax.grad(lambda x, s=s: operator(x, s).log_prob(u))) for s in ("auto", "dense")
    ]
    close(*(slope(theta) for slope in slopes))

    waves = np.kron(*[np.fft.fft(np.eye(4), norm="ortho")[[0, 1, 3]]] * 2)
    basis = np.kron(np.eye(3), waves.real + waves.imag)
    whole = double_mean(stationary(), symmetries, f, grid) + 0.04 * np.eye(u.size)
    expected = multivariate_normal.logpdf(basis @ u.ravel(), cov=basis @ whole @ basis.T)
    banded = operator(theta, ino.Spectral(band=1))
    close(banded.log_prob(u), expected)
    conditioned = operator(theta, ino.Spectral(band=1)).condition(u)
    rest = ino.InfiniteNO(banded.kernel, f[:2], grid, noise=0.2, solver=banded.solver)
    close(conditioned.loo()[2], rest.condition(u[:2]).predict(f[2]).log_prob(u[2]))


@pytest.mark.slow
def test_samples_and_wide_twins_have_the_covariance(rng):
    grid, f = ino.Grid(4, 2.0, boundary="dirichlet"), rng.normal(size=(2, 4))
    kernel, keys = stationary().equivariant(ODD), jax.random.split(jax.random.key(0), 3000)
    covariance = double_mean(stationary(), [ODD], f, grid)
    draws = ino.InfiniteNO(kernel, f, grid).sample(keys[0], (3000,))
    assert matches_normal(draws, 0, covariance)
    twins = jax.jit(jax.vmap(lambda key: ino.FiniteNO(kernel, grid, 50, key=key)(f)))(keys)
    assert matches_normal(twins, 0, covariance)
    twin, mirror = ino.FiniteNO(kernel, grid, 3, key=keys[0]), -np.arange(4)
    outputs = jax.jit(lambda x: twin(x))(np.stack([f[0], -f[0, mirror]]))
    close(outputs[1], -outputs[0, mirror], 1e-12)


def test_scalar_outputs_are_invariant(rng):
    grid, f, u = ino.Grid(5, 2.0), rng.normal(size=(4, 5)), rng.normal(size=4)
    kernel = (ino.MaternPool(0.3, 1.5) >> ino.Erf() >> ino.Linear()).equivariant(Symmetry(flip=0))
    operator = ino.InfiniteNO(kernel, f, None, input_grid=grid, noise=0.1)
    mean = operator.condition(u).predict(np.stack([f[0] / 2, f[0, -np.arange(5)] / 2])).mean
    close(mean[0], mean[1])


@pytest.mark.parametrize(
    ("symmetries", "message"),
    [
        (lambda: [Symmetry(swap=(0, 1))], "exchanges unlike axes"),
        (lambda: [Symmetry(flip=2)], "names an axis that .* lacks"),
        (lambda: [Symmetry(flip=0, inputs=(1, -1))], "2 signs for inputs with 1 channels"),
        (lambda: [Symmetry(flip=0, outputs=(1, -1))], "2 signs for outputs with 1 channels"),
        (lambda: [Symmetry(flip=0), Symmetry(flip=0, outputs=-1)], "would be zero"),
        (lambda: [Symmetry(inputs=(1, -1)), Symmetry(inputs=(1, 1, -1))], "number of signs"),
        (lambda: [Symmetry(inputs=2)], "must be 1 or -1"),
        (lambda: [Symmetry(swap=0)], "pair of axes"),
        (lambda: [Symmetry(flip="x")], "counted from 0"),
        (lambda: ["mirror"], "must be a Symmetry"),
    ],
)
def test_bad_symmetries_are_refused(symmetries, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ino.InfiniteNO(
            stationary().equivariant(*symmetries()), np.ones((2, 4, 5)), ino.Grid((4, 5))
        )


def test_no_layer_follows_the_average():
    with pytest.raises(ValueError, match="call equivariant on the result"):
        stationary().equivariant(ODD) >> ino.Linear()
