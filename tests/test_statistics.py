"""The analyses of a statistician, through `Posterior`: from calibrated contrasts to counts."""

import pickle

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from matplotlib import pyplot
from problems import GRID, NEW, F, U, close, joint, kernel, model, smooth_pairs
from scipy import stats

import numpyro_ino as ino
from numpyro_ino import memory
from numpyro_ino.distributions import between

KEY = jax.random.key(0)
SAMPLES = {"variance": np.array([0.8, 1.5]), "noise": np.array([0.2, 0.3])}
WEIGHTS = np.array([[1.0, -1, 0], [0.2, 0.3, 0.5]])
SIMILAR = np.array([NEW[0], NEW[0] + 0.2 * NEW[1], NEW[2]])
ISHIGAMI = {"first_order": [0.3139, 0.4424, 0], "total_order": [0.5576, 0.4424, 0.2437]}


def summed(weights, samples):
    return np.einsum("kn,sn...->sk...", weights, samples)


@pytest.fixture(scope="module")
def conditioned():
    return ino.InfiniteNO(kernel(), F, GRID, noise=0.2).condition(U)


@pytest.fixture(scope="module")
def calibrated():
    return ino.Posterior.from_samples(model, {k: x[:1] for k, x in SAMPLES.items()}, F, U)


@given(arrays(float, (2, 3), elements=st.floats(-2, 2)))
def test_any_contrast_is_linear_in_the_joint_normal(conditioned, weights):
    mean, covariance = joint(kernel(), F, U, NEW, 0.2)
    rows, contrast = np.kron(weights, np.eye(8)), conditioned.predict(NEW).contrast(weights)
    np.testing.assert_allclose(contrast.mean.ravel(), rows @ mean, atol=1e-10)
    np.testing.assert_allclose(
        contrast.variance.ravel(), np.diag(rows @ covariance @ rows.T), atol=1e-10
    )


def test_many_functions_are_taken_a_few_at_a_time(conditioned, monkeypatch, rng):
    monkeypatch.setattr(between, "_ENTRIES", 300)
    new, weights = rng.normal(size=(7, 8)), rng.normal(size=7)
    mean, covariance = joint(kernel(), F, U, new, 0.2)
    rows, contrast = np.kron(weights, np.eye(8)), conditioned.predict(new).contrast(weights)
    close((contrast.mean, contrast.variance), (rows @ mean, np.diag(rows @ covariance @ rows.T)))


def test_samples_are_joint_unless_that_is_declined(conditioned, monkeypatch):
    twice = conditioned.predict(NEW[[0, 0]], include_noise=False)
    assert np.ptp(twice.sample(KEY, (5,)), axis=1).max() < 1e-6
    apart = twice.sample(KEY, (4000,), joint=False)
    close(np.std(apart[:, 0] - apart[:, 1], 0), 2**0.5 * twice.std[0], 0.05)
    monkeypatch.setattr(memory, "memory_limit", lambda: 2**28)
    with pytest.raises(MemoryError, match="joint=False"):
        conditioned.predict(np.tile(NEW, (600, 1))).sample(KEY)


@pytest.mark.slow
def test_calibration_keeps_the_correlation_between_functions(calibrated):
    ours, plain = (calibrated.predict(SIMILAR, calibrate=x) for x in (True, False))

    def correlation(x):
        return (x.variance[:2].sum(0) - x.contrast([1, -1, 0]).variance) / x.std[:2].prod(0) / 2

    assert np.abs(ours.std / plain.std - 1).max() > 0.1
    assert correlation(plain).min() > 0.2
    close(correlation(ours), correlation(plain))
    samples, average = ours.sample(KEY, (20_000,)), np.full((1, 8), 1 / 8)
    close(summed(WEIGHTS, samples).std(0), ours.contrast(WEIGHTS).std, 0.02)
    # Each function also keeps its calibrated correlation between points.
    close(samples.mean(2).var(0), ours.project(average).variance[:, 0], 0.04)
    close(ours.contrast(np.eye(3)).project(average).variance, ours.project(average).variance)


