"""The solvers against plain NumPy on `kernel.covariance`, and against each other."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import threadpoolctl
from problems import close
from scipy.stats import multivariate_normal

import numpyro_ino as ino

GRIDS = {
    "odd": ino.Grid(7, length=2.0),
    "even-2d": ino.Grid((4, 3), length=(2.0, 3.0)),
    "3d": ino.Grid((2, 3, 4)),
    "repeated-end": ino.Grid(7, points="both"),
    "walls-1": ino.Grid((5, 4), 3.0, boundary=("dirichlet", "neumann"), points="both"),
    "walls-2": ino.Grid((4, 3), 3.0, boundary=("dirichlet", "neumann"), points="center"),
    "walls-3": ino.Grid((4, 4), 3.0, boundary=("periodic", "dirichlet"), points="left"),
    "open": ino.Grid((3, 3), 3.0, boundary=("open", "periodic"), points=("both", "center")),
}
THETA = np.array([0.9, 1.3, 0.7, 0.05])


def shallow(theta):
    return ino.MaternConv(theta[0], theta[1], theta[2]) + ino.Bias(0.1) >> ino.Erf() >> ino.Linear()


def problem(grid, n=4, channels=2, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n + 2, *grid.shape)), rng.normal(size=(n, *grid.shape, channels))


def by_hand(kernel, f, u, grid, noise, observed, new):
    """Log density, leave-one-out densities, and the mean, variance and density of predictions."""
    n, m = len(u), grid.size
    covariance = np.asarray(kernel.covariance(f, f, grid)).reshape(len(f) * m, -1)
    covariance = covariance + np.diag(np.tile(noise**2 * grid.noise_factor.ravel(), len(f)))
    values, owner = u.reshape(n * m, -1), np.repeat(np.arange(n), m)

    def density(keep):
        index = np.flatnonzero(keep)
        return (
            multivariate_normal(cov=covariance[np.ix_(index, index)]).logpdf(values[index].T).sum()
        )

    kept = (observed & grid.free).ravel()
    loo = np.array([density(kept) - density(kept & (owner != i)) for i in range(n)])
    seen = np.flatnonzero(kept)
    weights = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[seen, n * m :])
    mean = (weights.T @ values[seen]).reshape(new.shape)
    spread = covariance[n * m :, n * m :] - weights.T @ covariance[seen, n * m :]
    free = [j * m + np.flatnonzero(grid.free) for j in range(len(new))]
    scores = [
        multivariate_normal(cov=spread[np.ix_(at, at)]).logpdf(error[grid.free].T).sum()
        for at, error in zip(free, new - mean, strict=True)
    ]
    variance = np.broadcast_to(np.diag(spread).reshape(*new.shape[:-1], 1), new.shape)
    return density(kept), loo, mean, variance, np.array(scores)


def by_solver(solver, kernel, f, u, grid, noise, observed, new):
    @jax.jit
    def run(kernel):
        prior = ino.InfiniteNO(
            kernel,
            f[: len(u)],
            grid,
            noise=noise,
            out_channels=2,
            observed=observed[..., None],
            solver=solver,
        )
        conditioned = prior.condition(u)
        prediction = conditioned.predict(f[len(u) :])
        return (
            prior.log_prob(u),
            conditioned.loo(),
            prediction.mean,
            prediction.variance,
            prediction.log_prob(new),
        )

    return run(kernel)


@pytest.mark.slow(after=2)
@pytest.mark.parametrize("name", GRIDS)
def test_both_solvers_match_numpy(name):
    grid = GRIDS[name]
    f, u = problem(grid)
    job = (shallow(THETA), f, u, grid, 0.05, np.ones(u.shape[:-1], bool), u[:2])
    expected = by_hand(*job)
    close(by_solver("spectral", *job), expected)
    if name in ("repeated-end", "walls-1", "open"):  # on other grids it has nothing new to do
        close(by_solver("dense", *job), expected)


@pytest.mark.parametrize(
    ("name", "solver", "gaps"),
    [
        ("odd", "spectral", 4),
        ("walls-1", "spectral", 9),
        ("walls-1", "spectral", 21),  # more gaps than points, which changes how loo works
        ("walls-3", ino.Spectral(lapack=False), 16),
        ("odd", "dense", 4),
    ],
)
@pytest.mark.slow(after=1)
def test_missing_values_match_the_gaussian_on_the_rest(name, solver, gaps, rng):
    grid = GRIDS[name]
    f, u = problem(grid)
    observed = np.ones(u.shape[:-1], bool)
    observed.flat[rng.choice(np.flatnonzero(observed & grid.free), gaps, replace=False)] = False
    job = (shallow(THETA), f, np.where(observed[..., None], u, np.nan), grid, 0.05, observed, u[:2])
    close(by_solver(solver, *job), by_hand(*job))


@pytest.mark.parametrize(
    ("name", "solver", "gaps"),
    [
        ("odd", "spectral", False),
        ("3d", ino.Spectral(lapack=False), False),
        ("walls-1", "dense", False),
        ("walls-2", "spectral", False),
        ("odd", "spectral", True),
    ],
)
@pytest.mark.slow(after=1)
def test_gradient_and_hessian_match_autodiff_of_multivariate_normal(name, solver, gaps, rng):
    grid = GRIDS[name]
    f, u = problem(grid, n=3, channels=1)
    f, u = f[:3], u[..., 0]
    observed = rng.random(u.shape) > 0.3 * gaps
    kept = np.flatnonzero(observed & grid.free)

    def parts(theta):
        layer = ino.FourierConv(1, theta[0]) + ino.Bias(0.1)
        return layer >> ino.Erf() >> ino.Linear(), f + theta[1] * f[::-1], theta[2] * f, theta[3]

    def ours(theta):
        kernel, inputs, loc, noise = parts(theta)
        prior = ino.InfiniteNO(
            kernel, inputs, grid, noise=noise, loc=loc, observed=observed, solver=solver
        )
        return prior.log_prob(u)

    def theirs(theta):
        kernel, inputs, loc, noise = parts(theta)
        covariance = kernel.covariance(inputs, inputs, grid).reshape(u.size, -1)
        covariance += noise**2 * np.diag(np.tile(grid.noise_factor.ravel(), 3))
        normal = dist.MultivariateNormal(loc.ravel()[kept], covariance[np.ix_(kept, kept)])
        return normal.log_prob(u.ravel()[kept])

    def derivatives(fn):
        return jax.jit(jax.jacfwd(lambda x: (jax.grad(fn)(x),) * 2, has_aux=True))(THETA)

    close(derivatives(ours), derivatives(theirs))


def test_gradient_matches_finite_differences_in_every_argument(rng):
    grid = ino.Grid(8)
    f, u = problem(grid, n=5, channels=1)

    def density(theta, inputs):
        kernel = (
            shallow(theta) >> ino.ReLU() >> ino.MaternIntegral(theta[0], theta[1]) + ino.Linear()
        )
        return ino.InfiniteNO(kernel, inputs, grid, noise=theta[3]).log_prob(u[..., 0])

    both = jax.jit(jax.value_and_grad(density, (0, 1)))
    gradients = both(THETA, f[:5])[1]
    steps = [(step, 0 * f[:5]) for step in np.diag(THETA)] + [(0 * THETA, rng.normal(size=(5, 8)))]
    for a, b in steps:
        up, down = (both(THETA + h * a, f[:5] + h * b)[0] for h in (1e-5, -1e-5))
        slope = gradients[0] @ a + jnp.sum(gradients[1] * b)
        np.testing.assert_allclose(slope, (up - down) / 2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("grid", "other", "gaps"),
    [
        (ino.Grid(6), ino.Grid(49, points="center"), False),
        (ino.Grid((3, 4)), ino.Grid((6, 3)), True),
        (
            GRIDS["walls-1"],
            ino.Grid((7, 6), 3.0, boundary=("dirichlet", "neumann"), points="center"),
            False,
        ),
        (
            GRIDS["walls-2"],
            ino.Grid((9, 5), 3.0, boundary=("dirichlet", "neumann"), points="both"),
            True,
        ),
        (GRIDS["open"], ino.Grid((5, 2), 3.0, boundary=("open", "periodic"), points="both"), False),
    ],
)
@pytest.mark.slow(after=1)
def test_spectral_equals_dense_on_another_grid(grid, other, gaps, rng):
    f, u = problem(grid, channels=1)
    new, observed = rng.normal(size=(2, *other.shape)), rng.random(u.shape[:-1]) > 0.2 * gaps

    def predict(solver):
        prior = ino.InfiniteNO(
            shallow(THETA), f[:4], grid, noise=0.05, observed=observed, solver=solver
        )
        prediction = prior.condition(u[..., 0]).predict(new, grid=other)
        return prediction.mean, prediction.variance, prediction.log_prob(new)

    close(*(jax.jit(predict, static_argnums=0)(solver) for solver in ("spectral", "dense")))


@pytest.mark.slow
def test_results_do_not_depend_on_tiles_or_threads(monkeypatch):
    grid = ino.Grid(9)
    f, u = problem(grid, n=61)

    def run(solver):
        jax.clear_caches()

        def density(theta):
            prior = ino.InfiniteNO(
                shallow(theta), f[:61], grid, noise=theta[3], out_channels=2, solver=solver
            )
            return prior.log_prob(u)

        return jax.jit(jax.value_and_grad(density))(THETA)

    expected = run("dense")
    monkeypatch.setitem(ino.covariance.tiles.TILE_ENTRIES, "cpu", 4000)
    close(run(ino.Spectral(lapack=False)), expected)
    with threadpoolctl.threadpool_limits(2, "blas"):  # whatever earlier calls left, or the host set
        pools = threadpoolctl.threadpool_info()
        close(run("spectral"), expected)
        assert threadpoolctl.threadpool_info() == pools


@pytest.mark.slow
@pytest.mark.parametrize("name", ["odd", "walls-1"])
def test_results_do_not_depend_on_the_memory_that_is_there(name, monkeypatch):
    grid = GRIDS[name]
    f, u = problem(grid, n=5)
    job = (shallow(THETA), f, u, grid, 0.05, np.ones(u.shape[:-1], bool), u[:2])
    expected = by_hand(*job)

    def slope(solver):
        def total(theta, new):
            prior = ino.InfiniteNO(shallow(theta), f[:5], grid, noise=0.05, solver=solver)
            return prior.condition(u[..., 0]).predict(new).std.sum()

        return jax.jit(jax.grad(total, (0, 1)))(THETA, f[5:])

    jax.clear_caches()
    monkeypatch.setattr(ino.memory, "memory_limit", lambda: 8000)
    monkeypatch.setattr(ino.linalg.block_factors, "_BYTES_PER_ENTRY", 12)  # 3 blocks at a time
    close(by_solver("spectral", *job), expected)
    if name == "odd":
        close(slope("spectral"), slope("dense"))
        apart = ino.InfiniteNO(job[0], f[:5], grid, noise=np.full(2, 0.05), out_channels=2)
        close(apart.condition(u).predict(f[5:]).mean, expected[2])
    jax.clear_caches()


def test_conditioning_a_large_job_takes_half_of_its_whole_blocks():
    f, grid = jax.ShapeDtypeStruct((600, 512), float), ino.Grid(512)

    def condition(f, u):
        return ino.InfiniteNO(shallow(THETA), f, grid, noise=0.05).condition(u)

    conditioned, new = jax.eval_shape(condition, f, f), jax.ShapeDtypeStruct((8, 512), float)
    for step, *arguments in (
        (condition, f, f),
        (lambda given: given.loo(), conditioned),
        (lambda given, new: given.predict(new).std, conditioned, new),
    ):
        memory = jax.jit(step).lower(*arguments).compile().memory_analysis()
        sizes = (
            getattr(memory, f"{kind}_size_in_bytes") for kind in ("argument", "temp", "output")
        )
        assert sum(sizes) < 0.7 * 16 * 600**2 * 257


def test_band_gives_the_density_of_the_low_frequencies():
    grid, kernel = ino.Grid(9), shallow(THETA)
    f, u = problem(grid, channels=1)
    x = grid.coordinates[0]
    basis = np.stack([np.full(9, 0.5**0.5), np.cos(x), np.sin(x)]) * (2 / 9) ** 0.5
    rows = np.kron(np.eye(4), basis)
    covariance = np.reshape(kernel.covariance(f[:4], f[:4], grid), (36, 36)) + 0.01 * np.eye(36)
    expected = multivariate_normal(cov=rows @ covariance @ rows.T).logpdf(rows @ u.ravel())
    prior = ino.InfiniteNO(kernel, f[:4], grid, noise=0.1, solver=ino.Spectral(band=1))
    close(prior.log_prob(u[..., 0]), expected)


@pytest.mark.parametrize("boundary", ["periodic", "dirichlet"])
@pytest.mark.parametrize("shape", [(40,), (210,), (20, 6)])
def test_the_blocks_of_a_narrow_band_are_some_of_the_whole(shape, boundary):
    grid = ino.Grid(shape, boundary=boundary)
    covariance = shallow(THETA).operator(np.random.default_rng(0).normal(size=(2, *shape, 1)), grid)
    every, low = (ino.Spectral(band).basis(covariance) for band in (None, 2))
    whole, part = jax.jit(lambda x: [basis.training(x) for basis in (every, low)])(covariance)
    close(part, whole[every.modes.within((2,) * len(shape))])
