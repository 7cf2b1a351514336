"""Fill values, failed runs, gaps in new inputs, and boundaries that the data contradict."""

import tracemalloc
import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import close, matches_normal, smooth_pairs
from scipy.stats import multivariate_normal, norm

import numpyro_ino as ino
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.preprocessing.similarity import find_trajectories, first_copies
from numpyro_ino.solvers.predictive import PointCovariance

F, U, GRID = smooth_pairs(240)
N, KEY = 40, jax.random.key(0)
WALLS = ino.Grid(12, 1.0, boundary="dirichlet", points="both")


def prior():
    return ino.FourierConv(2, 0.1) + ino.Bias(0.5) >> ino.Erf() >> ino.Linear(10.0)


def fit(f=F[:N], u=U[:N], grid=GRID, **options):
    return ino.fit(f, u, grid, **{"method": "map", "prior": prior, "progress": False} | options)


def dataset(f=F[:N], u=U[:N], grid=GRID, parameters=None, say=print, screen=True):
    data = ino.TrainingData.from_arrays(f, u, grid, parameters=parameters, screen=screen)
    for note in data.notes:
        say(note)
    return data


def changed(values, where, value):
    values = values.copy()
    values[where] = value
    return values


def covered(prediction, truth):
    lower, upper = prediction.interval(0.9)
    return np.asarray((lower <= truth) & (truth <= upper))


@pytest.fixture(scope="module")
def fitted():
    return fit()


@pytest.mark.parametrize("where", [7, (7, 3), (slice(None), 2)], ids=["run", "value", "node"])
@pytest.mark.parametrize("fill", [np.float32(-99.9), -9999, 32767, 1e20, np.float32(9.96921e36)])
def test_a_fill_value_is_a_gap(fill, where):
    notes = []
    filled = dataset(u=changed(U[:N], where, fill), say=notes.append)
    marked = dataset(u=changed(U[:N], where, np.nan))
    close((filled.values, filled.observed * 1), (marked.values, marked.observed * 1), 0)
    assert "fill values" in notes[0]
    assert dataset(u=changed(U[:N], (7, 3), fill), screen=False).outputs[7, 3] == fill
    close(*(dataset(changed(F[:N], (7, 3), x)).inputs for x in (fill, np.nan)), 0)


def test_a_fill_value_near_the_data_is_data():
    assert dataset(u=changed(9000 * U[:N], (7, 3), -9999)).observed.all()
    for sweep in (
        np.geomspace(1e14, 1e20, N),
        np.resize([1e3, 1e4, 1e5], N),
        np.r_[F[: N - 1, 0], 1e3],
    ):
        close(dataset(parameters=sweep).parameters[:, 0], sweep, 0)


@pytest.mark.parametrize("level", [1e3, 1e4, 1e5, 1e6, 1e7, 32768, 65536])
def test_round_numbers_are_no_fill_values(level):
    f, u = (changed(x[:N] * level / 100, (slice(None), 0), level) for x in (F, U))
    data = dataset(f, u, ino.Grid(12, boundary="open"))
    close((data.inputs[..., 0], data.outputs), (f, u), 0)


@pytest.mark.parametrize("fill", [-5555, -1e10, 1e15])
def test_any_value_that_recurs_very_far_out_is_a_gap(fill, rng):
    marked = rng.random((N, 12)) < 0.1
    assert (dataset(u=changed(U[:N] / 2, marked, fill)).observed[..., 0] == ~marked).all()
    constant = np.stack([U[:N], changed(np.ones((N, 12)), marked, -9999)], -1)
    assert (dataset(u=constant).observed[..., 1] == ~marked).all()


def test_update_and_predict_take_a_fill_value_as_a_gap(fitted):
    def after(value, **options):
        return fitted.update(F[N:50], changed(U[N:50], (2, 3), value), **options)

    close(*(after(x).predict(F[50:55]).mean for x in (-9999, np.nan)))
    assert "fill values" in after(-9999).notes[-1]
    assert np.nanmin(after(-9999, screen=False).idata.observed_data["outputs"]) < -9998
    close(*(fitted.predict(changed(F[50:55], (2, 3), x)).std for x in (-9999, np.nan)))


