"""`fit` with its defaults on 100 pairs, beside a Fourier neural operator trained on the same."""

import json
import time
from dataclasses import dataclass, replace

import numpy as np
from common import NO_FNO, band_scores, command_line, load, relative_error, report
from fno import train_fno

import numpyro_ino as ino

TRAIN, TEST = 100, 200
NOISE = 0.05
# Each equation's symmetries. Only the FNO is told them.
BURGERS = (ino.Symmetry(flip=0, inputs=-1, outputs=-1),)
SQUARE = ino.Symmetry(flip=0), ino.Symmetry(swap=(0, 1))
VORTICITY = tuple(replace(each, inputs=-1, outputs=-1) for each in SQUARE)


@dataclass
class Problem:
    """The first `TRAIN` pairs are for training, and the last `test` for testing.

    Attributes:
        seen: The outputs as they are observed, if not exactly.
        other: The test inputs and outputs on another grid, and that grid.
        symmetries: Those with which a second FNO is trained.
    """

    inputs: np.ndarray | None
    outputs: np.ndarray
    grid: ino.Grid
    test: int = TEST
    seen: np.ndarray | None = None
    parameters: np.ndarray | None = None
    other: tuple | None = None
    fno: bool = True
    symmetries: tuple = ()


def on_circle(folder, name):
    x, y = load(folder, name)
    grid = ino.Grid(x.shape[1], length=1.0)
    return Problem(x, y if y.ndim == 2 else y[:, -1], grid, symmetries=BURGERS)


def noisy(problem):
    noise = np.random.default_rng(1).normal(size=problem.outputs.shape)
    seen = problem.outputs + NOISE * problem.outputs[:TRAIN].std() * noise
    return replace(problem, seen=seen, fno=False)


def darcy(folder):
    coarse, fine = (ino.Grid((m, m), length=1.0, boundary="dirichlet") for m in (16, 32))
    other = *load(folder, "darcy_32"), fine
    return Problem(*load(folder, "darcy_16"), coarse, 50, other=other, symmetries=SQUARE)


def reaction():
    symmetries = ino.Symmetry(flip=0), ino.Symmetry(inputs=-1, outputs=-1)
    return Problem(*ino.datasets.reaction_diffusion(), symmetries=symmetries)


def coarsened(folder):
    x, y = load(folder, "burgers_smooth")
    other = x[-TEST:], y[-TEST:], ino.Grid(128, length=1.0)
    return Problem(x[:, ::2], y[:, ::2], ino.Grid(64, length=1.0), other=other, fno=False)


def with_gaps(folder):
    problem = on_circle(folder, "burgers_smooth")
    lost = np.random.default_rng(1).random(problem.outputs.shape) < 0.1
    lost[TRAIN:] = False
    return replace(problem, seen=np.where(lost, np.nan, problem.outputs), fno=False)


def heat(boundary):
    x, y, grid = ino.datasets.heat()
    return Problem(x, y, ino.Grid.from_coordinates(*grid.coordinates, boundary=boundary), fno=False)


def three_scalars():
    """A pulse of some height, place and width, as the heat equation leaves behind."""
    grid = ino.Grid(65, length=1.0, boundary="open", points="both")
    scalars = np.random.default_rng(0).uniform([1, 0.35, 0.1], [2, 0.65, 0.2], (TRAIN + TEST, 3))
    height, place, width = scalars.T[..., None]
    outputs = height * np.exp(-0.5 * ((grid.coordinates[0] - place) / width) ** 2)
    return Problem(None, outputs, grid, parameters=scalars, fno=False)


def viscous(told):
    viscosity = np.exp(np.random.default_rng(0).uniform(np.log(0.01), np.log(0.05), TRAIN + TEST))
    problem = Problem(*ino.datasets.burgers(points=64, viscosity=viscosity), fno=False)
    return replace(problem, parameters=viscosity[:, None] if told else None)


CLEAN = {
    "burgers_16": lambda folder: on_circle(folder, "burgers_16"),
    "burgers_smooth": lambda folder: on_circle(folder, "burgers_smooth"),
    "burgers_shocks": lambda folder: on_circle(folder, "burgers_shocks"),
    "kdv": lambda _: Problem(*ino.datasets.kdv(time=0.1)),
    "kuramoto": lambda _: Problem(*ino.datasets.kuramoto_sivashinsky(), symmetries=BURGERS),
}
PROBLEMS = {
    **CLEAN,
    **{f"{name}+noise": lambda at, make=make: noisy(make(at)) for name, make in CLEAN.items()},
    "darcy_16": darcy,
    "navier_stokes": lambda _: Problem(
        *ino.datasets.navier_stokes(points=32), symmetries=VORTICITY
    ),
    "reaction": lambda _: reaction(),
    "poisson_1d": lambda _: Problem(*ino.datasets.poisson(), fno=False),
    "poisson_2d": lambda _: Problem(*ino.datasets.poisson(points=(17, 17)), fno=False),
    "heat_open": lambda _: heat("open"),
    "heat_periodic": lambda _: heat("periodic"),
    "burgers_64_to_128": coarsened,
    "burgers_gaps": with_gaps,
    "three_scalars": lambda _: three_scalars(),
    "viscosity_given": lambda _: viscous(True),
    "viscosity_hidden": lambda _: viscous(False),
}