def test_known_values_condition_the_calibrated_prediction(calibrated):
    whole, gaps = calibrated.predict(NEW[0]).project(np.eye(8)), np.arange(8) % 3 == 1
    mean, covariance = np.asarray(whole.mean), np.asarray(whole.covariance_matrix)
    gains = covariance[gaps][:, ~gaps] @ np.linalg.inv(covariance[~gaps][:, ~gaps])
    filled = calibrated.predict(NEW[0], known=np.where(gaps, np.nan, U[0]))
    close(filled.mean[gaps], mean[gaps] + gains @ (U[0] - mean)[~gaps])
    close(
        filled.variance[gaps],
        np.diag(covariance[gaps][:, gaps] - gains @ covariance[~gaps][:, gaps]),
    )
    close((filled.mean[~gaps], filled.std[~gaps] + 1), (U[0, ~gaps], np.ones(5)))


@pytest.mark.slow
def test_contrasts_and_effects_pass_through_a_logarithm():
    def positive(f, u):
        operator = ino.InfiniteNO(kernel(0.5), f, GRID, noise=0.2)
        numpyro.sample(
            "u", dist.TransformedDistribution(operator, dist.transforms.ExpTransform()), obs=u
        )

    posterior = ino.Posterior.from_samples(positive, {}, F, np.exp(U), calibrate=False)
    mean, covariance = joint(kernel(0.5), F, U, SIMILAR, 0.2)
    levels, rows = np.exp(mean + np.diag(covariance) / 2), np.kron(WEIGHTS, np.eye(8))
    expected = rows @ (np.outer(levels, levels) * np.expm1(covariance)) @ rows.T
    contrast = posterior.predict(SIMILAR).contrast(WEIGHTS)
    close((contrast.mean.ravel(), contrast.variance.ravel()), (rows @ levels, np.diag(expected)))
    close(contrast.project(np.eye(8)).covariance_matrix[0], expected[:8, :8])

    step, effects = 1e-3 * np.eye(8)[2], posterior.effects(NEW[0])
    pair = posterior.predict(np.array([NEW[0] + step, NEW[0] - step]), include_noise=False)
    slope = pair.contrast(np.array([1, -1]) / 2e-3 / GRID.weights[2])
    close((effects.mean[:, 2], effects.std[:, 2]), (slope.mean, slope.std), 1e-4)
    with pytest.raises(ValueError, match="known holds -1"):
        posterior.predict(NEW, known=np.full((3, 8), -1.0))


@pytest.mark.slow
def test_a_staged_surrogate_has_effects_contrasts_and_known_values_on_any_grid(tmp_path):
    f, u, grid = smooth_pairs(30)
    f, u = 3 * f + 5, 10 * u + np.random.default_rng(0).normal(size=u.shape) / 10
    options = {"prior": "stationary", "stages": 2, "method": "map", "progress": False}
    posterior = ino.fit(f[:24], u[:24], grid, **options)
    at, step = f[24], 1e-4 * np.eye(12)[3]
    effects, pair = posterior.effects(at), posterior.predict([at + step, at - step])
    close(effects.mean[:, 3], (pair.mean[0] - pair.mean[1]) / 2e-4 / grid.weights[3], 1e-4)
    plain = posterior.predict(
        [at + 100 * step, at - 100 * step], include_noise=False, calibrate=False
    )
    slope = plain.contrast(np.array([1, -1]) / 2e-2 / grid.weights[3])
    close(posterior.effects(at, calibrate=False).std[:, 3], slope.std, 0.01)

    finer = ino.Grid(24, length=1.0)
    new = np.asarray(grid.interpolate(f[24:27, :, None], finer))[..., 0]
    known = np.where(np.arange(24) % 6, np.nan, grid.interpolate(u[24:27, :, None], finer)[..., 0])
    free, held = (posterior.predict(new, grid=finer, known=x) for x in (None, known))
    close(held.mean[:, ::6], known[:, ::6])
    assert (held.std <= free.std + 1e-9).all()
    for prediction in (free, held):
        samples = summed(WEIGHTS, prediction.sample(KEY, (10_000,)))
        close(samples.std(0), prediction.contrast(WEIGHTS).std, 0.04)