@pytest.mark.parametrize(
    "data",
    [
        {"u": changed(U[:N], 7, 0)},
        {"u": changed(U[:N], (7, 3), -3e5)},
        {"u": changed(U[:N] + 300, (7, slice(6, None)), 0)},
        {"f": changed(F[:N] + 8, 7, 0), "u": changed(U[:N], 7, 0)},
        {"f": changed(F[:N], 7, 3 * F[7]), "u": changed(U[:N], 7, 1e12 * U[7])},
        {"f": changed(F[:N], (7, 3), 3e7)},
        {"parameters": changed(F[:N, 0] + 300, 7, -999)},
        {"u": changed(U[:N], slice(7, 20), 1e5 * U[7:20])},
        {"u": changed(U[:N], slice(7, 20), 0)},
        {"f": None, "u": changed(U[:N] + 3, slice(7, 20), 0), "parameters": np.arange(N)},
    ],
    ids=[
        "blank",
        "spike",
        "half",
        "both",
        "unstable",
        "input",
        "parameter",
        "many",
        "blanks",
        "sweep",
    ],
)
def test_a_run_that_blew_up_or_is_blank_is_refused_by_number(data):
    with pytest.raises(ValueError, match=r"of runs? 7\b.*screen=False"):
        dataset(**data)
    assert dataset(**data, screen=False).observed.all()
    left = changed(data.get("u", U[:N]), slice(7, 20), np.nan)
    assert len(dataset(**data | {"u": left}).outputs) == N - 13


def test_a_failed_run_is_named_in_update_by_its_label_and_among_few(fitted):
    outputs = pandas.DataFrame(changed(U[N:44], 2, 0), list("abcd"))
    with pytest.raises(ValueError, match=r"of run 2 \(labelled \[c\]\)"):
        fitted.update(F[N:44], outputs)
    with pytest.raises(ValueError, match="of run 3 "):
        dataset(F[:4], changed(U[:4], 3, 1e9 * U[3]))


def test_a_lone_zero_is_a_warning():
    with pytest.warns(UserWarning, match="of run 7 fall to exactly 0"):
        dataset(u=changed(U[:N], (7, np.abs(U[7]).argmax()), 0))


@given(st.integers(0, 1000))
def test_honest_extremes_pass(seed):
    rng, f, u = np.random.default_rng(seed), F[:N], U[:N]
    sizes, moving = np.exp(2 * rng.normal(size=(N, 1))), np.arange(N)[:, None] > 0
    amplitudes, rare = np.linspace(0, 1, N), np.arange(N) < 2
    with warnings.catch_warnings(action="error"):
        dataset(f * sizes, u * sizes)
        dataset(None, u[:1] * sizes**2, parameters=sizes)
        dataset(f * moving, u * moving)
        dataset(None, np.outer(amplitudes, u[0]), parameters=amplitudes)
        dataset(
            None, np.outer(np.maximum(amplitudes - 0.1, 0) ** 0.5, u[0]), parameters=1 + amplitudes
        )
        dataset(
            f * (1 + 1e4 * (amplitudes > 0.7))[:, None], u * (1 + 1e4 * (amplitudes > 0.7))[:, None]
        )
        dataset(f, u * (1 + 100 * rare[:, None]), parameters=rare)
        dataset(f, np.maximum(u - rng.uniform(0, 3), 0))
        dataset(f, np.round(3 * u + rng.random()))
        dataset(f, np.sign(u - rng.random()))


@pytest.mark.parametrize(
    "name", ["burgers_16", "burgers_smooth", "burgers_shocks", "darcy_16", "weather", "gait"]
)
def test_real_data_pass(name, real_data):
    x, y = real_data(name)
    y = y[:, -1] if name == "burgers_16" else y
    with warnings.catch_warnings(action="error"):
        for rows in (slice(10), slice(100)):
            assert dataset(x[rows], y[rows], ino.Grid(x.shape[1:], boundary="open")).observed.all()


@pytest.mark.parametrize("scattered", [False, True])
def test_bands_carry_the_error_of_filling_inputs(fitted, scattered, rng):
    gaps = (np.argsort(rng.random((200, 12)), 1) if scattered else np.arange(12)) < 4
    inputs = np.where(gaps, np.nan, F[N:])
    prediction = fitted.predict(inputs)
    assert 0.86 < covered(prediction, U[N:]).mean() < 0.98
    assert prediction.std.mean() > 2 * fitted.predict(F[N:]).std.mean()


