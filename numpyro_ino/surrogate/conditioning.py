"""From draws to calibrated predictors: condition on all the functions, and hold out each."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from numpyro_ino.compiling import jit
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.inference.averaging import common_factor
from numpyro_ino.inference.calibration import Calibration, fit_calibration
from numpyro_ino.inference.thinning import calibrated_draws
from numpyro_ino.inference.validation import Validation, validate
from numpyro_ino.surrogate.sampling import HyperparameterDraws
from numpyro_ino.surrogate.trial import Trial


class Predictor(NamedTuple):
    """One candidate, ready to predict with the draws `used`, whose factors `ensemble` keeps."""

    trial: Trial
    sample: HyperparameterDraws
    used: np.ndarray
    ensemble: Ensemble
    validation: Validation

    @classmethod
    def of(cls, trial: Trial, sample: HyperparameterDraws) -> "Predictor":
        used = calibrated_draws(sample.ensemble, sample.draws.stats["lp"].ravel())
        ensemble = sample.ensemble.select(used).with_factors()
        return cls(trial, sample, used, ensemble, validate(ensemble, trial.data.groups))

    @property
    def profiles(self) -> np.ndarray:
        """The held-out means, as the calibration reads their slopes."""
        outputs = self.trial.units.outputs
        return outputs.normalise_by_channel(outputs.restore(self.validation.mean))


def calibrate_together(predictors: list[Predictor]) -> list[Calibration]:
    """Calibrate each, and then their average if there are several."""
    data = predictors[0].trial.data
    known_noise = data.noise is not None
    each = [
        fit_calibration(
            x.profiles,
            *x.validation[1:],
            data.grid,
            known_noise,
            x.ensemble.processes.kernel.averaged_over,
        )
        for x in predictors
    ]
    if len(each) == 1:
        return each
    variances = [
        _variance(calibration, x.profiles, *x.validation[2:], data.grid)
        * x.trial.units.outputs.scale**2
        for calibration, x in zip(each, predictors, strict=True)
    ]
    errors = [x.validation.errors * x.trial.units.outputs.scale for x in predictors]
    factor = np.sqrt(common_factor(np.array(errors), np.array(variances)))
    noise_factor = 1 if known_noise else factor
    return [
        replace(x, scale=factor * x.scale, noise_scale=noise_factor * x.noise_scale) for x in each
    ]


def _variance(calibration: Calibration, *arguments: Any) -> np.ndarray:
    return np.asarray(_compiled_variance(calibration, *arguments))


_compiled_variance = jit(Calibration.variance, static_argnums=4)
