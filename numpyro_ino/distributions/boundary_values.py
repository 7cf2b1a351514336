"""Refusing outputs that contradict their domain's boundary, where a band would have no width."""

from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy import special
from scipy.sparse.linalg import norm

from numpyro_ino.distributions.process import Process
from numpyro_ino.domains.base import Domain
from numpyro_ino.precision import is_concrete

# A miss below this share of the outputs' size may be a simulator's own error.
_NEGLIGIBLE = 0.01
# A miss is plain if it is this many times the noise, and noise alone gives it with this chance.
_TIMES_NOISE, _CHANCE = 3, 1e-7


def check_boundary_values(process: Process, outputs: ArrayLike) -> None:
    """Raise ValueError if the `outputs` `(..., n, *shape, channels)` plainly miss the boundary.

    No solver reads the nodes that are not free: they equal `loc`, or repeat another node. Measured
    values there may miss by the noise. That is the model's, or the data's roughness if it is more.
    Nothing is checked if the outputs or `loc` are traced.
    """
    domain = process.domain
    if domain.free.all() or not is_concrete((outputs, process.loc, process.observed)):
        return
    residuals = np.asarray(outputs) - np.asarray(process.loc)
    if process.observed is not None:
        residuals = np.where(np.asarray(process.observed), residuals, np.nan)
    noise = np.asarray(process.noise if is_concrete(process.noise) else 0.0)
    noise = np.broadcast_to(noise.max(tuple(range(noise.ndim - 1))), residuals.shape[-1:])
    by_channel = np.moveaxis(residuals.reshape(-1, domain.size, len(noise)), -1, 0)
    for channel, values in enumerate(by_channel):
        if found := _worst_miss(np.ma.masked_invalid(values), noise[channel], domain):
            raise _contradiction(domain, *found, f" in channel {channel}" * (len(noise) > 1))


def _worst_miss(
    values: np.ma.MaskedArray, noise: float, domain: Domain
) -> tuple[int, float] | None:
    """A node at which `values` `(n, size)` plainly miss, and the root mean square of its misses."""
    nodes = np.flatnonzero(~domain.free)
    sources = _sources(domain)[nodes]
    misses = values[:, nodes] - np.ma.where(sources < 0, 0, values[:, sources])
    sizes = np.sqrt((misses**2).mean(0).filled(0))
    size = float(np.sqrt(np.ma.filled((values**2).mean(), 0)))
    least = max(_NEGLIGIBLE * size, _TIMES_NOISE * noise)
    if sizes.max() <= least:
        return None
    roughness, count = _roughness(values.filled(np.nan), domain)
    # Neighbours' curvatures overlap, and a median wastes some: about one value in four counts.
    luck = np.sqrt(special.fdtri(np.maximum(misses.count(0), 1), max(count / 4, 1), 1 - _CHANCE))
    plain = sizes > np.maximum(least, np.maximum(luck, _TIMES_NOISE) * max(noise, roughness))
    worst = np.argmax(sizes * plain)
    return (nodes[worst], sizes[worst]) if plain.any() else None


def _roughness(values: np.ndarray, domain: Domain) -> tuple[float, int]:
    """The most white noise that `values` `(n, size)` could hold, and from how many curvatures."""
    bending = domain.bending_energy()[np.flatnonzero(domain.free)]
    with np.errstate(invalid="ignore"):  # at a node without neighbours
        bends = np.abs(bending @ values.T).T / norm(bending, axis=1)
    bends = bends[np.isfinite(bends)]
    return (np.median(bends) / special.ndtri(0.75) if bends.size else np.inf), bends.size


@lru_cache(maxsize=16)
def _sources(domain: Domain) -> np.ndarray:
    """For each node, the free one whose value it takes; or -1 if it is fixed."""
    with jax.ensure_compile_time_eval():
        numbers = 1 + np.flatnonzero(domain.free)[None, :, None]
        return np.asarray(domain.spread(jnp.asarray(numbers))).ravel() - 1


def _contradiction(domain: Domain, node: int, size: float, where: str) -> ValueError:
    index = tuple(map(int, np.unravel_index(node, domain.shape)))
    if domain.fixed[index]:
        return ValueError(
            f"{domain} fixes the outputs at the point {index} to loc, with no uncertainty, but "
            f"they differ from it by {size:.3g}{where}, which noise does not explain. Subtract the "
            "boundary's values from the outputs, or pass them in loc. If they are unknown, use "
            'boundary="open", or a mesh that does not fix those nodes.'
        )
    return ValueError(
        f"On {domain} the point {index} repeats the first one of its periodic axis, but the "
        f"outputs there differ by {size:.3g}{where}, which noise does not explain. Use "
        'points="left" if the axis stops short of its far end, or else boundary="open".'
    )
