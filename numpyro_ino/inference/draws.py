"""Draws of the hyperparameters, with the sampler's statistics."""

from dataclasses import dataclass, field

import numpy as np
import xarray
from numpyro.infer import MCMC

_ARVIZ_NAMES = {
    "accept_prob": "acceptance_rate",
    "adapt_state.step_size": "step_size",
    "diverging": "diverging",
    "energy": "energy",
    "num_steps": "n_steps",
}


@dataclass(frozen=True)
class Draws:
    """Every array starts with the axes `shape`, which are (chain, draw).

    Attributes:
        dims: The names of a site's further axes, where they have any.
    """

    shape: tuple[int, int]
    samples: dict[str, np.ndarray]
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    dims: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def from_mcmc(cls, mcmc: MCMC) -> "Draws":
        if mcmc.last_state is None:
            raise ValueError("The sampler has no draws yet. Call mcmc.run(key, ...) first.")
        samples = {name: np.asarray(x) for name, x in mcmc.get_samples(True).items()}
        fields = mcmc.get_extra_fields(True)
        stats = {new: np.asarray(fields[old]) for old, new in _ARVIZ_NAMES.items() if old in fields}
        if "potential_energy" in fields:
            stats["lp"] = -np.asarray(fields["potential_energy"])
        chains, draws = next(iter(samples.values())).shape[:2]
        return cls((chains, draws), samples, with_tree_depth(stats))

    @classmethod
    def single_chain(cls, samples: dict[str, np.ndarray], stats: dict[str, np.ndarray]) -> "Draws":
        """From arrays `(draws, ...)`."""
        count = max(map(len, (*samples.values(), *stats.values())), default=1)
        samples, stats = ({k: x[None] for k, x in group.items()} for group in (samples, stats))
        return cls((1, count), samples, stats)

    def __len__(self) -> int:
        return self.shape[0] * self.shape[1]

    def flat(self) -> dict[str, np.ndarray]:
        """The samples as `(draws, ...)`, one chain after another."""
        return {name: x.reshape(len(self), *x.shape[2:]) for name, x in self.samples.items()}

    def select(self, index: np.ndarray) -> "Draws":
        """Some of the flat draws, as one chain."""
        at = np.unravel_index(index, self.shape)
        samples, stats = (
            {k: x[at][None] for k, x in group.items()} for group in (self.samples, self.stats)
        )
        return Draws((1, len(index)), samples, stats, self.dims)


def with_tree_depth(stats: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A sampler's statistics, with the depth of its trees if it counted its steps."""
    if "n_steps" not in stats:
        return stats
    return stats | {"tree_depth": np.log2(np.maximum(stats["n_steps"], 1)).astype(int) + 1}


def datasets(draws: Draws) -> dict[str, xarray.Dataset]:
    """The groups `posterior` and, if there are statistics, `sample_stats`."""

    def dataset(arrays: dict[str, np.ndarray]) -> xarray.Dataset:
        variables = {}
        for name, values in arrays.items():
            default = [f"{name}_dim_{k}" for k in range(values.ndim - 2)]
            variables[name] = ["chain", "draw", *draws.dims.get(name, default)], values
        result = xarray.Dataset(variables)
        sizes = {"chain": draws.shape[0], "draw": draws.shape[1]} | dict(result.sizes)
        return result.assign_coords({name: np.arange(size) for name, size in sizes.items()})

    groups = {"posterior": dataset(draws.samples)}
    return groups | ({"sample_stats": dataset(draws.stats)} if draws.stats else {})
