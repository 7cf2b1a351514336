"""Memory grows no faster than the job, and jobs past the memory that is there are refused."""

import math
import tracemalloc

import jax
import numpy as np
import numpyro
import pytest
from jax.extend.core import subjaxprs
from problems import close
from scipy import signal
from scipy.interpolate import CubicSpline

import numpyro_ino as ino
from numpyro_ino import memory
from numpyro_ino.domains import products
from numpyro_ino.predictors.calibration import steepness

KERNEL, GRID = ino.FourierConv(2), ino.Grid(256)
F = np.zeros((400, 256))
LOCAL = ino.LocalConv(0.5, 0.4, np.inf)
KEY = jax.random.key(0)


def largest_array(fn):
    """The most entries in any array or constant of the program of `fn`, which is not run."""

    def largest(jaxpr):
        arrays = [*jaxpr.constvars, *(x for equation in jaxpr.eqns for x in equation.outvars)]
        return max([0, *(math.prod(x.aval.shape) for x in arrays), *map(largest, subjaxprs(jaxpr))])

    return largest(jax.make_jaxpr(fn)().jaxpr)


def operator(grid, kernel=KERNEL, gaps=0, solver="auto"):
    """The prior of three functions, of whose values `gaps` are missing; and those functions."""
    f = np.random.default_rng(0).normal(size=(3, *grid.shape))
    observed = np.ones(f.shape, bool)
    observed.flat[np.flatnonzero(observed & grid.free)[::4][:gaps]] = False
    return ino.InfiniteNO(kernel, f, grid, noise=0.1, observed=observed, solver=solver), f


@pytest.fixture(scope="module")
def posterior():
    def model():
        prior, f = operator(ino.Grid(4))
        numpyro.sample("u", prior, obs=f)

    return ino.Posterior.from_samples(model, {})


