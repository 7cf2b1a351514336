"""What the arrays of a file mean.

A layout is a function of a `DataFile` and a `Request`. It returns the file's `Contents`, or None
if the file is not of its kind. To add one, write it and list it here.
"""

from numpyro_ino.io.readers.arrays import DataFile
from numpyro_ino.io.readers.fields import Contents, Request
from numpyro_ino.io.readers.layouts import netcdf, pairs, pdebench, well

# The first that knows the file reads it.
LAYOUTS = (netcdf.variables, well.fields, pdebench.runs, pdebench.compressible_flow, pairs.pair)


def find_contents(file: DataFile, request: Request) -> Contents:
    if request.function_axis is not None and file.format != "netcdf":
        raise ValueError(
            f"`function_axis` names a netCDF dimension, and {file.path} has none. Leave it out: "
            "the first axis of each array counts the functions."
        )
    contents = next(filter(None, (layout(file, request) for layout in LAYOUTS)), None)
    if contents is None:
        raise ValueError(
            f"{file.path} has no known layout. {file.summary()} "
            "Name the arrays with `inputs=` and `outputs=`."
        )
    if request.ndim not in (None, len(contents.axes)):
        raise ValueError(
            f"`ndim` is {request.ndim}, but the grid of {file.path} has {len(contents.axes)} axes. "
            "Leave `ndim` out."
        )
    return contents
