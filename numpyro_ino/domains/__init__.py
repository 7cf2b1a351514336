"""Where functions live. Only `spectral/`, and the code that uses it, knows of a torus."""

from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.mesh.mesh import Mesh

__all__ = ["Domain", "Grid", "Mesh"]
