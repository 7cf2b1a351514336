"""A predictor whose bands have been fitted to its held-out errors."""

from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_ino.kernels import Kernel, Metric
from numpyro_ino.predictors.base import Predictor, Request, Wrapper
from numpyro_ino.predictors.calibration import Calibration, HeldOut, fit_calibration
from numpyro_ino.predictors.component import Component
from numpyro_ino.predictors.cross_validation import cross_validate, with_few_draws
from numpyro_ino.preprocessing.folds import Folds

# Beside its weights and exponents, a metric's prior has about so many variances.
_VARIANCES = 4


class Calibrated(Wrapper):
    """It is always the outermost wrapper, as a calibration holds only for what it was fitted to.

    Attributes:
        calibrations: One for each component of the inner predictor, or None for one that has none.
    """

    calibrations: tuple[Calibration | None, ...]

    @classmethod
    def of(cls, predictor: Predictor, folds: Folds) -> "Calibrated":
        """Calibrate each component on its own errors, before any transform."""
        training, mixture = predictor.training, cross_validate(with_few_draws(predictor), folds)
        marginals: Any = next(mixture.marginals())
        calibrations = []
        for leaf, query, (means, variances) in zip(
            predictor.leaves(), mixture.queries, marginals, strict=True
        ):
            errors = query.transform.inverse(training.outputs) - means.mean(0)
            noise, process = query.noise_variance, leaf.ensemble.processes
            latent = np.maximum(variances.mean(0) - noise, 0) + means.var(0)
            held_out = HeldOut(
                means.mean(0), np.where(training.observed, errors, np.nan), latent, noise
            )
            keep_noise = not leaf.infers_noise or process.noise.shape[1] > 1
            group = process.kernel.averaged_over
            calibrations.append(
                fit_calibration(
                    held_out,
                    training.domain,
                    folds,
                    keep_noise,
                    group,
                    _metric_size(process.kernel),
                )
            )
        return cls(predictor, tuple(calibrations))

    def components(self, request: Request) -> list[Component]:
        parts = zip(self.inner.components(request), self.calibrations, strict=True)
        return [replace(part, calibration=x and x.for_record(part.trained)) for part, x in parts]


def _metric_size(kernel: Kernel) -> int:
    """How many hyperparameters a stack of kernels has, if it has a metric between parameters."""
    metrics = [x for x in kernel.layers() if isinstance(x, Metric) and x.examples.shape[-1]]
    if not metrics:
        return 0
    return sum(x.weights[0].size for x in metrics) + metrics[0].exponents[0].size + _VARIANCES


def uncalibrated(predictor: Predictor) -> Predictor:
    """`predictor` with the model's own bands."""
    return predictor.inner if isinstance(predictor, Calibrated) else predictor


def calibrations_of(predictor: Predictor) -> tuple[Calibration | None, ...]:
    """That of each component, or None."""
    if isinstance(predictor, Calibrated):
        return predictor.calibrations
    return (None,) * len(predictor.leaves())