@pytest.mark.slow
def test_the_effects_of_a_linear_operator_are_its_greens_function(rng):
    inputs, outputs = ino.Grid(10, 1.0, boundary="open"), ino.Grid(6, 3.0, boundary="open")
    (s,), (t,) = inputs.coordinates, outputs.coordinates
    green, f = np.cos(t[:, None] - 3 * s), rng.normal(size=(40, 10))
    labelled = xarray.DataArray(f[:, ::-1], {"run": range(40), "depth": s[::-1]})

    def linear():
        layer = ino.MaternIntegral(2.0, 2.5, 1.0, 0.4, 2.5)
        operator = ino.InfiniteNO(layer, f, outputs, input_grid=inputs, noise=1e-4)
        numpyro.sample("u", operator, obs=(f * inputs.weights) @ green.T)

    effects = ino.Posterior.from_samples(linear, {}, calibrate=False).effects(f[0])
    close(effects.mean, green, 0.01)
    assert effects.to_xarray()["std"].dims == ("x", "input_x")
    surface, band = ino.plot.effects(effects, point=2)
    close(np.asarray(surface.collections[0].get_array()), effects.mean)
    close(band.lines[1].get_ydata(), effects.mean[2])
    pyplot.close("all")

    options = {"input_grid": inputs, "prior": "linear", "method": "map", "progress": False}
    posterior = ino.fit(labelled, (f * inputs.weights) @ green.T, outputs, **options)
    close(posterior.effects(labelled[0]).mean, green[:, ::-1], 0.02)
    close(posterior.effects(labelled[0]).to_xarray()["mean"].sortby("depth").values, green, 0.02)


@pytest.mark.slow
def test_sobol_intervals_hold_ishigamis_indices_and_widen_with_few_runs():
    p = np.pi * (2 * stats.qmc.Halton(3, scramble=False).random(300) - 1)
    p = pandas.DataFrame(p, columns=[*"abc"])
    y, widths = np.sin(p.a) * (1 + 0.1 * p.c**4) + 7 * np.sin(p.b) ** 2, []
    for runs in (300, 100):
        options = {"prior": "pooled", "method": "map", "progress": False}
        posterior = ino.fit(None, y[:runs], None, parameters=p[:runs], **options)
        indices = posterior.sensitivity([stats.uniform(-np.pi, 2 * np.pi)] * 3)
        assert list(indices["parameter"]) == [*"abc"]
        for name, exact in ISHIGAMI.items():
            lower, upper = indices[f"{name}_lower"], indices[f"{name}_upper"]
            assert runs < 300 or ((lower <= exact) & (exact <= upper)).all()
            close(indices[f"overall_{name}"].values, indices[name].values)
        widths.append(float((upper - lower).mean()))
    assert 2 * widths[0] < min(widths[1], 0.2)


@pytest.mark.slow
def test_sobol_indices_along_a_curve_with_a_category_and_an_input_function(rng):
    grid = ino.Grid(9, 1.0, boundary="open")
    (x,), f = grid.coordinates, rng.normal(size=(60, 1)) * np.ones(9)
    table = pandas.DataFrame({"rate": rng.random(60), "kind": rng.choice(["a", "b"], 60)})
    u = np.outer(table["rate"], x) + np.outer(table["kind"] == "a", 1 - x) + f
    options = {"prior": "linear", "method": "map", "progress": False}
    posterior = ino.fit(f, u, grid, parameters=table, **options)
    indices = posterior.sensitivity({"rate": dist.Uniform(0, 1)}, f[0], count=512)
    parts = np.array([x**2 / 12, (1 - x) ** 2 / 4])
    close(indices["first_order"].values, parts / parts.sum(0), 0.03)
    close(
        indices["overall_total_order"].values,
        parts @ grid.weights / (parts @ grid.weights).sum(),
        0.03,
    )
    bars, curves = ino.plot.sensitivity(indices)
    assert [label.get_text() for label in bars.get_yticklabels()] == ["rate", "kind"]
    close(curves.lines[0].get_ydata(), indices["total_order"].values[0])
    pyplot.close("all")
    for arguments, message in [
        ((), "inputs="),
        (({"speed": None}, f[0]), "speed"),
        (([1], f[0]), "one for each"),
    ]:
        with pytest.raises(ValueError, match=message):
            posterior.sensitivity(*arguments)


