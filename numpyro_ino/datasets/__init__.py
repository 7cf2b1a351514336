"""Example data: seeded simulators.

Each returns `(inputs, outputs, grid)`, with float64 NumPy arrays of shape `(n, *grid.shape)`,
and a last axis if there are several channels. Those whose names start with `mesh_` return a `Mesh`
as the grid.
"""

from numpyro_ino.datasets.conservation import buckley_leverett, shallow_water
from numpyro_ino.datasets.flows import navier_stokes
from numpyro_ino.datasets.meshes import mesh_poisson, mesh_reaction_diffusion
from numpyro_ino.datasets.periodic import burgers, kdv, kuramoto_sivashinsky, reaction_diffusion
from numpyro_ino.datasets.shocks import burgers_shocks
from numpyro_ino.datasets.signals import hysteresis
from numpyro_ino.datasets.walled import darcy, heat, poisson

__all__ = [
    "buckley_leverett",
    "burgers",
    "burgers_shocks",
    "darcy",
    "heat",
    "hysteresis",
    "kdv",
    "kuramoto_sivashinsky",
    "mesh_poisson",
    "mesh_reaction_diffusion",
    "navier_stokes",
    "poisson",
    "reaction_diffusion",
    "shallow_water",
]
