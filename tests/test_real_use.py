"""Data as people have them: repeated, failed, masked, named, and far from the training ones."""

import warnings

import arviz as az
import jax
import numpy as np
import numpyro
import pandas
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st
from numpyro.distributions import constraints
from problems import close, smooth_pairs

import numpyro_ino as ino
from numpyro_ino.labels import Labels
from numpyro_ino.posterior.trajectories import path_scale
from numpyro_ino.preprocessing.similarity import find_trajectories

F, U, GRID = smooth_pairs(40)
N = 24
TABLE = pandas.DataFrame(np.random.default_rng(0).uniform(1, 2, (40, 2)), columns=["a", "b"])
TABLE["constant"] = np.float32(0.1)
SCALED = U * TABLE[["a"]].to_numpy()


def fixed(variance=0.1):
    return ino.FourierConv(2, variance) + ino.Bias(0.5) >> ino.Erf() >> ino.Linear(10.0)


def fit(f=F[:N], u=U[:N], **options):
    return ino.fit(f, u, GRID, **{"method": "map", "prior": fixed, "progress": False} | options)


def dataset(f=F, u=U, grid=GRID, parameters=None, noise=None, groups=None):
    return ino.TrainingData.from_arrays(
        f, u, grid, parameters=parameters, noise=noise, groups=groups
    )


def named(values, dims=("run", "x")):
    return xarray.DataArray(values, {"x": GRID.coordinates[0]}, dims)


@pytest.fixture(scope="module")
def fitted():
    return fit(named(F[:N]), named(SCALED[:N]), parameters=TABLE[:N])


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("save", [np.float32, lambda x: x.round(4), np.copy])
def test_a_run_that_was_saved_twice_is_held_out_with_its_copy(save, offset):
    f = F[:6] + offset
    twice = np.r_[f, save(f)], np.r_[U[:6], U[:6]]
    assert dataset(*twice).folds.groups.tolist() == [*range(6)] * 2
    assert dataset(*twice, parameters=np.arange(12)).folds.shared is None
    labels = dataset(*twice, groups=[0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]).folds.groups
    assert labels.tolist() == [0, 0, 1, 1, 2, 2] * 2


def test_a_fine_sweep_is_no_repeat():
    sweep = np.linspace(0, 1, 400)
    assert dataset(None, np.outer(sweep + 1, U[0]), parameters=sweep).folds.shared is None


def test_a_list_of_masked_arrays_keeps_its_masks():
    hidden = np.random.default_rng(0).random(U.shape) < 0.1
    masked = np.ma.array(np.where(hidden, -9999, U), mask=hidden)
    for given_as in (list(masked), [list(row) for row in masked]):
        assert (dataset(u=given_as).observed[..., 0] == ~hidden).all()


def test_a_constant_may_change_its_type(fitted):
    expected = fitted.predict(F[N:], parameters=TABLE[N:]).mean
    with warnings.catch_warnings(action="error"):
        later = fitted.predict(F[N:], parameters=TABLE[N:].assign(constant=0.1))
    close(later.mean, expected, 1e-6)
    mixed = np.where(np.arange(40) % 2, 0.1, np.float32(0.1).item())
    standard = ino.Standardisation(dataset(parameters=mixed)).scaling.parameters.standardise(mixed)
    assert np.abs(standard).max() < 1e-6


def test_inputs_far_outside_are_warned_of_and_measured(fitted):
    rows = TABLE[:N]
    close(fitted.input_distance(F[:N], parameters=rows).max(), 1.0)
    centre = F[:N].mean(0)
    close(fitted.input_distance(centre + 5 * (F[:N] - centre), parameters=rows).max(), 5.0)
    rough = F[:N] + 3 * (-1) ** np.arange(12)
    for f, table in ((5 * F[:N], rows), (rough, rows), (F[:N], rows.assign(constant=0.11))):
        with pytest.warns(UserWarning, match="far outside.*input_distance"):
            fitted.predict(f, parameters=table)


def test_names_align_later_data_and_are_saved(fitted, tmp_path):
    fitted.save(tmp_path / "named.nc")
    expected = fitted.predict(F[N:], parameters=TABLE[N:].to_numpy())
    turned = named(F[N:]).T.isel(x=slice(None, None, -1))
    for posterior in (fitted, ino.load(tmp_path / "named.nc")):
        prediction = posterior.predict(turned, parameters=TABLE[N:][["b", "constant", "a"]])
        close(prediction.mean, expected.mean)
        close(prediction.relative_error(named(U[N:]).T), expected.relative_error(U[N:]))
    row = TABLE.iloc[N][::-1]
    close(
        fitted.input_distance(F[N], parameters=row),
        fitted.input_distance(F[N], parameters=row[::-1].values),
    )
    with pytest.raises(ValueError, match=r"fitted with \['a', 'b', 'constant'\]"):
        fitted.predict(F[N:], parameters=TABLE[N:].rename(columns={"a": "c"}))


@given(st.permutations(["run", "x", "y", "field"]), st.permutations(range(5)))
def test_inputs_in_any_order_follow_the_outputs(order, runs):
    f, u = np.random.default_rng(0).normal(size=(2, 5, 3, 3, 2))
    inputs, outputs, noise = (
        xarray.DataArray(x, {"run": range(5)}, ("run", "x", "y", "field")) for x in (f, u, f**2)
    )
    inputs, noise = (x.isel(run=list(runs)).transpose(*order) for x in (inputs, noise))
    data = dataset(inputs, outputs, ino.Grid((3, 3)), noise=noise.isel(y=0))
    close((data.inputs, data.outputs, data.noise), (f, u, f[:, :, :1] ** 2), 0)