def visits(subjects=14, each=3, seed=0):
    """With one more visit of each subject, at the end."""
    f, u, grid = smooth_pairs(subjects * (each + 1), seed=seed)
    own, labels = smooth_pairs(subjects, seed=seed + 1)[0], np.tile(np.arange(subjects), each + 1)
    u += own[labels] + 0.1 * np.random.default_rng(seed).normal(size=u.shape)
    return f, u, grid, np.array([f"s{k}" for k in labels])


@pytest.mark.slow
def test_fit_finds_a_subjects_residual_and_keeps_it_through_files_and_updates(tmp_path):
    f, u, grid, labels = visits()
    posterior = ino.fit(f[:42], u[:42], grid, groups=labels[:42], effort="quick", progress=False)
    assert posterior.decisions.set_index("name").loc["group residual", "kept"]
    posterior.save(tmp_path / "visits.nc")
    loaded = ino.load(tmp_path / "visits.nc")
    seen, unseen = loaded.predict(f[42:], groups=labels[42:]), loaded.predict(f[42:])
    close(seen.mean, posterior.predict(f[42:], groups=pandas.Series(labels[42:])).mean)
    assert seen.relative_error(u[42:]).mean() < unseen.relative_error(u[42:]).mean() / 2
    assert 0.8 < np.mean(np.abs(seen.mean - u[42:]) < 1.645 * seen.std) < 0.99

    f, u = (x[::14] for x in visits(seed=5)[:2])  # the four visits of someone new
    before = loaded.predict(f[3], groups="new")
    updated = loaded.update(f[:3], u[:3], groups=["new"] * 3)
    assert (
        updated.predict(f[3], groups="new").relative_error(u[3]) < before.relative_error(u[3]) / 2
    )
    assert len(set(updated.update(f[3], u[3], groups=["s0"]).folds.groups)) == 15

    f, u, grid = smooth_pairs(42)
    u += np.random.default_rng(0).normal(size=u.shape) / 3
    alone = ino.fit(f, u, grid, groups=labels[:42], effort="quick", progress=False)
    assert not alone.decisions.set_index("name").loc["group residual", "kept"]


def test_an_update_with_labels_equals_conditioning_on_all_the_runs():
    labels, sites = np.array([3, 3, 1, 1, 3, 9]), np.array([*"xyxyyy"])

    def grouped(n):
        residual = ino.Residual(0.5, 1.5, groups=labels[:n]) + ino.Residual(
            1.0, 0.5, groups=sites[:n]
        )
        numpyro.sample(
            "u", ino.InfiniteNO(kernel(), F[:n], GRID, noise=0.2, residual=residual), obs=U[:n]
        )

    some, whole = (ino.Posterior.from_samples(grouped, {}, n, calibrate=False) for n in (4, 6))
    table = pandas.DataFrame({"subject": [*labels, 3, 9, 7], "site": [*sites, *"xzy"]})
    updated = some.update(F[4:], U[4:], groups=table[4:6])
    ours, theirs = (x.predict(NEW, groups=table[6:]) for x in (updated, whole))
    close((ours.mean, ours.std), (theirs.mean, theirs.std))
    assert np.abs(ours.mean - whole.predict(NEW).mean).max() > 0.1


