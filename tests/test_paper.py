"""The paper's experiments, run through the scripts in `benchmarks/`."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return lambda name: importlib.import_module(f"paper_{name}")


@pytest.fixture
def run(script, monkeypatch, tmp_path):
    """Run an experiment's command line, and return the numbers that it wrote."""

    def run(name, *options):
        monkeypatch.setattr(sys, "argv", [name, "--out", str(tmp_path / "new"), *options])
        script(name).main(name, None, script(name).experiment)
        stem = tmp_path / "new" / f"paper_{name}"
        assert stem.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
        return json.loads(stem.with_suffix(".json").read_text())

    return run


def test_total_variation_of_known_samples(script):
    total_variation = script("convergence").total_variation
    quantiles = stats.norm.ppf((np.arange(3000) + 0.5) / 3000)
    assert total_variation(quantiles) == pytest.approx(0, abs=1e-12)
    assert total_variation(np.abs(quantiles)) == pytest.approx(1 / 2)
    assert total_variation(np.full(10, 50.0)) == pytest.approx(29 / 30)


@pytest.mark.slow
def test_finite_operators_converge_to_the_limit(run):
    numbers = run("convergence")
    distance = numbers["distance"]
    assert numbers["draws"] == 10_000
    assert distance["1"] > distance["10"] > distance["100"]
    assert abs(distance["1000"] - numbers["gaussian_distance"]) < 0.01


def test_monte_carlo_variance_converges_to_the_formula(run):
    numbers = run("variance", "--quick")
    error = numbers["pooled_standard_error"]
    assert abs(numbers["pooled_estimate"] - numbers["formula"]) < 4 * error
    assert 4 * error < 0.05 * numbers["formula"]
    assert numbers["relative_error"]["1000"] < numbers["relative_error"]["10"] / 5


@pytest.mark.slow
def test_the_infinite_operator_learns_both_problems(run):
    numbers = run("regression", "--quick")
    for name, most in (("synthetic", 0.3), ("burgers", 0.9)):
        narrow, infinite = numbers[name]
        assert infinite["width"] is None
        assert infinite["error"] < min(most, narrow["error"])
