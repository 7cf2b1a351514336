"""A user's model as one of no arguments, which compiled programs can take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from numpyro import handlers

from numpyro_ino.inference.params import ParamsAsLatents
from numpyro_ino.inference.potential import BoundModel, Programs
from numpyro_ino.priors.hyperpriors import ANGLE_SCALE
from numpyro_ino.priors.models import DataModel

_SHARED_PROGRAMS = Programs()


@dataclass(frozen=True)
class Bound:
    """A `model` of no arguments, with the `programs` that are compiled for it.

    Attributes:
        checked: Whether its data have been checked, so that it need never run outside `jit`.
        prior_scale: That of all its latent sites, if they are known to be standard angles.
    """

    model: BoundModel
    programs: Programs
    checked: bool = False
    prior_scale: float | None = None

    @classmethod
    def of(cls, model: Callable, args: tuple, kwargs: Mapping[str, Any]) -> "Bound":
        """A `Partial` of float arrays shares programs with all like it. Others have their own."""
        if not callable(model):
            raise TypeError(
                f"model must be a NumPyro model, a function, not {type(model).__name__}."
            )
        floats = all(_is_float_array(x) for x in jax.tree.leaves(model))
        if args or kwargs or not (isinstance(model, Partial) and floats):
            return cls(Partial(lambda: model(*args, **kwargs)), Programs())
        if not isinstance(model.func, DataModel):
            return cls(model, _SHARED_PROGRAMS)
        prior = model.func.prior
        if getattr(prior, "__module__", "").startswith("numpyro_ino.priors."):
            return cls(model, _SHARED_PROGRAMS, True, ANGLE_SCALE)
        return cls(model, getattr(prior, "programs", None) or Programs(), True)

    def with_free_params(self, held: Mapping[str, np.ndarray] | None = None) -> "Bound":
        """With a latent site for each `numpyro.param`, of which those in `held` are fixed."""
        return replace(self, model=Partial(_with_free_params, self.model, dict(held or {})))


def _with_free_params(model: BoundModel, held: dict[str, Any]) -> None:
    with handlers.condition(data=held), ParamsAsLatents():
        model()


def _is_float_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array) and leaf.dtype.kind == "f"