def test_inputs_may_depend_on_the_draw(tmp_path):
    def shifted(f, u):
        shift = numpyro.sample("shift", dist.Normal())
        numpyro.sample("u", ino.InfiniteNO(kernel(), f + shift, GRID, noise=0.2), obs=u)

    shifts = np.array([-0.4, 0.7])
    posterior = ino.Posterior.from_samples(shifted, {"shift": shifts}, F, U, order=np.arange(6))
    posterior.save(tmp_path / "shifted.nc")
    prediction = ino.load(tmp_path / "shifted.nc").predict(
        lambda s: NEW + s["shift"], calibrate=False
    )
    means, covariances = zip(
        *(joint(kernel(), F + x, U, NEW + x, 0.2) for x in shifts), strict=True
    )
    close(prediction.mean.ravel(), np.mean(means, 0))
    close(prediction.variance.ravel(), np.var(means, 0) + np.diag(np.mean(covariances, 0)))
    last = np.mean([joint(kernel(), F[:5] + x, U[:5], F[5:] + x, 0.2)[0] for x in shifts], 0)
    close(posterior.cross_validate().mean[5], last)
    more = posterior.update(NEW[:1], U[:1]).predict(NEW[1:])
    both = (
        joint(kernel(), np.r_[F + x, NEW[:1]], np.r_[U, U[:1]], NEW[1:], 0.2)[0] for x in shifts
    )
    close(more.mean.ravel(), np.mean([*both], 0))


@pytest.mark.slow(after=1)
@pytest.mark.parametrize(
    "pattern", [np.arange(6)[:, None] % 2, np.linspace(0, 1, 8)], ids=["fidelity", "position"]
)
def test_a_scale_may_be_inferred(pattern, tmp_path):
    def scaled(f, u):
        scale = numpyro.sample("ratio", dist.LogNormal()) ** pattern
        operator = ino.InfiniteNO(kernel(), f, GRID, noise=0.2)
        numpyro.sample(
            "u",
            dist.TransformedDistribution(operator, dist.transforms.AffineTransform(1.0, scale)),
            obs=u,
        )

    ratios, own = np.array([0.5, 2.0]), pattern[:3] if pattern.ndim > 1 else pattern
    ino.Posterior.from_samples(scaled, {"ratio": ratios}, F, U, calibrate=False).save(
        tmp_path / "s.nc"
    )
    posterior = ino.load(tmp_path / "s.nc")
    given = {"scale": lambda s: s["ratio"] ** own} if pattern.ndim > 1 else {}
    means, variances, densities = [], [], []
    for ratio in ratios:
        values, scale = (U - 1) / ratio**pattern, np.broadcast_to(ratio**pattern, U.shape)
        mean, covariance = joint(kernel(), F, values, NEW, 0.2)
        means.append(1 + scale[:3].ravel() * mean)
        variances.append(scale[:3].ravel() ** 2 * np.diag(covariance))
        normal = stats.multivariate_normal(*joint(kernel(), F[:5], values[:5], F[5:], 0.2))
        densities.append(normal.logpdf(values[5]) - np.log(scale[5]).sum())
    prediction = posterior.predict(NEW, **given)
    close(prediction.mean.ravel(), np.mean(means, 0))
    close(prediction.variance.ravel(), np.var(means, 0) + np.mean(variances, 0))
    close(posterior.idata.log_likelihood["u"].values[0, :, 5], np.array(densities))
    if given:
        with pytest.raises(ValueError, match="Pass scale="):
            posterior.predict(NEW)
    else:
        assert (
            ino.infer(scaled, F, U, method="map", progress=False).idata.prior_predictive["u"].std()
            > 0.9
        )


def counter(f, exposure, counts=None):
    level = numpyro.sample("level", dist.Normal(1.0))
    log_rate = ino.sample_operator("log_rate", kernel(), f, GRID, loc=level)
    with numpyro.handlers.mask(mask=True if counts is None else np.isfinite(counts)):
        observed = None if counts is None else np.nan_to_num(counts)
        numpyro.sample("counts", dist.Poisson(exposure * jnp.exp(log_rate)), obs=observed)


