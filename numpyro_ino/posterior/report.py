"""The table of a posterior's hyperparameters, and its error on held-out functions."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas


def relative_error(predicted: np.ndarray, outputs: np.ndarray) -> float:
    """The mean of ‖error‖ / ‖output‖ over the functions that are not zero. NaN is left out."""
    parts = outputs - predicted, outputs
    top, bottom = (np.nansum(x.reshape(len(x), -1) ** 2, axis=1) for x in parts)
    some = bottom > 1e-24 * bottom.max()
    return float(np.sqrt(top[some] / bottom[some]).mean()) if some.any() else 0.0


def summary(
    idata: Any, chains: bool, hidden: tuple[str, ...], extra: dict[str, float]
) -> "pandas.DataFrame":
    """The table of the draws, with diagnostics if they are `chains`, and `extra` rows.

    It leaves out the `hidden` sites.
    """
    import arviz
    import pandas

    posterior = idata.posterior
    names = [name for name in posterior.data_vars if name not in hidden]
    if names and posterior.sizes["chain"] * posterior.sizes["draw"] > 1:
        kind: Any = "all" if chains and posterior.sizes["draw"] >= 4 else "stats"
        with np.errstate(all="ignore"):  # a site may be constant
            table = pandas.DataFrame(
                arviz.summary(idata, var_names=names, kind=kind, round_to="none")
            )
    else:
        means = {
            f"{name}{list(at) if at else ''}": value
            for name in names
            for at, value in np.ndenumerate(posterior[name].values[0, 0])
        }
        table = pandas.DataFrame({"mean": means}, dtype=float)
    for name, value in extra.items():
        table.loc[name, "mean"] = value
    return table
