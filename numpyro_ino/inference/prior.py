"""Draws from the prior, for ArviZ's prior predictive checks."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.inference.draws import Draws

# The fields of a `Process` that hyperparameters can set.
_FIELDS = ("kernel", "loc", "noise", "residual", "slope", "channel_covariance", "units")


@dataclass(frozen=True)
class PriorDraws:
    """Hyperparameters drawn from the prior, for predictive checks.

    Attributes:
        names, values: The sites, and their draws `(draws, ...)`.
        fields: Those of the `Process` that the draws set, each with a first axis of draws.
    """

    names: tuple[str, ...]
    values: tuple[np.ndarray, ...]
    fields: dict[str, Any]

    @classmethod
    def of(cls, samples: dict[str, np.ndarray], ensemble: Ensemble) -> "PriorDraws":
        fields = {name: getattr(ensemble.processes, name) for name in _FIELDS}
        if len(inputs := ensemble.processes.inputs) > 1:
            fields["inputs"] = inputs
        return cls(tuple(samples), tuple(samples.values()), fields)

    def draws(self, posterior: Draws) -> Draws:
        """As one chain, with the `posterior`'s dimensions."""
        chain = Draws.single_chain(dict(zip(self.names, self.values, strict=True)), {})
        return replace(chain, dims=posterior.dims, coords=posterior.coords)

    def ensemble(self, posterior: Ensemble) -> Ensemble:
        """The process at each draw, on the `posterior`'s inputs."""
        return Ensemble(replace(posterior.processes, **self.fields), posterior.outputs[:1])