@pytest.mark.filterwarnings("ignore:.*Pareto")
@pytest.mark.slow
def test_a_latent_operators_posterior_is_that_of_the_observed_site(tmp_path, rng):
    samples = {"level": rng.normal(1, 0.1, 400), "log_rate_white": rng.normal(size=(400, 6, 8)) / 3}
    counts = rng.poisson(5, (6, 8)) * 1.0
    ino.Posterior.from_samples(counter, samples, F, 2.0, counts).save(tmp_path / "counts.nc")
    posterior = pickle.loads(pickle.dumps(ino.load(tmp_path / "counts.nc")))
    rates, idata = 2 * np.exp(posterior.ensemble.outputs[..., 0]), posterior.idata
    close(idata.observed_data["counts"].values, counts)
    close(idata.log_likelihood["counts"].values[0], stats.poisson.logpmf(counts, rates))
    close(idata.posterior_predictive["counts"].values.mean((0, 1)), rates.mean(0), 0.1)
    assert idata.prior_predictive["counts"].dims == ("chain", "draw", "function", "x")
    assert az.loo(idata, pointwise=True).pareto_k.shape == (6, 8)
    assert list(posterior.summary().index) == ["level"]
    assert posterior.thin(5).idata.log_likelihood["counts"].shape == (1, 5, 6, 8)

    sites, latent = posterior.predict_sites(counter, KEY, NEW, 10.0), posterior.predict(NEW)
    assert set(sites) == {"log_rate", "counts"}
    assert np.abs((sites["log_rate"].mean(0) - latent.mean) / latent.std).max() < 0.25
    close(sites["log_rate"].std(0), latent.std, 0.15)
    close(sites["counts"].mean(0), 10 * np.exp(sites["log_rate"]).mean(0), 0.05)

    counts[0, :3] = np.nan
    gappy = ino.Posterior.from_samples(counter, samples, F, 2.0, counts).idata
    close(
        gappy.log_likelihood["counts"].values[0],
        stats.poisson.logpmf(counts, rates).reshape(400, -1)[:, 3:],
    )


@pytest.mark.slow
@pytest.mark.parametrize("gappy", ["outputs", "inputs"])
def test_curves_may_each_have_their_own_points(gappy, rng):
    p = rng.uniform(0.5, 1.5, (30, 2))
    visits = pandas.DataFrame(
        {
            "run": np.repeat(np.arange(30), 10),
            "t": np.c_[np.zeros(30), rng.uniform(0, 2, (30, 8)), np.full(30, 2)].ravel(),
        }
    )
    visits["y"] = p[visits["run"], 0] * np.exp(-p[visits["run"], 1] * visits["t"])
    table = visits.pivot(index="run", columns="t", values="y")
    truth, mesh = p[:, :1] * np.exp(-np.outer(p[:, 1], table.columns)), ino.Mesh(table.columns)
    if gappy == "inputs":
        data = ino.TrainingData.from_arrays(table, p[:, 1], None, input_grid=mesh)
        assert np.linalg.norm(data.inputs[..., 0] - truth) < 0.03 * np.linalg.norm(truth)
        return
    posterior = ino.fit(None, table[:24], mesh, parameters=p[:24], effort="quick", progress=False)
    prediction = posterior.predict(parameters=p[24:])
    assert prediction.relative_error(truth[24:]).mean() < 0.02
    assert np.mean(np.abs(prediction.mean - truth[24:]) < 1.645 * prediction.std) > 0.8


def operator(**options):
    return ino.InfiniteNO(kernel(), F, GRID, noise=0.1, **options)


