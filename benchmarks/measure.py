"""Measure one method on one row. `accuracy.py` starts this script, and reads its last line.

It runs on any commit of the package, so it may use only public names.
"""

import inspect
import json
import os
import signal
import sys
import time
import traceback
from contextlib import contextmanager

import jax
import numpy as np
from common import peak_gigabytes, relative_error
from peers import PEERS
from rows import ROWS
from scipy.stats import norm

import numpyro_ino as ino

FITS = {
    "fit": {},
    "quick": {"effort": "quick"},
    "thorough": {"effort": "thorough", "method": "map"},
}
PROBABILITY, STEEPEST = 0.9, 0.05


class Stopwatch:
    """Adds up seconds on the clock. After `cap` of CPU time, SIGPROF ends the process."""

    def __init__(self, cap):
        self.cap, self.seconds = cap, 0.0

    @contextmanager
    def running(self):
        start = time.perf_counter()
        signal.setitimer(signal.ITIMER_PROF, max(self.cap - self.seconds, 1e-3))
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            self.seconds += time.perf_counter() - start


def error_of(predicted, truth, rms=False):
    """The mean relative error, or the root mean square. NaN in `truth` is outside the domain."""
    inside = np.isfinite(truth[0])
    predicted, truth = predicted[:, inside], truth[:, inside]
    return np.sqrt(np.mean((predicted - truth) ** 2)) if rms else relative_error(predicted, truth)


def scored_values(outputs, domain):
    """Mark the output values that bands are scored on: those that are free, and vary by run."""
    varies = np.fmax.reduce(outputs) > np.fmin.reduce(outputs)
    return varies if domain is None else (varies.T & domain.free.T).T


def marginals(prediction):
    parts = prediction.mean, prediction.std, *prediction.interval(PROBABILITY)
    return dict(zip(("mean", "std", "lower", "upper"), map(np.asarray, parts), strict=True))


def band_scores(bands, observed, scored):
    """The coverage and the mean log density of the `scored` values of the `observed` runs."""
    observed, bands = observed[:, scored], {name: x[:, scored] for name, x in bands.items()}
    return {
        "coverage": np.mean((bands["lower"] <= observed) & (observed <= bands["upper"])),
        "log_score": norm.logpdf(observed, bands["mean"], bands["std"]).mean(),
    }


def steep_coverage(bands, observed, truth, grid, scored):
    """The coverage at the steepest points of each function on a grid."""
    slopes = np.zeros_like(truth)
    for axis, boundary in enumerate(grid.boundary, start=1):
        around = (np.roll(truth, -1, axis) - np.roll(truth, 1, axis)) / 2
        slopes += (around if boundary == "periodic" else np.gradient(truth, axis=axis)) ** 2
    steepest = np.argsort(-slopes[:, scored], axis=1)[:, : max(1, round(STEEPEST * scored.sum()))]
    inside = (bands["lower"] <= observed) & (observed <= bands["upper"])
    return np.take_along_axis(inside[:, scored], steepest, 1).mean()


def average_is_covered(prediction, truth):
    """Whether each function's average lies inside its own central interval."""
    inside = np.isfinite(truth[0])
    values = np.nanmean(truth.reshape(len(truth), -1), 1)
    with jax.enable_x64(True):
        average = prediction.project((inside / inside.sum())[None])
        normals = getattr(average, "component_distribution", average)
        means, variances = (
            np.reshape(np.asarray(x), (len(truth), -1)) for x in (normals.mean, normals.variance)
        )
        weights = np.asarray(average.mixing_distribution.probs) if normals is not average else 1
    below = np.sum(weights * norm.cdf(values[:, None], means, np.sqrt(variances)), 1)
    return np.abs(below - 0.5) <= PROBABILITY / 2


