"""Readers of training data.

`formats` lists the arrays of a file, `layouts` says what their axes mean, `grids` places the
points, and `reader` takes the selection.
"""

from numpyro_ino.io.readers.reader import read

__all__ = ["read"]
