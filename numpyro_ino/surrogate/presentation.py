"""The draws of a standardised operator, as `fit` shows them."""

from dataclasses import replace

import numpy as np

from numpyro_ino.inference.draws import is_auxiliary
from numpyro_ino.posterior.composing import Standardisation
from numpyro_ino.posterior.posterior import Posterior

# The axes of the built-in priors' vector sites. Any other has one value for each axis of a grid.
_DIMS = {"weights": ["input_channel"], "slope": ["input_function", "channel"], "noise": ["channel"]}
_DIMS |= {"gains": ["radius"], "narrow_gains": ["narrow"]}
_DIMS |= {name: ["parameter"] for name in ("exponents", "relevance", "linear_relevance")}
_DIMS |= {"channel_relevance": ["channel", "parameter"]}
_DIMS |= {name: ["input_channel"] for name in ("hidden_weights", "slow_weights")}


def in_user_units(posterior: Posterior, units: Standardisation, built_in: bool) -> Posterior:
    """With the noise and any slope in the data's units, named axes, and no auxiliary site."""
    scaling, data = units.scaling, units.given
    scale = np.broadcast_to(scaling.outputs.scale, data.values.shape)[0]

    def converted(name: str, values: np.ndarray) -> np.ndarray:
        if name == "noise":
            typical = _typical(scale[data.grid.free]).squeeze()
            by_channel = "channel_relevance" in posterior.samples and not data.grid.ndim
            return values * typical if by_channel else np.multiply.outer(values, typical)
        if name == "slope" and built_in and scaling.inputs is not None:
            factor = _typical(scale) / scaling.inputs.scale.reshape(-1, 1)
            return values * (factor if factor.size > 1 else factor.item())
        return values

    draws, prior = posterior.draws.shown(), posterior.prior_draws
    samples = {name: converted(name, x) for name, x in draws.samples.items()}
    vectors = (k for k, x in samples.items() if x.ndim > 2 and (built_in or k == "noise"))
    dims = {k: _DIMS.get(k, ["input_axis" if k.startswith("input_") else "axis"]) for k in vectors}
    if prior is not None:
        values = {
            k: converted(k, x)
            for k, x in zip(prior.names, prior.values, strict=True)
            if not is_auxiliary(k)
        }
        prior = replace(prior, names=tuple(values), values=tuple(values.values()))
    return replace(
        posterior, draws=replace(draws, samples=samples, dims=draws.dims | dims), prior_draws=prior
    )


def _typical(scale: np.ndarray) -> np.ndarray:
    """The root mean square for each channel."""
    return np.sqrt(np.mean(scale.reshape(-1, scale.shape[-1]) ** 2, 0))
