"""A predictor of signals, whose inner one sees one step at a time."""

from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import numpy as np

from numpyro_ino.precision import array_module
from numpyro_ino.predictors.base import Request, Training, Wrapper
from numpyro_ino.predictors.component import Component
from numpyro_ino.preprocessing import records
from numpyro_ino.preprocessing.failed_runs import Pairs


def one_step_runs(pairs: Pairs, warm_up: int, feedback: int) -> tuple[np.ndarray, np.ndarray]:
    """The input functions with any outputs that are fed back; and which outputs count."""
    assert pairs.inputs is not None
    functions = [pairs.inputs, *[records.delayed(pairs.outputs)] * bool(feedback)]
    return np.concatenate(functions, -1), records.instructive(pairs, warm_up, feedback)


class Delayed(Wrapper):
    """Its inner predictor has a `Recurrent` solver, and learns only the values of known past.

    Attributes:
        observed: Which of the training outputs were given, `(n, m, channels)`.
        warm_up, feedback: As in `records.instructive`.
    """

    observed: Any
    warm_up: int = eqx.field(static=True)
    feedback: int = eqx.field(static=True)

    def components(self, request: Request) -> list[Component]:
        if not self.feedback:
            return self.inner.components(request)
        *shape, first = (functions := request.functions).shape
        unknown = np.full((*shape, self.observed.shape[-1]), np.nan)
        both = array_module(functions).concatenate([functions, unknown], -1)
        parts = self.inner.components(replace(request, functions=both))
        return [replace(part, fed_back=slice(first, both.shape[-1])) for part in parts]

    @property
    def training(self) -> Training:
        own = self.inner.training
        given = own.functions.shape[-1] - bool(self.feedback) * own.outputs.shape[-1]
        return replace(
            own, functions=own.functions[..., :given], observed=np.asarray(self.observed)
        )

    def given(self, training: Training) -> Self:
        functions, counted = one_step_runs(training.pairs, self.warm_up, self.feedback)
        noise = None if self.feedback else training.noise
        inner = self.inner.given(
            replace(training, functions=functions, observed=counted, noise=noise)
        )
        return replace(self, inner=inner, observed=training.observed)
