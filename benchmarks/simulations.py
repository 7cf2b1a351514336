"""The accuracy benchmark's simulated data. `python simulations.py NAME FILE` writes one set.

The runner calls this script with the package at `commit_of(NAME)`, so all meet the same data.
"""

import os
import sys
from pathlib import Path

import numpy as np
from scipy.integrate import solve_ivp

import numpyro_ino as ino
from numpyro_ino import datasets

# The commit that first had each simulator.
FIRST, LATER = "52280b6", dict.fromkeys(["shallow_water", "buckley_leverett"], "9fdd263")


def commit_of(name):
    return LATER.get(name, FIRST)


def three_scalars():
    """A pulse of some height, place and width, as the heat equation leaves behind."""
    grid = ino.Grid(65, length=1.0, boundary="open", points="both")
    scalars = np.random.default_rng(0).uniform([1, 0.35, 0.1], [2, 0.65, 0.2], (300, 3))
    height, place, width = scalars.T[..., None]
    outputs = height * np.exp(-0.5 * ((grid.coordinates[0] - place) / width) ** 2)
    return {"params": scalars, "y": outputs} | domain_arrays(grid)


def varying_viscosity():
    viscosity = np.exp(np.random.default_rng(0).uniform(np.log(0.01), np.log(0.05), 300))
    return pairs(*datasets.burgers(points=64, viscosity=viscosity)) | {"params": viscosity[:, None]}


def burgers_with_offsets():
    """Burgers, with a random offset of 0.3 of the outputs' spread added to each output."""
    x, y, grid = datasets.burgers(500, points=64)
    return pairs(x, y + 0.3 * y.std() * np.random.default_rng(1).normal(size=(len(y), 1)), grid)


def pendulum(count=500, points=64, duration=10.0):
    """The angle of a damped pendulum that starts from rest, under a random force."""
    rng, waves = np.random.default_rng(0), np.arange(1, 9)[:, None]
    amplitudes, phases = 0.5 * rng.normal(size=(8, count)) / waves, rng.uniform(0, 7, (8, count))

    def force(t):
        return np.sum(amplitudes * np.sin(np.pi * waves * t / duration + phases), 0)

    def motion(t, state):
        angle, speed = np.split(state, 2)
        return np.concatenate([speed, force(t) - 0.2 * speed - 2 * np.sin(angle)])

    grid = ino.Grid(points, duration, boundary="open", points="both")
    (times,) = grid.coordinates
    states = solve_ivp(
        motion, (0, duration), np.zeros(2 * count), t_eval=times, rtol=1e-9, atol=1e-9
    )
    return pairs(np.transpose([force(t) for t in times]), states.y[:count], grid)


def pairs(inputs, outputs, domain):
    return {"x": inputs, "y": outputs} | domain_arrays(domain)


def domain_arrays(domain):
    """The arguments that build this `Grid` or `Mesh` again."""
    if isinstance(domain, ino.Mesh):
        return {"points": domain.points, "cells": domain.cells, "fixed": ~domain.free}
    return {name: getattr(domain, name) for name in ("length", "origin", "boundary", "points")}


SIMULATIONS = {
    "kdv": lambda: pairs(*datasets.kdv(time=0.1)),
    "kuramoto": lambda: pairs(*datasets.kuramoto_sivashinsky()),
    "reaction": lambda: pairs(*datasets.reaction_diffusion()),
    "shallow_water": lambda: pairs(*datasets.shallow_water()),
    "buckley_leverett": lambda: pairs(*datasets.buckley_leverett()),
    "navier_stokes_32": lambda: pairs(*datasets.navier_stokes(points=32)),
    "navier_stokes_64": lambda: pairs(*datasets.navier_stokes(350, 64)),
    "poisson_1d": lambda: pairs(*datasets.poisson()),
    "poisson_2d": lambda: pairs(*datasets.poisson(points=(17, 17))),
    "heat": lambda: pairs(*datasets.heat()),
    "three_scalars": three_scalars,
    "varying_viscosity": varying_viscosity,
    "burgers_with_offsets": burgers_with_offsets,
    "pendulum": pendulum,
    "mesh_reaction": lambda: pairs(*datasets.mesh_reaction_diffusion()),
    "mesh_poisson_5000": lambda: pairs(*datasets.mesh_poisson(120, 5_000)),
    "mesh_poisson_50000": lambda: pairs(*datasets.mesh_poisson(120, 50_000)),
}

if __name__ == "__main__":
    name, path = sys.argv[1], Path(sys.argv[2])
    path.parent.mkdir(parents=True, exist_ok=True)
    # Two rows may ask for the same set at once, and neither must see half a file.
    unfinished = path.with_suffix(f".{os.getpid()}.npz")
    np.savez(unfinished, **SIMULATIONS[name]())
    unfinished.replace(path)
