"""Residuals, `MaternPool`, different domains and the Kronecker solver, against plain NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from problems import close, matches_normal
from scipy.stats import multivariate_normal, norm

import numpyro_ino as ino

LINE, FIELD = ino.Grid(6, 2.0), ino.Grid((3, 2), 3.0, boundary=("open", "periodic"))
WALLS = ino.Grid(6, 2.0, boundary="dirichlet", points="both")
RESIDUAL = ino.Residual(0.4, 1.5, 0.3)


def separable(lengthscale=0.8):
    hidden = ino.MaternPool(0.8, 1.5, 0.1) + ino.Bias(0.1) >> ino.Erf()
    return hidden >> ino.MaternIntegral(lengthscale, 1.5)


def residual_by_hand(grid):
    """The periodic Matérn correlation summed term by term, and folded at Dirichlet walls."""
    (axis,), s = grid.axes, np.arange(-3000, 3001)
    omega, x = 2 * np.pi * s / axis.period, axis.coordinates
    spectrum = (1 + omega**2 * 0.4**2 / 3) ** -2

    def k(lags):
        return 0.3 * np.cos(lags[..., None] * omega) @ spectrum / spectrum.sum()

    return k(x[:, None] - x) - axis.walled * k(x[:, None] + x)


def whole_covariance(kernel, f, grid, noise, input_grid=None):
    operator = np.reshape(kernel.covariance(f, f, grid, input_grid=input_grid), (len(f) * 6, -1))
    own = residual_by_hand(grid) + np.diag(noise**2 * grid.noise_factor)
    return operator, operator + np.kron(np.eye(len(f)), own)


def test_the_worked_values():
    x = ino.Grid(8).coordinates[0]
    f = np.stack([1 + np.cos(x), 0.5 + np.sin(x) + np.cos(2 * x) / 2 + np.cos(4 * x) / 4])
    hidden = ino.MaternPool(0.8, 1.5) + ino.Bias(0.1) >> ino.Erf()
    c = (hidden >> ino.MaternIntegral(0.8, 1.5)).covariance(f, f, ino.Grid(8))
    close((c[1, 0, 1, 0], c[0, 1, 1, 0], c[0, 0, 1, 1]), (8.96218652, 2.00653548, 2.00653548))


def test_crossing_is_pooling_on_one_domain_and_a_correlation_on_the_other(rng):
    f, ones = rng.normal(size=(3, 3, 2)), np.ones((1, 6))
    first = ino.LocalConv(0.5, 0.4, 1.5) + ino.Bias(0.2) >> ino.Erf()
    # Between walls a constant is folded to twice its variance.
    levels = (first >> ino.MaternPool(0.8, 1.5)).covariance(f, f, FIELD)[:, 0, 0, :, 0, 0] / 2
    close((first >> ino.MaternPool(0.8, 1.5)).covariance(f, f, None, input_grid=FIELD), levels)

    correlation = ino.MaternIntegral(0.3, 2.5).covariance(ones, ones, LINE)[0, :, 0]
    position = ino.Coordinates() >> ino.Linear()
    across = ino.MaternIntegral(0.3, 2.5, 1, 0.8, 1.5) + ino.Bias(0.5) + position
    expected = np.einsum("ij,xy->ixjy", levels, correlation / correlation[0, 0]) + 0.5
    expected += position.covariance(ones, ones, LINE)
    close((first >> across).covariance(f, f, LINE, input_grid=FIELD), expected)


@pytest.mark.parametrize(
    ("solver", "grid", "input_grid", "gaps"),
    [
        ("kronecker", WALLS, FIELD, True),
        ("kronecker", LINE, None, False),
        ("spectral", WALLS, FIELD, True),
        ("dense", LINE, FIELD, False),
        ("inducing", WALLS, None, True),
    ],
)
@pytest.mark.slow(after=1)
def test_every_solver_matches_numpy_with_a_residual(solver, grid, input_grid, gaps, rng):
    kernel = (
        ino.FourierConv(2, 0.1) >> ino.Erf() >> ino.Linear()
        if solver == "inducing"
        else separable()
    )
    f, u = rng.normal(size=(5, *(input_grid or grid).shape)), rng.normal(size=(5, 6, 2))
    f[1] = f[0]  # equal inputs still have residuals of their own
    noise = 0.2 if solver == "spectral" else rng.uniform(0.1, 0.3, 6)
    observed = np.ones((4, 6), bool)
    observed[:, 2] = observed[1, 3] = observed[3, 1] = not gaps

    operator, whole = whole_covariance(kernel, f, grid, noise, input_grid)
    kept, values = np.append(observed & grid.free, [False] * 6), u.reshape(30, 2)

    def density(rows):
        return multivariate_normal(cov=whole[np.ix_(rows, rows)]).logpdf(values[rows].T).sum()

    owner = np.arange(30) // 6
    weights = np.linalg.solve(whole[np.ix_(kept, kept)], whole[kept, 24:])
    taken = weights.T @ whole[kept, 24:]
    expected = (
        density(kept),
        np.array([density(kept) - density(kept & (owner != i)) for i in range(4)]),
        weights.T @ values[kept],
        np.diag(operator[24:, 24:] - taken),
        2 * np.sum(whole[24:, 24:] - taken),
        density(kept | (owner == 4) & np.tile(grid.free, 5)) - density(kept),
    )
    options = {"residual": RESIDUAL, "input_grid": input_grid, "solver": solver, "out_channels": 2}
    prior = ino.InfiniteNO(
        kernel,
        f[:4],
        grid,
        noise=np.reshape(noise, (-1, 1)),
        observed=observed[..., None],
        **options,
    )

    @jax.jit
    def results(prior):
        conditioned = prior.condition(u[:4])
        prediction = conditioned.predict(f[4])
        return (
            prior.log_prob(u[:4]),
            conditioned.loo(),
            prediction.mean,
            conditioned.predict(f[4], include_noise=False).variance[:, 0],
            prediction.project(np.ones((1, 6, 2))).variance[0],
            prediction.log_prob(u[4]),
        )

    close(results(prior), expected, 1e-8 if prior.solver.exact else 1e-6)


@pytest.mark.slow
def test_kronecker_derivatives_are_the_dense_ones_despite_repeated_eigenvalues(rng):
    f, u = rng.normal(size=(2, 4, 6))
    f[1:3], observed = f[0], rng.random((4, 6)) > 0.2

    def results(solver, theta):
        kernel = ino.MaternIntegral(theta[0], 1.5, theta[1])
        options = {"noise": theta[2], "loc": theta[3], "observed": observed, "solver": solver}
        prior = ino.InfiniteNO(kernel, f, LINE, residual=ino.Residual(theta[4], 2.5), **options)
        return jnp.stack([prior.log_prob(u), prior.condition(u).loo().sum()])

    theta, jacobian = (
        np.array([0.8, 0.5, 0.2, 0.1, 0.3]),
        jax.jit(jax.jacrev(results, 1), static_argnums=0),
    )
    ours, dense = jacobian("kronecker", theta), jacobian("dense", theta)
    close(ours[0], dense[0])
    close(ours[1], dense[1], 1e-4)


@pytest.mark.parametrize("solver", ["kronecker", "spectral"])
@pytest.mark.slow
def test_samples_and_rollouts_have_the_residual(solver, rng):
    (f, u), key = rng.normal(size=(2, 3, 6)), jax.random.key(0)

    def model():
        prior = ino.InfiniteNO(separable(), f, WALLS, noise=0.2, residual=RESIDUAL, solver=solver)
        return prior, numpyro.sample("u", prior, obs=u)

    whole = whole_covariance(separable(), f, WALLS, 0.2)[1]
    assert matches_normal(model()[0].sample(key, (3000,)), np.zeros(18), whole)
    new = whole_covariance(separable(), np.r_[f, f[:1] / 2], WALLS, 0.2)[1]
    kept = np.append(np.tile(WALLS.free, 3), [False] * 6)
    weights = np.linalg.solve(new[np.ix_(kept, kept)], new[kept, 18:])
    paths = ino.Posterior.from_samples(model, {}, calibrate=False).rollout(
        f[0] / 2, 2, key=key, count=3000
    )
    mean, covariance = weights.T @ u.ravel()[kept[:18]], new[18:, 18:] - weights.T @ new[kept, 18:]
    assert matches_normal(paths[:, 0], mean, covariance)


def test_scalar_outputs_are_an_ordinary_gaussian_process(rng, tmp_path):
    kernel = ino.MaternPool(0.8, 1.5) + ino.Bias() >> ino.Erf() >> ino.Linear()
    f, y = rng.normal(size=(7, 6)), rng.normal(size=7)
    k = kernel.covariance(f, f, None, input_grid=LINE) + 0.04 * np.eye(7)

    def model():
        numpyro.sample(
            "y", ino.InfiniteNO(kernel, f[:5], None, input_grid=LINE, noise=0.2), obs=y[:5]
        )

    posterior = ino.Posterior.from_samples(model, {}, calibrate=False)
    posterior.save(tmp_path / "scalars.nc")
    prediction = ino.load(tmp_path / "scalars.nc").predict(f[5:])
    weights = np.linalg.solve(k[:5, :5], k[:5, 5:])
    mean, variance = weights.T @ y[:5], np.diag(k[5:, 5:] - weights.T @ k[:5, 5:])
    close((prediction.mean, prediction.variance), (mean, variance))
    close(prediction.log_prob(y[5:]), norm.logpdf(y[5:], mean, np.sqrt(variance)))
    assert prediction.sample(jax.random.key(0), (3,)).shape == (3, 2)
    with pytest.raises(ValueError, match="different domains"):
        posterior.rollout(f[0], 2, key=jax.random.key(0), count=1)


def test_imputed_gaps_follow_their_conditional_distribution(rng):
    (f, u), observed = rng.normal(size=(2, 3, 6)), np.arange(18).reshape(3, 6) % 7 > 0
    options = {"noise": 0.2, "residual": RESIDUAL, "observed": observed, "solver": "kronecker"}
    ensemble = ino.InfiniteNO(separable(), f, LINE, **options).condition(u).ensemble
    factor = jax.tree.map(lambda x: np.asarray(x)[0, 0], ensemble.factors)
    draws = jax.jit(jax.vmap(factor.impute))(rng.normal(size=(1000, 3, 6, 1))).reshape(-1, 18)
    whole, kept = whole_covariance(separable(), f, LINE, 0.2)[1], observed.ravel()
    weights = np.linalg.solve(whole[np.ix_(kept, kept)], whole[kept])
    assert matches_normal(
        draws, weights.T @ u.ravel()[kept], whole - weights.T @ whole[kept] + 1e-14 * np.eye(18)
    )


def test_an_update_keeps_the_kronecker_solver_only_while_the_noise_is_shared(rng):
    (f, u), noise = rng.normal(size=(2, 3, 6)), np.linspace(0.1, 0.2, 6)
    posterior = ino.Posterior.from_samples(
        lambda: numpyro.sample("u", ino.InfiniteNO(separable(), f, LINE, noise=noise), obs=u),
        {},
        calibrate=False,
    )
    solvers = [posterior.update(2 * f, u, noise=x).solver.name for x in (noise, 2 * noise)]
    assert solvers == ["kronecker", "dense"]


def test_another_grid_moves_only_the_outputs_of_a_crossing_kernel(rng):
    f, u = rng.normal(size=(3, 3, 2)), rng.normal(size=(3, 6))
    options = {"noise": 0.2, "residual": RESIDUAL, "input_grid": FIELD, "solver": "kronecker"}
    conditioned = ino.InfiniteNO(separable(), f, LINE, **options).condition(u)
    coarse, fine = (conditioned.predict(f / 2, grid=grid) for grid in (None, ino.Grid(12, 2.0)))
    close((fine.mean[:, ::2], fine.std[:, ::2]), (coarse.mean, coarse.std), 1e-3)


def test_another_grid_of_the_same_domain_is_interpolated():
    fine, kernel = ino.Grid(12, 2.0), ino.FourierConv(2)
    f = np.cos(np.pi * fine.coordinates[0] + np.arange(3)[:, None])
    close(kernel.covariance(f, f, LINE, input_grid=fine), kernel.covariance(*[f[:, ::2]] * 2, LINE))


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (ino.MaternConv(1.0, 1.5), {"input_grid": ino.Grid(6)}, "never crosses.*MaternIntegral"),
        (ino.MaternPool(1.0, 1.5) + ino.Linear(), {"input_grid": ino.Grid(6)}, r"Linear\(\) never"),
        (ino.MaternPool(1.0, 1.5) + ino.Linear(), {"grid": WALLS}, "Dirichlet.*MaternIntegral"),
        (ino.MaternPool(1.0, 1.5), {"grid": None}, "input_grid="),
        (ino.MaternConv(1.0, 1.5), {"solver": "kronecker"}, "one last MaternIntegral"),
        (separable(), {"solver": "kronecker", "noise": np.ones((2, 1))}, "differs between"),
        (separable(), {"solver": "kronecker"}, "noise is zero"),
        (separable(), {"residual": 0.1}, "must be a Residual"),
        (separable(), {"residual": ino.Residual([1.0, 1.0], 1.5)}, "has 1 axes"),
    ],
)
def test_bad_input_is_named(kernel, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ino.InfiniteNO(kernel, np.ones((2, 6)), **{"grid": LINE} | options)


def test_auto_prefers_spectral_and_then_kronecker():
    def chosen(noise, grid=LINE, observed=None):
        f = np.ones((100, *grid.shape))
        return ino.InfiniteNO(separable(), f, grid, noise=noise, observed=observed).solver.name

    assert [chosen(x) for x in (0.1, np.ones(6), np.arange(6.0))] == [
        "spectral",
        "kronecker",
        "dense",
    ]
    assert chosen(0.1, ino.Grid(200), np.arange(200) > 50) == "kronecker"