def peers(problem, quick):
    """The errors of the FNO, and of one that is trained with the symmetries."""
    train, test, numbers = slice(20 if quick else TRAIN), slice(-problem.test, None), {}
    for name, symmetries in {"fno": (), "augmented_fno": problem.symmetries}.items():
        if name == "fno" or symmetries:
            options = {
                "epochs": 5 if quick else 500,
                "symmetries": symmetries,
                "grid": problem.grid,
            }
            predict, seconds = train_fno(problem.inputs[train], problem.outputs[train], **options)
            error = relative_error(predict(problem.inputs[test]), problem.outputs[test])
            numbers |= {f"{name}_error": error, f"{name}_seconds": seconds}
            if problem.other:
                inputs, outputs, _ = problem.other
                numbers[f"{name}_other_grid_error"] = relative_error(predict(inputs), outputs)
    return numbers


def kept_peers(arguments, name, problem):
    """`peers`, which are trained only if the folder of results does not hold them yet."""
    path = arguments.out / "fno.json"
    kept = json.loads(path.read_text()).get(name, {}) if path.exists() else {}
    if kept.pop("quick", None) == arguments.quick:
        return kept
    report(arguments, "fno", name, numbers := peers(problem, arguments.quick))
    return numbers


def evaluate(problem, options, quick):
    train, test = slice(20 if quick else TRAIN), slice(-problem.test, None)
    seen = problem.outputs if problem.seen is None else problem.seen
    grid, truth = problem.grid, problem.outputs[test]

    def given(rows):
        arrays = {"inputs": problem.inputs, "parameters": problem.parameters}
        return {name: x if x is None else x[rows] for name, x in arrays.items()}

    start = time.perf_counter()
    posterior = ino.fit(outputs=seen[train], grid=grid, progress=False, **options, **given(train))
    numbers = {"method": posterior.method, "seconds": time.perf_counter() - start}
    prediction = posterior.predict(**given(test))
    numbers |= {"prior": posterior.prior, "error": relative_error(prediction.mean, truth)}
    numbers |= band_scores(prediction, seen[test], truth)
    if (true_noise := np.nanstd(seen - problem.outputs)) > 0:
        numbers["noise_over_true"] = posterior.samples["noise"].mean() / true_noise
    if not grid.free.all():
        walls = np.asarray(prediction.mean - truth)[:, ~grid.free]
        numbers["largest_wall_error"] = np.abs(walls).max()
    if problem.other:
        inputs, outputs, other = problem.other
        elsewhere = posterior.predict(inputs, grid=other)
        numbers["other_grid_error"] = relative_error(elsewhere.mean, outputs)
        numbers["other_grid_coverage"] = band_scores(elsewhere, outputs, outputs)["coverage"]
    if (stats := getattr(posterior.idata, "sample_stats", None)) and "diverging" in stats:
        numbers["divergences"] = int(stats["diverging"].sum())
        numbers["r_hat"] = float(posterior.summary()["r_hat"].max())
    return numbers | {"symmetries": str(posterior.symmetries), "notes": posterior.notes}


def main():
    options = {
        "--method": {"default": "nuts", "choices": ["nuts", "laplace", "map"]},
        "--effort": {"default": "normal", "choices": ["normal", "thorough"]},
        "--only-fno": {"action": "store_true", "help": "train the peers, and fit nothing"},
        **NO_FNO,
    }
    arguments = command_line(__doc__, list(PROBLEMS), options)
    for name in arguments.cases:
        try:
            problem = PROBLEMS[name](arguments.data)
        except FileNotFoundError as error:
            print(f"{name}: skipped, as {error}")
            continue
        numbers = (
            kept_peers(arguments, name, problem) if problem.fno and not arguments.no_fno else {}
        )
        if not arguments.only_fno:
            settings = {"method": arguments.method, "effort": arguments.effort}
            numbers = evaluate(problem, settings, arguments.quick) | numbers
            report(arguments, f"accuracy_{arguments.method}_{arguments.effort}", name, numbers)


if __name__ == "__main__":
    main()
