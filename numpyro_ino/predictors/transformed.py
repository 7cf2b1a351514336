"""Predictors whose inner one sees the data in other units: standardised, or by their logarithm."""

from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np

from numpyro_ino.distributions.transforms import Warp
from numpyro_ino.domains.pairing import opened_like
from numpyro_ino.precision import to_numpy
from numpyro_ino.predictors.base import Request, Training, Wrapper
from numpyro_ino.predictors.component import Component
from numpyro_ino.preprocessing.folds import FEW_GROUPS, Folds
from numpyro_ino.preprocessing.scaling import Scaling, standard_noise


class Standardised(Wrapper):
    """It predicts at the training nodes, where its offsets and scales are known. In time those
    are the same throughout, so it predicts on any record.

    Attributes:
        unlearnt_spread: As in `Bands`.
    """

    scaling: Scaling
    unlearnt_spread: Any = None

    def components(self, request: Request) -> list[Component]:
        scaling, read_on, nodes = self.scaling, self.scaling.read_on, self.scaling.domain
        if nodes.continues(request.on):
            read_on = nodes = opened_like(nodes, request.on)
        standard = scaling.standard_inputs(on_nodes(request, read_on), request.scalars)
        parts = self.inner.components(Request(*standard, read_on, nodes, request.rows))
        parts = [part.rescaled(scaling.outputs, nodes) for part in parts]
        return [replace(part, unlearnt_spread=self.unlearnt_spread) for part in parts]

    @property
    def training(self) -> Training:
        own, scaling = self.inner.training, self.scaling
        return Training(
            *scaling.restore_inputs(own.functions, own.scalars),
            scaling.outputs.restore(own.outputs),
            own.observed & scaling.domain.free[..., None],
            scaling.read_on,
            scaling.domain,
        )

    def given(self, training: Training) -> Self:
        scaling, observed = self.scaling, training.observed
        if training.present is not None and not scaling.domain.is_causal:
            outputs = np.where(observed, training.outputs, scaling.outputs.offset)
            scaling = scaling.recentred(training.functions, outputs, training.present)
        functions, scalars = scaling.standard_inputs(training.functions, training.scalars)
        standard = replace(
            training,
            functions=functions,
            scalars=scalars,
            outputs=scaling.outputs.standardise(training.outputs),
            noise=None if training.noise is None else standard_noise(training.noise, scaling),
        )
        return replace(self, inner=self.inner.given(standard), scaling=scaling)

    def must_refit(self, folds: Folds) -> bool:
        """Among few groups, each is a large part of the mean that was subtracted.

        One mean over all the steps of a signal gives none of them away.
        """
        few = folds.count <= FEW_GROUPS and not self.scaling.domain.is_causal
        return few or self.inner.must_refit(folds)


class Transformed(Wrapper):
    """Its outputs are `transform` of the inner predictor's, which are Gaussian at each draw."""

    transform: Warp

    def components(self, request: Request) -> list[Component]:
        return [replace(x, transform=self.transform) for x in self.inner.components(request)]

    @property
    def training(self) -> Training:
        own = self.inner.training
        return replace(own, outputs=self.transform(own.outputs))

    def given(self, training: Training) -> Self:
        values = self.transform.inverse(training.outputs)
        if (impossible := training.observed & ~np.isfinite(values)).any():
            raise ValueError(
                f"outputs holds {training.outputs[impossible][0]}, which the model's transform "
                "cannot produce. Correct that value, or mark it missing with NaN."
            )
        values = np.where(np.isfinite(values), values, 0)
        return replace(self, inner=self.inner.given(replace(training, outputs=values)))


def on_nodes(request: Request, domain: Any) -> Any:
    """The functions of a request, interpolated to `domain`."""
    return jax.tree.map(lambda x: to_numpy(request.on.interpolate(x, domain)), request.functions)
