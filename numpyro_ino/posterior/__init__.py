"""`Posterior`: what `fit` and a user's own model both lead to."""

from numpyro_ino.posterior.posterior import Posterior, load

__all__ = ["Posterior", "load"]
