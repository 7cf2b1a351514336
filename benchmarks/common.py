"""What the benchmarks share: the command line, the data, the scores and the report."""

import argparse
import json
import os
import platform
import resource
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

NO_FNO = {"--no-fno": {"action": "store_true", "help": "leave out the peer, which needs PyTorch"}}


def command_line(
    description: str | None, cases: list[str], options: dict | None = None
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", help=f"some of {cases}; by default all")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the folder of the .npz data sets")
    parser.add_argument("--out", type=Path, default="results", metavar="DIR", help="for the files")
    parser.add_argument("--quick", action="store_true", help="a small run, to check that it works")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    for flag, settings in (options or {}).items():
        parser.add_argument(flag, **settings)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"unknown cases {sorted(unknown)}: choose from {cases}")
    arguments.cases = arguments.cases or cases
    arguments.out.mkdir(parents=True, exist_ok=True)
    return arguments


def load(folder: Path | None, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The arrays `x` and `y` of a data set. It raises FileNotFoundError if they are absent."""
    if folder is None or not (folder / f"{name}.npz").exists():
        raise FileNotFoundError(f"{name}.npz is needed: pass its folder as --data DIR")
    with np.load(folder / f"{name}.npz") as arrays:
        return arrays["x"].astype(float), arrays["y"].astype(float)


def relative_errors(predicted: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """‖predicted − truth‖ / ‖truth‖ for each function."""
    errors, truth = (np.reshape(x, (len(truth), -1)) for x in (predicted - truth, truth))
    return np.linalg.norm(errors, axis=1) / np.linalg.norm(truth, axis=1)


def relative_error(predicted: np.ndarray, truth: np.ndarray) -> float:
    return float(relative_errors(predicted, truth).mean())


def peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def in_child(arguments: argparse.Namespace, job: object, checkout: str | None = None) -> dict:
    """Run this script again with `--child`, in a cold process; with `checkout`, on that code."""
    command = [sys.executable, sys.argv[0], "--child", json.dumps(job), "--out", str(arguments.out)]
    command += ["--quick"] * arguments.quick
    command += ["--data", str(arguments.data)] * bool(arguments.data)
    environment = os.environ | ({"PYTHONPATH": checkout} if checkout else {})
    options = {"check": True, "stdout": subprocess.PIPE, "text": True, "env": environment}
    output = subprocess.run(command, **options).stdout
    return json.loads(output.splitlines()[-1])


def to_json(numbers: object, **options: object) -> str:
    return json.dumps(numbers, default=lambda value: np.asarray(value).tolist(), **options)


def report(arguments: argparse.Namespace, benchmark: str, case: str, numbers: dict) -> None:
    """Print one case's numbers, and keep them in the benchmark's file."""
    shown = (f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in numbers.items())
    print(f"{case}: {', '.join(shown)}", flush=True)
    path = arguments.out / f"{benchmark}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    results["machine"] = {
        "cores": os.cpu_count(),
        "platform": platform.platform(),
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
    }
    path.write_text(
        to_json(results | {case: numbers | {"quick": arguments.quick}}, indent=1) + "\n"
    )
