"""What the paper's three experiments share: the model, the command line and the files."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import numpyro_ino as ino

SMALL_GRID = ino.Grid(7)
SMALL_INPUT = np.random.default_rng(0).uniform(-1, 1, 7)


def paper_kernel(modes: int, fourier: float = 1.0, linear: float = 1.0) -> ino.Kernel:
    """The paper's model. The two factors multiply the variances of its first layer."""
    first = ino.FourierConv(modes, fourier / (2 * modes + 1)) + ino.Linear(linear)
    return first >> ino.ReLU() >> ino.Linear()


def variance_at_zero(kernel: ino.Kernel) -> float:
    """The formula's variance of the output for `SMALL_INPUT` at x = 0."""
    with jax.enable_x64():
        inputs = SMALL_INPUT[None]
        return kernel.covariance(inputs, inputs, SMALL_GRID).item(0)


def outputs_at_zero(kernel: ino.Kernel, width: int, draws: int, seed: int) -> np.ndarray:
    """The output for `SMALL_INPUT` at x = 0, from each of `draws` random operators."""

    def output(key: jax.Array) -> jax.Array:
        return ino.FiniteNO(kernel, SMALL_GRID, width, key=key)(SMALL_INPUT)[0]

    with jax.enable_x64(False):
        keys = jax.random.split(jax.random.key(seed), draws)
        return np.asarray(jax.lax.map(output, keys, batch_size=100), float)


def main(
    name: str, description: str | None, experiment: Callable[[bool], tuple[dict, Figure]]
) -> None:
    """Run `experiment(quick)`, and write its numbers and its figure."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a small run, to check that it works")
    parser.add_argument("--out", type=Path, default="results", metavar="DIR", help="for the files")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    start = time.perf_counter()
    numbers, figure = experiment(arguments.quick)
    numbers |= {"quick": arguments.quick, "seconds": round(time.perf_counter() - start, 1)}
    stem = arguments.out / f"paper_{name}"
    stem.with_suffix(".json").write_text(json.dumps(numbers, indent=1) + "\n")
    figure.savefig(stem.with_suffix(".png"), dpi=110)
    print(f"Wrote {stem}.json and {stem}.png after {numbers['seconds']} s.")
