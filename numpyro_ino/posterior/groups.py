"""A posterior as ArviZ's groups, in version 0.23 and 1 alike."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray
from xarray.backends import BackendArray
from xarray.core import indexing

from numpyro_ino.inference.draws import Draws, datasets
from numpyro_ino.inference.prior import PriorDraws
from numpyro_ino.memory import kept_bytes, memory_limit
from numpyro_ino.posterior.predictive_checks import PredictiveChecks
from numpyro_ino.solvers import Dense

# A file holds the log likelihood unasked if that takes at most this work: some seconds.
_SAVED_WORK = 2e11


class Groups:
    """Builds the groups, with the outputs under the name `site`. Large ones are computed lazily."""

    def __init__(
        self, draws: Draws, checks: PredictiveChecks, site: str, prior: PriorDraws | None
    ) -> None:
        self._draws, self._checks, self._site, self._prior = draws, checks, site, prior
        ensemble, labels, domain = checks.ensemble, checks.units.names.outputs, checks.units.domain
        self._latent = len(ensemble.outputs) > 1
        run = labels.run or "function"
        self._coordinates = {run: draws.labels(run, ensemble.outputs.shape[1])}
        self._coordinates |= labels.on(domain, domain, ensemble.processes.out_channels)
        self._shape = tuple(map(len, self._coordinates.values()))

    def inference_data(self) -> Any:
        """Every group that applies, as the container that the installed ArviZ reads."""
        import arviz

        checks, old = self._checks, arviz.__version__.startswith("0.")
        groups: dict[str, Any] = datasets(self._draws) | {"log_likelihood": self._log_likelihood()}
        if self._prior is not None:
            prior = self._prior.draws(self._draws)
            groups["prior"] = datasets(prior)["posterior"]
        if not self._latent:
            groups["observed_data"] = self._functions(lambda: checks.observed, (), old).load()
            if self._fits(self._draws):
                replicates = partial(getattr, checks, "replicates")
                groups["posterior_predictive"] = self._functions(replicates, self._draws.shape, old)
        if self._prior is not None and not self._latent and self._fits(prior) and self._can_sample:
            before = PredictiveChecks(
                self._prior.ensemble(checks.ensemble), checks.units, len(prior)
            )
            samples = partial(getattr, before, "prior_samples")
            groups["prior_predictive"] = self._functions(samples, prior.shape, old)
        return arviz.InferenceData(**groups) if old else xarray.DataTree.from_dict(groups)

    def to_save(self, log_likelihood: bool | None) -> dict[str, xarray.Dataset]:
        """What a file holds beside the draws, for those who open it with ArviZ alone."""
        ensemble = self._checks.ensemble
        if log_likelihood is None:
            quick = len(ensemble) * ensemble.abstract_process.cost.work < _SAVED_WORK
            log_likelihood = len(self._draws) > 1 and (quick or self._checks.has_left_one_out)
        groups = {"log_likelihood": self._log_likelihood()} if log_likelihood else {}
        if not self._latent:
            groups["observed_data"] = self._functions(lambda: self._checks.observed, (), False)
        return groups

    def pit(self) -> xarray.DataArray:
        """`PredictiveChecks.pit`, with the outputs' dimensions."""
        values = self._checks.pit.reshape(self._shape)
        return xarray.DataArray(values, self._coordinates, list(self._coordinates), self._site)

    @property
    def _can_sample(self) -> bool:
        """An approximate solver samples from the whole covariance matrix."""
        process = self._checks.ensemble.abstract_process
        whole = Dense().cost(process.covariance, process.noise_structure).density_bytes
        return process.solver.exact or whole < memory_limit() / 2

    def _fits(self, draws: Draws) -> bool:
        return 8 * len(draws) * math.prod(self._shape) <= kept_bytes()

    def _log_likelihood(self) -> xarray.Dataset:
        values = partial(getattr, self._checks, "log_likelihood")
        return self._dataset({self._site: (values, 1)}, self._draws.shape)

    def _functions(self, values: Callable, draws: tuple, averages: bool) -> xarray.Dataset:
        """ArviZ 0.23's `loo_pit` takes one value for each function, which `averages` provides."""
        variables = {self._site: (values, len(self._shape))}
        if averages and len(self._shape) > 1:
            variables[f"{self._site}_average"] = partial(_averages, values, self._shape), 1
        return self._dataset(variables, draws)

    def _dataset(self, variables: dict[str, tuple[Callable, int]], draws: tuple) -> xarray.Dataset:
        """Each variable has the axes `draws`, and this many of the outputs'."""
        coordinates = dict(zip(("chain", "draw"), map(np.arange, draws), strict=False))
        coordinates |= self._coordinates
        found, used = {}, 0
        for name, (values, axes) in variables.items():
            lazy = indexing.LazilyIndexedArray(_Lazy(values, (*draws, *self._shape[:axes])))
            found[name] = xarray.Variable(list(coordinates)[: lazy.ndim], lazy)
            used = max(used, lazy.ndim)
        return xarray.Dataset(found, dict(list(coordinates.items())[:used]))


def _averages(values: Callable, shape: tuple[int, ...]) -> np.ndarray:
    """Each function's mean over its observed values."""
    rows = values().reshape(-1, math.prod(shape[1:]))
    with np.errstate(invalid="ignore"):
        return np.nansum(rows, 1) / np.isfinite(rows).sum(1)


class _Lazy(BackendArray):
    """An array of this `shape`, which `values()` gives when it is read."""

    def __init__(self, values: Callable[[], np.ndarray], shape: tuple[int, ...]) -> None:
        self._values, self.shape, self.dtype = values, shape, np.dtype(float)

    def __getitem__(self, key: Any) -> np.ndarray:
        values, basic = self._values().reshape(self.shape), indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, basic, values.__getitem__)

    def __deepcopy__(self, memo: dict) -> "_Lazy":
        return self  # copies share the one computation
