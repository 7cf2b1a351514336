"""The NumPyro model of some `TrainingData` under a prior."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Unpack

import jax
import numpy as np
import numpyro
from numpyro import handlers

from numpyro_ino.distributions import InfiniteNO
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.kernels.twins import Fixed
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.priors.setting import Options

# The name under which ArviZ finds the outputs.
SITE = "outputs"

Prior = Callable[..., InfiniteNO]


def model(
    prior: Prior,
    data: TrainingData,
    fixed: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Callable[[], None]:
    """A model of no arguments, in which the outputs of `data` follow a `prior`.

    It is a `jax.tree_util.Partial`, so `infer` compiles once for all data of the same shapes.

    Args:
        prior: One of these priors, or a function with the same arguments.
        fixed: Values at which to hold some latent sites.
        options: Further keywords of the prior, such as `solver`.

    Examples:
        >>> import numpyro_ino as ino
        >>> data = ino.TrainingData.from_arrays(*ino.datasets.burgers(24, points=16))
        >>> stationary = model(ino.priors.stationary, ino.Standardisation(data).data)
    """
    layout, counted = data.layout, data.counted

    def as_given(values: Any) -> Any:
        return values if values is None or layout.out_channels else values[..., 0]

    settings: dict[str, Any] = {
        "input_grid": InputDomain(layout.read_on, layout.source.crosses),
        "out_channels": layout.out_channels,
        "observed": None if counted.all() else as_given(counted),
        "symmetries": data.symmetries,
    }
    arrays = {
        "parameters": data.parameters,
        "noise": as_given(data.noise),
        "slope_unit": data.slope_unit,
    }
    arrays = {name: x for name, x in arrays.items() if name not in options}
    function = DataModel(prior, data.grid, Fixed(settings | dict(options)))
    held = {name: np.asarray(x, float) for name, x in (fixed or {}).items()}
    return jax.tree_util.Partial(function, data.inputs, as_given(data.values), arrays, held)


@dataclass(frozen=True)
class DataModel:
    """The part of such a model that a compiled program depends on. Its data have been checked."""

    prior: Prior
    grid: Domain
    settings: Fixed

    def __call__(self, inputs: Any, outputs: Any, arrays: dict, fixed: dict) -> None:
        with handlers.condition(data=fixed):
            operator = self.prior(inputs, self.grid, **arrays, **self.settings.value)
        numpyro.sample(SITE, operator, obs=outputs)