@pytest.mark.parametrize(
    ("line", "folder", "file"),
    [("0::/a/b", "a", "memory.max"), ("4:memory:/a/b", "memory/a/b", "memory.limit_in_bytes")],
)
def test_a_scheduler_s_nested_cap_counts(line, folder, file, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / file).write_text("12345\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(f"3:cpu:/elsewhere\n{line}\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert memory._cgroup_limits.__wrapped__() == [12345]


def test_channels_with_their_own_noise_count_once_each(monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 5 * 10**8)
    ino.InfiniteNO(KERNEL, F, GRID, noise=0.1, out_channels=3)
    with pytest.raises(MemoryError, match="needs about"):
        ino.InfiniteNO(KERNEL, F, GRID, noise=np.array([0.1, 0.2, 0.3]), out_channels=3)


def test_a_band_does_not_let_a_large_draw_through(monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 2 * 10**8)
    prior = ino.InfiniteNO(KERNEL, F, GRID, noise=0.1, solver=ino.Spectral(band=2))
    with pytest.raises(MemoryError, match="Drawing 400 functions"):
        prior.sample(jax.random.key(0))


def test_a_posterior_checks_before_it_factorises(monkeypatch):
    def model():
        numpyro.sample("u", ino.InfiniteNO(KERNEL, F, GRID, noise=0.1), obs=F)

    posterior = ino.Posterior.from_samples(model, {}, calibrate=False)
    monkeypatch.setattr(memory, "memory_limit", lambda: 2 * 10**8)
    with pytest.raises(MemoryError, match="Conditioning on 400"):
        posterior.predict(F[0])


@pytest.mark.parametrize(
    ("shape", "new_shape", "boundary", "options"),
    [
        (16, 4096, "periodic", {}),
        (16, 4099, "open", {"gaps": 2}),
        (4096, 6007, "dirichlet", {}),
        ((4, 5), (12, 2001), ("periodic", "neumann"), {"gaps": 2}),
        (6, 4099, "periodic", {"solver": "dense"}),
        (6, 4099, "padded", {"solver": "dense", "kernel": LOCAL}),
        (6, 4099, "padded", {"solver": "inducing", "kernel": LOCAL}),
    ],
    ids=str,
)
def test_marginals_on_another_grid_take_no_quadratic_array(shape, new_shape, boundary, options):
    grid, other = (ino.Grid(x, boundary=boundary, points="center") for x in (shape, new_shape))
    prior, f = operator(grid, **options)

    def interval():
        return prior.condition(f).predict(np.ones(other.shape), grid=other).interval()

    assert largest_array(interval) < 4096**2 / 3


@pytest.mark.parametrize(
    ("grid", "options"),
    [
        (ino.Grid(4099), {"kernel": KERNEL >> LOCAL}),
        (ino.Grid(4096, boundary="open"), {"gaps": 2}),
        (ino.Grid((101, 499)), {}),
    ],
    ids=["prime", "gaps", "primes"],
)
def test_the_density_and_loo_on_a_long_axis_take_no_quadratic_array(grid, options):
    prior, f = operator(grid, **options)
    assert largest_array(lambda: (prior.log_prob(f), prior.condition(f).loo())) < 4096**2 / 3


def test_the_inducing_density_on_a_long_axis_takes_no_quadratic_array():
    prior, f = operator(ino.Grid(4096), LOCAL + KERNEL, solver=ino.Inducing(10, 10))
    assert largest_array(lambda: prior.log_prob(f)) < 4096**2 / 3


def test_entries_are_the_same_without_the_filter_s_matrix(monkeypatch, rng):
    f, grid = rng.normal(size=(2, 6, 1)), ino.Grid(6)

    def entries():
        return jax.jit(lambda: LOCAL.operator(f, grid).entries(np.arange(12)))()

    formed = entries()
    monkeypatch.setattr(products, "LARGEST_MATRIX", 0)
    close(entries(), formed, 1e-12)


def test_fit_prepares_and_calibrates_a_long_axis_without_a_quadratic_array(rng):
    grid, coarse = (ino.Grid(size, boundary="open") for size in (8192, 4096))
    f, u = rng.normal(size=(3, 4096)), rng.normal(size=(3, 8192))
    u[0, 5] = np.nan

    tracemalloc.start()
    try:
        data = ino.TrainingData.from_arrays(f, u, grid, input_grid=coarse)
        jax.eval_shape(lambda u: steepness(u, grid, np.full(1, 1e-6)), data.values)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 4096**2


def test_long_axes_are_resampled_as_scipy_does(rng):
    f = rng.normal(size=(2, 1100, 1))
    walled = [ino.Grid(size, boundary="open", points="center") for size in (1100, 1501)]
    x, y = (grid.coordinates[0] for grid in walled)
    close(jax.jit(lambda: walled[0].interpolate(f, walled[1]))(), CubicSpline(x, f, 1)(y), 1e-10)
    periodic = jax.jit(lambda: ino.Grid(1100).interpolate(f, ino.Grid(1650)))()
    close(periodic, signal.resample(f, 1650, axis=1), 1e-10)


@pytest.mark.parametrize("boundary", ["periodic", "open"])
def test_the_slope_on_a_long_axis_is_averaged_with_gaussian_weights(boundary, rng):
    grid = ino.Grid(1100, 1.0, boundary=boundary, points="both")
    local, nearby = jax.jit(steepness, static_argnums=1)(
        rng.normal(size=(1, 1100, 1)), grid, np.full(1, 1e-6)
    )
    distance = np.subtract.outer(*2 * grid.coordinates)
    weights = np.exp(-0.5 * (40 * (distance - (boundary == "periodic") * distance.round())) ** 2)
    close(nearby, weights @ local / weights.sum(1, keepdims=True), 1e-11)


@pytest.mark.parametrize("solver", ["spectral", "dense"])
def test_results_do_not_depend_on_whether_matrices_are_formed(solver, monkeypatch, rng):
    new = rng.normal(size=7)

    def density(origin):
        grid, other = (ino.Grid(size, origin=origin, boundary="dirichlet") for size in (4, 7))
        prior, f = operator(grid, solver=solver)
        return jax.jit(lambda: prior.condition(f).predict(new, grid=other).log_prob(new))()

    formed = density(0)
    monkeypatch.setattr(products, "LARGEST_MATRIX", 0)
    close(density(1), formed, 1e-9)  # another origin, so that no program is reused


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda _: operator(GRID)[0].sample(KEY, (10**6, 10**6)), "1,000,000,000,000 samples"),
        (lambda p: p.predict(np.ones(4)).sample(KEY, (10**13,)), "samples of 4 values"),
        (lambda p: p.rollout(np.ones(4), 3, key=KEY, count=10**13), "samples of 12 values"),
        (lambda _: ino.plot.prior_draws(KERNEL, F[0], GRID, count=10**13), "Lower count"),
    ],
    ids=["prior", "prediction", "rollout", "plot"],
)
def test_a_huge_number_of_samples_is_refused(action, message, posterior):
    with pytest.raises(memory.TooLargeError, match=message):
        action(posterior)


@pytest.mark.parametrize(
    ("size", "new_size", "noise"), [(16, 2048, 0.1), (32768, 128, 0.1), (2048, 2048, np.ones(2048))]
)
def test_a_huge_covariance_between_points_is_refused(size, new_size, noise, monkeypatch):
    prior, f = operator(ino.Grid(size))
    monkeypatch.setattr(memory, "memory_limit", lambda: 10**8)

    def predict():
        return prior.condition(f).predict(np.ones(new_size), grid=ino.Grid(new_size), noise=noise)

    with pytest.raises(memory.TooLargeError, match=r"jointly.*mean, std and interval need no"):
        jax.eval_shape(lambda: predict().sample(KEY))


def test_a_posterior_checks_before_it_evaluates_the_layers_on_a_finer_grid(posterior, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 10**8)
    with pytest.raises(memory.TooLargeError, match="on a finer grid"):
        posterior.predict(np.ones(2**20), grid=ino.Grid(2**20))


def test_a_million_values_get_fewer_inducing_points():
    def points(n):
        f = np.random.default_rng(0).normal(size=(n, 256))
        with numpyro.handlers.seed(rng_seed=0):
            return ino.priors.local(f, ino.Grid(256)).solver.count

    assert 1000 <= points(4000) < points(100)
