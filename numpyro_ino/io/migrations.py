"""Changes of meaning between format versions, which the schema's defaults cannot express."""

from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_ino.distributions.transforms import Transform
from numpyro_ino.labels import Names
from numpyro_ino.preprocessing.units import ModelUnits


def from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """A posterior's fields by their stored names, with today's units.

    Format 1 stores none for a user's own model. It divides an input channel or parameter that was
    constant in training by 1e-9 of its size, so that a later change of float type looks huge.
    Today the divisor is its size.
    """
    units, ensemble = fields["units"], fields["ensemble"]
    if units is None:
        return fields | {"units": ModelUnits.of(ensemble.processes, Names(), Transform())}
    inputs = ensemble.processes.inputs
    constant = np.abs(inputs).max(tuple(range(inputs.ndim - 1))) < 1e-4
    factors, start = np.where(constant, 1e9, 1), 0
    for name in ("inputs", "parameters"):
        if (affine := getattr(units, name)) is not None:
            own = factors[start : (start := start + affine.scale.shape[-1])]
            units = replace(units, **{name: replace(affine, scale=affine.scale * own)})
    processes = replace(ensemble.processes, inputs=inputs / factors)
    return fields | {"units": units, "ensemble": replace(ensemble, processes=processes)}
