"""`fit` with its defaults on meshes, beside kernel ridge regression and a trained FNO.

The case `scale` fits 100 runs on 5,000 and on 50,000 nodes, each in a process of its own.
"""

import json
import time
from dataclasses import dataclass

import numpy as np
from common import (
    NO_FNO,
    command_line,
    in_child,
    load,
    peak_gigabytes,
    relative_error,
    report,
    to_json,
)
from mesh_peers import Raster, train_masked_fno, train_ridge

import numpyro_ino as ino

PIXELS = 32
SCALE_NODES, QUICK_SCALE_NODES = (5_000, 50_000), (100, 1_000)


@dataclass
class Problem:
    """The first `train` runs are for training, and the last `test` for testing.

    Attributes:
        epochs, centred: How long the FNO is trained, and whether on data less each node's mean.
        parameters: Each run's scalars, where there are no `inputs`.
    """

    inputs: np.ndarray | None
    outputs: np.ndarray
    mesh: ino.Mesh
    train: int = 100
    test: int = 200
    epochs: int = 200
    centred: bool = False
    parameters: np.ndarray | None = None

    def split(self, quick):
        return slice(20 if quick else self.train), slice(-self.test, None)


def stored(folder, name, *keys):
    """The inputs and outputs of a data set, and then its other arrays of these names."""
    pair = load(folder, name)
    with np.load(folder / f"{name}.npz") as arrays:
        return *pair, *(arrays[key] for key in keys)


def triangulated(folder, name, **options):
    x, y, points, cells = stored(folder, name, "points", "cells")
    return Problem(x, y, ino.Mesh(points, cells, fixed="boundary"), **options)


def airfoil(folder):
    _, y, points, scalars = stored(folder, "airfoil_transonic", "points", "params")
    return Problem(
        None, y, ino.Mesh(points), 70, 30, 300, centred=True, parameters=scalars.astype(float)
    )


PROBLEMS = {
    "mesh_darcy": lambda folder: triangulated(folder, "mesh_darcy"),
    "reaction": lambda _: Problem(*ino.datasets.mesh_reaction_diffusion()),
    "holed_poisson": lambda folder: triangulated(
        folder, "holed_poisson", train=80, test=41, epochs=100, centred=True
    ),
    "airfoil_transonic": airfoil,
}


def score(name, problem, quick, train_peer, inputs):
    """Train a peer, and return its error and its settings under its `name`."""
    train, test = problem.split(quick)
    predict, settings = train_peer(inputs[train], problem.outputs[train])
    numbers = {"error": relative_error(predict(inputs[test]), problem.outputs[test])} | settings
    return {f"{name}_{key}": value for key, value in numbers.items()}


def ridge(problem, quick):
    inputs = problem.parameters if problem.inputs is None else problem.inputs
    return score("ridge", problem, quick, train_ridge, inputs)


def fno(problem, quick):
    mesh, inputs = problem.mesh, problem.inputs
    if inputs is None:
        inputs = np.repeat(problem.parameters[:, None], mesh.size, axis=1)
    if mesh.cells is None:
        raster = Raster.round_a_curve(mesh.points)
    else:
        raster = Raster.over_triangles(mesh.points, mesh.cells, PIXELS)

    def train_peer(x, y):
        epochs = 2 if quick else problem.epochs
        return train_masked_fno(x, y, raster, mesh.free, epochs=epochs, centred=problem.centred)

    return score("fno", problem, quick, train_peer, inputs)


def kept_fno(arguments, name, problem):
    """`fno`, which is trained only if the folder of results does not hold it yet."""
    path = arguments.out / "meshes_fno.json"
    kept = json.loads(path.read_text()).get(name, {}) if path.exists() else {}
    if kept.pop("quick", None) == arguments.quick:
        return kept
    report(arguments, "meshes_fno", name, numbers := fno(problem, arguments.quick))
    return numbers


def evaluate(problem, options, quick):
    """Fit, and predict the test functions with their bands. `seconds` counts both."""
    train, test = problem.split(quick)
    mesh, truth = problem.mesh, problem.outputs[test]

    def given(rows):
        arrays = {"inputs": problem.inputs, "parameters": problem.parameters}
        return {name: x if x is None else x[rows] for name, x in arrays.items()}

    start = time.perf_counter()
    posterior = ino.fit(
        outputs=problem.outputs[train], grid=mesh, progress=False, **options, **given(train)
    )
    fitted = time.perf_counter()
    prediction = posterior.predict(**given(test))
    mean, lower, upper = map(np.asarray, (prediction.mean, *prediction.interval(0.9)))
    return {
        "error": relative_error(mean, truth),
        "coverage": ((lower <= truth) & (truth <= upper))[:, mesh.free].mean(),
        "seconds": time.perf_counter() - start,
        "fit_seconds": fitted - start,
        "method": posterior.method,
        "prior": posterior.prior,
        "notes": posterior.notes,
    }


def at_one_size(nodes, options, only_peers, quick):
    """The peak memory is that of the whole process, before kernel ridge regression runs."""
    problem = Problem(*ino.datasets.mesh_poisson(120, nodes), test=20)
    numbers = {"nodes": problem.mesh.size}
    if not only_peers:
        numbers |= evaluate(problem, options, quick) | {"peak_gb": peak_gigabytes()}
    return numbers | ridge(problem, quick)


def scale(arguments, options, benchmark):
    results = []
    for nodes in QUICK_SCALE_NODES if arguments.quick else SCALE_NODES:
        results.append(in_child(arguments, [nodes, options, arguments.only_peers]))
        report(arguments, benchmark, f"scale_{nodes}", results[-1])
    if not arguments.only_peers:
        small, large = results
        ratios = {f"{key}_ratio": large[key] / small[key] for key in ("seconds", "peak_gb")}
        report(arguments, benchmark, "scale", ratios)


def main():
    flags = {
        "--method": {"choices": ["nuts", "laplace", "map"], "help": "by default that of fit"},
        "--only-peers": {"action": "store_true", "help": "train the peers, and fit nothing"},
        **NO_FNO,
    }
    arguments = command_line(__doc__, [*PROBLEMS, "scale"], flags)
    if arguments.child:
        print(to_json(at_one_size(*json.loads(arguments.child), arguments.quick)))
        return
    options = {"method": arguments.method} if arguments.method else {}
    benchmark = "meshes_" + ("peers" if arguments.only_peers else arguments.method or "default")
    for name in arguments.cases:
        if name == "scale":
            scale(arguments, options, benchmark)
            continue
        try:
            problem = PROBLEMS[name](arguments.data)
        except FileNotFoundError as error:
            print(f"{name}: skipped, as {error}")
            continue
        numbers = {} if arguments.only_peers else evaluate(problem, options, arguments.quick)
        numbers |= ridge(problem, arguments.quick)
        if not arguments.no_fno:
            numbers |= kept_fno(arguments, name, problem)
        report(arguments, benchmark, name, numbers)


if __name__ == "__main__":
    main()
