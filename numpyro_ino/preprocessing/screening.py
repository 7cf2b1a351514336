"""A first look at the outputs: their bandwidth, and whether they suit the grid."""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.checks import warn
from numpyro_ino.compiling import jit
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.domains.mesh.cells import outer_facets
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.domains.spectral.modes import fourier_modes
from numpyro_ino.linalg.matrices import squared

# A jump at the seam is plain when it is this many times the largest step elsewhere.
_PLAIN_JUMP = 3
# A wall plainly varies when it has this share of the outputs' spread; twice it, if extrapolated.
_PLAIN_VARIATION = 0.15
# A mesh's boundary node is fixed if so many runs agree on it. But if under this share of such nodes
# lie on the boundary, they are a region that no run has reached yet.
_FEWEST_TO_FIX, _FIXED_SHARE = 10, 0.9


def as_the_data_show(
    domain: Domain, values: np.ndarray, observed: np.ndarray, say: Callable[[str], None]
) -> Domain:
    """`domain`, with any repeated end point or fixed boundary that the user did not declare."""
    values = np.where(observed, values, np.nan)
    if isinstance(domain, Mesh):
        return _with_fixed_boundary(domain, values, say)
    return _with_seams(as_grid(domain), values)


def _with_fixed_boundary(mesh: Mesh, values: np.ndarray, say: Callable[[str], None]) -> Mesh:
    if mesh.cells is None or mesh.fixed.any():
        return mesh
    often = np.isfinite(values).sum(0) >= _FEWEST_TO_FIX
    constant = (often & (np.fmax.reduce(values) == np.fmin.reduce(values))).all(-1)
    fixed = constant & np.isin(np.arange(mesh.size), outer_facets(mesh.cells))
    if not fixed.any() or fixed.sum() < _FIXED_SHARE * constant.sum() or constant.all():
        return mesh
    say(f"{fixed.sum()} boundary nodes have the same outputs in every run, and are taken as fixed.")
    return Mesh.from_geometry(mesh.geometry, fixed, mesh.eigenpair_count)


def _with_seams(grid: Grid, values: np.ndarray) -> Grid:
    """The grid, corrected where the data's last point repeats the first on a periodic axis."""
    axes = list(grid.axes)
    for k, axis in enumerate(grid.axes):
        if axis.boundary != "periodic" or axis.points == "both" or axis.size < 4:
            continue
        first, second, before, last = (values.take(at, k + 1) for at in (0, 1, -2, -1))
        jump, *steps = (np.abs(x) for x in (last - first, second - first, last - before))
        seen = np.isfinite(jump + sum(steps))
        if seen.any() and jump[seen].max() < 1e-4 * min(step[seen].max() for step in steps):
            length, origin = axis.length - axis.spacing, float(axis.coordinates[0])
            axes[k] = replace(axis, length=length, origin=origin, points="both")
            warn(
                f"On periodic axis {k} the outputs' last point repeats the first, so the period is "
                f'taken to be {length:g}. Say so with points="both" in the grid.'
            )
    return Grid.from_axes(axes)


def warn_of_contradictions(values: np.ndarray, grid: Domain) -> None:
    """Warn if periodic outputs jump at the seam, or Dirichlet walls vary between functions."""
    size = np.abs(values - values.mean(0)).max(tuple(range(grid.ndim + 1)))
    values = (values - values.mean(tuple(range(grid.ndim + 1)))) / np.where(size > 0, size, np.inf)
    if isinstance(grid, Mesh):
        spread = values.var(0)
        if grid.fixed.any() and spread[grid.fixed].mean() > _PLAIN_VARIATION**2 * spread.mean():
            warn(
                "The outputs at the mesh's fixed nodes vary between functions, and will be "
                "predicted as their mean. If they are meant to vary, do not fix those nodes."
            )
        return
    for k, axis in enumerate(as_grid(grid).axes):
        lines = np.moveaxis(values, k + 1, 1).reshape(len(values), axis.size, -1)
        if axis.size < 4:
            continue
        if axis.boundary == "periodic":
            steps = np.median(np.linalg.norm(np.roll(lines, -1, 1) - lines, axis=2), axis=0)
            if steps[-1] > _PLAIN_JUMP * steps[:-1].max() + 1e-9:
                warn(
                    f"Axis {k} is periodic, but the outputs jump at the seam between its last "
                    'point and its first. Give the grid boundary="open", or the condition that '
                    "the outputs meet."
                )
        elif axis.boundary == "dirichlet":
            ends = [lines, lines[:, ::-1]][: 1 if axis.points == "left" else 2]
            beyond = 0.5 * (axis.points == "center")
            walls = [end[:, 0] + beyond * (end[:, 0] - end[:, 1]) for end in ends]
            share = np.sqrt(max(wall.var(0).mean() for wall in walls) / lines.var(0).mean())
            if share > _PLAIN_VARIATION * (2 if beyond else 1):
                warn(
                    f"Axis {k} has Dirichlet walls, but the outputs on a wall vary between "
                    f"functions, by {share:.0%} of their spread. They will be predicted as their "
                    'mean. If they are meant to vary, give the grid boundary="open".'
                )


def bandwidth(
    outputs: np.ndarray, grid: Grid, share: float, noise_floor: float
) -> tuple[int, ...] | None:
    """The highest frequency on each axis, short of those that hold `share` of the energy.

    It is None if that is all of them, or if the standardised `outputs` end in white noise above
    `noise_floor`, of which the highest frequencies say most.
    """
    modes = fourier_modes(grid)
    power = np.asarray(_power_by_mode(outputs, grid))
    frequency = np.abs(modes.frequency)
    height = (frequency / np.maximum(frequency.max(0), 1)).max(1)
    top, below = power[height > 0.75], power[(height > 0.5) & (height <= 0.75)]
    if top.size and below.size and max(below.mean() / 2, noise_floor**2) < top.mean():
        return None
    band = []
    for along in frequency.T:
        above = np.cumsum(np.bincount(along, power * modes.multiplicity)[::-1])[::-1]
        band.append(max(int(np.sum(above > share * above[0] / grid.ndim)) - 1, 4))
    return None if modes.within(tuple(band)).all() else tuple(band)


@jit(static_argnums=1)
def _power_by_mode(outputs: Array, grid: Grid) -> Array:
    return squared(fourier_modes(grid).analyse(jnp.moveaxis(outputs, 0, -2))).mean((1, 2))
