"""Cross-validation, averages and stages, against conditioning by brute force."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from problems import GRID, close, kernel, model, smooth_pairs
from scipy import stats
from scipy.special import logsumexp

import numpyro_ino as ino

F, U = np.random.default_rng(0).normal(size=(2, 16, 8))
NEW, KEY = np.random.default_rng(1).normal(size=(3, 8)), jax.random.key(0)
GROUPS = np.arange(16) % 5
DRAWS = {"variance": np.array([0.3, 3.0]), "noise": np.array([0.3, 0.6])}
MAP = {"method": "map", "progress": False}


def posterior(rows=slice(None), draws=DRAWS, model=model, u=U, **options):
    return ino.Posterior.from_samples(
        model, draws, F[rows], u[rows], **{"calibrate": False} | options
    )


def positive(f, u):
    operator = ino.InfiniteNO(kernel(), f, GRID, noise=0.4)
    numpyro.sample(
        "u", dist.TransformedDistribution(operator, dist.transforms.ExpTransform()), obs=u
    )


def coverage(prediction, truth):
    lower, upper = prediction.interval(0.9)
    return np.mean((lower <= truth) & (truth <= upper))


def test_cross_validation_and_the_log_likelihood_leave_out_whole_groups():
    grouped, out = posterior(groups=GROUPS), GROUPS == 2
    ours, brute = grouped.cross_validate(), posterior(~out).predict(F[out])
    close((ours.mean[out], ours.std[out]), (brute.mean, brute.std))
    close([x[out] for x in ours.interval(0.9)], brute.interval(0.9))
    close(ours.log_prob(U)[out], brute.log_prob(U[out]))
    by_draw = grouped.idata.log_likelihood["u"].values[0]
    close(logsumexp(by_draw, 0) - np.log(2), ours.log_prob(U))
    close(grouped.summary().loc["loo_error", "mean"], ours.relative_error(U).mean())
    assert abs(by_draw - posterior().idata.log_likelihood["u"].values[0]).max() > 0.1
    one = posterior(groups=GROUPS, draws={k: x[:1] for k, x in DRAWS.items()})
    close(
        one.loo_pit().values, stats.norm.cdf(U, one.cross_validate().mean, one.cross_validate().std)
    )


def test_gaps_do_not_leak_and_are_predicted(rng):
    seen, out = rng.random(U.shape) > 0.2, GROUPS == 1

    def with_gaps(f, u):
        numpyro.sample(
            "u", ino.InfiniteNO(kernel(), f, GRID, noise=0.3, observed=np.isfinite(u)), obs=u
        )

    gappy = np.where(seen, U, np.nan)
    ours = posterior(model=with_gaps, draws={}, u=gappy, groups=GROUPS).cross_validate()
    brute = posterior(~out, {}, with_gaps, gappy).predict(F[out])
    close((ours.mean[out], ours.std[out]), (brute.mean, brute.std))
    first = np.flatnonzero(out)[0]
    sensors = brute.project(np.eye(8)[seen[first]])
    close(ours.log_prob(gappy)[first], sensors.log_prob(U[first, seen[first]])[0])


@pytest.mark.slow
def test_a_record_is_predicted_forward_in_time(rng):
    times = rng.permutation(16)
    ours = posterior(order=np.datetime64("2020-01-01") + times).cross_validate()
    third = times // 4 == 2
    brute = posterior(times < 8).predict(F[third])
    close((ours.mean[third], ours.std[third]), (brute.mean, brute.std))
    close(ours.log_prob(U)[third], brute.log_prob(U[third]))
    close(ours.sample(KEY, (2000,)).std(0), ours.std, 0.1)


@pytest.mark.slow
def test_an_average_mixes_its_members_even_under_different_transforms(tmp_path):
    u = np.exp(U / 2)
    plain, logarithmic = posterior(u=u), posterior(draws={}, model=positive, u=u)
    both = ino.average(plain, ino.average(logarithmic, logarithmic, plain))
    weights, ours = np.array([2 / 3, 1 / 3]), both.predict(NEW)
    parts = [x.predict(NEW) for x in (plain, logarithmic)]
    close(ours.mean, np.tensordot(weights, [x.mean for x in parts], 1))
    close(ours.log_prob(u[:3]), logsumexp([x.log_prob(u[:3]) for x in parts], 0, weights[:, None]))
    samples = np.asarray(ours.sample(KEY, (4000,)))
    for end, share in zip(ours.interval(0.8), (0.1, 0.9), strict=True):
        assert np.abs((samples < end).mean(0) - share).max() < 0.025
    held_out = [x.cross_validate().log_prob(u) for x in (plain, logarithmic)]
    close(both.cross_validate().log_prob(u), logsumexp(held_out, 0, weights[:, None]))
    by_draw = both.idata.log_likelihood["u"].values[0]
    close(logsumexp(by_draw, 0) - np.log(2), both.cross_validate().log_prob(u))
    both.save(tmp_path / "both.nc", log_likelihood=False)
    close(ino.load(tmp_path / "both.nc").predict(NEW).std, ours.std)


@pytest.mark.slow
def test_a_mixed_interval_has_a_gradient():
    u = np.exp(U / 2)
    both = ino.average(posterior(u=u), posterior(draws={}, model=positive, u=u))

    def lower(t):
        return both.predict(t * NEW[0]).interval(0.9)[0].sum()

    close(jax.grad(lower)(1.0), (lower(1 + 1e-5) - lower(1 - 1e-5)) / 2e-5, 1e-5)


def test_every_member_of_an_average_is_updated():
    other = {"variance": np.array([10.0]), "noise": np.array([0.1])}
    updated = ino.average(posterior(slice(10)), posterior(slice(10), other)).update(F[10:], U[10:])
    whole = ino.average(posterior(), posterior(draws=other))
    close(updated.predict(NEW).std, whole.predict(NEW).std, 1e-7)
    close(updated.cross_validate().mean, whole.cross_validate().mean, 1e-7)
    assert whole.cost == posterior().cost + posterior(draws=other).cost


def test_parts_that_do_not_belong_together_are_refused():
    data = ino.TrainingData.from_arrays(F, U + 5, GRID)
    for call, error, message in (
        (lambda: ino.average(posterior(), posterior(u=2 * U)), ValueError, "same training runs"),
        (lambda: ino.average([posterior()]), TypeError, r"pass \*list"),
        (lambda: ino.Standardisation(data).restore(posterior()), ValueError, "other values"),
        (lambda: ino.Stage(data, posterior()), ValueError, "other values"),
        (lambda: ino.Logarithm(ino.TrainingData.from_arrays(F, U, GRID)), ValueError, "hold -"),
        (lambda: ino.Standardisation((F, U)), TypeError, "from_arrays"),
    ):
        with pytest.raises(error, match=message):
            call()


def fixed(data, prior, noise):
    def own(f, u):
        numpyro.sample("u", ino.InfiniteNO(prior, f, GRID, noise=noise), obs=u)

    return ino.Posterior.from_samples(own, {}, data.inputs, data.outputs, calibrate=False)


def staged(f, u):
    data = ino.TrainingData.from_arrays(f, u, GRID)
    stage = ino.Stage(data, fixed(data, kernel(), 1e-5))
    return stage.restore(
        fixed(stage.data, ino.Linear() + ino.Bias() >> ino.Erf() >> ino.Linear(), 0.3)
    )


def with_known_noise(u, noise):
    data = ino.TrainingData.from_arrays(F, u, GRID, noise=noise)
    stage = ino.Stage(data, fixed(data, kernel(), noise))
    return stage.restore(fixed(stage.data, kernel(), stage.data.noise[..., 0]))


@pytest.mark.slow
def test_a_stage_shrinks_its_correction_but_never_the_noise():
    u = np.sin(2 * F) + np.roll(F, 3, 1)
    assert with_known_noise(u, 0.1).predict(F).std.min() >= 0.1
    noise = np.where(np.arange(16) % 4, 1e-5, 0.6)[:, None]
    by_run, quiet = with_known_noise(u, noise), noise[:, 0] < 0.1
    assert np.abs(by_run.predict(F, noise=1e-5).mean - u)[quiet].max() < 0.01
    assert (by_run.cross_validate().std >= noise).all()
    assert (by_run.update(NEW, NEW, noise=0.9).cross_validate().std[16:] >= 0.9).all()


def test_a_very_wide_band_under_the_logarithm_leaves_the_mean_near_the_outputs():
    logarithm = ino.Logarithm(ino.TrainingData.from_arrays(F, np.exp(U), GRID))
    narrow, wide = (fixed(logarithm.data, ino.Linear(1e-6), noise) for noise in (0.5, 4.0))
    close(logarithm.restore(narrow).predict(NEW).mean, np.exp(U.mean() + 0.5**2 / 2), 1e-3)
    both = logarithm.restore(ino.average(narrow, wide)).predict(NEW)
    assert both.mean.max() < 2  # the wide one's own mean is e⁸
    assert both.interval(0.9)[1].min() > 100


def test_update_holds_new_trajectories_and_new_groups_out_whole():
    states = np.stack([F, np.sin(F) + 0.1, np.sin(np.sin(F) + 0.1) + 0.1], 1)
    before, after = states[:, :-1].reshape(-1, 8), states[:, 1:].reshape(-1, 8)
    old = ino.Posterior.from_samples(model, DRAWS, before[:12], after[:12], calibrate=False)
    assert old.update(before[12:18], after[12:18]).folds.groups.tolist() == [*np.arange(18) // 2]
    assert posterior().update(NEW, NEW, groups=["b", "a", "b"]).folds.groups[16:].tolist() == [
        17,
        16,
        17,
    ]


def test_a_record_with_many_ties_still_looks_forward():
    folds = posterior(order=[0] * 3 + [1] * 13).folds
    assert folds.splits()[1][0].tolist() == [True] * 3 + [False] * 13


def test_scores_that_take_a_runs_own_site_as_known_say_so():
    def with_offsets(f, u):
        offset = numpyro.sample("offset", dist.Normal().expand([len(f)]))
        operator = ino.InfiniteNO(kernel(), f, GRID, noise=0.4, loc=offset[:, None])
        numpyro.sample("u", operator, obs=u)

    assert "each run's offset as known" in repr(
        posterior(model=with_offsets, draws={"offset": U.T})
    )
    assert not posterior().notes


def test_stages_keep_their_training_outputs_and_never_see_a_run_that_they_hold_out():
    u = np.sin(2 * F) + np.roll(F, 3, 1)
    whole = staged(F, u)
    assert whole.predict(F).relative_error(u).max() < 1e-3
    spoilt = u + 3 * (np.arange(16) == 5)[:, None]
    before, after = (x.cross_validate().mean for x in (whole, staged(F, spoilt)))
    close(after[5], before[5])
    assert np.abs(after - before).max() > 0.1
    updated = staged(F[:12], u[:12]).update(F[12:], u[12:])
    assert updated.predict(F).relative_error(u).max() < 1e-3
    assert np.std(updated.predict(NEW).mean - whole.predict(NEW).mean) < 0.05


@pytest.mark.slow
def test_stages_give_the_same_answer_at_the_same_points_of_a_finer_grid():
    posterior, finer = staged(F, np.sin(2 * F)), ino.Grid(16, length=2.0)
    coarse = posterior.predict(NEW)
    fine = posterior.predict(GRID.interpolate(NEW[..., None], finer)[..., 0], grid=finer)
    close((fine.mean[:, ::2], fine.std[:, ::2]), (coarse.mean, coarse.std), 1e-6)


def damped(parameters):
    t = np.linspace(0, 4, 20)
    return parameters[:, :1] * np.exp(-parameters[:, 1:2] * t) * np.sin(2 * parameters[:, 2:] * t)


@pytest.mark.slow
@pytest.mark.parametrize("runs", [3, 2, 5, 10])
def test_few_runs_know_their_error_and_cover(runs, rng):
    grid, new = ino.Grid(20, 4.0, boundary="open"), rng.uniform(0.5, 1, (64, 3))
    shares, ratios = [], []
    for parameters in rng.uniform(0.5, 1, (12, runs, 3)):
        fitted = ino.fit(
            None, damped(parameters), grid, parameters=parameters, prior="position", **MAP
        )
        prediction = fitted.predict(parameters=new)
        shares.append(coverage(prediction, damped(new)))
        held_out = fitted.cross_validate().relative_error(damped(parameters)).mean()
        ratios.append(held_out / prediction.relative_error(damped(new)).mean())
    assert 0.8 < np.mean(shares) <= (1 if runs == 2 else 0.99)
    assert 0.5 < np.median(ratios) < 3


def test_a_model_of_ones_own_is_calibrated_by_default_and_so_is_its_log_likelihood():
    f, u, grid = smooth_pairs(200)

    def overconfident(f, u):
        numpyro.sample(
            "u",
            ino.InfiniteNO(
                ino.FourierConv(2, 1e-2),
                f,
                grid,
                noise=1e-3 * numpyro.sample("s", dist.LogNormal()),
            ),
            obs=u,
        )

    draws = {"s": np.linspace(0.9, 1.1, 40)}
    fitted = ino.Posterior.from_samples(overconfident, draws, f[:50], u[:50])
    assert coverage(fitted.predict(f[50:], calibrate=False), u[50:]) < 0.3
    prediction = fitted.predict(f[50:])
    assert 0.83 < coverage(prediction, u[50:]) < 0.97
    densities = fitted.idata["log_likelihood"]["u"].values
    close(np.median(densities), np.median(prediction.log_prob(u[50:])), 0.25)


def test_bands_widen_beyond_the_training_inputs_and_not_among_them():
    fitted = posterior(calibrate=True)

    def ratio(inputs):
        return np.mean(fitted.predict(inputs).std / fitted.predict(inputs, calibrate=False).std)

    close(ratio(0.5 * F[:3]), ratio(F[:3]), 0.3)
    assert ratio(1.9 * F[[np.linalg.norm(F - F.mean(0), axis=1).argmax()] * 3]) > 1.4 * ratio(F[:3])


def test_a_rollout_that_cannot_be_calibrated_says_so():
    with pytest.warns(UserWarning, match="Only the first step"):
        posterior(calibrate=True).rollout(NEW[0], 2, key=KEY, count=2)
