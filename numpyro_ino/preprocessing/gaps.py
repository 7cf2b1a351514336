"""Filling gaps in functions, and the points that lie outside the domain altogether."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from numpyro_ino.domains.base import Domain
from numpyro_ino.precision import array_module, is_concrete, to_numpy
from numpyro_ino.pytree import Pytree

# The mean function has a shape of its own if it varies this many times more than chance would.
_PLAIN_SHAPE = 4


class InputGaps(Pytree):
    """How to complete input functions. The training ones and new ones are treated alike.

    Attributes:
        typical: The mean training input, `(1, *domain.shape, channels)`.
        inside: False at the nodes that lie outside the domain, such as land; None if none does.
    """

    typical: Any
    inside: Any

    @classmethod
    def of(cls, inputs: np.ndarray, inside: np.ndarray | None, grid: Domain) -> "InputGaps":
        """From the training inputs, `(n, *grid.shape, channels)` with NaN for each gap."""
        _check_some_values(np.isfinite(inputs).any(0, keepdims=True))
        return cls(_observed_mean(inputs, np.isfinite(inputs), grid), inside)

    def fill(self, inputs: Any, trained: Domain, domain: Domain) -> tuple[Any, int]:
        """Complete `inputs` on `domain`, given that these arrays are on `trained`.

        Outside the domain an input is the typical one. In a gap, its deviation from that is
        interpolated; or if it is traced, taken to be 0.

        Returns:
            The inputs, and the number of gaps that were filled.
        """
        if self.inside is None and is_concrete(inputs) and not np.isnan(inputs).any():
            return inputs, 0
        typical, inside = to_numpy(trained.interpolate(self.typical, domain)), np.array(True)
        if self.inside is not None:
            inside = mask_on(self.inside, trained, domain)[..., None]
        inputs = array_module(inputs, typical, inside).where(inside, inputs, typical)
        if not is_concrete(inputs):
            return jnp.where(jnp.isnan(inputs), typical, inputs), 0
        if not (gaps := np.isnan(inputs)).any():
            return inputs, 0
        _check_some_values(known := ~gaps & inside)
        deviations = interpolate_gaps(np.where(known, inputs - typical, 0), known, domain)
        return np.where(gaps, typical + deviations, inputs), int(gaps.sum())


def mask_on(mask: Any, domain: Domain, target: Domain) -> Any:
    """A mask of `domain.shape`, at the nodes of `target`."""
    return to_numpy(domain.interpolate(mask[None, ..., None] * 1.0, target))[0, ..., 0] > 0.5


def _check_some_values(known: np.ndarray) -> None:
    if not (some := known.reshape(len(known), -1, known.shape[-1]).any(1)).all():
        function, channel = np.argwhere(~some)[0]
        raise ValueError(
            f"Channel {channel} of input {function} is NaN throughout. Inputs must be complete "
            "enough to interpolate their gaps: drop that function."
        )


def has_mean_shape(functions: np.ndarray | None) -> bool:
    """Whether the mean of `functions`, `(n, ..., channels)`, plainly varies with position."""
    if functions is None:
        return False
    flat = functions.reshape(len(functions), -1, functions.shape[-1])
    shapes = flat - flat.mean(1, keepdims=True)
    return bool(np.any(len(flat) * shapes.mean(0).var(0) > _PLAIN_SHAPE * shapes.var(0).mean(0)))


def complete_outputs(values: np.ndarray, observed: np.ndarray, grid: Domain) -> np.ndarray:
    """As `interpolate_gaps`; but where the mean has a shape, of the deviations from it."""
    filled = interpolate_gaps(values, observed, grid)
    if observed.all() or not has_mean_shape(filled):
        return filled
    mean = _observed_mean(values, observed, grid)
    for _ in range(3):  # a mean over different functions at each point is rough, and this mends it
        deviations = interpolate_gaps((values - mean) * observed, observed, grid)
        filled = np.where(observed, values, mean + deviations)
        mean = filled.mean(0, keepdims=True)
    return filled


def _observed_mean(values: np.ndarray, observed: np.ndarray, grid: Domain) -> np.ndarray:
    counts = observed.sum(0, keepdims=True)
    totals = np.where(observed, values, 0).sum(0, keepdims=True)
    return interpolate_gaps(totals / np.maximum(counts, 1), counts > 0, grid)


def interpolate_gaps(values: np.ndarray, observed: np.ndarray, grid: Domain) -> np.ndarray:
    """Fill what is not `observed`, and is 0, with the values of least squared curvature."""
    if observed.all():
        return values
    if not grid.ndim:
        return np.where(observed, values, values.sum(0) / observed.sum(0))
    energy = (grid.bending_energy() + 1e-10 * sparse.eye_array(grid.size)).tocsr()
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
