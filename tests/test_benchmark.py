"""The accuracy benchmark's runner, scores, record and tables. No test here runs `fit`."""

import importlib
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numpyro_ino as ino

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(BENCHMARKS)
    accuracy, measure, peers, record, tables = map(
        importlib.import_module, ["accuracy", "measure", "peers", "record", "tables"]
    )


def command(*words):
    arguments = accuracy.command_line().parse_args(list(map(str, words)))
    arguments.action(arguments)


def answer(error, seconds=10.0, coverage=0.9):
    return {"error": error, "coverage": coverage, "log_score": 1.0, "seconds": seconds}


def test_the_page_shows_what_the_record_holds():
    command("docs", "--check")


def test_a_table_tells_answers_from_failures_and_from_rows_not_recorded():
    results = {
        ("fit", "new", "gait"): answer(4.5),
        ("ridge", "", "gait"): {"error": 4.25},
        ("fit", "new", "weather"): {"failure": "Over the cap"},
        ("fit", "old", "gasoline"): answer(0.125),
    }
    page = tables.render("<!-- record: measured -->\nstale\n<!-- end -->", results, "new")
    assert "| `gait` | 4.5 | **4.25** |" in page
    assert "| `weather` | no answer |" in page
    assert "`weather`: `Over the cap`" in page
    assert "| `gasoline` | not recorded |" in page
    assert "stale" not in page
    assert tables.render(page, results, "new") == page


def test_rows_without_two_answers_stay_out_of_a_comparison():
    old = {"a": answer(1.0), "b": answer(2.0), "c": answer(1.0, 500), "d": answer(1.0)}
    old["e"] = {"error": 1.0, "coverage": 0.9}
    new = {"a": answer(2.0, 20), "b": answer(0.25, 80, 0.5), "c": {"failure": "Refused"}}
    new["e"] = answer(9.0)
    results = {
        ("fit", k, row): x for k, own in (("old", old), ("new", new)) for row, x in own.items()
    }
    report = record.compare(results, list("abcde"), "old", "new")
    assert "Error ratio: geometric mean 0.500, worst 2.000 (a)" in report
    assert "Time ratio: geometric mean 4.000, worst 8.000 (b)" in report
    assert "old: 20 s in all" in report
    assert "new: 100 s in all; coverage 50.0% to 90.0%; outside 85% to 95%: b" in report
    assert "c is left out. At new: Refused" in report
    assert "e is left out. At old: not recorded" in report
    assert "d is left out. At new: not recorded" in report


@given(st.floats(1e-12, 1e6), st.text(st.characters(exclude_categories=["C"]), min_size=1))
def test_the_record_keeps_earlier_results_and_any_text(tmp_path_factory, error, reason):
    path = tmp_path_factory.mktemp("record") / "record.csv"
    record.store(path, {("fit", "1e10", "a"): {"error": error}, ("fno", "", "a"): answer(1.0)})
    record.store(path, {("fno", "", "a"): {"failure": reason}})
    assert record.read(path) == {
        ("fit", "1e10", "a"): {"error": pytest.approx(error, rel=1e-3, abs=0)},
        ("fno", "", "a"): {"failure": reason},
    }


def test_scores_leave_out_land_walls_and_constants():
    grid = ino.Grid(5, boundary="dirichlet", points="both")
    truth = np.array([[1, 3, np.nan, 4, 0], [2, 5, np.nan, 4, 0]])
    scored = measure.scored_values(truth, grid)
    assert scored.tolist() == [False, True, False, False, False]
    mean = truth + np.array([[0, 1, 0, 0, 0], [0, -4, 0, 0, 0]])
    bands = {"mean": mean, "std": np.full((2, 5), 2.0), "lower": mean - 3, "upper": mean + 3}
    log_score = -np.log(8 * np.pi) / 2 - (1 + 16) / 16
    expected = {"coverage": 0.5, "log_score": log_score}
    assert measure.band_scores(bands, truth, scored) == pytest.approx(expected)
    assert measure.error_of(mean, truth) == pytest.approx((1 / 26**0.5 + 4 / 45**0.5) / 2)
    assert measure.error_of(mean, truth, rms=True) == pytest.approx((17 / 8) ** 0.5)


def test_kernel_ridge_learns_a_smooth_map_of_inputs_in_unlike_units():
    x = np.random.default_rng(0).uniform(size=(80, 2))
    y = np.column_stack([2 + np.sin(3 * x[:, 0]), x.prod(1)])
    predict = peers.kernel_ridge(x[:60] * [1, 1e4], y[:60])
    assert np.abs(predict(x[60:] * [1, 1e4]) - y[60:]).max() < 1e-2


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="The runner needs Linux.")
def test_a_run_stores_the_cap_and_resumes(tmp_path, capsys):
    if subprocess.run(["git", "rev-parse", "HEAD"], cwd=BENCHMARKS).returncode:
        pytest.skip("The runner needs a clone.")
    path = tmp_path / "record.csv"
    words = ["run", "--rows", "gait", "--data", tmp_path, "--record", path, "--cap", 0.05]
    with pytest.raises(SystemExit, match=r"lacks gait\.npz"):
        command(*words)
    x, y = np.random.default_rng(0).normal(size=(2, 39, 20))
    np.savez(tmp_path / "gait.npz", x=x, y=y)
    command(*words)
    assert list(record.read(path).values()) == [{"failure": "Over the cap of 0.05 s"}]
    assert "gait" in capsys.readouterr().out
    command(*words)
    assert not capsys.readouterr().out


def test_reruns_of_a_few_rows_scale_the_other_times_of_their_commit():
    results = {("fit", commit, row): answer(1.0) for commit in "ab" for row in "xyz"}
    reruns = {("fit", "a", "x"): answer(1.0, 2.0), ("fit", "a", "y"): answer(1.0, 8.0)}
    scaled, factor = record.rescaled(results, reruns)
    assert factor == pytest.approx(0.4)
    assert [x["seconds"] for x in scaled.values()] == pytest.approx([2, 8, 4, 10, 10, 10])