SIGNS = kernel().equivariant(ino.Symmetry(inputs=-1, outputs=(1, -1)))
POOLED = ino.MaternPool(1.0, 1.5) >> ino.MaternIntegral(1.0, 1.5)
GROUPED = ino.Residual(1.0, 1.5, groups=[*"aabbcc"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.predict(NEW).contrast([[1, -1]]), r"weights has shape \(1, 2\)"),
        (lambda x: x.predict(NEW).contrast([1, np.nan, 0]), "weights"),
        (lambda x: x.cross_validate().contrast(np.ones(6)), "one operator"),
        (lambda x: x.predict(NEW, known=U[:2]), "known has shape"),
        (lambda x: x.predict(NEW, known=np.full((3, 8), np.inf)), "known holds"),
        (lambda x: x.predict(NEW, groups=["a"]), "groups has shape"),
        (lambda x: x.predict(NEW, scale=2.0), "leave it out"),
        (lambda x: x.effects(NEW), "one input"),
        (lambda x: x.sensitivity(), "use effects"),
        (lambda x: x.predict_sites(model, KEY, NEW), "sample_operator"),
        (lambda _: operator(residual=ino.Residual(1.0, 1.5, groups=[1, 2])), "groups has shape"),
        (lambda _: ino.Residual(1.0, 1.5, groups=["a", None]), "no label for run 1"),
        (
            lambda _: operator(residual=GROUPED).condition(U).predict(NEW, groups=[1, 2, 3]),
            "both are",
        ),
        (
            lambda _: ino.InfiniteNO(POOLED, F, GRID, residual=GROUPED, solver="kronecker"),
            "has groups",
        ),
        (
            lambda _: operator(out_channels=2, channel_covariance=np.eye(3)),
            "channel_covariance has",
        ),
        (
            lambda _: operator(out_channels=2, channel_covariance=[[1, 2], [2, 1]]),
            "positive definite",
        ),
        (lambda _: operator(out_channels=2, channel_covariance=[[1, 0.5], [0, 1]]), "symmetric"),
        (
            lambda _: ino.InfiniteNO(
                SIGNS, F, GRID, out_channels=2, channel_covariance=np.eye(2) + 1
            ),
            "signs",
        ),
        (
            lambda _: operator(
                out_channels=2,
                channel_covariance=np.eye(2),
                solver="spectral",
                observed=np.eye(6)[:, None, :2] == 0,
            ),
            "share their gaps",
        ),
    ],
)
def test_bad_input_is_refused_by_name(calibrated, call, message):
    with pytest.raises(ValueError, match=message):
        call(calibrated)


def test_a_traced_channel_covariance_that_is_not_positive_definite_has_no_density():
    def log_prob(correlation):
        matrix = jnp.array([[1, correlation], [correlation, 1]])
        return operator(out_channels=2, channel_covariance=matrix).log_prob(np.stack([U, F], -1))

    assert np.isfinite(jax.jit(log_prob)(0.5))
    assert jax.jit(log_prob)(1.0001) == -np.inf


@pytest.mark.slow
@pytest.mark.parametrize("mixes", [False, True])
def test_a_value_that_pins_its_latent_one_is_scored_with_that_integrated_out(mixes, rng):
    """With a normal likelihood, the cavity gives the exact density of a value left out."""
    rough, counted = ino.Linear() >> ino.ReLU() >> ino.Linear(), rng.random(F.shape) > 0.1
    options = {"residual": ino.Residual(0.1, 0.5, 1.0), "loc": 2.0}
    operator = ino.InfiniteNO(rough, F, GRID, noise=0.0, **options)
    root = np.asarray(operator.process.sample(np.eye(F.size).reshape(*F.shape, 1, -1))) - 2
    covariance = root.reshape(F.size, -1) @ root.reshape(F.size, -1).T
    u = np.asarray(operator.sample(KEY))

    def model():
        latent = ino.sample_operator("latent", rough, F, GRID, **options)
        latent += mixes * jnp.roll(latent, 1, 1) / 10
        numpyro.sample("u", dist.Normal(latent, 0.2).mask(counted), obs=u)

    posterior = ino.infer(model, method="laplace", starts=1, num_samples=400, progress=False)
    assert any("integrates" in note for note in posterior.notes) != mixes
    if not mixes:
        kept = counted.ravel()
        precision = np.linalg.inv(covariance[kept][:, kept] + 0.04 * np.eye(kept.sum()))
        errors, std = precision @ (u - 2)[counted] / np.diag(precision), np.diag(precision) ** -0.5
        close(posterior.idata.log_likelihood["u"][0, 7], stats.norm.logpdf(errors, 0, std), 1e-5)


@pytest.mark.slow
def test_a_subjects_visits_may_come_a_round_at_a_time(rng):
    f, subject = rng.normal(size=(16, 8)), np.arange(16) % 8
    u = np.roll(f, 1, 1) + rng.normal(size=(8, 1))[subject] + 0.1 * rng.normal(size=f.shape)
    posterior = ino.fit(f, u, GRID, groups=subject, prior="filter", method="map", progress=False)
    assert posterior.decisions.set_index("name").loc["group residual", "kept"]
