"""Whole jobs from a cold process, beside an earlier checkout in the same run.

For that, pass `--beside DIR`, where `git worktree add DIR 52280b6` has put the last release.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
from common import command_line, in_child, load, relative_error, report, to_json

import numpyro_ino as ino

CASES = ["gait", "burgers_smooth", "quickstart", "updates"]
# Each data set's grid, and its numbers of training and test functions.
DATA = {"gait": (20, 26, 13), "burgers_smooth": (128, 100, 200)}


def fit_and_predict(arguments, name, options, times, start):
    """The first job's seconds count from `start`, when this process was launched."""
    (points, train, test), (x, y) = DATA[name], load(arguments.data, name)
    train, seconds = 10 if arguments.quick else train, []
    for _ in range(times):
        grid = ino.Grid(points, length=1.0)
        posterior = ino.fit(x[:train], y[:train], grid, progress=False, **options)
        prediction = posterior.predict(x[-test:])
        error, _ = relative_error(np.asarray(prediction.mean), y[-test:]), prediction.interval()
        seconds.append(time.time() - start)
        start = time.time()
    return {"seconds": seconds, "error": error}


def updates(arguments):
    """Active learning: predict a shrinking pool, and add its least certain run."""
    steps, start, process = 10 if arguments.quick else 300, 20, psutil.Process()
    x, y, grid = ino.datasets.burgers(start + steps + 50, points=16)
    posterior = ino.fit(x[:start], y[:start], grid, method="map", progress=False)
    pool, seconds, before = list(range(start, len(x))), [], process.memory_info().rss
    for _ in range(steps):
        began = time.perf_counter()
        chosen = pool.pop(np.asarray(posterior.predict(x[pool]).std).mean(1).argmax())
        posterior = posterior.update(x[chosen], y[chosen])
        seconds.append(time.perf_counter() - began)
    return {
        "mean_step_seconds": np.mean(seconds),
        "last_50_seconds": np.mean(seconds[-50:]),
        "growth_mb": (process.memory_info().rss - before) / 1e6,
        "kept": f"{posterior.prior} {posterior.symmetries}",
    }


def quickstart(arguments, checkout):
    """Each checkout runs its own script."""
    root = Path(checkout or Path(__file__).parents[1]).resolve()
    environment = os.environ | {"PYTHONPATH": str(root), "INO_QUICK": str(int(arguments.quick))}
    command, start = [sys.executable, root / "tutorials" / "quickstart.py"], time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, cwd=arguments.out, env=environment)
    return time.perf_counter() - start


def with_the_cache(arguments, name):
    """A quick fit in a second process, after a first has filled JAX's persistent cache."""
    with tempfile.TemporaryDirectory() as folder:
        cache = {"JAX_COMPILATION_CACHE_DIR": folder}
        with patch.dict(os.environ, cache, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0"):
            in_child(arguments, [name, {"effort": "quick"}, 1, time.time()])
            return in_child(arguments, [name, {"effort": "quick"}, 1, time.time()])


def main():
    beside = {"metavar": "DIR", "help": "another checkout, to time in turn with this one"}
    arguments = command_line(__doc__, CASES, {"--beside": beside})
    if arguments.child:
        warnings.simplefilter("ignore")
        job = json.loads(arguments.child)
        return print(to_json(fit_and_predict(arguments, *job) if job else updates(arguments)))

    def compare(case, seconds, other, **numbers):
        beside = {"other_seconds": other, "ratio": seconds / other} if other else {}
        report(arguments, "jobs", case, {"seconds": seconds} | beside | numbers)

    for name in (x for x in DATA if x in arguments.cases):
        other = arguments.beside and in_child(
            arguments, [name, {}, 1, time.time()], arguments.beside
        )
        if other:
            report(arguments, "jobs", f"{name}, other", {"error": other["error"]})
        for effort in ("normal", "quick"):
            job = [name, {"effort": effort}, 2 if name == "gait" else 1, time.time()]
            own = in_child(arguments, job)
            for seconds, label in zip(own["seconds"], ("", ", again"), strict=False):
                case = f"{name}, {effort}{label}"
                compare(case, seconds, other and other["seconds"][0], error=own["error"])
        own = with_the_cache(arguments, name)
        compare(f"{name}, quick, cached", own["seconds"][0], other and other["seconds"][0])
    if "quickstart" in arguments.cases:
        other = arguments.beside and quickstart(arguments, arguments.beside)
        compare("quickstart", quickstart(arguments, None), other)
    if "updates" in arguments.cases:
        report(arguments, "jobs", "updates", in_child(arguments, None))


if __name__ == "__main__":
    main()
