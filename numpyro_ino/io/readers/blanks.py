"""Find functions that an HDF5 file has space for, but that were never written.

Their entries hold the fill value, usually zero, and nothing else in the file marks them.
"""

import warnings
from collections.abc import Sequence

import numpy as np

from numpyro_ino.io.readers.fields import FUNCTION, TIME, Field, extent, has_time, take


def check_blanks(
    side: str, fields: Sequence[Field], values: np.ndarray, time: int, points: Sequence[range]
) -> None:
    """Refuse blank functions at the end of a file, as an interrupted job leaves them.

    Blank outputs elsewhere get a warning. Blank inputs elsewhere are ordinary.

    Args:
        side: `"inputs"` or `"outputs"`.
        values: What was read of `fields` at `time` and `points`, `(n, *shape, channels)`.
    """
    array, held = fields[0].array, extent(fields, FUNCTION)
    chunks = zip(fields[0].roles, array.chunks, strict=False)
    if array.blank is None or all(size == 1 for role, size in chunks if role in (FUNCTION, TIME)):
        return
    empty = (values == array.blank).reshape(len(values), -1).all(axis=1)
    # Space is set aside at the first write, so an array that is blank throughout was written so.
    if not empty.any() or (empty.all() and not has_time(fields)):
        return
    problem = (
        f"In {array.path}, the {side} of {empty.sum()} functions, from number {empty.argmax()}, "
        f"are {array.blank:g} everywhere, as HDF5 gives for rows that were never written."
    )
    if empty[-1] and (take(fields, range(held - 1, held), [time], points) == array.blank).all():
        raise ValueError(
            f"{problem} The file looks incomplete: lower `count`, or choose earlier `times`. "
            "If those values are real, save the arrays with numpy.savez."
        )
    if side == "outputs":
        warnings.warn(f"{problem} Drop those functions, unless the values are real.", stacklevel=3)