def worst_diagnostics(posteriors):
    """The worst R-hat, effective sample size and number of divergences of the fits by NUTS."""
    chains = [each for each in posteriors if each.method == "nuts"]
    if not chains:
        return {}
    tables = [each.summary() for each in chains]
    return {
        "r_hat": max(table["r_hat"].max() for table in tables),
        "ess": min(table["ess_bulk"].min() for table in tables),
        "divergences": max(int(each.idata.sample_stats["diverging"].sum()) for each in chains),
    }


def measure_fit(row, problem, options, stopwatch):
    domain, posteriors, parts, averages = problem.domain, [], [], []
    options = options | {"grid": domain, "input_grid": problem.input_grid, "progress": False}
    for train, test in problem.splits:
        if problem.order is not None and "order" in inspect.signature(ino.fit).parameters:
            options["order"] = problem.order[train]
        with stopwatch.running():
            posterior = ino.fit(outputs=problem.observed[train], **problem.given(train), **options)
            prediction = posterior.predict(**problem.given(test))
            parts.append(marginals(prediction))
        posteriors.append(posterior)
        if hasattr(posterior, "decisions"):
            print(posterior.decisions.to_string(), file=sys.stderr)
        if row.rms:
            averages.append(average_is_covered(prediction, problem.outputs[test]))

    tests = np.concatenate([test for _, test in problem.splits])
    truth, observed = problem.outputs[tests], problem.observed[tests]
    bands = {k: np.concatenate([x[k] for x in parts]).reshape(truth.shape) for k in parts[0]}
    scored = scored_values(problem.observed, domain)
    numbers = {
        "error": error_of(bands["mean"], truth, row.rms),
        **band_scores(bands, observed, scored),
        "peak_gb": peak_gigabytes(),
        "prior": " ".join(sorted({"+".join([x.prior, *x.averaged]) for x in posteriors})),
        "inference": " ".join(sorted({x.method for x in posteriors})),
        **worst_diagnostics(posteriors),
    }
    if row.rms:
        numbers["average_coverage"] = np.concatenate(averages).mean()
    elif isinstance(domain, ino.Grid):
        numbers["steep_coverage"] = steep_coverage(bands, observed, truth, domain, scored)
    if problem.finer:
        inputs, outputs, grid = problem.finer
        bands = marginals(posterior.predict(inputs, grid=grid))
        scores = band_scores(bands, outputs, scored_values(outputs, grid))
        numbers["finer_error"] = error_of(bands["mean"], outputs)
        numbers["finer_coverage"] = scores["coverage"]
    return numbers


def measure_peer(row, problem, train_peer, stopwatch):
    inputs = problem.parameters if problem.inputs is None else problem.inputs
    predicted = []
    for train, test in problem.splits:
        with stopwatch.running():
            predict = train_peer(inputs[train], problem.observed[train], row, problem.domain)
            predicted.append(predict(inputs[test]))
    truth = np.concatenate([problem.outputs[test] for _, test in problem.splits])
    numbers = {"error": error_of(np.concatenate(predicted), truth, row.rms)}
    if problem.finer and train_peer in (PEERS["fno"], PEERS["augmented_fno"]):
        numbers["finer_error"] = error_of(predict(problem.finer[0]), problem.finer[1])
    return numbers


def measure(name, method, paths, cap):
    """The row's numbers, or the `failure` that left it without an answer."""
    row, stopwatch = ROWS[name], Stopwatch(cap)
    try:
        problem = row.load(paths)
        if method in FITS:
            numbers = measure_fit(row, problem, FITS[method], stopwatch)
        else:
            numbers = measure_peer(row, problem, PEERS[method], stopwatch)
        if not np.isfinite(numbers["error"]):
            numbers = {"failure": "The predictions are not finite"}
    except ImportError:
        raise  # a missing library says nothing about the method
    except Exception as error:
        traceback.print_exc()
        numbers = {"failure": f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]}
    return numbers | {"seconds": stopwatch.seconds, "cores": len(os.sched_getaffinity(0))}


if __name__ == "__main__":
    print(json.dumps(measure(*json.loads(sys.argv[1])), default=float))
