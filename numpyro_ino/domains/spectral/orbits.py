"""The real basis in which a stationary process, averaged over a group, has independent blocks.

A group mixes each Fourier mode with its mirror images and its conjugate, and with no others. Those
form an orbit. Small orbits are put together, so that all blocks have one size.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.domains.axis import along
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.spectral.modes import FourierModes, fourier_modes
from numpyro_ino.domains.symmetry import Element, Group
from numpyro_ino.precision import cache_per_precision


@dataclass(frozen=True, eq=False)
class Orbits:
    """Blocks of real, orthonormal coordinates: the real or imaginary parts of `modes`.

    Attributes:
        index, phase: `(blocks, size)`. A coordinate is the real part of its phase times the
            coefficient of the mode with its index. Padding has the phase 0.
        actions: `(order, blocks, size, size)`, each element's matrix, without its signs.
        in_band: How many of the first blocks lie within the band.
    """

    modes: FourierModes
    index: np.ndarray
    phase: np.ndarray
    actions: np.ndarray
    in_band: int

    def __len__(self) -> int:
        return len(self.index)

    @property
    def size(self) -> int:
        return self.index.shape[1]

    @property
    def padding(self) -> np.ndarray:
        return np.asarray(self.phase == 0)

    @cached_property
    def within_band(self) -> "Orbits":
        return self._select(slice(self.in_band))

    @cached_property
    def beyond_band(self) -> "Orbits":
        return self._select(slice(self.in_band, None))

    def _select(self, blocks: slice) -> "Orbits":
        parts = self.index[blocks], self.phase[blocks], self.actions[:, blocks]
        return Orbits(self.modes, *parts, len(parts[0]))

    @cached_property
    def by_coordinate(self) -> FourierModes:
        """The mode of each coordinate."""
        return self.modes.select(self.index.ravel())

    def analyse(self, values: Array) -> Array:
        """Coordinates `(blocks, size, ...)` of `values` `(*grid.shape, ...)`."""
        coefficients = self.modes.analyse(values)
        phase = self.phase.reshape(self.phase.shape + (1,) * (coefficients.ndim - 1))
        return (coefficients[self.index] * phase).real

    def synthesise(self, coordinates: Array) -> Array:
        """Values `(*grid.shape, ...)` from coordinates `(blocks, size, ...)`."""
        flat = coordinates.reshape(-1, *coordinates.shape[2:])
        weights = self.phase.conj().ravel() / self.by_coordinate.multiplicity
        terms = flat * along(weights, 0, flat.ndim)
        empty = jnp.zeros((len(self.modes), *flat.shape[1:]), terms.dtype)
        return self.modes.synthesise(empty.at[self.index.ravel()].add(terms))

    @cached_property
    def wave_phase(self) -> np.ndarray:
        """As `phase`, for waves on any grid.

        A real coefficient has aliases at both signs of a frequency, and cosine + sine tells those
        apart. On the grid itself the sine vanishes.
        """
        single = self.modes.multiplicity[self.index] == 1
        return np.asarray(self.phase * np.where(single, 1 - 1j, 1))

    def covariances(self, parts: Array, weights: Any) -> Array:
        """The covariance of Σ weight·g u_g with another process, from that of each u_g.

        Args:
            parts: `(blocks·size, parts, order, ...)`, those by mode, as `by_coordinate.blocks`
                gives them.
            weights: `(order,)`.

        Returns:
            `(blocks, size, size, ...)`.
        """
        rest, mixing = parts.shape[3:], self._mixing[..., : parts.shape[1], :] * weights
        mixing = mixing.reshape(self.index.size, self.size, -1).astype(parts.dtype)
        products = mixing @ parts.reshape(self.index.size, -1, math.prod(rest))
        return products.reshape(len(self), self.size, self.size, *rest).swapaxes(1, 2)

    @cached_property
    def _mixing(self) -> np.ndarray:
        """`(blocks, column, row, part, element)`."""
        same = self.index[:, :, None] == self.index[:, None]
        factors = self.phase[:, :, None] * self.wave_phase[:, None].conj() * same
        factors /= self.modes.multiplicity[self.index][:, None]
        return np.einsum("goac,pocb->obapg", self.actions, [factors.real, -factors.imag])


def orbits_of(grid: Grid, group: Group, band: tuple[int, ...] | None = None) -> Orbits:
    """Those of a grid. An orbit lies within the `band` if any of its modes does."""
    return _orbits(grid, group.elements, band)


@cache_per_precision
def _orbits(grid: Grid, elements: tuple[Element, ...], band: tuple[int, ...] | None) -> Orbits:
    modes = fourier_modes(grid)
    moves = [_moved(modes, element) for element in elements]
    leader = np.min([source for source, _, _ in moves], axis=0)
    read = np.isin(leader, leader if band is None else leader[modes.within(band)])
    coordinates: dict[int, list[tuple[int, complex]]] = {}
    for mode, (orbit, count) in enumerate(zip(leader, modes.multiplicity, strict=True)):
        phases = [1] if count == 1 else [math.sqrt(2), -1j * math.sqrt(2)]
        coordinates.setdefault(orbit, []).extend((mode, phase) for phase in phases)
    size = max(map(len, coordinates.values()))
    inside, outside = (
        _packed([x for orbit, x in coordinates.items() if read[orbit] == wanted], size)
        for wanted in (True, False)
    )
    table = np.array(inside + outside, complex)
    index, phase = table[..., 0].real.astype(int), table[..., 1]

    actions, back = [], (phase.conj() / modes.multiplicity[index])[:, None]
    for source, factor, conjugate in moves:
        taken = np.where(conjugate[index][..., None], back.conj(), back)
        entries = ((phase * factor[index])[..., None] * taken).real
        actions.append(entries * (source[index][..., None] == index[:, None]))
    return Orbits(modes, index, phase, np.array(actions), len(inside))


def _moved(modes: FourierModes, element: Element) -> tuple[np.ndarray, ...]:
    """A moved function's coefficient is a factor times that of a source mode, or its conjugate."""
    grid, shape = modes.grid, modes.grid.torus.shape
    frequency, factor = np.empty_like(modes.frequency), np.ones(len(modes), complex)
    for k, (source, flipped) in enumerate(element.steps(grid.ndim)):
        axis, s = grid.axes[k], modes.frequency[:, k]
        frequency[:, source] = -s if flipped and not axis.walled else s
        if flipped and axis.walled:
            factor *= axis.parity * (-1.0) ** s
        elif flipped:
            factor *= np.exp(-4j * np.pi * s * axis.shift / axis.cells)
    place = np.full(shape, -1)
    place[*(modes.frequency % shape).T] = np.arange(len(modes))
    opposite = frequency * [1 if axis.walled else -1 for axis in grid.axes]
    direct, other = (place[*(s % shape).T] for s in (frequency, opposite))
    return np.where(direct < 0, other, direct), factor, direct < 0


def _packed(orbits: list[list], size: int) -> list[list]:
    """Blocks of `size` coordinates, each of whole orbits and then of padding."""
    full: list[list] = []
    unfinished: list[list] = []
    for orbit in sorted(orbits, key=len, reverse=True):
        room = (k for k, block in enumerate(unfinished) if len(block) + len(orbit) <= size)
        block = orbit if (k := next(room, None)) is None else unfinished.pop(k) + orbit
        (full if len(block) == size else unfinished).append(block)
    return full + [block + [(0, 0)] * (size - len(block)) for block in unfinished]