@pytest.mark.slow
def test_jit_and_grad_fill_inputs_alike(fitted):
    inputs = changed(changed(F[N:43], (0, slice(4)), np.nan), (1, 6), -9999)

    def results(inputs):
        prediction = fitted.predict(inputs)
        return prediction.mean, prediction.std

    def total(inputs):
        return sum(x[0].sum() for x in results(inputs))

    close(jax.jit(results)(inputs), results(inputs))
    step = changed(np.zeros_like(inputs), (0, 4), 1e-5)
    difference = (total(inputs + step) - total(inputs - step)) / 2e-5
    close(jax.jit(jax.grad(total))(inputs)[0, 4], difference, 1e-5)


@pytest.mark.slow
def test_rollouts_and_coarse_inputs_carry_that_error_too(fitted):
    start = changed(F[N], slice(5), np.nan)
    paths = fitted.rollout(start, 1, key=KEY, count=400)[:, 0]
    assert 0.8 < paths.std(0).mean() / fitted.predict(start).std.mean() < 1.5
    prediction = fitted.predict(F[N:, ::3], input_grid=ino.Grid(4, 1.0))
    assert 0.86 < covered(prediction, U[N:]).mean() < 0.99


@pytest.mark.slow
@pytest.mark.parametrize("solver", ["kronecker", "spectral"])
def test_a_rollouts_step_is_as_wide_as_a_prediction_after_training_with_gaps(solver, rng):
    observed = (rng.random((10, 12)) > 0.3) & (np.arange(12) != 4)
    kernel = ino.MaternConv(0.1, 1.5) if solver == "spectral" else ino.MaternIntegral(0.1, 1.5)

    def model():
        operator = ino.InfiniteNO(
            kernel, F[:10], GRID, noise=0.01, observed=observed, solver=solver
        )
        numpyro.sample("u", operator, obs=U[:10])

    posterior = ino.Posterior.from_samples(model, {})
    paths = posterior.rollout(F[N], 1, key=KEY, count=1000)[:, 0]
    np.testing.assert_allclose(paths.std(0), posterior.predict(F[N]).std, rtol=0.12)


def test_a_posterior_refuses_walls_that_its_inferred_mean_misses():
    def model():
        loc = numpyro.sample("loc", dist.Normal())
        operator = ino.InfiniteNO(prior(), F[:N], WALLS, loc=loc, noise=0.01)
        doubled = dist.TransformedDistribution(operator, dist.transforms.AffineTransform(0, 2))
        numpyro.sample("u", doubled, obs=2 * u)

    u = 5 + F[:N, :1] * np.linspace(0, 1, 12)
    with pytest.raises(ValueError, match="fixes the outputs at the point"):
        ino.Posterior.from_samples(model, {"loc": np.array([5.0])})


def test_update_refuses_inputs_whose_gaps_it_would_learn_as_true(fitted):
    with pytest.raises(ValueError, match=r"new runs \[1\] have gaps.*call fit"):
        fitted.update(changed(F[N:43], (1, slice(5)), np.nan), U[N:43])


def test_further_terms_of_a_gaussian_agree_with_its_whole_covariance(rng):
    grid, ones = ino.Grid(5, boundary="dirichlet", points="both"), np.ones((1, 5, 1))
    root, columns = rng.normal(size=(2, 5, 2)) * grid.free[:, None]
    own = PointCovariance(grid, ino.Dense().backend, (root @ root.T)[None, None], np.ones(1))
    latent, walls = np.sum(root**2, 1)[None, :, None], 0.3 * grid.fixed[None, :, None]
    gaussian = Gaussian(grid, ones, latent, ones / 4, 2 * ones, own, walls, columns[None, :, None])
    whole = 4 * root @ root.T + columns @ columns.T + np.diag(grid.free + walls.ravel())
    values = rng.normal(size=(1, 5, 1, 3))
    expected = multivariate_normal(np.ones(3), whole[1:4, 1:4]).logpdf(values[0, 1:4, 0].T)
    close(jax.jit(gaussian.log_prob)(values)[0], expected)
    close(gaussian.variance.ravel(), np.diag(whole))
    close(jax.jit(gaussian.project)(np.eye(5)[..., None])[1][0], whole)
    draws = jax.jit(gaussian.sample, static_argnums=1)(KEY[None], 4000)
    assert matches_normal(np.asarray(draws)[0, :, 0].T, np.ones(5), whole)


