"""The labels that xarray and pandas give to data.

One rule holds throughout: where both sides have labels, they are aligned by them, or refused.
"""

from numpyro_ino.labels.axes import axis_positions
from numpyro_ino.labels.dimensions import Labels
from numpyro_ino.labels.names import Names

__all__ = ["Labels", "Names", "axis_positions"]
