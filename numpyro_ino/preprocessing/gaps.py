"""Filling gaps in functions with the values of least curvature."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from numpyro_ino.domains.base import Domain

# The mean function has a shape of its own if it varies this many times more than chance would.
_PLAIN_SHAPE = 4
_ROUNDS = 3


def has_mean_shape(functions: np.ndarray | None) -> bool:
    """Whether the mean of `functions`, `(n, ..., channels)`, plainly varies with position."""
    if functions is None:
        return False
    flat = functions.reshape(len(functions), -1, functions.shape[-1])
    shapes = flat - flat.mean(1, keepdims=True)
    return bool(np.any(len(flat) * shapes.mean(0).var(0) > _PLAIN_SHAPE * shapes.var(0).mean(0)))


def completed(values: np.ndarray, observed: np.ndarray, grid: Domain) -> np.ndarray:
    """As `interpolate_gaps`; but where the mean has a shape, of the deviations from it."""
    if grid.is_causal and grid.ndim == 1:  # a gap may be long, and no curve is to be thrown across
        return bridged(np.where(observed, values, np.nan))
    filled = interpolate_gaps(values, observed, grid)
    if observed.all() or not has_mean_shape(filled):
        return filled
    # The mean of the observed values would be rough, as each point has other functions. From the
    # filled ones, a round gives each point its own shape in proportion to the runs that show it.
    for _ in range(_ROUNDS):
        mean = filled.mean(0, keepdims=True)
        deviations = interpolate_gaps((values - mean) * observed, observed, grid)
        filled = np.where(observed, values, mean + deviations)
    return filled


def bridged(signals: np.ndarray) -> np.ndarray:
    """`signals` `(n, m, channels)` with straight lines across their NaN, and level ends."""
    gaps, times = np.isnan(signals), np.arange(signals.shape[1])
    filled = np.where(gaps, np.nanmean(signals, (0, 1)), signals)
    for run, channel in np.argwhere(gaps.any(1) & ~gaps.all(1)):
        seen = ~gaps[run, :, channel]
        filled[run, :, channel] = np.interp(times, times[seen], signals[run, seen, channel])
    return filled


def interpolate_gaps(values: np.ndarray, observed: np.ndarray, grid: Domain) -> np.ndarray:
    """Fill what is not `observed`, and is 0, with the values of least squared curvature."""
    if observed.all():
        return values
    if not grid.ndim:
        return np.where(observed, values, values.sum(0) / observed.sum(0))
    energy = regular_energy(grid)
    filled, seen = (x.reshape(len(x), grid.size, -1) for x in (values.copy(), observed))
    centre = filled.sum((0, 1)) / seen.sum((0, 1))
    for i, channel in np.argwhere(~seen.all(1)):
        known, function = seen[i, :, channel], filled[i, :, channel]
        pull = energy[~known][:, known] @ (function[known] - centre[channel])
        function[~known] = centre[channel] - spsolve(energy[~known][:, ~known].tocsc(), pull)
    # What a Dirichlet wall holds is known from the functions in which it was observed.
    walls = (grid.noise_factor == 0)[..., None] & observed.any(0) & ~observed
    return np.where(
        walls, values.sum(0) / np.maximum(observed.sum(0), 1), filled.reshape(values.shape)
    )


def refilling_error(filled: np.ndarray, gaps: np.ndarray, grid: Domain) -> np.ndarray:
    """How `filled` functions change in their shared `gaps` if those are filled from further out.

    That exceeds the error of the first filling. `gaps` is `(1, *grid.shape, channels)`.
    """
    neighbours = (grid.bending_energy() < 0) @ gaps.reshape(grid.size, -1)
    known = ~(gaps | neighbours.reshape(gaps.shape)) | grid.fixed[..., None]
    known = np.broadcast_to(
        np.where(known.any(tuple(range(grid.ndim + 1))), known, ~gaps), filled.shape
    )
    return (interpolate_gaps(filled * known, known, grid) - filled) * gaps


def regular_energy(grid: Domain) -> sparse.csr_array:
    """The bending energy, with enough on its diagonal to fill a part that has no value at all."""
    return sparse.csr_array(grid.bending_energy() + 1e-10 * sparse.eye_array(grid.size))
