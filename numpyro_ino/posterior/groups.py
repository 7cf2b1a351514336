"""A posterior as ArviZ's groups, in version 0.23 and 1 alike."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import xarray
from xarray.backends import BackendArray
from xarray.core import indexing

from numpyro_ino.inference.draws import Draws, datasets
from numpyro_ino.inference.observed import ObservedSite
from numpyro_ino.inference.prior import PriorDraws
from numpyro_ino.memory import TooLargeError, kept_bytes, memory_limit
from numpyro_ino.posterior.predictive_checks import PredictiveChecks
from numpyro_ino.solvers import Dense

# A file holds the log likelihood unasked if that takes at most this work: some seconds.
_SAVED_WORK = 2e11


class Groups:
    """Builds the groups, with the outputs under the name `site`. Large ones are computed lazily.

    Args:
        observed: If the outputs are latent, the sites whose data take their place; else None.
    """

    def __init__(
        self,
        draws: Draws,
        checks: PredictiveChecks,
        site: str,
        prior: PriorDraws | None,
        observed: tuple[ObservedSite, ...] | None,
    ) -> None:
        self._draws, self._checks, self._site, self._prior = draws.shown(), checks, site, prior
        ensemble, labels, domain = (
            checks.ensemble,
            checks.layout.names.outputs,
            checks.layout.domain,
        )
        self._sites = observed
        run = labels.run or "function"
        axes = {run: draws.labels(run, ensemble.outputs.shape[1])}
        axes |= labels.in_grid_order().axes(domain, checks.layout.out_channels)
        taken = site, "chain", "draw"  # such as a site "y" on a grid of x and y
        self._coordinates: dict[str, Any] = {
            f"{k}_dim" if k in taken else k: x for k, x in axes.items()
        }
        # netCDF has no time zones.
        zoned: dict[str, Any] = {
            k: x for k, x in self._coordinates.items() if getattr(x, "tz", None)
        }
        self._coordinates |= {k: x.tz_convert(None) for k, x in zoned.items()}
        self._shape = tuple(map(len, self._coordinates.values()))

    def inference_data(self) -> Any:
        """Every group that applies, as the container that the installed ArviZ reads."""
        groups = datasets(self._draws)
        prior = None if self._prior is None else self._prior.draws(self._draws).shown()
        if prior is not None:
            groups["prior"] = datasets(prior)["posterior"]
        if self._sites is not None:
            return _container(groups | self._of_sites())
        groups |= {
            "log_likelihood": self._log_likelihood(),
            "observed_data": self._observed().load(),
        }
        if self._fits(self._draws):
            groups["posterior_predictive"] = self._replicates()
        if self._prior and prior and self._fits(prior) and self._can_sample:
            samples = cache(partial(self._checks.prior_samples, self._prior, len(prior)))
            groups["prior_predictive"] = self._dataset(samples, prior.shape, self._shape)
        return _container(groups)

    def for_pit(self) -> Any:
        """What ArviZ's `loo_pit` reads: each value has its function's log likelihood."""
        if not self._fits(self._draws):
            raise TooLargeError(
                "A replicate at each draw would take too much memory. Use posterior.thin(100), or "
                "posterior.loo_pit(), which needs no replicates."
            )
        replicates = self._replicates()
        return _container(
            {
                "posterior": datasets(self._draws)["posterior"],
                "observed_data": self._observed().load(),
                "posterior_predictive": replicates,
                "log_likelihood": self._log_likelihood().broadcast_like(replicates),
            }
        )

    def to_save(self, log_likelihood: bool | None) -> dict[str, xarray.Dataset]:
        """What a file holds beside the draws, for those who open it with ArviZ alone."""
        if self._sites is not None:
            wanted = ["observed_data", *["log_likelihood"] * (log_likelihood is not False)]
            return {name: x for name, x in self._of_sites().items() if name in wanted}
        if log_likelihood is None:
            log_likelihood = len(self._draws) > 1 and self._checks.work < _SAVED_WORK
        groups = {"log_likelihood": self._log_likelihood()} if log_likelihood else {}
        return groups | {"observed_data": self._observed()}

    def pit(self) -> xarray.DataArray:
        """`PredictiveChecks.pit`, with the outputs' dimensions."""
        values = self._checks.pit.reshape(self._shape)
        return xarray.DataArray(values, self._coordinates, list(self._coordinates), self._site)

    def _of_sites(self) -> dict[str, xarray.Dataset]:
        """The groups that hold the observed sites of a latent operator's model."""
        groups: dict[str, dict] = {}
        for site in self._sites or ():
            arrays = {
                "observed_data": site.values,
                "log_likelihood": site.log_likelihood,
                "posterior_predictive": site.replicates,
                "prior_predictive": site.prior_replicates,
            }
            for group, values in arrays.items():
                if values is not None:
                    groups.setdefault(group, {})[site.name] = self._labelled(site, group, values)
        return {name: xarray.Dataset(variables) for name, variables in groups.items()}

    def _labelled(self, site: ObservedSite, group: str, values: np.ndarray) -> xarray.DataArray:
        """Unless they were named, the axes of a site of the outputs' shape are the outputs'."""
        shape, draws = site.values.shape, self._draws
        dims = draws.dims.get(site.name, [f"{site.name}_dim_{k}" for k in range(len(shape))])
        axes = {dim: draws.labels(dim, size) for dim, size in zip(dims, shape, strict=True)}
        if shape == self._shape and site.name not in draws.dims:
            axes = {f"{k}_dim" if k == site.name else k: x for k, x in self._coordinates.items()}
        if group != "observed_data":
            chains = (1, len(values)) if group == "prior_predictive" else draws.shape
            values = values.reshape(*chains, *values.shape[1:])
            axes = {"chain": np.arange(chains[0]), "draw": np.arange(chains[1])} | axes
        axes = dict(list(axes.items())[: values.ndim])
        return xarray.DataArray(values, axes, list(axes))

    @property
    def _can_sample(self) -> bool:
        """An approximate solver samples from the whole covariance matrix."""
        process = self._checks.ensemble.abstract_process
        whole = Dense().cost(process.covariance, process.noise_structure).density_bytes
        return process.solver.name not in ("inducing", "recurrent") or whole < memory_limit() / 2

    def _fits(self, draws: Draws) -> bool:
        return 8 * len(draws) * math.prod(self._shape) <= kept_bytes()

    def _log_likelihood(self) -> xarray.Dataset:
        values = partial(getattr, self._checks, "log_likelihood")
        return self._dataset(values, self._draws.shape, self._shape[:1])

    def _observed(self) -> xarray.Dataset:
        return self._dataset(partial(getattr, self._checks, "observed"), (), self._shape)

    def _replicates(self) -> xarray.Dataset:
        values = partial(getattr, self._checks, "replicates")
        return self._dataset(values, self._draws.shape, self._shape)

    def _dataset(self, values: Callable, draws: tuple, shape: tuple) -> xarray.Dataset:
        """The site's `values()`. Their axes are `draws`, and then the outputs' first `shape`."""
        coordinates = dict(zip(("chain", "draw"), map(np.arange, draws), strict=False))
        coordinates |= list(self._coordinates.items())[: len(shape)]
        lazy = indexing.LazilyIndexedArray(_Lazy(values, (*draws, *shape)))
        return xarray.Dataset({self._site: xarray.Variable(list(coordinates), lazy)}, coordinates)


def _container(groups: dict[str, Any]) -> Any:
    import arviz

    old = arviz.__version__.startswith("0.")
    return arviz.InferenceData(**groups) if old else xarray.DataTree.from_dict(groups)


class _Lazy(BackendArray):
    """An array of this `shape`, which `values()` gives when it is read."""

    def __init__(self, values: Callable[[], np.ndarray], shape: tuple[int, ...]) -> None:
        self._values, self.shape, self.dtype = values, shape, np.dtype(float)

    def __getitem__(self, key: Any) -> np.ndarray:
        values, basic = self._values().reshape(self.shape), indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, basic, values.__getitem__)

    def __deepcopy__(self, memo: dict) -> "_Lazy":
        return self  # copies share the one computation