def test_dimensions_are_found_by_their_sizes_or_the_doubt_is_named():
    close(dataset(named(F).T, named(U).T).outputs, U, 0)
    square = xarray.DataArray(np.ones((3, 3, 5)), dims=("x", "y", "run"))
    with pytest.raises(ValueError, match="could be the axes"):
        Labels.of("outputs", square, ino.Grid((3, 3)))


@pytest.mark.parametrize("length", [1e5, 12345.0, 1065.0, 100.00001, 3.1416, 64 * np.pi])
def test_coordinates_keep_their_length(length):
    found = ino.Grid.from_coordinates(length * np.arange(16) / 16).length[0]
    assert found == pytest.approx(length, rel=1e-12)


@pytest.mark.slow
def test_a_param_is_optimised_and_few_laplace_draws_have_a_finite_k():
    def prior():
        return fixed(numpyro.param("variance", 30.0, constraint=constraints.positive))

    posterior = fit(prior=prior, method="laplace", num_samples=25, noise=None)
    variance, noise = posterior.samples["variance"], np.median(posterior.samples["noise"])
    assert np.ptp(variance) == 0 < np.ptp(posterior.samples["noise"])
    f, u = ((x - x.mean()) / x.std() for x in (F[:N], U[:N]))
    nearby = [
        ino.InfiniteNO(fixed(factor * variance[0]), f, GRID, noise=noise / U[:N].std()).log_prob(u)
        for factor in (0.5, 1, 2)
    ]
    assert np.argmax(nearby) == 1
    assert np.isfinite(posterior.pareto_k)
    assert np.isfinite(az.loo(posterior.idata, pointwise=True).pareto_k).mean() > 0.9


def test_a_large_job_has_a_log_likelihood_at_every_draw():
    f = np.zeros((300, 256))

    def model():
        noise = numpyro.sample("noise", numpyro.distributions.LogNormal())
        numpyro.sample("u", ino.InfiniteNO(fixed(), f, ino.Grid(256), noise=noise), obs=f)

    idata = ino.Posterior.from_samples(
        model, {"noise": np.linspace(1, 2, 300)}, calibrate=False
    ).idata
    assert idata.log_likelihood["u"].shape == (1, 300, 300)


@pytest.mark.slow
def test_calibrated_bands_are_smooth_at_a_flat_input():
    posterior, sensors = fit(), np.eye(12)[::3]

    @jax.jit
    @jax.value_and_grad
    def density(t):
        return posterior.predict(t * F[35]).project(sensors, 0.01).log_prob(sensors @ U[35])

    step = 1e-4
    difference = (density(step)[0] - density(-step)[0]) / (2 * step)
    close(density(0.0)[1], difference, 1e-3)
    assert difference > 0


@given(st.permutations(range(12)))
def test_pairs_in_any_order_join_up_into_their_trajectories(order):
    states = np.random.default_rng(0).normal(size=(3, 5, 6, 1))
    before, after = (x.reshape(12, 6, 1)[order] for x in (states[:, :-1], states[:, 1:]))
    after[:, 2] = np.nan
    found = find_trajectories(before.astype("f4"), after)
    assert sorted(np.take(order, x).tolist() for x in found) == np.arange(12).reshape(3, 4).tolist()


def test_paths_that_are_too_narrow_on_held_out_trajectories_are_widened(rng):
    states = smooth_pairs(60)[0][:, None] * 0.9 ** np.arange(4)[:, None]
    before, after = (x.reshape(-1, 12) for x in (states[:, :-1], states[:, 1:]))
    posterior = fit(before, after)

    def roll(rest, initial, _, steps, count):
        """Paths whose mean errs by twice their spread."""
        assert not rest.leaves()[0].ensemble.processes.present.all()
        truth = initial[:, None] * 0.9 ** np.arange(1, steps + 1)[:, None, None]
        return (
            truth
            + 0.02 * rng.normal(size=truth.shape)
            + 0.01 * rng.normal(size=(count, *truth.shape))
        )

    assert 1.8 < path_scale(posterior.predictor, posterior.folds, 3, roll)[0] < 2.4


@pytest.mark.slow
def test_rollouts_take_the_factor_from_held_out_trajectories(monkeypatch):
    states = smooth_pairs(12)[0][:, None] * 0.9 ** np.arange(3)[:, None]
    posterior = fit(*(x.reshape(-1, 12) for x in (states[:, :-1], states[:, 1:])))
    monkeypatch.setattr("numpyro_ino.posterior.trajectories._factor", lambda scores: 3.0)
    first_steps = posterior.rollout(states[0, 0], 2, key=jax.random.key(0), count=32)[:, 0]
    assert 2 < np.mean(first_steps.std(0) / posterior.predict(states[0, 0]).std) < 4


def test_widening_paths_scales_their_spread_and_does_not_make_them_unstable(monkeypatch):
    states = smooth_pairs(12)[0][:, None] * 0.9 ** np.arange(3)[:, None]
    posterior = fit(*(x.reshape(-1, 12) for x in (states[:, :-1], states[:, 1:])))

    def spread(factor):
        monkeypatch.setattr(ino.Posterior, "_path_scale", lambda *_: np.array([factor]))
        paths = posterior.rollout(states[0, 0], 12, key=jax.random.key(0), count=32)
        return np.asarray(paths).std(0).mean(1)

    np.testing.assert_allclose(spread(1000.0) / spread(2.0), 500, rtol=0.05)
