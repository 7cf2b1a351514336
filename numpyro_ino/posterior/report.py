"""A posterior for ArviZ, in version 0.23 and 1 alike."""

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray
from tqdm import tqdm
from xarray.backends import BackendArray
from xarray.core import indexing

from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.inference.draws import Draws, datasets
from numpyro_ino.inference.validation import Validation, held_out
from numpyro_ino.labels import Labels
from numpyro_ino.precision import in_float64
from numpyro_ino.preprocessing.units import Units

if TYPE_CHECKING:
    import pandas

_QUIET_SECONDS = 20


def inference_data(draws: Draws, ensemble: Ensemble, units: Units, site: str) -> Any:
    """The groups that ArviZ reads, with the outputs under the name `site`."""
    import arviz

    domain = units.domain
    chains, length = draws.shape
    densities = _LeaveOneOut(ensemble, units, draws.shape)
    functions = {"function": np.arange(densities.shape[-1])}
    groups: dict[str, Any] = datasets(draws)
    groups["log_likelihood"] = xarray.Dataset(
        {
            site: xarray.Variable(
                ("chain", "draw", "function"), indexing.LazilyIndexedArray(densities)
            )
        },
        {"chain": np.arange(chains), "draw": np.arange(length)} | functions,
    )
    if len(ensemble.outputs) == 1:  # or else they are latent
        outputs = units.outputs.restore(np.asarray(ensemble.outputs[0]))
        outputs = np.where(ensemble.observed | ~domain.free[..., None], outputs, np.nan)
        coordinates = functions | Labels().on(domain, domain, ensemble.processes.out_channels)
        outputs = outputs.reshape([len(values) for values in coordinates.values()])
        groups["observed_data"] = xarray.Dataset({site: (list(coordinates), outputs)}, coordinates)
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return xarray.DataTree.from_dict(groups)


class _LeaveOneOut(BackendArray):
    """Each function's log density given the others, at every draw, computed when first read."""

    def __init__(self, ensemble: Ensemble, units: Units, draws: tuple[int, int]) -> None:
        self.shape, self.dtype = (*draws, ensemble.outputs.shape[1]), np.dtype(float)
        self._ensemble, self._units = ensemble, units
        self._values: np.ndarray | None = None

    def __getitem__(self, key: Any) -> np.ndarray:
        if self._values is None:
            self._values = self._compute()
        basic = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, basic, self._values.__getitem__)

    def __deepcopy__(self, memo: dict) -> "_LeaveOneOut":
        return self  # copies share the one computation

    @in_float64
    def _compute(self) -> np.ndarray:
        draws = tqdm(
            range(len(self._ensemble)),
            "Leave-one-out densities (posterior.thin(count) has fewer draws)",
            leave=False,
            delay=_QUIET_SECONDS,
            mininterval=1,
        )
        members = (self._ensemble.select(slice(draw, draw + 1)) for draw in draws)
        values = np.array([held_out(member).log_prob for member in members])
        values = np.resize(values, self.shape)  # all draws may be one process
        jacobians = np.log(self._units.outputs.scale) * self._ensemble.observed
        return values - jacobians.reshape(len(jacobians), -1).sum(1)


def relative_error(validation: Validation, units: Units) -> float:
    """The mean of ‖error‖ / ‖output‖ over the functions that are not zero."""
    errors = validation.errors * units.outputs.scale
    outputs = units.outputs.restore(validation.mean) + errors
    top, bottom = (np.nansum(x.reshape(len(x), -1) ** 2, axis=1) for x in (errors, outputs))
    some = bottom > 1e-24 * bottom.max()
    return float(np.sqrt(top[some] / bottom[some]).mean()) if some.any() else 0.0


def summary(idata: Any, chains: bool, extra: dict[str, float]) -> "pandas.DataFrame":
    """The table of the draws, with diagnostics if they are `chains`, and `extra` rows."""
    import arviz
    import pandas

    posterior = idata.posterior
    if posterior.data_vars and posterior.sizes["chain"] * posterior.sizes["draw"] > 1:
        kind: Any = "all" if chains and posterior.sizes["draw"] >= 4 else "stats"
        with np.errstate(all="ignore"):  # a site may be constant
            table = pandas.DataFrame(arviz.summary(idata, kind=kind, round_to="none"))
    else:
        means = {
            f"{name}{list(at) if at else ''}": value
            for name, values in posterior.data_vars.items()
            for at, value in np.ndenumerate(values.values[0, 0])
        }
        table = pandas.DataFrame({"mean": means}, dtype=float)
    for name, value in extra.items():
        table.loc[name, "mean"] = value
    return table
