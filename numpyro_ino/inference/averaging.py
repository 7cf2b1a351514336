"""Averaging the predictions of several priors, where choosing one would be partly luck."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.inference.calibration import Calibration
from numpyro_ino.preprocessing.units import Units

# The common factor on the averaged priors' variances stays within these bounds.
_FACTOR_BOUNDS = 0.6, 2


@dataclass(frozen=True, eq=False)
class Partner:
    """A prior at its mode, whose predictions a posterior averages with its own, at equal weight."""

    name: str
    ensemble: Ensemble
    units: Units
    calibration: Calibration | None


def common_factor(errors: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """What keeps the coverage of calibrated priors when they are averaged.

    An average errs less than its parts, and their disagreement widens its bands.

    Args:
        errors, variances: Each prior's held-out ones, `(priors, n, ..., channels)`, in one unit.

    Returns:
        A factor on the variances, for each channel.
    """
    factors = []
    for error, variance in zip(
        np.moveaxis(errors, -1, 0), np.moveaxis(variances, -1, 0), strict=True
    ):
        seen = np.isfinite(error).all(0) & (variance > 0).all(0)
        error, variance = error[:, seen], ndtri(0.95) ** 2 * variance[:, seen]
        target, between = np.mean(error**2 <= variance), ndtri(0.95) ** 2 * error.var(0)
        needed = (error.mean(0) ** 2 - between) / variance.mean(0)
        factors.append(np.clip(np.quantile(needed, target), *_FACTOR_BOUNDS))
    return np.array(factors)
