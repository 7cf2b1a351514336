"""The rows of the accuracy benchmark: each one's data, domain and split."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

import numpyro_ino as ino

FOLDS, NOISE = 5, 0.05
# Each equation's symmetries. Only the augmented FNO is told them.
BURGERS = (ino.Symmetry(flip=0, inputs=-1, outputs=-1),)
REACTION = ino.Symmetry(flip=0), ino.Symmetry(inputs=-1, outputs=-1)
WAVES = (ino.Symmetry(flip=0, inputs=(1, -1), outputs=(1, -1)),)
SQUARE = ino.Symmetry(flip=0), ino.Symmetry(swap=(0, 1))
VORTICITY = tuple(replace(each, inputs=-1, outputs=-1) for each in SQUARE)


@dataclass
class Problem:
    """The runs of one row.

    Attributes:
        splits: The indices of the training and the test runs, for each fit.
        noisy: The outputs as a method sees them, if not exactly. Bands are scored against these.
        order: Each run's time, if they form a record that `fit` cannot find for itself.
        finer: The test inputs and outputs on a finer grid, and that grid.
    """

    inputs: np.ndarray | None
    outputs: np.ndarray
    domain: ino.Grid | ino.Mesh | None
    splits: list[tuple[np.ndarray, np.ndarray]]
    parameters: np.ndarray | None = None
    input_grid: ino.Grid | None = None
    noisy: np.ndarray | None = None
    order: np.ndarray | None = None
    finer: tuple[np.ndarray, np.ndarray, ino.Grid] | None = None

    @property
    def observed(self):
        return self.outputs if self.noisy is None else self.noisy

    def given(self, runs):
        """What `fit` and `predict` are given about some runs, by keyword."""
        arrays = {"inputs": self.inputs, "parameters": self.parameters}
        return {name: x if x is None else x[runs] for name, x in arrays.items()}


@dataclass
class Row:
    """How to build a `Problem` from the arrays of some `.npz` files, which `build` takes in turn.

    Attributes:
        rms: Whether the error is the root mean square, in place of the mean relative error.
        symmetries, fno: The augmented FNO's symmetries, and the options for training either FNO.
    """

    files: tuple[str, ...]
    build: Callable[..., Problem]
    rms: bool = False
    symmetries: tuple[ino.Symmetry, ...] = ()
    fno: dict = field(default_factory=dict)

    def load(self, paths):
        return self.build(*map(read_arrays, paths))


def read_arrays(path):
    with np.load(path) as file:
        return {k: x.astype(float) if k in ("x", "y", "params") else x for k, x in file.items()}


def first_and_last(data, train=100, test=200):
    runs = np.arange(len(data["y"]))
    return [(runs[:train], runs[-test:])]


def folds(data):
    runs = np.arange(len(data["y"]))
    return [(runs[runs % FOLDS != fold], runs[fold::FOLDS]) for fold in range(FOLDS)]


def source_split(data, train=100):
    return [(data["train"][:train], data["test"][:100])]


def simulated(data, train=100, test=200):
    """A set from `simulations.py`, which records its domain."""
    if "cells" in data:
        domain = ino.Mesh(data["points"], data["cells"], fixed=data["fixed"])
    else:
        axes = {name: data[name].tolist() for name in ("length", "origin", "boundary", "points")}
        domain = ino.Grid(data["y"].shape[1 : 1 + len(axes["length"])], **axes)
    splits = first_and_last(data, train, test)
    return Problem(data.get("x"), data["y"], domain, splits, data.get("params"))


def on_circle(data):
    x, y = data["x"], data["y"]
    final = y if y.ndim == 2 else y[:, -1]
    return Problem(x, final, ino.Grid(x.shape[1], length=1.0), first_and_last(data))


def darcy(coarse, fine):
    grid, finer = (ino.Grid((m, m), length=1.0, boundary="dirichlet") for m in (16, 32))
    splits = first_and_last(coarse, test=50)
    return Problem(coarse["x"], coarse["y"], grid, splits, finer=(fine["x"], fine["y"], finer))


def coarsened(data):
    problem = on_circle({name: data[name][:, ::2] for name in "xy"})
    ((_, test),) = problem.splits
    return replace(problem, finer=(data["x"][test], data["y"][test], ino.Grid(128, length=1.0)))


def with_gaps(data):
    problem = on_circle(data)
    ((_, test),) = problem.splits
    lost = np.random.default_rng(1).random(problem.outputs.shape) < 0.1
    lost[test] = False
    return replace(problem, noisy=np.where(lost, np.nan, problem.outputs))


def with_noise(build, data):
    problem = build(data)
    ((train, _),) = problem.splits
    noise = np.random.default_rng(1).normal(size=problem.outputs.shape)
    return replace(problem, noisy=problem.outputs + NOISE * problem.outputs[train].std() * noise)


def wrongly_periodic(data):
    problem = simulated(data)
    grid = ino.Grid.from_coordinates(*problem.domain.coordinates, boundary="periodic")
    return replace(problem, domain=grid)


def without_parameters(data):
    return replace(simulated(data), parameters=None)


def cycle(data, length):
    return Problem(data["x"], data["y"], ino.Grid(data["x"].shape[1], length), folds(data))


def gasoline(data):
    spectrum = ino.Grid(401, 800.0, boundary="open", points="both")
    return Problem(data["x"], data["y"], None, folds(data), input_grid=spectrum)


def sea(data):
    grid = ino.Grid((6, 40), (6.0, 40.0), boundary="open")
    return Problem(data["x"], data["y"], grid, first_and_last(data, 40, 13))


def triangulated(data, train=100, test=200):
    mesh = ino.Mesh(data["points"], data["cells"], fixed="boundary")
    return Problem(data["x"], data["y"], mesh, first_and_last(data, train, test))


def airfoil(data):
    splits = first_and_last(data, 70, 30)
    return Problem(None, data["y"], ino.Mesh(data["points"]), splits, data["params"])


def parameters_to_fields(data):
    mesh = ino.Mesh(data["points"], data["cells"])
    return Problem(None, data["y"], mesh, source_split(data), data["params"])


def parameters_to_scalars(data):
    scalars = data["y"].reshape(len(data["y"]), -1)
    return Problem(None, scalars, None, source_split(data), data["params"])


def open_axis(coordinates):
    first, last = coordinates[[0, -1]].tolist()
    return ino.Grid(len(coordinates), last - first, origin=first, boundary="open", points="both")


def curves_to_curves(data):
    axis, order = open_axis(data["coordinates"]), data.get("order")
    return Problem(data["x"], data["y"], axis, source_split(data), order=order)


def curves_to_scalars(data, train=100):
    axis = open_axis(data["coordinates"])
    return Problem(data["x"], data["y"], None, source_split(data, train), input_grid=axis)


EQUATIONS = {
    "burgers_16": Row(("burgers_16",), on_circle, symmetries=BURGERS),
    "burgers_smooth": Row(("burgers_smooth",), on_circle, symmetries=BURGERS),
    "burgers_shocks": Row(("burgers_shocks",), on_circle, symmetries=BURGERS),
    "kdv": Row(("kdv",), simulated),
    "kuramoto": Row(("kuramoto",), simulated, symmetries=BURGERS),
    "reaction": Row(("reaction",), simulated, symmetries=REACTION),
    "shallow_water": Row(("shallow_water",), simulated, symmetries=WAVES),
    "buckley_leverett": Row(("buckley_leverett",), simulated),
    "darcy_16": Row(("darcy_16", "darcy_32"), darcy, symmetries=SQUARE),
    "navier_stokes_32": Row(("navier_stokes_32",), simulated, symmetries=VORTICITY),
    "navier_stokes_32_from_20": Row(("navier_stokes_32",), partial(simulated, train=20)),
    "navier_stokes_64": Row(
        ("navier_stokes_64",), partial(simulated, train=300, test=50), fno={"epochs": 30}
    ),
}
VARIATIONS = {
    "poisson_1d": Row(("poisson_1d",), simulated),
    "poisson_2d": Row(("poisson_2d",), simulated),
    "heat_open": Row(("heat",), simulated),
    "heat_periodic": Row(("heat",), wrongly_periodic),
    "burgers_64_to_128": Row(("burgers_smooth",), coarsened),
    "burgers_gaps": Row(("burgers_smooth",), with_gaps),
    "three_scalars": Row(("three_scalars",), simulated),
    "viscosity_given": Row(("varying_viscosity",), simulated),
    "viscosity_hidden": Row(("varying_viscosity",), without_parameters),
}
NOISY = {
    f"{name}+noise": Row(EQUATIONS[name].files, partial(with_noise, EQUATIONS[name].build))
    for name in ("burgers_16", "burgers_smooth", "burgers_shocks", "kdv", "kuramoto")
}
MESHES = {
    "mesh_darcy": Row(("mesh_darcy",), triangulated),
    "mesh_reaction": Row(("mesh_reaction",), simulated),
    "holed_poisson": Row(
        ("holed_poisson",),
        partial(triangulated, train=80, test=41),
        fno={"epochs": 100, "centred": True},
    ),
    "airfoil_transonic": Row(("airfoil_transonic",), airfoil, fno={"epochs": 300, "centred": True}),
    "mesh_poisson_5000": Row(("mesh_poisson_5000",), partial(simulated, test=20)),
    "mesh_poisson_50000": Row(("mesh_poisson_50000",), partial(simulated, test=20)),
}
MEASURED = {
    "weather": Row(("weather",), partial(cycle, length=365.0), rms=True),
    "gait": Row(("gait",), partial(cycle, length=1.0), rms=True),
    "gasoline": Row(("gasoline",), gasoline, rms=True),
    "sea_temperature": Row(("sea_temperature",), sea, rms=True),
    "burgers_with_offsets": Row(("burgers_with_offsets",), partial(simulated, test=400), rms=True),
    "pendulum": Row(("pendulum",), partial(simulated, test=400), rms=True),
}
PUBLISHED = {
    "elastic_block": Row(("elastic_block",), parameters_to_fields),
    "backstep_flow": Row(("backstep_flow",), parameters_to_fields),
    "flyer_plate": Row(("flyer_plate",), parameters_to_scalars),
    "antiderivative": Row(("antiderivative",), curves_to_curves),
    "adelaide_demand": Row(("adelaide_demand",), curves_to_curves),
    "tecator": Row(("tecator",), curves_to_scalars),
    "tecator_172": Row(("tecator",), partial(curves_to_scalars, train=172), rms=True),
}
ROWS = EQUATIONS | VARIATIONS | NOISY | MESHES | MEASURED | PUBLISHED

# The rows that have 100 training runs.
_OTHER_SIZES = {
    "navier_stokes_32_from_20",
    "navier_stokes_64",
    "holed_poisson",
    "airfoil_transonic",
}
_OTHER_SIZES |= {"weather", "gait", "gasoline", "sea_temperature", "tecator_172"}
HUNDRED = [name for name in ROWS if name not in _OTHER_SIZES]

# The longest come first, so that two cores finish together.
DAILY = [
    "darcy_16",
    "burgers_shocks",
    "kdv",
    "gait",
    "viscosity_given",
    "airfoil_transonic",
    "backstep_flow",
    "flyer_plate",
    "sea_temperature",
    "tecator",
    "burgers_16",
    "poisson_1d",
]
