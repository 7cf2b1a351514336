"""The coverage and the log score of `fit`'s bands after very few runs, over 20 training sets.

It uses only names that every release has.
"""

import warnings

import numpy as np
from common import command_line, report
from scipy.stats import norm

import numpyro_ino as ino

RUNS, SETS, TESTS = (3, 5, 10, 27), 20, 100


def damped(count):
    """A damped wave that three parameters set."""
    t, scalars = np.linspace(0, 4, 20), np.random.default_rng(0).uniform(0.5, 1, (count, 3))
    outputs = scalars[:, :1] * np.exp(-scalars[:, 1:2] * t) * np.sin(2 * scalars[:, 2:] * t)
    return (
        {"inputs": None, "parameters": scalars},
        outputs,
        ino.Grid.from_coordinates(t, boundary="open"),
    )


def kdv(count):
    inputs, outputs, grid = ino.datasets.kdv(count, points=16)
    return {"inputs": inputs}, outputs, grid


def main():
    problems = {each.__name__: each for each in (damped, kdv)}
    arguments = command_line(__doc__, list(problems))
    sets = 2 if arguments.quick else SETS
    warnings.simplefilter("ignore")  # new inputs often lie far from so few
    for name in arguments.cases:
        given, outputs, grid = problems[name](sets * max(RUNS) + TESTS)

        def of(rows, given=given):
            return {k: x if x is None else x[rows] for k, x in given.items()}

        for runs in RUNS[: 1 if arguments.quick else None]:
            scores, truth = [], outputs[-TESTS:]
            for rows in np.arange(sets * runs).reshape(sets, runs):
                options = {"grid": grid, "effort": "quick", "progress": False}
                posterior = ino.fit(outputs=outputs[rows], **of(rows), **options)
                prediction = posterior.predict(**of(slice(-TESTS, None)))
                lower, upper = prediction.interval(0.9)
                varies = np.ptp(truth, axis=0) > 0
                inside = (lower <= truth) & (truth <= upper)
                density = norm.logpdf(truth, prediction.mean, prediction.std)
                scores.append([inside[:, varies].mean(), density[:, varies].mean()])
            numbers = dict(zip(("coverage", "log_score"), np.mean(scores, 0), strict=True))
            report(arguments, "few_runs", f"{name}_{runs}", numbers)


if __name__ == "__main__":
    main()
