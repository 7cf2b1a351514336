"""`fit`'s one loop: its judge, its decisions, and that a user can build what it builds."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from problems import close, smooth_pairs

import numpyro_ino as ino
from numpyro_ino.distributions.process import singular_error
from numpyro_ino.inference.search import Search
from numpyro_ino.surrogate import selection
from numpyro_ino.surrogate.judge import clearly_below
from numpyro_ino.surrogate.rules import RULES

F, U, GRID = smooth_pairs(60)
N = 24


@given(st.floats(1, 1e6))
def test_one_hard_function_does_not_hide_a_gain_on_all(hardness):
    errors = np.random.default_rng(1).lognormal(size=50)
    errors[:2] *= hardness, 0
    assert clearly_below(0.6 * errors, errors, RULES.standard_errors)
    assert not clearly_below(errors, errors, RULES.standard_errors)


def test_luck_is_seldom_taken_for_a_gain_even_if_it_is_shared_within_groups(rng):
    groups = np.arange(100) // 5
    pairs = rng.lognormal(0, 2, 100) * rng.lognormal(size=(400, 2, 20))[..., groups]
    assert np.mean([clearly_below(*pair, 2, groups) for pair in pairs]) < 0.06
    assert np.mean([clearly_below(*pair, 2) for pair in pairs]) > 0.1


def test_the_default_search_records_all_that_it_tried_and_its_chains_converge(tmp_path):
    f, u, grid = ino.datasets.burgers(60, points=12)
    posterior = ino.fit(f[:N], u[:N], grid, progress=False)
    table = posterior.decisions.set_index("name")
    assert list(table) == ["error", "standard_error", "work", "kept", "reason"]
    assert {"stationary", "position", "local", "linear", "logarithm", "evolution"} < set(
        table.index
    )
    skipped = table["reason"].str.startswith("skipped")
    assert skipped["logarithm"]
    assert (table["error"].isna() == skipped).all()
    assert (table["work"][~skipped] > 0).all()
    assert table["kept"]["symmetries"]
    summary = posterior.summary()
    assert posterior.method == "nuts"
    assert summary["r_hat"].max() <= 1.02
    assert summary["ess_bulk"].min() >= 100
    error = posterior.predict(f[N:]).relative_error(u[N:]).mean()
    assert 0.4 < summary.loc["loo_error", "mean"] / error < 2.5
    posterior.save(tmp_path / "fit.nc", log_likelihood=False)
    assert ino.load(tmp_path / "fit.nc").decisions.equals(posterior.decisions)


def test_only_a_prior_whose_trial_is_near_the_best_has_its_search_finished(monkeypatch):
    searches, roughly = [], Search.roughly
    monkeypatch.setattr(Search, "roughly", lambda *x: searches.append(x[1]) or roughly(*x))
    monkeypatch.setattr("numpyro_ino.surrogate.moves.lanes", lambda: 1)  # no search is in vain
    f, u, grid = ino.datasets.burgers(40, points=12)
    table = ino.fit(f, u, grid, effort="quick", progress=False).decisions.dropna(subset="error")
    cut_short = table["reason"].str.contains("after its first steps")
    best_so_far = table["error"].where(table["kept"]).ffill()
    assert (table["error"] > RULES.modest_gain * best_so_far)[cut_short].all()
    assert sum(steps is not None for steps in searches) == len(table) - 1  # all but the first
    assert searches.count(None) == (~cut_short).sum() > 1

    shifted = np.roll(f, 1, 1) * np.linspace(1, 3, 12) + 1e-3 * u  # far from stationary
    table = ino.fit(f, shifted, grid, effort="quick", progress=False).decisions.set_index("name")
    assert "after its first steps" in table["reason"]["stationary"]


@pytest.mark.slow
def test_a_prior_that_lost_only_a_tie_also_gets_the_symmetries(monkeypatch):
    verdicts = iter([False, True, True])  # the second prior; each with the symmetries
    monkeypatch.setattr(selection.judge, "clearly_below", lambda *_: next(verdicts))
    monkeypatch.setattr("numpyro_ino.surrogate.moves.RULES", replace(RULES, most_averaged=1))
    f, u, grid = ino.datasets.burgers(40, points=12)
    options = {"symmetries": "auto", "method": "map", "progress": False}
    posterior = ino.fit(f, u, grid, prior=["filter", "stationary"], **options)
    kept = posterior.decisions.query("kept")["name"]
    assert list(kept) == ["filter", "symmetries", "symmetries, again"]
    assert posterior.prior == "stationary"


def test_a_proposal_that_the_budget_does_not_cover_is_skipped(monkeypatch, rng):
    monkeypatch.setattr("numpyro_ino.surrogate.fit.RULES", replace(RULES, budget=1.0))
    posterior = ino.fit(
        F[:N],
        np.sin(F[:N]) + 0.3 * rng.normal(size=F[:N].shape),
        GRID,
        effort="quick",
        progress=False,
    )
    first, second, _ = posterior.decisions.itertuples()
    assert first.kept
    assert second.work == 0
    assert "operations" in second.reason


def test_a_proposal_that_cannot_be_factorised_is_skipped(monkeypatch):
    real = selection.judge.held_out_errors

    def failing(posterior, data):
        if posterior.symmetries:
            raise singular_error(posterior.ensemble.processes)
        return real(posterior, data)

    monkeypatch.setattr(selection.judge, "held_out_errors", failing)
    options = {"prior": "stationary", "symmetries": "auto", "method": "map", "progress": False}
    posterior = ino.fit(F[:N], np.sin(F[:N]), GRID, **options)
    assert "singular" in posterior.decisions["reason"][1]
    assert not posterior.symmetries


@pytest.mark.slow
def test_a_staged_logarithmic_symmetric_average_is_built_by_hand(rng):
    mirror, names = ino.Symmetry(flip=0), ("filter", "linear")
    around = np.roll(F, 1, 1) + np.roll(F, -1, 1)
    u = np.exp(np.tanh(around / 2) + 0.1 * rng.normal(size=F.shape))
    options = {"method": "map", "progress": False}
    asked = {"prior": names, "transform": "log", "symmetries": [mirror], "stages": 2}
    fitted = ino.fit(F[:N], u[:N], GRID, **asked, **options)
    assert fitted.decisions["kept"][fitted.decisions["name"].str.startswith("average")].item()

    def operator(name, data):
        units = ino.Standardisation(data, name)
        model = ino.priors.model(getattr(ino.priors, name), units.data)
        return units.restore(ino.infer(model, budget=8e9, calibrate=False, **options))

    logarithm = ino.Logarithm(ino.TrainingData.from_arrays(F[:N], u[:N], GRID, symmetries=[mirror]))
    stage = ino.Stage(logarithm.data, ino.average(*(operator(x, logarithm.data) for x in names)))
    by_hand = ino.calibrate(logarithm.restore(stage.restore(operator("local", stage.data))))

    ours, theirs = by_hand.predict(F[N:]), fitted.predict(F[N:])
    # Their searches for the modes start from different points, and so stop a little apart.
    assert (np.abs(ours.mean - theirs.mean) < 0.1 * theirs.std).all()
    close(ours.std, theirs.std, 0.03)
    assert by_hand.symmetries == fitted.symmetries == [mirror]


@pytest.mark.slow
def test_a_tuned_layer_is_held_and_needs_enough_functions():
    f = np.random.default_rng(0).normal(size=(160, 8))
    u, grid = np.sign(f + np.roll(f, 1, 1)), ino.Grid(8)
    options = {"prior": "stationary", "stages": 2, "method": "laplace", "progress": False}
    enough = ino.fit(f[:60], u[:60], grid, **options)
    assert np.ptp(enough.samples["narrow_radius"]) == 0 < np.ptp(enough.samples["scale"])
    assert np.std(enough.predict(f[60:]).mean - u[60:]) < 0.6
    assert np.ptp(ino.fit(f[:30], u[:30], grid, **options).samples["narrow_radius"]) > 0
