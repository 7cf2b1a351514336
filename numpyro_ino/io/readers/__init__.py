"""Readers of training data.

`formats` opens a file, and `missing` finds the entries that hold no data. `layouts` and `netcdf`
say what each axis counts, as `fields`. `grids` places the points, and `reader` takes the selection.
"""