def between_walls(share, rng):
    """Outputs whose values on the walls vary by this share of their spread."""
    u, normals = U * np.sin(np.pi * WALLS.coordinates[0]), norm.ppf((np.arange(N) + 0.5) / N)
    normals = np.r_[rng.permutation(normals), rng.normal(size=len(u) - N)]
    return u + share * u.std(0).mean() * normals[:, None] * WALLS.fixed


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("transform", [None, "log"])
def test_a_wall_that_varies_a_little_gets_a_band(transform, rng, tmp_path):
    u = between_walls(0.1, rng) + 10 * WALLS.free
    fit(u=u[:N], grid=WALLS, transform=transform).save(tmp_path / "walls.nc")
    posterior = ino.load(tmp_path / "walls.nc")
    prediction = posterior.predict(F[N:])
    assert posterior.grid == WALLS
    assert 0.85 < covered(prediction, u[N:])[:, WALLS.fixed].mean() < 0.98
    paths = posterior.rollout(F[N], 1, key=KEY, count=400)[:, 0]
    close(paths.std(0)[WALLS.fixed], prediction.std[0, WALLS.fixed], 0.15)
    posterior.update(F[N:50], u[N:50])
    with pytest.raises(ValueError, match=r"new run 1 differ on the walls.*call fit"):
        posterior.update(F[N:50], changed(u[N:50], (1, 0), 3))


@pytest.mark.slow
def test_points_that_no_run_has_get_a_band_for_their_interpolated_mean():
    (x,), unseen = WALLS.coordinates, np.isin(np.arange(12), (4, 5, 6))
    f, u = F[:, :1] + 0 * x, (100 + F[:, :1]) * np.sin(np.pi * x) ** 3
    posterior = fit(f[:N], np.where(unseen, np.nan, u[:N]), WALLS, prior="linear")
    assert covered(posterior.predict(f[N:]), u[N:])[:, unseen].mean() > 0.85


def test_a_boundary_that_the_data_contradict_is_corrected(rng):
    notes, ramps = [], F[:N, :1] * np.linspace(0, 1, 12)
    assert dataset(u=ramps, say=notes.append).grid.boundary == ("open",)
    assert dataset(u=ramps, screen=False).grid == GRID
    assert dataset(u=between_walls(0.5, rng)[:N], grid=WALLS).grid.boundary == ("open",)
    line = ino.Mesh(np.linspace(0, 1, 12), fixed="boundary")
    assert np.flatnonzero(dataset(u=ramps, grid=line).grid.fixed).tolist() == [0]
    closed = [np.concatenate([x[:N], x[:N, :1]], 1) for x in (F, U)]
    grid = dataset(*closed, ino.Grid.from_coordinates(np.linspace(0, 1, 13)), say=notes.append).grid
    assert (grid.points, round(grid.length[0], 9)) == (("both",), 1)
    assert dataset(*closed, grid, say=notes.append).grid == grid
    assert dataset(say=notes.append).grid == GRID
    assert ["jump at its seam" in notes[0], "repeats the first" in notes[1], len(notes)] == [
        1,
        1,
        2,
    ]


def test_update_refuses_a_constant_channel_that_starts_to_vary():
    u = np.stack([U, 0 * U + 0.1], -1)
    posterior = fit(u=u[:N])
    posterior.update(F[N:50], u[N:50].astype("f4"))
    with pytest.raises(ValueError, match=r"channel 1 was the same.*new run 3.*call fit"):
        posterior.update(F[N:50], changed(u[N:50], (3, 5, 1), 0.101))


def test_very_many_runs_are_compared_in_linear_memory_and_refused_by_name(rng, monkeypatch):
    f = rng.normal(size=(6000, 4, 1))
    f[-1] = f[17]
    tracemalloc.start()
    copies, chains = first_copies(f), find_trajectories(f[:-2], f[1:-1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000**2
    assert (np.flatnonzero(copies != np.arange(6000)).tolist(), copies[-1]) == ([5999], 17)
    assert chains[0].tolist() == [*range(5998)]
    monkeypatch.setattr("numpyro_ino.memory.memory_limit", lambda: 2**28)
    with pytest.raises(ValueError, match=r"needs about .* GB"):
        ino.fit(f, f**2, ino.Grid(4), progress=False)
