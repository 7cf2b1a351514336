"""A posterior's parts as JSON and named arrays, and back.

The JSON names each part's fields. It holds no code: only the classes listed here are ever built.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from numpyro_ino import kernels
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.process import Process
from numpyro_ino.grid import Grid
from numpyro_ino.grid.axis import Axis
from numpyro_ino.inference.calibration import Calibration
from numpyro_ino.inference.units import Affine, Units
from numpyro_ino.kernels.base import Chain, Sum
from numpyro_ino.solvers import SOLVERS

# These names, and those of the classes' fields, are the file format. To change one, raise
# `storage.FORMAT_VERSION` and migrate older descriptions as they are read.
_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(getattr(kernels, name) for name in kernels.__all__),
        *SOLVERS.values(),
        *(Affine, Axis, Calibration, Chain, Ensemble, Process, Sum, Units),
    )
    if kind not in (kernels.Kernel, kernels.Activation, kernels.KernelIntegral)
}


def encode(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """Describe `value` in JSON. Its arrays go into `arrays`, under names that start with `name`."""
    if isinstance(value, np.ndarray | jax.Array):
        arrays[name] = np.asarray(value)
        return {"array": name}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Grid):
        return {"grid": encode(value.axes, name, arrays)}
    if isinstance(value, tuple | list):
        return [encode(entry, f"{name}.{k}", arrays) for k, entry in enumerate(value)]
    if isinstance(value, dict):
        return {"items": {k: encode(entry, f"{name}.{k}", arrays) for k, entry in value.items()}}
    if value is None or isinstance(value, str | int | float):
        return value
    kind = type(value).__name__
    if _CLASSES.get(kind) is not type(value):
        raise TypeError(
            f"This posterior cannot be saved: its {kind} holds a function or is a class of your "
            "own, and a file stores no code. Use built-in layers; or keep posterior.samples, and "
            "rebuild it with Posterior.from_samples."
        )
    fields = [
        field.name for field in dataclasses.fields(value) if field.metadata.get("saved", True)
    ]
    return {"class": kind} | encode({key: getattr(value, key) for key in fields}, name, arrays)


def decode(description: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(description, list):
        return tuple(decode(entry, arrays) for entry in description)
    if not isinstance(description, dict):
        return description
    if "array" in description:
        return arrays[description["array"]]
    if "grid" in description:
        return Grid.from_axes(decode(description["grid"], arrays))
    items = {key: decode(entry, arrays) for key, entry in description["items"].items()}
    if "class" not in description:
        return items
    kind = _CLASSES[description["class"]]
    if not issubclass(kind, kernels.Kernel):
        return kind(**items)
    # A layer's constructor would refuse hyperparameters that are stacked over draws.
    layer = object.__new__(kind)
    for field in dataclasses.fields(kind):
        object.__setattr__(layer, field.name, items[field.name])
    return layer
