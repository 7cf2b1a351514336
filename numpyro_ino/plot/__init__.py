"""Plots of predictions and priors. Each takes Matplotlib axes, or makes some, and returns them."""

from numpyro_ino.plot.diagnostics import calibration, spectrum
from numpyro_ino.plot.functions import prediction, prior_draws

__all__ = ["calibration", "prediction", "prior_draws", "spectrum"]
