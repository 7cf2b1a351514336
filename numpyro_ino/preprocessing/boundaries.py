"""Correcting a domain whose boundary the outputs plainly contradict."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from numpyro_ino.domains.axis import Axis
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.domains.mesh.cells import outer_facets
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.preprocessing.gaps import interpolate_gaps

# A jump at the seam is plain when it is this many times the largest step elsewhere.
_PLAIN_JUMP = 3
# A wall plainly varies when it has this share of the outputs' spread; twice it, if extrapolated.
_PLAIN_VARIATION = 0.15
# A mesh's boundary node is fixed if so many runs agree on it. But if under this share of such nodes
# lie on the boundary, they are a region that no run has reached yet.
_FEWEST_TO_FIX, _FIXED_SHARE = 10, 0.9

Say = Callable[[str], None]


def as_the_data_show(domain: Domain, outputs: np.ndarray, say: Say) -> Domain:
    """`domain`, with the boundary that the `outputs` have. They are NaN at gaps.

    It finds a repeated end point and a mesh's fixed boundary. It opens a periodic axis at whose
    seam they jump, and frees a wall or fixed nodes at which they vary. `say` notes each change.
    """
    observed = np.isfinite(outputs)
    values = interpolate_gaps(np.nan_to_num(outputs), observed, domain)
    every = tuple(range(domain.ndim + 1))
    size = np.abs(values - values.mean(0)).max(every)
    values = (values - values.mean(every)) / np.where(size > 0, size, np.inf)
    if isinstance(domain, Mesh):
        if domain.fixed.any():
            return _without_varying_nodes(domain, values, say)
        return _with_fixed_boundary(domain, outputs, say)
    axes = []
    for k, axis in enumerate(as_grid(domain).axes):
        given, lines = (
            np.moveaxis(x, k + 1, 1).reshape(len(x), axis.size, -1) for x in (outputs, values)
        )
        if axis.size >= 4 and axis.boundary == "periodic":
            axis = _with_seam(axis, given, lines, k, say)
        elif axis.size >= 4 and axis.boundary == "dirichlet" and _walls_vary(axis, lines):
            say(f'Axis {k} is taken as "open": the outputs on its walls vary between runs.')
            axis = replace(axis, boundary="open")
        axes.append(axis)
    return Grid.from_axes(axes)


def _with_seam(axis: Axis, given: np.ndarray, lines: np.ndarray, k: int, say: Say) -> Axis:
    """The periodic axis `k` as it fits outputs `(n, axis.size, lines)`: `given`, and scaled."""
    first, second, before, last = (given[:, at] for at in (0, 1, -2, -1))
    jump, *ends = (np.abs(x) for x in (last - first, second - first, last - before))
    seen = np.isfinite(jump + sum(ends))
    repeats = seen.any() and jump[seen].max() < 1e-4 * min(step[seen].max() for step in ends)
    if repeats and axis.points != "both":
        length, origin = axis.length - axis.spacing, float(axis.coordinates[0])
        say(f"Axis {k} is taken to have the period {length:g}: its last point repeats the first.")
        return replace(axis, length=length, origin=origin, points="both")
    steps = np.median(np.linalg.norm(np.roll(lines, -1, 1) - lines, axis=2), axis=0)
    if steps[-1] > _PLAIN_JUMP * steps[:-1].max() + 1e-9:
        say(f'Axis {k} is taken as "open", not periodic: the outputs jump at its seam.')
        return replace(axis, boundary="open")
    return axis


def _walls_vary(axis: Axis, lines: np.ndarray) -> bool:
    ends = [lines, lines[:, ::-1]][: 1 if axis.points == "left" else 2]
    beyond = 0.5 * (axis.points == "center")
    walls = [end[:, 0] + beyond * (end[:, 0] - end[:, 1]) for end in ends]
    limit = _PLAIN_VARIATION * (2 if beyond else 1)
    return bool(max(wall.var(0).mean() for wall in walls) > limit**2 * lines.var(0).mean())


def _without_varying_nodes(mesh: Mesh, values: np.ndarray, say: Say) -> Mesh:
    spread = values.var(0).mean(-1)
    if not (varying := mesh.fixed & (spread > _PLAIN_VARIATION**2 * spread.mean())).any():
        return mesh
    say(f"{varying.sum()} fixed nodes have outputs that vary between runs, and are taken as free.")
    return Mesh.from_geometry(mesh.geometry, mesh.fixed & ~varying, mesh.eigenpair_count)


def _with_fixed_boundary(mesh: Mesh, values: np.ndarray, say: Say) -> Mesh:
    if mesh.cells is None:
        return mesh
    often = np.isfinite(values).sum(0) >= _FEWEST_TO_FIX
    constant = (often & (np.fmax.reduce(values) == np.fmin.reduce(values))).all(-1)
    fixed = constant & np.isin(np.arange(mesh.size), outer_facets(mesh.cells))
    if not fixed.any() or fixed.sum() < _FIXED_SHARE * constant.sum() or constant.all():
        return mesh
    say(f"{fixed.sum()} boundary nodes have the same outputs in every run, and are taken as fixed.")
    return Mesh.from_geometry(mesh.geometry, fixed, mesh.eigenpair_count)
