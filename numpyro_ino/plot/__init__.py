"""Plots of predictions and priors. Each takes Matplotlib axes, or makes some, and returns them."""

from numpyro_ino.plot.diagnostics import calibration, spectrum
from numpyro_ino.plot.functions import prediction, prior_draws
from numpyro_ino.plot.influence import effects, sensitivity

__all__ = ["calibration", "effects", "prediction", "prior_draws", "sensitivity", "spectrum"]
