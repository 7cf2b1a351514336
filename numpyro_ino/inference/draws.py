"""Draws of the hyperparameters, with the sampler's statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xarray
from numpyro.infer import MCMC

from numpyro_ino.inference.params import FREE_SUFFIX
from numpyro_ino.priors.hyperpriors import ANGLE_SUFFIX

_ARVIZ_NAMES = {
    "accept_prob": "acceptance_rate",
    "adapt_state.step_size": "step_size",
    "diverging": "diverging",
    "energy": "energy",
    "num_steps": "n_steps",
}


def is_auxiliary(site: str) -> bool:
    """Whether a site only serves to make another: an angle of a bounded prior, or a free param."""
    return site.endswith((ANGLE_SUFFIX, FREE_SUFFIX))


@dataclass(frozen=True)
class Draws:
    """Every array starts with the axes `shape`, which are (chain, draw).

    Attributes:
        dims: The names of a site's further axes, where they have any.
        coords: For an axis that has labels, their type and their values.
    """

    shape: tuple[int, int]
    samples: dict[str, np.ndarray]
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    dims: dict[str, list[str]] = field(default_factory=dict)
    coords: dict[str, tuple] = field(default_factory=dict)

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
    def from_samples(cls, samples: Mapping[str, Any]) -> "Draws":
        arrays = {name: np.asarray(values) for name, values in samples.items()}
        counts = {values.shape[:1] for values in arrays.values()}
        if len(counts) > 1 or counts & {(), (0,)}:
            raise ValueError(
                "Every entry of samples needs a first axis of draws, of one length, but their "
                f"shapes are { {name: x.shape for name, x in arrays.items()} }. For a single "
                "draw, pass value[None]."
            )
        return cls.single_chain(arrays, {})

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

    def shown(self) -> "Draws":
        """Without the auxiliary sites, whose values mean nothing on their own."""
        return replace(self, samples={k: x for k, x in self.samples.items() if not is_auxiliary(k)})

    def select(self, index: np.ndarray) -> "Draws":
        """Some of the flat draws, as one chain."""
        at = np.unravel_index(index, self.shape)
        samples, stats = (
            {k: x[at][None] for k, x in group.items()} for group in (self.samples, self.stats)
        )
        return replace(self, shape=(1, len(index)), samples=samples, stats=stats)

    def named(
        self,
        dims: Mapping[str, Sequence[str]],
        coords: Mapping[str, Any],
        observed: Mapping[str, tuple[int, ...]],
    ) -> "Draws":
        """With these names of axes, and labels. `observed` gives the shapes of further sites."""
        shapes = {name: x.shape[2:] for name, x in self.samples.items()} | dict(observed)
        labels = {dim: _as_labels(values) for dim, values in coords.items()}
        sizes = {dim: len(values) for dim, (_, values) in labels.items()}
        for name, axes in dims.items():
            if name not in shapes:
                raise ValueError(f"dims names the site {name!r}, but the sites are {list(shapes)}.")
            if isinstance(axes, str) or len(set(axes)) != len(shapes[name]):
                raise ValueError(
                    f"Site {name!r} has shape {shapes[name]}, so its dims must be a list of "
                    f"{len(shapes[name])} different names, not {axes!r}."
                )
            for dim, size in zip(axes, shapes[name], strict=True):
                if sizes.setdefault(dim, size) != size:
                    raise ValueError(
                        f"The dimension {dim!r} has length {size} in site {name!r}, but "
                        f"{sizes[dim]} in coords or in another site. Rename it, or correct coords."
                    )
        return replace(self, dims={name: list(axes) for name, axes in dims.items()}, coords=labels)

    def with_more_labels(self, dim: str | None, labels: Any) -> "Draws":
        """With these further labels along the runs' dimension `dim`. Either may be None."""
        if dim is None or labels is None or any(dim in axes for axes in self.dims.values()):
            return self
        dtype, added = _as_labels(labels)
        before, values = self.coords.get(dim, (dtype, ()))
        return (
            replace(self, coords=self.coords | {dim: (dtype, values + added)})
            if before == dtype
            else self
        )

    def labels(self, dim: Any, size: int) -> np.ndarray:
        """Those along an axis of this length; by default 0, 1, 2…"""
        dtype, values = self.coords.get(dim, ("", ()))
        return np.array(values, dtype) if len(values) == size else np.arange(size)


def _as_labels(values: Any) -> tuple[str, tuple]:
    """The type of some labels, and their values as numbers or text, which a file can hold."""
    values = np.asarray(values)
    if values.dtype.kind in "iufMm":
        numbers = values.astype(np.int64) if values.dtype.kind in "Mm" else values
        return values.dtype.str, tuple(numbers.tolist())
    return "O", tuple(map(str, values))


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
        return result.assign_coords({dim: draws.labels(dim, size) for dim, size in sizes.items()})

    groups = {"posterior": dataset(draws.samples)}
    return groups | ({"sample_stats": dataset(draws.stats)} if draws.stats else {})
