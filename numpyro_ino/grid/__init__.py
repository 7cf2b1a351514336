"""Where functions live: coordinates, the torus behind them, and transforms on both."""

from numpyro_ino.grid.grid import Grid
from numpyro_ino.grid.torus import Torus

__all__ = ["Grid", "Torus"]
