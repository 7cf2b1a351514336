"""`EvolutionNO` against independent solutions, and as the mean of a surrogate."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import close
from scipy import linalg
from scipy.integrate import solve_ivp
from scipy.signal import resample

import numpyro_ino as ino
from numpyro_ino.evolution.equation import _exponential
from numpyro_ino.evolution.filters import Filters
from numpyro_ino.evolution.waves import transport
from numpyro_ino.surrogate.judge import is_far_ahead

KEY, MIRROR = jax.random.key(0), ino.Symmetry(flip=0, inputs=-1, outputs=-1)
F, U, GRID = ino.datasets.burgers(260, 32, viscosity=0.03, time=0.5)


def error(values, truth):
    return np.linalg.norm(values - truth) / np.linalg.norm(truth)


def random_operator(grid, channels=1, size=0.05, **options):
    operator, rng = ino.EvolutionNO(grid, channels, key=KEY, **options), np.random.default_rng(0)
    weights = jax.tree.map(lambda x: x + size * rng.normal(size=x.shape), operator.weights)
    return operator.with_weights(weights, operator.units)


def test_the_steps_solve_the_stated_equation(rng):
    grid = ino.Grid(12)
    operator = random_operator(grid, 2, forcing=1, parameters=1, steps=200)
    w, filters = operator.weights, jax.tree.map(np.asarray, Filters.on(grid, 3.0))
    inputs, scalars = rng.normal(size=(12, 3)), np.array([1, 0.7])
    diagonal = w["linear"] @ scalars @ filters.linear
    diagonal -= np.exp(2 * w["damping"] @ scalars) @ filters.damping
    coupling = w["coupling"] @ scalars @ filters.coupling

    def rate(_, state):
        spectrum = np.fft.rfft(np.r_[state.reshape(2, 12), inputs.T[2:]])
        features = np.fft.irfft(
            np.einsum("fcb,bk,ck->fk", w["features"], filters.general, spectrum)
        )
        features += (w["bias"] @ scalars)[:, None]
        a, b, c = w["factors"] @ np.r_[features / np.sqrt(1 + features**2 / 16), np.ones((1, 12))]
        sums = np.fft.rfft(w["sums"] @ (a * b * (1 + c)))
        change = np.einsum("csb,bk,sk->ck", w["rates"], filters.general, sums)
        return np.fft.irfft(change + diagonal * spectrum[:2] + coupling * spectrum[1::-1]).ravel()

    expected = solve_ivp(rate, (0, 0.6), inputs.T[:2].ravel(), rtol=1e-10, atol=1e-10).y[:, -1]
    assert error(expected, inputs.T[:2].ravel()) > 0.05
    close(operator(inputs, 0.6, parameters=0.7).T.ravel(), expected, 1e-6)


@settings(max_examples=10)
@given(st.integers(0, 1000), st.floats(0.01, 30))
def test_the_matrix_exponential_is_scipys(seed, size):
    matrix = np.random.default_rng(seed).normal(size=(3, 3))
    matrix = size * 1j * (matrix + matrix.T) / 4
    close(
        _exponential(matrix[..., None])[..., 0], linalg.expm(matrix), 1e-2 * (size / 30) ** 4 + 1e-9
    )


@settings(max_examples=20)
@given(st.floats(0.1, 3), st.floats(-0.9, 0.9))
def test_the_first_guess_finds_two_waves_of_different_speeds(fast, share):
    rng, matrix = np.random.default_rng(0), np.array([[1.0, 0.5], [-0.3, 1]])
    matrix = matrix @ np.diag([fast, share * fast]) @ np.linalg.inv(matrix)
    before = (rng.normal(size=(20, 9, 2, 2)) @ [1, 1j]) * (np.arange(9) < 8)[:, None]
    after = np.stack([before[:, k] @ linalg.expm(1j * k * matrix).T for k in range(9)], 1)
    found = transport(*(np.fft.irfft(x, axis=1) for x in (before, after)), 0)
    np.testing.assert_allclose(found, matrix, atol=0.01)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(
    "grid",
    [
        ino.Grid((6, 7), boundary=("periodic", "dirichlet"), points=("left", "both")),
        ino.Grid((5, 5, 4), boundary=("neumann", "open", "periodic"), points="center"),
        ino.Grid((7, 6), boundary=("periodic", "padded"), points="both"),
    ],
)
def test_symmetries_and_walls_hold_exactly(grid, rng):
    mirror = ino.Symmetry(flip=1, inputs=(1, -1, 1), outputs=(-1, 1))
    operator = random_operator(grid, 2, forcing=1, state=1, symmetries=[mirror])
    inputs = rng.normal(size=(2, *grid.shape, 3))
    outputs = np.asarray(operator(inputs))
    close(operator(inputs[:, :, ::-1] * [1, -1, 1]), outputs[:, :, ::-1] * [-1, 1])
    assert error(operator(inputs * [0, 1, 1]), outputs) > 1e-3
    assert np.abs(outputs[:, grid.fixed]).max(initial=0) < 1e-12


def test_time_shifts_and_resolutions():
    operator = random_operator(GRID, size=0.01)
    outputs = np.asarray(operator(F[:3]))
    close(operator(outputs, 0.5), operator(F[:3], 1.5))
    close(operator(F[0], 0), F[0])
    close(operator(np.roll(F[:3], 5, 1)), np.roll(outputs, 5, 1))
    finer = ino.Grid(96, length=1.0)
    close(operator(GRID.interpolate(F[:3, :, None], finer), grid=finer)[:, ::3, 0], outputs)


def test_optax_trains_the_weights_and_not_the_units():
    def loss(operator):
        return jnp.mean((operator(F[:4]) - U[:4]) ** 2)

    operator = ino.EvolutionNO(GRID, key=KEY)
    gradient = jax.jit(jax.grad(loss))(operator)
    assert not any(map(np.any, jax.tree.leaves(gradient.units)))
    assert loss(optax.apply_updates(operator, jax.tree.map(lambda x: -x / 10, gradient))) < loss(
        operator
    )


@pytest.mark.slow
def test_it_learns_a_forced_reaction_between_walls_in_any_units(rng):
    grid = ino.Grid(17, length=1.0, boundary="dirichlet", points="both")
    waves = np.sin(np.pi * np.arange(1, 5)[:, None] * grid.coordinates[0])
    start, source = 0.2 * rng.normal(size=(2, 320, 4)) @ waves
    start, rates = start + 1 - grid.coordinates[0], rng.uniform(0.5, 1.5, (320, 1))

    def rate(_, flat):
        u = flat.reshape(320, 17)
        inside = 3 * np.diff(u, 2) + (source - rates * np.sin(2 * u))[:, 1:-1]
        return np.pad(inside, ((0, 0), (1, 1))).ravel()

    end = solve_ivp(rate, (0, 1), start.ravel(), rtol=1e-8).y[:, -1].reshape(320, 17)
    inputs, outputs = np.stack([300 + 1e3 * start, 1e-4 * source], -1), 300 + 1e3 * end
    gaps = np.where(rng.random((300, 17)) < 0.1, np.nan, outputs[:300])
    operator = ino.EvolutionNO(grid, 1, key=KEY, forcing=1, parameters=1)
    operator = operator.fit(inputs[:300], gaps, parameters=rates[:300], rounds=8, progress=False)
    predicted, mean = operator(inputs[300:], parameters=rates[300:]), outputs.mean(0)
    assert error(predicted - mean, outputs[300:] - mean) < 0.05


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ino.EvolutionNO(ino.Grid((2,) * 4), key=KEY), "one to three axes"),
        (lambda x: ino.EvolutionNO(GRID, key=KEY, state=1), "Raise forcing"),
        (lambda x: x(F[:2], -1), "time must be"),
        (lambda x: x(np.stack([F, U], -1)), "forcing="),
        (lambda x: x(F[:2], parameters=[1, 2]), "parameters=0"),
        (lambda x: x(F[:2] * np.nan), "must be complete"),
        (lambda x: x.fit(F, U * np.nan), "all NaN"),
        (
            lambda x: ino.Evolution(ino.TrainingData.from_arrays(F, np.stack([F, U], -1), GRID)),
            "fewer channels",
        ),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call(ino.EvolutionNO(GRID, key=KEY))


@pytest.fixture(scope="module")
def step():
    data = ino.TrainingData.from_arrays(F[:45], U[:45], GRID, symmetries=[MIRROR])
    return ino.Evolution(data, rounds=4, progress=False)


@pytest.fixture(scope="module")
def posterior(step):
    units = ino.Standardisation(step.data)
    model = ino.priors.model(ino.priors.remainder, units.data)
    return step.restore(units.restore(ino.infer(model, method="map", progress=False)))


@pytest.mark.slow
def test_a_runs_held_out_mean_does_not_depend_on_its_output(step):
    outputs = np.r_[U[:1] + 0.1, U[1:45]]
    data = ino.TrainingData.from_arrays(F[:45], outputs, GRID, symmetries=[MIRROR])
    means = (x.data.inputs[..., 1] for x in (step, ino.Evolution(data, rounds=4, progress=False)))
    assert (np.equal(*means).all(1) == (np.arange(45) % 3 == 0)).all()


def test_the_surrogate_is_accurate_and_covers(posterior):
    prediction = posterior.predict(F[60:])
    lower, upper = prediction.interval(0.9)
    assert error(prediction.mean, U[60:]) < 0.02
    assert 0.85 < np.mean((lower < U[60:]) & (U[60:] < upper)) < 0.97
    sizes = (np.log(np.linalg.norm(x, axis=1)) for x in (prediction.std, prediction.mean - U[60:]))
    assert np.corrcoef(*sizes)[0, 1] > 0.25
    image = posterior.predict(-np.roll(F[60:63, ::-1], 1, 1))
    close(-np.roll(image.mean[:, ::-1], 1, 1), prediction.mean[:3])
    close(np.roll(image.std[:, ::-1], 1, 1), prediction.std[:3], 1e-6)


def test_an_operator_that_blows_up_does_not_count(step):
    committee = step._fields[0]
    (final, earlier), *others = committee.members
    wild = final.with_weights(final.weights | {"rates": 1e4 * final.weights["rates"]}, final.units)
    assert error(wild(F[60:]), U[60:]) > 100
    mean, _ = replace(committee, members=((wild, earlier), *others)).predict(F[60:, :, None], None)
    assert error(mean[..., 0], U[60:]) < 0.02
    alone = replace(committee.alone(0), members=((wild, earlier),))
    assert error(alone.predict(F[60:, :, None], None)[0][..., 0], U[60:]) < 1.5


def test_the_steps_own_error_is_no_noise(posterior):
    whole, without = (posterior.predict(F[60:], include_noise=x).std for x in (True, False))
    assert np.median(without / whole) > 0.8


@pytest.mark.slow
def test_the_bands_of_effects_hold_the_true_derivative(posterior):
    slope = 2j * np.pi * np.fft.rfftfreq(128, 1 / 128)

    def rate(_, flat):
        u = flat.reshape(-1, 128)
        return np.fft.irfft(
            0.03 * slope**2 * np.fft.rfft(u) - slope * np.fft.rfft(u**2) / 2
        ).ravel()

    directions = np.cos(2 * np.pi * np.arange(1, 4)[:, None] * GRID.coordinates[0])
    starts = resample(F[60] + 1e-4 * np.r_[directions, -directions], 128, axis=1)
    ends = solve_ivp(rate, (0, 0.5), starts.ravel(), rtol=1e-9, atol=1e-12).y[:, -1]
    truth = np.subtract(*ends.reshape(2, 3, 128)[..., ::4]) / 2e-4
    effects = posterior.effects(F[60])
    errors = directions @ effects.mean.T / 32 - truth
    assert error(errors + truth, truth) < 0.05
    assert np.abs(errors).mean() < np.mean(np.abs(directions) @ effects.std.T / 32)


def test_files_and_updates_keep_the_step(posterior, tmp_path):
    posterior.save(tmp_path / "step.nc")
    loaded = ino.load(tmp_path / "step.nc")
    close(loaded.predict(F[60:63]).interval(), posterior.predict(F[60:63]).interval())
    more = loaded.update(F[45:50], U[45:50])
    close(more.predictor.training.outputs[..., 0], U[:50])
    assert error(more.predict(F[60:]).mean, U[60:]) < 0.02


@pytest.mark.slow
def test_gradients_and_rollouts_pass_through_the_step(posterior):
    def total(inputs):
        return jnp.sum(posterior.predict(inputs).mean ** 2)

    slope = (total(F[60] + 1e-6 * F[61]) - total(F[60] - 1e-6 * F[61])) / 2e-6
    close(jax.grad(total)(F[60]) @ F[61], slope, 1e-5)
    later = ino.datasets.burgers(64, 32, viscosity=0.03, time=1.0)[1][60:]
    with pytest.warns(UserWarning, match="first step"):
        paths = posterior.rollout(F[60:64], 2, key=KEY, count=8)
    assert error(paths[:, :, 1].mean(0), later) < 0.03


def test_it_is_the_loc_of_a_users_model(step):
    operator = step.operators[0]

    def model(f, u):
        prior = ino.InfiniteNO(ino.MaternConv(0.2, 1.5, 1e-8), f, GRID, noise=0.01, loc=operator(f))
        numpyro.sample("u", prior, obs=u)

    posterior = ino.Posterior.from_samples(model, {}, F[45:55], U[45:55], calibrate=False)
    close(posterior.predict(F[60:63], loc=operator(F[60:63])).mean, operator(F[60:63]), 1e-3)


def test_white_noise_does_not_hide_a_lead(rng):
    data = ino.TrainingData.from_arrays(F, U, GRID)
    noise, smooth = 0.05 * U.std() * rng.normal(size=data.values.shape), data.values[::-1]
    assert is_far_ahead(noise + 0.005 * smooth, noise + 0.03 * smooth, data)
    assert not is_far_ahead(0.1 * smooth, 0.15 * smooth, data)


@pytest.mark.slow
def test_fit_keeps_the_step_for_an_evolution_and_drops_it_early_otherwise():
    f, u, grid = ino.datasets.kuramoto_sivashinsky(80, 32, length=22.0)
    posterior = ino.fit(f[:60], u[:60], grid, method="map", progress=False)
    decisions = posterior.decisions.set_index("name")
    assert decisions.kept["evolution"]
    assert "far ahead" in decisions.reason["local"]
    assert error(posterior.predict(f[60:]).mean, u[60:]) < 0.03

    shuffled = np.tanh(f) @ np.random.default_rng(0).normal(size=(32, 32))
    options = {"prior": "metric", "stages": "auto", "method": "map", "progress": False}
    decisions = ino.fit(f, shuffled, grid, **options).decisions.set_index("name")
    assert "dropped early" in decisions.reason["evolution"]


@pytest.mark.slow
def test_a_thorough_fit_adds_a_finer_step_even_to_a_given_prior(monkeypatch):
    monkeypatch.setattr("numpyro_ino.surrogate.evolution.ROUNDS", 2)
    f, u, grid = ino.datasets.kuramoto_sivashinsky(80, 32, length=22.0)

    def outcome(**options):
        options |= {"prior": "stationary", "method": "map", "progress": False}
        posterior = ino.fit(f[:60], u[:60], grid, **options)
        return posterior.decisions.set_index("name"), error(posterior.predict(f[60:]).mean, u[60:])

    normal, normal_error = outcome(stages="auto")
    thorough, thorough_error = outcome(effort="thorough")
    assert thorough.kept["evolution"]
    assert thorough.work["evolution"] > 1.5 * normal.work["evolution"]
    assert thorough_error < normal_error
